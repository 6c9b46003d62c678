"""Exports Python functions as the libcuda of this process, through `driver.c`."""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from collections import namedtuple
from pathlib import Path

from cuda.bindings.driver import CUresult as Result

SONAME = "libcuda.so.1"

# Parameter types. Handles and addresses are words, so that a null one is 0 rather than None.
INT, UINT, WORD = ctypes.c_int, ctypes.c_uint, ctypes.c_uint64
INT_OUT, WORD_OUT = ctypes.POINTER(INT), ctypes.POINTER(WORD)

Function = namedtuple("Function", "run parameters needs")


class Status(Exception):
    """A result other than success, which a correct caller can meet."""

    def __init__(self, code, message=""):
        super().__init__(f"{code.name}: {message}")
        self.code = code


class Misuse(Status):
    """A result that shows a fault in the caller."""


def require(condition, message):
    if not condition:
        raise Misuse(Result.CUDA_ERROR_INVALID_VALUE, message)


class Functions(dict):
    def __call__(self, *parameters, needs="context"):
        """Declares a function. It needs "nothing", "process" (no fork), "init" or "context"."""

        def declare(run):
            self[run.__name__] = Function(run, parameters, needs)
            return run

        return declare


def private_directory():
    path = Path(tempfile.gettempdir(), f"tracejit-simulator-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(f"others can write to {path}: remove it, or set TMPDIR")
    return path


def build():
    source = Path(__file__).with_name("driver.c")
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    library = private_directory() / f"driver-{os.uname().machine}-{digest}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            draft = Path(scratch, library.name)
            flags = ["-shared", "-fPIC", f"-Wl,-soname,{SONAME}"]
            subprocess.run(["cc", *flags, source, "-o", draft], check=True)
            draft.replace(library)  # Atomic, so processes that race all load a whole file.
    return library


def immortal(callback):
    """The bindings keep its address, and finalisers use that after modules are torn down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return ctypes.cast(callback, ctypes.c_void_p)


def export(name, parameters, call):
    exiting, deinitialized = sys.is_finalizing, int(Result.CUDA_ERROR_DEINITIALIZED)

    @ctypes.CFUNCTYPE(INT, *parameters)
    def callback(*arguments):
        return deinitialized if exiting() else call(name, *arguments)

    return immortal(callback).value


def load(functions, call):
    """Makes each of the functions arrive at `call(name, *arguments)`."""
    library = ctypes.CDLL(str(build()))
    if not hasattr(ctypes.CDLL(SONAME), "set_resolver"):
        raise RuntimeError("a real CUDA driver is loaded: install() before the first driver call")
    addresses = {name: export(name, f.parameters, call) for name, f in functions.items()}

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, INT)
    def resolve(name, version):
        if name == b"cuCtxSynchronize" and version >= 13000:
            return None  # That version takes a context.
        return addresses.get(name.decode())

    library.set_resolver(immortal(resolve))
