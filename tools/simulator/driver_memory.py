"""The stand-in driver's allocations and copies. Every address is a real one on the host."""

import ctypes
from dataclasses import dataclass

from cuda.bindings.driver import CUpointer_attribute

from tools.simulator import SimulationError
from tools.simulator.driver_library import (
    INT,
    INT_OUT,
    UINT,
    WORD,
    WORD_OUT,
    Functions,
    Misuse,
    Result,
    Status,
    require,
)

api = Functions()


@dataclass
class Allocation:
    context: object
    kind: str  # "device", "pool" or "host"
    address: int
    size: int

    def retire(self, driver):
        """Takes it off the books. Queued work can use it until the result is called."""
        del driver.allocations[self.address]

        def free():
            driver.allocated -= 0 if self.kind == "host" else self.size
            driver.memory.free(self.address)

        return free


def allocate(driver, kind, size):
    require(size > 0, "an allocation cannot be empty")
    if kind != "host" and driver.allocated + size > driver.capacity:
        raise Status(Result.CUDA_ERROR_OUT_OF_MEMORY)
    address = driver.memory.allocate(size)
    driver.allocations[address] = Allocation(driver.context, kind, address, size)
    if kind != "host":
        driver.allocated += size
    return address


def retire(driver, address, *kinds):
    found = driver.allocations.get(address)
    require(found and found.kind in kinds, f"{address:#x} is no live {kinds[0]} allocation")
    return found.retire(driver)


def require_pools(driver):
    if not driver.memory_pools:
        raise Status(Result.CUDA_ERROR_NOT_SUPPORTED)


def holding(driver, address):
    allocations = list(driver.allocations.values())
    return next((x for x in allocations if 0 <= address - x.address < x.size), None)


def is_pinned(driver, address):
    found = holding(driver, address)
    return found is not None and found.kind == "host"


@api(WORD_OUT, WORD)
def cuMemAlloc(driver, address, size):
    address[0] = allocate(driver, "device", size)


@api(WORD_OUT, WORD, WORD)
def cuMemAllocAsync(driver, address, size, stream):
    require_pools(driver)
    driver.line(stream)
    address[0] = allocate(driver, "pool", size)


@api(WORD_OUT, WORD, UINT)
def cuMemHostAlloc(driver, address, size, flags):
    require(flags < 8, f"{flags} are not flags of host memory")
    address[0] = allocate(driver, "host", size)


@api(WORD)
def cuMemFree(driver, address):
    found = driver.allocations.get(address)
    if found and found.kind == "pool":  # For these, the driver leaves waiting to the caller.
        found.retire(driver)()
    elif address:
        driver.release(retire(driver, address, "device"))


@api(WORD, WORD)
def cuMemFreeAsync(driver, address, stream):
    require_pools(driver)
    driver.line(stream)
    driver.submit(stream, retire(driver, address, "device", "pool"), essential=True)


@api(WORD)
def cuMemFreeHost(driver, address):
    driver.release(retire(driver, address, "host"))


@api(WORD_OUT, WORD_OUT)
def cuMemGetInfo(driver, free, total):
    free[0], total[0] = max(driver.capacity - driver.allocated, 0), driver.capacity


@api(WORD_OUT, WORD, UINT)
def cuMemHostGetDevicePointer(driver, mapped, address, flags):
    require(flags == 0, "the flags must be 0")
    require(is_pinned(driver, address), f"{address:#x} is not in pinned host memory")
    mapped[0] = address


@api(INT_OUT, INT, WORD)
def cuPointerGetAttribute(driver, value, attribute, address):
    known = CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    require(attribute == int(known), "the stand-in knows only a pointer's device")
    if (found := holding(driver, address)) is None:
        raise Status(Result.CUDA_ERROR_INVALID_VALUE)
    value[0] = found.context.device


def check_now(driver, size, *addresses):
    try:
        for address in addresses if size else ():
            driver.memory.check(address, size)
    except SimulationError as error:
        raise Misuse(Result.CUDA_ERROR_INVALID_VALUE, str(error)) from None


def transfer(driver, stream, action, size, *addresses):
    """Checks the addresses now, and again at their turn, when they may have been freed."""

    def run():
        for address in addresses:
            driver.memory.check(address, size)
        action()

    driver.line(stream)
    check_now(driver, size, *addresses)
    if size:
        driver.submit(stream, run)


def copy(driver, stream, target, source, size, *checked):
    transfer(driver, stream, lambda: ctypes.memmove(target, source, size), size, *checked)


@api(WORD, WORD, WORD, WORD)
def cuMemcpyHtoDAsync(driver, target, source, size, stream):
    require(source or not size, "the source is null")
    if is_pinned(driver, source):
        copy(driver, stream, target, source, size, target, source)
    elif not driver.stages_uploads:
        copy(driver, stream, target, source, size, target)
    else:
        check_now(driver, size, target)  # Before reading what may be too short as well.
        copy(driver, stream, target, ctypes.string_at(source, size), size, target)


@api(WORD, WORD, WORD, WORD)
def cuMemcpyDtoHAsync(driver, target, source, size, stream):
    require(target or not size, "the target is null")
    if is_pinned(driver, target):
        copy(driver, stream, target, source, size, target, source)
    elif size:
        copy(driver, stream, target, source, size, source)
        driver.wait(driver.line(stream))


@api(WORD, WORD, WORD, WORD)
def cuMemcpyDtoDAsync(driver, target, source, size, stream):
    require(abs(target - source) >= size, "the source and the target overlap")
    copy(driver, stream, target, source, size, target, source)


@api(WORD, ctypes.c_ubyte, WORD, WORD)
def cuMemsetD8Async(driver, target, byte, size, stream):
    transfer(driver, stream, lambda: ctypes.memset(target, byte, size), size, target)
