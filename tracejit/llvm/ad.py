"""The CPU types for programs that take derivatives."""

from tracejit._typed.catalogue import populate
from tracejit.runtime.cpu import CPU

populate(__name__, CPU)
