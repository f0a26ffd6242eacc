"""The ResNets and DINOv2 ViTs of the built-in profiles, without timm, whose import takes as long as torch's.

They are for inference only. They have timm's parameter names, and their outputs are bitwise equal to timm's.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from score.io.tensors import StateDict

PATCH_SIZE = 14
HEAD_DIM = 64


def build_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    """Build a padded convolution without bias."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)


def build_named_sequence(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class ResNetBlock(nn.Module):
    """A basic or a bottleneck block: [n, in_channels, h, w] -> [n, out_channels, h / stride, w / stride]."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        if is_bottleneck:
            width = out_channels // 4
            conv_arguments = [(in_channels, width, 1, 1), (width, width, 3, stride), (width, out_channels, 1, 1)]
        else:
            conv_arguments = [(in_channels, out_channels, 3, stride), (out_channels, out_channels, 3, 1)]
        self.num_convs = len(conv_arguments)
        for number, arguments in enumerate(conv_arguments, 1):
            self.add_module(f"conv{number}", build_conv(*arguments))
            self.add_module(f"bn{number}", nn.BatchNorm2d(arguments[1]))
        self.downsample = nn.Sequential()
        if in_channels != out_channels:
            self.downsample.extend([build_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels)])

    def forward(self, x: Tensor) -> Tensor:
        residual = x
        for number in range(1, self.num_convs + 1):
            residual = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(residual))
            if number == self.num_convs:
                residual += self.downsample(x)
            residual.relu_()
        return residual


class ResNet(nn.Sequential):
    """A ResNet without its classifier: images [n, 3, h, w] -> feature maps [n, num_features, h / 32, w / 32]."""

    def __init__(self, size: tuple[int, int], depths: tuple[int, ...], is_bottleneck: bool) -> None:
        super().__init__()
        self.conv1 = build_conv(3, 64, kernel_size=7, stride=2)
        self.bn1 = nn.BatchNorm2d(64)
        self.act1 = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, padding=1)
        in_channels = 64
        for index, depth in enumerate(depths):
            out_channels = (256 if is_bottleneck else 64) * 2**index
            blocks = [ResNetBlock(in_channels, out_channels, 2 if index else 1, is_bottleneck)]
            blocks += [ResNetBlock(out_channels, out_channels, 1, is_bottleneck) for _ in range(depth - 1)]
            self.add_module(f"layer{index + 1}", nn.Sequential(*blocks))
            in_channels = out_channels
        self.num_features = in_channels

    def forward_features(self, images: Tensor) -> Tensor:
        return self(images)


class SelfAttention(nn.Module):
    """Multi-head self-attention: [n, num_tokens, dim] -> [n, num_tokens, dim]."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(2, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4).unbind()
        return self.proj(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class LayerScale(nn.Module):
    """A learned factor per channel."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(dim))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.gamma


class TransformerBlock(nn.Module):
    """A pre-norm transformer block: [n, num_tokens, dim] -> [n, num_tokens, dim]."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim, eps=1e-6)
        self.attn = SelfAttention(dim)
        self.ls1 = LayerScale(dim)
        self.norm2 = nn.LayerNorm(dim, eps=1e-6)
        self.mlp = build_named_sequence(fc1=nn.Linear(dim, 4 * dim), act=nn.GELU(), fc2=nn.Linear(4 * dim, dim))
        self.ls2 = LayerScale(dim)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class DINOv2(nn.Module):
    """A DINOv2 ViT without registers: images [n, 3, *size] -> tokens [n, 1 + num_patches, dim]."""

    num_prefix_tokens = 1

    def __init__(self, size: tuple[int, int], dim: int, depth: int) -> None:
        super().__init__()
        num_patches = (size[0] // PATCH_SIZE) * (size[1] // PATCH_SIZE)
        self.cls_token = nn.Parameter(torch.empty(1, 1, dim))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + num_patches, dim))
        self.patch_embed = build_named_sequence(proj=nn.Conv2d(3, dim, PATCH_SIZE, PATCH_SIZE))
        self.blocks = nn.Sequential(*(TransformerBlock(dim) for _ in range(depth)))
        self.norm = nn.LayerNorm(dim, eps=1e-6)

    def forward_features(self, images: Tensor) -> Tensor:
        patches = self.patch_embed(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches], dim=1)
        return self.norm(self.blocks(tokens + self.pos_embed))


BUILDERS: dict[str, Callable[[tuple[int, int]], nn.Module]] = {
    "resnet18": partial(ResNet, depths=(2, 2, 2, 2), is_bottleneck=False),
    "resnet50": partial(ResNet, depths=(3, 4, 6, 3), is_bottleneck=True),
    "vit_small_patch14_dinov2": partial(DINOv2, dim=384, depth=12),
    "vit_base_patch14_dinov2": partial(DINOv2, dim=768, depth=12),
}
"""By timm's architecture name, a function from the input size (height, width) to the network."""


class SkipInitialization(TorchFunctionMode):
    """A context in which new layers draw no random weights. The meta device does so too, but it imports SymPy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.kaiming_uniform_, nn.init.uniform_):
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def load_inference_network(name: str, size: tuple[int, int], state: StateDict) -> nn.Module | None:
    """Build a network around saved tensors, without initializing or copying any.

    Args:
        name: The name of a timm model, with or without a pretrained tag.
        size: The input size, (height, width).
        state: The state dict of that model without its classifier.

    Returns:
        The network in float32, or None if `BUILDERS` lacks the architecture or `state` does not match it.
    """
    builder = BUILDERS.get(name.partition(".")[0])
    if builder is None:
        return None
    with SkipInitialization():
        network = builder(size)
    try:
        network.load_state_dict(state, assign=True)
    except RuntimeError:
        return None
    return network.float()
