"""A tracejit function as PyTorch and JAX see it: from a list of real tensors to another.

`Flattened` gives a function that form, and a `Trace` is one run of it that can be differentiated.

PyTorch runs a GPU's reverse pass on a thread of its own, and XLA calls back from any of its own. A
`Caller` takes the calling thread's flags and grad mode along to there. Pending effects and
unreported faults cannot come back, so they are finished before the work returns. The rest of a
thread's state belongs to symbolic bodies and recordings, which no wrapped call can be inside.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tracejit._ops.flat import evaluation, tracking
from tracejit._ops.flat.base import wrap
from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.escapes import PatientWatch
from tracejit._ops.flat.gradients import derivatives
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.flat.trees import PyTree
from tracejit._transforms.autodiff import passes
from tracejit._typed.arrays.copying import as_argument
from tracejit._typed.arrays.exporting import may_have_fault
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.tensors.core import make
from tracejit._typed.tensors.tensor import Tensor
from tracejit.interop.guests import PARAMETERS
from tracejit.interop.packing import TYPED, TreeDef, flat_like, split
from tracejit.ir.graph import BUFFER
from tracejit.runtime import evaluate
from tracejit.runtime.context import EVERYTHING, GradMode, JitFlag, thread
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.settings import scoped_set_flag

Tensors = list[Tensor]
TensorFunction = Callable[[Tensors], Tensors]
_BYTES_PER_ENTRY = 1024  # Of the tape, with its node, and the untracked ones around that.


# The flags that users set. The other two only say what their own thread is in the middle of.
_CHOSEN = sum(JitFlag) & ~int(JitFlag.SymbolicScope | JitFlag.FreezingScope)


class Flattened:
    """The user's function, with all arguments but the arrays fixed."""

    result: TreeDef  # Of its last run.

    def __init__(self, function: Callable[..., PyTree], arguments: TreeDef) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self, tensors: Tensors) -> Tensors:
        args, kwargs = self.arguments.filled(TYPED, tensors)
        outputs, self.result = split(TYPED, self.function(*args, **kwargs))
        return outputs


def _as_input(tensor: Tensor) -> Tensor:
    """A tensor with the same values, and with a new tape entry if it holds floats."""
    flat = tensor.array
    if not flat._dtype.is_float:
        return tensor
    node = as_argument(tracking.fresh(flat._node, flat._family))
    return make(wrap(type(flat), node), tensor.shape)


def _entries_of(tensors: Tensors) -> list[Any]:
    return [x.array._node.entry for x in tensors]


class Trace:
    """One tracked run. Its passes may be repeated, and are tracked if the caller is tracking.

    The trace of such a pass has the inputs of its `parent` before its own `arguments`.
    """

    def __init__(
        self, function: TensorFunction, arguments: Tensors, parent: Trace | None = None
    ) -> None:
        self._oldest: int = next(tracking.serials) if parent is None else parent._oldest
        with tracking.in_grad_mode(EVERYTHING):
            own = list(map(_as_input, arguments))
            self.inputs: Tensors = own if parent is None else parent.inputs + own
            if parent is None:
                self._watch: PatientWatch = PatientWatch("wrap", _entries_of(own))
                with self._watch:
                    self.outputs = function(own)
            else:
                self._watch, self.outputs = parent._watch, function(own)

    @staticmethod
    def _seeds(
        tensors: Tensors, places: Sequence[int], given: Tensors
    ) -> list[tuple[TapeEntry, FlatArray]]:
        flats = [(tensors[place].array, x) for place, x in zip(places, given, strict=True)]
        return [(x._node.entry, flat_like(x, d)) for x, d in flats if x._node.entry and x._size]

    def pull_back(
        self, given: Sequence[int], wanted: Sequence[int], cotangents: Tensors
    ) -> Tensors:
        """The cotangents of the `wanted` inputs, from those of the `given` outputs."""
        inputs = [self.inputs[place] for place in wanted]
        self._watch.require_whole(_entries_of(inputs))
        seeds = self._seeds(self.outputs, given, cotangents)
        found = passes.pull_back(_entries_of(inputs), seeds, self._oldest, None)
        return derivatives(inputs, lambda x: found.get(x._node.entry))

    def push_forward(
        self, given: Sequence[int], wanted: Sequence[int], tangents: Tensors
    ) -> Tensors:
        """The tangents of the `wanted` outputs, from those of the `given` inputs."""
        outputs = [self.outputs[place] for place in wanted]
        found = dict(self._seeds(self.inputs, given, tangents))
        self._watch.require_whole(found)
        passes.forward(passes.between(found, _entries_of(outputs), self._oldest), found)
        return derivatives(outputs, lambda x: found.get(x._node.entry))

    def has_strays(self) -> bool:
        """Whether the outputs depend on tracked arrays that are not arguments."""
        inputs = filter(None, _entries_of(self.inputs))
        behind = {source for entry in inputs for source in entry.sources}
        reached = self._entries() - behind
        return any(x.serial < self._oldest or x.data is PARAMETERS for x in reached)

    def size(self) -> int:
        """About how many bytes the trace keeps alive."""
        entries = self._entries()
        nodes = {x for entry in entries for x in entry.saved if x and x.op is BUFFER}
        nodes.update([x.array._node for x in self.inputs + self.outputs])
        held = sum([x.shape[0] * x.dtype.size for x in nodes])
        return held + _BYTES_PER_ENTRY * (len(entries) + len(nodes))

    def _entries(self) -> set[TapeEntry]:
        return passes.ancestors(_entries_of(self.outputs), self._oldest)


def refuse_strays(*_: object) -> None:
    """Raises for a reverse pass over a trace that `has_strays`."""
    raise OperandError(
        "wrap(): the function uses tracked arrays that are not among its arguments, and they would "
        "get no gradient. Pass them in, or detach() them."
    )


class Settings(NamedTuple):
    """A snapshot of one thread's flags and grad mode."""

    flags: int
    grad_mode: GradMode

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Runs a block under these settings, and leaves nothing pending on its thread."""
        on, off = JitFlag(self.flags & _CHOSEN), JitFlag(~self.flags & _CHOSEN)
        with scoped_set_flag(on), scoped_set_flag(off, False):
            with tracking.in_grad_mode(self.grad_mode):
                yield
            evaluation.eval()
            if may_have_fault(CUDA):
                evaluate.wait(CUDA)
            elif CUDA.journal is not None:  # Another thread's wait may have found one.
                CUDA.journal.raise_unreported()


class Caller:
    """Stands for the thread that made it, whose current settings any thread can then read."""

    def __init__(self) -> None:
        self._context = vars(thread)

    def settings(self) -> Settings:
        return Settings(self._context["flags"], self._context["grad_mode"])

    @contextmanager
    def served(self) -> Iterator[None]:
        """For a block that does this caller's work. On its own thread, nothing changes."""
        if self._context is vars(thread) or thread.serving is self:
            yield
            return
        before, thread.serving = thread.serving, self
        try:
            with self.settings().applied():
                yield
        finally:
            thread.serving = before
