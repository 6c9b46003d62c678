"""The typed front end's meaning, in NumPy. It shares no code with the product."""

import operator
from contextlib import contextmanager
from functools import partialmethod
from types import SimpleNamespace

import numpy as np

EVERY_LANE = np.array([True])


class Value(np.ndarray):
    """A flat array or a tensor: what is read from it is a copy, and a mask selects."""

    def __getitem__(self, key):
        return value(np.asarray(self)[key])

    def __setitem__(self, key, new):
        if getattr(key, "dtype", None) == np.bool_:
            np.copyto(np.asarray(self), np.array(new), where=np.array(key))
        else:
            np.asarray(self)[key] = np.array(new)

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return array if array is self else value(array)

    @property
    def array(self):
        return np.asarray(self).reshape(-1).view(Value)

    @property
    def T(self):
        return value(np.asarray(self).T if self.ndim == 2 else None, self.dtype)[:]


def value(data, dtype=None):
    return np.array(data, dtype, order="C").view(Value)


def flat(data, dtype=None):
    if np.ndim(data) > 1:
        raise ValueError("not flat")
    return value(np.atleast_1d(data), dtype)


class Vector:
    """An update changes its components in place, and an assignment to one replaces it."""

    def __init__(self, *parts):
        self.parts = [flat(x) for x in np.broadcast_arrays(*parts)]

    x, y, z = (
        property(lambda self, n=n: self.parts[n], lambda self, x, n=n: self.assign(n, x))
        for n in range(3)
    )
    zyx = property(lambda self: Vector(*self.parts[::-1]))

    def fitting(self, number, new):
        if np.shape(new) != self.parts[number].shape:
            raise ValueError("a component would change its size")
        return flat(new)

    def assign(self, number, new):
        if new is not self.parts[number]:
            self.parts[number] = self.fitting(number, new)

    def apply(self, function, other):
        others = other.parts if isinstance(other, Vector) else [other] * 3
        return Vector(*map(function, self.parts, others))

    def update(self, function, other):
        for number, part in enumerate(self.apply(function, other).parts):
            self.parts[number][:] = self.fitting(number, part)
        return self

    def __setitem__(self, mask, new):
        self.update(lambda old, part: np.where(mask, part, old), new)

    def __array__(self, dtype=None, copy=None):
        return np.array(self.parts, dtype)

    __add__, __sub__, __mul__ = (
        partialmethod(apply, operator.add),
        partialmethod(apply, operator.sub),
        partialmethod(apply, operator.mul),
    )
    __iadd__, __isub__, __imul__ = (
        partialmethod(update, operator.add),
        partialmethod(update, operator.sub),
        partialmethod(update, operator.mul),
    )


