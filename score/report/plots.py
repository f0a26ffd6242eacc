"""The notebooks' plots. Each function returns a figure, or draws on the axes that it is given."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from PIL import Image

from score.report.scores import RunsByRow, compute_seen_average, compute_strict_mean, flatten_runs, get_stage_names
from score.report.style import GRAY, MARKERS, OKABE_ITO, VERMILION, get_line_styles
from score.runs.display_names import get_column_name
from score.runs.results import Run


def plot_image_rows(
    images_by_label: dict[str, Sequence[np.ndarray]], captions: dict[str, Sequence[str]] | None = None
) -> Any:
    """Plot labeled rows of images.

    Args:
        images_by_label: The images of each row, each [h, w, 3].
        captions: A caption for each image, by the same labels.

    Returns:
        The figure.
    """
    num_rows = len(images_by_label)
    num_columns = max(map(len, images_by_label.values()))
    figure, axes = plt.subplots(num_rows, figsize=(1.2 + 0.45 * num_columns, 1.1 * num_rows + 0.3), squeeze=False)
    for ax, (label, images) in zip(axes[:, 0], images_by_label.items(), strict=True):
        ax.imshow(np.hstack(images), extent=(0, len(images), 0, 2), interpolation="nearest")
        row_captions = captions[label] if captions else []
        ax.set_xticks(np.arange(len(row_captions)) + 0.5, row_captions, fontsize=7)
        ax.set(yticks=[], xlim=(0, num_columns))
        ax.set_ylabel(label, rotation=0, ha="right", va="center")
        ax.tick_params(length=0, pad=1)
        ax.spines[:].set_visible(False)
    return figure


def plot_contact_sheets(sheets: Mapping[str, Image.Image]) -> Any:
    """Return a figure of contact sheets by title, such as those of `Explorer.draw_rankings`, one below the other."""
    heights = [sheet.height for sheet in sheets.values()]
    width = max(sheet.width for sheet in sheets.values())
    figure_size = max(7, width / 110), sum(heights) / 110 + 0.3 * (len(sheets) + 1)
    figure, axes = plt.subplots(len(sheets), figsize=figure_size, height_ratios=heights, squeeze=False)
    for ax, (title, sheet) in zip(axes[:, 0], sheets.items(), strict=True):
        ax.imshow(sheet)
        ax.set_title(title)
        ax.set_axis_off()
    return figure


def plot_mean_line(ax: Any, points: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """Plot the mean of column `y` over seeds against column `x`, with error bars of one standard deviation."""
    statistics = points.groupby(x)[y].agg(mean=compute_strict_mean, std="std")
    ax.errorbar(statistics.index, statistics["mean"], statistics["std"].fillna(0), markersize=4.5, **style)


def create_panels(
    num_panels: int, max_columns: int = 3, size: tuple[float, float] = (3.7, 3.4), **subplot_options: Any
) -> tuple[Any, list[Any]]:
    """Create a figure with a grid of axes.

    Args:
        num_panels: The number of axes.
        max_columns: The maximum number of columns.
        size: The width and height of each panel, in inches.
        **subplot_options: Passed to `plt.subplots`, such as `sharey`.

    Returns:
        The figure, and its axes in row-major order.
    """
    num_columns = min(max_columns, num_panels)
    num_rows = math.ceil(num_panels / num_columns)
    figure_size = size[0] * num_columns, size[1] * num_rows
    figure, axes = plt.subplots(num_rows, num_columns, figsize=figure_size, squeeze=False, **subplot_options)
    for unused_ax in axes.flat[num_panels:]:
        unused_ax.remove()
    return figure, list(axes.flat[:num_panels])


def plot_stage_curves(runs: RunsByRow, emphasis: Sequence[str] = ()) -> Any:
    """Plot the average mAP on the seen datasets after each stage, next to a bar chart of the final averages.

    Args:
        runs: The runs by label.
        emphasis: The labels that get their own curve, by default all. The others are drawn as one band.

    Returns:
        The figure.
    """
    points = compute_seen_average(runs)
    _, first_run = flatten_runs(runs)[0]
    stage_names = get_stage_names(first_run)
    styles = get_line_styles(runs)
    emphasized_labels = [label for label in runs if label in emphasis or not emphasis]
    figure, (curves_ax, bars_ax) = plt.subplots(1, 2, figsize=(10, 4.4), width_ratios=(3, 2))

    other_points = points[~points.row.isin(emphasized_labels)]
    if len(other_points):
        band = other_points.groupby(["stage", "row"]).mAP.agg(compute_strict_mean).groupby("stage").agg(["min", "max"])
        band_label = f"the other {other_points.row.nunique()}, lowest to highest"
        curves_ax.fill_between(band.index, band["min"], band["max"], color="#dddddd", linewidth=0, label=band_label)
    for label in emphasized_labels:
        row_points = points[points.row == label]
        plot_mean_line(curves_ax, row_points, "stage", "mAP", label=label, linewidth=2, **styles[label])
    curves_ax.set_xticks(range(1, len(stage_names) + 1), stage_names)
    curves_ax.set(xlabel="after learning", ylabel="mAP on the sets learned so far (%)", title="Stage by stage")
    curves_ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)

    final_points = points[points.stage == points.stage.max()]
    final_means = final_points.groupby("row")[["mAP", "R@1"]].agg(compute_strict_mean).sort_values("mAP")
    colors = [styles[label]["color"] if label in emphasized_labels else "#cccccc" for label in final_means.index]
    bar_lengths = final_means.mAP.fillna(0)
    bars = bars_ax.barh(final_means.index, bar_lengths, color=colors, height=0.7)
    bar_labels = [
        "unavailable" if np.isnan(mean_ap) else f"{mean_ap:.1f} / {rank1:.1f}"
        for mean_ap, rank1 in final_means.to_numpy()
    ]
    bars_ax.bar_label(bars, bar_labels, padding=3)
    bars_ax.set(xlim=(0, 1.3 * bar_lengths.max() or 100), xticks=[], title="At the end: mAP / R@1 (%)")
    bars_ax.spines["bottom"].set_visible(False)
    return figure


def plot_intervals(differences: pd.DataFrame) -> Any:
    """Plot each row's difference in mAP with its confidence interval.

    Args:
        differences: The output of `compute_differences`.

    Returns:
        The figure, with a panel for each test set or average.
    """
    styles = get_line_styles(differences.row)
    columns = differences.column.unique()
    figure, axes = create_panels(len(columns), size=(3.2, 1.2 + 0.25 * len(styles)), sharey=True)
    for ax, column in zip(axes, columns, strict=True):
        for entry in differences[differences.column == column].itertuples():
            ax.errorbar(entry.value, entry.row, xerr=(entry.high - entry.low) / 2, capsize=3, **styles[entry.row])
        ax.axvline(0, color=GRAY, linestyle="--", linewidth=1)
        ax.set(title=column, xlabel="difference in mAP (points)", ylim=(len(styles) - 0.5, -0.5))
    return figure


def plot_sweep(ax: Any, points: pd.DataFrame, setting_name: str, default: Any) -> None:
    """Plot mAP and R@1 against the values of one setting, which are spaced evenly.

    Args:
        ax: The axes to draw on.
        points: The `final_scores` of runs that are labeled by the setting's value.
        setting_name: The label of the x-axis.
        default: The setting's default value, which is marked by a vertical line.
    """
    values = list(dict.fromkeys([*points.row, default]))
    if not any(isinstance(value, str) for value in values):
        values.sort()
    points = points.assign(value_index=points.row.map(values.index))
    for (metric, metric_points), linestyle in zip(points.groupby("metric", sort=False), ("-", ":"), strict=True):
        style = {"label": metric, "linestyle": linestyle, "color": VERMILION, "marker": "o"}
        plot_mean_line(ax, metric_points, "value_index", "value", **style)
    ax.axvline(values.index(default), color=GRAY, linestyle="--", label="default")
    ax.set_xticks(range(len(values)), [f"{value:g}" if isinstance(value, float) else str(value) for value in values])
    ax.set(xlabel=setting_name, ylabel="Overall (%)")


def plot_heat_map(ax: Any, runs: Sequence[Run] | Run, title: str) -> None:
    """Plot each test set's mAP after each stage. A frame marks the stage that trained on the dataset.

    Args:
        ax: The axes to draw on.
        runs: One method's runs, which are averaged over their seeds.
        title: The title, to which the number of seeds is appended.
    """
    import seaborn

    runs = [runs] if isinstance(runs, Run) else runs
    matrices = [run.matrix() for run in runs]
    stage_names = get_stage_names(runs[0])
    test_keys = matrices[0].columns
    column_names = [get_column_name(*key) for key in test_keys]
    style = {"annot": True, "fmt": ".0f", "cmap": "cividis", "vmin": 0, "vmax": 100, "cbar": False}
    seaborn.heatmap(np.mean(matrices, axis=0), ax=ax, xticklabels=column_names, yticklabels=stage_names, **style)
    for column_index, (dataset_name, _) in enumerate(test_keys):
        corner = column_index, stage_names.index(get_column_name(dataset_name))
        ax.add_patch(plt.Rectangle(corner, 1, 1, fill=False, linewidth=2, edgecolor="black", clip_on=False))
    ax.set_xticklabels(column_names, rotation=40, ha="right")
    ax.tick_params(axis="y", rotation=0)
    seed_note = f"mean of {len(runs)} seeds" if len(runs) > 1 else f"seed {runs[0].settings['seed']}"
    ax.set(title=f"{title}, {seed_note}", xlabel="", ylabel="after learning")


def plot_identities(
    ax: Any, points: np.ndarray, identity_ids: np.ndarray, outfit_ids: np.ndarray, prototype_ids: Sequence[int] = ()
) -> None:
    """Plot a 2-D embedding, with a color for each identity, a marker for each outfit, and stars for subprototypes.

    Args:
        ax: The axes to draw on.
        points: The coordinates of n images and then of m subprototypes, [n + m, 2].
        identity_ids: The identity of each image, [n].
        outfit_ids: The outfit of each image, as an integer, [n].
        prototype_ids: The identity of each subprototype, [m].
    """
    palette = np.array(OKABE_ITO)
    image_points = points[: len(identity_ids)]
    for outfit_id in np.unique(outfit_ids):
        mask = outfit_ids == outfit_id
        colors = palette[identity_ids[mask] % len(palette)]
        marker = MARKERS[outfit_id % (len(MARKERS) - 1)]  # the last marker is the star
        ax.scatter(*image_points[mask].T, 22, colors, marker=marker, alpha=0.75, linewidths=0)
    if len(prototype_ids):
        prototype_points = points[len(identity_ids) :]
        colors = palette[np.array(prototype_ids) % len(palette)]
        ax.scatter(*prototype_points.T, 60, colors, marker="*", edgecolors="black", linewidths=0.5)
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(True)
