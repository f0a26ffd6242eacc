"""Read a user's dataset with one directory per identity. Directories that may be something else raise an error."""

import os
import re
from pathlib import Path

from score.data.readers.directory_names import SPLIT_PATTERN, VIDEO_PATTERN, find_tracklet_names
from score.data.readers.layout import (
    IGNORED_DIRECTORY_PREFIXES,
    ReadResult,
    Row,
    build_table,
    is_image,
    list_image_names,
    list_images,
    list_subdirectories,
)
from score.data.readers.placeholders import remove_placeholders
from score.errors import ScoreError
from score.labels import format_labels, is_placeholder

CAMERA_PATTERN = re.compile(r"(c|cam|camera|view)[-_ ]?(\d+|[a-z])", re.IGNORECASE)
IDENTITY_PATTERN = re.compile(r"(\d+)(?:_(?:\d+_)?c\d|c\d+t\d)", re.IGNORECASE)
"""The start of a file name as in Market-1501, LTCC or MARS. Its group is the identity."""
IGNORED_FILENAMES = {"thumbs.db", "desktop.ini"}
REMEDY = "Add a manifest.csv with the columns path, person and camera; see docs/data.md."


def read_identity_directories(root: Path) -> ReadResult:
    """Read a dataset laid out as PERSON/IMAGE, or as PERSON/CAMERA/IMAGE with cameras named like `cam1`.

    Args:
        root: The parent of the identity directories.

    Returns:
        The rows, without outfits or splits, and a note about any ignored files or directories.

    Raises:
        ScoreError: If there are fewer than two identity directories, or if they may be something else.
    """
    directories = [directory for directory in list_subdirectories(root) if list_images(directory)]
    if len(directories) < 2:
        raise ScoreError(
            f"{root} is not a known benchmark, has no manifest.csv, and has {len(directories)} subdirectories with "
            f"images, where one per identity and at least 2 are needed. {REMEDY}"
        )
    identity_directories = [directory for directory in directories if not is_placeholder(directory.name)]
    if identity_directories:
        check_directory_names(root, [directory.name for directory in identity_directories])
        check_filenames(identity_directories)

    rows = []
    for directory in directories:
        if is_placeholder(directory.name):  # its subdirectories are removed with it, whatever they are
            rows += [(path, directory.name, "", "", "") for path in list_images(directory)]
        else:
            rows += read_identity_rows(directory)
    table = build_table(rows)
    table["camera"] = format_labels(table.camera, "camera")
    ignored_files = list_ignored_files(root)
    notes = [f"ignored {len(ignored_files):,} files, such as {ignored_files[0]}"] if ignored_files else []
    return remove_placeholders(ReadResult(table, notes), root)


def check_directory_names(root: Path, names: list[str]) -> None:
    """Raise if the `names` of the subdirectories of `root` suggest splits, videos, cameras or tracklets."""
    for name in names:
        if SPLIT_PATTERN.fullmatch(name):
            raise ScoreError(
                f"{root} has a subdirectory {name}, which looks like a split and not an identity. {REMEDY}"
            )
    if sum(bool(VIDEO_PATTERN.fullmatch(name)) for name in names) > len(names) / 2:
        example = next(filter(VIDEO_PATTERN.fullmatch, names))
        raise ScoreError(
            f"The subdirectories of {root}, such as {example}, look like videos or cameras, not identities. {REMEDY}"
        )
    if tracklet_names := find_tracklet_names(names):
        raise ScoreError(
            f"The subdirectories {tracklet_names[0]} and {tracklet_names[1]} of {root} may show one identity: the "
            f"names look like an identity combined with a tracklet or a camera. {REMEDY}"
        )


def check_filenames(directories: list[Path]) -> None:
    """Raise if the identities that the file names state do not correspond one to one to `directories`."""
    directories_by_identity: dict[int, list[Path]] = {}
    for directory in directories:
        matches = [IDENTITY_PATTERN.match(filename) for filename in list_image_names(directory)]
        identities = {int(match[1]) for match in matches if match}
        if len(identities) > 1:
            raise ScoreError(f"The file names in {directory} show {len(identities)} identities, not one. {REMEDY}")
        for identity in identities:
            directories_by_identity.setdefault(identity, []).append(directory)
    if len(directories_by_identity) < 2:  # a number that all file names share is not an identity
        return
    for identity, (first_directory, *other_directories) in directories_by_identity.items():
        if other_directories:
            raise ScoreError(
                f"The file names in both {first_directory} and {other_directories[0]} show identity {identity}. "
                f"{REMEDY}"
            )


def read_identity_rows(directory: Path) -> list[Row]:
    """Return the rows of one identity's directory and of its camera subdirectories."""
    filenames = list_image_names(directory)
    rows = [(f"{directory}{os.sep}{filename}", directory.name, "", "", "") for filename in filenames]
    for subdirectory in list_subdirectories(directory):
        paths = list_images(subdirectory)
        if paths and not CAMERA_PATTERN.fullmatch(subdirectory.name):
            raise ScoreError(
                f"It is unclear whether {directory} or its subdirectory {subdirectory.name} is the identity. {REMEDY}"
            )
        rows += [(path, directory.name, subdirectory.name, "", "") for path in paths]
    return rows


def list_ignored_files(root: Path) -> list[str]:
    """Return the relative paths of files that are no identity's image, except hidden ones and `IGNORED_FILENAMES`."""
    ignored_files = []
    for directory, subdirectory_names, filenames in os.walk(root, followlinks=True):
        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if not name.startswith(IGNORED_DIRECTORY_PREFIXES)
        )
        for filename in sorted(filenames):
            is_unused = directory == str(root) or not is_image(filename)
            is_system_file = filename.startswith(".") or filename.lower() in IGNORED_FILENAMES
            if is_unused and not is_system_file:
                ignored_files.append(str(Path(directory, filename).relative_to(root)))
    return ignored_files
