"""The checks before training or evaluation. They report every problem of a dataset, with its file and row."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from score.cache.image_cache import ImageCache
from score.cache.store import Store
from score.data.dataset import Dataset
from score.data.decoding import ImageDecodeError, decode_images
from score.data.readers.manifest import describe_rows
from score.data_manager.dataset_split import DatasetSplit
from score.errors import ScoreError
from score.protocols import GroundTruth

MAX_REPORTED = 20
MIN_TRAINING_IDENTITIES = 2
TRAINING_ONLY_REMEDY = "To train on all images without a score, give every row of a manifest split=train."


def format_row_numbers(table: pd.DataFrame) -> str:
    """Return the manifest's row numbers in parentheses, or nothing if `table` is not from a manifest."""
    return f" ({describe_rows(table.index.sort_values())})" if table.index.name == "row" else ""


def format_example(table: pd.DataFrame) -> str:
    """Return "such as", followed by the first row's path and number."""
    return f"such as {table.path.iloc[0]}{format_row_numbers(table.iloc[:1])}"


def validate_dataset(dataset: Dataset, size: tuple[int, int], is_trained_on: bool, store: Store) -> Iterator[str]:
    """Check one dataset's labels, protocols and image files.

    Args:
        dataset: The dataset, after `Dataset.apply_settings`.
        size: The image height and width.
        is_trained_on: False if the dataset is only tested on.
        store: The cache, which receives the decoded images.

    Yields:
        A message for each problem.
    """
    train_table = dataset.select_splits("train")
    test_table = dataset.select_splits("query", "gallery")

    overlap = test_table[test_table.person.isin(train_table.person.unique())]
    if len(overlap):
        identities = overlap.person.unique()
        yield (
            f"{len(identities)} identities are in both train and test: {', '.join(identities[:MAX_REPORTED])}"
            f"{format_row_numbers(overlap)}. Assign each identity to only one of them."
        )
    duplicates = dataset.table[dataset.table.path.duplicated()]
    if len(duplicates) and not dataset.benchmark:
        yield f"{len(duplicates)} images are listed more than once, {format_example(duplicates)}. List each once."
    num_usable_identities = int((train_table.person.value_counts() > 1).sum())
    if is_trained_on and num_usable_identities < MIN_TRAINING_IDENTITIES:
        yield (
            f"{num_usable_identities} training identities have two or more images, and training needs "
            f"{MIN_TRAINING_IDENTITIES}. Add identities or images. {TRAINING_ONLY_REMEDY}"
        )
    if not dataset.is_training_only:
        yield from validate_protocols(dataset)
    elif not is_trained_on:
        yield (
            f"All {len(train_table):,} images are training data (split: {dataset.split_description}), so there is "
            "nothing to evaluate. Train on this dataset, or add test identities that appear in two cameras."
        )

    used_tables = (train_table, test_table) if is_trained_on else (test_table,)
    for table in used_tables:
        if len(table):
            yield from validate_images(table, size, store)


def validate_protocols(dataset: Dataset) -> Iterator[str]:
    """Yield a message for each reason why the test set cannot be evaluated."""
    query_table = dataset.select_splits("query")
    gallery_table = dataset.select_splits("gallery")
    if query_table.empty or gallery_table.empty:
        yield (
            f"There are {len(query_table)} query and {len(gallery_table)} gallery images, and evaluation needs both. "
            "Add test images, or correct the split column."
        )
        return
    cameras = {*query_table.camera.unique(), *gallery_table.camera.unique()}
    if len(cameras) == 1 and cameras != {""}:
        yield (
            f"All test images come from a single camera, {cameras.pop()!r}, and matches within a camera do not count. "
            f"Add test images from a second camera. {TRAINING_ONLY_REMEDY}"
        )
        return
    try:
        ground_truth = GroundTruth(query_table, gallery_table)
    except ScoreError as error:
        yield str(error)
        return
    for protocol in dataset.protocols:
        if not ground_truth.has_valid_query(protocol):
            yield (
                f"No query has a match from another camera in the gallery under the protocol {protocol}. "
                "Add gallery images of the query identities, or correct the camera and outfit labels. "
                f"{TRAINING_ONLY_REMEDY}"
            )


