"""Run a network's linear layers in int8 on a CPU, with oneDNN's kernel in torch."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from score.errors import ScoreError


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize each row of a weight matrix symmetrically.

    Without VNNI, the kernel adds two adjacent products of uint8 and int8 in a saturating int16. So the scale also keeps
    the sum of each pair of adjacent weights within 128, which costs less precision than 7-bit weights do.

    Args:
        weight: float32 weights, [out_features, in_features].

    Returns:
        The int8 weights [out_features, in_features], and each row's scale [out_features].
    """
    padded = pad(weight, (0, weight.shape[1] % 2))
    limits = torch.maximum(weight.abs().amax(1), (padded[:, ::2] + padded[:, 1::2]).abs_().amax(1))
    scales = (limits / 127).clamp_(min=torch.finfo().tiny)
    return (weight / scales[:, None]).round_().to(torch.int8), scales


class Int8Linear:
    """The function of a linear layer, with int8 weights and uint8 inputs.

    Each token is quantized over its own range, so it needs no calibration and is independent of the rest of its batch.

    Attributes:
        packed_weight: The int8 weights in the kernel's layout.
        weight_scales: The scale of each output's weights, [out_features].
        weight_zero_points: Zeros, [out_features].
        weight_sums: The sum of each output's dequantized weights, [out_features].
        bias: The bias, [out_features].
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        int8_weight, self.weight_scales = quantize_weight(weight)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(int8_weight, None)
        self.weight_zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self.weight_sums = int8_weight.sum(1, dtype=torch.int32) * self.weight_scales
        self.bias = weight.new_zeros(len(weight)) if bias is None else bias

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map float32 inputs [..., in_features] to float32 outputs [..., out_features]."""
        tokens = inputs.reshape(-1, inputs.shape[-1])
        minimums = tokens.amin(1, keepdim=True)
        scales = ((tokens.amax(1, keepdim=True) - minimums) / 255).clamp_(min=torch.finfo().tiny)
        # The cast truncates, so adding 0.5 rounds. Casting through int16 is faster than directly to uint8.
        levels = (tokens - (minimums - scales / 2)).div_(scales).to(torch.int16).to(torch.uint8)
        weight_arguments = self.packed_weight, self.weight_scales, self.weight_zero_points
        outputs = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, *weight_arguments, None, 1.0, 0, torch.float32, "none", [], ""
        )
        torch.addcmul(self.bias, outputs, scales, out=outputs).addcmul_(minimums, self.weight_sums)
        return outputs.view(*inputs.shape[:-1], outputs.shape[1])


@cache
def has_exact_kernel() -> bool:
    """Return whether this torch has the int8 kernel, and whether it is exact at the limits of `quantize_weight`."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.tensor([[127.0, 0], [0, 127], [-127, 0], [64, 63]])[torch.randint(4, (64, 32), generator=generator)]
    weight = weight.flatten(1)
    inputs = 255.0 * torch.randint(2, (64, 64), generator=generator)
    try:
        return torch.equal(Int8Linear(weight, None)(inputs), inputs @ weight.T)
    except (AttributeError, RuntimeError):
        return False


def quantize_linear_layers(backbone: nn.Module, name: str) -> None:
    """Make each linear layer compute in int8, in place. Its parameters and its hooks remain.

    Args:
        backbone: A frozen float32 network on the CPU.
        name: The backbone's name, for the error message.

    Raises:
        ScoreError: If most of its weights are not in linear layers, or if the kernel does not work on this machine.
    """
    layers = [layer for layer in backbone.modules() if type(layer) is nn.Linear]
    if 2 * sum(layer.weight.numel() for layer in layers) < sum(map(torch.numel, backbone.parameters())):
        raise ScoreError(
            f"precision=int8 applies to linear layers, as in a transformer, and most weights of backbone={name} are "
            "in other layers. Omit precision."
        )
    if not has_exact_kernel():
        raise ScoreError(
            f"precision=int8 needs oneDNN's int8 kernel, which is missing or inexact in torch {torch.__version__} on "
            "this CPU. Omit precision."
        )
    for layer in layers:
        layer.forward = Int8Linear(layer.weight, layer.bias)  # type: ignore[method-assign, assignment]
