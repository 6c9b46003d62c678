import sys

import pytest

import tracejit as tj
from tests.support import devices
from tracejit._libraries import profiling


@pytest.fixture(autouse=True)
def looked_up_afresh():
    profiling._nvtx.cache_clear()
    yield
    profiling._nvtx.cache_clear()


def annotated():
    @tj.profile_range("inner")
    def failing():
        tj.profile_mark("mark")
        raise KeyError

    with pytest.raises(KeyError), tj.profile_range("outer"):
        failing()


def test_ranges_nest_and_end_with_an_exception(monkeypatch):
    nvtx, calls = pytest.importorskip("nvtx"), []

    def spy(name, real):
        return lambda *args, **kwargs: calls.append((name, *args)) or real(*args, **kwargs)

    for name in ("push_range", "mark", "pop_range"):
        monkeypatch.setattr(nvtx, name, spy(name, getattr(nvtx, name)))
    annotated()
    assert calls[:3] == [("push_range", "outer"), ("push_range", "inner"), ("mark", "mark")]
    assert calls[3:] == [("pop_range",)] * 2


def test_a_missing_package_is_looked_for_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    annotated()
    assert profiling._nvtx.cache_info().misses == 1


@pytest.mark.parametrize("name", ["profile_mark", "profile_range"])
def test_a_message_is_a_string(name):
    with pytest.raises(TypeError, match=f"{name}.*int. Pass a string"):
        getattr(tj, name)(3)


@pytest.mark.only("simulator", "gpu")
def test_only_the_outermost_block_switches_the_profiler(monkeypatch):
    cuda, calls = devices.device().card.cuda, []
    monkeypatch.setattr(cuda, "cuProfilerStart", lambda: calls.append("start") or (0,))
    monkeypatch.setattr(cuda, "cuProfilerStop", lambda: calls.append("stop") or (0,))
    with pytest.raises(KeyError), tj.profile_enable():
        with tj.profile_enable():
            pass
        assert calls == ["start"]
        raise KeyError
    assert calls == ["start", "stop"]


@pytest.mark.only("cpu")
def test_it_needs_no_gpu():
    with tj.profile_enable():
        assert tj.sum(tj.llvm.Float(1, 2))[0] == 3
