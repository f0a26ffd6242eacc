"""Evaluate an encoder, or any function from images to features, on datasets."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import pandas as pd
from torch import Tensor

from score.cache.store import Store
from score.config import Profile, Settings, build_validated, load_profile
from score.data.dataset import SYNTHETIC_DATA, Dataset, Source
from score.data.synthetic.domains import DOMAINS
from score.data_manager.dataset_split import DatasetSplit
from score.data_manager.manager import DataManager
from score.data_manager.sources import as_source_list
from score.data_manager.validation import find_training_copies
from score.embedder import Embedder
from score.errors import ScoreError
from score.io.filenames import ENCODER_FILE, RUN_FILE
from score.io.progress import log_message
from score.retrieval.encoder_file import Provenance
from score.retrieval.loading import LoadedEmbedder, load_encoder
from score.runs.feature_extraction import CallableExtractor, TestFeatures, check_postprocessing
from score.runs.results import Run, load_run
from score.runs.saving import verify_checksums
from score.runtime import Runtime
from score.similarity.postprocessing import Postprocessing

if TYPE_CHECKING:
    from score.methods.base import Method


def find_owning_run(encoder: Any, weights_path: Path) -> Run | None:
    """Return `encoder` if it is a run, or else the saved run whose encoder file is `weights_path`, if there is one."""
    if isinstance(encoder, Run):
        return encoder
    if not weights_path.with_name(RUN_FILE).is_file():
        return None
    run = load_run(weights_path.parent)
    verify_checksums(run)
    return run if weights_path.samefile(run.directory / ENCODER_FILE) else None


def apply_run_split(dataset: Dataset, run: Run | None) -> Dataset | None:
    """Split a dataset as a run did.

    Args:
        dataset: A dataset without a split of its own. It may have been renamed or extended since the run.
        run: The encoder's run, if it is known.

    Returns:
        The dataset with the run's split. None unless it contains most test rows of one of the run's datasets, or any
        of the one that has its name.
    """
    if not run or run.splits is None or run.splits.empty or run.settings["validation"]:
        return None
    samples = set(zip(dataset.to_relative_paths(dataset.table.path), dataset.table.person, strict=True))
    match_scores = {}
    for name, test_rows in run.splits.groupby("dataset"):
        overlap = np.mean([sample in samples for sample in zip(test_rows.path, test_rows.person, strict=True)])
        match_scores[name] = overlap + (0.5 if name == dataset.name else 0)
    best_name = max(match_scores, key=match_scores.__getitem__)
    if match_scores[best_name] <= 0.5:
        return None
    return dataset.with_split(run.splits[run.splits.dataset == best_name])


def check_no_leakage(tests: list[DatasetSplit], provenance: Provenance) -> None:
    """Raise if a test set, other than a benchmark's, contains images that the encoder was trained on."""
    leaks: list[str] = []
    for test in tests:
        if not test.dataset.benchmark:
            leaks += find_training_copies(test, provenance.trained_on, "its training set")
    if leaks:
        summary = (
            "The encoder would be evaluated on its training images. "
            "Remove them from the test sets of `data`, or use the split_seed that it was trained with."
        )
        raise ScoreError("\n".join([summary, *leaks]))


def load_run_profile(run: Run) -> Profile:
    """Load the profile that sets the size of a run's synthetic datasets."""
    try:
        return load_profile(run.record["profile"])
    except ScoreError as error:
        raise ScoreError(
            f"The size of the run's synthetic datasets is set by its profile {run.record['profile']}, which cannot be "
            f"loaded. Restore it in params.yaml, or pass another as `profile`.\n{error}"
        ) from error


def apply_run_validation(dataset: Dataset, run: Run | None, settings: Settings) -> Dataset:
    """Select the validation identities of a synthetic dataset if the run did. Other data keeps its test set."""
    validation = run.settings["validation"] if run else 0
    if not validation:
        return dataset
    if dataset.source_type == SYNTHETIC_DATA:
        return dataset.apply_settings(attrs.evolve(settings, validation=validation))
    log_message(
        f"{dataset.name} is scored on its test set. The run's own scores are on validation identities "
        f"(validation={validation})."
    )
    return dataset


def check_run_synthetic_data(tests: list[DatasetSplit], run: Run) -> None:
    """Raise if one of the generated test sets `tests` differs from the one of that name that `run` was scored on."""
    recorded_hashes = {dataset["name"]: dataset["test"] for dataset in run.record["datasets"]}
    for test in tests:
        if recorded_hashes.get(test.dataset.name) not in (None, test.content_hash):
            raise ScoreError(
                f"{test.dataset.name} differs from the test set of that name that the run was scored on: split_seed, "
                f"the generator, or synthetic_people of the profile {run.record['profile']} has changed. Restore "
                "that, or pass `profile` to score the dataset as it is generated now."
            )


def check_encoder_synthetic_data(training_splits: list[DatasetSplit], provenance: Provenance) -> None:
    """Raise unless an encoder was trained on all of one of the generated `training_splits`, which shows their size."""
    if not any(np.isin(split.images.load_pixel_hashes(), provenance.trained_on).all() for split in training_splits):
        raise ScoreError(
            f"The size of {training_splits[0].dataset.name} depends on the profile, which `encoder` does not record. "
            "Give its run directory instead, or pass `profile`, such as profile=smoke."
        )


