"""Re-ranking and camera centering, against naive dense implementations."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

import score
from score.protocols import GroundTruth
from score.similarity.postprocessing import Postprocessing, build_similarity_function

OPTIONS = [{"rerank": True}, {"camera_centering": True}, {"rerank": True, "camera_centering": True}]


def normalize_rows(features):
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def sample_test_set(num_images, seed=0, camera_scale=0.0):
    """Return features [num_images, 16] that cluster by identity and by camera, and their labels."""
    rng = np.random.default_rng(seed)
    num_identities = max(2, num_images // 15)
    table = pd.DataFrame({"person": rng.integers(num_identities, size=num_images), "camera": np.arange(num_images) % 3})
    features = rng.normal(size=(num_identities, 16))[table.person] + rng.normal(size=(num_images, 16))
    return features + camera_scale * rng.normal(size=(3, 16))[table.camera], table


def evaluate_split(features, table, num_queries=40, **options):
    query, gallery = slice(num_queries), slice(num_queries, None)
    return score.evaluate(features[query], features[gallery], table[query], table[gallery], **options)


def compute_similarities(features, table, num_queries, **options):
    ground_truth = GroundTruth(table[:num_queries], table[num_queries:])
    query, gallery = features[:num_queries], features[num_queries:]
    function = build_similarity_function(query, gallery, ground_truth, Postprocessing(**options))
    return np.concatenate([function(chunk) for chunk in ground_truth.get_chunks()])


def center_naively(features, cameras):
    features = normalize_rows(features)
    return normalize_rows(features - np.stack([features[cameras == camera].mean(0) for camera in cameras]))


def rerank_naively(features, num_queries, k1=20, k2=6, original_weight=0.3):
    """Return the final distances of Zhong et al. (2017), with the conventions that `similarity.reranking` lists."""
    features = normalize_rows(features)
    distances = np.square(features[:, None] - features[None]).sum(2)
    distances /= distances.max(1, keepdims=True)
    rankings = distances.argsort(1, kind="stable")

    def find_reciprocal_set(probe, k):  # Eq. 3
        return {image for image in rankings[probe, : k + 1] if probe in rankings[image, : k + 1]}

    encodings = np.zeros_like(distances)
    for probe in range(len(features)):
        members = find_reciprocal_set(probe, k1)
        expanded_members = set(members)
        for member in members:  # Eq. 4
            candidates = find_reciprocal_set(member, k1 // 2)
            if 3 * len(members & candidates) > 2 * len(candidates):
                expanded_members |= candidates
        for member in expanded_members:  # Eq. 7
            encodings[probe, member] = np.exp(-distances[probe, member])
    encodings /= encodings.sum(1, keepdims=True)
    encodings = encodings[rankings[:, :k2]].mean(1)  # Eq. 11
    query, gallery = encodings[:num_queries, None], encodings[None, num_queries:]
    jaccard_distances = 1 - np.minimum(query, gallery).sum(2) / np.maximum(query, gallery).sum(2)  # Eq. 10
    return (1 - original_weight) * jaccard_distances + original_weight * distances[:num_queries, num_queries:]  # Eq. 12


@pytest.mark.parametrize("convert", [np.array, lambda features: torch.tensor(features, dtype=torch.float32)])
@pytest.mark.parametrize(("num_images", "num_queries"), [(200, 40), (61, 1), (15, 4), (4, 2)])
def test_reranking_matches_the_naive_implementation(num_images, num_queries, convert, monkeypatch):
    monkeypatch.setattr("score.protocols.MAX_CHUNK_SIMILARITIES", 1500)
    monkeypatch.setattr("score.similarity.reranking.MAX_CHUNK_SIMILARITIES", 1500)
    features, table = sample_test_set(num_images)
    actual = compute_similarities(convert(features), table, num_queries, rerank=True)
    np.testing.assert_allclose(-actual, rerank_naively(features, num_queries), atol=1e-6)


def test_centering_matches_the_naive_implementation_and_precedes_reranking():
    features, table = sample_test_set(150, camera_scale=2)
    centered = center_naively(features, table.camera.to_numpy())
    actual = compute_similarities(features, table, 40, camera_centering=True)
    np.testing.assert_allclose(actual, centered[:40] @ centered[40:].T, atol=1e-12)
    actual = compute_similarities(features, table, 40, camera_centering=True, rerank=True)
    np.testing.assert_allclose(-actual, rerank_naively(centered, 40), atol=1e-9)


@pytest.mark.parametrize(("option", "camera_scale"), [("rerank", 0), ("camera_centering", 2)])
def test_option_raises_map_where_its_assumption_holds_and_is_named_in_the_scores(option, camera_scale):
    features, table = sample_test_set(300, camera_scale=camera_scale)
    original_features = features.copy()
    plain, postprocessed = evaluate_split(features, table), evaluate_split(features, table, **{option: True})
    assert postprocessed.mAP > plain.mAP + 10
    assert ("re-ranking" if option == "rerank" else "camera centering") in repr(postprocessed)
    assert "postprocessing" not in plain.summary()
    assert np.array_equal(features, original_features)


@pytest.mark.parametrize("options", OPTIONS)
def test_junk_images_do_not_affect_the_scores(options):
    features, table = sample_test_set(150)
    is_junk = np.arange(150) % 5 == 0
    junk_table = table.assign(person=table.person.mask(is_junk, -1), camera=table.camera.mask(is_junk))
    expected = evaluate_split(features[~is_junk], table[~is_junk], 32, **options)
    actual = evaluate_split(features, junk_table, 40, **options)
    assert (actual.mAP, actual.mINP) == pytest.approx((expected.mAP, expected.mINP))


@pytest.mark.parametrize("options", OPTIONS)
def test_identical_features_give_finite_similarities(options):
    _, table = sample_test_set(60)
    assert np.isfinite(compute_similarities(np.ones((60, 4), np.float32), table, 10, **options)).all()


@pytest.mark.parametrize(
    ("cameras", "message"),
    [([""] * 6, "6 of the 6 images"), ([1, 1, 2, 2, 2, None], "1 of the 6 images"), ([1, 1, 2, 2, 2, 3], "only one")],
)
def test_centering_without_usable_cameras_raises(cameras, message):
    table = pd.DataFrame({"person": [1, 2] * 3, "camera": cameras})
    with pytest.raises(score.ScoreError, match=f"camera_centering=True.*{message}"):
        evaluate_split(np.eye(6), table, 2, camera_centering=True)


def test_option_that_is_not_a_boolean_raises():
    with pytest.raises(score.ScoreError, match="rerank must be True or False, not 'false'"):
        evaluate_split(*sample_test_set(60), rerank="false")


def test_reranking_allocates_no_dense_matrix(monkeypatch):
    monkeypatch.setattr("score.protocols.MAX_CHUNK_SIMILARITIES", 2**18)
    monkeypatch.setattr("score.similarity.reranking.MAX_CHUNK_SIMILARITIES", 2**18)
    features, table = sample_test_set(8000)
    tracemalloc.start()
    evaluate_split(features.astype(np.float32), table, 1000, rerank=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 64e6  # one [8000, 8000] matrix would take 256 MB
