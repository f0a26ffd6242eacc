"""Detect a dataset's format from its contents, and read it."""

from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path

import pandas as pd

from score.data.dataset import REAL_DATA, Dataset
from score.data.readers.benchmarks import BENCHMARKS, CUHK03_BOXES
from score.data.readers.cuhksysu import CUHK_SYSU
from score.data.readers.directories import read_identity_directories
from score.data.readers.layout import (
    Benchmark,
    ReaderOptions,
    ReadResult,
    build_table,
    count_split_sizes,
    list_subdirectories,
)
from score.data.readers.manifest import read_manifest
from score.data.readers.unseen import UNSEEN_BENCHMARKS
from score.data.splits import TEST_FRACTION, assign_query_or_gallery, has_tracker_ids, split_by_identity
from score.errors import ScoreError, check_choice
from score.labels import JUNK_IDENTITY

BENCHMARKS_BY_NAME = {benchmark.name: benchmark for benchmark in (*BENCHMARKS, CUHK_SYSU, *UNSEEN_BENCHMARKS)}
MANIFEST_FILE = "manifest.csv"
MAX_SEARCHED_SUBDIRECTORIES = 100
"""A directory with more subdirectories is assumed to have one per identity, and is not searched for datasets."""
PHOTO_DATASET_SIZES = {
    "market-changed": (3763, 1103, 4714),
    "ward-changed": (2365, 1719, 702),
    "cuhk03-part": (4878, 486, 1875),
    "market-swapped": (3763, 1103, 4714),
    "ward-swapped": (2365, 1719, 702),
    "caviar": (0, 500, 720),
    "pku-part": (0, 592, 592),
}
"""The datasets that `python -m score photo-stream` builds, with their train, query and gallery image counts."""
PHOTO_TEST_SET_OPTIONS = {"caviar": "--caviar", "pku-part": "--pku"}
"""The test-only datasets among them, each with the command-line option that it requires."""


def find_datasets(directory: Path, depth: int = 3) -> Iterator[tuple[Path, Benchmark | None]]:
    """Search a directory tree for manifests and benchmark layouts.

    Args:
        directory: The root of the search, which may itself be a dataset.
        depth: How many levels of subdirectories to search.

    Yields:
        Each dataset's directory, with the benchmark whose layout it has, or with None if it has a manifest.
    """
    if (directory / MANIFEST_FILE).is_file():
        yield directory, None
        return
    for benchmark in BENCHMARKS_BY_NAME.values():
        if benchmark.matches_layout(directory):
            yield directory, benchmark
            return
    if not depth:
        return
    subdirectories = list_subdirectories(directory)
    if len(subdirectories) <= MAX_SEARCHED_SUBDIRECTORIES:
        for subdirectory in subdirectories:
            yield from find_datasets(subdirectory, depth - 1)


def disambiguate_name(name: str) -> str:
    """Add a suffix to the name of a user's dataset if a benchmark or a photo-stream dataset has that name."""
    return f"{name} (own)" if name in BENCHMARKS_BY_NAME or name in PHOTO_DATASET_SIZES else name


def build_user_dataset(name: str, origin: Path, read_result: ReadResult, split_seed: int) -> Dataset:
    """Remove the junk images from a user's rows, and generate whatever part of the split they do not define.

    Args:
        name: The name of the manifest or directory.
        origin: Its path.
        read_result: The reader's output.
        split_seed: The seed of a generated split.

    Returns:
        The dataset. It counts as real data if it has the name and the split sizes of a photo-stream dataset. Tracker
        IDs without a split are all training data.
    """
    table, notes = read_result
    is_junk = table.person == JUNK_IDENTITY
    if is_junk.any():
        table = table[~is_junk]
        notes = [*notes, f"left out {is_junk.sum():,} junk images of person {JUNK_IDENTITY}"]
    if table.empty:
        raise ScoreError(f"{origin} has only junk images, with person={JUNK_IDENTITY}. Add identity labels.")
    dataset = Dataset(disambiguate_name(name), origin, table, "its own", notes=tuple(notes))

    if (table.split == "").all():
        if has_tracker_ids(table):
            description = "tracker IDs, since each identity has one camera"
            return replace(dataset, table=table.assign(split="train"), split_description=description)
        return replace(
            dataset,
            table=split_by_identity(table, TEST_FRACTION, split_seed),
            is_split_generated=True,
            split_description=f"split_seed={split_seed}",
        )
    is_test = table.split == "test"
    if is_test.any():
        test_splits = assign_query_or_gallery(table[is_test], split_seed)
        return replace(
            dataset,
            table=table.assign(split=table.split.mask(is_test, test_splits)),
            is_split_generated=True,
            split_description=f"its own, with queries by split_seed={split_seed}",
        )
    if count_split_sizes(table) == PHOTO_DATASET_SIZES.get(name):
        return replace(dataset, name=name, source_type=REAL_DATA)
    return dataset


