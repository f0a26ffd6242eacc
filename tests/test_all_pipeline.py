"""`dvc repro` in a copy of the project. The filename sorts first, so that this slow file starts first."""

import compileall
import json
import os
import py_compile
import re
import shutil
import subprocess
import sys
from pathlib import Path

import layouts
import nbformat
import pandas as pd
import pytest
import yaml
from helpers import VIT_SETTINGS, edit_file

from score import load_run

ROOT = Path(__file__).parents[1]
PARAMS = yaml.safe_load((ROOT / "params.yaml").read_text())
slow = pytest.mark.skipif(not os.environ.get("SCORE_TEST_SLOW"), reason="opt-in: SCORE_TEST_SLOW=1")


@pytest.fixture(scope="module")
def compiled_package(tmp_path_factory):
    """A copy of score/ with bytecode that is validated by the source's hash, so that it can be copied and edited."""
    directory = tmp_path_factory.mktemp("compiled") / "score"
    shutil.copytree(ROOT / "score", directory, ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(directory, quiet=1, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
    return directory


@pytest.fixture
def project(tmp_path, compiled_package, preloaded_python, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(preloaded_python))
    shutil.copytree(compiled_package, tmp_path / "score")
    for name in ("notebooks", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copytree(ROOT / ".dvc/plots", tmp_path / ".dvc/plots")
    for name in ("dvc.yaml", "params.yaml", "Makefile", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore"):
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def run_command(project, *command):
    """Run `command` with the copy's `score` package, and return its exit code and its combined output."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(project), "PATH": search_path, "MAKEFLAGS": ""}
    process = subprocess.run(
        command, cwd=project, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return process.returncode, process.stdout


def get_output(project, *command):
    """Run `command`, which must succeed, and return its combined output."""
    exit_code, output = run_command(project, *command)
    assert exit_code == 0, output[-3000:]
    return output


def list_executed_stages(output):
    return re.findall(r"^Running stage '(?:.*:)?(.*)':$", output, re.MULTILINE)


def run_pipeline(project, profile):
    """Run `make reproduce`, and return the names of the DVC stages that ran."""
    variables = [f"PROFILE={profile}", f"BIN={Path(sys.executable).parent}", "INSTALLED="]
    return list_executed_stages(get_output(project, "make", "reproduce", *variables))


def write_notebook(project, *sources):
    """Write notebooks/trial.ipynb with a parameters cell and one code cell per source, and return its path."""
    cells = [
        nbformat.v4.new_code_cell("profile = ''", metadata={"tags": ["parameters"]}),
        *map(nbformat.v4.new_code_cell, sources),
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    path = project / "notebooks/trial.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)
    return path


def test_smoke_pipeline_writes_all_outputs_and_reruns_only_outdated_stages(project):
    assert run_pipeline(project, "smoke") == ["datasets", *PARAMS["notebooks"], "index"]
    page = (project / "figures/smoke/README.md").read_text()
    assert all(f"## table_{number:02d}\n" in page for number in range(1, 11))
    assert all(f"(figure_{number:02d}.png)" in page for number in range(4, 9))
    assert not (project / "figures/demo").exists()
    assert run_pipeline(project, "smoke") == ["datasets"]

    stages = yaml.safe_load((project / "pipelines/smoke/dvc.yaml").read_text())["stages"]
    declared_paths = {project / path for stage in stages.values() for entry in stage["outs"] for path in entry}
    assert {path for path in declared_paths if "build" not in path.parts} == set(project.glob("figures/smoke/*"))
    get_output(project, "dvc", "plots", "show")
    html = (project / "dvc_plots/index.html").read_text()
    assert all(text in html for text in ('"field": "accuracy"', '"field": "mAP"', '"row": "SCORE"'))
    if shutil.which("pdflatex"):
        assert run_command(project / "figures/smoke", "pdflatex", "-halt-on-error", "tables.tex")[0] == 0


TRIAL_SOURCE = """
assert get_ipython().kernel.parent.curve_secretkey, "the kernel's transport must be encrypted"
import yaml
from score.io.files import write_text
from score.io.paths import find_project_root
from score.study.dependency_log import append_to_log

seeds = yaml.safe_load(open("../params.yaml"))["seeds"]
assert seeds != [13]
texts = {f"table_{seed}.csv": "a,b" for seed in seeds} | {"figure_people.pdf": "%", "mine.json": '{"mAP": 42.5}'}
for filename, text in texts.items():  # as `Study.write_output` does, without the time to import torch
    write_text(path := find_project_root() / "figures" / profile / filename, text)
    append_to_log([path])
"""


def test_plain_dvc_commands_follow_a_user_notebook_through_edits_of_params(project):
    def set_seeds(seeds):
        (project / "params.yaml").write_text(yaml.safe_dump(PARAMS | {"notebooks": ["trial"], "seeds": seeds}))

    edit_file(project / "score/study/dvc_file.py", 'DEFAULT_PROFILE = "demo"', 'DEFAULT_PROFILE = "smoke"')
    edit_file(project / ".gitignore", "/figures/smoke/*", "")
    edit_file(project / "score/study/pipeline.py", "hash_datasets(profile, params)", "{}")  # it imports torch
    user_stage = {"cmd": "echo paper", "deps": ["params.yaml"]}
    (project / "dvc.yaml").write_text(yaml.safe_dump({"stages": {"paper": user_stage}}))
    (project / "params.yaml").write_text(yaml.safe_dump(PARAMS | {"notebooks": ["01_data"]}))
    get_output(project, "python", "-m", "score.study.pipeline", "configure", "smoke")
    write_notebook(project, TRIAL_SOURCE)
    for arguments in ("init", "config user.name user", "config user.email user@example.org", "add .", "commit -m 1"):
        get_output(project, "git", *arguments.split())
    figures_directory = project / "figures/smoke"

    # dvc.yaml still has 01_data and lacks trial. The experiment records the metrics, but no figure.
    set_seeds([1, 2])
    assert "Skipped 01_data" in get_output(project, "dvc", "exp", "run", "--name", "first")
    assert "42.5" in get_output(project, "dvc", "exp", "show", "--csv").partition("first")[2]
    (reference,) = project.glob(".git/refs/exps/*/*/first")
    committed_paths = get_output(
        project, "git", "ls-tree", "-r", "--name-only", reference.read_text().strip(), "figures"
    )
    assert committed_paths.split() == ["figures/smoke/mine.json"]
    assert yaml.safe_load((project / "dvc.yaml").read_text())["stages"]["paper"] == user_stage

    (figures_directory / "table_1.csv").write_text("edited")
    status = json.loads(get_output(project, "dvc", "status", "--json"))
    assert status["trial"] == [{"changed outs": {"figures/smoke/table_1.csv": "modified"}}]
    assert list_executed_stages(get_output(project, "dvc", "repro", "figures/smoke/table_1.csv")) == [
        "datasets",
        "trial",
    ]
    assert (figures_directory / "table_1.csv").read_text() == "a,b"

    contents = {path: path.read_bytes() for path in figures_directory.iterdir()}
    set_seeds([13])
    assert run_command(project, "dvc", "repro")[0] != 0
    assert {path: path.read_bytes() for path in figures_directory.iterdir()} == contents

    # Both declared tables are no longer written, and one of them is also missing.
    (figures_directory / "table_2.csv").unlink()
    set_seeds([3])
    get_output(project, "dvc", "repro")
    assert [path.name for path in figures_directory.glob("table_*")] == ["table_3.csv"]
    assert json.loads(get_output(project, "dvc", "status", "--json")) == {"datasets": ["always changed"]}


USER_METHOD_SOURCE = """
import score
from distances import compute_distance

class Anchored(score.Method):
    weight: float = 1.0
    fusion = 0.5

    def losses(self, batch):
        terms = {"base": self.base_loss(batch)}
        if batch.old:
            terms["anchor"] = self.weight * compute_distance(batch.new[0].unit, batch.old[0].unit)
        return terms
"""
USER_PROFILE = """
base: smoke
streams: {order1: [data/raw/mall, data/raw/station/manifest.csv]}
unseen: [data/raw/park]
seeds: [0, 1]
methods: [sft, {name: Anchored β, method: anchored.py:Anchored, weight: 2}]
ablations: [{name: no anchor, method: Anchored β, weight: 0}, {name: anchor, method: Anchored β}]
sweeps: {Anchored β: {weight: [1, 2]}}
"""


def test_user_profile_trains_and_reports_only_its_own_methods(project, make_dataset):
    for seed, name in enumerate(["mall", "station", "park"]):
        make_dataset(project / "data/raw" / name, seed)
    (project / "anchored.py").write_text(USER_METHOD_SOURCE)
    helper_path = project / "distances.py"
    helper_path.write_text("def compute_distance(new, old):\n    return (new - old).square().sum(1).mean()")
    cell = "study = Study(profile); study.table('table_user', 'User', final_scores(study.train(study.methods())))"
    write_notebook(project, "from score.study import Study; from score.report.scores import final_scores", cell)
    params = PARAMS | {
        "profiles": {"custom": yaml.safe_load(USER_PROFILE)},
        "notebooks": [*PARAMS["notebooks"], "trial"],
    }
    (project / "params.yaml").write_text(yaml.safe_dump(params))
    run_pipeline(project, "custom")

    figures_directory = project / "figures/custom"
    table = pd.read_csv(figures_directory / "table_01.csv")
    assert table.row.unique().tolist() == ["SFT", "Anchored β"]
    assert table.column.unique().tolist() == ["mall", "station", "Overall", "park", "Unseen-Avg"]
    assert set(table.seeds) == {2}
    page = (figures_directory / "README.md").read_text()
    for name in ("04", "06", "07", "forgetting"):
        assert f"(figure_{name}.png)" in page
    for name in ("03_gains", "08", "09_methods", "once", "user"):
        assert f"## table_{name}\n" in page
    assert not re.search("SCORE(?!'s paper)|Quoted|table_02", page)
    references = [json.loads(file.read_text()) for file in project.glob("data/store/runs/*.json")]
    assert {reference["method"] for reference in references} == {"sft", "Anchored"}
    _, metrics_json = run_command(project, sys.executable, "-m", "dvc", "metrics", "show", "--json")
    assert "Anchored β" in metrics_json.encode().decode("unicode_escape")

    edit_file(helper_path, "square", "abs")
    (project / "params.yaml").write_text(yaml.safe_dump(params | {"notebooks": ["05_orders"]}))
    assert run_pipeline(project, "custom") == ["datasets", "05_orders", "index"]
    updated_table = pd.read_csv(figures_directory / "table_01.csv")
    assert updated_table.query("row == 'SFT'").equals(table.query("row == 'SFT'"))
    assert not updated_table.equals(table)


@pytest.mark.parametrize(("profile", "has_test_set"), [("smoke", True), ("", True), ("", False)])
def test_notebook_12_saves_its_run_and_modifies_no_user_file(profile, has_test_set, project, make_dataset):
    import papermill

    offline_settings = VIT_SETTINGS | {"epochs": 2}
    (project / "params.yaml").write_text(
        yaml.safe_dump(PARAMS | {"profiles": {"own-photos": {"settings": offline_settings}}})
    )
    data_directory = make_dataset(project / "campus", num_train_identities=6 if has_test_set else 10, num_outfits=2)
    user_path = project / "runs" / (profile or "own-photos") / "campus/results.csv"
    user_path.parent.mkdir(parents=True)
    user_path.write_text("the user's own file")
    original_contents = {file: file.read_bytes() for file in [user_path, *data_directory.rglob("*.*")]}

    parameters = {"profile": profile, "data": str(data_directory / "manifest.csv")}
    papermill.execute_notebook(project / "notebooks/12_your_data.ipynb", None, parameters, cwd=project / "notebooks")
    assert {file: file.read_bytes() for file in [user_path, *data_directory.rglob("*.*")]} == original_contents
    (run_directory,) = user_path.parents[1].glob("campus-*")
    run = load_run(run_directory)
    assert run.name == ("score" if profile else "score-plus")
    assert run.results.query("dataset == 'campus'").protocol.nunique() == (2 if has_test_set else 0)


@pytest.mark.parametrize(
    ("cell", "expected_suffix"),
    [("1 / 0", "ZeroDivisionError: division by zero"), ("import sys; sys.exit()", "stopped before its last cell.")],
)
def test_unfinished_notebook_is_not_marked_done_and_its_error_is_printed_last(project, cell, expected_suffix):
    write_notebook(project, cell, "print('end')")
    exit_code, output = run_command(project, sys.executable, "-m", "score.study.pipeline", "notebook", "smoke", "trial")
    assert exit_code == 1
    assert output.strip().endswith(expected_suffix)
    assert not list(project.glob("build/smoke/*.done"))


@pytest.mark.parametrize(
    ("old_text", "new_text", "parameter"),
    [
        ("rival:", "rivl:", "rivl"),
        ("settings: {}", "settings: {epohcs: 1}", "epohcs"),
        ("seeds: [0]", "seeds: 0", "seeds"),
    ],
)
def test_invalid_parameter_fails_with_its_name(project, old_text, new_text, parameter):
    edit_file(project / "params.yaml", old_text, new_text)
    exit_code, output = run_command(project, sys.executable, "-m", "score.study.pipeline", "datasets", "smoke")
    assert exit_code == 1
    assert parameter in output


def test_nbval_fails_on_a_wrong_numerical_result(project):
    notebook_path = write_notebook(
        project,
        "import numpy; from score.metrics import compute_forgetting",
        "assert compute_forgetting(numpy.array([[5], [3]]), [0])[1] == 2",
    )
    edit_file(project / "score/metrics.py", ".max() - ", ".max() + ")
    exit_code, output = run_command(
        project, sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", notebook_path
    )
    assert exit_code == 1
    assert "AssertionError" in output


@slow
def test_paper_pipeline_runs_on_miniature_benchmarks(project):
    for write_layout in (
        layouts.write_market1501,
        layouts.write_ltcc,
        layouts.write_prcc,
        layouts.write_msmt17,
        layouts.write_cuhk03_raw,
        layouts.write_cuhksysu_raw,
        layouts.write_viper,
    ):
        write_layout(project / "data/raw" / write_layout.__name__.removeprefix("write_"))
    # Disable the check of split sizes, so that a miniature is accepted as the complete benchmark.
    edit_file(project / "score/data/loading.py", " in benchmark.sizes:", " in benchmark.sizes or True:")
    overrides = {"epochs": 1, "later_epochs": 1, "epoch_steps": 1, "people_per_batch": 2, "height": 32, "width": 16}
    if os.environ["SCORE_TEST_SLOW"] != "resnet50":
        overrides |= {"backbone": "tiny", "weights": "none"}
    (project / "params.yaml").write_text(yaml.safe_dump(PARAMS | {"profiles": {"paper": {"settings": overrides}}}))
    run_pipeline(project, "paper")
    for name in ("01", "02", "03", "06", "07", "08"):
        table = pd.read_csv(project / f"figures/paper/table_{name}.csv")
        assert table[table.row.isin(["SCORE", "Base", "fixed k"])].difference.notna().sum() >= 2
    assert "Without DukeMTMC" in (project / "figures/paper/table_04.md").read_text()

    cached_stages = set(project.glob("data/store/stages/*"))
    edit_file(project / "score/report/style.py", '"legend.frameon": False', '"legend.frameon": True')
    assert "04_training" in run_pipeline(project, "paper")
    assert set(project.glob("data/store/stages/*")) == cached_stages
