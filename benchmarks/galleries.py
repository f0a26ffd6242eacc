"""Time a query and an append on an index of a million features, and FAISS's flat index if it is installed."""

import importlib.util
from pathlib import Path

import numpy as np
import psutil
import torch
from attrs import evolve
from torch.nn.functional import normalize

import score
from benchmarks.timing import Workload, read_clock, time_variants
from benchmarks.training import create_encoder
from score.config import Settings
from score.io.filenames import ENCODER_FILE, MAPS_FILE
from score.retrieval.encoder_file import Provenance, write_encoder
from score.retrieval.index_file import edit_index
from score.retrieval.lineage import CHUNK_ROWS, Lineage, compute_model_id
from score.retrieval.searching import find_top_matches
from score.runtime import Runtime

INDEX_SIZE = 1_000_000
SMALL_INDEX_SIZE = 1000
IMAGES_PER_IDENTITY = 10
TOP_K = 10


def write_model(directory: Path, settings: Settings, runtime: Runtime) -> int:
    """Write an encoder into `directory`, with a map from a model whose ID is "previous", and return its dimension."""
    encoder = create_encoder(settings, runtime)
    write_encoder(directory / ENCODER_FILE, encoder, encoder.state_dict(), Provenance.create_empty(0))
    alignment_matrix = 0.01 * torch.randn(encoder.dim, encoder.dim)
    model_ids = ["previous", compute_model_id(directory / ENCODER_FILE)]
    Lineage(model_ids, [alignment_matrix]).write(directory / MAPS_FILE)
    return encoder.dim


def write_index(path: Path, num_images: int, dim: int) -> Path:
    """Write an index of random features [num_images, dim] of the model "previous", and return its `path`."""
    with edit_index(path) as database:
        for indices in torch.arange(num_images).split(CHUNK_ROWS):
            image_ids = [
                database.add_image(f"camera-3/crop-{index:07d}.jpg", str(index // IMAGES_PER_IDENTITY), index)
                for index in indices.tolist()
            ]
            database.add_features("previous", image_ids, normalize(torch.randn(len(indices), dim)).numpy())
            database.connection.commit()
    return path


def benchmark_search(directory: Path, settings: Settings, runtime: Runtime, num_rounds: int) -> None:
    """Print the time and memory to open an index, query it and append to it on the CPU, and check the matches.

    Args:
        directory: An empty temporary directory.
        settings: The resolved settings.
        runtime: The device and precision.
        num_rounds: The number of measurements per variant.
    """
    write_model(directory, evolve(settings, backbone="resnet18", height=128, width=64), runtime)
    embedder = score.load_encoder(directory, "cpu")
    index_path = write_index(directory / "large.index", INDEX_SIZE, embedder.dim)
    rng = np.random.default_rng(0)
    crop = rng.integers(256, size=(150, 60, 3), dtype=np.uint8)

    initial_rss = psutil.Process().memory_info().rss
    start_time = read_clock()
    gallery = score.open_index(embedder, index_path)
    print(f"\nOpening {INDEX_SIZE:,} features and aligning them to a later model: {read_clock() - start_time:.1f} s")
    query = embedder.embed(crop)
    matches = score.search(embedder, crop, gallery, top=TOP_K)
    rss_increase = psutil.Process().memory_info().rss - initial_rss
    print(f"  File size: {index_path.stat().st_size / 1e9:.2f} GB; increase in RSS: {rss_increase / 1e9:.2f} GB")
    start_time = read_clock()
    score.identify(embedder, crop, gallery)
    print(f"  The first score.identify, which derives the threshold: {read_clock() - start_time:.1f} s")

    variants: dict[str, Workload] = {
        "ranking": lambda: find_top_matches(torch.from_numpy(query), gallery.features, TOP_K),
        "score.search, from the crop to its table": lambda: score.search(embedder, crop, gallery, top=TOP_K),
        "score.identify, from the crop to its table": lambda: score.identify(embedder, crop, gallery),
    }
    expected_indices = np.argsort(-(gallery.features.numpy() @ query[0]))[:TOP_K]
    if importlib.util.find_spec("faiss"):
        import faiss

        faiss_index = faiss.IndexFlatIP(query.shape[1])
        faiss_index.add(gallery.features.numpy())
        variants["FAISS's flat index"] = lambda: faiss_index.search(query, TOP_K)
        expected_indices = faiss_index.search(query, TOP_K)[1][0]
    time_variants("One query", variants, num_rounds)
    is_equal = matches.match.tolist() == [gallery.names[index] for index in expected_indices]
    print(f"  An exact search gives {'the same' if is_equal else 'DIFFERENT'} top-{TOP_K} matches.")

    def append_crop(path: Path) -> None:
        score.index(embedder, rng.integers(256, size=crop.shape, dtype=np.uint8), path, identities="new")

    small_index_path = write_index(directory / "small.index", SMALL_INDEX_SIZE, embedder.dim)
    variants = {
        f"to {SMALL_INDEX_SIZE:,} rows": lambda: append_crop(small_index_path),
        f"to {INDEX_SIZE:,} rows": lambda: append_crop(index_path),
    }
    time_variants("Appending one crop", variants, num_rounds)
