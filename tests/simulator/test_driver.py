"""The stand-in driver, through the real bindings."""

import ctypes
import gc
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tracejit.runtime.cuda import executable

cu = pytest.importorskip("cuda.bindings.driver")

ROOT = Path(__file__).parents[2]
HEADER = ".version 7.8\n.target sm_75\n.address_size 64\n"
ADD = f"""{HEADER}
.visible .entry add(.param .u64 data, .param .u32 step) {{
    .reg .b32 %r<4>;
    .reg .b64 %d<3>;
    ld.param.u64 %d0, [data];
    ld.param.u32 %r0, [step];
    mov.u32 %r1, %tid.x;
    mul.wide.u32 %d1, %r1, 4;
    add.u64 %d2, %d0, %d1;
    ld.global.u32 %r2, [%d2];
    add.u32 %r3, %r2, %r0;
    st.global.u32 [%d2], %r3;
    ret;
}}
"""
SETTINGS = "cards multiprocessors capacity memory_pools version accepts_cubins queue_depth"


def status(result):
    return result[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def ok(result):
    assert status(result) == "SUCCESS"
    return result[1] if len(result) == 2 else result[1:]


@pytest.fixture
def driver(request, monkeypatch):
    """A current context on a card of its own, so that nothing else in the process notices."""
    if request.config.getoption("--device", None) in ("cpu", "gpu"):
        pytest.skip("the stand-in would replace the real driver")
    from tools.simulator.driver import install

    driver = install()
    gc.collect()
    driver.queue.run()
    for name in SETTINGS.split():
        monkeypatch.setattr(driver, name, getattr(driver, name))
    monkeypatch.setattr(driver.thread, "contexts", [])
    driver.cards = [75, 75, 86]
    ok(cu.cuInit(0))
    ok(cu.cuCtxPushCurrent(ok(cu.cuDevicePrimaryCtxRetain(2))))
    yield driver
    errors = list(driver.errors)
    driver.reset()
    driver.cards = [75, 75, 86]
    ok(cu.cuDevicePrimaryCtxRelease(2))
    assert not errors


def refused(driver, result):
    """The status of a call that must have been recorded as a fault of the caller."""
    assert len(driver.errors) == 1
    driver.errors.clear()
    return status(result)


def assemble(ptx, card=86):
    return executable.assemble(ptx, card).cubin


def load(image, name=b"add"):
    return ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(image)), name))


@pytest.fixture
def add(driver):
    return load(assemble(ADD))


def launch(kernel, address, step=1, blocks=1, threads=4, stream=0):
    values = np.array([address, step], np.uint64)
    pointers = np.array([values.ctypes.data, values.ctypes.data + 8], np.uint64)
    shape = (blocks, 1, 1, threads, 1, 1)
    result = cu.cuLaunchKernel(kernel, *shape, 0, stream, pointers.ctypes.data, 0)
    values[:] = 0
    return result


def upload(values=(0, 1, 2, 3), stream=0):
    source = np.array(values, np.uint32)
    address = int(ok(cu.cuMemAllocAsync(source.nbytes, stream)))
    ok(cu.cuMemcpyHtoDAsync(address, source.ctypes.data, source.nbytes, stream))
    source[:] = 99
    return address


def download(address, stream=0):
    target = np.empty(4, np.uint32)
    ok(cu.cuMemcpyDtoHAsync(target.ctypes.data, address, target.nbytes, stream))
    return target.tolist()


def pinned():
    address = ok(cu.cuMemHostAlloc(16, cu.CU_MEMHOSTALLOC_DEVICEMAP))
    view = (ctypes.c_uint32 * 4).from_address(address)
    view[:] = [0] * 4
    return address, view


def attribute(name, device):
    member = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return ok(cu.cuDeviceGetAttribute(member, device))


