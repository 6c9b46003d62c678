"""Sums a function over the workers of a Dask cluster, and differentiates that sum.

`caller` submits the tasks, `worker` runs them, and `parcels` is what goes between the two.
`shipping` keeps the workers' copy of the function up to date.
"""

from tracejit.distributed.caller import sharded

__all__ = ["sharded"]
