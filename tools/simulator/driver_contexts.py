"""The stand-in driver's devices, contexts, streams and events."""

import ctypes
import functools
import os
import time
from dataclasses import dataclass

from cuda.bindings.driver import CUdevice_attribute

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

NON_BLOCKING = 1
DISABLE_TIMING = 2
ATTRIBUTES = {
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_BLOCK_DIM_X": 1024,
    "MAX_GRID_DIM_X": 2**31 - 1,
    "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 48 << 10,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 64 << 10,
    "MAX_REGISTERS_PER_BLOCK": 1 << 16,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": 1 << 16,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
    "WARP_SIZE": 32,
    "L2_CACHE_SIZE": 4 << 20,
    "UNIFIED_ADDRESSING": 1,
    "CAN_MAP_HOST_MEMORY": 1,
    "COMPUTE_MODE": 0,
    "INTEGRATED": 0,
}


@dataclass(eq=False)
class Context:
    device: int
    handle: int = 0
    users: int = 0


@dataclass(eq=False)
class Stream:
    context: Context
    blocking: bool

    @property
    def line(self):
        """A blocking stream takes turns with the default stream."""
        return self.context if self.blocking else self


@dataclass(eq=False)
class Event:
    context: Context
    timed: bool
    record: object = None
    time: float = 0.0


def card(driver, device):
    if not 0 <= device < len(driver.cards):
        raise Misuse(Result.CUDA_ERROR_INVALID_DEVICE, f"there is no device {device}")
    return driver.cards[device]


@api(UINT, needs="process")
def cuInit(driver, flags):
    require(flags == 0, "the flags must be 0")
    if not driver.cards:
        raise Status(Result.CUDA_ERROR_NO_DEVICE)
    driver.process = os.getpid()


@api(INT_OUT, needs="nothing")
def cuDriverGetVersion(driver, version):
    version[0] = driver.version


@functools.cache
def lasting(text):
    return ctypes.create_string_buffer(text.encode())


def result_name(code):
    names = {int(result): result.name for result in Result}
    require(code in names, f"{code} is no result code")
    return names[code]


@api(INT, WORD_OUT, needs="nothing")
def cuGetErrorName(driver, code, text):
    text[0] = ctypes.addressof(lasting(result_name(code)))


@api(INT, WORD_OUT, needs="nothing")
def cuGetErrorString(driver, code, text):
    words = result_name(code).removeprefix("CUDA_").removeprefix("ERROR_")
    text[0] = ctypes.addressof(lasting(words.replace("_", " ").lower()))


@api(INT_OUT, needs="init")
def cuDeviceGetCount(driver, count):
    count[0] = len(driver.cards)


@api(INT_OUT, INT, needs="init")
def cuDeviceGet(driver, device, ordinal):
    card(driver, ordinal)
    device[0] = ordinal


@api(WORD, INT, INT, needs="init")
def cuDeviceGetName(driver, address, size, device):
    require(size > 0, "there is no room for the name")
    name = f"Simulated sm_{card(driver, device)}".encode()[: size - 1] + b"\0"
    ctypes.memmove(address, name, len(name))


@api(INT_OUT, INT, INT, needs="init")
def cuDeviceGetAttribute(driver, value, attribute, device):
    major, minor = divmod(card(driver, device), 10)
    known = ATTRIBUTES | {
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": minor,
        "MULTIPROCESSOR_COUNT": driver.multiprocessors,
        "MEMORY_POOLS_SUPPORTED": driver.memory_pools,
    }
    name = CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
    require(name in known, f"the stand-in has no attribute {name}: add it to ATTRIBUTES")
    value[0] = known[name]


@api(WORD_OUT, INT, needs="init")
def cuDeviceTotalMem(driver, size, device):
    card(driver, device)
    size[0] = driver.capacity


@api(WORD_OUT, INT, needs="init")
def cuDevicePrimaryCtxRetain(driver, handle, device):
    card(driver, device)
    if device not in driver.primaries:
        context = driver.primaries[device] = Context(device)
        context.handle = driver.register(context)
    driver.primaries[device].users += 1
    handle[0] = driver.primaries[device].handle


