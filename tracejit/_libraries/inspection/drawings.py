"""`graphviz` and `graphviz_ad`: the two graphs, in the DOT language."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from tracejit._libraries.inspection import census
from tracejit.ir.text import printable

_WIDEST = 200  # Characters. Graphviz cannot read a very long line, so those are folded.
_FILLED = ', style=filled, fillcolor="lightblue"'
# Within quotes, Graphviz still reads backslashes and HTML's entities.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def _box(item: census.Value | census.Derivative, sources: list[int], is_filled: bool) -> list[str]:
    """Its statement, and those of the arrows that reach it."""
    lines = [*item.label.splitlines(), item.operation, f"#{item.number} {item.dtype}[{item.size}]"]
    lines = [x[at : at + _WIDEST] for x in lines for at in range(0, len(x) or 1, _WIDEST)]
    text = "\\n".join(printable(line).translate(_ESCAPES) for line in lines)
    style = _FILLED * is_filled + ", penwidth=2" * bool(item.handles)
    arrows = [f"{source} -> {item.number}" for source in sources]
    if len(arrows) > 1 and isinstance(item, census.Value):
        arrows = [f'{arrow} [label="{place}"]' for place, arrow in enumerate(arrows)]
    return [f'{item.number} [label="{text}"{style}]', *arrows]


def _drawing(operation: str, boxes: list[list[str]], as_string: bool) -> Any:
    statements = ["node [shape=box]", *[statement for box in boxes for statement in box]]
    text = "digraph {\n" + "".join(f"  {statement};\n" for statement in statements) + "}\n"
    if as_string:
        return text
    try:
        package = import_module("graphviz")
    except ImportError:
        raise ModuleNotFoundError(
            f"{operation}(): a drawing needs the package graphviz. Install it with 'pip install "
            "graphviz', or pass as_string=True for the text.",
            name="graphviz",
        ) from None
    return package.Source(text)


def graphviz(as_string: bool = False) -> Any:
    """The live arrays and their pending operations, as a `graphviz.Source` or as DOT text."""
    boxes = [_box(x, x.operands, x.buffer is not None) for x in census.values()]
    return _drawing("graphviz", boxes, as_string)


def graphviz_ad(as_string: bool = False) -> Any:
    """The operations that derivatives are tracked for, as a `graphviz.Source` or as DOT text."""
    boxes = [_box(x, x.sources, x.has_gradient) for x in census.derivatives()]
    return _drawing("graphviz_ad", boxes, as_string)
