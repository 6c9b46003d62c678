"""Types for single values. `Float` is Python's `float`, and an `Array3f` holds three of them.

`ArrayX` and `TensorX` are computed on the CPU, like the flat arrays and tensors of `tracejit.llvm`.
"""

from tracejit._typed.catalogue import populate
from tracejit.runtime.cpu import CPU

populate(__name__, CPU)
