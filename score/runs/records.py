"""The schemas of run.json and stage.json, and the migration from format 1."""

from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from score.errors import ScoreError
from score.io.records import parse_record

TestSelection = Literal["last", "learned", "all", "once"]
"""Which scores to compute or return.

last: every test set after the last stage.
learned: also each training dataset's test set after its own stage and every later one.
all: every test set after every stage.
once: `learned`, and the evaluation without re-indexing.
"""


class StageRecord(TypedDict):
    """The contents of stage.json.

    Attributes:
        key: The stage's cache key.
        stage: Its number, counted from 1.
        settings: The settings in the key.
        data: The keys of its training splits.
        code: The version of the code that trained it.
        versions: The versions of Python, of this package and of the main libraries.
        hardware: The device and the precision.
        compiled: Whether the step ran under `torch.compile`.
        finished: The time of completion, in ISO 8601.
        seconds: The duration of training.
        steps: The number of optimizer steps.
        losses: The mean of each loss term in each epoch.
        modules: A hash of what is used of each of the user's modules. Absent in format 1.
        reads: A hash of each input that the user's code read. Absent in format 1.
        sources: The syntax hash of each of the package's modules that training can import. Absent before 0.7.0.
    """

    key: str
    stage: int
    settings: dict[str, Any]
    data: list[str]
    code: str
    versions: dict[str, str]
    hardware: str
    compiled: bool
    finished: str
    seconds: float
    steps: int
    losses: list[dict[str, float]]
    modules: NotRequired[dict[str, str]]
    reads: NotRequired[dict[str, str]]
    sources: NotRequired[dict[str, str]]


class DatasetRecord(TypedDict):
    """A dataset's entry in run.json.

    Attributes:
        name: Its name.
        origin: Its path, relative to the project if it is inside, or the name of a synthetic dataset.
        test: A hash of the test files and labels. That of format 1 can no longer be computed, and is read as None.
        protocols: The protocols that it is evaluated under. Empty if it is all training data.
        learned_at: The stage that trained on it, or 0 for an unseen set.
        kind: Whether it is synthetic data, real data or the user's own.
        variant: The variant of a benchmark, such as CUHK03's type of boxes.
        split: A description of its train/test split.
        train: A hash of the training files and labels, if it was trained on. Absent before 0.7.0.
    """

    name: str
    origin: str
    test: str | None
    protocols: list[str]
    learned_at: int
    kind: str
    variant: str
    split: str
    train: NotRequired[str]


class ResultRow(TypedDict):
    """One test set's scores under one protocol after one stage. They are None if it is no longer on disk.

    Attributes:
        stage: The stage, counted from 1.
        dataset: The dataset's name.
        protocol: general, same_clothes or changed_clothes.
        mAP: The mean average precision. It and the other metrics are in percent.
        rank1: The CMC at rank 1.
        rank5: The CMC at rank 5.
        rank10: The CMC at rank 10.
        queries: The number of queries that have a true match.
        learned_at: The stage that trained on the dataset, or 0 for an unseen set.
        source: A phrase that states what data the scores come from.
        unmatched: The number of queries without a true match, which are left out.
        cameras: Which images have a camera label: all, some or none.
        mINP: The mean inverse negative penalty. Absent or None for scores that were stored before release 0.7.0.
    """

    stage: int
    dataset: str
    protocol: str
    mAP: float | None
    rank1: float | None
    rank5: float | None
    rank10: float | None
    queries: int | None
    learned_at: int
    source: str
    unmatched: int | None
    cameras: str | None
    mINP: NotRequired[float | None]


class RunRecord(TypedDict):
    """The contents of run.json.

    Attributes:
        method: The method's name.
        profile: The profile's name.
        source: A phrase that states what data the scores come from.
        settings: The trainer's and the method's settings.
        current: Whether all stages were trained by the code version that finished the run.
        datasets: The stream, and then the unseen sets.
        stages: The record of each stage.
        results: The scores.
        checksums: The hashes of the weights files of a saved run, by file name.
        evaluation_code: The versions of decoding and evaluation behind the last stage's scores. Absent before 0.7.0.
    """

    method: str
    profile: str
    source: str
    settings: dict[str, Any]
    current: bool
    datasets: list[DatasetRecord]
    stages: list[StageRecord]
    results: list[ResultRow]
    checksums: NotRequired[dict[str, str]]
    evaluation_code: NotRequired[dict[str, str]]


def read_run_record(path: Path) -> RunRecord:
    """Read a run.json of any format, and return it in the current one."""
    record, format_version = parse_record(path.read_bytes(), path)
    if missing_keys := RunRecord.__required_keys__ - record.keys():
        raise ScoreError(
            f"{path} is damaged, or was not written by score: it lacks the keys {sorted(missing_keys)}. "
            "Save the run again."
        )
    return cast(RunRecord, migrate_format_1(record) if format_version == 1 else record)


def migrate_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Add the fields of format 2 in place, and express how the run was trained in the current settings."""
    sources = {row["dataset"]: row["source"] for row in record["results"]}
    data_types = ("synthetic data", "real data", "your own data")
    for dataset in record["datasets"]:
        source = sources[dataset["name"]]
        data_type = next(data_type for data_type in data_types if data_type in source)
        dataset |= {"test": None, "kind": data_type, "variant": "", "split": ""}
    for row in record["results"]:
        row |= {"unmatched": None, "cameras": None}
    if record["method"] == "lstkc":  # it ignored this setting
        record["settings"]["fusion"] = "measured"
    if record["method"] in ("dask", "lwf", "patchkd", "crl"):
        record["settings"]["unit_triplet"] = True
    if record["method"] in ("praka", "fcs"):
        record["settings"]["temperature"] = 1.0
    return record