def evaluate_encoder(
    encoder: Source | Embedder | Callable[[Tensor], Any],
    data: Sequence[Source] | Source,
    device: str = "auto",
    store: Source | None = None,
    split_seed: int | None = None,
    *,
    method: "str | type[Method] | None" = None,
    height: int | None = None,
    width: int | None = None,
    profile: str | None = None,
    rerank: bool = False,
    camera_centering: bool = False,
    cmc: bool = False,
    precision: str = "auto",
) -> pd.DataFrame:
    """Evaluate an encoder on the test sets of `data`.

    Args:
        encoder: A run, its directory, an encoder file, a loaded encoder, or a function. A function takes uint8 RGB
            images [n, 3, height, width] on the device, and returns features [n, d].
        data: The datasets, as paths or names. One without a split gets the split that the encoder was trained with.
        device: The device, such as "cpu", or "auto".
        store: The cache directory.
        split_seed: The seed that splits a dataset without a split. By default the encoder's own.
        method: The user's method that modified the network in its `adapt` hook, if any.
        height: The input height of a function, by default 256.
        width: The input width of a function, by default 128.
        profile: The profile that sets the size of synthetic datasets. By default the run's, or demo for a function.
        rerank: Whether to apply k-reciprocal re-ranking. A run's own evaluation options are not inherited.
        camera_centering: Whether to first subtract from each feature the mean feature of its camera.
        cmc: Whether to add the column cmc, whose values are the arrays `Scores.cmc`.
        precision: The precision of the embedding, as for `load_encoder`.

    Returns:
        A row for each dataset and protocol, with the columns dataset, protocol, mAP, rank1, rank5, rank10, queries,
        unmatched, cameras and mINP. With an evaluation option, the column postprocessing names it.

    Raises:
        ScoreError: If a test set contains images that the encoder was trained on, or if the size of a
            synthetic dataset is unknown.
    """
    postprocessing = Postprocessing(rerank, camera_centering)
    embedder: Embedder | CallableExtractor
    run = None
    provenance = Provenance.create_empty(0)
    if callable(encoder):
        if precision != "auto":
            raise ScoreError(f"precision={precision} does not apply if `encoder` is a function. Omit it.")
        embedder = CallableExtractor(encoder, (height or 256, width or 128), Runtime.from_settings(device))
    elif height or width:
        raise ScoreError(
            f"height={height} and width={width} apply only if `encoder` is a function. "
            "Omit them: a saved encoder has its own input size."
        )
    else:
        embedder = load_encoder(encoder, device, precision, method)
        if isinstance(embedder, LoadedEmbedder):
            run = find_owning_run(encoder, embedder.path) if embedder.is_file_unchanged() else None
            provenance = embedder.provenance

    recorded_seed = run.settings["split_seed"] if run else provenance.split_seed
    overrides = {"cuhk03_boxes": run.settings["cuhk03_boxes"]} if run else {}
    overrides["split_seed"] = (recorded_seed or 0) if split_seed is None else split_seed
    overrides["height"], overrides["width"] = embedder.size
    settings = build_validated(Settings, overrides)

    sources = as_source_list(data)
    is_size_inferred = not profile and not callable(encoder) and any(source in DOMAINS for source in sources)
    data_profile = load_run_profile(run) if run and is_size_inferred else load_profile(profile or "demo")
    data_manager = DataManager(Store(store))
    datasets = []
    for dataset in data_manager.open_datasets(sources, data_profile, settings):
        dataset = apply_run_validation(dataset, run, settings)
        run_dataset = apply_run_split(dataset, run) if dataset.is_split_generated else None
        if run_dataset and settings.split_seed != recorded_seed:
            raise ScoreError(
                f"split_seed={settings.split_seed} does not match split_seed={recorded_seed}, with which the run "
                f"split {dataset.name}. Omit split_seed."
            )
        is_split_guessed = dataset.is_split_generated and not run_dataset and len(dataset.select_splits("train")) > 0
        if is_split_guessed and provenance.split_seed is None and split_seed is None:
            raise ScoreError(
                f"The dataset {dataset.name} has no split, and `encoder` does not record whom it was trained on. Give "
                "its run directory, or add a split column, or give a split_seed if it has seen none of these "
                "identities."
            )
        datasets.append(run_dataset or dataset)
    data_manager.validate([], datasets, embedder.size)

    tests = [data_manager.get_split(dataset, False, embedder.size) for dataset in datasets]
    if is_size_inferred:
        generated_tests = [test for source, test in zip(sources, tests, strict=True) if source in DOMAINS]
        if run:
            check_run_synthetic_data(generated_tests, run)
        else:
            training_splits = [data_manager.get_split(test.dataset, True, embedder.size) for test in generated_tests]
            check_encoder_synthetic_data(training_splits, provenance)
    check_no_leakage(tests, provenance)
    check_postprocessing(postprocessing, tests)
    result_rows = []
    with embedder.runtime.activate():
        for test in tests:
            for protocol, scores in TestFeatures(embedder, test, postprocessing).evaluate().items():
                result_rows.append({"dataset": test.dataset.name, "protocol": protocol, **scores.summary()})
                if cmc:
                    result_rows[-1]["cmc"] = scores.cmc
    return pd.DataFrame(result_rows)
