"""The index file: what it stores, what it recognizes, what it erases, and what git sees of it."""

import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_bitwise_equal, run_cli
from PIL import Image

import score
from score.retrieval.index_database import IndexDatabase


@pytest.fixture
def embedder(train, stream):
    return score.load_encoder(train("sft", stream[:1]))


@pytest.fixture
def later_embedder(train, stream):
    return score.load_encoder(train("sft", stream[:2]))


@pytest.fixture
def crops():
    return np.random.default_rng(0).integers(256, size=(6, 16, 8, 3), dtype=np.uint8)


@pytest.fixture
def paths(crops, tmp_path, monkeypatch):
    """The files crops/0.png to crops/5.png, in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    Path("crops").mkdir()
    for index, crop in enumerate(crops):
        Image.fromarray(crop).save(f"crops/{index}.png")
    return sorted(tmp_path.glob("crops/*"))


def run_git(*arguments):
    return subprocess.check_output(["git", "-c", "user.name=a", "-c", "user.email=a@a", *arguments], text=True)


def test_each_model_keeps_its_own_features(embedder, later_embedder, train, stream, paths, capsys):
    sibling = score.load_encoder(train("sft", [stream[0], stream[2]]))
    score.index(embedder, paths[:4], "gallery.sqlite")
    original_features = [score.open_index(model, "gallery.sqlite").features for model in (embedder, sibling)]
    assert score.index(later_embedder, paths, "gallery.sqlite") == 6
    later_features = score.open_index(later_embedder, "gallery.sqlite").features
    np.testing.assert_allclose(later_features, later_embedder.embed(paths), atol=1e-6)
    for model, expected in zip((embedder, sibling), original_features, strict=True):
        assert_bitwise_equal(score.open_index(model, "gallery.sqlite").features, expected)
        assert "2 of the 6 images in gallery.sqlite are not searched" in capsys.readouterr().err

    original_bytes = Path("gallery.sqlite").read_bytes()
    assert score.index(later_embedder, paths, "gallery.sqlite") == 6
    assert Path("gallery.sqlite").read_bytes() == original_bytes
    assert score.index(embedder, paths, "gallery.sqlite") == 6
    assert_bitwise_equal(score.open_index(later_embedder, "gallery.sqlite").features, later_features)


def test_later_encoder_without_its_maps_raises(embedder, later_embedder, paths):
    score.index(embedder, paths[:4], "gallery.sqlite")
    score.index(later_embedder, paths[4:], "gallery.sqlite")
    with pytest.raises(score.ScoreError, match=r"maps\.safetensors"):
        score.open_index(shutil.copy(later_embedder.path, "."), "gallery.sqlite")


def test_loaded_encoder_keeps_its_identity_after_its_file_is_replaced(train, stream, make_dataset, shared_store, paths):
    first_run = train("sft", stream[:1])
    score.index(first_run, paths[:3], "gallery.sqlite")
    train("sft", stream[:2], out="run")
    embedder = score.load_encoder("run")
    train("sft", stream[2], out="run")
    score.index(embedder, paths[3:], "gallery.sqlite")
    matches = score.search(train("sft", stream[:2]), paths[3:], "gallery.sqlite", top=1)
    assert matches.match.tolist() == list(map(str, paths[3:]))
    with pytest.raises(score.ScoreError, match="does not descend"):
        score.search("run", paths, "gallery.sqlite")

    leaking_dataset = make_dataset(Path("leak"), seed=0, num_train_identities=2)
    with pytest.raises(score.ScoreError, match="evaluated on its training images"):
        score.evaluate_encoder(embedder, leaking_dataset, "cpu", shared_store)
    shutil.rmtree("run")
    assert len(score.search(embedder, paths[0], "gallery.sqlite")) == 6
    next(embedder.encoder.parameters()).data += 1
    with pytest.raises(score.ScoreError, match="weights were modified"):
        score.index(embedder, paths, "gallery.sqlite")


def test_file_has_one_row_under_all_of_its_paths(embedder, paths):
    Path("link").symlink_to("crops")
    Path("hard.png").hardlink_to(paths[0])
    aliases = ["link/../crops", "link", "hard.png", paths[1]]
    assert score.index(embedder, aliases, "gallery.sqlite") == 6
    assert score.index(embedder, aliases[1:], "gallery.sqlite") == 6
    assert len(score.search(embedder, paths[0], aliases)) == 6
    assert score.open_index(embedder, "gallery.sqlite").names.tolist() == list(map(str, paths))
    assert score.index(embedder, shutil.copy(paths[0], "copy.png"), "gallery.sqlite") == 7
    assert score.index(embedder, Path("crops").rename("moved"), "gallery.sqlite") == 7


def test_copy_of_the_file_has_every_row_and_a_link_updates_its_target(embedder, paths):
    Path("link.sqlite").symlink_to("disk/gallery.sqlite")
    for path in paths:
        score.index(embedder, path, "link.sqlite")
    score.remove_from_index("link.sqlite", names="crops/0.png")
    assert Path("link.sqlite").is_symlink()
    copy_path = shutil.copy("disk/gallery.sqlite", "copy.sqlite")
    assert score.open_index(embedder, copy_path).names.tolist() == list(map(str, paths[1:]))


def test_failed_append_adds_nothing(embedder, stream, paths):
    score.index(embedder, paths, "gallery.sqlite")
    original_bytes = Path("gallery.sqlite").read_bytes()
    for index_name in ("gallery.sqlite", "new.sqlite"):
        with pytest.raises(score.ScoreError, match="no such file"):
            score.index(embedder, [stream[0], "absent.png"], index_name)
    assert Path("gallery.sqlite").read_bytes() == original_bytes
    assert not Path("new.sqlite").exists()


def test_concurrent_appends_are_all_stored(embedder, paths):
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda path: score.index(embedder, path, "gallery.sqlite"), paths))
    assert sorted(score.open_index(embedder, "gallery.sqlite").names.tolist()) == list(map(str, paths))


def test_append_executes_as_many_sqlite_instructions_in_a_large_index(embedder, paths, monkeypatch):
    instruction_counts = []

    def count_instruction():
        instruction_counts[-1] += 1

    def initialize(database, connection):
        database.connection = connection
        connection.set_progress_handler(count_instruction, 1)

    for num_images in (2, 500):
        crops = np.random.default_rng(0).integers(256, size=(num_images, 16, 8, 3), dtype=np.uint8)
        score.index(embedder, crops, f"{num_images}.sqlite", identities=range(num_images))
        instruction_counts.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(IndexDatabase, "__init__", initialize)
            score.index(embedder, paths, f"{num_images}.sqlite", identities="anna")
    assert instruction_counts[1] == pytest.approx(instruction_counts[0], rel=0.1)


def test_damaged_foreign_and_newer_files_raise(embedder, paths):
    score.index(embedder, paths, "gallery.sqlite")
    Path("truncated.sqlite").write_bytes(Path("gallery.sqlite").read_bytes()[:200_000])
    for name, statement in [("foreign", "CREATE TABLE notes (text)"), ("gallery", "PRAGMA user_version = 4")]:
        with closing(sqlite3.connect(f"{name}.sqlite")) as connection:
            connection.execute(statement)
    for name, message in [("truncated", "damaged"), ("foreign", "not an index"), ("gallery", "Upgrade")]:
        original_bytes = Path(f"{name}.sqlite").read_bytes()
        with pytest.raises(score.ScoreError, match=message):
            score.search(embedder, paths, f"{name}.sqlite")
        with pytest.raises(score.ScoreError, match=message):
            score.index(embedder, paths, f"{name}.sqlite")
        assert Path(f"{name}.sqlite").read_bytes() == original_bytes


@pytest.mark.parametrize("labels", [torch.tensor([3, 4]), torch.tensor([[3.0], [4.0]]), np.array([3.0, 4.0]), [3, "4"]])
def test_numbers_are_stored_as_plain_labels(labels, embedder, crops, tmp_path):
    score.index(embedder, crops[:2], tmp_path / "gallery.sqlite", names=labels, identities=labels)
    gallery = score.open_index(embedder, tmp_path / "gallery.sqlite")
    assert gallery.names.tolist() == gallery.identities.tolist() == ["3", "4"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "names=None"),
        ({"names": [3, 3.0]}, "as `identities` instead"),
        ({"names": "ab"}, "there are 1 names"),
        ({"names": [1, np.nan]}, r"names\[1\]=nan is empty or missing"),
        ({"identities": ["anna"]}, "has 1 labels"),
        ({"identities": np.zeros((2, 4))}, "not one string or number"),
        ({"identities": {"0.png": "anna", "1.png": "ben"}}, "is a dict"),
        ({"identities": [7, -1.0]}, "unknown person"),
        ({"identities": ["00-1", "anna"]}, r"identities\[0\]=00-1 marks an unknown person"),
        ({"identities": True}, "neither a manifest nor a directory"),
    ],
)
def test_invalid_labels_raise(arguments, message, embedder, crops, tmp_path):
    with pytest.raises(score.ScoreError, match=message):
        score.index(embedder, crops[:2], tmp_path / "gallery.sqlite", **arguments)
    assert not list(tmp_path.iterdir())


def test_identities_label_any_number_of_images_and_are_not_overwritten(embedder, crops, paths):
    for _ in range(2):
        assert score.index(embedder, crops[:3], "gallery.sqlite", identities=[7, 7, 8]) == 3
    score.index(embedder, paths[3:], "gallery.sqlite")
    score.index(embedder, paths[3:5], "gallery.sqlite", identities="anna")
    matches = score.search(embedder, crops, "gallery.sqlite", top=1, out="matches")
    assert matches.identity.fillna("").tolist() == ["7", "7", "8", "anna", "anna", ""]
    with pytest.raises(score.ScoreError, match="has the identity anna, and is now given as ben"):
        score.index(embedder, paths[3], "gallery.sqlite", identities="ben")


def test_commands_read_identities_from_manifests_and_directory_names(embedder, paths):
    for path, directory in zip(paths[:3], ["people/anna", "people/anna/cam2", "people/ben"], strict=True):
        Path(directory).mkdir(parents=True)
        shutil.copy(path, directory)
    Path("list.csv").write_text("file;pid\ncrops/3.png;7.0\ncrops/4.png;-1\ncrops/0.png;Unknown\n")
    for arguments in (["people", "--identities"], ["list.csv"], [paths[5], "--identity", "cleo"]):
        assert run_cli("index", embedder.path, "--out", "gallery.sqlite", "--gallery", *arguments) == 0
    assert score.open_index(embedder, "gallery.sqlite").identities.tolist() == ["anna", "anna", "ben", "7", "cleo"]
    assert run_cli("remove", "gallery.sqlite", "--identities", "anna", "7", "--names", "crops/5.png") == 0
    assert score.open_index(embedder, "gallery.sqlite").identities.tolist() == ["ben"]


def test_removal_leaves_no_byte_of_the_identity_in_any_file(embedder, later_embedder, tmp_path):
    crops = np.random.default_rng(0).integers(256, size=(600, 16, 8, 3), dtype=np.uint8)
    identities = np.array(["anna-schmidt", "ben", "cleo"] * 200)
    index_path, erased_bytes = tmp_path / "gallery.sqlite", [b"anna-schmidt"]
    for model in (embedder, later_embedder):
        score.index(model, crops, index_path, identities=identities)
        features = score.open_index(model, index_path).features
        erased_bytes += [feature.numpy().tobytes() for feature in features[::3]]
    original_bytes = index_path.read_bytes()
    assert all(erased in original_bytes for erased in erased_bytes)
    with pytest.raises(score.ScoreError, match="no image with the identity 'bne'"):
        score.remove_from_index(index_path, ["anna-schmidt", "bne"])
    assert index_path.read_bytes() == original_bytes

    index_path.chmod(0o640)
    assert score.remove_from_index(index_path, "anna-schmidt") == 200
    assert index_path.stat().st_mode & 0o777 == 0o640
    remaining_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("*"))
    assert not any(erased in remaining_bytes for erased in erased_bytes)
    assert_bitwise_equal(score.open_index(later_embedder, index_path).features, features[identities != "anna-schmidt"])

    assert score.remove_from_index(index_path, ["ben", "cleo"]) == 400
    with pytest.raises(score.ScoreError, match="index without images"):
        score.search(embedder, crops[0], index_path)
    assert score.index(embedder, crops[:1], index_path, identities="dora") == 1


def test_removal_of_an_identity_erases_unlabeled_copies_of_its_images(embedder, crops, paths):
    score.index(embedder, paths[:3], "gallery.index")
    score.index(embedder, crops[:2], "gallery.index", identities=["anna", "ben"])
    feature_bytes = score.open_index(embedder, "gallery.index").features[0].numpy().tobytes()
    assert score.remove_from_index("gallery.index", "anna") == 2
    assert feature_bytes not in Path("gallery.index").read_bytes()
    assert len(score.search(embedder, crops[0], "gallery.index")) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="tests POSIX locks")
def test_opening_an_index_keeps_the_lock_of_another_connection_in_the_process(embedder, paths):
    score.index(embedder, paths, "gallery.index")
    program = "import sqlite3; sqlite3.connect('gallery.index', timeout=0).execute('BEGIN IMMEDIATE')"
    with closing(sqlite3.connect("gallery.index")) as connection:
        connection.execute("BEGIN IMMEDIATE")
        score.open_index(embedder, "gallery.index")
        assert b"database is locked" in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr


def test_empty_inputs_raise(embedder, paths):
    Path("empty").mkdir()
    for empty_input in ([], iter([]), "empty", np.empty((0, 16, 8, 3), np.uint8)):
        with pytest.raises(score.ScoreError, match="no query images"):
            score.search(embedder, empty_input, paths)
        with pytest.raises(score.ScoreError, match="no gallery images"):
            score.search(embedder, paths, empty_input)
        with pytest.raises(score.ScoreError, match="no gallery images"):
            score.index(embedder, empty_input, "gallery.index")


@pytest.mark.parametrize("work_tree", ["main", "linked"])
@pytest.mark.parametrize("output_directory", [".", "existing [1]", "new/nested"])
def test_git_ignores_the_index_and_the_matches_and_nothing_else(
    work_tree, output_directory, embedder, paths, monkeypatch
):
    run_git("init", "-q", "main")
    run_git("-C", "main", "commit", "-q", "--allow-empty", "-m", "Start")
    run_git("-C", "main", "worktree", "add", "-q", "../linked")
    monkeypatch.chdir(work_tree)
    Path("existing [1]").mkdir()
    user_files = [".gitignore", "existing [1]/.gitignore"]
    for name in user_files:
        Path(name).write_text("notes\n")
    score.index(embedder, paths, f"{output_directory}/gallery*.sqlite")
    score.search(embedder, paths, f"{output_directory}/gallery*.sqlite", out=output_directory)
    assert {Path(name).read_text() for name in user_files} == {"notes\n"}

    for name in ("gallery2.sqlite", "other/matches.csv"):
        path = Path(output_directory, name)
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
        user_files.append(str(path))
    assert set(run_git("ls-files", "--others", "--exclude-standard").splitlines()) == set(user_files)


def test_contact_sheet_shows_a_match_only_if_its_file_has_the_indexed_pixels(embedder, crops, paths):
    def count_pixels(color):
        score.search(embedder, crops[0], "gallery.sqlite", out="matches")
        return (np.asarray(Image.open("matches/matches.png")) == color).all(-1).sum()

    Image.new("RGB", (8, 16), (0, 255, 0)).save(paths[0])
    score.index(embedder, paths, "gallery.sqlite")
    assert count_pixels((0, 255, 0)) == 64 * 128
    Image.new("RGB", (8, 16), (255, 0, 255)).save(paths[0])
    paths[1].write_text("not an image")
    paths[2].unlink()
    assert count_pixels((255, 0, 255)) == 0


def test_iterators_are_accepted_and_contact_sheets_are_not_gallery_images(embedder, paths):
    for _ in range(2):
        matches = score.search(embedder, iter(paths[:1]), Path("crops").glob("*.png"), out="crops")
        assert sorted(matches.match) == [f"crops/{index}.png" for index in range(6)]
    assert len(pd.read_csv("crops/matches.csv")) == 6
    assert score.index(embedder, Path("crops").glob("*.png"), "gallery.sqlite") == 6
    score.search(embedder, paths[0], "crops", out="matches")
    with pytest.raises(score.ScoreError, match=r"no gallery images in gallery=\[matches\]"):
        score.search(embedder, paths[0], "matches", out="matches")
