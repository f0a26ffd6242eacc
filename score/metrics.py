"""mAP, the CMC and mINP under the three protocols, and the transfer measures. This module does not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from score.errors import ScoreError, check_choice
from score.protocols import PROTOCOLS, GroundTruth
from score.similarity.postprocessing import NO_POSTPROCESSING, Postprocessing, build_similarity_function


@dataclass(frozen=True)
class Scores:
    """Retrieval metrics under one protocol, in percent, averaged over the queries that have a true match.

    Attributes:
        mAP: The mean average precision.
        rank1: The percentage of queries whose first true match has rank 1.
        rank5: The percentage whose first true match is in the top 5.
        rank10: The percentage whose first true match is in the top 10.
        queries: The number of queries that have a true match.
        unmatched: The number of queries that have none, which are excluded from every metric.
        cameras: Which images have a camera label: "all", "some" or "none". For an image without one, matches from
            the query's own camera count too.
        mINP: The mean inverse negative penalty: a query's number of true matches divided by the rank of its last one.
        AP: Each query's average precision, in input order, [num_queries]. NaN without a true match.
        first: The rank of each query's first true match, from 1, [num_queries]. 0 without a true match.
        cmc: The cumulative matching characteristic, [gallery_size]. `cmc[k - 1]` is Rank-k.
        postprocessing: The evaluation options that were used, such as "camera centering". Empty without any.
    """

    mAP: float
    rank1: float
    rank5: float
    rank10: float
    queries: int
    unmatched: int
    cameras: str
    mINP: float
    AP: np.ndarray = field(repr=False, compare=False)
    first: np.ndarray = field(repr=False, compare=False)
    cmc: np.ndarray = field(repr=False, compare=False)
    postprocessing: str = ""

    def summary(self) -> dict[str, Any]:
        """Return every field except the arrays, and except `postprocessing` if it is empty."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, np.ndarray) and value != ""}


def compute_cmc(first_ranks: np.ndarray, max_rank: int) -> np.ndarray:
    """Return Rank-1 to Rank-`max_rank` in percent, [max_rank], from the queries' first true matches' ranks, [n]."""
    counts = np.bincount(first_ranks, minlength=max_rank + 1)[1 : max_rank + 1]
    return 100 * (counts.cumsum() / len(first_ranks))


