"""Children, the interpreter's exit, and Ctrl-C between any two steps of our Python."""

import sys

import pytest

import tracejit as tj
from tests.support.bodies import iterate
from tests.support.processes import run_python
from tracejit._ops.flat import scopes
from tracejit.auto.ad import Float, UInt32
from tracejit.runtime.context import thread
from tracejit.runtime.evaluate import lock
from tracejit.runtime.lines import PACKAGE

pytestmark = pytest.mark.only("cpu")


def test_children_work_whatever_other_threads_were_doing():
    run_python(
        """
        import multiprocessing, threading, warnings
        from tests.support.bodies import iterate
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking beside threads.

        def keep_busy():
            while not done.is_set():
                tj.eval(iterate(UInt32(3), lambda i, x: x + i, tj.arange(UInt32, 10**6)))

        done, lazy = threading.Event(), tj.ones(UInt32, 10**6) + UInt32(0)
        busy = threading.Thread(target=keep_busy)
        busy.start()
        try:
            for method in ["fork"] * 2 * hasattr(os, "fork") + ["spawn"]:
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert pool.apply_async(tj.cumsum, (lazy,)).get(100)[-1] == 10**6
        finally:
            done.set()
        """,
        TRACEJIT_THREADS="4",
    )


@pytest.mark.parametrize(
    "work",
    [
        "tj.while_loop((x,), lambda x: x % 2 == 1, lambda x: (x * 3,))",
        "tj.sum(x * x)",
        "tj.flush_kernel_cache(), tj.sin(Float(x)) * (os.urandom(1)[0] + x)",
    ],
    ids=["an endless loop", "launches", "compiling"],
)
def test_the_interpreter_exits_while_a_daemon_is_at(work):
    output = run_python(
        f"""
        import atexit, threading

        def run(x):
            while True:
                tj.eval({work})

        x = UInt32(np.ones(10**6))
        assert tj.sum(x)[0] == 10**6
        threading.Thread(target=run, args=(x,), daemon=True).start()
        time.sleep(0.3)
        atexit.register(print, "bye")
        """,
        TRACEJIT_THREADS="4",
    )
    assert output == "bye\n"


def interrupted(function, moment):
    """Raises at the start of a function or the end of a C call, as a signal's handler can."""
    count = 0

    def profile(frame, event, _):
        nonlocal count
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            count += 1
            if count == moment:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return count >= moment


def looping():
    film = tj.zeros(Float, 2)

    def step(i, x):
        tj.scatter_add(film, x, i)
        return x * 2

    assert list(iterate(UInt32(1, 2), step, Float(1, 3))) == [2, 12] and list(film) == [4, 6]


def replaying(frozen=tj.freeze(lambda x: tj.sum(x * x) + x)):  # noqa: B008
    assert list(frozen(Float(1, 2))) == [6, 7]


def recording():
    replaying(tj.freeze(lambda x: x + 5))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("function, stride", [(looping, 4), (replaying, 1), (recording, 1)])
def test_ctrl_c_at_any_moment_leaves_nothing_behind(function, stride):
    function()
    flags, moment = thread.flags, 1
    while interrupted(function, moment):
        assert not scopes.opened and thread.flags == flags and not lock._is_owned(), moment
        function()
        moment += stride
    assert moment > 20
