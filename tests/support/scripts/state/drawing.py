"""Writes a script: some state, some functions that use it, and a loop that calls them.

Names that start with g are globals, and those with n are variables of some function. Every function
has an `x` with a value for each lane. `total` is only ever added to, so threads may share it.
"""

import random
import re
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tests.support.scripts.state import grammar

ONCE = "  # Cannot differ by lane."
ROLES = (
    ["own"] * 5 + ["shared"] * 3 + ["value"] * 3 + ["flag", "flag", "number", "number", "python"]
)
ARRAYS = ("own", "shared")
VARIABLE = re.compile(r"\b[gn]\d+\b")


def _indent(line):
    return len(line) - len(line.lstrip())


@dataclass
class Script:
    lines: list  # One may hold several lines of text, which only make sense together.

    @property
    def may_be_refused(self):
        return any(ONCE in line for line in self.lines)

    def end_of(self, number):
        """Of the block that this line starts."""
        later = range(number + 1, len(self.lines))
        depth = _indent(self.lines[number])
        return next((n for n in later if _indent(self.lines[n]) <= depth), len(self.lines))

    def without(self, number):
        if self.lines[number].lstrip().startswith("return"):
            return Script([])  # That would fail for another reason.
        return Script(self.lines[:number] + self.lines[self.end_of(number) :])

    def __str__(self):
        """With the declarations that each function needs, and no empty block."""
        text = []
        for number, line in enumerate(self.lines):
            block, last = self.lines[number + 1 : self.end_of(number)], line.split("\n")[-1]
            inner = " " * (_indent(last) + 4)
            text.append(line)
            if last.lstrip().startswith("def "):
                used = set(VARIABLE.findall("\n".join(block))) - set(VARIABLE.findall(last))
                outer = set(VARIABLE.findall("\n".join(self.lines[:number])))
                for word, names in (("global", used), ("nonlocal", used & outer)):
                    if names := sorted(x for x in names if x[0] == word[0]):
                        text.append(f"{inner}{word} {', '.join(names)}")
            if last.endswith(":") and not block:
                text.append(inner + "pass")
        return "\n".join([*text, ""])


@dataclass(eq=False)
class Place:
    """A variable, or one half of a holder. It has a `role`, or else a holder of this `kind`."""

    parent: "Place | None"
    key: str | int
    role: str | None = None
    kind: grammar.Kind | grammar.Python | None = None
    halves: list = field(default_factory=list)
    is_fixed: bool = False  # A variable that always has the same holder, so it can be an argument.

    def all(self):
        return [self, *[x for half in self.halves for x in half.all()]]

    @property
    def twins(self):
        """The role of both halves, if one can stand for the other."""
        roles = {x.role for x in self.halves}
        return roles.pop() if len(roles) == 1 and roles != {"python"} else None


@dataclass(frozen=True)
class Context:
    readable: tuple = ()
    writable: tuple = ()
    mode: str | None = None  # That of the innermost masked code, which may be a caller's.
    is_syntax: bool = False
    is_frozen: bool = False
    is_threaded: bool = False  # Only the function's own variables may change.
    jumps: tuple = ()
    nesting: int = 0


