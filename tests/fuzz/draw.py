"""Draws statements, and whole programs.

A parallel body sees each outer variable in one way: read-only, through the part that its iteration
owns, or as a sink that it only updates. So no program has a race.
"""

import math
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np

from fuzz.draw_expressions import Expressions
from fuzz.draw_views import below, length, linear, mirrored, number
from fuzz.elements import BINARY, FLOATS, INTEGERS, WORKING, wide
from fuzz.expressions import Extent, Name, constant, listed, sizes, volume
from fuzz.program import Program
from fuzz.scope import Draft, Scope, draw_lengths, place_of, stretched
from fuzz.statements import (
    Assign,
    Call,
    Declare,
    For,
    If,
    Jump,
    Parallel,
    Scatter,
    Update,
    While,
    Window,
)

_UFUNCS = BINARY | {"min": np.minimum, "max": np.maximum}
_DEEPEST = 3
_MOST_TRIPS = 40
_QUICK = 20_000


def draw_case(random, longest):
    """Programs with the same source and different sizes.

    Compile time follows the length of the source, which is at most `longest` characters.
    """
    while True:
        seed, lengths = random.getrandbits(64), draw_lengths(random)
        first = _draw_program(seed, lengths)
        if len(source := str(first)) <= longest:
            break
    nearby = [[max(0, n + random.choice([0, 0, -1, 1, 4, n])) for n in lengths] for _ in range(2)]
    unrelated = [draw_lengths(random) for _ in range(3)]
    quick = [each for each in unrelated if math.prod(each) <= _QUICK]
    others = (
        _draw_program(seed, each) for each in [*nearby[: 1 + (max(lengths) < _QUICK)], *quick]
    )
    return (first, *(each for each in others if str(each) == source))


def _draw_program(seed, lengths):
    random = Random(seed)
    draft = Draft(random, lengths)
    top = Statements(Scope(draft, jumps=("return",) * draft.chance(0.15)))
    body = top.block(random.choice([0, 0, 1, 1, 2, 3]))
    body += tuple(top.parallel() if draft.chance(0.6) else top.result())
    body += top.reveal()
    return Program(draft.dimensions, draft.batch, draft.is_plain, tuple(draft.parameters), body)


