import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracejit as tj
import tracejit.numpy as xp
from tests.support.processes import run_python
from tracejit.auto.ad import Float, TensorXf
from tracejit.functional import grad, hessian, jacobian, vmap

A, V = np.arange(6.0).reshape(2, 3) / 5, np.array([0.5, -1, 2])


def test_blocks_have_the_structure_of_the_result_and_then_of_the_arguments():
    found, aux = jacobian(lambda a, v: ({"y": a @ v, "n": v @ v}, "aux"), (0, 1), True)(A, V)
    assert aux == "aux"
    assert_allclose(np.asarray(found["y"][0]), np.eye(2)[:, :, None] * V)
    assert_allclose(np.asarray(found["y"][1]), A)
    assert_allclose(np.asarray(found["n"][0]), np.zeros((2, 3)))
    assert_allclose(np.asarray(found["n"][1]), 2 * V)


def test_hessian_of_two_arguments():
    (aa, av), (va, vv) = hessian(lambda a, v: xp.sum(xp.exp(a @ v)), (0, 1))(A, V)
    e = np.exp(A @ V)
    assert_allclose(np.asarray(vv), A.T @ (e[:, None] * A))
    assert_allclose(np.asarray(av), e[:, None, None] * (V[:, None] * A[:, None] + np.eye(3)))
    assert_allclose(np.asarray(va), np.moveaxis(np.asarray(av), 2, 0))
    assert aa.shape == (2, 3, 2, 3)


@pytest.mark.parametrize("wrap", [lambda f: f, tj.freeze])
def test_they_compose(wrap):
    cubes = wrap(lambda v: xp.sum(v**4))
    for _ in range(3):
        got = wrap(vmap(hessian(cubes)))(xp.asarray(A))
        assert_allclose(np.asarray(got), 12 * A[:, None] ** 2 * np.eye(3))
        assert_allclose(np.asarray(grad(lambda v: xp.trace(hessian(cubes)(v)))(V)), 24 * V)


def test_typed_arrays():
    found = jacobian(lambda x: x * tj.sum(x))(Float(1, 2))
    assert type(found) is TensorXf and found.numpy().tolist() == [[4, 1], [2, 5]]


def test_only_real_floats_have_one():
    with pytest.raises(TypeError, match=r"jacobian.*complex128"):
        jacobian(lambda v: v * 1j)(V)


def test_a_hessian_may_be_the_first_to_use_an_array_class():
    code = """
        import tracejit.numpy as xp
        from tracejit.functional import hessian, vmap

        print(vmap(hessian(lambda v: xp.sum(v**4)))(xp.asarray([[1.0, 2.0]])).tolist())
    """
    assert run_python(code).strip() == "[[[12.0, 0.0], [0.0, 48.0]]]"
