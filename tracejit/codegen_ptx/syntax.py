"""How PTX writes types, constants and names.

Registers have 32 or 64 bits, or are predicates. A narrower integer is kept extended to 32 bits as
its sign says, and a float16 is kept as a uint16.
"""

from __future__ import annotations

from tracejit.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT16, DType


def bits(dtype: DType) -> str:
    """The untyped name of the register that holds a value."""
    return "pred" if dtype is BOOL else "b64" if dtype.bits == 64 else "b32"


def register(dtype: DType) -> str:
    return f"f{dtype.bits}" if dtype in (FLOAT32, FLOAT64) else bits(dtype)


def exact(dtype: DType) -> str:
    """The type at its own width, as memory has it."""
    dtype = UINT16 if dtype is FLOAT16 else dtype
    return f"{'f' if dtype.is_float else 's' if dtype.is_signed else 'u'}{dtype.bits}"


def extended(dtype: DType) -> str:
    """The type at its register's width, as arithmetic has it."""
    return exact(dtype)[0] + bits(dtype)[1:]


def constant(dtype: DType, data: bytes) -> str:
    if dtype in (FLOAT32, FLOAT64):
        prefix = "0f" if dtype is FLOAT32 else "0d"
        return f"{prefix}{dtype.unsigned.decode(data):0{2 * dtype.size}X}"
    number = int((UINT16 if dtype is FLOAT16 else dtype).decode(data))
    return str(number) if abs(number) < 2**31 else f"0x{number % 2 ** int(bits(dtype)[1:]):X}"


def identifier(name: str) -> str:
    return name.replace(".", "_")
