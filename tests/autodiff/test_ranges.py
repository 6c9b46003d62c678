"""Derivatives at both ends of each type's range, and at the edges of each domain.

The expected slopes are mpmath's. Every rule and every formula must have a row.
"""

import itertools

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracejit as tj
import tracejit.numpy as xp
from tests.support.differences import inputs
from tracejit import functional
from tracejit._ops import formulas
from tracejit._ops.flat.elementwise import apply
from tracejit._transforms.autodiff.elementwise import PARTIALS
from tracejit.auto import ad

pytestmark = pytest.mark.only("cpu")  # The rules are the same array code on every device.

CLASSES = {"float16": ad.Float16, "float32": ad.Float, "float64": ad.Float64}
VECTORS = {ad.Float16: ad.Array3f16, ad.Float: ad.Array3f, ad.Float64: ad.Array3f64}
TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}


def within(low, high, slope):
    return lambda x: [slope(x) if low < x < high else None]


def quotient_slopes(a, b):
    """The rule multiplies by `1 / b`, which a subnormal of float32 or float64 may not have."""
    is_subnormal = abs(b) < 2.0**-1024 or 2.0**-150 < abs(b) < 2.0**-128
    return [1 / b, None if is_subnormal else -a / b**2]


def power_slopes(a, b):
    if a < 0 and b != int(b):
        return [None, None]
    if abs(b * mp.log(abs(a))) > 1e4:  # Far out of range, and slow.
        return [None, None]
    return [b * a**b / a, a**b * mp.log(a) if a > 0 else None]


def sinc_slope(x):
    return -x * mp.pi**2 / 3 if abs(x) < 1e-20 else (mp.cospi(x) - mp.sincpi(x)) / x


def shares(base):
    def slopes(a, b):
        ratio = mp.power(base, max(min(b - a, 1e4), -1e4))
        return [1 / (1 + ratio), ratio / (1 + ratio)]

    return slopes


def moderate(slope):
    return within(-1e4, 1e4, slope)


