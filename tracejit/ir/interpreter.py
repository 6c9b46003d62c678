"""Runs kernels in NumPy, slowly: the reference that back ends are tested against.

Unlike hardware, it refuses any access outside an array. Tasks run in order, and are assigned to
workers round robin. The warps of a task take turns between barriers.

Every value is a one-dimensional array, of length 1 if it is uniform.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir import kernel as k
from tracejit.ir.dtypes import HostArray
from tracejit.ir.kernel import POINTER, VARYING, Kernel, Target, Value
from tracejit.ir.ops import Op


class _Pointer(NamedTuple):
    memory: HostArray
    offset: int


def interpret(
    kernel: Kernel, arguments: Sequence[HostArray], tasks: Sequence[int], workers: int
) -> None:
    """Runs a kernel, given an array for each parameter and a number of tasks for each stage."""
    for stage, count in zip(kernel.stages, tasks, strict=True):
        for task in range(count):
            shared: dict[Value, HostArray] = {}
            runs = []
            for warp in range(kernel.target.warps):
                identity = {k.TASK: task, k.WORKER: task % workers, k.WARP: warp}
                runs.append(_Packet(kernel.target, arguments, identity, shared).run(stage.body))
            for barriers in zip_longest(*runs):
                if len(set(barriers)) > 1:
                    raise RuntimeError("The warps of a task do not meet at the same barrier.")


class _Packet:
    """Runs one task, or one warp of it. The instruction `name` is the method `_name`."""

    def __init__(
        self,
        target: Target,
        arguments: Sequence[HostArray],
        identity: dict[Op, int],
        shared: dict[Value, HostArray],
    ) -> None:
        self._lanes, self._is_gpu = target.lanes, target.gpu
        self._arguments = arguments
        self._identity = identity
        self._shared = shared
        self._values: dict[Value, Any] = {}

    def run(self, block: list[Value]) -> Generator[Value, None, bool]:
        """Yields at each barrier. Returns False if a `WHILE` left the block."""
        for value in block:
            op, operands = value.op, [self._get(operand) for operand in value.operands]
            if op.reference is not None:
                self._values[value] = op.evaluate(operands, value.dtype)
            elif op is k.WHILE:
                if not operands[0][0]:
                    return False
            elif op is k.LOOP:
                while (yield from self.run(value.blocks[0])):
                    pass
            elif op is k.IF:
                yield from self.run(value.blocks[0 if operands[0][0] else 1])
            elif op is k.BARRIER:
                yield value
            elif op is k.WRITE:
                self._values[value.operands[0]] = operands[1]
            elif op in (k.VARIABLE, k.READ):
                self._values[value] = operands[0]
            elif op is k.SLEEP:
                raise RuntimeError("A task waits for one that has not run yet.")
            elif op not in (k.COMMENT, k.PREFETCH, k.WARP_BARRIER):
                self._values[value] = getattr(self, "_" + op.name)(value, *operands)
        return True

    def _get(self, value: Value) -> Any:
        """The result of an instruction that has run, or the value of a leaf."""
        if value not in self._values:
            if value.op is k.PARAMETER:
                array = self._arguments[value.attribute]
            elif value.op in self._identity:
                array = np.array([self._identity[value.op]], value.dtype.numpy)
            elif value.op is k.LANE:
                array = np.arange(self._lanes, dtype=np.int32)
            elif value.op is k.PRIVATE:
                array = np.full(value.attribute * self._lanes, 0xA5, np.uint8)
                array = array.view(value.dtype.numpy)
            elif value.op is k.SHARED:
                fresh = np.full(value.attribute, 0xA5, np.uint8).view(value.dtype.numpy)
                array = self._shared.setdefault(value, fresh)
            else:
                array = np.frombuffer(value.attribute, value.dtype.numpy)
            if value.kind is VARYING:
                array = np.broadcast_to(array, self._lanes)
            self._values[value] = _Pointer(array, 0) if value.kind is POINTER else array
        return self._values[value]

    def _approximate(self, value: Value, *operands: HostArray) -> HostArray:
        return value.attribute.evaluate(operands, value.dtype)

    def _splat(self, value: Value, x: HostArray) -> HostArray:
        return np.broadcast_to(x, self._lanes)

    def _extract(self, value: Value, vector: HostArray, lane: HostArray) -> HostArray:
        return vector[lane]

    def _permute(self, value: Value, vector: HostArray, sources: HostArray) -> HostArray:
        return vector[sources % self._lanes]

    def _insert(self, value: Value, vector: HostArray, lane: HostArray, x: HostArray) -> HostArray:
        return np.where(np.arange(self._lanes) == lane, x, vector)

    def _shuffle(self, value: Value, a: HostArray, b: HostArray) -> HostArray:
        return np.concatenate([a, b])[list(value.attribute)]

    def _ballot(self, value: Value, mask: HostArray) -> HostArray:
        return np.array([sum(1 << int(lane) for lane in np.flatnonzero(mask))], np.uint32)

    def _match(self, value: Value, x: HostArray) -> HostArray:
        return np.concatenate([self._ballot(value, x == own) for own in x])

    def _fold_lanes(self, value: Value, x: HostArray) -> HostArray:
        while len(x) > 1:
            x = value.attribute.evaluate(np.split(x, 2), value.dtype)
        return x

    def _retype(self, value: Value, pointer: _Pointer) -> _Pointer:
        start = pointer.offset * pointer.memory.itemsize // value.dtype.size
        return _Pointer(pointer.memory.view(value.dtype.numpy), start)

    def _choose(self, value: Value, condition: HostArray, a: _Pointer, b: _Pointer) -> _Pointer:
        return a if condition[0] else b

    def _offset(self, value: Value, pointer: _Pointer, index: HostArray) -> _Pointer:
        return _Pointer(pointer.memory, pointer.offset + int(index[0]))

    def _places(self, pointer: _Pointer, index: HostArray, mask: HostArray) -> HostArray:
        places = index[mask].astype(np.int64) + pointer.offset
        if len(places) and not 0 <= places.min() <= places.max() < len(pointer.memory):
            raise IndexError(f"A kernel touched {places} in {len(pointer.memory)} elements.")
        return places

    def _by_owner(self, access: Value, index: HostArray) -> HostArray:
        """The index into the underlying array, in which the lanes' `PRIVATE` memory interleaves."""
        is_private = access.operands[0].op is k.PRIVATE
        return index * self._lanes + np.arange(self._lanes) if is_private else index

    def _poll(self, value: Value, worker: HostArray) -> HostArray:
        return np.ones(1, bool)

    def _gather(self, value: Value, at: _Pointer, index: HostArray, mask: HostArray) -> HostArray:
        index = self._by_owner(value, index)
        result = np.zeros(len(mask), at.memory.dtype)
        result[mask] = at.memory[self._places(at, index, mask)]
        return result

    def _scatter(
        self, value: Value, at: _Pointer, index: HostArray, mask: HostArray, x: HostArray
    ) -> None:
        index = self._by_owner(value, index)
        at.memory[self._places(at, index, mask)] = x[mask].view(at.memory.dtype)

    def _load(self, value: Value, at: _Pointer, start: HostArray, mask: HostArray) -> HostArray:
        return self._gather(value, at, start + np.arange(len(mask)), mask)

    def _store(
        self, value: Value, at: _Pointer, start: HostArray, mask: HostArray, x: HostArray
    ) -> None:
        self._scatter(value, at, start + np.arange(len(mask)), mask, x)

    def _release(self, value: Value, at: _Pointer, start: HostArray, x: HostArray) -> None:
        self._store(value, at, start, np.ones(len(x), bool), x)

    def _stream(self, value: Value, at: _Pointer, start: HostArray, x: HostArray) -> None:
        if (at.offset + int(start[0])) % self._lanes:
            raise IndexError("A kernel streamed a packet that is not aligned.")
        self._release(value, at, start, x)

    def _compress_store(
        self, value: Value, at: _Pointer, start: HostArray, mask: HostArray, x: HostArray
    ) -> None:
        self._release(value, at, start, np.concatenate([x[mask], x[~mask]]))

    def _columns(self, at: _Pointer, index: HostArray, length: int) -> HostArray:
        """The indices of each lane's row."""
        is_bad = np.any((at.offset + index) % length) or length * at.memory.itemsize > k.ROW_BYTES
        if self._is_gpu and is_bad:
            raise IndexError("A kernel moved a row that is too long, or is not aligned.")
        indices = index[:, None] + np.arange(length)
        return self._places(at, indices.ravel(), np.ones(indices.size, bool)).reshape(indices.shape)

    def _load_rows(self, value: Value, at: _Pointer, index: HostArray) -> HostArray:
        return at.memory[self._columns(at, index, value.attribute)]

    def _column(self, value: Value, rows: HostArray) -> HostArray:
        return rows[:, value.attribute]

    def _store_rows(
        self, value: Value, at: _Pointer, index: HostArray, mask: HostArray, *columns: HostArray
    ) -> None:
        at.memory[self._columns(at, index[mask], len(columns))] = np.stack(columns, 1)[mask]

    def _add_rows(
        self, value: Value, at: _Pointer, index: HostArray, mask: HostArray, *columns: HostArray
    ) -> None:
        with np.errstate(all="ignore"):
            places = self._columns(at, index[mask], len(columns))
            np.add.at(at.memory, places, np.stack(columns, 1)[mask])

    def _by_lane(
        self,
        uniform: Callable[..., HostArray],
        value: Value,
        at: _Pointer,
        mask: HostArray,
        *operands: HostArray,
    ) -> HostArray:
        """Runs a uniform atomic for each lane of `mask` in turn, and gives the old values."""
        found = np.zeros(self._lanes, value.dtype.numpy)
        for lane in np.flatnonzero(mask):
            found[lane] = uniform(value, at, *(x[lane : lane + 1] for x in operands))[0]
        return found

    def _lane_atomic(
        self, value: Value, at: _Pointer, index: HostArray, mask: HostArray, x: HostArray
    ) -> HostArray:
        return self._by_lane(self._atomic, value, at, mask, index, x)

    def _lane_swap(
        self, value: Value, at: _Pointer, index: HostArray, mask: HostArray, *operands: HostArray
    ) -> HostArray:
        return self._by_lane(self._compare_swap, value, at, mask, index, *operands)

    def _acquire(self, value: Value, at: _Pointer, index: HostArray) -> HostArray:
        return self._gather(value, at, index, np.ones(1, bool))

    def _atomic(self, value: Value, at: _Pointer, index: HostArray, x: HostArray) -> HostArray:
        old = self._acquire(value, at, index)
        op = value.attribute
        self._release(value, at, index, x if op is None else op.evaluate([old, x], value.dtype))
        return old

    def _compare_swap(
        self, value: Value, at: _Pointer, index: HostArray, expected: HostArray, x: HostArray
    ) -> HostArray:
        old = self._acquire(value, at, index).view(x.dtype)
        self._store(value, at, index, old == expected, x)
        return old
