"""Load profiles, and resolve a run's settings from a profile, a method and the user's overrides."""

import copy
import re
from collections.abc import Mapping
from functools import lru_cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import attrs
import yaml

from score.config.fields import add_validators, build_validated, convert_value, setting
from score.config.settings import EXECUTION_SETTINGS, TRANSFORMER_SETTINGS, Settings
from score.errors import ScoreError, check_choice
from score.io.paths import find_project_root

if TYPE_CHECKING:
    from score.methods.base import Method

TRAINER_FIELDS = attrs.fields_dict(Settings)
PROFILE_KEYS = ("base", "about", "streams", "unseen", "recipes", "synthetic_people")
"""The keys with which a section of params.yaml defines a user's profile."""
STUDY_KEYS = (
    *("methods", "rival", "ablations", "sweeps", "seeds", "ablation_seeds", "settings"),
    *("executor", "executor_options", "scorecards", "notebooks"),
)
"""The other keys that a section may have, which are the fields of `score.study.params.Params`."""


@attrs.frozen(field_transformer=add_validators)
class Profile:
    """A named set of dataset orders, with the settings that differ from the paper's. See docs/settings.md."""

    name: str
    about: str = setting("", "Describes the data. Tables and figures print this description.")
    method: str = setting("score", "Names the method that is trained by default.")
    streams: dict[str, list[str]] = setting({}, "Lists the datasets of each training order.")
    unseen: list[str] = setting([], "Lists the test-only datasets, which are never trained on.")
    settings: dict[str, Any] = setting({}, "Holds the settings that differ from the paper's.")
    changes: dict[str, Any] = setting({}, "Holds the settings of a user's profile, which override every recipe.")
    recipes: dict[str, dict[str, Any]] = setting({}, "Holds each method's own hyperparameters, by method name.")
    transformer_recipes: dict[str, dict[str, Any]] = setting(
        {}, "Overrides the optimizer settings of a transformer backbone, by method name."
    )
    synthetic_people: int = setting(0, "Sets the number of training identities in each synthetic domain.")


def read_builtin_profiles() -> dict[str, Any]:
    """Read the package's profiles.yaml, which maps each profile's name to its section."""
    return yaml.load(files("score").joinpath("profiles.yaml").read_bytes(), yaml.CSafeLoader)


@lru_cache(maxsize=8)
def parse_params_text(text: str) -> Any:
    """Parse params.yaml as DVC does, as YAML 1.2 with ruamel.yaml. The built-in profiles do not need that library."""
    try:
        from ruamel.yaml import YAML, YAMLError
    except ImportError as error:
        raise ScoreError("the library ruamel.yaml is not installed. Run: pip install ruamel.yaml") from error
    try:
        values = YAML(typ="safe").load(text)
        YAML(typ="rt").load(text)  # the safe loader accepts a repeated key in a mapping that has a merge key
    except (ValueError, YAMLError) as error:
        reason = str(error).partition("To suppress this check")[0].strip().replace('"<unicode string>"', "params.yaml")
        raise ScoreError(f"{reason}\nWrite valid YAML, with each key only once in a mapping.") from error
    return {} if values is None else values


def read_params() -> dict[str, Any]:
    """Read the project's params.yaml.

    Returns:
        Its keys, not yet validated. `profiles` maps each profile that the user modifies or adds to a dict.
    """
    path = find_project_root() / "params.yaml"
    try:
        params = copy.deepcopy(parse_params_text(path.read_text(encoding="utf-8")))
    except ScoreError as error:
        raise ScoreError(f"Could not read params.yaml: {error}") from error
    except (OSError, UnicodeDecodeError) as error:
        raise ScoreError(f"Could not read params.yaml: {error}\nCheck that {path} exists and is UTF-8 text.") from error
    params = convert_value("params.yaml", dict[str, Any], params)
    sections = convert_value("profiles in params.yaml", dict[str, Any], params.get("profiles") or {})
    params["profiles"] = {
        name: convert_value(name, dict[str, Any], section or {}) for name, section in sections.items()
    }
    return params


def check_section_keys(name: str, section: Mapping[str, Any]) -> None:
    """Raise if the section of params.yaml for the profile `name` has an unknown key."""
    for key in section:
        check_choice(f"key of profiles.{name} in params.yaml", key, [*PROFILE_KEYS, *STUDY_KEYS])


