"""The devices, the machines that kernels can be written for, and a kernel's text for each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tracejit.runtime.cpu import CPU
from tracejit.runtime.cuda import CUDA
from tracejit.runtime.device import Device

if TYPE_CHECKING:
    from tracejit.ir.kernel import Kernel, Target

DEVICES: dict[str, Device] = {"cuda": CUDA, "llvm": CPU}  # The fastest comes first.
FORMS = ("ir", "source", "assembly")


def target_named(name: str) -> Target:
    from tracejit.codegen_llvm.machines import LEVELS
    from tracejit.codegen_ptx.machines import TARGETS

    if name in DEVICES:
        if obstacle := DEVICES[name].obstacle():
            raise RuntimeError(
                f"kernel_source(): name an architecture, as in target='sm_90'. {obstacle}"
            )
        return DEVICES[name].target()
    targets = {key: level.target for key, level in LEVELS.items()} | TARGETS
    if name not in targets:
        known = ", ".join(map(repr, [*DEVICES, *targets]))
        raise ValueError(f"kernel_source(): there is no target {name!r}. Use one of {known}.")
    return targets[name]


def listing(kernel: Kernel, form: str) -> str:
    """The kernel as text, in one of `FORMS`: our IR, LLVM IR or PTX, or a CPU's assembly."""
    # These are loaded at their first use, to keep the import quick.
    from tracejit.ir.printer import print_kernel
    from tracejit.runtime.programs import source_of

    if form == "assembly":
        from tracejit.runtime.cpu import compiling

        return compiling.assembly(source_of(kernel), kernel.target.name)
    return print_kernel(kernel) if form == "ir" else source_of(kernel)
