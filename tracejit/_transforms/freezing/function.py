"""`FrozenFunction`, which finds the recording for each call, or makes a new one.

In general a call takes a `Snapshot`, and looks up its key. Once one call keeps repeating,
`guard_for` generates straight-line Python that tests the same state with no key to build, much as
TorchDynamo's guards do. A call that fails this guard takes the general way.
Start at `FrozenFunction.__call__`.
"""

from __future__ import annotations

import functools
import pkgutil
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from tracejit._ops.flat import evaluation, scopes
from tracejit._ops.flat.base import FlatBase, describe
from tracejit._ops.flat.convert import constant_view, upload
from tracejit._ops.writing import WORTH_WRITING, Writer
from tracejit._transforms.capture.calls import Inputs, Overtaken, are_readable
from tracejit._transforms.freezing.recording import Recording
from tracejit._transforms.reflection.accessors import MISSING, Chosen
from tracejit._transforms.reflection.policy import IDENTITY, WalkPolicy
from tracejit._transforms.reflection.snapshot import Reading, Snapshot, is_atom
from tracejit.ir.graph import ARGUMENT, BUFFER, MEMORY, SCALARS
from tracejit.runtime.context import NOTHING, GradMode, JitFlag, thread
from tracejit.runtime.evaluate import lock
from tracejit.runtime.lines import user_location
from tracejit.runtime.recorder import Unrecordable
from tracejit.runtime.settings import OBSERVING
from tracejit.runtime.symints import SymInt

_FREEZING = int(JitFlag.KernelFreezing)
_DECIDING = _FREEZING | int(JitFlag.FreezingScope | JitFlag.SymbolicScope | JitFlag.CheckNaN)
_KEYWORDS = object()  # Marks roots that have keywords or a state, since no argument is this.
# What a function keeps, unless it is given a limit.
_MOST_RECORDINGS = 256
_MOST_BYTES = 2**28  # Of the data that they have taken from the host.

# Takes a call's roots, without the function. Gives `Snapshot.objects` and the input arrays, or None
# if the call differs from the one that the guard was written for.
Guard = Callable[[tuple[object, ...]], tuple[list[object], list[FlatBase]] | None]


class _GuardWriter(Writer):
    """Writes a guard's source. The value at position n of the snapshot is called `vn`."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return None")

    def unpack(self, start: int, count: int, source: str) -> None:
        """Assigns `count` values from the expression `source`, and tests each one."""
        positions = range(start, start + count)
        self.lines.append(f"({''.join(f'v{n}, ' for n in positions)}) = {source}")
        for position in positions:
            self._check(position)

    def _check(self, position: int) -> None:
        name, value = f"v{position}", self._snapshot.found[position]
        first = self._snapshot.positions.get(id(value), position)
        same_type = f"type({name}) is {self.constant(type(value))}"
        if is_atom(value) or type(value) is SymInt:
            self.require(same_type, f"{name} == {self.constant(value)}")
        else:
            self.require(same_type if first == position else f"{name} is v{first}")

    def repeat(self, reading: Reading) -> None:
        """Reads the same accessor again, and tests that its state is the same."""
        holder, accessor, (token, values), position, start, is_fixed = reading
        name = self.constant(holder) if is_fixed else f"v{position}"
        if accessor is IDENTITY:
            self.require(f"{name} is {self.constant(holder)}")
        elif isinstance(accessor, Chosen):
            absent = self.constant(MISSING)
            items = "".join(f"{name}.get({self.constant(key)}, {absent}), " for key in token)
            self.unpack(start, len(values), f"({items})")
        elif type(holder) is FunctionType and accessor.has_names and not values:
            self.require(f"not {name}.__dict__")
        elif position == 0 and type(holder) is FunctionType and _has_only_cells(reading):
            defaults = "not v0.__defaults__", "not v0.__kwdefaults__"
            self.require(f"v0.__code__ is {self.constant(holder.__code__)}", *defaults)
            self.unpack(start, len(values), self.constant(values))
        else:
            self.lines.append(f"token, values = {self.constant(accessor.read)}({name})")
            self.require(f"token == {self.constant(token)}", f"len(values) == {len(values)}")
            self.unpack(start, len(values), "values")

    def differ(self, names: list[str]) -> None:
        """Tests that these variables hold distinct objects."""
        if len(names) > 1:
            self.require(f"len({{{', '.join(f'id({x})' for x in names)}}}) == {len(names)}")


def _has_only_cells(reading: Reading) -> bool:
    """Whether a function's reading has only its cells, which never change, and no defaults."""
    cells, values = reading.holder.__closure__ or (), reading.state[1]
    return len(cells) == len(values) and all(
        value is None or value is cell for cell, value in zip(cells, values, strict=True)
    )


