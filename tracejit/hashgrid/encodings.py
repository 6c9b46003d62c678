"""The encodings' classes: their settings, the layout of their table, and what a call takes.

The table has a row of features for each vertex that is stored, level after level. A pickle holds
the table and the settings, so a change to the layout needs a new version.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

from tracejit._ops.flat.arguments import listed, require_few, require_number
from tracejit._ops.flat.base import (
    ArrayBase,
    ArrayLike,
    FlatBase,
    Shaped,
    an_instance,
    describe,
    rebind,
    require_integer,
    require_size,
    require_type,
)
from tracejit._ops.flat.convert import convert
from tracejit._ops.flat.elementwise import as_mask
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.evaluation import schedule
from tracejit._ops.flat.families import ANY_LENGTH
from tracejit._transforms.capture.composites import composite
from tracejit._typed.arrays.flat import FlatArray
from tracejit._typed.arrays.pickling import check_version
from tracejit._typed.nested.array import NestedArray
from tracejit.hashgrid.lookups import Hash, Level, Lookup, look_up, next_multiple
from tracejit.ir.dtypes import UINT32, working_type
from tracejit.random.generator import Generator, given_or_seeded

VERSION = 1
# The spatial hash of Instant NGP (Müller and others, 2022), with a factor for each axis.
_GRID_FACTORS = (1, 2654435761, 805459861, 3674653429, 2097192037, 1434869437, 2165219737)
_LATTICE_BASE = 2531011  # A simplex's vertex is hashed as a polynomial in this.
_MOST_PARAMETERS, _MOST_CELLS = 2**32 - 1, 2**31 - 1  # Rows and cells are numbered in 32 bits.
_MOST_AXES, _MOST_FEATURES, _MOST_READS = 32, 4096, 2**16

Position = Iterable[ArrayBase | Shaped | float]


class _Settings(NamedTuple):
    dimension: int
    n_levels: int
    n_features_per_level: int
    hashmap_size: int
    base_resolution: int
    per_level_scale: float
    align_corners: bool
    torchngp_compat: bool
    smooth_weight_gradients: bool
    smooth_weight_lambda: float
    init_scale: float


_COUNTS = ("dimension", "n_levels", "n_features_per_level", "hashmap_size", "base_resolution")
_FACTORS = ("per_level_scale", "smooth_weight_lambda", "init_scale")


def _checked(operation: str, given: _Settings) -> _Settings:
    """Checks the settings, and converts each to the plain type of its field."""
    values: dict[str, Any] = given._asdict()
    for name, value in values.items():
        if name in _COUNTS:
            values[name] = int(require_size(operation, name, value, 1))
        elif name in _FACTORS:
            values[name] = require_number(operation, name, value)
            if not math.isfinite(values[name]):
                raise ValueError(f"{operation}(): {name} is {value}. Pass a finite number.")
        else:
            values[name] = bool(value)
    settings = _Settings(**values)
    require_few(operation, "the dimension", settings.dimension, _MOST_AXES)
    outputs = settings.n_levels * settings.n_features_per_level
    require_few(operation, "n_levels * n_features_per_level", outputs, _MOST_FEATURES)
    return settings


def require_dimension(operation: str, dimension: int, count: int) -> None:
    if count != dimension:
        raise SizeError(
            f"{operation}(): the dimension is {dimension}, and the position has {count} "
            "coordinates. Pass a vector, or a list with an array for each axis."
        )


def _is_traced_flat(value: object) -> bool:
    return isinstance(value, FlatBase) and value._family.is_traced


def _vector(items: list[FlatArray]) -> NestedArray[FlatArray]:
    return items[0]._family.module[ANY_LENGTH][items[0]._dtype]._of(items)


def _setting(name: str, doc: str) -> Any:
    return property(operator.attrgetter(f"_settings.{name}"), doc=doc)


class HashEncoding:
    """What `HashGridEncoding` and `PermutoEncoding` share. Make one of those.

    Level `i` covers [0, 1] with `base_resolution * per_level_scale**i` vertices along each axis,
    and keeps `n_features_per_level` numbers for each. If it has more than `hashmap_size` vertices,
    they share that many rows through a hash. `dtype` is the type of the numbers, which start
    uniform in `[-init_scale, init_scale)`, drawn from `rng` or else from the seed 0.
    """

    DRJIT_STRUCT: ClassVar[dict[str, type]] = {"data": ArrayBase}

    _has_simplices: ClassVar[bool]
    data: FlatArray

    def __init__(
        self,
        dtype: type[ArrayBase],
        dimension: int,
        *,
        n_levels: int = 16,
        n_features_per_level: int = 2,
        hashmap_size: int = 2**19,
        base_resolution: int = 16,
        per_level_scale: float = 2,
        align_corners: bool = False,
        torchngp_compat: bool = False,
        smooth_weight_gradients: bool = False,
        smooth_weight_lambda: float = 1.0,
        init_scale: float = 1e-4,
        rng: Generator | None = None,
    ) -> None:
        name = describe(self)
        if not hasattr(self, "_has_simplices"):
            raise OperandError(f"{name}(): use a HashGridEncoding or a PermutoEncoding.")
        require_type(name, dtype)
        if not (dtype._dtype.is_float and dtype._family.is_traced):
            raise OperandError(
                f"{name}(): the features cannot be a {dtype.__module__}.{dtype.__name__}. Pass a "
                "traced type of floats, such as tracejit.auto.ad.Float."
            )
        rng = given_or_seeded(name, rng, 0)
        given = _Settings(
            dimension, n_levels, n_features_per_level, hashmap_size, base_resolution,
            per_level_scale, align_corners, torchngp_compat, smooth_weight_gradients,
            smooth_weight_lambda, init_scale,
        )  # fmt: skip
        self._configure(_checked(name, given))
        drawn = rng.random(dtype._family.flat[dtype._dtype], self.n_params)
        self.data = drawn * (2 * self.init_scale) - self.init_scale
        schedule(self.data)  # Or each lookup would draw its rows again.

    dimension: int = _setting("dimension", "How many coordinates a position has.")
    n_levels: int = _setting("n_levels", "How many lattices there are.")
    n_features_per_level: int = _setting("n_features_per_level", "The numbers in a row.")
    hashmap_size: int = _setting("hashmap_size", "The most rows that a level has.")
    base_resolution: int = _setting("base_resolution", "The first level's vertices along an axis.")
    per_level_scale: float = _setting("per_level_scale", "How much finer each further level is.")
    align_corners: bool = _setting("align_corners", "If false, lattices move by half a cell.")
    torchngp_compat: bool = _setting("torchngp_compat", "If true, a grid always moves so.")
    smooth_weight_gradients: bool = _setting(
        "smooth_weight_gradients", "Whether each weight also gets its `cosine_ramp`'s derivative."
    )
    smooth_weight_lambda: float = _setting("smooth_weight_lambda", "How much of that it gets.")
    init_scale: float = _setting("init_scale", "The bound on the first values of the features.")

    def _hash(self) -> Hash:
        """The hash for levels that have more vertices than rows."""
        raise NotImplementedError

    def _shift(self) -> float:
        return 0.0 if self.align_corners else 0.5

    def _level(self, number: int, start: int) -> Level:
        # A fraction's power is the same on every machine, and so then is the layout.
        growth = Fraction(self.per_level_scale) ** number
        if not 0 < growth * self.base_resolution <= _MOST_CELLS:
            raise SizeError(
                f"{describe(self)}(): level {number} would have {self.base_resolution} * "
                f"{self.per_level_scale}**{number} vertices along an axis. That must be above 0 "
                "and below 2**31: change n_levels or per_level_scale."
            )
        scale = float(growth) * self.base_resolution - 1
        resolution = math.ceil(scale) + 1
        vertices = resolution**self.dimension
        size = min(next_multiple(vertices, self.n_features_per_level), self.hashmap_size)
        if vertices > size:
            return Level(scale, start, size, self._hash())
        strides = tuple([resolution**axis for axis in range(self.dimension)])
        return Level(scale, start, size, Hash(strides, operator.add))

    def _configure(self, settings: _Settings) -> None:
        self._settings, name = settings, describe(self)
        corners = self.dimension + 1 if self._has_simplices else 2**self.dimension
        require_few(name, "the number of reads", corners * self.n_output_features, _MOST_READS)
        levels, rows = [], 0
        for number in range(self.n_levels):
            levels.append(self._level(number, rows))
            rows += levels[-1].size
        if rows * self.n_features_per_level > _MOST_PARAMETERS:
            raise SizeError(
                f"{name}(): there would be {rows * self.n_features_per_level} parameters, and the "
                "most is 2**32 - 1. Lower hashmap_size."
            )
        smoothing = self.smooth_weight_lambda if self.smooth_weight_gradients else 0.0
        layout = (tuple(levels), self.n_features_per_level, self._shift(), self._has_simplices)
        self._lookup = Lookup(name, *layout, smoothing)

    def __getstate__(self) -> dict[str, object]:
        own = {k: v for k, v in vars(self).items() if k not in ("_settings", "_lookup")}
        return {"version": VERSION, "settings": self._settings._asdict(), "attributes": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(describe(self), state.get("version"), VERSION)
        vars(self).update(state["attributes"])
        self._configure(_Settings(**state["settings"]))

    def __copy__(self) -> HashEncoding:
        """The copy has a table of its own, since `set_params` changes the table in place."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), data=self.data.__copy__())
        return twin

    def __repr__(self) -> str:
        settings = ", ".join(f"{k}={v}" for k, v in self._settings._asdict().items())
        return f"{describe(self)}({self.dtype.__name__}, {settings})"

    @property
    def dtype(self) -> type[FlatArray]:
        """The class of the table."""
        return type(self.data)

    @property
    def n_params(self) -> int:
        """The size of the table."""
        return self.level_offset(self.n_levels) * self.n_features_per_level

    @property
    def n_output_features(self) -> int:
        """How many components a lookup gives."""
        return self.n_levels * self.n_features_per_level

    @property
    def params(self) -> FlatArray:
        """The table itself, which is also `data`. Assigning to this calls `set_params`."""
        return self.data

    @params.setter
    def params(self, values: ArrayLike) -> None:
        self.set_params(values)

    def set_params(self, values: ArrayLike) -> None:
        """Changes the table in place to these values, in its own type. Derivatives lead to them."""
        flat = convert("set_params", self.dtype, values)
        rebind(self.data, self._table("set_params", flat)._node)

    def _table(self, operation: str, values: object) -> FlatArray:
        """Checks that `values` can be this encoding's table."""
        if not isinstance(values, FlatArray) or not values._dtype.is_float:
            raise OperandError(
                f"{operation}(): the table is {an_instance(values)}. Give it a flat array of "
                "floats."
            )
        if values._size != self.n_params:
            raise SizeError(
                f"{operation}(): this {describe(self)} has {self.n_params} parameters, and got "
                f"{len(values)}. Pass as many as n_params says."
            )
        return values

    def _level_number(self, operation: str, level: int, last: int) -> int:
        if not 0 <= (number := require_integer(operation, "the level", level)) <= last:
            raise IndexError(f"{operation}(): the level is {number}. Pass one from 0 to {last}.")
        return number

    def level_offset(self, level_i: int) -> int:
        """A level's first row, or for `n_levels`, the number of rows. A row is several numbers."""
        levels = self._lookup.levels
        number = self._level_number("level_offset", level_i, len(levels))
        return levels[number].start if number < len(levels) else levels[-1].start + levels[-1].size

    def _coordinates(self, operation: str, point: Position) -> list[Any]:
        parts = [point] if _is_traced_flat(point) else listed(operation, "the position", point)
        require_dimension(operation, self.dimension, len(parts))
        return [x._as_flat(operation) if isinstance(x, Shaped) else x for x in parts]

    def _vertex(self, operation: str, key: Position) -> list[FlatArray]:
        cls = self.data._family[UINT32]
        return [convert(operation, cls, x) for x in self._coordinates(operation, key)]

    def hash(self, key: Position) -> FlatArray:
        """The hash of a vertex, from its integer coordinates. A subclass may replace it."""
        return self._hash().code(self._vertex("hash", key))

    def indexing_function(self, key: Position, level_i: int) -> FlatArray:
        """The row of the table that holds a level's vertex. A subclass may replace it."""
        operation, levels = "indexing_function", self._lookup.levels
        level = levels[self._level_number(operation, level_i, len(levels) - 1)]
        vertex = self._vertex(operation, key)
        if (math.ceil(level.scale) + 1) ** self.dimension <= level.size:
            return level.row(level.hash.code(vertex))
        return level.row(convert(operation, type(vertex[0]), self.hash(_vector(vertex))))

    def _is_standard(self) -> bool:
        """Whether no subclass has replaced a part of the lookup, so that `_lookup` describes it."""
        names = ("__call__", "hash", "indexing_function")
        return all(getattr(type(self), name) is getattr(HashEncoding, name) for name in names)

    def __call__(self, p: Position, active: bool | ArrayBase = True) -> NestedArray[FlatArray]:
        """The features at `p`, level by level, as an `ArrayXf` of the table's precision.

        `p` has an array for each axis. The results are zero where `active` is false.
        """
        name = describe(self)
        table, parts = self._table(name, self.data), self._coordinates(name, p)
        family = table._family
        wide = family[working_type(table._dtype)]
        position = [x if _is_traced_flat(x) else convert(name, wide, x) for x in parts]
        lookup = self._lookup if active is True else self._lookup._replace(is_masked=True)
        operands = [table, as_mask(name, family, active), *position]

        def row_of(vertex: list[FlatArray], level: int) -> FlatArray:
            return self.indexing_function(_vector(vertex), level)

        if self._is_standard():
            return _vector(composite(look_up, lookup, operands))
        return _vector(look_up(lookup, operands, row_of))


class HashGridEncoding(HashEncoding):
    """A multiresolution hash grid: each level blends the `2**dimension` corners of a cell.

    It takes the arguments of `HashEncoding`. Levels that are hashed have up to seven axes.
    """

    _has_simplices = False

    def _hash(self) -> Hash:
        if self.dimension > len(_GRID_FACTORS):
            raise SizeError(
                f"{describe(self)}(): the dimension is {self.dimension}, and a grid's hash takes "
                f"at most {len(_GRID_FACTORS)} axes. Use a PermutoEncoding."
            )
        return Hash(_GRID_FACTORS[: self.dimension], operator.xor)

    def _shift(self) -> float:
        return 0.5 if self.torchngp_compat else super()._shift()


class PermutoEncoding(HashEncoding):
    """A permutohedral encoding: each level blends the `dimension + 1` vertices of a simplex.

    It takes the arguments of `HashEncoding`, and reads far less than a grid if there are many axes.
    """

    _has_simplices = True

    def _hash(self) -> Hash:
        powers = range(self.dimension, 0, -1)
        return Hash(tuple([pow(_LATTICE_BASE, power, 2**32) for power in powers]), operator.add)
