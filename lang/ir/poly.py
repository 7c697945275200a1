"""The index algebra: integer polynomials in normal form.

Shapes, subscripts and addresses are all polynomials, so equal ones compare equal. What is known
of their ranges lives in `facts`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from weakref import WeakValueDictionary

from klc.lang.ir.values import Value, ages


class Quotient:
    """`numerator // denominator`, floored. Made only by `Poly.__floordiv__`, which interns it."""

    __slots__ = ("__weakref__", "age", "denominator", "lanes", "numerator", "size")

    def __init__(self, numerator: Poly, denominator: Poly) -> None:
        self.numerator = numerator
        self.denominator = denominator
        self.lanes = max(numerator.lanes, denominator.lanes)
        self.size: int = 1 + numerator.size + denominator.size
        self.age = next(ages)

    def __repr__(self) -> str:
        return f"(({self.numerator}) // ({self.denominator}))"


Atom = Value | Quotient
Monomial = tuple[Atom, ...]
"""A product of atoms, oldest first."""

_quotients: WeakValueDictionary[tuple[Poly, Poly], Quotient] = WeakValueDictionary()


class Poly:
    """An immutable sum of monomials with non-zero integer coefficients."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor}
        self._hash: int | None = None

    @staticmethod
    def of(item: Poly | Atom | int) -> Poly:
        """A number, an atom or an `i64` value as a polynomial."""
        if isinstance(item, Poly):
            return item
        if isinstance(item, int):
            return Poly({(): item})
        if isinstance(item, Value):
            if item.constant is not None:
                return Poly({(): int(item.constant)})
            if item.poly is not None:
                return item.poly
        return Poly({(item,): 1})

    @property
    def constant(self) -> int | None:
        """The number that it is, if it has no atoms."""
        return None if any(self.terms) else self.terms.get((), 0)

    @property
    def offset(self) -> int:
        """Its constant term."""
        return self.terms.get((), 0)

    @property
    def atom(self) -> Atom | None:
        """The atom that it is, if it is no more than that."""
        match list(self.terms.items()):
            case [((atom,), 1)]:
                return atom
        return None

    @property
    def lanes(self) -> int:
        return max((atom.lanes for atom in self.atoms()), default=1)

    @property
    def size(self) -> int:
        """How many atoms it takes to write out, those inside quotients included."""
        return sum(atom.size if isinstance(atom, Quotient) else 1 for atom in self.atoms())

    def atoms(self) -> Iterator[Atom]:
        """The factors of its terms, with repeats."""
        for monomial in self.terms:
            yield from monomial

    def values(self) -> Iterator[Value]:
        """Every value that it mentions, inside quotients too, with repeats."""
        for atom in self.atoms():
            if isinstance(atom, Value):
                yield atom
            else:
                yield from atom.numerator.values()
                yield from atom.denominator.values()

    def mentions(self, value: Value) -> bool:
        return any(each is value for each in self.values())

    def split(self, atom: Atom) -> tuple[Poly, Poly]:
        """`(a, b)` with `self == a * atom + b`, and `atom` a factor of no term of `b`."""
        with_atom, without = {}, {}
        for monomial, factor in self.terms.items():
            if atom in monomial:
                at = monomial.index(atom)
                with_atom[monomial[:at] + monomial[at + 1 :]] = factor
            else:
                without[monomial] = factor
        return Poly(with_atom), Poly(without)

    def slope(self, value: Value) -> Poly | None:
        """How much it grows when `value` grows by 1, or None if it is not linear in `value`."""
        slope, rest = self.split(value)
        return None if slope.mentions(value) or rest.mentions(value) else slope

    def divide(self, divisor: Poly) -> tuple[Poly, Poly]:
        """`(q, r)` with `self == q * divisor + r`: `q` takes the terms that divide evenly.

        Only a divisor of one term divides anything but itself.
        """
        if self == divisor:
            return ONE, ZERO
        if len(divisor.terms) != 1:
            return ZERO, self
        [(atoms, scale)] = divisor.terms.items()
        quotient = self
        for atom in atoms:
            quotient, _ = quotient.split(atom)
        quotient = Poly({m: f // scale for m, f in quotient.terms.items() if f % scale == 0})
        return quotient, self - quotient * divisor

    def map_atoms(self, replace: Callable[[Atom], Poly]) -> Poly:
        terms: dict[Monomial, int] = {}
        for monomial, factor in self.terms.items():
            for each, scale in product(map(replace, monomial)).terms.items():
                terms[each] = terms.get(each, 0) + scale * factor
        return Poly(terms)

    def substitute(self, replace: Callable[[Value], Poly]) -> Poly:
        """With each value replaced, inside quotients too."""

        def replace_atom(atom: Atom) -> Poly:
            if isinstance(atom, Value):
                return replace(atom)
            return atom.numerator.substitute(replace) // atom.denominator.substitute(replace)

        return self.map_atoms(replace_atom)

    def at(self, bindings: Mapping[Value, Poly]) -> Poly:
        """With the given values replaced, and the others left."""
        return self.substitute(lambda value: bindings.get(value, Poly.of(value)))

    def __add__(self, other: Poly | int) -> Poly:
        return self._plus(other, 1)

    def _plus(self, other: Poly | int, scale: int) -> Poly:
        terms = dict(self.terms)
        for monomial, factor in [((), other)] if isinstance(other, int) else other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor * scale
        return Poly(terms)

    __radd__ = __add__

    def __neg__(self) -> Poly:
        return self * -1

    def __sub__(self, other: Poly | int) -> Poly:
        return self._plus(other, -1)

    def __rsub__(self, other: int) -> Poly:
        return -self + other

    def __mul__(self, other: Poly | int) -> Poly:
        if other == 1:
            return self
        if isinstance(other, int):
            return Poly({monomial: factor * other for monomial, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                both = left + right
                if left and right:
                    both = tuple(sorted(both, key=lambda atom: atom.age))
                terms[both] = terms.get(both, 0) + a * b
        return Poly(terms)

    __rmul__ = __mul__

    def __floordiv__(self, other: Poly | int) -> Poly:
        divisor = Poly.of(other)
        scale = divisor.constant
        if scale == 0 or not self.terms:
            return ZERO
        if scale is not None and self.constant is not None:
            return Poly.of(self.constant // scale)
        whole, rest = self.divide(divisor) if scale is not None else (ZERO, self)
        if scale is not None and rest.constant is not None:
            return whole + rest.constant // scale
        return whole + Poly.of(_quotients.setdefault((rest, divisor), Quotient(rest, divisor)))

    def __mod__(self, other: Poly | int) -> Poly:
        """The floored remainder. Unlike KL's `%`, it is `self` when the divisor is 0."""
        return self - self // other * other

    def ceil_div(self, other: Poly | int) -> Poly:
        """The quotient by a positive divisor, rounded up."""
        return (self + other - 1) // other

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.constant == other
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            number = self.constant
            self._hash = hash(frozenset(self.terms.items()) if number is None else number)
        return self._hash

    def spelled(self, name: Callable[[Value], str]) -> str:
        """As KL source, given a name for each value."""

        def operand(poly: Poly) -> str:
            is_simple = isinstance(poly.atom, Value) or poly.constant is not None
            return poly.spelled(name) if is_simple else f"({poly.spelled(name)})"

        def spell(atom: Atom) -> str:
            if isinstance(atom, Value):
                return name(atom)
            text = f"{operand(atom.numerator)} // {operand(atom.denominator)}"
            return text if self.atom is atom else f"({text})"

        text = ""
        for monomial, factor in sorted(self.terms.items(), key=_reading_order):
            scale = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            plus, minus = (" + ", " - ") if text else ("", "-")
            text += (minus if factor < 0 else plus) + " * ".join([*scale, *map(spell, monomial)])
        return text or "0"

    def __str__(self) -> str:
        return self.spelled(lambda value: value.name or "_")

    def __repr__(self) -> str:
        return self.spelled(repr)


def _reading_order(term: tuple[Monomial, int]) -> tuple[bool, bool, list[int]]:
    monomial, factor = term
    return factor < 0, not monomial, [atom.age for atom in monomial]


ZERO = Poly.of(0)
ONE = Poly.of(1)


def product(factors: Iterable[Poly]) -> Poly:
    result = None
    for factor in factors:
        result = factor if result is None else result * factor
    return ONE if result is None else result


def flatten(index: Iterable[Poly], shape: Iterable[Poly]) -> Poly:
    """The row-major position of `index`."""
    position = ZERO
    for subscript, extent in zip(index, shape, strict=True):
        position = position * extent + subscript
    return position


def unflatten(position: Poly, shape: tuple[Poly, ...]) -> tuple[Poly, ...]:
    """The index at a row-major `position` that lies inside `shape`."""
    if shape[:1] == (ONE,):
        return ZERO, *unflatten(position, shape[1:])
    index = []
    for extent in reversed(shape[1:]):
        index.append(position % extent)
        position //= extent
    return (position, *reversed(index)) if shape else ()
