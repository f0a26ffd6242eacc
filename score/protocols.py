"""The three evaluation protocols: which gallery images are true matches of each query."""

from typing import Any

import numpy as np
import pandas as pd

from score.errors import ScoreError
from score.labels import JUNK_IDENTITY, JUNK_PATTERN, build_label_table, format_labels, is_placeholder

PROTOCOLS = ("general", "same_clothes", "changed_clothes")
MAX_CHUNK_SIMILARITIES = 2**25
"""The number of query-gallery similarities in memory at once: 128 MB in float32."""
MAX_CHUNK_PAIRS = 2**21
"""The number of positive pairs in memory at once."""


class GroundTruth:
    """The positive pairs of a test set, and which of them each protocol counts as true matches.

    A positive pair is a query and a gallery image of the same identity. Cameras and outfits are integer codes, where
    -1 is unknown.

    Attributes:
        num_queries: The number of queries.
        gallery_size: The number of gallery images.
        query_cameras: Camera codes, [num_queries].
        gallery_cameras: Camera codes, [gallery_size].
        query_outfits: Outfit codes, [num_queries].
        gallery_outfits: Outfit codes, [gallery_size].
        known_cameras: Which images have a camera label: "all", "some" or "none".
        query_junk_mask: Whether a query is junk, [num_queries].
        junk_mask: Whether a gallery image is junk, [gallery_size].
        gallery_order: The gallery's indices, sorted by identity, [gallery_size].
        positive_starts: Where each query's positives start in `gallery_order`, [num_queries].
        positive_counts: Each query's number of positives, which is 0 for a junk or unidentified one, [num_queries].
    """

    def __init__(self, query_rows: Any, gallery_rows: Any) -> None:
        """Index the labels of the queries and of the gallery. Both arguments are tables as for `evaluate`."""
        query_table = build_label_table(query_rows, "The query table")
        gallery_table = build_label_table(gallery_rows, "The gallery table")
        self.num_queries = len(query_table)
        self.gallery_size = len(gallery_table)

        # Encode both tables together, so that equal labels get equal codes.
        table = pd.concat([query_table, gallery_table], ignore_index=True)
        labels = {column: format_labels(table[column], column) for column in table}
        codes = {column: pd.factorize(values.where(values != ""))[0] for column, values in labels.items()}
        query_ids, gallery_ids = np.split(codes["person"], [self.num_queries])
        self.query_cameras, self.gallery_cameras = np.split(codes["camera"], [self.num_queries])
        self.query_outfits, self.gallery_outfits = np.split(codes["outfit"], [self.num_queries])

        if (codes["person"] < 0).any():
            raise ScoreError(
                f"The column person is empty in {(query_ids < 0).sum()} query rows and {(gallery_ids < 0).sum()} "
                f"gallery rows. Give every row an identity label, or {JUNK_IDENTITY} for a junk image."
            )
        query_has_cameras = (self.query_cameras >= 0).any()
        gallery_has_cameras = (self.gallery_cameras >= 0).any()
        if self.num_queries and self.gallery_size and query_has_cameras != gallery_has_cameras:
            raise ScoreError(
                f"Only one of query and gallery has cameras: the {'query' if query_has_cameras else 'gallery'} table. "
                "Give the column camera in both tables, or in neither."
            )
        has_camera = codes["camera"] >= 0
        if has_camera.all():
            self.known_cameras = "all"
        else:
            self.known_cameras = "some" if has_camera.any() else "none"

        query_labels, gallery_labels = labels["person"][: self.num_queries], labels["person"][self.num_queries :]
        self.query_junk_mask = query_labels.map(is_placeholder).to_numpy(bool)
        self.junk_mask = gallery_labels.isin(list(filter(JUNK_PATTERN.fullmatch, gallery_labels.unique()))).to_numpy()
        self.gallery_order = np.argsort(gallery_ids, kind="stable")
        sorted_ids = gallery_ids[self.gallery_order]
        self.positive_starts = np.searchsorted(sorted_ids, query_ids)
        self.positive_counts = np.searchsorted(sorted_ids, query_ids, side="right") - self.positive_starts
        self.positive_counts[self.query_junk_mask] = 0

    def get_combined_junk_mask(self) -> np.ndarray:
        """Return whether each query and then each gallery image is junk, [num_queries + gallery_size]."""
        return np.concatenate([self.query_junk_mask, self.junk_mask])

    def get_chunks(self) -> list[slice]:
        """Split the queries into slices that stay within `MAX_CHUNK_SIMILARITIES` and `MAX_CHUNK_PAIRS`."""
        limit_by_similarities = MAX_CHUNK_SIMILARITIES // max(1, self.gallery_size)
        limit_by_pairs = MAX_CHUNK_PAIRS // self.positive_counts.max(initial=1)
        chunk_size = max(1, min(limit_by_similarities, limit_by_pairs))
        return [slice(start, start + chunk_size) for start in range(0, self.num_queries, chunk_size)]

    def get_positive_pairs(self, chunk: slice) -> tuple[np.ndarray, np.ndarray]:
        """List the positive pairs of a slice of the queries.

        Args:
            chunk: The slice, with an explicit start.

        Returns:
            The query index and the gallery index of each pair, both [num_pairs], sorted by query.
        """
        counts = self.positive_counts[chunk]
        chunk_indices = np.repeat(np.arange(len(counts)), counts)
        first_pair_indices = np.cumsum(counts) - counts
        offsets = np.arange(len(chunk_indices)) - first_pair_indices[chunk_indices]  # within one query's positives
        gallery_indices = self.gallery_order[self.positive_starts[chunk][chunk_indices] + offsets]
        return chunk_indices + chunk.start, gallery_indices

    def get_valid_mask(self, query_indices: np.ndarray, gallery_indices: np.ndarray, protocol: str) -> np.ndarray:
        """Select the positive pairs that a protocol counts as true matches. The others are removed from the ranking.

        An unknown camera differs from every camera. A pair with an unknown outfit counts only under "general".

        Args:
            query_indices: The query of each pair, [num_pairs].
            gallery_indices: The gallery image of each pair, [num_pairs].
            protocol: One of `PROTOCOLS`.

        Returns:
            Whether each pair is a true match, [num_pairs].
        """
        query_cameras = self.query_cameras[query_indices]
        is_cross_camera = (query_cameras != self.gallery_cameras[gallery_indices]) | (query_cameras < 0)
        if protocol == "general":
            return is_cross_camera
        query_outfits = self.query_outfits[query_indices]
        gallery_outfits = self.gallery_outfits[gallery_indices]
        has_outfits = (query_outfits >= 0) & (gallery_outfits >= 0)
        is_same_outfit = query_outfits == gallery_outfits
        outfit_mask = is_same_outfit if protocol == "same_clothes" else ~is_same_outfit
        return is_cross_camera & has_outfits & outfit_mask

    def has_valid_query(self, protocol: str) -> bool:
        """Return whether any query has a true match under `protocol`."""
        return any(self.get_valid_mask(*self.get_positive_pairs(chunk), protocol).any() for chunk in self.get_chunks())
