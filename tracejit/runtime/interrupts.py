"""Changes of state that Ctrl-C must not leave half made.

Python raises `KeyboardInterrupt` on entering a function, at the end of a loop's body and after a
call into C. So a change of several objects is worked out first, without touching any, and is then
assigned by `completely`.
"""

from __future__ import annotations

from collections.abc import Callable


def completely(action: Callable[[], None]) -> None:
    """Calls `action`. If an exception cuts it short, calls it again and then raises that exception.

    So either `action` has not begun or it has run to its end. It must be idempotent, and brief,
    since Ctrl-C does not stop it.
    """
    try:
        action()
    except BaseException:
        while True:
            try:
                action()
            except KeyboardInterrupt:  # Pressed again.
                continue
            raise