def test_devices_follow_the_settings(driver):
    driver.cards, driver.multiprocessors, driver.version = [90, 121], 7, 13010
    assert ok(cu.cuDriverGetVersion()) == 13010
    assert ok(cu.cuDeviceGetCount()) == 2
    device = ok(cu.cuDeviceGet(1))
    assert ok(cu.cuDeviceGetName(64, device)).startswith(b"Simulated sm_121\0")
    assert ok(cu.cuDeviceTotalMem(device)) == driver.capacity
    names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
    assert [attribute(name, device) for name in names] == [12, 1, 7]
    assert refused(driver, cu.cuDeviceGet(2)) == "INVALID_DEVICE"
    driver.cards = []
    assert status(cu.cuInit(0)) == "NO_DEVICE"


def test_planned_failures_happen_once_and_have_names(driver):
    code, before = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, driver.calls["cuMemAlloc"]
    driver.fail_next("cuMemAlloc", code)
    assert [status(cu.cuMemAlloc(8)) for _ in range(2)] == ["OUT_OF_MEMORY", "SUCCESS"]
    assert driver.calls["cuMemAlloc"] == before + 2
    assert ok(cu.cuGetErrorName(code)) == b"CUDA_ERROR_OUT_OF_MEMORY"
    assert ok(cu.cuGetErrorString(code)) == b"out of memory"
    with pytest.raises(ValueError, match="no function"):
        driver.fail_next("cuMemAlloc_v2", code)


def test_each_thread_has_a_stack_of_contexts(driver):
    context = ok(cu.cuCtxGetCurrent())
    with ThreadPoolExecutor(1) as other:
        assert int(ok(other.submit(cu.cuCtxGetCurrent).result())) == 0
        assert refused(driver, other.submit(cu.cuMemAlloc, 8).result()) == "INVALID_CONTEXT"
        ok(other.submit(cu.cuCtxSetCurrent, context).result())
        ok(other.submit(cu.cuMemAlloc, 8).result())
    assert int(ok(cu.cuCtxPopCurrent())) == int(context)
    assert refused(driver, cu.cuCtxPopCurrent()) == "INVALID_CONTEXT"


def test_the_last_release_destroys_what_a_context_holds(driver):
    before, stream = driver.allocated, ok(cu.cuStreamCreate(0))
    upload()
    ok(cu.cuDevicePrimaryCtxRelease(2))
    assert driver.allocated == before
    assert refused(driver, cu.cuMemAlloc(8)) == "CONTEXT_IS_DESTROYED"
    ok(cu.cuDevicePrimaryCtxRetain(2))
    assert refused(driver, cu.cuStreamQuery(stream)) == "INVALID_HANDLE"


def test_memory_is_counted_and_runs_out(driver):
    before = driver.allocated
    driver.capacity = before + 100
    address = ok(cu.cuMemAllocAsync(60, 0))
    assert ok(cu.cuMemGetInfo()) == (40, driver.capacity)
    assert status(cu.cuMemAlloc(41)) == status(cu.cuMemAllocAsync(41, 0)) == "OUT_OF_MEMORY"
    ok(cu.cuMemFreeAsync(address, 0))
    assert driver.allocated == before + 60
    ok(cu.cuStreamSynchronize(0))
    assert driver.allocated == before
    assert refused(driver, cu.cuMemFreeAsync(address, 0)) == "INVALID_VALUE"
    assert refused(driver, cu.cuMemAlloc(0)) == "INVALID_VALUE"
    driver.memory_pools = False
    assert attribute("MEMORY_POOLS_SUPPORTED", 0) == 0
    assert status(cu.cuMemAllocAsync(8, 0)) == "NOT_SUPPORTED"


