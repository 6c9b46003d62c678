"""What a script finds in its globals, apart from the arrays. Most holders have an `a` and a `b`."""

import collections
import dataclasses
import functools
import types


class Plain:
    __match_args__ = ("a", "b")

    def __init__(self, a, b):
        self.a, self.b = a, b

    def get_a(self):
        return self.a

    def get_b(self):
        return self.b

    def set_a(self, value):
        self.a = value

    def set_b(self, value):
        self.b = value

    its_a, its_b = property(get_a, set_a), property(get_b, set_b)


class Child(Plain):
    def get_a(self):
        return super().get_a()

    def __call__(self, number):
        return self.b if number else self.a

    def __iter__(self):
        yield self.a
        yield self.b


class Slots:
    __slots__ = __match_args__ = ("a", "b")

    def __init__(self, a, b):
        self.a, self.b = a, b


class Proxy:
    def __init__(self, a, b):
        object.__setattr__(self, "_values", {"a": a, "b": b})

    def __getattr__(self, name):
        if name not in ("a", "b"):
            raise AttributeError(name)
        return self._values[name]

    def __setattr__(self, name, value):
        self._values[name] = value


class Row:
    def __init__(self, *values):
        self.__values = list(values)

    def __getitem__(self, number):
        return self.__values[number]

    def __setitem__(self, number, value):
        self.__values[number] = value


class Field:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, instance, owner):
        return self if instance is None else instance.__dict__[self.name]

    def __set__(self, instance, value):
        instance.__dict__[self.name] = value


class Described(Plain):
    a, b = Field(), Field()


class Table(dict):
    def fetch(self, key):
        return self[key]


class Stack(list):
    pass


@dataclasses.dataclass
class Record:
    a: object
    b: object


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    a: object
    b: object


Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(eq=False)
class Tagged:
    tag: int
    value: object


class Lazy:
    """Three caches of `make(5)`."""

    def __init__(self, make):
        self.make, self.kept, self.known = make, None, {}

    @functools.cached_property
    def cached(self):
        return self.make(5)

    def once(self):
        if self.kept is None:
            self.kept = self.make(5)
        return self.kept

    def look_up(self, key):
        if key not in self.known:
            self.known[key] = self.make(key)
        return self.known[key]


def closure(a, b):
    def get(number):
        return b if number else a

    def put(number, value):
        nonlocal a, b
        if number:
            b = value
        else:
            a = value

    return get, put


def new_class(a, b):
    class Shared:
        @classmethod
        def put(cls, name, value):
            setattr(cls, name, value)

    Shared.a, Shared.b = a, b
    return Shared


def new_function(a, b):
    def function():
        pass

    function.a, function.b = a, b
    return function


def new_module(a, b):
    module = types.ModuleType("settings")
    module.a, module.b = a, b
    return module


def choose(number, a, b):
    return b if number else a


def item(holder, key):
    return holder[key]


def put(holder, key, value):
    holder[key] = value


def find(members, tag):
    return next(x for x in members if x.tag == tag)


def matched(holder, number):
    match holder:
        case [a, b] | {"a": a, "b": b} | Plain(a, b) | Slots(a, b) | object(a=a, b=b):
            return b if number else a


def bump(array, amount):
    array += amount


def counting(number):
    while True:
        number += 1
        yield number % 7
