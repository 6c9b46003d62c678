"""The types of `tracejit.cuda.ad` or `tracejit.llvm.ad`, as `tracejit.auto` has chosen."""

from typing import TYPE_CHECKING

from tracejit import llvm
from tracejit.auto.choice import look_up

if TYPE_CHECKING:
    from tracejit.llvm.ad import *  # noqa: F403

__all__ = llvm.ad.__all__


def __getattr__(name: str) -> object:
    return look_up(__name__, __all__, name)


def __dir__() -> list[str]:
    return __all__
