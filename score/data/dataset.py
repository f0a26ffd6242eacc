"""A dataset: one table of path, person, camera, outfit and split, with metadata about its origin."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from score.config import Settings
from score.data.readers.layout import Benchmark
from score.data.splits import has_tracker_ids, split_by_identity

Source = str | PathLike[str]
"""A path or, for a dataset, a name."""

# The values of `Dataset.source_type`, which are written to run.json.
USER_DATA = "your own data"
REAL_DATA = "real data"
SYNTHETIC_DATA = "synthetic data"

SIMULATED_DATASETS = ("market-changed", "ward-changed", "market-swapped", "ward-swapped")
"""The datasets of real photographs with simulated changes of clothes."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """The image paths and labels of one dataset. It holds no pixels.

    Attributes:
        name: The name in results.
        origin: The directory or manifest file that it was read from.
        table: One row per image, with the string columns path, person, camera, outfit and split. An empty label is
            unknown.
        split_description: Where the split came from, as written to run.json.
        is_split_generated: Whether this package generated the split or selected the queries.
        benchmark: The benchmark, if this is a complete copy of one. None for other data in a benchmark's layout.
        variant: The benchmark's variant, such as "V2" for MSMT17 or "labeled" for CUHK03.
        source_type: `USER_DATA`, `REAL_DATA` or `SYNTHETIC_DATA`.
        notes: What the reader ignored or renamed.
    """

    name: str
    origin: Path
    table: pd.DataFrame
    split_description: str
    is_split_generated: bool = False
    benchmark: Benchmark | None = None
    variant: str = ""
    source_type: str = USER_DATA
    notes: tuple[str, ...] = ()

    def select_splits(self, *names: str) -> pd.DataFrame:
        """Return the rows of the splits `names` ("train", "query" or "gallery"), concatenated in that order."""
        splits = self.table.split.to_numpy()
        return self.table.take(np.concatenate([np.flatnonzero(splits == name) for name in names]))

    @cached_property
    def is_training_only(self) -> bool:
        """Whether all rows are training data, so that the dataset has no score of its own."""
        return len(self.table) > 0 and bool((self.table.split == "train").all())

    @cached_property
    def protocols(self) -> tuple[str, ...]:
        """`same_clothes` and `changed_clothes` if a test identity has several outfits, else `general`, or none."""
        if self.is_training_only:
            return ()
        test_table = self.select_splits("query", "gallery")
        outfits_per_identity = test_table[test_table.outfit != ""].groupby("person").outfit.nunique()
        has_clothes_changes = (outfits_per_identity > 1).any()
        return ("same_clothes", "changed_clothes") if has_clothes_changes else ("general",)

    def to_relative_paths(self, paths: pd.Series) -> pd.Series:
        """Return `paths` relative to the dataset's directory, so that they stay valid when it is moved."""
        root = self.origin.parent if self.origin.is_file() else self.origin
        return paths.str.removeprefix(f"{root}{os.sep}")

    def apply_settings(self, settings: Settings) -> "Dataset":
        """Select and order the rows that a run uses.

        A user's rows are sorted by path, so that the manifest's row order does not affect results. A benchmark with
        the 500-identity rule keeps its first `max_people` training identities. With `validation`, that fraction of
        the training identities replaces the test set, unless the dataset has only tracker IDs.

        Args:
            settings: The trainer's settings.

        Returns:
            A copy of the dataset with those rows.
        """
        table = self.table if self.benchmark else self.table.sort_values("path", kind="stable")
        if self.benchmark and self.benchmark.identity_sort_key:
            train_identities = self.select_splits("train").person.unique()
            sorted_identities = sorted(train_identities, key=self.benchmark.identity_sort_key)  # type: ignore[arg-type]
            is_selected = table.person.isin(sorted_identities[: settings.max_people])
            table = table[(table.split != "train") | is_selected]

        is_train = table.split == "train"
        if not settings.validation or not is_train.any():
            return replace(self, table=table)
        if self.is_training_only and has_tracker_ids(table):
            return replace(self, table=table, notes=(*self.notes, "validation holds out no tracker IDs"))
        return replace(
            self,
            table=split_by_identity(table[is_train], settings.validation, settings.split_seed, "validation"),
            is_split_generated=True,
            split_description=f"validation people, split_seed={settings.split_seed}",
        )

    def with_split(self, recorded_split: pd.DataFrame) -> "Dataset":
        """Restrict the dataset to the test images that a run recorded.

        Args:
            recorded_split: The run's test rows, with the columns path (relative) and split.

        Returns:
            A copy of the dataset with only those images, each in its recorded split.
        """
        split_by_path = recorded_split.drop_duplicates("path").set_index("path").split
        splits = self.to_relative_paths(self.table.path).map(split_by_path)
        num_missing = len(recorded_split) - splits.count()
        notes = self.notes
        if num_missing > 0:
            notes = (*notes, f"{num_missing:,} of the run's test images are missing")
        table = self.table.assign(split=splits).dropna()
        return replace(self, table=table, split_description="the run's own", notes=notes)

    def describe(self) -> str:
        """Return one line with the dataset's counts, the origin of its split, and the reader's notes."""
        table = self.table
        split_sizes = [f"{(table.split == name).sum():,} {name}" for name in ("train", "query", "gallery")]
        num_outfits = len(table[table.outfit != ""].drop_duplicates(["person", "outfit"]))
        num_cameras = table.camera[table.camera != ""].nunique()
        num_without_camera = (table.camera == "").sum()

        camera_summary = f"{num_cameras or 'no'} cameras"
        if num_cameras and num_without_camera:
            camera_summary += f" and {num_without_camera:,} images without one"
        counts = [
            f"{table.person.nunique():,} identities",
            f"{len(table):,} images ({', '.join(split_sizes)})",
            camera_summary,
            f"{num_outfits:,} outfits" if num_outfits else "no outfits",
        ]
        name = f"{self.name} ({self.variant})" if self.variant else self.name
        clauses = [f"{name}: {', '.join(counts)}", f"split: {self.split_description}"]
        if self.is_training_only:
            clauses.append("all training data, so it has no score of its own")
        return "; ".join([*clauses, *self.notes]) + "."


def describe_data_source(datasets: list[tuple[str, str]]) -> str:
    """Describe the data that results were measured on, for the caption of a table or figure.

    Args:
        datasets: The `name` and `kind` of each dataset.

    Returns:
        A phrase such as "Measured on real data with simulated changes of clothes".
    """
    source_types = sorted({source_type for _, source_type in datasets})
    description = f"Measured on {' and '.join(source_types)}"
    is_simulated = any(name in SIMULATED_DATASETS for name, _ in datasets)
    return f"{description} with simulated changes of clothes" if is_simulated else description


class TrainingSet(NamedTuple):
    """The training data of one stage.

    Attributes:
        images: uint8 images, [n, 3, h, w].
        labels: Identity labels from 0, [n].
        cameras: Camera labels, [n].
        num_datasets: How many datasets were merged into it, which is 1 except in joint training.
    """

    images: np.ndarray
    labels: np.ndarray
    cameras: np.ndarray
    num_datasets: int = 1


def encode_labels(labels: pd.Series) -> np.ndarray:
    """Encode string labels [n] as int64 [n], numbered from 0 in order of first appearance."""
    return pd.factorize(labels)[0].astype(np.int64)
