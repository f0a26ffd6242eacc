"""Compute a run's scores on first use, and cache each in its stage's directory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from score.cache.versions import get_version
from score.data_manager.dataset_split import DatasetSplit
from score.embedder import Embedder
from score.errors import ScoreError
from score.io.filenames import ENCODER_FILE, STAGE_FILE, UNFUSED_FILE
from score.io.records import read_record
from score.retrieval.encoder_file import read_encoder
from score.runs.cross_model_evaluation import GALLERY_MODE_LABELS, evaluate_cross_model
from score.runs.feature_extraction import TestFeatures
from score.runs.plan import Plan
from score.runs.records import ResultRow, TestSelection
from score.runs.results import is_selected
from score.runs.score_files import SUMMARY_FIELDS, MetricsByProtocol, ScoreFiles, serialize_scores


class Evaluator:
    """Compute a run's scores on demand, and cache them on disk.

    Attributes:
        plan: The run.
        last_stage_number: Its last stage, counted from 1.
        stage_directories: The directories of the stages that are in the cache, by stage number.
        score_files: The cached scores under the run's evaluation options.
        should_retain_features: Whether `evaluate_without_reindexing` will follow, so that the features that it needs
            are worth keeping in memory until then.
        retained_features: Those features, by weights file and test set.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.last_stage_number = plan.stages[-1].number
        self.stage_directories: dict[int, Path] = {}
        if plan.previous_run:
            for record in plan.previous_run.record["stages"]:
                directory = plan.store.stages / record["key"]
                if directory.exists():
                    self.stage_directories[record["stage"]] = directory
        self.score_files = ScoreFiles(plan.postprocessing)
        self.should_retain_features = False
        self.retained_features: dict[tuple[Path, DatasetSplit], TestFeatures] = {}

    @cached_property
    def evaluation_version(self) -> str:
        return get_version("evaluation")

    @cached_property
    def cross_model_version(self) -> str:
        return get_version("cross-model-evaluation")

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Enter the method's import scope and the run's runtime settings."""
        plan = self.plan
        with (
            plan.method.import_scope.activate(),
            plan.runtime.activate(plan.settings.deterministic, plan.settings.threads),
        ):
            yield

    def get_weights_path(self, stage_number: int, unfused: bool = False) -> Path:
        """Return a stage's encoder file, or with `unfused` the one before fusion if fusion changed the weights."""
        directory = self.stage_directories[stage_number]
        if unfused and (directory / UNFUSED_FILE).exists():
            return directory / UNFUSED_FILE
        return directory / ENCODER_FILE

    def load_embedder(self, weights_path: Path) -> Embedder:
        """Load a stage's encoder. It is compiled only if the stage's training step was."""
        runtime = self.plan.runtime
        was_compiled = runtime.compile != "never" and read_record(weights_path.with_name(STAGE_FILE))["compiled"]
        encoder = read_encoder(weights_path, runtime, self.plan.method.method_class)
        return Embedder(encoder, runtime, was_compiled and runtime.should_compile(np.inf), weights_path)

    def get_test_features(self, embedder: Embedder, test: DatasetSplit) -> TestFeatures:
        """Return a test set's features, and retain them if the evaluation without re-indexing will need them."""
        assert embedder.path
        features = self.retained_features.get((embedder.path, test)) or TestFeatures(
            embedder, test, self.plan.postprocessing
        )
        learned_at = next(record["learned_at"] for record in self.plan.datasets if record["name"] == test.dataset.name)
        if self.should_retain_features and learned_at:
            gallery_directory = self.stage_directories.get(learned_at)
            query_directory = self.stage_directories.get(self.last_stage_number)
            if embedder.path.parent in (gallery_directory, query_directory):
                self.retained_features[embedder.path, test] = features
        return features

    def load_or_compute_scores(
        self,
        weights_path: Path,
        tests: Sequence[DatasetSplit],
        code_version: str,
        compute_scores: Callable[[TestFeatures], MetricsByProtocol],
    ) -> list[MetricsByProtocol]:
        """Read scores from the cache, after computing those that it lacks.

        Args:
            weights_path: The encoder file to evaluate.
            tests: The test sets.
            code_version: The version of the code behind `compute_scores`, which is part of the cache key.
            compute_scores: Computes one test set's scores from its features.

        Returns:
            The scores of each test set.
        """
        score_files = self.score_files
        if not all(score_files.has_scores(weights_path, test, code_version) for test in tests):
            with self.plan.store.lock(weights_path.parent.name), self.activate():
                embedder = self.load_embedder(weights_path)
                for test in tests:
                    if not score_files.has_scores(weights_path, test, code_version):
                        scores = compute_scores(self.get_test_features(embedder, test))
                        score_files.add_scores(weights_path, test, code_version, scores)
        return [score_files.read_scores(weights_path, test, code_version) for test in tests]

    def get_scores(
        self, stage_number: int, dataset_names: Sequence[str], unfused: bool = False
    ) -> dict[str, MetricsByProtocol]:
        """Evaluate one stage on several test sets.

        Args:
            stage_number: The stage, counted from 1.
            dataset_names: The test sets.
            unfused: Whether to evaluate the weights before fusion.

        Returns:
            The scores by dataset name, without the test sets that are not on disk. Empty if the stage is not cached.
        """
        available_names = [name for name in dataset_names if name in self.plan.tests]
        if not available_names or stage_number not in self.stage_directories:
            return {}
        scores = self.load_or_compute_scores(
            self.get_weights_path(stage_number, unfused),
            [self.plan.tests[name] for name in available_names],
            self.evaluation_version,
            lambda features: serialize_scores(features.evaluate()),
        )
        return dict(zip(available_names, scores, strict=True))

    def select_datasets(self, stage_number: int, tests: TestSelection) -> list[str]:
        """Return the names of the datasets that `tests` selects after a stage."""
        return [
            dataset["name"]
            for dataset in self.plan.datasets
            if is_selected(stage_number, dataset["learned_at"], self.last_stage_number, tests)
        ]

    def get_recorded_rows(self, stage_number: int) -> dict[tuple[str, str], dict[str, Any]]:
        """Return the values that the continued run has for a stage under the same options, by (dataset, protocol)."""
        previous_run = self.plan.previous_run
        if not previous_run or previous_run.postprocessing != self.plan.postprocessing:
            return {}
        return {
            (row["dataset"], row["protocol"]): {name: value for name, value in row.items() if value is not None}
            for row in previous_run.get_result_rows()
            if row["stage"] == stage_number
        }

    def get_stage_rows(self, stage_number: int, tests: TestSelection, unfused: bool = False) -> list[ResultRow]:
        """Return one stage's results. The scores that a continued run has recorded are reused, and completed.

        Args:
            stage_number: The stage, counted from 1.
            tests: Which test sets to include.
            unfused: Whether to evaluate the weights before fusion.

        Returns:
            A row for each selected dataset and protocol.
        """
        recorded_rows = {} if unfused else self.get_recorded_rows(stage_number)
        complete_names = {name for (name, _), row in recorded_rows.items() if "mINP" in row}
        selected_names = self.select_datasets(stage_number, tests)
        pending_names = [name for name in selected_names if name not in complete_names]
        computed_scores = self.get_scores(stage_number, pending_names, unfused)

        result_rows = []
        for dataset in self.plan.datasets:
            name = dataset["name"]
            if name not in selected_names:
                continue
            for protocol in dataset["protocols"]:
                scores = computed_scores.get(name, {}).get(protocol, {}) | recorded_rows.get((name, protocol), {})
                row = {
                    "stage": stage_number,
                    "dataset": name,
                    "protocol": protocol,
                    **{field: scores.get(field) for field in SUMMARY_FIELDS},
                    "learned_at": dataset["learned_at"],
                    "source": self.plan.describe_source([dataset]),
                }
                result_rows.append(cast(ResultRow, row))
        return result_rows

    def get_result_rows(self, tests: TestSelection, unfused: bool = False) -> list[ResultRow]:
        """Return `get_stage_rows` of all stages, in order."""
        result_rows = []
        for stage_number in range(1, self.last_stage_number + 1):
            result_rows += self.get_stage_rows(stage_number, tests, unfused)
        return result_rows

    def count_pending_images(self, tests: TestSelection) -> int:
        """Return how many images must still be embedded for the scores that `tests` selects."""
        evaluations = []
        for stage_number in self.stage_directories:
            for name in self.select_datasets(stage_number, tests):
                evaluations.append((stage_number, name, self.evaluation_version))
        if tests == "once":
            for name in self.get_training_stages():
                evaluations.append((self.last_stage_number, name, self.cross_model_version))

        num_images = 0
        for stage_number, name, code_version in evaluations:
            test = self.plan.tests.get(name)
            weights_path = self.get_weights_path(stage_number)
            if test and not self.score_files.has_scores(weights_path, test, code_version):
                num_images += len(test.table)
        return num_images

    def get_training_stages(self) -> dict[str, int]:
        """Return the stage that trained on each dataset, by name, except for unseen and training-only datasets."""
        datasets = [dataset for dataset in self.plan.datasets if dataset["learned_at"] and dataset["protocols"]]
        return {dataset["name"]: dataset["learned_at"] for dataset in datasets}

    def get_query_scores(self) -> pd.DataFrame:
        """Return the table of `Run.queries`."""
        dataset_names = self.select_datasets(self.last_stage_number, "last")
        tables = []
        for name, scores_by_protocol in self.get_scores(self.last_stage_number, dataset_names).items():
            test = self.plan.tests[name]
            query_rows = test.table[: test.num_queries]
            paths = test.dataset.to_relative_paths(query_rows.path).to_numpy()
            for protocol, scores in scores_by_protocol.items():
                columns = {
                    "dataset": name,
                    "protocol": protocol,
                    "path": paths,
                    "person": query_rows.person.to_numpy(),
                    "AP": scores["AP"],
                    "rank": scores["first"],
                }
                tables.append(pd.DataFrame(columns).query("rank > 0"))
        if not tables:
            return pd.DataFrame(columns=["dataset", "protocol", "path", "person", "AP", "rank"])
        return pd.concat(tables, ignore_index=True)

    def evaluate_without_reindexing(self) -> pd.DataFrame:
        """Return the table of `Run.embedded_once`."""
        training_stages = self.get_training_stages()
        num_missing_stages = self.last_stage_number - len(self.stage_directories)
        missing_names = [name for name in training_stages if name not in self.plan.tests]
        if num_missing_stages > 0 or missing_names:
            raise ScoreError(
                f"embedded_once needs every stage and test set of the run, but {num_missing_stages} stages are missing "
                f"from the cache, and the missing test sets are {missing_names}. Restore them, or train the run again."
            )

        def compute_scores(final_features: TestFeatures) -> MetricsByProtocol:
            test = final_features.test
            learned_at = training_stages[test.dataset.name]
            later_numbers = range(learned_at + 1, self.last_stage_number + 1)
            later_directories = [self.stage_directories[number] for number in later_numbers]
            embedder = self.load_embedder(self.get_weights_path(learned_at))
            indexed_features = self.get_test_features(embedder, test)
            method_class = self.plan.method.method_class
            return evaluate_cross_model(indexed_features, final_features, later_directories, method_class)

        self.should_retain_features = True
        reindexed_scores = self.get_scores(self.last_stage_number, list(training_stages))
        cross_model_scores = self.load_or_compute_scores(
            self.get_weights_path(self.last_stage_number),
            [self.plan.tests[name] for name in training_stages],
            self.cross_model_version,
            compute_scores,
        )
        self.should_retain_features = False
        self.retained_features = {}

        result_rows = []
        for name, scores_by_mode in zip(training_stages, cross_model_scores, strict=True):
            for mode, scores_by_protocol in {"again": reindexed_scores[name], **scores_by_mode}.items():
                for protocol, scores in scores_by_protocol.items():
                    labels = {"dataset": name, "protocol": protocol, "gallery": GALLERY_MODE_LABELS[mode]}
                    result_rows.append(labels | {"mAP": scores["mAP"], "rank1": scores["rank1"]})
        return pd.DataFrame(result_rows, columns=["dataset", "protocol", "gallery", "mAP", "rank1"])
