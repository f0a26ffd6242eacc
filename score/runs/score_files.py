"""The score files in a stage's cache directory: their keys and their contents."""

from pathlib import Path
from typing import Any

import numpy as np

from score.data_manager.dataset_split import DatasetSplit
from score.io.hashing import hash_values
from score.io.records import read_record, write_record
from score.metrics import Scores
from score.similarity.postprocessing import Postprocessing

SUMMARY_FIELDS = ("mAP", "rank1", "rank5", "rank10", "queries", "unmatched", "cameras", "mINP")
MetricsByProtocol = dict[str, dict[str, Any]]
"""One test set's scores by protocol, as they are stored."""


def serialize_scores(scores_by_protocol: dict[str, Scores]) -> MetricsByProtocol:
    """Convert scores to JSON types, including each query's AP and the rank of its first true match."""
    serialized = {}
    for protocol, scores in scores_by_protocol.items():
        per_query = {"AP": np.nan_to_num(scores.AP).round(6).tolist(), "first": scores.first.tolist()}
        serialized[protocol] = scores.summary() | per_query
    return serialized


class ScoreFiles:
    """Read and write cached scores. A file's key is the encoder file, the test set, the code version and the options.

    Attributes:
        postprocessing: The evaluation options.
        loaded_scores: The contents of the complete files that have been read, by path.
    """

    def __init__(self, postprocessing: Postprocessing) -> None:
        self.postprocessing = postprocessing
        self.loaded_scores: dict[Path, MetricsByProtocol] = {}

    def get_path(self, weights_path: Path, test: DatasetSplit, code_version: str) -> Path:
        key = hash_values(weights_path.name, test.key, code_version, *self.postprocessing.list_enabled_options())
        return weights_path.with_name("scores") / f"{key}.json"

    def read_scores(self, weights_path: Path, test: DatasetSplit, code_version: str) -> MetricsByProtocol:
        """Return a file's contents, which are empty if it does not exist."""
        path = self.get_path(weights_path, test, code_version)
        if path in self.loaded_scores:
            return self.loaded_scores[path]
        scores = read_record(path) if path.exists() else {}
        if is_complete(scores):
            self.loaded_scores[path] = scores
        return scores

    def has_scores(self, weights_path: Path, test: DatasetSplit, code_version: str) -> bool:
        """Return whether nothing is left to compute: the file is complete, or its weights are gone."""
        scores = self.read_scores(weights_path, test, code_version)
        return is_complete(scores) or (bool(scores) and not weights_path.exists())

    def add_scores(self, weights_path: Path, test: DatasetSplit, code_version: str, scores: MetricsByProtocol) -> None:
        """Write `scores`. The values that the file already has are kept, because other hardware may round them."""
        stored_scores = self.read_scores(weights_path, test, code_version)
        merged_scores = {protocol: values | stored_scores.get(protocol, {}) for protocol, values in scores.items()}
        write_record(self.get_path(weights_path, test, code_version), merged_scores)


def is_complete(scores: MetricsByProtocol) -> bool:
    """Return whether a file has scores, with mINP beside each mAP. Releases before 0.7.0 stored no mINP.

    The scores without re-indexing are nested by gallery mode and never report mINP, so any such file is complete.
    """
    return bool(scores) and all("mINP" in values for values in scores.values() if "mAP" in values)
