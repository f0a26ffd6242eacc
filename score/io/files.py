"""Atomic writes: a crash leaves either the complete file or none of it, and a later write removes the leftovers."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from score.errors import ScoreError

TEMPORARY_NAME = re.compile(r"\.partial-([0-9a-f]{8}|pruned)-.+")
SAFETENSORS_TEMPORARY_NAME = re.compile(r"\.tmp[0-9A-Za-z]{6}")
SAFETENSORS_HEADER = b'{"__metadata__":{"score"'
"""The bytes at offset 8 of a file from `write_tensors`."""
LOCK_FILE = "lock"
ABANDONED_TIMEOUT = 3600
"""The seconds without a write after which a temporary path that has no lock is assumed to have no live writer."""


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists. Another process may be deleting it too."""
    if path.is_dir():
        with suppress(FileNotFoundError):
            shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def list_files(path: Path) -> list[Path]:
    """Return `path` and, if it is a directory, everything below it."""
    return [path, *path.rglob("*")] if path.is_dir() else [path]


def is_abandoned_write(path: Path) -> bool:
    """Return whether `path` is a temporary file or directory of this package whose writer has died."""
    try:
        if SAFETENSORS_TEMPORARY_NAME.fullmatch(path.name):  # other programs use such names too
            with path.open("rb") as file:
                if file.read(8 + len(SAFETENSORS_HEADER))[8:] != SAFETENSORS_HEADER:
                    return False
        elif not TEMPORARY_NAME.fullmatch(path.name):
            return False
        if (path / ".gitignore").exists():  # `atomic_write` creates it after it has acquired the lock
            with FileLock(path / LOCK_FILE, timeout=0):
                return True
        return all(time.time() - file.stat().st_mtime > ABANDONED_TIMEOUT for file in list_files(path))
    except OSError:  # the lock is held, the writer has just finished, or the path is another user's
        return False


def list_abandoned_writes(directory: Path) -> list[Path]:
    """Return the temporary files and directories that killed processes left in `directory`."""
    return [path for path in sorted(directory.glob(".*")) if is_abandoned_write(path)]


def remove_abandoned_writes(directory: Path) -> None:
    """Delete `list_abandoned_writes(directory)`, as far as the permissions allow."""
    for path in list_abandoned_writes(directory):
        with suppress(OSError):
            remove_path(path)


@contextmanager
def create_temporary_directory(target: Path) -> Iterator[Path]:
    """Yield a new directory beside `target` that git ignores and that is locked while in use, then delete it."""
    directory = target.with_name(f".partial-{uuid.uuid4().hex[:8]}-{target.name}")
    directory.mkdir()
    try:
        with FileLock(directory / LOCK_FILE):
            (directory / ".gitignore").write_text("*\n")
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Create a file or a directory atomically.

    Args:
        target: The final path. Missing parent directories are created, and a symbolic link is followed.

    Yields:
        A path that does not exist yet, in a temporary directory that also receives any temporary file of a library.
        If the block succeeds, what it wrote there is flushed to disk and renamed to `target`. Otherwise it is deleted.
    """
    resolved_target = Path(os.path.realpath(target))
    try:
        resolved_target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_writes(resolved_target.parent)
        with create_temporary_directory(resolved_target) as temporary_directory:
            temporary_path = temporary_directory / f"new-{target.name}"
            yield temporary_path
            for path in list_files(temporary_path):
                if path.is_file():
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
            temporary_path.replace(resolved_target)
    except OSError as error:
        raise ScoreError(
            f"Could not write {target}: {error.strerror or error}. "
            "Check the free disk space and the permissions, and run again. Finished work is kept."
        ) from error


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
