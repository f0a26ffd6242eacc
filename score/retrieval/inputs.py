"""Convert the arguments of `index`, `search` and `identify` to lists of images and labels."""

import hashlib
import os
from collections.abc import Hashable, Iterable, Mapping, Set
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from score.data.decoding import MEMBER_SEPARATOR
from score.data.loading import MANIFEST_FILE
from score.data.readers.directories import read_identity_directories
from score.data.readers.layout import list_images
from score.data.readers.manifest import read_manifest
from score.data.readers.placeholders import list_placeholders
from score.embedder import ImageInput, as_image_list
from score.errors import ScoreError
from score.io.progress import log_message
from score.labels import format_label, is_placeholder

MATCH_COLUMNS = ["query", "rank", "match", "similarity"]
TABLE_FILE = "matches.csv"
SHEET_FILE = "matches.png"


def has_search_output(directory: Path) -> bool:
    """Return whether `directory` has a `TABLE_FILE` that a search wrote."""
    table_path = directory / TABLE_FILE
    return table_path.is_file() and table_path.read_bytes().startswith(",".join(MATCH_COLUMNS).encode())


def expand_directories(inputs: Any, parameter_name: str) -> list[ImageInput]:
    """Replace each directory with the images below it, and drop the contact sheets of earlier searches.

    Args:
        inputs: A file, a directory or an in-memory image, or an iterable of them.
        parameter_name: "query" or "gallery", for the error message.

    Returns:
        Paths as strings and in-memory images, in the order given. There is at least one.
    """
    inputs = as_image_list(inputs)
    images: list[ImageInput] = []
    for image in inputs:
        if not isinstance(image, str | PathLike):
            images.append(image)
            continue
        input_path = Path(image).expanduser()
        for path in list_images(input_path) if input_path.is_dir() else [str(input_path)]:
            if not (path.rpartition(os.sep)[2] == SHEET_FILE and has_search_output(Path(path).parent)):
                images.append(path)
    if not images:
        raise ScoreError(
            f"There are no {parameter_name} images in {parameter_name}=[{', '.join(map(str, inputs))}]. "
            "Pass image files, or directories that contain them."
        )
    return images


def get_file_id(path: str) -> Hashable | None:
    """Return a value that is equal for all paths to one file or to one box in it, or None if it does not exist."""
    file_path, _, member = path.partition(MEMBER_SEPARATOR)
    try:
        stat = Path(file_path).stat()
    except OSError:
        return None
    return (stat.st_dev, stat.st_ino or os.path.realpath(file_path), member)  # some file systems have no inode numbers


def drop_repeated_files(images: list[ImageInput]) -> list[ImageInput]:
    """Keep only the first path to each file, and every in-memory image."""
    images_by_id: dict[Hashable, ImageInput] = {}
    for index, image in enumerate(images):
        file_id = get_file_id(image) if isinstance(image, str) else None
        images_by_id.setdefault(file_id or index, image)
    return list(images_by_id.values())


def get_image_names(images: list[ImageInput], prefix: str) -> list[str]:
    """Name each file by its path, and each in-memory image by `prefix` and its index."""
    return [image if isinstance(image, str) else f"{prefix} {index}" for index, image in enumerate(images)]


def to_absolute_path(path: str) -> str:
    """Return an absolute path without `..`. It keeps symbolic links where it can, since their names may be labels."""
    absolute_path = Path(path).expanduser().absolute()
    if ".." in absolute_path.parts:
        absolute_path = absolute_path.parent.resolve() / absolute_path.name
    return str(absolute_path)


def hash_pixels(pixels: np.ndarray) -> int:
    """Hash a decoded uint8 image [3, h, w] to a signed 64-bit integer."""
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:8], signed=True)


def is_single_label(labels: Any) -> bool:
    """Return whether `labels` is one label and not an iterable of them."""
    return isinstance(labels, str | bytes) or not isinstance(labels, Iterable) or getattr(labels, "ndim", None) == 0


def to_label_list(labels: Any, parameter_name: str) -> list[str]:
    """Convert one label or an iterable of labels to strings: 3, 3.0 and tensor(3) all give "3".

    Args:
        labels: Strings, paths or numbers, also as an array or a tensor.
        parameter_name: "identities", whose strings are normalized as a manifest's are, or "names".

    Returns:
        The labels, none of which is empty.
    """
    strings = []
    for index, label in enumerate([labels] if is_single_label(labels) else labels):
        if not is_single_label(label) and tuple(getattr(label, "shape", ())) != (1,):
            raise ScoreError(f"{parameter_name}[{index}]={label!r} is not one string or number. Pass a flat list.")
        is_verbatim = isinstance(label, str) and parameter_name == "names"
        strings.append(str(label) if is_verbatim else format_label(label))
        if not strings[-1]:
            raise ScoreError(f"{parameter_name}[{index}]={label!r} is empty or missing. Pass a string or a number.")
    return strings


def is_manifest(source: Any) -> bool:
    return isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".csv"


def read_labeled_images(sources: list[Any]) -> tuple[list[ImageInput], list[str]]:
    """Return the paths and identities in manifests, and in directories that have one or a subdirectory per identity."""
    tables = []
    for source in sources:
        path = Path(source).expanduser().absolute() if isinstance(source, str | PathLike) else None
        if path is None or not (path.is_dir() or (is_manifest(path) and path.is_file())):
            raise ScoreError(
                f"Identities cannot be read from {path or 'an in-memory image'} in `gallery`, which is neither a "
                "manifest nor a directory. Pass one of those, or the labels as `identities` or --identity."
            )
        manifest_path = path / MANIFEST_FILE if path.is_dir() else path
        table, notes = read_manifest(manifest_path) if manifest_path.is_file() else read_identity_directories(path)
        placeholders = list_placeholders(table.person.unique().tolist())  # the readers keep those of a test gallery
        is_unidentified = table.person.isin(placeholders)
        if placeholders:
            notes = [*notes, f"left out {is_unidentified.sum():,} images labeled {', '.join(placeholders)}"]
        tables.append(table[~is_unidentified])
        description = f"{len(tables[-1]):,} images of {tables[-1].person.nunique():,} identities"
        log_message(f"{path}: {'; '.join([description, *notes])}.")
    if not sum(map(len, tables)):
        raise ScoreError(f"gallery=[{', '.join(map(str, sources))}] has no image with an identity. Add some.")
    table = pd.concat(tables)
    return table.path.tolist(), table.person.tolist()


def resolve_identities(gallery: Any, identities: Any) -> tuple[list[ImageInput], list[str]]:
    """Return the images in the argument `gallery` of `index`, and the identity of each, which is "" without labels."""
    sources = as_image_list(gallery)
    is_unlabeled = identities is None or identities is False
    if identities is True or (is_unlabeled and any(map(is_manifest, sources))):
        return read_labeled_images(sources)
    images = expand_directories(sources, "gallery")
    if is_unlabeled:
        return images, [""] * len(images)

    if isinstance(identities, Mapping | Set):
        raise ScoreError(f"`identities` is a {type(identities).__name__}. Pass a list in the order of `gallery`.")
    labels = to_label_list(identities, "identities") * (len(images) if is_single_label(identities) else 1)
    if len(labels) != len(images):
        raise ScoreError(
            f"`gallery` has {len(images):,} images, and `identities` has {len(labels):,} labels. Pass one per image."
        )
    if placeholder := next(filter(is_placeholder, dict.fromkeys(labels)), None):
        raise ScoreError(
            f"identities[{labels.index(placeholder)}]={placeholder} marks an unknown person, not one identity. "
            "Leave such images out, or index them without `identities`."
        )
    return images, labels
