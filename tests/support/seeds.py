"""Which random programs run. RANDOM_PROGRAMS asks for more, and RANDOM_SEED for others."""

import os

from tests.support import devices

SLOW = "TRACEJIT_TEST_SLOW"


def seeds(on_cpu, simulated, first=0, fewer=1):
    """So many with --slow, and half of that without. A test with slow programs takes `fewer`."""
    quick = simulated if devices.name() == "simulator" else on_cpu
    quick = quick if os.environ.get(SLOW) else quick // 2
    first += int(os.environ.get("RANDOM_SEED", 0))
    return range(first, first + max(int(os.environ.get("RANDOM_PROGRAMS", quick)) // fewer, 1))
