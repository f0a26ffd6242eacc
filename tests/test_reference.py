"""Each method's real `losses()` against its authors' code, in values and gradients. See reference/README.md."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

import score
from score.config import Settings, load_profile, resolve_settings
from score.io.tensors import get_sub_state_dict
from score.methods.base import Batch, Stage
from score.methods.baselines import dask, lstkc, lstkc_plusplus
from score.methods.loader import load_method
from score.model import Encoder, Features, GeM
from score.optimizers import compute_lr_factor
from score.runtime import Runtime

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
FEATURE_DIM = 32


class Reference:
    """The arrays of one reference file. The input `in_X` is available as the attribute `X`."""

    def __init__(self, name):
        archive = np.load(REFERENCE_DIRECTORY / f"{name}.npz")
        self.arrays = {key: torch.from_numpy(value) for key, value in archive.items()}
        self.inputs = {key.removeprefix("in_"): value for key, value in self.arrays.items() if key.startswith("in_")}

    def __getattr__(self, name):
        return self.inputs[name]

    def build_view(self, name):
        maps = self.inputs[name].requires_grad_(not name.startswith("old"))
        pooled = GeM.apply(maps)
        return Features(maps, pooled, normalize(pooled))

    def build_batch(self, new=("maps",), old=("old_maps",)):
        labels = self.labels - self.labels.min()
        student_views = tuple(map(self.build_view, new))
        teacher_views = tuple(map(self.build_view, old))
        return Batch(labels, torch.arange(len(labels)), student_views, teacher_views)

    def assert_matches(self, terms, *names, **leaves):
        """Assert that the named terms match the reference, as do their gradients for the feature maps and `leaves`."""
        leaves |= {name: self.inputs[name] for name in ("maps", "maps2") if name in self.inputs}
        for name in names:
            assert_close(terms[name], self.arrays[f"value_{name}"], name)
            gradients = torch.autograd.grad(
                terms[name], list(leaves.values()), retain_graph=True, materialize_grads=True
            )
            for leaf, gradient in zip(leaves, gradients, strict=True):
                expected = self.arrays.get(f"grad_{name}__{leaf}", 0 * gradient)
                assert_close(gradient, expected, f"gradient of {name} with respect to {leaf}")


def assert_close(actual, expected, message=""):
    assert (actual.flatten() - expected.flatten()).norm() <= 1e-3 * expected.norm() + 1e-7, message


def create_stage(features, labels, previous):
    encoder = Encoder("tiny", 16, 8)
    encoder.dim = FEATURE_DIM
    stage_number = 2 if previous else 1
    runtime = Runtime.from_settings("cpu", "float32")
    stage = Stage(stage_number, torch.empty(0), labels, encoder, previous, Settings(backbone="tiny"), runtime)
    stage.first_features = features
    stage.embed = lambda pooled=False: features if pooled else normalize(features)
    return stage


def begin_second_stage(name, reference, num_old_identities, **previous):
    """Return the method `name` at the start of stage 2, with default settings and the reference's classifier."""
    method_class = load_method(name).method_class
    labels = reference.labels - reference.labels.min()
    first_stage_method = method_class()
    old_labels = torch.arange(num_old_identities).repeat(2)
    stage = create_stage(torch.rand(len(old_labels), FEATURE_DIM), old_labels, {})
    first_stage_method.begin(stage)
    if not isinstance(first_stage_method, dask.DASK):  # DASK.end would train its predictor
        first_stage_method.end(stage)
    state = first_stage_method.state_dict() | previous
    if "rows" in reference.inputs and name != "score-released":
        state["head.rows"] = reference.rows[:num_old_identities]
    method = method_class()
    if isinstance(method, dask.DASK):
        predictor = dask.KernelPredictor("tiny", "none", (16, 8))
        state |= {f"predictor.{key}": value for key, value in predictor.state_dict().items()}
    stage = create_stage(torch.rand(len(labels), FEATURE_DIM), labels, state)
    method.begin(stage)
    if "rows" in reference.inputs:
        method.head.rows.data = reference.rows.clone()
    return method


@pytest.fixture
def set_noise(monkeypatch):
    """Return a function that makes `torch.randn` and `torch.randn_like` return the given tensors, in order."""

    def queue_samples(*samples):
        queue = list(samples)
        monkeypatch.setattr(torch, "randn", lambda *shape, **_: queue.pop(0).view(shape))
        monkeypatch.setattr(torch, "randn_like", lambda tensor: queue.pop(0).view(tensor.shape))

    return queue_samples


