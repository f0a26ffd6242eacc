"""Summarize a user's function from its bytecode, since a function that is defined in a notebook has no file."""

import dis
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

from score.io.hashing import hash_values

ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}


class BytecodeSummary(NamedTuple):
    """What a function does, and what it refers to.

    Attributes:
        digest: A hash of its instructions, without line numbers.
        global_names: Each global name that it loads, followed by the attributes that it takes from that in turn.
        imports: Each module that it imports, with leading dots if relative, and the imported name or "".
        strings: Its string constants.
    """

    digest: str
    global_names: tuple[tuple[str, ...], ...]
    imports: tuple[tuple[str, str], ...]
    strings: tuple[str, ...]


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


@cache
def summarize_bytecode(code: CodeType) -> BytecodeSummary:
    """Summarize a function's code object, with those of the functions that are nested in it."""
    operations: list[Any] = []
    global_names, imports, strings = [], [], []
    for nested_code in iter_code_objects(code):
        operations.append(nested_code.co_varnames[: nested_code.co_argcount + nested_code.co_kwonlyargcount])
        instructions = [op for op in dis.get_instructions(nested_code) if op.opname not in ("NOP", "EXTENDED_ARG")]
        for index, instruction in enumerate(instructions):
            value = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                attribute_loads = takewhile(lambda op: op.opname in ATTRIBUTE_LOADS, instructions[index + 1 :])
                global_names.append((value, *(op.argval for op in attribute_loads)))
            elif instruction.opname == "IMPORT_NAME":
                level, imported_names = (op.argval for op in instructions[index - 2 : index])
                imports += [("." * level + value, name) for name in imported_names or [""]]
            elif instruction.opname == "LOAD_CONST" and isinstance(value, str):
                strings.append(value)
            argument = sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
            operations.append([instruction.opname, "code" if isinstance(value, CodeType) else argument])
    return BytecodeSummary(hash_values(operations), tuple(dict.fromkeys(global_names)), tuple(imports), tuple(strings))
