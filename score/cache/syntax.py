"""Hash Python source by its syntax, and list the modules of this package that it can import."""

import ast
import builtins
from collections.abc import Iterable, Mapping
from functools import lru_cache
from importlib.util import resolve_name
from typing import Any, NamedTuple

from score.io.hashing import hash_values

IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}
REFLECTIVE_NAMES = {"locals", "vars", "dir", "eval", "exec"}
"""A function that uses one of these can observe the names of its variables."""


class ParsedModule(NamedTuple):
    """The syntax tree of a module, its hash, and its import statements."""

    tree: ast.Module
    syntax_hash: str
    imports: list[ast.Import | ast.ImportFrom]


def serialize_syntax(node: Any, local_names: Mapping[str, str]) -> Any:
    """Convert a syntax tree to a JSON-like value that is equal under every supported version of Python.

    Args:
        node: A node, a list of nodes, or a field's plain value.
        local_names: The replacement for each variable name that must not affect the result.

    Returns:
        Nested lists and dicts, without docstrings or positions.
    """
    if isinstance(node, list):
        return [serialize_syntax(item, local_names) for item in node if not is_docstring(item)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.Name):
        return ["Name", local_names.get(node.id, node.id)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.JoinedStr):  # some versions of Python pad it with empty strings
        parts = [part for part in node.values if getattr(part, "value", None) != ""]
        return ["JoinedStr", serialize_syntax(parts, local_names)]
    fields = {}
    for name, value in ast.iter_fields(node):
        if name not in IGNORED_FIELDS and value not in (None, []):
            fields[name] = serialize_syntax(value, local_names)
    return [type(node).__name__, fields]


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def number_local_names(function: ast.FunctionDef, reserved_names: set[str]) -> dict[str, str]:
    """Number a function's local variables in order of appearance, so that renaming one leaves the hash unchanged.

    Args:
        function: A function or a method, with all that is nested in it.
        reserved_names: The module's global names and the builtins. A local that shadows one keeps its name.

    Returns:
        A replacement for each name that is bound by assignment only. Parameters keep their names.
    """
    assigned_names, fixed_names = [], set(reserved_names)
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            if node.id in REFLECTIVE_NAMES:
                return {}
            if isinstance(node.ctx, ast.Store):
                assigned_names.append(node.id)
        elif isinstance(node, ast.ClassDef | ast.Global | ast.Nonlocal | ast.Match):
            return {}
        elif isinstance(node, ast.arg):
            fixed_names.add(node.arg)
        elif isinstance(node, ast.alias | ast.FunctionDef | ast.AsyncFunctionDef | ast.ExceptHandler):
            fixed_names.add(get_bound_name(node))
    local_names = [name for name in dict.fromkeys(assigned_names) if name not in fixed_names]
    return {name: f"#{index}" for index, name in enumerate(local_names)}


def get_bound_name(node: Any) -> str:
    """Return the name that an import, a definition or an `except` clause binds."""
    return (getattr(node, "asname", None) or node.name or "").partition(".")[0]


def list_global_names(node: ast.AST) -> set[str]:
    """Return every name that is bound or used outside the bodies of functions and classes."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.alias | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {get_bound_name(node)}
    return {name for child in ast.iter_child_nodes(node) for name in list_global_names(child)}


def serialize_definitions(statements: list[ast.stmt], reserved_names: set[str]) -> list[Any]:
    """Serialize the body of a module or a class, with each function's local variables numbered."""
    serialized = []
    for node in statements:
        if isinstance(node, ast.ClassDef):
            header = [node.name, node.bases, node.keywords, node.decorator_list, node.type_params]
            serialized.append([serialize_syntax(header, {}), serialize_definitions(node.body, reserved_names)])
        elif isinstance(node, ast.FunctionDef) and "*" not in reserved_names:  # a star import binds unknown names
            serialized.append(serialize_syntax(node, number_local_names(node, reserved_names)))
        elif not is_docstring(node):
            serialized.append(serialize_syntax(node, {}))
    return serialized


def list_imports(node: ast.AST) -> list[ast.Import | ast.ImportFrom]:
    """Return the import statements that can execute: those inside functions too, but none under `TYPE_CHECKING`."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [node]
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and getattr(node.test, "id", None) == "TYPE_CHECKING":
        children = node.orelse
    return [statement for child in children if not isinstance(child, ast.expr) for statement in list_imports(child)]


@lru_cache(maxsize=1024)
def parse_module(source: bytes) -> ParsedModule:
    """Parse and hash a module. Comments, docstrings, layout and the names of local variables do not affect the hash.

    Args:
        source: The contents of a Python file. If it does not parse, all of its bytes are hashed.

    Returns:
        Its tree, its hash and its imports.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ParsedModule(ast.Module([], []), hash_values(source.hex()), [])
    reserved_names = list_global_names(tree) | set(vars(builtins))
    return ParsedModule(tree, hash_values(serialize_definitions(tree.body, reserved_names)), list_imports(tree))


@lru_cache(maxsize=1024)
def list_imported_names(module_name: str, source: bytes) -> list[str]:
    """Return the absolute names that a module imports, with its parent package. Some of them are not modules."""
    package_name = module_name.rpartition(".")[0]
    names = [package_name]
    for statement in parse_module(source).imports:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        else:
            base_name = resolve_name("." * statement.level + (statement.module or ""), package_name or module_name)
            names += [base_name, *(f"{base_name}.{alias.name}" for alias in statement.names)]
    return names


def find_import_closure(root_modules: Iterable[str], sources: Mapping[str, bytes]) -> set[str]:
    """Find every module of the package that importing or calling `root_modules` can import.

    Args:
        root_modules: Module names.
        sources: The package's source by module name.

    Returns:
        The names of those modules, with the roots and all parent packages.
    """
    closure: set[str] = set()
    pending = list(root_modules)
    while pending:
        module_name = pending.pop()
        if module_name in sources and module_name not in closure:
            closure.add(module_name)
            pending += list_imported_names(module_name, sources[module_name])
    return closure
