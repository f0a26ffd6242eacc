"""What all readers share: the table's columns, and functions that list images by file name alone."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from score.errors import ScoreError

COLUMNS = ["path", "person", "camera", "outfit", "split"]
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".pjpeg", ".mpo", ".png", ".apng", ".bmp", ".dib", ".tif", ".tiff", ".webp"),
    *(".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".avif", ".jp2", ".j2k", ".tga", ".pcx", ".qoi", ".psd"),
    *(".heic", ".heif", ".jxl", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raw"),
)
"""Pillow needs plugins for the last line's formats. They are listed so that such files are reported, not skipped."""
IGNORED_DIRECTORY_PREFIXES = (".", "__MACOSX")

Row = tuple[str, str, str, str, str]
"""One image's values of `COLUMNS`."""


class ReadResult(NamedTuple):
    """The output of a reader of user data.

    Attributes:
        table: One row per image, with `COLUMNS`.
        notes: What the reader ignored or renamed.
    """

    table: pd.DataFrame
    notes: list[str]


@dataclass(frozen=True)
class ReaderOptions:
    """The settings that affect how a dataset is read.

    Attributes:
        cuhk03_boxes: Which of CUHK03's bounding boxes to read, "labeled" or "detected".
        split_seed: The seed of the split, for a dataset that does not define one.
    """

    cuhk03_boxes: str = "labeled"
    split_seed: int = 0


Reader = Callable[[Path, ReaderOptions], list[Row]]


@dataclass(frozen=True)
class Benchmark:
    """How to detect and read a public dataset.

    Attributes:
        name: The name in profiles and results.
        title: The name in messages.
        matches_layout: Returns whether a directory has its layout.
        read: Returns the rows of such a directory.
        download_source: Where to obtain it.
        expected_layout: Its directory tree, for error messages.
        sizes: The train, query and gallery image counts of each variant. A directory with other counts is treated as
            a user's data in this layout.
        identity_sort_key: If the 500-identity rule applies, the order in which training identities are selected.
        is_split_generated: Whether the reader generates the split from `split_seed`.
        detect_variant: Returns the name of the variant that was read, given the directory and the table.
    """

    name: str
    title: str
    matches_layout: Callable[[Path], bool]
    read: Reader
    download_source: str
    expected_layout: str
    sizes: tuple[tuple[int, ...], ...]
    identity_sort_key: Callable[[str], object] | None = None
    is_split_generated: bool = False
    detect_variant: Callable[[Path, pd.DataFrame], str] = lambda root, table: ""


def build_table(rows: Iterable[Row]) -> pd.DataFrame:
    """Return `rows` as a table with the string columns `COLUMNS`."""
    return pd.DataFrame(list(rows), columns=COLUMNS, dtype=str)


def count_split_sizes(table: pd.DataFrame) -> tuple[int, ...]:
    """Return the numbers of train, query and gallery images."""
    return tuple(int((table.split == split).sum()) for split in ("train", "query", "gallery"))


def is_image(filename: str) -> bool:
    """Return whether a file has an image suffix and is not hidden."""
    return filename.lower().endswith(IMAGE_SUFFIXES) and not filename.startswith(".")


def list_image_names(directory: Path) -> list[str]:
    """Return the sorted file names of the images directly in `directory`."""
    if not directory.is_dir():
        raise ScoreError(f"The directory {directory} is missing. Restore it; docs/data.md describes the layouts.")
    with os.scandir(directory) as entries:
        return sorted(entry.name for entry in entries if is_image(entry.name))


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted subdirectories of `directory`, except hidden ones and macOS archive metadata."""
    with os.scandir(directory) as entries:
        subdirectories = [Path(entry.path) for entry in entries if entry.is_dir()]
    return sorted(path for path in subdirectories if not path.name.startswith(IGNORED_DIRECTORY_PREFIXES))


def list_images(directory: Path) -> list[str]:
    """Return the paths of the images in `directory`, followed recursively by those in its subdirectories."""
    paths = [f"{directory}{os.sep}{filename}" for filename in list_image_names(directory)]
    for subdirectory in list_subdirectories(directory):
        paths += list_images(subdirectory)
    return paths


def parse_filenames(directory: Path, pattern: str) -> list[tuple[str, ...]]:
    """Extract labels from the file names of the images in a directory.

    Args:
        directory: The directory. Its subdirectories are not read.
        pattern: A case-insensitive regular expression, matched at the start of each file name and never against
            the rest of the path.

    Returns:
        `(path, *groups)` for each image, sorted by file name.

    Raises:
        ScoreError: If an image's name does not match.
    """
    regex = re.compile(pattern, re.IGNORECASE)
    prefix = f"{directory}{os.sep}"
    parsed = []
    for filename in list_image_names(directory):
        match = regex.match(filename)
        if not match:
            raise ScoreError(
                f"{prefix}{filename} does not match the dataset's file name pattern {pattern}. "
                "Move it out of the directory."
            )
        parsed.append((prefix + filename, *match.groups()))
    return parsed


def has_matching_images(directory: Path, pattern: str) -> bool:
    """Return whether the name of one of the first 20 images in `directory` matches `pattern`."""
    if not directory.is_dir():
        return False
    with os.scandir(directory) as entries:
        filenames = (entry.name for entry in entries if is_image(entry.name))
        return any(re.match(pattern, filename, re.IGNORECASE) for filename in islice(filenames, 20))
