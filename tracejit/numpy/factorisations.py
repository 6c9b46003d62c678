"""The factorisations and solutions of `linalg`, with their derivatives.

NumPy computes them, except for those that `card` keeps on the GPU. `linalg` has checked the
arguments. Start at `inv`.

Each derivative rule is written with these same functions, so it has derivatives too. In a rule, `d`
before a name marks a tangent, and `g` a cotangent.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from tracejit._ops.flat.errors import OperandError
from tracejit._ops.flat.escapes import unwatched
from tracejit._ops.flat.trees import is_tracked
from tracejit._ops.nd.strided import Strided, broadcast_shapes
from tracejit.ir.dtypes import HostArray
from tracejit.numpy import card
from tracejit.numpy.contractions import diagonal
from tracejit.numpy.core import Array, from_flat
from tracejit.numpy.creation import eye, tril, triu, zeros_like
from tracejit.numpy.eager.operands import operands, result
from tracejit.numpy.elementwise import where
from tracejit.numpy.hosted import Arrays, Derivatives, call, on_behalf_of, refused, with_derivative
from tracejit.numpy.promotion import PARTS
from tracejit.runtime.evaluate import evaluate
from tracejit.runtime.recorder import is_recording

_IF_SINGULAR = "Use pinv() for a matrix that has no inverse."
_IF_DIVERGENT = "Check that every element is finite."

Rule = Callable[..., Derivatives]  # Takes the input, the outputs, and the tangent or cotangents.


@unwatched
def _by_numpy(
    operation: str,
    function: Callable[..., HostArray | tuple[HostArray, ...]],
    *arrays: Array,
    advice: str = _IF_DIVERGENT,
) -> Arrays:
    """The results of a function of `np.linalg`, untracked, on the device of its operands."""
    if any(x.dtype == np.float16 for x in arrays):
        raise OperandError(f"{operation}(): float16 is too narrow. Convert it to float32 first.")
    batch = broadcast_shapes(operation, *[x.shape[:-2] for x in arrays])

    def results_for(*given: HostArray) -> Sequence[HostArray]:
        with on_behalf_of(operation, advice):
            results = function(*given)
        return results if isinstance(results, tuple) else [results]

    if (values := operands(arrays, computes=True)) is not None:
        return list(map(result, results_for(*values)))
    # An empty stack of matrices shows the types and the shapes. The results share one array.
    models = results_for(*[np.empty((0, *map(int, x.shape[-2:])), x.dtype) for x in arrays])
    shapes = [(*batch, *x.shape[1:], *[2] * (x.dtype.kind == "c")) for x in models]
    ends = [0, *accumulate([int(prod(shape)) for shape in shapes])]
    part = PARTS[models[0].dtype].numpy

    def fill(out: HostArray, *given: HostArray) -> None:
        for (start, stop), found in zip(pairwise(ends), results_for(*given), strict=True):
            out[..., start:stop] = np.ravel(found).view(part).reshape(out[..., start:stop].shape)

    packed = call(operation, (ends[-1],), part, fill, *arrays)._view.base
    if not is_recording():  # A matrix that is singular, say, raises here.
        evaluate(packed._family.device, [packed._node])
    found = []
    for start, shape, model in zip(ends, shapes, models, strict=False):
        flat = Strided(packed, shape, None, start).flat()
        is_complex = model.dtype.kind == "c"
        found.append(from_flat(flat, shape[:-1] if is_complex else shape, is_complex))
    return found


def _with_rules(outputs: Arrays, a: Array, forward: Rule, backward: Rule) -> Arrays:
    """The `outputs` of a function of `a`, with that JVP and VJP. Neither is ever given None."""
    if not is_tracked(a):
        return outputs

    def pushed(given: Arrays, results: Arrays, tangents: Derivatives) -> Derivatives:
        return forward(*given, *results, *_or_zeros(tangents, given))

    def pulled(given: Arrays, results: Arrays, cotangents: Derivatives, _: object) -> Derivatives:
        return backward(*given, *results, *_or_zeros(cotangents, results))

    return with_derivative(outputs, [a], pushed, pulled, keeps_outputs=True)


def _or_zeros(derivatives: Derivatives, arrays: Arrays) -> Arrays:
    return [zeros_like(y) if x is None else x for x, y in zip(derivatives, arrays, strict=True)]


def _adjoint(x: Array) -> Array:
    return x.mT.conj() if x.dtype.kind == "c" else x.mT


def _eye(x: Array) -> Array:
    return eye(x.shape[-1], dtype=bool, device=x.device)


def _diagonal(x: Array) -> Array:
    return diagonal(x, 0, -2, -1)


def _diagonal_matrix(values: Array) -> Array:
    return where(_eye(values), values[..., None], 0)


def _hermitian(x: Array, upper: bool) -> Array:
    """The Hermitian matrix that has the upper or lower triangle of `x`."""
    half = triu(x, 1) if upper else tril(x, -1)
    return where(_eye(x), x.real, half + _adjoint(half))


def _as_read(x: Array, upper: bool) -> Array:
    """The input to differentiate by. NumPy reads one triangle, so the other gets no gradient."""
    return _hermitian(x, upper) if is_tracked(x) else x


def _quotient(x: Array, y: Array) -> Array:
    """`x / y` with 0 / 0 = 0, so repeated eigenvalues spoil only results that tell them apart."""
    return x / where((x == 0) & (y == 0), 1, y)


def _over_gaps(x: Array, values: Array) -> Array:
    """`x[i, j] / (values[j] - values[i])`, with zeros on the diagonal."""
    return _quotient(where(_eye(values), 0, x), values[..., None, :] - values[..., None])


def inv(operation: str, a: Array) -> Array:
    if card.can_factorise(a):
        results = [card.solve(operation, a, None, _IF_SINGULAR)]
    else:
        results = _by_numpy(operation, np.linalg.inv, a, advice=_IF_SINGULAR)
    return _with_rules(
        results,
        a,
        lambda a, y, da: [-(y @ da @ y)],
        lambda a, y, gy: [-(_adjoint(y) @ gy @ _adjoint(y))],
    )[0]


def solve(a: Array, b: Array) -> Array:
    """The `x` with `a @ x == b`. `b` is a stack of matrices, with at least as many axes as `a`."""
    if card.can_factorise(a, b):
        results = [card.solve("solve", a, b, _IF_SINGULAR)]
    else:
        results = _by_numpy("solve", np.linalg.solve, a, b, advice=_IF_SINGULAR)

    if not is_tracked(a, b):
        return results[0]

    def forward(given: Arrays, results: Arrays, tangents: list[Any]) -> Arrays:
        (a, _), (da, db) = given, tangents
        return [solve(a, db if da is None else (0 if db is None else db) - da @ results[0])]

    def backward(given: Arrays, results: Arrays, seeds: Arrays, wanted: list[bool]) -> Derivatives:
        gb = solve(_adjoint(given[0]), seeds[0])
        return [-(gb @ _adjoint(results[0])) if wanted[0] else None, gb]

    return with_derivative(results, [a, b], forward, backward, keeps_outputs=True)[0]


def _adjugate(a: Array, determinant: Array) -> Array:
    """`det(a) * inv(a)`, which is found from the SVD if any of the matrices is singular."""
    if not (determinant == 0).any():
        return determinant[..., None, None] * inv("det", a)
    u, s, vh = _by_numpy("det", np.linalg.svd, a)
    others = where(_eye(s), 1, s[..., None]).prod(-2)
    adjugate = (det(u) * det(vh))[..., None, None] * _adjoint(u * others[..., None, :] @ vh)
    message = "det(): a singular matrix has only a first derivative here. Move it off singularity."
    return refused(adjugate, a, message)


def det(a: Array) -> Array:
    return _with_rules(
        [card.det(a)] if card.can_factorise(a) else _by_numpy("det", np.linalg.det, a),
        a,
        lambda a, y, da: [(_adjugate(a, y).mT * da).sum((-2, -1))],
        lambda a, y, gy: [gy[..., None, None] * _adjoint(_adjugate(a, y))],
    )[0]


def slogdet(a: Array) -> Arrays:
    def forward(a: Array, sign: Array, _: Array, da: Array) -> Derivatives:
        change = (inv("slogdet", a).mT * da).sum((-2, -1))
        return [1j * change.imag * sign if a.dtype.kind == "c" else None, change.real]

    def backward(a: Array, sign: Array, _: Array, gsign: Array, glog: Array) -> Arrays:
        weight = glog + 1j * (sign.conj() * gsign).imag if a.dtype.kind == "c" else glog
        return [weight[..., None, None] * _adjoint(inv("slogdet", a))]

    is_on_card = card.can_factorise(a)
    results = card.slogdet(a) if is_on_card else _by_numpy("slogdet", np.linalg.slogdet, a)
    return _with_rules(results, a, forward, backward)


def cholesky(a: Array) -> Array:
    def lower_half(x: Array) -> Array:
        return where(_eye(x), x / 2, tril(x))

    def forward(_: Array, factor: Array, da: Array) -> Arrays:
        inverse = inv("cholesky", factor)
        return [tril(factor @ lower_half(inverse @ da @ _adjoint(inverse)))]

    def backward(_: Array, factor: Array, gfactor: Array) -> Arrays:
        inverse = inv("cholesky", factor)
        return [_adjoint(inverse) @ lower_half(_adjoint(factor) @ tril(gfactor)) @ inverse]

    advice = "Every eigenvalue must be above zero."
    if card.can_factorise(a):
        results = [card.cholesky(a, advice)]
    else:
        results = _by_numpy("cholesky", np.linalg.cholesky, a, advice=advice)
    return _with_rules(results, _as_read(a, False), forward, backward)[0]


def eigh(a: Array, upper: bool) -> Arrays:
    """The eigenvalues and eigenvectors of a Hermitian matrix.

    LAPACK picks each complex vector's phase to make one end real, and the derivative keeps it so.
    Where that end is nearly zero the phase is arbitrary, and following it would only magnify the
    rounding in whatever does not depend on it.
    """
    end = -1 if upper else 0

    def over_end(x: Array, v: Array) -> Array:
        is_clear = abs(v[..., end, :]) > float(np.finfo(v.dtype).eps) ** 0.25
        return where(is_clear, x, 0) / where(is_clear, v[..., end, :].real, 1)

    def forward(_: Array, w: Array, v: Array, da: Array) -> Arrays:
        projected = _adjoint(v) @ da @ v
        dv = v @ _over_gaps(projected, w)
        if v.dtype.kind == "c" and v.size:
            dv = dv - 1j * v * over_end(dv[..., end, :].imag, v)[..., None, :]
        return [_diagonal(projected).real, dv]

    def backward(_: Array, w: Array, v: Array, gw: Array, gv: Array) -> Arrays:
        if v.dtype.kind == "c" and v.size:
            gv = gv.at[..., end, :].add(-1j * over_end((v.conj() * gv).sum(-2).imag, v))
        return [v @ (_diagonal_matrix(gw) + _over_gaps(_adjoint(v) @ gv, w)) @ _adjoint(v)]

    results = _by_numpy("eigh", lambda x: np.linalg.eigh(x, "U" if upper else "L"), a)
    return _with_rules(results, _as_read(a, upper), forward, backward)


def eigvalsh(a: Array, upper: bool) -> Array:
    if is_tracked(a):
        return eigh(a, upper)[0]
    return _by_numpy("eigvalsh", lambda x: np.linalg.eigvalsh(x, "U" if upper else "L"), a)[0]


def qr(a: Array, mode: str) -> Arrays:
    def forward(_: Array, q: Array, r: Array, da: Array) -> Arrays:
        divided = da @ inv("qr", r)
        projected = _adjoint(q) @ divided
        factor = where(_eye(r), projected.real, triu(projected + _adjoint(projected)))
        return [divided - q @ factor, triu(factor @ r)]

    def backward(_: Array, q: Array, r: Array, gq: Array, gr: Array) -> Arrays:
        projected = _hermitian(triu(gr) @ _adjoint(r) - _adjoint(q) @ gq, upper=True)
        return [(gq + q @ projected) @ _adjoint(inv("qr", r))]

    if mode == "r" and is_tracked(a):
        return qr(a, "reduced")[1:]
    factorize: Any = np.linalg.qr
    results, (rows, columns) = _by_numpy("qr", lambda x: factorize(x, mode), a), a.shape[-2:]
    if rows == columns or (rows > columns and mode == "reduced"):
        return _with_rules(results, a, forward, backward)
    message = (
        f"qr(): there is no derivative for a {rows} by {columns} matrix in the mode {mode!r}. Use "
        "'reduced', and at least as many rows as columns."
    )
    return [refused(x, a, message) for x in results]


def _thin_svd(operation: str, a: Array) -> Arrays:
    """The reduced SVD. For complex vectors, its derivative holds only up to each pair's phase."""

    def twist(x: Array, s: Array) -> Array | int:
        return _diagonal_matrix(1j * _quotient(_diagonal(x).imag, s)) if x.dtype.kind == "c" else 0

    def outside(x: Array, basis: Array, s: Array) -> Array:
        """The part of `x` that the columns of `basis` do not span, over the singular values."""
        if basis.shape[-2] == basis.shape[-1]:
            return zeros_like(x)
        return _quotient(x - basis @ (_adjoint(basis) @ x), s[..., None, :])

    def forward(_: object, u: Array, s: Array, vh: Array, da: Array) -> Arrays:
        v = _adjoint(vh)
        projected = _adjoint(u) @ (right := da @ v)
        by_columns, by_rows = projected * s[..., None, :], projected * s[..., None]
        du = u @ (_over_gaps(by_columns + _adjoint(by_columns), s * s) + twist(projected, s))
        dv = v @ _over_gaps(by_rows + _adjoint(by_rows), s * s) + outside(_adjoint(da) @ u, v, s)
        return [du + outside(right, u, s), _diagonal(projected).real, _adjoint(dv)]

    def backward(
        _: object, u: Array, s: Array, vh: Array, gu: Array, gs: Array, gvh: Array
    ) -> Arrays:
        projected, gv = _adjoint(u) @ gu, _adjoint(gvh)
        left, right = _over_gaps(projected, s * s), _over_gaps(vh @ gv, s * s)
        left, right = left + _adjoint(left), right + _adjoint(right)
        middle = left * s[..., None, :] + right * s[..., None]
        middle = middle + _diagonal_matrix(gs) + twist(projected, s)
        return [(u @ middle + outside(gu, u, s)) @ vh + u @ _adjoint(outside(gv, _adjoint(vh), s))]

    return _with_rules(
        _by_numpy(operation, lambda x: np.linalg.svd(x, False), a), a, forward, backward
    )


