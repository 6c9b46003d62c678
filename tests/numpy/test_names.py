"""Every public name of NumPy is here, and a plain call of it gives what NumPy's gives."""

import contextlib
import inspect
import io
import pickle
import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracejit as tj
import tracejit.numpy as xp
from tracejit.auto import UInt32
from tracejit.numpy.spelling import runs_in_numpy

VECTOR, MATRIX = np.array([0.25, 0.5, 0.125]), np.array([[4, 1, 0.5], [1, 3, 0.25], [0.5, 0.25, 2]])
DATA = {"v": VECTOR, "m": MATRIX, "i": np.array([2, 0, 1]), "b": np.array([True, False, True])}
# The first of these with which NumPy's function works is its plain call.
GUESSES = """
    (m,); (i,); (v,); (m, m); (v, v); (i, i); (m, 1); (m, v); (3,); (b, v); (v, v, v); (3, 2)
    (m, 0, 1); ([m, m],); (v, i, 7.0); (v, b, v); ((2, 3),); (float,); (float, int); ()
    ((2, 2), 1.5); (m, (9,))
"""
CALLS = {
    "apply_along_axis": "(sum, 0, m)", "apply_over_axes": "(lambda a, axis: a.sum(axis), m, 0)",
    "array_split": "(v, 2)", "broadcast_shapes": "((2, 1), (3,))", "broadcast_to": "(v, (2, 3))",
    "choose": "(i, m)", "digitize": "(v, [0.2, 0.3])", "dsplit": "(m[None], 3)",
    "einsum": "('ij,j', m, v)", "einsum_path": "('ij,j', m, v)", "frombuffer": "(bytes(8),)",
    "fromfunction": "(lambda a, b: a + b, (2, 3))", "fromiter": "(range(3), float)",
    "fromstring": "('1 2', float, -1)", "genfromtxt": "(['1 2'],)", "loadtxt": "(['1 2'],)",
    "isdtype": "(v.dtype, 'numeric')", "mask_indices": "(3, lambda a, k: a)", "pad": "(m, 1)",
    "piecewise": "(v, [b], [1, lambda a: -a])", "put_along_axis": "(v, i, 1.0, 0)",
    "ravel_multi_index": "((i, i), (3, 3))", "select": "([b, ~b], [v, i])", "typename": "('f',)",
    "unpackbits": "(i.astype('u1'),)", "unravel_index": "(i, (2, 2))",
    "take_along_axis": "(v, i, 0)",
    "tensorinv": "(m, 1)", "iinfo": "(int,)", "result_type": "(v, i)", "can_cast": "(int, float)",
    "arange": "(3,)", "linspace": "(0, 1, 3)", "logspace": "(0, 1, 3)", "where": "(b, v, i)",
    "fftfreq": "(4,)", "rfftfreq": "(4,)", "astype": "(m, int)", "geomspace": "(1, 8, 4)",
    "empty": "(0,)", "empty_like": "(v[:0],)", "clip": "(m, 1, 2)", "gradient": "(v,)",
    "roll": "(m, 1)",
}  # fmt: skip
# They are for dates, files, settings or the terminal, or give objects that cannot be compared.
NOT_COMPARED = """
    busday_count busday_offset datetime_as_string datetime_data errstate finfo fromfile frompyfunc
    fromregex fromstring get_include iinfo info is_busday isnat load nested_iters printoptions save
    savetxt savez savez_compressed set_printoptions setbufsize seterr seterrcall show_config
    show_runtime
""".split()  # noqa: SIM905


def called(function, source, library):
    data = {name: library.array(x) for name, x in DATA.items()}
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        return function(*eval(source, data)), [data[name] for name in DATA]


def assert_alike(found, expected, note):
    if isinstance(expected, tuple | list):
        assert len(found) == len(expected), note
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, note)
    elif type(expected) is np.ndarray or isinstance(expected, np.number | np.bool_):
        assert (np.shape(found), np.asarray(found).dtype) == (expected.shape, expected.dtype), note
        assert isinstance(found, xp.ndarray | bool), note
        assert_allclose(np.asarray(found), expected, 1e-12, 1e-12, err_msg=note)
    else:
        assert np.all(found == expected), note


def plain_call(function, name):
    for source in [CALLS[name]] if name in CALLS else GUESSES.strip().replace("\n", ";").split(";"):
        with contextlib.suppress(Exception):
            return source.strip(), called(function, source.strip(), np)
    return None, None


