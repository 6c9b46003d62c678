"""Makes the calls, in a child process whose memory is limited, and whose end is a finding too."""

import collections
import gc
import json
import mmap
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import tracejit as tj
import tracejit.numpy as xp
from tests.support import devices
from tests.support.misuse import api, values
from tests.support.misuse.verdicts import fault_in
from tests.support.processes import ROOT
from tracejit._ops.flat import scopes
from tracejit._ops.flat.trees import leaves
from tracejit.runtime import settings
from tracejit.runtime.context import thread

MOST_BYTES = 4 * 2**30
PATIENCE = 20  # Seconds of this process's own work, which a busy machine does not shorten.
MOST_ALIKE = 6
LARGEST_EVALUATED = 2**20


class Hang(BaseException):
    pass


def _state():
    process = dict(vars(settings.process))
    inside = len(scopes.opened), thread.scope, thread.grad_mode
    return thread.flags, process, inside


class Sweep:
    """`tried` is how many odd values go in each place, and `evaluated` the share of the results.

    The calls in `fatal` have ended a process, and are left out. `planted` ones replace the API.
    """

    def __init__(self, folder, pattern="", tried=None, evaluated=1.0, seed=0, fatal=(), planted=()):
        self.planted = [api.Target(source, source, ()) for source in planted]
        self.pattern, self.tried, self.evaluated, self.seed = pattern, tried, evaluated, seed
        self.namespace, self.fatal = values.Namespace(), set(fatal)
        with Path(folder, "current").open("w+b") as file:
            file.truncate(4096)
            self.current = mmap.mmap(file.fileno(), 0)
        self.seconds = None  # For which a call has been running.
        self.faults = Path(folder, "faults").open("w", buffering=1)  # noqa: SIM115
        self.counts, self.unguessed = collections.Counter(), set()
        self.kinds, self.codes = set(), collections.Counter()
        self.waiting = collections.deque()
        self.flags, self.process = thread.flags, dict(vars(settings.process))

    def tick(self, *_):
        """Stops a call that hangs. If it is deaf to signals, the other timer ends the process."""
        signal.setitimer(signal.ITIMER_PROF, 3 * PATIENCE)
        if self.seconds is not None:
            self.seconds += 1
            if self.seconds > PATIENCE:
                raise Hang(f"It was still running after {PATIENCE} s.")

    def report(self, call, text, place):
        print(json.dumps([str(call), text[:300], place]), file=self.faults)

    def use(self, result, given):
        """Evaluates what was returned or may have been changed, and the derivatives of that."""
        arrays = leaves([result, given])
        if any(x._size > LARGEST_EVALUATED for x in arrays):
            return
        self.counts["evaluated"] += 1
        tj.eval(arrays)
        tj.sync_thread()
        if isinstance(result, tj.ArrayBase | xp.ndarray):
            np.asarray(result)
        if tj.grad_enabled(result) and tj.grad_enabled(given):
            tj.backward([x for x in leaves(result) if tj.grad_enabled(x)])
            tj.eval([tj.grad(x) for x in arrays])

    def enter(self, result):
        """What a context or a decorated function was given is only looked at when it is used."""
        if hasattr(type(result), "__enter__"):
            with result:
                pass
        elif callable(result) and api.kind_of(result) and not isinstance(result, type):
            for _ in range(2):
                used = result(tj.auto.ad.Float(1, 2, 3))
            return used
        return result

    def run(self, call, evaluate=False):
        """The result in a list, which is empty if the call raised."""
        if (source := str(call)) in self.fatal:
            return []
        self.current[: len(source) + 1] = f"{source}\n".encode()
        self.counts["calls"] += 1
        value, before, outcome, args = self.namespace.value, _state(), [], []
        self.seconds = 0
        try:
            function, args = value(call.function), [value(x) for x in call.args]
            keywords = {name: value(x) for name, x in call.keywords}
            outcome.append(function(*args, **keywords))
            result = self.enter(outcome[0])
            if evaluate and not values.NOT_EVALUATED.match(source):
                self.use(result, [args, keywords, getattr(function, "__self__", None)])
        except BaseException as error:
            self.seconds = None
            if fault := fault_in(error, args):
                self.report(call, *fault)
            if _state() != before:
                self.report(call, f"It raised, and left {_state()}.", "the state")
        self.seconds = None
        thread.flags = self.flags
        vars(settings.process).update(self.process)
        return outcome

    def plausible(self, target, rng):
        """Calls that work, for each flavour of array.

        One is enough in a sample, and for a function whose code has been swept under other names.
        """
        found, flavours = {}, list(target.flavours)
        self.codes[target.code] += 1
        needs_one = self.tried or (target.code and self.codes[target.code] > MOST_ALIKE)
        for flavour in rng.sample(flavours, len(flavours)):
            for alternatives in api.guesses(target, flavour):
                for call in alternatives:
                    outcome = [] if call in found else self.run(call)
                    if outcome and outcome[0] is not NotImplemented:
                        found[call] = self.meet(target, call, outcome[0])
                    if call in found:
                        break
            if found and needs_one:
                break
        return list(found)

    def meet(self, target, call, result):
        kind = api.kind_of(result)
        if kind is not None and kind not in self.kinds:
            self.kinds.add(kind)
            label = target.name + "()" * callable(result)
            self.waiting += api.members(label, str(call), result)

    def sweep(self, target):
        rng = random.Random(f"{self.seed} {target.name}")
        calls, done = self.plausible(target, rng), set()
        if not re.search(self.pattern, target.name):
            return
        self.counts["targets"] += 1
        if not calls:
            if target.parameters and target.function == target.name and "()" not in target.name:
                self.unguessed.add(target.name)
            calls = api.guesses(target, next(iter(target.flavours)))[0][:1]
        for call in calls:
            for put, odds in api.slots(target, call):
                for odd in rng.sample(odds, self.tried) if self.tried else odds:
                    if (changed := put(odd)) not in done:
                        done.add(changed)
                        self.run(changed, rng.random() < self.evaluated)
        self.check(target)

    def check(self, target):
        try:
            tj.eval()
        except Exception as error:
            if fault := fault_in(error):
                self.report(f"tj.eval() after {target.name}", *fault)
        got = (tj.auto.Float(1, 2, 3) * 2).numpy().tolist()
        if got != [2, 4, 6]:
            self.report(target.name, f"Twice [1, 2, 3] was then {got}.", "the next evaluation")

    def everything(self):
        self.waiting += self.planted or api.targets(self.namespace)
        for source in () if self.planted else values.SUBJECTS:
            subject = self.namespace.value(source)
            self.kinds.add(api.kind_of(subject))
            prefix = {"tracejit.numpy": "xp.", "tracejit.scalar": "scalar."}.get(subject.__module__)
            self.waiting += api.members((prefix or "") + type(subject).__name__, source, subject)
        gc.freeze()
        while self.waiting:
            self.sweep(self.waiting.popleft())
        return {**self.counts, "unguessed": sorted(self.unguessed)}


