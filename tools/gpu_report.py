"""Tests and measures tracejit on this machine's GPU, and writes a report in Markdown.

It needs no network, installs nothing and ends within eight minutes: each part has a time limit,
and keeps what it had by then. The exit status is 0 only if the tests finished and passed.
Arguments after `--` go to pytest, which ignores the machine's plugins and `PYTEST_` variables.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, namedtuple
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 460  # The rest of the eight minutes is for starting and stopping.
TESTS_END = 0.55  # As a share of the whole. The benchmarks also get what the tests leave.
FAILURES_SHOWN = 20
# Warnings are errors in these tests, so a plugin that merely warns would stop them all.
NO_PLUGINS = "PYTEST_DISABLE_PLUGIN_AUTOLOAD"
PACKAGES = re.compile(
    r"numpy|llvmlite|pytest(-xdist)?|cuda-bindings|nvidia-nvjitlink.*|cupy.*|torch|jax.*|drjit"
)
REHEARSAL = (
    "**This is a rehearsal on a simulator, with the peers on the CPU. No GPU was used, and its "
    "times, ratios and verdicts on the goals mean nothing.**"
)

Done = namedtuple("Done", "status output errors seconds")  # No status means out of time.


class Runner:
    def __init__(self, options, scratch):
        self.options, self.scratch, self.started = options, scratch, time.monotonic()
        paths = filter(None, (str(ROOT), str(ROOT / "tools"), os.environ.get("PYTHONPATH")))
        inherited = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
        self.environment = inherited | {
            NO_PLUGINS: "1",
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "TRACEJIT_CACHE_DIR": str(scratch / "kernels"),
        }

    def left(self, share=1):
        return max(self.started + share * self.options.seconds - time.monotonic(), 0)

    def script(self, *arguments):
        stand_in = ["-m", "tools.simulator.driver"] if self.options.rehearse else []
        return [sys.executable, *stand_in, *arguments]

    def run(self, command, seconds):
        """Output goes to files, since a stuck descendant could hold a pipe open."""
        started = time.monotonic()
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    start_new_session=True,
                )
            except OSError as error:
                return Done(127, "", f"{command[0]}: {error.strerror}", 0)
            status = finish(process, min(seconds, self.left()))
            return Done(status, read(output), read(errors), time.monotonic() - started)


def finish(process, seconds):
    """Its status, or None if it ran out of time. Either way, nothing that it started is left."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)


def read(file):
    file.seek(0)
    return file.read().decode(errors="replace").strip()


def quote(text, lines=30):
    return "\n".join(["````text", *(line[:300] for line in text.splitlines()[-lines:]), "````"])


def packages():
    found = {(d.metadata["Name"] or "").lower(): d for d in importlib.metadata.distributions()}
    wanted = sorted(name for name in found if PACKAGES.fullmatch(name.replace("_", "-")))
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in wanted)


def machine(runner):
    def ask(command, seconds):
        done = runner.run(command, min(seconds, runner.left(0.1)))
        if done.status == 0:
            return "; ".join(done.output.splitlines())
        return (done.errors or done.output or "no answer").splitlines()[-1]

    facts = {"Card": ask(runner.script("benchmarks/gpu_card.py"), 25)}
    if not runner.options.rehearse:
        query = "--query-gpu=name,driver_version,memory.used"
        facts["Driver and memory in use"] = ask(["nvidia-smi", query, "--format=csv,noheader"], 10)
    facts |= {
        "Commit": ask(["git", "describe", "--always", "--dirty"], 5),
        "Host": f"{platform.platform()}, {cores()} cores, Python {platform.python_version()}",
        "Packages": packages(),
        "Date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
    }
    return True, "\n".join(f"- {name}: {fact}" for name, fact in facts.items())


def cores():
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