def build_benchmark_dataset(benchmark: Benchmark, root: Path, options: ReaderOptions) -> Dataset:
    """Read a directory that has a benchmark's layout.

    Args:
        benchmark: The benchmark whose layout it has.
        root: The directory.
        options: The reader's options.

    Returns:
        The benchmark if the split sizes match it. Otherwise a user's dataset, named after `root`.
    """
    try:
        table = build_table(benchmark.read(root, options))
    except FileNotFoundError as error:
        raise ScoreError(
            f"{benchmark.title} lacks {error.filename}. Restore the layout {benchmark.expected_layout}"
        ) from error
    variant = benchmark.detect_variant(root, table)
    generated_description = f"split_seed={options.split_seed}"

    if count_split_sizes(table) in benchmark.sizes:
        return Dataset(
            name=benchmark.name,
            origin=root,
            table=table,
            split_description=generated_description if benchmark.is_split_generated else "published",
            is_split_generated=benchmark.is_split_generated,
            benchmark=benchmark,
            variant=variant,
            source_type=REAL_DATA,
        )
    return Dataset(
        name=disambiguate_name(root.resolve().name),
        origin=root,
        table=table,
        split_description=generated_description if benchmark.is_split_generated else "its own",
        is_split_generated=benchmark.is_split_generated,
        variant=variant,
        notes=(f"in the layout of {benchmark.title}, which has {sum(benchmark.sizes[0]):,} images",),
    )


def open_dataset(path: str | PathLike[str], options: ReaderOptions) -> Dataset:
    """Detect the format of the dataset at a path, and read its file names and labels.

    Args:
        path: A manifest, a directory with one subdirectory per identity, or a directory that contains exactly one
            benchmark or manifest. For CUHK03, it may also be the archive or a directory of extracted images.
        options: The reader's options.

    Returns:
        The dataset, before `Dataset.apply_settings`.
    """
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise ScoreError(f"There is no dataset at {path}: no such file or directory. Check the path.")
    if path.name == "cuhk-03.mat":
        path = path.parent
    if path.name in ("images_labeled", "images_detected"):
        options = replace(options, cuhk03_boxes=path.name.removeprefix("images_"))
        path = path.parent
    if path.is_file():
        name = path.parent.resolve().name if path.name.lower() == MANIFEST_FILE else path.stem
        return build_user_dataset(name, path, read_manifest(path), options.split_seed)

    candidates = list(find_datasets(path))
    if len(candidates) > 1:
        roots = ", ".join(str(root) for root, _ in candidates)
        raise ScoreError(f"{path} contains {len(candidates)} datasets. Pass one of: {roots}.")
    if not candidates:
        return build_user_dataset(path.resolve().name, path, read_identity_directories(path), options.split_seed)
    root, benchmark = candidates[0]
    if benchmark:
        return build_benchmark_dataset(benchmark, root, options)
    return open_dataset(root / MANIFEST_FILE, options)


def load_dataset(path: str | PathLike[str], cuhk03_boxes: str = "labeled", split_seed: int = 0) -> pd.DataFrame:
    """Read a whole dataset as a table, without decoding any image.

    The 500-identity rule is not applied: training does that.

    Args:
        path: A benchmark's directory, a manifest, or a directory with one subdirectory per identity.
        cuhk03_boxes: Which of CUHK03's bounding boxes to read, "labeled" or "detected".
        split_seed: The seed of the split, for a dataset that does not define one.

    Returns:
        One row per image, with the string columns path, person, camera, outfit and split. An empty label is unknown.
    """
    check_choice("cuhk03_boxes", cuhk03_boxes, CUHK03_BOXES)
    return open_dataset(path, ReaderOptions(cuhk03_boxes, split_seed)).table.reset_index(drop=True)