class Functions:
    """Those of `tracejit`. A body runs for all lanes, with a mask on its reads and writes."""

    ReduceOp = SimpleNamespace(Add=np.add, Mul=np.multiply, Min=np.minimum, Max=np.maximum)
    sin, tanh, abs, minimum, maximum = np.sin, np.tanh, np.abs, np.minimum, np.maximum
    width, copy, detach = len, staticmethod(value), staticmethod(np.array)

    def __init__(self):
        self.running = EVERY_LANE

    def eval(self, *arrays):
        pass

    schedule = make_opaque = eval

    def freeze(self, function, **options):
        return function

    def zeros(self, cls, size):
        return cls(np.zeros(size))

    def arange(self, cls, size):
        return cls(np.arange(size))

    def select(self, mask, a, b):
        return value(np.where(mask, a, b))

    def reduce(self, op, x, axis=None):
        require_axis(x)
        if op is np.multiply:
            refuse_overflow(x)
        total = op.reduce(np.asarray(x), axis, x.dtype)
        return flat(total) if axis is None else value(total)

    def dot(self, a, b):
        return flat(np.sum(np.array(a * b), 0, a.x.dtype))

    def cumsum(self, x, axis=0):
        require_axis(x)
        return value(np.cumsum(x, axis, x.dtype))

    def prefix_sum(self, x):
        return self.cumsum(x) - x

    def block_sum(self, x, block):
        return flat(np.add.reduceat(np.asarray(x), np.arange(0, len(x), block)), x.dtype)

    def reverse(self, x):
        return x[::-1]

    def tile(self, x, count):
        return flat(np.tile(x, count))

    def repeat(self, x, count):
        return flat(np.repeat(x, count))

    def concat(self, pieces, axis=0):
        return value(np.concatenate(pieces, axis))

    def compress(self, mask):
        return flat(np.flatnonzero(mask), np.uint32)

    def ravel(self, vector):
        return flat(np.array(vector).ravel("F"))

    def gather(self, cls, source, index, active=True):
        if cls is Vector and not isinstance(source, Vector):
            source = Vector(*[source[: len(source) // 3 * 3][n::3] for n in range(3)])
        if isinstance(source, Vector):
            return Vector(*[self.gather(None, part, index, active) for part in source.parts])
        index, active = np.broadcast_arrays(index, active & self.running)
        return flat(np.where(active, np.asarray(source)[index], 0), source.dtype)

    def scatter_reduce(self, op, target, new, index, active=True):
        if isinstance(new, Vector):
            rows = (
                None if isinstance(target, Vector) else np.asarray(target)[: len(target) // 3 * 3]
            )
            parts = target.parts if rows is None else [rows[n::3] for n in range(3)]
            for part, values in zip(parts, np.array(new), strict=True):
                self.scatter_reduce(op, part, values, index, active)
            return
        new, index, active = np.broadcast_arrays(np.array(new), index, active & self.running)
        if self.running is not EVERY_LANE and len(active) != len(self.running):
            raise ValueError("this would widen a loop")
        if op is not None:
            op.at(np.asarray(target), index[active], new[active])
        elif len(set(index.tolist())) < len(index):
            raise ValueError("any lane may win")
        else:
            target[index[active]] = new[active]

    scatter = partialmethod(scatter_reduce, None)
    scatter_add = partialmethod(scatter_reduce, np.add)

    @contextmanager
    def narrowed(self, mask):
        before, self.running = self.running, self.running & mask
        try:
            yield
        finally:
            self.running = before

    def merged(self, mask, function, args, old):
        with self.narrowed(mask):
            new = function(*map(value, args))
        return [self.select(mask, a, b) for a, b in zip(new, old, strict=True)]

    def while_loop(self, state, cond, body, mode):
        width = len(cond(*state))
        state = self.merged(cond(*state) & False, body, state, state)
        if len(state[-1]) != width:
            raise ValueError("an evaluated loop learns of its width too late")
        while (mask := cond(*state) & self.running).any():
            state = self.merged(mask, body, state, state)
        return state

    def switch(self, index, targets, *args, mode):
        results = args
        for number, target in enumerate(targets):
            results = self.merged(index == number, target, args, results)
        if mode == "evaluated" and len(results[-1]) != len(index):
            raise ValueError("an arm that is skipped cannot widen the result")
        return results

    def if_stmt(self, args, cond, true_fn, false_fn, mode):
        return self.switch(cond, [false_fn, true_fn], *args, mode=mode)


def require_axis(x):
    if not x.ndim:
        raise ValueError("there is no axis")


def refuse_overflow(x):
    """Whether a product overflows before it meets a zero depends on the order."""
    if np.log(np.abs(np.asarray(x, float)).clip(1)).sum() > 30:
        raise ValueError("too large")


class Strict:
    """NumPy, but for its leniency: an axis of an array that has none, or too large an `out`."""

    def __getattr__(self, name):
        function = getattr(np, name)
        if name not in ("sum", "prod", "max", "argmax", "argsort", "cumsum", "cumprod", "repeat"):
            return function

        def checked(x, *args, **options):
            if (args and not x.ndim) or options.get("out", x).shape != x.shape:
                raise ValueError("these do not fit")
            if "prod" in name:
                refuse_overflow(x)
            return function(x, *args, **options)

        return checked


NUMPY = Strict()


def update(ufunc, x, key, values):
    result = np.array(x)
    if ufunc is None:
        result[key] = values
    else:  # Left to broadcast them itself, NumPy may read past the values.
        ufunc.at(result, key, np.broadcast_to(values, result[key].shape).copy())
    return result


def names(dtype):
    """What a script finds in its globals."""
    ufuncs = {"set": None, "add": np.add, "multiply": np.multiply, "max": np.maximum}
    return {
        "xp": NUMPY,
        "tj": Functions(),
        "Real": lambda data: flat(data, dtype),
        "Index": lambda data: flat(data, np.uint32),
        "Mask": lambda data: flat(data, bool),
        "Tensor": lambda data: value(data, dtype),
        "Vector": Vector,
        "as_numpy": np.array,
        "borrow": np.array,
        "at": lambda method, *args: update(ufuncs[method], *args),
    }
