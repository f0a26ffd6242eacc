"""Hash a user's code by the objects that are loaded: a notebook's class has no file, and a file may have changed since.

A user's functions and classes count whole, with the source of their modules. Those of this package and of libraries
count by name. Any other object counts as pickle would save it, which asks nothing special of a library's classes.
"""

import copyreg
import dataclasses
import hashlib
import importlib
import inspect
import io
import os
import re
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType, UnionType
from typing import Any, Union

import numpy as np

from score.cache.bytecode import summarize_bytecode
from score.cache.masking import hash_masked_source
from score.io.hashing import hash_values
from score.io.ownership import is_package_file, is_package_module, is_user_module
from score.io.paths import to_project_relative

REFLECTIVE_NAMES = {"globals", "vars", "eval", "exec"}
"""A function that uses one of these may use anything in its module."""
IPYTHON_NAMES = {"In", "Out", "exit", "quit", "get_ipython", "open"}
IGNORED_MEMBERS = {"_abc_impl", "declared_settings"}


class Fingerprint:
    """A hash of some objects and of all that they refer to.

    Args:
        roots: The objects.
        masked_defaults: The settings whose defaults are left out, each with the class that sets the default.

    Attributes:
        digest: The hash.
        module_hashes: A hash for each of the user's modules, to report later which of them changed.
        package_modules: The modules of this package that the objects refer to.
        strings: Every string that was met, any of which may name a file.
        memoized_functions: Every function with an `lru_cache` that was met.
        masked_files: The source files that are hashed whole, except for `masked_defaults`.
    """

    def __init__(self, roots: Sequence[Any], masked_defaults: Mapping[str, type] | None = None) -> None:
        self.masked_defaults = masked_defaults or {}
        self.masked_files: set[Path] = set()
        # The roots' packages are the user's even if they are installed like libraries.
        root_modules = {getattr(root, "__module__", "score") for root in roots}
        self.user_packages = {name.partition(".")[0] for name in root_modules} - {"score", "timm"}
        self.visited: dict[int, tuple[str, Any]] = {}
        self.definition_hashes: dict[str, list[str]] = {}
        self.package_modules: set[str] = set()
        self.strings: set[str] = set()
        self.memoized_functions: list[Any] = []
        try:
            root_hash = hash_values([self.describe(root) for root in roots])
        except RecursionError:  # too deeply nested to hash, so it never counts as unchanged
            root_hash = uuid.uuid4().hex
        self.module_hashes = {
            name: hash_values(sorted(hashes)) for name, hashes in sorted(self.definition_hashes.items())
        }
        self.digest = hash_values(root_hash, sorted(self.module_hashes.values()))

    def is_user_module(self, module_name: str | None) -> bool:
        return (module_name or "").partition(".")[0] in self.user_packages or is_user_module(module_name)

    def describe(self, value: Any) -> Any:
        """Return a JSON-like description. An object that is met again is described by a label, which ends cycles."""
        if isinstance(value, str | PurePath):
            self.strings.add(str(value))
            return to_project_relative(value)
        if value is None or type(value) in (bool, int, float, bytes):
            return repr(value)
        if value is Union or value is UnionType:  # one class from Python 3.14 on, and two objects before
            return "Union"
        if value is os.environ:  # the variables that are read are recorded during training
            return "environ"
        if type(value) is tuple:
            return [self.describe(item) for item in value]
        if id(value) in self.visited:
            return self.visited[id(value)][0]
        if isinstance(value, FunctionType | type | ModuleType):
            return self.describe_definition(value)
        self.visited[id(value)] = f"object {len(self.visited)}", value
        self.visited[id(value)] = hash_values(self.describe_instance(value)), value
        return self.visited[id(value)][0]

    def describe_definition(self, value: FunctionType | type | ModuleType) -> Any:
        """Return the name of a function, class or module. What it does goes into its module's hash."""
        if isinstance(value, FunctionType):
            module_name, name = value.__globals__.get("__name__"), value.__qualname__
            if is_package_module(module_name) and not is_package_file(value.__code__.co_filename):
                module_name = "__main__"  # its code was replaced
        else:
            module_name, name = value.__module__ if isinstance(value, type) else value.__name__, value.__name__
        self.visited[id(value)] = name, value
        if is_package_module(module_name):
            self.package_modules.add(str(module_name))
            return self.describe(get_library_contents(value))
        if not self.is_user_module(module_name):
            return self.describe(get_library_contents(value))
        if isinstance(value, FunctionType):
            description = self.describe_function(value)
        elif isinstance(value, type):
            description = self.describe_class(value)
        else:
            description = self.describe_namespace(vars(value))
        self.definition_hashes.setdefault(str(module_name), []).append(hash_values(name, description))
        return [name, hash_values(description)] if "<" in name else name  # lambdas and closures share their names

    def describe_function(self, function: FunctionType) -> Any:
        namespace, summary = function.__globals__, summarize_bytecode(function.__code__)
        self.strings.update(summary.strings)
        references = []
        for name, *attributes in summary.global_names:
            if name in namespace:
                references.append(self.describe_attribute(namespace[name], *attributes))
        references += [self.describe_import(module_name, name, namespace) for module_name, name in summary.imports]
        if REFLECTIVE_NAMES & {name for name, *_ in summary.global_names}:
            references.append(self.describe_namespace(namespace))
        bound_values = self.describe((function.__defaults__, function.__kwdefaults__, get_closure(function)))
        return [summary.digest, references, bound_values, self.hash_module_source(namespace)]

    def describe_attribute(self, value: Any, *attributes: str) -> Any:
        """Describe only the attribute that is used of one of this package's modules, and anything else whole."""
        for attribute in filter(None, attributes):
            if isinstance(value, ModuleType) and is_package_module(value.__name__):
                value = getattr(value, attribute, None)
        return self.describe(value)

    def describe_import(self, module_name: str, name: str, namespace: dict[str, Any]) -> Any:
        """Describe what an import inside a function would bind. A library is not imported for this."""
        if not (module_name.startswith(".") or is_package_module(module_name) or self.is_user_module(module_name)):
            return module_name
        try:
            module = importlib.import_module(module_name, namespace.get("__package__"))
            if name and not hasattr(module, name):
                return self.describe(importlib.import_module(f"{module.__name__}.{name}"))
        except ImportError:
            return module_name
        return self.describe_attribute(module, name)

    def describe_namespace(self, namespace: dict[str, Any]) -> Any:
        names = [name for name in sorted(namespace) if not name.startswith("__")]
        if namespace.get("__name__") == "__main__":  # without a notebook's history
            names = [name for name in names if not name.startswith("_") and name not in IPYTHON_NAMES]
        return [self.hash_module_source(namespace), [[name, self.describe(namespace[name])] for name in names]]

    def describe_class(self, cls: type) -> Any:
        members = []
        for name, value in sorted(vars(cls).items()):
            if self.masked_defaults.get(name) is cls:
                namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
                members.append([name, "masked", self.hash_module_source(namespace)])
            elif is_authored(name, value):
                members.append([name, self.describe(value)])
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        factories = tuple(field.default_factory for field in fields if callable(field.default_factory))
        return [self.describe(cls.__bases__), list(inspect.get_annotations(cls)), members, self.describe(factories)]

    def describe_instance(self, value: Any) -> Any:
        if type(value) in (list, dict):
            return self.describe(tuple(value.items() if type(value) is dict else value))
        if isinstance(value, set | frozenset):
            return sorted(hash_values(self.describe(item)) for item in sorted(value, key=format_without_address))
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if type(value).__name__ == "_lru_cache_wrapper":
            self.memoized_functions.append(value)
            return self.describe(value.__wrapped__)
        if isinstance(value, staticmethod | classmethod):
            return self.describe(value.__wrapped__)
        if isinstance(value, np.ndarray) or hasattr(type(value), "untyped_storage"):
            return describe_array(value)
        if isinstance(value, io.IOBase) or inspect.isbuiltin(value):
            return getattr(value, "__name__", type(value).__name__)
        return self.describe(get_pickle_state(value))

    def hash_module_source(self, namespace: dict[str, Any]) -> str | None:
        """Return the syntax hash of a module's file. A script or a notebook counts only by what is used of it."""
        module_name, path = namespace.get("__name__"), namespace.get("__file__")
        if module_name == "__main__" or not path or not Path(path).is_file():
            return None
        attributes = {
            (owner.__qualname__, name)
            for name, owner in self.masked_defaults.items()
            if owner.__module__ == module_name
        }
        if attributes:
            self.masked_files.add(Path(path))
        return hash_masked_source(Path(path).read_bytes(), frozenset(attributes))


