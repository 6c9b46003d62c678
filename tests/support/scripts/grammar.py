"""The statements of random scripts.

`{x}` is a variable of some kind, and `{x'}` another. `{X}` is a new one. A longer name is a rule.
Within one line of a rule, a name always stands for the same text. Marks in front of a line:

    !  It reads values, so it cannot be frozen.
    =  It needs exact values, and has no derivative.
    ~  It is inexact, and only for derivatives.
    .  It needs floats.

The kinds of `tracejit.numpy` are x for real arrays, z complex ones, i indices and m masks. The
typed ones are f for flat arrays, t tensors, v vectors, u indices, p a permutation and b masks. A c
is a Python number.
"""


def _words(text):
    return text.split()


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


RULES = {
    "op": _words("+ + - *"),
    "axis": _words("0 -1 1"),
    "small": _words("1 2 3"),
    "shift": _words("1 -1 2 5"),
    "mode": _words("'symbolic' 'symbolic' 'symbolic' !'evaluated'"),
    "combine": _words("Add Add Mul Min Max"),
    "slice": _words(": ::-1 1: :-1 ::2 1::2 -2::-3 :1 2:5 :0"),
    "item": _words("{slice} {slice} {slice} 0 -1 1 None"),
    "key": _words("{item},... {item},{item'},... ...,{item} {item},...,{item'}"),
    "fancy": _lines("""
        {i} % {x}.shape[0]
        ..., {i} % {x}.shape[-1]
        {i} % {x}.shape[0], {i'} % {x}.shape[1]
        {slice}, {i} % {x}.shape[1] - {x}.shape[1]
        {i}[:, None] % {x}.shape[0], {i'} % {x}.shape[1]
        [0, -1, 0],
    """),
    "view": _lines("""
        {x}
        {x}
        {x}[{key}]
        {x}[{key}]
        {x}.T
        xp.flip({x}, {axis})
        .{z}.real
        .{z}.imag[{key}]
    """),
    "array": _lines("""
        {view}
        {view}
        {view}
        ({view} {op} {view'})
        ({view} {op} {c})
        xp.where({m}, {view}, {view'})
        xp.maximum({view}, {view'})
        xp.abs({view})
        ~xp.sin({view})
        ~({view} / (2 + {x} * {x}))
        xp.sum({view}, {axis}, keepdims=True, dtype={x}.dtype)
        xp.max({view}, {axis}, keepdims=True)
        xp.cumsum({view}, {axis}, dtype={x}.dtype)
        xp.roll({view}, {shift}, {axis})
        xp.full_like({view}, {c})
        xp.broadcast_to({view}, {x}.shape)
        ({view} {op} {element})
        ({array} {op} {view})[{key}]
        ({array} {op} {view}).T
        =xp.astype(xp.astype({view}, 'int16').astype({narrow}) * 3, {x}.dtype)
    """),
    "narrow": _words("'int8' 'uint8' 'int16' 'float16' 'bool'"),
    "element": _lines("""
        xp.ravel({array})[{shift}, ...]
        xp.ravel({view})[{shift}, None]
        xp.sum({view}, dtype={x}.dtype)
    """),
    "complex": _lines("""
        .{z}
        .{z}[{key}]
        .{z}.T
        .xp.conj({z})
        .({view} + 1j * {view'})
        .({z} {op} {z'})
        .({z} {op} {view})
    """),
    "flat": _lines("""
        {f}
        {f}
        {f}
        {f}[{slice}]
        ({flat} {op} {f})
        ({f} {op} {c})
        ~tj.sin({f})
        tj.maximum({f}, {f'})
        tj.select({b}, {f}, {flat})
        tj.gather(Real, {f}, {u} % tj.width({f}), {active})
        tj.reverse({f})
        tj.reduce(tj.ReduceOp.{combine}, {f})
        tj.cumsum({f})
        Real({u} % 5)
        Real({view})
        ({flat} {op} {flat'})[{slice}]
        ({f} {op} ({flat} - {f'}[:1])[-1:])
        tj.gather(Real, {flat} + {f}, Index({small}))
        tj.gather(Real, {f} * {f'}, tj.arange(Index, tj.width({f})) // {small}, {active})
        {t}.array
        {v}.y
    """),
    "active": _words("True {b}"),
    # In a body, `a` is state, and `turn` counts.
    "lane": _lines("""
        a
        (a {op} {f})
        ({lane} + {c})
        ~tj.sin({lane})
        tj.minimum({lane}, {f})
        (a + tj.gather(Real, {f}, ({u} + turn) % tj.width({f})))
        (a - {v}.z)
        (a + tj.gather(Real, {f} - {f'}[:1], turn % tj.width({f})))
        (a - {f}[-1:])
        repeat(({u} + turn) % 3, a, lambda _, b: (_ + 1, b {op} {lane}), 'symbolic')
        repeat({u} % 3, {lane} + a, lambda _, b: (_ + 1, b.__isub__(a)), 'symbolic')
        tj.switch(turn % 2, [lambda b: (b {op} {lane},), lambda b: (a,)], a, mode='symbolic')[0]
        repeat(({u} + turn) % 3, a, lambda turn, a: (turn + 1, {lane}), 'symbolic')
        tj.if_stmt((a,), {b}, lambda a: ({lane},), lambda a: ({lane'},), mode='symbolic')[0]
    """),
    "body": ["lambda turn, a: (turn + 1, {lane})"],
    "arm": ["lambda turn, a: (turn, {lane})"],
    "effect": _lines("""
        tj.scatter_reduce(tj.ReduceOp.{combine}, own, {lane}, ({u} + turn) % tj.width(own))
        tj.scatter_add(own, {lane}, {u} % tj.width(own), {b})
    """),
    "padding": _words("'constant' 'edge' 'wrap' 'reflect'"),
    "subscripts": _words("'ij,ij->i' 'ij,j->ji' 'i,j->ij' 'ij,kj->ik' '...i,i->...i'"),
    "method": _words("'set' 'add' 'add' 'multiply' 'max'"),
    "writer": ["lambda turn, a: ({effect}, turn + 1, {lane})[1:]"],
    "any": _words("{x} {x} {f} {f} {t} {v} .{z}"),
}

