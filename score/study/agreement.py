"""Compare the demo's new Table 1 with the committed one, which another CPU or precision does not reproduce exactly."""

import io
import subprocess
from typing import NamedTuple

import pandas as pd

from score.io.paths import find_project_root

TABLE_PATH = "figures/demo/table_01.csv"
AVERAGE_COLUMNS = ["Consistent", "Changing", "Overall"]


class Deviation(NamedTuple):
    """The absolute mAP differences between two versions of a table.

    Attributes:
        mean_cell: The mean over all rows and test sets.
        max_cell: The largest on one test set.
        max_overall: The largest in the column Overall.
    """

    mean_cell: float
    max_cell: float
    max_overall: float


SEED_SPREAD = Deviation(2.8, 14.3, 5.6)
"""The largest deviations between two seeds in docs/accuracy.csv, rounded up."""


def compute_deviation(first: pd.Series, second: pd.Series) -> Deviation:
    """Compare two series of mAP values that are indexed by (row, column), over the cells that both have."""
    differences = (first - second).abs().dropna()
    columns = differences.index.get_level_values(1)
    cell_differences = differences[~columns.isin(AVERAGE_COLUMNS)]
    return Deviation(cell_differences.mean(), cell_differences.max(), differences[columns == "Overall"].max())


def parse_map_cells(csv_bytes: bytes) -> pd.Series:
    """Return the mAP values of a table's CSV file, indexed by (row, column)."""
    return pd.read_csv(io.BytesIO(csv_bytes)).query("metric == 'mAP'").set_index(["row", "column"])["mean"]


def describe_agreement() -> str:
    """Return one line that says whether Table 1 is within `SEED_SPREAD` of its version in the last commit."""
    root = find_project_root()
    if not (root / ".git").exists() or not (root / TABLE_PATH).exists():
        return f"Table 1 is not compared with a committed version, which needs a git clone and {TABLE_PATH}."
    committed = subprocess.run(["git", "show", f"HEAD:{TABLE_PATH}"], cwd=root, capture_output=True)
    if committed.returncode:
        return f"Table 1 is not compared with a committed version, because the last commit has no {TABLE_PATH}."

    deviation = compute_deviation(parse_map_cells((root / TABLE_PATH).read_bytes()), parse_map_cells(committed.stdout))
    if pd.isna(deviation.mean_cell):
        return "Table 1 is not compared with the committed version, because they have no cell in common."
    agrees = all(value <= limit for value, limit in zip(deviation, SEED_SPREAD, strict=True))
    verdict = "agrees with the committed one" if agrees else "does NOT agree with the committed one"
    return (
        f"Table 1 {verdict}: its mAP differs by {deviation.mean_cell:.1f} per test set on average, by at most "
        f"{deviation.max_cell:.1f}, and by at most {deviation.max_overall:.1f} overall. Between seeds, it differs by "
        f"up to {SEED_SPREAD.mean_cell}, {SEED_SPREAD.max_cell} and {SEED_SPREAD.max_overall}."
    )
