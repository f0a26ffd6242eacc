"""Format a table of measured and published results as CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

import pandas as pd

from score.io.csv_io import format_csv
from score.report.latex import escape_latex

KEY_COLUMNS = ["row", "column", "metric"]
QUOTED_CAPTION = (
    "Quoted from the paper, which used the real benchmarks and ResNet-50. Not comparable with the table above."
)
LOWER_IS_BETTER = {"FM"}
SALIENCY_METRIC = "Saliency on the clothes"
UNRANKED_METRICS = ["", SALIENCY_METRIC]
MARKDOWN_RANK_FORMATS = {1: "**{}**", 2: "<u>{}</u>"}
LATEX_RANK_FORMATS = {1: r"\textbf{{{}}}", 2: r"\underline{{{}}}"}


def read_published_table(name: str) -> pd.DataFrame:
    """Read one of the paper's tables.

    Args:
        name: The table's name, such as `table_01`.

    Returns:
        The columns row, column, metric and value. It is empty if the paper has no such table.
    """
    with files("score.report").joinpath("published.csv").open(encoding="utf-8") as file:
        return pd.read_csv(file, keep_default_na=False).query("table == @name").drop(columns="table")


def escape_markdown(text: str) -> str:
    """Escape Markdown's special characters, and prevent line breaks around ±."""
    escaped = re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", text)
    return escaped.replace("\n", " ").replace(" ± ", "\u00a0±\u00a0")


def describe_postprocessing(descriptions: Mapping[str, str]) -> str:
    """Return the sentences that name the rows' evaluation options, from each row's `describe_options` by label."""
    sentences = []
    for description in dict.fromkeys(filter(None, descriptions.values())):
        labels = [str(label) for label in descriptions if descriptions[label] == description]
        scope = "" if len(labels) == len(descriptions) else f": {'; '.join(labels)}"
        sentences.append(f"Evaluated with {description}{scope}.")
    return " ".join(sentences)


class TableSection(NamedTuple):
    """One printed table.

    Attributes:
        caption: Its caption, as plain text.
        cells: A long-format table with the columns row, column, text, and place, which is 1 for the best value of a
            column and 2 for the second best.
    """

    caption: str
    cells: pd.DataFrame

    def format_rows(self, escape: Callable[[str], str], rank_formats: dict[int, str]) -> list[list[str]]:
        """Lay the cells out as a grid, in order of first appearance, with the metrics of each cell joined.

        Args:
            escape: Escapes plain text for the output format.
            rank_formats: The format strings that emphasize a value, by its place.

        Returns:
            The header and then the rows, each of which starts with its label.
        """
        cells = self.cells
        texts = [
            rank_formats.get(rank, "{}").format(escape(text))
            for text, rank in zip(cells.text, cells.place, strict=True)
        ]
        joined_texts = cells.assign(text=texts).groupby(["row", "column"], sort=False).text.agg(" / ".join)
        grid = joined_texts.unstack().reindex(index=cells.row.unique(), columns=cells.column.unique()).fillna("")
        header = ["", *map(escape, grid.columns)]
        body = [[escape(label), *row_texts] for label, row_texts in grid.iterrows()]
        return [header, *body]


