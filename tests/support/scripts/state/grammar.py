"""The ways to hold a value, to reach it and to change it.

A holder is made of two values, `{a}` and `{b}`. Where `{h}` is the holder, one of them has the
number `{n}` and the name `{s}`, which is `{k}` without quotes. `{v}` is a new value.

Which object a place holds cannot differ from lane to lane, so each place has one of these roles:

    own     An array that is in no other place. It is changed in place, replaced and swapped.
    shared  An array that may be in several. Masked code only changes it in place.
    value   An array or a number that may be in several. It is only ever replaced.
    flag    A bool or a mask.
    number  A Python number, which masked code may only read.
    python  One of `PYTHON`, likewise.
"""

from typing import NamedTuple


def _options(text):
    return [x.strip() for line in text.splitlines() for x in line.split(" | ") if x.strip()]


class Kind(NamedTuple):
    make: str
    targets: list  # These can be read and assigned to.
    reads: list
    writes: list
    copies: list  # If it is immutable: the same with a new value.
    each: list  # These iterate over both values.
    patterns: list  # These match, and bind `{a}` and `{b}`.
    swaps: list
    roles: list  # If there are any, it holds only those.


def _kind(make, **options):
    return Kind(make, *[_options(options.get(name, "")) for name in Kind._fields[1:]])


_BY_NUMBER = "item({h}, {n}) | operator.itemgetter({n})({h}) | [*{h}][{n}]"
_BY_NAME = "getattr({h}, {s}) | operator.attrgetter({s})({h})"
_SEQUENCE = {
    "reads": _BY_NUMBER + " | matched({h}, {n}) | next(itertools.islice({h}, {n}, None))",
    "each": "{h} | reversed({h}) | iter({h})",
    "patterns": "[{a}, {b}]",
}
_LIST = _SEQUENCE | {
    "targets": "{h}[{n}] | {h}[{n} - 2]",
    "writes": "put({h}, {n}, {v}) | functools.partial({h}.__setitem__, {n})({v})",
    "swaps": "{h}.reverse() | {h}.append({h}.pop()) | {h}.insert(0, {h}.pop())",
}
_DICT = {
    "targets": "{h}[{s}]",
    "reads": "{h}.get({s}) | item({h}, {s}) | matched({h}, {n}) | dict({h})[{s}]",
    "writes": "{h}.update({k}={v}) | put({h}, {s}, {v}) | operator.setitem({h}, {s}, {v})",
    "each": "{h}.values()",
    "patterns": "{{'a': {a}, 'b': {b}}}",
}
_ATTRIBUTES = {
    "targets": "{h}.{k}",
    "reads": _BY_NAME + " | matched({h}, {n})",
    "writes": "setattr({h}, {s}, {v})",
    "patterns": "object(a={a}, b={b})",
}
_OBJECT = _ATTRIBUTES | {
    "targets": "{h}.{k} | {h}.{k} | {h}.{k} | vars({h})[{s}] | {h}.__dict__[{s}]",
    "each": "vars({h}).values()",
}
_METHODS = _OBJECT | {
    "targets": "{h}.{k} | {h}.its_{k}",
    "reads": "{h}.get_{k}() | Plain.get_{k}({h}) | getattr({h}, 'get_' + {s})()",
    "writes": "{h}.set_{k}({v}) | operator.methodcaller('set_' + {s}, {v})({h})",
    "patterns": "Plain({a}, {b})",
}
_MEMBERS = {
    "targets": "find({h}, {n}).value | sorted({h}, key=lambda m: m.tag)[{n}].value",
    "each": "[m.value for m in {h}]",
}

