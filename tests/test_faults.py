"""Fault injection: SIGKILL, a full disk, corrupt files and concurrent processes. SCORE_KILLS=50 runs longer."""

import errno
import multiprocessing
import os
import random
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import score
from score.cli import main
from score.io.files import ABANDONED_TIMEOUT, atomic_write, write_text
from score.io.tensors import read_tensors, write_tensors

NUM_KILLS = int(os.environ.get("SCORE_KILLS", 6))
SETTINGS = {"device": "cpu", "epochs": 4, "later_epochs": 3}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def build_arguments(stream, directory):
    path_arguments = ["--data", *map(str, stream), "--store", str(directory / "store"), "--out", str(directory / "run")]
    overrides = [f"{name}={value}" for name, value in SETTINGS.items()]
    return ["train", "--profile", "smoke", *path_arguments, "--set", *overrides]


def run_child(arguments, ready_connection, log_path):
    os.environ["SCORE_RESUME_SECONDS"] = "0"
    sys.stderr = log_path.open("a", buffering=1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.write(ready_connection.fileno(), b".")
    sys.exit(main(arguments))


def start_training(stream, directory):
    """Start a training process. conftest.py preloads the libraries, so that signals arrive during training."""
    context = multiprocessing.get_context("forkserver")
    directory.mkdir(exist_ok=True)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_child, args=(build_arguments(stream, directory), sender, directory / "log"))
    process.start()
    assert receiver.poll(120)
    return process


def read_outputs(directory):
    return [
        (directory / "run" / name).read_bytes()
        for name in ("encoder.safetensors", "state.safetensors", "results.csv", "losses.csv")
    ]


@pytest.fixture(scope="module")
def reference(stream, tmp_path_factory):
    """The outputs and the duration in seconds of an uninterrupted process."""
    directory = tmp_path_factory.mktemp("reference")
    process = start_training(stream, directory)
    start_time = time.monotonic()
    process.join()
    assert process.exitcode == 0
    return SimpleNamespace(outputs=read_outputs(directory), duration=time.monotonic() - start_time)


@posix_only
def test_random_kills_keep_finished_stages_and_give_bitwise_equal_outputs(stream, reference, tmp_path):
    rng, kill_count = random.Random(0), 0
    for attempt in range(1000):
        directory, previous_stages = tmp_path / str(attempt), set()
        while kill_count < NUM_KILLS:
            process = start_training(stream, directory)
            process.join(rng.uniform(0, 0.6) * reference.duration)
            if process.exitcode is not None:
                break
            os.kill(process.pid, signal.SIGKILL)
            process.join()
            kill_count += 1
            current_stages = set(directory.glob("store/stages/[!.]*"))
            assert previous_stages <= current_stages
            previous_stages = current_stages
        final_process = start_training(stream, directory)
        final_process.join()
        assert final_process.exitcode == 0
        assert read_outputs(directory) == reference.outputs
        assert not list(directory.glob("store/resume/[!.]*"))
        if kill_count >= NUM_KILLS:
            return
    pytest.fail("The processes repeatedly exited before SIGKILL was sent.")


