"""Remove from a scorecard what must not enter git: absolute paths, and the labels and file names of private data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from score.cache.reads import Reads
from score.data.dataset import USER_DATA
from score.io.hashing import hash_values
from score.io.paths import find_project_root, to_project_relative
from score.runs.comparison import pseudonymize_queries
from score.runs.records import RunRecord, StageRecord

HASHED_PREFIX = "hashed:"


def hide_external_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with each path made relative to the project, or replaced if it is outside."""
    values = {name: to_project_relative(value) if isinstance(value, str) else value for name, value in settings.items()}
    return {name: "(external)" if str(value).startswith("/") else value for name, value in values.items()}


def hide_input_names(reads: Reads, dataset_directories: list[Path]) -> Reads:
    """Return `reads` with a hash for the name of each file that is outside the project or inside a dataset."""
    hidden = {}
    for name, state in reads.items():
        path = find_project_root() / name
        is_in_dataset = any(path.is_relative_to(directory) for directory in dataset_directories)
        is_data = is_in_dataset and not name.endswith(".py")
        if is_data or Path(name).is_absolute():
            hidden[HASHED_PREFIX + hash_values(name)] = state
        else:
            hidden[name] = state
    return hidden


def restore_input_names(reads: Reads, module_files: list[str]) -> Reads:
    """Undo `hide_input_names` for `module_files`. Any other hidden input then counts as changed."""
    names = {HASHED_PREFIX + hash_values(name): name for name in module_files}
    restored = {names.get(name, name): state for name, state in reads.items()}
    return {name: "unknown" if name.startswith(HASHED_PREFIX) else state for name, state in restored.items()}


def redact_record(record: RunRecord, dataset_directories: list[Path]) -> RunRecord:
    """Return a run's record without any absolute path or file name of a dataset."""
    stages: list[StageRecord] = []
    for stage in record["stages"]:
        reads = hide_input_names(stage.get("reads", {}), dataset_directories)
        stages.append(stage | {"settings": hide_external_paths(stage["settings"]), "reads": reads})
    datasets = [dataset | {"origin": dataset["name"]} for dataset in record["datasets"]]
    return record | {"settings": hide_external_paths(record["settings"]), "datasets": datasets, "stages": stages}


def redact_queries(queries: pd.DataFrame, record: RunRecord) -> pd.DataFrame:
    """Return per-query scores with numbers for the paths and identity labels of the user's own datasets."""
    private_names = {dataset["name"] for dataset in record["datasets"] if dataset["kind"] == USER_DATA}
    private_names |= set(queries.dataset[queries.path.str.startswith("/")])
    is_private = queries.dataset.isin(private_names)
    return queries.mask(is_private, pseudonymize_queries(queries), axis="index")
