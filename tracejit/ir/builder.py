"""Builds kernels, with constant folding, common subexpressions and loop-invariant code motion.

A pure value is folded if it can be, merged with an equal one that is in scope, and placed outside
every loop that it does not depend on. It never leaves a `when`, which often guards a rare path.
Python numbers take the type of the values beside them, and uniform values are splatted on demand.

Most methods of `Builder` append the instruction of the same name, which `kernel` describes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, INT32, INT64, UINT32, DType, HostArray, Number
from tracejit.ir.graph import Location
from tracejit.ir.kernel import POINTER, UNIFORM, VARYING, Kind, Operand, Role, Target, Value
from tracejit.ir.ops import Op
from tracejit.ir.simplify import remove_unused, simplify
from tracejit.ir.sizes import Size

T = TypeVar("T")


def _order(relaxed: bool) -> str | None:
    return "relaxed" if relaxed else None


class _Scope:
    """A block that is still being built."""

    def __init__(self, block: list[Value], floor: int) -> None:
        self.block = block
        self.floor = floor  # The depth that hoisting stops at.
        self.keys: list[Hashable] = []  # Entries of `Builder._known` that end with this scope.
        self.deferred: list[Callable[[], None]] = []


class Variable:
    """A value that can be assigned again, to carry it round a loop or out of a branch."""

    def __init__(self, declaration: Value) -> None:
        self._declaration = declaration

    def get(self) -> Value:
        home = self._declaration
        return home.builder.emit(k.READ, home.dtype, home.kind, home)

    def set(self, value: Operand) -> None:
        home = self._declaration
        home.builder.statement(k.WRITE, home, home.builder.coerce(value, home.dtype, home.kind))


class Builder:
    """Appends instructions to the innermost open block. Open a `stage` first, and `finish` last."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.line: Location | None = None  # The user's source line, recorded on each new value.
        self.lanes = target.lanes
        self.task = Value(self, k.TASK, INT64, UNIFORM).named("task")
        self.worker = Value(self, k.WORKER, INT64, UNIFORM).named("worker")
        self.warp = Value(self, k.WARP, INT32, UNIFORM).named("warp")
        self._lane = Value(self, k.LANE, INT32, VARYING).named("lane")
        self.shared_bytes = 0
        self._parameters: dict[k.Parameter, Value] = {}
        self._stages: list[k.Stage] = []
        self._scopes: list[_Scope] = []
        self._known: dict[Hashable, Any] = {}  # Leaves, pure values and results of `once`.

    def finish(self, workers: Size | int) -> k.Kernel:
        """The kernel, without its dead code. At most `workers` of its tasks may run at once."""
        for stage in self._stages:
            remove_unused(stage.body)
        parameters = sorted(
            self._parameters, key=lambda parameter: list(Role).index(parameter.role)
        )
        for position, parameter in enumerate(parameters):
            self._parameters[parameter].attribute = position
        return k.Kernel(self.target, parameters, self._stages, workers)

    # Leaves

    def _leaf(self, op: Op, dtype: DType, kind: Kind, data: bytes) -> Value:
        key = (op, dtype, kind, data)
        if key not in self._known:
            self._known[key] = Value(self, op, dtype, kind, (), data)
        return self._known[key]

    def constant(self, value: Number | bytes, dtype: DType, kind: Kind = UNIFORM) -> Value:
        data = value if isinstance(value, bytes) else dtype.encode(value)
        return self._leaf(k.CONSTANT, dtype, kind, data)

    def constant_array(self, values: HostArray, dtype: DType, kind: Kind = VARYING) -> Value:
        """A constant with one of `values` for each lane."""
        data = values.astype(dtype.numpy).tobytes()
        first = data[: dtype.size]
        return self.constant(first if data == first * len(values) else data, dtype, kind)

    def lane_numbers(self, dtype: DType = INT32) -> Value:
        if self.target.gpu:
            return self._lane.cast(dtype)
        return self.constant_array(np.arange(self.lanes), dtype)

    def table(self, name: str, values: Sequence[Number], dtype: DType) -> Value:
        """A pointer to read-only memory that holds `values`."""
        return self._leaf(k.TABLE, dtype, POINTER, b"".join(map(dtype.encode, values))).named(name)

    def parameter(self, name: str, dtype: DType, role: Role, source: Hashable) -> Value:
        """The kernel's parameter with these fields, which is added if it is new."""
        parameter = k.Parameter(name, dtype, role, source)
        if parameter not in self._parameters:
            kind = UNIFORM if role in (Role.SIZE, Role.SCALAR) else POINTER
            self._parameters[parameter] = Value(self, k.PARAMETER, dtype, kind).named(name)
        return self._parameters[parameter]

    def size(self, name: str, size: Size) -> Value:
        """An int64 parameter, whose value the host computes from the formula at each launch."""
        return self.parameter(name, INT64, Role.SIZE, size)

    def scratch(self, name: str, dtype: DType, count: Size | int) -> Value:
        """A pointer to `count` new, undefined elements, which last for the whole launch."""
        taken = sum(parameter.name.rstrip("0123456789") == name for parameter in self._parameters)
        return self.parameter(f"{name}{taken or ''}", dtype, Role.SCRATCH, count)

    def shared(self, name: str, dtype: DType, count: int) -> Value:
        """A pointer to a task's shared memory on a GPU. One name always gives the same memory."""
        key = (k.SHARED, name)
        if key not in self._known:
            self._known[key] = Value(self, k.SHARED, dtype, POINTER, (), count * dtype.size)
            self.shared_bytes += count * dtype.size
        return self._known[key].named(name)

    def private(self, name: str, dtype: DType, count: int) -> Value:
        """A pointer to memory that each of a GPU's lanes has for itself, one for each name."""
        memory = Value(self, k.PRIVATE, dtype, POINTER, (), count * dtype.size).named(name)
        return self._known.setdefault((k.PRIVATE, name), memory)

    # Placing instructions

    def emit(
        self, op: Op, dtype: DType, kind: Kind, *operands: Value, attribute: object = None
    ) -> Value:
        """Appends an instruction that is neither merged with another nor hoisted."""
        value = Value(self, op, dtype, kind, operands, attribute)
        value.depth = len(self._scopes) - 1
        self._scopes[-1].block.append(value)
        return value

    def statement(self, op: Op, *operands: Value, attribute: object = None) -> Value:
        """Appends an instruction that has no result."""
        return self.emit(op, BOOL, UNIFORM, *operands, attribute=attribute)

    @contextmanager
    def on_line(self, line: Location | None) -> Iterator[None]:
        """Attributes the values that are built inside to a line of the user's source."""
        outer, self.line = self.line, line or self.line
        yield
        self.line = outer

    def comment(self, text: str) -> None:
        self.statement(k.COMMENT, attribute=text)

    def _pure(
        self,
        op: Op,
        dtype: DType,
        kind: Kind,
        operands: tuple[Value, ...],
        attribute: Hashable = None,
    ) -> Value:
        """An equal value that is in scope, or else a new one in the outermost possible block."""
        key = (op, dtype, operands, attribute)
        value = self._known.get(key)
        if value is None:
            value = self._known[key] = Value(self, op, dtype, kind, operands, attribute)
            value.depth = max(self._scopes[-1].floor, *[operand.depth for operand in operands])
            scope = self._scopes[value.depth]
            scope.block.append(value)
            scope.keys.append(key)
        return value

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """The result of `build()`, cached under `key` until the current block ends."""
        if key not in self._known:
            self._known[key] = build()
            self._scopes[-1].keys.append(key)
        return self._known[key]

    def coerce(self, value: Operand, dtype: DType, kind: Kind = UNIFORM) -> Value:
        """Makes a Python number a constant of `dtype`, and splats a value if `kind` is varying."""
        if not isinstance(value, Value):
            return self.constant(value, dtype, kind)
        return self.splat(value) if kind is VARYING else value

    # Elementwise operations

    def apply(self, op: Op, *operands: Operand) -> Value:
        """An elementwise operation, whose operands have the type of the last `Value` among them."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
        values = tuple([self.coerce(operand, dtype) for operand in operands])
        return self.elementwise(op, BOOL if op.compares else dtype, values)

    def elementwise(self, op: Op, dtype: DType, operands: tuple[Value, ...]) -> Value:
        """Like `apply`, with a given result type. A subclass may expand operations here."""
        kind = UNIFORM
        for operand in operands:
            if operand.kind is VARYING:
                kind, operands = VARYING, tuple([self.splat(x) for x in operands])
                break
        simpler = simplify(op, dtype, operands)
        return self._pure(op, dtype, kind, operands) if simpler is None else simpler

    def approximate(self, op: Op, *operands: Value) -> Value:
        kind = VARYING if any(x.kind is VARYING for x in operands) else UNIFORM
        values = tuple([self.coerce(x, x.dtype, kind) for x in operands])
        return self._pure(k.APPROXIMATE, values[0].dtype, kind, values, op)

    def select(self, condition: Value, a: Operand, b: Operand) -> Value:
        """At least one of `a` and `b` must be a `Value`, to give the type."""
        return self.apply(ops.SELECT, condition, a, b)

    def cast(self, value: Value, dtype: DType) -> Value:
        return self.elementwise(ops.CAST, dtype, (value,))

    def bitcast(self, value: Value, dtype: DType) -> Value:
        return self.elementwise(ops.BITCAST, dtype, (value,))

    def minimum(self, a: Operand, b: Operand) -> Value:
        return self.apply(ops.MIN, a, b)

    def maximum(self, a: Operand, b: Operand) -> Value:
        return self.apply(ops.MAX, a, b)

    # Lanes

    def splat(self, value: Value) -> Value:
        if value.kind is VARYING:
            return value
        if value.op is k.CONSTANT:
            return self.constant(value.attribute, value.dtype, VARYING)
        return self._pure(k.SPLAT, value.dtype, VARYING, (value,))

    def extract(self, vector: Value, lane: Operand) -> Value:
        if vector.kind is UNIFORM:
            return vector
        if vector.op is k.SPLAT:
            return vector.operands[0]
        if vector.number is not None:
            return self.constant(vector.attribute, vector.dtype)
        return self._pure(k.EXTRACT, vector.dtype, UNIFORM, (vector, self.coerce(lane, UINT32)))

    def insert(self, vector: Value, lane: Value, value: Value) -> Value:
        return self._pure(k.INSERT, vector.dtype, VARYING, (vector, lane, value))

    def shuffle(self, a: Value, b: Operand, sources: Sequence[int]) -> Value:
        operands = (self.splat(a), self.coerce(b, a.dtype, VARYING))
        return self._pure(k.SHUFFLE, a.dtype, VARYING, operands, tuple(sources))

    def permute(self, vector: Value, sources: Value) -> Value:
        return self._pure(k.PERMUTE, vector.dtype, VARYING, (self.splat(vector), sources))

    def ballot(self, mask: Value) -> Value:
        if mask.number is not None:
            return self.constant(2**self.lanes - 1 if mask.number else 0, UINT32)
        return self._pure(k.BALLOT, UINT32, UNIFORM, (self.splat(mask),))

    def match(self, x: Value) -> Value:
        return self._pure(k.MATCH, UINT32, VARYING, (self.splat(x),))

    def fold_lanes(self, op: Op, x: Value) -> Value:
        return self._pure(k.FOLD_LANES, x.dtype, UNIFORM, (self.splat(x),), op)

    def any(self, mask: Value) -> Value:
        """A uniform boolean: whether any lane of `mask` is set."""
        return mask if mask.kind is UNIFORM else self.ballot(mask).ne(0)

    # Memory

    def offset(self, pointer: Value, index: Value) -> Value:
        return self._pure(k.OFFSET, pointer.dtype, POINTER, (pointer, index))

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        return self._pure(k.CHOOSE, a.dtype, POINTER, (condition, a, b))

    def retype(self, pointer: Value, dtype: DType) -> Value:
        if pointer.dtype is dtype:
            return pointer
        return self._pure(k.RETYPE, dtype, POINTER, (pointer,)).named(pointer.name)

    def load(self, pointer: Value, index: Operand, mask: Operand = True) -> Value:
        """One element, or one for each lane if the index varies."""
        index = self.coerce(index, INT64)
        mask = self.coerce(mask, BOOL)
        if index.kind is UNIFORM and mask.kind is UNIFORM:
            return self.emit(k.LOAD, pointer.dtype, UNIFORM, pointer, index, mask)
        return self.gather(pointer, index, mask)

    def gather(self, pointer: Value, index: Value, mask: Value, relaxed: bool = False) -> Value:
        operands = (pointer, self.splat(index), self.splat(mask))
        return self.emit(k.GATHER, pointer.dtype, VARYING, *operands, attribute=_order(relaxed))

    def load_packet(self, pointer: Value, start: Operand, mask: Operand = True) -> Value:
        """Consecutive elements from `start` on, one for each lane."""
        operands = (pointer, self.coerce(start, INT64), self.coerce(mask, BOOL, VARYING))
        return self.emit(k.LOAD, pointer.dtype, VARYING, *operands)

    def store(self, pointer: Value, index: Operand, value: Operand) -> None:
        operands = (self.constant(True, BOOL), self.coerce(value, pointer.dtype))
        self.statement(k.STORE, pointer, self.coerce(index, INT64), *operands)

    def store_packet(
        self, pointer: Value, start: Operand, value: Operand, mask: Operand = True
    ) -> None:
        operands = (self.coerce(mask, BOOL, VARYING), self.coerce(value, pointer.dtype, VARYING))
        self.statement(k.STORE, pointer, self.coerce(start, INT64), *operands)

    def scatter(
        self, pointer: Value, index: Value, value: Value, mask: Value, relaxed: bool = False
    ) -> None:
        operands = map(self.splat, (index, mask, value))
        self.statement(k.SCATTER, pointer, *operands, attribute=_order(relaxed))

    def load_rows(self, pointer: Value, index: Value, length: int) -> list[Value]:
        """Loads `length` consecutive elements at each lane's index, and gives the columns."""
        rows = self.emit(k.LOAD_ROWS, pointer.dtype, k.ROWS, pointer, index, attribute=length)
        rows.named(f"{pointer.name}.value")
        return [self._pure(k.COLUMN, rows.dtype, VARYING, (rows,), n) for n in range(length)]

    def store_rows(
        self, pointer: Value, index: Value, columns: Sequence[Value], mask: Operand = True
    ) -> None:
        operands = (index, self.coerce(mask, BOOL), *columns)
        self.statement(k.STORE_ROWS, pointer, *map(self.splat, operands))

    def lane_atomic(
        self, op: Op | None, pointer: Value, index: Value, mask: Value, value: Value
    ) -> Value:
        operands = (self.retype(pointer, value.dtype), *map(self.splat, (index, mask, value)))
        return self.emit(k.LANE_ATOMIC, value.dtype, VARYING, *operands, attribute=op)

    def lane_swap(
        self, pointer: Value, index: Value, mask: Value, expected: Value, value: Value
    ) -> Value:
        lanes = map(self.splat, (index, mask, expected, value))
        return self.emit(k.LANE_SWAP, pointer.dtype, VARYING, pointer, *lanes)

    def atomic(self, op: Op | None, pointer: Value, index: Value, value: Value) -> Value:
        return self.emit(k.ATOMIC, pointer.dtype, UNIFORM, pointer, index, value, attribute=op)

    def compare_swap(self, pointer: Value, index: Value, expected: Value, value: Value) -> Value:
        """Compares bits, whatever the type, and gives the bits that it found."""
        bits = pointer.dtype.unsigned
        operands = (pointer, index, expected.bitcast(bits), value.bitcast(bits))
        return self.emit(k.COMPARE_SWAP, bits, UNIFORM, *operands)

    # Structure

    def variable(self, name: str, initial: Value) -> Variable:
        return Variable(self.emit(k.VARIABLE, initial.dtype, initial.kind, initial).named(name))

    def deferred(self, key: Hashable, finish: Callable[[list[T]], None]) -> list[T]:
        """A list of postponed work, one for each `key` in the current block.

        `finish` is called with the list whenever control may leave the block, and must empty it.
        """
        scope = self._scopes[-1]

        def start() -> list[T]:
            scope.deferred.append(partial(finish, items := list[T]()))
            return items

        return self.once((key, scope), start)

    def _run_deferred(self) -> None:
        for finish in self._scopes[-1].deferred:
            finish()

    @contextmanager
    def _scope(self, block: list[Value], hoists: bool) -> Iterator[None]:
        floor = self._scopes[-1].floor if hoists else len(self._scopes)
        self._scopes.append(_Scope(block, floor))
        yield
        self._run_deferred()
        for key in self._scopes.pop().keys:
            del self._known[key]

    @contextmanager
    def stage(self, name: str, tasks: Size | int) -> Iterator[None]:
        self._stages.append(k.Stage(name, tasks))
        with self._scope(self._stages[-1].body, hoists=False):
            yield

    @contextmanager
    def when(self, condition: Value, name: str, rare: bool = False) -> Iterator[list[Value]]:
        """An `if` with no `else`, on a uniform condition. Yields its block, for `within`."""
        if condition.number:
            yield self._scopes[-1].block
            return
        block: list[Value] = []
        with self._scope(block, hoists=False):
            yield block
        if condition.number is None:
            branch = self.statement(k.IF, condition, attribute="rare" if rare else None)
            branch.named(name).blocks = (block, [])

    def within(self, block: list[Value]) -> AbstractContextManager[None]:
        """Reopens an earlier block. The new statements may only use values that it can see."""
        return self._scope(block, hoists=False)

    def branch(
        self,
        condition: Value,
        name: str,
        then: Callable[[], object],
        otherwise: Callable[[], object],
        rare: bool = False,
    ) -> None:
        """An `if` on a uniform condition, whose arms the two functions build."""
        if condition.number is not None:
            (then if condition.number else otherwise)()
            return
        blocks: tuple[list[Value], ...] = ([], [])
        for block, build in zip(blocks, (then, otherwise), strict=True):
            with self._scope(block, hoists=False):
                build()
        branch = self.statement(k.IF, condition, attribute="rare" if rare else None)
        branch.named(name).blocks = blocks

    def rarely(
        self, name: str, mask: Value, usual: Sequence[Value], rare: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """`rare()` where `mask` is set and `usual` elsewhere. Most packets skip `rare`."""
        if mask.number is not None:
            return list(rare() if mask.number else usual)
        results = [self.variable(name, self.coerce(x, x.dtype, mask.kind)) for x in usual]
        with self.when(self.any(mask), name, rare=True):
            for result, old, new in zip(results, usual, rare(), strict=True):
                result.set(self.select(mask, new, old))
        return [result.get() for result in results]

    @contextmanager
    def loop(self, name: str) -> Iterator[None]:
        """Repeats its body, which must call `loop_while` exactly once."""
        block: list[Value] = []
        with self._scope(block, hoists=True):
            yield
        self.statement(k.LOOP).named(name).blocks = (block,)

    def loop_while(self, condition: Value) -> None:
        """Leaves the innermost loop here unless the uniform `condition` holds."""
        self._run_deferred()
        self.statement(k.WHILE, condition)

    @contextmanager
    def range(self, name: str, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Counts like Python's `range`. A step that is a `Value` must be positive."""
        counter = self.variable(name, self.coerce(start, INT64))
        with self.loop(name):
            current = counter.get()
            falling = not isinstance(step, Value) and step < 0
            self.loop_while(current > stop if falling else current < stop)
            yield current
            counter.set((current + step).named(f"{name}.next"))
