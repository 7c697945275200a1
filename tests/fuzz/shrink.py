"""Makes a failing program smaller, by dropping statements and simplifying expressions."""

import itertools
from dataclasses import replace

from fuzz.tree.expressions import Expression, Formula, Literal, Name, Subscript
from fuzz.tree.program import children, nodes
from fuzz.tree.statements import Declare, For, If, Jump, Statement, While

_LOAD_BEARING = ("targets", "target", "parameters", "indices", "start", "shape", "ends")
"""Fields that the meaning of a program, or its freedom from races, rests on."""


def shrink(case, still_fails):
    """Takes each simpler case that `still_fails`, until there is none."""
    skipped, is_smaller = 0, False
    while True:
        choices = zip(*(_simpler(program.body) for program in case), strict=False)
        for bodies in itertools.islice(choices, skipped, None):
            simpler = tuple(replace(p, body=body) for p, body in zip(case, bodies, strict=True))
            is_shorter = len(str(simpler[0])) < len(str(case[0]))
            if is_shorter and _is_closed(simpler[0]) and still_fails(simpler):
                case, is_smaller = simpler, True
                break
            skipped += 1
        else:
            if not is_smaller:
                return case
            skipped, is_smaller = 0, False


def _is_closed(program):
    """Whether each local that is used is still declared."""
    declared = {node.name for node in nodes(program.body) if isinstance(node, Declare)}
    used = {node.name for node in nodes(program.body) if isinstance(node, Name)}
    return all(name in declared for name in used if name.startswith(("t_", "v_", "r_")))


def _simpler(node):
    """Each node that differs from `node` by one simplification, the boldest first."""
    if isinstance(node, tuple) and node and isinstance(node[0], Statement):
        for at, statement in reversed(list(enumerate(node))):
            if not isinstance(statement, Jump):
                yield node[:at] + node[at + 1 :]
            if isinstance(statement, If):
                yield node[:at] + statement.then + node[at + 1 :]
            if isinstance(statement, For | While):
                yield node[:at] + statement.body + node[at + 1 :]
    if isinstance(node, Expression) and not (isinstance(node, Formula) and node.is_confined):
        yield Literal(node.elem, node.shape, 1)
        yield from (
            part for part in _parts(node) if (part.elem, part.shape) == (node.elem, node.shape)
        )
    for key, child in children(node):
        if key in _LOAD_BEARING or (
            isinstance(node, Subscript) and isinstance(node.base, Name) and key == "parts"
        ):
            continue
        for simpler in _simpler(child):
            if isinstance(node, tuple):
                yield (*node[:key], simpler, *node[key + 1 :])
            else:
                yield replace(node, **{key: simpler})


def _parts(node):
    return [part for part in nodes(node) if isinstance(part, Expression) and part is not node]
