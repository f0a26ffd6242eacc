"""Gallery indexes: later models of a run search an index without re-embedding its images."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_bitwise_equal, load_weights, run_cli
from PIL import Image

import score
from score.embedder import Embedder
from score.grid import train_all
from score.retrieval import lineage


@pytest.mark.parametrize("method", ["score-plus", "bi-c2r"])
def test_search_without_the_images_matches_the_cross_model_scores(method, train, stream, tmp_path):
    table = score.load_dataset(shutil.copytree(stream[0], tmp_path / "a"))
    query, gallery = (table[table.split == split] for split in ("query", "gallery"))
    train(method, stream[:1], out=tmp_path / "first")
    index_path = tmp_path / "gallery.safetensors"
    assert run_cli("index", tmp_path / "first", "--gallery", *gallery.path, "--out", index_path) == 0
    for path in gallery.path:
        Path(path).unlink()
    train(method, stream[1:], after=tmp_path / "first", store=tmp_path / "store", out=tmp_path / "last")
    arguments = "--query", *query.path, "--gallery", index_path, "--top", 99, "--out", tmp_path / "search"
    assert run_cli("search", tmp_path / "last", *arguments) == 0

    matches = pd.read_csv(tmp_path / "search/matches.csv").pivot(index="query", columns="match", values="similarity")
    similarity = matches.loc[query.path, gallery.path].to_numpy()
    search_scores = score.evaluate(similarity, np.eye(len(gallery)), query, gallery)
    cross_model_scores = train(method).embedded_once()
    cross_model_map = cross_model_scores.set_index(["dataset", "protocol", "gallery"]).mAP.sort_index()
    assert search_scores.mAP == pytest.approx(cross_model_map["a", "general", "once, with the map"], abs=0.3)
    reindexed_map = cross_model_map["c", "general", "again"]
    assert cross_model_map["c", "general"].tolist() == pytest.approx([reindexed_map] * len(cross_model_map["c"]))
    assert len(set(cross_model_map["a", "general"].round(6))) == 3 + (method == "bi-c2r")


def test_model_outside_the_index_lineage_raises(train, stream, tmp_path):
    index_path, image = tmp_path / "gallery.safetensors", stream[0] / "images/9_0.bmp"
    score.index(train(data=stream[:2]), stream[0] / "images", index_path)
    original_bytes = index_path.read_bytes()
    for unrelated_run in (train(seed=1), train(data=stream[:1]), train(data=[stream[0], stream[2]])):
        with pytest.raises(score.ScoreError, match="does not descend"):
            score.search(unrelated_run, image, index_path)
        with pytest.raises(score.ScoreError, match="does not descend"):
            score.index(unrelated_run, stream[1] / "images", index_path)
    with pytest.raises(score.ScoreError, match="opened for another model"):
        score.search(train(seed=1), image, score.open_index(train(), index_path))
    assert len(score.search(train(), image, index_path)) == 10
    assert index_path.read_bytes() == original_bytes


def test_later_models_append_to_an_index_without_overwriting(train, stream, tmp_path):
    index_path = tmp_path / "gallery.safetensors"
    first_run, last_run = (train("score-plus", stream[:num_stages]) for num_stages in (1, 3))
    assert score.index(first_run, stream[0] / "images", index_path) == 80
    original_features = score.open_index(last_run, index_path).features.clone()
    assert score.index(last_run, stream[2] / "images", index_path) == 160
    gallery = score.open_index(last_run, index_path)
    torch.testing.assert_close(gallery.features[:80], original_features)
    expected = score.load_encoder(last_run).embed(gallery.names.tolist()[80:])
    np.testing.assert_allclose(gallery.features[80:], expected, atol=1e-5)

    crop = np.zeros((9, 5, 3), np.uint8)
    with pytest.raises(score.ScoreError, match="another image called"):
        score.index(last_run, [crop], index_path, names=[gallery.names[0]])
    assert score.index(last_run, [crop], index_path, names=["=track 7"]) == 161
    assert score.search(last_run, crop, index_path, top=1, out=tmp_path).match.tolist() == ["=track 7"]
    encoder_path = shutil.copy(last_run.directory / "encoder.safetensors", tmp_path)
    with pytest.raises(score.ScoreError, match="not an index"):
        score.index(last_run, stream[1] / "images", encoder_path)


def test_alignment_moves_old_features_toward_new_ones_and_changes_no_weight(train, stream, tmp_path, monkeypatch):
    run = train("sft", stream[:2])
    paths = score.load_dataset(stream[1]).query("split != 'train'").path
    old, new = (torch.from_numpy(score.load_encoder(stage).embed(paths)) for stage in run.stages)
    model_lineage = lineage.Lineage.from_encoder_file(run.directory / "encoder.safetensors")
    aligned = model_lineage.align_features_(old.clone(), model_lineage.model_ids[0], "")
    assert (aligned - new).norm() < 0.8 * (old - new).norm()
    monkeypatch.setattr(lineage, "RIDGE", 99.0)
    other_run = train("sft", stream[:2], store=tmp_path)
    assert_bitwise_equal(load_weights(run.directory), load_weights(other_run.directory))


def test_in_memory_crops_give_the_same_features_as_their_files(train, tmp_path):
    embedder, rng = score.load_encoder(train()), np.random.default_rng(0)
    crops = [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in [(16, 8), (91, 33), (3, 3)]]
    for crop_index, crop in enumerate(crops):
        Image.fromarray(crop).save(tmp_path / f"{crop_index}.png")
    expected = embedder.embed(sorted(tmp_path.iterdir()))
    assert np.array_equal(embedder.embed(crops), expected)
    assert np.array_equal(embedder.embed(map(Image.fromarray, crops)), expected)
    np.testing.assert_allclose(embedder.embed(crops[1][::-1][::-1]), expected[1:2], atol=1e-5)
    for invalid_crop in (crops[0] / 255, crops[0].transpose(2, 0, 1), crops[0][..., 0]):
        with pytest.raises(score.ScoreError, match="must be uint8 RGB"):
            embedder.embed([invalid_crop])
    with pytest.raises(score.ScoreError, match="Expected uint8"):
        embedder.embed_decoded(torch.rand(1, 3, 16, 8))


def test_requesting_cross_model_scores_up_front_embeds_each_split_once_per_stage(train, stream, tmp_path, monkeypatch):
    request = {"method": "sft", "profile": "smoke", "data": stream, "device": "cpu", "store": tmp_path}
    encoder_paths = []
    embed_unprojected = Embedder.embed_unprojected

    def record_embedding(embedder, images):
        encoder_paths.append(embedder.path)
        return embed_unprojected(embedder, images)

    monkeypatch.setattr(Embedder, "embed_unprojected", record_embedding)
    run = train_all({"run": request}, "here", "once")["run"]
    assert len([path for path in encoder_paths if path]) == 2 * (1 + 2 + 3)  # two splits per seen dataset
    assert not run.evaluator.retained_features
    assert run.embedded_once().equals(train("sft").embedded_once())
