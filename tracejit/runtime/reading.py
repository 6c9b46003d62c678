"""Brings values to the host, and waits for a GPU. Either raises what its kernels have reported."""

from __future__ import annotations

from tracejit.ir.dtypes import HostArray
from tracejit.ir.graph import BUFFER, Node
from tracejit.runtime import faults, recorder
from tracejit.runtime.device import Device
from tracejit.runtime.evaluate import evaluate, lock


def read(device: Device, node: Node, start: int, count: int) -> HostArray:
    """Some of a node's elements. The result may share its memory, and must not be written to."""
    if node.op is not BUFFER:
        if recorder.is_recording():
            raise recorder.FreezeError(
                "A frozen function cannot read the values of an array, since a replay would keep "
                "those of the first call. Return the array, or choose by select() or if_stmt()."
            )
        evaluate(device, [node])
        if node.op is not BUFFER:
            raise recorder.TracingError(
                f"{recorder.thread.transformation or 'vmap'}(): this array stands for any argument "
                "of the function, and has no values. Return it, or choose by where() or select()."
            )
    if node.data.failure is not None:
        faults.refuse(device, faults.failure_of(node))
    if not device.gpu:
        # While the result holds the node, no other thread will update it in place.
        return device.read(node.data, node.dtype, start, count, node)
    with lock, faults.waiting(device):
        values = device.read(node.data, node.dtype, start, count)
    faults.refuse(device, faults.failure_of(node))
    return values


def wait(device: Device) -> None:
    if not device.gpu:  # Its launches have finished, and raised what they found.
        return
    with lock, faults.waiting(device):
        device.wait()
