"""Synthetic datasets of any size for timing: rendered pedestrians as 128 x 64 JPEGs, like Market-1501's."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from score.data.synthetic.domains import DOMAINS, sample_camera, sample_outfit, sample_person
from score.data.synthetic.drawing import draw_pedestrian

NUM_BASE_IMAGES = 1000
NUM_CAMERAS = 6


@cache
def render_base_images() -> list[np.ndarray]:
    """Render the pedestrians that all timing datasets are copied from.

    Returns:
        `NUM_BASE_IMAGES` uint8 arrays of shape [128, 64, 3].
    """
    domain = DOMAINS["synthetic-market"]
    rng = np.random.default_rng(0)
    images = []
    for _ in range(NUM_BASE_IMAGES):
        image = draw_pedestrian(sample_person(rng), sample_outfit(domain, rng), sample_camera(domain, rng), rng)
        images.append(np.asarray(image.resize((64, 128))))
    return images


def write_dataset(
    root: Path,
    name: str,
    num_train_identities: int,
    num_train_images: int,
    num_test_identities: int = 50,
    num_queries: int = 100,
    num_gallery_images: int = 300,
) -> Path:
    """Write a manifest dataset for timing only; its accuracy is meaningless.

    Each image is a separate file: a base image with a random stripe that makes its pixels unique.

    Args:
        root: The parent directory.
        name: The dataset's directory name, which also seeds the stripes.
        num_train_identities: The number of identities in the training split.
        num_train_images: The size of the training split.
        num_test_identities: The number of identities in the query and gallery splits.
        num_queries: The size of the query split.
        num_gallery_images: The size of the gallery split.

    Returns:
        The dataset's directory.
    """
    directory = root / name
    directory.mkdir()
    rng = np.random.default_rng(list(name.encode()))
    rows = []
    for split, num_images, first_identity, num_identities in [
        ("train", num_train_images, 0, num_train_identities),
        ("query", num_queries, num_train_identities, num_test_identities),
        ("gallery", num_gallery_images, num_train_identities, num_test_identities),
    ]:
        for index in range(num_images):
            identity = first_identity + index % num_identities
            camera = index // num_identities % NUM_CAMERAS
            pixels = render_base_images()[(7 * identity + camera % 2) % NUM_BASE_IMAGES].copy()
            pixels[:8] = rng.integers(256, size=(1, 8, 3)).repeat(8, axis=1)
            filename = f"{split}{index}.jpg"
            Image.fromarray(pixels).save(directory / filename)
            rows.append((filename, identity, camera, split))
    pd.DataFrame(rows, columns=["path", "person", "camera", "split"]).to_csv(directory / "manifest.csv", index=False)
    return directory
