"""Write the photo stream's datasets, each as a directory of JPEG images with a manifest."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from score.data.decoding import decode_images
from score.data.loading import MANIFEST_FILE, PHOTO_DATASET_SIZES
from score.data.photo_stream import sources
from score.data.photo_stream.garments import HEIGHT, WIDTH, swap_garments, tint_garments
from score.data.readers.layout import Row, build_table, count_split_sizes
from score.errors import ScoreError
from score.io.files import atomic_write

Simulation = Callable[[str, Sequence[Row], np.ndarray], Iterable[np.ndarray]]


class SourceSpec(NamedTuple):
    """How to read one source dataset, and which datasets are built from it."""

    list_rows: Callable[[Path], Iterable[Row]]
    layout: str
    """The directory that the source's command-line option expects."""
    datasets: dict[str, Simulation | None]
    """Each output dataset's name, and its simulation of changes of clothes."""


SOURCES = {
    "market": SourceSpec(
        sources.list_market_rows,
        "Market-1501's root directory",
        {"market-changed": tint_garments, "market-swapped": swap_garments},
    ),
    "ward": SourceSpec(
        sources.list_ward_rows,
        "the directory of WARD's PPPPCCCCNNNN.png files",
        {"ward-changed": tint_garments, "ward-swapped": swap_garments},
    ),
    "cuhk03": SourceSpec(
        sources.list_cuhk03_rows, "the directory of CUHK03's PERSON_SLOT.jpg files", {"cuhk03-part": None}
    ),
    "caviar": SourceSpec(
        sources.list_caviar_rows, "the directory of CAVIAR4REID's PPPPNNN.jpg files", {"caviar": None}
    ),
    "pku": SourceSpec(
        sources.list_pku_rows, "the directory of PKU-Reid's PERSON_CAMERA_VIEW.png files", {"pku-part": None}
    ),
}
"""The source datasets, by the name of their command-line option."""


@contextmanager
def annotate_source_errors(source_name: str, directory: Path) -> Iterator[None]:
    """Add the command-line option, its value and the expected layout to an error in reading a source.

    Args:
        source_name: A key of `SOURCES`.
        directory: The option's value.

    Returns:
        A context manager that raises `ScoreError`.
    """
    try:
        yield
    except (ScoreError, OSError) as error:
        raise ScoreError(
            f"--{source_name}={directory}: {error}\n"
            f"Set --{source_name} to {SOURCES[source_name].layout}, complete and unmodified. See docs/data.md."
        ) from error


def is_built(directory: Path) -> bool:
    """Check whether a dataset has been written already.

    Args:
        directory: The dataset's directory, below the output directory.

    Returns:
        Whether `directory` contains a manifest.

    Raises:
        ScoreError: If `directory` exists without a manifest, as an unpacked source of the same name does.
    """
    if directory.exists() and not (directory / MANIFEST_FILE).is_file():
        raise ScoreError(
            f"--out={directory.parent} already contains {directory.name}, which has no {MANIFEST_FILE}. "
            f"Rename {directory}, or set --out to another directory."
        )
    return directory.exists()


def load_images(rows: Sequence[Row]) -> np.ndarray:
    """Decode and resize each row's image.

    Args:
        rows: The rows of one source.

    Returns:
        A uint8 array of shape [len(rows), HEIGHT, WIDTH, 3].
    """
    images, start = np.empty((len(rows), HEIGHT, WIDTH, 3), np.uint8), 0
    for block in decode_images([path for path, *_ in rows], (HEIGHT, WIDTH)):
        images[start : start + len(block)] = block.transpose(0, 2, 3, 1)
        start += len(block)
    return images


def write_dataset(directory: Path, rows: Sequence[Row], images: Iterable[np.ndarray]) -> None:
    """Atomically write the images, their manifest, and a .gitignore that excludes them all.

    Args:
        directory: The dataset's directory, which must not exist.
        rows: The labels of `images`.
        images: One uint8 [HEIGHT, WIDTH, 3] image per row.
    """
    manifest = build_table(rows).assign(path=[f"images/{index:06d}.jpg" for index in range(len(rows))])
    with atomic_write(directory) as temporary_directory:
        (temporary_directory / "images").mkdir(parents=True)
        (temporary_directory / ".gitignore").write_text("*\n")
        for path, pixels in zip(manifest.path, images, strict=True):
            Image.fromarray(pixels).save(temporary_directory / path, quality=95)
        manifest.to_csv(temporary_directory / MANIFEST_FILE, index=False)


def format_counts(counts: Sequence[int]) -> str:
    """Format a dataset's split sizes.

    Args:
        counts: The numbers of train, query and gallery images.

    Returns:
        Text such as "0 train, 500 query and 720 gallery images".
    """
    return "{:,} train, {:,} query and {:,} gallery images".format(*counts)


def build_datasets(source_directories: Mapping[str, Path], output_directory: Path) -> None:
    """Build the datasets of the given sources, skipping those that exist, and print their sizes.

    Args:
        source_directories: Each source's directory, by its key in `SOURCES`.
        output_directory: The directory that gets one subdirectory per dataset.

    Raises:
        ScoreError: If a source cannot be read or a dataset cannot be written.
    """
    pending = []
    for source_name, directory in source_directories.items():  # list every source first, to fail before writing
        dataset_names = []
        for name in SOURCES[source_name].datasets:
            if is_built(output_directory / name):
                print(f"{output_directory / name} already exists, and was skipped.")
            else:
                dataset_names.append(name)
        if dataset_names:
            with annotate_source_errors(source_name, directory):
                if not (rows := list(SOURCES[source_name].list_rows(directory.expanduser().absolute()))):
                    raise ScoreError(f"No images were found for {dataset_names[0]}.")
            pending.append((source_name, rows, dataset_names))
    for source_name, rows, dataset_names in pending:
        directory, counts = source_directories[source_name], count_split_sizes(build_table(rows))
        with annotate_source_errors(source_name, directory):
            source_images = load_images(rows)
        for name in dataset_names:
            simulate = SOURCES[source_name].datasets[name]
            with annotate_source_errors(source_name, directory):
                images = list(simulate(name, rows, source_images) if simulate else source_images)
            write_dataset(output_directory / name, rows, images)
            print(f"{output_directory / name}: {format_counts(counts)}")
            if counts != PHOTO_DATASET_SIZES[name]:
                expected_counts = format_counts(PHOTO_DATASET_SIZES[name])
                print(
                    f"warning: profiles will not accept this as {name}, which has {expected_counts}. "
                    f"Complete --{source_name}={directory}, delete {output_directory / name}, and build it again."
                )
