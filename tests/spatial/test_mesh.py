"""A mesh among the other features: fusion, control flow, `freeze`, copies, and bad input."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
from tests.support import devices, triangles
from tests.support.triangles import ball, built, loose, rounded, soup, vectors
from tracejit.auto import Array3f, Array3f64, Array3i, Array3u, Float, UInt32, ad
from tracejit.spatial import Mesh, building
from tracejit.spatial.arrays import NOTHING

VERTICES, FACES = ball(2, bumps=0.2)
WAYS = rounded(np.random.default_rng(0).normal(size=(40, 3)))


def reach(vertices=VERTICES, faces=FACES):
    """From the origin, along each of the ways."""
    return triangles.hit_times(vertices[faces], np.zeros_like(WAYS), WAYS).min(1)


def test_queries_share_a_kernel_with_the_code_around_them(launches):
    mesh, ways = built(VERTICES, FACES), vectors(WAYS)
    launches()
    point = 0.5 * ways * mesh.intersect(0, ways).t
    total = tj.select(mesh.occluded(point, ways), mesh.closest_point(point).distance, -1)
    wanted = triangles.distances(VERTICES[FACES], 0.5 * WAYS * reach()[:, None]).min(1)
    assert_allclose(total, wanted, 1e-5)
    assert len(launches()) == 1


def test_in_loops_and_branches(mode):
    mesh, ways, turns = built(VERTICES, FACES), vectors(WAYS), np.arange(len(WAYS)) % 4

    def halve(turn, total):
        def go(total):
            return total + mesh.intersect(total * ways, ways).t / 2

        return turn + 1, tj.if_stmt((total,), turn != 1, go, lambda total: total)

    start = (UInt32(0), tj.zeros(Float, len(WAYS)))
    _, total = tj.while_loop(start, lambda turn, _: turn < UInt32(turns), halve)
    assert_allclose(total, reach() * np.array([0, 0.5, 0.5, 0.75])[turns], 1e-5)


def test_a_frozen_query_follows_refits_and_new_meshes():
    cast, ways = tj.freeze(lambda mesh, ways: mesh.intersect(0, ways).t), vectors(WAYS)
    assert_allclose(cast(mesh := built(VERTICES, FACES), ways), reach(), 1e-5)
    mesh.refit(vectors(VERTICES * [1, 2, 3]))
    assert_allclose(cast(mesh, ways), reach(VERTICES * [1, 2, 3]), 1e-5)
    assert_allclose(cast(built(*soup(250)), ways), reach(*soup(250)), 1e-4)
    assert cast.n_recordings == 1


def test_a_refit_inside_a_frozen_function_is_replayed_and_checked():
    mesh, ways = built(VERTICES, FACES), vectors(WAYS)

    @tj.freeze
    def step(vertices):
        mesh.refit(vertices)
        return mesh.intersect(0, ways).t

    for size in (2, 3, 4):
        assert_allclose(step(vectors(VERTICES * size)), reach() * size, 1e-5)
        assert_allclose(mesh.vertices.numpy().T, VERTICES * size, 1e-6)
    bad = VERTICES.copy()
    bad[17, 1] = np.nan
    with pytest.raises(ValueError, match=r"refit\(\): vertex 17 is not finite"):
        step(vectors(bad)).numpy()
    assert_allclose(step(vectors(VERTICES)), reach(), 1e-5)
    assert step.n_recordings == 1


def test_a_frozen_step_has_derivatives_by_the_vertices():
    mesh, ways = built(VERTICES, FACES), vectors(WAYS)

    @tj.freeze
    def gradient(vertices):
        vertices = ad.Array3f(vertices)
        tj.enable_grad(vertices)
        mesh.refit(vertices)
        tj.backward(mesh.intersect(0, ways).t)
        return tj.grad(vertices)

    for size in (1, 2, 3, 4):
        found = gradient(vectors(VERTICES * size)).numpy().T
        assert np.vdot(found, VERTICES) == pytest.approx(reach().sum(), rel=1e-5)
    assert gradient.n_recordings <= 2  # At first the mesh's vertices are not tracked.


def test_a_function_that_builds_a_mesh_runs_unfrozen():
    cast = tj.freeze(lambda vertices, faces: Mesh(vertices, faces).intersect(0, vectors(WAYS)).t)
    with pytest.warns(RuntimeWarning, match="building of a Mesh"):
        assert_allclose(cast(vectors(VERTICES), Array3u(FACES.T)), reach(), 1e-5)
    assert_allclose(cast(vectors(2 * VERTICES), Array3u(FACES.T)), 2 * reach(), 1e-5)


def test_a_mesh_shares_nothing_that_can_change():
    vertices, faces = vectors(VERTICES), Array3u(FACES.T)
    mesh = Mesh(vertices, faces)
    twins = [copy.copy(mesh), copy.deepcopy(mesh), pickle.loads(pickle.dumps(mesh))]
    for array in (vertices, faces, mesh.vertices, mesh.faces):
        array *= 0
    assert_array_equal(mesh.vertices.numpy().T, VERTICES)
    assert_array_equal(mesh.faces.numpy().T, FACES)
    mesh.refit(vertices)
    for twin in twins:
        assert_allclose(twin.intersect(0, vectors(WAYS)).t, reach(), 1e-5)
    assert repr(mesh) == "Mesh[vertices=66, faces=128]"


@pytest.mark.parametrize("value", [np.nan, np.inf, -2e36])
def test_a_bad_vertex_is_named_and_changes_nothing(value):
    mesh, bad = built(VERTICES, FACES), VERTICES.copy()
    bad[[40, 50]] = 1, value, 2
    words = rf"\(\): vertex 40 is \(1, {value:g}, 2\)".replace("+", r"\+")
    with pytest.raises(ValueError, match=f"Mesh{words}"):
        built(bad, FACES)
    with pytest.raises(ValueError, match=f"refit{words}"):
        mesh.refit(vectors(bad))
    assert_allclose(mesh.intersect(0, vectors(WAYS)).t, reach(), 1e-5)


@pytest.mark.parametrize(("cls", "index"), [(Array3u, 66), (Array3i, -1)])
def test_a_bad_face_is_named(cls, index):
    bad = FACES.copy()
    bad[[7, 9]] = 0, 1, index
    with pytest.raises(IndexError, match=rf"face 7 is \(0, 1, {index}\), and there are 66"):
        Mesh(vectors(VERTICES), cls(bad.T))


def test_wrong_types_sizes_and_places_are_explained():
    mesh, other = built(VERTICES, FACES), tj.cuda if devices.name() == "cpu" else tj.llvm
    vertices, faces, some = mesh.vertices, mesh.faces, Float(1, 2) > 1
    for call, kind, words in [
        (lambda: Mesh(VERTICES, faces), TypeError, r"Array3f\(points.T\)"),
        (lambda: Mesh(Array3f64(vertices), faces), TypeError, "are an Array3f64"),
        (lambda: Mesh(vertices, vertices), TypeError, "Pass an Array3u"),
        (lambda: Mesh(vertices, other.Array3u(0)), TypeError, "cannot be mixed"),
        (lambda: mesh.refit(Array3f(0)), ValueError, "has 66 vertices, and there are 1"),
        (lambda: mesh.intersect(other.Array3f(0), 1), TypeError, "intersect.*cannot be mixed"),
        (lambda: mesh.occluded(vertices, 1, Float(1, 2)), ValueError, "occluded.*66 and 2"),
        (lambda: mesh.closest_point(Array3f64(0)), TypeError, "closest_point.*float64"),
        (lambda: mesh.closest_point(0, active=Float(1)), TypeError, "mask"),
        (lambda: tj.if_stmt((vertices,), some, mesh.refit, id), RuntimeError, "all lanes share"),
    ]:
        with pytest.raises(kind, match=words):
            call()


def depth_of(mesh):
    leaves, nodes, *_ = mesh._topology
    children, level, depth = np.array([x.numpy() for x in nodes.children]), [0], 0
    while len(level):
        below = children[:, level]
        level = below[(below >= len(leaves.face)) & (below != NOTHING)] - len(leaves.face)
        depth += 1
    return depth


@pytest.mark.only("cpu")
def test_equal_triangles_make_a_balanced_tree():
    for triangle in (np.eye(3), np.zeros((3, 3))):
        assert depth_of(built(*loose(np.tile(triangle, (4**5, 1, 1))))) == 5


@pytest.mark.only("cpu")
def test_the_stack_holds_a_tree_that_is_one_long_chain(monkeypatch):
    """Sheets of growing size, which a ray from among the smallest passes one after another."""
    sizes = 1.6 ** np.arange(-75, 75)[:, None, None]
    given = loose(sizes * np.array([[-1, -1, 1], [3, -1, 1], [-1, 3, 1]]))
    shallow = built(*given)
    monkeypatch.setattr(building, "_LEAST_SHARE", 10**6)
    monkeypatch.setattr(building, "_DEPTH_STEP", 1)
    deep = built(*given)
    assert depth_of(shallow) < 32 < depth_of(deep)
    for mesh in (shallow, deep):
        assert list(mesh.intersect(0, Array3f(0, [0, 0.1], 1)).face) == [0, 0]


def test_points_in_one_cell_are_ordered_by_a_finer_grid():
    along = np.random.default_rng(0).permutation([*np.arange(50) * 1e-20, *range(1, 30), 1e20])
    order = building.morton_order(vectors(along[:, None] * [1, 1, 1])).numpy()
    assert_array_equal(order, np.argsort(along))
