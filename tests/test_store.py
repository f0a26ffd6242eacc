"""The cache of stages: reuse, invalidation, continuation and pruning."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import get_stage_keys, read_encoder_bytes
from PIL import Image

import score
from score.cli import main


def test_repeated_run_trains_and_embeds_nothing(train, monkeypatch):
    first = train()
    monkeypatch.setattr("score.runs.stage_cache.StageCache.write", None)
    monkeypatch.setattr("torch.nn.Conv2d.forward", None)
    assert train().record == first.record


@pytest.mark.parametrize(
    ("overrides", "num_shared_stages"),
    [
        (overrides, 1)
        for overrides in ({"beta": 1}, {"s": 2}, {"isk": False}, {"dkr": False}, {"fusion": 0}, {"later_epochs": 2})
    ]
    + [(overrides, 0) for overrides in ({"alpha": 1}, {"k": 2}, {"lr": 0.01}, {"height": 24}, {"second_view": False})]
    + [({"compile": "never"}, 3), ({"alpha": "0.75"}, 3)],
)
def test_runs_share_exactly_the_stages_that_a_setting_does_not_affect(train, overrides, num_shared_stages):
    assert len(set(get_stage_keys(train())) & set(get_stage_keys(train(**overrides)))) == num_shared_stages


def test_cache_keys_depend_on_content_and_not_on_path_size_or_mtime(train, stream, tmp_path):
    data = [shutil.copytree(directory, tmp_path / "data" / directory.name) for directory in stream]
    original_run = train(data=data, store=tmp_path / "store")
    store = (tmp_path / "store").rename(tmp_path / "moved")
    assert train(data=stream, store=store).record["stages"] == original_run.record["stages"]

    def rotate_keeping_mtime(image_path):
        stat = image_path.stat()
        Image.open(image_path).rotate(180).save(image_path)
        os.utime(image_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    rotate_keeping_mtime(data[1] / "images/9_0.bmp")  # a query
    reevaluated_run = train(data=data, store=store)
    assert get_stage_keys(reevaluated_run) == get_stage_keys(original_run)
    assert not reevaluated_run.results.equals(original_run.results)
    rotate_keeping_mtime(data[1] / "images/0_0.bmp")  # a training image of stage 2
    key_pairs = zip(get_stage_keys(train(data=data, store=store)), get_stage_keys(original_run), strict=True)
    assert [new_key == old_key for new_key, old_key in key_pairs] == [True, False, False]


def test_run_continues_without_its_earlier_datasets_or_cache(train, stream, tmp_path):
    earlier_datasets = [shutil.copytree(directory, tmp_path / "data" / directory.name) for directory in stream[:2]]
    train(data=earlier_datasets, store=tmp_path / "data/store", out=tmp_path / "run")
    shutil.rmtree(tmp_path / "data")
    run_directory = tmp_path / "run"
    run = score.train(after=run_directory, data=stream[2], store=tmp_path / "store", out=run_directory, device="cpu")
    uninterrupted = train()
    assert read_encoder_bytes(run_directory) == read_encoder_bytes(uninterrupted.directory)
    is_evaluated = run.matrix().notna()
    assert is_evaluated.to_numpy().tolist() == [[True, True, True, False]] * 2 + [[False, False, False, True]]
    assert run.matrix().equals(uninterrupted.matrix().where(is_evaluated))
    assert np.isnan(run.summary().mAP["overall"])
    assert "unavailable" in repr(run)


def test_continuing_a_run_with_mismatched_weights_raises(train, stream, tmp_path):
    train(data=stream[:1], out=tmp_path)
    shutil.copy(train(seed=1).directory / "encoder.safetensors", tmp_path)
    with pytest.raises(score.ScoreError, match="do not belong"):
        train(data=stream[1], after=tmp_path)


def test_pruning_asks_for_confirmation_and_deletes_only_unreferenced_stages(
    train, stream, tmp_path, capsys, monkeypatch
):
    source = "import score\nclass UserMethod(score.Method):\n    fusion = 0.2\n"
    path = tmp_path / "user_method.py"
    path.write_text(source)
    store = tmp_path / "store"
    old_run, sft_run = train(f"{path}:UserMethod", store=store), train("sft", store=store)
    path.write_text(source + "    teacher = False\n")
    new_run = train(f"{path}:UserMethod", store=store)
    monkeypatch.setattr("builtins.input", lambda prompt: "n")
    main(["store", "--store", str(store), "--prune"])
    assert old_run.directory.name in capsys.readouterr().out
    assert old_run.directory.exists()
    main(["store", "--store", str(store), "--prune", "--yes"])
    assert set((store / "stages").iterdir()) == {*new_run.stages, *sft_run.stages}
    main(["store", "--store", str(store), "--prune", "--yes", "--forget", "sft"])
    assert set((store / "stages").iterdir()) == set(new_run.stages)


def test_pruning_keeps_files_that_the_store_did_not_create(train, stream, tmp_path, capsys):
    stage_directory = train("sft", stream[:1], store=tmp_path).directory
    user_files = [
        tmp_path / name for name in ("images/anna.jpg", "images/raw/1.npy", "stages/best/x", "runs/notes.json")
    ]
    for path in (*user_files, stage_directory / "notes.txt"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    assert main(["store", "--store", str(tmp_path), "--prune", "--yes", "--forget", "sft"]) == 0
    assert all(path.exists() for path in (*user_files, stage_directory / "notes.txt"))
    assert not list(tmp_path.glob("images/*.npy"))
    assert "2 that the cache did not create" in capsys.readouterr().out


def test_user_directory_is_not_initialized_as_a_store(train, make_dataset, tmp_path):
    original_paths = sorted(make_dataset(tmp_path).rglob("*"))
    with pytest.raises(score.ScoreError, match="not a cache directory and already has images"):
        train(data=tmp_path, store=tmp_path)
    assert sorted(tmp_path.rglob("*")) == original_paths


@pytest.mark.parametrize("has_user_gitignore", [False, True])
def test_decoded_images_are_ignored_by_git(has_user_gitignore, train, stream, tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    if has_user_gitignore:
        (tmp_path / ".gitignore").write_text("notes\n")
    train("sft", stream[:1], store=tmp_path)
    git_status = subprocess.check_output(["git", "status", "--short", "-uall"], cwd=tmp_path, text=True)
    assert ".npy" not in git_status
    if has_user_gitignore:
        assert (tmp_path / ".gitignore").read_text() == "notes\n"
    else:
        assert not git_status


def test_image_cache_is_not_rebuilt_when_copy_on_write_mmap_fails(train, stream, monkeypatch):
    image_cache, load = train().evaluator.plan.tests["a"].images, np.load

    def load_without_copy_on_write(path, mmap_mode=None):
        if mmap_mode == "c":
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return load(path, mmap_mode)

    expected = image_cache.load_array()
    monkeypatch.setattr(np, "load", load_without_copy_on_write)
    monkeypatch.setattr("score.cache.image_cache.decode_images", None)
    assert np.array_equal(image_cache.load_array(), expected)
    assert score.load_encoder(train()).embed_decoded(image_cache.load_array()).shape == (32, 64)


def test_moved_project_continues_with_its_relative_dataset_paths(make_dataset, tmp_path, monkeypatch):
    for seed, name in enumerate("ab"):
        make_dataset(tmp_path / "one/photos" / name, seed)
    monkeypatch.chdir(tmp_path / "one")
    score.train("sft", "smoke", "photos/a", out="run")
    assert str(tmp_path) not in Path("run/run.json").read_text()
    monkeypatch.chdir(tmp_path)
    Path("one").rename("two")
    assert score.train(after="two/run", data="two/photos/b").scores("learned").mAP.notna().all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"profile": "demo"}, "keeps its settings"), ({"split_seed": 1}, "split_seed"), ({"method": "sft"}, "with sft")],
)
def test_changing_a_fixed_setting_of_a_continued_run_raises(overrides, message, train, stream, shared_store):
    with pytest.raises(score.ScoreError, match=message):
        score.train(after=train(data=stream[:1]), data=stream[1], store=shared_store, **overrides)


def test_modified_test_set_is_not_evaluated_as_the_original(train, stream, tmp_path, capsys):
    data = shutil.copytree(stream[0], tmp_path / "a")
    first = train("sft", data)
    Image.new("RGB", (8, 16), "red").save(data / "images/9_0.bmp")
    assert train("sft", stream[1], after=first).scores("last").mAP.isna().tolist() == [True, False, False]
    assert "a: its test set is gone" in capsys.readouterr().err
