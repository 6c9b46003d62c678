"""Instructions on rows. Each lane has a load or a store of its own, and shuffles do the rest.

Rows count as four elements, and every fourth lane's are joined into one packet. Turning those four
packets into columns then never moves an element out of its group of four, which is what is cheap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tracejit.codegen_llvm.function import FunctionWriter, Text, scalar_type, vector_type
from tracejit.ir import kernel as k
from tracejit.ir.kernel import CPU_ROW, Value
from tracejit.ir.ops import Op

_ALL = range(CPU_ROW)


def _shuffle(f: FunctionWriter, kind: str, a: Text, b: Text, sources: Sequence[int | None]) -> Text:
    listed = ", ".join(f"i32 {'poison' if source is None else source}" for source in sources)
    text = f"shufflevector {a}, {b}, <{len(sources)} x i32> <{listed}>"
    return f.step("shuffle", vector_type(kind, len(sources)), text)


def _transposed(f: FunctionWriter, kind: str, packets: Sequence[Text]) -> list[Text]:
    """Exchanges the number of a packet with the place in a group. It is its own inverse."""

    def mixed(a: Text, b: Text, places: tuple[int, ...]) -> Text:
        groups = range(0, f.lanes, CPU_ROW)
        sources = [group + n % 4 + n // 4 * f.lanes for group in groups for n in places]
        return _shuffle(f, kind, a, b, sources)

    pairs, mixes = (packets[:2], packets[2:]), ((0, 4, 1, 5), (2, 6, 3, 7))
    halves = [[mixed(a, b, places) for a, b in pairs] for places in mixes]
    return [mixed(a, b, places) for a, b in halves for places in ((0, 1, 4, 5), (2, 3, 6, 7))]


def shared_indices(block: list[Value]) -> list[Value]:
    """The indices of row loads from an offset pointer, which `compiler.neighbours` reuses."""
    loads = (value for value in k.instructions(block) if value.op is k.LOAD_ROWS)
    return [load.operands[1] for load in loads if load.operands[0].op is k.OFFSET]


def spread(f: FunctionWriter, index: Value) -> list[Text]:
    """Extracts each lane's index as an i64. None is negative, so 32-bit ones go in pairs."""
    count = f.lanes * index.dtype.bits // 64
    words, indices = vector_type("i64", count), []
    vector = f.step("indices", words, f"bitcast {f.operand(index)} to {words}")
    for number in range(count):
        word = f.step("index", "i64", f"extractelement {vector}, i32 {number}")
        if index.dtype.bits == 64:
            indices.append(word)
        else:
            word = f.step("pair", "i64", f"freeze {word}")  # Or LLVM would extract each half.
            halves = f"and {word}, {2**32 - 1}", f"lshr {word}, 32"
            indices += [f.step("index", "i64", half) for half in halves]
    return indices


def _addresses(f: FunctionWriter, value: Value) -> list[Text]:
    """The address of each lane's row."""
    pointer, index = value.operands[:2]
    start = f"getelementptr {scalar_type(pointer.dtype)}, {f.operand(pointer)}"
    indices = f.spread.get(index) or spread(f, index)
    return [f.step(f"{pointer.name}.at", "ptr", f"{start}, {own}") for own in indices]


def _load_pairs(f: FunctionWriter, value: Value) -> list[Text]:
    """Loads rows of two 32-bit elements as 64-bit words. On AMD, a gather of those would stall."""
    kind, addresses, packets = scalar_type(value.dtype), _addresses(f, value), []
    for half in (0, 2):
        words = Text(vector_type("double", f.lanes // 2), "poison")
        for n in range(f.lanes // 2):
            address = addresses[n // 2 * CPU_ROW + half + n % 2]
            word = f.step("row", "double", f"load double, {address}, align 4")
            words = f.step("rows", words.type, f"insertelement {words}, {word}, i32 {n}")
        packet = vector_type(kind, f.lanes)
        packets.append(f.step("rows", packet, f"bitcast {words} to {packet}"))
    firsts = [g + n for g in range(0, f.lanes, CPU_ROW) for n in (0, 2, f.lanes, f.lanes + 2)]
    return [_shuffle(f, kind, packets[0], packets[1], [n + c for n in firsts]) for c in range(2)]


def _load(f: FunctionWriter, value: Value) -> None:
    kind, length = scalar_type(value.dtype), value.attribute
    if length == 2 and value.dtype.size == 4:
        f.columns[value] = _load_pairs(f, value)
        return
    padded = [column if column < length else None for column in _ALL]
    addresses = _addresses(f, value)

    def joined(lanes: range) -> Text:
        if len(lanes) > 1:
            halves = joined(lanes[: len(lanes) // 2]), joined(lanes[len(lanes) // 2 :])
            return _shuffle(f, kind, *halves, range(CPU_ROW * len(lanes)))
        short, address = vector_type(kind, length), addresses[lanes[0]]
        row = f.step("row", short, f"load {short}, {address}, align {value.dtype.size}")
        return row if length == CPU_ROW else _shuffle(f, kind, row, row, padded)

    f.columns[value] = _transposed(f, kind, [joined(range(n, f.lanes, CPU_ROW)) for n in _ALL])


def _column(f: FunctionWriter, value: Value) -> None:
    f.texts[value] = f.columns[value.operands[0]][value.attribute]


def _store(f: FunctionWriter, value: Value) -> None:
    dtype, columns = value.operands[0].dtype, list(map(f.operand, value.operands[3:]))
    kind, length = scalar_type(value.operands[3].dtype), len(columns)
    padding = [Text(columns[0].type, "poison")] * (CPU_ROW - length)
    packets = _transposed(f, kind, columns + padding)
    for lane, address in enumerate(_addresses(f, value)):
        packet, start = packets[lane % CPU_ROW], lane - lane % CPU_ROW
        row = _shuffle(f, kind, packet, packet, range(start, start + length))
        if value.operands[3].dtype is not dtype:
            wide = vector_type(scalar_type(dtype), length)
            row = f.step("row", wide, f"fpext {row} to {wide}")
        place = f"{address}, align {dtype.size}"
        if value.op is k.ADD_ROWS:
            old = f.step("old", row.type, f"load {row.type}, {place}")
            row = f.step(
                "sum", row.type, f"{'fadd' if dtype.is_float else 'add'} {old}, {row.name}"
            )
        f.line(f"store {row}, {place}")


RULES: dict[Op, Callable[[FunctionWriter, Value], None]] = {
    k.LOAD_ROWS: _load,
    k.COLUMN: _column,
    k.STORE_ROWS: _store,
    k.ADD_ROWS: _store,
}
