"""`grad`, `jvp` and `vjp`, and the `jacobian` and `hessian` that are built on them.

Each calls the function once with fresh tape entries for its arguments, and makes passes between
those and the results. No gradient is stored on the tape. A Jacobian is one pass, mapped over the
rows of an identity matrix. Start at `_Call`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

from tracejit._ops.flat import escapes, scopes, tracking
from tracejit._ops.flat.arguments import require_callable, shown
from tracejit._ops.flat.base import FlatBase, an_instance, describe, wrap
from tracejit._ops.flat.errors import OperandError, SizeError
from tracejit._ops.flat.gradients import derivatives, detached, fitted, map_stored, matched
from tracejit._ops.flat.tracking import TapeEntry
from tracejit._ops.flat.trees import PyTree, leaves
from tracejit._transforms.autodiff import passes
from tracejit._transforms.autodiff.traversal import compute_soon
from tracejit._typed.arrays.copying import as_argument
from tracejit.functional import trees
from tracejit.functional.mapping import vmap
from tracejit.functional.trees import Function, Leaf, as_arrays
from tracejit.numpy import eye, zeros_like
from tracejit.numpy.core import Array, asarray
from tracejit.runtime.context import NOTHING, GradMode, thread
from tracejit.runtime.faults import ScopeError

_Seeds = list[tuple[TapeEntry, FlatBase]]  # The tangents or cotangents that a pass starts from.


class _Resumed(set[int]):
    """The serials of the tape entries that count while a function runs under `suspend_grad`.

    They are those of `outer`, and all that are newer than `oldest`. A comparison covers the new
    ones, since those of other threads and of `resume_grad` blocks are never passed to `add`.
    """

    def __init__(self, outer: set[int], oldest: int) -> None:
        super().__init__(outer)
        self._outer, self._oldest = outer, oldest

    def __contains__(self, serial: Any) -> bool:
        return serial > self._oldest or serial in self._outer

    def add(self, serial: int) -> None:
        super().add(serial)
        self._outer.add(serial)


class _Call:
    """One call of a function, with a fresh tape entry for each float array among its arguments."""

    def __init__(
        self, operation: str, function: Function, args: Sequence[PyTree], has_aux: bool
    ) -> None:
        require_callable(operation, function)
        self._operation, self._oldest = operation, next(tracking.serials)
        is_on = tracking.is_on()
        self._grad_mode = grad_mode = thread.grad_mode
        if not grad_mode.by_default:
            outer = grad_mode.exceptions if is_on else set()
            self._grad_mode = GradMode(False, _Resumed(outer, self._oldest))
        with tracking.in_grad_mode(self._grad_mode):
            self.args = map_stored(self._input, as_arrays(tuple(args)))
            self.inputs = [x._node.entry for x in leaves(self.args) if x._dtype.is_float]
            if not self.inputs:
                raise OperandError(
                    f"{operation}(): there are no floats among the arguments to differentiate by. "
                    "Convert them, or name others with argnums."
                )
            with escapes.Watch(operation, self.inputs):
                result = function(*map_stored(lambda x: wrap(type(x), x._node), self.args))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise OperandError(
                    f"{operation}(): the function returned {an_instance(result)}. With has_aux it "
                    "must return a pair."
                )
            self.result = as_arrays(result[0] if has_aux else result)
            self.aux = result[1] if has_aux else None
        reached = passes.ancestors(
            [x._node.entry for x in leaves(result)] + self.inputs, self._oldest
        )
        ours = set(self.inputs)
        self._is_nested = is_on and any(
            x.serial < self._oldest or not (x in ours or any(x.sources)) for x in reached
        )

    def _input(self, array: FlatBase) -> FlatBase:
        """A new handle to an argument. If it holds floats, it gets a fresh tape entry."""
        if not array._dtype.is_float:
            return wrap(type(array), array._node)
        if not array._family.differentiable:
            raise OperandError(
                f"{self._operation}(): a {type(array).__module__}.{describe(array)} cannot have "
                "derivatives. Use the type from an `ad` module, such as tracejit.llvm.ad."
            )
        return wrap(type(array), as_argument(tracking.fresh(array._node, array._family)))

    def returned(self, tree: PyTree) -> Any:
        """`tree` as it is returned: detached, unless an outer derivative depends on this call."""
        return tree if self._is_nested else map_stored(detached, tree)

    def _seeds(self, tree: PyTree, given: PyTree) -> _Seeds:
        """The tape entry of each tracked array in `tree`, with its part of `given`."""
        pairs = matched(self._operation, tree, given)
        found = [(x._node.entry, value) for x, value in pairs if x._node.entry and value._size]
        return [(entry, fitted(self._operation, entry, value)) for entry, value in found]

    @contextmanager
    def _in_pass(self, seeds: _Seeds, order: Sequence[TapeEntry]) -> Iterator[bool]:
        """The context for a pass. It yields whether each lane of a symbolic body is on its own."""
        is_tracked = self._is_nested or any(tracking.if_tracked(x._node.entry) for _, x in seeds)
        is_lanewise = any(entry.depth for entry in (*order, *self.inputs))
        if is_lanewise:
            passes.enter_body(order)
        grad_mode = self._grad_mode if is_tracked else NOTHING
        with tracking.in_grad_mode(grad_mode), nullcontext() if is_lanewise else scopes.lifted():
            yield is_lanewise

    def _refuse_sink(self, entry: TapeEntry) -> NoReturn:
        raise ScopeError(
            f"{self._operation}(): each lane of a symbolic body would have its own gradient of an "
            "array that it gathers from. Use backward(), which adds them up."
        )

    def _order(self) -> list[TapeEntry]:
        """The tape entries between the arguments and the results, from the oldest."""
        outputs = [x._node.entry for x in leaves(self.result)]
        return passes.between(self.inputs, outputs, self._oldest)

    def pull_back(self, cotangent: PyTree) -> tuple[Any, ...]:
        """The cotangent of each argument, from that of the result."""
        seeds = self._seeds(self.result, cotangent)
        with self._in_pass(seeds, self._order()) as is_lanewise:
            sink = self._refuse_sink if is_lanewise else None
            found = passes.pull_back(self.inputs, seeds, self._oldest, sink)
            return derivatives(self.args, lambda x: found.get(x._node.entry))

    def push_forward(self, tangents: PyTree) -> Any:
        """The tangent of the result, from a tuple of those of the arguments."""
        seeds, order = self._seeds(self.args, tangents), self._order()
        with self._in_pass(seeds, order):
            passes.forward(order, found := dict(seeds))
            return derivatives(self.result, lambda x: found.get(x._node.entry))


def vjp(function: Function, *primals: PyTree, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and a function that takes its cotangent to a tuple of those of the `primals`.

    With `has_aux` the function returns a pair, whose second item is given as a third result.
    """
    call = _Call("vjp", function, primals, has_aux)
    results = (call.returned(call.result), call.pull_back, call.returned(call.aux))
    return results if has_aux else results[:2]


