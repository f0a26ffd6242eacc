"""Datasets that are all training data: a manifest with only split=train, or tracker IDs."""

import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import assert_bitwise_equal, load_weights, run_cli

import score
from score.report.curves import build_cmc_table, build_unseen_table
from score.report.scores import build_summary_table, compute_seen_average, final_scores
from score.study import Study, pipeline
from score.study.scorecards.cards import Scorecard


@pytest.fixture(scope="module")
def tracks(make_dataset, tmp_path_factory):
    """A manifest without a split, with one camera per identity, in which each identity's last frame is a repeat."""
    directory = make_dataset(tmp_path_factory.mktemp("tracker") / "tracks", seed=9)
    for identity in range(10):
        shutil.copy(directory / f"images/{identity}_6.bmp", directory / f"images/{identity}_7.bmp")
    table = pd.read_csv(directory / "manifest.csv")
    table.assign(camera=table.person % 3).drop(columns="split").to_csv(directory / "manifest.csv", index=False)
    return directory


def write_variant(directory, path, **columns):
    table = pd.read_csv(directory / "manifest.csv")
    table.assign(path=f"{directory}/" + table.path, **columns).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    ("columns", "is_training_only"),
    [
        ({}, True),
        ({"camera": "door"}, True),
        ({"camera": "", "split": "train"}, True),
        ({"camera": np.arange(80) % 2, "split": "train"}, True),
        ({"camera": ""}, False),
        ({"camera": np.arange(80) % 2}, False),
        ({"camera": ["hall"] + ["door"] * 79}, False),
        ({"camera": [""] + ["door"] * 79}, False),
    ],
)
def test_unsplit_rows_are_tracker_ids_only_with_exactly_one_camera_each(columns, is_training_only, tracks, tmp_path):
    table = score.load_dataset(write_variant(tracks, tmp_path / "rows.csv", **columns))
    assert (table.split == "train").all() == is_training_only


def test_run_without_any_score_is_trained_saved_loaded_and_printed(train, tracks, tmp_path, capsys):
    run = train("score-plus", tracks, out=tmp_path / "run")
    assert (
        "tracks: 10 identities, 80 images (80 train, 0 query, 0 gallery), 3 cameras, no outfits; split: tracker IDs, "
        "since each identity has one camera; all training data, so it has no score of its own."
    ) in capsys.readouterr().err
    assert len(load_weights(run.directory, "state")["head.rows"]) == 10
    assert run.embedded_once().empty
    for each_run in (run, score.load_run(tmp_path / "run")):
        assert repr(each_run) == "score-plus after stage 1. tracks is all training data, and has no score."
        assert each_run.results.empty
        assert each_run.queries.empty
        assert each_run.matrix().shape == (1, 0)
        assert each_run.summary().isna().all(axis=None)
        assert each_run.compute_cmc(5).shape == (5, 0)
    assert run.before_fusion().mAP.empty
    assert run_cli("show", tmp_path / "run", "--cmc", 5) == 0
    assert capsys.readouterr().out == f"{run}\n"
    with pytest.raises(score.ScoreError, match="give a test set as `unseen`"):
        score.compare(tmp_path / "run", train("sft", tracks))


@pytest.mark.parametrize("index", range(3))
def test_stream_scores_only_the_other_datasets_and_equals_its_continuation(
    index, train, stream, tracks, tmp_path, capsys
):
    data = [*stream[:index], tracks, *stream[index:2]]
    run = train("score", data, out=tmp_path / "whole")
    matrix = run.matrix()
    assert matrix.index.tolist() == [1, 2, 3]
    assert matrix.columns.unique("dataset").tolist() == ["a", "b"]
    assert matrix.notna().all(axis=None)
    first_stage = 2 if index == 0 else 1
    changes = [matrix.loc[3, "a"] - matrix.loc[first_stage, "a"]]
    if index == 2:
        changes.append(matrix.loc[3, "b"] - matrix.loc[2, "b"])
    assert run.summary().mAP["BWT"] == pytest.approx(pd.concat(changes).mean())
    assert run.summary().mAP["overall"] == pytest.approx(matrix.loc[3].mean())
    zero_shot_scores = [matrix.loc[2 if index < 2 else 1, "b"], *([matrix.loc[1, "a"]] if index == 0 else [])]
    assert run.summary().mAP["FWT"] == pytest.approx(pd.concat(zero_shot_scores).mean())
    assert run.compute_cmc(1).loc[1].tolist() == pytest.approx(run.matrix("rank1").loc[3].tolist())
    assert repr(score.load_run(tmp_path / "whole")) == repr(run)

    train("score", data[:2], out=tmp_path / "first")
    continued_run = train("score", data[2], after=tmp_path / "first")
    assert_bitwise_equal(load_weights(continued_run.directory), load_weights(run.directory))
    pd.testing.assert_frame_equal(continued_run.summary(), run.summary())
    assert "is not scored" not in capsys.readouterr().err