def singular_values(operation: str, a: Array) -> Array:
    def forward(a: Array, _: Array, da: Array) -> Arrays:
        u, _, vh = _thin_svd(operation, a)
        return [(u.conj() * (da @ _adjoint(vh))).real.sum(-2)]

    def backward(a: Array, _: Array, gs: Array) -> Arrays:
        u, _, vh = _thin_svd(operation, a)
        return [u * gs[..., None, :] @ vh]

    results = _by_numpy(operation, lambda x: np.linalg.svd(x, compute_uv=False), a)
    return _with_rules(results, a, forward, backward)[0]


def svd(a: Array, full_matrices: bool) -> Arrays:
    if a.dtype.kind != "c" and (not full_matrices or a.shape[-1] == a.shape[-2]):
        return _thin_svd("svd", a)
    u, s, vh = _by_numpy("svd", lambda x: np.linalg.svd(x, full_matrices), a)
    message = (
        f"svd(): these singular vectors of a {a.dtype} matrix of shape {a.shape} are not unique, "
        "so they have no derivative. Use a real one and full_matrices=False, or the values alone."
    )
    s = singular_values("svd", a) if is_tracked(a) else s
    return [refused(u, a, message), s, refused(vh, a, message)]


def pinv(a: Array, rtol: Array, negligible: float) -> Array:
    """The pseudo-inverse, whose derivative holds while the rank stays the same.

    There is no derivative if `rtol` drops a singular value above `negligible` times the largest.
    """

    def forward(a: Array, p: Array, da: Array) -> Arrays:
        left, right = p @ _adjoint(da @ p), _adjoint(p @ da) @ p
        return [left - left @ a @ p + right - p @ (a @ right) - p @ da @ p]

    def backward(a: Array, p: Array, gp: Array) -> Arrays:
        left, right = _adjoint(gp) @ p @ _adjoint(p), _adjoint(p) @ (p @ _adjoint(gp))
        return [left - a @ (p @ left) + right - right @ p @ a - _adjoint(p) @ gp @ _adjoint(p)]

    results = _by_numpy(
        "pinv", lambda x, y: np.linalg.pinv(x, y[..., 0, 0]), a, rtol[..., None, None]
    )
    if is_tracked(a) and (rtol > negligible).any():
        s = singular_values("pinv", a)
        if ((s <= s[..., :1] * rtol[..., None]) & (s > s[..., :1] * negligible)).any():
            message = (
                "pinv(): rtol drops singular values that are not zero, and then there is no "
                "derivative here. Lower it, or write the inverse with svd()."
            )
            return refused(results[0], a, message)
    return _with_rules(results, a, forward, backward)[0]
