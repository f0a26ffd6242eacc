"""Plan, check and train many runs. Workers only fill the cache, from which the caller then loads each run."""

import traceback
from collections.abc import Hashable, Mapping
from typing import Any

import attrs

from score.cache.store import Store
from score.data_manager.manager import DataManager
from score.errors import ScoreError, check_choice
from score.grid.clusters import submit_jobs
from score.grid.jobs import Job, plan_request
from score.grid.process_pool import run_in_process_pool
from score.io.files import write_text
from score.io.hashing import hash_values
from score.io.ownership import is_user_file
from score.io.progress import create_progress_bar, log_message
from score.runs.context import check_method, count_epochs
from score.runs.records import TestSelection
from score.runs.references import RunReferences
from score.runs.results import Run
from score.runs.runner import train_stages
from score.runs.stage_cache import StageCache
from score.runs.stage_training import build_planned_encoder

EXECUTORS = ("auto", "cores", "here", "gpus", "slurm")


def plan_jobs(requests: Mapping[Any, dict[str, Any]], executor: str, tests: TestSelection) -> dict[Any, Job]:
    """Plan and validate every request.

    Args:
        requests: The keyword arguments of `score.train`, by name.
        executor: One of `EXECUTORS`. Under `auto` and `cores`, a CPU run with `threads=0` gets one thread, so that its
            results do not depend on the number of cores.
        tests: Which scores the jobs compute.

    Returns:
        The jobs by name.
    """
    data_managers: dict[Any, DataManager] = {}
    jobs = {}
    for name, request in requests.items():
        store = request.get("store")
        if store not in data_managers:
            data_managers[store] = DataManager(Store(store))
        plan = plan_request(request, data_managers[store])
        if executor in ("auto", "cores") and plan.runtime.device.type == "cpu" and not plan.settings.threads:
            request = request | {"threads": 1}
            plan.settings = attrs.evolve(plan.settings, threads=1)
        jobs[name] = Job.from_request(request, StageCache(plan), tests)
    return jobs


def check_jobs(jobs: list[Job]) -> None:
    """Build each encoder and download all weights in this process, which shows errors and is likelier to be online."""
    checked_configs = set()
    for job in jobs:
        plan = job.stage_cache.plan
        encoder_config = plan.settings.backbone, plan.settings.weights, plan.settings.size, plan.settings.pooling
        if encoder_config not in checked_configs and job.missing_entries[0].parent is None:
            build_planned_encoder(plan)
            checked_configs.add(encoder_config)
        check_method(job.stage_cache)


def log_pending_jobs(jobs: list[Job], num_requests: int) -> None:
    """Log how many stages will be trained, and why any of them is trained again."""
    stage_directories = {entry.directory for job in jobs for entry in job.missing_entries}
    plan = jobs[0].stage_cache.plan
    hardware = plan.runtime.describe(threads=plan.settings.threads)
    log_message(f"Training {len(stage_directories)} stages for {len(jobs)} of {num_requests} runs, each on {hardware}.")

    explanations = set()
    for job in jobs:
        if explanation := RunReferences(job.stage_cache).explain_retraining(job.missing_entries[0]):
            explanations.add((job.stage_cache.plan.method.name, explanation))
    for method_name, explanation in sorted(explanations):
        log_message(f"{method_name}: {explanation}")


def count_pending_epochs(jobs: list[Job]) -> int:
    """Return the epochs of all missing stages. A stage that several jobs share counts once."""
    epochs_by_directory = {}
    for job in jobs:
        for entry in job.missing_entries:
            epochs_by_directory[entry.directory] = count_epochs(job.stage_cache, [entry])
    return sum(epochs_by_directory.values())


def format_error(error: Exception) -> str:
    """Return an error's type and message, and the innermost line of the user's own code in its traceback."""
    message = f"{type(error).__name__}: {error}"
    user_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    if user_frames:
        frame = user_frames[-1]
        message += f"\n    in {frame.name}, line {frame.lineno}: {frame.line}"
    return message


def train_all(
    requests: Mapping[Any, dict[str, Any]], executor: str = "auto", tests: TestSelection = "all", **options: Any
) -> dict[Hashable, Run]:
    """Train many runs, as `score.train(**request)` would. All are validated first, and a failure stops no other run.

    Args:
        requests: The keyword arguments of `score.train`, by name.
        executor: `cores` for a process pool, `here` for this process, `gpus` for one process per GPU, or `slurm`.
            `auto` is `cores` on a CPU and `here` on a GPU.
        tests: Which scores to compute now. The others are computed on first use.
        **options: `workers` for `auto`, `cores` and `gpus`, or the parameters of submitit's `SlurmExecutor`.

    Returns:
        The runs by name.

    Raises:
        ScoreError: At the end, if any run failed. It names each one, with its log.
    """
    check_choice("executor", executor, EXECUTORS)
    if executor != "slurm":
        for option in options:
            check_choice(f"option of the executor {executor}", option, () if executor == "here" else ("workers",))
    jobs = plan_jobs(requests, executor, tests)
    pending_jobs = {name: job for name, job in jobs.items() if job.missing_entries}

    failures: dict[Any, str] = {}
    num_local_epochs = 0
    if pending_jobs:
        check_jobs(list(pending_jobs.values()))
        log_pending_jobs(list(pending_jobs.values()), len(jobs))
        if executor in ("gpus", "slurm"):
            failures = submit_jobs(pending_jobs, executor, options)
        else:
            num_local_epochs = count_pending_epochs(list(pending_jobs.values()))

    runs = {}
    first_error = None
    with create_progress_bar(f"{len(jobs)} runs", num_local_epochs) as progress:
        if executor in ("auto", "cores"):
            cpu_jobs = [job for job in jobs.values() if job.stage_cache.plan.runtime.device.type == "cpu"]
            run_in_process_pool(cpu_jobs, progress, **options)
        for name, job in jobs.items():
            if name in failures:
                continue
            try:
                runs[name] = train_stages(job.stage_cache, tests, progress)  # loads what the workers have trained
            except Exception as error:
                log_path = job.stage_cache.plan.store.logs / f"{hash_values(str(name))}.log"
                write_text(log_path, traceback.format_exc())
                failures[name] = f"{format_error(error)}\n    log: {log_path}"
                first_error = first_error or error
                log_message(f"{name} failed. The other runs continue.")
    if failures:
        lines = [f"  {name}: {message}" for name, message in failures.items()]
        raise ScoreError("\n".join([f"{len(failures)} of {len(requests)} runs failed.", *lines])) from first_error
    return runs