@pytest.mark.skipif(np.__version__ < "2", reason="it has names that NumPy 2 has dropped")
@pytest.mark.only("cpu")
@pytest.mark.parametrize("path", ["", "linalg", "fft"])
def test_each_public_name_gives_what_numpys_does(path):
    ours, theirs = (getattr(x, path) if path else x for x in (xp, np))
    gaps = {}
    for name in sorted({*theirs.__all__} - {"core", "f2py", "test"}):
        found, function = getattr(ours, name), getattr(theirs, name)
        if name.startswith("_") or name in NOT_COMPARED or not runs_in_numpy(function):
            continue
        source, expected = plain_call(function, name)
        try:
            assert source, "No guess is a call that works. Add one to CALLS."
            assert_alike(called(found, source, xp), expected, source)
        except Exception as error:
            gaps[name] = f"{source}: {error!r}"[:200]
    assert not gaps, "\n".join(map(str, gaps.items()))


@pytest.mark.skipif(np.__version__ < "2.4", reason="its built-in functions have no signatures")
@pytest.mark.only("cpu")
def test_each_of_our_functions_takes_numpys_keywords():
    gaps = {}
    for name in xp.__all__:
        ours, function = vars(xp).get(name), getattr(np, name, None)
        if not inspect.isfunction(ours) or function is None or name in NOT_COMPARED:
            continue
        if name.startswith("_") or isinstance(function, np.ufunc):
            continue
        source, expected = plain_call(function, name)
        signature = inspect.signature(function)

        def by_keywords(*arguments, ours=ours, signature=signature):
            given = signature.bind(*arguments).arguments
            kinds = {key: signature.parameters[key].kind for key in given}
            if any(kind is not inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds.values()):
                return ours(*arguments)
            return ours(**given)

        try:
            assert_alike(called(by_keywords, source, xp), expected, source)
        except Exception as error:
            gaps[name] = f"{source}: {error!r}"[:200]
    assert not gaps, "\n".join(map(str, gaps.items()))


IDIOMS = """
    v == None; v != None
    np.r_[0, v, 1:4, 0:1:3j]; np.c_[v, v]; np.vectorize(lambda a, b: max(a, b))(m, 1.5)
    np.vectorize(otypes=[int])(round)(m); [m[key] for key in np.ndindex(2, 2)]; m[np.s_[1:, ::2]]
    np.lib.stride_tricks.sliding_window_view(m, (2, 2))
    np.lib.stride_tricks.as_strided(m, (4, 2), (16, 8))
    np.lib.stride_tricks.sliding_window_view(m, 2, axis=0).mean(-1)
    np.linalg.lstsq(m, v, rcond=None)[0]; np.linalg.eig(m).eigenvalues; np.float32(2) * v
    np.issubdtype(v.dtype, np.floating); np.isscalar(v[0]); np.ndarray((2, 3), dtype=np.int32).shape
    m.T.strides; m[::2, 1].strides; (m * 1j).real.strides; m.T.flags.f_contiguous; m.T.flags["C"]
    np.add.reduceat(v, [0, 2]); np.gcd.outer(i, i); np.sum(a=m, axis=0)
    np.sum(m, 0, None, None, True); np.clip(m, a_min=1, a_max=None); np.eye(N=2, M=3)
    np.arange(start=1, stop=4); np.linspace(start=0, stop=1, num=3); np.tile(A=v, reps=2)
    v.take([5], mode="wrap"); np.pad(v, 1, mode="mean"); np.quantile(v, 0.4, method="hazen")
    np.add(i, 0.5, out=np.zeros(3, int), casting="unsafe"); np.multiply(v, 2, out=(v,)); m.tobytes()
    np.shares_memory(m, m[1]); np.shares_memory(m[0], m[1]); np.may_share_memory(m, m.copy())
    np.emath.sqrt(-v); v.put([0], [9.0]) or v; v.partition(1) or v; np.dot(m, v, out=np.zeros(3))
    np.modf(m, m, m.copy())[0]; np.hsplit(m, 3)[1].fill(0) or m; m.astype(int, casting="unsafe")
"""


