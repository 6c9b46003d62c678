"""`rng`: whole arrays of random numbers, in the manner of NumPy's `Generator`.

Lane `i` of a draw comes from Philox's block at the counter `(n, i, 0, 0)`, where `n` counts the
blocks used so far. So an array is a lazy function of its index, and a generator is two numbers.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar

from tracejit._ops.flat import reduce
from tracejit._ops.flat.arguments import require_number, shown
from tracejit._ops.flat.arithmetic import fma, maximum
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    FlatBase,
    Nested,
    an_instance,
    rebind,
    require_size,
    require_type,
)
from tracejit._ops.flat.convert import NUMBERS, argument, host_view
from tracejit._ops.flat.create import Size, empty, full
from tracejit._ops.flat.elementwise import promoted_type, select
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.evaluation import schedule, width
from tracejit._ops.flat.families import Family
from tracejit._ops.flat.reads import read
from tracejit._ops.flat.scopes import symbolic_scope
from tracejit._ops.nd.axes import axis_of
from tracejit._transforms.capture.composites import composite
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.tensors.core import TensorBase, make
from tracejit._typed.tensors.indexing import get_item
from tracejit._typed.tensors.sorting import argsort
from tracejit.ir.dtypes import INT32, INT64, UINT32, UINT64, DType
from tracejit.ir.graph import SCALARS
from tracejit.random import philox
from tracejit.random.words import ArrayWords, Real, Word, Words, float_dtype, words_of

T = TypeVar("T")
_MOST_LANES = 2**32


class Generator(ABC):
    """A source of random arrays. Make one with `tracejit.rng`.

    `dtype` is an array type of any kind, and `shape` is what `zeros` takes for that type. The
    parameters of a distribution are numbers, or arrays that broadcast to the result.
    """

    @abstractmethod
    def clone(self) -> Self:
        """An independent generator that goes on to give the same numbers."""

    @abstractmethod
    def _block(self, operation: str, words: Words, size: int) -> list[Word]:
        """Four new random words of 32 bits, in each of `size` lanes."""

    def random(self, dtype: type[T], shape: Size) -> T:
        """Floats in [0, 1)."""
        return self._floats("random", dtype, shape, philox.uniforms, lambda x: x)

    def uniform(
        self, dtype: type[T], shape: Size, low: ArrayLike = 0.0, high: ArrayLike = 1.0
    ) -> T:
        """Floats in [low, high)."""

        def stretch(x: Real, low: Real, high: Real) -> Real:
            # Rounding gives each end half its share, and `high` must have none.
            x = fma(x, high - low, low)
            return select(x == high, low, x)

        return self._floats("uniform", dtype, shape, philox.uniforms, stretch, low, high)

    def normal(
        self, dtype: type[T], shape: Size, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0
    ) -> T:
        """Floats from the normal distribution with mean `loc` and standard deviation `scale`."""
        return self._floats("normal", dtype, shape, philox.normals, fma, scale, loc)

    def _floats(
        self,
        operation: str,
        cls: type[T],
        shape: Size,
        variates: Callable[[Words, DType, list[Word]], list[Real]],
        transform: Callable[..., Real],
        *parameters: ArrayLike,
    ) -> T:
        """An array of `transform(x, *parameters)`, for the `variates` x of successive blocks."""
        dtype = float_dtype(operation, cls)
        for parameter in parameters:
            if not isinstance(parameter, ArrayBase) and (
                cls is float or isinstance(parameter, int)
            ):
                require_number(operation, "each parameter", parameter)
        spare: list[Real] = []

        def leaf(words: Words, size: int, *own: Real) -> Real:
            if not spare:
                spare.extend(variates(words, dtype, self._block(operation, words, size)))
            return words.rounded(dtype, transform(spare.pop(), *own))

        return _generated(operation, cls, shape, leaf, parameters)

    def integers(
        self,
        dtype: type[T],
        shape: Size,
        low: ArrayLike = 0,
        high: ArrayLike | None = None,
        endpoint: bool = False,
    ) -> T:
        """Integers of 32 bits in [low, high), or in [0, low) if there is no `high`.

        `endpoint` includes the upper end. Where arrays give an empty range, the result is `low`.
        """
        element = INT32 if dtype is int else getattr(dtype, "_dtype", None)
        if element not in (INT32, UINT32):
            raise OperandError(
                f"integers(): {shown(dtype)} is not a type of 32-bit integers. Pass one such as "
                "Int32 or UInt32, and convert the result."
            )
        low, high = (0, low) if high is None else (low, high)
        low, high = _bound(element, low, 0), _bound(element, high, not endpoint)
        if isinstance(low, int) and isinstance(high, int) and low >= high + bool(endpoint):
            raise ValueError(f"integers(): there is none from {low} up to {high}. Raise high.")

        def leaf(words: Words, size: int, low: Word, high: Word) -> Word:
            low, high = (x if isinstance(x, int) else words.i64(x) for x in (low, high))
            count = maximum(high - low + int(bool(endpoint)), 1)
            offset = _below(words, self._block("integers", words, size), count)
            return words.take("integers", "the result", element, words.i64(offset) + low)

        return _generated("integers", dtype, shape, leaf, (low, high))

    def permutation(
        self, x: type[ArrayBase] | ArrayBase, n: int | None = None, /, *, axis: int = 0
    ) -> Any:
        """`permutation(UInt32, n)` is 0 to `n - 1` in a random order.

        `permutation(x)` is a shuffled copy of a flat array, or of a tensor along `axis`.
        """
        if isinstance(x, type):
            require_type("permutation", x)
            return self._order(x._family.flat, require_size("permutation", "n", n))
        if not isinstance(x, FlatBase | TensorBase):
            raise OperandError(
                f"permutation(): cannot shuffle {an_instance(x)}. Pass a flat array or a "
                "tensor, or gather with permutation(UInt32, n)."
            )
        axis = axis_of("permutation", axis if n is None else n, len(x.shape))
        order = self._order(x._family.flat, x.shape[axis])
        if isinstance(x, FlatBase):
            return read("permutation", type(x), x, order, checked=False)
        return get_item(x, (*[slice(None)] * axis, order))

    def _order(self, family: Family, size: int) -> FlatBase:
        # With shorter keys, ties would leave neighbours in their old order.
        words = ArrayWords(family)
        return argsort(words.joined(*self._block("permutation", words, size)[2:]))


def _bound(element: DType, value: ArrayLike, beyond: int) -> ArrayLike:
    """Checks one end of a range of integers. A number may be `beyond` past the type's highest."""
    if promoted_type("integers", [value]).is_float:
        raise OperandError(f"integers(): a bound is {an_instance(value)}. Pass integers.")
    if not isinstance(value, NUMBERS):
        return value
    bound = Words().take("integers", "a bound", INT64, value)
    if not element.lowest <= bound <= element.highest + beyond:
        raise ValueError(f"integers(): the bound {bound} is outside {element}. Use a nearer one.")
    return bound


