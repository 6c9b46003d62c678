"""One lane in plain Python. It shares no code with the product, and compiles nothing."""

import operator
from types import SimpleNamespace


class Int:
    """A 32-bit integer that can be changed in place. A comparison gives a bool."""

    def __init__(self, value):
        self.value = (int(value) + 2**31) % 2**32 - 2**31

    def __int__(self):
        return self.value

    def __setitem__(self, mask, new):
        if mask:
            self.__init__(new)

    def __lt__(self, other):
        return self.value < int(other)

    def __gt__(self, other):
        return self.value > int(other)


def _define(name, function):
    def in_place(self, other):
        self.__init__(function(self.value, int(other)))
        return self

    setattr(Int, f"__{name}__", lambda self, other: Int(function(self.value, int(other))))
    setattr(Int, f"__r{name}__", lambda self, other: Int(function(int(other), self.value)))
    setattr(Int, f"__i{name}__", in_place)


for _name in ("add", "sub", "mul", "xor", "and"):
    _define(_name, getattr(operator, f"__{_name}__"))


class Vector:
    def __init__(self, *parts):
        self.parts = [Int(x) for x in parts]

    def __getitem__(self, number):
        return self.parts[number]

    def __setitem__(self, number, new):
        if new is not self.parts[number]:
            self.parts[number] = Int(new)

    def __iadd__(self, other):
        other = Int(other)
        for part in self.parts:
            part += other
        return self

    x, y = (
        property(lambda self, n=n: self[n], lambda self, new, n=n: self.__setitem__(n, new))
        for n in range(2)
    )


def while_loop(state, cond, body, mode):
    while cond(*state):
        state = body(*state)
    return state


def names():
    """What a script finds in its globals, beside `things`."""
    functions = SimpleNamespace(
        freeze=lambda function: function,
        syntax=lambda function: function,
        hint=lambda condition, mode: condition,
        eval=lambda *arrays: None,
        select=lambda mask, a, b: Int(a if mask else b),
        scatter_add=lambda target, value, index: target.__iadd__(value),
        while_loop=while_loop,
        if_stmt=lambda args, cond, true_fn, false_fn, mode: (true_fn if cond else false_fn)(*args),
        switch=lambda index, targets, *args, mode: targets[int(index)](*args),
        Instances=lambda objects, index: objects[int(index)],
        dispatch=lambda instance, target, *args, mode: target(instance, *args),
    )
    return {
        "tj": functions,
        "Int": Int,
        "Index": Int,
        "Vector": Vector,
        "in_threads": lambda function, arguments: [function(x) for x in arguments],
    }
