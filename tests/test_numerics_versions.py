"""An edit to the package invalidates exactly the components that import it, unless `make certify` has passed."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest
from helpers import replace_text

import score
from certify.gpu_code import find_gpu_edits
from certify.verdicts import find_changed_components
from score.cache.keys import get_key_settings
from score.cache.syntax import parse_module
from score.cache.versions import ROOT_MODULES, get_certified_version, hash_component, read_lock
from score.config import Settings
from score.methods.registry import METHODS
from score.source_snapshot import PACKAGE_DIRECTORY, read_sources

SOURCES = read_sources(PACKAGE_DIRECTORY)
TRAINING_COMPONENTS = {"trainer", "custom-backbones", *METHODS}


def edit_source(module, old_text, new_text):
    return SOURCES | {module: replace_text(SOURCES[module], old_text.encode(), new_text.encode())}


def find_invalidated(sources):
    return {
        name for name in ROOT_MODULES if get_certified_version(name, sources) != get_certified_version(name, SOURCES)
    }


def append_statement(module):
    return SOURCES | {module: SOURCES[module] + b"\nprint()\n"}


def test_lock_file_matches_the_sources():
    expected = {name: hash_component(name, SOURCES) for name in ROOT_MODULES}
    assert {name: entry["hash"] for name, entry in read_lock().items()} == expected, "Run make certify."


@pytest.mark.parametrize("module", ["runtime", "runs.plan", "cache.image_cache", "data.sampler", "losses", "errors"])
def test_any_statement_in_shared_code_invalidates_every_method(module):
    assert find_invalidated(append_statement(f"score.{module}")) >= TRAINING_COMPONENTS


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("cli.commands", set()),
        ("report.plots", set()),
        ("methods.score_released", {"score-released"}),
        ("methods.baselines.lwf", {"lwf", "aka", "crl", "patchkd"}),
    ],
)
def test_other_code_invalidates_only_what_imports_it(module, expected):
    assert find_invalidated(append_statement(f"score.{module}")) == expected


def test_comments_docstrings_and_local_names_invalidate_nothing():
    assert not find_invalidated(edit_source("score.data.sampler", "anchor", "anchor_index"))
    assert not find_invalidated(edit_source("score.losses", "Eq. (1)", "Equation 1"))


@pytest.mark.parametrize(
    ("original_source", "renamed_source"),
    [
        ("def f(a, b): return a - b", "def f(b, a): return b - a"),
        ("def f():\n a = 1\n b = 2\n return a", "def f():\n a = 1\n b = 2\n return b"),
        ("def f():\n a = 1\n return locals()", "def f():\n b = 1\n return locals()"),
        ("a = b = 0\ndef f(): return [a for a in ()], a", "a = b = 0\ndef f(): return [b for b in ()], b"),
        ("def f():\n global a\n a = 1", "def f():\n global a\n b = 1"),
        ("class C:\n a = 1", "class C:\n b = 1"),
    ],
)
def test_rename_that_can_change_behavior_changes_the_hash(original_source, renamed_source):
    assert parse_module(original_source.encode()).syntax_hash != parse_module(renamed_source.encode()).syntax_hash


def test_new_setting_is_omitted_from_the_key_at_its_neutral_value():
    class Extended(score.Method):
        gain: float = score.setting(2.0, "A new factor.", neutral=1.0)

    expected = get_key_settings(score.Method, Settings(), score.Method().get_settings(), 1)
    assert get_key_settings(Extended, Settings(), Extended(gain=1).get_settings(), 1) == expected
    assert get_key_settings(Extended, Settings(), Extended().get_settings(), 1) == expected | {"gain": 2}


def test_loaded_code_that_differs_from_its_file_never_shares_a_key(tmp_path):
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "score", ignore=shutil.ignore_patterns("*.pyc"))
    program = """
        import functools, importlib, json, pathlib
        from score import losses
        from score.cache.versions import get_training_version
        from score.methods import base
        from score.methods.sft import SFT

        def get_patched_version(owner=losses, name="unused", value=None):
            original = getattr(owner, name, None)
            setattr(owner, name, value)
            version = get_training_version(SFT, False).version
            setattr(owner, name, original)
            return version

        versions = [get_patched_version(), get_patched_version()]
        versions.append(get_patched_version(losses, "triplet", lambda features, labels: 0))
        versions.append(get_patched_version(losses, "triplet", lambda features, labels: 1))
        versions.append(get_patched_version(losses, "triplet", losses.soft_triplet_loss))
        versions.append(get_patched_version(losses, "MASKED_LOGIT", -1e4))
        versions.append(get_patched_version(base, "fuse", functools.partial(base.fuse)))
        versions.append(get_patched_version(SFT, "end", lambda self, stage: None))
        path = pathlib.Path(losses.__file__)
        assert "1e-12" in path.read_text()
        path.write_text(path.read_text().replace("1e-12", "1e-11"))
        versions.append(get_patched_version())
        importlib.reload(losses)
        versions.append(get_patched_version())
        print(json.dumps(versions))
    """
    output = subprocess.check_output([sys.executable, "-B", "-c", textwrap.dedent(program)], cwd=tmp_path)
    versions = json.loads(output)
    assert versions[0] == versions[1] == get_certified_version("sft", SOURCES)
    assert len(set(versions)) == len(versions) - 1


def make_results(**changes):
    scores = {"evaluation": {"mAP": "a"}, "cross-model-evaluation": {"scores": "a"}}
    results = {scope: {"scope": scope, "output": "a", **scores} for scope in ("all", "sft", "dkp", "custom-backbones")}
    return {case: result | changes.get(case, {}) for case, result in results.items()}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, set()),
        ({"dkp": {"output": "b"}}, {"dkp", "trainer"}),
        ({"all": {"output": "b"}}, {"trainer", *METHODS}),
        ({"custom-backbones": {"output": "b"}}, {"custom-backbones"}),
        ({"sft": {"evaluation": {"mAP": "b"}}}, {"evaluation", "cross-model-evaluation"}),
        ({"sft": {"evaluation": {"mAP": "a", "new metric": "b"}}}, set()),
    ],
)
def test_certify_versions_the_components_that_depend_on_a_changed_result(changes, expected):
    assert set(find_changed_components(make_results(), make_results(**changes))) == expected


def test_certify_distinguishes_a_gpu_code_edit_from_a_rename():
    assert not find_gpu_edits(SOURCES, edit_source("score.runtime", "choose_device", "renamed_function"))
    assert not find_gpu_edits(SOURCES, edit_source("score.losses", "1e-12", "1e-11"))
    for old_text, new_text in [("pin_memory()", "half()"), ('"bfloat16" if torch.cuda', '"float32" if torch.cuda')]:
        gpu_edits = find_gpu_edits(SOURCES, edit_source("score.runtime", old_text, new_text))
        assert set(gpu_edits.values()) == {"score.runtime"}
