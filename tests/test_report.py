"""Result tables: captions, published values, rank highlighting, and escaping for LaTeX, Markdown and CSV."""

import io
import shutil
import subprocess

import pandas as pd
import pytest

import score
from score.report.scores import build_summary_table, final_scores
from score.report.tables import Table, read_published_table

SPECIAL_CHARACTERS = r"=my_method & 100% {\input{x}} <b>|#$~^"


def build_scores(row, *seed_values):
    return pd.DataFrame({"row": row, "column": "Overall", "metric": "mAP", "value": seed_values})


@pytest.mark.parametrize("name", ["table_01", "table_02"])
def test_published_overall_score_is_the_mean_of_the_seven_columns(name):
    table = read_published_table(name).pivot(index=["row", "metric"], columns="column", values="value")
    assert len(table) == 24
    assert (table.drop(columns=["Consistent", "Changing", "Overall"]).mean(axis=1) - table.Overall).abs().max() < 0.11


def test_comparable_table_shows_measured_and_published_values_side_by_side():
    table = Table("T", build_scores("SCORE", 46.0, 48.0), "Real", read_published_table("table_06"), comparable=True)
    (section,) = table.build_sections()
    assert "2 seeds" in section.caption
    assert section.cells.text.tolist()[:3] == ["47.0 ± 1.4", "47.8", "-0.8"]
    assert "DASK+DLCR (quoted, not run)" in set(section.cells.row)
    assert pd.read_csv(io.StringIO(table.to_csv())).difference.tolist() == [-0.8]


def test_best_is_bold_and_second_is_underlined_excluding_reference_rows():
    scores = pd.concat(
        build_scores(row, value) for row, value in {"Joint": 9.0, "a": 1.0, "b": 3.04, "c": 2.96, "d": 2.0}.items()
    )
    two_columns = pd.concat([scores, scores.assign(column="FM")])
    table = Table("Table 1: results", two_columns, "Source", label="mine-01", reference_rows={"Joint"})
    latex = table.to_latex()
    for line in [r"Joint & 9.0 & 9.0", r"a & 1.0 & \textbf{1.0}", r"c & \textbf{3.0} & 3.0"]:
        assert line in latex
    assert r"d & \underline{2.0} & \underline{2.0}" in latex
    assert r"\caption{results." in latex
    assert r"\label{tab:mine-01}" in latex
    assert "| b | **3.0** | 3.0 |" in table.to_markdown()


def test_name_that_latex_cannot_typeset_raises():
    with pytest.raises(score.ScoreError, match="商场"):
        Table("T", build_scores("商场", 1.0), "Source").to_latex()


def test_incomparable_table_shows_published_values_separately():
    table = Table("T", build_scores("SCORE", 46.0), "Synthetic", read_published_table("table_06"))
    (measured_caption, _), (published_caption, _) = table.build_sections()
    assert "Synthetic" in measured_caption
    assert "Not comparable" in published_caption
    assert "published" not in table.to_csv()
    assert "DLCR" not in table.to_latex()


def test_columns_follow_the_order_of_the_paper(train):
    columns = final_scores({"SCORE": train()}).column.unique().tolist()
    assert columns == ["a", "b same", "c", "Consistent", "b changed", "Changing", "Overall"]


def test_user_text_is_escaped():
    table = Table(SPECIAL_CHARACTERS, build_scores(SPECIAL_CHARACTERS, 1.0), "Source")
    assert r"\input" not in table.to_latex()
    assert "<b>" not in table.to_markdown()
    assert pd.read_csv(io.StringIO(table.to_csv())).row[0] == f" {SPECIAL_CHARACTERS}"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    table = Table(
        f"A → {SPECIAL_CHARACTERS} αβΣΩμµο Müller Jöřg İñço Łaß x²",
        build_scores(f"[{SPECIAL_CHARACTERS}", 1.0, 2.0),
        "Source",
        read_published_table("table_01"),
    )
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    document += rf"\begin{{document}}{table.to_latex()}\end{{document}}"
    (tmp_path / "t.tex").write_text(document)
    subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "t.pdf").stat().st_size > 1000


def test_caption_identifies_rows_with_fewer_seeds():
    scores = pd.concat([build_scores("a", 1.0, 2.0, 3.0), build_scores("b", 5.0)])
    assert "over 3 seeds, or one seed where there is no ±" in Table("T", scores, "Source").build_sections()[0].caption
    differences = pd.concat(
        [build_scores("a", 1.0).assign(covers="seeds and people"), build_scores("b", 1.0).assign(covers="people only")]
    )
    caption = Table("T", differences.assign(low=0, high=2), "Source").build_sections()[0].caption
    assert "over seeds and people (a), and over people only (b)." in caption


def test_summary_table_matches_the_run_and_has_no_stage_columns_for_joint_training(train):
    run = train("sft")
    summary = build_summary_table({"SFT": run, "Joint": train("joint")}).set_index(["row", "column"]).value
    cross_model_map = run.embedded_once().query("gallery == 'once, with the map'").mAP.mean()
    expected = [run.matrix().iloc[0, 0], run.summary().mAP["overall"], run.summary().mAP["FM"], cross_model_map]
    assert summary["SFT"][["After stage 1", "Overall", "FM", "Embedded once"]].tolist() == pytest.approx(expected)
    assert summary["Joint"].index[[0, -1]].tolist() == ["a", "Overall"]