def _below(words: Words, bits: list[Word], count: Word) -> Word:
    """An integer in [0, count), by Lemire's multiplication.

    Where his method would draw again, 64 more bits decide. That needs no loop, and leaves a
    relative bias below 2**-32.
    """
    if isinstance(count, int):
        surplus = 2**32 % count
    else:
        surplus, count = words.u32(-count) % words.u32(count), words.u64(count)
    low, high, product = (words.u64(word) * count for word in bits[1:])
    return select(words.u32(product) < surplus, high + (low >> 32), product) >> 32


def _generated(
    operation: str,
    cls: Any,
    shape: Size,
    leaf: Callable[..., Real],
    parameters: Sequence[ArrayLike],
) -> Any:
    """An array with `leaf(words, size, *parameters)` for each of its flat arrays or numbers."""
    if cls in (int, float):
        return leaf(Words(), 1, *parameters)
    require_type(operation, cls)
    template, family = empty(cls, shape), cls._family
    if isinstance(shape, int) and template.shape[-1] != shape:
        raise SizeError(
            f"{operation}(): this {cls.__name__} has the shape {template.shape}, and not {shape}. "
            "For that many lanes, use a traced type."
        )
    plain = family.module[family.form.plain][cls._dtype]

    def fill(part: object, own: list[Any]) -> ArrayBase | float:
        if isinstance(part, Nested):
            items = [
                fill(item, [x._items[i] if isinstance(x, Nested) else x for x in own])
                for i, item in enumerate(part._items)
            ]
            return part._of(items)
        if isinstance(part, TensorBase):
            flat = [x._array if isinstance(x, TensorBase) else x for x in own]
            return make(fill(part._array, flat), part.shape)
        return leaf(words_of(type(part)), part._size if isinstance(part, FlatBase) else 1, *own)

    spread = [x if isinstance(x, NUMBERS) else full(plain, x, template.shape) for x in parameters]
    return fill(template, spread)


