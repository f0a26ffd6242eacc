"""The package's source as it was when `score` was first imported.

A file that is edited later no longer describes the code that is loaded, so cache keys compare it with this snapshot.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent


class SourceFiles(Mapping[str, bytes]):
    """The contents of a package's Python files by module name, such as `score.data.sampler`, each read on first use.

    Args:
        package_directory: The directory `score/` of a checkout or an installation.
    """

    def __init__(self, package_directory: Path) -> None:
        self.paths: dict[str, str] = {}
        self.contents: dict[str, bytes] = {}
        for directory, subdirectories, filenames in os.walk(package_directory):
            subdirectories[:] = [name for name in subdirectories if name.isidentifier() and name != "__pycache__"]
            package_name = "score" + directory.removeprefix(str(package_directory)).replace(os.sep, ".")
            for filename in filenames:
                stem, _, suffix = filename.partition(".")
                if suffix == "py" and stem.isidentifier():  # editors keep backups and lock files beside the sources
                    self.paths[f"{package_name}.{stem}".removesuffix(".__init__")] = f"{directory}{os.sep}{filename}"

    def __getitem__(self, module_name: str) -> bytes:
        if module_name not in self.contents:
            with open(self.paths[module_name], "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast)
                self.contents[module_name] = file.read()
        return self.contents[module_name]

    def __contains__(self, module_name: object) -> bool:
        return module_name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


def read_sources(package_directory: Path) -> dict[str, bytes]:
    """Read all of `SourceFiles(package_directory)` now."""
    return dict(SourceFiles(package_directory))


SOURCES_AT_IMPORT = read_sources(PACKAGE_DIRECTORY)
