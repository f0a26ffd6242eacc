"""Loading an encoder without timm, int8 inference, and the command line as a process."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import assert_bitwise_equal, run_cli
from torch import nn

import score
from score.backbones import quantization
from score.backbones.inference_networks import BUILDERS
from score.backbones.quantization import Int8Linear, quantize_weight
from score.embedder import Embedder
from score.io.tensors import read_tensors, write_tensors
from score.model import Encoder
from score.retrieval.encoder_file import Provenance, read_encoder, write_encoder
from score.runtime import Runtime

needs_int8 = pytest.mark.skipif(not quantization.has_exact_kernel(), reason="This torch has no int8 kernel.")


def write_random_encoder(path, backbone, size=(48, 32), pooling="gem"):
    """Write an encoder in which no branch is scaled to zero and no norm layer is the identity."""
    torch.manual_seed(0)
    encoder = Encoder(backbone, *size, pooling=pooling)
    state = encoder.state_dict()
    for name, tensor in state.items():
        if tensor.ndim == 1:
            tensor.uniform_(*((-0.1, 0.1) if name.endswith(("bias", "mean")) else (0.5, 1)))
    write_encoder(path, encoder, state, Provenance.create_empty(0))
    return path


def create_images(count, size):
    return np.random.default_rng(0).integers(256, size=(count, 3, *size), dtype=np.uint8)


@pytest.fixture(scope="module")
def vit_path(tmp_path_factory):
    return write_random_encoder(tmp_path_factory.mktemp("vit") / "encoder.safetensors", "test_vit", (32, 16))


@pytest.mark.parametrize("backbone", BUILDERS)
def test_inference_network_is_bitwise_equal_to_timm(backbone, tmp_path):
    pooling = "token" if "small" in backbone else "gem"
    path = write_random_encoder(tmp_path / "encoder.safetensors", backbone, pooling=pooling)
    images = create_images(2, (48, 32))
    rng_state = torch.get_rng_state()
    for precision in ("float32", "bfloat16") if backbone != "vit_base_patch14_dinov2" else ("float32",):
        runtime = Runtime.from_settings("cpu", precision)
        reference = Embedder(read_encoder(path, runtime), runtime)
        embedder = score.load_encoder(path, "cpu", precision)
        assert type(reference.encoder.backbone.net).__module__.startswith("timm.")
        assert type(embedder.encoder.backbone.net).__module__.startswith("score.")
        assert_bitwise_equal(embedder.embed_decoded(images), reference.embed_decoded(images))
    assert_bitwise_equal(torch.get_rng_state(), rng_state)


def test_missing_tensor_raises_instead_of_staying_uninitialized(tmp_path):
    path = write_random_encoder(tmp_path / "encoder.safetensors", "resnet18")
    state, metadata = read_tensors(path)
    del state["backbone.net.conv1.weight"]
    write_tensors(path, state, **metadata)
    with pytest.raises(score.ScoreError, match=r"(?s)does not fit.*conv1.weight"):
        score.load_encoder(path, "cpu")


def test_search_process_prints_its_matches_without_importing_timm(stream, tmp_path):
    path = write_random_encoder(tmp_path / "encoder.safetensors", "resnet18.tv_in1k")
    image = stream[0] / "images/0_0.bmp"
    arguments = [sys.executable, "-X", "importtime", "-m", "score", "search", path, "--query", image]
    process = subprocess.run([*arguments, "--gallery", image], capture_output=True, text=True, check=True)
    assert process.stdout.split()[-1] == "1.000"
    assert not {"timm", "sympy"} & {line.rpartition(" ")[2] for line in process.stderr.splitlines()}


def test_process_exits_with_the_status_of_a_failed_command(tmp_path):
    process = subprocess.run([sys.executable, "-m", "score", "show", tmp_path], capture_output=True, text=True)
    assert (process.returncode, process.stderr[:6]) == (1, "error:")


def test_adjacent_int8_weights_cannot_saturate_an_int16_sum():
    weight = torch.randn(500, 64, generator=torch.Generator().manual_seed(0))
    int8_weight, scales = quantize_weight(weight)
    assert 255 * int8_weight.int().unflatten(1, (-1, 2)).sum(2).abs().max() < 2**15
    assert ((int8_weight * scales[:, None] - weight).abs() <= 0.501 * scales[:, None]).all()


@needs_int8
@pytest.mark.parametrize(("in_features", "has_bias"), [(384, True), (33, False)])
@torch.no_grad()
def test_int8_linear_approximates_each_token_at_its_own_scale(in_features, has_bias):
    torch.manual_seed(0)
    layer = nn.Linear(in_features, 96, has_bias)
    layer.weight[0] = 0
    inputs = torch.randn(6, in_features) * torch.tensor([1e-3, 1, 1e3, 0, 0, 1])[:, None]
    inputs[4] = 3
    inputs[5, 0] = torch.nan
    actual, expected = Int8Linear(layer.weight, layer.bias)(inputs), layer(inputs)
    assert ((actual - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1))[:5].all()
    assert actual[5].isnan().all()


@needs_int8
def test_int8_feature_is_close_to_float32_and_independent_of_its_batch(vit_path):
    images = create_images(9, (32, 16))
    expected = score.load_encoder(vit_path, "cpu", "float32").embed_decoded(images)
    embedder = score.load_encoder(vit_path, precision="int8")
    actual = embedder.embed_decoded(images)
    assert 1e-4 < (actual - expected).norm(dim=1).max() < 0.02
    separate = torch.cat([embedder.embed_decoded(image[None]) for image in images])
    torch.testing.assert_close(separate, actual, rtol=0, atol=1e-6)


@needs_int8
@pytest.mark.parametrize(("index_precision", "query_precision"), [("float32", "int8"), ("int8", "float32")])
def test_index_is_searchable_in_another_precision(index_precision, query_precision, vit_path, stream, tmp_path):
    index_path, query = tmp_path / "gallery.index", stream[0] / "images/3_1.bmp"
    arguments = ["--gallery", stream[0] / "manifest.csv", "--out", index_path, "--precision", index_precision]
    assert run_cli("index", vit_path, *arguments, "--device", "cpu") == 0
    gallery = score.open_index(vit_path, index_path, "cpu", precision=index_precision)
    feature = score.load_encoder(vit_path, "cpu", query_precision).embed(query)[0]
    for source in (index_path, gallery):
        matches = score.search(vit_path, query, source, top=80, device="cpu", precision=query_precision)
        assert matches.match[0] == str(query)
        expected = np.sort(gallery.features.numpy() @ feature)[::-1]
        np.testing.assert_allclose(matches.similarity, expected, rtol=0, atol=1e-6)
    from_image = score.identify(vit_path, query, gallery, 0.5, "cpu", precision=query_precision)
    from_feature = score.identify(gallery.embedder, feature, gallery, 0.5)
    assert from_image.similarity[0] == pytest.approx(from_feature.similarity[0], abs=1e-6)


@needs_int8
def test_evaluate_encoder_in_int8_scores_the_int8_features(vit_path, stream, tmp_path):
    table = score.load_dataset(stream[0])
    query, gallery = (table[table.split == split] for split in ("query", "gallery"))
    embedder = score.load_encoder(vit_path, precision="int8")
    expected = score.evaluate(embedder.embed(query.path), embedder.embed(gallery.path), query, gallery).mAP
    assert score.evaluate_encoder(vit_path, stream[0], store=tmp_path, precision="int8").mAP[0] == pytest.approx(
        expected
    )


def test_gallery_opened_with_another_projection_raises(vit_path, stream, tmp_path):
    """A model's ID omits its projection, but the features of an opened gallery are projected."""
    state, metadata = read_tensors(vit_path)
    projected_path, index_path = tmp_path / "projected.safetensors", tmp_path / "gallery.index"
    write_tensors(projected_path, state | {"projection": torch.ones(65, 64)}, **metadata)
    query = stream[0] / "images/0_0.bmp"
    score.index(vit_path, query, index_path)
    gallery = score.open_index(projected_path, index_path)
    assert score.search(projected_path, query, gallery).similarity[0] == pytest.approx(1)
    with pytest.raises(score.ScoreError, match="opened for another model"):
        score.search(vit_path, query, gallery)


def test_unusable_precision_raises(vit_path, stream, tmp_path, monkeypatch):
    with pytest.raises(score.ScoreError, match="Unknown precision 'int4'"):
        score.load_encoder(vit_path, precision="int4")
    with pytest.raises(score.ScoreError, match="only on the CPU"):
        score.load_encoder(vit_path, "cuda", "int8")
    with pytest.raises(score.ScoreError, match="most weights of backbone=tiny"):
        score.load_encoder(write_random_encoder(tmp_path / "tiny.safetensors", "tiny"), precision="int8")
    with pytest.raises(score.ScoreError, match="loaded with precision=float32"):
        score.search(score.load_encoder(vit_path, "cpu", "float32"), stream[0], stream[0], precision="int8")
    with pytest.raises(score.ScoreError, match="is a function"):
        score.evaluate_encoder(lambda images: images, stream[0], precision="int8")
    monkeypatch.setattr(quantization, "has_exact_kernel", lambda: False)
    with pytest.raises(score.ScoreError, match="missing or inexact"):
        score.load_encoder(vit_path, precision="int8")
