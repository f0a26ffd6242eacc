"""Convert and validate features, which may be arrays or tensors."""

from typing import Any

import numpy as np

from score.errors import ScoreError


def to_float_features(features: Any) -> Any:
    """Convert features to at least float32, because half precision would create ties.

    Tensors stay on their device, where the matrix product is fastest.
    """
    if hasattr(features, "detach"):
        features = features.detach()
        return features if features.is_floating_point() and features.itemsize >= 4 else features.float()
    features = np.asarray(features)
    return features if features.dtype == np.float64 else features.astype(np.float32, copy=False)


def to_numpy(array: Any) -> np.ndarray:
    """Convert a tensor on any device to an array. An array is returned unchanged."""
    return array.cpu().numpy() if hasattr(array, "cpu") else array


def compute_norms(features: Any, split: str, num_rows: int) -> np.ndarray:
    """Validate features and compute their L2 norms.

    Args:
        features: An array or a tensor, [num_rows, d].
        split: "query" or "gallery", for error messages.
        num_rows: The number of rows in that split's table.

    Returns:
        The norms, clipped to at least 1e-12, [num_rows].
    """
    if features.ndim != 2 or len(features) != num_rows or not num_rows:
        raise ScoreError(
            f"The {split} table has {num_rows} rows, and {split}_features has shape {tuple(features.shape)}. "
            "Give at least one row, and features [n, d] with one vector per row."
        )
    block_size = 4096
    squared_norms = []
    for start in range(0, num_rows, block_size):
        block = features[start : start + block_size]
        squared_norms.append(to_numpy((block * block).sum(1)))
    norms = np.sqrt(np.concatenate(squared_norms))
    if not np.isfinite(norms).all():
        raise ScoreError(
            f"{split}_features contains NaN or infinity, first in row {np.isfinite(norms).argmin()}. "
            "Check the encoder's weights and inputs."
        )
    return norms.clip(min=1e-12)
