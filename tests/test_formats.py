"""Files written by earlier releases still load. Never regenerate an archive: add one for each new format."""

import json
import tarfile
from pathlib import Path

import pytest
from helpers import assert_bitwise_equal, edit_file, read_encoder_bytes

import score
from score.cli import main
from score.io.records import FORMAT_VERSION, read_record
from score.io.tensors import read_tensors, write_tensors
from score.methods.registry import METHODS

NOT_IN_ARCHIVE = ("joint", "joint-plus", "sft", "score", "bi-c2r", "lstkc++", "dkp++")
FORMAT_1_METHODS = [name for name in METHODS if name not in NOT_IN_ARCHIVE]


def extract_archive(name, directory):
    with tarfile.open(Path(__file__).parent / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / name


@pytest.fixture
def format1(tmp_path):
    """One of each stored file, as release 0.1.0 wrote them."""
    return extract_archive("format1", tmp_path)


@pytest.fixture(scope="module")
def format1_methods(tmp_path_factory):
    """A run of each other method, and of a transformer, on a manifest that release 0.1.0 split itself."""
    return extract_archive("format1-methods", tmp_path_factory.mktemp("old"))


def test_every_format_1_file_loads(format1):
    run = score.load_run(format1 / "run")
    (stage,) = (format1 / "store/stages").iterdir()
    expected = json.loads((format1 / "expected.json").read_text())
    assert run.results.mAP.tolist() == pytest.approx(expected["mAP"])
    assert "release 0.1.0" in repr(run)
    for source in (run, stage):
        features = score.load_encoder(source, "cpu", "float32").embed(format1 / "a/images/0_0.bmp")
        assert features[0].tolist() == pytest.approx(expected["features"], abs=1e-5)
    assert read_record(stage / "stage.json") == run.record["stages"][0]
    assert read_tensors(stage / "state.safetensors")[0]["centres"].shape == (30, 64)
    _, checkpoint_record = read_tensors(next((format1 / "store/resume").iterdir()))
    assert len(checkpoint_record["history"]) == 1
    assert len(score.load_dataset(format1 / "a")) == 80
    assert main(["store", "--store", str(format1 / "store"), "--prune", "--yes"]) == 0
    assert stage.exists()
    run.save(format1 / "copy")
    assert score.load_run(format1 / "copy").results.equals(run.results)


def test_run_from_older_code_continues_and_is_marked_as_not_current(format1, stream):
    index_path = format1 / "gallery.safetensors"
    score.index(format1 / "run", format1 / "a/images", index_path)
    run = score.train(after=format1 / "run", data=stream[1], store=format1 / "store")
    assert [stage["stage"] for stage in run.record["stages"]] == [1, 2]
    assert run.record["current"] is False
    assert "other code" in repr(run)
    assert len(score.search(run, format1 / "a/images/0_0.bmp", index_path)) == 10


@pytest.mark.parametrize("method", FORMAT_1_METHODS)
def test_format_1_run_continues_with_its_stored_split(method, format1_methods, stream, shared_store):
    old_run = score.load_run(format1_methods / method)
    run = score.train(after=old_run, data=stream[1], store=shared_store, lr=0.02)
    assert run.scores("learned").mAP.notna().all()
    assert run.splits.query("dataset == 'a'").equals(old_run.splits)
    assert set(run.queries.query("dataset == 'a'").path) == set(old_run.splits.query("split == 'query'").path)
    stored_settings = {
        "lstkc": {"fusion": "measured"},
        "praka": {"temperature": 1, "scale": 0.02},
        "spd": {"distillation": 300},
    }
    assert stored_settings.get(method, {}).items() <= run.settings.items()


def test_format_1_encoder_gives_the_same_features_and_needs_its_run_for_the_split(
    format1_methods, shared_store, tmp_path
):
    run_directory, data_directory = format1_methods / "vit", format1_methods / "a"
    features = score.load_encoder(run_directory, "cpu", "float32").embed(data_directory / "images/0_0.bmp")
    assert features[0].tolist() == pytest.approx(json.loads((format1_methods / "vit.json").read_text()), abs=1e-5)
    scores = score.evaluate_encoder(run_directory, data_directory, "cpu", shared_store)
    assert scores.mAP.tolist() == pytest.approx(score.load_run(run_directory).results.mAP.tolist(), abs=1)
    standalone_path = tmp_path / "standalone.safetensors"
    standalone_path.write_bytes(read_encoder_bytes(run_directory))
    with pytest.raises(score.ScoreError, match="does not record whom it was trained on"):
        score.evaluate_encoder(standalone_path, data_directory, "cpu", shared_store)


def test_format_2_run_and_index_load_and_continue(tmp_path, stream):
    """The archive has a two-stage run with a generated split, and an index built by its first stage."""
    directory = extract_archive("format2", tmp_path)
    run = score.load_run(directory / "run")
    expected = json.loads((directory / "expected.json").read_text())
    assert run.results.mAP.tolist() == pytest.approx(expected["mAP"])
    assert run.queries.query("dataset == 'a'").AP.mean() == pytest.approx(run.scores("last").mAP.iloc[0], abs=1e-3)
    embedder, query = score.load_encoder(run, "cpu", "float32"), directory / "a/images/0_0.bmp"
    matches = score.search(embedder, query, directory / "gallery.safetensors", top=3)
    assert matches.similarity.tolist() == pytest.approx(expected["similarity"], abs=1e-5)
    continued = score.train(after=run, data=stream[2], store=tmp_path / "store")
    assert continued.splits.query("dataset == 'a'").equals(run.splits.query("dataset == 'a'"))
    assert len(score.search(continued, query, directory / "gallery.safetensors")) == 10


def test_format_2_index_is_converted_only_by_a_change_and_keeps_its_features(tmp_path):
    directory = extract_archive("format2", tmp_path)
    embedder, index_path = score.load_encoder(directory / "run"), directory / "gallery.safetensors"
    original_bytes, original = index_path.read_bytes(), score.open_index(embedder, index_path)
    image_path = directory / "b/images/0_0.bmp"
    with pytest.raises(score.ScoreError, match="another image called"):
        score.index(embedder, image_path, index_path, names=original.names[0])
    assert index_path.read_bytes() == original_bytes

    assert score.index(embedder, image_path, index_path, identities="anna") == len(original.names) + 1
    gallery = score.open_index(embedder, index_path)
    assert gallery.names.tolist() == [*original.names.tolist(), str(image_path)]
    assert_bitwise_equal(gallery.features[:-1], original.features)
    with pytest.raises(score.ScoreError):  # the reader of format 2
        read_tensors(index_path)


def test_mapped_features_in_a_format_2_index_are_replaced_by_indexing_the_images_again(tmp_path):
    directory = extract_archive("format2", tmp_path)
    embedder, index_path = score.load_encoder(directory / "run"), directory / "gallery.safetensors"
    tensors, _ = read_tensors(index_path)
    gallery = score.open_index(embedder, index_path)
    # Release 0.6.0 stored this after an append by a later model.
    write_tensors(index_path, tensors | {"features": gallery.features}, model=embedder.lineage.model_ids[-1])
    image_path = directory / "a/images/0_1.bmp"
    assert score.index(embedder, image_path, index_path, names=gallery.names[0]) == len(gallery.names)
    assert score.search(embedder, image_path, index_path).similarity[0] == pytest.approx(1, abs=1e-5)


def test_format_3_index_loads_and_accepts_changes(tmp_path):
    """The archive has format 2's index, to which that run's second stage has added six images of three identities."""
    run_directory = extract_archive("format2", tmp_path) / "run"
    index_path = extract_archive("index-format3", tmp_path) / "gallery.sqlite"
    expected = json.loads(index_path.with_name("expected.json").read_text())
    embedder, image_path = score.load_encoder(run_directory, "cpu", "float32"), tmp_path / "format2/b/images/0_0.bmp"
    gallery = score.open_index(embedder, index_path)
    assert gallery.names.tolist() == expected["names"]
    assert gallery.identities.dropna().tolist() == ["0", "0", "1", "1", "2", "2"]
    assert gallery.features.numpy() @ embedder.embed(image_path)[0] == pytest.approx(expected["similarity"], abs=1e-5)
    assert score.remove_from_index(index_path, identities=0) == 2
    assert score.index(embedder, image_path, index_path) == len(expected["names"]) - 1


def test_newer_format_raises(format1):
    edit_file(format1 / "run/run.json", '"format": 1', f'"format": {FORMAT_VERSION + 1}')
    with pytest.raises(score.ScoreError, match="Upgrade"):
        score.load_run(format1 / "run")
