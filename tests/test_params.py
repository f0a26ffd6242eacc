"""params.yaml is read as DVC reads it, and none of its keys is ignored."""

import subprocess
import sys
from pathlib import Path

import attrs
import pytest
from dvc.utils.serialize import load_yaml

import score
from score.config import load_profile
from score.config.profiles import STUDY_KEYS, read_params
from score.study.params import Params, load_params, parse_rows


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_params(text):
    Path("params.yaml").write_text(text, encoding="utf-8")


def test_values_equal_those_that_dvc_reads():
    write_params(
        "\ufeffmethods:\n"
        "  - &first {name: on, method: sft, lr: 1e-4, epochs: 010}\n"
        "  - {<<: *first, name: no, epochs: 3}\n"
        "  - {name: 0, method: score}\n"
        "  - {name: 1:30, method: score}\n"
        "profiles: {}\n"
    )
    assert read_params() == load_yaml("params.yaml")
    assert parse_rows(load_params("smoke").methods) == {
        "on": {"method": "sft", "lr": 0.0001, "epochs": 10},
        "no": {"method": "sft", "lr": 0.0001, "epochs": 3},
        "0": {"method": "score"},
        "1:30": {"method": "score"},
    }


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{base: smoke, settings: {lr: 0.1}, settings: {epochs: 1}}", 'duplicate key "settings"'),
        ("{base: smoke, settings: {<<: {seed: 1}, lr: 0.1, lr: 0.2}}", 'duplicate key "lr"'),
        ("{base: smoke, about: 2024-13-45}", "Could not read params.yaml"),
        ("{base: smoke, name: x}", "Unknown key of profiles.mine in params.yaml 'name'"),
        ("{base: smoke, changes: {lr: 0.1}}", "Unknown key of profiles.mine in params.yaml 'changes'"),
        ("{base: smoke, setings: {lr: 0.1}}", "Did you mean 'settings'"),
        ("{base: [demo]}", r"profiles.mine.base must be a string, not \['demo'\]"),
        ("{base: }", "profiles.mine.base must be a string, not None"),
    ],
)
def test_invalid_profile_raises(section, message):
    write_params(f"profiles: {{mine: {section}}}")
    with pytest.raises(score.ScoreError, match=message):
        load_profile("mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods: [{name: true, method: sft}]", "name=True"),
        ("methods: [{name: [a], method: sft}]", r"name=\['a'\]"),
        ("methods: [sft]\nscorecards: yes", "true or false, not 'yes'"),
        ("profiles: {demo: {changes: {lr: 1}}}", "'changes'"),
        ("profiles: {mine: {base: demo, recipes: {scoer: {lr: 1}}}}", "Did you mean 'score'"),
        ("", "methods in params.yaml is empty"),
    ],
)
def test_invalid_study_raises(text, message):
    write_params(text)
    with pytest.raises(score.ScoreError, match=message):
        load_params("demo")


def test_study_keys_are_the_fields_of_params():
    assert set(STUDY_KEYS) == set(attrs.fields_dict(Params))


def test_only_a_user_profile_needs_ruamel():
    write_params("profiles: {mine: {base: demo}}")
    program = (
        "import sys; sys.modules['ruamel'] = None\n"
        "from score.config import load_profile\n"
        "print(load_profile('paper-vit').name)\n"
        "load_profile('mine')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.stdout == "paper-vit\n"
    assert "pip install ruamel.yaml" in result.stderr


def test_stage_that_every_dvc_repro_runs_does_not_import_torch():
    write_params("profiles: {mine: {base: smoke, methods: [sft], streams: {order1: [synthetic-market]}}}")
    command = [sys.executable, "-X", "importtime", "-m", "score.study.pipeline", "datasets", "mine"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "score.data_manager.manager" in imported_modules
    assert "torch" not in imported_modules
