"""What the tests run on. `pytest --device` chooses, and child processes follow."""

import os

import tracejit as tj
from tracejit.runtime import allocator
from tracejit.runtime.cpu import CPU
from tracejit.runtime.cuda import CUDA

VARIABLE = "TRACEJIT_TEST_DEVICE"
CHOICES = ("cpu", "simulator", "gpu")
ARCHITECTURES = (75, 90, 120)
_MOST_POISONED = 2**26


def name():
    return os.environ.get(VARIABLE, "cpu")


def device():
    return CPU if name() == "cpu" else CUDA


def stand_in():
    from tools.simulator.driver import install

    return install()


def activate():
    """Makes `tracejit.auto` give this device's types."""
    if name() == "simulator":
        stand_in()
        allocator._capacity = lambda size: max(size + 3 & -4, 4)  # No slack to hide an overrun.
    tj.set_backend(device().backend)


def poisoned(size):
    """Allocates on the GPU. A reused block could happen to hold the right answer already."""
    buffer = CUDA.memory.allocate(size)
    if 0 < size <= _MOST_POISONED:
        with CUDA.card as cuda:
            cuda.cuMemsetD8Async(buffer.address, 0xA5, size, CUDA.card.stream)
    return buffer
