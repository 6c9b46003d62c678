"""The state of a traced branch or loop: the variables that it names. An empty one holds `Unset`.

What it changes in other objects is found as for any body, by `control.watching`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

from tracejit._ops.flat.trees import leaves
from tracejit._transforms.control.state import Unset
from tracejit._transforms.control.watching import Managed
from tracejit._transforms.reflection.facets import Place
from tracejit._transforms.syntax.sites import RESULT, Site


class Variable(NamedTuple):
    name: str
    place: Place
    initial: Any
    is_input: bool
    is_output: bool
    live: tuple[bool, ...] = (True, True)  # See `Site.live`.

    @property
    def label(self) -> str:
        if self.name.startswith("_tj_"):
            return "return value" if self.name == RESULT else "active lanes"
        return self.name


class State:
    def __init__(self, site: Site, functions: Sequence[Any]) -> None:
        self.site, self.functions = site, functions
        self.namespace = functions[0].__globals__
        self.cells = {name: cell for each in functions for name, cell in cells(each).items()}
        found = map(self._variable, dict.fromkeys(site.assigned + site.used))
        self.variables = [each for each in found if each is not None]

    def place(self, name: str) -> Place:
        if name in self.cells:
            return Place(self.cells[name])
        return Place(self.namespace, name, is_item=True)

    def restore(self) -> None:
        for variable in self.variables:
            variable.place.set(variable.initial)

    def managed(self, run: Callable[..., Any], code: Any, load: Any = None) -> Managed:
        """`run`, which calls `code`, as a body for `if_stmt` or `while_loop`."""
        variables = frozenset(each.place for each in self.variables)
        excluded = frozenset(map(self.place, self.site.excluded))
        functions = [code] if code in self.functions else self.functions
        return Managed(run, functions, variables, excluded, load)

    def _variable(self, name: str) -> Variable | None:
        place, site = self.place(name), self.site
        value = place.get()
        if name in site.assigned:
            live = tuple(name in each for each in site.live)
            return Variable(
                name, place, value, name in site.used and value is not Unset, True, live
            )
        # Other threads may be reading a variable that is not the function's own.
        if name in site.own and leaves(value):
            return Variable(name, place, value, True, False)
        return None


def cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