def count_higher_ranked_negatives(
    similarities: np.ndarray, query_indices: np.ndarray, gallery_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each positive pair, count the gallery images of other identities that are at least as similar to the query.

    No protocol removes a negative, so one count serves every protocol.

    Args:
        similarities: Query-gallery similarities, [n, gallery_size]. The positives' entries are overwritten.
        query_indices: Each pair's row in `similarities`, in ascending order, [num_pairs].
        gallery_indices: Each pair's column, [num_pairs].

    Returns:
        Each pair's similarity and its count, both [num_pairs].
    """
    pair_similarities = similarities[query_indices, gallery_indices]
    similarities[query_indices, gallery_indices] = -np.inf
    negative_counts = np.empty(len(pair_similarities), dtype=np.int64)
    pair_bounds = np.searchsorted(query_indices, np.arange(len(similarities) + 1)).tolist()
    for row, start, stop in zip(similarities, pair_bounds, pair_bounds[1:], strict=False):
        if start < stop:
            positives = pair_similarities[start:stop]
            negatives = row.compress(row >= positives.min())  # only these can outrank a positive
            negatives.sort()
            negative_counts[start:stop] = len(negatives) - negatives.searchsorted(positives)
    return pair_similarities, negative_counts


def compute_query_metrics(
    query_indices: np.ndarray, similarities: np.ndarray, negative_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute per-query metrics from true matches that are sorted by query, then by descending similarity.

    As in scikit-learn, tied images all get the precision at the end of their group, so a tie never improves a rank.

    Args:
        query_indices: The query of each true match, [num_matches].
        similarities: Its similarity, [num_matches].
        negative_counts: The number of negatives that are at least as similar, [num_matches].

    Returns:
        For each distinct query: the average precision, the rank of the first true match, and the inverse negative
        penalty.
    """
    _, query_starts, match_counts = np.unique(query_indices, return_index=True, return_counts=True)
    is_tie_end = (query_indices[1:] != query_indices[:-1]) | (similarities[1:] != similarities[:-1])
    tie_ends = np.flatnonzero(np.r_[is_tie_end, True]) + 1
    tie_sizes = np.diff(tie_ends, prepend=0)
    true_positives = np.repeat(tie_ends, tie_sizes) - np.repeat(query_starts, match_counts)
    precisions = true_positives / (true_positives + negative_counts)

    average_precisions = np.add.reduceat(precisions, query_starts) / match_counts
    first_ranks = negative_counts[query_starts] + 1
    inverse_penalties = precisions[query_starts + match_counts - 1]
    return average_precisions, first_ranks, inverse_penalties


def score_rankings(
    compute_similarities: Callable[[slice], np.ndarray], ground_truth: GroundTruth, protocols: Sequence[str]
) -> dict[str, Scores]:
    """Compute the retrieval metrics from similarities, one chunk of queries at a time.

    Args:
        compute_similarities: Maps a slice of n queries to their similarities to the whole gallery, [n, gallery_size].
            The array that it returns is overwritten.
        ground_truth: The labels of the queries and the gallery.
        protocols: Names from `PROTOCOLS`.

    Returns:
        The metrics of each protocol.
    """
    num_queries = ground_truth.num_queries
    average_precisions = {protocol: np.full(num_queries, np.nan) for protocol in protocols}
    first_ranks = {protocol: np.zeros(num_queries, dtype=np.int64) for protocol in protocols}
    inverse_penalties = {protocol: np.full(num_queries, np.nan) for protocol in protocols}
    junk_indices = np.flatnonzero(ground_truth.junk_mask)
    for chunk in ground_truth.get_chunks():
        query_indices, gallery_indices = ground_truth.get_positive_pairs(chunk)
        similarities = compute_similarities(chunk)
        similarities[:, junk_indices] = -np.inf
        pair_similarities, negative_counts = count_higher_ranked_negatives(
            similarities, query_indices - chunk.start, gallery_indices
        )
        del similarities  # otherwise two chunks would be in memory at once
        pair_order = np.lexsort((-pair_similarities, query_indices))
        for protocol in protocols:
            valid_mask = ground_truth.get_valid_mask(query_indices, gallery_indices, protocol)
            match_indices = pair_order[valid_mask[pair_order]]
            if not len(match_indices):
                continue
            average_precision, first_rank, inverse_penalty = compute_query_metrics(
                query_indices[match_indices], pair_similarities[match_indices], negative_counts[match_indices]
            )
            matched_queries = np.unique(query_indices[match_indices])
            average_precisions[protocol][matched_queries] = average_precision
            first_ranks[protocol][matched_queries] = first_rank
            inverse_penalties[protocol][matched_queries] = inverse_penalty

    scores = {}
    for protocol in protocols:
        scores[protocol] = summarize_queries(
            average_precisions[protocol], first_ranks[protocol], inverse_penalties[protocol], protocol, ground_truth
        )
    return scores


def summarize_queries(
    average_precisions: np.ndarray,
    first_ranks: np.ndarray,
    inverse_penalties: np.ndarray,
    protocol: str,
    ground_truth: GroundTruth,
) -> Scores:
    """Average per-query metrics, each [num_queries], over the queries that have a true match (`first_ranks > 0`)."""
    has_match = first_ranks > 0
    if not has_match.any():
        raise ScoreError(
            f"No query has a true match in the gallery under protocol={protocol}. A true match has the query's "
            "identity and another camera. Check the columns person, camera and outfit, or choose another protocol."
        )
    rank1, rank5, rank10 = (100 * float((first_ranks[has_match] <= k).mean()) for k in (1, 5, 10))
    return Scores(
        mAP=100 * float(average_precisions[has_match].mean()),
        rank1=rank1,
        rank5=rank5,
        rank10=rank10,
        queries=int(has_match.sum()),
        unmatched=int((~has_match).sum()),
        cameras=ground_truth.known_cameras,
        mINP=100 * float(inverse_penalties[has_match].mean()),
        AP=100 * average_precisions,
        first=first_ranks,
        cmc=compute_cmc(first_ranks[has_match], ground_truth.gallery_size),
    )


def evaluate_protocols(
    query_features: Any,
    gallery_features: Any,
    query_rows: Any,
    gallery_rows: Any,
    protocols: Sequence[str],
    postprocessing: Postprocessing = NO_POSTPROCESSING,
) -> dict[str, Scores]:
    """Run `evaluate` under several protocols, computing the similarities only once.

    Args:
        query_features: An array or a tensor, [num_queries, d].
        gallery_features: An array or a tensor, [gallery_size, d].
        query_rows: The queries' labels, as for `evaluate`.
        gallery_rows: The gallery's labels.
        protocols: Names from `PROTOCOLS`.
        postprocessing: The evaluation options.

    Returns:
        The metrics of each protocol.
    """
    for protocol in protocols:
        check_choice("protocol", protocol, PROTOCOLS)
    ground_truth = GroundTruth(query_rows, gallery_rows)
    compute_similarities = build_similarity_function(query_features, gallery_features, ground_truth, postprocessing)
    scores_by_protocol = score_rankings(compute_similarities, ground_truth, protocols)
    description = postprocessing.describe_options()
    return {protocol: replace(scores, postprocessing=description) for protocol, scores in scores_by_protocol.items()}


def evaluate(
    query_features: Any,
    gallery_features: Any,
    query_rows: Any,
    gallery_rows: Any,
    protocol: str = "general",
    *,
    rerank: bool = False,
    camera_centering: bool = False,
) -> Scores:
    """Rank the gallery by cosine similarity to each query, and compute the retrieval metrics.

    Args:
        query_features: An array or a tensor, [num_queries, d].
        gallery_features: An array or a tensor, [gallery_size, d].
        query_rows: A table with one row per query and the columns person, camera and outfit, under these names or
            common aliases such as pid and camid. Only person is required. Images of person -1 are junk, and are
            excluded.
        gallery_rows: The same for the gallery.
        protocol: Which gallery images of the query's identity are true matches. "general": those from other cameras.
            "same_clothes" and "changed_clothes": among those, the ones with the query's outfit or with another.
        rerank: Whether to apply k-reciprocal re-ranking, with k1 = 20, k2 = 6 and λ = 0.3.
        camera_centering: Whether to first subtract from each feature the mean feature of its camera.

    Returns:
        mAP, Rank-k, mINP and the CMC in percent, and each query's average precision.
    """
    options = Postprocessing(rerank, camera_centering)
    return evaluate_protocols(query_features, gallery_features, query_rows, gallery_rows, [protocol], options)[protocol]


def compute_forgetting(scores: np.ndarray, training_stages: Sequence[int]) -> tuple[float, float]:
    """Compute backward transfer and the forgetting measure, over the test sets trained on before the last stage.

    Args:
        scores: The accuracy matrix: one metric after each stage, [num_stages, num_test_sets].
        training_stages: The stage that trained on each test set's dataset, counted from 0, [num_test_sets].

    Returns:
        BWT, the mean of the final score minus the score directly after training on the dataset; and FM, the mean of
        the best score from that stage to the last but one, minus the final score. Both are NaN without such a test set.
    """
    last_stage = len(scores) - 1
    backward_transfers = []
    score_drops = []
    for column, stage in enumerate(training_stages):
        if stage < last_stage:
            backward_transfers.append(scores[last_stage, column] - scores[stage, column])
            score_drops.append(scores[stage:last_stage, column].max() - scores[last_stage, column])
    if not backward_transfers:
        return np.nan, np.nan
    return float(np.mean(backward_transfers)), float(np.mean(score_drops))


def compute_forward_transfer(scores: np.ndarray, training_stages: Sequence[int]) -> float:
    """Compute FWT: the mean score of a test set one stage before training on its dataset.

    This is Eq. 4 of Lopez-Paz and Ranzato (2017) without its baseline, the score of the untrained network.

    Args:
        scores: The accuracy matrix, [num_stages, num_test_sets].
        training_stages: The stage that trained on each test set's dataset, counted from 0, [num_test_sets].

    Returns:
        The mean over the test sets that are trained on after the first stage, or NaN if there is none.
    """
    zero_shot_scores = [scores[stage - 1, column] for column, stage in enumerate(training_stages) if stage > 0]
    return float(np.mean(zero_shot_scores)) if zero_shot_scores else np.nan