def test_copies_run_in_order_and_within_bounds(driver):
    first, second, host = upload(), upload([7] * 4), np.zeros(17, np.uint8)
    ok(cu.cuMemsetD8Async(first + 4, 1, 4, 0))
    ok(cu.cuMemcpyDtoDAsync(second + 4, first, 12, 0))
    assert download(second) == [7, 0, 0x01010101, 2]
    for call in (
        lambda: cu.cuMemcpyHtoDAsync(first, host.ctypes.data, 17, 0),
        lambda: cu.cuMemcpyDtoHAsync(host.ctypes.data, first + 1, 16, 0),
        lambda: cu.cuMemcpyDtoDAsync(second, first + 8, 12, 0),
        lambda: cu.cuMemcpyDtoDAsync(first, first + 4, 8, 0),
        lambda: cu.cuMemsetD8Async(first, 0, 17, 0),
    ):
        assert refused(driver, call()) == "INVALID_VALUE"


def test_work_waits_for_the_host_with_its_arguments_captured(driver, add):
    address = upload()
    waits, seed, stores = driver.waits, driver.seed, driver.executed["st.global.u32"]
    ok(launch(add, address, 10))
    ok(launch(add, address, 100))
    assert status(cu.cuStreamQuery(0)) == "NOT_READY"
    assert (driver.waits, driver.executed["st.global.u32"]) == (waits, stores)
    assert download(address) == [110, 111, 112, 113]
    assert (driver.waits, driver.executed["st.global.u32"]) == (waits + 1, stores + 8)
    assert driver.seed == seed + 2
    ok(cu.cuStreamQuery(0))


def test_pinned_memory_is_read_and_written_late(driver, add):
    (host, view), address = pinned(), upload()
    ok(cu.cuMemcpyHtoDAsync(address, host, 16, 0))
    view[:] = [5] * 4
    ok(launch(add, address))
    ok(cu.cuMemcpyDtoHAsync(host, address, 16, 0))
    ok(launch(add, int(ok(cu.cuMemHostGetDevicePointer(host, 0))), 10))
    assert view[:] == [5] * 4
    ok(cu.cuCtxSynchronize())
    assert view[:] == [16] * 4
    ok(cu.cuMemFreeHost(host))
    assert refused(driver, cu.cuMemHostGetDevicePointer(host, 0)) == "INVALID_VALUE"


def test_a_full_queue_runs_its_oldest_work(driver, add):
    (host, view), waits = pinned(), driver.waits
    driver.queue_depth = 2
    for step in (1, 10, 100):
        ok(launch(add, host, step))
    assert (view[0], driver.waits) == (1, waits)


@pytest.mark.parametrize(("flags", "seen"), [(0, 1), (1, 0)])
def test_only_blocking_streams_take_turns_with_the_default(driver, add, flags, seen):
    stream, address = ok(cu.cuStreamCreate(flags)), upload()
    ok(cu.cuStreamSynchronize(0))
    ok(launch(add, address, stream=stream))
    assert download(address)[0] == seen
    assert download(address, stream)[0] == 1
    ok(cu.cuStreamDestroy(stream))
    assert refused(driver, launch(add, address, stream=stream)) == "INVALID_HANDLE"


def test_an_event_waits_only_for_earlier_work(driver, add):
    (host, view), (start, end) = pinned(), [ok(cu.cuEventCreate(0)) for _ in range(2)]
    ok(cu.cuEventQuery(end))
    assert refused(driver, cu.cuEventElapsedTime(start, end)) == "INVALID_HANDLE"
    for event in (start, end):
        ok(cu.cuEventRecord(event, 0))
        ok(launch(add, host))
    assert status(cu.cuEventQuery(end)) == status(cu.cuEventElapsedTime(start, end)) == "NOT_READY"
    ok(cu.cuEventSynchronize(end))
    assert view[0] == 1
    assert ok(cu.cuEventElapsedTime(start, end)) > 0
    ok(cu.cuEventDestroy(end))
    assert refused(driver, cu.cuEventQuery(end)) == "INVALID_HANDLE"


