"""Each equation against a naive float64 implementation, at the paper's d = 2048."""

import math

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import norm
from torch.nn.functional import normalize

from score import losses
from score.model import GeM, fuse

FEATURE_DIM = 2048
NUM_IDENTITIES = 4
K = 3
"""Subprototypes per identity."""
LABELS = torch.arange(NUM_IDENTITIES).repeat_interleave(4)
PROTOTYPE_LABELS = torch.arange(NUM_IDENTITIES).repeat_interleave(K)
IDENTITY_MASK = LABELS[:, None] == PROTOTYPE_LABELS


@pytest.fixture
def data():
    """Return (features, centers, variances). Some of the non-negative unit features match the wrong identity."""
    torch.manual_seed(0)
    means = 1 + 0.06 * torch.randn(NUM_IDENTITIES, FEATURE_DIM)
    features = normalize((means[LABELS] + 0.4 * torch.randn(len(LABELS), FEATURE_DIM)).abs())
    centers = normalize((means[PROTOTYPE_LABELS] + 0.4 * torch.randn(len(PROTOTYPE_LABELS), FEATURE_DIM)).abs())
    variances = 5e-5 + 1e-4 * torch.rand(len(centers), FEATURE_DIM)
    return features, centers, variances


def to_float64_arrays(*tensors):
    return [tensor.double().numpy() for tensor in tensors]


def compute_naive_log_likelihood(features, centers, variances):
    features, centers, variances = to_float64_arrays(features, centers, variances)
    gaussians = list(zip(centers, np.sqrt(variances), strict=True))
    return np.array([[norm.logpdf(feature, mean, std).sum() for mean, std in gaussians] for feature in features])


def compute_naive_cosines(a, b):
    return np.array([[x @ y / math.sqrt((x @ x) * (y @ y)) for y in b] for x in a])


def compute_naive_kl(target, features, temperature):
    p, q = (softmax(compute_naive_cosines(x, x) / temperature, axis=1) for x in (target, features))
    return (p * np.log(p / q)).sum() / len(p)


@pytest.mark.parametrize("input_type", ["images", "centers"])
def test_eq_1_to_3_identity_loss(data, input_type):
    points, labels = (data[0], LABELS) if input_type == "images" else (1.3 * data[1], PROTOTYPE_LABELS)
    logits = torch.randn(len(points), NUM_IDENTITIES)
    features, naive_logits = to_float64_arrays(normalize(points), logits)
    total = 0
    for i, label in enumerate(labels.tolist()):
        distances = np.linalg.norm(features - features[i], axis=1)
        margin = distances[labels.numpy() == label].max() - distances[labels.numpy() != label].min()
        total += math.log(1 + math.exp(margin)) - math.log(softmax(naive_logits[i])[label])
    assert losses.identity_loss(logits, points, labels).item() == pytest.approx(total / len(features), rel=1e-5)


def test_eq_4_log_likelihood(data):
    assert losses.log_likelihood(*data).numpy() == pytest.approx(compute_naive_log_likelihood(*data), rel=1e-5)


def test_eq_5_instance_assembling(data):
    naive_scores = compute_naive_log_likelihood(*data)
    features, centers = to_float64_arrays(*data[:2])
    assignments = [
        K * label + naive_scores[i, K * label : K * (label + 1)].argmax() for i, label in enumerate(LABELS.tolist())
    ]
    expected = ((features - centers[assignments]) ** 2).sum() / len(features)
    actual = losses.instance_assembling(*data[:2], losses.log_likelihood(*data), IDENTITY_MASK)
    assert actual.item() == pytest.approx(expected, rel=1e-5)


def test_prototype_update_targets_assigned_features_or_the_identity_mean():
    features, centers = torch.tensor([[0.0], [2.0], [10.0]]), torch.tensor([[0.5], [9.0], [100.0]])
    update = losses.following(features, centers, -torch.cdist(features, centers), torch.ones(3, 3, dtype=torch.bool))
    assert update.flatten().tolist() == pytest.approx([0.5, 1, (4 - 100) / 3])


