"""Writes a Python function for one traced graph, where loops over its parts would take too long."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tracejit.ir.dtypes import DType
from tracejit.ir.graph import Node, Shape
from tracejit.ir.ops import Op

WORTH_WRITING = 8  # After so many calls. It costs about as much as thirty.
_FILE = f"{__file__} (written)"  # In the package, or its lines would pass for the user's.


class Writer:
    """Builds a function's source. Values enter it only as globals, never as text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._variables: dict[str, Any] = {"__name__": __name__}

    def constant(self, value: object) -> str:
        """The name by which the code can refer to `value`."""
        self._variables[name := f"c{len(self._variables)}"] = value
        return name

    def node(
        self, name: str, op: Op, dtype: DType, shape: Shape, operands: Sequence[str], data: str
    ) -> None:
        """Writes what `make_node` does."""
        c, listed = self.constant, "".join(f"{x}, " for x in operands)
        self.lines += [
            f"{name} = {c(Node)}(); {name}.op = {c(op)}; {name}.dtype = {c(dtype)}",
            f"{name}.shape = {c(shape)}; {name}.operands = ({listed}); {name}.data = {data}",
            f"{name}.stamp = 0; {name}.entry = None",
        ]

    def function(self, parameters: str) -> Callable[..., Any]:
        """Compiles the lines so far as the body of a function with these parameters."""
        source = "\n    ".join([f"def written({parameters}):", *self.lines])
        # If Ctrl-C strikes in `exec` of a string, Python exits by SIGINT even once it is caught.
        exec(compile(source, _FILE, "exec"), self._variables)
        return self._variables.pop("written")