# The slopes by each operand. None is where there is none to check.
OPERATIONS = {
    "div": quotient_slopes,
    "mul": lambda a, b: [b, a],
    "hypot": lambda a, b: [a / mp.hypot(a, b), b / mp.hypot(a, b)],
    "atan2": lambda a, b: [b / (a**2 + b**2), -a / (a**2 + b**2)],
    "pow": power_slopes,
    "sqrt": within(0, mp.inf, lambda x: 0.5 / mp.sqrt(x)),
    "cbrt": lambda x: [1 / (3 * mp.cbrt(x * x))],
    "exp": moderate(mp.exp),
    "exp2": moderate(lambda x: 2**x * mp.log(2)),
    "log": within(0, mp.inf, lambda x: 1 / x),
    "log2": within(0, mp.inf, lambda x: 1 / (x * mp.log(2))),
    "sin": lambda x: [mp.cos(x)],
    "cos": lambda x: [-mp.sin(x)],
    "tan": lambda x: [mp.sec(x) ** 2],
    "asin": within(-1, 1, lambda x: 1 / mp.sqrt(1 - x * x)),
    "acos": within(-1, 1, lambda x: -1 / mp.sqrt(1 - x * x)),
    "atan": lambda x: [1 / (1 + x * x)],
    "sinh": moderate(mp.cosh),
    "cosh": moderate(mp.sinh),
    "tanh": lambda x: [mp.sech(min(abs(x), 1e4)) ** 2],
    "asinh": lambda x: [1 / mp.sqrt(x * x + 1)],
    "acosh": within(1, mp.inf, lambda x: 1 / mp.sqrt(x * x - 1)),
    "atanh": within(-1, 1, lambda x: 1 / (1 - x * x)),
    "erf": lambda x: [2 / mp.sqrt(mp.pi) * mp.exp(-min(x * x, 1e4))],
    "erfinv": within(-1, 1, lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(mp.erfinv(x) ** 2)),
    "lgamma": lambda x: [None if x < 0 and x == int(x) else mp.digamma(x)],
}
FORMULAS = {
    "expm1": moderate(mp.exp),
    "log1p": within(-1, mp.inf, lambda x: 1 / (1 + x)),
    "log10": within(0, mp.inf, lambda x: 1 / (x * mp.log(10))),
    "sinc": lambda x: [sinc_slope(x)],
    "reciprocal": lambda x: [-1 / x**2],
    "square": lambda x: [2 * x],
    "logaddexp": shares(mp.e),
    "logaddexp2": shares(2),
    "fmod": lambda a, b: [1, -int(a / b)],
    "remainder": lambda a, b: [1, -mp.floor(a / b)],
}
COMPOSITES = {
    "rsqrt": (tj.rsqrt, within(0, mp.inf, lambda x: -0.5 * x**-1.5)),
    "x**-3": (lambda x: x**-3, lambda x: [-3 / x**4]),
    "x**0.25": (lambda x: x**0.25, within(0, mp.inf, lambda x: 0.25 * x**-0.75)),
    "x**7": (lambda x: x**7, lambda x: [7 * x**6]),
}
COMPLEX = {
    "sqrt": lambda z: 0.5 / mp.sqrt(z),
    "reciprocal": lambda z: -1 / z**2,
    "square": lambda z: 2 * z,
    "exp": mp.exp,
    "expm1": mp.exp,
    "exp2": lambda z: 2**z * mp.log(2),
    "log": lambda z: 1 / z,
    "log1p": lambda z: 1 / (1 + z),
    "log2": lambda z: 1 / (z * mp.log(2)),
    "log10": lambda z: 1 / (z * mp.log(10)),
    "sin": mp.cos,
    "cos": lambda z: -mp.sin(z),
    "tan": lambda z: mp.sec(z) ** 2,
    "sinh": mp.cosh,
    "cosh": mp.sinh,
    "tanh": lambda z: mp.sech(z) ** 2,
    "asin": lambda z: 1 / mp.sqrt(1 - z * z),
    "acos": lambda z: -1 / mp.sqrt(1 - z * z),
    "atan": lambda z: 1 / (1 + z * z),
    "asinh": lambda z: 1 / mp.sqrt(1 + z * z),
    "acosh": lambda z: 1 / (mp.sqrt(z - 1) * mp.sqrt(z + 1)),
    "atanh": lambda z: 1 / (1 - z * z),
    "divide": lambda z: -(3 + 4j) / z**2,
    "pow": lambda z: 0.25 * z**-0.75,
    # These three are by the real part. Near that axis, the slope of the sign is a small difference.
    "sign": lambda z: -1j * z * z.imag / abs(z) ** 3 if z.imag > abs(z.real) / 9 else None,
    "abs": lambda z: z.real / abs(z),
    "angle": lambda z: -z.imag / abs(z) ** 2,
}
GROWING = {"exp", "expm1", "exp2", "sin", "cos", "tan", "sinh", "cosh", "tanh"}
# The slopes of these are constants, masks or operands, or there are none.
PLAIN = """
    add sub subtract neg negative positive multiply scale fma muladd mulsub submul abs copysign
    min max fmin fmax minimum maximum deg2rad rad2deg nextafter heaviside sign signbit floor_divide
    ceil floor rint round trunc equal not_equal greater greater_equal less less_equal isfinite isinf
    isnan bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift
    logical_and logical_or logical_xor logical_not select
"""


def test_every_rule_has_a_row():
    plain = set(PLAIN.split())
    assert {op.name for op in PARTIALS if "fast" not in op.name} - plain == set(OPERATIONS)
    assert set(formulas.REAL) - plain - set(OPERATIONS) - {"divide"} == set(FORMULAS)
    assert set(formulas.COMPLEX) - (plain - {"abs", "sign"}) == set(COMPLEX)


def sizes(dtype):
    """From the least subnormal to the greatest number."""
    info = np.finfo(dtype)
    least, tiny, top = map(float, (info.smallest_subnormal, info.tiny, info.max))
    return [least, tiny / 19, tiny * 1.3, tiny**0.6, 0.3, 3, top**0.6, top / 2.5, top * 0.9]


