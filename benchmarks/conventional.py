"""The conventional pipeline: PIL transforms in a DataLoader, and a full argsort per query."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from joblib import cpu_count
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from score.data.transforms import get_crop_padding
from score.model import MEAN, STD
from score.runtime import Runtime


def build_baseline_runtimes(runtime: Runtime) -> dict[str, Runtime]:
    """Build the runtimes of the baselines that docs/performance.md describes.

    Args:
        runtime: The package's runtime.

    Returns:
        An eager runtime on the same device for each baseline's label.
    """
    eager = replace(runtime, compile="never", channels_last=False, use_fast_path=False, use_winograd=False)
    float32 = replace(eager, dtype=torch.float32)
    channels_last = replace(eager, channels_last=True)
    if runtime.device.type == "cuda":
        return {"conventional": eager, "conventional + channels-last": channels_last, "as released": float32}
    return {"conventional": float32, "conventional + our precision and layout": channels_last}


def apply_random_erasing(image: Tensor) -> Tensor:
    """Apply the authors' random erasing in place. torchvision samples the aspect ratio differently.

    Args:
        image: Normalized image, [3, height, width].

    Returns:
        `image`, with probability 0.5 with one box filled with the channel means.
    """
    if random.random() >= 0.5:
        return image
    _, height, width = image.shape
    for _ in range(100):
        area = random.uniform(0.02, 0.4) * height * width
        aspect_ratio = random.uniform(0.3, 1 / 0.3)
        box_height = round(math.sqrt(area * aspect_ratio))
        box_width = round(math.sqrt(area / aspect_ratio))
        if box_height < height and box_width < width:
            top = random.randint(0, height - box_height)
            left = random.randint(0, width - box_width)
            image[:, top : top + box_height, left : left + box_width] = torch.tensor(MEAN)[:, None, None]
            break
    return image


def build_transforms(size: tuple[int, int]) -> dict[str, transforms.Compose]:
    """Build the per-image transforms.

    Args:
        size: Input (height, width).

    Returns:
        The transform of each view: "test" has no augmentation, "cropped" flips and crops, "first" adds random
        erasing, and "second" also has RandAugment.
    """
    flip_and_crop = [transforms.RandomHorizontalFlip(), transforms.RandomCrop(size, padding=get_crop_padding(size[0]))]
    to_tensor = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return {
        "test": transforms.Compose(to_tensor),
        "cropped": transforms.Compose([*flip_and_crop, *to_tensor]),
        "first": transforms.Compose([*flip_and_crop, *to_tensor, apply_random_erasing]),
        "second": transforms.Compose([*flip_and_crop, transforms.RandAugment(2, 10), *to_tensor, apply_random_erasing]),
    }


class ImageFileDataset(Dataset):
    """Decodes an image on every access. A sample is its index, followed by one tensor per view.

    Args:
        paths: Image files.
        size: Input (height, width).
        views: Keys of `build_transforms`.
    """

    def __init__(self, paths: Sequence[str], size: tuple[int, int], views: Sequence[str]) -> None:
        self.paths = paths
        self.size = size
        self.transforms = [build_transforms(size)[view] for view in views]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple:
        image = Image.open(self.paths[index]).convert("RGB").resize(self.size[::-1], Image.Resampling.BICUBIC)
        return index, *(transform(image) for transform in self.transforms)


def create_loader(dataset: ImageFileDataset, batch_sampler: Iterable[list[int]], device: torch.device) -> DataLoader:
    """Create a DataLoader with one persistent worker per core.

    Args:
        dataset: The images.
        batch_sampler: The sample indices of each batch.
        device: The destination of the batches. Memory is pinned for a GPU.

    Returns:
        The loader.
    """
    return DataLoader(
        dataset,
        batch_sampler=batch_sampler,
        num_workers=cpu_count(),
        pin_memory=device.type == "cuda",
        persistent_workers=True,
    )


def evaluate_with_argsort(distances: np.ndarray, query: pd.DataFrame, gallery: pd.DataFrame) -> tuple[float, float]:
    """Evaluate under the general protocol by sorting the whole gallery for each query.

    Args:
        distances: Distance matrix, [num_queries, gallery_size].
        query: The queries' `person` and `camera` columns.
        gallery: The gallery's `person` and `camera` columns.

    Returns:
        mAP and Rank-1, in percent.
    """
    gallery_ids, gallery_cameras = gallery.person.to_numpy(), gallery.camera.to_numpy()
    average_precisions, rank1_hits = [], []
    for query_distances, query_id, query_camera in zip(distances, query.person, query.camera, strict=True):
        order = np.argsort(query_distances)
        is_positive = gallery_ids[order] == query_id
        is_excluded = is_positive & (gallery_cameras[order] == query_camera)
        positive_indices = np.flatnonzero(is_positive[~is_excluded])
        if len(positive_indices):
            precisions = np.arange(1, len(positive_indices) + 1) / (positive_indices + 1)
            average_precisions.append(np.mean(precisions))
            rank1_hits.append(positive_indices[0] == 0)
    return 100 * float(np.mean(average_precisions)), 100 * float(np.mean(rank1_hits))
