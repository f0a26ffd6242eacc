"""The difference between two sets of runs, with a confidence interval over both seeds and test identities."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
import pandas as pd

from score.errors import ScoreError
from score.io.progress import log_message
from score.runs.comparability import (
    build_code_notes,
    check_same_builtin_code,
    check_same_data,
    check_same_evaluation,
    check_seed_runs,
    describe_pair,
    get_datasets,
)
from score.runs.display_names import get_column_name
from score.runs.printing import build_camera_notes
from score.runs.results import Run, load_run

RunSources = Sequence[Run | str | PathLike[str]] | Run | str | PathLike[str]
"""One or several runs, each as a `Run` or as its directory."""
TestKey = tuple[str, str]
"""A dataset's name and a protocol."""
VarianceTerm = tuple[np.ndarray, np.ndarray | int]
"""A variance for each column, [columns], and its degrees of freedom."""
NUM_RESAMPLES = 2000
QUERY_COLUMNS = ["dataset", "protocol", "path", "person"]


def load_seed_runs(sources: RunSources, parameter: str) -> list[Run]:
    """Load one side of a comparison, and check that its runs differ only in their seeds.

    Args:
        sources: The runs.
        parameter: The parameter of `compare` that they were given as, for error messages.

    Returns:
        The runs, sorted by seed.
    """
    source_list = [sources] if isinstance(sources, str | PathLike | Run) else sources
    runs = [source if isinstance(source, Run) else load_run(source) for source in source_list]
    runs.sort(key=lambda run: run.settings["seed"])
    if not runs:
        raise ScoreError(f"{parameter}={sources!r} is empty. Give at least one run on each side of a comparison.")
    check_seed_runs(runs, parameter)
    return runs


def pseudonymize_queries(queries: pd.DataFrame) -> pd.DataFrame:
    """Replace each path and identity label by its index in sorted order within its dataset, which keeps that order."""
    indices = queries.groupby("dataset")[["path", "person"]].rank(method="dense").astype(int)
    return queries.assign(**indices.map("{:08d}".format))


def align_queries(runs: list[Run]) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Put the per-query scores of several runs into one order, for the datasets that all of them were scored on.

    Args:
        runs: Runs that have passed `check_same_data`.

    Returns:
        The queries, with the columns `QUERY_COLUMNS`, and for mAP and R@1 the scores in percent, [runs, queries].
    """
    shared_names = set.intersection(*(set(run.queries.dataset) for run in runs))
    if not shared_names:
        raise ScoreError(
            "No test set was scored in all of the runs. Restore the datasets, or give a test set as `unseen` if they "
            "are all training data, and train the runs again."
        )
    hashed_names = [name for name in shared_names if all(get_datasets(run)[name]["test"] for run in runs)]

    def sort_queries(labels: pd.DataFrame) -> pd.DataFrame:
        labels = labels[labels.dataset.isin(shared_names)].sort_values(QUERY_COLUMNS, kind="stable")
        # A scorecard may hide the names, which need not be compared where the hashes are equal.
        return labels.mask(labels.dataset.isin(hashed_names), pseudonymize_queries(labels), axis="index")

    run_labels = [run.queries[QUERY_COLUMNS].reset_index(drop=True) for run in runs]
    queries = sort_queries(run_labels[0])
    row_indices = []
    for run, labels in zip(runs, run_labels, strict=True):
        run_queries = queries if labels.equals(run_labels[0]) else sort_queries(labels)
        if run_queries.to_numpy().tolist() != queries.to_numpy().tolist():
            raise ScoreError(
                f"The runs {describe_pair(runs[0], run)} were not tested on the same queries. "
                "Train both on the same datasets and splits."
            )
        row_indices.append(run_queries.index.to_numpy())
    average_precisions, ranks = (
        np.stack([run.queries[column].to_numpy()[indices] for run, indices in zip(runs, row_indices, strict=True)])
        for column in ("AP", "rank")
    )
    return queries.reset_index(drop=True), {"mAP": average_precisions, "R@1": 100.0 * (ranks == 1)}


def build_test_notes(runs: list[Run], queries: pd.DataFrame) -> list[str]:
    """Return a sentence for each compared dataset that lacks cameras, and one for the datasets that are left out."""
    scores = pd.concat([run.scores("last") for run in runs])
    is_compared = scores.dataset.isin(queries.dataset.unique())
    notes = build_camera_notes(scores[is_compared])
    if omitted_names := ", ".join(scores.dataset[~is_compared].unique()):
        notes.append(f"Left out, because not every run was scored on them: {omitted_names}.")
    return notes


def list_test_keys(run: Run, queries: pd.DataFrame) -> list[TestKey]:
    """Return the (dataset, protocol) pairs that have queries, in the run's order."""
    available_keys = set(zip(queries.dataset, queries.protocol, strict=True))
    keys = [(dataset["name"], protocol) for dataset in run.record["datasets"] for protocol in dataset["protocols"]]
    return [key for key in keys if key in available_keys]