def test_tables_and_comparison_cover_the_scored_datasets(train, stream, tracks):
    runs = {method: train(method, [tracks, stream[0]], unseen=[stream[2]]) for method in ("score", "sft")}
    comparison = score.compare(runs["score"], runs["sft"]).query("metric == 'mAP'").set_index("column")
    assert comparison.index.tolist() == ["a", "c", "Overall", "Unseen-Avg"]
    table = build_summary_table(runs).query("row == 'score'").set_index("column").value
    assert table["Overall"] == table["a"] == pytest.approx(comparison.value["Overall"])
    assert compute_seen_average(runs).stage.tolist() == [2, 2]


def test_unseen_dataset_scores_a_run_of_training_only_stages(train, stream, tracks, tmp_path):
    other = write_variant(stream[0], tmp_path / "other.csv", split="train")
    runs = {method: train(method, [tracks, other], unseen=[stream[2]]) for method in ("joint", "sft")}
    assert score.compare(runs["joint"], runs["sft"]).column.unique().tolist() == ["c", "Unseen-Avg"]
    assert final_scores(runs).dropna().column.unique().tolist() == ["c", "Unseen-Avg"]
    assert build_summary_table(runs).dropna(subset="value").column.unique().tolist() == ["c", "Unseen-Avg"]
    assert "Measured on your own data. tracks is all training data" in repr(runs["sft"])


def test_validation_holds_out_identities_but_no_tracker_ids(train, stream, tracks, tmp_path, capsys):
    other = write_variant(stream[0], tmp_path / "other.csv", split="train")
    assert train("sft", [tracks, other], validation=0.3).results.dataset.unique().tolist() == ["other"]
    assert "validation holds out no tracker IDs" in capsys.readouterr().err


def test_training_only_dataset_raises_as_a_test_set(train, stream, tracks, shared_store):
    with pytest.raises(score.ScoreError, match=r"All 80 images are training data \(split: tracker IDs"):
        train("sft", stream[0], unseen=[tracks])
    with pytest.raises(score.ScoreError, match="nothing to evaluate"):
        score.evaluate_encoder(train("sft", stream[0]), tracks, store=shared_store)


def test_training_only_dataset_with_earlier_test_images_raises(train, stream, tmp_path):
    other = write_variant(stream[0], tmp_path / "other.csv", split="train")
    with pytest.raises(score.ScoreError, match="a: 32 test images are also in the training set of other"):
        train("sft", other, after=train("sft", stream[0]))


def test_continued_run_keeps_its_split_after_the_manifest_becomes_training_only(train, stream, tmp_path):
    manifest_path = write_variant(stream[0], tmp_path / "site.csv", split="")
    run = train("sft", manifest_path, out=tmp_path / "run")
    write_variant(stream[0], manifest_path, split="train")
    continued_run = train("sft", stream[2], after=tmp_path / "run")
    assert continued_run.scores("last").query("dataset == 'site'").queries.tolist() == run.results.queries.tolist()


@pytest.mark.parametrize(("is_first", "expected_measures"), [(True, ["FWT"]), (False, ["BWT", "FM"])])
def test_command_line_continues_and_prints_only_the_measures_that_apply(
    is_first, expected_measures, stream, tracks, shared_store, tmp_path, capsys
):
    first, second = (tracks, stream[0]) if is_first else (stream[0], tracks)
    assert (
        run_cli("train", "--profile", "smoke", "--data", first, "--store", shared_store, "--out", tmp_path / "1") == 0
    )
    capsys.readouterr()
    options = ["--store", shared_store, "--out", tmp_path / "2"]
    assert run_cli("train", "--after", tmp_path / "1", "--data", second, *options) == 0
    heading, _, *rows = capsys.readouterr().out.splitlines()
    assert heading.endswith("tracks is all training data, and has no score.")
    assert [row.split()[0] for row in rows] == ["a", "consistent", "overall", *expected_measures]
    assert "unavailable" not in "".join(rows)


def test_scorecards_of_a_study_give_the_tables_of_its_runs(stream, tracks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = {"base": "smoke", "unseen": [str(stream[2])], "executor": "here", "scorecards": True}
    profiles = {
        "mixed": section | {"streams": {"order1": [str(tracks), str(stream[0])]}},
        "unscored": section | {"streams": {"order1": [str(tracks)]}},
    }
    (tmp_path / "params.yaml").write_text(yaml.safe_dump({"methods": ["sft", "joint"], "profiles": profiles}))
    study = Study("mixed")
    runs = study.scores(study.methods())
    shutil.rmtree("data/store")
    cards = study.scores(study.methods())
    assert [type(card) for (card,) in cards.values()] == [Scorecard, Scorecard]
    for build_table in (build_summary_table, build_cmc_table, build_unseen_table):
        pd.testing.assert_frame_equal(build_table(cards), build_table(runs))
    assert final_scores(cards).column.unique().tolist() == ["a", "Overall", "c", "Unseen-Avg"]

    assert list(pipeline.hash_datasets("mixed", study.params)) == ["tracks", "a", "c"]
    with pytest.raises(score.ScoreError, match=r"streams.order1=.* of the profile unscored is all training data"):
        pipeline.hash_datasets("unscored", study.params)
