"""Random scripts with Python state around masked code, frozen functions and threads."""

import sys
from functools import partial

import pytest

from tests.support import devices
from tests.support.scripts.running import shortest
from tests.support.scripts.state import drawing, running
from tests.support.seeds import seeds
from tracejit._transforms.freezing import function, recording

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*It runs as if it were not frozen", "ignore:.*has been recorded"
)


@pytest.fixture(autouse=True)
def eventful(request, monkeypatch):
    """Guards are written out at once, and threads take turns very often."""
    for module in (function, recording):
        monkeypatch.setattr(module, "WORTH_WRITING", 1)
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-4)


@pytest.mark.parametrize("seed", seeds(80, 8))
def test_every_lane_runs_as_python_would(seed, interpreted):
    if devices.name() == "cpu" and seed % 8:  # Compiling would take most of the time.
        interpreted("avx2")
    script = drawing.draw(seed)
    try:
        running.check(script, seed)
    except Exception as error:
        error.add_note(str(shortest(script, seed, running.check)))
        raise


def test_few_scripts_may_be_refused():
    assert 0 < sum(drawing.draw(seed).may_be_refused for seed in range(200)) < 40


@pytest.mark.only("cpu")
def test_most_frozen_scripts_reach_their_guards(interpreted, monkeypatch):
    """A function that always ran unfrozen would pass the comparison too."""
    guard_for, guarded = function.guard_for, set()

    def noted(*arguments):
        guarded.add(seed)
        return guard_for(*arguments)

    monkeypatch.setattr(function, "guard_for", noted)
    interpreted("avx2")
    frozen = [seed for seed in range(20) if "freeze" in str(drawing.draw(seed))]
    for seed in frozen:
        running.check(drawing.draw(seed), seed)
    assert len(guarded) > len(frozen) * 0.6
