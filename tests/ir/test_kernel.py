"""The builder, printer, verifier and interpreter, on kernels written by hand."""

import numpy as np
import pytest

from tracejit.codegen_llvm.machines import LEVELS
from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.builder import Builder
from tracejit.ir.dtypes import FLOAT16, FLOAT32, INT32, INT64
from tracejit.ir.interpreter import interpret
from tracejit.ir.printer import print_kernel
from tracejit.ir.sizes import DOMAIN
from tracejit.ir.verifier import InvalidKernelError, verify

TARGET = LEVELS["sse2"].target


def build(body, dtype=FLOAT32):
    b = Builder(TARGET)
    data = b.parameter("data", dtype, k.Role.BUFFER, 0)
    with b.stage("main", 1):
        body(b, data, b.size("size", DOMAIN))
    return b.finish(workers=1)


def scale_and_total(b, data, size):
    total = b.variable("total", b.constant(0, FLOAT32, k.VARYING))
    with b.range("i", 0, size, b.lanes) as i:
        x = b.load_packet(data, i)
        total.set(total.get() + x * (size.cast(FLOAT32) * 1 + (b.constant(2, FLOAT32) * 3)))
        x - 5  # Nothing uses this.
    b.store_packet(data, 0, total.get())


def test_listing_shows_folding_hoisting_and_dead_code_removed():
    assert print_kernel(build(scale_and_total)).splitlines() == [
        "kernel of 4 lanes",
        "  size %size: int64",
        "  buffer %data: float32",
        "stage main, in 1 tasks:",
        "  %total: float32[] = variable 0.0",
        "  %i: int64 = variable 0",
        "  %cast: float32 = cast %size",
        "  %add: float32 = add %cast, 6.0",
        "  %splat: float32[] = splat %add",
        "  loop:",
        "    %read: int64 = read %i",
        "    %lt: bool = lt %read, %size",
        "    while %lt",
        "    %load: float32[] = load %data, %read, True",
        "    %read.2: float32[] = read %total",
        "    %mul: float32[] = mul %load, %splat",
        "    %add.2: float32[] = add %read.2, %mul",
        "    write %total, %add.2",
        "    %i.next: int64 = add %read, 4",
        "    write %i, %i.next",
        "  %read.3: float32[] = read %total",
        "  store %data, 0, True, %read.3",
    ]


def test_interpreter_runs_loops_and_refuses_stray_accesses():
    kernel, data = build(scale_and_total), np.arange(8, dtype=np.float32)
    verify(kernel)
    interpret(kernel, [np.array([8]), data], [1], 1)
    np.testing.assert_array_equal(data[:4], np.array([4, 6, 8, 10]) * 14)
    with pytest.raises(IndexError):
        interpret(kernel, [np.array([12]), data], [1], 1)


def test_equal_values_merge_but_signed_zeros_do_not():
    def body(b, data, size):
        x = b.load(data, 0)
        assert x * x is x * x
        assert x + -0.0 is x and x + 0.0 is not x
        assert (x * 0).number is None and (size * 0).number == 0

    build(body)


def test_nothing_is_hoisted_out_of_a_branch():
    def body(b, data, size):
        with b.when(size > 3, "rare"):
            b.store(data, size * size, 1)

    (_, branch) = build(body).stages[0].body
    assert [value.op for value in branch.blocks[0]] == [ops.MUL, k.STORE]


def escapes_its_block(b, data, size):
    with b.when(size > 0, "inner"):
        x = b.load(data, 0)
    b.store(data, 0, x)


def loops_for_ever(b, data, size):
    with b.loop("endless"):
        b.store(data, 0, 1)


@pytest.mark.parametrize(
    "body, complaint",
    [
        (escapes_its_block, "out of scope"),
        (loops_for_ever, "needs one `while`"),
        (lambda b, data, size: b.store(data, 0, size), "wrong type"),
        (lambda b, data, size: b.store(data, size.cast(INT32) + size, 0), "wrong type"),
        (lambda b, data, size: b.store(data, 0, b.load_packet(data, 0)), "wrong type"),
        (lambda b, data, size: b.store(data, 0, b.apply(ops.SIN, b.load(data, 0))), "expanded"),
        (lambda b, data, size: b.store(data, 0, size.bitcast(FLOAT32)), "changes the width"),
        (lambda b, data, size: b.atomic(ops.MUL, data, size, b.load(data, 0)), "does not exist"),
        (lambda b, data, size: b.store(data, size.cast(FLOAT16).cast(INT64), 0), "expanded"),
    ],
)
def test_verifier_finds_planted_faults(body, complaint):
    with pytest.raises(InvalidKernelError, match=complaint):
        verify(build(body))
