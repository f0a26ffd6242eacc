"""`score.compare`: differences between runs, and their confidence intervals."""

import copy
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import edit_file

import score
from score.cache.versions import get_training_version
from score.cli import main
from score.methods.loader import load_method
from score.runs import comparison
from score.runs.results import Run
from score.study import Study
from score.study.scorecards.cards import read_scorecard

PROJECT_ROOT = Path(__file__).parents[1]
NUM_IDENTITIES = 40
QUERIES_PER_IDENTITY = 3
QUERIES = pd.DataFrame(
    [
        ("a", "general", f"{identity}/{index}", str(identity))
        for identity in range(NUM_IDENTITIES)
        for index in range(QUERIES_PER_IDENTITY)
    ],
    columns=comparison.QUERY_COLUMNS,
)


def create_run(method, seed, average_precisions):
    datasets = [{"name": "a", "protocols": ["general"], "learned_at": 1, "test": "hash"}]
    settings = {"seed": seed, "epochs": 0, "height": 16, "width": 8, "backbone": "tiny", "weights": "none"}
    run = Run({"method": method, "settings": settings, "datasets": datasets, "stages": [], "results": []}, Path())
    run.queries = QUERIES.assign(AP=average_precisions, rank=1)
    return run


def simulate_coverage(seed_std, identity_std, num_seeds, num_trials):
    """Return the fraction of intervals that contain the true difference of 2, and their mean width."""
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(num_trials):
        shared_means = rng.normal(50, 20, NUM_IDENTITIES)
        run_groups = []
        for method, gain in [("candidate", 2), ("baseline", 0)]:
            identity_means = shared_means + gain + rng.normal(0, identity_std, NUM_IDENTITIES)
            runs = []
            for seed in range(num_seeds):
                query_means = identity_means.repeat(QUERIES_PER_IDENTITY) + rng.normal(0, seed_std)
                runs.append(create_run(method, seed, query_means + rng.normal(0, 2, len(QUERIES))))
            run_groups.append(runs)
        interval = comparison.build_comparison(*run_groups)[0].iloc[0]
        trials.append((interval.low <= 2 <= interval.high, interval.high - interval.low))
    return np.mean(trials, axis=0)


@pytest.mark.parametrize(("seed_std", "identity_std"), [(2, 0), (0, 8), (1, 5)])
def test_interval_has_95_percent_coverage(seed_std, identity_std, monkeypatch):
    monkeypatch.setattr(comparison, "NUM_RESAMPLES", 300)
    coverage, width = simulate_coverage(seed_std, identity_std, num_seeds=3, num_trials=120)
    assert 0.9 <= coverage <= 0.995
    assert width < 11, "An unpaired interval would be 18 wide, because of the variance between identities."


def test_differences_match_the_summary_in_python_and_the_cli(train, tmp_path, capsys):
    runs_by_method = {
        method: [train(method, seed=seed, out=tmp_path / f"{method}{seed}") for seed in (0, 1)]
        for method in ("score", "sft")
    }
    differences = score.compare(*runs_by_method.values()).query("metric == 'mAP'").set_index("column")
    score_map, sft_map = (np.mean([run.summary().mAP["overall"] for run in runs]) for runs in runs_by_method.values())
    assert differences.difference["Overall"] == pytest.approx(score_map - sft_map)
    assert differences.index.tolist() == ["a", "b same", "b changed", "c", "Consistent", "Changing", "Overall"]
    directories = [str(tmp_path / name) for name in ("score0", "score1", "sft0", "sft1")]
    assert main(["compare", *directories[:2], "--against", *directories[2:]]) == 0
    output = capsys.readouterr().out
    assert "over seeds and people" in output
    assert f"{differences.low['Overall']:.1f}" in output
    assert set(score.compare(directories[0], directories[2]).covers) == {"people only"}


def test_incompatible_runs_raise(train, stream):
    for run_groups, message in [
        (([train(), train()], train("sft")), "same seed twice"),
        (([train(), train(seed=1, beta=1)], train("sft")), "differ in beta"),
        (([train(), train("sft", seed=1)], train("sft")), "differ in method"),
        (([train(), train(seed=1, data=stream[::-1])], train("sft")), "differ in their training datasets"),
        ((train(), train(data=stream[:2])), r"trained on different datasets: \['a', 'b', 'c'\] and \['a', 'b'\]"),
        ((train(), train(data=stream[:2], unseen=stream[2:])), "trained on different datasets"),
    ]:
        with pytest.raises(score.ScoreError, match=message):
            score.compare(*run_groups)


