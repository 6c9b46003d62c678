"""Float scatter-adds whose result does not depend on the order of the warps.

Addends are cut into *digits* of 26 bits, at places that are the same for all of them, and digits
are added as integers. An element of the target has four words. Each serves every fourth place, and
holds the highest of those that it has been sent, with the exact sum of the digits there. So all
that is within 78 bits of the largest addend's first bit counts, and order matters nowhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import nan

from tracejit.compiler.gpu.atomics import combine_lanes, swap_loop, update
from tracejit.compiler.gpu.tiling import WarpTiling
from tracejit.compiler.places import Place
from tracejit.compiler.strategies.effect import Effect
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT64, INT64, UINT64
from tracejit.ir.kernel import Value
from tracejit.ir.sizes import size_of

_DIGIT, _WORDS = 26, 4
_FRACTION, _BIAS = 52, 1023  # Of a float64.
_SUM_BITS = 57  # Above those, a word has its place plus one. It starts as zero.
_ZERO_SUM = 1 << _SUM_BITS - 1


class DeterministicScatter(Effect[WarpTiling]):
    def before(self) -> None:
        super().before()
        b, count = self.b, size_of(self.position) * _WORDS
        self._words, zero = b.scratch("digits", UINT64, count), b.constant(0, UINT64)
        self.tiling.sweep(b, "clear", count, UINT64, lambda place: place.store(self._words, zero))

    def apply(self, links: Sequence[int], place: Place) -> None:
        for index, mask, value in self.updates(links, place):
            with self.b.when(self.b.any(mask), "scatter"):
                leaders, (total,) = combine_lanes(ops.ADD, index, mask, value.cast(FLOAT64))
                self._add(index, leaders, total)

    def add_packet(self, start: Value, mask: Value, value: Value) -> None:
        self._add(start + self.b.lane_numbers(start.dtype), mask, value.cast(FLOAT64))

    def _add(self, index: Value, mask: Value, value: Value) -> None:
        b, bits = self.b, value.bitcast(UINT64)
        exponent = bits >> _FRACTION & 2 * _BIAS + 1
        significand = bits & 2**_FRACTION - 1 | b.minimum(exponent, 1) << _FRACTION
        last_bit = b.maximum(exponent, 1) - 1
        lowest, shift = last_bit // _DIGIT, last_bit % _DIGIT
        has_digits = (mask & value.ne(0) & exponent.ne(2 * _BIAS + 1)).named("has_digits")
        special = b.variable("special", b.splat(mask & ~has_digits))
        with b.range("digit", 0, 3) as number:
            skipped = number.bitcast(UINT64) * _DIGIT
            moved = b.select(number.eq(0), significand << shift, significand >> skipped - shift)
            digit, place = moved & 2**_DIGIT - 1, lowest + number.bitcast(UINT64)
            word = index.cast(INT64) * _WORDS + (place & _WORDS - 1).bitcast(INT64)
            signed = b.select(value < 0, -digit, digit)
            is_full = self._add_digit(word, has_digits & digit.ne(0), place + 1, signed)
            special.set(special.get() | is_full)
        # Zeros, infinities and NaN give the same in any order.
        with b.when(b.any(special.get()), "special"):
            addend = b.select(has_digits, b.constant(nan, FLOAT64), value).cast(self.output.dtype)
            update(ops.ADD, self.output, index, special.get(), addend)

    def _add_digit(self, word: Value, mask: Value, tag: Value, digit: Value) -> Value:
        """Adds a digit at the place `tag`, and gives the lanes whose word is about to overflow.

        That takes 2**29 additions.
        """
        b, fresh = self.b, tag << _SUM_BITS | _ZERO_SUM
        seen = swap_loop(self._words, word, mask, lambda x: b.select(_tag(x) < tag, fresh, x))
        waiting = b.variable("waiting", b.splat(mask & (_tag(seen) <= tag)))
        expected = b.variable("expected", b.splat(tag))
        addend = b.variable("addend", b.splat(digit))
        is_full = b.variable("full", b.splat(mask & ~mask))
        # If a higher place has taken the word meanwhile, the addition is taken back, and so on.
        with b.loop("add"):
            b.loop_while(b.any(trying := waiting.get()))
            old = b.lane_atomic(ops.ADD, self._words, word, trying, addend.get())
            is_full.set(is_full.get() | trying & (abs(_sum(old)) > _ZERO_SUM // 2))
            waiting.set(trying & _tag(old).ne(expected.get()))
            expected.set(_tag(old))
            addend.set(-addend.get())
        return is_full.get()

    def after(self) -> None:
        b = self.b

        def merge(place: Place) -> None:
            total = b.constant(-0.0, FLOAT64)
            for number in range(_WORDS):
                word = b.gather(self._words, place.index * _WORDS + number, place.mask)
                total = b.select(word.eq(0), total, total + _value(word))
            old = place.load(self.output)
            place.store(self.output, old.cast(FLOAT64) + total)

        self.tiling.sweep(b, "merge", size_of(self.position), FLOAT64, merge)


def _tag(word: Value) -> Value:
    return word >> _SUM_BITS


def _sum(word: Value) -> Value:
    return (word & 2**_SUM_BITS - 1).bitcast(INT64) - _ZERO_SUM


def _value(word: Value) -> Value:
    """A word's sum as a float. Its place's unit is applied as two factors, so as to stay normal."""
    exponent = (_tag(word) - 1) * (_DIGIT // 2) + (_BIAS - (_BIAS - 1 + _FRACTION) // 2)
    root = (exponent << _FRACTION).bitcast(FLOAT64)
    return _sum(word).cast(FLOAT64) * root * root
