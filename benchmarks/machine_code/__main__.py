"""Prints registers, spills and hot instructions of kernels, beside CUDA C, as a Markdown table.

It needs the `test` extra, and no GPU. Run it as `python -m benchmarks.machine_code`. These are
counts, and no timing: they say nothing of how memory is reached, or of waiting.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc

import tracejit as tj
import tracejit.numpy as xp
from benchmarks.machine_code import sass
from benchmarks.machine_code.jobs import jobs
from tools.simulator.driver import install
from tracejit.runtime.cuda.executable import Assembly, assemble


class Counts(NamedTuple):
    registers: int
    spilled: int  # Bytes.
    cost: float  # Instructions for each unit of work.
    path: list[str]


def compile_c(capability, math=b"--use_fast_math"):
    """The assembly, and the PTX."""
    source = Path(__file__).with_name("kernels.cu").read_bytes()
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernels.cu", 0, [], [])
    options = [f"-arch=sm_{capability}".encode(), b"--no-cache", b"-Xptxas=-v", math]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)

    def output(name):
        data = bytearray(getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{name}")(program, data)
        return bytes(data)

    log = output("ProgramLog").decode()
    if status:
        raise RuntimeError(log)
    return Assembly(output("CUBIN"), log), output("PTX").rstrip(b"\0").decode()


def count(assembly, code, entry, job):
    report = assembly.report.partition(f"entry function '{entry}'")[2]
    path = sass.hot_path(code[entry], job.work)
    work = sum(sass.work_of(text, job.work) for text in path) / job.each
    numbers = (re.search(x, report)[1] for x in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    return Counts(*map(int, numbers), len(path) / work, path)


def count_ours(job, capability):
    """For the main stage of its first kernel, which makes the pass over the input."""
    result = job.ours(*[xp.asarray(x, device="cuda") for x in job.inputs])
    source = tj.kernel_source(result).split("// tracejit kernel")[1]
    assembly, entry = assemble(source, capability), re.search(r"stage\d+_main", source)[0]
    return count(assembly, sass.disassemble(assembly.cubin), entry, job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--capability", type=int, default=90)
    parser.add_argument("--show", action="store_true", help="print the hot paths")
    options = parser.parse_args()
    install().cards = [options.capability]
    theirs, _ = compile_c(options.capability)
    code = sass.disassemble(theirs.cubin)
    print("| Kernel | Registers | C's | Spilled | C's | Instructions | C's | Ratio |")
    print("|---|" + "--:|" * 7)
    for name, job in jobs(2048).items():
        if name in (options.names or [name]):
            a, b = count_ours(job, options.capability), count(theirs, code, name, job)
            figures = f"{a.registers} | {b.registers} | {a.spilled} | {b.spilled}"
            print(f"| `{name}` | {figures} | {a.cost:.1f} | {b.cost:.1f} | {a.cost / b.cost:.2f} |")
            if options.show:
                print("", *a.path, "", *b.path, sep="\n    ")


if __name__ == "__main__":
    main()
