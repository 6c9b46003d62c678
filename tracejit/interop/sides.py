"""How PyTorch's and JAX's arrays become real ones of a type that tracejit has, and back."""

from __future__ import annotations

from typing import Any

from tracejit._ops.flat.errors import OperandError
from tracejit.interop.packing import Side


def torch_side(torch: Any) -> Side:
    def to_reals(x: Any) -> tuple[Any, bool]:
        if x.is_complex():
            return torch.view_as_real(x.resolve_conj()), True
        return x.float() if x.dtype is torch.bfloat16 else x, False

    def from_reals(x: Any, is_complex: bool) -> Any:
        return torch.view_as_complex(x) if is_complex else x

    return Side(torch.Tensor, to_reals, from_reals)


def jax_side(jax: Any) -> Side:
    def to_reals(x: Any) -> tuple[Any, bool]:
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            raise OperandError(
                "wrap(): tracejit has no random keys. Pass jax.random.key_data(key)."
            )
        if jax.numpy.iscomplexobj(x):
            return jax.numpy.stack([x.real, x.imag], -1), True
        return x.astype("float32") if x.dtype == jax.numpy.bfloat16 else x, False

    def from_reals(x: Any, is_complex: bool) -> Any:
        return jax.lax.complex(x[..., 0], x[..., 1]) if is_complex else x

    return Side(jax.Array, to_reals, from_reals)
