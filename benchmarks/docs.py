"""Generate the docs' tables from their data files, between `<!-- table: NAME [ARGUMENT] -->` and `<!-- end -->`."""

import re
from collections.abc import Callable

import attrs
import pandas as pd

from benchmarks import photo_tables
from benchmarks.accuracy import ROWS
from benchmarks.photo_tables import DOCS_DIRECTORY, ROOT, pivot_in_file_order
from score.config import Settings
from score.io.files import write_text
from score.methods.registry import METHODS
from score.runs.cross_model_evaluation import GALLERY_MODE_LABELS

PAGES = [ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
TABLE_PATTERN = re.compile(r"(?P<start><!-- table: (?P<spec>.+?) -->\n).*?(?P<end><!-- end -->)", re.DOTALL)
ACCURACY_COLUMNS = ["After stage 1", "Consistent", "Changing", "Overall", "FM"]


def format_markdown(table: pd.DataFrame) -> str:
    """Format a table as Markdown.

    Args:
        table: The cells. The index becomes the first column, and a missing value an empty cell.

    Returns:
        The Markdown text, with a final newline.
    """
    header = [table.index.name or "", *table.columns]
    rows = [header, ["---"] * len(header), *table.fillna("").itertuples()]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def format_mean_and_std(values: pd.Series) -> str:
    """Format a metric over seeds.

    Args:
        values: One value per seed.

    Returns:
        "mean ± standard deviation", or only the value for a single seed.
    """
    return f"{values.mean():.1f}" + (f" ± {values.std():.1f}" if len(values) > 1 else "")


def read_accuracy_rows(profile: str) -> pd.DataFrame:
    """Read docs/accuracy.csv.

    Args:
        profile: The profile to select.

    Returns:
        One row per run, seed and metric.
    """
    rows = pd.read_csv(DOCS_DIRECTORY / "accuracy.csv")
    return rows[rows.profile == profile]


def build_settings_table() -> pd.DataFrame:
    """Build the table `settings`.

    Returns:
        The default and the description of each field of `Settings`.
    """
    fields = attrs.fields(Settings)
    columns = {
        "Under `paper`": [f"`{field.default}`" for field in fields],
        "Meaning": [field.metadata["about"] for field in fields],
    }
    return pd.DataFrame(columns, pd.Index([f"`{field.name}`" for field in fields], name="Setting"))


def build_recipes_table(search_name: str) -> pd.DataFrame:
    """Build the table `recipes` from docs/recipes.csv.

    Args:
        search_name: A key of `benchmarks.recipes.SEARCHES`.

    Returns:
        Validation mAP by method and `scale`, with the chosen value in bold.
    """
    rows = pd.read_csv(DOCS_DIRECTORY / "recipes.csv")
    rows = rows[rows.search == search_name]
    rows["text"] = [f"**{row.mAP:.1f}**" if row.chosen else f"{row.mAP:.1f}" for row in rows.itertuples()]
    table = rows.pivot(index="method", columns="scale", values="text").sort_index(axis=1, ascending=False)
    table = table.loc[[name for name in METHODS if name in table.index]]
    return table.rename(index="`{}`".format, columns="{:g}".format).rename_axis(index="`scale`")


def build_accuracy_table(profile: str) -> pd.DataFrame:
    """Build the table `accuracy` from docs/accuracy.csv.

    Args:
        profile: The profile to select.

    Returns:
        `ACCURACY_COLUMNS` for each method, over seeds.
    """
    table = read_accuracy_rows(profile).pivot_table("value", "run", "measure", format_mean_and_std)
    return table.loc[[row for row in ROWS if row in table.index], ACCURACY_COLUMNS].rename_axis(index=None)


def build_cross_model_table() -> pd.DataFrame:
    """Build the table `once` from docs/accuracy.csv.

    Returns:
        The demo's mAP with re-indexed galleries, and with old gallery features before and after alignment.
    """
    rows = read_accuracy_rows("demo").query("run in ('SCORE', 'score-plus')")
    table = rows.pivot_table("value", "run", "measure", format_mean_and_std).rename_axis(index=None)
    columns = ["Overall", GALLERY_MODE_LABELS["untouched"], GALLERY_MODE_LABELS["mapped"]]
    return table[columns].rename(columns={"Overall": "again"})


def build_outfit_purity_table() -> pd.DataFrame:
    """Build the table `outfits` from docs/accuracy.csv.

    Returns:
        Each seed's outfit homogeneity of the subprototypes, and its chance level, by method and dataset.
    """

    def format_per_seed(values: pd.Series) -> str:
        return ", ".join(f"{value:.2f}" for value in values)

    rows = pd.concat([read_accuracy_rows("demo"), read_accuracy_rows("photo")])
    rows = rows[rows.measure.str.contains("homogeneity|by chance")]
    rows[["dataset", "metric"]] = rows.measure.str.split(", ", expand=True)
    table = rows.pivot_table("value", ["run", "dataset"], "metric", format_per_seed)[["homogeneity", "by chance"]]
    return table.set_axis([f"{run}, {dataset}" for run, dataset in table.index])


def build_timings_table(name: str) -> pd.DataFrame:
    """Build the table `timings` from docs/timings.csv.

    Args:
        name: A value of the file's `table` column.

    Returns:
        That table's cells, as text.
    """
    cells = pd.read_csv(DOCS_DIRECTORY / "timings.csv", dtype=str)
    return pivot_in_file_order(cells[cells.table == name], "value")


TABLE_BUILDERS: dict[str, Callable[..., pd.DataFrame]] = {
    "settings": build_settings_table,
    "recipes": build_recipes_table,
    "accuracy": build_accuracy_table,
    "evidence": photo_tables.build_evidence_table,
    "simulations": photo_tables.build_simulations_table,
    "pipeline": photo_tables.read_pipeline_table,
    "headline": photo_tables.build_headline_table,
    "once": build_cross_model_table,
    "outfits": build_outfit_purity_table,
    "timings": build_timings_table,
}


def update_tables(text: str) -> str:
    """Regenerate every marked table of a page.

    Args:
        text: The page's Markdown.

    Returns:
        The same Markdown with up-to-date tables.
    """

    def render_table(match: re.Match[str]) -> str:
        name, *arguments = match["spec"].split()
        table = TABLE_BUILDERS[name](*arguments)
        return f"{match['start']}\n{format_markdown(table)}\n{match['end']}"

    return TABLE_PATTERN.sub(render_table, text)


if __name__ == "__main__":
    for page in PAGES:
        write_text(page, update_tables(page.read_text(encoding="utf-8")))
