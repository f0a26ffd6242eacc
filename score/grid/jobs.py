"""A run as a job in the calling process, and as a task that is sent to a worker."""

import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from score.cache.store import Store
from score.data_manager.manager import DataManager
from score.errors import ScoreError
from score.io.progress import create_progress_bar
from score.runs.context import count_epochs
from score.runs.plan import Plan, make_plan
from score.runs.records import TestSelection
from score.runs.references import RunReferences
from score.runs.results import Run
from score.runs.runner import train_stages
from score.runs.stage_cache import CacheEntry, StageCache


def plan_request(request: dict[str, Any], data_manager: DataManager) -> Plan:
    """Plan a request, given as the keyword arguments of `score.train`, with a shared data manager."""
    arguments: dict[str, Any] = request | {"store": data_manager}
    return make_plan(**arguments)


@dataclass
class WorkerTask:
    """The picklable callable that is sent to a worker.

    Attributes:
        request: The keyword arguments of `score.train`.
        code_version: The caller's code version, which the worker's must equal.
        tests: Which scores to compute.
        num_stages: If set, only so many of the plan's stages are trained, and none is evaluated.
        working_directory: The caller's working directory.
    """

    request: dict[str, Any]
    code_version: str
    tests: TestSelection
    num_stages: int | None = None
    working_directory: Path = field(default_factory=Path.cwd)

    def __call__(self, progress: Any = None, data_managers: dict[Any, DataManager] | None = None) -> None:
        """Train the run into the cache.

        Args:
            progress: The progress bar, which counts epochs. By default a new one.
            data_managers: By `store`, the data managers of this worker's earlier tasks. A missing one is added.
        """
        os.chdir(self.working_directory)
        data_managers = {} if data_managers is None else data_managers
        store = self.request.get("store")
        if store not in data_managers:
            data_managers[store] = DataManager(Store(store), quiet=True)
        stage_cache = StageCache(plan_request(self.request, data_managers[store]))
        if stage_cache.code.version != self.code_version:
            raise ScoreError(
                f"The worker's code version {stage_cache.code.version} differs from the caller's {self.code_version}. "
                "Restart the caller, so that both load the same code."
            )
        if self.num_stages is None:
            train_stages(stage_cache, self.tests, progress)
            return
        for entry in islice(stage_cache.iter_entries(), self.num_stages):
            if not entry.directory.exists():
                RunReferences(stage_cache).write(is_finished=False)
                description, num_epochs = f"stage {entry.stage_data.number}", count_epochs(stage_cache, [entry])
                stage_cache.train_if_missing(entry, progress or create_progress_bar(description, num_epochs))

    def checkpoint(self) -> Any:
        """Requeue the task, which then resumes from its checkpoint. Submitit calls this when Slurm preempts it."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class Job(NamedTuple):
    """A planned run in the calling process.

    Attributes:
        request: The keyword arguments of `score.train`.
        stage_cache: The run's stages.
        tests: Which scores to compute.
        missing_entries: The stages that were not cached when the job was planned.
    """

    request: dict[str, Any]
    stage_cache: StageCache
    tests: TestSelection
    missing_entries: list[CacheEntry]

    @classmethod
    def from_request(cls, request: dict[str, Any], stage_cache: StageCache, tests: TestSelection) -> "Job":
        """Create a job. A run given as `after` is detached from its plan, so that it can be sent to a worker."""
        previous_run = request.get("after")
        if isinstance(previous_run, Run):
            request = request | {"after": previous_run.detach()}
        return cls(request, stage_cache, tests, stage_cache.get_missing_entries())

    def create_task(self, num_stages: int | None = None) -> WorkerTask:
        """Return the task that trains this run, or only its first `num_stages` stages, in a worker."""
        return WorkerTask(self.request, self.stage_cache.code.version, self.tests, num_stages)

    @property
    def first_stage(self) -> Path | None:
        """The cache directory of the run's first stage, or None if that stage is already trained."""
        if self.missing_entries and self.missing_entries[0].stage_data is self.stage_cache.plan.stages[0]:
            return self.missing_entries[0].directory
        return None


def find_shared_first_stages(jobs: list[Job]) -> dict[Path, Job]:
    """Find the missing first stages that several jobs need. They are trained first, so that no worker waits for one.

    Args:
        jobs: The jobs.

    Returns:
        For each such stage's directory, one of the jobs that need it.
    """
    job_counts = Counter(job.first_stage for job in jobs)
    return {job.first_stage: job for job in jobs if job.first_stage and job_counts[job.first_stage] > 1}
