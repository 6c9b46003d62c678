"""The manual's examples run, and its generated parts are current."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tracejit as tj
from tests.support import devices
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_print_what_their_comments_say(page, capsys, tmp_path):
    text, names = page.read_text(encoding="utf-8"), {}
    for link in re.findall(r"\]\(([\w./-]+)[)#]", text):
        assert (page.parent / link).exists()
    for package in re.findall(r"(?m)^(?:import|from) (torch|jax|dask|distributed)\b", text):
        pytest.importorskip(package)
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL)):
        # `@syntax` reads its source.
        (path := tmp_path / f"snippet{number}.py").write_text(code, encoding="utf-8")
        exec(compile(code, path, "exec"), names)
        assert capsys.readouterr().out.splitlines() == re.findall(r"(?m)^ *print.*  # (.*)", code)


@pytest.mark.only("cpu")
def test_the_scatter_matrix_is_current():
    matrix = runpy.run_path(ROOT / "tools/scatter_matrix.py")["matrix"]()
    assert matrix in (ROOT / "docs/scatter-reduce.md").read_text(encoding="utf-8")


@pytest.mark.only("cpu")
def test_the_manual_names_everything_public():
    words = set(re.findall(r"\w+", " ".join(page.read_text(encoding="utf-8") for page in PAGES)))
    constants = {name for name in tj.__all__ if isinstance(getattr(tj, name), float)}
    assert not set(tj.__all__) - constants - words


@pytest.mark.only("cpu")
def test_the_files_that_the_manual_names_exist():
    files = [f"/{x.relative_to(ROOT).as_posix()}" for x in ROOT.glob("[a-z]*/**/*.*")]
    named = {
        x for page in PAGES for x in re.findall(r"`([\w/]+\.(?:py|ll))`", page.read_text("utf-8"))
    }
    assert len(named) > 50
    assert not [x for x in named if not any(file.endswith(f"/{x}") for file in files)]


def test_the_list_of_numpys_names_is_current():
    fresh = runpy.run_path(ROOT / "tools/numpy_names.py")["page"]()
    stored = (ROOT / "docs/numpy-names.md").read_text(encoding="utf-8")
    if fresh.splitlines()[2] != stored.splitlines()[2]:  # That line names NumPy's version.
        fresh, stored = (x.split("## ")[1] for x in (fresh, stored))
    assert fresh == stored


def test_the_demo_draws_the_knot(tmp_path):
    path = tmp_path / "knot.png"
    options = ["--points", "200000", "--side", "64", "--output", path]
    stand_in = ["-m", "tools.simulator.driver"] if devices.name() == "simulator" else []
    command = [sys.executable, *stand_in, ROOT / "examples/splat.py", *options]
    output = subprocess.check_output(command, cwd=ROOT)
    assert b"Second frame" in output
    with Image.open(path) as image:
        pixels = np.asarray(image)
    covered = (pixels != pixels[0, 0]).any(-1)
    assert 0.3 < covered.mean() < 0.55 and not covered[32, 31]
