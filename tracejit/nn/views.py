"""Matrices as parts of a flat array, and their products with each lane's vector.

Every layout is row-major, on both devices. A view's `layout` only records what was asked for.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from tracejit._ops.flat import matvec as primitive
from tracejit._ops.flat.arguments import as_integer, shown, slice_error
from tracejit._ops.flat.base import ArrayBase, FlatBase, Shaped, an_instance, describe, require_type
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.elementwise import family_of
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.gradients import grad
from tracejit._ops.flat.traits import VarType, type_v
from tracejit._ops.flat.trees import PyTree, Window, children_of, rebuilt, require_shallow
from tracejit._ops.nd.strided import Strided
from tracejit._ops.nd.views import join
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.nested.cooperative import CoopVec, vector_of
from tracejit._typed.tensors.core import tensor_of
from tracejit._typed.tensors.tensor import Tensor

Vector = CoopVec[FlatArray]
Key = int | slice


class Block(NamedTuple):
    """Where a matrix is in its buffer."""

    offset: int
    shape: tuple[int, int]
    stride: int
    transpose: bool

    @property
    def size(self) -> int:
        return (self.shape[0] - 1) * self.stride + self.shape[1]

    def elements(self, buffer: FlatArray) -> Strided:
        """The matrix as it is stored, ignoring `transpose`."""
        return Strided(buffer, self.shape, (self.stride, 1), self.offset)

    def dense(self, buffer: FlatArray) -> tuple[FlatArray, int]:
        """A flat array with the matrix's rows end to end, and the offset of the first."""
        if self.stride == self.shape[1] or self.shape[0] == 1:
            return buffer, self.offset
        return self.elements(buffer).flat(), 0


class MatrixView(Window):
    """A matrix in a flat array, its `buffer`. Make one with `pack` or `view`.

    It has `shape[0]` rows of `shape[1]` elements, which start `stride` apart from `offset` on. A
    vector is one column. If `transpose` is set, the view stands for the transpose of that matrix.
    `view @ x` is `matvec(view, x)`, and `TensorXf(view)` has the elements.
    """

    DRJIT_STRUCT: ClassVar[dict[str, type]] = {"buffer": ArrayBase}

    buffer: FlatArray
    shape: tuple[int, int] = (0, 0)
    offset: int = 0
    stride: int = 0
    transpose: bool = False
    layout: str = "row_major"

    def _with(self, **changes: object) -> MatrixView:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    def _block(self, operation: str) -> Block:
        """Where the matrix is. Users can change the attributes, so each use checks them."""
        buffer = getattr(self, "buffer", None)
        if not isinstance(buffer, FlatArray):
            raise OperandError(
                f"{operation}(): this MatrixView has no flat array as its buffer. Make it with "
                "pack() or view()."
            )
        block = Block(self.offset, (self.shape[0], self.shape[1]), self.stride, self.transpose)
        is_sound = min(block.shape) > 0 and min(block.offset, block.stride) >= 0
        if not is_sound or block.offset + block.size > buffer._size:
            raise SizeError(
                f"{operation}(): a matrix of shape {block.shape}, with the offset {block.offset} "
                f"and the stride {block.stride}, is not in a buffer of {len(buffer)} elements. "
                "Make the view again."
            )
        return block

    def _as_matrix(self, operation: str) -> Tensor:
        elements = self._block(operation).elements(self.buffer)
        return tensor_of(elements.permute((1, 0)) if self.transpose else elements)

    @property
    def dtype(self) -> VarType:
        """The type of its elements."""
        self._block("dtype")
        return type_v(self.buffer)

    @property
    def size(self) -> int:
        """How many elements of the buffer it spans, from its first to its last."""
        return self._block("size").size

    @property
    def T(self) -> MatrixView:
        """The transpose: the same view, with `transpose` flipped."""
        return self._with(transpose=not self.transpose)

    @property
    def grad(self) -> MatrixView:
        """The same part of the buffer's gradient."""
        self._block("grad")
        return self._with(buffer=grad(self.buffer))

    def __getitem__(self, key: Key | tuple[Key, Key]) -> MatrixView:
        """Some rows, or some rows and columns. An integer keeps its axis."""
        offset, shape, stride, _ = self._block("__getitem__")
        keys = key if isinstance(key, tuple) else (key, slice(None))
        if len(keys) != 2:
            raise IndexError(f"__getitem__(): a matrix has 2 axes, and got {len(keys)} indices.")
        rows, columns = map(_chosen, keys[::-1] if self.transpose else keys, shape)
        if len(columns) > 1 and columns.step != 1:
            raise SizeError(
                f"__getitem__(): {shown(key)} skips elements of the stored rows. Slice a tensor, "
                "and make a view of that."
            )
        offset += rows.start * stride + columns.start
        return self._with(offset=offset, shape=(len(rows), len(columns)), stride=stride * rows.step)

    __iter__ = None  # Or Python would go through it by index.

    def __matmul__(self, x: Vector) -> Vector:
        return matvec(self, x) if isinstance(x, CoopVec) else NotImplemented

    def __repr__(self) -> str:
        names = ("shape", "offset", "stride", "transpose", "layout")
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"MatrixView({describe(getattr(self, 'buffer', None))}, {fields})"


