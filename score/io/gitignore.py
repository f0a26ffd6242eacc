"""Make git ignore files that hold personal data, without changing a .gitignore of the user's."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from score.errors import ScoreError


def format_pattern(relative_path: str) -> bytes:
    """Return the gitignore pattern that matches exactly one path."""
    return os.fsencode("/" + re.sub(r"([\\*?\[ ])", r"\\\1", relative_path).replace("\n", "?"))


def find_git_directory(work_tree: Path) -> Path:
    """Return the directory with a repository's `info/`. In a submodule or a linked work tree, `.git` points to it."""
    git_directory = work_tree / ".git"
    if git_directory.is_file():
        git_directory = work_tree / os.fsdecode(git_directory.read_bytes()).removeprefix("gitdir:").strip()
    if (git_directory / "commondir").is_file():
        git_directory /= os.fsdecode((git_directory / "commondir").read_bytes()).strip()
    return git_directory


def exclude_from_repository(path: Path) -> None:
    """Add a resolved path to `info/exclude` of the repository that contains it, if there is one.

    It does not run git, which a container may lack, and which rejects a repository that another user owns.
    """
    work_tree = next((parent for parent in path.parents if (parent / ".git").exists()), None)
    if work_tree is None or not find_git_directory(work_tree).is_dir():
        return
    exclude_path = find_git_directory(work_tree) / "info" / "exclude"
    pattern = format_pattern(path.relative_to(work_tree).as_posix())
    content = exclude_path.read_bytes() if exclude_path.exists() else b""
    if pattern not in content.splitlines():
        exclude_path.parent.mkdir(exist_ok=True)
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        with exclude_path.open("ab") as file:
            file.write(separator + pattern + b"\n")


def ignore_in_git(directory: Path, filenames: Sequence[str]) -> None:
    """Make git ignore files that are about to be written, and no others.

    Args:
        directory: Their directory, which is created if it does not exist.
        filenames: The files' names. They are added to the enclosing repository's local `.git/info/exclude`.
    """
    try:
        directory.resolve().mkdir(parents=True, exist_ok=True)
        for filename in filenames:
            exclude_from_repository((directory / filename).resolve())
    except OSError as error:
        raise ScoreError(
            f"Could not make git ignore {directory / filenames[0]}: {error}. "
            "Check the path and the permissions, or write it outside the repository."
        ) from error