def read_outcomes(path):
    """How many tests there are, and the last event and detail of each, unless one failed."""
    total, outcomes = 0, {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else ():
        event, test, detail = json.loads(line)
        if event == "collected":
            total = detail
        elif outcomes.get(test, [None])[0] != "failed":
            outcomes[test] = event, detail
    return total, outcomes


def pytest_arguments(options):
    arguments = [f"--device={'simulator' if options.rehearse else 'gpu'}", "-q", "--tb=short"]
    if options.workers > 1 and importlib.util.find_spec("xdist"):
        arguments += ["-p", "xdist.plugin", "-n", str(options.workers)]
    return [*arguments, "--ignore=tests/test_gpu_report.py", *options.pytest]


def tests(runner):
    path, arguments = runner.scratch / "outcomes", pytest_arguments(runner.options)
    plugin = ["-p", "record_outcomes", f"--outcomes={path}"]
    done = runner.run([sys.executable, "-m", "pytest", *plugin, *arguments], runner.left(TESTS_END))
    total, outcomes = read_outcomes(path)
    counts = Counter(event for event, _ in outcomes.values())
    unfinished = max(total - counts["passed"] - counts["failed"] - counts["skipped"], 0)
    passed = done.status == 0 and counts["passed"] > 0 and not unfinished
    verdict = "passed" if passed else "did not finish" if done.status is None else "failed"
    alarm = "" if counts["passed"] else " **No test passed.**" if outcomes else " **No test ran.**"
    parts = [
        f"**The tests {verdict}**: {counts['passed']} passed, {counts['failed']} failed, "
        f"{counts['skipped']} skipped and {unfinished} not finished, "
        f"in {done.seconds:.0f} s.{alarm}",
        f"`{NO_PLUGINS}=1 python -m pytest {shlex.join(arguments)}`",
        *details(outcomes),
    ]
    if not passed and not counts["failed"]:
        parts.append(quote(f"{done.output}\n{done.errors}".strip()))
    return passed, "\n\n".join(parts)


def details(outcomes):
    failures = [(test, detail) for test, (event, detail) in outcomes.items() if event == "failed"]
    for test, detail in failures[:FAILURES_SHOWN]:
        yield f"`{test}` failed:\n\n{quote(detail)}"
    brief = [
        f"- `{test}` failed: {' '.join(re.findall(r'(?m)^E +(.*)', detail))[:200]}"
        for test, detail in failures[FAILURES_SHOWN:]
    ]
    brief += [
        f"- `{test}` was still running"
        for test, (event, _) in outcomes.items()
        if event == "running"
    ]
    if brief:
        yield "\n".join(brief)


def benchmarks(runner):
    options, seconds = runner.options, runner.left()
    # It stops by itself a little early, to print its tables.
    arguments = ["--device=cuda", f"--seconds={max(seconds - 10, 0.8 * seconds):.0f}"]
    if options.rehearse:
        arguments += ["--size=2048", "--rounds=1", "--cpu-peers"]
    arguments += shlex.split(options.compare)
    done = runner.run(runner.script("benchmarks/compare.py", *arguments), seconds)
    verdicts = {0: "ran", None: "did not finish"}
    parts = [
        f"**tracejit's benchmarks {verdicts.get(done.status, 'failed or are incomplete')}**, "
        f"in {done.seconds:.0f} s.",
        f"`python benchmarks/compare.py {shlex.join(arguments)}`",
        done.output,
        done.status != 0 and done.errors and quote(done.errors, 100),
    ]
    return done.status == 0, "\n\n".join(filter(None, parts))


def write(options, sections):
    parts = ["# tracejit on a GPU", *([REHEARSAL] if options.rehearse else [])]
    parts += [f"## {title}\n\n{text}" for title, text in sections.items()]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "build" / "gpu-report.md")
    add("--rehearse", action="store_true", help="use the simulator and tiny sizes")
    add("--seconds", type=float, default=SECONDS, help=f"for all of it (default: {SECONDS})")
    add("--workers", type=int, default=min(cores(), 8), help="for pytest (default: 8 at most)")
    add("--compare", default="", help='more arguments for compare.py, as in --compare="cumsum"')
    add("pytest", nargs="*", help="more arguments for pytest, with paths from the project's root")
    return parser.parse_args()


def main():
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the running part is ended.
    parts = {"Machine": machine, "Tests": tests, "Benchmarks": benchmarks}
    sections, succeeded = dict.fromkeys(parts, "**This part did not finish.**"), {}
    write(options, sections)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        runner = Runner(options, Path(scratch))
        for title, part in parts.items():
            succeeded[title], sections[title] = part(runner)
            write(options, sections)
            print(sections[title].splitlines()[0].replace("**", "").lstrip("- "), flush=True)
    print(f"The report is in {options.output}")
    if not succeeded["Tests"]:
        print(sections["Tests"], file=sys.stderr)
    return 0 if succeeded["Tests"] else 1


if __name__ == "__main__":
    sys.exit(main())
