"""Time the two halves of evaluation: embedding a test set, and ranking its gallery."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.conventional import ImageFileDataset, build_baseline_runtimes, create_loader, evaluate_with_argsort
from benchmarks.timing import Workload, time_variants
from benchmarks.training import create_encoder
from benchmarks.workload import write_dataset
from score.cache.image_cache import ImageCache
from score.cache.store import Store
from score.config import Settings
from score.data.loading import load_dataset
from score.embedder import Embedder
from score.metrics import Scores, score_rankings
from score.protocols import GroundTruth
from score.runtime import Runtime

EMBEDDING_IMAGE_COUNTS = {"cuda": 19_200, "cpu": 256}
RANKING_SIZES = {"Market-1501": (750, 6, 3368, 15_913, 1.7), "MSMT17": (3060, 15, 11_659, 82_161, 1.9)}
"""The numbers of identities, cameras, queries and gallery images, and a feature noise that gives a realistic mAP."""
RANKING_FEATURE_DIM = 128


def build_conventional_embedding(paths: list[str], settings: Settings, runtime: Runtime) -> Workload:
    """Build the conventional feature extraction: a DataLoader and an eager encoder.

    Args:
        paths: Image files.
        settings: The resolved settings.
        runtime: A baseline's device, precision and memory layout.

    Returns:
        A function that embeds all the images.
    """
    encoder = create_encoder(settings, runtime).eval()
    batch_size = 128 if runtime.device.type == "cuda" else 32
    indices = list(range(len(paths)))
    batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
    loader = create_loader(ImageFileDataset(paths, encoder.size, ["test"]), batches, runtime.device)

    @torch.no_grad()
    def embed_images() -> Tensor:
        return torch.cat([encoder(images.to(runtime.device, non_blocking=True)).unit for _, images in loader])

    return embed_images


def benchmark_embedding(directory: Path, settings: Settings, runtime: Runtime, num_rounds: int) -> None:
    """Print the time to embed a test set from the image cache, from files, and with each baseline.

    Args:
        directory: An empty temporary directory.
        settings: The resolved settings.
        runtime: The device and precision.
        num_rounds: The number of measurements per variant.
    """
    num_images = EMBEDDING_IMAGE_COUNTS[runtime.device.type]
    dataset_directory = write_dataset(directory, "embedding", 1, 0, num_queries=0, num_gallery_images=num_images)
    paths = load_dataset(dataset_directory).path.tolist()
    embedder = Embedder(create_encoder(settings, runtime), runtime, runtime.should_compile(np.inf))
    image_cache = ImageCache(paths, embedder.size, Store(directory / "store"))
    variants: dict[str, Workload] = {
        "ours, from the cache": lambda: embedder.embed_decoded(image_cache.load_array()),
        "ours, decoding as it goes": lambda: embedder.embed(paths),
    }
    for label, baseline_runtime in build_baseline_runtimes(runtime).items():
        if label != "as released":
            variants[label] = build_conventional_embedding(paths, settings, baseline_runtime)
    time_variants(f"Embedding {num_images:,} images", variants, num_rounds)


def evaluate_in_chunks(similarities: np.ndarray, query: pd.DataFrame, gallery: pd.DataFrame) -> Scores:
    """Evaluate precomputed similarities with `score.metrics`.

    Args:
        similarities: Similarity matrix, [num_queries, gallery_size]. It is not modified.
        query: The queries' `person` and `camera` columns.
        gallery: The gallery's `person` and `camera` columns.

    Returns:
        The scores under the general protocol.
    """
    ground_truth = GroundTruth(query, gallery)
    buffer = np.empty_like(similarities[ground_truth.get_chunks()[0]])  # score_rankings overwrites its input

    def copy_chunk(chunk: slice) -> np.ndarray:
        chunk_copy = buffer[: len(similarities[chunk])]
        chunk_copy[:] = similarities[chunk]
        return chunk_copy

    return score_rankings(copy_chunk, ground_truth, ["general"])["general"]


def benchmark_ranking(directory: Path, settings: Settings, runtime: Runtime, num_rounds: int) -> None:
    """Print the time and the scores of `score.metrics` and of a full argsort, at each of `RANKING_SIZES`.

    Args:
        directory: Unused.
        settings: Unused.
        runtime: Unused, since ranking runs on the CPU.
        num_rounds: The number of measurements per variant.
    """
    rng = np.random.default_rng(0)
    for name, (num_identities, num_cameras, num_queries, gallery_size, noise_std) in RANKING_SIZES.items():
        num_images = num_queries + gallery_size
        labels = rng.integers((num_identities, num_cameras), size=(num_images, 2))
        table = pd.DataFrame(labels, columns=["person", "camera"])
        centers = rng.normal(size=(num_identities, RANKING_FEATURE_DIM))
        features = centers[table.person] + rng.normal(0, noise_std, (num_images, RANKING_FEATURE_DIM))
        features = normalize(torch.from_numpy(features).float()).numpy()
        similarities = features[:num_queries] @ features[num_queries:].T
        query, gallery = table[:num_queries], table[num_queries:]

        run_chunked = partial(evaluate_in_chunks, similarities, query, gallery)
        run_argsort = partial(evaluate_with_argsort, -similarities, query, gallery)
        title = f"Ranking at {name}'s size, without the matrix product"
        time_variants(title, {"ours": run_chunked, "full argsort": run_argsort}, num_rounds)
        scores = run_chunked()
        reference_map, reference_rank1 = run_argsort()
        print(f"  mAP {scores.mAP:.4f} and {reference_map:.4f}; Rank-1 {scores.rank1:.4f} and {reference_rank1:.4f}")
