"""Generate a profile's dvc.yaml, which has one stage per notebook and declares the files that the notebook writes."""

import os
import shlex
from pathlib import Path
from typing import Any

import yaml

from score.errors import ScoreError
from score.io.files import write_text
from score.io.paths import find_project_root

DEFAULT_PROFILE = "demo"
"""The profile of the root dvc.yaml. DVC takes no variables from outside, so any other has its own file."""
COMMAND = "python -m score.study.pipeline"
ALIAS_COMMAND = "test -f"
HEADER = """\
# Generated from params.yaml and from the files that each notebook wrote. The stage `index` keeps it up to date.
# You may add stages, metrics and plots of your own, but not edit the generated ones. See docs/studies.md.
"""
PARAMS = ("methods", "rival", "ablations", "sweeps", "seeds", "ablation_seeds", "settings", "profiles")
PLOTS = {
    "curves_stages.csv": {"x": "stage", "y": "mAP", "title": "mAP on the datasets trained on so far"},
    "curves_cmc.csv": {"x": "rank", "y": "accuracy", "title": "CMC after the last stage"},
}
"""The definitions for `dvc plots show` by file name. Their template is in .dvc/plots."""

Outputs = dict[str, list[str]]
"""The files that each notebook writes, relative to the project's root."""


def get_pipeline_path(profile: str) -> Path:
    """Return the path of a profile's dvc.yaml."""
    directory = "." if profile == DEFAULT_PROFILE else f"pipelines/{profile}"
    return find_project_root() / directory / "dvc.yaml"


def read_pipeline(profile: str) -> dict[str, Any]:
    """Return the contents of a profile's dvc.yaml, which are empty if it has none yet."""
    path = get_pipeline_path(profile)
    try:
        return (yaml.safe_load(path.read_bytes()) if path.exists() else None) or {}
    except yaml.YAMLError as error:
        raise ScoreError(f"{path} is not valid YAML: {error}\nCorrect it, or restore it from git.") from error


def get_command(stage: dict[str, Any]) -> str:
    """Return a stage's command. A foreach stage has its definition under `do`."""
    return str(stage.get("do", stage).get("cmd"))


def read_declared_outputs(profile: str) -> Outputs:
    """Return the tables, figures, metrics and curves that a profile's dvc.yaml declares."""
    outputs = {}
    for name, stage in read_pipeline(profile).get("stages", {}).items():
        if get_command(stage).startswith(f"{COMMAND} notebook ") and "outs" in stage:
            paths = [entry if isinstance(entry, str) else next(iter(entry)) for entry in stage["outs"]]
            outputs[name] = [path for path in paths if path.startswith(f"figures/{profile}/")]
    return outputs


def declare_outputs(paths: list[str], persist: bool = False) -> list[dict[str, Any]]:
    """Return a stage's `outs`. Unless an output is persistent, DVC deletes it before it runs the stage."""
    return [{path: {"cache": False, "persist": True} if persist else {"cache": False}} for path in paths]


def build_stages(profile: str, outputs: Outputs) -> dict[str, dict[str, Any]]:
    """Return the generated stages of a profile by name.

    Git ignores build/, so a fresh clone lacks an output of every stage and executes all of them.
    """
    build_directory, figures_directory = f"build/{profile}", f"figures/{profile}"
    stages: dict[str, dict[str, Any]] = {}
    stages["datasets"] = {
        "cmd": f"{COMMAND} datasets {profile}",
        "always_changed": True,
        "outs": declare_outputs([f"{build_directory}/datasets.json"]),
    }
    for name, paths in outputs.items():
        if name in ("datasets", "index"):
            raise ScoreError(f"params.yaml lists a notebook named {name}, which is the name of a DVC stage. Rename it.")
        status_paths = [f"{build_directory}/{name}.done", f"{build_directory}/{name}.log.json"]
        stages[name] = {
            "cmd": f"{COMMAND} notebook {profile} {shlex.quote(name)}",
            "deps": [f"notebooks/{name}.ipynb", "score", f"{build_directory}/datasets.json"],
            "params": list(PARAMS),
            "outs": declare_outputs(status_paths) + declare_outputs(paths, persist=True),
        }
    if profile == DEFAULT_PROFILE:
        stages |= build_alias_stages(build_directory, outputs)
    stages["index"] = {
        "cmd": f"{COMMAND} index {profile}",
        "deps": [f"{build_directory}/datasets.json", *(f"{build_directory}/{name}.log.json" for name in outputs)],
        "params": ["notebooks", "profiles"],
        "outs": declare_outputs([f"{figures_directory}/README.md", f"{figures_directory}/tables.tex"], persist=True),
    }
    if profile != DEFAULT_PROFILE:
        return {name: stage | {"wdir": "../.."} for name, stage in stages.items()}
    return stages


