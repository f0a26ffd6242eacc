"""Divide a timm model's parameters into the blocks that `trained_blocks` and `layer_decay` count."""

import re
from collections import defaultdict

import torch
from torch import Tensor, nn

STAGE_BLOCK_PATTERN = re.compile(r"stages\.\d+\.blocks\.(\d+)\.")


def group_parameter_names(network: nn.Module) -> list[list[str]]:
    """Return the parameter names of each of timm's groups, in order. A group that is a whole stage is split."""
    from timm.models import group_parameters

    matcher = network.group_matcher(coarse=False) if hasattr(network, "group_matcher") else {}  # type: ignore[operator]
    blocks: list[list[str]] = []
    for _, names in sorted(group_parameters(network, matcher).items()):
        stage_blocks = defaultdict(list)
        matches = [STAGE_BLOCK_PATTERN.match(name) for name in names]
        block_index = next((int(match[1]) for match in matches if match), 0)
        for name, match in zip(names, matches, strict=True):
            block_index = int(match[1]) if match else block_index  # a stage's other layers join the adjacent block
            stage_blocks[block_index].append(name)
        blocks += stage_blocks.values()
    return blocks


def find_tail_names(network: nn.Module, maps: Tensor) -> frozenset[str]:
    """Find the parameters after the last block that has a weight matrix on which the feature maps depend.

    They belong to a final norm, to a head that is never called, or to blocks that update only an unused class token.

    Args:
        network: A timm model. Its gradients are overwritten.
        maps: Feature maps that it has computed with gradients enabled, [n, d, h, w].

    Returns:
        The parameters' names.
    """
    # Unlike a finite gradient, NaN also passes through a residual branch whose scale is initialized to zero.
    maps.backward(torch.full_like(maps, torch.nan))
    used_matrices = {
        name
        for name, parameter in network.named_parameters()
        if parameter.ndim > 1 and parameter.grad is not None and parameter.grad.isnan().any()
    }
    blocks, tail_names = group_parameter_names(network), []
    while len(blocks) > 1 and used_matrices.isdisjoint(blocks[-1]):
        tail_names += blocks.pop()
    return frozenset(tail_names)


def group_into_blocks(network: nn.Module, tail_names: frozenset[str]) -> list[list[nn.Parameter]]:
    """Return the parameters of each block from the stem on. The last block includes those in `tail_names`."""
    blocks = group_parameter_names(network)
    while len(blocks) > 1 and tail_names.issuperset(blocks[-1]):
        blocks[-2:] = [blocks[-2] + blocks[-1]]
    return [[network.get_parameter(name) for name in names] for names in blocks]
