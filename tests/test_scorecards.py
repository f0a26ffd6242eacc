"""A scorecard (a run's cached metrics) replaces training only while training would give the same numbers."""

import json
import lzma
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from helpers import replace_text

from score.errors import ScoreError
from score.report.scores import build_summary_table, compute_differences, final_scores
from score.study import Study, pipeline
from score.study.scorecards import cards as scorecards

USER_METHOD_SOURCE = """
import score


class UserMethod(score.Method):
    def losses(self, batch):
        with open("weight.txt") as file:
            weight = float(file.read())
        return {name: weight * term for name, term in super().losses(batch).items()}
"""


def create_study(**section):
    streams = {"order1": ["a", "b"]}
    section = {"base": "smoke", "streams": streams, "unseen": [], "executor": "here", "scorecards": True} | section
    params = {"methods": ["sft", "score", "joint"], "profiles": {"custom": section}}
    Path("params.yaml").write_text(yaml.safe_dump(params))
    return Study("custom")


def score_with_empty_store(**section):
    """Delete the cache but not the scorecards, and return a new study and its runs by table row."""
    shutil.rmtree("data/store", ignore_errors=True)
    study = create_study(**section)
    return study, study.scores(study.methods())


def list_scorecard_rows(runs):
    return [row for row, (run,) in runs.items() if isinstance(run, scorecards.Scorecard)]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, stream):
    monkeypatch.chdir(tmp_path)
    for directory in stream[:2]:
        shutil.copytree(directory, directory.name)


def test_scorecards_give_the_same_tables_without_training_and_are_logged(capsys):
    _, trained = score_with_empty_store()
    study, cards = score_with_empty_store()
    assert (list_scorecard_rows(trained), list_scorecard_rows(cards)) == ([], ["SFT", "SCORE", "JointTrain"])
    assert not Path("data/store/stages").exists()
    assert "3 of 3 runs are read from data/scorecards" in capsys.readouterr().err
    assert study.reference_rows == {"JointTrain"}
    assert study.source.endswith("(profile custom), read from scorecards")
    pd.testing.assert_frame_equal(build_summary_table(cards), build_summary_table(trained), check_exact=True)
    expected = compute_differences({"": (trained["SCORE"], trained["SFT"])}, ["Overall"])
    actual = compute_differences({"": (cards["SCORE"], trained["SFT"])}, ["Overall"])
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    with pytest.raises(ScoreError, match="has no weights"):
        cards["SFT"][0].save("out")


def test_cache_takes_precedence_and_scorecards_have_no_absolute_path(tmp_path):
    study, _ = score_with_empty_store(methods=["sft"], streams={"order1": [str(tmp_path / "a")]})
    (path,) = Path(scorecards.DIRECTORY).iterdir()
    original_bytes = path.read_bytes()
    assert list_scorecard_rows(study.scores(study.methods())) == []
    assert "scorecards" not in study.source
    assert path.read_bytes() == original_bytes
    assert str(tmp_path) not in lzma.decompress(original_bytes).decode()


def test_no_scorecard_is_written_when_disabled():
    score_with_empty_store(methods=["sft"], scorecards=False)
    assert not Path(scorecards.DIRECTORY).exists()


@pytest.mark.parametrize("change", ["setting", "seed", "training image", "test image", "code", "file read"])
def test_change_that_can_affect_scores_invalidates_the_scorecard(change):
    Path("user_method.py").write_text(USER_METHOD_SOURCE)
    Path("weight.txt").write_text("1")
    section = {"methods": ["user_method.py:UserMethod"]}
    score_with_empty_store(**section)
    assert list_scorecard_rows(score_with_empty_store(**section)[1]) == ["UserMethod"]
    section |= {"setting": {"settings": {"later_epochs": 2}}, "seed": {"seeds": [1]}}.get(change, {})
    if name := {"training image": "0_0", "test image": "9_7"}.get(change):
        shutil.copy(f"a/images/{name}.bmp", f"b/images/{name}.bmp")
    if change == "code":
        Path("user_method.py").write_text(replace_text(USER_METHOD_SOURCE, "* term", "* term * 2"))
    if change == "file read":
        Path("weight.txt").write_text("2")
    assert list_scorecard_rows(score_with_empty_store(**section)[1]) == []


def test_corrupt_scorecard_raises_with_its_filename():
    score_with_empty_store(methods=["sft"])
    (path,) = Path(scorecards.DIRECTORY).iterdir()
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ScoreError, match=f"{path.name} is damaged"):
        score_with_empty_store(methods=["sft"])


def set_scores(card, value):
    for row in card["run"]["results"]:
        row["mAP"] = value


EDITS_BY_MESSAGE = {
    "its method is dkc": lambda card: card["run"].update(method="dkc"),
    "it has lr=7": lambda card: card["run"]["settings"].update(lr=7),
    "trained on other data": lambda card: card["run"]["stages"][0].update(data=[]),
    "tested on other data": lambda card: card["run"]["datasets"][0].update(test="0"),
    "not the means of its queries": lambda card: set_scores(card, 99.0),
}


