"""mINP, CMC, unseen curves, forward transfer and stream orders, from cached runs, saved runs and scorecards."""

import copy
import io
import tarfile
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import get_stage_keys

import score
from score.io.records import read_record, write_record
from score.report import curves, orders
from score.report.scores import build_metrics_table, build_summary_table, final_scores, select_comparable_pairs
from score.report.tables import Table, read_published_table
from score.runs.results import Run
from score.study.curves import compute_cmc_curves, compute_stage_curves
from score.study.scorecards.cards import read_scorecard

ROOT = Path(__file__).parents[1]
MAP_BY_DATASET = {"a": [80, 70, 60], "b": [20, 50, 40], "c": [5, 10, 50], "u": [10, 20, 30], "v": [30, 20, 50]}
"""The mAP after each stage. The stream is a, b, c, and the other two are unseen."""


def build_run(order="abc", offset=0, **settings):
    """Return a run whose mAP is that of `MAP_BY_DATASET` plus `offset`, and whose mINP is half of that."""
    datasets = [{"name": name, "learned_at": order.find(name) + 1} for name in MAP_BY_DATASET]
    rows = []
    for stage_index in range(3):
        for dataset in datasets:
            value = MAP_BY_DATASET[dataset["name"]][stage_index] + offset
            labels = {"stage": stage_index + 1, "dataset": dataset["name"], "protocol": "general"}
            rows.append(labels | {"mAP": value, "rank1": value, "mINP": value / 2, "learned_at": dataset["learned_at"]})
    record = {"datasets": datasets, "results": rows, "stages": [{}] * 3, "settings": {"seed": 0} | settings}
    return Run(record, Path("absent"))


def remove_score(run, stage_number, dataset_name):
    record = copy.deepcopy(run.record)
    for row in record["results"]:
        if (row["stage"], row["dataset"]) == (stage_number, dataset_name):
            row["mAP"] = None
    return replace(run, record=record)


def get_map_by_column(values):
    return values.query("metric == 'mAP'").set_index("column").value.to_dict()


