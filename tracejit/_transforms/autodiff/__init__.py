"""Derivatives: the rules, the two passes, and the functions that users call.

Tracing leaves a tape of entries (`_ops/flat/tracking.py`). A pass walks it and runs each entry's
rule, which is ordinary array code: so a derivative fuses like anything else, and with tracking left
on it can be differentiated again. In reading order:

- `passes` has the forward and the reverse pass, `accumulator` adds up cotangents, and `caching`
  makes one node of a reverse pass that has come up before.
- `rules` has the table of rules. `elementwise`, `folds`, `indexing`, `matvec`, `calls` and
  `regions` fill it. A loop's rule traces its body again (`replay`), and in reverse mode goes back
  through its iterations (`checkpoints`).
- `traversal` has `backward` and `forward`, which store gradients in the tape; `state` turns
  tracking on and off; `custom` has `CustomOp`.
"""