@api(INT, needs="init")
def cuDevicePrimaryCtxRelease(driver, device):
    context = driver.primaries.get(device)
    if context is None or not context.users:
        raise Misuse(Result.CUDA_ERROR_INVALID_CONTEXT, "the context is not retained")
    context.users -= 1
    if not context.users:
        destroy(driver, context)


def destroy(driver, context):
    driver.queue.run()
    for allocation in list(driver.allocations.values()):
        if allocation.context is context:
            allocation.retire(driver)()
    for handle, thing in list(driver.objects.items()):
        if getattr(thing, "context", None) is context:
            del driver.objects[handle]


def find_context(driver, handle):
    context = driver.objects.get(handle)
    if not isinstance(context, Context):
        raise Misuse(Result.CUDA_ERROR_INVALID_CONTEXT, f"{handle:#x} is no context")
    return context


@api(WORD, needs="init")
def cuCtxPushCurrent(driver, handle):
    driver.thread.contexts.append(find_context(driver, handle))


@api(WORD_OUT, needs="init")
def cuCtxPopCurrent(driver, handle):
    if not driver.thread.contexts:
        raise Misuse(Result.CUDA_ERROR_INVALID_CONTEXT, "this thread has no context")
    handle[0] = driver.thread.contexts.pop().handle


@api(WORD_OUT, needs="init")
def cuCtxGetCurrent(driver, handle):
    handle[0] = driver.context.handle if driver.thread.contexts else 0


@api(WORD, needs="init")
def cuCtxSetCurrent(driver, handle):
    driver.thread.contexts[-1:] = [find_context(driver, handle)] if handle else []


@api()
def cuCtxSynchronize(driver):
    driver.wait()


@api(WORD_OUT, UINT)
def cuStreamCreate(driver, handle, flags):
    require(flags <= NON_BLOCKING, f"{flags} are not flags of a stream")
    handle[0] = driver.register(Stream(driver.context, blocking=not flags))


@api(WORD)
def cuStreamDestroy(driver, handle):
    driver.find(handle, Stream)
    del driver.objects[handle]


@api(WORD)
def cuStreamSynchronize(driver, stream):
    driver.wait(driver.line(stream))


@api(WORD)
def cuStreamQuery(driver, stream):
    line = driver.line(stream)
    if any(work.line is line for work in driver.queue.pending):
        raise Status(Result.CUDA_ERROR_NOT_READY)


@api(WORD_OUT, UINT)
def cuEventCreate(driver, handle, flags):
    require(flags < 8, f"{flags} are not flags of an event")
    handle[0] = driver.register(Event(driver.context, timed=not flags & DISABLE_TIMING))


@api(WORD)
def cuEventDestroy(driver, handle):
    driver.find(handle, Event)
    del driver.objects[handle]


@api(WORD, WORD)
def cuEventRecord(driver, handle, stream):
    event = driver.find(handle, Event)
    event.record = driver.submit(stream, lambda: setattr(event, "time", time.perf_counter()))


@api(WORD, WORD, UINT)
def cuStreamWaitEvent(driver, stream, handle, flags):
    require(flags == 0, "the flags must be 0")
    record = driver.find(handle, Event).record
    driver.submit(stream, lambda: None).after = record


@api(WORD)
def cuEventQuery(driver, handle):
    if driver.thread.repeats >= driver.patience:
        cuEventSynchronize(driver, handle)
    require_passed(driver, handle)


def require_passed(driver, handle):
    if driver.find(handle, Event).record in driver.queue.pending:
        raise Status(Result.CUDA_ERROR_NOT_READY)


@api(WORD)
def cuEventSynchronize(driver, handle):
    if record := driver.find(handle, Event).record:
        driver.wait(record.line, until=record)


@api(ctypes.POINTER(ctypes.c_float), WORD, WORD)
def cuEventElapsedTime(driver, milliseconds, *handles):
    start, end = events = [driver.find(handle, Event) for handle in handles]
    if not all(event.timed and event.record for event in events):
        raise Misuse(Result.CUDA_ERROR_INVALID_HANDLE, "an event is untimed or was never recorded")
    for handle in handles:
        require_passed(driver, handle)
    milliseconds[0] = 1e3 * (end.time - start.time)
