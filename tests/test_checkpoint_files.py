"""`weights=FILE` loads exactly the checkpoint's network, or raises an error that names the cause."""

import argparse
import collections
import dataclasses
import datetime
import types
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from helpers import assert_bitwise_equal
from timm.layers import QuickGELU
from torch.nn.functional import interpolate

import score
from score.io.tensors import write_tensors
from score.model import Encoder


@pytest.fixture
def save(tmp_path):
    """Return a function that writes an encoder file, or any other object with torch.save, and returns the path."""
    torch.manual_seed(0)

    def save_checkpoint(contents):
        if isinstance(contents, Encoder):
            write_tensors(tmp_path / "encoder.safetensors", contents.state_dict(), **contents.get_config())
            return str(tmp_path / "encoder.safetensors")
        torch.save(contents, tmp_path / "checkpoint.pth")
        return str(tmp_path / "checkpoint.pth")

    return save_checkpoint


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def resize(embeddings, source_grid, target_grid):
    """Resize position embeddings [num_patches, d] from one grid to another."""
    maps = embeddings.T.reshape(1, -1, *source_grid)
    return interpolate(maps, target_grid, mode="bicubic", antialias=True)[0].flatten(1).T


@pytest.mark.parametrize("prefix", ["", "model.backbone."])
@pytest.mark.parametrize(
    ("backbone", "key", "shape"),
    [
        ("test_resnet", "NL_2.0.g.weight", (1, 48, 1, 1)),
        ("test_resnet", "layer3.1.bn1.running_mean", (48,)),
        ("test_vit", "blocks.0.ls1.gamma", (64,)),
        ("test_vit", "blocks.0.attn.qkv.lora_A", (4, 64)),
        ("test_vit", "norm_pre.weight", (64,)),
        ("test_vit", "dist_token", (1, 1, 64)),
        ("test_vit", "sie_embed", (6, 1, 64)),
    ],
)
def test_extra_backbone_tensor_raises(backbone, key, shape, prefix, save):
    state = timm.create_model(backbone).state_dict() | {key: torch.ones(shape)}
    with pytest.raises(score.ScoreError, match=f"1 tensors that backbone={backbone} lacks, such as {key}"):
        Encoder(backbone, 32, 32, save(add_prefix(prefix, state)))


def test_deeper_network_raises(save):
    with pytest.raises(score.ScoreError, match=r"backbone=resnet18 lacks, such as layer1\.2\.conv1\.weight"):
        Encoder("resnet18", 32, 32, save(timm.create_model("resnet34").state_dict()))


