"""Resolve and validate a run before anything is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import attrs
import pandas as pd

from score.cache.store import Store
from score.config import Profile, Settings, build_validated, load_profile, resolve_settings
from score.data.dataset import SYNTHETIC_DATA, Dataset, Source, describe_data_source
from score.data.readers.benchmarks import CUHK03_BOXES
from score.data_manager.dataset_split import DatasetSplit
from score.data_manager.manager import DataManager
from score.data_manager.sources import as_source_list, is_synthetic
from score.errors import ScoreError
from score.io.paths import resolve_user_path, to_project_relative
from score.methods.base import Method
from score.methods.loader import MethodSpec, load_method
from score.runs.continuation import (
    check_continuable,
    check_fixed_settings,
    get_default_method,
    get_inherited_settings,
    open_previous_tests,
)
from score.runs.feature_extraction import check_postprocessing
from score.runs.records import DatasetRecord
from score.runs.results import Run, load_run
from score.runs.stage_settings import check_batch_size
from score.runtime import Runtime
from score.similarity.postprocessing import Postprocessing

REAL_IMAGES_PROFILE = "own-photos"
"""The default profile if `data` holds real images."""


class StageData(NamedTuple):
    """The training data of one stage.

    Attributes:
        number: The stage, counted from 1.
        splits: One training split, or all of them in joint training, or none with `epochs=0`.
    """

    number: int
    splits: list[DatasetSplit]


@dataclass
class Plan:
    """A run that is resolved and validated, but not yet trained.

    Attributes:
        method: The method's class, name and origin.
        options: The method's own settings.
        profile: The profile that supplied the defaults.
        settings: The trainer's settings.
        runtime: The device and the precision.
        store: The cache.
        previous_run: The run that this one continues.
        stages: The stages to train, without those of `previous_run`.
        tests: Every test set that is on disk, by dataset name. A dataset that is all training data has none.
        datasets: The datasets that `previous_run` was trained on, then the stream, then the unseen sets.
    """

    method: MethodSpec
    options: dict[str, Any]
    profile: Profile
    settings: Settings
    runtime: Runtime
    store: Store
    previous_run: Run | None
    stages: list[StageData]
    tests: dict[str, DatasetSplit]
    datasets: list[DatasetRecord]

    @property
    def postprocessing(self) -> Postprocessing:
        """The evaluation options."""
        return Postprocessing(self.settings.rerank, self.settings.camera_centering)

    def create_method(self) -> Method:
        """Return a new instance of the method, with its settings."""
        return self.method.method_class(**self.options)

    def describe_source(self, datasets: Sequence[DatasetRecord]) -> str:
        """Return a phrase that states what data the scores on `datasets` come from."""
        description = describe_data_source([(dataset["name"], dataset["kind"]) for dataset in datasets])
        if not self.settings.epochs:
            description += ", without training"
        if self.settings.validation:
            description += ", on validation identities"
        if options := self.postprocessing.describe_options():
            description += f", evaluated with {options}"
        return description

    def build_splits_table(self) -> pd.DataFrame:
        """Return the test rows of every dataset without a published split, with paths relative to the dataset."""
        tables = []
        recorded_names = set()
        if self.previous_run and self.previous_run.splits is not None:
            tables.append(self.previous_run.splits)
            recorded_names = set(self.previous_run.splits.dataset)
        for name, test in self.tests.items():
            has_published_split = test.dataset.benchmark and not test.dataset.is_split_generated
            if name not in recorded_names and not has_published_split:
                tables.append(test.table.assign(path=test.dataset.to_relative_paths(test.table.path), dataset=name))
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["path", "dataset"])


def resolve_request(
    method: str | type[Method] | None,
    profile_name: str | None,
    overrides: dict[str, Any],
    previous_run: Run | None = None,
) -> tuple[MethodSpec, Profile, Settings, dict[str, Any]]:
    """Resolve a run's method and settings, without opening any dataset.

    Args:
        method: The method, as for `score.train`.
        profile_name: The profile, as for `score.train`.
        overrides: The settings that replace the profile's.
        previous_run: The run that is continued, which supplies the defaults.

    Returns:
        The method, the profile, the trainer's settings and the method's settings.
    """
    profile = load_profile(profile_name or (previous_run.record["profile"] if previous_run else "demo"))
    method_spec = load_method(method or get_default_method(previous_run, profile))
    if previous_run:
        check_continuable(previous_run, method_spec, profile)
    previous_settings = get_inherited_settings(previous_run, method_spec) if previous_run else None
    with method_spec.import_scope.activate():
        settings, options = resolve_settings(profile, overrides, method_spec.method_class, previous_settings)
    if settings.weights not in ("none", "pretrained"):
        settings = attrs.evolve(settings, weights=str(resolve_user_path(settings.weights)))
    if previous_run:
        check_fixed_settings(previous_run, settings)
    return method_spec, profile, settings, options


def make_plan(
    method: str | type[Method] | None = None,
    profile: str | None = None,
    data: Sequence[Source] | Source | None = None,
    unseen: Sequence[Source] | Source = (),
    after: str | PathLike[str] | Run | None = None,
    store: str | PathLike[str] | DataManager | None = None,
    **overrides: Any,
) -> Plan:
    """Resolve the arguments of `score.train`, and open and validate the datasets.

    Args:
        method: The method.
        profile: The profile's name.
        data: The stream of training datasets.
        unseen: The test-only datasets.
        after: The run to continue.
        store: The cache directory, or a `DataManager`. Plans that share one open and validate each dataset once.
        **overrides: The settings that replace the profile's.

    Returns:
        The plan.
    """
    previous_run = after if isinstance(after, Run) or after is None else load_run(after)
    if previous_run and data is None:
        raise ScoreError(f"after={previous_run.directory} is given without `data`. Name the datasets to add to it.")
    cache = store.store if isinstance(store, DataManager) else Store(store)
    sources = [] if data is None else as_source_list(data)
    if not profile and not previous_run and not all(is_synthetic(source, cache) for source in sources):
        profile = REAL_IMAGES_PROFILE
    method_spec, loaded_profile, settings, options = resolve_request(method, profile, overrides, previous_run)
    runtime = Runtime.from_settings(settings.device, settings.precision, settings.compile)
    runtime = runtime.select_convolutions(settings.winograd, settings.precision)

    data_manager = store if isinstance(store, DataManager) else DataManager(cache)
    if data is None:
        sources = list(loaded_profile.streams[settings.order])
    if not sources:
        raise ScoreError(f"The stream is empty (data={data!r}, order={settings.order}). Name at least one dataset.")
    new_datasets = data_manager.open_datasets([*sources, *as_source_list(unseen)], loaded_profile, settings)
    settings = match_cuhk03_boxes(settings, new_datasets, overrides)

    previous_records = []
    previous_datasets = []
    if previous_run:
        previous_records = [record for record in previous_run.record["datasets"] if record["learned_at"]]
        check_new_dataset_names(new_datasets, previous_records)
        previous_datasets = open_previous_tests(previous_run, method_spec, loaded_profile, settings, data_manager)
    training_datasets = new_datasets[: len(sources)] if settings.epochs else []
    test_only_datasets = [*new_datasets[len(training_datasets) :], *previous_datasets]
    data_manager.validate(training_datasets, test_only_datasets, settings.size)

    tests = {}
    for dataset in (*previous_datasets, *new_datasets):
        if dataset.protocols:
            tests[dataset.name] = data_manager.get_split(dataset, False, settings.size)
    check_postprocessing(Postprocessing(settings.rerank, settings.camera_centering), tests.values())
    training_splits = [data_manager.get_split(dataset, True, settings.size) for dataset in training_datasets]

    first_number = len(previous_run.record["stages"]) + 1 if previous_run else 1
    if method_spec.method_class.joint or not training_datasets:
        stages = [StageData(first_number, sorted(training_splits, key=lambda split: split.content_hash))]
        learned_at = [first_number] * len(sources)
    else:
        stages = [StageData(number, [split]) for number, split in enumerate(training_splits, first_number)]
        learned_at = [stage_data.number for stage_data in stages]
    for stage_data in stages:
        if stage_data.number > 1:
            check_batch_size(stage_data.splits[0], settings, loaded_profile, method_spec.method_class)
    learned_at += [0] * (len(new_datasets) - len(sources))  # the unseen sets
    new_records = [
        build_dataset_record(data_manager.get_split(dataset, False, settings.size), stage_number)
        for dataset, stage_number in zip(new_datasets, learned_at, strict=True)
    ]
    for record, training_split in zip(new_records, training_splits, strict=False):
        record["train"] = training_split.content_hash
    return Plan(
        method=method_spec,
        options=options,
        profile=loaded_profile,
        settings=settings,
        runtime=runtime,
        store=data_manager.store,
        previous_run=previous_run,
        stages=stages,
        tests=tests,
        datasets=previous_records + new_records,
    )


def check_new_dataset_names(datasets: Sequence[Dataset], previous_records: Sequence[DatasetRecord]) -> None:
    """Raise if the run that is continued was trained on a dataset with the name of one of `datasets`."""
    previous_names = {record["name"] for record in previous_records}
    for dataset in datasets:
        if dataset.name in previous_names:
            raise ScoreError(
                f"The run given as `after` was already trained on a dataset called {dataset.name}. "
                "Remove it from `data` and `unseen`, or rename it."
            )


def match_cuhk03_boxes(settings: Settings, datasets: Sequence[Dataset], overrides: dict[str, Any]) -> Settings:
    """Return `settings` with `cuhk03_boxes` set to the variant of CUHK03 that a dataset's path selects, if any."""
    for dataset in datasets:
        if dataset.variant in CUHK03_BOXES and dataset.variant != settings.cuhk03_boxes:
            if "cuhk03_boxes" in overrides:
                raise ScoreError(
                    f"cuhk03_boxes={settings.cuhk03_boxes} does not match {dataset.origin}, which has "
                    f"{dataset.variant} boxes. Omit cuhk03_boxes, or give the path of the other variant."
                )
            return build_validated(Settings, attrs.asdict(settings) | {"cuhk03_boxes": dataset.variant})
    return settings


def build_dataset_record(test: DatasetSplit, learned_at: int) -> DatasetRecord:
    """Return the entry in run.json of the dataset that `test` belongs to."""
    dataset = test.dataset
    return {
        "name": dataset.name,
        "origin": dataset.name if dataset.source_type == SYNTHETIC_DATA else to_project_relative(dataset.origin),
        "test": test.content_hash,
        "protocols": list(dataset.protocols),
        "learned_at": learned_at,
        "kind": dataset.source_type,
        "variant": dataset.variant,
        "split": dataset.split_description,
    }