@posix_only
def test_run_recovers_from_sigint_and_truncated_caches_and_checkpoints(stream, reference, tmp_path):
    process = start_training(stream, tmp_path)
    while process.is_alive() and not list(tmp_path.glob("store/resume/[!.]*")):
        time.sleep(0.002)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    assert process.exitcode == 130
    assert "Traceback" not in (tmp_path / "log").read_text()
    for subdirectory in ("resume", "images", "digests"):
        # The signal can leave a hidden temporary directory, which the next write removes.
        for path in (tmp_path / "store" / subdirectory).glob("[!.]*"):
            os.truncate(path, path.stat().st_size // 2)
    start_training(stream, tmp_path).join()
    assert read_outputs(tmp_path) == reference.outputs


@posix_only
def test_concurrent_processes_train_each_stage_once(stream, reference, tmp_path):
    for process in [start_training(stream, tmp_path) for _ in range(2)]:
        process.join()
        assert process.exitcode == 0
    assert read_outputs(tmp_path) == reference.outputs
    log = (tmp_path / "log").read_text()
    assert "Resuming" not in log
    assert len(list(tmp_path.glob("store/stages/*"))) == 3


@pytest.mark.parametrize("num_writes", [1, 7, 14, 21, 30])
def test_full_disk_raises_and_keeps_finished_stages(num_writes, train, stream, tmp_path, monkeypatch):
    allowed_writes = iter(range(num_writes))

    def fsync(descriptor):
        if next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(score.ScoreError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        train(store=tmp_path)
    assert not list(tmp_path.rglob(".partial*"))
    stage_records = {directory: (directory / "stage.json").read_text() for directory in tmp_path.glob("stages/*")}
    assert train(store=tmp_path).results.equals(train().results)
    assert all((directory / "stage.json").read_text() == text for directory, text in stage_records.items())


def test_corrupt_stage_raises_with_its_key(train, stream, tmp_path):
    stage_directory = train(data=stream[:1], store=tmp_path).directory
    os.truncate(stage_directory / "encoder.safetensors", 1000)
    with pytest.raises(score.ScoreError, match=f"{Path(stage_directory).name}.*damaged"):
        train(store=tmp_path)


def test_out_of_memory_error_names_a_setting(train):
    class OutOfMemoryMethod(score.Method):
        def losses(self, batch):
            return {"all": batch.new[0].unit.new_empty(2**50).sum()}

    with pytest.raises(score.ScoreError, match="people_per_batch"):
        train(OutOfMemoryMethod)


def kill_writer(path):
    """Kill a process inside `atomic_write(path)`, after it has written a file and a library's temporary file."""
    program = """if True:
        import os, pathlib, sys
        from score.io.files import atomic_write
        with atomic_write(pathlib.Path(sys.argv[1])) as path:
            path.write_text("partial")
            path.with_name(".tmpAb12Cd").write_text("partial")
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL


@posix_only
def test_write_removes_the_files_of_a_killed_writer_but_not_of_a_live_one(tmp_path):
    with atomic_write(tmp_path / "live.txt") as live_path:
        live_path.write_text("live")
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, 0))
        kill_writer(tmp_path / "killed.txt")
        assert len(list(tmp_path.iterdir())) == 2
        write_text(tmp_path / "other.txt", "other")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"live.txt": "live", "other.txt": "other"}


def test_temporary_files_without_a_lock_are_removed_only_if_old_and_written_by_score(tmp_path):
    for name in (".tmpOld123", ".tmpNew123", ".partial-0123abcd-old", ".partial-0123abcd-new", ".partial-notes"):
        write_tensors(tmp_path / name, {"weight": torch.zeros(2)})
    (tmp_path / ".tmpUser12").write_text("user data")
    for name in (".tmpOld123", ".partial-0123abcd-old", ".partial-notes", ".tmpUser12"):
        os.utime(tmp_path / name, (0, time.time() - 2 * ABANDONED_TIMEOUT))
    write_text(tmp_path / "other.txt", "other")
    expected = {".tmpNew123", ".partial-0123abcd-new", ".partial-notes", ".tmpUser12"}
    assert {path.name for path in tmp_path.glob(".*")} == expected


@posix_only
def test_pruning_removes_the_files_of_a_killed_writer_but_not_of_a_live_one(train, stream, tmp_path):
    stage_directory = train("sft", stream[:1], store=tmp_path).directory
    with atomic_write(tmp_path / "stages" / ("1" * 20)) as live_path:
        live_path.mkdir()
        for directory in (tmp_path / "stages", tmp_path / "resume", stage_directory / "scores"):
            kill_writer(directory / ("0" * 20))
        assert len(list(tmp_path.rglob(".partial*"))) == 4
        assert main(["store", "--store", str(tmp_path), "--prune", "--yes"]) == 0
        assert list(tmp_path.rglob(".partial*")) == [live_path.parent]
    assert stage_directory.exists()


@posix_only
@pytest.mark.parametrize(("umask", "expected_mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_stored_files_respect_the_umask(umask, expected_mode, train, stream, tmp_path):
    previous_umask = os.umask(umask)
    try:
        run = train("sft", stream[:2], store=tmp_path / "store", out=tmp_path / "run")
        score.index(run, stream[0], tmp_path / "gallery.sqlite")
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()} == {expected_mode}


@posix_only
def test_write_through_a_symbolic_link_updates_its_target(tmp_path):
    link_path, target_path = tmp_path / "link.safetensors", tmp_path / "disk/target.safetensors"
    link_path.symlink_to("disk/target.safetensors")
    for value in (1, 2):  # the target does not exist at first
        write_tensors(link_path, {"weight": torch.tensor([value])})
        assert link_path.is_symlink()
        assert read_tensors(target_path)[0]["weight"].item() == value


@posix_only
def test_append_that_is_killed_during_its_commit_is_rolled_back(train, stream, tmp_path):
    run, index_path = train("sft", stream[:1]), tmp_path / "gallery.sqlite"
    score.index(run, stream[0], index_path)
    original_bytes = index_path.read_bytes()
    program = """if True:
        import os, resource, signal, sys, numpy, score
        embedder, size = score.load_encoder(sys.argv[1], "cpu"), os.path.getsize(sys.argv[2]) + 10_000
        crops = numpy.random.default_rng(0).integers(256, size=(1000, 16, 8, 3), dtype="uint8")
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # terminate when the index grows
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        score.index(embedder, crops, sys.argv[2], names=range(1000))
    """
    assert (
        subprocess.run([sys.executable, "-B", "-c", program, run.directory, index_path]).returncode == -signal.SIGXFSZ
    )
    assert index_path.read_bytes() != original_bytes
    journal_bytes = (tmp_path / "gallery.sqlite-journal").read_bytes()
    assert len(score.open_index(run, index_path).names) == 80
    assert index_path.read_bytes() == original_bytes

    index_path.unlink()  # a deleted index's journal must not be applied to a new index
    (tmp_path / "gallery.sqlite-journal").write_bytes(journal_bytes)
    score.index(run, stream[1] / "images/0_0.bmp", index_path)
    assert len(score.open_index(run, index_path).names) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"gallery.sqlite", ".gallery.sqlite.lock"}
