"""The names of the built-in methods."""

from pathlib import Path
from typing import NamedTuple

import yaml


class MethodEntry(NamedTuple):
    """A built-in method's entry in registry.yaml.

    Attributes:
        label: The method's name in tables and figures.
        module: The module that defines the class.
        class_name: The name of the class.
    """

    label: str
    module: str
    class_name: str


def read_registry() -> dict[str, MethodEntry]:
    """Return the entries of registry.yaml by method name."""
    entries = yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), yaml.CSafeLoader)
    return {name: MethodEntry(*entry) for name, entry in entries.items()}


METHODS = read_registry()


def get_builtin_name(method_class: type) -> str | None:
    """Return the name under which `method_class` is built in, or None for any other class."""
    for name, entry in METHODS.items():
        if (entry.module, entry.class_name) == (method_class.__module__, method_class.__name__):
            return name
    return None
