"""The CMC curves and the curves of the unseen sets, as tables and as figures."""

from typing import Any

import numpy as np
import pandas as pd

from score.report.plots import create_panels, plot_mean_line
from score.report.scores import RunsByRow, compute_final_columns, flatten_runs, get_stage_names
from score.report.style import get_line_styles
from score.runs.display_names import get_column_name

AVERAGE_COLUMNS = ("Consistent", "Changing", "Overall")


def build_cmc_table(runs: RunsByRow, max_rank: int = 20) -> pd.DataFrame:
    """Collect the CMC curves after the last stage.

    Args:
        runs: The runs by row label.
        max_rank: The last rank.

    Returns:
        The columns row, seed, column (a test set or average, as in `final_scores`), rank and value.
    """
    records = []
    for label, run in flatten_runs(runs):
        last_scores = run.scores("last")
        for rank, accuracies in run.compute_cmc(max_rank).iterrows():
            values = compute_final_columns(last_scores.assign(accuracy=accuracies.to_numpy()), "accuracy")
            records += [(label, run.settings["seed"], name, rank, value) for name, value in values.items()]
    return pd.DataFrame(records, columns=["row", "seed", "column", "rank", "value"])


def build_unseen_table(runs: RunsByRow, metric: str = "mAP") -> pd.DataFrame:
    """Collect the scores on the unseen sets after every stage.

    Args:
        runs: The runs by row label.
        metric: A column of `Run.scores`.

    Returns:
        The columns row, seed, column (an unseen set, or Unseen-Avg), stage and value, which is NaN where a saved run or
        a scorecard has no score. A run without unseen sets has no entries.
    """
    records = []
    for label, run in flatten_runs(runs):
        if all(dataset["learned_at"] for dataset in run.record["datasets"]):
            continue
        scores = run.scores().query("learned_at == 0")
        scores = scores.assign(column=list(map(get_column_name, scores.dataset, scores.protocol)))
        matrix = scores.pivot(index="stage", columns="column", values=metric)
        matrix = matrix.reindex(index=range(1, len(run.record["stages"]) + 1), columns=scores.column.unique())
        matrix["Unseen-Avg"] = matrix.mean(axis="columns", skipna=False)
        for name, values in matrix.items():
            records += [(label, run.settings["seed"], name, stage, value) for stage, value in values.items()]
    return pd.DataFrame(records, columns=["row", "seed", "column", "stage", "value"])


def plot_curve_panels(points: pd.DataFrame, x: str, labels: list[str], columns: list[str]) -> tuple[Any, list[Any]]:
    """Plot `value` against `x`, with a panel for each of `columns` and a line for each of `labels`.

    A panel's title names the lines whose values are unavailable.

    Returns:
        The figure and its axes.
    """
    styles = get_line_styles(labels)
    figure, axes = create_panels(len(columns), size=(3.7, 3.2))
    for ax, column in zip(axes, columns, strict=True):
        title_lines = [column]
        for label in labels:
            line_points = points[(points.row == label) & (points.column == column)]
            plot_mean_line(ax, line_points, x, "value", label=label, **styles[label])
            if line_points.value.isna().all():
                title_lines.append(f"{label}: unavailable")
            elif line_points.value.isna().any():
                title_lines.append(f"{label}: partly unavailable")
        ax.set_title("\n".join(title_lines))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure, axes


def plot_cmc_curves(runs: RunsByRow, max_rank: int = 20) -> Any:
    """Return a figure of the CMC curves up to `max_rank`, with a panel for each of the paper's averages."""
    points = build_cmc_table(runs, max_rank)
    columns = [name for name in AVERAGE_COLUMNS if name in set(points.column)]
    figure, axes = plot_curve_panels(points, "rank", list(runs), columns)
    for ax in axes:
        ax.set(xlabel="rank k", ylabel="Rank-k (%)", xticks=np.linspace(0, max_rank, 5).round().clip(min=1))
    return figure


def plot_unseen_curves(runs: RunsByRow) -> Any:
    """Return a figure of mAP after each stage, with a panel for each unseen set and one for their mean."""
    points = build_unseen_table(runs)
    columns = [*points.column[points.column != "Unseen-Avg"].unique(), "Unseen-Avg"]
    figure, axes = plot_curve_panels(points, "stage", list(runs), columns)
    stage_names = get_stage_names(flatten_runs(runs)[0][1])
    for ax in axes:
        ax.set_xticks(range(1, len(stage_names) + 1), stage_names, rotation=30, ha="right")
        ax.set(xlabel="after training on", ylabel="mAP (%)")
    return figure
