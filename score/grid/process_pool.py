"""Train runs in parallel on a CPU, with one thread each, in joblib's process pool."""

import io
import os
import tempfile
import threading
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from joblib import Parallel, cpu_count, delayed, parallel_config
from tqdm import tqdm

from score.data_manager.manager import DataManager
from score.grid.jobs import Job, WorkerTask, find_shared_first_stages
from score.grid.memory import count_saved_bytes
from score.io.progress import log_message
from score.runs.context import count_epochs
from score.runs.evaluator import Evaluator
from score.runs.plan import Plan
from score.runs.stage_training import build_planned_encoder

MIN_PIXELS_FOR_POOL = 2e7
"""The number of training pixels below which starting the workers takes longer than they save."""
WORKER_BASE_BYTES = 10**9
"""The memory that a worker takes with its libraries, before it trains."""
CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


class SharedProgress:
    """A worker's substitute for the progress bar: one counter in a memory-mapped file, which the caller polls.

    Attributes:
        finished_epochs: The task's counter, [1].
    """

    def __init__(self, progress_path: Path, task_index: int) -> None:
        self.finished_epochs = np.load(progress_path, mmap_mode="r+")[task_index : task_index + 1]

    def update(self, num_epochs: float) -> None:
        self.finished_epochs += num_epochs

    def set_description_str(self, text: str, refresh: bool) -> None: ...


@lru_cache(maxsize=1)
def get_data_managers(progress_path: Path) -> dict[Any, DataManager]:
    """Return a worker's data managers by `store`. A later pool has another `progress_path`, so it rereads the data."""
    return {}


def run_task(task: WorkerTask, progress_path: Path, task_index: int) -> str:
    """Run a task in a worker, and return what it printed.

    An exception is suppressed: the caller then trains the run itself, and reports the error.
    """
    os.environ["TQDM_DISABLE"] = "1"
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output), suppress(Exception):
        task(SharedProgress(progress_path, task_index), get_data_managers(progress_path))
    return output.getvalue()


def estimate_pixels(job: Job) -> float:
    """Estimate a job's remaining work, in training pixels. Embedding an image costs about a third of training on it."""
    plan = job.stage_cache.plan
    settings = plan.settings
    batch_size = settings.people_per_batch * settings.images_per_person
    num_views = 1 + plan.options["second_view"]
    num_training_images = 0.0
    for entry in job.missing_entries:
        splits = entry.stage_data.splits
        images_per_epoch = sum(settings.epoch_steps * batch_size or len(split.table) for split in splits)
        num_training_images += count_epochs(job.stage_cache, [entry]) * images_per_epoch * num_views

    evaluator = Evaluator(plan)
    for entry in job.stage_cache.iter_entries():
        evaluator.stage_directories[entry.stage_data.number] = entry.directory
    num_test_images = evaluator.count_pending_images(job.tests)
    return (num_training_images + num_test_images / 3) * settings.height * settings.width


def estimate_worker_bytes(plan: Plan) -> float:
    """Estimate a worker's memory: its libraries, five copies of the weights, and 1.5 times two views' activations."""
    encoder = build_planned_encoder(plan)

    def count_forward_bytes(num_images: int) -> int:
        return count_saved_bytes(lambda: encoder(torch.zeros(num_images, 3, *encoder.size)))

    with plan.method.import_scope.activate(), torch.random.fork_rng([]):
        weight_bytes = sum(parameter.nbytes for parameter in encoder.parameters())
        two_image_bytes = count_forward_bytes(2)
        four_image_bytes = count_forward_bytes(4)
    bytes_per_image = (four_image_bytes - two_image_bytes) / 2  # the difference excludes the saved weights
    batch_size = plan.settings.people_per_batch * plan.settings.images_per_person
    return WORKER_BASE_BYTES + 5 * weight_bytes + 1.5 * 2 * batch_size * bytes_per_image


def get_available_memory() -> float:
    """Return the available bytes, within the cgroup's limit if there is one."""
    available_bytes = psutil.virtual_memory().available
    limit = CGROUP_LIMIT_PATH.read_text().strip() if CGROUP_LIMIT_PATH.exists() else "max"
    if limit == "max":
        return available_bytes
    return min(available_bytes, int(limit) - psutil.Process().memory_info().rss)


