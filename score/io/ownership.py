"""Decide whether a file or a module belongs to this package, to an installed library, or to the user."""

import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
from functools import cache
from pathlib import Path

from score.source_snapshot import PACKAGE_DIRECTORY

CORE_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pandas", "scipy", "sklearn", "PIL")
"""These are libraries even if they are installed from a checkout, which leaves no record of their files."""


def is_package_module(module_name: str | None) -> bool:
    """Return whether a module is `score` or one of its submodules."""
    return (module_name or "").partition(".")[0] == "score"


def is_package_file(path: str) -> bool:
    """Return whether an absolute path is inside this package's directory."""
    return path.startswith(f"{PACKAGE_DIRECTORY}{os.sep}")


@cache
def list_installed_paths() -> frozenset[str]:
    """Return the files that installed distributions record, and the directories of those that record none."""
    paths = set()
    for distribution in importlib.metadata.distributions():
        prefix = f"{distribution.locate_file('')}{os.sep}"
        record = distribution.read_text("RECORD")
        if record:
            paths |= {prefix + line.rsplit(",", 2)[0] for line in record.splitlines()}
        elif not distribution.read_text("SOURCES.txt"):  # that file marks the metadata of a source checkout
            for name in (distribution.read_text("top_level.txt") or "").split():
                paths |= {prefix + name, f"{prefix}{name}.py"}
    for name in CORE_LIBRARIES:
        spec = importlib.util.find_spec(name)
        if spec:
            paths.update(spec.submodule_search_locations or ())
    standard_library = Path(sysconfig.get_path("stdlib"))
    for path in standard_library.iterdir():
        if path.name not in ("site-packages", "dist-packages"):
            paths.add(str(path))
    return frozenset(paths)


@cache
def is_library_file(path: str) -> bool:
    """Return whether a file is part of the standard library or of an installed distribution."""
    if path.startswith("<frozen "):
        return True
    installed_paths = list_installed_paths()
    if path in installed_paths:
        return True
    for candidate in (Path(path), Path(path).resolve()):
        if any(str(ancestor) in installed_paths for ancestor in (candidate, *candidate.parents)):
            return True
    return False


def is_user_file(path: str) -> bool:
    """Return whether a file belongs neither to this package nor to a library."""
    return not is_package_file(path) and not is_library_file(path)


def is_user_module(module_name: str | None) -> bool:
    """Return whether a module is the user's. One that cannot be located counts as a notebook or a script."""
    top_level_name = (module_name or "builtins").partition(".")[0]
    if top_level_name == "__main__":
        return True
    if top_level_name in ("score", *CORE_LIBRARIES):
        return False
    if top_level_name in sys.modules:
        spec = getattr(sys.modules[top_level_name], "__spec__", None)
    else:
        spec = importlib.util.find_spec(top_level_name)
    if spec is None:
        return True
    if spec.origin:
        return spec.origin not in ("built-in", "frozen") and is_user_file(spec.origin)
    directories = tuple(f"{directory}{os.sep}" for directory in spec.submodule_search_locations or ())
    return not any(path.startswith(directories) for path in list_installed_paths())  # a namespace package


def list_loaded_user_files() -> list[Path]:
    """Return the source file of each of the user's loaded modules, except the running script or notebook."""
    paths = []
    for module_name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and module_name not in ("__main__", "__mp_main__") and is_user_file(path):
            paths.append(Path(path))
    return [path for path in paths if path.is_file()]
