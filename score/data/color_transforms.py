"""Color augmentations on batches of images [n, 3, h, w] with values from 0 to 255."""

import numpy as np
import torch
from torch import Tensor

from score.runtime import to_device


def sample_gains(num_images: int, image_std: float, channel_std: float, rng: np.random.Generator) -> np.ndarray:
    """Draw log-normal gains [n, 3, 1, 1] in float32, with one factor per image and one per channel."""
    log_image_gains = rng.normal(0, image_std, (num_images, 1, 1, 1))
    log_channel_gains = rng.normal(0, channel_std, (num_images, 3, 1, 1))
    return np.exp(log_image_gains + log_channel_gains).astype(np.float32)


def jitter_exposure(images: Tensor, log_std: float, rng: np.random.Generator) -> Tensor:
    """Simulate another camera's exposure with a log-normal gain per image and a smaller one per channel.

    Args:
        images: Images with values from 0 to 255, [n, 3, h, w].
        log_std: The standard deviation of an image's log gain. A channel's is a quarter of it.
        rng: The random number generator.

    Returns:
        float32 images clamped to 255, [n, 3, h, w].
    """
    gains = sample_gains(len(images), log_std, log_std / 4, rng)
    return (images * to_device(gains, images.device)).clamp_(max=255)


def shuffle_colors(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Permute each image's channels at random, and apply a log-normal gain per image and per channel.

    Args:
        images: uint8 images on the CPU, [n, 3, h, w].
        rng: The random number generator.

    Returns:
        uint8 images, [n, 3, h, w].
    """
    channel_orders = torch.from_numpy(rng.random((len(images), 3)).argsort(1))
    gains = torch.from_numpy(sample_gains(len(images), 0.3, 0.15, rng))
    shuffled = torch.empty_like(images)
    for index, image in enumerate(images):  # one at a time, since all of them in float32 would take gigabytes
        shuffled[index] = (image[channel_orders[index]] * gains[index]).clamp_(max=255)
    return shuffled
