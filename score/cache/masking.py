"""Hash a user's file without the defaults of some settings, whose values enter cache keys where they are used."""

import ast
import copy
from functools import lru_cache

from score.cache.syntax import parse_module


@lru_cache(maxsize=256)
def hash_masked_source(source: bytes, attributes: frozenset[tuple[str, str]]) -> str:
    """Return a module's syntax hash, without the literal defaults of some class attributes.

    Args:
        source: The contents of a Python file.
        attributes: The class name and the name of each attribute. Only top-level classes are searched.

    Returns:
        The hash. A default that is not a literal is part of it.
    """
    parsed_module = parse_module(source)
    if not attributes or not parsed_module.tree.body:
        return parsed_module.syntax_hash
    tree = copy.deepcopy(parsed_module.tree)
    class_nodes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    for class_name, attribute_name in attributes:
        assignments = [
            statement
            for class_node in class_nodes
            for statement in class_node.body
            if class_node.name == class_name
            and isinstance(statement, ast.Assign | ast.AnnAssign)
            and get_target_name(statement) == attribute_name
        ]
        if len(assignments) == 1:  # otherwise it is unknown which of them is in effect
            mask_default(assignments[0])
    return parse_module(ast.unparse(tree).encode()).syntax_hash


def get_target_name(statement: ast.Assign | ast.AnnAssign) -> str:
    """Return the left-hand side of an assignment as source text."""
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return " = ".join(map(ast.unparse, targets))


def mask_default(statement: ast.Assign | ast.AnnAssign) -> None:
    """Replace the literal in `name = LITERAL` or in `name = setting(LITERAL, ...)` with None, in place."""
    value, mask = statement.value, ast.Constant(None)
    if is_literal(value):
        statement.value = mask
    elif isinstance(value, ast.Call) and ast.unparse(value.func) in ("setting", "score.setting"):
        if value.args and is_literal(value.args[0]):
            value.args[0] = mask
        for keyword in value.keywords:
            if keyword.arg == "default" and is_literal(keyword.value):
                keyword.value = mask


def is_literal(node: ast.expr | None) -> bool:
    """Return whether `node` is a constant, with or without a sign."""
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)
