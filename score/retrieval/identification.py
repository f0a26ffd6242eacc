"""Open-set identification: give each query an identity of an index, or none."""

import math
from numbers import Real
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import normalize

from score.data.dataset import Source
from score.embedder import Embedder
from score.errors import ScoreError
from score.io.progress import log_message
from score.retrieval.gallery import Gallery, get_opened_gallery
from score.retrieval.loading import load_encoder
from score.retrieval.queries import embed_tracklets, parse_queries
from score.retrieval.searching import find_top_matches

if TYPE_CHECKING:
    from score.methods.base import Method

SAFETY_FACTOR = 2
"""The threshold is set for the requested rate divided by this, since a gallery is only a sample of all strangers."""
MARGIN = 2
"""The number of standard errors of the impostor scores, over the identities, that is added to the threshold."""
TRACKLET_EXPONENT = 0.5
"""The threshold is divided by this power of the norm of a query's mean feature. Averaging raises a stranger's
similarity too. These constants were chosen on validation identities; see docs/galleries.md."""
MIN_PROBES, MIN_TAIL_PROBES = 2000, 10
"""A large gallery is subsampled to at least this many probes, and this many above the threshold."""


class Identifier:
    """The identities of a gallery, and the thresholds that its impostor scores give.

    Attributes:
        features: The gallery's features, [n, d].
        codes: The index in `labels` of each image's identity, or -1 if it has none, [n].
        labels: The identities, [m].
        templates: The L2-normalized mean feature of each identity, [m, d].
        thresholds: The threshold for each false accept rate that has been requested.
    """

    def __init__(self, gallery: Gallery) -> None:
        if gallery.identities is None:
            raise ScoreError(
                "`gallery` is an index without identities. Index its images again with `identities` or --identities, "
                "which adds their labels, or use `search`."
            )
        self.features = gallery.features
        self.codes = gallery.identities.codes.astype(np.int64)
        self.labels = gallery.identities.categories
        if num_unlabeled := (self.codes < 0).sum():
            log_message(f"{num_unlabeled:,} of the index's {len(self.codes):,} images have no identity to match.")
        sums = torch.zeros(1 + len(self.labels), self.features.shape[1])
        sums = sums.index_add_(0, torch.from_numpy(1 + self.codes), self.features)[1:]
        self.templates = normalize(sums, out=sums)
        self.thresholds: dict[float, float] = {}

    def check_size(self, false_accept_rate: float) -> None:
        """Raise if the gallery has too few identities or images to estimate the threshold for `false_accept_rate`."""
        num_images = (self.codes >= 0).sum()
        min_rate = max(1 / len(self.labels), SAFETY_FACTOR / num_images)
        if false_accept_rate < min_rate:
            raise ScoreError(
                f"`gallery` is too small for false_accept_rate={false_accept_rate:g}, which needs "
                f"{math.ceil(1 / false_accept_rate):,} identities and {math.ceil(SAFETY_FACTOR / false_accept_rate):,} "
                f"labeled images. It has {len(self.labels):,} and {num_images:,}. Index more"
                + (f", or pass a rate of at least {math.ceil(min_rate * 1e4) / 1e4:g}." if min_rate < 1 else ".")
            )

    def select_probes(self, num_probes: int) -> np.ndarray:
        """Return the indices of up to `num_probes` labeled images, spread evenly over the identities."""
        indices = np.random.default_rng(0).permutation(np.flatnonzero(self.codes >= 0))
        ranks_in_identity = pd.Series(indices).groupby(self.codes[indices]).cumcount().to_numpy()
        return indices[np.argsort(ranks_in_identity, kind="stable")[:num_probes]]

    def compute_threshold(self, false_accept_rate: float) -> float:
        """Return an upper quantile of the impostor scores plus `MARGIN`, where every identity has the same weight.

        An image's impostor score is its highest similarity to the template of another identity, which is the score
        that it would get as a stranger.
        """
        self.check_size(false_accept_rate)
        tail_mass = false_accept_rate / SAFETY_FACTOR
        indices = self.select_probes(max(MIN_PROBES, math.ceil(MIN_TAIL_PROBES / tail_mass)))
        probes, codes = self.features[indices], self.codes[indices]
        top_codes, similarities = find_top_matches(probes, self.templates, 2)
        impostor_cells = np.arange(len(codes)), (top_codes[:, 0] == codes).astype(int)
        impostor_codes, impostor_scores = top_codes[impostor_cells], similarities[impostor_cells]
        weights = 1 / np.bincount(codes)[codes]
        quantile = np.quantile(impostor_scores, 1 - tail_mass, method="inverted_cdf", weights=weights)
        variance = np.cov(impostor_scores, aweights=weights, bias=True)
        threshold = float(quantile + MARGIN * np.sqrt(variance / len(np.unique(codes))))

        if (probes * self.templates[codes]).sum(1).median() <= threshold:
            worst_index = impostor_scores.argmax()
            log_message(
                f"Most of the index's own images are below the threshold {threshold:.3f}, so few queries will match. "
                f"An image of {self.labels[codes[worst_index]]} has the similarity {impostor_scores[worst_index]:.3f} "
                f"to {self.labels[impostor_codes[worst_index]]}. Give them one label if they are one person, or else "
                f"raise false_accept_rate={false_accept_rate:g}."
            )
        return threshold

    def get_threshold(self, false_accept_rate: float) -> float:
        """Return `compute_threshold(false_accept_rate)`, which is cached."""
        if false_accept_rate not in self.thresholds:
            self.thresholds[false_accept_rate] = self.compute_threshold(false_accept_rate)
        return self.thresholds[false_accept_rate]


