"""Sums a function over the workers of a Dask cluster, and differentiates that sum.

`caller` sends the function and submits the tasks, `worker` runs them, and `parcels` is what goes
between the two.
"""

from tracejit.distributed.caller import sharded

__all__ = ["sharded"]
