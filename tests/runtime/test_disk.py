"""Whatever is wrong with the kernel cache is a miss."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tracejit as tj
from tests.support import devices
from tests.support.processes import run_python
from tests.support.systems import on_posix
from tracejit.auto import UInt32
from tracejit.runtime import disk
from tracejit.runtime.cpu import compiling, jit


@pytest.fixture
def folder(tmp_path, monkeypatch):
    tj.eval(UInt32(1, 2) + 1)  # The thread pool's code comes through the cache too.
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def from_disk(folder, launches):
    def run():
        tj.flush_kernel_cache()
        assert list(UInt32(1, 2) * 5) == [5, 10]
        return launches()[-1]["cache_disk"]

    return run


@on_posix
def test_it_is_private_and_holds_machine_code(folder, from_disk):
    assert not from_disk() and from_disk()
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode | entry.stat().st_mode) & 0o077 == 0
    if devices.name() == "cpu":
        assert entry.read_bytes()[32:36] == b"\x7fELF"
    entry.chmod(0o666)
    assert not from_disk() and from_disk()


@on_posix
def test_another_users_entry_is_never_run(from_disk, monkeypatch):
    from_disk()
    monkeypatch.setattr(os, "geteuid", lambda own=os.geteuid(): own + 1)  # noqa: B008
    assert not from_disk()


def test_a_damaged_entry_is_replaced(folder, from_disk):
    from_disk()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    altered = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    disk.save(disk.entry_name("another"), whole[32:])
    misplaced = (folder / disk.entry_name("another")).read_bytes()
    for damaged in (b"", whole[:32], whole[:-1], whole + b"\0", altered, misplaced):
        entry.write_bytes(damaged)
        assert not from_disk() and from_disk()
    entry.unlink()
    entry.mkdir()
    assert not from_disk() and len(list(folder.iterdir())) == 2


@on_posix
def test_an_entry_that_would_never_end_is_replaced(folder, from_disk):
    from_disk()
    (entry,) = folder.iterdir()
    for make in (os.mkfifo, lambda path: os.symlink("/dev/zero", path)):
        entry.unlink()
        make(entry)
        assert not from_disk() and from_disk()


def test_a_folder_that_cannot_be_made_is_no_error(folder, from_disk):
    folder.write_text("in the way")
    assert not from_disk() and not from_disk()


def test_a_user_without_a_home_gets_no_folder(from_disk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TRACEJIT_CACHE_DIR")
    monkeypatch.delenv("LOCALAPPDATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setattr(os.path, "expanduser", str)
    assert not from_disk() and not list(tmp_path.iterdir())


@pytest.mark.only("cpu")
@on_posix
def test_a_full_disk_is_no_error_and_keeps_no_scraps(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert list(UInt32(1, 2) * 5) == [5, 10]
    """
    run_python(code, TRACEJIT_CACHE_DIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    assert not list(tmp_path.iterdir())


@pytest.mark.only("cpu")
def test_another_cpu_or_llvm_has_entries_of_its_own(from_disk, monkeypatch):
    from_disk()
    monkeypatch.setattr(jit, "VERSION", (*jit.VERSION[:2], 99))
    assert not from_disk() and from_disk()
    describe = compiling.description
    monkeypatch.setattr(
        compiling, "description", lambda x: (describe(x)[0], "generic", describe(x)[2])
    )
    assert not from_disk() and from_disk()


@pytest.mark.only("cpu")
def test_processes_share_a_folder_that_is_always_being_trimmed(tmp_path):
    code = """
        from tracejit.runtime import disk
        disk._MOST_BYTES = 40_000
        for number in range(24):
            tj.flush_kernel_cache()
            assert list(UInt32(1, 2) + number % 12) == [1 + number % 12, 2 + number % 12]
    """
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run_python(code, TRACEJIT_CACHE_DIR=str(tmp_path)), range(4)))
    assert 0 < len(list(tmp_path.iterdir())) < 12


def test_it_is_bounded_and_removes_only_its_own(folder, monkeypatch):
    monkeypatch.setattr(disk, "_MOST_BYTES", 1_000_000)
    folder.mkdir()
    (folder / "linux.kernel").write_text("not ours")
    for number in range(500):
        disk.save(disk.entry_name(str(number)), bytes(10_000))
        assert len(os.listdir(folder)) < 72
    assert len(os.listdir(folder)) > 30 and (folder / "linux.kernel").exists()


@pytest.mark.only("cpu")
def test_kernels_are_compiled_side_by_side(monkeypatch, tmp_path):
    monkeypatch.setenv("TRACEJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "_WORTH_A_THREAD", 0)
    threads, translate, both = set(), jit.translate, threading.Event()

    def noted(*args, **options):
        threads.add(threading.get_ident())
        if len(threads) > 1:
            both.set()
        both.wait(30)
        return translate(*args, **options)

    tj.eval(tj.llvm.Float(1, 2) + 1)
    tj.flush_kernel_cache()
    monkeypatch.setattr(jit, "translate", noted)
    totals = [tj.sum(tj.arange(tj.llvm.UInt32, n) * (n + 90)) for n in (3, 4, 5)]
    tj.eval(tj.prefix_sum(tj.arange(tj.llvm.UInt32, 7)), totals)
    assert [x[0] for x in totals] == [3 * 93, 6 * 94, 10 * 95] and len(threads) > 1
