"""Memory that each lane has for itself while a region runs."""

from __future__ import annotations

from abc import ABC, abstractmethod

from tracejit.compiler.places import Place
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import BOOL, FLOAT16, INT32, UINT16, UINT32, DType
from tracejit.ir.kernel import Value


class LocalMemory(ABC):
    """An array for each lane. Narrow types are kept in 32 bits, since no CPU gathers less.

    A subclass implements `read` and `write`, on elements of the type `stored`.
    """

    def __init__(self, b: Builder, dtype: DType) -> None:
        self.b, self._dtype = b, dtype
        self.stored = dtype if dtype.size >= UINT32.size else UINT32
        self._bits = UINT16 if dtype is FLOAT16 else dtype

    @abstractmethod
    def read(self, index: Value, mask: Value) -> Value: ...

    @abstractmethod
    def write(self, index: Value, mask: Value, value: Value) -> None: ...

    def load(self, place: Place) -> Value:
        found = self.read(place.index.cast(INT32), place.mask)
        return found.cast(self._bits).bitcast(self._dtype)

    def store(self, place: Place, value: Value) -> None:
        value = value.bitcast(self._bits).cast(self.stored)
        self.write(place.index.cast(INT32), place.mask, value)

    def _row(self, number: Value | int) -> Place:
        return Place(self.b.coerce(number, INT32), self.b.constant(True, BOOL))

    def load_row(self, number: Value | int) -> Value:
        """The element at one index for all lanes."""
        return self.load(self._row(number))

    def store_row(self, number: Value | int, value: Value) -> None:
        self.store(self._row(number), value)