def _chosen(key: Key, extent: int) -> range:
    """The rows or columns that an index or a slice selects."""
    if not isinstance(key, slice):
        if (index := as_integer(key)) is None:
            raise OperandError(f"__getitem__(): {shown(key)} is no index. Use integers or slices.")
        if not -extent <= index < extent:
            raise IndexError(f"__getitem__(): {index} is out of range for an axis of {extent}.")
        return range(index % extent, index % extent + 1)
    try:
        chosen = range(extent)[key]
    except (TypeError, ValueError):
        raise slice_error("__getitem__", key) from None
    if not chosen or chosen.step < 0:
        raise SizeError(
            f"__getitem__(): {key} is empty or runs backwards, on an axis of {extent}. Choose at "
            "least one element, in rising order."
        )
    return chosen


def as_view(operation: str, arg: object) -> MatrixView:
    """`arg` itself if it is a view, and else a view of the whole array."""
    if isinstance(arg, MatrixView):
        return arg
    if isinstance(arg, Shaped) and not isinstance(arg, ArrayBase):
        arg = arg._as_tensor(operation)
    if not isinstance(arg, FlatArray | Tensor) or not arg._family.is_traced:
        raise OperandError(
            f"{operation}(): a {type(arg).__module__}.{describe(arg)} cannot be a matrix. Pass a "
            "traced tensor or flat array, such as a TensorXf."
        )
    if len(arg.shape) not in (1, 2) or 0 in arg.shape:
        raise SizeError(
            f"{operation}(): the shape is {arg.shape}. Pass a matrix or a vector that is not empty."
        )
    rows, columns = map(int, (*arg.shape, 1)[:2])
    buffer = arg._stored() if isinstance(arg, Tensor) else arg
    return MatrixView()._with(
        buffer=buffer, shape=(rows, columns), offset=0, stride=columns, layout="row_major"
    )


def view(arg: ArrayBase | Shaped, /) -> MatrixView:
    """A view of a matrix or a vector, whose buffer is the array's own. Nothing is copied."""
    return as_view("view", arg)


def _replaced(function: Callable[[object], object], tree: PyTree) -> Any:
    """A tree of the same structure, with `function` applied to its views and its arrays."""
    if isinstance(tree, MatrixView | ArrayBase | Shaped):
        return function(tree)
    if (children := children_of(tree)) is None:
        return tree
    constants = getattr(type(tree), "_unpacked", ())
    return rebuilt(tree, [x if key in constants else _replaced(function, x) for key, x in children])


def _repacked(operation: str, trees: tuple[PyTree, ...], layout: str, takes_arrays: bool) -> Any:
    """Moves the views in `trees` into one new buffer, and with `takes_arrays` their arrays too."""
    moved: list[MatrixView] = []

    def placed(value: object) -> object:
        if not takes_arrays and not isinstance(value, MatrixView):
            return value
        moved.append(as_view(operation, value)._with())
        return moved[-1]

    try:
        result = _replaced(placed, trees)
    except RecursionError:
        require_shallow(trees, operation)
        raise
    if moved:
        _move_together(operation, moved, layout)
    return result[0] if len(result) == 1 else result


def _move_together(operation: str, views: Sequence[MatrixView], layout: str) -> None:
    """Copies the matrices end to end into a new buffer, and points the views there."""
    blocks, buffers = [x._block(operation) for x in views], [x.buffer for x in views]
    cls = _common_class(operation, buffers, "Convert them to one type, or pack them apart.")
    pieces = [
        block.elements(convert(operation, cls, x)).reshaped((block.shape[0] * block.shape[1],))
        for block, x in zip(blocks, buffers, strict=True)
    ]
    buffer, offset = join(operation, pieces, 0).flat(), 0
    for matrix, piece in zip(views, pieces, strict=True):
        matrix.buffer, matrix.offset, matrix.stride = buffer, offset, matrix.shape[1]
        matrix.layout = layout if matrix.shape[1] > 1 else "row_major"
        offset += piece.size


