"""The text of a few graphs after each pass, and what the verifier makes of broken ones."""

from textwrap import dedent

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tracejit.auto import Float, UInt32
from tracejit.codegen_llvm.machines import LEVELS
from tracejit.compiler.nests.forming import form_nests
from tracejit.compiler.printing import print_graph, print_steps
from tracejit.compiler.schedule import schedule
from tracejit.compiler.verifying import InvalidGraphError, verify_graph, verify_steps
from tracejit.ir.dtypes import INT32
from tracejit.runtime.walk import Walk

pytestmark = pytest.mark.only("cpu")


def traced(array):
    walk = Walk([getattr(array, "_stored", lambda: array)()._node])
    graph = walk.graph()
    walk.forget()
    return graph, walk.sizes


def nested(array):
    return form_nests(*traced(array), LEVELS["avx2"].target)[0]


def ones(*shape):
    return xp.asarray(np.ones(shape, np.float32))


def assert_text(found, wanted):
    assert found == dedent(wanted).lstrip("\n")


def shares(x):
    return x / xp.sum(x, axis=1, keepdims=True)


def test_a_traced_graph():
    assert_text(
        print_graph(traced(shares(ones(40, 300)))[0]),
        """
        %0: float32[#1] = buffer
        %1: float32[#6] = reduce<op=add counter=int32 blocked> %0
        %2: float32[#1] = view<rank=2 stride=0 repeats is_long has_runs> %1
        %3: float32[#1] = div %0, %2
        return %3
        """,
    )


def test_lanes_share_a_long_row():
    assert_text(
        print_graph(nested(shares(xp.exp(ones(40, 300))))),
        """
        %0: float32[#5] = buffer
        %1: float32[#5] = nest<0> %0
          parallel i0 < $0:
            for i3 < $3 (lanes):
              e0 = in0[i0*$4 + i3 + $5]
              e1 = exp e0
              local0[i3] = e1
            e4 = add over i2 < $2 (lanes, sum in lane runs):
              e3 = local0[i2]
              yield e3
            for i1 < $1 (lanes):
              e2 = local0[i1]
              e5 = div e2, e4
              out0[i0*$7 + i1] = e5
        return %1
        """,
    )


def test_a_short_row_is_unrolled_and_each_lane_has_one():
    assert_text(
        print_graph(nested(shares(ones(40, 2)))),
        """
        %0: float32[#1] = buffer
        %1: float32[#1] = nest<0> %0
          parallel i0 < $0 (lanes):
            local0 = transposed in0[i0*$1 + $2] x 2
            e0 = local0[0]
            e1 = local0[1]
            e2 = 0.0
            e3 = add e0, e2
            e4 = add e1, e3
            e5 = div e0, e4
            e6 = div e1, e4
            local1[0] = e5
            local1[1] = e6
            transposed out0[i0*$3] x 2 = local1
        return %1
        """,
    )


def test_a_product_is_tiled_and_its_small_factor_computed_first():
    assert_text(
        print_graph(nested(xp.tanh(ones(100, 12) @ (ones(12, 20) - 1)))),
        """
        %0: float32[#1] = buffer
        %1: float32[#0] = literal
        %2: float32[#1] = sub %0, %1
        %3: float32[#11] = buffer
        %4: float32[#3] = nest<0> %2, %3
          parallel i0 < $0 (lanes):
            local0 = transposed in1[i0*$4 + $5] x $6
            for i1 < $1 (tile 8):
              e2 = muladd over i2 < $2:
                e0 = local0[i2]
                e1 = in0[i1 + i2*$7 + $8]
                yield e0, e1
              e3 = tanh e2
              local1[i1] = e3
            transposed out0[i0*$9] x $11 = local1
        return %4
        """,
    )


def test_too_few_rows_stay_flat():
    graph = nested(shares(ones(3, 300)))
    assert_text(
        print_steps(graph, schedule(graph)),
        """
        kernel over #1:
          %0: float32 = buffer
          %1: float32 = reduce<op=add counter=int32 blocked> %0
          store %1
        kernel over #1:  # it needs the finished result of a reduction
          %0: float32 = buffer
          %1: float32 = buffer
          %2: float32 = view<rank=2 stride=0 repeats is_long has_runs like=2> %1
          %3: float32 = div %0, %2
          store %3
        """,
    )


def test_a_costly_source_of_a_gather_is_stored():
    x = Float(1, 2, 3)
    graph, _ = traced(tj.gather(Float, tj.sin(tj.exp(x)), UInt32(0, 2)))
    assert_text(
        print_steps(graph, schedule(graph)),
        """
        kernel over #2:
          %0: float32 = buffer
          %1: float32 = exp %0
          %2: float32 = sin %1
          store %2
        kernel over #1:  # it reads an earlier kernel's result at other indices, or broadcasts it
          %2: float32 = buffer
          %3: uint32 = buffer
          %4: bool = literal
          %5: float32 = gather<checked row_length=1 column=0> %2, %3, %4
          store %5
        """,
    )


def test_the_verifier_finds_faults():
    graph, sizes = traced(ones(4, 6)[1:, 1:] + 1)
    wrong = [graph.terms[0]._replace(dtype=INT32), *graph.terms[1:]]
    with pytest.raises(InvalidGraphError, match="its type is wrong"):
        verify_graph(graph._replace(terms=wrong), sizes)
    with pytest.raises(InvalidGraphError, match="it reads outside"):
        verify_graph(graph, [x + (x == 7) for x in sizes])
    graph, sizes = traced(shares(ones(40, 300)))
    with pytest.raises(InvalidGraphError, match="before it is stored"):
        verify_steps(graph, schedule(graph)[::-1])
    graph, numbers = form_nests(graph, sizes, LEVELS["avx2"].target)
    with pytest.raises(InvalidGraphError, match="reads outside"):
        verify_graph(graph, [*sizes, *[x + (x == 40) for x in numbers]])
