"""`wrap`: functions that cross between tracejit and PyTorch or JAX, with their derivatives.

| The caller is | The function is | Module |
|---|---|---|
| tracejit | PyTorch or JAX | `guests`, with `torch_guest` and `jax_guest` |
| PyTorch | tracejit | `torch_host` |
| JAX | tracejit | `jax_host` |

Whatever crosses is copied, so neither side's writes reach the other. Only real numbers cross: each
side takes its complex ones apart itself, under its own convention for their gradients.
`packing` takes arguments and results apart, and `hosts` has what the two hosts share.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from tracejit._ops.flat.arguments import require_callable, shown

__all__ = ["wrap"]

_Function = Callable[..., Any]
_OURS, _THEIRS = ("tracejit", "drjit"), ("torch", "jax")


def wrap(source: str | ModuleType, target: str | ModuleType) -> Callable[[_Function], _Function]:
    """A decorator. A function written with `target` can then be called from `source`.

    One of the two is "tracejit" or "drjit", and the other "torch" or "jax". Arrays among the
    arguments and results are converted, and derivatives pass through in both modes.
    """
    caller, callee = (x.__name__ if isinstance(x, ModuleType) else x for x in (source, target))
    if caller in _OURS and callee in _THEIRS:
        module = f"{callee}_guest"
    elif caller in _THEIRS and callee in _OURS:
        module = f"{caller}_host"
    elif (caller in _OURS and callee in _OURS) or (caller == callee and caller in _THEIRS):
        return lambda function: function
    else:
        raise ValueError(
            f"wrap(): source is {shown(caller)} and target is {shown(callee)}. One must be "
            "'tracejit', and the other 'torch' or 'jax'."
        )

    def decorate(function: _Function) -> _Function:
        require_callable("wrap", function)

        @functools.wraps(function, updated=())
        def wrapped(*args: object, **kwargs: object) -> object:
            return import_module(f"tracejit.interop.{module}").call(function, args, kwargs)

        return wrapped

    return decorate
