"""Where a call's time goes, by the user's line.

While a `Stopwatch` runs, each traced operation, compilation, launch and wait calls `charge`, which
books the time since the last such call.
"""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tracejit.ir.graph import Location
from tracejit.ir.text import table
from tracejit.runtime.context import thread
from tracejit.runtime.lines import at, user_location
from tracejit.runtime.settings import TIMING, ring

PHASES = ("tracing", "compiling", "kernels", "waiting")


class TimeReport:
    """What `time_report` found. It prints as a table. Times are in milliseconds.

    `lines` maps each `"file:line"` to its time in each phase, and `compilations` lists each kernel
    that was compiled, as its line and the reason. `result` is what the function returned.
    """

    def __init__(
        self,
        result: Any,
        total: float,
        lines: dict[str, dict[str, float]],
        compilations: list[tuple[str, str]],
    ) -> None:
        self.result, self.total, self.compilations = result, total, compilations
        self.lines = dict(sorted(lines.items(), key=lambda item: -sum(item[1].values())))

    def __repr__(self) -> str:
        sums = {x: sum(times[x] for times in self.lines.values()) for x in PHASES}
        rows = [
            (os.path.basename(line), *[f"{times[x]:.2f}" if times[x] else "" for x in PHASES])
            for line, times in (*self.lines.items(), (f"{self.total:.2f} ms in all", sums))
        ]
        text = table(("Line", *map(str.capitalize, PHASES)), rows)
        if reasons := [(os.path.basename(line), reason) for line, reason in self.compilations]:
            text += ["", *table(("Compiled at", "Because of"), reasons)]
        return "\n".join(text)


class Stopwatch:
    def __init__(self) -> None:
        self.times: defaultdict[Location, dict[str, float]] = defaultdict(
            lambda: dict.fromkeys(PHASES, 0.0)
        )
        self.compilations: list[tuple[str, str]] = []
        self.on_card: list[tuple[Location, Callable[[], float]]] = []  # Asking for those waits.
        self.elapsed = 0.0
        self._last = time.perf_counter()

    def charge(self, phase: str) -> None:
        """The time that this takes itself is left out."""
        spent = 1e3 * (time.perf_counter() - self._last)
        self.times[user_location()][phase] += spent
        self.elapsed += spent
        self._last = time.perf_counter()


running: dict[int, Stopwatch] = {}  # By thread. Others test this before they look any further.


def stopwatch() -> Stopwatch | None:
    return running.get(threading.get_ident()) if running else None


def charge(phase: str = "tracing") -> None:
    if (watch := stopwatch()) is not None:
        watch.charge(phase)


@contextmanager
def phase(name: str) -> Iterator[None]:
    charge()
    yield
    charge(name)


def measure(function: Callable[[], Any], finish: Callable[[], None]) -> TimeReport:
    """`finish` waits for what the function has launched."""
    key, watch = threading.get_ident(), Stopwatch()
    if key in running:
        raise RuntimeError("time_report(): this thread is being timed already. Make one report.")
    try:
        running[key] = watch
        thread.flags |= TIMING
        ring(True)
        result = function()
        finish()
        watch.charge("tracing")
    finally:
        thread.flags &= ~TIMING
        running.pop(key, None)
    for location, milliseconds in watch.on_card:
        watch.times[location]["kernels"] += milliseconds()
    lines = {at(location): times for location, times in watch.times.items()}
    return TimeReport(result, watch.elapsed, lines, watch.compilations)
