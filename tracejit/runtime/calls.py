"""A step of a plan that a library carries out on the host, such as BLAS. It passes for a launch."""

from __future__ import annotations

from contextlib import nullcontext
from math import prod

import numpy as np

from tracejit.ir.graph import BUFFER, Node, Routine
from tracejit.runtime import faults
from tracejit.runtime.device import Device
from tracejit.runtime.walk import Frame


class Call:
    """A GPU's arrays are copied to the host and back."""

    def __init__(self, device: Device, inputs: list[int], output: int) -> None:
        self.device, self.inputs, self.outputs = device, inputs, [output]
        self.finished: list[int] = []
        self.donors: dict[int, int] = {}
        self.stale = self._is_replica = False
        self._routine: Routine

    def run(self, frame: Frame, nodes: list[Node]) -> None:
        device, node = self.device, nodes[self.outputs[0]]
        if not self._is_replica:
            self._routine = frame.routines.get(self.outputs[0]) or node.data
        inputs = [nodes[position] for position in self.inputs]
        with faults.waiting(device) if device.gpu else nullcontext():
            operands = [device.read(x.data, x.dtype, 0, prod(x.shape)) for x in inputs]
        for operand in inputs:
            faults.refuse(device, faults.failure_of(operand))
        size = prod(node.shape)
        if device.gpu:
            self._routine.run(result := np.empty(size, node.dtype.numpy), *operands)
            buffer = device.upload(result, node.dtype)
        else:
            buffer = device.allocate(size * node.dtype.size)
            self._routine.run(device.read(buffer, node.dtype, 0, size), *operands)
        node.data, node.op, node.operands = buffer, BUFFER, ()

    def replica(self, slots: dict[int, int]) -> Call:
        """One that does just what this last did, to the nodes in these other places."""
        twin = Call(self.device, [slots[x] for x in self.inputs], slots[self.outputs[0]])
        twin._is_replica, twin._routine = True, self._routine
        return twin

    def as_call(self, frame: Frame) -> None:
        """It needs its nodes."""
