"""Open an index file, an SQLite database, for reading or for one atomic change."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock

from score.errors import ScoreError
from score.io.files import atomic_write, remove_abandoned_writes
from score.io.gitignore import ignore_in_git
from score.retrieval.index_database import APPLICATION_ID, INDEX_FORMAT, SCHEMA, Format2Index, IndexDatabase

INDEX_SUFFIXES = (".index", ".sqlite", ".safetensors")
"""The suffixes by which `search` tells an index from an image. The content does not depend on the suffix."""
BUSY_TIMEOUT = 3600
"""The seconds that a reader waits for a writer's commit, and a writer for the readers."""


def is_database(path: Path) -> bool:
    """Return whether `path` is an SQLite file."""
    if not path.is_file():
        return False
    try:  # closing a descriptor from `open` would release the POSIX locks that SQLite holds in other threads
        with closing(sqlite3.connect(path, timeout=0)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.DatabaseError as error:  # `connect` reports any other error
        return error.sqlite_errorcode != sqlite3.SQLITE_NOTADB
    return True


def check_format(connection: sqlite3.Connection, path: Path) -> None:
    """Raise unless a database is an index that this release can read."""
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise ScoreError(f"{path} is not an index file. Use a file that `score.index` wrote.")
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > INDEX_FORMAT:
        raise ScoreError(
            f"{path} has index format {version}, and this release reads formats up to {INDEX_FORMAT}. "
            "Upgrade score-reid."
        )


@contextmanager
def connect(path: Path, use_copy: bool = False) -> Iterator[IndexDatabase]:
    """Open an index. SQLite first rolls back any write that was killed.

    Args:
        path: The index file. If it has format 2 or does not exist, the result is a temporary database.
        use_copy: Whether to open a temporary copy in any case.

    Yields:
        The database. Changes that are not committed are discarded.
    """
    try:
        # SQLite keeps the database "" in its page cache and in an unlinked file, so that a kill leaves nothing.
        with closing(sqlite3.connect("")) as temporary_connection:
            if not is_database(path):
                temporary_connection.executescript(SCHEMA)
                if path.exists():
                    Format2Index(path).copy_to(IndexDatabase(temporary_connection))
                yield IndexDatabase(temporary_connection)
                return
            with closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT)) as connection:
                check_format(connection, path)
                connection.execute("PRAGMA cache_spill = OFF")  # or a long append would block readers
                if use_copy:
                    connection.backup(temporary_connection)
                yield IndexDatabase(temporary_connection if use_copy else connection)
    except sqlite3.OperationalError as error:
        raise ScoreError(
            f"Could not use the index {path}: {error}. "
            "Check the free disk space and the permissions, and run again. The stored rows are kept."
        ) from error
    except sqlite3.DatabaseError as error:
        raise ScoreError(f"The index {path} is damaged ({error}). Restore it from a copy.") from error


def check_exists(path: Path) -> None:
    if not path.is_file():
        raise ScoreError(f"There is no index at {path}. Pass a file that `score.index` wrote.")


@contextmanager
def read_index(path: Path) -> Iterator[IndexDatabase | Format2Index]:
    """Open an existing index in one read transaction, so that a concurrent append is seen whole or not at all."""
    check_exists(path)
    if not is_database(path):
        yield Format2Index(path)
        return
    with connect(path) as database:
        database.connection.execute("BEGIN")
        yield database


@contextmanager
def edit_index(path: Path, rewrite: bool = False) -> Iterator[IndexDatabase]:
    """Open or create an index for one atomic change, while other writers wait.

    Args:
        path: The index file. One of format 2 is converted if the block changes anything.
        rewrite: Whether to replace the file by a new one, which has no unused space with the bytes of deleted rows.

    Yields:
        The database. If the block raises or changes nothing, the file keeps its content.
    """
    path = path.resolve()
    journal_path, lock_path = path.with_name(f"{path.name}-journal"), path.with_name(f".{path.name}.lock")
    ignore_in_git(path.parent, [path.name, journal_path.name, lock_path.name])
    with FileLock(lock_path), connect(path, use_copy=rewrite) as database:
        journal_path.unlink(missing_ok=True)  # `connect` has applied it, unless it belongs to a deleted index
        remove_abandoned_writes(path.parent)
        connection = database.connection
        is_temporary = rewrite or not is_database(path)
        initial_changes = connection.total_changes
        yield database
        connection.commit()
        if is_temporary and connection.total_changes > initial_changes:
            with atomic_write(path) as temporary_path:
                temporary_path.touch()  # SQLite would create it without the group's write permission
                if path.exists():
                    shutil.copymode(path, temporary_path)
                connection.execute("VACUUM INTO CAST(? AS TEXT)", [bytes(temporary_path)])