@pytest.mark.skipif(np.__version__ < "2.4", reason="its built-in functions have no signatures")
@pytest.mark.parametrize("source", re.split(r"[;\n]\s*", IDIOMS.strip()))
def test_idioms(source):
    found, expected = (
        eval(source, {"np": x} | {name: x.array(y) for name, y in DATA.items()}) for x in (xp, np)
    )
    assert_alike(found, expected, source)


def test_shapes_and_flags_can_be_set():
    x = xp.arange(6)
    view = x[::2]
    x.shape = 2, -1
    x[1, 1] = 9
    assert x.tolist() == [[0, 1, 2], [3, 9, 5]] and view.tolist() == [0, 2, 9]
    with pytest.raises(AttributeError, match="reshape"):
        x.T.shape = 6
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        x[0][0] = 1
    with pytest.raises(ValueError, match="outside the memory"):
        xp.lib.stride_tricks.as_strided(x, (4,), (16,))


@pytest.mark.parametrize(
    ("values", "kind"),
    [(["a"], "strings"), ([None], "objects"), (np.array(["2020"], "M8[Y]"), "dates")],
)
def test_an_unsupported_type_is_named_with_the_way_out(values, kind):
    with pytest.raises(TypeError, match=f"Keep {kind} in NumPy's own arrays"):
        xp.array(values)


def test_what_numpy_carries_out_never_drops_a_derivative():
    x = xp.array(VECTOR)
    tj.enable_grad(x)
    with pytest.raises((TypeError, RuntimeError), match=r"unwrap\(\).* no derivative"):
        tj.backward(xp.unwrap(x).sum())
    with pytest.raises(TypeError, match="drop its derivative"):
        xp.vectorize(lambda a: a * x[0])(xp.ones(2))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (xp.random.default_rng, np.random.default_rng),
        (xp.random.RandomState, np.random.RandomState),
        (lambda n: xp.random.seed(n) or xp.random, np.random.RandomState),
        (
            lambda n: xp.random.Generator(xp.random.Philox(n)),
            lambda n: np.random.Generator(np.random.Philox(n)),
        ),
    ],
)
def test_a_seed_gives_numpys_stream(ours, theirs):
    def draws(generator, library):
        rows, items = library.array(MATRIX), list(range(9))
        generator.shuffle(rows)
        generator.shuffle(items)
        chosen = generator.choice(library.arange(3), 5, p=library.array([0.5, 0.25, 0.25]))
        return (
            rows,
            items,
            chosen,
            generator.normal(rows, 2.0),
            generator.random(),
            generator.permutation(4),
        )

    assert_alike(draws(ours(7), xp), draws(theirs(7), np), "")


@pytest.mark.parametrize("make", [xp.random.default_rng, xp.random.RandomState])
def test_generators_and_functions_can_be_pickled(make):
    (generator := make(3)).standard_normal()
    twin, *functions = pickle.loads(pickle.dumps([generator, xp.sum, xp.hanning, xp.random.rand]))
    assert twin.standard_normal(3).tolist() == generator.standard_normal(3).tolist()
    assert functions == [xp.sum, xp.hanning, xp.random.rand]


def test_draws_and_files_are_never_replayed(tmp_path):
    path = str(tmp_path / "table.npy")
    noisy, loaded = (
        tj.freeze(lambda x: x + xp.random.rand()),
        tj.freeze(lambda x: x + xp.load(path)),
    )
    xp.random.seed(1)
    with pytest.warns(RuntimeWarning, match="cannot be recorded"):
        for expected in np.random.RandomState(1).rand(3):
            xp.save(path, xp.full(2, expected))
            for function in (noisy, loaded):
                assert_array_equal(np.asarray(function(xp.zeros(2))), [expected] * 2)
    with pytest.raises(RuntimeError, match=r"draw once|generator"):
        tj.while_loop((UInt32(0, 1),), lambda i: i < 3, lambda i: (i + xp.random.randint(1, 3),))


def test_a_frozen_function_may_import_the_names_that_it_uses():
    from tracejit.numpy import roll, sin, sum

    total = tj.freeze(lambda x: sum(sin(roll(x, 1))))
    for size in range(3):
        assert_allclose(float(total(xp.array(VECTOR))), np.sin(VECTOR).sum())
        for _ in range(10):  # That teaches those functions a recipe.
            sum(sin(xp.ones(100_000 + size)))
    assert total.n_recordings == 1