@dataclass
class Table:
    """A table of results, with the paper's counterpart if there is one.

    Attributes:
        title: The start of the caption.
        values: A long-format table with the columns row, column, metric and value, and one entry per seed. It may
            also have `note`, for the caption, or `low`, `high` and `covers`, the confidence interval of a difference;
            and `postprocessing`, each row's evaluation options.
        source: A phrase that states what data the values come from.
        quoted: The paper's counterpart, as `read_published_table` returns it.
        comparable: Whether each row is followed by the published one and their difference. Otherwise `quoted` is
            shown as a separate table, as it always is beside post-processed scores.
        decimals: The number of decimals to print.
        label: The LaTeX label, without its prefix `tab:`.
        reference_rows: The rows that do not compete for bold and underline.
    """

    title: str
    values: pd.DataFrame
    source: str
    quoted: pd.DataFrame | None = None
    comparable: bool = False
    decimals: int = 1
    label: str = "table"
    reference_rows: Collection[str] = ()

    def __post_init__(self) -> None:
        self.postprocessing_by_row: dict[str, str] = {}
        if "postprocessing" in self.values:
            self.postprocessing_by_row = dict(zip(self.values.row, self.values.postprocessing.fillna(""), strict=True))
            self.comparable = False

    def compute_statistics(self) -> pd.DataFrame:
        """Aggregate the values over seeds. A mean is NaN if the value of any seed is.

        Returns:
            The columns row, column, metric and mean. For differences, low and high follow. Otherwise sd and seeds
            follow, then any note, and in a comparable table published and difference.
        """
        if "low" in self.values:
            return self.values[[*KEY_COLUMNS, "value", "low", "high"]].rename(columns={"value": "mean"})
        groups = self.values.groupby(KEY_COLUMNS, sort=False, as_index=False)
        statistics = groups.value.agg(mean="mean", sd="std", seeds="size", available="count")
        statistics.loc[statistics.pop("available") < statistics.seeds, ["mean", "sd"]] = float("nan")
        if "note" in self.values:
            statistics["note"] = groups.note.first().note
        if self.quoted is None or not self.comparable:
            return statistics

        # Both presets of SCORE are compared with the one published row.
        released_rows = self.quoted.query("row == 'SCORE'").assign(row="SCORE (released)")
        published = pd.concat([self.quoted, released_rows]).rename(columns={"value": "published"})
        statistics = statistics.merge(published, "left", KEY_COLUMNS)
        return statistics.assign(difference=statistics["mean"] - statistics.published)

    def format_numbers(self, numbers: pd.Series, sign: str = "") -> pd.Series:
        """Format numbers with `decimals` decimals, and NaN as n/a. With `sign="+"`, positive numbers show a sign."""
        return numbers.map(lambda x: "n/a" if pd.isna(x) else f"{x:{sign}z.{self.decimals}f}").astype(str)

    def compute_ranks(self, statistics: pd.DataFrame) -> pd.Series:
        """Rank the means within each column and metric, from 1 for the best.

        The rounded means are ranked, so that values that print the same are tied. A value that does not compete gets
        0, as does one whose rank equals the number of competitors: of two rows, only the better is marked.
        """
        rounded_means = pd.to_numeric(self.format_numbers(statistics["mean"]), "coerce")
        is_competing = ~statistics.row.isin(list(self.reference_rows)) & ~statistics.metric.isin(UNRANKED_METRICS)
        scores = rounded_means.where(is_competing)
        scores = scores.mask(statistics.column.isin(LOWER_IS_BETTER), -scores)
        groups = scores.groupby([statistics.column, statistics.metric])
        ranks = groups.rank(method="dense", ascending=False)
        return ranks.where(ranks < groups.transform("count"), 0)

    def describe_coverage(self) -> str:
        """Return the sources of variance that the intervals cover, with the rows of each if they differ."""
        labels_by_coverage = self.values.groupby("covers", sort=False).row.unique()
        if len(labels_by_coverage) == 1:
            return str(labels_by_coverage.index[0])
        phrases = [f"{coverage} ({'; '.join(labels)})" for coverage, labels in labels_by_coverage.items()]
        return ", and over ".join(phrases)

    def build_interval_section(self, statistics: pd.DataFrame) -> TableSection:
        """Return the section of differences, each with its confidence interval."""
        metrics = " / ".join(statistics.metric.unique())
        caption = f"{self.title}. {metrics} in points, with 95% intervals over {self.describe_coverage()}."
        means = self.format_numbers(statistics["mean"], "+")
        lows = self.format_numbers(statistics.low, "+")
        highs = self.format_numbers(statistics.high, "+")
        texts = means + " (" + lows + ", " + highs + ")"
        return TableSection(f"{caption} {self.source}.", statistics.assign(text=texts, place=0))

    def build_mean_section(self, statistics: pd.DataFrame) -> TableSection:
        """Return the section of means, each with its standard deviation if it has several seeds."""
        metrics = " / ".join(statistics.metric.unique())
        num_seeds = int(statistics.seeds.max())
        seed_note = f"mean ± s.d. over {num_seeds} seeds" if num_seeds > 1 else "one seed"
        if num_seeds > 1 and statistics.seeds.min() == 1:
            seed_note += ", or one seed where there is no ±"

        sentences = [f"{self.title}."]
        if metrics:
            sentences.append(f"{metrics} in percent, {seed_note}.")
        sentences.append(f"{self.source}.")
        if "note" in self.values:
            sentences += [note for note in self.values.note.unique() if note]
        if statistics["mean"].isna().any():
            sentences.append("n/a: unavailable, or not applicable.")

        deviations = (" ± " + self.format_numbers(statistics.sd)).where(statistics.sd.notna(), "")
        texts = self.format_numbers(statistics["mean"]) + deviations
        return TableSection(" ".join(sentences), statistics.assign(text=texts, place=self.compute_ranks(statistics)))

    def add_published_rows(self, section: TableSection, quoted_cells: pd.DataFrame) -> TableSection:
        """Follow each measured row by the published one and their difference, and append the rows that were not run."""
        blocks = []
        for label, measured_cells in section.cells.groupby("row", sort=False):
            matched_cells = measured_cells[measured_cells.published.notna()].assign(place=0)
            published_texts = self.format_numbers(matched_cells.published)
            difference_texts = self.format_numbers(matched_cells.difference, "+")
            blocks.append(measured_cells)
            blocks.append(matched_cells.assign(row=f"{label}, published", text=published_texts))
            blocks.append(matched_cells.assign(row=f"{label}, difference", text=difference_texts))
        remaining_cells = quoted_cells[~quoted_cells.row.isin(section.cells.row)]
        blocks.append(remaining_cells.assign(row=remaining_cells.row + " (quoted, not run)"))
        caption = f"{section.caption} Rows marked published or quoted are from the paper."
        return TableSection(caption, pd.concat(blocks))

    def build_sections(self) -> list[TableSection]:
        """Return the measured table, followed by the paper's as a second section if the two are not comparable."""
        statistics = self.compute_statistics()
        if "low" in statistics:
            section = self.build_interval_section(statistics)
        else:
            section = self.build_mean_section(statistics)
        if note := describe_postprocessing(self.postprocessing_by_row):
            section = section._replace(caption=f"{section.caption} {note}")
        if self.quoted is None:
            return [section]
        quoted_cells = self.quoted.assign(text=self.format_numbers(self.quoted.value), place=0)
        if self.comparable:
            return [self.add_published_rows(section, quoted_cells)]
        return [section, TableSection(QUOTED_CAPTION, quoted_cells)]

    def to_markdown(self) -> str:
        """Return all sections as Markdown, each below its caption."""
        blocks = []
        for section in self.build_sections():
            rows = section.format_rows(escape_markdown, MARKDOWN_RANK_FORMATS)
            header, *body = [f"| {' | '.join(row)} |" for row in rows]
            alignment = "|:--|" + "--:|" * (len(rows[0]) - 1)
            blocks.append(escape_markdown(section.caption))
            blocks.append("\n".join([header, alignment, *body]))
        return "\n\n".join(blocks) + "\n"

    def to_latex(self) -> str:
        """Return the first section as a LaTeX table. LaTeX numbers it, so the title's own number is removed."""
        section = self.build_sections()[0]
        rows = section.format_rows(escape_latex, LATEX_RANK_FORMATS)
        header, *body = [" & ".join(row) + r" \\" for row in rows]
        caption = escape_latex(re.sub(r"^Table \d+[:.] ", "", section.caption))
        label = re.sub(r"[^A-Za-z0-9]+", "-", self.label)
        alignment = "l" + "r" * (len(rows[0]) - 1)
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}",
            r"\begin{table*}\centering",
            rf"\caption{{{caption}}}",
            rf"\label{{tab:{label}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            header,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"

    def to_csv(self) -> str:
        """Return `compute_statistics` as CSV, with three decimals and columns for the source and any options."""
        table = self.compute_statistics().round(3).assign(source=self.source)
        if self.postprocessing_by_row:
            table["postprocessing"] = table.row.map(self.postprocessing_by_row)
        return format_csv(table)

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def __repr__(self) -> str:
        return f"<{self.title}>"
