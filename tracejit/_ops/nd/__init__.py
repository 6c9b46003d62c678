"""Arrays of any rank, for `tracejit.numpy` and the tensor types. Neither's rules are here.

Start at `strided`. Everything in this package works on real elements of one type, and takes axes
that have been checked already. Only `axes` and `views` take them as users name them.
"""