class Statements(Expressions):
    """Each method gives a list of statements, which is empty if none of its kind fits here."""

    def depth(self):
        return self.draft.random.choice([1, 1, 2, 2, 2, 3])

    def block(self, count):
        scope, body = self.scope, []
        while len(body) < count:
            forms = {self.declaration: 4, self.assignment: 5}
            if scope.nesting < _DEEPEST:
                forms |= {self.branch: 1.2, self.loop: 1.2}
            if scope.level in ("device", "group") and scope.axes <= 2:
                forms |= {self.parallel: 8 if scope.level == "group" else 3}
            if scope.level == "device":
                forms |= {self.result: 2}
            if scope.level in ("device", "group"):
                forms |= {self.window: 1.2}
            if scope.sinks:
                forms |= {self.contribution: 2}
            if scope.jumps:
                forms |= {self.jump: 1.5}
            if scope.has_planes:
                forms |= {self.plane: 8}
            body += self.draft.weighted(forms)()
        return tuple(body)

    def _declare(self, keyword, initial):
        variable = Name(initial.elem, initial.shape, self.draft.name("t" if initial.shape else "v"))
        self.scope.places.append(place_of(variable, keyword == "var"))
        self.draft.unread.add(variable.name)
        return [Declare(keyword, variable.name, initial)]

    def declaration(self):
        draft, scope = self.draft, self.scope
        keyword = draft.random.choice(["let", "var"])
        ranks = {"device": [0, 1, 1, 2, 2], "group": [0, 1, 1, 1, 2], "lane": [0, 0, 0, 1, 1, 2]}
        rank = draft.random.choice(ranks.get(scope.level, [0]))
        shape = scope.extents(rank, constant_only=scope.level == "lane")
        if scope.places and draft.chance(0.4):
            shape = draft.random.choice(scope.places).shape
        if not (scope.affords(shape) and self.may_hold(shape)):
            return []
        return self._declare(keyword, self.tensor(draft.elem(), shape, self.depth()))

    def plane(self):
        return self._declare("let", self.plane_operation(self.depth() - 1))

    def _new_output(self, shape):
        role = "mut" if shape and self.draft.chance(0.5) else "result"
        return place_of(self.draft.parameter(role, self.draft.elem(), shape), True)

    def result(self):
        place = self._new_output(self.scope.extents(self.draft.random.choice([0, 1, 1, 2, 2, 3])))
        statements = self._write([place.select()])
        self.scope.places.append(place)
        return statements

    def reveal(self):
        """Copies each variable that nothing has read into a result."""
        outputs = {each.variable for each in self.draft.parameters}
        hidden = [
            p
            for p in self.scope.places
            if p.variable.name in self.draft.unread and p.variable not in outputs
        ]
        results = [place_of(self.draft.parameter("result", p.elem, p.shape)) for p in hidden]
        return tuple(
            Assign((r.select(),), (p.variable,)) for r, p in zip(results, hidden, strict=True)
        )

    def assignment(self):
        draft, scope = self.draft, self.scope
        places = [
            p
            for p in scope.places
            if p.is_writable and scope.affords(p.shape) and self.may_hold(p.shape)
        ]
        if not places:
            return []
        chosen = draft.random.sample(places, 2 if len(places) > 1 and draft.chance(0.2) else 1)
        return self._write([self._target(place) for place in chosen])

    def _target(self, place):
        draft = self.draft
        shape = [extent for extent in place.shape if draft.chance(0.75)]
        if shape and shape[-1].size > 1 and draft.chance(0.3):
            last = shape[-1]
            shorter = (
                constant(last.size - 1)
                if last.is_constant
                else Extent(f"{last} - 1", last.size - 1)
            )
            shape[-1] = draft.random.choice([shorter, constant(2)])
        return self.view(place, tuple(shape), 1, is_written=True)

    def _write(self, targets):
        statement = self._write_of(targets)
        self.draft.unread.update(target.base.name for target in targets)
        return [statement]

    def _write_of(self, targets):
        draft, first = self.draft, targets[0]
        if len(targets) == 1 and first.elem == wide(first.elem) != "bool" and draft.chance(0.25):
            name = draft.random.choice("+-*/" if first.elem in FLOATS else "+-*&|^")
            operand = self.operand(first.elem, first.shape, self.depth())
            return Update(f"{{}} {name}= {{}}", _UFUNCS[name], first, operand)
        draw = self.operand if draft.chance(0.2) else self.tensor
        elems = [wide(target.elem) if draft.chance(0.7) else target.elem for target in targets]
        values = [draw(elem, t.shape, self.depth()) for elem, t in zip(elems, targets, strict=True)]
        return Assign(tuple(targets), tuple(values))

    def window(self):
        """Writes a part of a row whose ends come from data."""
        draft, scope = self.draft, self.scope
        rows = [p for p in scope.places if p.is_writable and p.shape and 0 not in sizes(p.shape)]
        if not rows or not scope.affords((place := draft.random.choice(rows)).shape[-1:]):
            return []
        place = place.narrowed({k: self.index(e, 0) for k, e in enumerate(place.shape[:-1])})
        ends = [below(self.tensor("i64", (), 1), stretched(place.shape[0], 1, 1)) for _ in range(2)]
        form = draft.random.choice(list(Window.FORMS))
        elem = "i64" if form == "scan" else wide(place.elem)
        value = self.tensor(elem, place.shape, self.depth() - 1)
        draft.unread.add(place.variable.name)
        return [Window(draft.name("w"), form, place.select(), tuple(ends), value)]

    def _nested(self, scope):
        """A short block that ends in an effect."""
        inner = Statements(scope)
        body = inner.block(self.draft.random.choice([0, 1, 1, 2]))
        return body + tuple(inner.assignment() or inner.contribution())

    def branch(self):
        condition = self.tensor("bool", (), self.depth())
        then = self._nested(self.scope.inner())
        otherwise = self._nested(self.scope.inner()) if self.draft.chance(0.4) else ()
        self.scope.has_planes = False
        return [If(condition, then, otherwise)]

    def jump(self):
        scope, keyword = self.scope, self.draft.random.choice(self.scope.jumps)
        result = (
            self.tensor(scope.returns, (), 1) if keyword == "return" and scope.returns else None
        )
        scope.has_planes = False
        return [If(self.tensor("bool", (), self.depth()), (Jump(keyword, result),))]

    def loop(self):
        draft, scope = self.draft, self.scope
        jumps = ("break", "continue", *(["return"] if "return" in scope.jumps else []))
        index, trips = Name("i64", (), draft.name("k")), constant(draft.random.choice([2, 3, 5]))
        if not scope.affords((trips,)):
            return []
        extents = scope.extents(1) if scope.level != "function" and draft.chance(0.4) else ()
        is_counted = bool(extents) and extents[0].size <= _MOST_TRIPS // (1 + 3 * scope.nesting**2)
        trips = extents[0] if is_counted else trips
        inner = scope.inner(jumps=jumps, repeats=scope.repeats * volume((trips,)))
        if not is_counted and draft.chance(0.4):
            inner.places.append(place_of(index))
            condition = Statements(replace(inner, places=scope.places)).tensor(
                "bool", (), self.depth()
            )
            return [While(index.name, trips.size, condition, self._nested(inner))]
        inner.indices.append((index, trips))
        if is_counted:
            header = "for {index} in {stop}"
            if scope.level == "lane" and draft.chance(0.3):
                header, inner.jumps = "sweep {index} in {stop}", ()
            return [For(index.name, number(0), length(trips), 1, self._nested(inner), header)]
        ends = [below(self.tensor("i64", (), 1), trips), number(0)]
        step = draft.random.choice([1, 1, 2, -1])
        return [For(index.name, *(ends if step < 0 else ends[::-1]), step, self._nested(inner))]

    def call(self, elem, shape, depth):
        draft = self.draft
        if self.scope.level == "function":
            return None
        parameters = tuple(Name(draft.elem(WORKING), (), draft.name("p")) for _ in range(2))
        places = list(map(place_of, parameters))
        inner = Statements(
            Scope(draft, "function", places, jumps=("return",), returns=elem, nesting=1)
        )
        body = inner._declare("var", inner.tensor(elem, (), 1))
        body += [
            *inner.block(draft.random.randint(1, 2)),
            Jump("return", inner.tensor(elem, (), 1)),
        ]
        first, second = (each.elem for each in parameters)
        arguments = self.tensor(first, shape, depth - 1), self.operand(second, shape, depth - 1)
        return Call(elem, shape, draft.name("f"), parameters, tuple(body), arguments)

    def contribution(self):
        return [self.draft.random.choice(self.scope.sinks)(self)] if self.scope.sinks else []

    def parallel(self):
        draft, scope, random = self.draft, self.scope, self.draft.random
        keyword = random.choice(
            ["elementwise"] * 3 + ["sweep"] + ["parallel"] * 4 * (scope.level == "device")
        )
        before, target = self._parallel_target(keyword)
        if target is None:
            return before
        rank = len(target.shape)
        count = min(rank, 2) if keyword != "parallel" else random.choice([1, 1, 1, min(2, rank)])
        axes = list(range(count)) if draft.chance(0.75) else random.sample(range(rank), count)
        shape, counters, indices, domain, owned = self._domain(
            keyword, [target.shape[a] for a in axes]
        )
        inner = scope.inner(
            level="group" if keyword == "parallel" else "lane",
            jumps=("continue",),
            has_planes=keyword == "elementwise" and draft.chance(0.3),
            axes=scope.axes + count,
            repeats=scope.repeats * volume(shape),
            nesting=1,
        )
        inner.indices += [
            (index, target.shape[a]) for a, each in zip(axes, owned, strict=True) for index in each
        ]
        parts = [
            target.narrowed({a: each[k] for a, each in zip(axes, owned, strict=True)})
            for k in (0, -1)
        ]
        if draft.chance(0.15):
            parts = [self._mirrored(part, target, axes[-1]) for part in parts]
        parts = list(dict.fromkeys(parts))
        inner.places = [
            replace(p, is_writable=False) for p in scope.places if p.variable != target.variable
        ]
        inner.places += parts
        made, shared = self._sink(inner) if draft.chance(0.45) else ([], None)
        may_widen = not inner.has_planes
        body = Statements(inner)
        statements = body.block(random.choice([0, 1, 1, 2, 3]) or inner.has_planes)
        if shared:
            statements += (inner.sinks[-1](body),)
            scope.places.append(shared)
            draft.unread.add(shared.variable.name)
        if not shared or draft.chance(0.6):
            statements += tuple(body._write([part.select() for part in parts]))
        statements += body._reveal_into(parts[0])
        simd = (
            f" simd {random.choice([1, 2, 4, 8, 16, 32, 64])}"
            if may_widen and draft.chance(0.2)
            else ""
        )
        return [
            *before,
            *made,
            Parallel(f"{keyword} {domain}{simd}", counters, shape, indices, statements),
        ]

    def _reveal_into(self, place):
        """Lets what the body declared, and nothing has read, sway what it owns."""
        own = [
            p
            for p in self.scope.places[::-1]
            if p.variable.name in self.draft.unread and p.variable != place.variable
        ]
        if not own or place.elem != wide(place.elem) or not self.scope.affords(place.shape):
            return ()
        name = "+" if place.elem in FLOATS else "^"
        operand = self.leaf(place.elem, place.shape, 0)
        return (Update(f"{{}} {name}= {{}}", _UFUNCS[name], place.select(), operand),)

    @staticmethod
    def _mirrored(part, target, axis):
        at = [k for k, index in enumerate(target.fixed) if index is None][axis]
        fixed = list(part.fixed)
        fixed[at] = mirrored(fixed[at], target.shape[axis])
        return replace(part, fixed=tuple(fixed))

    def _parallel_target(self, keyword):
        """The tensor whose elements the iterations share out, after any statement that makes it."""
        draft, scope = self.draft, self.scope
        known = [p for p in scope.places if p.is_writable and p.shape and scope.affords(p.shape)]
        if known and draft.chance(0.4 if scope.level == "device" else 0.8):
            return [], draft.random.choice(known)
        shape = scope.extents(
            draft.random.choice([1, 2, 2, 2, 3] if keyword == "parallel" else [1, 1, 2])
        )
        if not shape:
            return [], None
        rows = (*scope.extents(1, draft.dimensions[:1]), draft.dimensions[0])
        if keyword == "parallel" and draft.chance(0.5):
            shape = rows
        if keyword == "sweep" and draft.chance(0.5):
            shape = (*shape[:-1], stretched(shape[-1], 2, 0))
        if scope.level != "device":
            return self._declare("var", self.tensor(draft.elem(), shape, 1)), scope.places[-1]
        scope.places.append(self._new_output(shape))
        return [], scope.places[-1]

    def _domain(self, keyword, extents):
        """A header over `extents`, and for each the indices that one iteration takes."""
        draft, shape, indices, patterns, ranges, owned = self.draft, [], [], [], [], []
        counters = [Name("i64", (), draft.name("n")) for _ in extents]
        for counter, extent in zip(counters, extents, strict=True):
            is_paired = (
                keyword == "sweep" and extent.text.startswith("2 * ") and "+" not in extent.text
            )
            is_paired = is_paired and all(len(each) == 1 for each in owned)
            names = [Name("i64", (), draft.name("i")) for _ in range(1 + is_paired)]
            start, step = (
                (0, 1)
                if keyword == "sweep" or draft.chance(0.8)
                else draft.random.choice([(1, 1), (0, 2), (2, 3)])
            )
            ranges.append(
                str(extent) if (start, step) == (0, 1) else f"{start}..{extent} step {step}"
            )
            step *= len(names)
            shape.append(constant(len(range(start, extent.size, step))))
            indices += [
                (name.name, linear(counter, step, start + k)) for k, name in enumerate(names)
            ]
            patterns.append(f"[{names[0]}, {names[1]}]" if is_paired else names[0])
            owned.append(names)
        domain = f"{listed(patterns)} in {listed(ranges)}"
        return tuple(shape), tuple(each.name for each in counters), tuple(indices), domain, owned

    def _sink(self, inner):
        """Lets `inner` update something shared. Gives its declaration, and its place after."""
        draft, elem = self.draft, self.draft.elem(WORKING)
        kind = draft.random.choice(
            ["reduction"] * 3 + ["atomic", "atomic", "unordered"] * (self.scope.level == "device")
        )
        names = ["+", "+", "-", "min", "max"] + ["&", "|", "^"] * (elem not in FLOATS)
        name = draft.random.choice(names + ["*"] * (kind == "reduction" and elem not in FLOATS))
        template = f"{{0}} {name}= {{1}}"
        if kind == "reduction":
            if elem == "i32" and not name.isalpha() and draft.chance(0.5):
                elem = draft.random.choice(["i8", "u16"])
            shape = inner.extents(draft.chance(0.35), constant_only=inner.level == "lane")
            start = self.summand(elem, shape, 1)
            place = place_of(Name(elem, shape, draft.name("r")))
            template = f"{{0}} = {name}({{0}}, {{1}})" if name.isalpha() else template
            inner.sinks.append(partial(_accumulate, template, name, lambda _: place.select()))
            return [Declare("var", place.variable.name, start)], place
        extent = draft.random.choice(
            [constant(1), constant(7), constant(256), *(e for e in draft.dimensions if e.size)]
        )
        place = place_of(
            draft.parameter("atomic" if kind == "atomic" else "result", elem, (extent,))
        )

        def element(body, mode="{}"):
            return place.select([below(body.tensor(draft.elem(INTEGERS), (), 1), extent)], mode)

        if kind == "atomic":
            template = f"atomic_{name}({{}}, {{}})" if name.isalpha() else template
            inner.sinks.append(partial(_accumulate, template, name, element))
        else:
            inner.sinks.append(lambda body: Scatter(element(body, "unordered({})")))
        return [], place


def _accumulate(template, name, draw_target, body):
    target = draw_target(body)
    shape = target.shape if body.scope.affords(target.shape) else ()
    return Update(template, _UFUNCS[name], target, body.summand(target.elem, shape, body.depth()))
