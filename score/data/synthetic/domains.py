"""The built-in synthetic domains, written as ordinary manifest datasets."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL.Image import Image

from score.data.readers.layout import Row, build_table
from score.data.synthetic.drawing import Camera, Outfit, Person, draw_pedestrian, to_color


@dataclass(frozen=True)
class Domain:
    """The distribution of one synthetic dataset.

    Attributes:
        background_color: The mean RGB color of its cameras' backgrounds.
        channel_gains: The mean RGB gains of its cameras' lighting.
        clothes_color_std: The standard deviation of clothes colors along `OPPONENT_COLOR_AXES`, which determines the
            colors that distinguish identities.
        outfits_by_camera: For each camera, the outfit index in each of its images of an identity.
        gallery_camera: If set, this camera is the gallery and the others are the queries, as in PRCC.
    """

    background_color: tuple[int, int, int]
    channel_gains: tuple[float, float, float]
    clothes_color_std: tuple[float, float, float]
    outfits_by_camera: tuple[tuple[int, ...], ...]
    gallery_camera: int | None = None


ONE_OUTFIT = ((0, 0, 0),) * 3
LTCC_OUTFITS = ((0, 0, 1, 1), (1, 1, 2, 2), (2, 2, 0, 0))
PRCC_OUTFITS = ((0, 0, 0), (0, 0, 0), (1, 1, 1))

DOMAINS = {
    "synthetic-market": Domain((150, 140, 120), (1.0, 1.0, 1.0), (25, 55, 15), ONE_OUTFIT),
    "synthetic-office": Domain((190, 190, 200), (0.9, 0.95, 1.0), (45, 30, 30), LTCC_OUTFITS),
    "synthetic-lobby": Domain((170, 130, 100), (1.05, 0.95, 0.8), (40, 25, 25), PRCC_OUTFITS, gallery_camera=0),
    "synthetic-street": Domain((80, 90, 110), (0.7, 0.75, 0.9), (25, 15, 55), ONE_OUTFIT),
    "synthetic-campus": Domain((100, 150, 95), (0.95, 1.05, 0.9), (55, 12, 12), ONE_OUTFIT),
    "synthetic-mall": Domain((205, 180, 190), (1.1, 1.0, 1.05), (35, 40, 40), ONE_OUTFIT),
    "synthetic-quad": Domain((140, 140, 140), (0.9, 0.9, 0.9), (45, 20, 35), ONE_OUTFIT),
    "synthetic-park": Domain((70, 120, 70), (0.9, 1.0, 0.8), (40, 35, 25), ONE_OUTFIT),
    "synthetic-subway": Domain((90, 80, 70), (0.85, 0.8, 0.6), (35, 25, 40), ONE_OUTFIT),
}

OPPONENT_COLOR_AXES = np.array([[1, 1, 1], [1, -1, 0], [-0.5, -0.5, 1]])
"""The RGB directions of brightness, red against green, and blue against yellow."""


def sample_person(rng: np.random.Generator) -> Person:
    """Sample an identity's body shape and its hair, skin and shoe colors."""
    height_scale, width_scale, head_scale, hair_length = rng.uniform((0.85, 0.75, 0.85, 1.1), (1.0, 1.3, 1.25, 3.2))
    hair_color = to_color(rng.uniform(20, 210) * np.array([1, 0.8, 0.6]) + rng.normal(0, 22, 3))
    skin_color = to_color(rng.uniform(80, 245) * np.array([1, 0.78, 0.63]) + rng.normal(0, 6, 3))
    shoe_color = to_color(rng.uniform(10, 245, 3))
    return Person(height_scale, width_scale, head_scale, hair_length, hair_color, skin_color, shoe_color)


def sample_outfit(domain: Domain, rng: np.random.Generator) -> Outfit:
    """Sample an outfit from the domain's distribution of colors."""
    colors = 120 + rng.normal(0, domain.clothes_color_std, (3, 3)) @ OPPONENT_COLOR_AXES
    top_color, pattern_color, trousers_color = map(to_color, colors)
    pattern = int(rng.integers(4))
    sleeve_length = rng.choice([0.4, 0.9])
    trousers_length = rng.choice([0.55, 1.0])
    return Outfit(top_color, pattern_color, trousers_color, pattern, sleeve_length, trousers_length)


def sample_camera(domain: Domain, rng: np.random.Generator) -> Camera:
    """Sample a camera around the domain's background color and lighting."""
    wall_color, floor_color = rng.normal(domain.background_color, 22, (2, 3))
    channel_gains = np.array(domain.channel_gains) * rng.uniform(0.85, 1.15) * rng.uniform(0.94, 1.06, 3)
    zoom = rng.uniform(0.93, 1.02)
    noise_std = rng.uniform(2, 7)
    return Camera(wall_color, 0.75 * floor_color, channel_gains, zoom, noise_std)


def write_domain(
    name: str, num_train_identities: int, output_directory: Path, draw_image: Callable[..., Image] = draw_pedestrian
) -> None:
    """Render a synthetic dataset, with a seed derived from its name.

    Args:
        name: A key of `DOMAINS`.
        num_train_identities: The number of training identities. The test set has 60% as many.
        output_directory: Receives `images/` and `manifest.csv`.
        draw_image: Renders one image. Another function gives annotations, if it draws the same random numbers.
    """
    domain = DOMAINS[name]
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    cameras = [sample_camera(domain, rng) for _ in domain.outfits_by_camera]
    has_clothes_changes = domain.outfits_by_camera != ONE_OUTFIT
    num_test_identities = round(0.6 * num_train_identities)

    (output_directory / "images").mkdir(parents=True)
    rows: list[Row] = []
    for identity in range(num_train_identities + num_test_identities):
        person = sample_person(rng)
        outfits = [sample_outfit(domain, rng) for _ in range(3)]
        for camera_index, outfit_indices in enumerate(domain.outfits_by_camera):
            for image_index, outfit_index in enumerate(outfit_indices):
                if identity < num_train_identities:
                    split = "train"
                elif domain.gallery_camera is None:
                    split = "query" if image_index == 0 else "gallery"
                else:
                    split = "gallery" if camera_index == domain.gallery_camera else "query"
                path = f"images/{len(rows):05d}.bmp"
                image = draw_image(person, outfits[outfit_index], cameras[camera_index], rng)
                image.save(output_directory / path)
                outfit_label = str(outfit_index) if has_clothes_changes else ""
                rows.append((path, f"drawn-{identity:03d}", str(camera_index), outfit_label, split))
    build_table(rows).to_csv(output_directory / "manifest.csv", index=False)
