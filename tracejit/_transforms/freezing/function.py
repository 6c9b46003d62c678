"""A frozen function, and the choice among its recordings.

Recognises a call that is just like an earlier one, by straight-line code written for that one.

It repeats the readings of that call's `Snapshot`, and the tests of `Inputs`, with no key to build
or look up. A call that it does not recognise takes that longer way.
"""

from __future__ import annotations

import functools
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from tracejit._ops.flat import evaluation, scopes, tracking
from tracejit._ops.flat.base import FlatBase, describe
from tracejit._ops.flat.convert import constant_view, upload
from tracejit._ops.writing import WORTH_WRITING, Writer
from tracejit._transforms.capture.calls import Inputs, Overtaken, are_readable
from tracejit._transforms.freezing.recording import Recording
from tracejit._transforms.reflection.facets import MISSING, Chosen
from tracejit._transforms.reflection.reach import IDENTITY, Reach
from tracejit._transforms.reflection.snapshot import Reading, Snapshot, is_atom
from tracejit.ir.graph import ARGUMENT, BUFFER, MEMORY, SCALARS
from tracejit.runtime.evaluate import lock
from tracejit.runtime.lines import user_location
from tracejit.runtime.recorder import Unrecordable
from tracejit.runtime.settings import OBSERVING, JitFlag, thread
from tracejit.runtime.symints import SymInt

# From the roots after the function, the snapshot's objects and the inputs' arrays.
Guard = Callable[..., tuple[list[Any], list[Any]] | None]


