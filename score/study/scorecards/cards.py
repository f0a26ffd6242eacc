"""Write and read scorecards, and check each against the request that it answers."""

import json
import lzma
import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from score.cache.reads import find_changed_inputs
from score.cache.versions import get_evaluation_code
from score.data_manager.manager import DataManager
from score.data_manager.sources import describe_missing_dataset
from score.errors import ScoreError
from score.grid.jobs import plan_request
from score.io.files import atomic_write
from score.io.hashing import hash_values
from score.io.paths import find_project_root
from score.io.progress import log_message
from score.io.records import FORMAT_VERSION, parse_record
from score.runs.results import Run
from score.runs.stage_cache import StageCache
from score.study.scorecards.dataset_hashes import record_dataset_hashes
from score.study.scorecards.keys import ScorecardRequest, describe_request
from score.study.scorecards.privacy import hide_external_paths, redact_queries, redact_record, restore_input_names

DIRECTORY = "data/scorecards"
SUFFIX = ".json.xz"
SCORE_TOLERANCE = 1e-4
"""How far a score may be from the mean over its queries, in points. Each query's AP is stored with six decimals."""


@dataclass(repr=False)
class Scorecard(Run):
    """A run's scores by stage, by query and without re-indexing. Its `directory` is the scorecard's file.

    Attributes:
        cross_model_scores: The table that `embedded_once` returns.
    """

    cross_model_scores: pd.DataFrame = field(default_factory=pd.DataFrame)

    def embedded_once(self) -> pd.DataFrame:
        """Return the recorded scores without re-indexing."""
        return self.cross_model_scores

    def save(self, out: str | PathLike[str]) -> None:
        """Raise, because a scorecard has no weights."""
        raise ScoreError(f"{self.directory} is a scorecard, which has no weights. Use study.train to get the model.")


def write_scorecard(run: Run, request: Mapping[str, Any], data_manager: DataManager) -> Path:
    """Write a run's scorecard, and record the hashes of its datasets.

    Args:
        run: A run that is in the cache.
        request: The keyword arguments of `score.train` that produced it.
        data_manager: Opens its datasets.

    Returns:
        The path of the scorecard.
    """
    description = describe_request(request, data_manager)
    plan = run.get_evaluator().plan
    splits = [*plan.tests.values(), *(split for stage_data in plan.stages for split in stage_data.splits)]
    origins = [split.dataset.origin for split in splits]
    dataset_directories = [origin.parent if origin.is_file() else origin for origin in origins]
    contents = {
        "run": redact_record(run.record | {"results": run.get_result_rows("all")}, dataset_directories),
        "queries": redact_queries(run.queries, run.record).to_dict("list"),
        "once": run.embedded_once().to_dict("list"),
    }
    card = {"format": FORMAT_VERSION, **contents, "checksum": hash_values(description.key, contents)}
    stem = re.sub(r"[^\w-]", "_", f"{run.record['profile']}-{run.name}-{run.settings['seed']}")
    path = find_project_root() / DIRECTORY / f"{stem}-{description.key}{SUFFIX}"
    record_dataset_hashes(description.datasets)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(lzma.compress(json.dumps(card).encode()))
    return path


def read_scorecard(path: Path) -> Scorecard:
    """Read a scorecard. Its checksum covers its contents and the key in its name; release 0.6.0 wrote none."""
    remedy = "Restore it, or delete it to train that run."
    try:
        contents, _ = parse_record(lzma.decompress(path.read_bytes()), path)
        card = Scorecard(contents["run"], path, cross_model_scores=pd.DataFrame(contents["once"]))
        card.queries = pd.DataFrame(contents["queries"])
        needs_checksum = "checksum" in contents or any("sources" in stage for stage in card.record["stages"])
    except (lzma.LZMAError, KeyError) as error:
        raise ScoreError(f"{path} is damaged. {remedy}") from error
    key = path.name.removesuffix(SUFFIX).rpartition("-")[2]
    if needs_checksum and contents.pop("checksum", None) != hash_values(key, contents):
        raise ScoreError(f"{path} was edited or renamed: its checksum does not match. {remedy}")
    return card


