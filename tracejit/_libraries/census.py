"""Tables and drawings of what is alive: `whos`, `graphviz`, and their `_ad` forms for the tape.

Nothing registers arrays, so `live_values` and `derivatives` ask the garbage collector for the
handles, and walk the graphs from those.
"""

from __future__ import annotations

import gc
from collections import Counter
from importlib import import_module
from typing import Any, NamedTuple

from tracejit._ops.flat import tracking
from tracejit._ops.flat.base import FlatBase
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._typed.arrays.labels import labelled_nodes, node_label
from tracejit.ir import graph as g
from tracejit.ir import ops
from tracejit.ir.graph import Node
from tracejit.ir.text import printable, table
from tracejit.runtime import evaluate
from tracejit.runtime.device import Buffer, Device
from tracejit.runtime.lines import name_of
from tracejit.runtime.targets import DEVICES

_WIDEST = 200  # Characters. Graphviz cannot read a very long line, so those are folded.
_FILLED = ', style=filled, fillcolor="lightblue"'
# Within quotes, Graphviz still reads backslashes and HTML's entities.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


class Value(NamedTuple):
    """A node as it was at the census. Numbers start at 1, and operands have lower ones."""

    number: int
    device: Device
    dtype: str
    size: int
    operation: str
    operands: list[int]
    handles: int
    buffer: Buffer | None
    bytes: int
    label: str


class Derivative(NamedTuple):
    """A tape entry. Its number is the `index_ad` of its arrays."""

    number: int
    dtype: str
    size: int
    operation: str
    sources: list[int]
    handles: int
    has_gradient: bool
    label: str


def _handles() -> list[FlatBase]:
    gc.collect()
    # Unlike `isinstance`, this runs no code of other objects, such as a proxy's.
    arrays = [x for x in gc.get_objects() if issubclass(type(x), FlatBase)]
    return [x for x in arrays if type(getattr(x, "_node", None)) is Node and x._family.is_traced]


def _entries() -> list[TapeEntry]:
    found = [reference() for reference in tracking.tape.references[:]]
    return [entry for entry in found if entry is not None]


def _operation(node: Node) -> str:
    if node.op in (g.LITERAL, g.ARGUMENT):
        value = node.dtype.decode(node.data)
        return f"{node.op.name} {value:g}" if node.dtype.is_float else f"{node.op.name} {value}"
    if node.op in (g.REDUCE, g.SCAN):
        return f"{node.op.name} {node.data.op.name}"
    if node.op is g.SCATTER and node.data.combine is not None:
        return f"{node.op.name} {node.data.combine.name}"
    return "evaluated" if node.op is g.BUFFER else name_of(node.op)


def _operands(node: Node) -> list[Node]:
    """The operands, but for those of a symbolic body that has ended, which cannot be read."""
    return [operand for operand in node.operands if type(operand) is Node]


def _value(node: Node, device: Device, numbers: dict[Node, int], handles: int) -> Value:
    buffer, size = node.data if node.op is g.BUFFER else None, int(node.shape[0])
    return Value(
        numbers[node],
        device,
        str(node.dtype),
        size,
        _operation(node),
        [numbers[operand] for operand in _operands(node)],
        handles,
        buffer,
        0 if buffer is None else size * node.dtype.size,
        node_label(node) or "",
    )


def live_values() -> list[Value]:
    """The nodes that arrays name or that the tape saves, and those that they are made from."""
    arrays = _handles()
    handles = Counter(array._node for array in arrays)
    stack = [(array._node, array._family.device) for array in arrays]
    stack += [
        (node, entry.family.device)
        for entry in _entries()
        for node in entry.saved
        if type(node) is Node
    ]
    stack.reverse()
    found: list[Value] = []
    numbers: dict[Node, int] = {}
    with evaluate.lock:
        while stack:
            node, device = stack[-1]
            if waiting := [x for x in _operands(node) if x not in numbers]:
                stack += [(x, device) for x in reversed(waiting)]
            elif stack.pop()[0] not in numbers:
                numbers[node] = len(numbers) + 1
                found.append(_value(node, device, numbers, handles[node]))
    return found


