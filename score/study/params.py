"""Read params.yaml, which says what the notebooks train, and with which executor. Imports no torch."""

from collections import Counter
from pathlib import Path
from typing import Any

import attrs

from score.config import build_validated, load_profile, setting
from score.config.fields import add_validators, convert_value
from score.config.profiles import PROFILE_KEYS, check_section_keys, read_builtin_profiles, read_params
from score.errors import ScoreError, check_choice
from score.methods.registry import METHODS
from score.report.latex import escape_latex
from score.runs.display_names import get_method_label

RowSpecs = dict[str, dict[str, Any]]
"""The rows of a table by label, each as a method and its settings."""
RESERVED_ROW_KEYS = frozenset({"seed", "order", "profile", "data", "store", "out", "after"})
"""The arguments of `score.train` that the study sets itself."""


@attrs.frozen(field_transformer=add_validators)
class Params:
    """The keys of params.yaml, each with its description."""

    methods: list[Any] = setting(
        [], "Each row to compare is a method's name, FILE.py:CLASS, or a mapping of a name, a method and its settings."
    )
    rival: str = setting("dkc", "This baseline is shown beside SCORE in Table 8 and in Figures 7 and 8.")
    ablations: list[Any] = setting(
        [], "The ablation rows are written as in methods, and a row's method may be the name of a row there."
    )
    sweeps: dict[str, Any] = setting(
        {}, "Each key is a setting of SCORE with the values to try, or a row's name with a mapping of such settings."
    )
    seeds: list[int] = setting([0], "Each row is trained with these seeds, and more than one gives mean ± s.d.")
    ablation_seeds: list[int] = setting([0], "Each ablation is trained with these seeds.")
    settings: dict[str, Any] = setting({}, "These trainer settings override the profile's in every run.")
    executor: str = setting("auto", "The runs are trained by this executor: auto, cores, here, gpus or slurm.")
    executor_options: dict[str, Any] = setting({}, "These options are passed to the executor; see docs/grid.md.")
    scorecards: bool = setting(False, "If true, `study.scores` writes its runs' scores to data/scorecards, for git.")
    notebooks: list[str] = setting([], "The pipeline executes these notebooks, in this order.")

    def get_sweeps_by_row(self) -> dict[str, dict[str, list[Any]]]:
        """Return the values to try, by row label and then by setting. A sweep that names no row is SCORE's."""
        sweeps_by_row: dict[str, dict[str, list[Any]]] = {}
        for key, value in self.sweeps.items():
            if isinstance(value, dict):
                label, sweeps = key, value
            else:
                label, sweeps = get_method_label("score"), {key: value}
            validated_sweeps = convert_value(f"sweeps.{key}", dict[str, list[Any]], sweeps)
            sweeps_by_row.setdefault(label, {}).update(validated_sweeps)
        return sweeps_by_row


def check_row_spec(spec: Any) -> None:
    """Raise unless `spec` is a mapping with a method and a valid name, and without any of `RESERVED_ROW_KEYS`."""
    if not isinstance(spec, dict) or not isinstance(spec.get("method"), str):
        raise ScoreError(
            f"The row {spec!r} in params.yaml names no method. Write a method's name, or a mapping with the key method."
        )
    if "name" in spec and (type(spec["name"]) not in (str, int, float) or spec["name"] == ""):
        raise ScoreError(
            f"The row of {spec['method']} in params.yaml has name={spec['name']!r}. Write the name as text in quotes."
        )
    for key, value in spec.items():
        if key in RESERVED_ROW_KEYS:
            raise ScoreError(
                f"The row of {spec['method']} in params.yaml has {key}={value!r}, but the study sets {key}. "
                "Remove it from the row."
            )


def parse_rows(entries: list[Any], base_rows: RowSpecs | None = None) -> RowSpecs:
    """Parse a list of rows, such as `methods` or `ablations` in params.yaml.

    Args:
        entries: Each is a method, or a mapping of a `method`, an optional `name`, and settings.
        base_rows: The rows whose labels an entry may give as its method, to inherit their method and settings.

    Returns:
        The rows by label. Two classes with the same name get their files appended to their labels.
    """
    specs = [{"method": entry} if isinstance(entry, str) else entry for entry in entries]
    for spec in specs:
        check_row_spec(spec)
    labels = [str(spec["name"]) if "name" in spec else get_method_label(spec["method"]) for spec in specs]
    label_counts = Counter(labels)

    rows: RowSpecs = {}
    for spec, label in zip(specs, labels, strict=True):
        method = spec["method"]
        if label_counts[label] > 1 and "name" not in spec and ".py:" in method:
            method_path = Path(method.rpartition(":")[0])
            label += f" ({method_path.with_suffix('')})"
        if label in rows:
            raise ScoreError(f"Two rows in params.yaml are called {label}. Give one of them another `name`.")
        escape_latex(label)  # raises now rather than after training

        row = {key: value for key, value in spec.items() if key != "name"}
        if base_row := (base_rows or {}).get(method):
            row = base_row | row
            row["method"] = base_row["method"]
        rows[label] = row
    return rows


def check_profile_sections(sections: dict[str, dict[str, Any]]) -> None:
    """Raise if any section under `profiles` in params.yaml is invalid, whether or not it is in use."""
    builtin_profiles = read_builtin_profiles()
    for name, section in sections.items():
        check_section_keys(name, section)
        for method_name in load_profile(name).recipes:
            check_choice(f"method of profiles.{name}.recipes in params.yaml", method_name, METHODS)
        for key in section:
            if key in PROFILE_KEYS and name in builtin_profiles:
                raise ScoreError(
                    f"params.yaml cannot set profiles.{name}.{key}, because {name} is built in. "
                    f"Add a profile with `base: {name}`."
                )
            if key == "notebooks" and name == "demo":
                raise ScoreError(
                    "params.yaml cannot set profiles.demo.notebooks, because DVC reads the demo's notebooks from the "
                    "top level. List them there."
                )


def check_params(params: Params) -> None:
    """Raise if the seeds, rows or sweeps are invalid."""
    for key in ("methods", "seeds", "ablation_seeds"):
        if not getattr(params, key):
            raise ScoreError(f"{key} in params.yaml is empty. Give at least one value.")
    if "seed" in params.settings:
        raise ScoreError(f"params.yaml has seed={params.settings['seed']} under settings. Move it to the list seeds.")
    rows = parse_rows(params.methods)
    parse_rows(params.ablations, rows)
    for label in params.get_sweeps_by_row():
        check_choice("row of sweeps in params.yaml", label, [*rows, get_method_label("score")])


def load_params(profile: str) -> Params:
    """Read and validate params.yaml.

    Args:
        profile: The profile's name.

    Returns:
        The file's top-level values, overridden by its section for `profile`.
    """
    load_profile(profile)  # raises for an unknown profile
    values = read_params()
    sections = values.pop("profiles")
    check_profile_sections(sections)
    section = {key: value for key, value in sections.get(profile, {}).items() if key not in PROFILE_KEYS}
    if profile not in read_builtin_profiles():
        # A user's study inherits neither the top level's sweeps nor its ablation seeds.
        values["sweeps"] = {}
        values["ablation_seeds"] = section.get("seeds", values.get("seeds", [0]))
        if "settings" in section:  # they are the profile's own, and take precedence over the top level's
            profile_settings = convert_value("settings", dict[str, Any], section["settings"])
            section["settings"] = values.get("settings", {}) | profile_settings
    params = build_validated(Params, values | section, "key in params.yaml")
    check_params(params)
    return params