def points(dtype, arity):
    info = np.finfo(dtype)
    top, found = np.log(float(info.max)), [*sizes(dtype), 1, 1 - info.epsneg, 1 + info.eps]
    if arity == 1:
        found += [np.pi / 2, 2 - info.eps, 9.7, 1000.25, top / 2, top - 0.1, top + 0.5]
        found += [top**0.5, info.maxexp + 0.25, info.max]
    else:
        found += [0.999, -1000 * np.log(float(info.tiny) / 1000), 4 / info.eps]
    found = [x for x in found if x <= float(info.max)]
    return np.array(list(itertools.product([*found, *np.negative(found)], repeat=arity)), dtype).T


def mismatches(name, got, expected, where, dtype):
    """Subnormals have fewer digits, and what is beyond the range may be anything."""
    info, found = np.finfo(dtype), []
    slack = 16 * float(info.smallest_subnormal)
    for value, slope, place in zip(got.tolist(), expected, where, strict=True):
        is_in_range = slope is not None and abs(slope) < float(info.max) * 0.999
        if is_in_range and not abs(value - slope) <= TOLERANCES[dtype] * abs(slope) + slack:
            found.append(f"{name} at {place}: {value}, not {mp.nstr(mp.mpmathify(slope), 8)}")
    return found


def both_modes(function, operands):
    """For each operand of an elementwise function, its slopes forward and in reverse."""
    pull_back = functional.vjp(function, *operands)[1]
    forward = [
        functional.jvp(lambda x, n=n: function(*operands[:n], x, *operands[n + 1 :]), [x], [1])[1]
        for n, x in enumerate(operands)
    ]
    return list(zip(forward, pull_back(1), strict=True))


@pytest.mark.parametrize("arity", [1, 2])
@pytest.mark.parametrize("dtype", CLASSES)
def test_real_functions(dtype, arity):
    table = {
        lambda *x, op=op: apply(op.name, op, *x): (op.name, OPERATIONS[op.name])
        for op in PARTIALS
        if op.name in OPERATIONS
    }
    table |= {formulas.REAL[name]: (name, slopes) for name, slopes in FORMULAS.items()}
    table |= {function: (name, slopes) for name, (function, slopes) in COMPOSITES.items()}
    values = points(dtype, arity)
    operands, where = list(map(CLASSES[dtype], values)), values.T.tolist()
    found = {
        row: both_modes(function, operands)
        for function, row in table.items()
        if row[1].__code__.co_argcount == arity
    }
    tj.eval(list(found.values()))
    wrong = []
    for (name, slopes), results in found.items():
        with mp.workprec(160):
            expected = zip(*[slopes(*map(mp.mpf, place)) for place in where], strict=True)
        for modes, column in zip(results, expected, strict=True):
            for got in modes:
                wrong += mismatches(name, got.numpy(), column, where, dtype)
    assert wrong == []


def test_complex_functions():
    dtype = "float32"
    edge = np.log(float(np.finfo(dtype).max))
    parts = [*sizes(dtype)[1:], 1, np.pi / 2, edge / 2, edge - 1]
    z = np.array([complex(a, b) for a in (*parts, *np.negative(parts)) for b in parts])
    z = z.astype(np.promote_types(dtype, np.complex64))
    operands, cls = [CLASSES[dtype](part) for part in (z.real, z.imag)], CLASSES[dtype]
    others = {"divide": lambda z: (formulas.Complex(cls(3), cls(4)), z)}
    others["pow"] = lambda z: (z, formulas.Complex(cls(0.25), cls(0)))

    def slopes(name):
        def function(real):
            z = formulas.Complex(real, operands[1])
            y = formulas.COMPLEX[name](*others.get(name, lambda z: [z])(z))
            return list(y) if isinstance(y, formulas.Complex) else [y, cls(0) * real]

        pull_back = functional.vjp(function, operands[0])[1]
        reverse = [pull_back(seed)[0] for seed in ([1, 0], [0, 1])]
        return functional.jvp(function, operands[:1], [1])[1], reverse

    found, wrong = {name: slopes(name) for name in COMPLEX}, []
    tj.eval(found)
    for name, modes in found.items():
        with mp.workprec(400):
            expected = [
                None if name in GROWING and abs(mp.mpc(x)) > 1e4 else COMPLEX[name](mp.mpc(x))
                for x in z.astype(complex).tolist()
            ]
        for real, imag in modes:
            got = np.vectorize(complex)(real.numpy(), imag.numpy())
            wrong += mismatches(name, got, expected, z.tolist(), dtype)
    assert wrong == []


