"""Layers that spread a position over many features: waves, and the lookups of `hashgrid`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from tracejit._ops.flat.arguments import require_few, require_number, shown
from tracejit._ops.flat.arithmetic import abs, fma, round
from tracejit._ops.flat.base import ArrayBase, an_instance, describe, require_size
from tracejit._ops.flat.convert import cast
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.transcendental import sincos
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.nested.cooperative import CoopVec
from tracejit._typed.tensors.shapes import reshape, stack
from tracejit._typed.tensors.tensor import Tensor
from tracejit.hashgrid.encodings import HashEncoding, require_dimension
from tracejit.hashgrid.lookups import Lookup, look_up
from tracejit.ir.dtypes import BOOL, working_type
from tracejit.nn.modules import UNKNOWN, Layer, Stage
from tracejit.random.generator import Generator

_MOST_OCTAVES = 64  # No float has the digits to tell more apart.

# From a phase in periods, between -1/2 and 1/2, to the two features.
Waves = Callable[[ArrayBase], tuple[Any, Any]]


def _centred(phase: ArrayBase) -> ArrayBase:
    """The phase minus the nearest whole period. The subtraction is exact."""
    return phase - round(phase)


def _phase(
    x: ArrayBase, frequency: ArrayBase | float, shift: ArrayBase | float | None
) -> ArrayBase:
    """`x * frequency + shift`, centred. The shift comes last, so high octaves keep its digits."""
    phase = _centred(x * frequency)
    return phase if shift is None else _centred(phase + shift)


def _working_class(operation: str, x: ArrayBase) -> Any:
    """The class to compute phases in. Float16 would overflow in the higher octaves."""
    if not x._dtype.is_float:
        raise OperandError(f"{operation}(): this takes floats, not {x._dtype}. Convert them first.")
    return x._family[working_type(x._dtype)]


def _waves(
    options: tuple[str, Waves, int, str],
    inputs: Sequence[FlatArray],
    parameters: Sequence[FlatArray],
) -> list[FlatArray]:
    operation, waves, octaves, shift = options
    cls, wide = type(inputs[0]), _working_class(operation, inputs[0])
    shifts = [math.remainder(i * float.fromhex(shift), 1) or None for i in range(octaves)]
    return [
        cast(cls, feature)
        for x in map(wide, inputs)
        for octave in range(octaves)
        for feature in waves(_phase(x, 2.0**octave, shifts[octave]))
    ]


class _WaveEncoding(Layer):
    @staticmethod
    def _waves(phase: ArrayBase) -> tuple[ArrayBase, ArrayBase]:
        raise NotImplementedError

    def __init__(self, octaves: int = 0, shift: float = 0) -> None:
        name = describe(self)
        octaves = int(require_size(name, "octaves", octaves))
        self.octaves = require_few(name, "octaves", octaves, _MOST_OCTAVES)
        self.shift, self.channels = require_number(name, "shift", shift), UNKNOWN
        if not math.isfinite(self.shift):
            raise ValueError(f"{name}(): shift is {shift}. Pass a finite number of periods.")

    def _features(self) -> int:
        """How many features each input gives."""
        if self.octaves < 1:
            raise SizeError(f"{describe(self)}(): there are no octaves. Pass 1 or more.")
        return 2 * self.octaves

    def _alloc(self, dtype: type[ArrayBase], size: int, rng: Generator, /) -> tuple[Self, int]:
        result = copy.copy(self)
        result.channels = size
        return result, max(size * self._features(), UNKNOWN)

    def _stage(self) -> Stage:
        octaves, shift = self._features() // 2, float(self.shift).hex()
        return Stage(_waves, (describe(self), type(self)._waves, octaves, shift))

    def _on_array(self, x: ArrayBase) -> Tensor:
        name, features = describe(self), self._features()
        if not isinstance(x, Tensor) or x.ndim not in (1, 2):
            raise OperandError(
                f"{name}(): got {an_instance(x)} of shape {x.shape}. Pass an nn.CoopVec, or a "
                "tensor with the features first and the samples last."
            )
        wide, octaves = _working_class(name, x), range(self.octaves)
        column = (self.octaves, 1)[: x.ndim]
        frequencies = wide([2.0**i for i in octaves], column)
        shifts = wide([math.remainder(i * self.shift, 1) for i in octaves], column)
        pair = type(self)._waves(_phase(wide(x)[:, None], frequencies, shifts))
        return type(x)(reshape(stack(pair, axis=2), (x.shape[0] * features, *x.shape[1:])))

    def __repr__(self) -> str:
        return f"{describe(self)}({self.octaves}, shift={self.shift})"


class SinEncode(_WaveEncoding):
    """For each input `x` and each octave `i`, the sine and the cosine of a phase.

    That is `2**i * x + i * shift`, in periods. So there are `2 * octaves` features for each input,
    and they repeat outside [0, 1].
    """

    @staticmethod
    def _waves(phase: ArrayBase) -> tuple[ArrayBase, ArrayBase]:
        return sincos(phase * math.tau)


class TriEncode(_WaveEncoding):
    """`SinEncode` with triangle waves, which have the same peaks and zeros and cost less."""

    @staticmethod
    def _waves(phase: ArrayBase) -> tuple[ArrayBase, ArrayBase]:
        return fma(abs(_centred(phase - 0.25)), -4, 1), fma(abs(phase), -4, 1)


def _looked_up(
    lookup: Lookup, inputs: Sequence[FlatArray], parameters: Sequence[FlatArray]
) -> list[FlatArray]:
    require_dimension(lookup.operation, len(lookup.levels[0].hash.factors), len(inputs))
    return look_up(lookup, [*parameters, inputs[0]._family[BOOL](True), *inputs])


class HashEncodingLayer(Layer):
    """A `HashGridEncoding` or a `PermutoEncoding`, as a layer.

    The table stays the encoding's. It is not among the network's parameters, and `alloc`, `pack`
    and `tracejit.copy` give networks that share it.
    """

    def __init__(self, encoding: HashEncoding) -> None:
        if not isinstance(encoding, HashEncoding):
            raise OperandError(
                f"HashEncodingLayer(): got {shown(encoding)}. Pass a HashGridEncoding or a "
                "PermutoEncoding."
            )
        self.encoding = encoding

    @property
    def data(self) -> FlatArray:
        """The encoding's table."""
        return self.encoding.data

    def _alloc(self, dtype: type[ArrayBase], size: int, rng: Generator, /) -> tuple[Self, int]:
        return copy.copy(self), self.encoding.n_output_features

    def _stage(self) -> Stage | None:
        encoding = self.encoding
        if not encoding._is_standard():
            return None
        return Stage(_looked_up, encoding._lookup, [encoding._table(describe(encoding), self.data)])

    def _on_array(self, x: Any) -> ArrayBase:
        features = self.encoding(x)
        if not isinstance(x, Tensor):
            return CoopVec(features)
        tensor = features._family.tensors[features._dtype](features)
        return reshape(tensor, (len(features), *x.shape[1:]))

    def __repr__(self) -> str:
        return f"{describe(self)}({self.encoding!r})"
