"""User-defined methods: those in examples/, and ones that modify the encoder."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import VIT_SETTINGS, assert_bitwise_equal, interrupt_after_each_epoch, load_weights
from torch import nn

import score
from score.export import export_onnx
from score.study.costs import StepProfiler

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
LORA = f"{EXAMPLES_DIRECTORY}/lora.py:LoRA"


def test_lora_supports_fusion_resuming_continuation_and_export(train, stream, tmp_path, monkeypatch):
    settings = VIT_SETTINGS | {"lr": 0.01, "later_epochs": 2}
    uninterrupted = train(LORA, **settings)
    state = load_weights(uninterrupted.directory)
    initial_state = load_weights(train("sft", **VIT_SETTINGS, epochs=0).directory)
    layer = "backbone.net.blocks.0.attn.qkv"
    assert state[f"{layer}.up"].any()
    assert torch.equal(state[f"{layer}.base.weight"], initial_state[f"{layer}.weight"])

    train(LORA, stream[:2], out=tmp_path / "run", **settings)
    continuation = {"after": tmp_path / "run", "store": tmp_path / "store", "out": tmp_path / "run"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_each_epoch(patch)
        train(LORA, stream[2], **continuation)
    resumed = train(LORA, stream[2], **continuation)
    assert_bitwise_equal(load_weights(resumed.directory), state)

    with pytest.raises(score.ScoreError, match=r"method LoRA changed the network.*needs that code"):
        score.load_encoder(tmp_path / "run")
    scores = score.evaluate_encoder(tmp_path / "run", stream, "cpu", tmp_path / "store", method=LORA)
    assert scores.mAP.tolist() == uninterrupted.scores("last").mAP.tolist()
    assert export_onnx(tmp_path / "run", tmp_path / "lora.onnx", LORA) < 1e-4


class Prompted(score.Method):
    """Adds a forward hook that closes over a new parameter, and a pooling layer that doubles the feature dimension."""

    def adapt(self, encoder):
        encoder.prompt = prompt = nn.Parameter(torch.zeros(1, 16, 1, 1))
        encoder.backbone[2].register_forward_pre_hook(lambda _, inputs: inputs[0] + prompt)
        encoder.pool = nn.Sequential(nn.AdaptiveMaxPool2d((2, 1)), nn.Flatten())

    def losses(self, batch):
        drift = (batch.new[0].unit - batch.old[0].unit).norm() if batch.old else 0 * batch.new[0].unit.sum()
        return {"base": self.base_loss(batch), "drift": drift}


def test_added_prompt_and_pooling_are_trained_reloaded_and_frozen_in_the_teacher(train, stream):
    run = train(Prompted, stream[:2])
    assert load_weights(run.directory)["prompt"].any()
    assert score.load_encoder(run).embed(stream[0] / "images/0_0.bmp").shape == (1, 128)
    step, images = StepProfiler(run).trainer.step, torch.randn(2, 3, 16, 8)
    teacher_features = step.teacher(images).unit
    step.encoder.prompt.data += 1
    assert torch.equal(step.teacher(images).unit, teacher_features)


@pytest.mark.parametrize("modification", ["hook", "module"])
def test_encoder_modification_outside_adapt_raises(modification, train, tmp_path):
    class ModifiesEncoderInBegin(score.Method):
        def begin(self, stage):
            super().begin(stage)
            if modification == "hook":
                self.prompt = nn.Parameter(torch.zeros(1, 16, 1, 1))
                stage.encoder.backbone[2].register_forward_pre_hook(lambda _, inputs: inputs[0] + self.prompt)
            else:
                stage.encoder.backbone.append(nn.Conv2d(64, 64, 1))

    with pytest.raises(score.ScoreError, match="in the hook `adapt`"):
        train(ModifiesEncoderInBegin, store=tmp_path)
    assert not list(tmp_path.glob("stages/*"))


def test_replay_appends_exemplars_to_the_batch(train):
    run = train(f"{EXAMPLES_DIRECTORY}/replay.py:Replay", people=3)
    assert load_weights(run.directory, "state")["exemplars"].shape == (18, 2, 3, 16, 8)
    profiler, batches = StepProfiler(run), []
    profiler.method.after_step = batches.append
    profiler.run_step()
    assert (batches[0].rows < 0).tolist() == (batches[0].labels < 0).tolist() == [False] * 16 + [True] * 6
    assert len(batches[0].new[0].unit) == 22


@pytest.mark.filterwarnings("error")  # torch warns if an optimizer receives a parameter twice
def test_ewc_equals_sft_at_weight_0_and_changes_the_weights_otherwise(train):
    sft = train("sft")
    disabled, enabled = (train(f"{EXAMPLES_DIRECTORY}/ewc.py:EWC", weight=weight) for weight in (0, 10))
    sft_weights = load_weights(sft.directory)
    assert_bitwise_equal(load_weights(disabled.directory), sft_weights)
    state = load_weights(disabled.directory, "state")
    assert state.pop("fisher").any()
    assert_bitwise_equal(state, load_weights(sft.directory, "state"))
    assert np.all(enabled.losses.query("term == 'ewc' and stage > 1").value > 0)
    assert not torch.equal(load_weights(enabled.directory)["backbone.0.0.weight"], sft_weights["backbone.0.0.weight"])
