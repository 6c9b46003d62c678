"""PCG32: the XSH RR member of the family that Melissa O'Neill published in 2014."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from types import ModuleType
from typing import Any, ClassVar, Self

from tracejit._ops.flat import reduce
from tracejit._ops.flat.base import ArrayLike, require_size
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.scopes import symbolic_scope
from tracejit._transforms.control.loops import while_loop
from tracejit._typed.arrays.pickling import restore
from tracejit.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64, UINT32, UINT64, DType
from tracejit.random.words import Word, Words, float_dtype, words_of

_STATE, _SEQUENCE = 0x853C49E6748FEA9B, 0xDA3E39CB94B95BDB
_MULTIPLIER = 0x5851F42D4C957F2D
_INVERSE = pow(_MULTIPLIER, -1, 2**64)

Draw = Callable[..., Any]  # A method that gives an array or a number, as its type module has it.
Affine = tuple[Word, Word]  # The scale and the shift of the map `x * scale + shift`.


def _twice(words: Words, scale: Word, shift: Word) -> Affine:
    """The map `x * scale + shift`, composed with itself."""
    return words.u64(scale * scale), words.u64(shift * (scale + 1))


def _jump(words: Words, steps: Word) -> Affine:
    """The numbers for which `state * scale + inc * shift` is the state after `steps`."""

    def halve(steps: Word, power: Affine, total: Affine) -> tuple[Word, Affine, Affine]:
        odd, (scale, shift) = steps & 1 != 0, power
        total = (
            select(odd, words.u64(total[0] * scale), total[0]),
            select(odd, words.u64(total[1] * scale + shift), total[1]),
        )
        return steps >> 1, _twice(words, scale, shift), total

    power = words.fetched(UINT64, _MULTIPLIER), words.fetched(UINT64, 1)
    total = words.fetched(UINT64, 1), words.fetched(UINT64, 0)
    return while_loop((steps, power, total), lambda steps, *_: steps != 0, halve)[2]


def _float_methods(dtype: DType, normal: bool) -> tuple[Draw, Draw]:
    """The `next_` and `prev_` methods for one kind of float."""

    def method(direction: str) -> Draw:
        name = f"{direction}_{dtype}" + "_normal" * normal
        backwards = direction == "prev"

        def draw(self: PCG32, mask: ArrayLike = True) -> Any:
            words = self._words
            word = self._step(name, mask, backwards)
            if dtype is FLOAT64:
                word = words.u64(word) << 32
            return words.normal(dtype, word) if normal else words.uniform(dtype, word)

        spread = "from the standard normal distribution" if normal else "in [0, 1)"
        draw.__name__ = draw.__qualname__ = name
        draw.__doc__ = f"A {dtype} {spread}, from one step {'back' if backwards else 'on'}."
        return draw

    return method("next"), method("prev")


class PCG32:
    """A small, fast generator with a stream in each lane.

    `PCG32(size, initstate, initseq)` adds the lane's number to both seeds, and `PCG32(other)` is a
    copy. Lanes where a `mask` is false keep their state. Each `prev_` method undoes its `next_`
    method, and gives the same number again.
    """

    __slots__ = ("inc", "state")

    DRJIT_STRUCT: ClassVar[dict[str, type]]
    _words: ClassVar[Words]

    state: Any  # Both are a `UInt64`, or an `int` in `tracejit.scalar`.
    inc: Any

    def __init__(
        self, size: int | PCG32 = 1, initstate: ArrayLike = _STATE, initseq: ArrayLike = _SEQUENCE
    ) -> None:
        if isinstance(size, PCG32):
            self.state, self.inc = size.state, size.inc
        else:
            self._seed("PCG32", require_size("PCG32", "the size", size), initstate, initseq)

    def __setattr__(self, name: str, value: object) -> None:
        # Steps change `state` in place, so no other name may share the handle that was assigned.
        value = self._words.take("PCG32", name, UINT64, value)
        if hasattr(self, name):
            value = self._words.updated(getattr(self, name), value)
        object.__setattr__(self, name, value)

    def __copy__(self) -> Self:
        return type(self)(self)

    __setstate__ = restore

    def __repr__(self) -> str:
        return f"PCG32[\n  state={self.state},\n  inc={self.inc}\n]"

    def seed(self, initstate: ArrayLike = _STATE, initseq: ArrayLike = _SEQUENCE) -> None:
        """Starts again, with as many lanes as the seeds have."""
        self._seed("seed", 1, initstate, initseq)

    def _seed(self, operation: str, size: int, initstate: ArrayLike, initseq: ArrayLike) -> None:
        words = self._words
        inc = words.u64(words.take(operation, "initseq", UINT64, initseq) << 1) | 1
        start = words.take(operation, "initstate", UINT64, initstate)
        state = words.u64((start + inc) * _MULTIPLIER + inc)
        if size != 1:  # Seeding is linear, so the lanes cost one product each.
            lane = words.lanes(UINT64, size)
            state, inc = state + lane * ((3 * _MULTIPLIER + 2) % 2**64), inc + (lane << 1)
        self.state, self.inc = state, inc

    def _step(self, operation: str, mask: ArrayLike, backwards: bool = False) -> Word:
        """Moves the state one step, and gives the 32 bits for the earlier of the two states."""
        words, old = self._words, self.state
        new = words.u64((old - self.inc) * _INVERSE if backwards else old * _MULTIPLIER + self.inc)
        if mask is not True:
            new = select(words.mask(operation, mask, new), new, old)
        earlier = new if backwards else old
        mixed, rotation = words.u32(((earlier >> 18) ^ earlier) >> 27), words.u32(earlier >> 59)
        object.__setattr__(self, "state", words.updated(old, new))
        return words.u32((mixed >> rotation) | (mixed << (-rotation & 31)))

    def _moved(self, operation: str, steps: object, backwards: bool) -> Word:
        """The state after `steps`. The period is 2**64, so going back is going further on."""
        words = self._words
        if isinstance(steps, Integral):
            steps = (-int(steps) if backwards else int(steps)) % 2**64
            scale, shift = _jump(Words(), steps)
        else:
            steps = words.take(operation, "the number of steps", INT64, steps)
            scale, shift = _jump(words, words.u64(-steps if backwards else steps))
        return words.u64(self.state * scale + self.inc * shift)

    def __iadd__(self, steps: ArrayLike) -> Self:
        """Skips `steps` draws, in logarithmic time."""
        self.state = self._moved("add", steps, backwards=False)
        return self

    def __isub__(self, steps: Any) -> Self:
        self.state = self._moved("sub", steps, backwards=True)
        return self

    def __add__(self, steps: ArrayLike) -> Self:
        return type(self)(self).__iadd__(steps)

    def __sub__(self, other: Any) -> Any:
        """A copy that is `other` steps back.

        If `other` is a generator with the same `inc`, the result is the number of steps from it to
        this generator.
        """
        if not isinstance(other, PCG32):
            return type(self)(self).__isub__(other)
        words, goal = self._words, self.state
        if symbolic_scope() is None and reduce.any(self.inc != other.inc):
            raise ValueError(
                "sub(): these generators differ in inc, so neither ever reaches the other. Give "
                "both the same initseq."
            )

        def match_bit(
            state: Word,
            scale: Word,
            shift: Word,
            bit: Word,
            steps: Word,
        ) -> tuple[Word, ...]:
            # A jump of 2**k steps flips bit k of the state, and leaves those below it alone.
            wrong = (state ^ goal) & bit
            state = select(wrong != 0, words.u64(state * scale + shift), state)
            return state, *_twice(words, scale, shift), words.u64(bit << 1), steps | wrong

        start = (other.state, _MULTIPLIER, self.inc, 1, 0)
        *_, steps = while_loop(
            tuple([words.take("sub", "the state", UINT64, word) for word in start]),
            lambda state, scale, shift, bit, steps: (state != goal) & (bit != 0),
            match_bit,
        )
        return words.i64(steps)

    def next_uint32(self, mask: ArrayLike = True) -> Any:
        """32 random bits."""
        return self._step("next_uint32", mask)

    def prev_uint32(self, mask: ArrayLike = True) -> Any:
        """32 random bits, from one step back."""
        return self._step("prev_uint32", mask, backwards=True)

    def next_uint64(self, mask: ArrayLike = True) -> Any:
        """64 random bits, from two steps. The low half comes first."""
        low = self._step("next_uint64", mask)
        return self._words.joined(low, self._step("next_uint64", mask))

    def prev_uint64(self, mask: ArrayLike = True) -> Any:
        """64 random bits, from two steps back."""
        high = self._step("prev_uint64", mask, backwards=True)
        return self._words.joined(self._step("prev_uint64", mask, backwards=True), high)

    def next_uint32_bounded(self, bound: int, mask: ArrayLike = True) -> Any:
        """An integer in [0, bound), with no bias, or 0 where `mask` is false.

        A lane takes more than one step with a chance below `bound / 2**32`.
        """
        return self._bounded("next_uint32_bounded", UINT32, PCG32.next_uint32, bound, mask)

    def next_uint64_bounded(self, bound: int, mask: ArrayLike = True) -> Any:
        """`next_uint32_bounded` for bounds of up to 64 bits."""
        return self._bounded("next_uint64_bounded", UINT64, PCG32.next_uint64, bound, mask)

    def _bounded(
        self, operation: str, dtype: DType, draw: Draw, bound: Word, mask: ArrayLike
    ) -> Word:
        """Rejection sampling: lanes draw again while their word is among the surplus ones."""
        bound = Words().take(operation, "the bound", dtype, bound)
        if bound == 0:
            raise ValueError(f"{operation}(): no integer is below the bound 0. Pass at least 1.")
        active = mask if mask is True else self._words.mask(operation, mask, self.state, self.inc)
        word = draw(self, active)
        if surplus := 2**dtype.bits % bound:
            ahead, word = while_loop(
                (type(self)(self), word),
                lambda _, word: (word < surplus) & active,
                lambda ahead, _: (ahead, draw(ahead)),
            )
            self.state = ahead.state
        return word % bound if mask is True else select(active, word % bound, 0)

    next_float16, prev_float16 = _float_methods(FLOAT16, normal=False)
    next_float32, prev_float32 = _float_methods(FLOAT32, normal=False)
    next_float64, prev_float64 = _float_methods(FLOAT64, normal=False)
    next_float16_normal, prev_float16_normal = _float_methods(FLOAT16, normal=True)
    next_float32_normal, prev_float32_normal = _float_methods(FLOAT32, normal=True)
    next_float64_normal, prev_float64_normal = _float_methods(FLOAT64, normal=True)

    def next_float(self, dtype: type, mask: ArrayLike = True) -> Any:
        """A number in [0, 1), with the precision of `dtype`."""
        return getattr(self, f"next_{float_dtype('next_float', dtype)}")(mask)

    def prev_float(self, dtype: type, mask: ArrayLike = True) -> Any:
        """Undoes `next_float`."""
        return getattr(self, f"prev_{float_dtype('prev_float', dtype)}")(mask)

    def next_float_normal(self, dtype: type, mask: ArrayLike = True) -> Any:
        """A number from the standard normal distribution, with the precision of `dtype`."""
        return getattr(self, f"next_{float_dtype('next_float_normal', dtype)}_normal")(mask)

    def prev_float_normal(self, dtype: type, mask: ArrayLike = True) -> Any:
        """Undoes `next_float_normal`."""
        return getattr(self, f"prev_{float_dtype('prev_float_normal', dtype)}_normal")(mask)


def pcg32_type(types: ModuleType, name: str) -> type[PCG32]:
    """Makes the `PCG32` class of one type module."""
    members = {
        "__slots__": (),
        "__module__": types.__name__,
        "__doc__": PCG32.__doc__,
        "DRJIT_STRUCT": {"state": types.UInt64, "inc": types.UInt64},
        "_words": words_of(types.UInt64),
    }
    return type(name, (PCG32,), members)
