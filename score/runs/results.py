"""A finished run: its scores and the paper's averages. Imports no torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from score import __version__
from score.errors import ScoreError
from score.io.csv_io import read_csv
from score.io.filenames import QUERIES_FILE, RUN_FILE, SPLITS_FILE
from score.metrics import compute_cmc, compute_forgetting, compute_forward_transfer
from score.runs.printing import format_scores
from score.runs.records import ResultRow, RunRecord, TestSelection, read_run_record
from score.similarity.postprocessing import Postprocessing

if TYPE_CHECKING:
    from score.runs.evaluator import Evaluator

METRICS = ["mAP", "rank1", "rank5", "rank10", "mINP"]
TRANSFER_MEASURES = ["BWT", "FM", "FWT"]


@dataclass
class Run:
    """A finished run, as `score.train` and `score.load_run` return it. As a path, it is its `directory`.

    Attributes:
        record: The contents of run.json: the method, profile, settings, datasets, scores and each stage's provenance.
        directory: The directory with the final weights.
        stages: The cache directories of the stages that the call trained or loaded.
        splits: The test rows of the datasets that have no published split.
        evaluator: Computes a score on first use. A run that was loaded has all of its scores, and no evaluator.
    """

    record: RunRecord
    directory: Path
    stages: list[Path] = field(default_factory=list)
    splits: pd.DataFrame | None = None
    evaluator: "Evaluator | None" = None

    def __fspath__(self) -> str:
        return str(self.directory)

    @property
    def name(self) -> str:
        """The method's name."""
        return self.record["method"]

    @property
    def settings(self) -> dict[str, Any]:
        """The trainer's and the method's settings."""
        return self.record["settings"]

    @property
    def postprocessing(self) -> Postprocessing:
        """The evaluation options under which all of the run's scores are computed."""
        return Postprocessing.from_settings(self.settings)

    def get_result_rows(self, tests: TestSelection = "all") -> list[ResultRow]:
        """Return at least the rows that `tests` selects. Once all are computed, they are kept in `record`."""
        result_rows = self.evaluator.get_result_rows(tests) if self.evaluator else self.record["results"]
        if tests == "all":
            self.record["results"] = result_rows
        return result_rows

    def scores(self, tests: TestSelection = "all") -> pd.DataFrame:
        """Return a selection of the scores, computing only those.

        Args:
            tests: "last" for the scores after the last stage, "learned" to add those of the datasets trained on up to
                each stage, or "all".

        Returns:
            A row for each stage, test set and protocol, with the columns of `ResultRow`: stage, dataset, protocol,
            mAP, rank1, rank5, rank10, queries, learned_at, source, unmatched, cameras and mINP.
        """
        last_stage_number = len(self.record["stages"])
        selected_rows = [
            row
            for row in self.get_result_rows(tests)
            if is_selected(row["stage"], row["learned_at"], last_stage_number, tests)
        ]
        table = pd.DataFrame(selected_rows, columns=list(ResultRow.__annotations__))
        return table.astype(dict.fromkeys(METRICS, float))

    @property
    def results(self) -> pd.DataFrame:
        """All `scores`, with a row for each stage, test set and protocol. `learned_at` is 0 for an unseen set."""
        return self.scores()

    @cached_property
    def queries(self) -> pd.DataFrame:
        """The scores of each query that has a true match, after the last stage.

        The columns are dataset, protocol, path, person, AP, and rank, which is that of the first true match.
        """
        if self.evaluator:
            return self.evaluator.get_query_scores()
        if not self.has_query_scores():
            raise ScoreError(
                f"{self.directory} has no {QUERIES_FILE}: runs of format 1 did not save it. Train the run again."
            )
        return read_csv(self.directory / QUERIES_FILE).astype({"AP": float, "rank": int})

    def has_query_scores(self) -> bool:
        """Return whether `queries` is available, which it is not for a run of format 1."""
        return "queries" in vars(self) or self.evaluator is not None or (self.directory / QUERIES_FILE).exists()

    def compute_cmc(self, max_rank: int | None = None) -> pd.DataFrame:
        """Compute the CMC curves after the last stage.

        Args:
            max_rank: The last rank. By default the first at which every curve has reached 100, but at least 10.

        Returns:
            Rank-k in percent, with a row for each k from 1, and a column for each (dataset, protocol). A test set
            without per-query scores has only its recorded ranks 1, 5 and 10, and NaN elsewhere.
        """
        first_ranks = {}
        if self.has_query_scores():
            first_ranks = {
                key: group["rank"].to_numpy() for key, group in self.queries.groupby(["dataset", "protocol"])
            }
        if max_rank is None:
            max_rank = max([10, *(int(ranks.max()) for ranks in first_ranks.values())])
        index = build_rank_index(max_rank)
        curves = {}
        for row in self.scores("last").itertuples():
            key = row.dataset, row.protocol
            recorded_curve = pd.Series({1: row.rank1, 5: row.rank5, 10: row.rank10}).reindex(index)
            curves[key] = compute_cmc(first_ranks[key], max_rank) if key in first_ranks else recorded_curve
        return pd.DataFrame(curves, index, pd.MultiIndex.from_tuples(list(curves), names=["dataset", "protocol"]))

    @property
    def losses(self) -> pd.DataFrame:
        """The mean of each loss term in each epoch, with the columns stage, epoch, term and value."""
        loss_rows = []
        for stage in self.record["stages"]:
            for epoch, terms in enumerate(stage["losses"], 1):
                loss_rows += [(stage["stage"], epoch, term, value) for term, value in terms.items()]
        return pd.DataFrame(loss_rows, columns=["stage", "epoch", "term", "value"])

    def matrix(self, metric: str = "mAP", tests: TestSelection = "all") -> pd.DataFrame:
        """Return the accuracy matrix.

        Args:
            metric: A column of `scores`, such as mAP or rank1.
            tests: Which scores to include, as for `scores`.

        Returns:
            A row for each stage, and a column for each (dataset, protocol) of the stream.
        """
        # A stage has no scores if it and all before it are only training data.
        num_stages = len(self.record["stages"])
        stage_numbers = pd.Index(range(num_stages if tests == "last" else 1, num_stages + 1), name="stage")
        return build_matrix(self.scores(tests), metric).reindex(stage_numbers)

    def summary(self, tests: TestSelection = "all") -> pd.DataFrame:
        """Return the paper's three unweighted averages after the last stage, and the measures of transfer.

        Args:
            tests: Which scores to use, as for `scores`. BWT and FM need "learned", and FWT needs "all".

        Returns:
            The rows consistent, changing, overall, BWT, FM and FWT, with the columns `METRICS`. A value that does not
            apply, or that needs an unavailable score, is NaN.
        """
        learned_at = {dataset["name"]: dataset["learned_at"] for dataset in self.record["datasets"]}
        scores = self.scores(tests)
        stage_numbers = range(1, len(self.record["stages"]) + 1)
        columns = {}
        for metric in METRICS:
            matrix = build_matrix(scores, metric).reindex(stage_numbers)
            stage_indices = [learned_at[name] - 1 for name, _ in matrix.columns]
            averages = compute_averages(matrix.iloc[-1])
            forgetting = compute_forgetting(matrix.to_numpy(), stage_indices)
            columns[metric] = [*averages, *forgetting, compute_forward_transfer(matrix.to_numpy(), stage_indices)]
        return pd.DataFrame(columns, index=["consistent", "changing", "overall", *TRANSFER_MEASURES])

    def detach(self) -> "Run":
        """Compute every score, and return a copy without the evaluator and its plan."""
        self.get_result_rows()
        return replace(self, evaluator=None)

    def get_evaluator(self) -> "Evaluator":
        """Return the evaluator, or raise if the run has none."""
        if not self.evaluator:
            raise ScoreError(
                f"This needs the stages and the data of the run {self.directory}, which a loaded run does not have. "
                "Use the run that score.train returns."
            )
        return self.evaluator

    def before_fusion(self) -> pd.DataFrame:
        """Return `scores("learned")` with each stage evaluated just before its own fusion."""
        result_rows = self.get_evaluator().get_result_rows("learned", unfused=True)
        return pd.DataFrame(result_rows, columns=list(ResultRow.__annotations__))

    def embedded_once(self) -> pd.DataFrame:
        """Evaluate the last stage without re-indexing: each gallery is embedded only by the stage that trained on it.

        Returns:
            The columns dataset, protocol, gallery, mAP and rank1. `gallery` is a value of `GALLERY_MODE_LABELS`, which
            says how the gallery's features were obtained.
        """
        return self.get_evaluator().evaluate_without_reindexing()

    def __repr__(self) -> str:
        final_scores = self.scores("last")
        seen_scores = final_scores[final_scores.learned_at > 0]
        has_earlier_dataset = (seen_scores.learned_at < seen_scores.stage).any()
        is_applicable = {
            "consistent": len(seen_scores) > 0,
            "changing": (seen_scores.protocol == "changed_clothes").any(),
            "overall": len(seen_scores) > 0,
            "BWT": has_earlier_dataset,
            "FM": has_earlier_dataset,
            "FWT": (seen_scores.learned_at > 1).any(),
        }
        averages = self.summary()[pd.Series(is_applicable)].rename_axis("dataset").reset_index().assign(protocol="")
        sentences = [f"{self.name} after stage {len(self.record['stages'])}."]
        if len(final_scores):
            sentences.append(f"{self.record['source']}.")
        for dataset in self.record["datasets"]:
            if not dataset["protocols"]:
                sentences.append(f"{dataset['name']} is all training data, and has no score.")
        if not self.record["current"]:
            sentences.append("Its earlier stages were trained by other code.")
        release = self.record["stages"][-1]["versions"]["score"]
        if release != __version__:
            sentences.append(f"Trained by release {release}.")
        if final_scores.empty:
            return " ".join(sentences)
        table = format_scores(pd.concat([final_scores, averages]), ["dataset", "protocol", *METRICS])
        return f"{' '.join(sentences)}\n{table}"

    def save(self, out: str | PathLike[str]) -> None:
        """Write a self-contained run directory: the results, the settings, the encoder and the method's state.

        Args:
            out: The output directory. A different run in it is first copied to its subdirectory `replaced`.
        """
        from score.runs.saving import save_run

        save_run(self, Path(out).expanduser())