HOLDERS = [
    _kind("[{a}, {b}]", **_LIST),
    _kind("[{a}, {b}]", **_LIST),
    _kind("Stack([{a}, {b}])", **_LIST),
    _kind("collections.deque([{a}, {b}])", **_LIST | {"swaps": "{h}.rotate() | {h}.reverse()"}),
    _kind("[*range(150), {a}, {b}, *range(70)]", targets="{h}[150 + {n}]", each="{h}[150:152]"),
    _kind(
        "[Tagged(0, m) for m in [*range(70), {a}, {b}]]",
        targets="{h}[70 + {n}].value | {h}[{n} - 2].value",
    ),
    _kind("dict(enumerate([*range(90), {a}, {b}]))", targets="{h}[90 + {n}]"),
    _kind("{{'a': {a}, 'b': {b}}}", **_DICT),
    _kind("{{'a': {a}, 'b': {b}}}", **_DICT),
    _kind("Table(a={a}, b={b})", **_DICT | {"reads": "{h}.fetch({s})"}),
    _kind("collections.OrderedDict(a={a}, b={b})", **_DICT),
    _kind("collections.defaultdict(int, a={a}, b={b})", **_DICT),
    _kind("collections.UserDict(a={a}, b={b})", **_DICT),
    _kind("collections.ChainMap(dict(a={a}, b={b}), dict(a=0))", **_DICT),
    _kind("{{Tagged(0, {a}), Tagged(1, {b})}}", **_MEMBERS),
    _kind("frozenset([Tagged(0, {a}), Tagged(1, {b})])", **_MEMBERS),
    _kind("dict.fromkeys([Tagged(0, {a}), Tagged(1, {b})])", **_MEMBERS),
    _kind("({a}, {b})", **_SEQUENCE, copies="(*{h}[:{n}], {v}, *{h}[{n} + 1:])"),
    _kind("Pair({a}, {b})", **_SEQUENCE | {"reads": "{h}.{k}"}, copies="{h}._replace({k}={v})"),
    _kind("Sealed({a}, {b})", reads="{h}.{k}", copies="dataclasses.replace({h}, {k}={v})"),
    _kind("Record({a}, {b})", **_OBJECT),
    _kind("Record({a}, {b})", **_ATTRIBUTES),
    _kind("types.SimpleNamespace(a={a}, b={b})", **_OBJECT),
    _kind("Plain({a}, {b})", **_OBJECT),
    _kind("Plain({a}, {b})", **_METHODS),
    _kind("Child({a}, {b})", **_METHODS | {"reads": "{h}({n}) | {h}.get_{k}()", "each": "{h}"}),
    _kind("Described({a}, {b})", **_METHODS),
    _kind("Slots({a}, {b})", **_ATTRIBUTES),
    _kind("Proxy({a}, {b})", **_ATTRIBUTES),
    _kind("Row({a}, {b})", targets="{h}[{n}]", reads=_BY_NUMBER, each="{h}"),
    _kind("new_class({a}, {b})", **_ATTRIBUTES | {"writes": "{h}.put({s}, {v})"}),
    _kind("new_class({a}, {b})()", targets="type({h}).{k} | {h}.__class__.{k}", reads="{h}.{k}"),
    _kind("new_function({a}, {b})", **_OBJECT),
    _kind("new_module({a}, {b})", **_ATTRIBUTES),
    _kind("closure({a}, {b})", reads="{h}[0]({n})", writes="{h}[1]({n}, {v})"),
    _kind("closure({a}, {b})", reads="{h}[0]({n})", writes="{h}[1]({n}, {v})"),
    _kind("functools.partial(choose, a={a}, b={b})", targets="{h}.keywords[{s}]", reads="{h}({n})"),
    _kind("Plain({a}, {b}).get_a", targets="{h}.__self__.{k}"),
    _kind("Vector({a}, {b})", targets="{h}[{n}] | {h}.{xy}", each="{h}", roles="own"),
    _kind("Vector({a}, {b})", targets="{h}.{xy}", reads=_BY_NUMBER, roles="own"),
    _kind("np.array([{a}, {b}])", reads="int({h}[{n}])", writes="{h}[{n}] = {v}", roles="number"),
    _kind("array.array('q', [{a}, {b}])", targets="{h}[{n}]", roles="number"),
]


class Python(NamedTuple):
    """Something with Python state of its own. A read gives a number, or an array."""

    make: str
    reads: list
    changes: list = ()  # Without any, it is a read that changes it.


PYTHON = [
    Python("iter(range(10**6))", ["next({h})"]),
    Python("itertools.count(3)", ["next({h})"]),
    Python("itertools.cycle([4, 1, 2])", ["next({h})"]),
    Python("counting(2)", ["next({h})", "{h}.send(None)"]),
    Python("map(abs, itertools.count(-3)).__next__", ["{h}()"]),
    Python("(Int(m % 5) for m in itertools.count())", ["next({h})"]),
    Python("random.Random(7)", ["{h}.randrange(9)", "int({h}.random() * 9)"]),
    Python("np.random.default_rng(7)", ["int({h}.integers(9))"]),
    Python("np.random.RandomState(7)", ["int({h}.randint(9))"]),
    Python("[1, 2]", ["len({h})", "sum({h})", "{h}[-1]"], ["{h}.append(len({h}))"]),
    Python("[x + 1]", ["len({h})", "{h}[-1]"], ["{h}.append({h}[-1] + {v})"]),
    Python("{1, 2}", ["len({h})", "max({h})"], ["{h}.add(len({h}) + 1)"]),
    Python("{0: 1}", ["len({h})", "{h}.get(2, 7)"], ["{h}[len({h})] = 3"]),
    Python("collections.deque([1, 5, 2])", ["{h}[0]"], ["{h}.rotate()"]),
    Python("collections.Counter()", ["{h}['a']"], ["{h}['a'] += 1", "{h}.update('a')"]),
    Python("bytearray(2)", ["{h}[1]"], ["{h}[1] ^= 5"]),
    Python("['a']", ["len({h}[0])"], ["{h}[0] += 'b'"]),
    Python("np.arange(3)", ["int({h}.sum())"], ["{h}[1:] += 1", "np.add({h}, 1, out={h})"]),
]

IN_PLACE = _options("""
    bump({h}, {v}) | operator.ixor({h}, {v}) | {h}.__isub__({v}) | {h}[{mask}] = {v}
    functools.partial(bump, {h})({v})
""")
CACHED = _options("lazy.cached | lazy.once() | lazy.look_up(2) | lazy.look_up(3) | constant(4)")
