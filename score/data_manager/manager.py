"""Open, validate and describe each dataset once, however many runs of one call use it."""

from collections.abc import Sequence
from typing import Any

from score.cache.store import Store
from score.config import Profile, Settings
from score.data.dataset import Dataset, Source
from score.data.readers.layout import ReaderOptions
from score.data_manager.dataset_split import DatasetSplit
from score.data_manager.sources import open_source
from score.data_manager.validation import find_leakage, validate_dataset
from score.errors import ScoreError
from score.io.progress import log_message


class DataManager:
    """Opens and validates datasets, and memoizes the results.

    Attributes:
        store: The cache for decoded images and synthetic datasets, which is created if necessary.
        quiet: Whether to omit each dataset's summary line.
        datasets: The opened datasets, by their source and the settings that affect them.
        splits: The splits, by the arguments of `get_split`.
        validated_keys: The arguments of each successful call of `validate`.
        described_datasets: The datasets whose summary is not logged again.
    """

    def __init__(self, store: Store, quiet: bool = False) -> None:
        self.store = store.initialize()
        self.quiet = quiet
        self.datasets: dict[Any, Dataset] = {}
        self.splits: dict[Any, DatasetSplit] = {}
        self.validated_keys: set[Any] = set()
        self.described_datasets: set[Dataset] = set()

    def open_datasets(self, sources: Sequence[Source], profile: Profile, settings: Settings) -> list[Dataset]:
        """Open datasets as a run with these settings uses them.

        Args:
            sources: Dataset names or paths.
            profile: The profile, which sets the size of synthetic datasets.
            settings: The trainer's settings.

        Returns:
            One dataset per source, after `Dataset.apply_settings`.

        Raises:
            ScoreError: With the failures of all sources in one message.
        """
        options = ReaderOptions(settings.cuhk03_boxes, settings.split_seed)
        datasets = []
        problems = []
        for source in sources:
            key = (source, options, profile.synthetic_people, settings.max_people, settings.validation)
            try:
                if key not in self.datasets:
                    self.datasets[key] = open_source(source, profile, options, self.store).apply_settings(settings)
                datasets.append(self.datasets[key])
            except ScoreError as error:
                problems.append(str(error))
        if problems:
            raise ScoreError("\n".join(problems))
        return datasets

    def get_split(self, dataset: Dataset, training: bool, size: tuple[int, int]) -> DatasetSplit:
        """Return a dataset's training or test set.

        Args:
            dataset: An output of `open_datasets`.
            training: True for the training set, False for the queries and the gallery.
            size: The image height and width.

        Returns:
            The split, which is the same object for equal arguments.
        """
        key = (dataset, training, size)
        if key not in self.splits:
            self.splits[key] = DatasetSplit.from_dataset(dataset, training, size, self.store)
        return self.splits[key]

    def validate(
        self, train_datasets: Sequence[Dataset], test_only_datasets: Sequence[Dataset], size: tuple[int, int]
    ) -> None:
        """Check the datasets of a run and decode their images into the cache, then log a summary of each.

        Args:
            train_datasets: The datasets that are trained on, and tested on if they have a test set.
            test_only_datasets: The datasets that are only tested on.
            size: The image height and width.

        Raises:
            ScoreError: With every problem in one message. Leakage is checked only if there is no other problem.
        """
        key = (*train_datasets, None, *test_only_datasets, size)
        if key in self.validated_keys:
            return
        datasets = [*train_datasets, *test_only_datasets]
        report_lines = []
        for index, dataset in enumerate(datasets):
            problems = list(validate_dataset(dataset, size, dataset in train_datasets, self.store))
            if any(other.name == dataset.name for other in datasets[:index]):
                problems.append(f"Another dataset of this run is also named {dataset.name}. Rename one of them.")
            if problems:
                report_lines.append(f"{dataset.origin}:")
                report_lines += [f"  - {problem}" for problem in problems]
        if not report_lines:
            train_splits = [self.get_split(dataset, True, size) for dataset in train_datasets]
            test_splits = [self.get_split(dataset, False, size) for dataset in datasets if dataset.protocols]
            report_lines = list(find_leakage(train_splits, test_splits))
        if report_lines:
            raise ScoreError("\n".join(["The data cannot be used.", *report_lines]))

        self.validated_keys.add(key)
        for dataset in datasets:
            if not self.quiet and dataset not in self.described_datasets:
                log_message(dataset.describe())
            self.described_datasets.add(dataset)
