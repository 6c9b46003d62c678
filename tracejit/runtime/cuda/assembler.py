"""From PTX to machine code, with no GPU or driver.

The assembler is ptxas, which pip can only provide inside a library. NVRTC has it too, but takes
nothing except C++, so it is reached through nvJitLink.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tracejit.runtime.cuda.driver import assembler_version, bindings


class AssemblerError(RuntimeError):
    pass


class UnknownArchitectureError(AssemblerError):
    pass


class Assembly(NamedTuple):
    cubin: bytes
    report: str  # The registers and spills of each entry.


def _output(linker: Any, handle: int, name: str) -> bytes:
    data = bytearray(getattr(linker, f"get_{name}_size")(handle))
    getattr(linker, f"get_{name}")(handle, data)
    return bytes(data)


def _log(linker: Any, handle: int, name: str) -> str:
    return _output(linker, handle, name).rstrip(b"\0").decode(errors="replace")


def assemble(source: str, capability: int) -> Assembly:
    linker, version = bindings("nvjitlink"), ".".join(map(str, assembler_version()))
    options, text = [f"-arch=sm_{capability}", "-Xptxas=-v"], source.encode()
    try:
        handle = linker.create(len(options), options)
    except linker.nvJitLinkError as error:
        raise UnknownArchitectureError(
            f"nvJitLink {version} cannot assemble for sm_{capability}: {error}. Upgrade the "
            "package nvidia-nvjitlink."
        ) from None
    try:
        linker.add_data(handle, linker.InputType.PTX, text, len(text), "kernel.ptx")
        linker.complete(handle)
        return Assembly(_output(linker, handle, "linked_cubin"), _log(linker, handle, "info_log"))
    except linker.nvJitLinkError as error:
        raise AssemblerError(
            f"nvJitLink {version} refused a kernel for sm_{capability}. Please report this, with "
            f"the output of tracejit.kernel_source().\n{_log(linker, handle, 'error_log')}"
        ) from error
    finally:
        linker.destroy(handle)
