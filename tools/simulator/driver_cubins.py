"""Notes the PTX that each cubin came from, since a cubin does not hold it.

The notes are also files, for other processes that take the cubin from the kernel cache.
"""

import ctypes
import hashlib
import os
import struct
import tempfile
from pathlib import Path
from types import SimpleNamespace

from cuda.bindings import nvjitlink

from tools.simulator.driver_library import Misuse, Result, private_directory

VARIABLE = "TRACEJIT_SIMULATOR_CUBINS"
LARGEST = 1 << 26

# The functions as they are before anything wraps or patches them.
linker = SimpleNamespace(**vars(nvjitlink))


def is_cubin(address):
    return ctypes.string_at(address).startswith(b"\x7fELF")


def length(header):
    """An ELF file ends with the later of its two tables."""
    segments, sections = struct.unpack_from("<QQ", header, 32)
    segment_size, segment_count, section_size, section_count = struct.unpack_from("<4H", header, 54)
    return max(segments + segment_size * segment_count, sections + section_size * section_count)


def name(cubin):
    return hashlib.sha256(cubin[: length(cubin)]).hexdigest()


def assemble(ptx, card):
    """Refuses the PTX that a real driver would."""
    handle = linker.create(1, [f"-arch=sm_{card}"])
    try:
        linker.add_data(handle, linker.InputType.PTX, ptx, len(ptx), "module")
        linker.complete(handle)
    except linker.nvJitLinkError:
        log = bytearray(linker.get_error_log_size(handle))
        linker.get_error_log(handle, log)
        raise Misuse(Result.CUDA_ERROR_INVALID_PTX, log.rstrip(b"\0").decode()) from None
    finally:
        linker.destroy(handle)


class Cubins:
    def __init__(self):
        if not os.environ.get(VARIABLE):
            os.environ[VARIABLE] = str(private_directory() / "cubins")
        self.directory = Path(os.environ[VARIABLE])
        self._notes = {}  # These come first: another process must not change what this one runs.
        self._links = {}

    def watch_linker(self):
        nvjitlink.create = self._create
        nvjitlink.add_data = self._add_data
        nvjitlink.get_linked_cubin = self._get_linked_cubin
        nvjitlink.destroy = self._destroy

    def origin(self, address):
        """The architecture, as in "90" or "90a", and the PTX of the cubin at an address."""
        size = length(ctypes.string_at(address, 64))
        if not 64 <= size <= LARGEST:
            raise Misuse(Result.CUDA_ERROR_INVALID_IMAGE, "the cubin has a damaged header")
        key = name(ctypes.string_at(address, size))
        try:
            note = self._notes.get(key) or (self.directory / key).read_bytes()
        except FileNotFoundError:
            message = f"the cubin is damaged, or its PTX was not noted in {self.directory}"
            raise Misuse(Result.CUDA_ERROR_INVALID_IMAGE, message) from None
        return note.decode().split("\n", 1)

    def _create(self, num_options, options):
        handle = linker.create(num_options, options)
        targets = [option for option in options if option.startswith("-arch=")]
        self._links[handle] = targets[-1].partition("_")[2].encode() + b"\n"
        return handle

    def _add_data(self, handle, input_type, data, size, name):
        linker.add_data(handle, input_type, data, size, name)
        text = ctypes.string_at(data, size) if isinstance(data, int) else bytes(data)[:size]
        self._links[handle] += text.rstrip(b"\0")

    def _get_linked_cubin(self, handle, cubin):
        linker.get_linked_cubin(handle, cubin)
        copy = bytearray(linker.get_linked_cubin_size(handle))
        linker.get_linked_cubin(handle, copy)
        key = name(copy)
        self._notes[key] = self._links[handle]
        self.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.directory, delete=False) as draft:
            draft.write(self._notes[key])
        os.replace(draft.name, self.directory / key)

    def _destroy(self, handle):
        self._links.pop(handle, None)
        linker.destroy(handle)
