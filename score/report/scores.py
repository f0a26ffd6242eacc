"""Convert runs to long-format tables of row, seed, column, metric and value, for all tables and plots."""

from collections.abc import Mapping, Sequence

import pandas as pd

from score.errors import ScoreError, check_choice
from score.io.progress import log_message
from score.runs.comparison import build_comparison
from score.runs.cross_model_evaluation import GALLERY_MODE_LABELS
from score.runs.display_names import get_column_name
from score.runs.printing import CAMERA_NOTES
from score.runs.results import TRANSFER_MEASURES, Run, compute_averages

RunsByRow = Mapping[str, Sequence[Run] | Run]
"""For each row's label, its run under each seed."""
RunPairs = Mapping[str, tuple[Sequence[Run], Sequence[Run]]]
"""For each row's label, a method's runs and its baseline's runs."""
METRIC_LABELS = {"mAP": "mAP", "rank1": "R@1", "rank5": "R@5", "rank10": "R@10", "mINP": "mINP"}
DEFAULT_METRICS = ("mAP", "rank1")
FWT_NOTE = "FWT is the mean score on a dataset one stage before training on it, with no baseline subtracted."
FIRST_STAGE_COLUMN = "After stage 1"


def flatten_runs(runs: RunsByRow) -> list[tuple[str, Run]]:
    """Return a (label, run) pair for each row and seed."""
    pairs = []
    for label, row_runs in runs.items():
        seed_runs = [row_runs] if isinstance(row_runs, Run) else row_runs
        pairs += [(label, run) for run in seed_runs]
    return pairs


def compute_strict_mean(values: pd.Series) -> float:
    """Return the mean, or NaN if any value is unavailable. A mean of the remaining values would be another quantity."""
    return values.mean(skipna=False)


def mark_postprocessing(values: pd.DataFrame, runs: RunsByRow) -> pd.DataFrame:
    """Add the column `postprocessing`, from which a table's caption names the evaluation options, if any run has one.

    Raises:
        ScoreError: If the runs of one row differ in their options.
    """
    descriptions: dict[str, str] = {}
    for label, run in flatten_runs(runs):
        description = run.postprocessing.describe_options()
        if descriptions.setdefault(label, description) != description:
            raise ScoreError(
                f"The runs of the row {label} differ in rerank or camera_centering. Give each option its own row."
            )
    return values.assign(postprocessing=values.row.map(descriptions)) if any(descriptions.values()) else values


def compute_final_columns(last_scores: pd.DataFrame, metric: str) -> dict[str, float]:
    """Compute one row of a results table.

    Args:
        last_scores: A run's `scores("last")`.
        metric: The column to use, such as mAP or rank1.

    Returns:
        The score of each test set and each average by column name, in the paper's order. Without a cloth-changing
        test set, Consistent would repeat Overall, and is left out.
    """
    scores = last_scores.set_index(["dataset", "protocol"])
    seen_scores = scores[scores.learned_at > 0][metric]
    unseen_scores = scores[scores.learned_at == 0][metric]
    consistent_mean, changing_mean, overall_mean = compute_averages(seen_scores)

    columns = {}
    changing_columns = {}
    for (dataset_name, protocol), value in seen_scores.items():
        if protocol == "changed_clothes":
            changing_columns[get_column_name(dataset_name, protocol)] = value
        else:
            columns[get_column_name(dataset_name, protocol)] = value
    if changing_columns:
        columns["Consistent"] = consistent_mean
        columns.update(changing_columns)
        columns["Changing"] = changing_mean
    columns["Overall"] = overall_mean
    if len(unseen_scores):
        for (dataset_name, protocol), value in unseen_scores.items():
            columns[get_column_name(dataset_name, protocol)] = value
        columns["Unseen-Avg"] = unseen_scores.mean(skipna=False)
    return columns


def build_column_notes(last_scores: pd.DataFrame) -> dict[str, str]:
    """Return the caveats of each test set by column name: missing camera labels, and queries without a match."""
    notes = {}
    for row in last_scores.itertuples():
        name = get_column_name(row.dataset, row.protocol)
        sentences = []
        if row.cameras in CAMERA_NOTES:
            sentences.append(f"{name} {CAMERA_NOTES[row.cameras]}.")
        if row.unmatched and not pd.isna(row.unmatched):
            sentences.append(f"{name}: {row.unmatched:.0f} of {row.queries + row.unmatched:.0f} queries have no match.")
        notes[name] = " ".join(sentences)
    return notes


def final_scores(
    runs: RunsByRow, columns: Sequence[str] | None = None, metrics: Sequence[str] = DEFAULT_METRICS
) -> pd.DataFrame:
    """Collect the scores after the last stage.

    Args:
        runs: The runs by row label, with one run per seed.
        columns: The test sets and averages to include, by default all. BWT, FM and FWT may be named too. Consistent
            and Changing are skipped for a run without a cloth-changing test set.
        metrics: Any of mAP, rank1, rank5, rank10 and mINP.

    Returns:
        A long-format table with the columns row, seed, column, metric (a value of `METRIC_LABELS`), value and note.
        An unavailable value is NaN.
    """
    metrics = [metrics] if isinstance(metrics, str) else metrics
    for metric in metrics:
        check_choice("metric", metric, METRIC_LABELS)
    transfer_columns = [name for name in columns or () if name in TRANSFER_MEASURES]
    records = []
    for label, run in flatten_runs(runs):
        last_scores = run.scores("last")
        notes = build_column_notes(last_scores) | {"FWT": FWT_NOTE}
        if transfer_columns:
            summary = run.summary("all" if "FWT" in transfer_columns else "learned")
        for metric in metrics:
            values = compute_final_columns(last_scores, metric)
            values |= {name: summary[metric][name] for name in transfer_columns}
            for name in columns or values:
                if name in ("Consistent", "Changing") and name not in values:
                    continue
                check_choice(f"column of the row {label}", name, [*values, *TRANSFER_MEASURES])
                seed = run.settings["seed"]
                records.append((label, seed, name, METRIC_LABELS[metric], values[name], notes.get(name, "")))
    return mark_postprocessing(
        pd.DataFrame(records, columns=["row", "seed", "column", "metric", "value", "note"]), runs
    )


