"""Baseline losses that have no reference values, against worked examples; and every method in the shared trainer."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_bitwise_equal, interrupt_after_each_epoch, load_weights
from sklearn.cluster import DBSCAN
from torch.nn.functional import normalize

from score import losses
from score.cache.store import Store
from score.data_manager.manager import DataManager
from score.io.tensors import get_sub_state_dict, read_tensors
from score.methods.baselines import crl, dkc, lstkc, lstkc_plusplus, praka, spd
from score.methods.registry import METHODS
from score.runs.stage_training import train_planned_stage
from score.study.costs import StepProfiler
from score.trainer import Callback

LABELS = torch.arange(3).repeat_interleave(3)
LIFELONG_METHODS = [name for name in METHODS if not name.startswith("joint")]


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def sample_features(num_features=9, dim=6):
    return normalize(torch.randn(num_features, dim, dtype=torch.float64))


def compute_affinity(features, temperature):
    return (normalize(features) @ normalize(features).T / temperature).softmax(1)


def test_lstkc_fusion_weight_is_the_affinity_change():
    old = normalize(1 + 0.1 * sample_features())
    new = normalize(old + 0.01 * sample_features())
    expected = (compute_affinity(old, 0.01) - compute_affinity(new, 0.01)).abs().sum(1).mean()
    assert lstkc.compute_affinity_change(old, new) == pytest.approx(expected)
    assert lstkc.compute_affinity_change(torch.eye(9), torch.ones(9, 9) / 3) == 1


def test_lstkc_plusplus_neighbor_agreement_excludes_the_diagonal_in_every_chunk():
    old = sample_features(1100)
    new = normalize(old + 0.2 * sample_features(1100))
    first, second = ((400 * x @ x.T).fill_diagonal_(-math.inf).softmax(1) for x in (new, old))
    assert lstkc_plusplus.compute_neighbor_agreement(new, old) == pytest.approx((first * second).sum(1).mean())


def test_lstkc_plusplus_teachers_are_frozen_and_read_the_current_batch_from_a_fixed_address(train):
    run = train("lstkc++")
    profiler = StepProfiler(run)
    state = load_weights(run.stages[1], "state")
    method = profiler.method.train()
    (images,) = profiler.inputs[3:]
    for name, teacher in zip(lstkc_plusplus.TEACHER_NAMES, method.teachers, strict=True):
        teacher_state = get_sub_state_dict(state, f"{name}.encoder")
        expected = profiler.trainer.stage.encoder.rebuild().load_weights(teacher_state).copy_for_inference()
        assert torch.equal(teacher(images).unit, expected(images).unit)
    assert all(name.startswith("head.") for name, _ in method.named_parameters())
    static_input = method.teacher_inputs[len(images)]
    (augmented,) = method.inputs(profiler.trainer.stage.gather_images(profiler.sample_indices)[1], profiler.rng)
    assert not torch.equal(augmented, images)
    assert torch.equal(static_input, augmented)


@pytest.mark.parametrize("method", ["lstkc++", "dkp++"])
def test_plusplus_methods_train_a_transformer_for_three_stages_in_bfloat16(method, train):
    options = {"predictor_backbone": "tiny", "predictor_steps": 1} if method == "dkp++" else {}
    run = train(method, backbone="test_vit", weights="none", height=32, width=32, precision="bfloat16", **options)
    assert run.record["stages"][-1]["hardware"].endswith("bfloat16")
    assert np.isfinite(run.losses.value).all()
    assert "relation" in set(run.losses.term)


def test_dkc_clustering_matches_dbscan():
    features, labels = sample_features(60, 3), torch.arange(60) % 2
    clusters = dkc.cluster_outfits(features, labels, 0.1)
    radius = 0.1 * (1 - features @ features.T).mean().item()
    assert not set(clusters[::2].tolist()) & set(clusters[1::2].tolist())
    expected = DBSCAN(radius, min_samples=1, metric="cosine").fit_predict(features[::2])
    assert 1 < expected.max() < 25
    assert clusters[::2].tolist() == expected.tolist()


def test_crl_distills_the_top_classes_with_slack():
    logits, old_logits = torch.tensor([[9.0, 0.0, 0.0]]), torch.tensor([[1e-3, 3.0, 1.0]]).log()
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    loss = crl.neighborhood_distillation_loss(logits, old_logits, 2, 1, 0.1)
    assert loss.item() == pytest.approx(math.log(2) - 1.1 * entropy, 1e-5)
    assert crl.neighborhood_distillation_loss(logits, old_logits, 2, 1, 1.0) == 0


def test_spd_compares_normalized_gram_matrices():
    new, old = torch.eye(2).view(2, 2, 1, 1), torch.ones(2, 2, 1, 1)
    assert spd.similarity_preserving_loss(new, old).item() == pytest.approx((2 * (1 - 0.5**0.5) ** 2 + 2 * 0.5) / 4)


def test_prd_contrasts_each_image_with_all_others():
    features = sample_features()
    scores = (features @ features.T / 0.1).exp()
    pairs = [(i, j) for i, j in np.ndindex(9, 9) if i != j and LABELS[i] == LABELS[j]]
    expected = np.mean([-math.log(scores[i, j] / scores[i, torch.arange(9) != i].sum()) for i, j in pairs])
    assert losses.supervised_contrastive_loss(features, LABELS, 0.1).item() == pytest.approx(expected)


def test_praka_offsets_are_symmetric_with_damped_beta_magnitudes():
    offsets = praka.augment_prototypes(torch.zeros(20_000, 1), torch.ones(20_000, 1)).numpy()
    beta = np.random.default_rng(0).beta(0.5, 0.5, 20_000)
    quantiles = [0.1, 0.5, 0.9, 1]
    expected = np.quantile(np.where(beta > 0.6, 0.6 * beta, beta), quantiles)
    assert np.quantile(abs(offsets), quantiles) == pytest.approx(expected, abs=0.02)
    assert abs(offsets.mean()) < 0.01


@pytest.mark.parametrize("method", LIFELONG_METHODS)
def test_interrupted_and_continued_run_is_bitwise_equal(method, train, stream, tmp_path, monkeypatch):
    uninterrupted = train(method, later_epochs=2)

    def train_with_retries(data, store, **settings):
        data_manager = DataManager(Store(store))  # so that the datasets are validated once
        for interrupt_count in range(20):
            try:
                return interrupt_count, train(method, data, data_manager, **settings)
            except KeyboardInterrupt:
                continue
        pytest.fail("Training did not finish in 20 attempts.")

    interrupt_after_each_epoch(monkeypatch)
    interrupt_count, _ = train_with_retries(stream[:2], store=tmp_path / "first", out=tmp_path / "run", later_epochs=2)
    assert interrupt_count == 4
    _, continued = train_with_retries(stream[2:], store=tmp_path / "second", after=tmp_path / "run")
    for name in ("encoder", "state"):
        assert_bitwise_equal(load_weights(continued.directory, name), load_weights(uninterrupted.directory, name))
    assert uninterrupted.losses.equals(continued.losses)
    assert not list(tmp_path.glob("*/resume/*"))


CARRIED_STATE = {
    "score": ["centres", "variances"],
    "score-released": ["centres", "variances"],
    "score-dynamic": ["centres", "variances"],
    "score-plus": ["mean", "scatter"],
    "lstkc": ["head.rows"],
    "dkp": ["means", "variances", "uncertainty.weight"],
    "lstkc++": ["head.rows", "short_term.encoder.backbone.0.0.weight"],
    "dkp++": ["means", "variances", "uncertainty.weight", "predictor.kernels.2.bias"],
    "dkc": ["means", "variances", "uncertainty.weight"],
    "dask": ["predictor.kernels.2.bias"],
    "bi-c2r": ["to_new.0.gate.0.weight", "to_old.0.gate.0.weight"],
    "lwf": ["head.rows"],
    "patchkd": ["sampler.3.weight", "patch_head.rows"],
    "aka": ["graph.vertices"],
    "crl": ["head.rows"],
    "spd": ["head.rows"],
    "prd": ["prototypes", "projection.0.weight"],
    "praka": ["means"],
    "fcs": ["means", "variances"],
}
"""For each method, tensors of its state dict that the next stage must use."""


def is_used_in_second_stage(train, method, stream, monkeypatch, tensor_name):
    """Whether perturbing one tensor of stage 1's state changes stage 2's encoder. The result is not cached."""
    run = train(method, stream[:2], later_epochs=2)

    def read_perturbed_tensors(path, *args):
        tensors, record = read_tensors(path, *args)
        perturbed = {name: tensor.flip(0).flip(-1) * 2 for name, tensor in tensors.items() if name == tensor_name}
        return tensors | perturbed, record

    plan = run.evaluator.plan
    with monkeypatch.context() as patch, run.evaluator.activate():
        patch.setattr("score.runs.stage_training.read_tensors", read_perturbed_tensors)
        state = train_planned_stage(plan, plan.stages[1], run.stages[0], Callback()).encoder.state_dict()
    original_state = load_weights(run.directory)
    return any(not torch.equal(state[name], original_state[name]) for name in original_state)


@pytest.mark.parametrize(
    ("method", "name"), [(method, name) for method, names in CARRIED_STATE.items() for name in names]
)
def test_carried_state_affects_the_next_encoder(method, name, train, stream, monkeypatch):
    assert name in load_weights(train(method, stream[:2], later_epochs=2).stages[0], "state")
    assert is_used_in_second_stage(train, method, stream, monkeypatch, name)


def test_carried_state_check_covers_every_method_and_detects_unused_state(train, stream, monkeypatch):
    assert set(CARRIED_STATE) == set(LIFELONG_METHODS) - {"sft"}
    assert not is_used_in_second_stage(train, "sft", stream, monkeypatch, "head.rows")


@pytest.mark.parametrize("method", [name for name in METHODS if name != "fcs"])  # FCS's second view is its keys
def test_second_view_receives_a_gradient(method, train, stream):
    profiler = StepProfiler(train(method, stream[:2], second_view=True))
    batch = profiler.trainer.step.forward(*profiler.inputs)
    total = sum(profiler.method.losses(batch).values())
    gradients = torch.autograd.grad(total, [batch.new[1].pooled, batch.new[1].unit], materialize_grads=True)
    assert any(gradient.any() for gradient in gradients)
