"""Writes a Python function for one recording, where loops over its parts would take too long."""

from __future__ import annotations

from typing import Any

WORTH_WRITING = 8  # After so many calls. It costs about as much as thirty.


class Writer:
    """The code holds only names and numbers of our own making. All values are in its globals."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._variables: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        self._variables[name := f"c{len(self._variables)}"] = value
        return name

    def function(self, parameter: str) -> Any:
        exec("\n    ".join([f"def written({parameter}):", *self.lines]), self._variables)
        return self._variables.pop("written")