def validate_images(table: pd.DataFrame, size: tuple[int, int], store: Store) -> Iterator[str]:
    """Yield a message for each unreadable image. The check decodes into the cache, so valid data is decoded once."""
    try:
        ImageCache(table.path.tolist(), size, store).load_array()
        return
    except ImageDecodeError as error:
        reasons = error.reasons
        is_complete = error.is_complete
    if not is_complete:  # some files are missing, and the others have not been tried
        remaining_paths = [path for path in table.path if path not in reasons]
        try:
            for _ in decode_images(remaining_paths, (8, 8)):
                pass
        except ImageDecodeError as error:
            reasons |= error.reasons

    unreadable = table[table.path.isin(list(reasons))].drop_duplicates("path")
    for index, path in enumerate(unreadable.path[:MAX_REPORTED]):
        yield f"{path}{format_row_numbers(unreadable.iloc[[index]])}: {reasons[path]}. Replace or omit the image."
    unreported = unreadable.iloc[MAX_REPORTED:]
    if len(unreported):
        yield f"{len(unreported):,} more files cannot be read, {format_example(unreported)}."


def find_leakage(train_splits: Sequence[DatasetSplit], test_splits: Sequence[DatasetSplit]) -> Iterator[str]:
    """Find images with identical pixels under two paths, where they would inflate a score.

    The benchmarks' published splits are not checked, within one benchmark or between two.

    Args:
        train_splits: The training sets of a run.
        test_splits: Its test sets.

    Yields:
        A message for each test set that overlaps a training set, and each whose gallery has copies of queries.
    """
    for test_split in test_splits:
        for train_split in train_splits:
            if train_split.dataset.benchmark and test_split.dataset.benchmark:
                continue
            train_hashes = train_split.images.load_pixel_hashes()
            train_description = f"the training set of {train_split.dataset.name}"
            yield from find_training_copies(test_split, train_hashes, train_description)
        if not test_split.dataset.benchmark:
            yield from find_query_copies(test_split)


def find_training_copies(test_split: DatasetSplit, train_hashes: np.ndarray, train_description: str) -> Iterator[str]:
    """Find test images that were trained on.

    Args:
        test_split: A test set.
        train_hashes: The pixel hashes of the training images, uint64 [n].
        train_description: What to call the training set in the message.

    Yields:
        One message if there are any.
    """
    copies = test_split.table[np.isin(test_split.images.load_pixel_hashes(), train_hashes)]
    if len(copies):
        yield (
            f"{test_split.dataset.name}: {len(copies):,} test images are also in {train_description}, "
            f"{format_example(copies)}. Remove them from the test set."
        )


def find_query_copies(test_split: DatasetSplit) -> Iterator[str]:
    """Yield one message if any query has a copy in the gallery that the same-camera rule does not exclude."""
    table = test_split.table.assign(
        pixel_hash=test_split.images.load_pixel_hashes(), row_index=np.arange(len(test_split.table))
    )
    query_table = table[: test_split.num_queries]
    gallery_table = table[test_split.num_queries :]
    # A query excludes at most one pair of identity and camera, so two distinct pairs per hash are enough.
    gallery_table = gallery_table.drop_duplicates(["pixel_hash", "person", "camera"]).groupby("pixel_hash").head(2)

    pairs = query_table.merge(gallery_table, on="pixel_hash", suffixes=("", "_copy"))
    is_excluded = (pairs.person == pairs.person_copy) & (pairs.camera == pairs.camera_copy) & (pairs.camera != "")
    pairs = pairs[~is_excluded]
    if len(pairs):
        copied_queries = test_split.table.iloc[pairs.row_index.unique()]
        yield (
            f"{test_split.dataset.name}: {len(copied_queries):,} queries have the same pixels as a gallery image, "
            f"{format_example(copied_queries)} and {pairs.path_copy.iloc[0]}. Remove the copies. "
            f"If they are a tracker's repeated frames, no score would be meaningful. {TRAINING_ONLY_REMEDY}"
        )
