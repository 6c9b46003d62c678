"""The `Mesh` class: its state, the checks of its arguments, and the derivatives of its queries.

A search is never differentiated. It finds a face, and the derivative is that of a formula in the
face's three vertices.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import tracejit as tj
from tracejit._ops.flat import reads
from tracejit._ops.flat.base import ArrayLike, an_instance, common_shape, require_device
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.elementwise import as_mask
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.families import Form
from tracejit._ops.flat.trees import leaves
from tracejit._transforms.capture.composites import composite
from tracejit.ir.dtypes import FLOAT32, FLOAT64
from tracejit.llvm import Array2f, Array3f, Array3f64, Array3u, Bool, Float, UInt32
from tracejit.runtime import recorder
from tracejit.runtime.context import thread
from tracejit.runtime.faults import ScopeError
from tracejit.spatial import building, queries
from tracejit.spatial.arrays import NOTHING, T, at, correctly_rounded, types_of
from tracejit.spatial.queries import Tree
from tracejit.spatial.records import LARGEST, WORDS

_MOST_ITEMS = 2**30  # Vertices or faces. Leaves, nodes and their slots are counted in 32 bits.
_VECTOR = Form("Array", (3,))
_RULE = f"Every coordinate must be finite, and at most {LARGEST:g} in size."


class Intersection(NamedTuple):
    """Where rays first meet a mesh.

    The point is `origin + t * direction`. It is also `a + u * (b - a) + v * (c - a)`, where `uv` is
    `(u, v)`, and `a`, `b` and `c` are the vertices of `face`. Where `valid` is false, `t` is
    infinite, `face` is `2**32 - 1` and `uv` is zero.
    """

    t: Float
    face: UInt32
    uv: Array2f
    valid: Bool


class ClosestPoint(NamedTuple):
    """The points of a mesh that are nearest to others.

    `face` and `uv` place each `point` as in an `Intersection`. Where `valid` is false, `distance`
    is infinite, `face` is `2**32 - 1`, and `point` and `uv` are zero.
    """

    point: Array3f
    distance: Float
    face: UInt32
    uv: Array2f
    valid: Bool


class _Arguments(NamedTuple):
    """A query's checked arguments, in the type module that its results belong to."""

    types: ModuleType
    vectors: list[Array3f]
    limit: Float
    active: Bool


class _Shape(NamedTuple):
    """What a refit replaces, all at once."""

    vertices: Array3f
    records: UInt32


