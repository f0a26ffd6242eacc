"""Winograd convolutions give the direct convolution's results, and are used only where the settings allow."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d

import score
from score.backbones import winograd
from score.errors import ScoreError
from score.model import Encoder
from score.runtime import Runtime
from score.study.costs import StepProfiler

RESNET_SETTINGS = {"backbone": "resnet18", "height": 64, "width": 64, "epochs": 1, "epoch_steps": 1}
CPU_RUNTIME = Runtime(torch.device("cpu"), torch.float32)


def compute_relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


@pytest.fixture
def convolved_shapes(monkeypatch):
    """The input shape of each call to `convolve`, which is selected for every supported convolution."""
    shapes, convolve = [], winograd.convolve

    def record_call(maps, weight):
        shapes.append(maps.shape)
        return convolve(maps, weight)

    monkeypatch.setattr(winograd, "convolve", record_call)
    monkeypatch.setattr(winograd, "is_faster_than_direct", lambda *arguments: True)
    return shapes


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [(8, 4), (16, 8), (7, 5), (2, 9), (1, 1)])
def test_outputs_and_gradients_equal_those_of_the_direct_convolution(size, layout):
    torch.manual_seed(0)
    maps = torch.randn(3, 16, *size).to(memory_format=layout).requires_grad_()
    weight = torch.randn(24, 16, 3, 3).to(memory_format=layout).requires_grad_()
    output_gradient = torch.randn(3, 24, *size)
    results = []
    for outputs in (winograd.convolve(maps, weight), conv2d(maps.double(), weight.double(), padding=1)):
        results.append([outputs, *torch.autograd.grad(outputs, (maps, weight), output_gradient.to(outputs))])
    for actual, expected in zip(*results, strict=True):
        assert compute_relative_error(actual, expected) < 1e-5


def test_export_with_a_dynamic_batch_size_has_the_direct_convolution():
    layer = nn.Conv2d(256, 256, 3, padding=1)
    winograd.enable_winograd(layer)
    program = torch.export.export(layer, (torch.zeros(64, 256, 8, 4),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    operations = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert operations == [torch.ops.aten.conv2d.default]


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"kernel_size": 1}],
)
def test_unsupported_convolutions_are_computed_directly(options, convolved_shapes):
    layer, maps = nn.Conv2d(4, 4, **{"kernel_size": 3, "padding": 1} | options), torch.randn(2, 4, 8, 8)
    expected = layer(maps)
    winograd.enable_winograd(layer)
    assert torch.equal(layer(maps), expected)
    assert not convolved_shapes


@pytest.mark.parametrize(
    ("input_shape", "expected"),
    [((128, 512, 8, 4), True), ((128, 128, 16, 8), True), ((128, 64, 32, 16), False), ((1, 512, 8, 4), False)],
)
def test_winograd_is_selected_for_batches_of_small_maps_with_many_channels(input_shape, expected):
    assert winograd.is_faster_than_direct(torch.Size(input_shape), input_shape[1]) == expected


def test_resnet_keeps_its_state_dict_its_features_and_batch_norm_folding(convolved_shapes):
    torch.manual_seed(0)
    encoder, images = Encoder("resnet18", 32, 16).apply_runtime(CPU_RUNTIME), torch.randn(4, 3, 32, 16)
    encoder(images)  # or the folded biases would be zero
    state_names, expected = list(encoder.state_dict()), encoder.eval()(images).pooled
    assert not convolved_shapes

    encoder_copy = encoder.apply_runtime(replace(CPU_RUNTIME, use_winograd=True)).copy_for_inference()
    assert compute_relative_error(encoder_copy(images).pooled, expected) < 1e-5
    assert len(convolved_shapes) == 14
    assert list(encoder.state_dict()) == state_names
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in encoder_copy.modules())


@pytest.mark.parametrize(
    ("setting", "precision", "has_bfloat16", "expected"),
    [
        ("auto", "auto", False, True),
        ("auto", "auto", True, False),
        ("auto", "float32", False, False),
        ("always", "float32", True, True),
        ("never", "auto", False, False),
    ],
)
def test_auto_applies_only_where_auto_precision_selects_float32(
    setting, precision, has_bfloat16, expected, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    assert Runtime.from_settings("cpu", precision).select_convolutions(setting, precision).use_winograd == expected


def test_always_is_refused_in_reduced_precision(train):
    with pytest.raises(ScoreError, match=r"winograd=always is too inaccurate in torch\.bfloat16"):
        train(winograd="always", precision="bfloat16")


def test_run_has_the_same_key_loss_features_and_costs_with_either_convolution(train, stream, tmp_path):
    direct_run, winograd_run = (
        train("sft", stream[:1], tmp_path / setting, winograd=setting, precision="float32", **RESNET_SETTINGS)
        for setting in ("never", "always")
    )
    assert winograd_run.directory.name == direct_run.directory.name
    actual_losses, expected_losses = (run.losses.select_dtypes("number") for run in (winograd_run, direct_run))
    np.testing.assert_allclose(actual_losses, expected_losses, rtol=1e-4)

    image_paths = sorted(stream[0].glob("images/*"))[:16]
    actual, expected = (
        score.load_encoder(run, "cpu", "float32").embed(image_paths) for run in (winograd_run, direct_run)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert not np.array_equal(actual, expected)
    assert StepProfiler(winograd_run).count_step_flops() == StepProfiler(direct_run).count_step_flops()