def jvp(
    function: Function, primals: Sequence[PyTree], tangents: Sequence[PyTree], has_aux: bool = False
) -> tuple[Any, ...]:
    """The result, and its rate of change as the `primals` change at the rates `tangents`."""
    if not all(isinstance(x, tuple | list) for x in (primals, tangents)):
        raise OperandError(
            f"jvp(): got {an_instance(primals)} and {an_instance(tangents)}. Pass a tuple of "
            "arguments and one of their tangents, as in jvp(f, (x,), (dx,))."
        )
    call = _Call("jvp", function, primals, has_aux)
    results = (
        call.returned(call.result),
        call.push_forward(tuple(tangents)),
        call.returned(call.aux),
    )
    return results if has_aux else results[:2]


def _chooser(
    operation: str, function: Function, argnums: object
) -> Callable[[Sequence[object], dict[str, object]], tuple[Function, list[object]]]:
    """A function that splits a call by `argnums`.

    Given `args` and `kwargs`, it returns `function` with all other arguments bound, and the chosen
    arguments.
    """
    require_callable(operation, function)
    places = argnums if isinstance(argnums, tuple | list) else (argnums,)

    def choose(args: Sequence[object], kwargs: dict[str, object]) -> tuple[Function, list[object]]:
        if not all(isinstance(n, int) and -len(args) <= n < len(args) for n in places):
            raise OperandError(
                f"{operation}(): argnums is {shown(argnums)}, and the call has {len(args)} "
                "positional arguments. Name some of those."
            )

        def of_chosen(*chosen: object) -> PyTree:
            given = list(args)
            for place, value in zip(places, chosen, strict=True):
                given[place] = value
            return function(*given, **kwargs)

        return of_chosen, [args[place] for place in places]

    return choose