def test_score_released(set_noise):
    reference = Reference("score_released")
    old = {"centres": reference.old_centres, "variances": reference.old_variances}
    neck = {f"head.neck.{name}": value for name, value in nn.BatchNorm1d(FEATURE_DIM).state_dict().items()}
    method = load_method("score-released").method_class(crowding=0.5)
    set_noise(reference.centre_noise, reference.variance_noise, reference.new_noise, reference.old_noise)
    method.begin(create_stage(reference.first_features, reference.first_labels, old | neck))
    assert_close(method.head.rows, reference.rows)
    assert_close(method.centres, reference.first_centres)
    assert_close(method.get_subprototypes()[1], reference.variances)
    terms = method.losses(reference.build_batch(("maps", "maps2")))
    assert len(terms) == 7
    reference.assert_matches(terms, *terms, centres=method.centres)


def test_lstkc():
    reference = Reference("lstkc")
    terms = begin_second_stage("lstkc", reference, 5).losses(reference.build_batch())
    assert list(terms) == ["identity", "triplet", "relation"]
    reference.assert_matches(terms, *terms)
    old_weight = lstkc.compute_affinity_change(normalize(reference.share_old), normalize(reference.share_new))
    assert_close(torch.tensor(old_weight), reference.arrays["value_old_share"])


@pytest.mark.parametrize(("teacher_count", "suffix"), [(1, ""), (2, "_two_teachers")])
def test_lstkc_plusplus_losses(teacher_count, suffix):
    reference = Reference("lstkc_plusplus")
    method = begin_second_stage("lstkc++", reference, 5)
    batch = reference.build_batch(old=())
    teacher_views = [reference.build_view(name) for name in ("old_maps", "old_long_term_maps")[:teacher_count]]
    method.teachers = [lambda images, view=view: view for view in teacher_views]
    method.teacher_inputs[len(batch.labels)] = None
    terms = method.losses(batch)
    assert list(terms) == ["identity", "triplet", "relation"]
    terms |= {f"relation{suffix}": terms["relation"], f"total{suffix}": sum(terms.values())}
    reference.assert_matches(terms, "identity", "triplet", f"relation{suffix}", f"total{suffix}")


def test_lstkc_plusplus_fusion_over_four_stages(monkeypatch):
    """The encoder is one convolution, and given weights replace training. Stage 4 has a single camera."""
    reference = Reference("lstkc_plusplus")
    previous, map_scores = {}, []
    encoder = Encoder("tiny", 16, 8, pooling="mean")
    encoder.adapt(lambda copy: setattr(copy, "backbone", nn.Conv2d(3, 8, (16, 8), bias=False)))
    compute_training_map = lstkc_plusplus.compute_training_map

    def record_map(*args):
        map_scores.append(compute_training_map(*args))
        return map_scores[-1]

    def pad_to_input_size(tensor):
        return nn.functional.pad(tensor, (0, 6, 0, 14))

    monkeypatch.setattr(lstkc_plusplus, "compute_training_map", record_map)
    for stage_number in range(1, 5):
        inputs = get_sub_state_dict(reference.arrays, f"in_stage{stage_number}")
        expected = get_sub_state_dict(reference.arrays, f"value_stage{stage_number}")
        settings, runtime = Settings(backbone="tiny"), Runtime.from_settings("cpu", "float32")
        images, cameras = pad_to_input_size(inputs["images"]), inputs["cameras"].numpy()
        stage = Stage(stage_number, images, reference.stage_labels, encoder, previous, settings, runtime, cameras)
        method = load_method("lstkc++").method_class()
        method.begin(stage)
        assert len(method.teachers) == min(stage_number - 1, 2)
        trained = {"backbone.weight": pad_to_input_size(inputs["weight"])}
        encoder.load_state_dict(trained)
        method.head.rows.data, method.head.neck.weight.data = inputs["rows"], inputs["neck"]
        map_scores.clear()
        if stage_number > 1:
            encoder.load_state_dict(method.merge(stage, trained, {}))
        method.end(stage)
        previous = method.state_dict()
        if stage_number > 1:
            assert_close(torch.tensor(1 - method.fusion_coefficient), expected["agreement"])
            assert_close(encoder.backbone.weight, pad_to_input_size(expected["weight"]))
            assert_close(method.head.rows, expected["rows"])
            assert_close(method.head.neck.weight, expected["neck"])
        if stage_number > 2:
            assert map_scores == pytest.approx(expected["mAP"].tolist(), abs=1e-3)
            assert np.argmax(map_scores) / 10 == pytest.approx(expected["long_term_weight"].item())


