"""Checks the invariants listed in `kernel`. A failure is a fault in the compiler."""

from __future__ import annotations

from tracejit.ir import kernel as k
from tracejit.ir import ops
from tracejit.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT32
from tracejit.ir.kernel import POINTER, UNIFORM, VARYING, Kernel, Target, Value
from tracejit.ir.printer import print_kernel

_ROW_LENGTHS = (2, 3, 4, 8, 16)
# The operands that each instruction may have, a letter for each. Lower case is uniform and upper
# case varying. p: pointer, i: index, m: mask, v: the first operand's element type, b: the unsigned
# type of that width, l: a uint32, r: rows.
_SIGNATURES = {
    k.SPLAT: ("v",),
    k.EXTRACT: ("Vl",),
    k.INSERT: ("Vlv",),
    k.SHUFFLE: ("VV",),
    k.PERMUTE: ("VI",),
    k.BALLOT: ("M",),
    k.MATCH: ("I",),
    k.FOLD_LANES: ("V",),
    k.CHOOSE: ("mpp",),
    k.RETYPE: ("p",),
    k.OFFSET: ("pi",),
    k.LOAD: ("pim", "piM"),
    k.STORE: ("pimv", "piMV"),
    k.STREAM: ("piV",),
    k.GATHER: ("pIM",),
    k.SCATTER: ("pIMV",),
    k.COMPRESS_STORE: ("piMV",),
    k.PREFETCH: ("pi",),
    k.LOAD_ROWS: ("pI",),
    k.COLUMN: ("r",),
    k.STORE_ROWS: tuple("pIM" + "V" * length for length in _ROW_LENGTHS),
    k.ADD_ROWS: ("pIMVV", "pIMVVV", "pIMVVVV"),
    k.LANE_ATOMIC: ("pIMV",),
    k.LANE_SWAP: ("pIMBB",),
    k.APPROXIMATE: ("v", "V", "vv", "VV"),
    k.BARRIER: ("",),
    k.WARP_BARRIER: ("",),
    k.ATOMIC: ("piv",),
    k.COMPARE_SWAP: ("pibb",),
    k.ACQUIRE: ("pi",),
    k.RELEASE: ("piv",),
    k.SLEEP: ("l",),
    k.POLL: ("i",),
    k.VARIABLE: ("v", "V"),
    k.READ: ("v", "V"),
    k.WRITE: ("vv", "VV"),
    k.IF: ("m",),
    k.LOOP: ("",),
    k.WHILE: ("m",),
    k.COMMENT: ("",),
}


class InvalidKernelError(Exception):
    pass


def verify(kernel: Kernel) -> None:
    """Raises `InvalidKernelError`, with a listing, if the kernel breaks an invariant."""
    for stage in kernel.stages:
        try:
            _verify_block(stage.body, set(), kernel.target, exits=0)
        except InvalidKernelError as error:
            raise InvalidKernelError(f"{error}, in\n{print_kernel(kernel)}") from None


def _verify_block(block: list[Value], visible: set[Value], target: Target, exits: int) -> None:
    if sum(value.op is k.WHILE for value in block) != exits:
        raise InvalidKernelError("a loop needs one `while`, and no other block may have any")
    for value in block:
        problem = _problem(value, visible, target)
        if problem:
            operands = ", ".join(f"{x.kind.value} {x.dtype}" for x in value.operands)
            raise InvalidKernelError(f"{value.op}({operands}) {problem}")
        for inner in value.blocks:
            _verify_block(inner, visible, target, exits=int(value.op is k.LOOP))
        visible.add(value)
    visible.difference_update(block)


def _problem(value: Value, visible: set[Value], target: Target) -> str | None:
    """What is wrong with an instruction, as the end of a sentence, or None."""
    if value in visible:
        return "is defined twice"
    if len(value.operands) != value.op.arity >= 0:
        return f"takes {value.op.arity} operands"
    for position, operand in enumerate(value.operands):
        if operand.op not in k.LEAVES and operand not in visible:
            return "uses a value that is out of scope"
        if _is_lacking(operand, target):
            return f"uses {operand.op}, which does not exist on {target.name}"
        if operand.op in k.STATEMENTS:
            return "uses a statement as a value"
        if (operand.op is k.VARIABLE) != (position == 0 and value.op in (k.READ, k.WRITE)):
            return "confuses a variable with a value"
    if value.op.reference is not None:
        return _elementwise_problem(value, target)
    if not any(_matches(value, signature) for signature in _SIGNATURES.get(value.op, ())):
        return "has operands of the wrong type"
    return f"does not exist on {target.name}" if _is_lacking(value, target) else None


def _is_lacking(value: Value, target: Target) -> bool:
    op, kind = value.op, (value.attribute, value.dtype)
    if op in (k.CPU_ONLY if target.gpu else k.GPU_ONLY):
        return True
    if op in (k.ATOMIC, k.LANE_ATOMIC):
        return value.attribute is not None and kind not in target.atomics
    if op in (k.STORE_ROWS, k.ADD_ROWS) and not target.gpu:
        return not value.operands[2].is_true or len(value.operands) > 3 + k.CPU_ROW
    if op is k.FOLD_LANES:
        return kind not in target.lane_folds
    has = {
        k.PERMUTE: target.permute,
        k.COMPRESS_STORE: target.compress,
        k.ADD_ROWS: target.adds_rows,
    }
    return not has.get(op, True)


def _matches(value: Value, signature: str) -> bool:
    if len(signature) != len(value.operands):
        return False
    if signature in ("", "r"):
        return all(operand.kind is k.ROWS for operand in value.operands)
    element = value.operands[0].dtype
    types = {
        "i": (INT32, INT64),
        "m": (BOOL,),
        "v": (element, FLOAT32) if value.op is k.ADD_ROWS and element is FLOAT64 else (element,),
        "b": (element.unsigned,),
        "l": (UINT32,),
    }
    for letter, operand in zip(signature, value.operands, strict=True):
        if letter == "p":
            if operand.kind is not POINTER or operand.dtype is BOOL:
                return False
        elif operand.kind is not (VARYING if letter.isupper() else UNIFORM) or (
            operand.dtype not in types[letter.lower()]
        ):
            return False
    return True


def _elementwise_problem(value: Value, target: Target) -> str | None:
    op, operands = value.op, value.operands
    source = operands[-1].dtype
    if not op.primitive:
        return "should have been expanded"
    if value.kind is POINTER or any(operand.kind is not value.kind for operand in operands):
        return "mixes uniform, varying and pointer values"
    expected = [BOOL, source, source] if op is ops.SELECT else [source] * len(operands)
    if [operand.dtype for operand in operands] != expected or source not in op.accepts:
        return "has operands of the wrong type"
    if op is ops.BITCAST:
        return None if source.size == value.dtype.size else "changes the width"
    if op is ops.CAST:
        types = {source, value.dtype}
        native = FLOAT16 not in types or (FLOAT32 in types and target.half_casts)
        return None if native else "should have been expanded"
    if source is FLOAT16 and op is not ops.SELECT:
        return "computes in float16"
    return None if value.dtype is (BOOL if op.compares else source) else "has the wrong result type"
