"""The first GPU as its driver sees it, with no array library. Run it for a description."""

import sys


def call(name, *arguments):
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    if int(status):
        raise RuntimeError(f"{name} gave {status.name}")
    return results[0] if results else None


def first_device():
    call("cuInit", 0)
    return call("cuDeviceGet", 0)


def describe():
    from cuda.bindings.driver import CUdevice_attribute

    def attribute(name):
        member = getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call("cuDeviceGetAttribute", member, device)

    device, version = first_device(), call("cuDriverGetVersion")
    name = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    return (
        f"{name}, compute capability {attribute('COMPUTE_CAPABILITY_MAJOR')}."
        f"{attribute('COMPUTE_CAPABILITY_MINOR')}, {attribute('MULTIPROCESSOR_COUNT')} "
        f"multiprocessors, {call('cuDeviceTotalMem', device) / 2**30:.0f} GiB of memory, "
        f"{attribute('L2_CACHE_SIZE') / 2**20:.0f} MiB of L2 cache, "
        f"driver for CUDA {version // 1000}.{version % 1000 // 10}"
    )


if __name__ == "__main__":
    try:
        print(describe())
    except (ImportError, RuntimeError) as error:
        sys.exit(f"none found: {str(error).splitlines()[0]}")
