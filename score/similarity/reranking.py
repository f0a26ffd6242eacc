"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), with sparse matrices in place of the dense [n, n] ones.

Where the paper and its released code differ, this follows the code, which gave the published scores: an image is its
own first neighbor, each row of distances is divided by its maximum, the overlap in Eq. 4 must exceed two thirds, and
each k-reciprocal feature sums to 1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from score.protocols import MAX_CHUNK_SIMILARITIES
from score.similarity.features import to_numpy

K1 = 20
"""The number of neighbors among which the reciprocal ones are sought."""
K2 = 6
"""The number of neighbors, including the image itself, in the local query expansion."""
ORIGINAL_WEIGHT = 0.3
"""The paper's λ: the weight of the original distance. The Jaccard distance has the remainder."""


def find_neighbors(features: Any, junk_mask: np.ndarray, num_neighbors: int) -> tuple[np.ndarray, np.ndarray]:
    """Find each image's nearest images, one chunk of rows at a time.

    Args:
        features: L2-normalized features as an array or a tensor, [n, d].
        junk_mask: The images that are not a neighbor of any other image, [n].
        num_neighbors: How many to find, at most the number of images that are not junk.

    Returns:
        The neighbors' indices, nearest first and starting with the image itself, [n, num_neighbors]; and each image's
        largest squared distance to an image that is not junk, [n].
    """
    num_images = len(features)
    junk_indices = np.flatnonzero(junk_mask)
    neighbors = np.empty((num_images, num_neighbors), dtype=np.int64)
    min_similarities = np.empty(num_images)
    chunk_size = max(1, MAX_CHUNK_SIMILARITIES // num_images)
    for start in range(0, num_images, chunk_size):
        for index, similarities in enumerate(to_numpy(features[start : start + chunk_size] @ features.T), start):
            similarities[junk_indices] = np.inf
            min_similarities[index] = similarities.min()
            similarities[junk_indices] = -np.inf
            similarities[index] = np.inf
            threshold = np.partition(similarities, -num_neighbors)[-num_neighbors]
            candidates = np.flatnonzero(similarities >= threshold)
            neighbors[index] = candidates[np.argsort(-similarities[candidates], kind="stable")[:num_neighbors]]
    return neighbors, (2 - 2 * min_similarities).clip(min=1e-6)


def build_adjacency(neighbors: np.ndarray) -> csr_array:
    """Convert neighbor indices [n, k] to a matrix [n, n] that is 1 where the column is a neighbor of the row."""
    num_images, num_neighbors = neighbors.shape
    row_starts = np.arange(num_images + 1) * num_neighbors
    return csr_array((np.ones(neighbors.size), neighbors.flatten(), row_starts), shape=(num_images, num_images))


def find_reciprocal_sets(neighbors: np.ndarray) -> csr_array:
    """Eq. 3: from neighbor indices [n, k], return a matrix [n, n] that is 1 for mutual neighbors."""
    adjacency = build_adjacency(neighbors)
    return adjacency.multiply(adjacency.T).tocsr()


def expand_reciprocal_sets(neighbors: np.ndarray) -> csr_array:
    """Eq. 4: add to each reciprocal set the half-size set of each member, if the two overlap enough.

    Args:
        neighbors: The indices from `find_neighbors`, [n, K1 + 1].

    Returns:
        A matrix [n, n] whose nonzero entries are the members of each row's expanded set.
    """
    reciprocal_sets = find_reciprocal_sets(neighbors[:, : K1 + 1])
    half_sets = find_reciprocal_sets(neighbors[:, : round(K1 / 2) + 1])
    accepted_members = (reciprocal_sets @ half_sets.T).multiply(reciprocal_sets).tocsr()  # the sizes of the overlaps
    half_sizes = half_sets.sum(axis=1)[accepted_members.indices]
    accepted_members.data = (3 * accepted_members.data > 2 * half_sizes).astype(float)
    accepted_members.eliminate_zeros()
    return (reciprocal_sets + accepted_members @ half_sets).tocsr()


def encode_neighbors(features: np.ndarray, neighbors: np.ndarray, max_distances: np.ndarray) -> csr_array:
    """Eqs. 7 and 11: compute the k-reciprocal features, with local query expansion.

    Args:
        features: L2-normalized features, [n, d].
        neighbors: The indices from `find_neighbors`, [n, K1 + 1].
        max_distances: The largest distances from `find_neighbors`, [n].

    Returns:
        A matrix [n, n] whose rows sum to 1.
    """
    encodings = expand_reciprocal_sets(neighbors)
    for index, feature in enumerate(features):
        entries = slice(encodings.indptr[index], encodings.indptr[index + 1])
        distances = 2 - 2 * (features[encodings.indices[entries]] @ feature)
        weights = np.exp(-distances.clip(0, max_distances[index]) / max_distances[index])
        encodings.data[entries] = weights / weights.sum()
    nearest_neighbors = neighbors[:, :K2]
    return (build_adjacency(nearest_neighbors) / nearest_neighbors.shape[1] @ encodings).tocsr()


def build_reranker(features: Any, num_queries: int, junk_mask: np.ndarray) -> Callable[[slice], np.ndarray]:
    """Encode the neighborhoods of a test set.

    Args:
        features: The L2-normalized features of the queries and then of the gallery, as an array or a tensor, [n, d].
        num_queries: The number of queries.
        junk_mask: The images that must not affect the distances between the others, [n].

    Returns:
        A function from a slice of m queries to the negative of their final distances (Eq. 12), [m, gallery_size].
    """
    neighbors, max_distances = find_neighbors(features, junk_mask, min(K1 + 1, int((~junk_mask).sum())))
    encodings = encode_neighbors(to_numpy(features), neighbors, max_distances)
    inverted_index = encodings[num_queries:].T.tocsr()  # [n, gallery_size]
    query, gallery = features[:num_queries], features[num_queries:]

    def compute_similarities(chunk: slice) -> np.ndarray:
        similarities = to_numpy(query[chunk] @ gallery.T)
        for index, row in zip(range(num_queries)[chunk], similarities, strict=True):
            entries = slice(encodings.indptr[index], encodings.indptr[index + 1])
            postings = inverted_index[encodings.indices[entries]]
            minima = np.minimum(postings.data, np.repeat(encodings.data[entries], np.diff(postings.indptr)))
            intersections = np.bincount(postings.indices, minima, minlength=len(row))
            jaccard_distances = 1 - intersections / (2 - intersections)  # Eq. 10, for rows that sum to 1
            original_distances = (2 - 2 * row) / max_distances[index]
            row[:] = -((1 - ORIGINAL_WEIGHT) * jaccard_distances + ORIGINAL_WEIGHT * original_distances)
        return similarities

    return compute_similarities