def load_archived_run(name, directory):
    with tarfile.open(ROOT / f"tests/{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return score.load_run(directory / name / "run")


def test_transfer_measures_and_minp_on_a_worked_example():
    runs = {"A": build_run()}
    values = final_scores(runs, ["Overall", "Unseen-Avg", "BWT", "FWT"])
    assert get_map_by_column(values) == {"Overall": 50, "Unseen-Avg": 40, "BWT": -15, "FWT": 15}
    assert build_metrics_table(runs).set_index("column").value["mINP"] == 25


def test_unseen_curves_have_every_stage_and_the_mean():
    points = curves.build_unseen_table({"A": build_run()})
    expected = {"u": [10, 20, 30], "v": [30, 20, 50], "Unseen-Avg": [20, 20, 40]}
    assert points.groupby("column").value.agg(list).to_dict() == expected


def test_mean_with_an_unavailable_score_is_unavailable():
    run = remove_score(build_run(), 3, "u")
    assert np.isnan(get_map_by_column(final_scores({"A": run}))["Unseen-Avg"])
    points = curves.build_unseen_table({"A": run}).query("column == 'Unseen-Avg'")
    np.testing.assert_equal(points.value.to_numpy(), [20, 20, np.nan])
    values = final_scores({"A": [run, build_run(seed=1)]}, ["Unseen-Avg"], ["mAP"])
    assert "| A | n/a |" in Table("T", values, "Source").to_markdown()
    stage_curve = compute_stage_curves({"A": [remove_score(run, 2, "a"), build_run(seed=1)]})
    np.testing.assert_equal(stage_curve.mAP.to_numpy(), [80, np.nan, 50])


def test_cmc_on_a_worked_example():
    run = build_run()
    ranks = {"dataset": [*"aaaabc"], "protocol": "general", "rank": [1, 1, 3, 12, 2, 1]}
    run.queries = pd.DataFrame(ranks)
    assert run.compute_cmc()["a", "general"].tolist() == [50, 50, *[75] * 9, 100]
    assert compute_cmc_curves({"A": run}).accuracy[:3].tolist() == pytest.approx([150 / 3, 250 / 3, 275 / 3])
    with pytest.raises(score.ScoreError, match="max_rank=0"):
        run.compute_cmc(0)


def test_every_stream_is_listed_as_an_order():
    streams = dict.fromkeys(["order1", "order3", "reversed", "consistent1", "consistent3"], ())
    assert orders.list_orders(streams) == ["order1", "order3", "reversed"]
    assert orders.list_orders(streams, consistent=True) == ["consistent1", "consistent3"]


def test_mean_over_three_orders():
    offsets = {"abc": 0, "cba": 3, "bca": 9}
    runs_by_order = {order: {"A": build_run(order, offset)} for order, offset in offsets.items()}
    assert get_map_by_column(orders.build_orders_table(runs_by_order)) == {"abc": 50, "cba": 53, "bca": 59, "Mean": 54}


@pytest.mark.parametrize("options", [{"order": "abu"}, {"seed": 1}, {"rerank": True}])
def test_order_with_other_datasets_seeds_or_options_is_not_averaged(options, capsys):
    runs_by_order = {"first": {"A": build_run()}, "second": {"A": build_run(**options)}}
    with pytest.raises(score.ScoreError, match="'second'"):
        orders.average_over_orders(runs_by_order)
    assert list(orders.select_permutations(runs_by_order)) == ["first"]
    assert "omits second" in capsys.readouterr().err


def test_saved_run_gives_the_report_of_the_cached_run(train, stream, tmp_path):
    run = train(data=stream[:2], unseen=stream[2:], out=tmp_path / "run")
    saved_run = score.load_run(tmp_path / "run")
    for build_table in (build_metrics_table, curves.build_cmc_table, curves.build_unseen_table):
        expected = build_table({"A": run})
        assert expected.value.notna().all()
        pd.testing.assert_frame_equal(build_table({"A": saved_run}), expected)
    recorded_ranks = run.scores("last")[["rank1", "rank5", "rank10"]].T
    np.testing.assert_allclose(saved_run.compute_cmc().loc[[1, 5, 10]], recorded_ranks)
    assert saved_run.summary().mAP["FWT"] == pytest.approx(run.matrix().loc[1, "b"].mean())


def test_cached_scores_without_minp_are_completed(train, stream, tmp_path):
    expected = train(data=stream[:1], store=tmp_path).results
    (path,) = tmp_path.glob("stages/*/scores/*.json")
    scores = read_record(path)
    del scores["general"]["mINP"]
    write_record(path, scores)
    pd.testing.assert_frame_equal(train(data=stream[:1], store=tmp_path).results, expected)


def test_format_1_run_has_only_its_recorded_ranks(tmp_path):
    run = load_archived_run("format1", tmp_path)
    curve = compute_cmc_curves({"A": run}).set_index("rank").accuracy.dropna()
    assert curve.to_dict() == {rank: run.results[f"rank{rank}"].mean() for rank in (1, 5, 10)}
    assert "unavailable" in repr(run)


def test_format_2_run_has_cmc_and_no_minp(tmp_path):
    run = load_archived_run("format2", tmp_path)
    np.testing.assert_allclose(run.compute_cmc().loc[5], run.scores("last").rank5)
    assert run.summary().mINP.isna().all()
    assert "unavailable" in repr(run)


def test_format_2_scorecard_has_cmc_and_shows_what_it_lacks():
    card = read_scorecard(next((ROOT / "tests/scorecards").glob("photo-vit-score-0-*")))
    runs = {"A": card}
    cmc = card.compute_cmc()
    np.testing.assert_allclose(cmc.loc[10], card.scores("last").rank10)
    assert cmc.iloc[-1].eq(100).all()
    for values in (build_metrics_table(runs).query("column == 'mINP'"), final_scores(runs, ["FWT"], ["mAP"])):
        markdown = Table("T", values, "Source").to_markdown()
        assert "| A | n/a |" in markdown
        assert "n/a: unavailable" in markdown
    figure = curves.plot_unseen_curves(runs)
    assert [ax.get_title() for ax in figure.axes] == ["Unseen-Avg\nA: unavailable"]
    plt.close(figure)


@pytest.mark.parametrize(
    ("option", "phrase"), [("rerank", "k-reciprocal re-ranking"), ("camera_centering", "camera centering")]
)
def test_evaluation_option_retrains_nothing_and_is_named_by_each_table(option, phrase, train, stream, tmp_path):
    plain_run, run = train(), train(out=tmp_path / "run", **{option: True})
    assert get_stage_keys(run) == get_stage_keys(plain_run)
    table = score.load_dataset(stream[2])
    query, gallery = table.query("split == 'query'"), table.query("split == 'gallery'")
    encoder = score.load_encoder(run, "cpu", "float32")
    features = encoder.embed(query.path), encoder.embed(gallery.path)
    for actual, options in ((plain_run, {}), (run, {option: True})):
        expected = score.evaluate(*features, query, gallery, **options)
        assert actual.scores("last").mAP.iloc[-1] == pytest.approx(expected.mAP)
    assert phrase in repr(score.load_run(tmp_path / "run"))

    assert "Evaluated with" not in Table("T", final_scores({"A": plain_run}), "Source").to_markdown()
    for build_table in (final_scores, build_metrics_table, build_summary_table):
        values = build_table({"A": plain_run, "B": run})
        table = Table("T", values, "Source", read_published_table("table_01"), comparable=True)
        assert f"Evaluated with {phrase}: B." in table.to_markdown()
        assert f"Evaluated with {phrase}: B." in table.to_latex()
        columns = pd.read_csv(io.StringIO(table.to_csv()))
        assert set(columns.query("row == 'B'").postprocessing) == {phrase}
        assert "published" not in columns
    assert select_comparable_pairs({"B": ([run], [plain_run])}) == {}
    with pytest.raises(score.ScoreError, match="row A differ in rerank"):
        final_scores({"A": [plain_run, run]})