def iter_mismatches(card: Scorecard, request: ScorecardRequest) -> Iterator[str]:
    """Yield a phrase for each way in which a scorecard contradicts `request` or itself."""
    stages = card.record["stages"]
    if card.name not in request.method_names:
        yield f"its method is {card.name}"
    if card.postprocessing != request.postprocessing:
        yield f"it has {card.postprocessing}, not {request.postprocessing}"
    if [stage["data"] for stage in stages] != request.stage_data:
        yield "it was trained on other data"
    expected_tests = [(hashes.name, hashes.test.get_content_hash()) for hashes in request.datasets.values()]
    if [(dataset["name"], dataset["test"]) for dataset in card.record["datasets"]] != expected_tests:
        yield "it was tested on other data"
    for stage, settings in zip(stages, request.stage_settings, strict=False):
        for name, expected in hide_external_paths(settings).items():
            # The run's own record has the path of a weights file, where the stage's has its hash.
            records = [stage["settings"]] if name.endswith("weights") else [stage["settings"], card.settings]
            for recorded in records:
                if recorded.get(name, expected) != expected:
                    yield f"it has {name}={recorded[name]}, not {expected}"
    for row in card.scores("last").itertuples():
        queries = card.queries[(card.queries.dataset == row.dataset) & (card.queries.protocol == row.protocol)]
        map_error = abs(row.mAP - queries.AP.mean())
        rank1_error = abs(row.rank1 - 100 * (queries["rank"] == 1).mean())
        if not (map_error <= SCORE_TOLERANCE and rank1_error <= SCORE_TOLERANCE):  # also true for NaN
            yield f"its scores on {row.dataset} are not the means of its queries' scores"


def update_record(card: Scorecard, request: ScorecardRequest) -> None:
    """Add to a loaded scorecard what its key vouches for. One that was rekeyed records an earlier code version."""
    card.record["evaluation_code"] = get_evaluation_code()
    for stage, settings in zip(card.record["stages"], request.stage_settings, strict=True):
        stage["code"] = request.code_version
        stage["settings"] = dict(settings)
    for dataset, hashes in zip(card.record["datasets"], request.datasets.values(), strict=True):
        if dataset["learned_at"] and card.settings["epochs"]:
            dataset["train"] = hashes.train.get_content_hash()


def find_scorecard(request: ScorecardRequest) -> Scorecard | None:
    """Return the scorecard that answers `request`, if there is one.

    Raises:
        ScoreError: If a scorecard has the request's key and other contents.
    """
    for path in sorted((find_project_root() / DIRECTORY).glob(f"*-{request.key}{SUFFIX}")):
        card = read_scorecard(path)
        if mismatch := next(iter_mismatches(card, request), None):
            raise ScoreError(f"{path} does not match its run: {mismatch}. Restore it, or delete it to train that run.")
        for stage in card.record["stages"]:
            stage["reads"] = restore_input_names(stage["reads"], request.module_files)
        if not any(find_changed_inputs(stage["reads"]) for stage in card.record["stages"]):
            update_record(card, request)
            return card
    return None


def iter_descriptions(
    request: dict[str, Any], unseen: list[str], data_manager: DataManager
) -> Iterator[ScorecardRequest]:
    """Describe a request with all of the `unseen` sets, with those that are present, and with none, in this order."""
    if unseen != request["unseen"]:
        with suppress(ScoreError):  # an absent one has no recorded hashes
            yield describe_request(request | {"unseen": unseen}, data_manager)
    yield describe_request(request, data_manager)
    if request["unseen"]:
        yield describe_request(request | {"unseen": []}, data_manager)


def find_scorecards(
    requests: Mapping[Any, dict[str, Any]], unseen: list[str], data_manager: DataManager
) -> dict[Hashable, Run]:
    """Find the scorecards of the requests that the cache cannot answer without training, and report their number.

    Args:
        requests: The keyword arguments of `score.train`, by row label and seed. Their `unseen` sets are present.
        unseen: All unseen sets of the profile.
        data_manager: Opens their datasets.

    Returns:
        The scorecards by name.

    Raises:
        ScoreError: If a request has no scorecard, and cannot be trained because a dataset is absent.
    """
    cards: dict[Hashable, Run] = {}
    absent_datasets: dict[str, None] = {}
    untrainable_runs = []
    for name, request in requests.items():
        for description in iter_descriptions(request, unseen, data_manager):
            if card := find_scorecard(description):
                if description.absent_datasets or StageCache(plan_request(request, data_manager)).get_missing_entries():
                    cards[name] = card
                    absent_datasets |= dict.fromkeys(description.absent_datasets)
                break
        else:
            if description.absent_datasets:
                untrainable_runs.append(f"{name[0]} (seed {name[1]})")
                missing_names = description.absent_datasets
    if untrainable_runs:
        raise ScoreError(
            f"No scorecard in {DIRECTORY} matches the settings and the code of {', '.join(untrainable_runs)}, so "
            "training is needed. Install the datasets, or undo the change. After an edit to score/, try `make "
            "certify`.\n" + "\n".join(map(describe_missing_dataset, missing_names))
        )
    if cards:
        log_message(
            f"{len(cards)} of {len(requests)} runs are read from {DIRECTORY}. Delete those files to train the runs."
        )
    if absent_datasets:
        log_message(f"Absent datasets, against which the scorecards were not checked: {', '.join(absent_datasets)}.")
    return cards
