"""Cache keys of user-defined methods: every relevant change invalidates a stage, and no irrelevant one does."""

import shutil
import sys
from pathlib import Path

import h5py
import pytest
import torch
from helpers import get_stage_keys, interrupt_after_each_epoch
from safetensors.torch import save_file

from score.cache.fingerprint import Fingerprint
from score.io.ownership import is_library_file


def build_source(preamble, term, attribute="pass", statement="pass"):
    """Return the source of `UserMethod`, whose loss term "custom" has the value of the expression `term`."""
    return (
        "import score, torch\n"
        f"{preamble}\n"
        "class UserMethod(score.Method):\n"
        f"    {attribute}\n"
        "    def losses(self, batch):\n"
        f"        {statement}\n"
        "        x = batch.new[0].pooled\n"
        f"        return {{'base': self.base_loss(batch), 'custom': {term} + 0 * x.sum()}}\n"
    )


# In the cases below, @V@ is a placeholder for the loss value, in a file's contents or in its name.
DEFINE_DIRECTORY = "import pathlib\nDIRECTORY = pathlib.Path(__file__).parent"
HELPER_FILES = {"helper.py": "W = @V@\ndef get_loss(x):\n    return @V@"}
FILE_CASES = {
    "getattr": {
        "method.py": build_source("import helper", "getattr(helper, self.term)(x)", "term: str = 'get_loss'"),
        **HELPER_FILES,
    },
    "module as an attribute": {
        "method.py": build_source("import helper", "self.config.W", "config = helper"),
        **HELPER_FILES,
    },
    "import in a hook": {"method.py": build_source("", "W", statement="from helper import W"), **HELPER_FILES},
    "import by name": {
        "method.py": build_source("import importlib", "importlib.import_module('hel' + 'per').W"),
        **HELPER_FILES,
    },
    "a file that it reads": {
        "method.py": build_source(DEFINE_DIRECTORY, "float((DIRECTORY / ('w' + '.txt')).read_text())"),
        "w.txt": "@V@",
    },
    "a path like a library's": {
        "method.py": build_source(
            DEFINE_DIRECTORY, "float((DIRECTORY / 'site-packages' / ('w' + '.txt')).read_text())"
        ),
        "site-packages/w.txt": "@V@",
    },
    "a module named like a standard one": {
        "method.py": build_source("import turtle", "turtle.W"),
        "turtle.py": "W = @V@",
    },
    "a file that appears": {
        "method.py": build_source(DEFINE_DIRECTORY, "(5 if (DIRECTORY / f'{5.0}').exists() else 0.5)"),
        "@V@": "",
    },
    "a directory that it lists": {
        "method.py": build_source(DEFINE_DIRECTORY, "max(float(f.name) for f in (DIRECTORY / 'd').iterdir())"),
        "d/@V@": "",
    },
}
NOTEBOOK_CASES = {
    "constant": build_source("W = @V@", "W"),
    "Compose": build_source("from torchvision.transforms import *\nT = Compose([Lambda(lambda x: @V@)])", "T(x)"),
    "distribution": build_source("D = torch.distributions.Normal(@V@, 1)", "D.mean"),
    "NamedTuple": build_source("import typing\nclass C(typing.NamedTuple):\n    a: float = @V@", "C().a"),
    "factory": build_source(
        "from dataclasses import *\n@dataclass\nclass C:\n    a: int = field(default_factory=lambda: @V@)", "C().a"
    ),
    "ConfigParser": build_source("import configparser\nC = configparser.ConfigParser()\nC['a'] = {'w': @V@}", "C"),
    "partial": build_source("import functools\nf = functools.partial(max, @V@)", "f(0)"),
    "globals()": build_source("W = @V@", "globals()['W']"),
    "decorated": build_source("@torch.no_grad()\ndef f(): return @V@", "f()"),
    "__init__": build_source("class C:\n    def __init__(self): self.a = @V@", "C().a"),
}  # fmt: skip


def write_method_files(directory, files, value):
    """Write `files` with `value` in place of @V@, and return the `method` argument of `score.train` for them."""
    for name, text in files.items():
        path = directory / name.replace("@V@", value)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("@V@", value))
    return f"{directory}/method.py:UserMethod"


def define_in_notebook(source, **variables):
    namespace = {"__name__": "__main__", **variables}
    exec(source, namespace)
    return namespace["UserMethod"]


def compute_fingerprint(method_class):
    return Fingerprint([method_class]).digest


def get_custom_loss(run):
    return run.losses.query("term == 'custom'").value.iloc[-1]