def test_edited_or_renamed_scorecard_raises_with_or_without_a_checksum():
    study, _ = score_with_empty_store(methods=["sft"])
    shutil.rmtree("data/store")
    (path,) = Path(scorecards.DIRECTORY).iterdir()
    original = path.read_bytes()
    for message, edit in EDITS_BY_MESSAGE.items():
        card = json.loads(lzma.decompress(original))
        edit(card)
        path.write_bytes(lzma.compress(json.dumps(card).encode()))
        with pytest.raises(ScoreError, match="was edited or renamed"):
            study.scores(study.methods())
        del card["checksum"]  # as release 0.6.0 wrote them
        for stage in card["run"]["stages"]:
            del stage["sources"]
        path.write_bytes(lzma.compress(json.dumps(card).encode()))
        with pytest.raises(ScoreError, match=message):
            study.scores(study.methods())
    renamed_path = path.with_name(f"sft-{'0' * 20}.json.xz")
    renamed_path.write_bytes(original)
    with pytest.raises(ScoreError, match="was edited or renamed"):
        scorecards.read_scorecard(renamed_path)


def test_scorecard_of_private_data_has_no_label_filename_or_absolute_path(tmp_path, tmp_path_factory):
    manifest = pd.read_csv("a/manifest.csv")
    manifest.assign(person="Surname" + manifest.person.astype(str)).to_csv("a/manifest.csv", index=False)
    external = tmp_path_factory.mktemp("external")
    source = replace_text(USER_METHOD_SOURCE, "    def losses", "    prior: str = ''\n\n    def losses")
    (external / "user_method.py").write_text(source)
    Path("weight.txt").write_text("1")
    section = {"methods": [{"method": f"{external}/user_method.py:UserMethod", "prior": str(external / "prior")}]}
    score_with_empty_store(**section)
    (path,) = Path(scorecards.DIRECTORY).iterdir()
    text = lzma.decompress(path.read_bytes()).decode() + Path("data/dataset_hashes.json").read_text()
    assert [word for word in ("Surname", ".bmp", '"/') if word in text] == []
    assert list_scorecard_rows(score_with_empty_store(**section)[1]) == ["UserMethod"]


def test_scorecards_work_without_the_datasets_and_log_their_absence(capsys):
    _, trained = score_with_empty_store(methods=["sft", "joint"])
    shutil.rmtree("a")
    study, cards = score_with_empty_store(methods=["sft", "joint"])
    pd.testing.assert_frame_equal(build_summary_table(cards), build_summary_table(trained), check_exact=True)
    assert "Absent datasets, against which the scorecards were not checked: a." in capsys.readouterr().err
    assert study.source == "Measured on your own data (profile custom), read from scorecards"
    assert list(pipeline.hash_datasets("custom", study.params)) == ["a", "b"]
    with pytest.raises(ScoreError, match=r"(?s)No scorecard .* of SCORE \(seed 0\).*There is no dataset at a"):
        score_with_empty_store(methods=["sft", "score"])


def test_source_says_when_only_some_rows_are_scorecards():
    score_with_empty_store(methods=["sft"])
    study, _ = score_with_empty_store(methods=["sft", "joint"])
    assert study.source.endswith(", partly read from scorecards")


def test_curves_end_at_the_overall_scores():
    study, runs = score_with_empty_store(methods=["sft", "joint"], seeds=[0, 1])
    study.write_curves(runs)
    overall = final_scores(runs, ["Overall"]).pivot_table("value", "row", "metric")
    cmc = pd.read_csv(study.directory / "curves_cmc.csv").pivot(index="row", columns="rank", values="accuracy")
    assert cmc[1].to_dict() == pytest.approx(overall["R@1"].to_dict(), abs=0.001)
    expected_rank5 = sum(run.scores("last").rank5.mean() for run in runs["SFT"]) / 2
    assert cmc.loc["SFT", 5] == pytest.approx(expected_rank5, abs=0.001)
    stages = pd.read_csv(study.directory / "curves_stages.csv")
    assert stages[["row", "stage"]].to_numpy().tolist() == [["SFT", 1], ["SFT", 2]]
    assert stages.mAP.iloc[-1] == pytest.approx(overall.mAP["SFT"], abs=0.001)


def test_committed_scorecards_match_the_committed_rows_and_tables():
    root = Path(__file__).parents[1]
    shutil.copy(root / "params.yaml", ".")
    shutil.copytree(root / scorecards.DIRECTORY, scorecards.DIRECTORY)
    shutil.copy(root / "data/dataset_hashes.json", "data")
    unused_paths = set(Path(scorecards.DIRECTORY).absolute().iterdir())
    sections = yaml.safe_load(Path("params.yaml").read_text())["profiles"]
    for profile in [name for name, section in sections.items() if section.get("scorecards")]:
        study = Study(profile)  # a row without a scorecard fails, since no dataset is present
        assert len(pipeline.hash_datasets(profile, study.params)) >= len(study.profile.streams["order1"])
        runs = study.scores(study.methods())
        if study.get_ablations():
            runs |= study.scores(study.get_ablations(), study.params.ablation_seeds)
        unused_paths -= {card.directory for cards in runs.values() for card in cards}
        actual = build_summary_table(runs).groupby(["row", "column"]).value.mean()
        table = pd.read_csv(root / "figures" / profile / "table_evidence.csv").set_index(["row", "column"])
        assert actual.to_dict() == pytest.approx(table["mean"].to_dict(), abs=0.001)
    assert not unused_paths