def _common_class(operation: str, arrays: Sequence[FlatBase], way_out: str) -> type[FlatBase]:
    """The class for arrays of one element type: from an `ad` module if any of theirs is."""
    if len({x._dtype for x in arrays}) > 1:
        names = " and ".join(dict.fromkeys(map(describe, arrays)))
        raise OperandError(f"{operation}(): the types {names} are mixed. {way_out}")
    family = family_of(operation, *arrays)
    assert family is not None
    return family[arrays[0]._dtype]


def pack(*args: PyTree, layout: Literal["inference", "training"] = "inference") -> Any:
    """Copies matrices and vectors into one buffer, and gives views in their places.

    The arguments are tensors, flat arrays, views, modules, or structures of those. Several give a
    tuple. Derivatives lead from the buffer to the originals. Both layouts serve every purpose.
    """
    if not isinstance(layout, str) or layout not in ("inference", "training"):
        raise SizeError(f"pack(): the layout is {shown(layout)}. Pass 'inference' or 'training'.")
    return _repacked("pack", args, layout, takes_arrays=True)


def unpack(*args: PyTree) -> Any:
    """Copies the views in the arguments into a new buffer, with the layout "row_major"."""
    return _repacked("unpack", args, "row_major", takes_arrays=False)


class Affine(NamedTuple):
    """What `multiply` needs to know of `matrix @ x + bias`, apart from the arrays."""

    operation: str
    matrix: Block
    bias: Block | None


def affine(
    operation: str, matrix: MatrixView, bias: MatrixView | None, transpose: bool = False
) -> tuple[Affine, list[FlatArray]]:
    """The description of a product and its buffers, as `multiply` takes them."""
    block = matrix._block(operation)
    block = block._replace(transpose=bool(block.transpose) != bool(transpose))
    if bias is None:
        return Affine(operation, block, None), [matrix.buffer]
    return Affine(operation, block, bias._block(operation)), [matrix.buffer, bias.buffer]


def multiply(
    product: Affine, inputs: Sequence[FlatArray], buffers: Sequence[FlatArray]
) -> list[FlatArray]:
    """The components of `matrix @ inputs + bias`."""
    operation, matrix, bias = product
    rows, columns = matrix.shape[::-1] if matrix.transpose else matrix.shape
    if len(inputs) != columns:
        raise SizeError(
            f"{operation}(): a matrix of {rows} rows and {columns} columns cannot take a vector of "
            f"{len(inputs)} components. Pass one of {columns}."
        )
    if bias is not None and sorted(bias.shape) != [1, rows]:
        raise SizeError(
            f"{operation}(): the product has {rows} components, and the bias has the shape "
            f"{bias.shape}. Pass a vector of {rows}."
        )
    way_out = "Give the vector the type of the weights, with nn.cast() or an nn.Cast layer."
    cls = _common_class(operation, [*buffers, inputs[0]], way_out)
    if not cls._dtype.is_float:
        raise OperandError(f"{operation}(): this takes floats, not {cls.__name__}. Convert them.")
    if type(inputs[0]) is not cls:
        inputs = [convert(operation, cls, x) for x in inputs]
    buffers = [x if type(x) is cls else convert(operation, cls, x) for x in buffers]
    added = (None, 0) if bias is None else bias.dense(buffers[1])
    weights, offset = matrix.dense(buffers[0])
    return primitive.matvec(weights, offset, matrix.shape, inputs, matrix.transpose, *added)


def components(operation: str, x: object) -> list[FlatArray]:
    """The components of a `CoopVec`. They are its own handles, and must not be changed."""
    if not isinstance(x, CoopVec):
        raise OperandError(f"{operation}(): got {an_instance(x)}. Wrap it, as in nn.CoopVec(x).")
    if not x._items:
        raise SizeError(f"{operation}(): the vector is empty. Give it at least one component.")
    return x._items


def matvec(
    A: MatrixView | ArrayBase | Shaped,
    x: Vector,
    b: MatrixView | ArrayBase | Shaped | None = None,
    /,
    transpose: bool = False,
) -> Vector:
    """`A @ x + b` in each lane, or with `transpose`, `A.T @ x + b`. All have one element type.

    Float16 is multiplied and added up in float32.
    """
    bias = None if b is None else as_view("matvec", b)
    product, buffers = affine("matvec", as_view("matvec", A), bias, transpose)
    return vector_of(multiply(product, components("matvec", x), buffers))


def cast(arg: Vector, dtype: type[ArrayBase], /) -> Vector:
    """The vector with the element type of `dtype`, which is any array type."""
    require_type("cast", dtype)
    return vector_of([x._family[dtype._dtype](x) for x in components("cast", arg)])
