"""Optimisers: mappings from names to parameters, whose `step` follows the gradients.

Start at `optimizer.py`. The update rules are in `rules.py`, and what is kept for each parameter
is in `parameter.py`.
"""

from tracejit.opt.optimizer import Optimizer
from tracejit.opt.rules import SGD, Adam, AdamW, Muon, RMSProp
from tracejit.opt.scaler import GradScaler

__all__ = ["Adam", "AdamW", "GradScaler", "Muon", "Optimizer", "RMSProp", "SGD"]

for _name in __all__:  # Pickles name a class by its module, and must outlive our private ones.
    globals()[_name].__module__ = __name__