def guard_for(count: int, snapshot: Snapshot, inputs: Inputs, opaque: set[int]) -> Guard:
    """A guard for calls like that of `snapshot`, which has `count` roots.

    `opaque` has the inputs whose values are free. If any input is tracked, the guard leaves all the
    arrays for its caller to test.
    """
    writer = _GuardWriter(snapshot)
    writer.require(f"len(roots) == {count - 1}")
    writer.lines.append(f"v0 = {writer.constant(snapshot.found[0])}")
    writer.unpack(1, count - 1, "roots")
    for reading in snapshot.readings:
        writer.repeat(reading)
    names = {key: f"v{position}" for key, position in snapshot.positions.items()}
    fixed = {id(x.holder) for x in snapshot.readings if x.accessor is IDENTITY}
    writer.differ([name for key, name in names.items() if key not in fixed])
    objects, arrays = ", ".join(names.values()), list[str]()
    if inputs.entries:
        found = ", ".join(names[id(array)] for array in snapshot.arrays)
        writer.lines.append(f"return [{objects}], [{found}]")
        return writer.function("roots")
    for array, place in zip(snapshot.arrays, inputs.places, strict=True):
        name, node = names[id(array)], array._node
        if place < len(arrays):
            writer.require(f"{name}._node is n{place}")
            continue
        arrays.append(name)
        writer.lines.append(f"n{place} = {name}._node")
        same = [f"n{place}.op is {writer.constant(node.op)}", f"n{place}.entry is None"]
        same.append(f"n{place}.shape == {writer.constant(node.shape)}")
        data = ".failure is None" if place in opaque else f" == {writer.constant(node.data)}"
        writer.require(*same, f"n{place}.data{data}")
    writer.differ([f"n{place}" for place in range(len(arrays))])
    writer.lines.append(f"return [{objects}], [{', '.join(arrays)}]")
    return writer.function("roots")


@dataclass(slots=True)
class _Shortcut:
    """The guard for the call that keeps repeating, and what to run if it passes."""

    flags: int
    grad_mode: GradMode
    guard: Guard
    recording: Recording
    sizes: tuple[int, ...]
    key: tuple[Hashable, ...]
    relations: Sequence[object] | None  # `Inputs.relations`, unless the guard tests the arrays.
    was_taken: bool = False


class _Bucket:
    """The recordings for one key. They differ at most in their sizes and their literals."""

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.opaque: set[int] = set()  # The inputs that are not always the same literal.
        self.is_recordable = True
        self.has_fixed_sizes = False  # It is recorded with plain integers, once for each size.


