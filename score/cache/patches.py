"""Find the package's functions, classes and constants that were replaced after import, as a notebook may do."""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

from score.io.ownership import is_package_file, is_package_module, is_user_file


def unwrap_function(value: Any) -> Any:
    """Return the function behind a property, a static or class method, or a decorator of a library."""
    if isinstance(value, property):
        return unwrap_function(value.fget)
    if isinstance(value, cached_property):
        return unwrap_function(value.func)
    if is_user_function(value) or not hasattr(value, "__wrapped__"):
        return value
    return unwrap_function(value.__wrapped__)


def is_user_function(value: Any) -> bool:
    if not isinstance(value, FunctionType):
        return False
    path = value.__code__.co_filename
    if is_package_file(path) or (path.startswith("<") and value.__globals__.get("__name__") != "__main__"):
        return False  # dataclasses, attrs and named tuples generate their methods from strings
    return is_user_file(path)


def is_original(value: Any, node: ast.stmt) -> bool:
    """Return whether `value` is what the definition or the assignment `node` creates, as far as that can be told."""
    if isinstance(node, ast.FunctionDef):
        code = getattr(unwrap_function(value), "__code__", None)
        return code is not None and code.co_name == node.name and is_package_file(code.co_filename)
    if isinstance(node, ast.ClassDef):
        return isinstance(value, type) and value.__name__ == node.name and is_package_module(value.__module__)
    if isinstance(node, ast.Assign):
        try:
            return bool(value == ast.literal_eval(node.value))
        except ValueError:  # not a literal
            return True
    return True


def iter_patches(owner: ModuleType | type, statements: list[ast.stmt]) -> Iterator[tuple[str, Any]]:
    """Compare a loaded module or class with its source.

    Args:
        owner: The module or class.
        statements: The body that defined it.

    Yields:
        The qualified name and the current value of each attribute that the source does not account for.
    """
    attributes = vars(owner)
    for node in statements:
        if isinstance(node, ast.ImportFrom) and is_package_module(node.module):
            for alias in node.names:
                value = attributes.get(alias.asname or alias.name)
                if value is not getattr(sys.modules.get(node.module or ""), alias.name, None):
                    yield f"{owner.__name__}.{alias.name}", value
            continue
        name = getattr(node.targets[0], "id", None) if isinstance(node, ast.Assign) else getattr(node, "name", None)
        if name not in attributes:
            continue
        if not is_original(attributes[name], node):
            yield f"{owner.__name__}.{name}", attributes[name]
        elif isinstance(node, ast.ClassDef):
            yield from iter_patches(attributes[name], node.body)
    if inspect.isclass(owner):  # a hook that the class used to inherit
        for name, value in attributes.items():
            if is_user_function(unwrap_function(value)):
                yield f"{owner.__name__}.{name}", value
