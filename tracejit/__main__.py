"""`python -m tracejit`: what is installed, and what it can run on. It compiles nothing."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
from collections.abc import Callable
from importlib import metadata

import tracejit as tj
from tracejit._libraries.census import in_bytes
from tracejit.runtime import disk
from tracejit.runtime.cpu import CPU
from tracejit.runtime.cuda import CUDA, driver

_PACKAGES = (
    "numpy", "llvmlite", "cuda-bindings", "nvidia-cuda-nvrtc", "distributed", "graphviz", "nvtx",
)  # fmt: skip


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cpu() -> str:
    import llvmlite.binding as llvm

    version = ".".join(map(str, llvm.llvm_version_info))
    return f"{llvm.get_host_cpu_name()} as {CPU.target().name}, with LLVM {version}"


def _gpu() -> str:
    """Describes the GPU without opening it, and so takes none of its memory."""
    device, capability = driver.find_card(CUDA.index)
    name = driver.check(driver.bindings("driver").cuDeviceGetName(256, device), "naming the GPU")
    name = name.partition(b"\0")[0].decode(errors="replace").strip()
    return f"{name} as sm_{capability}; GPUs: {driver.card_count()}"


def _back_end(described: Callable[[], str]) -> str:
    try:
        return described()
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        return f"unavailable. {error}"


def _cache() -> str:
    folder, sizes = disk.directory(), []
    with contextlib.suppress(OSError):
        for path in folder.glob("*" + disk._SUFFIX):
            with contextlib.suppress(OSError):  # Another process may be trimming it.
                sizes.append(path.stat().st_size)
    text = f"{folder}, with {in_bytes(sum(sizes))}; kernels: {len(sizes)}"
    nearest = next(x for x in (folder, *folder.absolute().parents) if os.path.exists(x))
    if os.path.isdir(nearest) and os.access(nearest, os.W_OK):
        return text
    return f"{text}. It cannot be written, so set TRACEJIT_CACHE_DIR to a folder that can."


def main() -> None:
    argparse.ArgumentParser("python -m tracejit", description=__doc__).parse_args()
    rows = {
        "tracejit": tj.__version__,
        "Python": f"{platform.python_version()}, on {platform.system()} {platform.machine()}",
        **{package: _version(package) for package in _PACKAGES},
        "tracejit.llvm": _back_end(_cpu),
        "tracejit.cuda": _back_end(_gpu),
        "tracejit.auto": tj.auto.Float.__module__,
        "Threads": str(tj.thread_count()),
        "Kernel cache": _cache(),
    }
    width = max(map(len, rows))
    for name, text in rows.items():
        print(f"{name:{width}}  {text}")


if __name__ == "__main__":
    main()