class FrozenFunction:
    """What `freeze` returns. With `enabled` off, a call goes straight to the function `f`."""

    def __init__(
        self,
        f: Callable[..., Any],
        state_fn: Callable[..., object] | None,
        limit: int | None,
        warn_after: int,
        auto_opaque: bool,
        enabled: bool,
    ) -> None:
        functools.update_wrapper(self, f)
        self.f, self.enabled = f, enabled
        self._state_fn, self._limit, self._warn_after = state_fn, limit, warn_after
        self._auto_opaque = auto_opaque
        self._policy = WalkPolicy(f, is_keyed=True)
        self._policy.is_sealed = True  # Several threads may make the first call.
        self._warned_of: set[str] = set()
        self.clear()

    def clear(self) -> None:
        """Forgets all recordings, and counts from zero again."""
        self._buckets: dict[tuple[Hashable, ...], _Bucket] = {}  # Least recently used first.
        self.n_recordings = self._repeats = 0
        self._last: tuple[Recording, tuple[int, ...]] | None = None
        self._shortcut: _Shortcut | None = None

    @property
    def n_cached_recordings(self) -> int:
        return sum(len(bucket.recordings) for bucket in list(self._buckets.values()))

    def __get__(self, instance: object, owner: type | None = None) -> FrozenFunction | MethodType:
        return self if instance is None else MethodType(self, instance)

    def _options(self) -> tuple[int | None, int, bool, bool]:
        return (self._limit, self._warn_after, self._auto_opaque, self.enabled)

    def __reduce__(self) -> tuple[Callable[..., FrozenFunction], tuple[object, ...]]:
        """Recordings never travel: they hold this process's memory and machine code."""
        module, name = (getattr(self.f, x, "") for x in ("__module__", "__qualname__"))
        if module != "__main__" and _is_named(self, f"{module}:{name}"):
            return _imported, (f"{module}:{name}", self.enabled)  # `f` has lost its name to us.
        return FrozenFunction, (self.f, self._state_fn, *self._options())

    def _state(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """What `state_fn` gives for a call."""
        return None if self._state_fn is None else self._state_fn(*args, **kwargs)

    def _inside(self, outer: Callable[..., object]) -> FrozenFunction:
        """`outer(f, ...)`, frozen with the same options. Pass it the `_state` as an argument."""
        function = functools.update_wrapper(functools.partial(outer, self.f), self.f, updated=())
        return FrozenFunction(function, None, *self._options())

    def _snapshot_children(self) -> tuple[object, ...]:
        """What a `Snapshot` walks in its place: when nested, it is traced like any function."""
        return (self.f, self._state_fn)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Replays the call's recording, after making one if need be. A hot path."""
        flags, shortcut = thread.flags, self._shortcut
        is_inside = scopes.opened and thread.scope is not None
        if flags & _DECIDING != _FREEZING or not self.enabled or is_inside:
            return self.f(*args, **kwargs)
        roots = args
        if kwargs or self._state_fn is not None:
            roots = (_KEYWORDS, tuple(kwargs), *kwargs.values(), self._state(args, kwargs), *args)
        if (
            shortcut is not None
            and flags == shortcut.flags
            and thread.grad_mode is shortcut.grad_mode
        ):
            with lock:  # No other thread may change the arrays between the test and the launch.
                found, recording, entries = shortcut.guard(roots), shortcut.recording, None
                if found is not None and shortcut.relations is None:
                    shortcut.was_taken = True
                    return recording.run(found[0], found[1], shortcut.sizes, ())
                if found is not None and (inputs := _like_inputs(shortcut, found[1])) is not None:
                    shortcut.was_taken, entries = True, list(inputs.entries)
                    result = recording.run(found[0], inputs.arrays, shortcut.sizes, entries)
            if entries is not None:
                recording.resume(entries)
                return result
        return self._look_up([self.f, *roots], args, kwargs)

    def _look_up(
        self, roots: list[object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Handles a call by its key: replays it, records it first, or runs it unfrozen.

        The user's code never runs under the lock, since it may wait for another thread.
        """
        call = functools.partial(self.f, *args, **kwargs)
        if self._limit == 0:
            return call()
        snapshot, entries = Snapshot(self._policy, roots), None
        self._policy = snapshot.policy
        for may_record in (True, False):
            with lock:
                if not are_readable(snapshot.arrays):  # It may not use those, or else it raises.
                    break
                inputs = Inputs(snapshot.arrays)
                while taken := list(filter(scopes.is_taken, inputs.arrays)):
                    scopes.await_release(taken[0])
                    inputs = Inputs(snapshot.arrays)
                key = _key_of(snapshot, inputs, len(roots))
                bucket = self._bucket(key)
                recording = _matching(bucket, inputs)
                if recording is not None and _materialise(recording, inputs):
                    self._note_repeat(key, snapshot, inputs, recording, len(roots))
                    sizes, entries = tuple(inputs.sizes), list(inputs.entries)
                    result = recording.run(snapshot.objects, inputs.arrays, sizes, entries)
                    break
                is_new = may_record and recording is None and bucket.is_recordable
                recording = self._begin(bucket, inputs) if is_new else None
            if recording is None or not self._record(bucket, recording, call, snapshot, inputs):
                return call()
        if entries is None or recording is None:
            return call()
        recording.resume(entries)
        return result

    def _bucket(self, key: tuple[Hashable, ...]) -> _Bucket:
        """The bucket for a key, made if missing, and marked as the most recently used."""
        buckets, shortcut = self._buckets, self._shortcut
        if shortcut is not None and shortcut.was_taken and shortcut.key in buckets:
            buckets[shortcut.key], shortcut.was_taken = buckets.pop(shortcut.key), False
        if (bucket := buckets.pop(key, None)) is None:
            bucket = _Bucket()
            unused = [x for x, other in buckets.items() if not other.recordings]
            for old in unused[:-_MOST_RECORDINGS]:
                del buckets[old]
        buckets[key] = bucket
        return bucket

    def _note_repeat(
        self,
        key: tuple[Hashable, ...],
        snapshot: Snapshot,
        inputs: Inputs,
        recording: Recording,
        count: int,
    ) -> None:
        """Counts equal calls in a row, and writes a guard once there are enough."""
        sizes = tuple(inputs.sizes)
        self._repeats = self._repeats + 1 if self._last == (recording, sizes) else 0
        self._last = (recording, sizes)
        if self._repeats == WORTH_WRITING:
            guard = guard_for(count, snapshot, inputs, recording.opaque)
            relations = inputs.relations if inputs.entries else None
            setting = thread.flags, thread.grad_mode
            self._shortcut = _Shortcut(*setting, guard, recording, sizes, key, relations)

    def _begin(self, bucket: _Bucket, inputs: Inputs) -> Recording:
        """A new recording, in which any literal that has been seen to change is an input."""
        self._shortcut = None
        evaluation.eval(inputs.arrays)
        nodes = [array._node for array in inputs.arrays]
        literals = SCALARS - {ARGUMENT} if self._auto_opaque else ()
        bucket.opaque.update(n for n, x in enumerate(nodes) if x.op not in literals)
        for recording in bucket.recordings:
            bucket.opaque.update(_changed_literals(recording, inputs))
        bucket.recordings[:] = [x for x in bucket.recordings if x.opaque == bucket.opaque]
        return Recording(inputs, set(bucket.opaque), bucket.has_fixed_sizes)

    def _record(
        self,
        bucket: _Bucket,
        recording: Recording,
        call: Callable[[], object],
        snapshot: Snapshot,
        inputs: Inputs,
    ) -> bool:
        """Traces the call and keeps the recording. False if the call must run unfrozen."""
        try:
            recording.trace(call, snapshot, inputs)
        except Overtaken:
            return False
        except TypeError:
            # C code, such as `json`, may refuse a symbolic int. Any other error is raised again.
            if bucket.has_fixed_sizes or not inputs.sizes:
                raise
            bucket.has_fixed_sizes = True
            return False
        except Unrecordable as reason:
            bucket.is_recordable = False
            self._explain(str(reason))
            return False
        with lock:
            bucket.recordings.append(recording)
            self.n_recordings += 1
            self._evict(recording)
        if self.n_recordings == self._warn_after + 1:
            self._warn(
                f"has been recorded {self.n_recordings} times. Some Python value, structure or "
                f"size that it depends on keeps changing{self._what_changed()}. "
                "Pass numbers as arrays."
            )
        return True

    def _evict(self, newest: Recording) -> None:
        kept = [(key, x) for key, bucket in self._buckets.items() for x in bucket.recordings]
        count, held = len(kept), sum(x.held_bytes for _, x in kept)
        for key, oldest in kept:
            if self._limit is None:
                fits = count <= _MOST_RECORDINGS and held <= _MOST_BYTES
            else:
                fits = count <= self._limit or self._limit < 0
            if not fits and oldest is not newest:
                count, held = count - 1, held - oldest.held_bytes
                self._buckets[key].recordings.remove(oldest)
                if not self._buckets[key].recordings:
                    del self._buckets[key]

    def _explain(self, reason: str) -> None:
        if reason not in self._warned_of:
            self._warned_of.add(reason)
            self._warn(
                f"cannot be recorded, because of {reason}. It runs as if it were not frozen."
            )

    def _what_changed(self) -> str:
        """The first difference between the last two keys, as a phrase for the warning."""
        keys = list(self._buckets)[-2:]
        pairs = [(a, b) for a, b in zip(keys[0], keys[-1], strict=False) if a != b]
        return f", as from {pairs[0][0]!r} to {pairs[0][1]!r}"[:200] if pairs else ""

    def _warn(self, text: str) -> None:
        name = getattr(self.f, "__qualname__", describe(self.f))
        warnings.warn_explicit(f"freeze(): {name} {text}", RuntimeWarning, *user_location())


def _key_of(snapshot: Snapshot, inputs: Inputs, count: int) -> tuple[Hashable, ...]:
    grad_mode = thread.grad_mode
    setting = thread.flags & ~OBSERVING, grad_mode is NOTHING, grad_mode.by_default
    return count, *setting, *snapshot.key, *inputs.relations


def _like_inputs(shortcut: _Shortcut, arrays: list[FlatBase]) -> Inputs | None:
    """The call's `Inputs`, if they match those that the shortcut was written for, else None."""
    if not are_readable(arrays):
        return None
    inputs, recording = Inputs(arrays), shortcut.recording
    is_alike = inputs.relations == shortcut.relations and tuple(inputs.sizes) == shortcut.sizes
    is_alike = is_alike and not _changed_literals(recording, inputs)
    return inputs if is_alike and _materialise(recording, inputs) else None


def _is_named(function: FrozenFunction, name: str) -> bool:
    try:
        return pkgutil.resolve_name(name) is function
    except (ValueError, ImportError, AttributeError):
        return False


def _imported(name: str, enabled: bool) -> FrozenFunction:
    found = pkgutil.resolve_name(name)
    twin = FrozenFunction(found.f, found._state_fn, *found._options())
    twin.enabled = enabled
    return twin


def _changed_literals(recording: Recording, inputs: Inputs) -> list[int]:
    """The inputs that the recording took as literals, and that now have other values."""
    return [
        place
        for place, op, data in recording.literals
        if (node := inputs.arrays[place]._node).op is not op or node.data != data
    ]


def _matching(bucket: _Bucket, inputs: Inputs) -> Recording | None:
    for recording in bucket.recordings:
        if not (recording.literals and _changed_literals(recording, inputs)) and recording.allows(
            inputs
        ):
            return recording
    return None


def _materialise(recording: Recording, inputs: Inputs) -> bool:
    """Puts the inputs in memory. False if one cannot be read: the function then runs unfrozen."""
    arrays = inputs.arrays
    for place in recording.opaque:
        node = arrays[place]._node
        if node.op in SCALARS:
            buffer = upload(type(arrays[place]), constant_view(arrays[place]))._node.data
            node.op, node.data = BUFFER, buffer
        elif node.op is MEMORY:
            return False
        elif node.op is not BUFFER:
            evaluation.eval(arrays)
        if node.data.failure is not None:
            return False
    return True
