"""Parameters and FLOPs, from cached runs, saved runs and scorecards."""

from pathlib import Path

import pytest
import torch
from torch import nn

import score
from score.study.complexity import count_flops, count_parameters, measure_encoder
from score.study.costs import StepProfiler
from score.study.scorecards.cards import read_scorecard

SCORECARD_DIRECTORY = Path(__file__).parents[1] / "data/scorecards"


@pytest.mark.parametrize("groups", [1, 4])
def test_convolution_flops_with_and_without_the_backward_pass(groups):
    layer, inputs = nn.Conv2d(4, 8, 3, padding=1, groups=groups), torch.zeros(1, 4, 5, 5, requires_grad=True)
    expected = 2 * 8 * 5 * 5 * 3 * 3 * 4 // groups
    assert count_flops(lambda: layer(inputs)) == expected
    assert count_flops(lambda: layer(inputs).sum().backward()) == 3 * expected


def test_attention_flops_are_counted():
    num_tokens, dim = 5, 8
    layer, tokens = nn.MultiheadAttention(dim, 2, batch_first=True).eval(), torch.zeros(1, num_tokens, dim)
    with torch.no_grad():
        num_flops = count_flops(lambda: layer(tokens, tokens, tokens, need_weights=False))
    assert num_flops == 2 * (4 * num_tokens * dim**2 + 2 * num_tokens**2 * dim)


def test_shared_parameters_count_once_and_frozen_ones_are_not_trainable():
    layer = nn.Linear(3, 2)
    layer.bias.requires_grad_(False)
    assert (count_parameters(layer, layer), count_parameters(layer, trainable_only=True)) == (8, 6)


def test_saved_run_has_the_complexity_of_the_cached_run(train, tmp_path):
    run = train(out=tmp_path / "run")
    assert measure_encoder(score.load_run(tmp_path / "run")) == measure_encoder(run)


@pytest.mark.parametrize(
    ("pattern", "num_parameters", "megaflops"),
    [
        ("photo-sft-1-*", 11_176_512, 995),
        ("photo-vit-score-0-*", 21_548_544, 2013),
    ],
)
def test_complexity_of_a_committed_scorecard(pattern, num_parameters, megaflops):
    complexity = measure_encoder(read_scorecard(next(SCORECARD_DIRECTORY.glob(pattern))))
    assert complexity["Parameters (M)"] == pytest.approx(num_parameters / 1e6, rel=1e-3)
    assert complexity["Inference (MFLOPs)"] == pytest.approx(megaflops, rel=1e-3)


def test_fine_tuning_step_costs_three_forward_passes_and_trains_the_classifier(train):
    run = train("sft")
    profiler, complexity = StepProfiler(run), measure_encoder(run)
    forward_flops = len(profiler.sample_indices) * complexity["Inference (MFLOPs)"] * 1e6
    assert profiler.count_step_flops() / forward_flops == pytest.approx(3, abs=0.1)
    num_head_parameters = count_parameters(profiler.method, trainable_only=True)
    assert num_head_parameters >= 6 * profiler.trainer.step.encoder.dim
    assert profiler.count_trainable_parameters() == round(complexity["Parameters (M)"] * 1e6) + num_head_parameters