NUMPY = _lines("""
    {X} = {x}[{key}]
    {X} = {x}[{key}]
    {X} = {view}
    {X} = {array} {op} {array'}
    {X} = {array} {op} {array'}
    {X} = {array}.copy()
    {X} = {view}.reshape(-1).copy()
    {X} = {view}.copy().reshape({x}.shape[::-1])
    {X} = xp.swapaxes({x}, 0, -1)
    {X} = xp.expand_dims({x}, {axis})
    {X} = xp.split({x}, [1], {axis})[1]
    {X} = xp.diagonal({array}).copy()
    {X} = {x}[{fancy}].copy()
    {X} = xp.take({x}, {i} % {x}.shape[{axis}], {axis})
    {X} = xp.take_along_axis({x}, {i} % {x}.shape[{axis}], {axis})
    {X} = xp.concatenate([{array}, {view}], {axis})
    {X} = xp.stack([{view}, {array}], {axis})
    {X} = xp.pad({array}, {small}, {padding})
    {X} = xp.tile({view}, {small})
    {X} = xp.repeat({view}, {small}, {axis})
    {X} = xp.tril({array}, {shift})
    {X} = xp.diff({array}, axis={axis})
    {X} = xp.sort({array}, {axis})
    {X} = xp.cumprod({view}, {axis}, dtype={x}.dtype)
    {X} = xp.prod({view}, {axis}, keepdims=True, dtype={x}.dtype)
    {X} = {array} - xp.sum({view}, dtype={x}.dtype)
    {X} = {array} @ {view}
    {X} = xp.einsum({subscripts}, {view}, {array}).copy()
    {X} = at({method}, {x}, np.s_[{fancy}], {array})
    {x} = at({method}, {x}, np.s_[{fancy}], {view})
    {x} = {x} {op} {array}
    {x} {op}= {array}
    {x} {op}= {array}
    {x}[{key}] = {array}
    {x}[{key}] = {array}
    {x}[{key}] = {c}
    {x}[{key}] {op}= {array}
    {x}[{key}] {op}= {x}[{key'}]
    {x}[{fancy}] = {array}.copy()
    {x}[{fancy}] {op}= {c}
    {x}[{m}] = {c}
    {x}[{m}] = {x'}[{m}]
    {x}.T[{key}] = {view}
    {x}.flat[{slice}] = {c}
    xp.add.at({x}, np.s_[{fancy}], xp.broadcast_to({view}, {x}[{fancy}].shape).copy())
    xp.subtract({view}, {array}, out={x})
    xp.add({view}, {c}, out={x}, where={m})
    xp.cumsum({view}, {axis}, out={x})
    xp.fill_diagonal({x}, {c})
    !{X} = {array}[{m}]
    ={M} = {array} > {view}
    {M} = {m}[{key}]
    {M} = ~{m} | {m'}
    {m}[{key}] = {m'}[{key'}].copy()
    ={I} = xp.argmax({array}, {axis}, keepdims=True)
    ={I} = xp.argsort({array}, {axis}, stable=True)
    ={I} = xp.searchsorted(xp.sort({view}), {array})
    !{I} = xp.flatnonzero({m})
    {I} = {i}[{key}]
    {i} += {i'}[{key}]
    .{Z} = {complex}
    .{Z} = {complex} * {complex'}
    .{Z} = xp.sum({complex}, {axis}, keepdims=True)
    .{Z} = at('multiply', {z}, {i} % {z}.shape[0], {complex})
    .{z} {op}= {complex}
    .{z}[{key}] = {complex}.copy()
    .{z}[{i} % {z}.shape[0]] = {complex}.copy()
    .{z}.imag[{key}] = {array}.copy()
    .{X} = {z}.real
    .{X} = ({complex} * {complex'}).imag
    {X} = as_numpy({flat})
    {X} = as_numpy({t})
    {X} = as_numpy({v})
""")

