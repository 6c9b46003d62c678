"""The public functions that evaluate arrays, control the devices, and ask for sizes and shapes.

Those that take arrays take pytrees of them. The work itself is in `runtime.evaluate`.
"""

from __future__ import annotations

import itertools
from math import prod
from typing import Any

from tracejit._ops.flat.arguments import shown
from tracejit._ops.flat.base import ArrayBase, FlatBase, Shaped, require_array, require_member
from tracejit._ops.flat.convert import constant_view, upload
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.scopes import depth_of, symbolic_scope
from tracejit._ops.flat.trees import PyTree, leaves, require_shallow
from tracejit.ir.dtypes import UINT32, UINT64
from tracejit.ir.graph import BUFFER, SCALARS, Node
from tracejit.runtime import evaluate, pending
from tracejit.runtime.context import thread
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.device import Device
from tracejit.runtime.recorder import is_recording, recordings
from tracejit.runtime.settings import JitBackend
from tracejit.runtime.targets import DEVICES, FORMS, listing, target_named


def _by_device(tree: PyTree) -> dict[Device, list[Node]]:
    """The nodes to evaluate, for each device. Literals need no memory, and are left out."""
    nodes: dict[Device, list[Node]] = {device: [] for device in pending.devices()}
    for array in leaves(tree):
        if array._node.op not in SCALARS:
            nodes.setdefault(array._family.device, []).append(array._node)
    return nodes


def eval(*args: PyTree) -> bool:
    """Computes the arrays in `args`, all scheduled arrays, and all pending scatters.

    Arrays of one size share a kernel. Returns whether there was anything to do.
    """
    if len(args) == 1:  # The usual case, quickly.
        array = args[0]
        if isinstance(array, FlatBase):
            node = array._node
            if node.operands:
                return evaluate.evaluate(array._family.device, [node])
            if node.op is BUFFER and not thread.pending and not recordings:
                return False
        elif isinstance(array, Shaped):
            return eval(array._stored())
    return any([evaluate.evaluate(device, nodes) for device, nodes in _by_device(args).items()])


def schedule(*args: PyTree) -> bool:
    """Makes the next evaluation compute the arrays in `args` too. Returns whether any needs it."""
    needed, scope = False, symbolic_scope()
    for device, nodes in _by_device(args).items():
        for node in nodes:
            if node.op is not BUFFER:
                if scope is not None and depth_of(node):
                    raise scope.construct.unreadable()
                pending.add_pending(device, itertools.repeat(node).__next__)
                needed = True
    return needed


def make_opaque(*args: PyTree) -> None:
    """Like `eval`, but literals go into memory too, so their values are never compiled in."""
    arrays = leaves(args)
    for array in arrays:
        if array._node.op in SCALARS and not is_recording():
            stored = upload(type(array), constant_view(array))._node
            stored.entry, array._node = array._node.entry, stored
    if any(array._node.op is not BUFFER for array in arrays):
        eval(arrays)


def has_backend(backend: JitBackend, /) -> bool:
    """Whether arrays of this back end can be evaluated here."""
    if not isinstance(backend, int):  # Or a name would seem to be that of a missing one.
        require_member("has_backend", JitBackend, backend)
    devices = DEVICES.values()
    return any(device.backend == backend and not device.obstacle() for device in devices)


def sync_thread() -> None:
    """Waits for the kernels that have been launched. On the CPU, `eval` has waited already."""
    if CUDA.journal is not None:
        evaluate.wait(CUDA)


def flush_thread() -> None:
    """Does nothing, since `eval` hands every kernel to its device at once."""


def flush_kernel_cache() -> None:
    """Drops the kernels that are in memory. Those on disk stay."""
    Device.forget_kernels()


def flush_malloc_cache() -> None:
    """Gives the memory of dead arrays back to the system."""
    for device in DEVICES.values():
        device.release_memory()
        device.wait()  # A GPU's memory goes back in the order of its work.


def kernel_source(*arrays: PyTree, target: str | None = None, form: str = "source") -> str:
    """The text of the kernels that `eval(*arrays)` would run, one after another. It runs nothing.

    `target` may be any machine, whatever the arrays' type: "avx512", "avx2", "sse4.2", "sse2" or
    "neon" for LLVM IR, or "sm_75" to "sm_121" for PTX. "llvm" and "cuda" are this machine's CPU
    and GPU, and the default is the one that the arrays belong to.

    `form` is "source" for that text, "ir" for tracejit's own, from which it is written, or
    "assembly" for what LLVM makes of it. Operations that were traced with `JitFlag.Debug` on have
    their source lines in the first two.
    """
    if not isinstance(target, str | None):
        raise OperandError(
            f"kernel_source(): the target is {shown(target)}. Pass a name, like 'llvm'."
        )
    if not isinstance(form, str) or form not in FORMS:
        raise OperandError(f"kernel_source(): the form is {shown(form)}. Use one of {list(FORMS)}.")
    chosen = None if target is None else target_named(target)
    texts: list[str] = []
    for device, nodes in _by_device(arrays).items():
        machine = chosen or target_named(device.backend.name.lower())
        if machine.gpu and form == "assembly":
            raise OperandError(
                f"kernel_source(): there is no assembly for {machine.name}, only for a CPU. Give "
                "the PTX of form='source' to NVIDIA's ptxas and nvdisasm."
            )
        with evaluate.lock:  # LLVM's options belong to the whole process.
            texts += [listing(x, form) for x in evaluate.kernels(device, nodes, machine)]
    return "\n".join(texts)


def width(*args: PyTree) -> int:
    """The size that the arrays in `args` broadcast to. Plain values count as 1.

    The size of a tensor is the number of its elements.
    """
    sizes = {prod(array.shape) for array in leaves(args, stored=False)} - {1}
    if len(sizes) > 1:
        raise SizeError(f"width(): the sizes {sorted(sizes)} are ragged, so there is no one width.")
    return sizes.pop() if sizes else 1


def opaque_width(arg: PyTree, /) -> Any:
    """`width` as an array of size 1, whose value is never compiled into a kernel."""
    arrays, size = leaves(arg) or [require_array("opaque_width", "the argument", arg)], width(arg)
    result = arrays[0]._family[UINT32 if size <= UINT32.highest else UINT64](size)
    make_opaque(result)
    return result


def shape(arg: PyTree) -> tuple[int, ...]:
    """The shape of an array, or of nested sequences of them."""
    if isinstance(arg, ArrayBase | Shaped):
        return arg.shape
    if not isinstance(arg, tuple | list):
        return ()
    try:
        inner = {shape(item) for item in arg}
    except RecursionError:
        require_shallow(arg, "shape")
        raise
    if len(inner) > 1:
        raise SizeError(f"shape(): the items are ragged, with the shapes: {sorted(inner)}.")
    return (len(arg), *(inner.pop() if inner else ()))
