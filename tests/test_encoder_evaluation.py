"""`score.evaluate_encoder` scores a synthetic dataset as the encoder's run did, or raises an error."""

import shutil
from pathlib import Path

import pytest
from helpers import edit_file, run_cli

import score

DATA = ["synthetic-market", "synthetic-park"]


@pytest.fixture
def train_custom_run(tmp_path, monkeypatch, shared_store):
    """Return a function that saves a run to "run", under a user's profile with 16 training identities."""
    monkeypatch.chdir(tmp_path)
    Path("params.yaml").write_text("profiles: {mine: {base: smoke, synthetic_people: 16}}")
    return lambda **settings: score.train(
        "sft", "mine", DATA[:1], unseen=DATA[1:], store=shared_store, device="cpu", out="run", **settings
    )


@pytest.mark.parametrize("settings", [{}, {"validation": 0.3, "split_seed": 1}])
def test_scores_equal_those_of_the_run(settings, train_custom_run, shared_store):
    run = train_custom_run(**settings)
    for encoder in (run, "run", "run/encoder.safetensors", score.load_encoder("run", "cpu")):
        assert score.evaluate_encoder(encoder, DATA, "cpu", shared_store).mAP.tolist() == run.results.mAP.tolist()


def test_edited_or_removed_profile_raises_only_for_synthetic_data(train_custom_run, shared_store, stream):
    train_custom_run()
    edit_file(Path("params.yaml"), "16", "18")
    with pytest.raises(score.ScoreError, match="synthetic_people of the profile mine has changed"):
        score.evaluate_encoder("run", DATA, "cpu", shared_store)
    Path("params.yaml").unlink()
    with pytest.raises(score.ScoreError, match="its profile mine, which cannot be loaded"):
        score.evaluate_encoder("run", DATA, "cpu", shared_store)
    assert score.evaluate_encoder("run", stream[0], "cpu", shared_store).queries.tolist() == [8]


def test_standalone_encoder_needs_the_profile_unless_it_was_trained_at_the_default_size(train, shared_store, tmp_path):
    run = train("sft", DATA[:1])
    path = shutil.copy(run.directory / "encoder.safetensors", tmp_path)
    with pytest.raises(score.ScoreError, match="depends on the profile"):
        score.evaluate_encoder(path, DATA[0], "cpu", shared_store)
    scores = score.evaluate_encoder(path, DATA[0], "cpu", shared_store, profile="smoke")
    assert scores.mAP.tolist() == run.results.mAP.tolist()
    assert run_cli("evaluate", path, "--data", DATA[0], "--store", shared_store, "--profile", "smoke") == 0

    run = score.train("sft", "demo", DATA[:1], store=shared_store, device="cpu", epochs=1, epoch_steps=1)
    path = shutil.copy(run.directory / "encoder.safetensors", tmp_path)
    assert score.evaluate_encoder(path, DATA[0], "cpu", shared_store).mAP.tolist() == run.results.mAP.tolist()


def test_other_data_of_a_validation_run_is_scored_on_its_test_set(train, make_dataset, shared_store, tmp_path, capsys):
    directory = make_dataset(tmp_path / "a", num_identities=20, num_train_identities=16)
    run = train("sft", directory, validation=0.3)
    assert score.evaluate_encoder(run, directory, "cpu", shared_store).queries.tolist() == [8]
    assert "a is scored on its test set" in capsys.readouterr().err