def test_eq_6_and_7_assignment_and_purifying_loss(data):
    naive_scores, likelihood = compute_naive_log_likelihood(*data), losses.log_likelihood(*data)
    best, correct = losses.best_match(likelihood, IDENTITY_MASK)
    z = naive_scores.argmax(1) // K == LABELS.numpy()
    assert best.tolist() == naive_scores.argmax(1).tolist()
    assert correct.tolist() == z.tolist()
    assert 0 < z.sum() < len(z)

    features, centers, variances = to_float64_arrays(*data)
    squared_distances = [
        ((feature - centers[j]) ** 2 / variances[j]).sum()
        for feature, j in zip(features, naive_scores.argmax(1), strict=True)
    ]
    mahalanobis = max(FEATURE_DIM, np.mean(squared_distances))
    identity_probs = softmax(naive_scores * 3 / mahalanobis, axis=1).reshape(len(features), NUM_IDENTITIES, K).sum(2)
    rho = identity_probs[np.arange(len(features)), naive_scores.argmax(1) // K]
    logits = likelihood * 3 / losses.misfit(*data, best)
    actual = losses.distribution_purifying(logits, PROTOTYPE_LABELS[best, None] == PROTOTYPE_LABELS, correct)
    assert actual.item() == pytest.approx(-np.mean(z * np.log(rho) + (1 - z) * np.log(1 - rho)), rel=1e-4)


def test_eq_9_and_10_exclude_wrong_matches(data):
    new, old, _ = data
    mask = torch.arange(len(new)) % 3 > 0
    new_array, old_array = to_float64_arrays(new[mask], old)
    expected_shift = softmax(compute_naive_cosines(new_array, old_array) / 0.01, axis=1)
    actual = losses.knowledge_shift(new, old, 0.01)
    assert actual[mask].numpy() == pytest.approx(expected_shift, rel=1e-3)
    loss = losses.knowledge_transfer(actual, new, 0.1, mask)
    assert loss.item() == pytest.approx(compute_naive_kl(expected_shift, new_array, 0.1), rel=1e-3)


@pytest.mark.parametrize("num_matches", [0, 1])
def test_eq_10_is_zero_with_fewer_than_two_matches(data, num_matches):
    new = data[0].requires_grad_()
    mask = torch.arange(len(new)) < num_matches
    loss = losses.knowledge_transfer(losses.knowledge_shift(new, data[1], 0.05), new, 0.1, mask)
    loss.backward()
    assert loss == 0
    assert not new.grad.any()


def test_eq_11_structural_retention(data):
    new, old = data[0], torch.randn(len(LABELS), FEATURE_DIM)
    expected = compute_naive_kl(*to_float64_arrays(old, new), 0.1)
    assert losses.structural_retention(old, new, 0.1).item() == pytest.approx(expected, rel=1e-4)


def test_eq_13_averages_weights_and_statistics_but_not_counters():
    new_state = {"weight": torch.tensor([1.0, 3.0]), "count": torch.tensor(9)}
    old_state = {"weight": torch.tensor([3.0, 4.0]), "count": torch.tensor(1)}
    fused = fuse(new_state, old_state)
    assert fused["weight"].tolist() == [2.0, 3.5]
    assert fused["count"] == 9


def test_samples_have_the_subprototype_mean_and_variance():
    torch.manual_seed(0)
    samples = losses.draw(torch.tensor([[1.0, -2.0]]), torch.tensor([[4.0, 0.25]]), 20_000)
    assert [*samples.mean(0), *samples.var(0)] == pytest.approx([1, -2, 4, 0.25], rel=0.05)


def test_crowding_loss_is_the_mean_distance_to_the_nearest_negatives(data):
    (centers,) = to_float64_arrays(data[1])
    nearest_distances = []
    for center, label in zip(centers, PROTOTYPE_LABELS.tolist(), strict=True):
        distances = np.linalg.norm(centers[PROTOTYPE_LABELS.numpy() != label] - center, axis=1)
        nearest_distances.append(np.sort(distances)[:5])
    assert losses.crowding_loss(data[1], PROTOTYPE_LABELS).item() == pytest.approx(np.mean(nearest_distances), rel=1e-5)


def test_identical_features_have_a_finite_triplet_gradient():
    features = torch.ones(len(LABELS), FEATURE_DIM, requires_grad=True)
    losses.triplet(features, LABELS).backward()
    assert features.grad.isfinite().all()


def test_gem_forward_and_backward_match_autograd():
    torch.manual_seed(0)
    maps = torch.randn(2, 5, 4, 2, dtype=torch.float64)
    maps[:, 0] = -1  # a dead channel
    actual = GeM.apply(maps.requires_grad_())
    expected = maps.clamp(min=1e-6).pow(3).mean((2, 3)).pow(1 / 3)
    grad_output = torch.randn_like(actual)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, maps, grad_output)[0] for output in (actual, expected)))
