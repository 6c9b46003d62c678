"""The types of `tracejit.cuda` if there is a GPU to use, and otherwise those of `tracejit.llvm`.

They are the very same classes. `tracejit.set_backend` overrides the choice.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tracejit import llvm
from tracejit.auto.choice import look_up

if TYPE_CHECKING:
    from tracejit.llvm import *  # noqa: F403

__all__ = llvm.__all__
ad = import_module(f"{__name__}.ad")  # `from . import ad` would ask `__getattr__`, and choose.


def __getattr__(name: str) -> object:
    return look_up(__name__, __all__, name)


def __dir__() -> list[str]:
    return __all__