def _role(entry: TapeEntry) -> str:
    if any(entry.sources):
        return name_of(entry.op)
    if entry.is_cut:
        return f"{name_of(entry.op)}, cleared"
    return "input" if entry.op is ops.CAST else entry.op.name


def derivatives() -> list[Derivative]:
    """The live entries of the tape, oldest first."""
    handles = Counter(array._node.entry for array in _handles())
    labels = {node.entry: text for node, text in labelled_nodes() if type(node) is Node}
    return [
        Derivative(
            entry.serial + 1,
            str(entry.dtype),
            int(entry.shape[0]),
            _role(entry),
            [source.serial + 1 for source in entry.sources if source is not None],
            handles[entry],
            entry.grad is not None,
            labels.get(entry, ""),
        )
        for entry in _entries()
    ]


def _box(item: Value | Derivative, sources: list[int], is_filled: bool) -> list[str]:
    """The DOT statements for one box, and for the arrows that reach it."""
    lines = [*item.label.splitlines(), item.operation, f"#{item.number} {item.dtype}[{item.size}]"]
    lines = [x[at : at + _WIDEST] for x in lines for at in range(0, len(x) or 1, _WIDEST)]
    text = "\\n".join(printable(line).translate(_ESCAPES) for line in lines)
    style = _FILLED * is_filled + ", penwidth=2" * bool(item.handles)
    arrows = [f"{source} -> {item.number}" for source in sources]
    if len(arrows) > 1 and isinstance(item, Value):
        arrows = [f'{arrow} [label="{place}"]' for place, arrow in enumerate(arrows)]
    return [f'{item.number} [label="{text}"{style}]', *arrows]


def _drawing(operation: str, boxes: list[list[str]], as_string: bool) -> object:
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
    boxes = [_box(x, x.operands, x.buffer is not None) for x in live_values()]
    return _drawing("graphviz", boxes, as_string)


def graphviz_ad(as_string: bool = False) -> Any:
    """The operations that derivatives are tracked for, as a `graphviz.Source` or as DOT text."""
    boxes = [_box(x, x.sources, x.has_gradient) for x in derivatives()]
    return _drawing("graphviz_ad", boxes, as_string)


def in_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.4g} {unit}"


def _shown(lines: list[str], as_string: bool) -> str | None:
    text = "\n".join(lines)
    if as_string:
        return text
    print(text)
    return None


def whos(as_string: bool = False) -> str | None:
    """Prints or returns a table of the flat arrays that have a name or take memory."""
    values = live_values()
    rows = [
        (
            *(x.number, x.device.backend.name.lower(), x.dtype, x.size, x.operation, x.handles),
            "" if x.buffer is None else in_bytes(x.bytes),
            x.label,
        )
        for x in values
        if x.handles or x.buffer is not None
    ]
    header = ("Number", "Back end", "Type", "Size", "State", "Handles", "Memory", "Label")
    lines = table(header, rows)
    for name, device in DEVICES.items():
        if own := [x for x in values if x.device is device]:
            memory = sum({x.buffer: x.bytes for x in own}.values())  # Copies share a buffer.
            pending = sum(bool(x.operands) for x in own)
            lines.append(f"{name}: {in_bytes(memory)} in arrays; pending operations: {pending}")
    return _shown(lines, as_string)


def whos_ad(as_string: bool = False) -> str | None:
    """Prints or returns a table of the inputs and operations that derivatives are tracked for."""
    rows = [
        (
            *(x.number, x.dtype, x.size, x.operation, ",".join(map(str, x.sources)), x.handles),
            "set" if x.has_gradient else "",
            x.label,
        )
        for x in derivatives()
    ]
    header = ("Number", "Type", "Size", "Operation", "Sources", "Handles", "Gradient", "Label")
    return _shown(table(header, rows), as_string)
