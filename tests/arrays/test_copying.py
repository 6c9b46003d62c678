"""A deep copy has the original's values and sharing, and gradients of its own."""

import copy
import pickle

import numpy as np
import pytest

import tracejit as tj
import tracejit.numpy as xp
from tracejit.auto.ad import PCG32, Array2f, Float, TensorXf, Texture1f, Texture1f8u, UInt32
from tracejit.functional import grad, jvp
from tracejit.opt import SGD

KINDS = {
    "flat": lambda: Float(1, 2),
    "vector": lambda: Array2f(1, 2),
    "tensor": lambda: TensorXf([[1, 2]]),
    "numpy": lambda: xp.asarray([[1.0], [2.0]]),
}


def listed(x):
    return np.ravel(x).tolist()


def tracked(x):
    tj.enable_grad(x)
    return x


def pickled(x):
    return pickle.loads(pickle.dumps(x))


@pytest.mark.parametrize("kind", KINDS)
def test_the_copy_of_an_input_is_an_input(kind):
    x = tracked(KINDS[kind]())
    tj.backward(x * 10)
    with tj.suspend_grad():
        twin, other_handle = copy.deepcopy([x, copy.copy(x)])
    tj.backward(twin * other_handle)
    assert (listed(tj.grad(x)), listed(tj.grad(twin))) == ([10, 10], [12, 14])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
@pytest.mark.parametrize("kind", KINDS)
def test_training_a_copy_leaves_the_original_alone(kind, clone, order):
    opt = SGD(0.5, {"w": KINDS[kind]()})
    twin, model = clone((opt, {"w": opt["w"]})[::order])[::order]
    assert model["w"] is twin["w"]
    tj.backward(model["w"] * 2)
    opt.step()
    twin.step()
    assert (listed(opt["w"]), listed(twin["w"])) == ([1, 2], [0, 1])


def test_a_shallow_copy_of_an_optimiser_has_its_own_parameters(mode):
    opt, twins = SGD(0.5, {"w": Float(1, 2)}), []
    tj.backward(opt["w"] * 2)
    twins.append(copy.copy(opt))
    tj.if_stmt((), Float(1, 2) > 0, lambda: twins.append(copy.deepcopy(opt)), lambda: None)
    for twin in twins:
        tj.backward(twin["w"] * 2)
        twin.step()
        assert listed(twin["w"]) == [-1, 0]
    opt.step()
    assert listed(opt["w"]) == [0, 1]


class Tripled(tj.CustomOp):
    def eval(self, x):
        return 3 * x

    def backward(self):
        self.set_grad_in("x", 3 * self.grad_out())


def cubed(x):
    return tj.while_loop(
        (UInt32(0, 0), Float(x)), lambda i, y: i < 2, lambda i, y: (i + 1, y * x), max_iterations=2
    )[1]


