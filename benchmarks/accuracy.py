"""Train the runs behind docs/results.md, evaluate them on the test sets, and update docs/accuracy.csv."""

import argparse
from typing import Any

import pandas as pd

from score.errors import check_choice
from score.explorer import Explorer
from score.grid import train_all
from score.io.files import write_text
from score.io.paths import find_project_root
from score.methods.registry import METHODS
from score.report.scores import compute_final_columns
from score.runs.display_names import get_column_name, get_method_label
from score.runs.results import Run

ROWS: dict[str, dict[str, Any]] = {get_method_label(name): {"method": name} for name in METHODS} | {
    "SFT + fusion": {"method": "sft", "fusion": 0.5},
    "SFT + fusion + second view": {"method": "sft", "fusion": 0.5, "second_view": True},
}
"""The keyword arguments of `score.train` for each table row."""
KEY_COLUMNS = ["profile", "run", "seed"]
"""The columns of accuracy.csv that identify a run."""


def compute_metrics(run: Run) -> dict[str, float]:
    """Compute the metrics that accuracy.csv records for one run.

    Args:
        run: A finished run whose cache and datasets are available.

    Returns:
        Values by name. All are mAP-based, in percent, except for SCORE's outfit homogeneity and its chance level.
    """
    metrics = compute_final_columns(run.scores("last"), "mAP")
    if len(run.stages) > 1:
        metrics["FM"] = run.summary().mAP["FM"]
        metrics["After stage 1"] = run.matrix(tests="learned").iloc[0, 0]
        metrics |= run.embedded_once().groupby("gallery").mAP.mean().drop("again").to_dict()
    if run.name in ("score", "score-released"):
        explorer = Explorer({run.name: run})
        for dataset in run.scores("last").query("protocol == 'changed_clothes'").dataset:
            purity = explorer.get_stage_features(run.name, dataset).measure_outfit_purity()
            for name in ("homogeneity", "by chance"):
                metrics[f"{get_column_name(dataset)}, {name}"] = purity[name]
    return metrics


def build_csv_rows(key: tuple[str, str, int], run: Run) -> pd.DataFrame:
    """Build one run's rows of accuracy.csv.

    Args:
        key: The run's values of `KEY_COLUMNS`.
        run: The finished run.

    Returns:
        One row per metric, with the hardware, release and data source.
    """
    last_stage = run.record["stages"][-1]
    metrics = pd.Series(compute_metrics(run)).round(2)
    return pd.DataFrame(
        {
            **dict(zip(KEY_COLUMNS, key, strict=True)),
            "measure": metrics.index,
            "value": metrics.values,
            "hardware": last_stage["hardware"],
            "release": last_stage["versions"]["score"],
            "source": run.record["source"],
        }
    )


def main(argv: list[str] | None = None) -> None:
    """Train the selected rows and seeds, and replace their rows in docs/accuracy.csv.

    Args:
        argv: Command-line arguments, or None for `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("profile")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{'; '.join(ROWS)} (default: all)")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args(argv)
    for row in args.rows:
        check_choice("row", row, ROWS)

    requests = {
        (args.profile, row, seed): ROWS[row] | {"profile": args.profile, "seed": seed}
        for row in args.rows or ROWS
        for seed in args.seeds
    }
    runs = train_all(requests, tests="learned")
    table = pd.concat(build_csv_rows(key, runs[key]) for key in requests)

    csv_path = find_project_root() / "docs/accuracy.csv"
    if csv_path.exists():
        existing = pd.read_csv(csv_path)
        is_replaced = pd.MultiIndex.from_frame(existing[KEY_COLUMNS]).isin(list(requests))
        table = pd.concat([existing[~is_replaced], table])
    write_text(csv_path, table.sort_values(KEY_COLUMNS, kind="stable").to_csv(index=False))


if __name__ == "__main__":
    main()
