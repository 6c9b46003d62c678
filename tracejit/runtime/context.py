"""The tracing context: everything that tracing and evaluation keep for each thread.

It is all in one object, `thread`. The modules that the comments name read and write their parts.
Reading it costs more than reading a global, so hot paths first test a set that is shared by all
threads and is usually empty: `tracers` here, `scopes.opened` or `recorder.recordings`.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from enum import IntFlag
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tracejit._ops.flat.scopes import Scope
    from tracejit._ops.flat.tracking import TapeEntry
    from tracejit._transforms.autodiff.state import Isolation
    from tracejit.interop.hosts import Caller
    from tracejit.ir.graph import Location, Node, Reference
    from tracejit.runtime.device import Device
    from tracejit.runtime.recorder import Cut


class JitFlag(IntFlag):
    """Switches for `set_flag`. The guide lists those that have an effect."""

    Debug = 1 << 0
    ReuseIndices = 1 << 1
    ConstantPropagation = 1 << 2
    FastMath = 1 << 3
    ValueNumbering = 1 << 4
    SymbolicLoops = 1 << 5
    OptimizeLoops = 1 << 6
    CompressLoops = 1 << 7
    SymbolicCalls = 1 << 8
    OptimizeCalls = 1 << 9
    MergeFunctions = 1 << 10
    SymbolicConditionals = 1 << 11
    PacketOps = 1 << 12
    ForceOptiX = 1 << 13
    PrintIR = 1 << 14
    KernelHistory = 1 << 15
    LaunchBlocking = 1 << 16
    ForbidSynchronization = 1 << 17
    ScatterReduceLocal = 1 << 18
    SymbolicScope = 1 << 19
    KernelFreezing = 1 << 20
    FreezingScope = 1 << 21
    EnableObjectTraversal = 1 << 22
    ShaderExecutionReordering = 1 << 23
    SpillToSharedMemory = 1 << 24
    CheckNaN = 1 << 28
    Deterministic = 1 << 29
    BoundsCheck = 1 << 30

    Default = (
        ReuseIndices | ConstantPropagation | FastMath | ValueNumbering | SymbolicLoops
        | OptimizeLoops | SymbolicCalls | OptimizeCalls | MergeFunctions | SymbolicConditionals
        | PacketOps | ScatterReduceLocal | KernelFreezing | ShaderExecutionReordering
        | SpillToSharedMemory | BoundsCheck
    )  # fmt: skip

    VCallRecord = SymbolicCalls
    VCallOptimize = OptimizeCalls
    VCallDeduplicate = MergeFunctions
    LoopRecord = SymbolicLoops
    LoopOptimize = OptimizeLoops
    Recording = SymbolicScope


class GradMode(NamedTuple):
    """Which tape entries count. An operation takes the others for constants."""

    by_default: bool
    exceptions: set[int]  # The serials of entries.

    @property
    def is_selective(self) -> bool:
        return self is not EVERYTHING and self is not NOTHING


EVERYTHING, NOTHING = GradMode(True, set()), GradMode(False, set())

# What needs some thread to trace every operation: a body, a recording, a transformation, or a flag.
tracers: set[object] = set()


class TracingContext(threading.local):
    def __init__(self) -> None:
        # `settings`. A plain integer: testing an `IntFlag` costs more than tracing an operation.
        self.flags = int(JitFlag.Default)
        if os.environ.get("TRACEJIT_PRINT_IR", "0") not in ("", "0"):
            self.flags |= int(JitFlag.PrintIR)
            tracers.add(JitFlag.PrintIR)

        # `scopes`: the innermost loop or branch. While any thread has one, each new flat array gets
        # `birth` as its `_birth`: a mark of its thread, and the number of scopes that it has begun.
        self.scope: Scope | None = None
        self.birth = (object(), 0)

        # `tracking`, `escapes` and `autodiff`
        self.grad_mode = EVERYTHING
        self.isolations: list[Isolation] = []
        self.enqueued: set[TapeEntry] = set()  # For the next `traverse`.
        self.spared: Sequence[weakref.ref[TapeEntry]] = ()  # What the last pass did not clear.
        self.is_in_pass = False  # Automatic evaluation would spoil the kernels of a reverse pass.
        self.excused_since = 0  # The serial at which the innermost `excused` block began.
        self.excused: list[TapeEntry | None] = []  # What that block has read as plain numbers.

        # `pending`: what the next evaluation also computes, and what it calls afterwards.
        self.pending: dict[Device, list[Reference]] = {}
        self.followers: dict[Device, list[tuple[Node, Callable[[], None]]]] = {}

        # `recorder`
        self.cuts: list[Cut] | None = None  # In a recording, the evaluations that it asked for.
        self.parts = 0  # How many times it has read or written a part of an array.
        self.refusal: str | None = None  # What has stopped it, in case its code catches that.
        self.transformation: str | None = None  # The innermost one that is tracing a function.

        # `lines` and `history`
        self.line: Location | None = None  # While a derivative rule runs, that of its operation.
        self.occasion = "a new evaluation"  # What the kernel history gives as a launch's cause.

        # `interop`: the thread that this one is working for, if it is another library's.
        self.serving: Caller | None = None


thread = TracingContext()