COMPUTED = {
    "product": (lambda x: x * x, [2, 4]),
    "result": (lambda x: tj.exp2(x) / np.log(2), [2, 4]),
    "gather": (lambda x: tj.gather(Float, x, UInt32(1, 1)), [0, 2]),
    "custom": (lambda x: tj.custom(Tripled, x), [3, 3]),
    "loop": (cubed, [3, 12]),
    "view": (lambda x: xp.asarray(x)[::-1][:1], [0, 1]),
    "broadcast": (lambda x: xp.broadcast_to(xp.asarray(x * 2), (3, 2)), [6, 6]),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", COMPUTED)
def test_a_computed_array_follows_the_inputs_that_are_copied_with_it(name, order):
    function, wanted = COMPUTED[name]
    x, outside = tracked(Float(1, 2)), tracked(Float(5))
    y = function(x)
    twin_x, twin_y, twin_z = copy.deepcopy([x, y, outside * 7][::order])[::order]
    assert listed(twin_y) == listed(y)
    tj.backward([twin_y, twin_z])
    assert listed(twin_x.grad) == pytest.approx(wanted)
    assert (listed(x.grad), listed(outside.grad)) == ([0, 0], [7])
    tj.backward(y)
    assert listed(x.grad) == pytest.approx(wanted)


def test_forward_mode_through_a_copied_loop():
    x = tracked(Float(1, 2))
    twin_y, twin_x = copy.deepcopy((cubed(x), x))
    tj.forward(twin_x)
    assert listed(twin_y.grad) == [3, 12]


def test_a_computed_array_alone_is_copied_with_derivative_one():
    x = tracked(Float(1, 2))
    tj.backward(copy.deepcopy(x * x))
    assert listed(x.grad) == [2, 4]


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_is_the_identity_in_a_differentiated_function(kind):
    x, weight = KINDS[kind](), tracked(Float(1))

    def squares(x):
        a, _, b = copy.deepcopy((x * x, weight, x))
        return (xp if kind == "numpy" else tj).sum(a * b, axis=None)

    def total_slope(x):
        return (xp if kind == "numpy" else tj).sum(grad(squares)(x), axis=None)

    assert listed(grad(squares)(x)) == [3, 12]
    assert listed(grad(total_slope)(x)) == [6, 12]
    assert listed(jvp(copy.deepcopy, (x,), (x,))[1]) == [1, 2]


def test_a_copy_is_the_identity_in_a_branch(mode):
    x = tracked(Float(1, 2))
    tj.backward(tj.if_stmt((x,), x > 1, lambda y: copy.deepcopy(y) * copy.deepcopy(x), Float))
    assert listed(x.grad) == [1, 4]


def test_parts_stay_parts_of_their_wholes():
    vector, tensor, texture, pcg = Array2f(1, 2), TensorXf([1]), Texture1f([[1]]), PCG32(2)
    wholes = vector, tensor, texture, pcg
    twins, parts = copy.deepcopy((wholes, (vector.y, tensor.array, texture.tensor(), pcg.state)))
    found = twins[0].y, twins[1].array, twins[2].tensor(), twins[3].state
    assert list(map(id, found)) == list(map(id, parts))
    twins[3].next_uint32()
    assert listed(pcg.next_uint32()) == listed(PCG32(2).next_uint32())


@pytest.mark.parametrize("is_tracked", [False, True])
def test_copies_of_numpy_views_share_no_elements(is_tracked):
    def program(library):
        x = library.asarray([1.0, 2, 3])
        if is_tracked and library is xp:
            tj.enable_grad(x)
        twins = copy.deepcopy([x, x[1:], library.broadcast_to(x, (2, 3)), library.asarray(1.0)])
        twins[1][0] = twins[2][0, 0] = 9
        box = twins[3]
        box += 1
        return list(map(listed, [x, *twins]))

    assert program(xp) == program(np)


def test_a_view_of_an_input_has_its_own_gradient():
    x = tracked(xp.asarray([1.0, 2, 3]))
    twin = copy.deepcopy(x[1:])
    tj.backward(twin * twin)
    assert (listed(tj.grad(x)), listed(tj.grad(twin))) == ([0, 0, 0], [4, 6])


def test_a_subclass_keeps_its_attributes():
    class Radiance(Float):
        pass

    x = Radiance(1, 2)
    x.units = ["W"]
    twin = copy.deepcopy(x)
    assert (type(twin), twin.units) == (Radiance, ["W"]) and twin.units is not x.units


def test_the_texels_of_a_copied_model_are_the_copied_parameter():
    opt = SGD(1, {"texels": TensorXf([[1], [3]])})
    texture, twin = copy.deepcopy((Texture1f(opt["texels"]), opt))
    tj.backward(texture.eval([0.5]))
    opt.step()
    twin.step()
    assert (listed(opt["texels"]), listed(twin["texels"])) == ([1, 3], [0.5, 2.5])


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_of_a_texture_is_independent(clone):
    texture = Texture1f8u([[255]], srgb=True)
    twin = clone(texture)
    texture.set_value([0])
    assert listed(twin.eval([0.5])) == [1]


def test_a_frozen_function_copies_an_input_as_any_other_would():
    @tj.freeze
    def slope(x):
        twin = copy.deepcopy(x)
        tj.backward(twin * twin)
        return twin.grad

    for start in (1, 3, 5):
        x = tracked(Float(start, 2))
        assert (listed(slope(x)), listed(x.grad)) == ([2 * start, 4], [0, 0])
