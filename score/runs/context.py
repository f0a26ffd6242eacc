"""The bookkeeping of a run in progress: report pending work, evaluate each stage, and assemble the result."""

from contextlib import ExitStack
from typing import Any, Self

import attrs
import torch
from tqdm import tqdm

from score.cache.versions import get_evaluation_code
from score.io.progress import create_progress_bar, log_message
from score.runs.evaluator import Evaluator
from score.runs.records import RunRecord, StageRecord, TestSelection
from score.runs.references import RunReferences
from score.runs.results import Run
from score.runs.stage_cache import CacheEntry, StageCache
from score.runs.stage_settings import describe_small_stage
from score.runs.tensorboard_log import check_tensorboard, log_finished_stage
from score.runs.time_estimate import describe_expected_time


def count_epochs(stage_cache: StageCache, entries: list[CacheEntry]) -> int:
    """Return the total number of epochs of these stages. The progress bar counts epochs."""
    settings = stage_cache.plan.settings
    return sum(settings.epochs if entry.stage_data.number == 1 else settings.later_epochs for entry in entries)


def check_method(stage_cache: StageCache) -> None:
    """Raise before training if the method or TensorBoard logging lacks a download or a library."""
    plan = stage_cache.plan
    with plan.method.import_scope.activate(), torch.random.fork_rng([]):
        plan.create_method().check(plan.settings)
    check_tensorboard(plan)


class RunContext:
    """The state of a run while its stages are trained or loaded, as a context manager.

    Args:
        stage_cache: The run's stages.
        progress: The progress bar of a larger job, which then checks the method and reports the pending stages itself.

    Attributes:
        plan: The run.
        references: The run's references to cache entries.
        evaluator: Computes the run's scores.
        missing_entries: The stages that were not cached at the start.
        stage_records: The records of the stages finished so far, including those of a run that is continued.
    """

    def __init__(self, stage_cache: StageCache, progress: tqdm | None = None) -> None:
        self.stage_cache = stage_cache
        self.plan = stage_cache.plan
        self.references = RunReferences(stage_cache)
        self.evaluator = Evaluator(self.plan)
        self.exit_stack = ExitStack()
        self.missing_entries = stage_cache.get_missing_entries()

        self.stage_records: list[StageRecord] = []
        if self.plan.previous_run:
            self.stage_records += self.plan.previous_run.record["stages"]
        if not self.is_code_current():
            log_message("The earlier stages were trained by other code. The run is marked as not current.")

        if self.missing_entries:
            self.references.write(is_finished=False)
            if progress is None:
                check_method(stage_cache)
                self.log_pending_work()
        if progress is None:
            num_epochs = count_epochs(stage_cache, self.missing_entries)
            progress = self.exit_stack.enter_context(create_progress_bar(self.plan.method.name, num_epochs))
        self.progress = progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.exit_stack.close()

    def log_pending_work(self) -> None:
        """Log which stages will be trained, how small ones are adjusted, and how long that will take."""
        log_message(self.references.describe_pending_stages(self.missing_entries))
        stages = [entry.stage_data for entry in self.missing_entries]
        for stage_data in stages:
            if description := describe_small_stage(self.plan.settings, stage_data.number, stage_data.splits):
                log_message(description)
        if self.plan.settings.backbone != "tiny":  # whose stages take seconds
            log_message(describe_expected_time(self.plan, stages))

    def is_code_current(self) -> bool:
        """Return whether every stage so far was trained by the current code version."""
        return all(record["code"] == self.stage_cache.code.version for record in self.stage_records)

    def evaluate_stage(self, entry: CacheEntry, tests: TestSelection) -> None:
        """Add a finished stage to the run, and evaluate it.

        Args:
            entry: The stage, which is in the cache.
            tests: Which scores to compute now.
        """
        stage_number = entry.stage_data.number
        record = entry.read_record()
        self.stage_records.append(record)
        self.evaluator.stage_directories[stage_number] = entry.directory
        if self.missing_entries:  # the keys of the following stages may depend on the files that this one has read
            self.references.write(is_finished=False)

        self.evaluator.should_retain_features = tests == "once"
        self.evaluator.get_stage_rows(stage_number, tests)
        if self.plan.settings.watch:
            result_rows = self.evaluator.get_stage_rows(stage_number, "learned")
            log_finished_stage(self.plan, record, result_rows)

    def finish_run(self, tests: TestSelection) -> Run:
        """Assemble the run after its last stage.

        Args:
            tests: Which scores to compute now.

        Returns:
            The run, whose evaluator computes any other score on demand.
        """
        plan = self.plan
        record: RunRecord = {
            "method": plan.method.name,
            "profile": plan.profile.name,
            "source": plan.describe_source(plan.datasets),
            "settings": attrs.asdict(plan.settings) | plan.options,
            "current": self.is_code_current(),
            "evaluation_code": get_evaluation_code(),
            "datasets": plan.datasets,
            "stages": self.stage_records,
            "results": self.evaluator.get_result_rows(tests),
        }
        if tests == "once":
            self.evaluator.evaluate_without_reindexing()
        self.references.write(is_finished=True)
        directories = [self.evaluator.stage_directories[stage_data.number] for stage_data in plan.stages]
        return Run(record, directories[-1], directories, plan.build_splits_table(), self.evaluator)
