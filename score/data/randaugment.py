"""torchvision's RandAugment (2 operations, magnitude 10) on a whole batch, with independent draws per image.

The draws are made on the host, so the batch can be grouped by operation without reading from the device.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from score.runtime import to_device

MAGNITUDE = 10 / 30
NUM_WARPS = 5
"""Shear x, shear y, translation x, translation y and rotation."""


@cache
def build_warp_indices(height: int, width: int, device: torch.device) -> Tensor:
    """Compute the source of each output pixel under each geometric operation.

    PIL transforms an image whose values are the pixel indices, so the result matches PIL's own sampling.

    Args:
        height: The image height.
        width: The image width.
        device: The device of the result.

    Returns:
        Flat pixel indices from 1, or 0 for the black fill, [2 * NUM_WARPS, height * width]. The positive directions
        come first, then the negative ones.
    """
    index_image = Image.fromarray(np.arange(1, height * width + 1, dtype=np.int32).reshape(height, width))
    shear = 0.3 * MAGNITUDE
    shift_x = int(150 / 331 * width * MAGNITUDE)
    shift_y = int(150 / 331 * height * MAGNITUDE)
    warped_images = []
    for sign in (1, -1):
        for matrix in [
            (1, sign * shear, 0, 0, 1, 0),
            (1, 0, 0, sign * shear, 1, 0),
            (1, 0, -sign * shift_x, 0, 1, 0),
            (1, 0, 0, 0, 1, -sign * shift_y),
        ]:
            warped_images.append(index_image.transform(index_image.size, Image.Transform.AFFINE, matrix))
        warped_images.append(index_image.rotate(sign * 30 * MAGNITUDE))
    indices = np.stack([np.asarray(image) for image in warped_images])
    return torch.from_numpy(indices).flatten(1).long().to(device)


def warp_images(images: Tensor, is_negative: Tensor, warp_index: int) -> Tensor:
    """Apply the geometric operation `warp_index` of `build_warp_indices`."""
    warp_indices = build_warp_indices(*images.shape[2:], images.device)
    source_indices = warp_indices[warp_index + NUM_WARPS * is_negative]  # [n, h * w]
    padded = pad(images.flatten(2), (1, 0))  # index 0 is the black fill
    return padded.gather(2, source_indices[:, None].expand(-1, 3, -1)).view_as(images)


def to_grayscale(images: Tensor) -> Tensor:
    """Return the rounded luma of float images, [n, 1, h, w]."""
    return (0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]).round()


def compute_mean_gray(images: Tensor) -> Tensor:
    """Return the rounded mean luma of each float image, [n, 1, 1, 1]."""
    return to_grayscale(images).mean((1, 2, 3), keepdim=True).round()


def smooth_images(images: Tensor) -> Tensor:
    """Apply PIL's 3 x 3 SMOOTH filter to float images, which leaves the border unchanged."""
    smoothed = images.clone()
    smoothed[..., 1:-1, 1:-1] = ((9 * avg_pool2d(images, 3, stride=1) + 4 * images[..., 1:-1, 1:-1]) / 13).round()
    return smoothed


def enhance_images(images: Tensor, is_negative: Tensor, degenerate_fn: Callable[[Tensor], Tensor]) -> Tensor:
    """Extrapolate away from `degenerate_fn(images)`, or interpolate toward it, as PIL's ImageEnhance does."""
    pixels = images.float()
    factor = (1 + 0.9 * MAGNITUDE * (1 - 2 * is_negative)).view(-1, 1, 1, 1)
    return torch.lerp(degenerate_fn(pixels), pixels, factor).clamp(0, 255).byte()


def posterize(images: Tensor, _: Tensor) -> Tensor:
    """Zero the lowest bits."""
    return images & (256 - 2 ** round(4 * MAGNITUDE))


def solarize(images: Tensor, _: Tensor) -> Tensor:
    """Invert the values at or above a threshold."""
    threshold = math.ceil(255 * (1 - MAGNITUDE) - 1e-6)
    return torch.where(images >= threshold, ~images, images)


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    """Stretch each channel to the range from 0 to 255."""
    pixels = images.float()
    minimum = pixels.amin((2, 3), keepdim=True)
    maximum = pixels.amax((2, 3), keepdim=True)
    stretched = (pixels - minimum) * 255 / (maximum - minimum).clamp(min=1)
    return torch.where(maximum > minimum, stretched, pixels).byte()


def equalize(images: Tensor, _: Tensor) -> Tensor:
    """Equalize each channel's histogram."""
    values = images.flatten(2).long()  # [n, 3, h * w]
    histogram = torch.zeros(len(images), 3, 256, dtype=torch.int32, device=images.device)
    histogram.scatter_add_(2, values, histogram.new_ones(1).expand_as(values))
    step = (values.shape[2] - histogram.gather(2, values.amax(2, keepdim=True))) // 255
    lookup_table = ((histogram.cumsum(2) - histogram + step // 2) // step.clamp(min=1)).clamp(max=255).byte()
    return torch.where(step[..., None] > 0, lookup_table.gather(2, values).view_as(images), images)


OPERATIONS: list[Callable[[Tensor, Tensor], Tensor]] = [
    lambda images, _: images,
    *(partial(warp_images, warp_index=warp_index) for warp_index in range(NUM_WARPS)),
    partial(enhance_images, degenerate_fn=torch.zeros_like),  # brightness
    partial(enhance_images, degenerate_fn=to_grayscale),  # color
    partial(enhance_images, degenerate_fn=compute_mean_gray),  # contrast
    partial(enhance_images, degenerate_fn=smooth_images),  # sharpness
    posterize,
    solarize,
    autocontrast,
    equalize,
]
"""In torchvision's order. Each takes uint8 images [n, 3, h, w] and flags [n] that are 1 for the negative direction."""


def rand_augment(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply two random operations to each image.

    Args:
        images: uint8 images, [n, 3, h, w].
        rng: The random number generator.

    Returns:
        uint8 images, [n, 3, h, w].
    """
    for _ in range(2):
        operation_indices = rng.integers(len(OPERATIONS), size=len(images))
        directions = rng.integers(2, size=len(images))
        order = np.argsort(operation_indices, kind="stable")
        indices = np.stack([order, np.argsort(order), directions])  # stacked for a single transfer
        sort_indices, unsort_indices, is_negative = to_device(indices, images.device)

        group_sizes = np.bincount(operation_indices, minlength=len(OPERATIONS)).tolist()
        image_groups = images.index_select(0, sort_indices).split(group_sizes)
        flag_groups = is_negative.split(group_sizes)
        outputs = []
        for operation, group, flags in zip(OPERATIONS, image_groups, flag_groups, strict=True):
            if len(group):
                outputs.append(operation(group, flags))
        images = torch.cat(outputs).index_select(0, unsort_indices)
    return images