def test_frees_and_unloads_come_after_queued_work(driver):
    module, waits = ok(cu.cuModuleLoadData(assemble(ADD))), driver.waits
    add = ok(cu.cuModuleGetFunction(module, b"add"))
    pooled, plain = upload(), int(ok(cu.cuMemAlloc(16)))
    ok(cu.cuMemcpyDtoDAsync(plain, pooled, 16, 0))
    ok(cu.cuMemFreeAsync(pooled, 0))
    ok(launch(add, plain))
    ok(cu.cuMemFree(plain))
    ok(launch(add, upload()))
    ok(cu.cuModuleUnload(module))
    assert driver.waits == waits + 2
    assert refused(driver, launch(add, 0)) == "INVALID_HANDLE"


def test_a_finaliser_that_waits_does_not_reorder_work(driver):
    order, address = [], ok(cu.cuMemAlloc(8))
    driver.submit(0, lambda: order.append(status(cu.cuMemFree(address))))
    driver.submit(0, lambda: order.append("next"))
    ok(cu.cuCtxSynchronize())
    assert order == ["SUCCESS", "next"]


@pytest.mark.parametrize("fault", ["past the end", "after a free", "free without a wait"])
def test_a_fault_appears_at_the_wait_and_stays(driver, add, fault):
    address = upload()
    if fault == "after a free":
        ok(cu.cuMemFreeAsync(address, 0))
    ok(launch(add, address, threads=5 if fault == "past the end" else 4))
    if fault == "free without a wait":
        ok(cu.cuMemFree(address))
    assert refused(driver, cu.cuStreamSynchronize(0)) == "ILLEGAL_ADDRESS"
    assert status(cu.cuMemAlloc(8)) == "ILLEGAL_ADDRESS"
    driver.reset()
    assert download(upload()) == [0, 1, 2, 3]


@pytest.mark.parametrize("shape", [(0, 4), (2**31, 4), (1, 0), (1, 1025)])
def test_impossible_grids_are_refused(driver, add, shape):
    assert refused(driver, launch(add, 0, 1, *shape)) == "INVALID_VALUE"


@pytest.mark.parametrize(("version", "expected"), [("7.8", "INVALID_VALUE"), ("8.1", "SUCCESS")])
def test_the_room_for_parameters_depends_on_the_version(driver, version, expected):
    names = ", ".join(f".param .u64 p{i}" for i in range(513))
    ptx = HEADER.replace("7.8", version) + f".visible .entry k({names}) {{\nret;\n}}\n"
    value = np.zeros(1, np.uint64)
    pointers = np.full(513, value.ctypes.data, np.uint64)
    result = cu.cuLaunchKernel(
        load(ptx.encode() + b"\0", b"k"), *[1] * 6, 0, 0, pointers.ctypes.data, 0
    )
    assert status(result) == expected
    driver.errors.clear()


def test_a_cubin_must_suit_the_card(driver):
    module = ok(cu.cuModuleLoadData(assemble(ADD, 80)))
    assert refused(driver, cu.cuModuleGetFunction(module, b"other")) == "NOT_FOUND"
    for card in (75, 89, 90):
        assert refused(driver, cu.cuModuleLoadData(assemble(ADD, card))) == "NO_BINARY_FOR_GPU"
    damaged = bytearray(assemble(ADD))
    damaged[100] ^= 1
    assert refused(driver, cu.cuModuleLoadData(bytes(damaged))) == "INVALID_IMAGE"


def test_ptx_serves_where_cubins_do_not(driver):
    def attempt(old, new):
        return cu.cuModuleLoadData(ADD.replace(old, new).encode() + b"\0")

    driver.accepts_cubins = False
    assert status(cu.cuModuleLoadData(assemble(ADD))) == "NO_BINARY_FOR_GPU"
    address = upload()
    ok(launch(load(ADD.encode() + b"\0"), address))
    assert download(address) == [1, 2, 3, 4]
    assert refused(driver, attempt("add.u32", "add.u8")) == "INVALID_PTX"
    assert refused(driver, attempt("sm_75", "sm_90")) == "INVALID_PTX"
    assert status(attempt("7.8", "9.1")) == "UNSUPPORTED_PTX_VERSION"


