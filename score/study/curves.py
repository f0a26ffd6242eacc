"""The data of the curves that `dvc plots show` draws."""

import pandas as pd

from score.report.curves import build_cmc_table
from score.report.scores import RunsByRow, compute_seen_average, compute_strict_mean


def compute_stage_curves(runs: RunsByRow) -> pd.DataFrame:
    """Return the mAP on the datasets trained on so far, averaged over seeds, with the columns row, stage and mAP."""
    return compute_seen_average(runs).groupby(["row", "stage"], sort=False).mAP.agg(compute_strict_mean).reset_index()


def compute_cmc_curves(runs: RunsByRow) -> pd.DataFrame:
    """Return the Overall of `build_cmc_table`, averaged over seeds, with the columns row, rank and accuracy."""
    points = build_cmc_table(runs).query("column == 'Overall'")
    return points.groupby(["row", "rank"], sort=False).value.agg(compute_strict_mean).reset_index(name="accuracy")