def is_selected(stage_number: int, learned_at: int, last_stage_number: int, tests: TestSelection) -> bool:
    """Return whether `tests` includes the score after `stage_number` of the dataset trained on at `learned_at`."""
    if tests == "all" or stage_number == last_stage_number:
        return True
    return tests != "last" and 0 < learned_at <= stage_number


def build_rank_index(max_rank: int) -> pd.Index:
    """Return the row index of a table of CMC curves: the ranks from 1 to `max_rank`."""
    if not isinstance(max_rank, int | np.integer) or max_rank < 1:
        raise ScoreError(f"max_rank={max_rank!r} is not a rank. Give an integer of at least 1.")
    return pd.RangeIndex(1, max_rank + 1, name="rank")


def tabulate_cmc(scores: pd.DataFrame, max_rank: int) -> pd.DataFrame:
    """Convert the column cmc of `evaluate_encoder` to the table of `Run.compute_cmc`."""
    index = build_rank_index(max_rank)
    return pd.DataFrame(
        {(row.dataset, row.protocol): row.cmc.take(index - 1, mode="clip") for row in scores.itertuples()}, index
    )


def build_matrix(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Pivot one metric of `Run.scores` into the table of `Run.matrix`."""
    seen_scores = scores[scores.learned_at > 0]
    columns = pd.MultiIndex.from_frame(seen_scores[["dataset", "protocol"]].drop_duplicates())
    return seen_scores.pivot(index="stage", columns=["dataset", "protocol"], values=metric).reindex(columns=columns)


def compute_averages(scores: pd.Series) -> list[float]:
    """Return the cloth-consistent, cloth-changing and overall means of scores indexed by (dataset, protocol)."""
    is_changing = scores.index.get_level_values("protocol") == "changed_clothes"
    return [subset.mean(skipna=False) for subset in (scores[~is_changing], scores[is_changing], scores)]


def load_run(directory: str | PathLike[str]) -> Run:
    """Load a saved run.

    Args:
        directory: A directory that `score.train(out=...)` or `Run.save` has written.

    Returns:
        The run, with its recorded scores.
    """
    directory = Path(directory).expanduser()
    if not (directory / RUN_FILE).is_file():
        raise ScoreError(
            f"{directory} is not a finished run: it has no {RUN_FILE}. Give the directory that was passed as `out`."
        )
    splits = read_csv(directory / SPLITS_FILE) if (directory / SPLITS_FILE).exists() else None
    return Run(read_run_record(directory / RUN_FILE), directory, splits=splits)