def child(folder, options):
    devices.activate()
    tj.set_thread_count(1)
    warnings.simplefilter("ignore")
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sweeper = Sweep(folder, **json.loads(options))
    signal.signal(signal.SIGVTALRM, sweeper.tick)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    summary = sweeper.everything()
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    Path(folder, "summary").write_text(json.dumps(summary))


def sweep(**options):
    """A summary, and the faults as a call, a message and a place. `options` are `Sweep`'s."""
    deaths = []
    while True:
        with tempfile.TemporaryDirectory() as folder:
            arguments = folder, json.dumps({**options, "fatal": [x[0] for x in deaths]})
            code = f"from tests.support.misuse.sweep import child; child(*{arguments!r})"
            done = subprocess.run(
                [sys.executable, "-c", code],
                cwd=ROOT,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            if done.returncode == 0:
                faults = map(json.loads, Path(folder, "faults").read_text().splitlines())
                return json.loads(Path(folder, "summary").read_text()), [*deaths, *faults]
            assert done.returncode < 0, done.stderr[-3000:]
            call = Path(folder, "current").read_text().partition("\n")[0]
            assert all(call != x[0] for x in deaths), f"It died again after {call}."
            name = signal.Signals(-done.returncode).name
            deaths.append([call, f"The process ended with {name}.", "the process"])


def described(faults, most=3):
    """The faults by their place, each with its shortest calls."""
    places = collections.defaultdict(dict)
    for call, text, place in sorted(faults, key=lambda fault: len(fault[0])):
        places[place].setdefault(call, text)
    return "\n".join(
        f"{place}, {len(calls)} calls"
        + "".join(f"\n    {call}\n        {text}" for call, text in list(calls.items())[:most])
        for place, calls in sorted(places.items())
    )
