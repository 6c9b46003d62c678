"""The instructions of a code object, spelled alike for all versions of Python."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
NAMED_LOADS = (*GLOBAL_LOADS, *ATTRIBUTE_LOADS, "LOAD_DEREF", "LOAD_CLASSDEREF", "IMPORT_FROM")
_IGNORED = ("EXTENDED_ARG", "PRECALL", "NOP", "TO_BOOL", "NOT_TAKEN")


class Step(NamedTuple):
    name: str
    value: Any
    effect: int = 0  # On the height of the stack.
    offset: int = 2**62
    line: int | None = None
    is_joined: bool = False  # A jump leads here.


END = Step("", None)


def steps_of(code: CodeType) -> Iterator[Step]:
    effect, offset, is_joined = 0, None, False
    for each in dis.get_instructions(code):
        name, value = each.opname.replace("_BORROW", "").replace("_CHECK", ""), each.argval
        effect += dis.stack_effect(each.opcode, each.arg, jump=False)
        offset = each.offset if offset is None else offset
        is_joined |= each.is_jump_target
        if name in _IGNORED:
            continue
        step = Step(
            name, value, effect, offset, each.positions and each.positions.lineno, is_joined
        )
        effect, offset, is_joined = 0, None, False
        if name.endswith(("_LOAD_FAST", "_STORE_FAST")):  # Two in one.
            second = "LOAD_FAST" if name.endswith("_LOAD_FAST") else "STORE_FAST"
            own = 1 if second == "LOAD_FAST" else -1
            yield step._replace(
                name=name[: -len(second) - 1], value=value[0], effect=step.effect - own
            )
            yield step._replace(name=second, value=value[1], effect=own, is_joined=False)
        elif name == "BINARY_OP":
            yield step._replace(
                name="BINARY_SUBSCR" if each.argrepr == "[]" else name, value=each.argrepr
            )
        else:
            yield step


def strings_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
        if "{" in constant:  # `str.format` takes attributes.
            yield from "".join(x if x.isalnum() or x == "_" else " " for x in constant).split()
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from strings_in(item)


def lines_that_load(code: CodeType) -> dict[str, set[int | None]]:
    """For each name of a variable or an attribute. Strings count if `getattr` may get them."""
    lines: dict[str, set[int | None]] = {}
    steps = list(steps_of(code))
    has_strings = "getattr" in code.co_names or any(x.name == "MATCH_CLASS" for x in steps)
    for step in steps:
        if step.name in NAMED_LOADS or (has_strings and step.name == "LOAD_CONST"):
            for name in strings_in(step.value):
                lines.setdefault(name, set()).add(step.line)
    return lines
