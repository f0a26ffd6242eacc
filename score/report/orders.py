"""Select a profile's dataset orders, and average results over them."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from score.errors import ScoreError
from score.io.progress import log_message
from score.report.scores import (
    DEFAULT_METRICS,
    RunsByRow,
    compute_strict_mean,
    final_scores,
    flatten_runs,
    mark_postprocessing,
)

CONSISTENT_PATTERN = r"consistent\d+"
"""The names of the cloth-consistent streams, which notebook 10 trains. Notebook 5 trains all others."""


def list_orders(streams: Mapping[str, Sequence[str]], consistent: bool = False) -> list[str]:
    """Return the names of a profile's cloth-consistent streams if `consistent`, and otherwise of all the others."""
    return [name for name in streams if bool(re.fullmatch(CONSISTENT_PATTERN, name)) == consistent]


def get_order_label(name: str) -> str:
    """Return a stream's label: "Order-3" for `order3`, and otherwise its name."""
    return re.sub(r"^order(\d+)$", r"Order-\1", name)


def get_order_table_name(name: str) -> str:
    """Return the file name, without a suffix, of the table of a stream that the paper does not have."""
    return "table_stream_" + re.sub(r"[^\w-]", "_", name)


def describe_rows(runs: RunsByRow) -> set[tuple[object, ...]]:
    """Return what must be equal in all orders of a mean: each row's seeds, evaluation options and test sets."""
    descriptions: set[tuple[object, ...]] = set()
    for label, run in flatten_runs(runs):
        datasets = frozenset((dataset["name"], dataset["learned_at"] > 0) for dataset in run.record["datasets"])
        descriptions.add((label, run.settings["seed"], run.postprocessing, datasets))
    return descriptions


def select_permutations(runs_by_order: Mapping[str, RunsByRow]) -> dict[str, RunsByRow]:
    """Return the orders that can be averaged with the first. Log the others."""
    permutations: dict[str, RunsByRow] = {}
    for order, runs in runs_by_order.items():
        first_order = next(iter(runs_by_order))
        if describe_rows(runs) == describe_rows(runs_by_order[first_order]):
            permutations[order] = runs
        else:
            log_message(f"The mean over orders omits {order}: it has other datasets or rows than {first_order}.")
    return permutations


def average_over_orders(
    runs_by_order: Mapping[str, RunsByRow],
    columns: Sequence[str] | None = None,
    metrics: Sequence[str] = DEFAULT_METRICS,
) -> pd.DataFrame:
    """Average `final_scores` over dataset orders, separately for each seed.

    Args:
        runs_by_order: The runs by row label, by the name of their order.
        columns: The test sets and averages, as for `final_scores`.
        metrics: The metrics, as for `final_scores`.

    Returns:
        A table like that of `final_scores`. A value is NaN if it is unavailable in any order.

    Raises:
        ScoreError: If the orders differ in their rows, seeds, evaluation options or datasets.
    """
    if not runs_by_order:
        raise ScoreError("runs_by_order is empty. Give the runs of at least one order.")
    first_order, first_runs = next(iter(runs_by_order.items()))
    for order, runs in runs_by_order.items():
        if describe_rows(runs) != describe_rows(first_runs):
            raise ScoreError(
                f"runs_by_order[{order!r}] has other rows, seeds, evaluation options or datasets than "
                f"runs_by_order[{first_order!r}]. Average only orders that are equal in these."
            )
    values = pd.concat([final_scores(runs, columns, metrics) for runs in runs_by_order.values()])
    groups = values.groupby(["row", "seed", "column", "metric"], sort=False, as_index=False)
    return mark_postprocessing(groups.agg(value=("value", compute_strict_mean), note=("note", "first")), first_runs)


def build_orders_table(runs_by_order: Mapping[str, RunsByRow]) -> pd.DataFrame:
    """Return the Overall of `final_scores` with a column for each order, and a last column with their mean."""
    tables = [final_scores(runs, ["Overall"]).assign(column=order) for order, runs in runs_by_order.items()]
    means = average_over_orders(runs_by_order, ["Overall"]).assign(column="Mean")
    return pd.concat([*tables, means], ignore_index=True)