def test_dask(set_noise):
    reference = Reference("dask")
    method = begin_second_stage("dask", reference, 5)
    terms = method.losses(reference.build_batch(("maps", "maps2"), ("old_maps", "old_maps2")))
    reference.assert_matches(terms | {"total": sum(terms.values())}, *terms, "total")
    assert_close(dask.convolve_per_image(reference.images, reference.kernels), reference.arrays["value_convolved"])
    set_noise(reference.deviation_noise, reference.mean_noise)
    assert_close(dask.resample_channel_statistics(reference.images), reference.arrays["value_restyled"])


def test_dkp(set_noise):
    reference = Reference("dkp")
    method = begin_second_stage("dkp", reference, 12, means=reference.old_means, variances=reference.old_variances)
    method.uncertainty.load_state_dict({"weight": reference.sigma_weight, "bias": reference.sigma_bias})
    set_noise(reference.sample_noise, reference.prototype_noise)
    batch = reference.build_batch(old=())
    terms = method.losses(batch)
    assert list(terms) == ["identity", "triplet", "transfer"]
    reference.assert_matches(terms, *terms)
    method.end(create_stage(batch.new[0].pooled.detach(), batch.labels, {}))
    assert_close(method.means, reference.arrays["value_means"])
    assert_close(method.variances.sqrt(), reference.arrays["value_deviations"])


def test_dkp_plusplus_losses(set_noise):
    reference = Reference("dkp_plusplus")
    method = begin_second_stage("dkp++", reference, 12, means=reference.old_means, variances=reference.old_variances)
    method.uncertainty.load_state_dict({"weight": reference.sigma_weight, "bias": reference.sigma_bias})
    set_noise(reference.sample_noise, reference.sample_noise2, reference.prototype_noise, reference.sample_noise)
    terms = method.losses(reference.build_batch(("maps", "maps2"), ("old_maps", "old_maps2")))
    assert list(terms) == ["identity", "triplet", "rehearsal", "cross_view", "relation", "transfer"]
    terms["total"] = sum(terms.values())
    method.known = 0
    terms["first_stage"] = sum(method.losses(reference.build_batch(old=())).values())
    reference.assert_matches(terms, *terms, sigma_bias=method.uncertainty.bias)


def test_dkc():
    reference = Reference("dkc")
    method = begin_second_stage("dkc", reference, 12, means=reference.prototypes, variances=0 * reference.prototypes)
    method.to_old = nn.Identity()
    method.clusters = reference.clusters
    reference.assert_matches(method.losses(reference.build_batch()), "differentiated", "latent", "alignment")


@pytest.mark.parametrize("name", ["lwf", "aka", "patchkd"])
def test_identity_and_distillation_losses_of_lwf_and_its_subclasses(name):
    reference = Reference("patchkd_lwf")
    terms = begin_second_stage(name, reference, 8).losses(reference.build_batch())
    reference.assert_matches(terms, "identity", "distillation")
    if name != "aka":
        reference.assert_matches(terms, "triplet")


def test_patchkd(monkeypatch):
    reference = Reference("patchkd_lwf")
    method = begin_second_stage("patchkd", reference, 8)
    method.patch_head.rows.data = reference.rows.clone()
    sampler = {key.removeprefix("sampler."): value for key, value in reference.inputs.items() if "sampler" in key}
    method.sampler.load_state_dict(sampler, strict=False)
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda _, **__: (-reference.gumbel).exp())
    terms = method.losses(reference.build_batch())
    assert len(terms) == 7
    reference.assert_matches(terms, *terms, **{"sampler.3.weight": method.sampler[3].weight})


def test_aka():
    reference = Reference("aka")
    graph = {f"graph.{name}": reference.inputs[name] for name in ("edge", "weight")}
    method = begin_second_stage("aka", reference, 8, **graph)
    method.graph.vertices = nn.Parameter(reference.vertices)
    method.old_vertices = normalize(reference.old_vertices)
    method.graph.eval()
    view = Features(None, reference.pooled.requires_grad_(), None)
    terms = method.losses(Batch(reference.labels - reference.labels.min(), None, (view,), (view,)))
    leaves = {"pooled": reference.pooled, "vertices": method.graph.vertices, "weight": method.graph.weight}
    reference.assert_matches(terms, "plasticity", "stability", **leaves)


