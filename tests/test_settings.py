"""Every setting either affects training or raises an error."""

import functools

import attrs
import pytest
import torch
from helpers import VIT_SETTINGS

import score
from score.config import Settings, load_profile, resolve_settings
from score.methods.joint_plus import MULTI_STAGE_SETTINGS
from score.methods.listing import list_settings
from score.methods.loader import load_method
from score.methods.registry import METHODS
from score.runs.plan import make_plan
from score.runs.stage_training import train_planned_stage
from score.trainer import Callback

BASE_SETTINGS = {
    "score-released": {"sharpness": 1e-4},  # or Eq. 7 saturates, as it does in the release
    "score-dynamic": {"later_epochs": 2},
    **{name: {"second_view": True, **VIT_SETTINGS} for name in ("score-plus", "joint-plus")},
    **{name: {"epoch_steps": 6} for name in ("lwf", "patchkd", "aka", "crl")},  # until some triplets meet the margin
}
"""Per method, the settings under which all of its other settings have an effect."""
ALTERNATIVE_VALUES = {
    "predictor_backbone": "test_resnet", "fusion": 0.25, "nearest": 1, "neighbours": 2, "outlier": 0.0, "eps": 9.0,
    "margin": 0.0, "crowding": 0.5, "retention": 1.0, "following": 0.9, "predictor_steps": 1, "slack": 0.5,
    "stability": 1000.0, "small": 3.0, "dropping": 0.5,
}  # fmt: skip
"""Non-default values for the method settings that the rule in `get_alternative_value` does not suit."""
TRAINER_VALUES = {
    "seed": 1, "height": 24, "width": 12, "pooling": "mean", "trained_blocks": 1, "people_per_batch": 3,
    "images_per_person": 2, "epochs": 3, "later_epochs": 2, "epoch_steps": 3, "optimizer": "adam", "lr": 0.01,
    "later_rate": 0.5, "layer_decay": 0.5, "head_gain": 2, "momentum": 0.5, "weight_decay": 0.1, "schedule": "stream",
    "warmup_epochs": 1, "decay_epoch": 1, "second_decay_epoch": 1, "short_batch": 1,
}  # fmt: skip
"""A non-default value for each trainer setting."""


def get_alternative_value(name, value):
    if name in ALTERNATIVE_VALUES:
        return ALTERNATIVE_VALUES[name]
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int) else value / 2


def flatten_state(result):
    tensors = [*result.encoder.state_dict().values(), *result.method_state.values()]
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


@pytest.fixture
def train_stage(train, stream, shared_data_manager):
    """Return a function that trains stage 1 or 2 and flattens its state. Stage 2 starts from the base settings' run."""

    @functools.cache
    def train_parent(method, **base_settings):
        return train(method, stream[:1], **base_settings).directory

    def train_and_flatten(method, base_settings, stage_number, **overrides):
        settings = base_settings | overrides
        plan = make_plan(method, "smoke", stream[:2], store=shared_data_manager, device="cpu", **settings)
        parent_directory = train_parent(method, **base_settings) if stage_number == 2 else None
        with plan.runtime.activate(threads=1):
            return flatten_state(train_planned_stage(plan, plan.stages[stage_number - 1], parent_directory, Callback()))

    return train_and_flatten


@pytest.mark.parametrize("method", METHODS)
def test_every_method_setting_affects_training_and_later_settings_only_stage_2(method, train_stage):
    method_class = load_method(method).method_class
    base_settings = BASE_SETTINGS.get(method, {})
    stage_numbers = (1,) if method_class.joint else (1, 2)
    base_states = {number: train_stage(method, base_settings, number) for number in stage_numbers}
    method_settings = {name: value for name, value in base_settings.items() if name not in attrs.fields_dict(Settings)}
    unused_settings = []
    for name, value in method_class(**method_settings).get_settings().items():
        if name == "predictor_weights" or (name in MULTI_STAGE_SETTINGS and method_class.joint):
            continue  # other tests check that these raise
        overrides = {name: get_alternative_value(name, value)}
        if not torch.equal(base_states[1], train_stage(method, base_settings, 1, **overrides)):
            assert name not in method_class.get_later_settings(), f"{name} has later=True, but affects stage 1."
        elif torch.equal(base_states[2], train_stage(method, base_settings, 2, **overrides)):
            unused_settings.append(name)
    assert not unused_settings


