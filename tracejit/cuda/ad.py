"""The GPU types for programs that take derivatives."""

from tracejit._typed.catalogue import populate
from tracejit.runtime.cuda import CUDA

populate(__name__, CUDA)
