"""The defaults for a user's photographs: the profile, the step count, small stages and the time estimate."""

import random
import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import VIT_SETTINGS, assert_bitwise_equal, load_weights, run_cli
from PIL import Image

import score
from score.data.synthetic.domains import write_domain
from score.methods.base import Method
from score.methods.listing import list_settings
from score.runs import context
from score.runs.plan import make_plan
from score.runs.time_estimate import Speed, estimate_seconds, format_duration, measure_speed


def test_real_images_select_the_pretrained_profile_and_its_method(stream, shared_store):
    plan = make_plan(data=stream[0], store=shared_store)
    assert (plan.profile.name, plan.method.name) == ("own-photos", "score-plus")
    assert (plan.settings.backbone, plan.settings.weights) == ("vit_small_patch14_dinov2.lvd142m", "pretrained")
    assert make_plan("sft", data=stream[0], store=shared_store).method.name == "sft"
    assert make_plan(data=["synthetic-market", stream[0]], store=shared_store).profile.name == "own-photos"
    assert "shrinkage" in [name for name, _, _ in list_settings(profile="own-photos")]
    with pytest.raises(score.ScoreError, match="Name at least one dataset"):
        make_plan(profile="own-photos", store=shared_store)


def test_default_recipe_differs_from_photo_vit_only_in_its_schedule():
    default, reference = (
        {name: value for name, value, _ in list_settings("score-plus", profile)}
        for profile in ("own-photos", "photo-vit")
    )
    differing_names = {name for name in default if default[name] != reference[name]}
    assert differing_names == {"epochs", "later_epochs", "warmup_epochs", "reference_images"}


def test_synthetic_data_and_continued_runs_keep_their_profile(train, stream, shared_store):
    plan = make_plan(data=["synthetic-market"], store=shared_store)
    assert (plan.profile.name, plan.method.name) == ("demo", "score")
    assert make_plan(data=plan.tests["synthetic-market"].dataset.origin, store=shared_store).profile.name == "demo"
    plan = make_plan(data=stream[1], after=train("sft", stream[0]), store=shared_store)
    assert (plan.profile.name, plan.method.name) == ("smoke", "sft")


@pytest.mark.parametrize(("reference_images", "expected_steps"), [(0, 4), (48, 4), (12, 8), (192, 2), (10**6, 1)])
def test_steps_follow_the_square_root_of_the_image_count(reference_images, expected_steps, train, stream):
    run = train("sft", stream[0], epochs=1, epoch_steps=4, reference_images=reference_images)
    (stage,) = run.record["stages"]
    assert stage["steps"] == expected_steps
    assert ("reference_images" in stage["settings"]) == bool(reference_images)


def test_frames_beyond_twenty_per_identity_add_no_steps(train, stream, tmp_path):
    pd.read_csv(stream[0] / "manifest.csv").assign(
        path=lambda table: f"{stream[0]}/" + table.path, person=lambda table: table.person % 2, split="train"
    ).to_csv(tmp_path / "tracks.csv")
    run = train("sft", tmp_path / "tracks.csv", epochs=1, epoch_steps=4, reference_images=40)
    assert run.record["stages"][0]["steps"] == 4


def test_reference_images_without_epoch_steps_raises(train):
    with pytest.raises(score.ScoreError, match="reference_images=9 does nothing with epoch_steps=0"):
        train(epoch_steps=0, reference_images=9)


def test_three_identities_preserve_the_earlier_dataset_by_default_and_with_the_advice(shared_store, tmp_path, capsys):
    write_domain("synthetic-street", 30, tmp_path / "site")
    table = pd.read_csv(tmp_path / "site/manifest.csv", dtype=str, keep_default_na=False)
    kept_identities = table[table.split == "train"].person.unique()[:3]
    table[(table.split != "train") | table.person.isin(kept_identities)].to_csv(tmp_path / "site/manifest.csv")
    first_run = score.train("score", "demo", "synthetic-market", store=shared_store, device="cpu")
    request = {"after": first_run, "data": tmp_path / "site", "store": shared_store, "device": "cpu"}

    with pytest.raises(score.ScoreError, match=r"people_per_batch=3 .* people_per_batch=16.* later_rate=0.018 "):
        score.train(**request, people_per_batch=3)
    for overrides in ({}, {"people_per_batch": 3, "later_rate": 0.018}):
        run = score.train(**request, **overrides)
        before, after = run.matrix()["synthetic-market", "general"]
        assert before > 80
        assert before - after < 5
        assert run.matrix()["site", "general"].diff().iloc[-1] > 0
    assert "Stage 2 has only 3 identities" in capsys.readouterr().err


