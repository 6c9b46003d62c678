"""Small neural networks that run inside the kernel that uses them.

Start at `modules.py`. The layers are in `layers.py` and `encodings.py`, and their weights and
products in `views.py`.
"""

from tracejit._typed.nested.cooperative import CoopVec
from tracejit.hashgrid import HashGridEncoding, PermutoEncoding
from tracejit.nn.encodings import HashEncodingLayer, SinEncode, TriEncode
from tracejit.nn.layers import Cast, Exp, Exp2, LeakyReLU, Linear, ReLU, ScaleAdd, Tanh
from tracejit.nn.modules import Module, Sequential
from tracejit.nn.views import MatrixView, cast, matvec, pack, unpack, view

__all__ = [
    "Cast", "CoopVec", "Exp", "Exp2", "HashEncodingLayer", "HashGridEncoding", "LeakyReLU",
    "Linear", "MatrixView", "Module", "PermutoEncoding", "ReLU", "ScaleAdd", "Sequential",
    "SinEncode", "Tanh", "TriEncode", "cast", "matvec", "pack", "unpack", "view",
]  # fmt: skip

for _name in __all__:  # Pickles name a class by its module, and must outlive our private ones.
    if globals()[_name].__module__.startswith(__name__):
        globals()[_name].__module__ = __name__
