"""The training or the test images of a dataset, decoded, with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from score.cache.image_cache import ImageCache, compute_image_key
from score.cache.store import Store
from score.data.dataset import Dataset, TrainingSet, encode_labels
from score.io.hashing import hash_values


class SplitHashes(NamedTuple):
    """The hashes from which a split's cache keys can be computed without the data.

    Attributes:
        images: The hash of the image files' contents.
        labels: The hash of the labels.
    """

    images: str
    labels: str

    def get_key(self, size: tuple[int, int], decoding_version: str) -> str:
        """Return the key of the images as they are decoded at `size`, with the labels."""
        return hash_values(compute_image_key(self.images, size, decoding_version), self.labels)

    def get_content_hash(self) -> str:
        """Return the hash of the files and the labels, which does not depend on the decoding."""
        return hash_values(self.images, self.labels)


@dataclass(frozen=True, eq=False)
class DatasetSplit:
    """The training set or the test set of one dataset, at one image size.

    Attributes:
        dataset: The dataset.
        table: One row per image. A training set has only person and camera, as integers from 0. A test set has the
            dataset's own rows, with the queries before the gallery.
        images: The decoded images, in the order of `rows`.
        labels_hash: The hash of every column of `rows` except path.
    """

    dataset: Dataset
    table: pd.DataFrame
    images: ImageCache
    labels_hash: str

    @classmethod
    def from_dataset(cls, dataset: Dataset, training: bool, size: tuple[int, int], store: Store) -> "DatasetSplit":
        """Select a split and hash its files. Images are decoded on first use.

        Args:
            dataset: The dataset, after `Dataset.apply_settings`.
            training: True for the training set, False for the queries and the gallery.
            size: The image height and width.
            store: The cache.

        Returns:
            The split.
        """
        table = dataset.select_splits("train") if training else dataset.select_splits("query", "gallery")
        images = ImageCache(table.path.tolist(), size, store)
        if training:  # outfit labels never reach a method
            table = pd.DataFrame({column: encode_labels(table[column]) for column in ("person", "camera")})
        labels = [table[column].tolist() for column in table if column != "path"]
        return cls(dataset, table, images, hash_values(labels))

    @property
    def hashes(self) -> SplitHashes:
        """The hashes of the image files and of the labels."""
        return SplitHashes(self.images.content_hash, self.labels_hash)

    @property
    def key(self) -> str:
        """The cache key of the decoded images and the labels."""
        return self.hashes.get_key(self.images.size, self.images.decoding_version)

    @property
    def content_hash(self) -> str:
        """The hash of the files and the labels, which does not depend on the decoding."""
        return self.hashes.get_content_hash()

    @property
    def num_usable_identities(self) -> int:
        """The number of identities with two or more images, which are those that the sampler draws."""
        return int((self.table.person.value_counts() > 1).sum())

    @property
    def num_queries(self) -> int:
        """The number of queries, which are the first rows of a test set."""
        return int((self.table.split == "query").sum())


def merge_splits(splits: Sequence[DatasetSplit]) -> TrainingSet:
    """Concatenate training sets. Identity and camera labels are offset, since datasets share neither.

    Args:
        splits: One training set per dataset.

    Returns:
        The images [n, 3, h, w], identity labels [n] and camera labels [n]. A single split's images stay
        memory-mapped.
    """
    arrays = [split.images.load_array() for split in splits]
    images = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    identity_ids, camera_ids = [], []
    num_identities = num_cameras = 0
    for split in splits:
        identity_ids.append(split.table.person + num_identities)
        camera_ids.append(split.table.camera + num_cameras)
        num_identities += split.table.person.nunique()
        num_cameras += split.table.camera.nunique()
    return TrainingSet(images, np.concatenate(identity_ids), np.concatenate(camera_ids), len(splits))
