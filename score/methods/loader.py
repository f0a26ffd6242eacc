"""Load a method from a built-in name, from `file.py:Class` or from a class."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from score.errors import ScoreError, check_choice
from score.io.ownership import is_user_module
from score.io.paths import resolve_user_path, to_project_relative
from score.methods.base import Method
from score.methods.registry import METHODS

USER_MODULE_NAME = "score_user_method"


@dataclass
class ImportScope:
    """The modules of a method's file and of its directory.

    Each loaded method has its own freshly imported copies, so modules of the same name never collide.

    Attributes:
        directory: The directory of the method's file, or None for a method that was not loaded from a file.
        modules: The modules that have been imported in this scope, by name.
    """

    directory: Path | None = None
    modules: dict[str, ModuleType] = field(default_factory=dict)

    def list_shadowed_modules(self) -> list[str]:
        """Return the names of the user's modules in `sys.modules` that match an entry of `directory`."""
        assert self.directory
        local_names = {entry.name.removesuffix(".py") for entry in self.directory.iterdir()} - {"__main__"}
        return [
            name
            for name in sys.modules
            if name == USER_MODULE_NAME or (name.partition(".")[0] in local_names and is_user_module(name))
        ]

    def is_active(self) -> bool:
        """Return whether this scope's method module is the one in `sys.modules`."""
        return USER_MODULE_NAME in self.modules and sys.modules.get(USER_MODULE_NAME) is self.modules[USER_MODULE_NAME]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Put `directory` on `sys.path` and `modules` in `sys.modules`, and restore both on exit. It is reentrant."""
        if self.directory is None or self.is_active():
            yield
            return
        shadowed_modules = {name: sys.modules.pop(name) for name in self.list_shadowed_modules()}
        sys.modules.update(self.modules)
        sys.path.insert(0, str(self.directory))
        previous_dont_write_bytecode = sys.dont_write_bytecode
        sys.dont_write_bytecode = True  # nothing is written to the user's directory
        importlib.invalidate_caches()
        try:
            yield
        finally:
            self.modules = {name: sys.modules.pop(name) for name in self.list_shadowed_modules()}
            sys.dont_write_bytecode = previous_dont_write_bytecode
            sys.path.remove(str(self.directory))
            sys.modules.update(shadowed_modules)


@dataclass
class MethodSpec:
    """A loaded method.

    Attributes:
        name: The built-in name, or the name of a user's class.
        method_class: The subclass of `Method`.
        origin: The built-in name, `file.py:Class` or `module:Class`. It distinguishes two methods of the same name.
        import_scope: The scope that must be active while the method's code runs.
    """

    name: str
    method_class: type[Method]
    origin: str
    import_scope: ImportScope = field(default_factory=ImportScope)


def load_method_file(method: str) -> MethodSpec:
    """Execute the file of `file.py:Class` in a new import scope, and return that class's spec."""
    filename, _, class_name = method.rpartition(":")
    path = resolve_user_path(filename)
    module_spec = importlib.util.spec_from_file_location(USER_MODULE_NAME, path)
    if not path.is_file() or not module_spec:
        raise ScoreError(f"Cannot load method={method!r}: there is no file {path}. Correct the path before the colon.")
    module = importlib.util.module_from_spec(module_spec)
    import_scope = ImportScope(path.resolve().parent, {USER_MODULE_NAME: module})
    with import_scope.activate():
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    method_class = check_method_class(getattr(module, class_name, None), method)
    return MethodSpec(class_name, method_class, f"{to_project_relative(path)}:{class_name}", import_scope)


def check_method_class(candidate: object, method: object) -> type[Method]:
    """Return `candidate` if it is a subclass of `Method`. Otherwise raise an error that names `method`."""
    if not (isinstance(candidate, type) and issubclass(candidate, Method)):
        raise ScoreError(
            f"method={method!r} is not a subclass of score.Method. "
            "Pass such a class, its location as file.py:Class, or the name of a built-in method."
        )
    return candidate


def load_method(method: str | type[Method]) -> MethodSpec:
    """Load a built-in method or a user's.

    Args:
        method: A built-in method's name, `file.py:Class`, or a subclass of `Method`.

    Returns:
        The class, with its name and its import scope.
    """
    if not isinstance(method, str):
        method_class = check_method_class(method, method)
        origin = f"{method_class.__module__}:{method_class.__qualname__}"
        return MethodSpec(method_class.__name__, method_class, origin)
    if ".py:" in method:
        return load_method_file(method)
    check_choice("method", method, METHODS)
    entry = METHODS[method]
    module = importlib.import_module(entry.module)
    return MethodSpec(method, getattr(module, entry.class_name), method)