def load_profile(name: str, derived_names: tuple[str, ...] = ()) -> Profile:
    """Load a built-in profile, or a user's profile from params.yaml.

    Args:
        name: The profile's name.
        derived_names: The profiles that are being loaded and inherit from this one, to detect a cycle.

    Returns:
        The profile, with the values of its `base` for the keys that it does not set.
    """
    sections = read_builtin_profiles()
    is_builtin = name in sections
    if not is_builtin and (find_project_root() / "params.yaml").exists():
        sections = read_params()["profiles"] | sections
    check_choice("profile", name, sections)
    if name in derived_names:
        raise ScoreError(
            f"The profile {name} is its own base: {' -> '.join([*derived_names, name])}. "
            "In params.yaml, set one of these bases to a built-in profile."
        )

    section = sections[name]
    if not is_builtin:
        check_section_keys(name, section)
    values = {key: value for key, value in section.items() if key in attrs.fields_dict(Profile)}
    profile = build_validated(Profile, values | {"name": name}, "key")
    if "base" not in section:
        if not is_builtin:
            raise ScoreError(
                f"The profile {name} is not built in, so it needs a base in params.yaml. Add one, such as base: photo."
            )
        return profile
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII):
        raise ScoreError(
            f"The profile name {name!r} is also used as a directory name, so it may have only letters, digits, - and "
            "_, and must start with a letter or a digit. Rename it in params.yaml."
        )
    base = load_profile(convert_value(f"profiles.{name}.base", str, section["base"]), (*derived_names, name))

    overrides = {key: getattr(profile, key) for key in values}
    if is_builtin:
        overrides["settings"] = merge_settings(base.settings, profile.settings)
    else:  # the user's settings become `changes`, which take precedence over recipes
        overrides["settings"] = base.settings
        overrides["changes"] = merge_settings(base.changes, profile.settings)
    recipes = dict(base.recipes)
    for method_name, recipe in profile.recipes.items():
        recipes[method_name] = recipes.get(method_name, {}) | recipe
    overrides["recipes"] = recipes
    if "streams" in values:  # the base's description and test-only datasets do not apply to other data
        overrides.setdefault("about", "")
        overrides.setdefault("unseen", [])
    return attrs.evolve(base, name=name, **overrides)


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to a copy of `base`. Overriding `backbone` resets `weights`, which belong to one backbone."""
    merged = dict(base)
    if "backbone" in overrides:
        merged["weights"] = "none" if overrides["backbone"] == "tiny" else "pretrained"
    merged.update(overrides)
    return merged


def get_defaults(profile: Profile, method_name: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the settings that apply before the user's overrides.

    Args:
        profile: The profile.
        method_name: The built-in method whose recipe applies. "" selects no recipe. None, for no method, also omits
            the optimizer settings of a transformer.
        overrides: The user's settings, of which only `recipe` and `backbone` are read.

    Returns:
        The profile's settings, overridden by the method's recipe, and then by the optimizer settings of a transformer
        if the backbone is one.
    """
    recipe = profile.recipes.get(method_name or "", {})
    transformer_recipe = profile.transformer_recipes.get(method_name or "", {})
    if overrides.get("recipe", profile.settings.get("recipe")) == "shared":
        # The method keeps its own settings, such as the weights of its loss terms.
        recipe = {name: value for name, value in recipe.items() if name not in TRAINER_FIELDS}
        transformer_recipe = {}

    defaults = profile.settings | recipe
    if "backbone" in overrides:
        defaults = merge_settings(defaults, {"backbone": overrides["backbone"]})
    if method_name is not None:
        from score.backbones.timm_models import is_transformer

        if is_transformer(str(defaults.get("backbone", "tiny"))):
            defaults.update(TRANSFORMER_SETTINGS)
            defaults.update(transformer_recipe)
    return defaults


def reject_unused_settings(settings: Settings, defaults: Mapping[str, Any]) -> None:
    """Raise a `ScoreError` if a setting differs from `defaults` although it can have no effect."""

    def is_overridden(name: str) -> bool:
        return getattr(settings, name) != defaults.get(name, TRAINER_FIELDS[name].default)

    if not settings.epochs and is_overridden("later_epochs"):
        raise ScoreError(
            f"later_epochs={settings.later_epochs} does nothing with epochs=0, which trains no stage. "
            "Omit later_epochs, or set epochs to at least 1."
        )
    if not settings.epoch_steps and settings.reference_images and is_overridden("reference_images"):
        raise ScoreError(
            f"reference_images={settings.reference_images} does nothing with epoch_steps=0. "
            "Omit reference_images, or set epoch_steps."
        )
    for name in ("decay_epoch", "second_decay_epoch"):
        if is_overridden(name) and settings.schedule == "cosine":
            raise ScoreError(
                f"{name}={getattr(settings, name)} does nothing with schedule=cosine. "
                f"Omit {name}, or set schedule=step."
            )


def resolve_settings(
    profile: Profile,
    overrides: Mapping[str, Any],
    method_class: "type[Method] | None" = None,
    inherited_settings: Mapping[str, Any] | None = None,
) -> tuple[Settings, dict[str, Any]]:
    """Resolve and validate a run's settings.

    Args:
        profile: The profile.
        overrides: The user's settings, which take precedence over all others.
        method_class: The method, or None to resolve only the trainer's settings.
        inherited_settings: The settings of a run that is continued. They replace the profile's, except for
            `EXECUTION_SETTINGS`.

    Returns:
        The trainer's settings, and all of the method's settings by name.
    """
    method_fields = attrs.fields_dict(method_class.get_settings_class()) if method_class else {}
    conflicting_names = sorted(method_fields.keys() & TRAINER_FIELDS.keys())
    if conflicting_names:
        raise ScoreError(
            f"The method's setting {conflicting_names[0]} has the name of one of the trainer's settings. Rename it."
        )

    if inherited_settings:
        defaults = {name: value for name, value in profile.settings.items() if name in EXECUTION_SETTINGS}
        defaults |= {name: value for name, value in inherited_settings.items() if name not in EXECUTION_SETTINGS}
    else:
        overrides = merge_settings(profile.changes, overrides)
        method_name = method_class.get_builtin_base_name() if method_class else None
        defaults = get_defaults(profile, method_name, overrides)
    values = defaults | dict(overrides)
    for name in values:
        check_choice("setting", name, [*TRAINER_FIELDS, *method_fields])

    trainer_values = {name: value for name, value in values.items() if name in TRAINER_FIELDS}
    settings = build_validated(Settings, trainer_values)
    check_choice("order", settings.order, profile.streams)
    reject_unused_settings(settings, defaults)
    if method_class is None:
        return settings, {}
    method_values = {name: value for name, value in values.items() if name in method_fields}
    return settings, method_class(**method_values).get_settings()
