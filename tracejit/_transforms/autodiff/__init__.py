"""Derivatives: the rules, the two passes, and the functions that users call.

Tracing leaves a graph of entries (`flat.tracking`). A pass walks it and runs each entry's rule,
which is ordinary array code: so a derivative fuses like anything else, and with tracking left on it
can be differentiated again. Start at `passes.py`.
"""
