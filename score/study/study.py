"""The entry point of every notebook: it trains a profile's runs and writes its tables and figures."""

import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from score.cache.reads import hash_path
from score.config import load_profile, resolve_settings
from score.config.profiles import read_builtin_profiles
from score.io.files import atomic_write, write_text
from score.io.paths import find_project_root, to_project_relative
from score.io.progress import log_message
from score.runs.records import TestSelection
from score.study import dependency_log
from score.study.params import RowSpecs, load_params, parse_rows

if TYPE_CHECKING:
    import pandas as pd

    from score.data.dataset import Dataset
    from score.report.tables import Table
    from score.runs.results import Run


Requests = dict[tuple[Any, int], dict[str, Any]]
"""The keyword arguments of `score.train`, by row label and seed."""


class Study:
    """Train the runs of one profile as params.yaml configures them, and write their tables and figures.

    Args:
        profile: The name of a built-in profile, or of one in params.yaml.

    Attributes:
        profile: The loaded profile.
        params: The values of params.yaml for it.
        settings: The trainer's settings, with the overrides in params.yaml.
        directory: The output directory, figures/PROFILE.
        postprocessing_by_row: The evaluation options of the rows so far, which figures and conclusions state.
        is_builtin_profile: Whether this is the paper's study, which has SCORE's own tables, rather than a user's.
        reference_rows: The labels of the joint-training rows so far, which do not compete for bold and underline.
        hardware: The devices and precisions that the runs so far were trained with, which tables state.
        scorecard_usage: Contains True if any run so far is a scorecard, and False if any is not.
        scorecard_datasets: The name and source type of a scorecard's training sets, which may be absent.
    """

    def __init__(self, profile: str) -> None:
        from score.report.style import use_style

        self.profile = load_profile(profile)
        self.params = load_params(profile)
        self.settings, _ = resolve_settings(self.profile, self.params.settings)
        self.directory = find_project_root() / "figures" / profile
        self.postprocessing_by_row: dict[str, str] = {}
        self.is_builtin_profile = profile in read_builtin_profiles()
        self.reference_rows: set[str] = set()
        self.hardware: set[str] = set()
        self.scorecard_usage: set[bool] = set()
        self.scorecard_datasets: list[tuple[str, str]] = []
        use_style()

    @property
    def source(self) -> str:
        """The phrase with which every table and figure states its data and profile, and any use of scorecards."""
        if True not in self.scorecard_usage:
            return self.data_description
        extent = "partly " if False in self.scorecard_usage else ""
        return f"{self.data_description}, {extent}read from scorecards"

    @cached_property
    def data_description(self) -> str:
        """A phrase that states the study's data, profile and overridden settings."""
        from score.data.dataset import describe_data_source

        description = self.profile.about
        if not description:
            description = describe_data_source(
                self.scorecard_datasets or [(dataset.name, dataset.source_type) for dataset in self.open_datasets()]
            )
        if self.settings.validation:
            description += ", on validation identities"
        details = [f"profile {self.profile.name}"]
        details += [f"{name}={value}" for name, value in self.params.settings.items() if name != "weights"]
        return f"{description} ({'; '.join(details)})"

    def __repr__(self) -> str:
        return f"{self.source}: {self.settings.backbone} at {self.settings.height} x {self.settings.width}"

    def describe_postprocessing(self) -> str:
        """Return the sentences that name the evaluation options of the rows so far. Empty if none has any."""
        from score.report.tables import describe_postprocessing

        return describe_postprocessing(self.postprocessing_by_row)

    def check_precondition(self, output_name: str, condition: object, reason: str) -> bool:
        """Return whether `condition` is true. If it is not, log that `output_name` is skipped, and the `reason`."""
        if not condition:
            log_message(f"Skipped {output_name}: {reason}.")
        return bool(condition)

    def open_datasets(self, order: str | None = None) -> list["Dataset"]:
        """Open the datasets of one of the profile's streams, by default the one that the setting `order` names."""
        from score.cache.store import Store
        from score.data_manager.manager import DataManager

        sources = self.profile.streams[order or self.settings.order]
        return DataManager(Store()).open_datasets(sources, self.profile, self.settings)

    def build_request(self, **overrides: Any) -> dict[str, Any]:
        """Return the keyword arguments of `score.train` for one run of this study, by default with its first seed."""
        return {"profile": self.profile.name, "seed": self.params.seeds[0], **self.params.settings, **overrides}

    def methods(self, names: Sequence[Any] | None = None, **overrides: Any) -> RowSpecs:
        """Return the rows to pass to `train` or `scores`.

        Args:
            names: Entries like those of `methods` in params.yaml, or labels of its rows. By default all of its rows.
            **overrides: Settings that are added to every row.

        Returns:
            Each row's method and settings, by label.
        """
        rows = parse_rows(self.params.methods)
        if names:
            rows = parse_rows(list(names), rows)
        return {label: row | overrides for label, row in rows.items()}

    def get_ablations(self) -> RowSpecs:
        """Return the rows of `ablations` in params.yaml."""
        return parse_rows(self.params.ablations, self.methods())

    def get_sweepable_rows(self) -> RowSpecs:
        """Return the rows that a sweep may name: those of `methods`, and SCORE even if it is not listed."""
        return self.methods(["score"]) | self.methods()

    def get_sweeps(self) -> dict[tuple[str, str], dict[Any, dict[str, Any]]]:
        """Return the rows of each sweep in params.yaml, by (row label, setting) and then by the setting's value."""
        rows = self.get_sweepable_rows()
        sweeps = {}
        for label, values_by_setting in self.params.get_sweeps_by_row().items():
            for setting_name, values in values_by_setting.items():
                sweeps[label, setting_name] = {value: rows[label] | {setting_name: value} for value in values}
        return sweeps

    def get_default(self, label: str, setting_name: str) -> Any:
        """Return the value that a setting has in the row `label` when it is not swept."""
        from score.methods.loader import load_method

        overrides = self.params.settings | self.get_sweepable_rows()[label]
        method_class = load_method(overrides.pop("method")).method_class
        settings, options = resolve_settings(self.profile, overrides, method_class)
        return options[setting_name] if setting_name in options else getattr(settings, setting_name)

    def get_lifelong_methods(self) -> RowSpecs:
        """Return the rows of `methods` without joint training, which has no sequence of stages."""
        from score.methods.loader import load_method

        rows = self.methods()
        return {label: row for label, row in rows.items() if not load_method(row["method"]).method_class.joint}

    def get_featured_methods(self) -> RowSpecs:
        """Return the rows for figures with few panels: the paper's three, or all of a user's lifelong methods."""
        if self.is_builtin_profile:
            return self.methods(["sft", self.params.rival, "score"])
        return self.get_lifelong_methods()

    def train(
        self, rows: Mapping[Any, Mapping[str, Any]], seeds: Sequence[int] | None = None, tests: TestSelection = "last"
    ) -> dict[Any, list["Run"]]:
        """Train each row with each seed, using the executor in params.yaml. Cached stages are loaded.

        Args:
            rows: Each row's method and settings, by label, as `methods` returns them.
            seeds: The seeds, by default those in params.yaml.
            tests: Which scores the executor computes now. The others are computed on first use.

        Returns:
            The runs by label, with one run per seed.
        """
        from score.grid import train_all

        requests = self.build_requests(rows, seeds)
        runs = train_all(requests, self.params.executor, tests, **self.params.executor_options)
        self.scorecard_usage.add(False)
        return self.group_by_row(requests, runs)

    def scores(
        self, rows: Mapping[Any, Mapping[str, Any]], seeds: Sequence[int] | None = None
    ) -> dict[Any, list["Run"]]:
        """Get each row's scores, for a caller that needs no weights. A run that has a scorecard is not trained.

        The other runs are trained as by `train` with `tests="once"`, with the profile's available unseen sets.

        Args:
            rows: Each row's method and settings, by label, as `methods` returns them.
            seeds: The seeds, by default those in params.yaml.

        Returns:
            The runs or scorecards by label, with one per seed.
        """
        from score.cache.store import Store
        from score.data_manager.manager import DataManager
        from score.data_manager.sources import filter_available
        from score.grid import train_all
        from score.study.scorecards.cards import find_scorecards, write_scorecard

        unseen = filter_available(self.profile.unseen)
        data_manager = DataManager(Store(), quiet=True)
        requests = {name: {"unseen": unseen} | request for name, request in self.build_requests(rows, seeds).items()}
        cards = find_scorecards(requests, self.profile.unseen, data_manager)
        card_hashes = {to_project_relative(card.directory): hash_path(card.directory) for card in cards.values()}
        dependency_log.append_to_log(reads=card_hashes)
        self.scorecard_usage |= {name in cards for name in requests}
        for card in cards.values():
            datasets = [dataset for dataset in card.record["datasets"] if dataset["learned_at"]]
            self.scorecard_datasets = [(dataset["name"], dataset["kind"]) for dataset in datasets]

        remaining_requests = {name: request for name, request in requests.items() if name not in cards}
        runs = {}
        if remaining_requests:
            runs = train_all(remaining_requests, self.params.executor, "once", **self.params.executor_options)
        if self.params.scorecards:
            for name, request in remaining_requests.items():
                write_scorecard(runs[name], request, data_manager)
        return self.group_by_row(requests, cards | runs)

    def build_requests(self, rows: Mapping[Any, Mapping[str, Any]], seeds: Sequence[int] | None) -> Requests:
        """Return `build_request` for each row and seed."""
        requests = {}
        for label, overrides in rows.items():
            for seed in seeds or self.params.seeds:
                requests[label, seed] = self.build_request(**overrides, seed=seed)
        return requests

    def group_by_row(self, requests: Requests, runs: Mapping[Any, "Run"]) -> dict[Any, list["Run"]]:
        """Group runs by row label. Also update `reference_rows`, and log the runs' inputs for the pipeline."""
        from score.methods.loader import load_method

        runs_by_row: dict[Any, list[Run]] = {}
        for (label, seed), request in requests.items():
            runs_by_row.setdefault(label, []).append(runs[label, seed])
            self.postprocessing_by_row[label] = runs[label, seed].postprocessing.describe_options()
            method_spec = load_method(request.get("method") or "score")
            with method_spec.import_scope.activate():
                dependency_log.append_to_log()  # the method's own file, which stage 1 may not list among its reads
            if method_spec.method_class.joint:
                self.reference_rows.add(label)

        reads = {}
        for run in runs.values():
            for stage in run.record["stages"]:
                reads.update(stage.get("reads", {}))
                self.hardware.add(stage["hardware"])
        dependency_log.append_to_log(reads=reads)
        return runs_by_row

    def table(
        self,
        name: str,
        title: str,
        values: "pd.DataFrame",
        quoted: "pd.DataFrame | None" = None,
        comparable: bool = True,
        decimals: int = 1,
    ) -> "Table":
        """Write a table to the output directory as CSV, Markdown and LaTeX.

        Args:
            name: The file name without a suffix, such as `table_01`.
            title: The start of the caption.
            values: A long-format table, as `final_scores` returns it.
            quoted: The published values, by default the paper's table called `name`. A user's study shows none.
            comparable: Whether the published values may be interleaved with the measured ones. They are only under
                the profile `paper` without validation.
            decimals: The number of decimals to print.

        Returns:
            The table, which a notebook displays.
        """
        from score.report.tables import Table, read_published_table

        if quoted is None:
            quoted = read_published_table(name)
        if not self.is_builtin_profile or not len(quoted):
            quoted = None
        comparable = comparable and self.profile.name == "paper" and not self.settings.validation
        label = f"{self.profile.name}-{name.removeprefix('table_')}"
        source = f"{self.source}. Trained on {'; '.join(sorted(self.hardware))}" if self.hardware else self.source
        table = Table(title, values, source, quoted, comparable, decimals, label, self.reference_rows)

        for suffix, text in {"csv": table.to_csv(), "md": table.to_markdown(), "tex": table.to_latex()}.items():
            self.write_output(f"{name}.{suffix}", text)
        return table

    def figure(self, name: str, title: str, figure: Any, source: str | None = None) -> None:
        """Add a title and the data's source to a figure, and write it to the output directory as PNG and PDF.

        Args:
            name: The file name without a suffix, such as `figure_04`.
            title: The title. In a user's study, a prefix such as "Figure 4: " is removed.
            figure: The matplotlib figure.
            source: The note below the figure, by default the study's `source`.
        """
        if not self.is_builtin_profile:
            title = re.sub(r"^Figure \d+: ", "", title)
        figure.suptitle(title, fontweight="bold")
        note = ". ".join(filter(None, [source or self.source, self.describe_postprocessing()]))
        note = textwrap.fill(note, int(16 * figure.get_figwidth()))
        figure.text(0.5, -0.01, note, ha="center", va="top", fontsize=8, color="#555555")
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # compute the layout once, not again for each file and for the notebook
        for suffix, metadata in {"png": {"Software": None}, "pdf": {"CreationDate": None}}.items():
            path = self.directory / f"{name}.{suffix}"
            with atomic_write(path) as temporary_path:
                figure.savefig(temporary_path, bbox_inches="tight", metadata=metadata)
            dependency_log.append_to_log([path])

    def write_metrics(self, name: str, values: "pd.DataFrame") -> None:
        """Write the means over seeds of a long-format table to `name`.json, for `dvc metrics show`."""
        means = values.groupby(["row", "column", "metric"], sort=False).value.mean().round(1)
        metrics = {" ".join(key): mean for key, mean in means.items()}
        self.write_output(f"{name}.json", json.dumps(metrics, indent=1, ensure_ascii=False) + "\n")

    def write_curves(self, runs: Mapping[str, Sequence["Run"]]) -> None:
        """Write the stage curves of the lifelong rows and the CMC of all rows, for `dvc plots show`."""
        from score.io.csv_io import format_csv
        from score.study.curves import compute_cmc_curves, compute_stage_curves

        lifelong_runs = {label: runs[label] for label in runs if label not in self.reference_rows}
        curves = {"stages": compute_stage_curves(lifelong_runs or runs), "cmc": compute_cmc_curves(runs)}
        for name, points in curves.items():
            self.write_output(f"curves_{name}.csv", format_csv(points.round(3).assign(source=self.source)))

    def write_output(self, filename: str, text: str) -> None:
        """Write a text file to the output directory. The pipeline declares it as an output of the notebook."""
        write_text(self.directory / filename, text)
        dependency_log.append_to_log([self.directory / filename])

    def render_markdown(self, text: str) -> Any:
        """Return `text`, dedented, as a Markdown output. A notebook uses it for conclusions that quote its results."""
        from IPython.display import Markdown

        return Markdown(f"{textwrap.dedent(text).strip()}\n\n{self.describe_postprocessing()}".strip())
