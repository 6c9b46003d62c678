"""NVIDIA's compilers, and a short way to run a kernel, for the simulator's own tests."""

import functools

import numpy as np
import pytest

from tools.simulator import Memory, Module

nvjitlink = pytest.importorskip("cuda.bindings.nvjitlink")
nvrtc = pytest.importorskip("cuda.bindings.nvrtc")


@functools.cache
def compile_cuda(source):
    """PTX for CUDA C, in which KERNEL starts a kernel."""
    source = '#define KERNEL extern "C" __global__ void\n' + source
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])
    try:
        options = [b"-arch=compute_90", b"-fmad=false"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return ptx.rstrip(b"\0").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def assembled(ptx):
    """`ptx`, once the real assembler has accepted it."""
    linker = nvjitlink.create(2, ["-arch=sm_90", "-O0"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), "test.ptx")
        nvjitlink.complete(linker)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        pytest.fail(log.decode())
    finally:
        nvjitlink.destroy(linker)
    return ptx


def kernel(body, declarations="", tuning=""):
    """A module whose entry `main` runs `body`.

    `%data` is its one parameter, `%thread` is `%tid.x`, and `%own` is `%data + 4 * %thread`.
    """
    return f"""
.version 8.1
.target sm_90
.address_size 64
{declarations}
.visible .entry main(.param .u64 data) {tuning}
{{
    .reg .pred %p<4>;
    .reg .b16 %h<4>;
    .reg .b32 %thread, %r<8>;
    .reg .b64 %data, %own, %d<8>;
    ld.param.u64 %data, [data];
    mov.u32 %thread, %tid.x;
    mad.wide.u32 %own, %thread, 4, %data;
    {body}
    ret;
}}
"""


def run(ptx, *arguments, name="main", blocks=1, threads=32, **options):
    """Launch an entry with NumPy scalars and arrays. The arrays are updated in place."""
    memory = Memory()
    parameters, copies = [], []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            address = memory.allocate(argument.nbytes)
            copy = memory.array(address, argument.dtype, argument.size).reshape(argument.shape)
            copy[...] = argument
            copies.append((argument, copy))
            argument = np.uint64(address)
        parameters.append(argument.tobytes())
    counts = Module(ptx, memory).entries[name].launch(blocks, threads, parameters, **options)
    for argument, copy in copies:
        argument[...] = copy
    return counts
