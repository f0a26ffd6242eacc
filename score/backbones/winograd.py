"""Compute 3 x 3 convolutions by Winograd's algorithm F(4 x 4, 3 x 3), as in Lavin and Gray (CVPR 2016).

A 4 x 4 output tile takes 36 multiplications per pair of channels instead of 144. Every step is a matrix product, so
autograd's backward pass has the same saving. The transforms amplify rounding errors, so they need float32.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

TILE_SIZE = 4
NUM_POINTS = 36
# The one-dimensional transforms Bᵀ, G and Aᵀ. The Kronecker product of each with itself is the two-dimensional one.
INPUT_TRANSFORM = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
WEIGHT_TRANSFORM = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
OUTPUT_TRANSFORM = [
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
]
WEIGHT_TRANSFORM_COST = 64
"""Transforming the weights is limited by memory bandwidth. It takes about as long as convolving this many tiles."""
MAX_RELATIVE_COST = 0.7
"""The largest estimated cost, relative to the direct convolution, at which Winograd's algorithm is used."""


def count_tiles(length: int) -> int:
    """Count the tiles that cover `length` positions."""
    return math.ceil(length / TILE_SIZE)


def build_axis_transform(length: int) -> Tensor:
    """Build the map that pads one axis with zeros, splits it into overlapping tiles and transforms each.

    Args:
        length: The number of positions along the axis.

    Returns:
        The map, [tiles, 6, length].
    """
    padded_positions = pad(torch.eye(length), (0, 0, 1, TILE_SIZE * count_tiles(length) - length + 1))
    tiles = padded_positions.unfold(0, TILE_SIZE + 2, TILE_SIZE).mT
    return tiles.new_tensor(INPUT_TRANSFORM) @ tiles


def build_transforms(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Build the transforms of an input map [tiles * 36, h * w], a kernel [36, 9] and an output tile [16, 36]."""
    input_transform = torch.einsum("aih,bjw->abijhw", build_axis_transform(height), build_axis_transform(width))
    weight_transform = torch.tensor(WEIGHT_TRANSFORM, device=device)
    output_transform = weight_transform.new_tensor(OUTPUT_TRANSFORM)
    return (
        input_transform.reshape(-1, height * width).to(device),
        torch.kron(weight_transform, weight_transform),
        torch.kron(output_transform, output_transform),
    )


def convolve(maps: Tensor, weight: Tensor) -> Tensor:
    """Convolve with stride 1 and padding 1.

    Args:
        maps: float32 feature maps, [n, c, h, w].
        weight: The kernels, [k, c, 3, 3].

    Returns:
        The feature maps [n, k, h, w], in the channels-last layout.
    """
    batch_size, in_channels, height, width = maps.shape
    out_channels = len(weight)
    input_transform, weight_transform, output_transform = build_transforms(height, width, maps.device)

    positions = maps.permute(0, 2, 3, 1).reshape(batch_size, height * width, in_channels)
    tiles = torch.bmm(input_transform.expand(batch_size, -1, -1), positions).view(-1, NUM_POINTS, in_channels)
    kernels = (weight_transform @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(NUM_POINTS, in_channels, out_channels)
    products = torch.bmm(tiles.transpose(0, 1), kernels)  # [36, n * tiles, k]
    outputs = output_transform @ products.view(NUM_POINTS, -1)

    outputs = outputs.view(TILE_SIZE, TILE_SIZE, batch_size, count_tiles(height), count_tiles(width), out_channels)
    outputs = outputs.permute(2, 3, 0, 4, 1, 5).reshape(batch_size, TILE_SIZE * count_tiles(height), -1, out_channels)
    return outputs[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def is_faster_than_direct(input_shape: torch.Size, out_channels: int) -> bool:
    """Estimate whether `convolve` is faster than the direct convolution. It is on small maps with many channels."""
    batch_size, in_channels, height, width = input_shape
    num_tiles = batch_size * count_tiles(height) * count_tiles(width)
    transform_cost = num_tiles * (height * width * in_channels + TILE_SIZE**2 * out_channels)
    product_cost = (num_tiles + WEIGHT_TRANSFORM_COST) * in_channels * out_channels
    direct_cost = 9 * batch_size * height * width * in_channels * out_channels
    return NUM_POINTS * (transform_cost + product_cost) < MAX_RELATIVE_COST * direct_cost


class WinogradConv2d(nn.Conv2d):
    """A convolution that uses `convolve` where that applies and is faster."""

    def forward(self, input: Tensor) -> Tensor:
        is_supported = (
            self.kernel_size == (3, 3)
            and self.stride == self.padding == self.dilation == (1, 1)
            and self.groups == 1
            and self.padding_mode == "zeros"
            and input.dtype == torch.float32
            and isinstance(input.shape[0], int)  # an export has a symbolic batch size
        )
        if not (is_supported and is_faster_than_direct(input.shape, self.out_channels)):
            return super().forward(input)
        outputs = convolve(input, self.weight)
        return outputs if self.bias is None else outputs + self.bias[:, None, None]


def enable_winograd(network: nn.Module) -> None:
    """Convert each plain convolution of `network` to `WinogradConv2d`, in place. Its parameters and hooks are kept."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d:
            layer.__class__ = WinogradConv2d
