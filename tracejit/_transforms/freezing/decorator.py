"""`freeze`. The rest of the package is loaded by its first use, to keep the import quick."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tracejit._ops.flat.arguments import require_callable
from tracejit._ops.flat.base import require_integer


def freeze(
    f: Callable[..., object] | None = None,
    *,
    state_fn: Callable[..., object] | None = None,
    limit: int | None = None,
    warn_after: int = 10,
    backend: object = None,
    auto_opaque: bool = True,
    enabled: bool = True,
) -> Any:
    """A decorator. The function is traced once for each kind of call, and its launches repeated.

    `state_fn` gets the same arguments, and returns anything else that the function depends on and
    does not name. At most `limit` recordings are kept: by default 256, or fewer large ones, and
    if it is negative, all. More than `warn_after` cause a warning.
    With `auto_opaque`, literal arrays are compiled in until they are seen to change. `backend` is
    not needed.
    """
    from tracejit._transforms.freezing.function import FrozenFunction

    limit = None if limit is None else require_integer("freeze", "limit", limit)
    options = (state_fn, limit, require_integer("freeze", "warn_after", warn_after))

    def decorate(function: Callable[..., object]) -> FrozenFunction:
        for given in (function, function if state_fn is None else state_fn):
            require_callable("freeze", given)
        return FrozenFunction(function, *options, auto_opaque, enabled)

    return decorate if f is None else decorate(f)
