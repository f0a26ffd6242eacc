"""Two simulations of a change of clothes: tinting the garments, and pasting them from other identities."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from score.data.readers.layout import Row
from score.errors import ScoreError

WIDTH, HEIGHT = 64, 128
# Boxes are (left, top, right, bottom). The garment names are part of the random seeds.
TINT_BOXES = {"top": (13, 22, 51, 66), "trousers": (17, 64, 47, 114)}
SWAP_BOXES = {"top": (6, 21, 58, 67), "trousers": (9, 63, 55, 114)}
MAX_OUTFIT_COUNT = 3


def create_masks(boxes: Mapping[str, tuple[int, int, int, int]]) -> dict[str, np.ndarray]:
    """Create an alpha mask with rounded corners and blurred edges for each garment.

    Args:
        boxes: Each garment's bounding box, in pixels.

    Returns:
        Each garment's weights in [0, 1], of shape [HEIGHT, WIDTH, 1].
    """
    masks = {}
    for garment, box in boxes.items():
        mask = Image.new("L", (WIDTH, HEIGHT))
        ImageDraw.Draw(mask).rounded_rectangle(box, radius=9, fill=255)
        masks[garment] = np.atleast_3d(np.asarray(mask.filter(ImageFilter.GaussianBlur(2)))) / 255
    return masks


def tint_garments(dataset_name: str, rows: Sequence[Row], images: np.ndarray) -> Iterator[np.ndarray]:
    """Give each garment of an outfit one random color, and keep 70% of its luminance contrast.

    Args:
        dataset_name: The prefix of the random seeds.
        rows: The labels of `images`.
        images: The source images, as uint8 [len(rows), HEIGHT, WIDTH, 3].

    Returns:
        One uint8 [HEIGHT, WIDTH, 3] image per row.
    """
    masks = create_masks(TINT_BOXES)
    for (_, identity, _, outfit, _), pixels in zip(rows, images, strict=True):
        luminance = np.atleast_3d(pixels @ [0.299, 0.587, 0.114])
        for garment, mask in masks.items():
            rng = random.Random(f"{dataset_name}/{identity}/{outfit}/{garment}")
            gray_level = rng.uniform(50, 200)
            color = [gray_level + rng.uniform(-45, 45) for _ in "rgb"]
            pixels = pixels + mask * (color + 0.7 * (luminance - np.average(luminance, weights=mask)) - pixels)
        yield pixels.clip(0, 255).astype(np.uint8)


def sample_donors(dataset_name: str, rows: Sequence[Row]) -> dict[tuple[str, str], list[str]]:
    """Sample the identities that each identity's garments are pasted from.

    Training identities get training donors and test identities get test donors, so no pixels cross the split.
    Sampling is without replacement, so two outfits of an identity never share a garment.

    Args:
        dataset_name: The prefix of the random seeds.
        rows: All rows of the dataset.

    Returns:
        For each (identity, garment), the donor identities indexed by outfit.

    Raises:
        ScoreError: If a split has too few identities.
    """
    identities_by_split: dict[str, set[str]] = defaultdict(set)
    for _, identity, _, _, split in rows:
        identities_by_split["train" if split == "train" else "test"].add(identity)
    donors = {}
    for split, identities in identities_by_split.items():
        if len(identities) <= MAX_OUTFIT_COUNT:
            raise ScoreError(
                f"Swapping garments needs at least {MAX_OUTFIT_COUNT + 1} identities per split, "
                f"and the {split} split has {len(identities)}."
            )
        sorted_identities = sorted(identities, key=int)
        for identity in sorted_identities:
            candidates = [other for other in sorted_identities if other != identity]
            for garment in SWAP_BOXES:
                rng = random.Random(f"{dataset_name}/{identity}/{garment}")
                donors[identity, garment] = rng.sample(candidates, MAX_OUTFIT_COUNT)
    return donors


def swap_garments(dataset_name: str, rows: Sequence[Row], images: np.ndarray) -> Iterator[np.ndarray]:
    """Paste each garment from a random image of its donor, from the same camera if the donor appears in it.

    Args:
        dataset_name: The prefix of the random seeds.
        rows: The labels of `images`.
        images: The source images, as uint8 [len(rows), HEIGHT, WIDTH, 3].

    Returns:
        One uint8 [HEIGHT, WIDTH, 3] image per row.
    """
    masks, donors = create_masks(SWAP_BOXES), sample_donors(dataset_name, rows)
    indices_by_identity, indices_by_identity_and_camera = defaultdict(list), defaultdict(list)
    for index, (_, identity, camera, _, _) in enumerate(rows):
        indices_by_identity[identity].append(index)
        indices_by_identity_and_camera[identity, camera].append(index)
    for index, (_, identity, camera, outfit, _) in enumerate(rows):
        pixels = images[index].astype(np.float64)
        for garment, mask in masks.items():
            donor = donors[identity, garment][int(outfit)]
            donor_indices = indices_by_identity_and_camera[donor, camera] or indices_by_identity[donor]
            donor_index = random.Random(f"{dataset_name}/{identity}/{garment}/{index}").choice(donor_indices)
            pixels += mask * (images[donor_index] - pixels)
        yield pixels.round().astype(np.uint8)
