"""The options of a texture. They are apart from it so that `import tracejit` loads no more."""

from enum import Enum


class FilterMode(Enum):
    """How `eval` reads between the centres of texels."""

    Nearest = 0
    Linear = 1


class WrapMode(Enum):
    """How a texture goes on beyond [0, 1]."""

    Repeat = 0
    Clamp = 1
    Mirror = 2


# Pickles name a class by its module. Those of version 1 may also name this one, so it stays.
FilterMode.__module__ = WrapMode.__module__ = "tracejit"
