"""Ctrl-C is never lost in a finaliser, and a change that it cuts short is finished."""

import ast
import itertools
import re
import weakref
from pathlib import Path

import numpy as np
import pytest

import tracejit as tj
from tests.support.interrupts import interrupt
from tests.support.processes import run_python
from tracejit.auto import Float
from tracejit.runtime.cpu import jit
from tracejit.runtime.interrupts import Finaliser, completely, new_lock

WITH_PYTHON_CALLBACKS = {"WeakKeyDictionary", "WeakValueDictionary", "WeakSet", "finalize"}


def python_finalisers(tree):
    for node in ast.walk(tree):
        name = getattr(node, "attr", None) or getattr(node, "name", None)
        if name in WITH_PYTHON_CALLBACKS:
            yield node.lineno
        elif isinstance(node, ast.FunctionDef) and "contextmanager" not in map(
            ast.unparse, node.decorator_list
        ):
            guarded = [x for x in ast.walk(node) if isinstance(x, ast.Try | ast.With)]
            inside = itertools.chain(*map(ast.walk, guarded))
            if name == "__del__" or any(isinstance(x, ast.Yield | ast.YieldFrom) for x in inside):
                yield node.lineno


@pytest.mark.only("cpu")
def test_the_source_has_no_finaliser_in_python():
    root = Path(tj.__file__).parent
    found = [
        f"{path.relative_to(root)}:{line}"
        for path in root.rglob("*.py")
        if re.search("__del__|weakref|yield", source := path.read_text(encoding="utf-8"))
        for line in python_finalisers(ast.parse(source))
    ]
    assert not found


def test_no_library_runs_a_finaliser_in_python_for_us(tmp_path):
    code = """
        import gc
        from tracejit.auto.ad import Float
        from tracejit.opt import Adam
        found = set()

        def watch(frame, event, argument):
            code = frame.f_code
            is_callback = "weakref" in code.co_filename and code.co_name.endswith("remove")
            if is_callback or code.co_qualname.endswith(("__del__", "finalize.__call__")):
                found.add(f"{code.co_filename}:{code.co_name}")

        sys.settrace(watch)
        opt = Adam(0.5, {"x": Float(1, 2, 3)})
        tj.set_label(x=opt["x"])
        tj.backward(tj.gather(Float, opt["x"], UInt32(0, 2)))
        opt.step()
        Event().record()
        print(opt["x"].__dlpack__())
        tj.kernel_source(opt["x"] + 1, target="avx2", form="assembly")
        del opt
        tj.flush_kernel_cache()
        gc.collect()
        tj.flush_malloc_cache()
        sys.settrace(None)
        is_simulated = devices.name() == "simulator"  # It keeps its cubins in temporary files.
        print(sorted(x for x in found if not (is_simulated and "tempfile" in x)))
    """
    assert run_python(code, TRACEJIT_CACHE_DIR=str(tmp_path)).splitlines()[-1] == "[]"


def test_a_finaliser_hands_its_item_over_once():
    dead = []
    finaliser = Finaliser(dead, "handle")
    assert dead == []
    del finaliser
    assert dead == ["handle"]


@pytest.mark.only("cpu")
def test_dead_kernels_and_blocks_are_still_freed(monkeypatch):
    calls, call = [], jit.call
    tj.flush_kernel_cache()
    monkeypatch.setattr(jit, "call", lambda *args: calls.append(args[0]) or call(*args))
    x = Float(1, 2) * 3
    assert np.array_equal(x.numpy(), [3, 6])
    memory = weakref.ref(x._node.data.block[1])
    del x
    assert memory() is not None
    tj.flush_kernel_cache()
    tj.flush_malloc_cache()
    assert memory() is None and calls[-1] == "DisposeExecutionEngine"


def test_a_lock_is_released_wherever_ctrl_c_strikes():
    lock = new_lock()

    def hold_twice():
        with lock, lock:
            assert lock._is_owned()

    for moment in range(interrupt(hold_twice)):
        interrupt(hold_twice, at=moment)
        assert not lock._is_owned(), moment


@pytest.mark.parametrize("first", [KeyboardInterrupt, MemoryError])
def test_an_action_is_completed_however_often_it_is_interrupted(first):
    errors, done = [KeyboardInterrupt, KeyboardInterrupt, first], []

    def action():
        if errors:
            raise errors.pop()
        done.append(True)

    with pytest.raises(first):
        completely(action)
    assert done == [True]
