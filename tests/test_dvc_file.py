"""The generated dvc.yaml files declare exactly the files that the notebooks write."""

import subprocess
from pathlib import Path

import pytest
import yaml

from score.errors import ScoreError
from score.study import dependency_log, dvc_file, pipeline

ROOT = Path(__file__).parents[1]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notebooks").mkdir()
    Path("params.yaml").write_text("{methods: [sft], notebooks: [first, second]}")
    for name in ("first", "second"):
        Path(f"notebooks/{name}.ipynb").touch()
    return tmp_path


def write_output(project, monkeypatch, notebook, filename):
    """Write a file as a finished notebook of the smoke pipeline would have, and return its path."""
    path = project / "figures/smoke" / filename
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(notebook)
    monkeypatch.setenv(dependency_log.LOG_PATH_VARIABLE, str(dependency_log.get_log_path("smoke", notebook)))
    dependency_log.append_to_log([path])
    Path(f"build/smoke/{notebook}.done").touch()
    return path


def test_two_notebooks_that_write_one_file_raise(project, monkeypatch):
    for notebook in ("first", "second"):
        write_output(project, monkeypatch, notebook, "table_01.csv")
    with pytest.raises(ScoreError, match=r"first and second both write figures/smoke/table_01\.csv"):
        pipeline.collect_outputs("smoke", ["first", "second"])


def test_output_that_is_not_yet_declared_is_checked(project, monkeypatch):
    pipeline.configure_pipeline("smoke")
    monkeypatch.setattr(pipeline, "hash_datasets", lambda profile, params: {})
    write_output(project, monkeypatch, "first", "table_01.csv")
    write_output(project, monkeypatch, "second", "table_02.csv").unlink()
    pipeline.hash_inputs("smoke")
    assert [path.name for path in project.glob("build/smoke/*.done")] == ["first.done"]


def test_pipeline_of_an_earlier_release_loses_its_unwritten_metrics_and_keeps_the_users(project):
    path = dvc_file.get_pipeline_path("smoke")
    path.parent.mkdir(parents=True)
    stage = {"foreach": ["first"], "do": {"cmd": "python -m score.study.pipeline notebook ${profile} ${item}"}}
    metrics = ["../../figures/smoke/order1.json", "mine.json"]
    path.write_text(yaml.safe_dump({"stages": {"notebook": stage}, "metrics": metrics}))
    pipeline.configure_pipeline("smoke")
    contents = dvc_file.read_pipeline("smoke")
    assert (list(contents["stages"]), contents["metrics"]) == (["datasets", "first", "second", "index"], ["mine.json"])


@pytest.mark.parametrize("profile", ["demo", "photo", "photo-vit"])
def test_committed_pipeline_declares_the_committed_figures(profile, monkeypatch):
    monkeypatch.chdir(ROOT)
    outputs = dvc_file.read_declared_outputs(profile)
    assert list(outputs) == pipeline.load_params(profile).notebooks, "Run make reproduce."
    assert dvc_file.build_pipeline(profile, outputs) == dvc_file.read_pipeline(profile), "Run make reproduce."
    assert [path for paths in outputs.values() for path in paths if not Path(path).exists()] == []
    committed_paths = subprocess.run(["git", "ls-files", f"figures/{profile}"], capture_output=True, text=True).stdout
    declared_names = {Path(path).name for paths in outputs.values() for path in paths} | {"README.md", "tables.tex"}
    assert [path for path in committed_paths.split() if Path(path).name not in declared_names] == []