def compute_column_weights(run: Run, test_keys: list[TestKey]) -> pd.DataFrame:
    """Express each column of the comparison as a weighted mean of the (dataset, protocol) scores.

    Args:
        run: Any run of the comparison.
        test_keys: The output of `list_test_keys`.

    Returns:
        The weights, [test keys, columns]. Each column sums to 1.
    """
    seen_datasets = [dataset for dataset in run.record["datasets"] if dataset["learned_at"]]
    seen_names = {dataset["name"] for dataset in seen_datasets}
    is_seen = np.array([name in seen_names for name, _ in test_keys])
    is_changed = np.array([protocol == "changed_clothes" for _, protocol in test_keys])

    masks = {}
    for key in test_keys:
        masks[get_column_name(*key)] = np.array([key == other_key for other_key in test_keys])
    # If some test sets were missing, a mean of the remaining ones is not the run's average.
    if is_seen.sum() == sum(len(dataset["protocols"]) for dataset in seen_datasets):
        if is_changed[is_seen].any():
            masks["Consistent"] = is_seen & ~is_changed
            masks["Changing"] = is_seen & is_changed
        masks["Overall"] = is_seen
    masks["Unseen-Avg"] = ~is_seen
    return pd.DataFrame({name: mask / mask.sum() for name, mask in masks.items() if mask.any()})


def bootstrap_identities(queries: pd.DataFrame, values: np.ndarray, test_keys: list[TestKey]) -> np.ndarray:
    """Resample each dataset's identities with replacement, each with all of its queries.

    Args:
        queries: The queries, with the columns `QUERY_COLUMNS`.
        values: A value for each query, [queries].
        test_keys: The output of `list_test_keys`.

    Returns:
        The mean of `values` in each resample, [NUM_RESAMPLES, test keys].
    """
    rng = np.random.default_rng(0)
    means = {}
    for dataset_name, dataset_queries in queries.assign(value=values).groupby("dataset"):
        by_identity = dataset_queries.groupby(["person", "protocol"]).value.agg(["sum", "size"]).unstack(fill_value=0)
        num_identities = len(by_identity)
        probabilities = np.full(num_identities, 1 / num_identities)
        draws = rng.multinomial(num_identities, probabilities, NUM_RESAMPLES)  # [NUM_RESAMPLES, identities]
        for protocol in by_identity["sum"]:
            counts = draws @ by_identity["size"][protocol].to_numpy()
            totals = draws @ by_identity["sum"][protocol].to_numpy()
            pooled_mean = totals.sum() / counts.sum()  # for a resample without any query under this protocol
            means[dataset_name, protocol] = np.where(counts > 0, totals / counts.clip(min=1), pooled_mean)
    return np.stack([means[key] for key in test_keys], axis=1)


def compute_half_width(terms: list[VarianceTerm]) -> np.ndarray:
    """Return the half-width of a 95% t-interval, [columns], from independent variances by Satterthwaite's rule."""
    from scipy.special import stdtrit

    total_variance = np.sum([variance for variance, _ in terms], axis=0)
    denominator = np.sum([variance**2 / degrees for variance, degrees in terms], axis=0)
    degrees_of_freedom = total_variance**2 / denominator.clip(min=1e-300)
    t_quantile = np.where(total_variance > 0, stdtrit(degrees_of_freedom, 0.975), 0)
    return t_quantile * np.sqrt(total_variance)


