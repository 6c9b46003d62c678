"""Lays out format strings and pytrees as a `Message`: text with gaps for the arrays.

Everything but the arrays' values is formatted at once, since the text may be written much later.
"""

from __future__ import annotations

import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tracejit._ops.flat import evaluation
from tracejit._ops.flat.base import ArrayBase, an_instance, describe
from tracejit._ops.flat.create import copy
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.trees import children_of
from tracejit._transforms.control.state import Opaque

_FORMATTER = string.Formatter()
_INDENT = "  "
THREAD_ID = object()  # Stands for the numbers of the lanes.


class Gap(NamedTuple):
    array: object  # A typed array, or `THREAD_ID`.
    indent: str = ""


Message = list[str | Gap]


def lay_out(
    operation: str, fmt: object, args: Sequence[object], kwargs: dict[str, object]
) -> Message:
    """The message for `fmt.format(*args, **kwargs)`. A `fmt` that is no string is a value."""
    if not isinstance(fmt, str):
        if args:
            raise OperandError(
                f"{operation}(): got {an_instance(fmt)} and further values. Start with a format "
                "string, as in '{} {}'."
            )
        fmt, args = "{}", (fmt,)
    try:
        return list(_fields(fmt, args, {"thread_id": THREAD_ID} | kwargs))
    except ValueError as error:
        raise OperandError(f"{operation}(): cannot format {fmt!r}: {error}.") from None
    except RecursionError:
        raise OperandError(
            f"{operation}(): a value is nested deeper than Python can follow. Pass a part of it."
        ) from None


def _fields(fmt: str, args: Sequence[object], kwargs: dict[str, object]) -> Iterator[str | Gap]:
    """The pieces of a format string. Raises `ValueError` for a bad field."""
    unnumbered, has_numbers = 0, False
    for text, field, spec, conversion in _FORMATTER.parse(fmt):
        yield text
        if field is None:
            continue
        name = field.removesuffix("=").strip()
        has_numbers |= name.isdecimal()
        if not name:
            name, unnumbered = str(unnumbered), unnumbered + 1
        if unnumbered and has_numbers:
            raise ValueError("it has both {} and numbered fields. Number all of them, or none")
        try:
            value, _ = _FORMATTER.get_field(name, args, kwargs)
        except (LookupError, AttributeError):
            raise ValueError(f"there is no value for {{{name}}}. Pass one") from None
        if field.endswith("="):
            yield field
        if not (spec or conversion or isinstance(value, str)):
            yield from _pieces(value, "", ())
        elif value is THREAD_ID or isinstance(value, ArrayBase) or children_of(value) is not None:
            raise ValueError(f"{{{name}}} has options, which only plain values take. Remove them")
        else:
            yield format(_FORMATTER.convert_field(value, conversion), spec or "")


def _pieces(value: object, indent: str, around: tuple[int, ...]) -> Iterator[str | Gap]:
    """The pieces of one pytree. `around` has the ids of its ancestors, to stop at cycles."""
    if value is THREAD_ID or isinstance(value, ArrayBase):
        yield Gap(copy(value), indent)
        return
    children = None if isinstance(value, Opaque) else children_of(value)
    if children is None:
        text = f"{value:g}" if isinstance(value, float) else str(value)
        yield repr(value) if isinstance(value, str) else text.replace("\n", "\n" + indent)
        return
    if isinstance(value, dict):
        opening, label, closing = "{", "{!r}: ", "}"
    elif isinstance(value, tuple | list):
        opening, label, closing = ("(", "", ")") if isinstance(value, tuple) else ("[", "", "]")
    else:
        opening, label, closing = f"{describe(value)}[", "{}=", "]"
    if not children or id(value) in around:
        yield opening + "..." * bool(children) + closing
        return
    for number, (key, child) in enumerate(children):
        yield f"{',' if number else opening}\n{indent}{_INDENT}{label.format(key)}"
        yield from _pieces(child, indent + _INDENT, (*around, id(value)))
    yield f"\n{indent}{closing}"


def arrays_of(message: Message) -> list[object]:
    return [piece.array for piece in message if isinstance(piece, Gap)]


def written(message: Message, arrays: Sequence[Any], limit: int) -> str:
    """The text of a message, with `arrays` in its gaps, each abridged to `limit` elements."""
    evaluation.eval(arrays)
    texts = (array.__repr__(limit) for array in arrays)
    return "".join(
        piece if isinstance(piece, str) else next(texts).replace("\n", "\n" + piece.indent)
        for piece in message
    )
