"""Grad-CAM for retrieval: which regions of a query make it more similar to its true matches than to the gallery."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample

from score.embedder import Embedder
from score.errors import ScoreError
from score.model import Encoder, normalize_images
from score.protocols import GroundTruth
from score.retrieval.visualization import HEIGHT, WIDTH
from score.runtime import to_device


def compute_target_directions(
    gallery_features: np.ndarray, ground_truth: GroundTruth, protocol: str, query_indices: list[int]
) -> np.ndarray:
    """Compute what replaces a classifier's weights for test identities, which have none.

    Args:
        gallery_features: L2-normalized features, [gallery_size, d].
        ground_truth: The test set's labels.
        protocol: Selects the true matches.
        query_indices: The n queries.

    Returns:
        For each query, the mean feature of its true matches minus that of the gallery, [n, d].
    """
    match_means = []
    for index in query_indices:
        pairs = ground_truth.get_positive_pairs(slice(index, index + 1))
        match_indices = pairs[1][ground_truth.get_valid_mask(*pairs, protocol)]
        if not len(match_indices):
            raise ScoreError(
                f"query_index={index} has no true match under protocol={protocol}. Choose one of `list_valid_queries`."
            )
        match_means.append(gallery_features[match_indices].mean(0))
    return np.stack(match_means) - gallery_features[~ground_truth.junk_mask].mean(0)


def get_token_grid(num_tokens: int, size: tuple[int, int]) -> tuple[int, int]:
    """Return the (rows, columns) of a patch sequence: the factorization that is nearest to the input's aspect ratio."""
    grids = [(num_tokens // columns, columns) for columns in range(1, num_tokens + 1) if num_tokens % columns == 0]
    return min(grids, key=lambda grid: abs(math.log(grid[0] / grid[1] * size[1] / size[0])))


@torch.enable_grad()
def compute_contributions(encoder: Encoder, images: Tensor, directions: Tensor) -> Tensor:
    """Multiply a layer's activations by the gradient of the target score, and sum over the channels.

    The layer is the last feature map. With class-token pooling its patches have no gradient, so the layer is then the
    input of the last attention. The embedding's norm is held constant, or the contributions would cancel out.

    Args:
        encoder: An encoder in evaluation mode.
        images: uint8 images, [n, 3, height, width].
        directions: The target score is the dot product of the retrieval feature with these, [n, d].

    Returns:
        The signed contribution of each position, [n, h, w].
    """
    attention_inputs: list[Tensor] = []

    def record_output(module: nn.Module, inputs: object, output: Tensor) -> None:
        attention_inputs[:] = [output]

    uses_class_token = encoder.pooling == "token"
    with ExitStack() as hooks:
        for name, module in encoder.backbone.named_modules():
            if uses_class_token and name.endswith(".norm1"):
                hooks.enter_context(module.register_forward_hook(record_output))
        features = encoder(normalize_images(images).requires_grad_())
    if uses_class_token and not (attention_inputs and attention_inputs[0].ndim == 3):
        raise ScoreError(
            f"Grad-CAM with pooling=token needs blocks with a layer norm1 on a token sequence, which "
            f"backbone={encoder.name} lacks. Use a run with pooling=gem or pooling=mean."
        )

    if encoder.projection is not None:
        directions = directions @ encoder.projection[:-1].T
    target = (features.pooled / features.pooled.detach().norm(dim=1, keepdim=True).clamp(min=1e-12) * directions).sum()
    activations = attention_inputs[0] if uses_class_token else features.maps
    (gradients,) = torch.autograd.grad(target, activations)
    products = activations.detach().float() * gradients.float()
    if uses_class_token:  # [n, tokens, d], and the feature map has the class token and the patches
        num_patches = features.maps.shape[2] - 1
        contributions = products.sum(2)[:, -num_patches:, None]
    else:
        contributions = products.sum(1)
    if contributions.shape[2] == 1:
        contributions = contributions.reshape(-1, *get_token_grid(contributions.shape[1], encoder.size))
    return contributions


@torch.no_grad()
def measure_grid_offset(encoder: Encoder, images: Tensor) -> np.ndarray:
    """Measure how far the center of each position's receptive field is from the center of its cell in the feature map.

    A padded convolution of stride 2 centers output i on input 2i, not between 2i and 2i + 1. These offsets can
    add up to almost half a cell, so a heat map that is only resized lies below and to the right of its evidence.

    Args:
        encoder: An encoder in evaluation mode.
        images: uint8 images, [n, 3, height, width].

    Returns:
        The vertical and the horizontal offset as fractions of the image's size, [2]. They are 0 for a patch embedding.
    """
    offsets_by_size: dict[torch.Size, np.ndarray] = {}  # parallel branches reduce the same resolution only once

    def record_offset(layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        stride = np.broadcast_to(layer.stride, 2)
        if stride.max() > 1:
            offset = (np.array(layer.kernel_size) - stride) / 2 - np.array(layer.padding)
            offsets_by_size.setdefault(output.shape[2:], offset / inputs[0].shape[2:])

    with ExitStack() as hooks:
        for module in encoder.backbone.modules():
            if isinstance(module, nn.Conv2d | nn.MaxPool2d):
                hooks.enter_context(module.register_forward_hook(record_offset))
        encoder(normalize_images(images[:1]))
    return sum(offsets_by_size.values(), np.zeros(2))


def resize_maps(maps: Tensor, size: tuple[int, int], grid_offset: np.ndarray) -> Tensor:
    """Resize maps [n, h, w] bilinearly to [n, *size], and shift them by the output of `measure_grid_offset`."""
    shift_y, shift_x = (-2 * grid_offset).tolist()  # the sampling grid spans -1 to 1
    transform = maps.new_tensor([[1, 0, shift_x], [0, 1, shift_y]])
    grid = affine_grid(transform[None], [1, 1, *size], align_corners=False)
    return grid_sample(maps[None], grid, padding_mode="border", align_corners=False)[0]


def compute_saliency(embedder: Embedder, images: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Compute element-wise Grad-CAM, for a convolutional network or a transformer.

    Args:
        embedder: The encoder.
        images: uint8 images of its input size, [n, 3, height, width].
        directions: The output of `compute_target_directions`, [n, d].

    Returns:
        The positive contributions, resized to the images, [n, height, width].
    """
    device = embedder.runtime.device
    grid_offset = measure_grid_offset(embedder.encoder, to_device(images[:1], device))
    heat_maps = []
    for start in range(0, len(images), embedder.batch_size):
        batch = slice(start, start + embedder.batch_size)
        inputs = to_device(images[batch], device), to_device(directions[batch], device)
        contributions = compute_contributions(embedder.encoder, *inputs).relu()
        heat_maps.append(resize_maps(contributions, embedder.size, grid_offset).cpu().numpy())
    return np.concatenate(heat_maps)


def draw_overlay(image: np.ndarray, heat_map: np.ndarray) -> Image.Image:
    """Blend a heat map [h, w], scaled to its maximum, into the grayscale of a uint8 image [3, h, w]."""
    from matplotlib import colormaps

    colors = colormaps["inferno"](heat_map / max(heat_map.max(), 1e-12))[..., :3]
    pixels = 0.6 * 255 * colors + 0.4 * image.mean(0)[..., None]
    return Image.fromarray(pixels.astype(np.uint8)).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
