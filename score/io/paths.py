"""The project's root directory, and paths relative to it."""

import os
from pathlib import Path


def find_project_root() -> Path:
    """Return the root of the checkout that contains the working directory, or else the working directory."""
    working_directory = Path.cwd()
    for directory in (working_directory, *working_directory.parents):
        if (directory / "dvc.yaml").exists() and (directory / "score").is_dir():
            return directory
    return working_directory


def resolve_user_path(path: str | os.PathLike[str]) -> Path:
    """Make a path that the user gave absolute.

    Args:
        path: A path, which may start with `~`.

    Returns:
        The path resolved against the working directory if it exists there, and otherwise against the project root,
        because a notebook's working directory is the notebook's own.
    """
    expanded_path = Path(path).expanduser()
    return expanded_path.absolute() if expanded_path.exists() else find_project_root() / expanded_path


def to_project_relative(path: str | os.PathLike[str]) -> str:
    """Make a path inside the project relative to its root, so that the project can be moved. Others are unchanged."""
    text = os.fspath(path)
    return text.removeprefix(f"{find_project_root()}{os.sep}") if text.startswith(os.sep) else text
