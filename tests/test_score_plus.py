"""Each component of score-plus, in isolation and in the trainer."""

import math

import numpy as np
import pytest
import torch
from helpers import VIT_SETTINGS, assert_bitwise_equal, edit_file, load_weights

import score
from score.config.profiles import load_profile, read_builtin_profiles, resolve_settings
from score.data.color_transforms import jitter_exposure
from score.data.sampler import select_evenly
from score.errors import ScoreError
from score.losses import structural_retention
from score.methods.least_squares import compute_input_moments, fuse_layer
from score.methods.loader import load_method
from score.methods.score_plus import ScorePlus, add_patch_dropout, compute_whitening
from score.model import Encoder, fuse, normalize_images


def load_without_projection(directory, name="encoder"):
    return {key: value for key, value in load_weights(directory, name).items() if key != "projection"}


def test_whitening_gives_zero_mean_and_isotropic_covariance():
    samples = torch.randn(500, 4, dtype=torch.float64) @ torch.randn(4, 4, dtype=torch.float64) + 3
    projection = compute_whitening(samples.mean(0), samples.T.cov(), 1e-12)
    whitened = samples @ projection[:-1] + projection[-1]
    torch.testing.assert_close(whitened.mean(0), torch.zeros(4, dtype=torch.float64))
    torch.testing.assert_close(whitened.T.cov() / whitened.var(0)[0], torch.eye(4, dtype=torch.float64))


def test_exposure_jitter_has_the_given_standard_deviation():
    images, rng = torch.full((4000, 3, 1, 2), 50, dtype=torch.uint8), np.random.default_rng(0)
    log_gain = (jitter_exposure(images, 0.2, rng) / 50).log()
    assert torch.equal(log_gain[..., 0], log_gain[..., 1])
    assert log_gain.std().item() == pytest.approx(math.hypot(0.2, 0.05), rel=0.05)
    assert (log_gain[:, 0] - log_gain[:, 1]).std().item() == pytest.approx(math.hypot(0.05, 0.05), rel=0.05)
    assert torch.equal(jitter_exposure(images, 0, rng), images.float())
    assert jitter_exposure(images, 2, rng).max() == 255


def test_eq_11_is_disabled_by_default(train):
    assert set(train("score-plus").losses.term) == {"base", "contrast"}
    assert set(train("score-plus", retention=1).losses.term) == {"base", "contrast", "structure"}


def test_eq_11_targets_are_the_previous_encoders_features_without_replay_samples(train, stream):
    class WithReplay(ScorePlus):
        def begin(self, stage):
            super().begin(stage)
            self.replay_samples = stage.images[:2], stage.labels[:2]
            self.expected_targets = stage.embed()

        def extra_images(self, rng):
            return self.replay_samples

        def losses(self, batch):
            terms = super().losses(batch)
            assert not batch.old
            if "structure" in terms:
                expected = structural_retention(self.expected_targets[batch.rows[:-2]], batch.new[0].unit[:-2], 0.1)
                torch.testing.assert_close(terms["structure"], 2 * expected)
            return terms

    run = train(WithReplay, stream[:2], retention=2)
    assert ["structure" in stage["losses"][0] for stage in run.record["stages"]] == [False, True]
    assert "old_features" not in load_weights(run.directory, "state")


def test_whitening_does_not_affect_training(train):
    whitened = load_weights(train("score-plus", shrinkage=1).directory)
    unwhitened = load_weights(train("score-plus", shrinkage=0).directory)
    del whitened["projection"]
    assert_bitwise_equal(whitened, unwhitened)


def test_run_with_a_removed_setting_opens_and_continues_without_it(train, stream, tmp_path, capsys):
    train("score-plus", stream[:1], out=tmp_path / "run")
    edit_file(tmp_path / "run/run.json", '"head_rate":', '"recolouring": 0.4, "head_rate":')
    assert score.load_run(tmp_path / "run").settings["recolouring"] == 0.4
    continued = train("score-plus", stream[1:2], after=tmp_path / "run", store=tmp_path / "store")
    assert "recolouring=0.4, which is no longer a setting of score-plus" in "".join(capsys.readouterr())
    assert_bitwise_equal(load_weights(continued.directory), load_weights(train("score-plus", stream[:2]).directory))
    with pytest.raises(ScoreError, match="recolouring"):
        train("score-plus", recolouring=0.4)


