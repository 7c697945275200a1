"""The proofs by parity, by clipping and of offsets, and indexed reductions, against brute force.

Whatever loop is accepted must have no race, and give what the same loop gives as a `for`.
"""

import itertools
import random
from collections import defaultdict

import pytest
from ir.chance import FACTOR
from ir.recording import Recorder

from klc.lang.errors import CompileError
from klc.lang.imports import search_path, source_from_text
from klc.lang.ir.interpreter import FailedCheckError
from klc.lang.ir.ops import AccumulateAt, Load
from klc.lang.machine import Machine
from klc.lang.program import Program

CALLS = [({"N": n}, c) for n, c in [(5, 0), (4, 1), (7, 2), (7, 3), (3, -1), (3, 2**62 + 1)]]


def red_black(pick):
    cell = pick("i + j", "i + j", "i - j + c", "i ^ j", "i", "i * j", "i + 2 * j")
    colour = f"({cell}) {pick('% 2', '% 2', '& 1', '% 3', '% 4', '& 2')}"
    di, dj = pick(-1, 0, 0, 1, 2), pick(-1, 0, 1, 1, 2)
    if pick(True, False):
        guard = f"{colour} {pick('==', '==', '!=', '<')} {pick(0, 1, 'c', 'c % 2', 'j % 2')}"
        return f"if {guard} {{ u[i, j] = 3 * padded(u)[i + {di}, j + {dj}] }}"
    column = (
        f"2 * j + ({pick('i + c', 'i + c', 'c', 'i * c', 'i + j')}) {pick('% 2', '& 1', '% 3')}"
    )
    return f"padded(u)[i, {column}] = 3 * padded(u)[i + {di}, {column} + {dj}]"


def chunks(pick):
    size = pick("c", "c", "2", "cdiv(N, 3)")
    start, stop = f"j * {size}", f"(j + 1) * {size} + {pick(0, 0, 0, -1, 1)}"
    low = pick(start, f"min({start}, N)", f"min({start}, N - 1)", f"max({start}, 1)")
    high = f"{pick('min', 'min', 'min', 'max')}({stop}, {pick('N', 'N', 'N - 1')})"
    return pick(
        f"if {low} <= {high} {{ padded(u)[i, {low} : {high}] = j }}",
        f"for k in {low}..{pick(high, high, stop)} {{ padded(u)[i, k] = j }}",
    )


def offsets(pick):
    steps = pick("arange(3)", "2 * arange(2)", "arange(4) // 2", "c * arange(2)", "2 - arange(3)")
    steps = pick(steps, steps, f"({steps})[:, None] + {pick(1, 3)} * arange(2)")
    return f"padded(u)[i, j * {pick(2, 3, 3, 6, 'c')} + {steps}] += j + 1"


def reductions(pick):
    def update():
        places = "i", "j", "i", "j", "0", "N - 1 - j", "i // 2", "k", "1:", ":", "2 * j : 2 * j + 2"
        target = f"{pick('u', 'padded(u)')}[{pick(*places)}, {pick(*places)}]"
        return f"{target} {pick('+=', '+=', '+=', '^=')} i * 7 + j + k"

    guard = pick("true", "j < 2", "i != k")
    return f"for k in 2 {{ if {guard} {{ {update()} }}; {pick('', '', update())} }}"


def checked(loop, body):
    text = f"kernel f(mut u: i64[N, N], c: i64) {{ {loop} (i, j) in (3, N) {{ {body} }} }}"
    return Program(source_from_text(text), search_path()).instantiate("f", {}, Machine())


def run(kernel, sizes, c):
    recorder = Recorder(backwards=True)
    result = recorder.call(kernel, sizes, lambda _, at: 1 + at[0] * 9 + at[1] if at else c)
    return result, recorder.log


def assert_no_race(log):
    touches = defaultdict(list)
    for op, at, iterations in log:
        if op.buffer.role.value == "mut":
            touches[at].append((op, iterations))
    for (a, one), (b, other) in itertools.chain(
        *(itertools.combinations(each, 2) for each in touches.values())
    ):
        if not any(isinstance(a, kind) and isinstance(b, kind) for kind in (Load, AccumulateAt)):
            assert all(other.get(loop, at) == at for loop, at in one.items())


@pytest.mark.parametrize("draw", [red_black, chunks, offsets, reductions])
def test_what_is_accepted_has_no_race(draw):
    rng, compared, count = random.Random(0), 0, 12 * FACTOR
    for _ in range(count):
        body = draw(lambda *choices: rng.choice(choices))
        try:
            kernel = checked("parallel", body)
        except CompileError as error:
            assert {each.code for each in error.diagnostics} == {"data-race"}, body
            continue
        in_order = checked("for", body)
        for sizes, c in CALLS[: None if draw is not chunks else -1]:
            try:
                result, log = run(kernel, sizes, c)
            except FailedCheckError:
                continue
            assert result == run(in_order, sizes, c)[0], body
            assert_no_race(log)
            compared += 1
    assert compared > count / 2
