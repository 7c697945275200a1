"""Draws declarations, assignments and serial control flow."""

from dataclasses import replace

from fuzz.elements import FLOATS, UFUNCS, WORKING, wide
from fuzz.generator.expressions import Expressions
from fuzz.generator.parallel import ParallelLoops
from fuzz.generator.scope import Scope, place_of, stretched
from fuzz.generator.views import below, length, number
from fuzz.tree.expressions import Extent, Name, constant, sizes, volume
from fuzz.tree.statements import (
    Assign,
    Call,
    Declare,
    For,
    If,
    Jump,
    Update,
    While,
    Window,
)

_DEEPEST = 3
_MOST_TRIPS = 40


class Statements(Expressions, ParallelLoops):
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

    def declare(self, keyword, initial):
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
        return self.declare(keyword, self.tensor(draft.elem(), shape, self.depth()))

    def plane(self):
        return self.declare("let", self.plane_operation(self.depth() - 1))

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
            return Update(f"{{}} {name}= {{}}", UFUNCS[name], first, operand)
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

    def repeated(self, draw):
        """The statement that `draw` gives, inside any number of serial loops."""

        def body(scope):
            inner = Statements(scope)
            return inner.block(self.draft.chance(0.3)) + inner.repeated(draw)

        is_nested = self.scope.nesting < _DEEPEST and self.draft.chance(0.4)
        return tuple(self.loop(body) if is_nested else ()) or (draw(self),)

    def loop(self, draw_body=None):
        draft, scope, draw_body = self.draft, self.scope, draw_body or self._nested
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
            return [While(index.name, trips.size, condition, draw_body(inner))]
        inner.indices.append((index, trips))
        if is_counted:
            header = "for {index} in {stop}"
            if scope.level == "lane" and draft.chance(0.3):
                header, inner.jumps = "sweep {index} in {stop}", ()
            return [For(index.name, number(0), length(trips), 1, draw_body(inner), header)]
        if trips.size < 5 and draft.chance(0.2):
            header = "@unroll\nfor {index} in {stop}"
            return [For(index.name, number(0), length(trips), 1, draw_body(inner), header)]
        ends = [below(self.tensor("i64", (), 1), trips), number(0)]
        step = draft.random.choice([1, 1, 2, -1])
        return [For(index.name, *(ends if step < 0 else ends[::-1]), step, draw_body(inner))]

    def call(self, elem, shape, depth):
        draft = self.draft
        if self.scope.level == "function":
            return None
        parameters = tuple(Name(draft.elem(WORKING), (), draft.name("p")) for _ in range(2))
        places = list(map(place_of, parameters))
        inner = Statements(
            Scope(draft, "function", places, jumps=("return",), returns=elem, nesting=1)
        )
        body = inner.declare("var", inner.tensor(elem, (), 1))
        body += [
            *inner.block(draft.random.randint(1, 2)),
            Jump("return", inner.tensor(elem, (), 1)),
        ]
        first, second = (each.elem for each in parameters)
        arguments = self.tensor(first, shape, depth - 1), self.operand(second, shape, depth - 1)
        return Call(elem, shape, draft.name("f"), parameters, tuple(body), arguments)
