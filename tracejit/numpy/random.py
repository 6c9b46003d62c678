"""NumPy's random numbers, as our arrays. A seed gives NumPy's stream, since NumPy draws them.

The functions of this module share their state with those of `numpy.random`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tracejit.numpy.fallback import in_numpy
from tracejit.numpy.spelling import missing, runs_in_numpy
from tracejit.runtime.context import thread
from tracejit.runtime.faults import ScopeError
from tracejit.runtime.recorder import need_values

__all__ = ["Generator", "RandomState", "default_rng"]

C = TypeVar("C", bound=type)

_OF_STATE = ("seed", "get_state", "set_state", "get_bit_generator", "set_bit_generator")


def _draw(
    function: Callable[..., object], arguments: Sequence[object], options: Mapping[str, object]
) -> Any:
    """Calls NumPy's `function`, unless a trace would repeat the one draw."""
    name = function.__name__
    need_values("a draw from NumPy's generator")
    if (scope := thread.scope) is not None:
        raise ScopeError(
            f"{name}(): NumPy would draw once for all lanes and iterations of {scope.construct}. "
            "Draw outside it, or use tracejit.rng()."
        )
    return in_numpy(function, arguments, options, wraps=name not in _OF_STATE)


def _delegating(cls: C) -> C:
    """Overrides each inherited method to call `self._plain`, which only sees NumPy's arrays."""

    def method(name: str, original: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original, updated=())
        def call(self: Generator | RandomState, *arguments: object, **options: object) -> object:
            return _draw(getattr(self._plain, name), arguments, options)

        return call

    for name, value in vars(cls.__mro__[1]).items():
        if callable(value) and not name.startswith("_") and name not in vars(cls):
            setattr(cls, name, method(name, value))
    return cls


@_delegating
class Generator(np.random.Generator):
    """NumPy's `Generator`."""

    def __init__(self, bit_generator: np.random.BitGenerator) -> None:
        super().__init__(bit_generator)
        self._plain = np.random.Generator(bit_generator)

    def spawn(self, n_children: int) -> list[np.random.Generator]:
        """So many independent generators."""
        return [Generator(x.bit_generator) for x in self._plain.spawn(n_children)]

    def __reduce__(self) -> Any:
        return Generator, (self.bit_generator,)


@_delegating
class RandomState(np.random.RandomState):
    """NumPy's `RandomState`."""

    def __init__(self, seed: object = None) -> None:
        self._plain = in_numpy(np.random.RandomState, (seed,), {})
        super().__init__(self._plain._bit_generator)

    def __reduce__(self) -> Any:
        return RandomState, (self._plain._bit_generator,), self._plain.get_state(legacy=False)

    def __setstate__(self, state: Mapping[str, object]) -> None:
        self._plain.set_state(state)


def default_rng(seed: object = None) -> Generator:
    """A `Generator` with NumPy's default kind of state. Given a generator, it shares its state."""
    if isinstance(seed, Generator):
        return seed
    return Generator(_draw(np.random.default_rng, (seed,), {}).bit_generator)


@functools.cache
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"tracejit.numpy.random has no {name!r}.")
    if not runs_in_numpy(function := getattr(np.random, name)):
        return function

    @functools.wraps(function, updated=())
    def call(*arguments: object, **options: object) -> object:
        return _draw(function, arguments, options)

    call.__module__, call.__qualname__ = __name__, name
    return call


__all__ += missing(np.random, __all__)