class Philox4x32Generator(Generator):
    """The `Generator` that `tracejit.rng` makes.

    Its seed and counter are Python integers until it meets a traced type, and arrays from then on.
    """

    DRJIT_STRUCT: ClassVar[dict[str, object]] = {
        "_seed": int | ArrayBase,
        "_counter": int | ArrayBase,
    }

    def __init__(self, seed: ArrayLike = 0, counter: ArrayLike = 0, symbolic: bool = False) -> None:
        arrays = [type(x) for x in (seed, counter) if isinstance(x, FlatBase)]
        words = words_of(arrays[0] if arrays else int)
        self._seed = words.take("rng", "the seed", UINT64, seed)
        self._counter = words.take("rng", "the counter", UINT32, counter)
        self._symbolic = bool(symbolic)

    def __repr__(self) -> str:
        seed, counter = (_single(x) for x in (self._seed, self._counter))
        return f"Philox4x32Generator[seed={seed}, counter={counter}]"

    def clone(self) -> Self:
        return type(self)(self._seed, self._counter, self._symbolic)

    def __copy__(self) -> Self:
        return self.clone()

    def _block(self, operation: str, words: Words, size: int) -> list[Word]:
        if size > _MOST_LANES:
            raise SizeError(f"{operation}(): {size} elements are over 2**32. Draw them in parts.")
        traced = symbolic_scope() is not None
        if traced and not (isinstance(words, ArrayWords) and isinstance(self._counter, FlatBase)):
            raise RuntimeError(
                f"{operation}(): symbolic code is traced once, so Python numbers drawn or counted "
                "in it would repeat. Seed the generator with an array, as in rng(UInt64(0)), and "
                "ask it for a traced type."
            )
        if not traced:
            self._prepare(words, size)
        seed, counter = words.fetched(UINT64, self._seed), words.fetched(UINT32, self._counter)
        if (lanes := width(seed, counter)) != 1 and size not in (1, lanes):
            raise SizeError(
                f"{operation}(): the generator has {lanes} lanes, and {size} were asked for. "
                f"Ask for {lanes}, or seed it with one number."
            )
        operands = [seed, counter, words.lanes(UINT32, size)]
        is_plain = not isinstance(words, ArrayWords)
        bits = _bits(words, operands) if is_plain else composite(_traced_bits, None, operands)
        self._advance(traced)
        return bits

    def _prepare(self, words: Words, size: int) -> None:
        """Prepares the state for `size` lanes: one counter, and arrays if the draw is traced."""
        if isinstance(self._counter, FlatBase):
            if len(self._counter) not in (1, size):  # A loop left each lane with its own count.
                rebind(self._counter, reduce.max(self._counter)._node)
        elif isinstance(words, ArrayWords) and words.family.is_traced:
            self._seed = self._state_word(words.family[UINT64], self._seed)
            self._counter = self._state_word(words.family[UINT32], self._counter)

    def _state_word(self, cls: Any, value: Any) -> FlatBase:
        """An array with this value, which is only compiled in if the generator is `symbolic`."""
        return cls(value) if self._symbolic else argument(cls, value)

    def _advance(self, traced: bool) -> None:
        counter = self._counter
        if isinstance(counter, int):
            self._counter = (counter + 1) % 2**32
        elif not traced and counter._node.op in SCALARS:
            # Counting on the host gives every draw the same graph, and so the same kernel.
            following = (int(host_view(counter)[0]) + 1) % 2**32
            rebind(counter, self._state_word(type(counter), following)._node)
        else:
            counter += 1
            if not traced and not self._symbolic:
                schedule(counter)


def _bits(words: Words, operands: Sequence[Word]) -> list[Word]:
    """Philox's block for a seed, a counter and the lanes' indices."""
    (seed, counter, lanes), zero = operands, words.fetched(UINT32, 0)
    return philox.block(words, philox.key_of(words, seed), [counter, lanes, zero, zero])


def _traced_bits(_: None, operands: Sequence[FlatBase]) -> list[Word]:
    return _bits(ArrayWords(operands[-1]._family), operands)


def _single(word: Word) -> object:
    """A word for printing: a Python number if it has one lane."""
    return word.item() if isinstance(word, FlatArray) and len(word) == 1 else word


def rng(seed: ArrayLike = 0, method: str = "philox4x32", symbolic: bool = False) -> Generator:
    """A generator of random arrays. Different seeds give independent numbers.

    `seed` is an integer of up to 64 bits, or an array of them. It must be an array for the first
    draw to be in symbolic code. `symbolic` lets the seed and the counter be compiled in.
    """
    if method != "philox4x32":
        raise ValueError(f"rng(): the method is {shown(method)}. The only one is 'philox4x32'.")
    return Philox4x32Generator(seed, symbolic=symbolic)


def given_or_seeded(operation: str, given: Generator | None, seed: int) -> Generator:
    """Checks a user's optional `rng` argument. For None, it makes a generator from `seed`."""
    if not isinstance(given, Generator | None):
        raise OperandError(f"{operation}(): rng is {shown(given)}. Pass one from tracejit.rng().")
    return given or rng(seed)