@pytest.mark.parametrize("case", FILE_CASES)
def test_editing_a_dependency_retrains_the_method_and_logs_the_reason(case, train, stream, tmp_path, capsys):
    method_path = write_method_files(tmp_path, FILE_CASES[case], "0.5")
    first = train(method_path, stream[:2])
    assert get_stage_keys(train(method_path, stream[:2])) == get_stage_keys(first)
    capsys.readouterr()
    second = train(write_method_files(tmp_path, FILE_CASES[case], "5.0"), stream[:2])
    assert (get_custom_loss(first), get_custom_loss(second)) == (0.5, 5)
    assert not set(get_stage_keys(first)) & set(get_stage_keys(second))
    assert "Stage 1 is trained again: the " in capsys.readouterr().err
    assert get_stage_keys(train(method_path, stream[:2])) == get_stage_keys(second)
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize("case", NOTEBOOK_CASES)
def test_editing_a_notebook_dependency_changes_the_fingerprint(case):
    first, repeated, edited = (
        compute_fingerprint(define_in_notebook(NOTEBOOK_CASES[case].replace("@V@", value)))
        for value in ("0.5", "0.5", "5.0")
    )
    assert first == repeated != edited


def test_comments_formatting_and_unrelated_notebook_variables_retrain_nothing(train, stream, tmp_path):
    files = FILE_CASES["getattr"]
    original_keys = get_stage_keys(train(write_method_files(tmp_path, files, "0.5"), stream[:1]))
    commented = {name: f'"""A docstring."""\n# A comment.\n\n{text}' for name, text in files.items()}
    assert get_stage_keys(train(write_method_files(tmp_path, commented, "0.5"), stream[:1])) == original_keys
    cell = build_source("", "self.weight * x.mean()", "weight: float = 1")
    expected = compute_fingerprint(define_in_notebook(cell))
    assert compute_fingerprint(define_in_notebook("\n" + cell, weight=3, mean=41.2)) == expected


NATIVE_LOADERS = {
    "safetensors": ("from safetensors.torch import load_file", "load_file(DIRECTORY / 'priors' / ('w.' + 'bin'))['w']"),
    "h5py": ("import h5py", "float(h5py.File(mode='r', name=f'{DIRECTORY}/priors/w.bin')['w'][()])"),
}


@pytest.mark.parametrize("library", NATIVE_LOADERS)
def test_file_opened_by_a_native_library_retrains_the_method(library, train, stream, tmp_path):
    import_line, expression = NATIVE_LOADERS[library]
    source = build_source(f"{DEFINE_DIRECTORY}\n{import_line}", expression)
    method_path = write_method_files(tmp_path, {"method.py": source, "priors/w.bin": ""}, "")
    for value in (0.5, 5.0):
        if library == "h5py":
            with h5py.File(tmp_path / "priors/w.bin", "w") as file:
                file["w"] = value
        else:
            save_file({"w": torch.tensor(value)}, tmp_path / "priors/w.bin")
        assert get_custom_loss(train(method_path, stream[:1])) == value


def test_log_file_and_optional_import_retrain_nothing(train, stream, tmp_path):
    statement = "with (DIRECTORY / 'log.txt').open('a') as log: log.write('step')\n        try: import absent_library\n"
    source = build_source(DEFINE_DIRECTORY, "1", statement=statement + "        except ImportError: pass")
    method_path = write_method_files(tmp_path, {"method.py": source}, "")
    first, second, third = (get_stage_keys(train(method_path, stream[:1])) for _ in range(3))
    assert first == second == third


