"""A kernel as text, in each of the forms that it goes through."""

from __future__ import annotations

from tracejit.ir.kernel import Kernel
from tracejit.ir.printer import print_kernel
from tracejit.runtime.programs import source_of


def assembly_of(kernel: Kernel) -> str:
    from tracejit.runtime.cpu import compiling  # It brings in LLVM.

    return compiling.assembly(source_of(kernel), kernel.target.name)


FORMS = {"ir": print_kernel, "source": source_of, "assembly": assembly_of}
