"""Array types that run on the CPU."""

from tracejit._typed.catalogue import populate
from tracejit.llvm import ad as ad
from tracejit.runtime.cpu import CPU

populate(__name__, CPU, "ad")