def groups(dtype):
    """Factors whose running products leave the range, all padded with ones to one length."""
    info = np.finfo(dtype)
    high, low = float(info.max) ** 0.8, float(info.tiny) ** 0.8
    found = [
        [low, low, high**0.4],
        [high, -high, low**0.7],
        [low, low, 3, high, high],
        [high] * 10 + [-low] * 10,
        [float(info.smallest_subnormal), 3, 5],
        [high, high, 0, low],
        [0, high, high, 0],
        [2, -np.inf, 3],
        [2, np.nan, -3],
    ]
    return np.array([row + [1] * (20 - len(row)) for row in found], dtype)


def products_of_the_others(row):
    exact = [mp.mpf(x) for x in row.tolist()]
    found = [mp.fprod(exact[:n] + exact[n + 1 :]) for n in range(len(exact))]
    return [x if mp.isfinite(x) else None for x in found]


def scattered(x):
    target = tj.ones(type(x), len(x) // 20)
    tj.scatter_reduce(tj.ReduceOp.Mul, target, x, tj.arange(ad.UInt, len(x)) // 20)
    return target


PRODUCTS = {
    "reduction": lambda x: tj.block_reduce(tj.ReduceOp.Mul, x, 20),
    "columns": lambda x: type(x)(xp.prod(xp.asarray(x).reshape(-1, 20).T.copy(order="C"), axis=0)),
    "scan": lambda x: tj.block_prefix_reduce(tj.ReduceOp.Mul, x, 20, False)[19::20],
    "scatter": scattered,
}


@pytest.mark.parametrize(
    ("dtype", "how"),
    [
        ("float16", "reduction"),
        ("float32", "columns"),
        ("float32", "scatter"),
        ("float64", "scan"),
    ],
)
def test_products(dtype, how):
    rows, cls = groups(dtype), CLASSES[dtype]
    x, expected = cls(rows.ravel()), list(map(products_of_the_others, rows))
    (reverse,) = functional.vjp(PRODUCTS[how], x)[1](1)
    forward = functional.jvp(PRODUCTS[how], [x], [cls(np.arange(rows.size) % 20 == 1)])[1]
    wrong = mismatches(how, reverse.numpy(), itertools.chain(*expected), range(rows.size), dtype)
    second = [row[1] for row in expected]
    assert wrong + mismatches(how, forward.numpy(), second, range(len(rows)), dtype) == []


def test_a_long_product_of_moderate_factors():
    factors = np.repeat([1.4, 1 / 1.4], 5000)
    x = inputs(factors, cls=ad.Float64)
    tj.backward(tj.prod(x))
    assert_allclose(x.grad.numpy(), 1 / factors, 1e-11)


def test_products_of_small_integers_are_exact():
    x = inputs([2, 3, -5, 7], cls=ad.Float64)
    tj.backward(tj.prod(x))
    assert list(x.grad) == [-105, -70, 42, -30]


def test_norms_and_deviations():
    """Their slopes do not depend on the scale, which each row has its own of."""
    dtype = "float32"
    row, tensor = np.array([1, -2, 0.5]), tj.tensor_t(CLASSES[dtype])
    x = np.outer(sizes(dtype)[2:-1], row).astype(dtype)
    unit, centred = row / np.linalg.norm(row), (row - row.mean()) / (3 * row.std())
    cubic = np.sign(row) * (row / np.linalg.norm(row, 3)) ** 2
    cases = [
        (lambda x: xp.linalg.norm(x, axis=1), xp.asarray(x), unit),
        (lambda x: xp.linalg.norm(x, 3, axis=1), xp.asarray(x), cubic),
        (lambda x: xp.std(x, axis=1), xp.asarray(x), centred),
        (lambda x: tj.norm(x, axis=1), tensor(x), unit),
        (lambda x: tj.std(x, axis=1), tensor(x), centred),
    ]
    for function, values, slopes in cases:
        (reverse,) = functional.vjp(function, values)[1](1)
        first = type(values)(x * 0 + [1, 0, 0]) if tj.is_tensor_v(values) else xp.asarray([1, 0, 0])
        forward = functional.jvp(function, [values], [first])[1]
        assert_allclose(np.asarray(reverse), np.broadcast_to(slopes, x.shape), TOLERANCES[dtype])
        assert_allclose(np.asarray(forward), slopes[0], TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", CLASSES)
def test_lengths_and_directions_of_vectors(dtype):
    row, cls, scales = np.array([1, -2, 2]), CLASSES[dtype], np.array(sizes(dtype)[2:-2], dtype)
    operands = [cls(scales * x) for x in row]
    lengths = both_modes(lambda *x: tj.norm(VECTORS[cls](*x)), operands)
    turns = both_modes(lambda *x: tj.normalize(VECTORS[cls](*x)).x, operands)
    tj.eval(lengths, turns)
    for length, turn, x, across in zip(lengths, turns, row, [8, 2, -2], strict=True):
        assert_allclose([y.numpy() for y in length], x / 3, TOLERANCES[dtype])
        assert_allclose([y.numpy() * scales for y in turn], across / 27, TOLERANCES[dtype])


def test_large_values_may_have_no_deviation():
    x = inputs([2.0**100] * 2)
    deviations = [tj.std(x), ad.Float(xp.std(xp.asarray(x), keepdims=True))]
    tj.backward(deviations)
    assert [*deviations[0], *deviations[1], *x.grad] == [0, 0, 0, 0]


def test_a_small_cotangent_meets_a_large_slope():
    x, half = inputs([1e-30, 1e30]), inputs([2.0**-20], cls=ad.Float16)
    tj.backward([tj.log(1 / x), tj.log(half) * 2.0**-10])
    assert_allclose(x.grad.numpy(), [-1e30, -1e-30], 1e-6)
    assert list(half.grad) == [1024]


@pytest.mark.parametrize(("cls", "tiny"), [(ad.Float, 2.0**-140), (ad.Float64, 2.0**-1060)])
def test_a_small_cotangent_meets_a_subnormal_divisor(cls, tiny):
    a, b, p, q = (inputs([x], cls=cls) for x in (tiny, tiny, tiny, tiny))
    tj.backward([a / b * 2.0**-100, tiny * tj.log(p), tiny * tj.log2(q)])
    slope = 2.0**-100 / tiny
    assert_allclose([x.grad[0] for x in (a, b, p, q)], [slope, -slope, 1, 1 / np.log(2)], 1e-6)


@pytest.mark.parametrize("zeros", range(5))
@pytest.mark.parametrize("inner", [pytest.param("forward", marks=pytest.mark.slow), "reverse"])
def test_higher_derivatives_of_a_product_with_zeros(zeros, inner):
    start, rates = (
        np.array([0.0] * zeros + [2, -3, 0.5, 4, 1][zeros:]),
        np.array([1.0, -2, 3, 5, 7]),
    )
    polynomial = np.prod([np.polynomial.Polynomial(x) for x in zip(start, rates, strict=True)])

    def slope(f):
        return lambda t: functional.jvp(f, [t], [xp.ones_like(t)])[1]

    def function(t):
        return xp.prod(xp.asarray(start) + t * xp.asarray(rates))

    function = slope(function) if inner == "forward" else functional.grad(function)
    for order in (2, 3, 4):
        function = functional.grad(function)
        expected = np.nan if zeros == order == 4 else polynomial.deriv(order)(0)
        assert_allclose(float(function(xp.asarray(0.0))), expected, 1e-12)
