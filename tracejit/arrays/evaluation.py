"""Evaluating arrays, and seeing what that would do."""

from __future__ import annotations

from typing import Any

from tracejit.arrays.base import ArrayBase
from tracejit.arrays.convert import host_view, upload
from tracejit.arrays.errors import OperandError, SizeError
from tracejit.arrays.trees import leaves
from tracejit.ir.graph import BUFFER, SCALARS, Node
from tracejit.runtime import evaluate as runtime
from tracejit.runtime.cpu import CPU
from tracejit.runtime.device import Device
from tracejit.runtime.settings import JitBackend

_DEVICES = (CPU,)


def _by_device(tree: Any) -> dict[Device, list[Node]]:
    """The nodes to evaluate. A literal needs no memory, and so is left as it is."""
    nodes: dict[Device, list[Node]] = {device: [] for device in runtime.pending_devices()}
    for array in leaves(tree):
        if array._node.op not in SCALARS:
            nodes.setdefault(array._family.device, []).append(array._node)
    return nodes


def eval(*args: Any) -> bool:
    """Computes the arrays in `args`, all scheduled arrays, and all pending scatters.

    Arrays of one size share a kernel. Returns whether there was anything to do.
    """
    if len(args) == 1:  # The usual case, quickly.
        array = args[0]
        if isinstance(array, ArrayBase) and array._node.operands:
            return runtime.evaluate(array._family.device, [array._node])
    return any([runtime.evaluate(device, nodes) for device, nodes in _by_device(args).items()])


def schedule(*args: Any) -> bool:
    """Makes the next evaluation compute the arrays in `args` too. Returns whether any needs it."""
    needed = False
    for device, nodes in _by_device(args).items():
        for node in nodes:
            if node.op is not BUFFER:
                runtime.add_scheduled(device, node)
                needed = True
    return needed


def make_opaque(*args: Any) -> None:
    """Like `eval`, but literals go into memory too, so their values are never compiled in."""
    arrays = leaves(args)
    for array in arrays:
        if array._node.op in SCALARS:
            array._node = upload(type(array), host_view(array))._node
    if any(array._node.op is not BUFFER for array in arrays):
        eval(arrays)


def has_backend(backend: JitBackend, /) -> bool:
    """Whether arrays of this back end can be evaluated here."""
    return any(device.backend == backend for device in _DEVICES)


def sync_thread() -> None:
    """Waits for this thread's kernels. On the CPU, they have finished when `eval` returns."""


def flush_thread() -> None:
    """Submits this thread's queued kernels. On the CPU, none is ever queued."""


def flush_kernel_cache() -> None:
    """Drops the kernels that are in memory. Those on disk stay."""
    with runtime.lock:
        for device in _DEVICES:
            device.cache = None


def flush_malloc_cache() -> None:
    """Gives the memory of dead arrays back to the system."""
    for device in _DEVICES:
        device.release_memory()


def kernel_source(*arrays: Any, target: str = "llvm") -> str:
    """The text of the kernels that `eval(*arrays)` would run, one after another. It runs nothing.

    `target` is "llvm" for this CPU, or "avx512", "avx2", "sse4.2", "sse2" or "neon".
    """
    if not isinstance(target, str):
        raise OperandError(f"kernel_source(): the target is {target!r}. Pass a name, like 'llvm'.")
    return "\n".join(runtime.sources(CPU, _by_device(arrays).get(CPU, []), target))


def width(*args: Any) -> int:
    """The size that the arrays in `args` broadcast to. Plain values count as 1."""
    sizes = {len(array) for array in leaves(args)} - {1}
    if len(sizes) > 1:
        raise SizeError(
            f"width(): the sizes {sorted(sizes)} do not match, so there is no one width."
        )
    return sizes.pop() if sizes else 1


def shape(arg: Any) -> tuple[int, ...]:
    """The shape of an array, or of nested sequences of them."""
    if isinstance(arg, ArrayBase):
        return arg._node.shape
    if not isinstance(arg, tuple | list):
        return ()
    inner = {shape(item) for item in arg}
    if len(inner) > 1:
        raise SizeError(f"shape(): the items have different shapes: {sorted(inner)}.")
    return (len(arg), *(inner.pop() if inner else ()))
