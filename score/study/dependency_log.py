"""Log the files that a notebook reads and writes in the pipeline, which are known only once it has run."""

import os
from pathlib import Path

from score.cache.reads import Reads, hash_path, hash_user_modules
from score.io.paths import find_project_root, to_project_relative
from score.io.records import read_record, write_record

LOG_PATH_VARIABLE = "SCORE_PIPELINE"
"""The environment variable that holds the path of the notebook's log, in a kernel that the pipeline has started."""


def get_log_path(profile: str, notebook: str) -> Path:
    """Return the path of a notebook's log."""
    return find_project_root() / "build" / profile / f"{notebook}.log.json"


def create_log(log_path: Path) -> None:
    """Write an empty log."""
    write_record(log_path, {"wrote": {}, "read": {}})


def read_log(log_path: Path) -> dict[str, Reads]:
    """Return the hashes of a notebook's outputs under "wrote", and of its inputs under "read"."""
    return read_record(log_path) if log_path.exists() else {"wrote": {}, "read": {}}


def append_to_log(output_paths: list[Path] | None = None, reads: Reads | None = None) -> None:
    """Add outputs, inputs and the user's loaded modules to the notebook's log. Outside the pipeline, do nothing.

    Args:
        output_paths: Files that the notebook has written.
        reads: The hashes of inputs that it has read, by name.
    """
    if LOG_PATH_VARIABLE not in os.environ:
        return
    log_path = Path(os.environ[LOG_PATH_VARIABLE])
    log = read_log(log_path)
    for path in output_paths or []:
        log["wrote"][to_project_relative(path)] = hash_path(path)
    log["read"].update(hash_user_modules())
    log["read"].update(reads or {})
    write_record(log_path, log)
