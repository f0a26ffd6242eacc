"""Keep adapters that merge their weights on `eval()`, such as loralib's layers, unmerged.

A merged layer has another state dict than an unmerged one, and the state dict does not record which it is. Unmerged,
the layer computes the same function, and fusion, the teacher, checkpoints and encoder files all get the same tensors.
"""

import copy
from collections.abc import Collection
from functools import partial

import torch
from torch import nn


@torch.no_grad()
def is_merged_on_eval(layer: nn.Module) -> bool:
    """Return whether `eval()` changes a parameter of `layer`. The test runs on a copy."""
    layer_copy = copy.deepcopy(layer)
    layer_copy.train()  # loralib's `train` returns None, unlike that of `nn.Module`
    for parameter in layer_copy.parameters():
        parameter.fill_(1)  # a low-rank update is initialized to zero, so merging it would change nothing
    layer_copy.eval()
    return any(bool((parameter != 1).any()) for parameter in layer_copy.parameters())


def set_children_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    """Replaces `layer.train`: set the mode of the layer's children, such as its dropout, but not its own."""
    for child in layer.children():
        child.train(mode)
    return layer


def disable_merging(network: nn.Module, original_layers: Collection[nn.Module]) -> None:
    """Keep each added layer that would merge on `eval()` in training mode.

    Args:
        network: The network after a method's `adapt` hook. It is modified in place.
        original_layers: Its modules before that hook.
    """
    for layer in reversed(list(network.modules())):  # children first, so that a container is not taken for an adapter
        if layer not in original_layers and type(layer).train is not nn.Module.train and is_merged_on_eval(layer):
            layer.train()
            layer.train = partial(set_children_mode, layer)  # type: ignore[method-assign, assignment]
