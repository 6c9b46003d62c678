"""No public call with wrong types, shapes or values ends the process or shows an internal error.

The sweep finds the API by itself, and puts odd values in each place of a call that otherwise works.
By default it draws one for each place. `MISUSE=all` tries and evaluates them all, which takes some
twenty minutes. Any other value does that for the names that it matches, as in `MISUSE='xp.fft'`.
"""

import os

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.misuse.sweep import described, sweep
from tests.support.misuse.values import Namespace
from tests.support.misuse.verdicts import fault_in
from tests.support.systems import on_linux
from tracejit.llvm import Array0f, ArrayXf, Float, UInt32
from tracejit.numpy import core

pytestmark = pytest.mark.only("cpu")

# The first needs a cluster, and the others cannot be made directly.
WITHOUT_A_WORKING_CALL = {"distributed.sharded", "hashgrid.HashEncoding", "random.Generator"}


@on_linux
def test_the_whole_api_refuses_bad_arguments_in_its_own_words():
    wanted = os.environ.get("MISUSE")
    options = {"pattern": wanted.removeprefix("all")} if wanted else {"tried": 1, "evaluated": 0.04}
    summary, faults = sweep(**options)
    assert not faults, described(faults)
    lost = set(summary["unguessed"]) - WITHOUT_A_WORKING_CALL
    assert not lost, f"No guess was a call that works. Add {lost} to EXAMPLES in values.py."
    if not options.get("pattern"):
        assert summary["targets"] > len(tj.__all__) + len(vars(xp)) + len(tj.llvm.ad.__all__)
        assert summary["evaluated"] > 50


@on_linux
def test_the_sweep_reports_a_death_and_goes_on_to_a_changed_flag():
    dying = "__import__('os').abort"
    careless = "(lambda: [tj.set_flag(tj.JitFlag.FastMath, False), tj.sin(None)])"
    _, faults = sweep(planted=[dying, careless], tried=1)
    assert {(call, place) for call, _, place in faults} == {
        (f"{dying}()", "the process"),
        (f"{careless}()", "the state"),
    }


@pytest.mark.parametrize(
    ("call", "is_internal"),
    [
        (lambda: core.parts(None), True),
        (lambda: core.require_shape("zeros", ("a", "b")), True),
        (lambda: core._from_typed(), True),
        (lambda: tj.sin(None), False),
        (lambda: tj.sin(), False),
        (lambda: tj.binary_search(0, 4, lambda index: index.no_such_thing), False),
    ],
)
def test_errors_from_inside_are_told_from_refusals(call, is_internal):
    with pytest.raises((AttributeError, TypeError)) as caught:
        call()
    fault = fault_in(caught.value)
    assert bool(fault) == is_internal, fault


REFUSALS = {
    "tj.copy(cyclic())": r"copy\(\): a list here contains itself",
    "tj.zeros_like([Float(1), deep()])": r"zeros_like\(\): .* nested more than 100 deep",
    "Float(1) + cyclic()": r"add\(\): a list here contains itself",
    "Float(range(2**62))": r"Float\(\): range\(0, \d+\) is too long .* use arange",
    "tj.sum(Float(1), axis=deep())": r"sum\(\): axis is \[\[\[\[\.\.\.\]\]\]\], and",
    "tj.array_split(Float(1), 2**40)": r"array_split\(\): the number of sections is 1099511627776",
    "tj.polar_decomp(Matrix3f(1), 2**40)": r"polar_decomp\(\): .* steps is 1099511627776",
    "tj.det(Matrix3f)": r"det\(\): got the class Matrix3f",
    "Float(1, 2)[::0]": r"Float.__getitem__\(\): .* a step that is not 0",
    "Array3f(1)[1.5:]": r"Array3f.__getitem__\(\): cannot index with slice\(1.5",
    "scalar.Array3f(1)[0, 0]": r"more indices than axes",
    "tj.reshape(Float(1), 1, size=2)": r"reshape\(\): .* keyword argument 'size'",
    "tj.CustomOp().grad_out()": r"only be reached from eval\(\)",
    "tj.ones(TensorXf, (1,) * 70).numpy()": r"70 axes",
    "tj.tile(Float(1), (0, 2**62)).numpy()": r"NumPy cannot have the shape",
    "xp.sum(xp.ones(2), axis=1.5)": r"sum\(\): axis must be an integer, and is the float 1.5",
    "xp.asarray([[1, 2], [3]])": r"asarray\(\): cannot make an array from \[\[1, 2\], \[3\]\]",
    "xp.pow.at(xp.arange(3), [2], 10**30)": r"not a supported type",
    "xp.sin(xp.ones(2), dtype=5)": r"sin\(\): 5 is not a supported type",
    "tj.format(deep())": r"format\(\): a value is nested deeper",
    # Each of these would otherwise give a wrong answer, and no error.
    "tj.arange(Float, 1, 4, size=9)": r"arange\(\): got size, and also start or stop",
    "tj.has_backend('llvm')": r"has_backend\(\): 'llvm' is not a JitBackend",
    "tj.if_stmt((), [Bool(False)], int, int)": r"if_stmt\(\): the condition is a list of masks",
    "tj.while_loop((), lambda: (Bool(False),), int)": r"while_loop\(\): .* a tuple of masks",
}


@pytest.mark.parametrize("source", REFUSALS)
def test_a_refusal_names_the_operation_and_the_value(source):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=REFUSALS[source]):
        Namespace().value(source)


def test_a_scatter_of_no_components_changes_nothing():
    target = Float(1, 2, 3)
    tj.scatter(target, Array0f(), UInt32(2, 0))
    tj.scatter_add(target, ArrayXf(), UInt32(2, 0))
    assert list(target) == [1, 2, 3]


def test_directions_from_any_number_of_angles_have_a_shape():
    theta = np.array([[0.5], [1.0]])
    expected = [np.sin(theta) * np.cos(2), np.sin(theta) * np.sin(2), np.cos(theta)]
    np.testing.assert_allclose(tj.sphdir(ArrayXf(0.5, 1), 2).numpy(), expected, rtol=1e-6)
    assert tj.sphdir(ArrayXf(0.5), ArrayXf(1, 2)).numpy().shape == (3, 2, 1)


@pytest.mark.parametrize(
    "source",
    [
        "xp.logspace(0, 3, 4, base=1j)",
        "xp.fft.rfftn(xp.eye(3), axes=(0, 0))",
        "xp.asarray('text' in xp.ones(3))",
        "xp.round(xp.arange(3), 400)",
    ],
)
def test_odd_arguments_that_numpy_takes_give_its_answer(source):
    got, expected = Namespace().value(source), eval(source, {"xp": np})
    assert got.shape == expected.shape
    np.testing.assert_allclose(np.asarray(got), expected, atol=1e-12)


@pytest.mark.parametrize("condition", [[[True], [True, False]], range(2**62), 1])
def test_an_assertion_refuses_what_is_no_condition(condition):
    tj.set_flag(tj.JitFlag.Debug, True)
    with pytest.raises(RuntimeError, match=r"assert_true\(\)"):
        tj.assert_true(condition)