def test_adapted_encoder_with_a_removed_setting_loads(train, stream):
    class Adapted(ScorePlus):
        def adapt(self, encoder):
            encoder.pool = torch.nn.Sequential(encoder.pool, torch.nn.Linear(encoder.dim, 8))

    earlier_class = type("Adapted", (Adapted,), {"__annotations__": {"recolouring": float}, "recolouring": 0.4})
    assert earlier_class.migrate_settings({"recolouring": 0.1}) == {"recolouring": 0.1}
    path = train(earlier_class, stream[:1]).directory / "encoder.safetensors"
    image_path = score.load_dataset(stream[0]).path[0]
    expected = score.load_encoder(path, method=earlier_class).embed(image_path)
    np.testing.assert_array_equal(score.load_encoder(path, method=Adapted).embed(image_path), expected)


def test_least_squares_fusion_keeps_each_layers_outputs_on_its_own_inputs():
    old, new = torch.tensor([[1.0, 2, 3]]), torch.tensor([[5.0, 6, 7]])
    rotation = torch.linalg.qr(torch.randn(3, 3, generator=torch.Generator().manual_seed(0))).Q
    old_moments, new_moments = (
        rotation.T @ torch.tensor(eigenvalues).diag() @ rotation for eigenvalues in ([1.0, 0, 1], [0.0, 1, 1])
    )
    fused = fuse_layer(new @ rotation, old @ rotation, new_moments, old_moments, 0.5) @ rotation.T
    assert fused[0].tolist() == pytest.approx([1, 6, 5], abs=0.05)
    fused_with_equal_moments = fuse_layer(new, old, new_moments, new_moments, 0.25)
    torch.testing.assert_close(fused_with_equal_moments, new.lerp(old, 0.25), rtol=1e-4, atol=1e-4)


def test_input_moments_are_computed_in_float32_under_bfloat16():
    torch.manual_seed(0)
    encoder = Encoder("test_vit", 32, 16)
    encoder = encoder.configure_device(torch.device("cpu"), torch.bfloat16, torch.contiguous_format).eval()
    images, layer_inputs = torch.randint(256, (40, 3, 32, 16), dtype=torch.uint8), []
    moments = compute_input_moments(encoder, images)["backbone.net.blocks.0.attn.qkv.weight"]
    encoder.backbone.net.blocks[0].attn.qkv.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0]))
    for batch in images.split(32):
        encoder(normalize_images(batch))
    tokens = torch.cat(layer_inputs).detach().flatten(0, 1).float()
    torch.testing.assert_close(moments, tokens.T @ tokens / len(tokens))


def test_transformer_linear_layers_are_fused_with_accumulated_moments(train):
    run, name = train("score-plus", **VIT_SETTINGS), "backbone.net.blocks.0.mlp.fc2.weight"
    _, second, third = run.stages
    previous_moments, total_moments = (
        load_without_projection(stage, "state")["inputs/" + name.replace(".", "/")] for stage in (second, third)
    )
    new = load_without_projection(third, "unfused")
    old = load_without_projection(second)
    fused = load_without_projection(third)
    expected = fuse_layer(new[name], old[name], total_moments - previous_moments, 0.5 * previous_moments, 0.5)
    torch.testing.assert_close(fused[name] - old[name], expected - old[name], rtol=1e-2, atol=1e-7)
    averaged = fuse(new, old)
    matrix_keys = {key for key, value in fused.items() if value.ndim == 2}
    assert {key for key in fused if not torch.equal(fused[key], averaged[key])} == matrix_keys


def test_zero_memory_fuses_a_transformer_by_eq_13(train, stream):
    first, second = train("score-plus", stream[:2], **VIT_SETTINGS, memory=0).stages
    expected = fuse(load_without_projection(second, "unfused"), load_without_projection(first))
    assert_bitwise_equal(load_without_projection(second), expected)


