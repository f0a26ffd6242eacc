"""Build the docs' tables of results on photographs from the CSV files that the pipeline writes to figures/."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from score.config import load_profile

ROOT = Path(__file__).parents[1]
DOCS_DIRECTORY = ROOT / "docs"
SIMULATION_SUFFIXES = {"tinted": "", "swapped": "-swapped"}
"""The suffix of a profile's name for each simulation of changed clothes."""
CHANCE_ROW = "Random ranking"
OMITTED_COLUMNS = ["Consistent", "market changed", "ward changed", "caviar", "pku-part"]
"""The columns that the table `evidence` leaves out, in order to fit the page."""
SIMULATION_COLUMNS = {
    "table_evidence": ["market changed", "ward changed", "Overall"],
    "table_evidence_gains": ["Consistent", "Changing", "Overall"],
    "table_evidence_matched": ["Changing", "Overall", "Unseen-Avg"],
}
"""The columns of each of the pipeline's tables that the docs show under both simulations."""
HEADLINE_NETWORKS = {"photo": "ResNet-18", "photo-vit": "ViT-S"}
HEADLINE_ROWS = ["SFT + fusion + second view", "SCORE", "score-plus control", "score-plus", "JointTrain"]


def pivot_in_file_order(cells: pd.DataFrame, value_column: str) -> pd.DataFrame:
    """Pivot a long table without sorting its labels.

    Args:
        cells: One row per cell, with the columns `row` and `column`.
        value_column: The column with the cells' contents.

    Returns:
        The wide table, with rows and columns in order of first appearance.
    """
    table = cells.pivot(index="row", columns="column", values=value_column)
    return table.loc[cells.row.unique(), cells.column.unique()].rename_axis(index=None)


def read_pipeline_table(profile: str, name: str) -> pd.DataFrame:
    """Read a table that the pipeline wrote to figures/.

    Args:
        profile: The subdirectory of figures/.
        name: The CSV file's stem.

    Returns:
        Cells as text: a difference with its confidence interval, or a mean with its standard deviation.
        A test set's column has the same name under both simulations.
    """
    cells = pd.read_csv(ROOT / "figures" / profile / f"{name}.csv")
    if "low" in cells:
        cells["text"] = [f"{cell.mean:+z.1f} ({cell.low:+z.1f}, {cell.high:+z.1f})" for cell in cells.itertuples()]
    else:
        cells["text"] = [
            f"{cell.mean:.1f} ± {cell.sd:.1f}" if cell.seeds > 1 else f"{cell.mean:.1f}" for cell in cells.itertuples()
        ]
    return pivot_in_file_order(cells, "text").rename(columns=rename_test_set)


def rename_test_set(name: str) -> str:
    """Remove the simulation from a column name: "ward-swapped same" becomes "ward same"."""
    return name.replace("-changed ", " ").replace("-swapped ", " ")


def read_chance_levels() -> pd.Series:
    """Read docs/chance.csv.

    Returns:
        The mAP of a random ranking as text, by test set and for the averages. It is the same under both simulations.
    """
    levels = pd.read_csv(DOCS_DIRECTORY / "chance.csv", index_col="column").mAP
    levels = levels.groupby(rename_test_set).mean()
    unseen_levels = levels[load_profile("photo").unseen]
    seen_levels = levels.drop(unseen_levels.index)
    is_changed = seen_levels.index.str.endswith(" changed")
    levels["Consistent"] = seen_levels[~is_changed].mean()
    levels["Changing"] = seen_levels[is_changed].mean()
    levels["Overall"] = seen_levels.mean()
    levels["Unseen-Avg"] = unseen_levels.mean()
    return levels.map("{:.1f}".format)


def read_with_chance_levels(profile: str, name: str) -> pd.DataFrame:
    """Return `read_pipeline_table`, with `CHANCE_ROW` appended if the table holds scores on the test identities."""
    table = read_pipeline_table(profile, name)
    if name == "table_evidence" and not load_profile(profile).settings.get("validation"):
        table.loc[CHANCE_ROW] = read_chance_levels()
    return table


def read_simulations(profile: str, name: str, columns: Sequence[str]) -> pd.DataFrame:
    """Read a table under both simulations of changed clothes.

    Args:
        profile: The profile of the tinted stream.
        name: The CSV file's stem.
        columns: The columns to read.

    Returns:
        The tinted stream's rows, with a column for each of `columns` and each simulation.
    """
    cells = {}
    for column in columns:
        for simulation, suffix in SIMULATION_SUFFIXES.items():
            cells[f"{column}, {simulation}"] = read_with_chance_levels(profile + suffix, name)[column]
    return pd.concat(cells, axis="columns")


def build_simulations_table(profile: str, name: str) -> pd.DataFrame:
    """Build the table `simulations`.

    Args:
        profile: The profile of the tinted stream.
        name: A key of `SIMULATION_COLUMNS`.

    Returns:
        That table's rows under both simulations.
    """
    return read_simulations(profile, name, SIMULATION_COLUMNS[name])


def build_evidence_table(profile: str) -> pd.DataFrame:
    """Build the table `evidence`.

    Args:
        profile: The subdirectory of figures/.

    Returns:
        The scores of one stream, without `OMITTED_COLUMNS`.
    """
    table = read_with_chance_levels(profile, "table_evidence")
    return table[[column for column in table if column not in OMITTED_COLUMNS]]


def build_headline_table() -> pd.DataFrame:
    """Build the README's table `headline`.

    Returns:
        The mAP of `HEADLINE_ROWS` with changed clothes and overall, for each network and simulation.
    """
    rows = {}
    for profile, network in HEADLINE_NETWORKS.items():
        table = read_simulations(profile, "table_evidence", ["Changing", "Overall"])
        for label in HEADLINE_ROWS:
            rows[f"{network}: {label}"] = table.loc[label]
    rows[CHANCE_ROW] = table.loc[CHANCE_ROW]
    return pd.DataFrame(rows).T.rename(columns=lambda name: name.replace("Changing", "Changed clothes"))
