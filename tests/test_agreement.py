"""The line with which the demo pipeline compares its Table 1 with the committed one."""

import subprocess
from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest

from score.study import agreement

ROOT = Path(__file__).parents[1]


@pytest.fixture
def table_path(tmp_path, monkeypatch):
    """The path of Table 1 in a repository that has committed it."""
    path = tmp_path / agreement.TABLE_PATH
    path.parent.mkdir(parents=True)
    path.write_bytes((ROOT / agreement.TABLE_PATH).read_bytes())
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Add Table 1"]):
        subprocess.run(["git", *arguments], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setattr(agreement, "find_project_root", lambda: tmp_path)
    return path


def test_seed_spread_is_that_of_the_measured_seeds():
    cells = agreement.parse_map_cells((ROOT / agreement.TABLE_PATH).read_bytes())
    rows = pd.read_csv(ROOT / "docs/accuracy.csv").query("profile == 'demo'")
    seeds = rows.pivot(index=["run", "measure"], columns="seed", values="value").reindex(cells.index)
    deviations = [agreement.compute_deviation(seeds[first], seeds[second]) for first, second in combinations(seeds, 2)]
    margins = list(agreement.SEED_SPREAD) - pd.DataFrame(deviations).max()
    assert margins.between(-1e-6, 0.1).all()


@pytest.mark.parametrize(
    ("selection", "shift", "expected"),
    [
        ("row == 'SFT'", 0, "agrees with the committed one: its mAP differs by 0.0 per test set on average"),
        ("row == 'SFT'", 5, "agrees with the committed one"),
        ("row == 'SFT'", 6, "does NOT agree"),
        ("row == 'SFT' and column == 'syn-market'", -15, "does NOT agree"),
        ("metric == 'mAP'", 3, "does NOT agree with the committed one: its mAP differs by 3.0 per test set"),
    ],
)
def test_verdict_follows_each_limit(table_path, selection, shift, expected):
    table = pd.read_csv(table_path)
    table.loc[table.eval(selection), "mean"] += shift
    table.to_csv(table_path, index=False)
    assert expected in agreement.describe_agreement()


def test_table_with_other_rows_is_not_compared(table_path):
    table = pd.read_csv(table_path)
    table.assign(row="my " + table.row).to_csv(table_path, index=False)
    assert "no cell in common" in agreement.describe_agreement()
