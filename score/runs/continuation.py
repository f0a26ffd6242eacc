"""Continue a finished run (`after=`): check the settings that must not change, and locate its test sets."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import attrs

from score.config import Profile, Settings
from score.data.dataset import Dataset, Source
from score.data_manager.dataset_split import DatasetSplit
from score.data_manager.manager import DataManager
from score.errors import ScoreError
from score.io.paths import find_project_root
from score.io.progress import log_message
from score.methods.loader import MethodSpec
from score.methods.registry import METHODS
from score.retrieval.loading import load_encoder
from score.runs.feature_extraction import TestFeatures
from score.runs.records import DatasetRecord
from score.runs.results import Run
from score.runs.saving import verify_checksums

MAP_TOLERANCE = 1.0
"""The points of mAP by which another device or precision may change a score."""
FIXED_SETTINGS = ("backbone", "height", "width", "pooling", "validation", "split_seed")
"""The settings of the network and of the data split, which are the same in all stages of a run."""


def get_default_method(previous_run: Run | None, profile: Profile) -> str:
    """Return the method for `method=None`: that of the run that is continued, or else the profile's."""
    if previous_run is None:
        return profile.method
    if previous_run.name not in METHODS:
        raise ScoreError(
            f"The run given as `after` used your own method {previous_run.name}. "
            "Give it again as `method`, as a class or as FILE.py:CLASS."
        )
    return previous_run.name


def check_continuable(previous_run: Run, method_spec: MethodSpec, profile: Profile) -> None:
    """Raise unless `previous_run` has intact weights and can be continued with this method and profile."""
    if method_spec.method_class.joint:
        raise ScoreError(
            f"method={method_spec.name} is joint training, which takes all datasets at once, so `after` cannot be "
            "continued with it. Start a new run on all datasets."
        )
    if not previous_run.settings["epochs"]:
        raise ScoreError(
            "The run given as `after` has epochs=0, which takes all datasets at once, so it cannot be continued. "
            "Start a new run on all datasets."
        )
    if method_spec.name != previous_run.name:
        raise ScoreError(
            f"The run given as `after` has method={previous_run.name}, and cannot be continued with "
            f"{method_spec.name}. Use the same method, or start a new run."
        )
    previous_profile = previous_run.record["profile"]
    if profile.name != previous_profile:
        raise ScoreError(
            f"profile={profile.name} does not match profile={previous_profile} of the run given as `after`, which "
            "keeps its settings. Omit profile, and change single settings instead."
        )
    verify_checksums(previous_run)


def get_inherited_settings(previous_run: Run, method_spec: MethodSpec) -> dict[str, Any]:
    """Return the settings that the further stages of `previous_run` inherit, and log any that no longer exists."""
    settings = method_spec.method_class.migrate_settings(previous_run.settings)
    for name, value in previous_run.settings.items():
        if name not in settings and value:
            log_message(
                f"The run given as `after` has {name}={value}, which is no longer a setting of {method_spec.name}. "
                "The new stages are trained without it."
            )
    return settings


def check_fixed_settings(previous_run: Run, settings: Settings) -> None:
    """Raise if `settings` train no stage, or differ from those of `previous_run` in one of `FIXED_SETTINGS`."""
    if not settings.epochs:
        raise ScoreError("epochs=0 trains no stage, so none can be added to `after`. Set epochs to 1 or more.")
    previous_settings = attrs.asdict(Settings()) | previous_run.settings
    for name in FIXED_SETTINGS:
        value, previous_value = getattr(settings, name), previous_settings[name]
        if value != previous_value:
            raise ScoreError(
                f"{name}={value} does not match {name}={previous_value} of the run given as `after`. "
                f"Omit {name}, or start a new run."
            )


def iter_candidate_sources(record: DatasetRecord, run: Run) -> Iterator[Source]:
    """Yield the possible locations of a run's dataset.

    These are its recorded path, its name (which is looked up in data/raw), and then each suffix of that path that
    exists below the project root or a parent of the run's directory.
    """
    yield record["origin"]
    yield record["name"]
    components = Path(record["origin"]).parts
    for start in range(len(components)):
        for base_directory in (find_project_root(), *run.directory.absolute().parents):
            path = base_directory.joinpath(*components[start:])
            if path.exists():
                yield path


def is_unchanged(
    test: DatasetSplit, record: DatasetRecord, run: Run, method_spec: MethodSpec, settings: Settings
) -> bool:
    """Return whether `test` is the test set that `record` describes.

    A record of format 1 has no content hash. The run's encoder must then reproduce the recorded scores.
    """
    if record["test"]:
        return test.content_hash == record["test"]
    embedder = load_encoder(run.directory, settings.device, settings.precision, method_spec.method_class)
    scores = TestFeatures(embedder, test, run.postprocessing).evaluate()
    recorded_scores = run.scores("last").query("dataset == @test.dataset.name").dropna(subset="mAP")
    return len(recorded_scores) == len(scores) and all(
        row.queries == scores[row.protocol].queries and abs(row.mAP - scores[row.protocol].mAP) <= MAP_TOLERANCE
        for row in recorded_scores.itertuples()
    )


def open_previous_tests(
    run: Run, method_spec: MethodSpec, profile: Profile, settings: Settings, data_manager: DataManager
) -> list[Dataset]:
    """Open the datasets that a run was trained on, to evaluate further stages on them.

    Args:
        run: The run that is continued.
        method_spec: Its method.
        profile: Its profile.
        settings: The settings of the further stages.
        data_manager: Opens the datasets.

    Returns:
        The datasets whose test sets are on disk and unchanged, each with the run's own split. The others are logged.
    """

    def open_if_unchanged(record: DatasetRecord, source: Source) -> Dataset | None:
        test_rows = run.splits[run.splits.dataset == record["name"]] if run.splits is not None else ()
        try:
            (dataset,) = data_manager.open_datasets([source], profile, attrs.evolve(settings, validation=0))
            if len(test_rows):
                dataset = dataset.with_split(test_rows)
            dataset = replace(dataset, name=record["name"])
            test = data_manager.get_split(dataset, False, settings.size)
            if list(dataset.protocols) != record["protocols"]:
                return None
            return dataset if is_unchanged(test, record, run, method_spec, settings) else None
        except ScoreError:
            return None

    datasets = []
    for record in run.record["datasets"]:
        if not record["learned_at"] or not record["protocols"]:
            continue
        for source in dict.fromkeys(iter_candidate_sources(record, run)):
            if dataset := open_if_unchanged(record, source):
                datasets.append(dataset)
                break
        else:
            log_message(
                f"{record['name']}: its test set is gone from {record['origin']}, or has changed, and is not scored."
            )
    return datasets
