"""Train runs as submitit jobs: one process per local GPU, or a job array on Slurm."""

import importlib.util
import os
import shlex
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from score.errors import ScoreError
from score.grid.jobs import Job, WorkerTask, find_shared_first_stages

DISABLE_SHELL_EXEC = "trap : EXIT"
"""Without it, bash replaces itself with its last command, and the job's ID, a process ID, differs from submitit's."""


def wait_for_error(submitted_job: Any) -> str | None:
    """Wait for a submitit job, and return its error and the path of its log, or None if it succeeds."""
    error = submitted_job.exception()
    if not error:
        return None
    lines = str(error).splitlines()
    cause = next((line for line in reversed(lines) if "Error: " in line), lines[0])
    return f"{cause}\n    log: {submitted_job.paths.stderr}"


def run_on_gpus(tasks: list[WorkerTask], log_directory: Path, workers: int = 0) -> list[str | None]:
    """Run each task in its own process on this machine.

    Args:
        tasks: The tasks.
        log_directory: The directory for submitit's files.
        workers: How many tasks run at a time, by default one per GPU. Further workers share the GPUs.

    Returns:
        Each task's error, or None where it succeeded.
    """
    import submitit
    import torch

    num_gpus = torch.cuda.device_count()
    num_workers = workers or num_gpus
    if not num_workers:
        raise ScoreError("executor=gpus found no GPU. Use executor=auto.")
    gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(num_gpus)))).split(",")
    free_gpu_ids: SimpleQueue[str] = SimpleQueue()
    for worker_index in range(num_workers):
        free_gpu_ids.put(gpu_ids[worker_index % len(gpu_ids)])
    pool = ThreadPoolExecutor(num_workers)

    def run_on_free_gpu(task: WorkerTask) -> str | None:
        gpu_id = free_gpu_ids.get()
        executor = submitit.LocalExecutor(log_directory)
        setup_commands = [DISABLE_SHELL_EXEC, f"export CUDA_VISIBLE_DEVICES={shlex.quote(gpu_id)}"]
        executor.update_parameters(timeout_min=10**6, setup=setup_commands)
        try:
            return wait_for_error(executor.submit(task))
        finally:
            free_gpu_ids.put(gpu_id)

    try:
        return list(pool.map(run_on_free_gpu, tasks))
    finally:  # after Ctrl-C, start no further task
        pool.shutdown(wait=False, cancel_futures=True)


def run_on_slurm(tasks: list[WorkerTask], log_directory: Path, **parameters: Any) -> list[str | None]:
    """Run the tasks as one Slurm job array.

    Args:
        tasks: The tasks.
        log_directory: The directory for submitit's files.
        **parameters: The parameters of submitit's `SlurmExecutor`, such as partition, time and gpus_per_node.

    Returns:
        Each task's error, or None where it succeeded.
    """
    import submitit

    try:
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=100)
        executor.update_parameters(**{"job_name": "score", "time": 240, **parameters})
        submitted_jobs = executor.submit_array(tasks)
    except (RuntimeError, ValueError) as error:
        raise ScoreError(
            f"Could not submit to Slurm with executor_options={parameters}. Correct them, or use another executor "
            f"if this machine has no Slurm. The cause: {error}"
        ) from error
    return [wait_for_error(job) for job in submitted_jobs]


SUBMITTERS: dict[str, Callable[..., list[str | None]]] = {"gpus": run_on_gpus, "slurm": run_on_slurm}


def submit_jobs(jobs: Mapping[Any, Job], executor: str, options: dict[str, Any]) -> dict[Any, str]:
    """Train jobs through submitit: the first stages that they share, and then the jobs themselves.

    Args:
        jobs: The jobs by name.
        executor: A key of `SUBMITTERS`.
        options: The executor's keyword arguments.

    Returns:
        The errors of the jobs that failed, by name.
    """
    if not importlib.util.find_spec("submitit"):
        raise ScoreError(f'executor={executor} needs submitit. In the checkout, run: pip install ".[grid]"')
    log_directory = next(iter(jobs.values())).stage_cache.plan.store.logs

    def run_tasks(tasks: dict[Any, WorkerTask]) -> dict[Any, str]:
        if not tasks:
            return {}
        errors = SUBMITTERS[executor](list(tasks.values()), log_directory, **options)
        return {name: error for name, error in zip(tasks, errors, strict=True) if error}

    shared_stages = find_shared_first_stages(list(jobs.values()))
    stage_tasks = {directory: job.create_task(num_stages=1) for directory, job in shared_stages.items()}
    stage_errors = run_tasks(stage_tasks)
    failures = {name: stage_errors[job.first_stage] for name, job in jobs.items() if job.first_stage in stage_errors}
    remaining_tasks = {name: job.create_task() for name, job in jobs.items() if name not in failures}
    return failures | run_tasks(remaining_tasks)