def is_authored(name: str, member: Any) -> bool:
    """Return whether a class's member was written by its author, rather than added by Python or a decorator."""
    function = getattr(member, "__func__", member)
    if name.startswith("__"):
        return isinstance(function, FunctionType) and function.__name__ != "__annotate__"
    return name not in IGNORED_MEMBERS and (isinstance(member, property) or not inspect.isdatadescriptor(member))


def get_closure(function: FunctionType) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell))


def get_library_contents(value: Any) -> Any:
    """Return what identifies a library's function or class: its name, and whatever it was made from."""
    if isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
        return value.__wrapped__
    if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
        return value.__name__, get_closure(value)
    return value.__name__


def describe_array(array: Any) -> list[Any]:
    if not isinstance(array, np.ndarray):
        tensor = array.detach().cpu().to_dense()
        array = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return [array.shape, str(array.dtype), hashlib.sha256(data).hexdigest()]


def get_pickle_state(value: Any) -> Any:
    """Return what pickle would save of an object or, if it cannot be pickled, its attributes or its repr."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return type(value), getattr(value, "__dict__", None) or format_without_address(value)
    if isinstance(reduced, str):
        return reduced
    items: Iterable[Any] = (tuple(iterator or ()) for iterator in reduced[3:5])  # a list's items and a dict's
    return (*reduced[:3], *items)


def format_without_address(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))
