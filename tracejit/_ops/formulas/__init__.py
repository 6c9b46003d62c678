"""The elementwise functions of `tracejit.numpy` and of complex numbers, as formulas on flat arrays.

Operands are of one class, and of one size or size 1: the caller promotes and broadcasts. A formula
only records operations, changes no operand, and returns none, since flat arrays are mutable.
Where NumPy and the Array API standard disagree on a special case, the standard is followed.
Start reading at `tables`.
"""

from tracejit._ops.formulas.complex_arithmetic import Complex
from tracejit._ops.formulas.tables import COMPLEX, REAL

__all__ = ["COMPLEX", "REAL", "Complex"]
