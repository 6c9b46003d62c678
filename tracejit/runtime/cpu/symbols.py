"""Finds the symbols that an object file needs.

MCJIT does not report one that it cannot resolve: the kernel would jump to address zero.
"""

from __future__ import annotations

import struct

_ELF_SYMBOL_TABLE = 2
_MACH_O_SYMBOL_TABLE = 2
_MACH_O_UNDEFINED_EXTERNAL = 1


def undefined_symbols(code: bytes) -> list[str]:
    """For 64-bit little-endian ELF and Mach-O, with names as C spells them."""
    return _in_elf(code) if code.startswith(b"\x7fELF") else _in_mach_o(code)


def _string(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _in_elf(code: bytes) -> list[str]:
    first, size, count = struct.unpack_from("<Q10xHH", code, 40)
    sections = [struct.unpack_from("<4xI16xQQI", code, first + n * size) for n in range(count)]
    return [
        _string(code, sections[strings][1] + name)
        for kind, start, length, strings in sections
        if kind == _ELF_SYMBOL_TABLE
        for name, section in struct.iter_unpack("<I2xH16x", code[start : start + length])
        if name and not section
    ]


def _in_mach_o(code: bytes) -> list[str]:
    position = 32
    for _ in range(struct.unpack_from("<I", code, 16)[0]):
        kind, length, start, count, strings = struct.unpack_from("<5I", code, position)
        if kind == _MACH_O_SYMBOL_TABLE:
            return [
                _string(code, strings + name).removeprefix("_")
                for name, flags in struct.iter_unpack("<IB11x", code[start : start + 16 * count])
                if flags == _MACH_O_UNDEFINED_EXTERNAL
            ]
        position += length
    return []
