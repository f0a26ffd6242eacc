"""The hooks and batch fields behind an EMA teacher, a camera-aware loss and one adapter per stage."""

from pathlib import Path

import pytest
import torch
from helpers import VIT_SETTINGS, assert_bitwise_equal, interrupt_after_each_epoch, load_weights
from safetensors.torch import load_file

import score
from score.study.costs import StepProfiler

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
EMA_TEACHER = f"{EXAMPLES_DIRECTORY}/ema_teacher.py:EMATeacher"
CAMERA_AWARE = f"{EXAMPLES_DIRECTORY}/camera_aware.py:CameraAware"
STAGE_ADAPTERS = f"{EXAMPLES_DIRECTORY}/stage_adapters.py:StageAdapters"


@pytest.mark.parametrize(("decay", "expected_stage"), [(0, 1), (1, 0)])
def test_ema_teacher_is_the_student_at_decay_0_and_the_previous_encoder_at_decay_1(
    decay, expected_stage, train, stream
):
    run = train(EMA_TEACHER, stream[:2], decay=decay)
    state = load_file(run.directory / "state.safetensors")
    for name, expected in load_weights(run.stages[expected_stage]).items():
        if expected.is_floating_point():  # batch norm's statistics too, which a teacher in training mode would change
            assert torch.equal(state[f"ema.encoder.{name}"], expected)


def test_batch_has_the_images_and_cameras_of_its_features(train, stream):
    profiler = StepProfiler(train(CAMERA_AWARE, stream[:1], second_view=True))
    batch, stage = profiler.batch, profiler.trainer.stage
    assert batch.cameras.tolist() == (batch.rows % 2).tolist()  # the fixture's cameras alternate
    assert torch.equal(stage.encoder(torch.cat(batch.images)).unit, torch.cat([view.unit for view in batch.new]))
    assert profiler.method.losses(batch)["cross_camera"] > 0


def test_joint_training_keeps_the_cameras_of_its_datasets_apart(train):
    stage = StepProfiler(train("joint")).trainer.stage
    assert stage.cameras.reshape(3, -1)[:, :2].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_each_stage_trains_its_own_adapter_and_survives_resuming_and_loading(train, stream, tmp_path, monkeypatch):
    settings = VIT_SETTINGS | {"later_epochs": 2}
    run = train(STAGE_ADAPTERS, **settings)
    first_state, last_state = load_weights(run.stages[0]), load_weights(run.stages[2])
    assert_bitwise_equal({name: last_state[name] for name in first_state}, first_state)
    assert all(last_state[f"pool.{stage_number}.up.weight"].any() for stage_number in (1, 2, 3))

    train(STAGE_ADAPTERS, stream[:2], out=tmp_path / "run", **settings)
    continuation = {"after": tmp_path / "run", "store": tmp_path / "store"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_each_epoch(patch)
        train(STAGE_ADAPTERS, stream[2], **continuation)
    assert_bitwise_equal(load_weights(train(STAGE_ADAPTERS, stream[2], **continuation).directory), last_state)
    assert len(score.load_encoder(tmp_path / "run", method=STAGE_ADAPTERS).encoder.pool) == 3


def test_stage_adapter_that_changes_the_features_raises(train, stream):
    class RandomAdapters(score.Method):
        def adapt_stage(self, encoder, stage_number):
            encoder.pool = torch.nn.Sequential(encoder.pool, torch.nn.Linear(encoder.dim, encoder.dim))

    with pytest.raises(score.ScoreError, match="changed the encoder's features at stage_number=2"):
        train(RandomAdapters, stream[:2])


def test_hook_that_makes_a_weight_non_finite_raises(train, stream):
    class ZeroDivision(score.Method):
        def end(self, stage):
            encoder_weight = next(stage.encoder.parameters())
            encoder_weight.data /= 0

    with pytest.raises(score.ScoreError, match="not finite after the `merge` and `end` hooks of ZeroDivision"):
        train(ZeroDivision, stream[:1])
