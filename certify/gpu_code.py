"""Find edits to code that a CPU never executes, which only a GPU can certify."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from score.cache.syntax import is_docstring, parse_module

GPU_PATTERN = re.compile(r"cuda|cudnn|is_cpu|device\.type|torch\.compile|_dynamo", re.IGNORECASE)
IDENTIFIER_FIELDS = {"id", "attr", "arg", "name"}


class Definition(NamedTuple):
    """A function, a method or a module-level statement, split into its structure and its identifiers."""

    location: str
    structure: tuple[str, ...]
    identifiers: tuple[str, ...]
    is_gpu_code: bool


def iter_tokens(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield (kind, text) for the syntax of `node`, without docstrings, annotations, or the text of messages."""
    yield "structure", type(node).__name__
    if isinstance(node, ast.Raise) or getattr(getattr(node, "func", None), "id", None) in ("say", "log_message"):
        return
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns"):
            continue
        yield "structure", field
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from () if is_docstring(child) else iter_tokens(child)
            else:
                yield ("identifier" if field in IDENTIFIER_FIELDS else "structure"), str(child)


def iter_definitions(statements: list[ast.stmt], location: str) -> Iterator[Definition]:
    for node in statements:
        name = f"{location}.{getattr(node, 'name', f'(line {node.lineno})')}"
        if isinstance(node, ast.ClassDef):
            yield from iter_definitions(node.body, name)
        elif not is_docstring(node) and not isinstance(node, ast.Import | ast.ImportFrom):
            tokens = list(iter_tokens(node))
            structure = tuple(text for kind, text in tokens if kind == "structure")
            identifiers = tuple(text for kind, text in tokens if kind == "identifier")
            is_gpu_code = bool(GPU_PATTERN.search(".".join(identifiers))) or "cuda" in structure
            yield Definition(name, structure, identifiers, is_gpu_code)


def list_defined_names(sources: Mapping[str, bytes]) -> set[str]:
    """Return every identifier that the package binds: variables, attributes, parameters, functions and classes."""
    names = set()
    for source in sources.values():
        for node in ast.walk(parse_module(source).tree):
            if isinstance(node, ast.arg | ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) or isinstance(
                getattr(node, "ctx", None), ast.Store
            ):
                names |= {getattr(node, field) for field in IDENTIFIER_FIELDS & set(node._fields)}
    return names


def is_renaming(first: Definition, second: Definition, first_names: set[str], second_names: set[str]) -> bool:
    """Return whether two definitions differ only by a one-to-one renaming of the package's own identifiers."""
    if first.structure != second.structure:
        return False
    pairs = set(zip(first.identifiers, second.identifiers, strict=True))
    renamed = {(old, new) for old, new in pairs if old != new}
    is_one_to_one = len(renamed) == len(dict(renamed)) == len({new for _, new in renamed})
    # A name that the definition used already is another object, not a new name for the same one.
    is_new_name = all(new not in first.identifiers for _, new in renamed)
    return is_one_to_one and is_new_name and all(old in first_names and new in second_names for old, new in renamed)


def find_gpu_edits(reference: Mapping[str, bytes], current: Mapping[str, bytes]) -> dict[str, str]:
    """Compare the code that names CUDA, tests the device's type or compiles.

    Args:
        reference: The certified source by module name.
        current: The working tree's.

    Returns:
        The module of each such definition that was added, removed or edited, by its location.
    """
    edits = {}
    sides = []
    for sources in (reference, current):
        definitions = [
            (module, definition)
            for module, source in sources.items()
            for definition in iter_definitions(parse_module(source).tree.body, module)
        ]
        sides.append((definitions, list_defined_names(sources)))
    for (definitions, names), (other_definitions, other_names) in (sides, sides[::-1]):
        for module, definition in definitions:
            if definition.is_gpu_code and not any(
                is_renaming(definition, other, names, other_names) for _, other in other_definitions
            ):
                edits[definition.location] = module
    return edits
