"""A tracejit function inside PyTorch.

The function runs once, as a `_Step`. A pass over its trace is another step, which goes through the
same `torch.autograd.Function`, and so derivatives can be differentiated again. PyTorch may
run a pass on a thread of its own, so each step knows its `Caller`.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from typing import Any, ClassVar

from tracejit._ops.flat import tracking
from tracejit._typed.arrays.exporting import to_torch
from tracejit.interop import hosts
from tracejit.interop.hosts import Caller, Flattened, Mapping, Tensors, Trace, refuse_strays
from tracejit.interop.packing import split, tensor_from, torch_side

torch: Any = import_module("torch")
_SIDE = torch_side(torch)


class _Callers(threading.local):
    own: Caller | None = None  # Once this thread has made a call for itself.
    latest: ClassVar[Caller | None] = None  # Of all threads.

    def present(self) -> Caller:
        """Whom a call is for. One that a hook or `checkpoint` makes in a pass does not say."""
        if hosts.thread.serving is not None:
            return hosts.thread.serving
        if self.own is None and self.latest is not None and _is_in_pass():
            return self.latest
        self.own = _Callers.latest = self.own or Caller()
        return self.own


_callers = _Callers()


def _is_in_pass() -> bool:
    """Whether this thread is running a reverse pass. PyTorch has no public way to ask."""
    return getattr(torch._C, "_current_graph_task_id", lambda: -1)() != -1


class _Step:
    """A pass is first run untracked, and again only if its own derivative is asked for."""

    def __init__(self, function: Mapping, parent: Trace | None = None) -> None:
        self._function, self.parent = function, parent
        self._records, self.caller = torch.is_grad_enabled(), _callers.present()

    @cached_property
    def trace(self) -> Trace:
        return Trace(self._function, self._arguments, self.parent)

    def run(self, tensors: Tensors) -> Tensors:
        """The parent's inputs come first. They only tell PyTorch what the outputs depend on."""
        inherited = 0 if self.parent is None else len(self.parent.inputs)
        self._arguments = [tensor_from(x) for x in tensors[inherited:]]
        if self.parent is None:
            with torch.set_grad_enabled(self._records):  # For PyTorch's functions inside ours.
                return to_torch(self.trace.outputs)
        with tracking.in_grad_mode(tracking.NOTHING):
            return to_torch(self._function(self._arguments))


def _applied(step: _Step, *tensors: Any) -> Tensors:
    """If tracked arrays would get no gradient, a leaf stands for them and raises in their place.

    So `backward()` raises, and `torch.autograd.grad`, which names what it wants, does not.
    """
    outputs = list(_Call.apply(step, *tensors))
    if not torch.is_grad_enabled() or not (step.parent or step.trace).has_strays():
        return outputs
    leaf = torch.zeros((), requires_grad=True)
    leaf.register_hook(refuse_strays)
    return [x - leaf.to(x) if x.is_floating_point() else x for x in outputs]


def _derivatives(
    context: Any, inputs: Tensors, run: Any, given: Tensors, wanted: list[bool]
) -> Tensors:
    """One for each of `wanted`, or None. `run` is a pass of `Trace`."""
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
    def forward(step: _Step, *tensors: Any) -> tuple[Any, ...]:
        return tuple(step.run(list(tensors)))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        context.step, *tensors = inputs
        context.floats = [x.is_floating_point() for x in outputs]
        context.mark_non_differentiable(*[x for x in outputs if not x.is_floating_point()])
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        inputs, wanted = context.saved_tensors, context.needs_input_grad[1:]
        found = _derivatives(context, inputs, Trace.pull_back, list(cotangents), wanted)
        if not _keeps_graph():
            context.step = None
        pairs = zip(found, inputs, strict=True)
        return None, *[None if gradient is None else gradient.to(x) for gradient, x in pairs]

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        inputs, wanted = context.saved_tensors, context.floats
        return tuple(_derivatives(context, inputs, Trace.push_forward, list(tangents), wanted))


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tensors, treedef = split(_SIDE, (args, kwargs))
    flattened = Flattened(function, treedef)
    step = _Step(flattened)
    with step.caller.served():
        outputs = _applied(step, *tensors)
    return flattened.result.filled(_SIDE, outputs)


def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`torch.compile` must not trace into tracejit. Saying so loads it, which takes seconds."""
    run = torch.compiler.disable(_call) if "torch._dynamo" in sys.modules else _call
    return run(function, args, kwargs)