def build_alias_stages(build_directory: str, outputs: Outputs) -> dict[str, dict[str, Any]]:
    """Return a stage for each table and figure, which is named like its file and depends on its notebook's stage.

    `dvc repro` accepts the name of a stage in the root dvc.yaml, but not the path of an output.
    """
    return {
        path: {"cmd": f"{ALIAS_COMMAND} {shlex.quote(path)}", "deps": [f"{build_directory}/{name}.done"]}
        for name, paths in outputs.items()
        for path in paths
        if path.endswith((".csv", ".png"))
    }


def build_pipeline(profile: str, outputs: Outputs) -> dict[str, Any]:
    """Return the contents of a profile's dvc.yaml for `outputs`, with what the user has added to the current file."""
    pipeline = read_pipeline(profile)
    user_stages = {
        name: stage
        for name, stage in pipeline.get("stages", {}).items()
        if not get_command(stage).startswith((COMMAND, f"{ALIAS_COMMAND} {shlex.quote(name)}"))
    }
    pipeline["stages"] = build_stages(profile, outputs) | user_stages

    def list_relative_paths(paths_by_notebook: Outputs) -> list[str]:
        paths = [find_project_root() / path for paths in paths_by_notebook.values() for path in paths]
        return [os.path.relpath(path, get_pipeline_path(profile).parent) for path in paths]

    paths = list_relative_paths(outputs)
    generated_entries: dict[str, list[Any]] = {
        "metrics": [path for path in paths if path.endswith(".json")],
        "plots": [{path: PLOTS[Path(path).name] | {"template": "rows"}} for path in paths if Path(path).name in PLOTS],
    }
    # Earlier releases declared order1.json for every profile.
    previous_paths = list_relative_paths(read_declared_outputs(profile) | {"": [f"figures/{profile}/order1.json"]})
    for key, entries in generated_entries.items():
        for entry in pipeline.pop(key, []):
            path = entry if isinstance(entry, str) else next(iter(entry))
            is_generated = path in previous_paths and (key == "metrics" or Path(path).name in PLOTS)
            if not is_generated and entry not in entries:
                entries.append(entry)
        if entries:
            pipeline[key] = entries
    return pipeline


class PipelineDumper(yaml.SafeDumper):
    """Writes each output of a stage on one line, and no anchors."""

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        return super().represent_mapping(tag, mapping, flow_style="cache" in mapping)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def write_pipeline(profile: str, outputs: Outputs) -> list[str]:
    """Write a profile's dvc.yaml if it is out of date.

    Args:
        profile: The profile's name.
        outputs: The notebooks in the order of execution, each with its outputs.

    Returns:
        The names of the stages that are new or have changed.
    """
    previous_pipeline, pipeline = read_pipeline(profile), build_pipeline(profile, outputs)
    previous_stages = previous_pipeline.get("stages", {})
    if pipeline != previous_pipeline or list(pipeline["stages"]) != list(previous_stages):
        text = yaml.dump(pipeline, Dumper=PipelineDumper, sort_keys=False, allow_unicode=True, width=120)
        write_text(get_pipeline_path(profile), HEADER + text)
    return [name for name, stage in pipeline["stages"].items() if stage != previous_stages.get(name)]


def complete_lock_file(profile: str, stage_names: list[str], executed_names: list[str]) -> None:
    """Record the hashes that stages lack in dvc.lock, or DVC would run them again for their newly declared outputs.

    This is `dvc commit`, except that it keeps the recorded hashes, and that it works while `dvc repro` runs a stage.

    Args:
        profile: The profile's name.
        stage_names: The stages whose definitions have changed.
        executed_names: Those that were executed without DVC. All of their hashes are replaced.
    """
    from dvc.repo import Repo

    if not stage_names:
        return
    with Repo(str(find_project_root())) as repo:
        stages = [stage for stage in repo.stage.load_file(str(get_pipeline_path(profile))) if stage.name in stage_names]
        for stage in stages:
            for entry in (*stage.deps, *stage.outs):
                if not entry.hash_info or stage.name in executed_names:
                    entry.save()
        stages[0].dvcfile.dump_stages(stages, update_pipeline=False)
