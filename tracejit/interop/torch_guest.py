"""A PyTorch function inside tracejit.

Both modes use the graph of its one run, so they agree with it on dropout, and batch statistics are
updated once. Forward mode differentiates the reverse pass, which is linear in its cotangents.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from tracejit._ops.flat import tracking
from tracejit._ops.flat.trees import PyTree
from tracejit._typed.arrays.exporting import to_torch
from tracejit.interop.guests import Guest, call_guest
from tracejit.interop.packing import split, torch_side

torch = import_module("torch")
_TOLERANCE, _TOLERANCE_OF_HALVES = 1e-4, 0.02


class TorchGuest(Guest[Any]):
    side = torch_side(torch)
    export = staticmethod(to_torch)

    def __init__(
        self, function: Callable[[list[object]], PyTree], inputs: list[Any], tracked: list[int]
    ) -> None:
        if tracked and torch.is_inference_mode_enabled():
            raise RuntimeError(
                "wrap(): the arguments are tracked, and torch.inference_mode() would lose their "
                "derivatives. Pass them through tracejit.detach(), or leave that mode."
            )
        self._inputs = [inputs[place].requires_grad_() for place in tracked]
        records = bool(tracked) or (tracking.is_on() and torch.is_grad_enabled())
        with torch.set_grad_enabled(records):
            self._outputs, self.treedef = split(self.side, function(inputs))
        self.outputs = [x.detach() for x in self._outputs]
        self.has_parameters = records and any(x.requires_grad for x in self._outputs)

    def pull_back(self, cotangents: list[Any]) -> list[object]:
        """This also adds to the `grad` of the parameters that the function has used."""
        pairs = zip(self._outputs, cotangents, strict=True)
        if seeds := [(y, x.to(y)) for y, x in pairs if x is not None and y.requires_grad]:
            torch.autograd.backward(*zip(*seeds, strict=True), retain_graph=True)
        gradients = [x.grad for x in self._inputs]
        for x in self._inputs:
            x.grad = None
        return [x.to_dense() if x is not None and x.is_sparse else x for x in gradients]

    def push_forward(self, tangents: list[object]) -> list[object]:
        moving = [(x, v) for x, v in zip(self._inputs, tangents, strict=True) if v is not None]
        outputs = [y for y in self._outputs if y.requires_grad]
        found = iter(_transposed_twice(outputs, moving) if moving and outputs else ())
        return [next(found, None) if y.requires_grad else None for y in self._outputs]


def _transposed_twice(outputs: list[Any], moving: list[tuple[object, object]]) -> list[object]:
    """The outputs' tangents. `moving` pairs each input that has a tangent with that tangent."""
    generator = torch.Generator().manual_seed(0)  # The user's random numbers are left alone.
    probes = [torch.randn(y.shape, generator=generator).to(y).requires_grad_() for y in outputs]
    inputs = [x for x, _ in moving]
    with torch.enable_grad():
        pulled = torch.autograd.grad(outputs, inputs, probes, create_graph=True, allow_unused=True)
    pairs = [(g, v) for g, (_, v) in zip(pulled, moving, strict=True) if g is not None]
    found: list[Any] = [None] * len(outputs)
    if linear := [(g, v) for g, v in pairs if g.requires_grad]:
        gradients, tangents = zip(*linear, strict=True)
        options = {"retain_graph": True, "allow_unused": True}
        found = list(torch.autograd.grad(gradients, probes, tangents, **options))
    if names := _custom_functions(outputs):
        pushed = [(u, -t) for u, t in zip(probes, found, strict=True) if t is not None]
        _require_adjoint(names, [a.detach() * b for a, b in pairs + pushed])
    return found


def _custom_functions(outputs: list[Any]) -> list[str]:
    """The names of the nodes in the graph whose reverse pass is written in Python."""
    stack, seen = [y.grad_fn for y in outputs], set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
    custom = torch.autograd.function.BackwardCFunction
    return sorted({node.name() for node in seen if isinstance(node, custom)})


def _require_adjoint(names: list[str], terms: list[Any]) -> None:
    """Raises if forward mode has lost a term.

    PyTorch silently takes a reverse pass that it cannot see into for a constant. The `terms` add up
    to `(J'u) . v - u . (Jv)`, which is zero if nothing has been lost.
    """
    tolerance = _TOLERANCE_OF_HALVES if any(x.itemsize == 2 for x in terms) else _TOLERANCE
    terms = [x.cpu().double() for x in terms]
    size = sum(x.square().sum() for x in terms) ** 0.5
    if abs(sum(x.sum() for x in terms)) > tolerance * size:
        raise NotImplementedError(
            f"wrap(): forward mode differentiates PyTorch's reverse pass, and one of {names} is "
            "not differentiable. Write its backward() with PyTorch's operations, or use reverse "
            "mode."
        )


call = partial(call_guest, TorchGuest)
