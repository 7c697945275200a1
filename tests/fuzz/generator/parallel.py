"""Draws parallel loops, and what their iterations share.

A parallel body sees each outer variable in one way: read-only, through the part that its iteration
owns, or as a sink that it only updates. So no program has a race.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fuzz.elements import FLOATS, INTEGERS, UFUNCS, WORKING, held, wide
from fuzz.generator.scope import place_of, stretched
from fuzz.generator.views import below, linear, mirrored
from fuzz.tree.expressions import SCALAR, Formula, Name, constant, listed, volume, whole
from fuzz.tree.statements import Declare, Parallel, Scatter, Update


class ParallelLoops:
    """The part of `Statements` that draws `elementwise`, `parallel` and `sweep`."""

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
        if draft.tile_extents and scope.level == "device":
            count, axes = 1, [0]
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
        body = type(self)(inner)
        statements = body.block(random.choice([0, 1, 1, 2, 3]) or inner.has_planes)
        if shared:
            statements += body.repeated(inner.sinks[-1])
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
        return (Update(f"{{}} {name}= {{}}", UFUNCS[name], place.select(), operand),)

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
        if draft.tile_extents and scope.level == "device":
            tile = draft.random.choices(draft.tile_extents, k=draft.random.choice([1, 2, 2, 2]))
            shape = (*scope.extents(1, tile), *tile)
        if scope.level != "device":
            return self.declare("var", self.tensor(draft.elem(), shape, 1)), scope.places[-1]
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
            ["reduction"] * 3
            + ["atomic", "atomic", "unordered"] * (self.scope.level == "device")
            + ["atomic tile"] * (self.scope.level == "group")
        )
        names = ["+", "+", "-", "min", "max"] + ["&", "|", "^"] * (elem not in FLOATS)
        name = draft.random.choice(names + ["*"] * (kind == "reduction" and elem not in FLOATS))
        template = f"{{0}} {name}= {{1}}"
        if kind == "reduction":
            if elem == "i32" and not name.isalpha() and draft.chance(0.5):
                elem = draft.random.choice(["i8", "u16"])
            shape = inner.extents(draft.chance(0.35), constant_only=inner.level == "lane")
            picks = []
            if self.scope.level != "lane":
                index, extent = draft.random.choice(inner.indices)
                if (
                    isinstance(index, Name)
                    and self.scope.affords((extent, *shape))
                    and draft.chance(0.4)
                ):
                    shape, picks = (extent, *shape), [index, *map(whole, shape)]
            start = self.summand(elem, shape, 1)
            function = UFUNCS[name]
            if elem in FLOATS and draft.chance(0.2):
                name, function = "by_exp", UFUNCS["max"]
            place = place_of(Name(elem, shape, draft.name("r")))
            template = f"{{0}} = {name}({{0}}, {{1}})" if name.isidentifier() else template
            target = place.select(picks) if picks else place.select()
            inner.sinks.append(partial(_accumulate, template, function, lambda _: target))
            return [Declare("var", place.variable.name, start)], place
        extent = draft.random.choice(
            [constant(1), constant(7), constant(256), *(e for e in draft.dimensions if e.size)]
        )
        made = []
        if kind == "atomic tile":
            extent = extent if self.scope.affords((extent,)) else constant(1)
            place = place_of(Name(elem, (extent,), draft.name("h")))
            text = f"zeros(atomic[{elem}], {extent})"
            zeros = Formula(
                elem, (extent,), text, lambda: np.zeros((*SCALAR, 1), held(elem)), (), True
            )
            made = [Declare("var", place.variable.name, zeros)]
        else:
            role = "atomic" if kind == "atomic" else "result"
            place = place_of(draft.parameter(role, elem, (extent,)))

        def element(body, mode="{}"):
            return place.select([below(body.tensor(draft.elem(INTEGERS), (), 1), extent)], mode)

        if kind != "unordered":
            template = f"atomic_{name}({{}}, {{}})" if name.isalpha() else template
            inner.sinks.append(partial(_accumulate, template, UFUNCS[name], element))
        else:
            inner.sinks.append(lambda body: Scatter(element(body, "unordered({})")))
        return made, place


def _accumulate(template, function, draw_target, body):
    target = draw_target(body)
    shape = target.shape if body.scope.affords(target.shape) else ()
    return Update(template, function, target, body.summand(target.elem, shape, body.depth()))