def compare(runs: RunSources, against: RunSources) -> pd.DataFrame:
    """Compute the difference between two methods after the last stage, with a 95% confidence interval.

    Both sides are scored on the same queries, so the bootstrap over test identities is paired. With only one seed on
    a side, the variance over seeds is unknown, and the interval leaves it out. Notes, such as that a dataset
    has no cameras, are printed.

    Args:
        runs: One method's runs, which differ only in their seeds. Each is a `Run` or a run directory.
        against: The baseline's runs, likewise.

    Returns:
        A row for each metric and each test set or average. The columns are `column` (the test set or average),
        `metric` (mAP or R@1), `value` and `against` (each side's mean over seeds), `difference`, `low` and `high`
        (the interval), and `covers` ("seeds and people" or "people only"). Runs with evaluation options also get
        `postprocessing`, which names them.

    Raises:
        ScoreError: If the runs differ in their data, their evaluation code or its options, or one side in more than
            its seeds.
    """
    table, notes = build_comparison(runs, against)
    for note in notes:
        log_message(note)
    return table


def build_comparison(runs: RunSources, against: RunSources) -> tuple[pd.DataFrame, list[str]]:
    """Return the table of `compare`, and the notes that must be shown with it."""
    method_runs = load_seed_runs(runs, "runs")
    baseline_runs = load_seed_runs(against, "against")
    all_runs = method_runs + baseline_runs
    check_same_data(all_runs)
    check_same_evaluation(all_runs)
    check_same_builtin_code(method_runs[0], baseline_runs[0])
    postprocessing = method_runs[0].postprocessing
    if postprocessing != baseline_runs[0].postprocessing:
        raise ScoreError(
            f"`runs` are evaluated with {postprocessing}, and `against` with {baseline_runs[0].postprocessing}. "
            "Give both the same rerank and camera_centering, which retrains nothing that is in the cache."
        )
    num_method_runs = len(method_runs)
    has_several_seeds = min(num_method_runs, len(baseline_runs)) > 1

    queries, query_scores = align_queries(all_runs)
    test_keys = list_test_keys(method_runs[0], queries)
    weights = compute_column_weights(method_runs[0], test_keys)
    masks = [((queries.dataset == name) & (queries.protocol == protocol)).to_numpy() for name, protocol in test_keys]
    identity_counts = np.array([max(2, queries.person[mask].nunique()) for mask in masks])  # [test keys]
    min_identities = np.array([identity_counts[weights[name] > 0].min() for name in weights])  # [columns]

    tables = []
    for metric, values in query_scores.items():
        test_scores = np.stack([values[:, mask].mean(1) for mask in masks], axis=1)  # [runs, test keys]
        column_scores = test_scores @ weights.to_numpy()  # [runs, columns]
        method_scores = column_scores[:num_method_runs]
        baseline_scores = column_scores[num_method_runs:]

        query_differences = values[:num_method_runs].mean(0) - values[num_method_runs:].mean(0)
        resampled = bootstrap_identities(queries, query_differences, test_keys) @ weights.to_numpy()
        identity_variance = resampled.var(0) * min_identities / (min_identities - 1)
        terms: list[VarianceTerm] = [(identity_variance, min_identities - 1)]
        if has_several_seeds:
            for scores in (method_scores, baseline_scores):
                terms.append((scores.var(0, ddof=1) / len(scores), len(scores) - 1))

        difference = method_scores.mean(0) - baseline_scores.mean(0)
        half_width = compute_half_width(terms)
        columns = {
            "column": weights.columns,
            "metric": metric,
            "value": method_scores.mean(0),
            "against": baseline_scores.mean(0),
            "difference": difference,
            "low": difference - half_width,
            "high": difference + half_width,
        }
        tables.append(pd.DataFrame(columns))
    coverage = "seeds and people" if has_several_seeds else "people only"
    notes = build_test_notes(all_runs, queries) + build_code_notes(method_runs, baseline_runs)
    comparison = pd.concat(tables, ignore_index=True).assign(covers=coverage)
    if options := postprocessing.describe_options():
        comparison = comparison.assign(postprocessing=options)
    return comparison, notes