def identify(
    encoder: Source | Embedder,
    query: Any,
    gallery: Source | Gallery,
    false_accept_rate: float = 0.01,
    device: str = "auto",
    method: "str | type[Method] | None" = None,
    *,
    precision: str = "auto",
) -> pd.DataFrame:
    """Find out which identity of an index each query shows, if any.

    Args:
        encoder: The model, as `load_encoder` accepts it.
        query: One query, a list of them, or a dict of them by name. A query is an image as for `search`, a feature
            vector [d] from this model, or a tracklet, which is a nested list of either. Each image in a directory is
            a query of its own, unless the directory is inside a tracklet or is a value of the dict.
        gallery: An index file with identities, or the result of `open_index`.
        false_accept_rate: The tolerated fraction of strangers' queries that get an identity.
        device: "auto", "cpu", "cuda" or "cuda:N".
        method: The method's class or "file.py:Class", if it modified the network or registers the backbone.
        precision: The precision of the embedding, as for `load_encoder`.

    Returns:
        One row per query, with the columns query, identity, similarity and threshold. `similarity` is the cosine to
        the closest identity's template, and `identity` is missing unless it exceeds `threshold`.
    """
    if not (isinstance(false_accept_rate, Real) and 0 < false_accept_rate < 1):
        raise ScoreError(f"false_accept_rate={false_accept_rate!r} must be between 0 and 1, such as 0.01 for 1%.")
    if not isinstance(gallery, Gallery | str | PathLike):
        raise ScoreError(f"`gallery` is a {type(gallery).__name__}. Pass an index file that `score.index` wrote.")
    query_names, tracklets = parse_queries(query)
    embedder = load_encoder(encoder, device, precision, method)
    gallery = get_opened_gallery(embedder, gallery)
    identifier = gallery.identifier = gallery.identifier or Identifier(gallery)
    threshold = identifier.get_threshold(false_accept_rate)

    mean_features = embed_tracklets(embedder, tracklets)
    codes, similarities = find_top_matches(normalize(mean_features), identifier.templates, 1)
    thresholds = threshold / mean_features.norm(dim=1).numpy() ** TRACKLET_EXPONENT
    identities = pd.Series(identifier.labels[codes[:, 0]], dtype=object).where(similarities[:, 0] > thresholds)
    return pd.DataFrame(
        {"query": query_names, "identity": identities, "similarity": similarities[:, 0], "threshold": thresholds}
    )
