"""`whos` and `whos_ad`: tables of what is alive."""

from __future__ import annotations

from tracejit._libraries.inspection import census
from tracejit.ir.text import table
from tracejit.runtime.targets import DEVICES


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
    values = census.values()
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
        for x in census.derivatives()
    ]
    header = ("Number", "Type", "Size", "Operation", "Sources", "Handles", "Gradient", "Label")
    return _shown(table(header, rows), as_string)
