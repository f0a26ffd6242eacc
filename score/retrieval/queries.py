"""Convert the queries of `identify`, which are images, feature vectors or tracklets of them, to mean features."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from score.embedder import Embedder
from score.errors import ScoreError
from score.labels import format_label
from score.retrieval.inputs import expand_directories


def is_feature_vector(value: Any) -> bool:
    """Return whether `value` is a flat array, tensor or list of floats."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], float | np.floating)
    return getattr(value, "ndim", None) == 1 and "float" in str(value.dtype)


def is_collection(value: Any) -> bool:
    """Return whether `value` holds several images or feature vectors, and is not one itself."""
    if isinstance(value, np.ndarray | Tensor) and value.ndim in (2, 3):
        return value.ndim == 2 and "float" in str(value.dtype)
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and not is_feature_vector(value)


def list_frames(tracklet: Any, name: str) -> list[Any]:
    """Return the images and feature vectors of one query, with each directory replaced by its images."""
    frames = list(tracklet) if is_collection(tracklet) else [tracklet]
    if not frames or any(map(is_collection, frames)):
        raise ScoreError(
            f"The tracklet {name!r} in `query` is empty or nested. Pass a flat list of images or of feature vectors."
        )
    return expand_directories(frames, "query")


def parse_queries(query: Any) -> tuple[list[str], list[list[Any]]]:
    """Return the name and the frames of each query in the argument `query` of `identify`."""
    if isinstance(query, Mapping):
        names = [format_label(key) for key in query]
        return names, [list_frames(tracklet, name) for name, tracklet in zip(names, query.values(), strict=True)]
    entries = list(query) if is_collection(query) else [query]
    entries = expand_directories(entries, "query") if entries else []
    names = [entry if isinstance(entry, str) else f"query {index}" for index, entry in enumerate(entries)]
    return names, [list_frames(entry, name) for name, entry in zip(names, entries, strict=True)]


def normalize_feature_vector(vector: Any, dim: int) -> Tensor:
    """Check a caller's feature vector, and return it L2-normalized on the CPU, [dim]."""
    feature = torch.tensor(vector if isinstance(vector, list | tuple) else vector.tolist(), dtype=torch.float64)
    if len(feature) != dim or not 0 < feature.norm() < torch.inf:
        raise ScoreError(
            f"A feature vector in `query` has {len(feature):,} values and the norm {feature.norm():g}. "
            f"Pass the {dim:,} values that this model's `embed` returns, or a uint8 RGB image."
        )
    return (feature / feature.norm()).float()


def embed_tracklets(embedder: Embedder, tracklets: list[list[Any]]) -> Tensor:
    """Return the mean of each tracklet's L2-normalized features, on the CPU, [n, d]."""
    frames = [frame for tracklet in tracklets for frame in tracklet]
    image_features = iter(torch.from_numpy(embedder.embed(frame for frame in frames if not is_feature_vector(frame))))
    mean_features = torch.zeros(len(tracklets), embedder.dim)
    for mean_feature, tracklet in zip(mean_features, tracklets, strict=True):
        for frame in tracklet:
            feature = (
                normalize_feature_vector(frame, embedder.dim) if is_feature_vector(frame) else next(image_features)
            )
            mean_feature += feature / len(tracklet)
    return mean_features
