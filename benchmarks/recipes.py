"""Tune each baseline's `scale` for a short profile on validation identities, and update docs/recipes.csv."""

import argparse
from typing import Any, NamedTuple

import pandas as pd

from score.grid import train_all
from score.io.files import write_text
from score.io.paths import find_project_root
from score.methods.registry import METHODS

BASELINES = [name for name, entry in METHODS.items() if ".baselines." in entry.module]
STYLE_TRANSFER_BASELINES = ["dask", "dkp++"]
"""These are searched on all four stages of `photo`: too large a scale lowers DASK's mAP only from stage 3 on."""
SCALES = [1, 0.2, 0.04, 0.008]
"""Multipliers of the published loss weights, in descending order."""
MAP_TOLERANCE = 1.0
"""The largest scale whose mAP is within this many points of the best is chosen."""
LOW_COST_SETTINGS = {"height": 64, "width": 32, "epochs": 10, "later_epochs": 4}


class SearchConfig(NamedTuple):
    """The methods and runs of one hyperparameter search."""

    profile: str
    baselines: list[str]
    seeds: list[int]
    overrides: dict[str, Any]
    """Keyword arguments of `score.train` that reduce the cost of each run."""


SEARCHES = {
    "demo": SearchConfig("demo", BASELINES, seeds=[0, 1, 2], overrides={}),
    "photo": SearchConfig(
        "photo",
        [name for name in BASELINES if name not in STYLE_TRANSFER_BASELINES],
        seeds=[0],
        overrides=LOW_COST_SETTINGS | {"data": ["market1501", "cuhk03-part"]},
    ),
    "photo-whole": SearchConfig("photo", STYLE_TRANSFER_BASELINES, seeds=[0], overrides=LOW_COST_SETTINGS),
}


def search_scale(search_name: str, method: str, num_workers: int = 0) -> pd.DataFrame:
    """Train a method at each of `SCALES`, and choose one.

    Args:
        search_name: A key of `SEARCHES`.
        method: A baseline, or "sft", which has no `scale` and is trained for comparison.
        num_workers: The number of worker processes, or 0 for as many as fit.

    Returns:
        The method's rows of recipes.csv: per scale, the overall validation mAP and whether it is chosen.
    """
    config = SEARCHES[search_name]
    requests = {}
    for scale in [1] if method == "sft" else SCALES:
        for seed in config.seeds:
            request = {"method": method, "profile": config.profile, "seed": seed, "validation": 0.3} | config.overrides
            requests[scale, seed] = request if method == "sft" else request | {"scale": scale}
    runs = train_all(requests, tests="last", workers=num_workers)

    overall_map = pd.Series({key: run.scores("last").mAP.mean() for key, run in runs.items()})
    table = overall_map.groupby(level=0, sort=False).agg(mAP="mean", sd="std", seeds="size")
    chosen_index = (table.mAP >= table.mAP.max() - MAP_TOLERANCE).argmax()
    table["chosen"] = [index == chosen_index for index in range(len(table))]
    table = table.rename_axis("scale").round(2).reset_index()
    return pd.DataFrame({"search": search_name, "method": method, **table})


def main(argv: list[str] | None = None) -> None:
    """Run a search, and replace each method's rows in docs/recipes.csv as soon as it finishes.

    Args:
        argv: Command-line arguments, or None for `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("search", choices=SEARCHES)
    parser.add_argument("methods", nargs="*", help="default: sft and the search's baselines")
    parser.add_argument("--workers", type=int, default=0, help="default: as many as fit")
    args = parser.parse_args(argv)

    csv_path = find_project_root() / "docs/recipes.csv"
    for method in args.methods or ["sft", *SEARCHES[args.search].baselines]:
        new_rows = search_scale(args.search, method, args.workers)
        print(new_rows.to_string(index=False), flush=True)
        table = pd.concat([pd.read_csv(csv_path), new_rows]) if csv_path.exists() else new_rows
        table = table.drop_duplicates(["search", "method", "scale"], keep="last")
        write_text(csv_path, table.sort_values(["search", "method"], kind="stable").to_csv(index=False))


if __name__ == "__main__":
    main()
