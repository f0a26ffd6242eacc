"""Each backbone gets its own optimizer settings, normalization and weights, or raises before training."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import VIT_SETTINGS, assert_bitwise_equal, interrupt_after_each_epoch, load_weights
from safetensors.torch import load_file, save_file

import score
from score.config import Settings, load_profile, resolve_settings
from score.export import export_onnx
from score.methods.least_squares import compute_input_moments
from score.methods.loader import load_method
from score.methods.registry import METHODS
from score.model import Encoder, normalize_images
from score.optimizers import build_encoder_groups, build_optimizer, freeze_early_blocks
from score.runtime import Runtime

RESNET_SETTINGS = {"backbone": "test_resnet", "height": 32, "width": 32, "epochs": 0}
EVA02 = "eva02_tiny_patch14_224"
SWIN = "swin_tiny_patch4_window7_224"
LORA = f"{Path(__file__).parents[1]}/examples/lora.py:LoRA"
CPU_RUNTIME = Runtime.from_settings("cpu", "float32")


def test_resnet50_output_shape_and_batch_norm_folding():
    torch.manual_seed(0)
    encoder, images = Encoder("resnet50.tv_in1k", 256, 128), torch.randn(2, 3, 256, 128)
    for layer in encoder.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.2, 0.6)
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 2)
    with torch.no_grad():
        expected, folded_encoder = encoder.eval()(images), encoder.copy_for_inference()
    assert expected.maps.shape == (2, 2048, 16, 8)
    assert expected.maps.min() == 0
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded_encoder.modules())
    torch.testing.assert_close(folded_encoder(images).unit, expected.unit, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_default_optimizer_depends_on_the_backbone_and_not_the_profile(method):
    method_class = load_method(method).method_class
    assert resolve_settings(load_profile("paper"), {"backbone": "test_vit"}, method_class)[0].optimizer == "adamw"
    settings, _ = resolve_settings(load_profile("photo-vit"), {"backbone": "resnet18"}, method_class)
    assert (settings.optimizer, settings.lr) == ("sgd", 0.015)


@pytest.mark.parametrize(
    ("method", "overrides", "expected_lr"),
    [
        ("score-plus", {}, 1e-4),
        ("joint-plus", {}, 1e-4),
        ("score", {}, 2e-4),
        ("score-plus", {"recipe": "shared"}, 2e-4),
        ("score-plus", {"lr": 3e-4}, 3e-4),
    ],
)
def test_transformer_recipe_overrides_optimizer_defaults_but_not_user_settings(method, overrides, expected_lr):
    settings, _ = resolve_settings(load_profile("photo-vit"), overrides, load_method(method).method_class)
    assert settings.lr == expected_lr


def test_layer_wise_lr_decay_and_weight_decay_on_matrices_only():
    settings, _ = resolve_settings(load_profile("smoke"), VIT_SETTINGS, score.Method)
    encoder, head = Encoder("test_vit", 32, 16), torch.nn.Parameter(torch.ones(2, 2))
    groups = build_optimizer(encoder, [{"params": [head]}], settings, CPU_RUNTIME).param_groups
    lr_and_decay = {
        parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]
    }
    net = encoder.backbone.net
    assert lr_and_decay[net.norm.weight] == (2e-4, 0)
    assert lr_and_decay[net.blocks[-2].attn.qkv.weight] == pytest.approx((2e-4 * 0.85, 0.05))
    assert lr_and_decay[net.pos_embed] == pytest.approx((2e-4 * 0.85 ** len(net.blocks), 0))
    assert lr_and_decay[head] == (1e-3, 0)


def test_trained_blocks_freezes_the_earlier_blocks(train, stream):
    initial = load_weights(train("sft", stream[:1], **VIT_SETTINGS, epochs=0).directory)
    trained = load_weights(train("sft", stream[:1], **VIT_SETTINGS, trained_blocks=2).directory)
    updated = {".".join(name.split(".")[2:4]) for name in initial if not torch.equal(initial[name], trained[name])}
    assert updated == {"blocks.4", "blocks.5", "norm.weight", "norm.bias"}


@pytest.mark.parametrize("pooling", ["token", "mean"])
def test_reloaded_encoder_uses_the_backbones_normalization(pooling, train, stream, tmp_path):
    run = train("score", stream[:2], **VIT_SETTINGS, pooling=pooling)
    images = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, 3, 32, 16), dtype=np.uint8))
    embedder = score.load_encoder(run.directory, "cpu", "float32")
    net = embedder.encoder.backbone.net
    assert net.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)
    tokens = net.forward_features(images / 127.5 - 1)
    expected = tokens[:, 0] if pooling == "token" else tokens[:, 1:].mean(1)
    torch.testing.assert_close(embedder.embed_decoded(images, pooled=True), expected, atol=1e-5, rtol=1e-4)


def test_encoder_config_without_normalization_defaults_to_imagenet():
    encoder = Encoder.from_config({"backbone": "test_vit", "height": 32, "width": 16})
    images = torch.rand(1, 3, 32, 16)
    assert torch.equal(encoder(normalize_images(images)).maps, encoder.backbone(normalize_images(images)))


@pytest.mark.parametrize(
    ("backbone", "size", "message"),
    [
        ("xcit_nano_12_p16_224", (100, 50), "nearest size found to work is height=96 width=48"),
        ("test_vit", (16, 8), "nearest size found to work is height=16 width=16"),
    ],
)
def test_unsupported_input_size_raises_and_suggests_a_valid_one(backbone, size, message, train):
    with pytest.raises(score.ScoreError, match=message):
        train(backbone=backbone, weights="none", height=size[0], width=size[1])


@pytest.mark.parametrize(("width", "expected_dtype"), [(8, torch.float32), (64, torch.bfloat16)])
def test_strided_convolution_of_width_one_disables_bfloat16_on_cpu(width, expected_dtype):
    for name in ("tiny", "resnet18"):
        encoder = Encoder(name, 16, width).configure_device(CPU_RUNTIME.device, torch.bfloat16, CPU_RUNTIME.layout)
        assert encoder.precision == expected_dtype


@pytest.mark.parametrize(
    "wrap_state",
    [
        lambda state: state,
        lambda state: {"model": {f"backbone.{name}": value for name, value in state.items()}},
        lambda state: {
            "state_dict": {f"module.{name}": value for name, value in state.items()},
            "rank1": np.float32(0.9),
            "epoch": 3,
        },
    ],
)
def test_weights_load_from_wrapped_checkpoints_and_from_a_saved_encoder(wrap_state, train, stream, tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    weights_path = tmp_path / "start.pth.tar"
    torch.save(wrap_state(state), weights_path)
    for _ in range(2):  # the second iteration loads the encoder that the first one saved
        run = train("sft", stream[:1], **RESNET_SETTINGS, weights=weights_path)
        weights_path = run.directory / "encoder.safetensors"
        for name, value in load_file(weights_path).items():
            assert torch.equal(value, state[name.removeprefix("backbone.net.")])


@pytest.mark.parametrize(
    ("edit_state", "message"),
    [
        (lambda state: {"x": torch.ones(1)}, "does not fit"),
        (lambda state: {name: value for name, value in state.items() if name != "bn1.bias"}, "such as bn1.bias"),
        (
            lambda state: {f"{prefix}.{name}": value.clone() for name, value in state.items() for prefix in "ab"},
            "more than one",
        ),
    ],
)
def test_mismatched_weights_raise(edit_state, message, train, tmp_path):
    save_file(edit_state(timm.create_model("test_resnet").state_dict()), tmp_path / "start.safetensors")
    with pytest.raises(score.ScoreError, match=message):
        train(**RESNET_SETTINGS, weights=tmp_path / "start.safetensors")


def test_transformer_weights_load_at_another_input_size(train, stream, tmp_path):
    state = timm.create_model("test_vit").state_dict()
    save_file(state, tmp_path / "vit.safetensors")
    run = train("sft", stream[:1], **VIT_SETTINGS | {"weights": tmp_path / "vit.safetensors"}, epochs=0)
    assert torch.equal(load_weights(run.directory)["backbone.net.cls_token"], state["cls_token"])


def test_zero_epochs_evaluates_the_initial_encoder(train):
    run = train("score-plus", epochs=0)
    assert run.results.mAP.tolist() == train("sft", epochs=0, lr=1).results.mAP.tolist()
    assert run.results.stage.tolist() == [1] * 4
    assert run.losses.empty
    assert "without training" in repr(run)


def test_fused_attention_is_off_only_in_cpu_training_and_the_inference_copy_is_bitwise_equal():
    torch.manual_seed(0)
    encoder = Encoder("test_vit", 32, 16).configure_device(torch.device("cpu"), torch.bfloat16, torch.channels_last)
    images, attention = torch.randn(4, 3, 32, 16), encoder.backbone.net.blocks[0].attn
    train_features = encoder.train()(images).unit
    assert not attention.fused_attn
    inference_features = encoder.copy_for_inference()(images).unit
    assert torch.equal(inference_features, encoder.eval()(images).unit)
    assert attention.fused_attn
    torch.testing.assert_close(train_features, inference_features, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("backbone", "size", "last_block"),
    [
        ("test_convnext", (32, 32), "stages.3.blocks.1."),  # an unused norm in the head
        ("test_vit3", (32, 32), "blocks.8."),  # unused attention pooling, as in SigLIP
        ("test_vit2", (32, 32), "blocks.7."),  # a final norm after pooling, as in EVA02
        ("mobilenetv3_small_050", (32, 32), "blocks.5.0."),  # an unused convolution in the head
        ("xcit_nano_12_p16_224", (32, 32), "blocks.11."),  # blocks that update only the class token
        ("pvt_v2_b0", (64, 32), "stages.3.blocks.1."),  # timm groups its parameters by stage
        ("densenet121", (32, 32), "features.denseblock4.denselayer16."),  # timm gives its final norm a group
    ],
)
def test_trained_blocks_counts_blocks_that_the_forward_pass_uses(backbone, size, last_block):
    torch.manual_seed(0)
    encoder = Encoder(backbone, *size)
    freeze_early_blocks(encoder, 1)
    encoder(torch.randn(2, 3, *size)).unit[:, 0].sum().backward()
    weights = {name: weight for name, weight in encoder.backbone.net.named_parameters() if weight.ndim > 1}
    updated = {name for name, weight in weights.items() if weight.grad is not None and weight.grad.any()}
    assert updated == {name for name in weights if name.startswith(last_block)} != set()


@pytest.mark.parametrize("trainable_module", [None, "attn_pool"])
def test_adapt_that_freezes_every_used_parameter_raises(trainable_module, train):
    class Frozen(score.Method):
        def adapt(self, encoder):
            encoder.requires_grad_(False)
            if trainable_module:
                encoder.backbone.net.get_submodule(trainable_module).requires_grad_(True)

    with pytest.raises(score.ScoreError, match=r"After Frozen\.adapt, .* depend on no trainable parameter"):
        train(Frozen, **VIT_SETTINGS | {"backbone": "test_vit3"})


def test_token_pooling_without_a_class_token_raises_except_for_a_saved_encoder():
    with pytest.raises(score.ScoreError, match="backbone=test_vit2 has no class token"):
        Encoder("test_vit2", 32, 16, pooling="token")
    encoder = Encoder.from_config({"backbone": "test_vit2", "height": 32, "width": 16, "pooling": "token"}).eval()
    images = torch.randn(2, 3, 32, 16)
    assert_bitwise_equal(encoder(images).pooled, encoder.backbone.net.forward_features(images)[:, 0])


def test_fc_norm_is_applied_as_in_timm_only_if_the_config_records_it():
    torch.manual_seed(0)
    network, images = timm.create_model(EVA02, img_size=(28, 14), num_classes=0).eval(), torch.randn(2, 3, 28, 14)
    for name, parameter in network.named_parameters():
        if name.endswith(("q_bias", "fc_norm.weight")):
            parameter.data.normal_()
    config = Encoder(EVA02, 28, 14, pooling="mean").get_config()
    del config["statistics"]
    encoder = Encoder.from_config(config)
    encoder.backbone.net.load_state_dict(network.state_dict())
    torch.testing.assert_close(encoder.copy_for_inference()(images).pooled, network(images))

    del config["backbone_options"]
    older_encoder = Encoder.from_config(config).load_weights(encoder.state_dict()).eval()
    torch.testing.assert_close(older_encoder(images).pooled, network.forward_features(images)[:, 1:].mean(1))
    assert "backbone_options" not in older_encoder.get_config()


def test_fc_norm_is_trained_reloaded_and_exported(train, stream, tmp_path):
    run = train("sft", stream[:2], **VIT_SETTINGS | {"backbone": "test_vit2"})
    assert load_weights(run.directory)["backbone.net.fc_norm.bias"].any()
    assert score.load_encoder(run).encoder.backbone_options == ["fc_norm"]
    assert export_onnx(run.directory, tmp_path / "model.onnx") < 1e-4


@pytest.mark.parametrize(("tag", "activation"), [("openai", "QuickGELU"), ("laion2b", "GELU")])
def test_clip_activation_follows_the_pretrained_tag(tag, activation):
    with torch.device("meta"):
        encoder = Encoder(f"vit_base_patch32_clip_224.{tag}", 32, 32)
        config = encoder.get_config()
        for network in (encoder.backbone.net, Encoder.from_config(config).backbone.net):
            assert {type(block.mlp.act).__name__ for block in network.blocks} == {activation}
        older_encoder = Encoder.from_config(config | {"backbone_options": []})
    assert type(older_encoder.backbone.net.blocks[0].mlp.act).__name__ == "GELU"


@pytest.mark.parametrize(
    ("backbone", "pattern"), [(SWIN, "relative_position_bias_table"), ("swinv2_tiny_window8_256", "cpb_mlp")]
)
def test_adamw_follows_timms_no_weight_decay(backbone, pattern):
    with torch.device("meta"):
        encoder = Encoder(backbone, 256, 256)
    groups = build_encoder_groups(encoder, Settings(optimizer="adamw", weight_decay=0.05))
    decays = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    assert {decays[parameter] for name, parameter in encoder.named_parameters() if pattern in name} == {0}
    assert {decays[parameter] for name, parameter in encoder.named_parameters() if "qkv.weight" in name} == {0.05}


def test_least_squares_fusion_has_the_input_moments_of_evas_qkv_layers():
    torch.manual_seed(0)
    encoder, images = Encoder(EVA02, 28, 14), torch.randint(256, (2, 3, 28, 14), dtype=torch.uint8)
    moments, outputs = compute_input_moments(encoder, images), []
    encoder.backbone.net.blocks[3].norm1.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    encoder.eval()(normalize_images(images))
    vectors = outputs[0].flatten(0, 1)
    torch.testing.assert_close(moments["backbone.net.blocks.3.attn.qkv.weight"], vectors.T @ vectors / len(vectors))


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [("resnet18.tv_in1", "resnet18.tv_in1k"), ("vit_small_patch14_dinov2.lvd142", "vit_small_patch14_dinov2.lvd142m")],
)
def test_unknown_pretrained_tag_raises_and_suggests_the_closest(backbone, expected, train):
    with pytest.raises(score.ScoreError, match=f"unknown pretrained tag .* Did you mean '{expected}'"):
        train(backbone=backbone, height=28, width=14)


@pytest.mark.parametrize(("backbone", "side"), [(SWIN, 32), (EVA02, 28)])
def test_lora_example_adapts_every_qkv_layer(backbone, side):
    encoder = Encoder(backbone, side, side).adapt(load_method(LORA).method_class().adapt)
    encoder(torch.randn(2, 3, side, side)).unit[:, 0].sum().backward()
    gradients = [parameter.grad for name, parameter in encoder.named_parameters() if name.endswith("qkv.up")]
    assert [bool(gradient.any()) for gradient in gradients] == [True] * 12


def test_lora_example_raises_without_a_qkv_layer(train):
    with pytest.raises(score.ScoreError, match="backbone=tiny has no linear qkv layer"):
        train(LORA)


class MergingLinear(torch.nn.Module):
    """A low-rank update that is added to the weight on `eval()` and subtracted on `train()`, as in loralib."""

    def __init__(self, base, merge_weights):
        super().__init__()
        self.base, self.merge_weights, self.is_merged = base, merge_weights, False
        self.dropout = torch.nn.Dropout(0.1)
        self.down = torch.nn.Parameter(torch.randn(2, base.in_features))
        self.up = torch.nn.Parameter(torch.zeros(base.out_features, 2))

    def train(self, mode=True):
        if self.merge_weights and self.is_merged == mode:
            self.base.weight.data += (-1 if mode else 1) * (self.up @ self.down)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return self.base(inputs) + (0 if self.is_merged else self.dropout(inputs) @ self.down.T @ self.up.T)


class MergingLoRA(score.Method):
    merge_weights: bool = True
    fusion = 0.5

    def adapt(self, encoder):
        encoder.requires_grad_(False)
        for block in encoder.backbone.net.blocks:
            block.attn.qkv = MergingLinear(block.attn.qkv, self.merge_weights)

    def losses(self, batch):
        drift = (batch.new[0].unit - batch.old[0].unit).square().sum() if batch.old else 0 * batch.new[0].unit.sum()
        return {"base": self.base_loss(batch), "drift": drift}

    def after_epoch(self, stage, epoch):
        stage.encoder.eval()


def test_adapter_that_merges_on_eval_gives_the_same_model_as_one_that_does_not(train, stream, monkeypatch):
    settings = VIT_SETTINGS | {"lr": 0.01, "epochs": 2}
    expected = train(MergingLoRA, stream[:2], merge_weights=False, **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_each_epoch(patch)
        train(MergingLoRA, stream[:2], **settings)
    actual = train(MergingLoRA, stream[:2], **settings)
    assert load_weights(actual.directory)["backbone.net.blocks.0.attn.qkv.up"].any()
    assert_bitwise_equal(load_weights(actual.directory), load_weights(expected.directory))
    image_path = stream[0] / "images/0_0.bmp"
    assert np.array_equal(*(score.load_encoder(run).embed(image_path) for run in (actual, expected)))
