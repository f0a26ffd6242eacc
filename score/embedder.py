"""Embed images with a trained encoder."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from score.data.decoding import BLOCK_SIZE, convert_to_rgb, decode_images, open_image, resize_to_array
from score.errors import ScoreError
from score.io.progress import create_progress_bar
from score.model import Encoder, normalize_images
from score.runtime import Runtime, compile_function, to_device

PIXELS_PER_BATCH = {"cuda": 128 * 256 * 128, "cpu": 8 * 256 * 128}
"""Input pixels per batch: enough to saturate a GPU, and few enough that a layer's output stays in a CPU's cache."""
ImageInput = str | PathLike[str] | Image.Image | np.ndarray
"""A file path, a PIL image, or a uint8 RGB array [height, width, 3] of any size."""


class Embedder:
    """Batched inference with a frozen copy of an encoder.

    Attributes:
        encoder: The frozen copy.
        runtime: The device and the precision.
        compile: Whether full batches run under `torch.compile`.
        path: The file that the encoder was loaded from, or None.
        size: The encoder's input size, (height, width).
        dim: The embedding dimension d.
        batch_size: The number of images per forward pass.
    """

    def __init__(self, encoder: Encoder, runtime: Runtime, compile: bool = False, path: Path | None = None) -> None:
        self.encoder, self.runtime, self.compile, self.path = (
            encoder.copy_for_inference(runtime.use_fast_path),
            runtime,
            compile,
            path,
        )
        self.size, self.dim = encoder.size, encoder.dim
        self.batch_size = min(512, max(1, PIXELS_PER_BATCH[runtime.device.type] // (self.size[0] * self.size[1])))

    @torch.no_grad()
    def embed_pooled(self, images: np.ndarray | Tensor) -> Tensor:
        """Compute pooled embeddings, before L2 normalization.

        Args:
            images: uint8 images of the encoder's input size, [n, 3, h, w].

        Returns:
            float32 embeddings on the device, [n, d].
        """
        if not str(images.dtype).endswith("uint8") or tuple(images.shape[1:]) != (3, *self.size):
            raise ScoreError(
                f"Expected uint8 images of shape [n, 3, {self.size[0]}, {self.size[1]}], not {images.dtype} of shape "
                f"{list(images.shape)}. Use `embed` for files, PIL images and uint8 arrays of any size."
            )
        full_batch_forward = compile_function(Encoder.forward) if self.compile else Encoder.forward
        embeddings = torch.empty(len(images), self.dim, device=self.runtime.device)
        with create_progress_bar("embedding", len(images)) as progress_bar:
            for start in range(0, len(images), self.batch_size):
                stop = start + self.batch_size
                batch = normalize_images(to_device(images[start:stop], self.runtime.device))
                forward = full_batch_forward if len(batch) == self.batch_size else Encoder.forward
                embeddings[start:stop] = forward(self.encoder, batch).pooled
                progress_bar.update(len(batch))
        return embeddings

    def embed_unprojected(self, images: np.ndarray | Tensor) -> Tensor:
        """Compute the paper's f: uint8 images [n, 3, h, w] -> L2-normalized embeddings [n, d], before `project`."""
        pooled = self.embed_pooled(images)
        return normalize(pooled, out=pooled)

    def project(self, features: Tensor) -> Tensor:
        """Apply the method's retrieval projection, if the encoder has one, to `embed_unprojected` features [n, d]."""
        return self.encoder.project(features)

    def embed_decoded(self, images: np.ndarray | Tensor, pooled: bool = False) -> Tensor:
        """Embed images that are already decoded and resized.

        Args:
            images: uint8 images of the encoder's input size, [n, 3, h, w].
            pooled: Whether to return the pooled embeddings, without normalization or projection.

        Returns:
            Embeddings on the device, [n, d]. By default the L2-normalized ones that retrieval compares.
        """
        if pooled:
            return self.embed_pooled(images)
        return self.encoder.project(self.embed_unprojected(images))

    def embed(self, pictures: Iterable[ImageInput] | ImageInput) -> np.ndarray:
        """Decode, resize and embed images.

        Args:
            pictures: One image or an iterable of images. Each is a file path, a PIL image, or a uint8 RGB array
                [height, width, 3] of any size.

        Returns:
            L2-normalized float32 embeddings, [n, d]. The dot product of two of them is their cosine similarity.
        """
        blocks = iter_decoded_blocks(as_image_list(pictures), self.size)
        embeddings = [self.embed_decoded(block) for block in blocks]
        if not embeddings:
            return np.empty((0, self.dim), dtype=np.float32)
        return torch.cat(embeddings).cpu().numpy()


def as_image_list(images: Any) -> list[ImageInput]:
    """Convert one image, or any iterable of images, to a list."""
    is_single_image = isinstance(images, str | PathLike | Image.Image) or getattr(images, "ndim", None) in (2, 3)
    return [images] if is_single_image else list(images)


def to_pil_image(image: Any) -> Image.Image:
    """Convert a file path, a PIL image, or a uint8 array or tensor [height, width, 3] to an RGB PIL image."""
    if isinstance(image, str | PathLike):
        return open_image(str(image))
    if isinstance(image, Image.Image):
        return convert_to_rgb(image)
    array = np.asarray(image.cpu() if isinstance(image, Tensor) else image)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise ScoreError(
            f"An image array must be uint8 RGB of shape [height, width, 3], not {array.dtype} of shape "
            f"{list(array.shape)}. Put the channels last, scale floats to 0..255, and cast them to uint8."
        )
    return Image.fromarray(array)


def iter_decoded_blocks(images: list[ImageInput], size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Decode and resize images in blocks, to bound memory use.

    Args:
        images: File paths, PIL images or uint8 RGB arrays.
        size: The target size, (h, w).

    Yields:
        uint8 arrays [n, 3, h, w], in the order of `images`.
    """
    if all(isinstance(image, str | PathLike) for image in images):
        paths = [str(Path(path).expanduser().absolute()) for path in images]  # type: ignore[arg-type]
        yield from decode_images(paths, size)
        return
    for start in range(0, len(images), BLOCK_SIZE):
        block = images[start : start + BLOCK_SIZE]
        yield np.stack([resize_to_array(to_pil_image(image), size) for image in block])
