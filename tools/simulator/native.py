"""Builds and loads the interpreter in `engine/`. The structures mirror `engine/machine.h`."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("engine")
FLAGS = ["-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
FLAGS += ["-fno-math-errno", "-fno-trapping-math"]
if platform.machine() == "x86_64":
    FLAGS.append("-march=native")

NONE = -1
NEXT, BRANCH, UNIFORM_BRANCH, EXIT, SLEEP, BARRIER, COLLECTIVE = range(7)
GLOBAL, SHARED, GENERIC, LOCAL = range(4)
WEAK, NONCOHERENT, RELAXED, ACQUIRE = range(4)
FINISHED, FAULTED, OUT_OF_MEMORY = range(3)
# The first registers of every kernel.
SPECIALS = ["_", "%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "%laneid"]
SPECIALS += [f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")]
# An instruction is a form, a guard, an offset, a flag and this many operands, of 32 bits each.
OPERANDS = 10
INSTRUCTION_WORDS = 4 + OPERANDS


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Form(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "handler combine"),
        *_fields(ctypes.c_int32, "flow outputs inputs size is_signed source_size source_is_signed"),
        *_fields(ctypes.c_int32, "count space order mode saturate"),
    )


class Request(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "forms code constants parameters allocations variables locals"),
        ("counts", ctypes.c_void_p),
        *_fields(ctypes.c_uint64, "constant_count register_count allocation_count variable_count"),
        *_fields(ctypes.c_uint64, "local_count poison granule blocks threads resident seed"),
    )


class Fault(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_uint64),
        *_fields(ctypes.c_int32, "pc block thread operand other_pc"),
        ("message", ctypes.c_char * 200),
    )


@functools.cache
def library() -> ctypes.CDLL:
    engine = ctypes.CDLL(str(_built_library()))
    engine.find_function.argtypes = [ctypes.c_char_p]
    engine.find_function.restype = ctypes.c_void_p
    engine.run_launch.argtypes = [ctypes.POINTER(Request), ctypes.POINTER(Fault)]
    return engine


def find_function(name: str) -> int:
    address = library().find_function(name.encode())
    assert address, f"the engine publishes no function called {name}"
    return address


def _built_library() -> Path:
    compiler = os.environ.get("CXX", "g++")
    # The host name stands for the processor that -march=native compiles for.
    digest = hashlib.sha256(repr((compiler, FLAGS, platform.node())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(tempfile.gettempdir(), f"tracejit-simulator-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    if cache.stat().st_uid != os.getuid():
        raise RuntimeError(f"{cache} belongs to another user. Set TMPDIR to a directory of yours.")
    path = cache / f"{digest.hexdigest()[:20]}.so"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _build(compiler, path)
    return path


def _build(compiler: str, path: Path) -> None:
    def run(*arguments):
        result = subprocess.run([compiler, *arguments], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"The PTX simulator failed to build:\n{result.stderr}")

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        sources = sorted(SOURCES.glob("*.cpp"))
        objects = [Path(scratch, f"{source.stem}.o") for source in sources]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda source, to: run(*FLAGS, "-c", source, "-o", to), sources, objects))
        run("-shared", *objects, "-o", Path(scratch, path.name))
        Path(scratch, path.name).replace(path)