def _differentiated(operation: str, function: Function, argnums: object, has_aux: bool) -> Function:
    """`value_and_grad`, under the name `operation`."""
    choose = _chooser(operation, function, argnums)

    @functools.wraps(function, updated=())
    def wrapped(*args: object, **kwargs: object) -> tuple[PyTree, PyTree]:
        chosen, given = choose(args, kwargs)
        call = _Call(operation, chosen, given, has_aux)
        arrays = leaves(call.result)
        is_single = len(arrays) == 1 and (len(arrays[0]) == 1 or scopes.symbolic_scope())
        if not is_single or not arrays[0]._dtype.is_float:
            raise SizeError(
                f"{operation}(): the function must give one real number, and gave a "
                f"{describe(call.result)} of shape {getattr(call.result, 'shape', None)}. Sum it, "
                "or use vjp()."
            )
        gradients, value = call.pull_back(1), call.returned(call.result)
        compute_soon(leaves(value)[0])
        value = (value, call.returned(call.aux)) if has_aux else value
        return value, gradients if isinstance(argnums, tuple | list) else gradients[0]

    return wrapped


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that gives a pair: the result of `function`, and its gradient as in `grad`."""
    return _differentiated("value_and_grad", function, argnums, has_aux)


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of the scalar `function`, by the arguments `argnums`.

    With `has_aux` the function returns a pair, and its second item is given after the gradient.
    """
    both = _differentiated("grad", function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def wrapped(*args: object, **kwargs: object) -> PyTree:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return wrapped


def _basis_images(linear: Callable[[PyTree], PyTree], tree: PyTree, place: int) -> list[Array]:
    """Applies `linear` to each basis vector of array number `place` in `tree`, by `vmap`.

    The tree's other arrays are zero. Each array of the result gets a first axis over the basis.
    """
    arrays = trees.flatten(tree)
    x = trees.as_ndarray(arrays[place])

    def image(row: Array) -> list[Array]:
        given = [row if n == place else zeros_like(asarray(y)) for n, y in enumerate(arrays)]
        result = linear(trees.unflatten(tree, map(trees.like, arrays, given)))
        return list(map(trees.as_ndarray, trees.flatten(result)))

    basis = eye(x.size, dtype=x.dtype, device=x.device).reshape(x.size, *x.shape)
    return vmap(image)(basis)


def _jacobian(
    operation: str, function: Function, argnums: object, has_aux: bool, is_forward: bool
) -> Function:
    choose = _chooser(operation, function, argnums)

    @functools.wraps(function, updated=())
    def wrapped(*args: object, **kwargs: object) -> PyTree:
        chosen, given = choose(args, kwargs)
        call = _Call(operation, chosen, given, has_aux)
        inputs, outputs = trees.flatten(call.args), trees.flatten(call.result)
        for x in map(asarray, (*inputs, *outputs)):
            if x.dtype.kind != "f":
                raise OperandError(
                    f"{operation}(): an argument or a result is {x.dtype}. Use real floats, with "
                    "argnums and has_aux for the others."
                )
        if is_forward:
            columns = [_basis_images(call.push_forward, call.args, n) for n in range(len(inputs))]
        else:
            rows = [_basis_images(call.pull_back, call.result, n) for n in range(len(outputs))]

        def block(row: int, column: int) -> Leaf:
            y, x = trees.as_ndarray(outputs[row]), trees.as_ndarray(inputs[column])
            found = (
                columns[column][row].reshape(x.size, y.size).T if is_forward else rows[row][column]
            )
            return trees.like(inputs[column], found.reshape((*y.shape, *x.shape)))

        def by_inputs(row: int) -> PyTree:
            found = trees.unflatten(call.args, [block(row, n) for n in range(len(inputs))])
            return found if isinstance(argnums, tuple | list) else found[0]

        result = trees.unflatten(call.result, map(by_inputs, range(len(outputs))))
        return (result, call.returned(call.aux)) if has_aux else result

    return wrapped


def jacobian(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that gives the derivative of each element of the result by each argument.

    The Jacobian has the structure of the result, and in place of each array, the structure of the
    arguments. Each block has the result's axes and then the argument's. It takes one reverse pass.
    """
    return _jacobian("jacobian", function, argnums, has_aux, is_forward=False)


def hessian(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """The `jacobian` of the `jacobian`. The outer one takes a forward pass."""
    inner = _jacobian("hessian", function, argnums, has_aux, is_forward=False)
    return _jacobian("hessian", inner, argnums, has_aux, is_forward=True)