def get_overall_difference(runs, against):
    return score.compare(runs, against).query("column == 'Overall' and metric == 'mAP'").difference.item()


def get_overall_map(run):
    return run.summary().mAP["overall"]


def copy_run(run):
    """Return a run without an evaluator, whose record can be edited."""
    copied = replace(run.detach(), record=copy.deepcopy(run.record))
    copied.queries = run.queries
    return copied


def replace_image(directory, name):
    shutil.copy(directory / "images/1_1.bmp", directory / f"images/{name}.bmp")
    with (directory / f"images/{name}.bmp").open("r+b") as file:
        file.seek(-8, 2)
        file.write(bytes(8))


@pytest.mark.parametrize(
    ("edit_manifest", "message"),
    [
        (lambda table: table.drop(index=79), r"different galleries \(24 and 23 images\)"),
        (lambda table: table.drop(index=72), r"different queries \(8 and 7 images\)"),
        (lambda table: table.drop(columns="camera"), "different camera labels"),
        (lambda table: table.assign(outfit=table.index // 2 % 2), "different outfit labels"),
        (lambda table: table.drop(index=0), "trained on different images or labels of a"),
    ],
)
def test_different_data_under_one_name_raises(edit_manifest, message, train, stream, tmp_path):
    directory = shutil.copytree(stream[0], tmp_path / "a")
    edit_manifest(pd.read_csv(directory / "manifest.csv")).to_csv(directory / "manifest.csv", index=False)
    with pytest.raises(score.ScoreError, match=message):
        score.compare(train("sft", stream[:1]), train("sft", directory, height=24))


@pytest.mark.parametrize(("image_name", "message"), [("9_7", "different contents"), ("0_0", "trained on different")])
def test_different_pixels_raise_also_for_runs_without_training_hashes(image_name, message, train, stream, tmp_path):
    directory = shutil.copytree(stream[0], tmp_path / "a")
    replace_image(directory, image_name)
    runs = [copy_run(train("sft", data)) for data in (stream[0], directory)]
    for run in runs:
        with pytest.raises(score.ScoreError, match=message):
            score.compare(*runs)
        del run.record["datasets"][0]["train"]
    with pytest.raises(score.ScoreError, match=message):
        score.compare(*runs)


def test_joint_training_other_orders_sizes_and_untrained_weights_are_comparable(train, stream):
    baseline = train("sft")
    for run in (train("joint"), train("sft", stream[::-1]), train("sft", height=24), train("sft", epochs=0)):
        assert get_overall_difference(run, baseline) == pytest.approx(get_overall_map(run) - get_overall_map(baseline))


def test_unseen_set_of_one_side_is_left_out_with_a_note(train, stream, capsys):
    run, baseline = train(data=stream[:1], unseen=stream[1:]), train("sft", stream[:1], unseen=stream[2:])
    for sides in [(run, baseline), (baseline, run)]:
        table = score.compare(*sides).query("metric == 'mAP'").set_index("column")
        assert table.index.tolist() == ["a", "c", "Overall", "Unseen-Avg"]
        assert table.difference["Unseen-Avg"] == table.difference["c"]
        assert "not every run was scored on them: b." in capsys.readouterr().err


def test_missing_cameras_are_noted_in_python_and_the_cli(train, stream, tmp_path, capsys):
    directory = shutil.copytree(stream[0], tmp_path / "a")
    pd.read_csv(directory / "manifest.csv").drop(columns="camera").to_csv(directory / "manifest.csv", index=False)
    runs = [train(method, directory, out=tmp_path / method) for method in ("score", "sft")]
    capsys.readouterr()
    score.compare(*runs)
    assert capsys.readouterr().err.count("a has no cameras") == 1
    assert main(["compare", str(tmp_path / "score"), "--against", str(tmp_path / "sft")]) == 0
    assert "a has no cameras" in capsys.readouterr().out


def test_other_version_of_a_builtin_method_or_of_evaluation_raises(train):
    earlier = copy_run(train("sft", seed=1))
    earlier.record["stages"][0]["code"] = "earlier"
    with pytest.raises(score.ScoreError, match="differ in the version of the code that trained sft"):
        score.compare([train("sft"), earlier], train())
    with pytest.raises(score.ScoreError, match="different versions of the package's code for sft"):
        score.compare(train("sft"), earlier)
    score.compare(train(), earlier)
    earlier.record["evaluation_code"]["evaluation"] = "earlier"
    with pytest.raises(score.ScoreError, match="different versions of the evaluation code"):
        score.compare(train(), earlier)


@pytest.mark.parametrize(("filename", "message"), [("mine.py", "version of the code"), ("gain.txt", "file gain.txt")])
def test_edited_user_method_is_a_baseline_and_not_a_seed(filename, message, train, stream, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gain.txt").write_text("1.0")
    Path("mine.py").write_text(
        "import pathlib, score\nclass Mine(score.Method):\n    def losses(self, batch):\n"
        "        return {'base': 1.0 * float(pathlib.Path('gain.txt').read_text()) * self.base_loss(batch)}\n"
    )
    earlier = train("mine.py:Mine", stream[:1])
    edit_file(Path(filename), "1.0", "3.0")
    edited = train("mine.py:Mine", stream[:1], seed=1)
    assert get_overall_difference(edited, earlier) == pytest.approx(get_overall_map(edited) - get_overall_map(earlier))
    with pytest.raises(score.ScoreError, match=message):
        score.compare([earlier, edited], train("sft", stream[:1]))


def test_runs_of_earlier_formats_are_comparable_with_new_ones(train, stream, tmp_path, capsys):
    for name in ("format1", "format2"):
        with tarfile.open(PROJECT_ROOT / f"tests/{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    old_run = score.load_run(tmp_path / "format2/run")
    new_run = train("sft", [tmp_path / "format2/a", tmp_path / "format2/b"])
    expected = get_overall_map(old_run) - get_overall_map(new_run)
    assert get_overall_difference(old_run, new_run) == pytest.approx(expected, abs=1e-4)
    assert "Not checked, because a run of an earlier release" in capsys.readouterr().err

    continued = score.train(after=tmp_path / "format1/run", data=stream[1], store=tmp_path / "store")
    new_run = train("sft", [tmp_path / "format1/a", stream[1]])
    expected = get_overall_map(continued) - get_overall_map(new_run)
    assert get_overall_difference(continued, new_run) == pytest.approx(expected, abs=1e-4)


def test_committed_scorecards_are_comparable_with_each_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PROJECT_ROOT / "params.yaml", ".")
    shutil.copytree(PROJECT_ROOT / "data/scorecards", "data/scorecards")
    shutil.copy(PROJECT_ROOT / "data/dataset_hashes.json", "data")
    for profile in ("photo-vit", "photo-vit-swapped", "photo", "photo-swapped"):
        study = Study(profile)
        control, *others = (runs[0] for runs in study.scores(study.methods()).values())
        comparison.check_same_data([control, *others])
        for card in others:
            comparison.check_same_builtin_code(card, control)


def test_format_2_scorecards_are_comparable_with_each_other_and_with_new_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PROJECT_ROOT / "params.yaml", ".")
    shutil.copytree(PROJECT_ROOT / "tests/scorecards", "data/scorecards")
    shutil.copy(PROJECT_ROOT / "data/dataset_hashes.json", "data")
    configs = {
        "control": {"method": "sft", "fusion": 0.5, "second_view": True, "short_batch": 0},
        "SCORE": {"method": "score", "short_batch": 0},
    }
    control, score_card = (runs[0] for runs in Study("photo-vit").scores(configs).values())
    comparison.check_same_builtin_code(score_card, control)
    expected = get_overall_map(score_card) - get_overall_map(control)
    assert get_overall_difference(score_card, control) == pytest.approx(expected, abs=1e-4)
    current_version = get_training_version(load_method("sft").method_class, False).version
    assert read_scorecard(control.directory).record["stages"][0]["code"] != current_version
    assert {stage["code"] for stage in control.record["stages"]} == {current_version}
