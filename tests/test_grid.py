"""Runs in worker processes. The Slurm test is opt-in: see tests/slurm/start.sh."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import read_encoder_bytes

import score
from score.grid import clusters, process_pool, train_all
from score.grid.execution import plan_jobs
from score.source_snapshot import PACKAGE_DIRECTORY

NOTEBOOK_CELL = """
import score
SCALE = 2.0
class Anchored(score.Method):
    weight: float = score.setting(1.0, "The weight of the anchor loss.")
    def losses(self, batch):
        return super().losses(batch) | {"anchor": SCALE * self.weight * batch.new[0].pooled.square().mean()}
"""


def build_requests(stream, store, **variants):
    return {
        name: {"profile": "smoke", "data": stream, "store": store, "device": "cpu", **overrides}
        for name, overrides in variants.items()
    }


def define_non_finite_method():
    class NonFiniteMethod(score.Method):
        def losses(self, batch):
            return {"mistake": batch.new[0].unit.sum() / 0}

    return NonFiniteMethod


def test_failed_run_is_reported_with_its_log_and_stops_no_other_run(stream, tmp_path):
    with pytest.raises(score.ScoreError, match=r"(?s)1 of 2 runs failed.*bad: .*mistake is not finite.*log: .*\.log"):
        train_all(build_requests(stream, tmp_path, bad={"method": define_non_finite_method()}, good={"method": "sft"}))
    assert len(list(tmp_path.glob("stages/*"))) == 3


def test_gpu_executor_matches_serial_results_and_trains_a_shared_stage_once(
    stream, train, tmp_path, monkeypatch, preloaded_python
):
    monkeypatch.setattr("sys.executable", str(preloaded_python))
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE_DIRECTORY.parent))
    variants = {"low": {"beta": 0.1}, "high": {"beta": 1}}
    serial = {name: train(**overrides).results for name, overrides in variants.items()}
    monkeypatch.setattr("score.runs.stage_cache.StageCache.write", None)  # only the workers may train
    requests_with_failure = build_requests(stream, tmp_path, **variants, bad={"method": define_non_finite_method()})
    with pytest.raises(score.ScoreError, match=r"(?s)1 of 3 runs failed.*bad: .*mistake is not finite.*log: .*err"):
        train_all(requests_with_failure, "gpus", workers=2)
    runs = train_all(build_requests(stream, tmp_path, **variants), "gpus", workers=2)
    assert all(runs[name].results.equals(serial[name]) for name in variants)
    logs = "".join(file.read_text() for file in tmp_path.glob("logs/*.err"))
    assert (logs.count("score: training 3 of 3"), logs.count("score: training 2 of 3")) == (0, 2)


def define_method_in_notebook():
    namespace = {"__name__": "__main__"}
    exec(NOTEBOOK_CELL, namespace)
    return namespace["Anchored"]


def test_process_pool_is_bitwise_equal_to_serial_including_a_notebook_method(stream, tmp_path, monkeypatch):
    variants = {"low": {"beta": 0.1}, "high": {"beta": 1}, "notebook": {"method": define_method_in_notebook()}}
    variants = {name: overrides | {"threads": 0} for name, overrides in variants.items()}
    serial = train_all(build_requests(stream, tmp_path / "one", **variants), "cores", workers=1)
    monkeypatch.setattr("score.runs.stage_cache.StageCache.write", None)  # only the workers may train
    monkeypatch.setattr("score.runs.evaluator.Evaluator.load_embedder", None)
    for name, run in train_all(build_requests(stream, tmp_path / "two", **variants), "cores", workers=2).items():
        assert run.results.equals(serial[name].results)
        assert read_encoder_bytes(run.directory) == read_encoder_bytes(serial[name].directory)
        assert "1 thread," in run.record["stages"][0]["hardware"]


def test_error_in_a_user_method_shows_its_source_line(stream, tmp_path):
    class MisspelledAttribute(score.Method):
        def losses(self, batch):
            return {"base": self.base_loss(batch) * self.wieght}

    with pytest.raises(score.ScoreError, match=r"(?s)AttributeError.*in losses, line \d+: return .*self.wieght"):
        train_all(build_requests(stream, tmp_path, bad={"method": MisspelledAttribute}))


def test_worker_count_is_limited_by_available_memory(stream, tmp_path, monkeypatch):
    variants = {str(seed): {"seed": seed} for seed in range(9)}
    jobs = list(plan_jobs(build_requests(stream, tmp_path, **variants), "cores", "all").values())
    monkeypatch.setattr(process_pool, "cpu_count", lambda: 8)
    for available_bytes, expected_count in [(3.5e9, 3), (1e12, 8)]:
        monkeypatch.setattr(process_pool, "get_available_memory", lambda value=available_bytes: value)
        assert process_pool.count_workers(jobs) == expected_count


def test_worker_count_follows_the_largest_batch(stream, tmp_path, monkeypatch):
    variants = {"large": {"images_per_person": 8}, "small": {"images_per_person": 2}, "other": {"seed": 1}}
    jobs = list(plan_jobs(build_requests(stream, tmp_path, **variants), "cores", "all").values())
    monkeypatch.setattr(process_pool, "cpu_count", lambda: 8)
    monkeypatch.setattr(process_pool, "get_available_memory", lambda: 16)
    monkeypatch.setattr(process_pool, "estimate_worker_bytes", lambda plan: plan.settings.images_per_person)
    assert process_pool.count_workers(jobs) == 2


@pytest.mark.parametrize(
    ("num_workers", "expected"),
    [
        (2, ["high 1", "other all", "third 1", "third 2", "low 2", "high 2", "third all", "low all", "high all"]),
        (4, ["high 1", "other all", "third all", "low all", "high all"]),
    ],
)
def test_last_jobs_are_interleaved_by_stage_if_they_outnumber_the_workers(num_workers, expected, stream, tmp_path):
    variants = {"low": {"beta": 0.1}, "high": {"beta": 1}, "other": {"seed": 1}, "third": {"seed": 2}}
    jobs = plan_jobs(build_requests(stream, tmp_path, **variants), "cores", "all")
    name_by_request_id = {id(job.request): name for name, job in jobs.items()}
    tasks = process_pool.schedule_tasks(list(jobs.values()), num_workers)
    assert [f"{name_by_request_id[id(task.request)]} {task.num_stages or 'all'}" for task in tasks] == expected


def test_worker_rereads_the_datasets_in_a_later_pool(make_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")  # so that the value that `run_task` sets is restored
    for seed in (0, 1):
        shutil.rmtree(tmp_path / "site", ignore_errors=True)
        requests = build_requests([make_dataset(tmp_path / "site", seed)], tmp_path / "store", only={})
        job = plan_jobs(requests, "cores", "last")["only"]
        np.save(progress_path := tmp_path / f"progress{seed}.npy", np.zeros(1))
        process_pool.run_task(job.create_task(), progress_path, 0)
        assert job.missing_entries[0].directory.exists()


def test_scores_are_computed_lazily(stream, train, tmp_path):
    (run,) = train_all(build_requests(stream, tmp_path, only={}), tests="last").values()

    def count_cached_scores():
        return len(list(tmp_path.glob("stages/*/scores/*")))

    assert count_cached_scores() == 3
    assert run.summary("learned").equals(train().summary("learned"))
    assert count_cached_scores() == 6
    assert run.results.equals(train().results)
    assert count_cached_scores() == 9


def test_job_keeps_its_id_when_the_shell_is_bash(tmp_path, monkeypatch):
    popen = subprocess.Popen

    def popen_with_bash(*args, **kwargs):
        return popen(*args, **kwargs, executable="bash" if kwargs.get("shell") else None)

    monkeypatch.setattr(subprocess, "Popen", popen_with_bash)
    assert clusters.run_on_gpus([os.getpid], tmp_path, workers=1) == [None]


@pytest.mark.skipif(not os.environ.get("SCORE_TEST_SLURM"), reason="opt-in: needs a running Slurm")
def test_slurm_job_requeued_mid_stage_is_bitwise_equal_to_serial(stream, train, tmp_path, monkeypatch):
    monkeypatch.setenv("SCORE_RESUME_SECONDS", "0")
    long_schedule = {"epochs": 60, "epoch_steps": 10}
    with ThreadPoolExecutor() as pool:
        future = pool.submit(train_all, build_requests(stream, tmp_path, long=long_schedule), "slurm", time=60)
        while not future.done() and not list(tmp_path.glob("resume/[!.]*")):
            time.sleep(0.05)
        job_id = next(tmp_path.glob("logs/*_submitted.pkl")).name.split("_")[0]
        subprocess.run(["scancel", "--signal=USR2", job_id], check=True)  # Slurm's signal before preemption
        while not future.done():  # skip Slurm's two-minute delay of a requeued job
            subprocess.run(["scontrol", "update", f"JobId={job_id}", "StartTime=now"], check=False, capture_output=True)
            time.sleep(1)
    logs = "".join(file.read_text() for file in tmp_path.glob("logs/*_log.*"))
    assert "Requeued" in logs
    assert "Resuming after epoch" in logs
    run, serial = future.result()["long"], train(**long_schedule)
    assert read_encoder_bytes(run.directory) == read_encoder_bytes(serial.directory)