def test_small_stage_gets_fewer_steps_and_a_lower_fusion_weight(train, make_dataset, stream, tmp_path):
    large_dataset = make_dataset(tmp_path / "large", seed=7, num_identities=28, num_train_identities=24)
    run = train("score-plus", [large_dataset, stream[0]], small=1, pace=4)  # 6 identities after 24
    assert [stage["steps"] for stage in run.record["stages"]] == [16, 2]
    first, second = run.stages
    expected = fuse(load_without_projection(second, "unfused"), load_without_projection(first), 0.8)
    torch.testing.assert_close(load_without_projection(second), expected)
    assert load_without_projection(second, "state")["people"] == 15


def test_patch_dropout_applies_in_training_but_not_in_inference():
    encoder, images = Encoder("test_vit", 64, 32), torch.randn(3, 3, 64, 32)  # 8 patches
    expected = encoder.copy_for_inference()(images).unit
    add_patch_dropout(encoder, 0.25)
    assert encoder(images).maps.shape[2] == 6
    assert torch.equal(encoder.copy_for_inference()(images).unit, expected)


def test_patch_dropout_changes_training_and_is_seeded(train, stream, tmp_path):
    without_dropout = train("score-plus", stream[:2], **VIT_SETTINGS)
    first, repeated = (
        train("score-plus", stream[:2], **VIT_SETTINGS, dropping=0.5, store=tmp_path / name) for name in "ab"
    )
    assert_bitwise_equal(load_without_projection(first.directory), load_without_projection(repeated.directory))
    assert first.record["stages"][0]["losses"] != without_dropout.record["stages"][0]["losses"]


def test_patch_dropout_raises_for_a_backbone_without_patches(train):
    with pytest.raises(ScoreError, match=r"needs a plain ViT, which tiny is not\. Set dropping=0"):
        train("score-plus", dropping=0.3)


def test_joint_plus_trains_one_stage_with_the_score_plus_recipe(train, stream):
    run = train("joint-plus", pace=2)
    (stage,) = run.record["stages"]
    assert stage["steps"] == len(stream) * train("score-plus", pace=2).record["stages"][0]["steps"]
    assert "contrast" in stage["losses"][0]
    assert "projection" in load_weights(run.directory)
    with pytest.raises(ScoreError, match="memory does nothing in joint training"):
        train("joint-plus", memory=1)


@pytest.mark.parametrize("profile", read_builtin_profiles())
def test_joint_plus_inherits_the_score_plus_recipe_of_each_profile(profile):
    settings, options = resolve_settings(load_profile(profile), {}, load_method("score-plus").method_class)
    joint_settings, joint_options = resolve_settings(load_profile(profile), {}, load_method("joint-plus").method_class)
    assert joint_settings == settings
    assert joint_options | {name: options[name] for name in ("memory", "retention")} == options


def test_even_selection_spans_the_images_of_each_identity():
    identity_ids = np.array([1, 0, 0, 0, 0, 1, 0, 0, 0, 2])
    assert select_evenly(identity_ids, 3).tolist() == [1, 4, 8, 0, 5, 9]


def test_statistics_images_limits_the_passes_before_and_after_training(train, stream):
    image_counts = []

    class Counted(ScorePlus):
        def end(self, stage):
            features = stage.subsample(2).embed()
            super().end(stage)
            torch.testing.assert_close(self.mean, features.mean(0))
            image_counts.append((len(features), stage.people, "first_features" in vars(stage)))

    train(Counted, stream[:1], statistics_images=2)
    assert image_counts == [(12, 6, False)]


def test_first_features_are_those_before_training_when_first_read_after_it(train, stream):
    class LateReader(ScorePlus):
        def begin(self, stage):
            self.register_buffer("expected", stage.embed())
            super().begin(stage)

        def end(self, stage):
            self.register_buffer("actual", stage.first_features)
            self.register_buffer("trained", stage.embed())

    state = load_weights(train(LateReader, stream[:1], statistics_images=2).directory, "state")
    assert torch.equal(state["actual"], state["expected"])
    assert not torch.equal(state["actual"], state["trained"])
