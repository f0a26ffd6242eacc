"""Tests that need a GPU. To run them without nbval: python -m pytest -o addopts= tests/test_gpu.py"""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from helpers import VIT_SETTINGS, assert_bitwise_equal, interrupt_after_each_epoch, load_weights

import score
from score import trainer
from score.methods.registry import METHODS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU_SETTINGS = {"device": "cuda", "epochs": 3, "later_epochs": 3, "epoch_steps": 4}


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one entry whenever a CUDA graph is replayed."""
    calls = []
    replay = torch.cuda.CUDAGraph.replay

    def record_replay(graph):
        calls.append(id(graph))
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_replay)
    return calls


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_as_a_cuda_graph(train, method, replays):
    assert np.isfinite(train(method, **GPU_SETTINGS).losses.value).all()
    assert len(replays) >= 8


@pytest.mark.parametrize(("method", "options"), [("score", {}), ("score-plus", {"dropping": 0.33})])
def test_transformer_with_adamw_runs_as_a_cuda_graph(train, method, options, replays):
    run = train(method, **VIT_SETTINGS, **GPU_SETTINGS, **options)
    assert np.isfinite(run.losses.value).all()
    assert len(replays) >= 8


def test_new_process_records_no_spurious_cuda_sync():
    program = """
        from score.step import record_cuda_syncs

        with record_cuda_syncs() as syncs:
            pass
        assert not syncs, syncs[0]
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(program)]).returncode == 0


def test_backbone_that_copies_from_the_host_stays_eager(train, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", None)
    run = train("sft", backbone="edgenext_xx_small", weights="none", height=64, width=32, **GPU_SETTINGS)
    assert np.isfinite(run.losses.value).all()


def test_graph_replay_is_bitwise_equal_to_eager_mode(train, tmp_path, monkeypatch):
    replayed = train(store=tmp_path / "a", deterministic=True, **GPU_SETTINGS)
    monkeypatch.setattr(trainer, "can_capture_graph", lambda step, stage: False)
    eager = train(store=tmp_path / "b", deterministic=True, **GPU_SETTINGS)
    assert_bitwise_equal(load_weights(replayed.directory), load_weights(eager.directory))


def test_step_and_augmentation_never_synchronize_with_the_device(train, tmp_path, monkeypatch):
    train_step = trainer.Trainer.train_step
    checked_steps = []

    def run_checked_step(self, indices, rng):
        is_captured = len(self.step_function.graphs) == 2  # one graph per batch size
        checked_steps.append(is_captured)
        torch.cuda.set_sync_debug_mode("error" if is_captured else "default")
        try:
            return train_step(self, indices, rng)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(trainer.Trainer, "train_step", run_checked_step)
    train(store=tmp_path, **GPU_SETTINGS)
    assert sum(checked_steps) >= 12


def test_float16_losses_are_close_to_float32(train):
    actual, expected = (
        train(precision=precision, **GPU_SETTINGS).losses.query("term == 'base'").value.tolist()
        for precision in ("float16", "float32")
    )
    assert actual == pytest.approx(expected, rel=0.15)


def test_resumed_deterministic_run_is_bitwise_equal(train, tmp_path, monkeypatch):
    uninterrupted = train(store=tmp_path / "a", deterministic=True, **GPU_SETTINGS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_each_epoch(patch)
        train(store=tmp_path / "b", deterministic=True, **GPU_SETTINGS)
    resumed = train(store=tmp_path / "b", deterministic=True, **GPU_SETTINGS)
    assert_bitwise_equal(load_weights(resumed.directory), load_weights(uninterrupted.directory))


def test_out_of_memory_error_names_a_setting(train):
    class OutOfMemoryMethod(score.Method):
        def losses(self, batch):
            return {"all": torch.empty(2**40, device="cuda").sum()}

    with pytest.raises(score.ScoreError, match="people_per_batch"):
        train(OutOfMemoryMethod, device="cuda")