def test_lowered_batch_raises_in_a_stream_but_not_in_its_first_stage(stream, shared_store):
    request = {"profile": "demo", "store": shared_store, "people_per_batch": 6}
    assert len(make_plan(data=stream[0], **request).stages) == 1
    assert len(make_plan("joint", data=stream, **request).stages) == 1
    with pytest.raises(score.ScoreError, match="training on b would erase"):
        make_plan(data=stream, **request)
    assert len(make_plan(data=stream, **request, lr=0.003).stages) == 3


def test_small_stage_does_not_change_the_settings_that_later_stages_inherit(train, make_dataset, stream, tmp_path):
    small = make_dataset(tmp_path / "small", 7, num_train_identities=2)
    run = train("sft", [stream[0], small])
    assert (run.settings["people_per_batch"], run.settings["later_rate"]) == (4, 1)
    explicit_run = train("sft", small, after=train("sft", stream[0]), people_per_batch=2, later_rate=0.125)
    assert_bitwise_equal(load_weights(run.directory), load_weights(explicit_run.directory))


def test_time_estimate_changes_no_result_and_no_random_state(train, stream, tmp_path, capsys, monkeypatch):
    def get_random_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002

    states = get_random_states()
    run = train("score-plus", stream[0], store=tmp_path / "first", **VIT_SETTINGS)
    assert re.search(r"Expected time: about \d+ \w+ on this machine \(profile=smoke", capsys.readouterr().err)
    assert get_random_states() == states
    train("score-plus", stream[0], store=tmp_path / "first", **VIT_SETTINGS)
    assert "Expected time" not in capsys.readouterr().err

    monkeypatch.setattr(context, "describe_expected_time", lambda plan, stages: "")
    expected_run = train("score-plus", stream[0], store=tmp_path / "second", **VIT_SETTINGS)
    assert_bitwise_equal(load_weights(run.directory), load_weights(expected_run.directory))


def test_time_estimate_calls_no_hook_of_a_user_method(stream, shared_store):
    class Failing(Method):
        def begin(self, stage):
            raise AssertionError

    assert measure_speed(make_plan(Failing, "smoke", stream[0], store=shared_store)).step_factor == 1
    assert measure_speed(make_plan("score-plus", "smoke", stream[0], store=shared_store)).step_factor == 1.5


def test_time_estimate_counts_trained_and_embedded_images(stream, shared_store):
    plan = make_plan("score", "smoke", stream[:2], store=shared_store)
    speed = Speed(training_seconds=1000, embedding_seconds=1, step_factor=1, has_teacher=True)
    # Each dataset has 48 training and 32 test images. The stages take 4 and 2 steps of 16 images.
    expected = [64_000 + 2 * 48 + 2 * 32, 32_000 + 32 + 4 * 48 + 2 * 32]
    assert [estimate_seconds(plan, stage_data, speed) for stage_data in plan.stages] == expected
    assert [format_duration(seconds) for seconds in (45, 540, 9000)] == ["45 seconds", "9 minutes", "2.5 hours"]


@pytest.mark.parametrize("has_distinct_frames", [True, False])
def test_default_trains_on_two_tracks_of_two_frames(has_distinct_frames, tmp_path):
    rng = np.random.default_rng(0)
    paths = [tmp_path / f"tracks/{identity}/cam1/{frame}.png" for identity in ("anna", "ben") for frame in range(2)]
    images = rng.integers(256, size=(4, 32, 16, 3), dtype=np.uint8)
    for path, image in zip(paths, images if has_distinct_frames else images[[0, 0, 2, 2]], strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    run = score.train(data=tmp_path / "tracks", store=tmp_path / "store", **VIT_SETTINGS)
    assert (run.record["profile"], run.record["stages"][0]["steps"]) == ("own-photos", 8)
    features = np.asarray(score.load_encoder(run).embed(paths))
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-5)


def test_default_without_network_names_the_weights_and_the_remedy(stream, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(context, "describe_expected_time", lambda plan, stages: "")
    assert run_cli("train", "--data", stream[0], "--store", tmp_path / "store", "--out", tmp_path / "run") == 1
    message = capsys.readouterr().err
    assert "error: Could not load the pretrained weights of backbone=vit_small_patch14_dinov2.lvd142m" in message
    assert "set weights to the path of a local checkpoint" in message
    assert not (tmp_path / "run").exists()