def test_every_trainer_setting_in_the_cache_key_affects_training(train_stage, train):
    base_settings = {"schedule": "step", "decay_epoch": 2}
    key_settings = {name for stage in train("sft").record["stages"] for name in stage["settings"]}
    not_varied = {"backbone", "weights", "precision", "deterministic", "second_view", "fusion"}
    assert key_settings - set(TRAINER_VALUES) == not_varied
    base_states = {stage: train_stage("sft", base_settings, stage) for stage in (1, 2)}
    for name, value in TRAINER_VALUES.items():
        stage = 2 if name in ("later_epochs", "later_rate", "schedule") else 1
        assert not torch.equal(base_states[stage], train_stage("sft", base_settings, stage, **{name: value})), name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"alpah": 1}, "Did you mean 'alpha'"),
        ({"epochs": 1.5}, "an integer"),
        ({"epochs": True}, "an integer"),
        ({"lr": "nan"}, "a number"),
        ({"dkr": "maybe"}, "true or false"),
        ({"k": 0}, "between 1 and"),
        ({"fusion": 2}, "between 0 and 1"),
        ({"beta": -1}, "at least 0"),
        ({"order": "order3"}, "Unknown order"),
        ({"schedule": "cos"}, "Did you mean 'cosine'"),
        ({"method": "sft", "alpha": 1}, "Unknown setting"),
        ({"method": "joint", "fusion": 0.5}, "does nothing in joint training"),
        ({"method": "lstkc", "fusion": "adaptive"}, "a number"),
        ({"method": "dask", "predictor_weights": "absent.pth"}, "no file"),
        ({"method": "dask", "predictor_weights": "pretrained"}, "predictor_weights"),
        ({"decay_epoch": 5}, "does nothing with schedule=cosine"),
        ({"epochs": 0, "later_epochs": 5}, "does nothing with epochs=0"),
        ({"pooling": "token"}, "no class token"),
        ({"trained_blocks": 3}, "has 2 blocks"),
        ({"device": "gpu"}, "device must be"),
        ({"backbone": "resnet17"}, "Unknown backbone"),
        ({"backbone": "resnet18", "weights": "absent.pth"}, "no file"),
    ],
)
def test_unknown_invalid_or_unused_setting_raises(overrides, message, train, tmp_path):
    with pytest.raises(score.ScoreError, match=message):
        train(store=tmp_path, **overrides)
    assert not (tmp_path / "stages").exists()


@pytest.mark.parametrize("method", METHODS)
def test_every_setting_has_a_description(method):
    assert all(description for _, _, description in list_settings(method))


def test_recipe_applies_to_a_method_and_its_subclasses_unless_overridden():
    paper, patchkd = load_profile("paper"), load_method("patchkd").method_class

    class UserMethod(patchkd):
        pass

    assert resolve_settings(paper, {}, UserMethod)[0].optimizer == "adam"
    assert resolve_settings(paper, {}, load_method("crl").method_class)[0] == Settings()
    assert resolve_settings(paper, {"lr": 0.1}, patchkd)[0].lr == 0.1
    assert resolve_settings(paper, {"recipe": "shared"}, patchkd)[0] == attrs.evolve(Settings(), recipe="shared")


def test_annotated_attributes_become_settings_with_types_and_bounds():
    class UserMethod(score.Method):
        weight: float = 1
        shift: int = -1
        gain: float = score.setting(1.0, "A bounded factor.", high=10)

    expected = score.Method().get_settings() | {"weight": 2.0, "shift": 3, "gain": 1}
    assert UserMethod(weight="2", shift="3").get_settings() == expected
    with pytest.raises(score.ScoreError, match="gain must be between 0 and 10"):
        UserMethod(gain=11)


@pytest.mark.parametrize("attributes", [{"later": ("weight",)}, {"ranges": {"weight": (0, 10)}}])
def test_removed_class_attribute_raises_instead_of_being_ignored(attributes):
    with pytest.raises(score.ScoreError, match=r"has no effect.*score\.setting"):
        type("UserMethod", (score.Method,), attributes)


def test_negative_default_sets_no_minimum():
    class UserMethod(score.Method):
        shift: float = -1.0
        offset: float = score.setting(-1.0, "An offset.", high=0)
        weight: float = 1.0

    method = UserMethod(shift=-5, offset=-7)
    assert (method.shift, method.offset) == (-5, -7)
    for overrides, message in [({"weight": -1}, "at least 0"), ({"offset": 1}, "at most 0")]:
        with pytest.raises(score.ScoreError, match=message):
            UserMethod(**overrides)
