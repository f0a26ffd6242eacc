"""The listing of a run's settings, with their values and descriptions."""

from typing import Any

import attrs

from score.config import Settings, load_profile, resolve_settings
from score.methods.loader import load_method


def list_settings(method: str | None = None, profile: str | None = None) -> list[tuple[str, Any, str]]:
    """List the trainer's settings, followed by the method's.

    Args:
        method: A built-in method's name or `file.py:Class`. The default is the profile's.
        profile: The profile that provides the values. The default is `demo`.

    Returns:
        The name, value and description of each setting.
    """
    loaded_profile = load_profile(profile or "demo")
    method_class = load_method(method or loaded_profile.method).method_class
    settings, options = resolve_settings(loaded_profile, {}, method_class)
    values = attrs.asdict(settings) | options
    fields: tuple[Any, ...] = (*attrs.fields(Settings), *attrs.fields(method_class.get_settings_class()))
    return [(field.name, values[field.name], field.metadata["about"]) for field in fields]
