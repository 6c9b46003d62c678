"""Transformations of functions, for typed arrays and `tracejit.numpy` alike.

They have the signatures of JAX's, and compose with each other and with `freeze` in any order.
Arguments and results are PyTrees; Python floats and NumPy arrays among the arguments become
`tracejit.numpy`'s.

None of these reads or changes the gradients that `backward` and `forward` keep. A complex number
counts as a pair of real ones, so its gradient is `d/dx + 1j * d/dy`. While a function is being
differentiated, reading an array that depends on its arguments as plain numbers raises a
`TypeError`, since the derivative could not follow them. Read `detach(x)` to make it a constant.
"""

from tracejit.functional.derivatives import grad, hessian, jacobian, jvp, value_and_grad, vjp
from tracejit.functional.mapping import vmap
from tracejit.functional.sequences import checkpoint, scan

__all__ = [
    "checkpoint", "grad", "hessian", "jacobian", "jvp", "scan", "value_and_grad", "vjp", "vmap",
]  # fmt: skip