def count_workers(jobs: list[Job]) -> int:
    """Return how many workers the cores and the memory allow, at most one per job."""
    distinct_plans = {}
    for job in jobs:
        plan = job.stage_cache.plan
        if plan.previous_run is None:
            settings = plan.settings
            batch_size = settings.people_per_batch * settings.images_per_person
            distinct_plans[settings.backbone, settings.size, settings.trained_blocks, batch_size] = plan
    worker_bytes = max(map(estimate_worker_bytes, distinct_plans.values()), default=get_available_memory())
    num_threads = max(job.stage_cache.plan.settings.threads for job in jobs)
    return int(min(cpu_count() // num_threads, len(jobs), get_available_memory() // worker_bytes))


def schedule_tasks(jobs: list[Job], num_workers: int) -> list[WorkerTask]:
    """Divide jobs into tasks, in an order that keeps every worker busy until the end.

    The shared first stages come first, and the jobs that wait for them last. The last `num_workers + 1` jobs advance
    in rounds of one stage each, or else one worker could train a whole run while the others are idle.

    Args:
        jobs: The jobs, with the largest first.
        num_workers: The number of processes.

    Returns:
        The tasks, in the order in which they must start.
    """
    shared_stages = find_shared_first_stages(jobs)
    training_jobs = [job for job in jobs if job.missing_entries]
    training_jobs.sort(key=lambda job: job.first_stage in shared_stages)
    num_whole_jobs = len(training_jobs) - num_workers - 1 if len(training_jobs) > num_workers else len(training_jobs)
    whole_jobs, interleaved_jobs = training_jobs[:num_whole_jobs], training_jobs[num_whole_jobs:]

    tasks = [job.create_task(num_stages=1) for job in shared_stages.values()]
    tasks += [job.create_task() for job in whole_jobs]
    num_rounds = max((len(job.missing_entries) for job in interleaved_jobs), default=0)
    for num_remaining_stages in reversed(range(1, num_rounds)):
        for job in interleaved_jobs:
            if num_remaining_stages < len(job.missing_entries) - (job.first_stage in shared_stages):
                tasks.append(job.create_task(len(job.stage_cache.plan.stages) - num_remaining_stages))
    tasks += [job.create_task() for job in interleaved_jobs]
    return tasks + [job.create_task() for job in jobs if not job.missing_entries]


def run_in_process_pool(jobs: list[Job], progress: tqdm, workers: int = 0) -> None:
    """Fill the cache in parallel, if that is worthwhile. The caller trains and evaluates whatever remains.

    Args:
        jobs: The jobs, all of which run on the CPU.
        progress: The progress bar, which counts epochs.
        workers: The number of processes. By default as many as `count_workers` allows, or none for little work.
    """
    pixel_counts = [estimate_pixels(job) for job in jobs]
    largest_first = sorted(range(len(jobs)), key=lambda index: -pixel_counts[index])
    pending_jobs = [jobs[index] for index in largest_first if pixel_counts[index]]
    if len(pending_jobs) < 2:
        return
    if not workers and sum(pixel_counts) < MIN_PIXELS_FOR_POOL:
        return
    num_workers = workers or count_workers(pending_jobs)
    if num_workers < 2:
        return

    tasks = schedule_tasks(pending_jobs, num_workers)
    with tempfile.TemporaryDirectory() as temporary_directory:
        progress_path = Path(temporary_directory, "progress.npy")
        np.save(progress_path, np.zeros(len(tasks)))
        stop_event = threading.Event()
        polling_thread = threading.Thread(target=poll_progress, args=(progress_path, progress, stop_event))
        polling_thread.start()
        try:
            run_tasks(tasks, num_workers, progress_path)
        except Exception as error:  # a method that cannot be pickled, or a worker that the system killed
            log_message(f"The workers stopped ({type(error).__name__}), so the remaining runs train sequentially.")
        finally:
            stop_event.set()
            polling_thread.join()


def run_tasks(tasks: list[WorkerTask], num_workers: int, progress_path: Path) -> None:
    """Run the tasks in joblib's pool, and log each one's output when it finishes."""
    with parallel_config("loky", inner_max_num_threads=1):
        pool = Parallel(num_workers, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        for output in pool(delayed(run_task)(task, progress_path, index) for index, task in enumerate(tasks)):
            for line in output.splitlines():
                if not line.startswith("Waiting for another process"):
                    log_message(line)


def poll_progress(progress_path: Path, progress: tqdm, stop_event: threading.Event) -> None:
    """Copy the sum of the workers' counters to the progress bar, twice a second, until `stop_event` is set."""
    finished_epochs = np.load(progress_path, mmap_mode="r")
    while not stop_event.wait(0.5):
        progress.update(float(finished_epochs.sum()) - progress.n)