class Mesh:
    """Triangles, with a bounding volume hierarchy over them.

    `vertices` is an `Array3f`, and `faces` an `Array3u` with the indices of each triangle's three
    vertices. The mesh keeps copies of both. If the vertices are tracked when they are passed,
    queries have derivatives by them.

    A vertex that is not finite raises `ValueError`, and an index that is out of range `IndexError`.
    """

    __module__ = "tracejit.spatial"

    def __init__(self, vertices: tj.ArrayBase, faces: tj.ArrayBase) -> None:
        _require_top_level("Mesh")
        recorder.need_values("the building of a Mesh (a refit needs no values)")
        vertices = _checked_vertices("Mesh", vertices)
        self._faces = _checked_faces(faces, vertices)
        self._topology = None
        if tj.width(self._faces):
            self._topology = building.build(_plain(vertices), self._faces)
        self._shape = self._fitted(vertices)

    def _fitted(self, vertices: Array3f) -> _Shape:
        if self._topology is None:  # No query is active.
            return _Shape(vertices, tj.zeros(types_of(vertices).UInt32, WORDS))
        leaves, nodes, _ = self._topology
        with correctly_rounded(vertices):
            return _Shape(vertices, building.fit(_plain(vertices), leaves, nodes))

    def __repr__(self) -> str:
        return f"Mesh[vertices={tj.width(self._shape.vertices)}, faces={tj.width(self._faces)}]"

    @property
    def vertices(self) -> Array3f:
        """A copy of the vertices, with their derivatives. To move them, call `refit`."""
        return tj.copy(self._shape.vertices)

    @property
    def faces(self) -> Array3u:
        """A copy of the faces."""
        return tj.copy(self._faces)

    def refit(self, vertices: tj.ArrayBase) -> None:
        """Moves the vertices, and keeps the faces and the shape of the tree.

        Queries then give what they would on a new mesh. They get slower as triangles that were
        close together move apart. Those that were made before the call see the old vertices.
        """
        _require_top_level("refit")
        self._shape = self._fitted(_checked_vertices("refit", vertices, self._shape.vertices))

    def intersect(
        self,
        origin: ArrayLike,
        direction: ArrayLike,
        t_max: ArrayLike = math.inf,
        active: ArrayLike = True,
    ) -> Intersection:
        """The first hit on `origin + t * direction` with `0 < t <= t_max`, from either side.

        The direction may have any length. Of faces with the same `t`, it gives the lowest. `t` and
        `uv` have derivatives by the ray and the vertices.
        """
        vertices = self._shape.vertices
        given = _checked_query("intersect", vertices, [origin, direction], t_max, active)
        types, (t, face, u, v) = given.types, self._search("intersect", given)
        t, face, uv = types.Float(t), types.UInt32(face), types.Array2f(u, v)
        valid = face != NOTHING
        if tj.grad_enabled(given.vectors, vertices):
            smooth = queries.solved(self._corners(face, valid), *_widened(given.vectors, valid))
            t = tj.replace_grad(t, types.Float(smooth[0]))
            uv = tj.replace_grad(uv, types.Array2f(smooth[1:]))
        return Intersection(t, face, uv, valid)

    def occluded(
        self,
        origin: ArrayLike,
        direction: ArrayLike,
        t_max: ArrayLike = math.inf,
        active: ArrayLike = True,
    ) -> Bool:
        """Whether `intersect` would find a hit. It is faster, since any hit will do."""
        vertices = self._shape.vertices
        given = _checked_query("occluded", vertices, [origin, direction], t_max, active)
        return given.types.UInt32(*self._search("occluded", given)) != NOTHING

    def closest_point(
        self, point: ArrayLike, max_distance: ArrayLike = math.inf, active: ArrayLike = True
    ) -> ClosestPoint:
        """The nearest point of the mesh, if it is no further than `max_distance`.

        Its `point`, `distance` and `uv` have derivatives by the given point and the vertices.
        """
        vertices = self._shape.vertices
        given = _checked_query("closest_point", vertices, [point], max_distance, active)
        types, face = given.types, given.types.UInt32(*self._search("closest_point", given))
        valid = face != NOTHING
        a, b, c = corners = self._corners(face, valid)
        square, uv = queries.nearest_in_triangle(corners, *_widened(given.vectors, valid))
        nearest = types.Array3f(a + (b - a) * uv.x + (c - a) * uv.y)
        distance = tj.select(valid, types.Float(tj.safe_sqrt(square)), math.inf)
        return ClosestPoint(nearest, distance, face, types.Array2f(uv), valid)

    def _search(self, query: str, given: _Arguments) -> list[Float | UInt32]:
        depth = self._topology.depth if self._topology else 1
        active = given.active if self._topology else given.active & False
        arrays = [given.limit, active, *[x for vector in given.vectors for x in vector]]
        with correctly_rounded(active):
            return composite(_searched, (query, depth), [self._shape.records, *_plain(arrays)])

    def _corners(self, face: UInt32, valid: Bool) -> list[Array3f64]:
        vertices = self._shape.vertices
        wide = tj.float64_array_t(type(vertices))
        return [wide(at(vertices, index, valid)) for index in at(self._faces, face, valid)]


def _plain(arrays: T) -> T:
    """Detached copies, in the types that have no derivatives."""
    return tj.detach(arrays, preserve_type=False)


def _widened(vectors: list[Array3f], valid: Bool) -> list[Array3f64]:
    """The vectors in float64. They are zero where there is no result, or they could be NaN."""
    return [tj.float64_array_t(type(x))(tj.select(valid, x, 0)) for x in vectors]


def _searched(options: tuple[str, int], arrays: Sequence[Any]) -> list[Float | UInt32]:
    """A search as a function of flat arrays, so that a warm call records only one node."""
    (query, depth), (records, limit, active, *coordinates) = options, arrays
    tree, vector = Tree(records, depth), types_of(records).Array3f
    if query == "closest_point":
        return [queries.nearest_face(tree, vector(coordinates), limit, active)]
    ray = vector(coordinates[:3]), vector(coordinates[3:])
    found = queries.cast(tree, *ray, limit, active, wants_first=query == "intersect")
    return list(found) if query == "intersect" else [found.face]


def _require_top_level(operation: str) -> None:
    if thread.scope is not None:
        raise ScopeError(
            f"{operation}(): all lanes share a mesh, so it cannot be built or refitted in a loop "
            "or branch with a mask as its condition. Do that outside, or in a Python loop."
        )


