"""The recorded hashes of the datasets of scorecards, which stand in for datasets that are not installed."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from score.config import Profile, Settings
from score.data.dataset import Source
from score.data_manager.dataset_split import SplitHashes
from score.io.hashing import hash_values
from score.io.paths import find_project_root, to_project_relative
from score.io.records import read_record, write_record

HASHES_FILE = "data/dataset_hashes.json"


class DatasetHashes(NamedTuple):
    """A dataset's name, and the hashes of its training and test splits."""

    name: str
    train: SplitHashes
    test: SplitHashes


def get_hashes_path() -> Path:
    return find_project_root() / HASHES_FILE


def read_dataset_hashes() -> dict[str, DatasetHashes]:
    """Return the recorded hashes of the datasets behind the project's scorecards, by dataset ID."""
    if not get_hashes_path().exists():
        return {}
    return {
        dataset_id: DatasetHashes(entry["name"], SplitHashes(**entry["train"]), SplitHashes(**entry["test"]))
        for dataset_id, entry in read_record(get_hashes_path())["datasets"].items()
    }


def record_dataset_hashes(datasets: Mapping[str, DatasetHashes]) -> None:
    """Add `datasets` to the recorded hashes, replacing those with the same IDs."""
    entries = {
        dataset_id: {"name": hashes.name, "train": hashes.train._asdict(), "test": hashes.test._asdict()}
        for dataset_id, hashes in sorted({**read_dataset_hashes(), **datasets}.items())
    }
    write_record(get_hashes_path(), {"datasets": entries})


def get_dataset_id(source: Source, profile: Profile, settings: Settings) -> str:
    """Return a hash of a dataset's name or path, and of the settings that select its rows."""
    selection = settings.max_people, settings.cuhk03_boxes, settings.validation, settings.split_seed
    return hash_values(to_project_relative(source), selection, profile.synthetic_people)
