"""What a back end tells the compiler about a machine. The compiler expands whatever is lacking."""

from __future__ import annotations

from dataclasses import dataclass

from tracejit.ir.dtypes import DType
from tracejit.ir.ops import Op


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    lanes: int  # Elements in a packet: a power of two, 32 at most.
    atomics: frozenset[tuple[Op, DType]]  # What `ATOMIC` can do without a loop of ours.
    fma: bool = False  # `FMA` is one instruction.
    rounding: bool = False  # So are `FLOOR`, `CEIL`, `TRUNC` and `ROUND`.
    half_casts: bool = False  # `CAST` works between float16 and float32.
    permute: bool = False  # `PERMUTE` works, on 32-bit values.
    compress: bool = False  # `COMPRESS_STORE` works, on 32- and 64-bit values.
    task_size: int = 16384  # The most elements that a thread takes at a time.