def test_checkpoint_is_discarded_after_an_input_file_changes(train, stream, tmp_path, monkeypatch):
    files = FILE_CASES["a file that it reads"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_each_epoch(patch)
        train(write_method_files(tmp_path, files, "0.5"), stream[:1], store=tmp_path / "store")
    run = train(write_method_files(tmp_path, files, "5.0"), stream[:1], store=tmp_path / "store")
    assert run.losses.query("term == 'custom'").value.tolist() == [5, 5]


def test_two_method_files_have_separate_helper_modules_and_stages(train, stream, tmp_path):
    files, store = FILE_CASES["import in a hook"], tmp_path / "store"
    runs = [
        train(write_method_files(tmp_path / f"v{value}", files, value), stream[:1], store=store) for value in ("1", "2")
    ]
    assert [get_custom_loss(run) for run in runs] == [1, 2]
    assert len(list(store.glob("runs/*.json"))) == 2
    assert "helper" not in sys.modules


def test_user_backbone_registered_in_timm_is_part_of_the_cache_key(train, stream, monkeypatch):
    import timm

    def train_with_backbone(use_relu):
        def build_user_backbone(pretrained=False, **options):
            return timm.create_model("test_resnet", num_classes=0, act_layer="relu" if use_relu else "gelu")

        monkeypatch.setitem(timm.models._registry._model_entrypoints, "user_backbone", build_user_backbone)
        return train("sft", stream[:1], backbone="user_backbone", weights="none", height=32, width=32)

    first, repeated, edited = (get_stage_keys(train_with_backbone(use_relu)) for use_relu in (True, True, False))
    assert first == repeated != edited


def test_environment_variable_read_by_the_method_retrains_it(train, stream, tmp_path, monkeypatch, capsys):
    source = build_source("import os", "float(os.getenv('LOSS_GAIN', '0.5'))")
    method_path = write_method_files(tmp_path, {"method.py": source}, "")
    first = train(method_path, stream[:1])
    monkeypatch.setenv("UNRELATED", "1")
    assert get_stage_keys(train(method_path, stream[:1])) == get_stage_keys(first)
    monkeypatch.setenv("LOSS_GAIN", "123.25")
    second = train(method_path, stream[:1])
    assert (get_custom_loss(first), get_custom_loss(second)) == (0.5, 123.25)
    assert "the environment variable LOSS_GAIN changed" in capsys.readouterr().err
    assert "123.25" not in str(second.record["stages"][0]["reads"])


def test_memoized_loader_does_not_hide_its_file_from_a_later_run(train, stream, tmp_path):
    path = tmp_path / "weight.txt"
    source = build_source(
        "import functools\n@functools.cache\ndef load(): return float((D / f'weight.{E}').read_text())", "load()"
    )
    method_class = define_in_notebook(source, D=tmp_path, E="txt")
    path.write_text("0.5")
    assert [get_custom_loss(train(method_class, stream[:1], seed=seed)) for seed in (0, 1)] == [0.5, 0.5]
    path.write_text("5")
    assert get_custom_loss(train(method_class, stream[:1], seed=1)) == 5


def test_library_files_are_those_of_an_installed_distribution():
    site_packages = Path(pytest.__file__).parents[1]
    assert is_library_file(pytest.__file__)
    assert is_library_file(shutil.__file__)
    for path in (site_packages / "helper.py", "/home/a/site-packages/helper.py", "/usr/src/app/helper.py"):
        assert not is_library_file(str(path))


LATER_CASES = {
    "declared": ("weight: float = score.setting(@V@, 'A weight.', later=True)", "self.weight"),
    "keyword": ("weight: float = score.setting(default=@V@, about='A weight.', later=True)", "self.weight"),
    "neutral": ("weight: float = score.setting(@V@, 'A weight.', later=True, neutral=@V@)", "self.weight"),
    "fusion": ("fusion = @V@", "self.fusion"),
}


def define_method(location, source, value, directory):
    """Return the `method` argument for `source`, which is defined in a "notebook" or a "file"."""
    if location == "notebook":
        return define_in_notebook(source.replace("@V@", value))
    return write_method_files(directory, {"method.py": source}, value)


@pytest.mark.parametrize("location", ["notebook", "file"])
@pytest.mark.parametrize("case", LATER_CASES)
def test_editing_the_default_of_a_later_setting_retrains_only_later_stages(case, location, train, stream, tmp_path):
    attribute, expression = LATER_CASES[case]
    source = build_source("", f"({expression} if batch.old else 0)", attribute)
    first, second = (train(define_method(location, source, value, tmp_path), stream[:2]) for value in ("0.5", "0.25"))
    assert (get_custom_loss(first), get_custom_loss(second)) == (0.5, 0.25)
    assert second.record["current"]
    if (case, location) != ("neutral", "file"):  # there, the edit of `neutral` is one of the source
        assert get_stage_keys(first)[0] == get_stage_keys(second)[0]


@pytest.mark.parametrize("location", ["notebook", "file"])
def test_overridden_default_that_is_read_from_the_class_retrains_later_stages(location, train, stream, tmp_path):
    source = build_source("", "(type(self).weight if batch.old else 0)", LATER_CASES["declared"][0])
    for value in ("0.5", "0.25"):
        run = train(define_method(location, source, value, tmp_path), stream[:2], weight=2)
        assert get_custom_loss(run) == float(value)


@pytest.mark.parametrize("location", ["notebook", "file"])
@pytest.mark.parametrize(
    "source",
    [
        build_source("", "self.weight", "weight: float = score.setting(@V@, 'A weight.')"),
        build_source("", "self.weight", "weight = score.setting(@V@, 'Not annotated.', later=True)"),
        build_source("", "self.twin", "fusion = @V@; twin = fusion"),
        build_source(f"class Other(score.Method):\n    {LATER_CASES['declared'][0]}", "Other.weight", "fusion = 0.5"),
        build_source(f"class Base(score.Method):\n    {LATER_CASES['declared'][0]}", "self.weight").replace(
            "UserMethod(score.Method)", "UserMethod(Base)"
        ),
    ],
    ids=["not later", "not a setting", "copied", "other class", "inherited"],
)
def test_editing_a_default_that_stage_1_may_use_retrains_it(source, location, train, stream, tmp_path):
    for value in ("0.5", "0.25"):
        assert get_custom_loss(train(define_method(location, source, value, tmp_path), stream[:1])) == float(value)


def test_other_edit_to_a_file_with_a_masked_default_retrains_stage_1(train, stream, tmp_path):
    source = "import score\nUNREFERENCED = @V@\nclass UserMethod(score.Method):\n    fusion = 0.5\n"
    first, second = (train(define_method("file", source, value, tmp_path), stream[:1]) for value in ("1", "2"))
    assert get_stage_keys(first) != get_stage_keys(second)