class Extra(NamedTuple):
    parameter: str = ""
    argument: str = ""
    places: tuple = ()


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.lines, self.depth, self.count = [], 0, 0
        self.context, self.functions = Context(), []
        self.is_daring = self.chance(0.2)  # Masked code may do what cannot differ by lane.
        self.modes = self.pick([["symbolic"], ["symbolic"], ["symbolic", "evaluated"]])
        self.has_threads = self.chance(0.2)
        self.holders = self.random.sample(grammar.HOLDERS, 4)
        if any(x.make == "new_class({a}, {b})()" for x in self.holders):  # It would bind one.
            self.holders = [x for x in self.holders if not x.make.startswith("new_function")]

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def line(self, text):
        self.lines.append("\n".join("    " * self.depth + x for x in text.split("\n")))

    @contextmanager
    def inside(self, header, levels=1, **changes):
        self.line(header)
        before, self.context = self.context, replace(self.context, **changes)
        self.depth += levels
        yield
        self.context, self.depth = before, self.depth - levels

    # Places

    def add(self, places):
        old = self.context
        self.context = replace(
            old, readable=(*old.readable, *places), writable=(*old.writable, *places)
        )

    def places(self, *roles, writable=True):
        pool = self.context.writable if writable else self.context.readable
        return [x for x in pool if x.role in roles]

    def fill(self, place, depth, role=None):
        """Decides what a new place holds, and returns the code that makes it."""
        if role is None and self.chance((0.85, 0.35, 0.2, 0)[depth]):
            place.kind = kind = self.pick(self.holders)
            role = self.pick(kind.roles or [None, None, self.pick(ROLES)])
            place.halves = [Place(place, n) for n in range(2)]
            a, b = (self.fill(half, depth + 1, role) for half in place.halves)
            return kind.make.format(a=a, b=b)
        place.role = role = role or self.pick(ROLES)
        number = str(self.random.randrange(9))
        if role == "python":
            place.kind = self.pick(grammar.PYTHON)
            return place.kind.make
        if role in ("flag", "number"):
            return self.pick(["False", "True"]) if role == "flag" else number
        may_share = role == "shared" and not self.context.nesting
        others = self.places(role) if may_share or role == "value" else []
        if others and self.chance(0.6):
            return self.read(self.pick(others))
        if may_share and self.chance(0.6):
            return "common"
        return self.pick([f"Int({number})", f"x + {number}", *[number] * 2 * (role == "value")])

    def declare(self, prefix, role=None):
        place = Place(None, self.name(prefix))
        self.line(f"{place.key} = {self.fill(place, 0, role)}")
        place.is_fixed = bool(place.halves) and not place.kind.copies and self.chance(0.5)
        self.add(place.all())

    def spelled(self, place, options, **values):
        """One of the options, for this half of its holder. Which twin may depend on a number."""
        text, key = self.pick(options), place.key
        keys = {"n": key, "s": repr("ab"[key]), "k": "ab"[key], "xy": "xy"[key]}
        numbers = [x for x in self.places("number", writable=False) if x.parent is None]
        if place.parent.twins and numbers and values.pop("may_vary", False) and self.chance(0.3):
            index = f"{self.pick(numbers).key} % 2"
            keys |= {"n": f"({index})", "s": f"'ab'[{index}]"}
        return text.format(h=self.read(place.parent), **keys, **values)

    def read(self, place, may_vary=False):
        if place.parent is None:
            return place.key
        kind = place.parent.kind
        return self.spelled(place, kind.targets * 2 + kind.reads, may_vary=may_vary)

    def assignment(self, place, value, may_vary=False):
        if place.parent is None:
            return f"{place.key} = {value}"
        kind = place.parent.kind
        if kind.copies:
            return self.assignment(place.parent, self.spelled(place, kind.copies, v=value))
        options = [x + " = {v}" for x in kind.targets * 2] + kind.writes
        return self.spelled(place, options, v=value, may_vary=may_vary)

    # Expressions

    def operand(self):
        place = self.pick(self.context.readable)
        if place.role == "python" and place.kind.changes:
            return self.pick(place.kind.reads).format(h=self.read(place))
        if place.role == "flag":
            return f"tj.select({self.read(place)}, x, 3)"
        if place.role in (*ARRAYS, "value", "number"):
            return self.read(place, may_vary=True)
        if not self.context.is_threaded and self.chance(0.15):
            return self.pick(grammar.CACHED)
        return str(self.random.randrange(1, 9)) if self.chance(0.3) else self.operand()

    def value(self):
        """A new array."""
        arrays = self.places(*ARRAYS, writable=False)
        first = self.read(self.pick(arrays), True) if arrays and self.chance(0.6) else "x"
        return f"{first} {self.pick('++-^*')} {self.operand()}"

    def mask(self):
        return f"(x + {self.operand()}) & {self.pick([3, 5, 6, 7])} > {self.pick([0, 1, 2, 2])}"

    def condition(self):
        flags = self.places("flag", writable=False)
        if flags and self.chance(0.3):
            return f"({self.mask()}) {self.pick('&|^')} {self.read(self.pick(flags))}"
        return self.pick(["x < -99", "x > -99"]) if self.chance(0.08) else self.mask()

    # Simple statements. Each returns False if it does not fit here.

    def keep(self, value):
        """Puts a new array somewhere."""
        if places := self.places("own", "value", *["shared"] * (not self.context.mode)):
            return self.assignment(self.pick(places), value, may_vary=True)
        return f"tj.scatter_add(total, {value}, lane)"

    def store(self, value):
        """The same for an expression with effects, which runs before the place is looked up."""
        name = self.name("t")
        return f"{name} = {value}; {self.keep(name + ' + x')}"

    def replacement(self):
        self.line(self.keep(self.value()))

    def update(self):
        if not (places := self.places(*ARRAYS)):
            return False
        place, value = self.pick(places), self.value()
        if self.chance(0.5) and (place.parent is None or place.parent.kind.targets):
            targets = place.parent and place.parent.kind.targets
            target = self.spelled(place, targets, may_vary=True) if targets else place.key
            self.line(f"{target} {self.pick('+-^')}= {value}")
        else:
            array = self.read(place, may_vary=True)
            self.line(self.pick(grammar.IN_PLACE).format(h=array, v=value, mask=self.mask()))

    def move(self):
        """A swap, or a second place for one array."""
        role = self.pick(["own", "value", "flag", *["shared"] * (not self.context.mode)])
        if len(places := self.places(role)) < 2:
            return False
        first, second = self.random.sample(places, 2)
        if role == "value" and self.context.mode:  # Both may be numbers, so one becomes an array.
            name = self.name("t")
            both = [self.assignment(x, name) for x in (first, second)]
            self.line("; ".join([f"{name} = {self.pick([self.value(), 'x'])}", *both]))
        elif role != "own" and self.chance(0.6):
            self.line(self.assignment(first, self.read(second)))
        else:
            a, b = self.name("t"), self.name("t")
            taken = f"{a}, {b} = {self.read(first)}, {self.read(second)}"
            self.line(f"{taken}; {self.assignment(first, b)}; {self.assignment(second, a)}")

    def flag(self):
        if not (places := self.places("flag")):
            return False
        place = self.pick(places)
        value = self.pick(["True", "True", "False", self.mask(), f"{self.read(place)} ^ True"])
        self.line(self.assignment(place, value))

    def both_halves(self):
        holders = [x for x in self.context.writable if x.twins in ARRAYS]
        if not holders:
            return False
        place, a, b = self.pick(holders), self.name("e"), self.name("e")
        holder, kind = self.read(place), place.kind
        value = f"x {self.pick('+^')} {self.random.randrange(9)}"  # Sets have no order.
        options = [f"for {a} in {x.format(h=holder)}: {a} += {value}" for x in kind.each]
        for pattern in kind.patterns:
            options.append(f"match {holder}:\n    case {pattern.format(a=a, b=b)}: {a} += {b}")
        if place.twins == "own" or not self.context.mode:
            options += [x.format(h=holder) for x in kind.swaps]
        if kind.make.startswith("Vector"):
            options.append(f"bump({holder}, {self.value()})")
        return self.line(self.pick(options)) if options else False

    def python_change(self):
        if self.context.mode and not self.is_daring:
            return False
        holders = [x for x in self.context.writable if x.halves and not x.is_fixed]
        if not (places := self.places("number", "python", "value") * 2 + holders):
            return False
        place = self.pick(places)
        if place.halves:
            a, b = map(self.read, place.halves)
            text = self.assignment(place, place.kind.make.format(a=a, b=b))
        elif place.role != "python":
            moved = [f"({self.read(place)} + 1) % 3"] * 2 * (place.role == "number")
            text = self.assignment(place, self.pick([*moved, self.random.randrange(9)]))
        elif place.kind.changes:
            text = self.pick(place.kind.changes).format(h=self.read(place), v=self.value())
        else:
            text = self.store("x + " + self.pick(place.kind.reads).format(h=self.read(place)))
        self.line(text + ONCE * bool(self.context.mode))

    def output(self):
        options = [f"tj.scatter_add(total, {self.value()}, lane)"]
        options += [f"bump(total, {self.value()})"] * (not self.context.mode)
        options += ["log.append('here')"] * (not self.context.is_threaded)
        self.line(self.pick(options))

    def call(self):
        here = self.context
        fitting = [
            text
            for text, its in self.functions
            if (its.mode == "symbolic" or here.mode in (None, its.mode))
            and its.is_threaded >= here.is_threaded
        ]
        return self.line(self.store(self.pick(fitting)("x + 1"))) if fitting else False

    # Masked code

    def inner_mode(self):
        is_traced = self.context.mode == "symbolic" or (self.context.is_frozen and self.chance(0.9))
        return "symbolic" if is_traced else self.pick(self.modes)

    def arguments(self):
        """Perhaps a holder or an array that the function also reaches by itself."""
        fixed = [x.key for x in self.context.writable if x.is_fixed and x.key[0] == "n"]
        if fixed and self.chance(0.3):
            return Extra(*[f", {self.pick(fixed)}"] * 2)
        if (shared := self.places("shared")) and self.chance(0.3):
            place = Place(None, self.name("n"), "shared")
            return Extra(f", {place.key}", f", {self.read(self.pick(shared))}", (place,))
        return Extra()

    def body(self, mode, parameters, result, more):
        """Defines a function with an array of its own, and returns its name."""
        name, own = self.name("body"), Place(None, self.name("n"), "own")
        nesting = self.context.nesting + 1
        header = f"def {name}({parameters.format(own.key)}{more.parameter}):"
        with self.inside(header, mode=mode, is_syntax=False, jumps=(), nesting=nesting):
            self.add([own, *more.places])
            if self.chance(0.15):
                self.declare("n")
            self.block(1, 2)
            self.line("return " + result.format(own.key, self.value()))
        return name

    def loop(self):
        mode, more = self.inner_mode(), self.arguments()
        body = self.body(mode, "i, {}", "i + 1, {}" + more.parameter, more)
        test = f"lambda i, *_: (i < {self.pick([2, 3])}) & ({self.mask()})"
        state = f"(Int(0), {self.value()}{more.argument})"
        self.line(self.store(f"tj.while_loop({state}, {test}, {body}, mode={mode!r})[1]"))

    def branch(self):
        mode, more = self.inner_mode(), self.arguments()
        first, second = (self.body(mode, "{}", "{} + ({})", more) for _ in range(2))
        given = self.value() + more.argument
        index = f"Index((x + {self.operand()}) & 3)"
        if self.chance(0.5):
            call = f"tj.if_stmt(({given},), {self.condition()}, {first}, {second}"
        elif self.chance(0.7):
            call = f"tj.switch({index}, [{first}, {second}, lambda a, *_: a + 1, {first}], {given}"
        else:
            objects = f"tj.Instances([Plain({first}, 0), Slots({second}, 0)] * 2, {index})"
            call = f"tj.dispatch({objects}, lambda it, *args: it.a(*args), {given}"
        self.line(self.store(f"{call}, mode={mode!r})"))

    def statement(self):
        """An `if` or a `while` of `@syntax`."""
        mode, here = self.inner_mode(), self.context
        changes = {"mode": mode, "nesting": here.nesting + 1}
        jumps = here.jumps if mode == here.mode else ()

        def hinted(test):
            return test if mode == "symbolic" else f"tj.hint({test}, mode={mode!r})"

        if jumps and self.chance(0.4):
            return self.line(f"if {hinted(self.mask())}: {self.pick(jumps)}")
        if self.chance(0.4):
            i = self.name("i")
            test = hinted(f"({i} < {self.pick([2, 3])}) & ({self.mask()})")
            header = f"{i} = Int(0)\nwhile {test}:\n    {i} += 1"
            with self.inside(header, jumps=(*jumps, "break", "continue"), **changes):
                return self.block(1, 3)
        tests = [self.condition()]
        if mode == "symbolic":
            tests += [f"{self.mask()} {self.pick(['and', 'or'])} not {self.mask()}"]
            tests += [self.read(x) for x in self.places("flag", writable=False)[:1]]
        for header in [f"if {hinted(self.pick(tests))}:", "else:"][: self.pick([1, 2])]:
            with self.inside(header, jumps=jumps, **changes):
                self.block(1, 2)

    def masked(self):
        if self.context.nesting >= 3 or (self.context.nesting == 2 and self.chance(0.6)):
            return False
        kinds = [self.loop, self.branch] + [self.statement] * 12 * self.context.is_syntax
        self.pick(kinds)()

    def block(self, fewest, most):
        kinds = [self.replacement, self.update, self.python_change, self.masked, self.move] * 3
        kinds += [self.update, self.flag, self.both_halves] * 2 + [self.output, self.call]
        for _ in range(self.random.randint(fewest, most)):
            while self.pick(kinds)() is False:
                pass

    # The whole

    def function(self, is_frozen, is_threaded):
        name, is_syntax = self.name("part"), self.chance(0.5)
        more = Extra() if is_threaded else self.arguments()
        mode = self.pick([None, None, "symbolic"])  # With one, masked code may call it.
        header = "@tj.freeze\n" * is_frozen + "@tj.syntax\n" * is_syntax
        header += f"def {name}(x{more.parameter}):"
        changes = {"is_syntax": is_syntax, "is_frozen": is_frozen, "is_threaded": is_threaded}
        changes |= {"writable": ()} if is_threaded else {}
        jumps = ("return x + 2",) if mode else ()
        with self.inside(header, mode=mode, jumps=jumps, nesting=1, **changes):
            self.add(more.places)
            for _ in range(self.pick([0, 0, 1]) + is_threaded):
                self.declare("n")
            self.block(0, 2)
            if not is_frozen or self.chance(0.5):
                self.masked()
            self.block(0, 1)
            kept = [self.read(x) for x in self.places("value", writable=False)[:1]]
            self.line(f"return {self.pick([self.value(), self.value(), 'x', *kept])}")
            self.functions.append((lambda x: f"{name}({x}{more.argument})", self.context))

    def calls(self):
        for text, its in self.functions:
            argument = self.pick(["x", "x", "moving", "moving", "x + turn"])
            if its.is_threaded:
                arguments = f"[{argument}, x, moving]"
                self.line(f"seen += in_threads(lambda x: {text('x')}, {arguments})")
            else:
                self.line(f"seen.append({text(argument)})")

    def draw(self):
        with self.inside("def program(x, lane, total, seen):"):
            self.line("common, log = x + 9, []")
            self.line("lazy, constant = Lazy(Int), functools.cache(Int)")
            self.declare(self.pick("gn"), self.pick(["number", "own"]))
            for _ in range(self.pick([1, 2, 2, 3])):
                self.declare(self.pick("gn"))
            count, freezes = self.pick([1, 1, 2]), self.chance(0.6)
            for number in range(count):
                is_last = number == count - 1
                is_threaded = self.has_threads and (is_last or self.chance(0.7))
                self.function(freezes and (is_last or self.chance(0.5)), is_threaded)
            turns = 8 if freezes else 2
            with self.inside(f"for turn in range({turns}):", nesting=2):
                self.line("moving = x + turn; tj.eval(moving)")  # A guard wants values in memory.
                self.calls()
                for _ in range(self.pick([1, 2, 3]) if freezes else 1):
                    when = self.pick([f"turn == {turns // 2}", f"turn == {turns - 2}", "turn % 2"])
                    with self.inside(f"if {when}:"):
                        if self.chance(0.5) or self.python_change() is False:
                            self.block(1, 1)
            for place in self.context.readable:
                if place.role is not None:
                    reads = place.kind.reads if place.kind else ["{h}"]
                    self.line(f"seen.append({reads[0].format(h=self.read(place))})")
        return Script(self.lines)


def draw(seed):
    return Writer(seed).draw()