def build_metrics_table(runs: RunsByRow) -> pd.DataFrame:
    """Return the Overall of `final_scores` with a column for each metric."""
    values = final_scores(runs, ["Overall"], list(METRIC_LABELS))
    return values.assign(column=values.metric, metric="Overall")


def select_comparable_pairs(pairs: RunPairs) -> RunPairs:
    """Return the pairs whose two sides have the same evaluation options, as `compare` requires. Log the others."""
    comparable_pairs = {}
    for label, (runs, baseline_runs) in pairs.items():
        if runs[0].postprocessing == baseline_runs[0].postprocessing:
            comparable_pairs[label] = runs, baseline_runs
        else:
            log_message(f"Skipped the difference of {label}: its baseline has another rerank or camera_centering.")
    return comparable_pairs


def compute_differences(pairs: RunPairs, columns: Sequence[str]) -> pd.DataFrame:
    """Compute differences in mAP with their confidence intervals.

    Args:
        pairs: A method's runs and its baseline's runs, by row label.
        columns: The test sets and averages to include.

    Returns:
        The mAP rows of `score.compare`, with the label in the column `row` and the difference in `value`.
    """
    comparisons = {label: build_comparison(*pair) for label, pair in pairs.items()}
    for note in dict.fromkeys(note for _, notes in comparisons.values() for note in notes):
        log_message(note)
    table = pd.concat([table.assign(row=label) for label, (table, _) in comparisons.items()], ignore_index=True)
    table = table[table.column.isin(columns) & (table.metric == "mAP")]
    return table.assign(value=table.difference)


def compute_row_means(runs: RunsByRow, column: str = "Overall") -> pd.Series:
    """Return the final mAP in one column, averaged over seeds and indexed by row label."""
    return final_scores(runs, [column], ["mAP"]).groupby("row", sort=False).value.agg(compute_strict_mean)


def compute_seen_average(runs: RunsByRow) -> pd.DataFrame:
    """Average the scores after each stage over the datasets that have been trained on so far.

    Args:
        runs: The runs by row label.

    Returns:
        A table with the columns stage, mAP, R@1, row and seed.
    """
    tables = []
    for label, run in flatten_runs(runs):
        seen_scores = run.scores("learned").query("learned_at > 0")
        means = seen_scores.groupby("stage")[list(DEFAULT_METRICS)].agg(compute_strict_mean)
        tables.append(means.reset_index().assign(row=label, seed=run.settings["seed"]))
    return pd.concat(tables, ignore_index=True).rename(columns=METRIC_LABELS)


def build_cross_model_table(runs: RunsByRow) -> pd.DataFrame:
    """Collect the overall scores with and without re-indexing.

    Args:
        runs: The runs by row label.

    Returns:
        A long-format table with the columns column (a value of `GALLERY_MODE_LABELS`), metric, value, row and seed.
    """
    tables = []
    for label, run in flatten_runs(runs):
        means = run.embedded_once().groupby("gallery", sort=False)[list(DEFAULT_METRICS)].mean()
        means = means.rename(columns=METRIC_LABELS).rename_axis("column").reset_index()
        table = means.melt("column", var_name="metric")
        tables.append(table.assign(row=label, seed=run.settings["seed"]))
    return mark_postprocessing(pd.concat(tables, ignore_index=True), runs)


def build_summary_table(runs: RunsByRow) -> pd.DataFrame:
    """Summarize each run in mAP.

    Args:
        runs: The runs by row label.

    Returns:
        The mAP rows of `final_scores`. A run of several stages also gets the first dataset's score after stage 1, FM,
        and the overall score without re-indexing.
    """
    tables = []
    for label, run in flatten_runs(runs):
        table = final_scores({label: run}).query("metric == 'mAP'").set_index("column")
        if len(run.record["stages"]) > 1:
            first_stage_map = run.scores("learned").query("stage == 1 and learned_at == 1").mAP.mean(skipna=False)
            cross_model_map = run.embedded_once().groupby("gallery").mAP.mean().get(GALLERY_MODE_LABELS["mapped"])
            table = table.reindex([FIRST_STAGE_COLUMN, *table.index, "FM", "Embedded once"])
            table.loc[FIRST_STAGE_COLUMN, "value"] = first_stage_map
            table.loc["FM", "value"] = run.summary("learned").mAP["FM"]
            table.loc["Embedded once", "value"] = cross_model_map
        table = table.reset_index().assign(row=label, seed=run.settings["seed"], metric="mAP")
        tables.append(table.fillna({"note": ""}))
    return mark_postprocessing(pd.concat(tables, ignore_index=True), runs)


def get_stage_names(run: Run) -> list[str]:
    """Return the labels of the datasets that a run was trained on, in order."""
    return [get_column_name(dataset["name"]) for dataset in run.record["datasets"] if dataset["learned_at"]]