def test_the_latest_ptx_of_a_cubin_wins(driver):
    cubin = assemble(ADD)
    assert assemble(ADD.replace("add.u32", "add.s32")) == cubin
    before = driver.executed["add.s32"]
    ok(launch(load(cubin), upload()))
    ok(cu.cuCtxSynchronize())
    assert driver.executed["add.s32"] == before + 4


def test_a_script_runs_on_it_and_finds_the_cubins_of_its_parent(driver, tmp_path):
    script = """
        import os, sys
        from cuda.bindings import driver as cu
        from tools.simulator.driver import install

        print(cu.cuDeviceGetCount()[0].name, install().calls["cuDeviceGetCount"])
        cu.cuInit(0)
        cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
        print(cu.cuModuleLoadData(open(sys.argv[1], "rb").read())[0].name, flush=True)
        if not os.fork():
            os._exit(int(cu.cuInit(0)[0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    (tmp_path / "cubin").write_bytes(assemble(ADD, 90))
    paths = tmp_path / "script.py", tmp_path / "cubin"
    command = [sys.executable, "-m", "tools.simulator.driver", *paths]
    fresh = {**os.environ, "TMPDIR": str(tmp_path)}  # It has to build the library for itself.
    done = subprocess.run(command, cwd=ROOT, env=fresh, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["CUDA_ERROR_NOT_INITIALIZED", "1", "CUDA_SUCCESS", "3"]
    assert "cuInit has not succeeded" in done.stderr


def kernel_node(kernel, values):
    """The second result must outlive the first."""
    pointers = np.array([values.ctypes.data, values.ctypes.data + 8], np.uint64)
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = kernel, pointers.ctypes.data
    node.gridDimX = node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
    node.blockDimX = 4
    return node, pointers


def test_a_graph_copies_parameters_and_an_update_spares_queued_launches(driver, add):
    address, graph = upload(), ok(cu.cuGraphCreate(0))
    values = np.array([address, 1], np.uint64)
    description, _pointers = kernel_node(add, values)
    first = ok(cu.cuGraphAddKernelNode(graph, [], 0, description))
    values[1] = 10
    ok(cu.cuGraphAddKernelNode(graph, [first], 1, description))
    values[1] = 100
    ready = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphLaunch(ready, 0))
    ok(cu.cuGraphExecKernelNodeSetParams(ready, first, description))
    values[:] = 0
    ok(cu.cuGraphLaunch(ready, 0))
    ok(cu.cuGraphExecDestroy(ready))
    assert download(address) == [121, 122, 123, 124]


def test_a_graph_refuses_stale_and_foreign_handles(driver):
    module, values = ok(cu.cuModuleLoadData(assemble(ADD))), np.array([upload(), 1], np.uint64)
    description, _pointers = kernel_node(ok(cu.cuModuleGetFunction(module, b"add")), values)
    graph, other = ok(cu.cuGraphCreate(0)), ok(cu.cuGraphCreate(0))
    node = ok(cu.cuGraphAddKernelNode(graph, [], 0, description))
    ready = ok(cu.cuGraphInstantiate(graph, 0))
    late = ok(cu.cuGraphAddKernelNode(graph, [node], 1, description))
    update = cu.cuGraphExecKernelNodeSetParams
    assert refused(driver, update(ready, late, description)) == "INVALID_VALUE"
    assert (
        refused(driver, cu.cuGraphAddKernelNode(other, [node], 1, description)) == "INVALID_VALUE"
    )
    ok(cu.cuGraphDestroy(graph))
    assert refused(driver, update(ready, node, description)) == "INVALID_HANDLE"
    ok(cu.cuGraphLaunch(ready, 0))
    ok(cu.cuModuleUnload(module))
    assert refused(driver, cu.cuGraphLaunch(ready, 0)) == "INVALID_HANDLE"
    ok(cu.cuGraphExecDestroy(ready))
    assert refused(driver, cu.cuGraphExecDestroy(ready)) == "INVALID_HANDLE"