class _Writer(Writer):
    """The value at position n of the snapshot is called `vn`."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return None")

    def unpack(self, start: int, count: int, source: str) -> None:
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
        holder, facet, (token, values), position, start, is_fixed = reading
        name = self.constant(holder) if is_fixed else f"v{position}"
        if facet is IDENTITY:
            self.require(f"{name} is {self.constant(holder)}")
        elif isinstance(facet, Chosen):
            absent = self.constant(MISSING)
            items = "".join(f"{name}.get({self.constant(key)}, {absent}), " for key in token)
            self.unpack(start, len(values), f"({items})")
        elif type(holder) is FunctionType and facet.has_names and not values:
            self.require(f"not {name}.__dict__")
        elif position == 0 and type(holder) is FunctionType and _has_only_cells(reading):
            defaults = "not v0.__defaults__", "not v0.__kwdefaults__"
            self.require(f"v0.__code__ is {self.constant(holder.__code__)}", *defaults)
            self.unpack(start, len(values), self.constant(values))
        else:
            self.lines.append(f"token, values = {self.constant(facet.read)}({name})")
            self.require(f"token == {self.constant(token)}", f"len(values) == {len(values)}")
            self.unpack(start, len(values), "values")

    def differ(self, names: list[str]) -> None:
        if len(names) > 1:
            self.require(f"len({{{', '.join(f'id({x})' for x in names)}}}) == {len(names)}")


def _has_only_cells(reading: Reading) -> bool:
    """The frozen function is always the same object, and so has the same cells."""
    cells, values = reading.holder.__closure__ or (), reading.state[1]
    return len(cells) == len(values) and all(
        value is None or value is cell for cell, value in zip(cells, values, strict=True)
    )


def guard_for(count: int, snapshot: Snapshot, inputs: Inputs, opaque: set[int]) -> Guard:
    """For a snapshot of so many roots. If an input is tracked, it leaves the arrays untested."""
    writer = _Writer(snapshot)
    writer.require(f"len(roots) == {count - 1}")
    writer.lines.append(f"v0 = {writer.constant(snapshot.found[0])}")
    writer.unpack(1, count - 1, "roots")
    for reading in snapshot.readings:
        writer.repeat(reading)
    names = {key: f"v{position}" for key, position in snapshot.positions.items()}
    fixed = {id(x.holder) for x in snapshot.readings if x.facet is IDENTITY}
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


_FREEZING = int(JitFlag.KernelFreezing)
_DECIDING = _FREEZING | int(JitFlag.FreezingScope | JitFlag.SymbolicScope | JitFlag.CheckNaN)
_KEYWORDS = object()  # No argument is this.
# What a function keeps, unless it is given a limit.
_MOST_RECORDINGS = 256
_MOST_BYTES = 2**28  # Of the data that they have taken from the host.


@dataclass(slots=True)
class _Shortcut:
    flags: int
    grad_mode: tracking.GradMode
    guard: Guard
    recording: Recording
    sizes: tuple[int, ...]
    key: tuple[Any, ...]
    relations: list[Any] | None  # What `Inputs` adds to the key, if the guard does not test that.
    was_taken: bool = False


class _Kind:
    """The calls with one key. They differ at most in their sizes and their literals."""

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.opaque: set[int] = set()  # The inputs that are not always the same literal.
        self.is_recordable = True


class FrozenFunction:
    """What `freeze` returns. With `enabled` off, a call goes straight to the function `f`."""

    def __init__(
        self,
        f: Callable[..., Any],
        state_fn: Callable[..., Any] | None,
        limit: int | None,
        warn_after: int,
        auto_opaque: bool,
        enabled: bool,
    ) -> None:
        functools.update_wrapper(self, f)
        self.f, self.enabled = f, enabled
        self._state_fn, self._limit, self._warn_after = state_fn, limit, warn_after
        self._auto_opaque = auto_opaque
        self._reach = Reach(f, is_keyed=True)
        self._reach.is_sealed = True  # Several threads may make the first call.
        self._said: set[str] = set()
        self.clear()

    def clear(self) -> None:
        """Forgets all recordings, and counts from zero again."""
        self._kinds: dict[tuple[Any, ...], _Kind] = {}  # That used longest ago comes first.
        self.n_recordings = self._repeats = 0
        self._last: Any = None
        self._shortcut: _Shortcut | None = None

    @property
    def n_cached_recordings(self) -> int:
        return sum(len(kind.recordings) for kind in list(self._kinds.values()))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _options(self) -> tuple[Any, ...]:
        return (self._limit, self._warn_after, self._auto_opaque, self.enabled)

    def __reduce__(self) -> tuple[Any, ...]:
        """Recordings never travel: they hold this process's memory and machine code."""
        module, name = (getattr(self.f, x, "") for x in ("__module__", "__qualname__"))
        if module != "__main__" and _is_named(self, f"{module}:{name}"):
            return _imported, (f"{module}:{name}", self.enabled)  # `f` has lost its name to us.
        return FrozenFunction, (self.f, self._state_fn, *self._options())

    def _state(self, args: Any, kwargs: Any) -> FlatBase | None:
        """What `state_fn` gives for a call."""
        return None if self._state_fn is None else self._state_fn(*args, **kwargs)

    def _inside(self, outer: Callable[..., Any]) -> FrozenFunction:
        """`outer(f, ...)`, frozen with the same options. Pass it the `_state` as an argument."""
        function = functools.update_wrapper(functools.partial(outer, self.f), self.f, updated=())
        return FrozenFunction(function, None, *self._options())

    def _surveyed(self) -> tuple[Any, ...]:
        """Inside another frozen function, it is traced like any."""
        return (self.f, self._state_fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A hot path."""
        flags, shortcut = thread.flags, self._shortcut
        is_inside = scopes.opened and scopes.thread.scope is not None
        if flags & _DECIDING != _FREEZING or not self.enabled or is_inside:
            return self.f(*args, **kwargs)
        roots = args
        if kwargs or self._state_fn is not None:
            roots = (_KEYWORDS, tuple(kwargs), *kwargs.values(), self._state(args, kwargs), *args)
        if (
            shortcut is not None
            and flags == shortcut.flags
            and tracking.thread.grad_mode is shortcut.grad_mode
        ):
            with lock:  # No other thread may change the arrays between the test and the launch.
                found, recording, entries = shortcut.guard(roots), shortcut.recording, None
                if found is not None and shortcut.relations is None:
                    shortcut.was_taken = True
                    return recording.run(found[0], found[1], shortcut.sizes, ())
                if found is not None and (inputs := _alike(shortcut, found[1])) is not None:
                    shortcut.was_taken, entries = True, list(inputs.entries)
                    result = recording.run(found[0], inputs.arrays, shortcut.sizes, entries)
            if entries is not None:
                recording.resume(entries)
                return result
        return self._look_up([self.f, *roots], args, kwargs)

    def _look_up(self, roots: list[Any], args: Any, kwargs: Any) -> Any:
        """The user's code never runs under the lock, since it may wait for another thread."""
        call = functools.partial(self.f, *args, **kwargs)
        if self._limit == 0:
            return call()
        snapshot, entries = Snapshot(self._reach, roots), None
        self._reach = snapshot.reach
        for may_record in (True, False):
            with lock:
                if not are_readable(snapshot.arrays):  # It may not use those, or else it raises.
                    break
                inputs = Inputs(snapshot.arrays)
                while taken := list(filter(scopes.is_taken, inputs.arrays)):
                    scopes.await_release(taken[0])
                    inputs = Inputs(snapshot.arrays)
                key = _key_of(snapshot, inputs, len(roots))
                kind = self._kind(key)
                recording = _matching(kind, inputs)
                if recording is not None and _are_ready(recording, inputs):
                    self._note_repeat(key, snapshot, inputs, recording, len(roots))
                    sizes, entries = tuple(inputs.sizes), list(inputs.entries)
                    result = recording.run(snapshot.objects, inputs.arrays, sizes, entries)
                    break
                is_new = may_record and recording is None and kind.is_recordable
                recording = self._begin(kind, inputs) if is_new else None
            if recording is None or not self._record(kind, recording, call, snapshot, inputs):
                return call()
        if entries is None or recording is None:
            return call()
        recording.resume(entries)
        return result

    def _kind(self, key: tuple[Any, ...]) -> _Kind:
        """It becomes the one that was used last."""
        kinds, shortcut = self._kinds, self._shortcut
        if shortcut is not None and shortcut.was_taken and shortcut.key in kinds:
            kinds[shortcut.key], shortcut.was_taken = kinds.pop(shortcut.key), False
        if (kind := kinds.pop(key, None)) is None:
            kind = _Kind()
            unused = [x for x, other in kinds.items() if not other.recordings]
            for old in unused[:-_MOST_RECORDINGS]:
                del kinds[old]
        kinds[key] = kind
        return kind

    def _note_repeat(
        self, key: Any, snapshot: Snapshot, inputs: Inputs, recording: Recording, count: int
    ) -> None:
        sizes = tuple(inputs.sizes)
        self._repeats = self._repeats + 1 if self._last == (recording, sizes) else 0
        self._last = (recording, sizes)
        if self._repeats == WORTH_WRITING:
            guard = guard_for(count, snapshot, inputs, recording.opaque)
            relations = inputs.relations if inputs.entries else None
            setting = thread.flags, tracking.thread.grad_mode
            self._shortcut = _Shortcut(*setting, guard, recording, sizes, key, relations)

    def _begin(self, kind: _Kind, inputs: Inputs) -> Recording:
        self._shortcut = None
        evaluation.eval(inputs.arrays)
        nodes = [array._node for array in inputs.arrays]
        literals = SCALARS - {ARGUMENT} if self._auto_opaque else ()
        kind.opaque.update(n for n, x in enumerate(nodes) if x.op not in literals)
        for recording in kind.recordings:
            kind.opaque.update(_changed_literals(recording, inputs))
        kind.recordings[:] = [x for x in kind.recordings if x.opaque == kind.opaque]
        return Recording(inputs, set(kind.opaque))

    def _record(
        self, kind: _Kind, recording: Recording, call: Any, snapshot: Snapshot, inputs: Inputs
    ) -> bool:
        try:
            recording.trace(call, snapshot, inputs)
        except Overtaken:
            return False
        except Unrecordable as reason:
            kind.is_recordable = False
            self._explain(str(reason))
            return False
        with lock:
            kind.recordings.append(recording)
            self.n_recordings += 1
            self._evict(recording)
        if self.n_recordings == self._warn_after + 1:
            self._warn(
                f"has been recorded {self.n_recordings} times. Some Python value, structure or "
                f"size that it depends on keeps changing{self._culprit()}. Pass numbers as arrays."
            )
        return True

    def _evict(self, newest: Recording) -> None:
        kept = [(key, x) for key, kind in self._kinds.items() for x in kind.recordings]
        count, held = len(kept), sum(x.held_bytes for _, x in kept)
        for key, oldest in kept:
            if self._limit is None:
                fits = count <= _MOST_RECORDINGS and held <= _MOST_BYTES
            else:
                fits = count <= self._limit or self._limit < 0
            if not fits and oldest is not newest:
                count, held = count - 1, held - oldest.held_bytes
                self._kinds[key].recordings.remove(oldest)
                if not self._kinds[key].recordings:
                    del self._kinds[key]

    def _explain(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            self._warn(
                f"cannot be recorded, because of {reason}. It runs as if it were not frozen."
            )

    def _culprit(self) -> str:
        keys = list(self._kinds)[-2:]
        pairs = [(a, b) for a, b in zip(keys[0], keys[-1], strict=False) if a != b]
        return f", as from {pairs[0][0]!r} to {pairs[0][1]!r}"[:200] if pairs else ""

    def _warn(self, text: str) -> None:
        name = getattr(self.f, "__qualname__", describe(self.f))
        warnings.warn_explicit(f"freeze(): {name} {text}", RuntimeWarning, *user_location())


def _key_of(snapshot: Snapshot, inputs: Inputs, count: int) -> tuple[Any, ...]:
    grad_mode = tracking.thread.grad_mode
    setting = thread.flags & ~OBSERVING, grad_mode is tracking.NOTHING, grad_mode.by_default
    return count, *setting, *snapshot.key, *inputs.relations


def _alike(shortcut: _Shortcut, arrays: list[FlatBase]) -> Inputs | None:
    """The inputs, if they are like those of the call that the shortcut was written for."""
    if not are_readable(arrays):
        return None
    inputs, recording = Inputs(arrays), shortcut.recording
    is_alike = inputs.relations == shortcut.relations and tuple(inputs.sizes) == shortcut.sizes
    is_alike = is_alike and not _changed_literals(recording, inputs)
    return inputs if is_alike and _are_ready(recording, inputs) else None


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
    return [
        place
        for place, op, data in recording.literals
        if (node := inputs.arrays[place]._node).op is not op or node.data != data
    ]


def _matching(kind: _Kind, inputs: Inputs) -> Recording | None:
    for recording in kind.recordings:
        if not (recording.literals and _changed_literals(recording, inputs)) and recording.allows(
            inputs
        ):
            return recording
    return None


def _are_ready(recording: Recording, inputs: Inputs) -> bool:
    """Puts the inputs in memory. One that cannot be read is left for the function to meet."""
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
