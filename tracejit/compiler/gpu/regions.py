"""A GPU's loops and local memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tracejit.compiler.regions import Regions
from tracejit.compiler.strategies.local import LocalMemory
from tracejit.compiler.strategies.sink import MakeSink
from tracejit.compiler.strategies.tiling import Tiling
from tracejit.compiler.terms import Output
from tracejit.compiler.values import Values
from tracejit.ir.builder import Builder, Variable
from tracejit.ir.dtypes import DType
from tracejit.ir.kernel import Value

_LOCAL_LIMIT = 2**19  # Bytes for each lane. Only the launch would fail, and not say why.


class GpuRegions(Regions):
    def __init__(self, values: Values, tiling: Tiling, kinds: Mapping[Output, MakeSink]) -> None:
        super().__init__(values, tiling, kinds)
        self._local_bytes: dict[int, int] = {}  # By term.

    @contextmanager
    def repeat(self, name: str, going: Variable) -> Iterator[None]:
        with self.b.loop(name):
            self.b.loop_while(self.b.any(going.get()))
            yield

    def local_memory(self, position: int) -> LocalMemory:
        term = self.terms[position]
        memory = GpuLocalMemory(self.b, f"local{position}", term.dtype, term.attribute)
        self._local_bytes[position] = term.attribute * memory.stored.size
        if (total := sum(self._local_bytes.values())) >= _LOCAL_LIMIT:
            raise MemoryError(
                f"alloc_local(): a kernel needs at least {total // 1024} KiB for each lane, and a "
                f"GPU has less than {_LOCAL_LIMIT // 1024}. Allocate fewer elements, or scatter "
                "into an array with a part for each lane."
            )
        return memory


class GpuLocalMemory(LocalMemory):
    def __init__(self, b: Builder, name: str, dtype: DType, rows: int) -> None:
        super().__init__(b, dtype)
        self._memory = b.private(name, self.stored, rows)

    def read(self, index: Value, mask: Value) -> Value:
        return self.b.gather(self._memory, index, mask)

    def write(self, index: Value, mask: Value, value: Value) -> None:
        self.b.scatter(self._memory, index, value, mask)
