"""The benchmark commands finish and compute their figures correctly. No test depends on real timings."""

import io
import re
import sys
from contextlib import nullcontext, redirect_stdout
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import (
    chance,
    conventional_run,
    evaluation,
    galleries,
    gpu,
    order1,
    parts,
    recipes,
    time_to_accuracy,
    timing,
    training,
    workload,
)
from score import cli
from score.config import load_profile
from score.data.loading import open_dataset
from score.data.readers.layout import ReaderOptions


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    """Return a function that runs one benchmark on miniature inputs. Each read of the mock clock adds ten seconds."""
    timestamps = count(0, 10)
    for module, name, value in [
        (timing, "read_clock", lambda: next(timestamps)),
        (order1, "read_clock", lambda: next(timestamps)),
        (workload, "NUM_BASE_IMAGES", 10),
        (training, "NUM_IDENTITIES", 8),
        (training, "NUM_IMAGES", 32),
        (parts, "IDENTITY_COUNTS", (8, 16)),
        (evaluation, "EMBEDDING_IMAGE_COUNTS", {"cpu": 8}),
        (evaluation, "RANKING_SIZES", {"miniature": (20, 3, 40, 200, 1.7)}),
        (order1, "DATASET_SIZES", dict.fromkeys(("first", "second"), (8, 32, 4, 4, 24))),
    ]:
        monkeypatch.setattr(module, name, value)

    def run_and_capture(row, *overrides):
        arguments = [row, "--profile", "smoke", "--rounds", "1", "--set", "device=cpu", *overrides]
        monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
        command.main()
        return capsys.readouterr().out

    return run_and_capture


@pytest.mark.parametrize(("row", "num_variants"), [("training", 3), ("parts", 6), ("embedding", 4)])
def test_every_variant_is_timed(run_benchmark, row, num_variants):
    assert len(re.findall(r"10000\.00 ms .* 1\.00x", run_benchmark(row))) == num_variants


def test_chunked_and_argsort_rankings_give_equal_scores(run_benchmark):
    assert re.search(r"mAP (\S+) and \1; Rank-1 (\S+) and \2\n", run_benchmark("ranking"))


def test_order1_extrapolates_the_skipped_epochs(run_benchmark):
    output = run_benchmark("order1", "epochs=9", "later_epochs=8", "later_rate=0.001")
    assert "evaluation: 70 s" in output
    assert f"schedule: {(70 + 10 * (6 + 5)) / 60:.1f} minutes" in output


def test_background_work_of_one_variant_is_not_charged_to_the_next(monkeypatch):
    current_time = 0.0
    pending_batches = 0

    def run_with_loader():
        nonlocal current_time, pending_batches
        current_time += 0.125
        pending_batches = 2

    def run_without_loader():
        """Take twice as long while the other variant's loader is still prefetching."""
        nonlocal current_time, pending_batches
        current_time += 0.125 if pending_batches else 0.0625
        pending_batches = max(0, pending_batches - 1)

    monkeypatch.setattr(timing, "read_clock", lambda: current_time)
    medians = timing.time_variants("", {"ours": run_without_loader, "conventional": run_with_loader}, 3)
    assert medians == {"ours": 0.0625, "conventional": 0.125}


def test_search_matches_an_exact_search(run_benchmark, monkeypatch):
    monkeypatch.setattr(galleries, "INDEX_SIZE", 2000)
    assert "the same top-10 matches" in run_benchmark("searching")


def test_gpu_command_on_cpu_skips_finished_suites(run_benchmark, tmp_path, monkeypatch, capsys):
    """The benchmark suites run in this process, on miniature inputs."""
    calls = []

    def run_in_process(arguments, log_path):
        calls.append(arguments)
        with log_path.open("w") as file, redirect_stdout(file):
            if arguments[0] == "benchmarks":
                command.main(arguments[1:])
        return 0

    monkeypatch.setattr(gpu, "run_suite", run_in_process)
    gpu.main(["--rehearse", "--out", str(tmp_path), "tests", "resnet-step"])
    gpu.main(["--rehearse", "--out", str(tmp_path)])
    assert len(calls) == len(gpu.SUITES) == len(list(tmp_path.glob("*.txt")))
    assert "test_vit" in (tmp_path / "vit-step.txt").read_text()
    assert "Extrapolated" in capsys.readouterr().out
    torch.use_deterministic_algorithms(False)
    with pytest.raises(SystemExit, match="no GPU") if not torch.cuda.is_available() else nullcontext():
        gpu.main(["--out", str(tmp_path)])


def test_both_pipelines_train_the_same_recipe_to_a_similar_accuracy(stream, monkeypatch, capsys):
    def run_in_process(module, arguments):
        with redirect_stdout(io.StringIO()) as output:
            (cli if module == "score" else conventional_run).main(arguments)
        return 10.0, output.getvalue()

    monkeypatch.setattr(time_to_accuracy, "run_module", run_in_process)
    network = ["backbone=tiny", "weights=none", "height=16", "width=8", "dropping=0", "device=cpu"]
    time_to_accuracy.main([str(stream[0]), "--set", *network, "people_per_batch=4", "epochs=3", "epoch_steps=5"])
    lines = re.findall(r"(\w+), seed 0: 10\.0 s, (\S+) mAP, which (\w+) 74\.5", capsys.readouterr().out)
    assert [name for name, _, _ in lines] == ["score", "conventional"]
    assert all((float(mean_ap) >= 74.5) == (verdict == "reaches") for _, mean_ap, verdict in lines)
    assert float(lines[0][1]) == pytest.approx(float(lines[1][1]), abs=10)


def test_chance_level_is_the_expected_average_precision_of_a_random_ranking(stream, monkeypatch):
    monkeypatch.setattr(chance, "NUM_REPEATS", 100)
    num_matches, gallery_size = 3, 21  # of 24 images, a query's own camera excludes 3
    harmonic_number = sum(1 / rank for rank in range(1, gallery_size + 1))
    expected = (num_matches - 1 + (gallery_size - num_matches) * harmonic_number / gallery_size) / (gallery_size - 1)
    (actual,) = chance.measure_chance(open_dataset(stream[0], ReaderOptions())).values()
    assert actual == pytest.approx(100 * expected, abs=1.5)


@pytest.mark.parametrize("profile", ["demo", "photo"])
def test_baseline_recipes_match_the_recorded_search(profile):
    search_names = [name for name, search in recipes.SEARCHES.items() if search.profile == profile]
    results = pd.read_csv(Path(__file__).parents[1] / "docs/recipes.csv")
    chosen = results[results.search.isin(search_names) & results.chosen]
    not_searched = {"dkp++"} if profile == "photo" else set()
    assert set(chosen.method) == {"sft", *recipes.BASELINES} - not_searched
    for row in chosen.itertuples():
        recipe = load_profile(profile).recipes.get(row.method, {})
        assert recipe.get("scale", 1) == row.scale, row.method
