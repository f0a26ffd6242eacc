"""The paper's augmentation on whole batches of uint8 images [n, 3, h, w], with independent draws per image."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from score.data.randaugment import rand_augment
from score.model import MEAN, normalize_images, to_channel_tensor
from score.runtime import to_device

NUM_ERASING_ATTEMPTS = 100


def get_crop_padding(height: int) -> int:
    """Return the padding of the random crop: 10 pixels at the paper's height of 256, and proportional at others."""
    return max(1, round(10 * height / 256))


def flip_and_crop(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply a horizontal flip with probability 0.5, black padding and a random crop, in a single gather.

    Args:
        images: Images, [n, 3, h, w].
        rng: The random number generator.

    Returns:
        Images of the same shape and dtype.
    """
    num_images, _, height, width = images.shape
    padding = get_crop_padding(height)
    top, left = rng.integers(2 * padding + 1, size=(2, num_images, 1))
    is_flipped = rng.random((num_images, 1)) < 0.5

    y = top + np.arange(height)  # [n, h]
    x = left + np.where(is_flipped, np.arange(width)[::-1], np.arange(width))  # [n, w]
    offsets = np.hstack([y * (width + 2 * padding), x])  # stacked for a single transfer
    row_offsets, column_offsets = to_device(offsets, images.device).split([height, width], dim=1)
    source_indices = (row_offsets[:, :, None] + column_offsets[:, None, :]).view(num_images, 1, -1)  # [n, 1, h * w]
    padded = pad(images, [padding] * 4).flatten(2)
    return padded.gather(2, source_indices.expand(-1, 3, -1)).view_as(images)


def sample_erasing_boxes(num_images: int, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Sample the boxes of random erasing.

    A box is empty with probability 0.5. Otherwise it covers 2-40% of the image, and is the first of
    `NUM_ERASING_ATTEMPTS` attempts that fits inside it.

    Args:
        num_images: n, the number of boxes.
        height: The image height.
        width: The image width.
        rng: The random number generator.

    Returns:
        The top, bottom, left and right of each box, [4, n].
    """
    areas = rng.uniform(0.02, 0.4, (num_images, NUM_ERASING_ATTEMPTS)) * height * width
    aspect_ratios = rng.uniform(0.3, 1 / 0.3, (num_images, NUM_ERASING_ATTEMPTS))
    candidate_heights = np.sqrt(areas * aspect_ratios).round()
    candidate_widths = np.sqrt(areas / aspect_ratios).round()
    is_valid = (candidate_heights < height) & (candidate_widths < width)

    first_valid = (np.arange(num_images), is_valid.argmax(1))
    is_erased = is_valid[first_valid] & (rng.random(num_images) < 0.5)
    box_heights = (candidate_heights[first_valid] * is_erased).astype(int)
    box_widths = (candidate_widths[first_valid] * is_erased).astype(int)
    top = rng.integers(height - box_heights + 1)
    left = rng.integers(width - box_widths + 1)
    return np.stack([top, top + box_heights, left, left + box_widths])


def normalize_and_erase(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Normalize images and apply random erasing.

    As in the authors' code, the ImageNet mean is written into the box after normalization.

    Args:
        images: Images with values from 0 to 255, [n, 3, h, w].
        rng: The random number generator.

    Returns:
        Normalized float images, [n, 3, h, w].
    """
    num_images, _, height, width = images.shape
    top, bottom, left, right = sample_erasing_boxes(num_images, height, width, rng)[..., None]
    y = np.arange(height)
    x = np.arange(width)
    masks = np.hstack([(top <= y) & (y < bottom), (left <= x) & (x < right)])  # stacked for a single transfer
    row_mask, column_mask = to_device(masks, images.device).split([height, width], dim=1)
    box_mask = row_mask[:, None, :, None] & column_mask[:, None, None, :]  # [n, 1, h, w]
    return torch.where(box_mask, to_channel_tensor(MEAN, images.device), normalize_images(images))


def crop_views(images: Tensor, rng: np.random.Generator, second_view: bool) -> Tensor:
    """Create one or two flipped and cropped views of each image.

    Args:
        images: uint8 images, [n, 3, h, w].
        rng: The random number generator.
        second_view: Whether to append an independent view of each image that also has RandAugment.

    Returns:
        uint8 images, [n, 3, h, w], or [2 * n, 3, h, w] with the second views last.
    """
    first_views = flip_and_crop(images, rng)
    if not second_view:
        return first_views
    second_views = rand_augment(flip_and_crop(images, rng), rng)
    return torch.cat([first_views, second_views])


def augment_batch(images: Tensor, rng: np.random.Generator, second_view: bool) -> Tensor:
    """Apply the paper's full augmentation: `crop_views`, then `normalize_and_erase`.

    Args:
        images: uint8 images, [n, 3, h, w].
        rng: The random number generator.
        second_view: Whether to append an independent view of each image that also has RandAugment.

    Returns:
        The encoder's input, [n, 3, h, w], or [2 * n, 3, h, w] with the second views last.
    """
    return normalize_and_erase(crop_views(images, rng, second_view), rng)