TYPED = _lines("""
    {F} = {flat}
    {F} = {flat} {op} {flat'}
    {F} = {flat} {op} {flat'}
    {F} = tj.copy({f})
    {F} = tj.zeros(Real, tj.width({f}))
    {F} = tj.gather(Vector, {f}, {u} % (tj.width({f}) // 3), {active}).z
    {F} = tj.prefix_sum({flat})
    {F} = tj.block_sum({flat}, {small})
    {F} = tj.tile({flat}, 2)
    {F} = tj.repeat({flat}, 3)
    {F} = tj.concat([{flat}, {f}])
    {f} = {f} {op} {flat}
    {f} {op}= {flat}
    {f} {op}= {flat}
    {f}[{b}] = {flat}
    {f}[{slice}] = {flat}
    {f}[{slice}] {op}= {c}
    tj.scatter({f}, {flat}, {p}, {active})
    tj.scatter_add({f}, {flat}, {u} % tj.width({f}), {active})
    tj.scatter_reduce(tj.ReduceOp.{combine}, {f}, {flat}, {u} % tj.width({f}), {active})
    {U} = tj.arange(Index, tj.width({f})) + {small}
    {U} = Index({i})
    !{U} = tj.compress({b})
    {u} += {u'}
    tj.scatter_add({u}, {u'}, {u''} % tj.width({u}))
    ={B} = {flat} < {f}
    {B} = ({u} % 3 == 0) | {b}
    {B} = Mask({m})
    {T} = Tensor({array})
    {T} = {t}[{key}]
    {T} = {t}.T
    {T} = {t} {op} {t'}[{key}]
    {T} = {t} {op} {f}
    {T} = tj.reduce(tj.ReduceOp.{combine}, {t}, {axis})
    {T} = tj.cumsum({t}, {axis})
    {T} = tj.concat([{t}, {t'}], {axis})
    {t} {op}= {t'}[{key}]
    {t}[{key}] = {t'}[{key'}]
    {t}[{key}] {op}= {c}
    {t}[{u} % {t}.shape[0]] = {t'}
    tj.scatter_add({t}.array, {flat}, {u} % tj.width({t}.array))
    {V} = {v}.zyx
    {V} = {v} {op} {flat}
    {V} = tj.gather(Vector, {v}, {u} % tj.width({v}.x), {active})
    {F} = tj.dot({v}, {v'})
    {F} = tj.ravel({v})
    {v} {op}= {v'}.zyx
    {v} {op}= {v}.x
    {v}.x = {flat}
    {v}[{b}] = {v'}
    tj.scatter_add({f}, {v}, {u} % (tj.width({f}) // 3), {active})
    tj.scatter_add({v}, {v'}, {u} % tj.width({v}.x))
""")

CONTROL = _lines("""
    {F} = repeat({u} % 4, {flat}, {body}, {mode})
    {F} = repeat({u} % 4, {flat}, {body}, {mode})
    {F} = tj.switch({u} % 2, [{arm}, {arm'}], {u}, {flat}, mode={mode})[1] + Real({u} & 0)
    {F} = tj.if_stmt(({u}, {flat}), {b}, {arm}, {arm'}, mode={mode})[1] + Real({b} & False)
    own = tj.copy({f}); {F} = repeat({u} % 4, {f'}, {writer}, {mode}); {F'} = own
""")

EVALUATION = _lines("""
    tj.eval({any})
    tj.eval({any}, {any'})
    tj.eval()
    tj.schedule({any})
    tj.make_opaque({f})
    !=seen.append(np.array({any}))
    !~seen.append(np.array(tj.detach({any})))
    !=seen.append(borrow({x}))
    {x} = {x'}
    {f} = {f'}
""")
