"""Machine code kept between runs. The cache is disposable: anything wrong with it is a miss.

An entry is named by a digest of everything that the code depends on. It holds a checksum of that
name and the code, then the code. Entries appear by renaming, so processes can share a directory.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_SUFFIX = ".kernel"
_MOST_BYTES = 2**29
_CHECKSUM_BYTES = 32
_BLOCK = 4096  # What the smallest file takes up.
_written = _MOST_BYTES  # Since the size was last checked, which the first write does.


def directory() -> Path:
    chosen = os.environ.get("TRACEJIT_CACHE_DIR")
    if chosen:
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tracejit")


def entry_name(*facts: str) -> str:
    return hashlib.sha256("\0".join(facts).encode()).hexdigest()[:40] + _SUFFIX


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def load(name: str) -> bytes | None:
    try:
        with open(directory() / name, "rb") as file:
            status = os.fstat(file.fileno())
            # This will be executed, so nobody else may have had a hand in it.
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return code if checksum == _checksum(name, code) else None


def save(name: str, code: bytes) -> None:
    global _written
    folder = directory()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(suffix=_SUFFIX, dir=folder)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(name, code) + code)
            os.replace(temporary, folder / name)
        except OSError:
            os.unlink(temporary)
        _written += len(code) + _BLOCK
        if _written > _MOST_BYTES // 16:
            _written = 0
            _trim(folder)


def _trim(folder: Path) -> None:
    """Removes the entries that were used longest ago, until the rest fit."""
    entries = [(path.stat(), path) for path in folder.glob("*" + _SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
        total += status.st_size + _BLOCK
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