def test_bi_c2r():
    reference = Reference("bic2r")
    neck = {"head.neck.running_mean": reference.old_mean, "head.neck.running_var": reference.old_var}
    networks = {name: value.float() for name, value in reference.inputs.items() if name.startswith("to_")}
    method = begin_second_stage("bi-c2r", reference, 5, **neck, **networks)
    terms = method.losses(reference.build_batch())
    assert len(terms) == 7
    reference.assert_matches(terms, *terms, to_new=method.to_new[0].vectors, to_old=method.to_old[0].vectors)


def test_fcs(set_noise):
    reference = Reference("fcs")
    method = begin_second_stage("fcs", reference, 5, means=reference.means, variances=torch.full((5,), 0.01))
    method.shift.weight.data = reference.shift
    method.sample_old_identities = lambda count: reference.people
    set_noise(reference.noise)
    terms = method.losses(reference.build_batch(("maps", "maps2")))
    names = "identity", "drift", "replay", "calibration", "contrast"
    reference.assert_matches(terms, *names, rows=method.head.rows, shift=method.shift.weight)


def test_fcs_keys_get_no_gradient_through_batch_norm():
    method, encoder = load_method("fcs").method_class(), Encoder("tiny", 16, 8)
    inputs = method.inputs(torch.randint(256, (4, 3, 16, 8), dtype=torch.uint8), np.random.default_rng(0))
    views = [view for images in inputs for view in encoder(images.requires_grad_()).split(4)]
    assert len(views) == 2
    assert torch.autograd.grad(views[0].unit[0, 0], inputs[-1], allow_unused=True) == (None,)


def test_praka_applies_its_temperature_to_real_and_augmented_features():
    reference = Reference("fcs")
    method = begin_second_stage("praka", reference, 5, means=reference.means)
    batch = reference.build_batch()
    reference.build_view("maps2")
    torch.manual_seed(0)
    terms = method.losses(batch)
    reference.assert_matches(terms, "identity", rows=method.head.rows)
    assert_close(terms["drift"], 1.5 * reference.arrays["value_drift"])
    method.temperature = 1.0
    method.head.rows.data = 10 * reference.rows
    torch.manual_seed(0)
    assert_close(method.losses(batch)["replay"], terms["replay"])


@pytest.mark.parametrize("protocol", ["general", "same_clothes", "changed_clothes"])
def test_evaluation(protocol):
    reference, columns = Reference("evaluation"), ["person", "camera", "outfit"]
    query, gallery = (
        pd.DataFrame(labels.numpy(), columns=columns) for labels in (reference.query_labels, reference.gallery_labels)
    )
    scores = score.evaluate(reference.query, reference.gallery, query, gallery, protocol)
    expected = reference.arrays[f"value_{protocol}"].tolist()
    assert [scores.mAP, scores.rank1, scores.queries] == pytest.approx(expected, 1e-4)


def compute_epoch_lrs(method, stage_number, decays=None, **overrides):
    settings, _ = resolve_settings(load_profile("paper"), overrides, load_method(method).method_class)
    epochs = settings.epochs if stage_number == 1 else settings.later_epochs
    return [settings.lr * compute_lr_factor(settings, stage_number, epoch + 0.5, decays) for epoch in range(epochs)]


@pytest.mark.parametrize(("method", "overrides"), [("score", {}), ("lstkc", {}), ("patchkd", {"recipe": "shared"})])
def test_shared_lr_schedule(method, overrides):
    expected = json.loads((REFERENCE_DIRECTORY / "schedule.json").read_text())
    assert compute_epoch_lrs(method, 1, **overrides) == pytest.approx(expected)


def test_lr_schedules_that_span_stages():
    assert compute_epoch_lrs("aka", 1) == compute_epoch_lrs("lwf", 1) == pytest.approx([3.5e-4] * 25 + [3.5e-5] * 25)
    assert compute_epoch_lrs("aka", 4) == pytest.approx([3.5e-5] * 50)
    two_decays = [3.5e-4] * 25 + [3.5e-5] * 10 + [3.5e-6] * 15
    assert compute_epoch_lrs("patchkd", 1) == pytest.approx(two_decays)
    assert compute_epoch_lrs("patchkd", 2) == pytest.approx([3.5e-6] * 50)
    assert compute_epoch_lrs("patchkd", 2, {75: 0.1, 85: 0.1}) == pytest.approx(two_decays)
