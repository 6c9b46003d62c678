"""Runs the workloads on a GPU, for `compare.py --device cuda`.

Inputs and answers are made once, and each library inherits them by a fork. So this process must
never start CUDA itself. A measurement gives milliseconds, None if the library has no version of
the workload, or a string that says why there is no time.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import time
from types import SimpleNamespace

import gpu_table
import numpy as np
from gpu_libraries import LIBRARIES, PEERS
from workloads import WORKLOADS, floats

BATCH = 10  # Calls before each wait, so that a time is the device's and not the launch's.
ROUND_SECONDS = 0.1
START_SECONDS, WORKLOAD_SECONDS = 60, 30
LATE = "out of time"


def power_of_two(text):
    size = int(text)
    if not 2**11 <= size <= 2**30 or size.bit_count() != 1:
        raise argparse.ArgumentTypeError(f"{size} is not a power of two from 2**11 to 2**30")
    return size


def add_options(group):
    add = group.add_argument
    options = [
        add("--size", type=power_of_two, default=2**27, help="the longest array (default: 2**27)"),
        add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all"),
        add("--seconds", type=float, default=math.inf, help="stop then, and print what there is"),
        add("--cpu-peers", action="store_true", help="rehearse the peers' calls on the CPU"),
    ]
    return {option.dest: option.default for option in options}


def make(name, size):
    if name == "copy":
        x = floats(size)
        return SimpleNamespace(inputs=(x,), want=x)
    # This one takes a quarter of the size, which would not be far beyond the L2 cache.
    workload = WORKLOADS[name](2 * size if name == "transcendental" else size)
    want = np.ravel(workload.want)
    workload.want = want.astype(np.float32) if want.dtype.kind == "f" else want
    workload.spare = ()
    return workload


def mistake(got, want):
    """What is wrong with an answer, if anything. Pieces that fit a cache are much quicker."""
    got, step = np.ravel(got), 2**16
    if len(got) != len(want):
        return f"wrong answer: {len(got)} elements, not {len(want)}"
    for start in range(0, len(want), step):
        a, b = got[start : start + step], want[start : start + step]
        right = abs(a - b) <= 1e-6 + 2e-4 * abs(b) if want.dtype.kind == "f" else a == b
        if not right.all():
            at = right.argmin()
            return f"wrong answer: element {start + at} is {a[at]}, not {b[at]}"
    return None


def sample(library, step, calls):
    started = time.perf_counter()
    for _ in range(calls):
        result = step()
    library.wait(result)
    return (time.perf_counter() - started) / calls


def time_round(library, step, calls):
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while not times or time.perf_counter() < end:
        times.append(sample(library, step, calls))
    return statistics.median(times)


def measure(library, workload, rounds):
    if not library.offers(workload):
        return None
    step = library.prepare(workload)
    if wrong := mistake(library.download(step()), workload.want):
        return wrong
    calls = BATCH if sample(library, step, 1) < ROUND_SECONDS / BATCH else 1
    sample(library, step, calls)  # The allocator may still grow, to hold several results.
    return 1e3 * min(time_round(library, step, calls) for _ in range(rounds))


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def serve(pipe, name, workloads, options):
    """Sends why the library cannot be used or None, and then each measurement."""
    os.dup2(2, 1)  # What a library prints must stay out of the table.
    try:
        library = LIBRARIES[name](options.cpu_peers)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == name
        pipe.send("it is not installed" if missing else summary(error))
        return
    pipe.send(None)
    for workload in workloads:
        try:
            pipe.send(measure(library, workload, options.rounds))
        except Exception as error:
            pipe.send(summary(error))


class Worker:
    def __init__(self, name, workloads, options, deadline):
        forks = multiprocessing.get_context("fork")
        self.pipe, theirs = forks.Pipe(duplex=False)
        self.process = forks.Process(target=serve, args=(theirs, name, workloads, options))
        self.process.start()
        self.deadline = deadline
        theirs.close()

    def receive(self, seconds):
        left = self.deadline - time.monotonic()
        if not self.pipe.poll(max(min(seconds, left), 0)):
            return LATE if left < seconds else f"no answer in {seconds} s"
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join(1)
            return f"its process ended with status {self.process.exitcode}"

    def close(self):
        self.process.kill()
        self.process.join(5)


def run_library(name, workloads, options, deadline):
    """Its measurements, or why it was skipped. A fault can spoil a process, so it gets another."""
    found = {}
    while (left := [key for key in workloads if key not in found]) and time.monotonic() < deadline:
        worker = Worker(name, [workloads[key] for key in left], options, deadline)
        try:
            if reason := worker.receive(START_SECONDS):
                return found | dict.fromkeys(left, reason) if found else reason
            for key in left:
                found[key] = worker.receive(WORKLOAD_SECONDS)
                print(f"{name}, {key}: {gpu_table.plain(found[key])}", file=sys.stderr, flush=True)
                if isinstance(found[key], str):
                    break
        finally:
            worker.close()
    return found | dict.fromkeys(left, LATE) if found else LATE


def main(names, options):
    """Prints the tables, and returns an exit status, which is 1 if tracejit has a gap in them."""
    deadline = time.monotonic() + options.seconds
    copy = {"copy": make("copy", options.size)}
    results = {"copy": run_library("copy", copy, options, deadline)}
    if isinstance(results["copy"], str):
        print(f"Nothing was measured, since no GPU could be used: {results['copy']}")
        return 1
    workloads = {name: make(name, options.size) for name in names}
    libraries = ["tracejit", *(peer for peer in PEERS if peer in options.peers)]
    for turn, library in enumerate(libraries):
        now = time.monotonic()
        share = (deadline - now) * min(2 / (len(libraries) - turn), 1)  # Twice an even share.
        results[library] = run_library(library, workloads, options, now + share)
    traffic = {
        name: sum(x.nbytes for x in (*workload.inputs, workload.want))
        for name, workload in (copy | workloads).items()
    }
    print(gpu_table.Table(names, results, traffic).markdown(options, BATCH))
    ours = results["tracejit"]
    return int(isinstance(ours, str) or any(isinstance(found, str) for found in ours.values()))
