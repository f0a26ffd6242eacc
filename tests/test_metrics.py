"""mAP, Rank-k, mINP and forgetting, against scikit-learn, naive implementations and worked examples."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score

import score
from score import metrics


def build_labels(identity_ids, cameras, outfits=""):
    return pd.DataFrame({"person": identity_ids, "camera": cameras, "outfit": outfits})


def sample_inputs(seed, with_ties):
    """Return the first four arguments of `score.evaluate`, for 30 queries and 70 gallery images."""
    rng = np.random.default_rng(seed)
    table = build_labels(*rng.integers((9, 3, 2), size=(100, 3)).T)
    # Features of ±1 have exact similarities, with only five distinct values.
    features = rng.choice([-1.0, 1.0], (100, 4)) if with_ties else rng.normal(size=(100, 4))
    return features[:30], features[30:], table[:30], table[30:]


def iter_valid_queries(query_features, gallery_features, query, gallery, protocol):
    """For each query with a true match, yield (is_positive, similarities) over the images that `protocol` keeps."""
    gallery_features = gallery_features / np.linalg.norm(gallery_features, axis=1, keepdims=True)
    for feature, (identity, camera, outfit) in zip(query_features, query.to_numpy(), strict=True):
        is_excluded_outfit = {
            "general": False,
            "same_clothes": gallery.outfit != outfit,
            "changed_clothes": gallery.outfit == outfit,
        }[protocol]
        is_positive = (gallery.person == identity).to_numpy()
        is_valid = ~(is_positive & ((gallery.camera == camera) | is_excluded_outfit).to_numpy())
        if is_positive[is_valid].any():
            yield is_positive[is_valid], (gallery_features @ feature)[is_valid]


@pytest.mark.parametrize("protocol", metrics.PROTOCOLS)
@pytest.mark.parametrize("seed", range(4))
def test_map_and_rank_k_match_scikit_learn_with_many_ties(protocol, seed, monkeypatch):
    monkeypatch.setattr("score.protocols.MAX_CHUNK_SIMILARITIES", 500)
    inputs = sample_inputs(seed, with_ties=True)
    precisions, ranks = [], []
    for is_positive, similarities in iter_valid_queries(*inputs, protocol):
        precisions.append(average_precision_score(is_positive, similarities))
        ranks.append(1 + (similarities[~is_positive] >= similarities[is_positive].max()).sum())
    scores = score.evaluate(*inputs, protocol)
    assert scores.queries == len(precisions)
    assert scores.mAP == pytest.approx(100 * np.mean(precisions))
    expected_cmc = [100 * np.mean(np.array(ranks) <= k) for k in (1, 5, 10)]
    assert [scores.rank1, scores.rank5, scores.rank10] == pytest.approx(expected_cmc)


@pytest.mark.parametrize("protocol", metrics.PROTOCOLS)
@pytest.mark.parametrize("with_ties", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_minp_matches_a_naive_implementation(protocol, with_ties, seed, monkeypatch):
    monkeypatch.setattr("score.protocols.MAX_CHUNK_SIMILARITIES", 500)
    inputs = sample_inputs(seed, with_ties)
    expected = []
    for is_positive, similarities in iter_valid_queries(*inputs, protocol):
        order = np.lexsort((is_positive, -similarities))  # within a tie, negatives rank first
        last_positive_rank = 1 + np.flatnonzero(is_positive[order])[-1]
        expected.append(is_positive.sum() / last_positive_rank)
    assert score.evaluate(*inputs, protocol).mINP == pytest.approx(100 * np.mean(expected))


@pytest.mark.parametrize(
    ("identity_ids", "offsets", "expected"),
    [
        pytest.param("aabb", [1, 2, 3, 4], 100, id="positives first"),
        pytest.param("abab", [1, 2, 3, 4], 100 * 2 / 3, id="last positive at rank 3"),
        pytest.param("baab", [1, 2, 3, 4], 100 * 2 / 3, id="independent of the first positive"),
        pytest.param("aabb", [1, 1, 3, 4], 100, id="tied positives"),
        pytest.param("aabb", [1, 2, 2, 4], 100 * 2 / 3, id="last positive tied with a negative"),
        pytest.param("aabb", [1, 1, 1, 1], 50, id="all tied"),
    ],
)
def test_minp_on_worked_examples(identity_ids, offsets, expected):
    gallery_features = np.array([[1.0, offset] for offset in offsets])  # a larger offset lowers the similarity
    query, gallery = build_labels(["a"], 1), build_labels(list(identity_ids), 2)
    scores = score.evaluate(np.array([[1.0, 0.0]]), gallery_features, query, gallery)
    assert scores.mINP == pytest.approx(expected)
    assert scores.summary()["mINP"] == scores.mINP


@pytest.mark.parametrize(
    ("protocol", "expected"), [("general", 100 * 2 / 5), ("same_clothes", 100 / 2), ("changed_clothes", 100 / 4)]
)
def test_minp_ignores_excluded_images_junk_and_unmatched_queries(protocol, expected):
    gallery = pd.DataFrame(
        [  # in order of decreasing similarity
            (8, 2, "z"),
            (-1, 2, "z"),  # junk
            (7, 2, "x"),  # same clothes
            (8, 2, "z"),
            (8, 2, "z"),
            (7, 2, "y"),  # changed clothes
            (8, 2, "z"),
            (7, 1, "x"),  # the query's own camera
        ],
        columns=["person", "camera", "outfit"],
    )
    gallery_features = np.array([[1.0, offset] for offset in range(len(gallery))])
    query_features = np.array([[1.0, 0.0], [1.0, 0.0]])
    scores = score.evaluate(query_features, gallery_features, build_labels([7, 9], 1, "x"), gallery, protocol)
    assert (scores.queries, scores.unmatched) == (1, 1)
    assert scores.mINP == pytest.approx(expected)


@pytest.mark.parametrize(("second_offset", "expected"), [(0.2, 83.333), (0.1, 58.333)])
@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda x: torch.tensor(x, requires_grad=True)])
def test_map_on_a_worked_example_for_arrays_and_tensors(second_offset, expected, convert):
    gallery = convert([[1.0, offset] for offset in (0.1, second_offset, 0.3, 0.4, 0.5)])
    scores = score.evaluate(np.array([[2.0, 0.0]]), gallery, build_labels(["a"], 1), build_labels(list("abacd"), 2))
    assert (scores.mAP, scores.rank10, scores.queries) == (pytest.approx(expected, abs=1e-3), 100, 1)


@pytest.mark.parametrize(
    "convert_labels",
    [
        lambda table: table.rename(columns={"person": "pid", "camera": "Camera_ID"}),
        lambda table: table.astype({"camera": float, "person": str}),
        lambda table: table.assign(camera="0" + table.camera.astype(str)),
        lambda table: {name: torch.tensor(table[name].tolist()) for name in ("person", "camera")},
        lambda table: {name: list(torch.tensor(table[name].tolist())) for name in ("person", "camera")},
    ],
)
def test_scores_do_not_depend_on_label_types_or_column_aliases(convert_labels):
    rng = np.random.default_rng(0)
    table = build_labels(*rng.integers((9, 3), size=(100, 2)).T)
    features = rng.normal(size=(100, 4))
    expected = score.evaluate(features[:30], features[30:], table[:30], table[30:])
    assert score.evaluate(features[:30], features[30:], convert_labels(table[:30]), table[30:]) == expected
    assert expected.cameras == "all"


def test_junk_is_excluded_and_unmatched_queries_are_counted():
    gallery = np.array([[1.0, 0.0], [1.0, 0.5], [0.0, 1.0]])
    scores = score.evaluate(np.eye(2)[[0, 0, 1]], gallery, build_labels([7, -1, 8], 1), build_labels([-1, 7, 9], 2))
    assert (scores.mAP, scores.queries, scores.unmatched) == (100, 1, 2)
    assert scores.AP.tolist() == pytest.approx([100, np.nan, np.nan], nan_ok=True)


def test_cameras_in_only_query_or_gallery_raise():
    with pytest.raises(score.ScoreError, match="Only one of query and gallery has cameras"):
        score.evaluate(np.eye(2), np.eye(2), {"person": [1, 2]}, build_labels([1, 2], 1))


@pytest.mark.parametrize("camera", ["", None, np.nan])
def test_unknown_cameras_exclude_no_match(camera):
    assert score.evaluate(np.eye(2), np.eye(2), build_labels([1, 2], camera), build_labels([1, 2], camera)).mAP == 100


@pytest.mark.parametrize(
    ("features", "cameras", "protocol", "message"),
    [
        (np.eye(2), 1, "general", "No query has a true match"),
        (np.eye(2) * np.nan, 2, "general", "NaN"),
        (np.eye(3), 2, "general", "2 rows"),
        (np.eye(2), 2, "same-clothes", "Did you mean 'same_clothes'"),
    ],
)
def test_invalid_input_raises(features, cameras, protocol, message):
    with pytest.raises(score.ScoreError, match=message):
        score.evaluate(np.eye(2), features, build_labels([1, 2], 1), build_labels([1, 2], cameras), protocol)


def test_peak_memory_is_bounded_at_msmt17_gallery_size():
    rng = np.random.default_rng(0)
    features = rng.random((84_161, 8), dtype=np.float32)
    table = build_labels(*rng.integers((3060, 15), size=(84_161, 2)).T)
    tracemalloc.start()
    score.evaluate(features[:2000], features[2000:], table[:2000], table[2000:])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 200e6  # the whole matrix would take 657 MB


def test_forgetting_counts_columns_learned_before_the_last_stage():
    scores = np.array([[50, 90, 1], [60, 40, 2], [30, 35, 70]])
    assert metrics.compute_forgetting(scores, [0, 1, 2]) == (-12.5, 17.5)
