"""SCORE's loss terms behave as the paper describes, at d = 2048."""

import pytest
import torch
from torch.nn.functional import normalize

import score
from score.config import Settings
from score.explorer import Explorer
from score.methods.base import Batch, Stage
from score.methods.score import Score
from score.methods.score_dynamic import ScoreDynamic
from score.methods.score_released import ScoreReleased
from score.model import Features

FEATURE_DIM = 2048
NUM_IDENTITIES = 8
IMAGES_PER_IDENTITY = 24
LABELS = torch.arange(NUM_IDENTITIES).repeat_interleave(IMAGES_PER_IDENTITY)
OUTFITS = torch.arange(len(LABELS)) % 3


def sample_features(identity_std=0.25, outfit_std=0.3, noise_std=0.2):
    """Sample a unit feature for each of `LABELS`, from one Gaussian cluster per identity and outfit."""
    identity_means = 1 + identity_std * torch.randn(NUM_IDENTITIES, 1, FEATURE_DIM)
    means = identity_means + outfit_std * torch.randn(NUM_IDENTITIES, 3, FEATURE_DIM)
    return normalize(means[LABELS, OUTFITS] + noise_std * torch.randn(len(LABELS), FEATURE_DIM))


def begin_stage(method, features, previous=None, labels=LABELS):
    stage = Stage(2 if previous else 1, None, labels, None, previous or {}, Settings(), None)
    stage.first_features = features
    method.begin(stage)
    return stage


def build_first_stage_state():
    method = Score()
    stage = begin_stage(method, sample_features())
    method.end(stage)
    return method.state_dict()


def sample_batch(features, teacher_features=None):
    indices = torch.cat(
        [IMAGES_PER_IDENTITY * identity + torch.randperm(IMAGES_PER_IDENTITY)[:4] for identity in range(NUM_IDENTITIES)]
    )
    view = Features(None, None, features[indices])
    teacher_views = () if teacher_features is None else (Features(None, None, teacher_features[indices]),)
    return Batch(LABELS[indices], indices, (view,), teacher_views)


def compute_gradients(method_class, previous=None, **settings):
    """Return {term: {target: gradient}} for a stage-2 batch in which one identity matches the wrong subprototypes."""
    torch.manual_seed(0)
    default_previous = build_first_stage_state()
    method = method_class(**settings)
    features = sample_features()
    begin_stage(method, features, previous or default_previous)
    features[:IMAGES_PER_IDENTITY] = features[-IMAGES_PER_IDENTITY:]
    terms = method.losses(sample_batch(features.requires_grad_(), sample_features()))
    targets = {
        "features": features,
        "centers": method.centres,
        "variances": method.growth,
        "classifier": method.head.rows,
    }
    term_gradients = {}
    for name, term in terms.items():
        values = torch.autograd.grad(term, list(targets.values()), retain_graph=True, materialize_grads=True)
        term_gradients[name] = dict(zip(targets, values, strict=True))
    return term_gradients


def find_nonzero_gradients(term_gradients):
    return {
        term: {name for name, value in targets.items() if value.norm() > 1e-5}
        for term, targets in term_gradients.items()
    }


def test_each_term_has_gradients_only_for_its_targets():
    assert find_nonzero_gradients(compute_gradients(Score)) == {
        "base": {"features", "classifier"},
        "separating": {"centers", "classifier"},
        "assembling": {"features", "centers"},
        "purifying": {"features", "centers", "variances"},
        "transfer": {"centers", "variances"},
        "structure": {"features"},
    }


def test_released_variant_has_no_gradient_for_variances_or_from_purifying():
    term_gradients = compute_gradients(ScoreReleased)
    assert not any(value.any() for value in term_gradients["purifying"].values())
    assert not any(targets["variances"].any() for targets in term_gradients.values())
    reference_norm = compute_gradients(Score)["assembling"]["features"].norm()
    assert term_gradients["assembling"]["features"].norm() < 5 / FEATURE_DIM * reference_norm


@pytest.mark.parametrize(("method_class", "low", "high"), [(Score, 0.2, 99), (ScoreReleased, 0, 0.05)])
def test_eq_10_depends_on_old_subprototypes_except_in_the_released_variant(method_class, low, high):
    torch.manual_seed(0)
    unrelated_state = build_first_stage_state()
    # With the same seed and call order, these are the features that `compute_gradients` samples.
    related_state = unrelated_state | {"centres": normalize(sample_features()[::IMAGES_PER_IDENTITY].repeat(5, 1))}
    first, second = (
        compute_gradients(method_class, previous)["transfer"]["centers"]
        for previous in (unrelated_state, related_state)
    )
    assert low < (first - second).norm() / first.norm() < high


@pytest.mark.parametrize(
    ("setting", "removed_terms"),
    [("asd", {"separating", "assembling", "purifying"}), ("dkr", {"transfer"}), ("isk", {"structure"})]
    + [(name, {name}) for name in ("separating", "assembling", "purifying")],
)
def test_each_component_can_be_disabled(setting, removed_terms):
    assert set(compute_gradients(Score)) - set(compute_gradients(Score, **{setting: False})) == removed_terms


def test_eq_8_and_12_weight_the_terms_by_alpha_and_beta():
    unscaled, scaled = compute_gradients(Score, alpha=1, beta=1), compute_gradients(Score, alpha=0.25, beta=2)
    ratios = {
        term: sum(gradient.norm() for gradient in scaled[term].values())
        / sum(gradient.norm() for gradient in unscaled[term].values())
        for term in unscaled
    }
    weights = {"base": 1, "separating": 0.25, "assembling": 0.25, "purifying": 0.25, "transfer": 2, "structure": 2}
    assert ratios == pytest.approx(weights, rel=1e-3)


@pytest.mark.parametrize("dataset", ["synthetic-office", "synthetic-lobby"])
def test_subprototypes_separate_outfits_after_training(dataset, shared_store):
    run = score.train("score", "demo", ["synthetic-market", dataset], store=shared_store, device="cpu")
    purity = Explorer({"SCORE": run}).get_stage_features("SCORE", dataset).measure_outfit_purity()
    assert purity["homogeneity"] > 0.7
    assert purity["homogeneity"] > purity["by chance"] + 0.3
    assert purity["subprototypes in use"] > 3


def test_identity_with_one_image_gets_the_mean_variance_of_the_others():
    torch.manual_seed(0)
    method, num_images = Score(), len(LABELS) - IMAGES_PER_IDENTITY + 1
    begin_stage(method, sample_features()[:num_images], labels=LABELS[:num_images])
    variances = method.get_subprototypes()[1].view(NUM_IDENTITIES, -1).mean(1).detach()
    assert variances[-1].item() == pytest.approx(variances[:-1].mean().item(), rel=0.05)


def test_dynamic_k_drops_unused_subprototypes_and_adds_one_for_an_outlier():
    torch.manual_seed(0)
    features, method = sample_features(outfit_std=0), ScoreDynamic()
    stage = begin_stage(method, features)
    with torch.no_grad():
        method.centres.neg_()[:: method.k] = stage.means(features)
        features[0] = normalize(torch.rand(FEATURE_DIM), dim=0)
        method.update_active_prototypes(features, LABELS)
    assert method.active.view(NUM_IDENTITIES, -1).sum(1).tolist() == [2] + [1] * (NUM_IDENTITIES - 1)
    assert torch.equal(method.centres[1], features[0])
