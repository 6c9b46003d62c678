"""Images: resampling, convolution and colour spaces. Start at `resampling.py`.

`filters` works out weights on the host, and `passes` applies them along one axis. Everything is
ordinary array code, so it needs no derivatives of its own.
"""
