"""Writes docs/numpy-names.md: which of NumPy's names are ours, and which run in NumPy."""

import textwrap
from pathlib import Path
from types import ModuleType

import numpy as np

import tracejit.numpy as xp
from tracejit.numpy.spelling import runs_in_numpy

HEADINGS = {
    "Ours": "These are traced, fuse, run on either device and have derivatives, as far as that has "
    "a meaning. [A few](numpy.md#what-it-costs) call a library.",
    "Run in NumPy": "These evaluate their arguments, and [hand them to NumPy](numpy.md#functions).",
    "NumPy's own": "These types, classes, constants and modules are the same objects as NumPy's.",
}
WRAPPED = ("c_", "emath", "lib", "r_", "random", "vectorize")


def heading_of(name: str, ours: ModuleType, theirs: ModuleType) -> str:
    value = getattr(theirs, name, None)
    if name in WRAPPED or (name not in vars(ours) and runs_in_numpy(value)):
        return "Run in NumPy"
    is_same = getattr(ours, name) is value or isinstance(value, float)
    return "NumPy's own" if is_same or name not in OWN[ours] else "Ours"


MODULES = {"": (xp, np), "linalg.": (xp.linalg, np.linalg), "fft.": (xp.fft, np.fft)}
OWN = {
    ours: {name for name in ours.__all__ if name in vars(ours) and name not in ("dtypes", "typing")}
    for ours, _ in MODULES.values()
}


def page() -> str:
    names: dict[str, list[str]] = {heading: [] for heading in HEADINGS}
    for prefix, (ours, theirs) in MODULES.items():
        for name in sorted(ours.__all__):
            if not name.startswith("_"):
                names[heading_of(name, ours, theirs)].append(f"`{prefix}{name}`")
    version = ".".join(np.__version__.split(".")[:2])
    parts = [f"# NumPy's names\n\n`python tools/numpy_names.py` wrote this, for NumPy {version}."]
    for heading, text in HEADINGS.items():
        parts += [
            f"## {heading}",
            *[textwrap.fill(x, 100) for x in (text, " ".join(names[heading]))],
        ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/numpy-names.md").write_text(
        page(), encoding="utf-8", newline="\n"
    )
