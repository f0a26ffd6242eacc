"""The settings and the code that enter a stage's cache key."""

from collections.abc import Mapping
from typing import Any

import attrs

from score.backbones.timm_models import get_user_builders
from score.cache.versions import CodeVersion, get_training_version
from score.config import Settings
from score.config.settings import DATA_SETTINGS, EVALUATION_SETTINGS, EXECUTION_SETTINGS
from score.errors import ScoreError
from score.io.hashing import hash_file
from score.io.paths import resolve_user_path
from score.methods.base import Method
from score.methods.loader import MethodSpec

STANDARD_BACKBONES = ("tiny", "resnet18", "resnet50", "vit_small_patch14_dinov2", "vit_base_patch14_dinov2")
"""The architectures of the built-in profiles. A change that affects only other networks leaves their keys alone."""


def get_code_version(method: MethodSpec, settings: Settings) -> CodeVersion:
    """Return the version of all code that trains a method.

    Args:
        method: The method.
        settings: The trainer's settings, which select the backbone and its weights.

    Returns:
        The version, with the hashes that explain a later change of it.
    """
    has_weights_file = settings.weights not in ("none", "pretrained")
    is_custom_backbone = settings.backbone.partition(".")[0] not in STANDARD_BACKBONES or has_weights_file
    with method.import_scope.activate():
        return get_training_version(method.method_class, is_custom_backbone, get_user_builders(settings.backbone))


def drop_neutral_settings(values: Mapping[str, Any], method_class: type[Method]) -> dict[str, Any]:
    """Return `values` without the settings that have the `neutral` value of their declaration."""
    fields = attrs.fields_dict(Settings) | attrs.fields_dict(method_class.get_settings_class())
    return {name: value for name, value in values.items() if value != fields[name].metadata["neutral"]}


def get_key_settings(
    method_class: type[Method], settings: Settings, options: Mapping[str, Any], stage_number: int
) -> dict[str, Any]:
    """Select the settings that determine a stage.

    Args:
        method_class: The method.
        settings: The trainer's settings.
        options: The method's settings.
        stage_number: The stage, counted from 1.

    Returns:
        Their values by name. A weights file is replaced by the hash of its contents.
    """
    if stage_number == 1:
        unused_names = {field.name for field in attrs.fields(Settings) if field.metadata["later"]}
        unused_names |= method_class.get_later_settings()
    elif settings.schedule == "stream":  # this schedule counts the epochs of the earlier stages
        unused_names = {"weights"}
    else:
        unused_names = {"weights", "epochs"}
    unused_names |= {*DATA_SETTINGS, *EVALUATION_SETTINGS, *EXECUTION_SETTINGS}
    all_values = {**attrs.asdict(settings), **options}
    values = {name: value for name, value in all_values.items() if name not in unused_names}
    for name in {"weights", "predictor_weights"} & values.keys():
        if values[name] not in ("none", "pretrained", "auto"):
            path = resolve_user_path(values[name])
            if not path.is_file():
                raise ScoreError(
                    f"{name}={values[name]}: there is no file {path}. Set {name} to pretrained, none or a weights file."
                )
            values[name] = hash_file(path)
    key_settings = drop_neutral_settings(values, method_class)
    if stage_number > 1:  # the code version omits these defaults, which the user's code can read from the class
        for name in method_class.get_later_default_owners():
            if key_settings.get(name) != getattr(method_class, name):
                key_settings[f"{name} (default)"] = getattr(method_class, name)
    return key_settings