def _is_vector(value: object) -> bool:
    return (
        isinstance(value, tj.ArrayBase)
        and value._family.is_traced
        and value._family.form == _VECTOR
    )


def _count(operation: str, name: str, vectors: Array3f | Array3u) -> int:
    (count,) = common_shape(operation, *[x._node for x in vectors])
    if count > _MOST_ITEMS:
        raise SizeError(
            f"{operation}(): there are {count} {name}, and a mesh can have 2**30. Split it up."
        )
    return count


def _first(is_bad: Bool) -> int | None:
    """The index of the first true lane, if there is any."""
    index = tj.arange(types_of(is_bad).UInt32, len(is_bad))
    found = tj.min(tj.select(is_bad, index, NOTHING)).item()
    return None if found == NOTHING else found


def _checked_vertices(operation: str, vertices: Any, like: Array3f | None = None) -> Array3f:
    """Checks vertices, and copies them with their derivatives. They must match any `like`."""
    if not _is_vector(vertices) or vertices._dtype is not FLOAT32:
        raise OperandError(
            f"{operation}(): the vertices are {an_instance(vertices)}. Pass an Array3f of "
            "tracejit.llvm, cuda or auto, as in Array3f(points.T) for rows of NumPy's."
        )
    count = _count(operation, "vertices", vertices)
    if like is not None:
        require_device(operation, like._family, vertices)
        if count != tj.width(like):
            raise SizeError(
                f"{operation}(): the mesh has {tj.width(like)} vertices, and there are {count} new "
                "ones. To change their number, make a new Mesh."
            )
    vertices = tj.copy(vertices)
    is_bad = ~tj.all(abs(tj.detach(vertices)) <= LARGEST)
    if recorder.is_recording() or thread.transformation:
        number = tj.arange(types_of(vertices).UInt32, count)
        complaint = "vertex {} is not finite, or is too large", _RULE
        return type(vertices)(
            [reads.required(operation, x, is_bad, *complaint, culprit=number) for x in vertices]
        )
    tj.eval(vertices)
    if (bad := _first(is_bad)) is not None:
        raise ValueError(f"{operation}(): vertex {bad} is {_shown(vertices, bad)}. {_RULE}")
    return vertices


def _checked_faces(faces: Any, vertices: Array3f) -> Array3u:
    """Checks that the faces index the vertices, and copies them."""
    if not _is_vector(faces) or not faces._dtype.is_integer:
        raise OperandError(
            f"Mesh(): the faces are {an_instance(faces)}. Pass an Array3u of tracejit.llvm, cuda "
            "or auto, as in Array3u(indices.T) for rows of NumPy's."
        )
    require_device("Mesh", vertices._family, faces)
    _count("Mesh", "faces", faces)
    types, count = types_of(faces), tj.width(vertices)
    tj.eval(faces)
    if (bad := _first(tj.any(types.Array3u64(faces) >= count))) is not None:
        raise IndexError(
            f"Mesh(): face {bad} is {_shown(faces, bad)}, and there are {count} vertices. Indices "
            "count from 0, and must be less than that."
        )
    return types.Array3u(faces)


def _shown(vectors: Array3f | Array3u, index: int) -> str:
    values = [x[index if len(x) > 1 else 0] for x in vectors]
    return f"({', '.join(f'{x:g}' if isinstance(x, float) else str(x) for x in values)})"


def _checked_query(
    operation: str,
    vertices: Array3f,
    vectors: Sequence[ArrayLike],
    limit: ArrayLike,
    active: ArrayLike,
) -> _Arguments:
    """Converts a query's arguments, to `ad` types if the vertices or any argument have those."""
    given = [x for x in leaves([*vectors, limit], stored=False) if isinstance(x, tj.ArrayBase)]
    types = types_of(vertices)
    if any(x._dtype is FLOAT64 for x in given):
        raise OperandError(
            f"{operation}(): queries are made in float32, and an argument is in float64. Convert "
            "it, as in Array3f(x) or Float(x)."
        )
    if any(tj.is_diff_v(x) for x in (vertices, *given)):
        types = types.ad
    points = [convert(operation, types.Array3f, x) for x in vectors]
    bound = convert(operation, types.Float, limit)
    mask = as_mask(operation, bound._family, active)
    common_shape(operation, *[x._node for x in leaves([points, bound, mask])])
    return _Arguments(types, points, bound, mask)
