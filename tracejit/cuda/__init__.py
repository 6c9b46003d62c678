"""Array types that run on an NVIDIA GPU."""

from tracejit._ops.flat.base import require_integer
from tracejit._typed.catalogue import populate
from tracejit.cuda import ad as ad
from tracejit.runtime.cuda import CUDA


def set_device(index: int, /) -> None:
    """Chooses the GPU for this process, before any array is on one. The default is 0."""
    CUDA.choose(require_integer("set_device", "the index", index))


populate(__name__, CUDA, "ad", "set_device")
