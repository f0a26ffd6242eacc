"""The files and environment variables that a stage depends on beyond its key, and whether they have changed."""

import os
from functools import lru_cache
from pathlib import Path

from score.cache.syntax import parse_module
from score.io.hashing import hash_file, hash_values
from score.io.ownership import list_loaded_user_files
from score.io.paths import find_project_root, to_project_relative

Reads = dict[str, str]
"""The state of each input by its name: a path, relative to the project's root if it is inside, or `$VARIABLE`."""
VARIABLE_PREFIX = "$"
ABSENT = "absent"


def hash_path(path: Path) -> str:
    """Return a hash of a file's contents or of a directory's entry names, or `ABSENT`."""
    if path.is_dir():
        return hash_values(sorted(entry.name for entry in path.iterdir() if entry.name != "__pycache__"))
    if not path.is_file():
        return ABSENT
    stat = path.stat()
    return hash_file_contents(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=4096)
def hash_file_contents(path: Path, stat_key: tuple[int, ...]) -> str:
    return parse_module(path.read_bytes()).syntax_hash if path.suffix == ".py" else hash_file(path)[:20]


def hash_input(name: str) -> str:
    """Return the current state of a key of `Reads`. A variable's value may be a secret, so only its hash is kept."""
    if name.startswith(VARIABLE_PREFIX):
        value = os.environ.get(name.removeprefix(VARIABLE_PREFIX))
        return ABSENT if value is None else hash_values(value)
    return hash_path(find_project_root() / name)


def name_path(path: Path) -> str:
    """Return the key of an absolute path in `Reads`."""
    name = to_project_relative(path)
    return f"./{name}" if name.startswith(VARIABLE_PREFIX) else name


def describe_input(name: str) -> str:
    """Return a key of `Reads` as a phrase for a message."""
    if name.startswith(VARIABLE_PREFIX):
        return f"the environment variable {name.removeprefix(VARIABLE_PREFIX)}"
    return f"the file {name}"


def find_changed_inputs(reads: Reads) -> Reads:
    """Return the inputs whose state differs from that in `reads`, each with its current state."""
    current = {name: hash_input(name) for name in reads}
    return {name: state for name, state in current.items() if state != reads[name]}


def hash_user_modules() -> Reads:
    """Return the state of the source file of each of the user's loaded modules."""
    return {name_path(path): hash_path(path) for path in list_loaded_user_files()}