def test_saved_encoder_with_an_added_parameter_raises(save):
    encoder = Encoder("tiny", 16, 8)
    encoder.prompt = torch.nn.Parameter(torch.ones(16))
    with pytest.raises(score.ScoreError, match="such as prompt"):
        Encoder("tiny", 16, 8, save(encoder))


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_efficientnet"])
def test_heads_necks_and_optimizer_state_are_ignored(backbone, save):
    network = timm.create_model(backbone)
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.randn(2, 3, 32, 32)).sum().backward()
    optimizer.step()
    contents = {**network.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
    for name in ("bottleneck", "heads.bottleneck.0", "feat_bn", "bn"):
        contents |= add_prefix(f"{name}.", torch.nn.BatchNorm1d(8).state_dict())
    contents |= {"arcface.weight": torch.ones(5, 8), "pixel_mean": torch.ones(1, 3, 1, 1), "best": torch.tensor(0.5)}
    loaded_state = Encoder(backbone, 32, 32, save(contents)).backbone.net.state_dict()
    for name, parameter in network.named_parameters():
        assert name not in loaded_state or torch.equal(loaded_state[name], parameter)


@dataclasses.dataclass
class TrainingConfig:
    lr: float = 0.1

    def __setstate__(self, state):
        raise AssertionError("Reading a checkpoint must not call the code of its classes.")


class ConfigDict(dict):
    pass


def test_metadata_beside_the_weights_is_ignored(save):
    state = Encoder("tiny", 16, 8).backbone.state_dict()
    metadata = [
        argparse.Namespace(lr=0.1, sizes=range(3)),
        types.SimpleNamespace(date=datetime.datetime(2024, 1, 2)),
        collections.defaultdict(list, loss=[np.float16(1), np.arange(3), np.str_("a")]),
        [TrainingConfig(), ConfigDict(lr=0.1), Path("logs"), torch.__version__],
    ]
    path = save({"state_dict": state, "metadata": metadata})
    assert_bitwise_equal(Encoder("tiny", 16, 8, path).backbone.state_dict(), state)


def test_pickled_function_call_and_pickled_model_raise(save, capsys):
    class PrintsWhenUnpickled:
        def __reduce__(self):
            return print, ("executed",)

    network = Encoder("tiny", 16, 8).backbone
    with pytest.raises(score.ScoreError, match="GLOBAL print was not an allowed global"):
        Encoder("tiny", 16, 8, save({"state_dict": network.state_dict(), "hook": PrintsWhenUnpickled()}))
    assert "executed" not in capsys.readouterr().out
    with pytest.raises(score.ScoreError, match="has no state dict"):
        Encoder("tiny", 16, 8, save(network))


def test_read_error_without_a_message_is_named_by_its_type(save, monkeypatch):
    monkeypatch.setattr(torch, "load", Mock(side_effect=EOFError()))
    with pytest.raises(score.ScoreError, match=r"Could not read weights=.*checkpoint\.pth: EOFError"):
        Encoder("tiny", 16, 8, save({}))


@pytest.mark.parametrize(("backbone", "patch_size"), [("test_vit", 16), ("eva02_tiny_patch14_224", 14)])
@pytest.mark.parametrize(
    ("source_grid", "target_grid"), [((4, 2), (6, 2)), ((4, 2), (2, 4)), ((8, 2), (4, 4)), ((4, 1), (3, 3))]
)
def test_position_embedding_is_resized_from_the_recorded_grid(backbone, patch_size, source_grid, target_grid, save):
    source = Encoder(backbone, *(patch_size * side for side in source_grid))
    actual = Encoder(backbone, *(patch_size * side for side in target_grid), save(source)).backbone.net.pos_embed[0]
    embeddings = source.backbone.net.pos_embed[0]
    assert_bitwise_equal(actual, torch.cat([embeddings[:1], resize(embeddings[1:], source_grid, target_grid)]))


def test_position_embedding_is_resized_from_the_size_in_timms_arguments(save):
    state = timm.create_model("test_vit", img_size=(64, 16)).state_dict()
    path = save({"state_dict": state, "args": argparse.Namespace(model_kwargs={"img_size": (64, 16)})})
    actual = Encoder("test_vit", 32, 32, path).backbone.net.pos_embed[0, 1:]
    assert_bitwise_equal(actual, resize(state["pos_embed"][0, 1:], (4, 1), (2, 2)))


def create_vit_state(grid, is_trained):
    """Return the state dict of a ViT. If `is_trained`, its position embedding is smooth, as trained ones are."""
    state = timm.create_model("test_vit", img_size=(16 * grid[0], 16 * grid[1])).state_dict()
    if is_trained:
        state["pos_embed"][0, 1:] = resize(torch.randn(9, 64), (3, 3), grid)
    return state


@pytest.mark.parametrize(
    ("source_grid", "target_grid", "is_trained"),
    [((8, 4), (8, 4), False), ((8, 4), (8, 4), True), ((10, 10), (4, 2), False), ((6, 6), (4, 2), True)],
)
def test_unrecorded_grid_loads_if_it_is_unambiguous(source_grid, target_grid, is_trained, save):
    state = create_vit_state(source_grid, is_trained)
    actual = Encoder("test_vit", 16 * target_grid[0], 16 * target_grid[1], save(state)).backbone.net.pos_embed
    torch.testing.assert_close(actual[0, 1:], resize(state["pos_embed"][0, 1:], source_grid, target_grid))


@pytest.mark.parametrize(
    ("source_grid", "target_grid", "is_trained"),
    [
        ((4, 2), (6, 2), False),
        ((8, 2), (4, 2), False),  # a square number of patches
        ((20, 5), (20, 5), False),  # as many patches as in pretraining
        ((20, 5), (4, 2), True),
        ((8, 4), (4, 8), True),  # as many patches as in the backbone
        ((12, 3), (6, 6), True),
    ],
)
def test_unrecorded_grid_raises_if_it_is_ambiguous(source_grid, target_grid, is_trained, save):
    with pytest.raises(score.ScoreError, match="does not record its grid"):
        Encoder("test_vit", 16 * target_grid[0], 16 * target_grid[1], save(create_vit_state(source_grid, is_trained)))


def test_relative_position_table_is_resized_from_the_recorded_window(save):
    source = Encoder("swin_tiny_patch4_window7_224", 64, 32)
    target = Encoder("swin_tiny_patch4_window7_224", 32, 64, save(source))
    source_table, actual = (
        encoder.backbone.net.layers[2].blocks[0].attn.relative_position_bias_table for encoder in (source, target)
    )
    assert_bitwise_equal(actual, resize(source_table, (7, 3), (3, 7)))


def test_transposed_size_raises_if_a_tensor_cannot_be_resized(save):
    with pytest.raises(score.ScoreError, match=r"saved at height=32 width=16, and its tensor .* cannot be resized"):
        Encoder("gmlp_ti16_224", 16, 32, save(Encoder("gmlp_ti16_224", 32, 16)))


def convert_to_clip_keys(state):
    """Translate the state dict of a timm ViT to the keys of OpenAI's CLIP."""
    converted = {"class_embedding": state.pop("cls_token")[0, 0], "positional_embedding": state.pop("pos_embed")[0]}
    replacements = {"patch_embed.proj": "conv1", "norm_pre": "ln_pre", "norm.": "ln_post.", "norm": "ln_"}
    replacements |= {"blocks": "transformer.resblocks", "qkv.": "in_proj_", "attn.proj": "attn.out_proj"}
    for name, tensor in state.items():
        for old_text, new_text in (replacements | {"fc1": "c_fc", "fc2": "c_proj"}).items():
            name = name.replace(old_text, new_text)
        converted[name] = tensor
    return converted | {"proj": torch.ones(state["norm.weight"].shape[0], 8)}


def test_clip_reid_checkpoint_loads_with_its_activation_and_normalization(save):
    backbone = "vit_xsmall_patch16_clip_224"
    state = Encoder(backbone, 64, 32).backbone.net.state_dict()
    clip_state = convert_to_clip_keys(dict(state))
    contents = add_prefix("image_encoder.", clip_state) | {
        "bottleneck_proj.weight": torch.ones(8),
        "prompt_learner.cls_ctx": torch.ones(5, 4, 8),
        "text_encoder.positional_embedding": torch.ones(77, 8),
    }
    encoder = Encoder(backbone, 64, 32, save(add_prefix("module.", contents)))
    assert_bitwise_equal(encoder.backbone.net.state_dict(), state)
    assert isinstance(encoder.backbone.net.blocks[0].mlp.act, QuickGELU)
    assert encoder.statistics == ((0.5,) * 3,) * 2
    assert Encoder(backbone, 64, 32, save(add_prefix("visual.", clip_state))).backbone_options == []
    with pytest.raises(score.ScoreError, match="such as cv_embed"):
        Encoder(backbone, 64, 32, save(contents | {"cv_embed": torch.ones(6, 256)}))
