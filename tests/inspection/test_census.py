"""The tables and the drawings. Other tests' arrays may be alive, so ours are found by label."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import tracejit as tj
import tracejit.numpy as xp
from tests.support.processes import run_python
from tracejit._libraries.census import in_bytes
from tracejit.auto.ad import Array2f, Float, UInt

AWKWARD = 'a"b\\N \\" <i>&lt;|{é}; ] \\'


def row(table, label):
    """The cells of the only row with that label, by their headings."""
    header, *lines = table.splitlines()
    (line,) = [x for x in lines if x.endswith(f"  {label}")]
    names = list(re.finditer(r"\S+( \S+)*", header))
    ends = [name.start() for name in names[1:]] + [None]
    return {x[0]: line[x.start() : end].strip() for x, end in zip(names, ends, strict=True)}


def parsed(text):
    """The lines of each box, and the arrows. Every statement must be one or the other."""
    boxes, arrows = {}, []
    for line in text.splitlines()[2:-1]:
        if box := re.fullmatch(r'  (\d+) \[label="((?:[^"\\]|\\.)*)"(, \w+=[\w"]+)*\];', line):
            plain = re.sub(r"\\(.)", lambda x: "\n" if x[1] == "n" else x[1], box[2])
            boxes[box[1]] = plain.replace("&amp;", "&").split("\n")
        else:
            arrows.append(re.fullmatch(r'  (\d+) -> (\d+)( \[label="\d+"\])?;', line).group(1, 2))
    assert all(a in boxes and b in boxes for a, b in arrows)
    return boxes, arrows


def sources(text, label):
    boxes, arrows = parsed(text)
    return [boxes[a][:-1] for a, b in arrows if boxes[b][0] == label]


def test_whos_follows_an_array_through_its_life(launches, capsys):
    x = tj.sqrt(tj.arange(Float, 512))
    twin = Float(x)
    tj.set_label(root=x)
    found = row(tj.whos(as_string=True), "root")
    assert (found["Type"], found["Size"]) == ("float32", "512")
    assert (found["State"], found["Handles"], found["Memory"]) == ("sqrt", "2", "")
    assert not launches()
    tj.eval(x)
    del twin
    assert tj.whos() is None
    found = row(capsys.readouterr().out, "root")
    assert (found["State"], found["Handles"], found["Memory"]) == ("evaluated", "1", "2 KiB")
    assert found["Back end"] == tj.backend_v(x).name.lower()
    del x
    assert "root" not in tj.whos(True)


def test_whos_finds_what_only_a_pending_operation_or_a_derivative_keeps():
    x = Float(1, 2, 3)
    tj.enable_grad(x)
    factor = Float(4, 5, 6)
    tj.set_label(factor=factor)
    y = x * factor
    del factor
    assert row(tj.whos(True), "factor")["Handles"] == "0"
    tj.eval(y)
    assert row(tj.whos(True), "factor")["Memory"] == "12 B"
    tj.backward(y)
    tj.clear_grad(x)
    assert "factor" not in tj.whos(True)


def test_whos_finds_the_parts_of_other_arrays():
    vector, matrix = Array2f([1, 2], 3), xp.asarray([[1.0, 2.0], [3.0, 4.0]])
    tj.set_label(vector=vector, matrix=matrix)
    table = tj.whos(True)
    assert row(table, "vector_1")["State"] == "literal 3"
    assert row(table, "matrix")["Memory"] == "32 B"


def test_the_total_counts_shared_memory_once():
    code = """
        from tracejit.auto.ad import Float
        x = Float(np.zeros(256))
        y = Float(x)
        tj.enable_grad(y)
        z = tj.sin(x) + 1
        tj.whos()
    """
    assert run_python(code).endswith(": 1 KiB in arrays; pending operations: 2\n")


def test_units():
    sizes = [0, 1023, 1536, 2**20, 2**41]
    assert list(map(in_bytes, sizes)) == ["0 B", "1023 B", "1.5 KiB", "1 MiB", "2048 GiB"]


def test_whos_ad_follows_a_pass():
    x = Float(1, 2)
    tj.enable_grad(x)
    y = tj.sin(x)
    tj.set_label(angle=x, sine=y)
    angle, sine = (row(tj.whos_ad(True), label) for label in ("angle", "sine"))
    assert (angle["Operation"], angle["Gradient"], sine["Operation"]) == ("input", "", "sin")
    assert sine["Sources"] == angle["Number"] == str(x.index_ad)
    tj.backward(y)
    assert row(tj.whos_ad(True), "angle")["Gradient"] == "set"
    assert row(tj.whos_ad(True), "sine")["Operation"] == "sin, cleared"


def test_evaluation_removes_arrows_from_one_drawing_and_not_the_other():
    x = Float(1, 2)
    tj.enable_grad(x)
    y = 3 - x
    tj.set_label(left=x, difference=y)
    assert sources(tj.graphviz(True), "difference") == [["literal 3"], ["left", "evaluated"]]
    tj.eval(y)
    assert sources(tj.graphviz(True), "difference") == []
    assert sources(tj.graphviz_ad(True), "difference") == [["left", "input"]]


def test_a_long_chain_is_drawn():
    x = tj.arange(Float, 4)
    for _ in range(3000):
        x = tj.sqrt(x)
    assert tj.graphviz(True).count('"sqrt') >= 3000


def test_loops_can_be_inspected_from_inside_and_after():
    x, leaked = Float(1, 2), []
    tj.enable_grad(x)

    def body(i, y):
        leaked.append(inner := y * x)
        tj.set_label(inner=inner)
        assert row(tj.whos(True), "inner")["State"] == "mul"
        assert row(tj.whos_ad(True), "inner")["Operation"] == "mul"
        return i + 1, inner

    _, y = tj.while_loop((UInt(0, 0), Float(x)), lambda i, y: i < 2, body)
    tj.set_label(outer=y)
    for drawing in (tj.graphviz, tj.graphviz_ad):
        assert sources(drawing(True), "outer") == [["region"]]
    assert list(y) == [1, 8]


def test_a_frozen_function_may_inspect_while_it_is_recorded():
    @tj.freeze
    def double(x):
        parsed(tj.graphviz(True))
        tj.whos(True)
        return x * 2

    assert list(double(Float(1, 2))) == [2, 4] and list(double(Float(3, 4))) == [6, 8]
    assert double.n_recordings == 1


@pytest.mark.parametrize("drawing", ["graphviz", "graphviz_ad"])
def test_labels_stay_text(drawing):
    x = Float(1, 2)
    tj.enable_grad(x)
    tj.set_label(x, AWKWARD + "\n\0\ud800")
    text = getattr(tj, drawing)(as_string=True)
    assert [AWKWARD, "\\x00\\ud800"] in [lines[:2] for lines in parsed(text)[0].values()]
    assert row(tj.whos(True), AWKWARD + "\\n\\x00\\ud800")["Size"] == "2"
    if shutil.which("dot"):
        picture = ElementTree.fromstring(
            subprocess.check_output(["dot", "-Tsvg"], input=text.encode())
        )
        assert AWKWARD in picture.itertext()


def test_a_long_label_is_folded():
    x, label = Float(1, 2), "&folded" * 3000
    tj.set_label(x, label)
    (lines,) = [x for x in parsed(tj.graphviz(True))[0].values() if x[0].startswith("&folded")]
    assert "".join(lines[:-2]) == label and max(map(len, lines)) < 1000


def test_a_drawing_is_a_source():
    package, x = pytest.importorskip("graphviz"), Float(1, 2)
    tj.set_label(drawn=x)
    assert isinstance(tj.graphviz_ad(), package.Source) and '"drawn' in tj.graphviz().source


def test_without_the_package_there_is_still_the_text(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match=r"pip install graphviz.*as_string=True"):
        tj.graphviz()
    assert tj.graphviz(as_string=True).startswith("digraph {")
