"""Philox4x32, from "Parallel random numbers: as easy as 1, 2, 3" (Salmon and others, 2011).

It is a keyed permutation of four words, the counter. A `block` is its value at one counter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, Self

from tracejit._ops.flat.arithmetic import sqrt
from tracejit._ops.flat.base import ArrayLike, require_size
from tracejit._ops.flat.bits import mul_hi
from tracejit._ops.flat.elementwise import select
from tracejit._ops.flat.evaluation import width
from tracejit._ops.flat.transcendental import log, sincos
from tracejit._typed.arrays.pickling import restore
from tracejit._typed.nested.array import NestedArray
from tracejit.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, UINT32, UINT64, DType
from tracejit.random.words import Real, Word, Words, words_of

ROUNDS = 7  # The fewest that pass BigCrush, by that paper.
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def key_of(words: Words, seed: Word) -> list[Word]:
    """The two words of the key, from a seed of 64 bits."""
    return [words.u32(seed >> 32), words.u32(seed)]


def block(
    words: Words,
    key: Sequence[Word],
    counter: Sequence[Word],
    rounds: int = ROUNDS,
) -> list[Word]:
    """The four random words for a key of two words and a counter of four."""
    (a, b, c, d), (first, second) = counter, _MULTIPLIERS
    for _ in range(rounds):
        a, b, c, d = (
            mul_hi(c, second) ^ b ^ key[0],
            words.u32(c * second),
            mul_hi(a, first) ^ d ^ key[1],
            words.u32(a * first),
        )
        key = [words.u32(word + step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def _as_64_bits(words: Words, bits: list[Word]) -> list[Word]:
    return [words.joined(*bits[:2]), words.joined(*bits[2:])]


def uniforms(words: Words, dtype: DType, bits: list[Word]) -> list[Real]:
    """A block as numbers in [0, 1): two of float64, or else four."""
    wide = _as_64_bits(words, bits) if dtype is FLOAT64 else bits
    return [words.uniform(dtype, word) for word in wide]


def normals(words: Words, dtype: DType, bits: list[Word]) -> list[Real]:
    """A block as two or four standard normal variates, by the method of Box and Muller."""
    values = uniforms(words, FLOAT64 if dtype is FLOAT64 else FLOAT32, bits)
    pairs = [values[::-1]] if dtype is FLOAT64 else [values[0::2], values[1::2]]
    results = []
    for turn, tail in pairs:
        radius, (sine, cosine) = sqrt(-2 * log(1 - tail)), sincos(math.tau * turn)
        results += [words.rounded(dtype, radius * cosine), words.rounded(dtype, radius * sine)]
    return results


def _float_method(dtype: DType, normal: bool) -> Callable[..., NestedArray[Any]]:
    """The `next_` method for one type and distribution of floats."""
    count = 2 if dtype is FLOAT64 else 4
    name = f"next_{dtype}x{count}" + "_normal" * normal
    vector = f"Array{count}f{'' if dtype is FLOAT32 else dtype.bits}"

    def draw(self: Philox4x32, mask: ArrayLike = True) -> NestedArray[Any]:
        values = (normals if normal else uniforms)(self._words, dtype, self._step(name, mask))
        return getattr(self._types, vector)(*values)

    spread = "from the standard normal distribution" if normal else "in [0, 1)"
    draw.__name__ = draw.__qualname__ = name
    draw.__doc__ = f"An `{vector}` of numbers {spread}."
    return draw


class Philox4x32:
    """A generator whose streams are independent for every seed and choice of three counters.

    Each draw adds 1 to a fourth counter, except in lanes where its `mask` is false. `iterations`
    is the number of rounds. `Philox4x32(other)` is a copy.
    """

    __slots__ = ("counter", "iterations", "seed")

    DRJIT_STRUCT: ClassVar[dict[str, type]]
    _types: ClassVar[ModuleType]
    _words: ClassVar[Words]

    seed: Any  # The `Array2u` of its type module.
    counter: Any  # The `Array4u`.
    iterations: int

    def __init__(
        self,
        seed: ArrayLike | Philox4x32 = 0,
        counter_0: ArrayLike = 0,
        counter_1: ArrayLike = 0,
        counter_2: ArrayLike = 0,
        iterations: int = ROUNDS,
    ) -> None:
        if isinstance(seed, Philox4x32):
            self.seed, self.counter, self.iterations = seed.seed, seed.counter, seed.iterations
            return
        words, counter = self._words, (counter_0, counter_1, counter_2, 0)
        self.seed = key_of(words, words.take("Philox4x32", "the seed", UINT64, seed))
        self.counter = [words.take("Philox4x32", "a counter", UINT32, word) for word in counter]
        self.iterations = iterations
        width(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "iterations":
            value = require_size("Philox4x32", name, value, least=1)
        elif name in self.DRJIT_STRUCT:
            value = self.DRJIT_STRUCT[name](value)
            if hasattr(self, name):  # In place, where loops can see it.
                for position, word in enumerate(value):
                    getattr(self, name)[position] = word
                return
        object.__setattr__(self, name, value)

    def __copy__(self) -> Self:
        return type(self)(self)

    __setstate__ = restore

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)}" for name in ("seed", "counter", "iterations"))
        return "Philox4x32[\n  " + ",\n  ".join(fields) + "\n]"

    def _step(self, operation: str, mask: ArrayLike) -> list[Word]:
        """Gives the block at the counter, and adds 1 to that where `mask` is true."""
        words, (*stream, old) = self._words, self.counter
        new = words.u32(old + 1)
        if mask is not True:
            new = select(words.mask(operation, mask, *self.seed, *self.counter), new, old)
        bits = block(words, list(self.seed), [*stream, old], self.iterations)
        self.counter[3] = new
        return bits

    def next_uint32x4(self, mask: ArrayLike = True) -> NestedArray[Any]:
        """An `Array4u` of random bits."""
        return self._types.Array4u(*self._step("next_uint32x4", mask))

    def next_uint64x2(self, mask: ArrayLike = True) -> NestedArray[Any]:
        """An `Array2u64` of random bits."""
        return self._types.Array2u64(*_as_64_bits(self._words, self._step("next_uint64x2", mask)))

    next_float16x4 = _float_method(FLOAT16, normal=False)
    next_float32x4 = _float_method(FLOAT32, normal=False)
    next_float64x2 = _float_method(FLOAT64, normal=False)
    next_float16x4_normal = _float_method(FLOAT16, normal=True)
    next_float32x4_normal = _float_method(FLOAT32, normal=True)
    next_float64x2_normal = _float_method(FLOAT64, normal=True)


def philox_type(types: ModuleType, name: str) -> type[Philox4x32]:
    """Makes the `Philox4x32` class of one type module."""
    members = {
        "__slots__": (),
        "__module__": types.__name__,
        "__doc__": Philox4x32.__doc__,
        "DRJIT_STRUCT": {"seed": types.Array2u, "counter": types.Array4u},
        "_types": types,
        "_words": words_of(types.UInt64),
    }
    return type(name, (Philox4x32,), members)
