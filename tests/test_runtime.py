"""Device detection, compilation and graph capture with mocked hardware, and TensorBoard logging."""

import warnings

import pytest
import torch
from helpers import assert_bitwise_equal, load_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import score
from score import runtime
from score.runtime import Runtime
from score.step import can_capture_graph, record_cuda_syncs
from score.study.costs import StepProfiler

WHEEL_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def mock_gpu(monkeypatch, is_driver_supported, capability):
    return_values = {
        "device_count": 1,
        "is_available": is_driver_supported,
        "get_device_capability": capability,
        "get_arch_list": WHEEL_ARCHITECTURES,
        "get_device_name": "Tesla V100",
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)


@pytest.mark.parametrize(
    ("is_driver_supported", "capability", "message"),
    [(False, (9, 0), "driver is older"), (True, (7, 0), "no kernels.*V100")],
)
def test_unusable_gpu_raises_instead_of_falling_back_to_cpu(is_driver_supported, capability, message, monkeypatch):
    mock_gpu(monkeypatch, is_driver_supported, capability)
    with pytest.raises(score.ScoreError, match=message):
        Runtime.from_settings()
    assert Runtime.from_settings("cpu").device.type == "cpu"


def test_binary_kernels_support_one_major_version_and_ptx_all_later_ones():
    assert runtime.has_kernels((8, 9), WHEEL_ARCHITECTURES)
    assert not runtime.has_kernels((13, 0), WHEEL_ARCHITECTURES)
    assert runtime.has_kernels((13, 0), [*WHEEL_ARCHITECTURES, "compute_120"])


def test_compile_failure_falls_back_to_eager_unless_compile_is_always(train, stream, tmp_path, monkeypatch, capsys):
    def raise_missing_header(function):
        raise RuntimeError("fatal error: Python.h: No such file or directory")

    monkeypatch.setattr(torch, "compile", raise_missing_header)
    monkeypatch.setitem(runtime.MIN_PIXELS_TO_COMPILE, "cpu", 0)
    runtime.can_compile.cache_clear()
    assert not train("sft", stream[:1], store=tmp_path).record["stages"][0]["compiled"]
    assert "Python.h" in capsys.readouterr().err
    with pytest.raises(score.ScoreError, match="Python's headers"):
        train(compile="always")
    runtime.can_compile.cache_clear()


def test_fused_adam_is_captured_only_if_capturable(train):
    trainer = StepProfiler(train("sft", optimizer="adamw")).trainer
    trainer.stage.runtime = Runtime(torch.device("cuda"), torch.bfloat16)
    assert not can_capture_graph(trainer.step, trainer.stage)
    for group in trainer.step.optimizer.param_groups:
        group["capturable"] = True
    assert can_capture_graph(trainer.step, trainer.stage)


def read_tensorboard_scalars(store):
    """Return {tag: {step: value}} for the only run that `store` has logged."""
    (directory,) = store.glob("tensorboard/*")
    events = EventAccumulator(str(directory)).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_sync_debug_warning_is_not_recorded_as_a_sync(monkeypatch):
    """Both messages are torch's own. The first is emitted once per process, and would keep stage 1 eager."""
    pending_warnings = [
        "Synchronization debug mode is a prototype feature and does not yet detect all synchronizing operations"
    ]

    def set_sync_debug_mode(mode):
        if pending_warnings:
            warnings.warn(pending_warnings.pop(), stacklevel=1)

    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", set_sync_debug_mode)
    with record_cuda_syncs() as syncs:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    assert not pending_warnings
    assert [str(sync.message) for sync in syncs] == ["called a synchronizing CUDA operation"]


def test_tensorboard_logging_changes_no_result_and_retrains_nothing(train, make_dataset, tmp_path, monkeypatch):
    data = [
        make_dataset(tmp_path / name, seed, num_identities=20, num_train_identities=16)
        for seed, name in enumerate("ab")
    ]
    settings = {"data": data, "validation": 0.3, "epochs": 4, "later_epochs": 2}
    unlogged = train(store=tmp_path / "unlogged", **settings)
    logged = train(store=tmp_path / "logged", watch=2, **settings)
    assert_bitwise_equal(load_weights(unlogged.directory), load_weights(logged.directory))
    scalars = read_tensorboard_scalars(tmp_path / "logged")
    assert list(scalars["loss/base"].values()) == pytest.approx(unlogged.losses.query("term == 'base'").value.tolist())
    assert (list(scalars["mAP/a general"]), list(scalars["mAP/b general"])) == ([2, 4, 6], [6])
    assert scalars["mAP/a general"][4] == pytest.approx(unlogged.results.mAP[0])
    assert scalars["rate"][1] == scalars["rate"][5] == pytest.approx(0.02)

    monkeypatch.setattr("score.runs.stage_cache.StageCache.write", None)
    train(store=tmp_path / "unlogged", watch=2, **settings)
    assert read_tensorboard_scalars(tmp_path / "unlogged")["loss/base"] == scalars["loss/base"]
