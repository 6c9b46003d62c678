"""Running out of memory, and not using more and more of it."""

import pytest

import tracejit as tj
from tests.support.processes import run_python
from tests.support.systems import on_linux
from tracejit.auto import UInt32
from tracejit.runtime.cpu import memory

pytestmark = pytest.mark.only("cpu")
MIB = 2**20


@on_linux
def test_under_a_limit_of_address_space():
    run_python("""
        import gc, resource
        def allow(megabytes):
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + megabytes * 2**20, -1))

        def ramp(megabytes):
            tj.eval(x := tj.arange(UInt32, megabytes * 2**18))
            return x

        def refused(function):
            try:
                function()
            except MemoryError as error:
                return "GiB" in str(error)

        kept = ramp(8)
        allow(400)
        gc.disable()
        ramp(250)  # It is cached, and in the way.
        cycle = [ramp(300)]
        cycle.append(cycle)
        del cycle
        big, lazy = ramp(270), tj.arange(UInt32, 2**26) + 1
        assert refused(lambda: tj.eval(lazy))
        tj.scatter(twin := UInt32(big), 0, 5)
        assert refused(tj.eval)
        del twin
        assert big[5] == 5 and kept[-1] == 2**21 - 1
        del big
        tj.eval(lazy)
        assert lazy[-1] == 2**26
        allow(8)
        assert refused(lambda: tj.eval(tj.sin(Float(1, 2))))
        allow(1000)
        assert tj.sin(Float(0, 0))[1] == 0
    """)


def test_what_the_system_would_grant_but_cannot_give_is_refused(monkeypatch):
    tj.flush_malloc_cache()
    asked = []
    monkeypatch.setattr(
        memory, "room", lambda mapped: asked.append(mapped) or 200 * MIB - mapped + asked[0]
    )
    first, second = (tj.arange(UInt32, 25 * MIB) + n for n in (1, 2))
    with pytest.raises(MemoryError, match="not that much free"):
        tj.eval(first, second)
    tj.eval(first)
    assert first[1] == 2
    del first
    assert second[1] == 3


@pytest.mark.parametrize(
    "line, folder, names",
    [
        ("0::/box/job", "box", ("memory.max", "memory.current", "")),
        (
            "4:memory:/hidden",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_the_room_is_that_of_the_tightest_control_group(line, folder, names, tmp_path, monkeypatch):
    files = {
        "self/cgroup": f"1:cpu:/\n{line}\n",
        "self/statm": "9 0 0 0",
        "meminfo": "MemAvailable: 900000 kB\nSwapTotal: 0 kB\nSwapFree: 0 kB\n",
        "box/job/memory.max": "max\n",
        f"{folder}/{names[0]}": f"{500 * MIB}\n",
        f"{folder}/{names[1]}": f"{300 * MIB}\n",
        f"{folder}/memory.stat": f"{names[2]}active_file 0\n{names[2]}inactive_file {50 * MIB}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_limited_groups", memory._limited_groups.__wrapped__)
    assert memory.room(0) == 250 * MIB and memory.room(100 * MIB) == 150 * MIB


@on_linux
def test_a_kernel_loads_when_the_free_pages_are_far_apart():
    run_python("""
        import mmap
        x = Float(0, 1)
        tj.eval(x + 1)
        above = [mmap.mmap(-1, 4096) for _ in range(3000)]
        gap = mmap.mmap(-1, 2**32, flags=mmap.MAP_PRIVATE, prot=0)
        below = [mmap.mmap(-1, 4096) for _ in range(3000)]
        above.pop().close()
        assert tj.exp(x)[0] == 1
    """)


def test_very_many_evaluations_and_kernels_leave_memory_bounded():
    """With small caches. `benchmarks/endurance.py` has the real ones, and 5,000 kernels."""
    run_python("""
        from tracejit.runtime import caches
        caches._CAPACITY = 5000

        def work(kernels, evaluations):
            for number in kernels:
                x, y = UInt32(1, 2), UInt32(3, 4)
                for bit in f"{number:b}":
                    x = x + y if bit == "1" else x ^ y
                tj.eval(x)
            for number in range(evaluations):
                x = x + number
                tj.eval(x)
            return peak_megabytes()

        early = work(range(50), 1000)
        assert work(range(50, 300), 100_000) < early + 6
    """)
