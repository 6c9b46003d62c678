"""A tracejit function inside PyTorch.

The function runs once, as a `_Step`. A pass over its trace is another step, which goes through the
same `torch.autograd.Function`, and so derivatives can be differentiated again. PyTorch may
run a pass on a thread of its own, so each step knows its `Caller`.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from importlib import import_module
from typing import Any, ClassVar, NoReturn, Protocol

from tracejit._ops.flat import tracking
from tracejit._ops.flat.trees import PyTree
from tracejit._typed.arrays.exporting import to_torch
from tracejit.interop.hosts import Caller, Flattened, TensorFunction, Tensors, Trace, refuse_strays
from tracejit.interop.packing import split, tensor_from, torch_side
from tracejit.runtime.context import NOTHING, thread

torch: Any = import_module("torch")
_SIDE = torch_side(torch)

# `Trace.pull_back` or `Trace.push_forward`.
_Pass = Callable[[Trace, Sequence[int], Sequence[int], Tensors], Tensors]


class _TorchTensor(Protocol):
    """As much of `torch.Tensor` as this module uses."""

    def is_floating_point(self) -> bool: ...
    def to(self, like: _TorchTensor, /) -> _TorchTensor: ...
    def __sub__(self, other: _TorchTensor, /) -> _TorchTensor: ...


class _Callers(threading.local):
    own: Caller | None = None  # Once this thread has made a call for itself.
    latest: ClassVar[Caller | None] = None  # Of all threads.

    def current(self) -> Caller:
        """The caller of a new call. In a pass, a hook or `checkpoint` may be making it."""
        if thread.serving is not None:
            return thread.serving
        if self.own is None and self.latest is not None and _is_in_pass():
            return self.latest
        self.own = _Callers.latest = self.own or Caller()
        return self.own


_callers = _Callers()


def _is_in_pass() -> bool:
    """Whether this thread is running a reverse pass. PyTorch has no public way to ask."""
    return getattr(torch._C, "_current_graph_task_id", lambda: -1)() != -1


class _Step:
    """A run of the user's function, or with a `parent`, a pass over that trace.

    A pass is first run untracked, and again only if its own derivative is asked for.
    """

    def __init__(self, function: TensorFunction, parent: Trace | None = None) -> None:
        self._function, self.parent = function, parent
        self._records, self.caller = torch.is_grad_enabled(), _callers.current()

    @cached_property
    def trace(self) -> Trace:
        return Trace(self._function, self._arguments, self.parent)

    def run(self, tensors: Sequence[_TorchTensor]) -> list[_TorchTensor]:
        """The parent's inputs come first. They only tell PyTorch what the outputs depend on."""
        inherited = 0 if self.parent is None else len(self.parent.inputs)
        self._arguments = [tensor_from(x) for x in tensors[inherited:]]
        if self.parent is None:
            with torch.set_grad_enabled(self._records):  # For PyTorch's functions inside ours.
                return to_torch(self.trace.outputs)
        with tracking.in_grad_mode(NOTHING):
            return to_torch(self._function(self._arguments))


def _applied(step: _Step, *tensors: _TorchTensor) -> list[_TorchTensor]:
    """Runs a step as a node of PyTorch's graph.

    If tracked arrays would get no gradient, a leaf stands for them and raises in their place. So
    `backward()` raises, and `torch.autograd.grad`, which names what it wants, does not.
    """
    outputs = list(_Call.apply(step, *tensors))
    if not torch.is_grad_enabled() or not (step.parent or step.trace).has_strays():
        return outputs
    leaf = torch.zeros((), requires_grad=True)
    leaf.register_hook(refuse_strays)
    return [x - leaf.to(x) if x.is_floating_point() else x for x in outputs]


def _derivatives(
    context: Any,
    inputs: Sequence[_TorchTensor],
    run: _Pass,
    given: Sequence[Any],
    wanted: list[bool],
) -> list[_TorchTensor | None]:
    """Runs a pass on the `given` derivatives. The result has None where nothing is `wanted`."""
    sources = [place for place, x in enumerate(given) if x is not None and x.is_floating_point()]
    places = [place for place, is_wanted in enumerate(wanted) if is_wanted]
    with context.step.caller.served():
        trace = context.step.trace
        step = _Step(partial(run, trace, sources, places), trace)
        found = iter(_applied(step, *inputs, *[given[place] for place in sources]))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _keeps_graph() -> bool:
    """Whether the running pass has `retain_graph`. PyTorch has no public way to ask."""
    return getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)()


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(step: _Step, *tensors: _TorchTensor) -> tuple[_TorchTensor, ...]:
        return tuple(step.run(tensors))

    @staticmethod
    def vmap(*_: object) -> NoReturn:
        raise RuntimeError(
            "wrap(): torch.func.vmap cannot map a tracejit function, and so neither can jacrev or "
            "jacfwd. Pass the whole batch, or use tracejit.functional.vmap inside the function."
        )

    @staticmethod
    def setup_context(
        context: Any, inputs: tuple[object, ...], outputs: tuple[_TorchTensor, ...]
    ) -> None:
        context.step, *tensors = inputs
        context.floats = [x.is_floating_point() for x in outputs]
        context.mark_non_differentiable(*[x for x in outputs if not x.is_floating_point()])
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    def backward(context: Any, *cotangents: _TorchTensor | None) -> tuple[_TorchTensor | None, ...]:
        inputs, wanted = context.saved_tensors, context.needs_input_grad[1:]
        found = _derivatives(context, inputs, Trace.pull_back, cotangents, wanted)
        if not _keeps_graph():
            context.step = None
        pairs = zip(found, inputs, strict=True)
        return None, *[None if gradient is None else gradient.to(x) for gradient, x in pairs]

    @staticmethod
    def jvp(
        context: Any, _: None, *tangents: _TorchTensor | None
    ) -> tuple[_TorchTensor | None, ...]:
        inputs, wanted = context.saved_tensors, context.floats
        return tuple(_derivatives(context, inputs, Trace.push_forward, tangents, wanted))


def _call(
    function: Callable[..., PyTree], args: tuple[object, ...], kwargs: dict[str, object]
) -> PyTree:
    tensors, treedef = split(_SIDE, (args, kwargs))
    flattened = Flattened(function, treedef)
    step = _Step(flattened)
    with step.caller.served():
        outputs = _applied(step, *tensors)
    return flattened.result.filled(_SIDE, outputs)


def call(
    function: Callable[..., PyTree], args: tuple[object, ...], kwargs: dict[str, object]
) -> PyTree:
    """Hides the call from `torch.compile`, but only if that is loaded, which takes seconds."""
    run = torch.compiler.disable(_call) if "torch._dynamo" in sys.modules else _call
    return run(function, args, kwargs)
