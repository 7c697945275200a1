"""Takes the scheduler's choices at random. Every option that it offers must give a right result."""

import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from random import Random

from klc.lang.ir.traverse import walk

_STDERR = 2
_MOST_INSTRUCTIONS = 15_000


@dataclass(frozen=True)
class Steering:
    seed: int = 0
    share: float = 0
    """Of the choices, how many are drawn. The others keep their default."""
    held: tuple[str, ...] = ()
    """The names of choices that always keep it."""
    is_twin: bool = False

    @classmethod
    def draw(cls, random):
        return cls(random.getrandbits(32), random.choice([0.15, 0.3, 0.6, 1]))

    def twin(self):
        """Differs only in choices that claim to change no bit."""
        return replace(self, is_twin=True) if self.share else self

    def holding(self, name):
        return replace(self, held=(*self.held, name))

    def chooser(self):
        """For one plan. It ignores a choice's line, so that a program can shrink around it."""
        asked = Counter()

        def choose(choice):
            name = choice.site.name
            asked[name] += 1
            random = Random(
                f"{self.seed} {name} {asked[name]} {self.is_twin and not choice.changes_bits}"
            )
            if name in self.held or random.random() >= self.share:
                return choice.default
            option = random.choice(choice.options)
            if option != choice.default:
                # Unbuffered, since the process may be about to crash.
                whose = "the twin " * self.is_twin
                note = f"{whose}chose {name} = {option}, not {choice.default}, at {choice.site}\n"
                os.write(_STDERR, note.encode())
            return option

        return choose


def names_chosen(log):
    """Of the choices that left their default."""
    return list(dict.fromkeys(re.findall(r"chose (\w+) = ", log)))


def is_unwieldy(plan):
    """Whether LLVM or the driver would take long over it. Wide and unrolled options multiply."""
    bodies = plan.body, *(launch.body for launch in plan.launches)
    results = (getattr(op, "result", None) for body in bodies for op in walk(body))
    lanes_each = 1 if plan.target.is_gpu else 8
    instructions = sum(-(-getattr(each, "lanes", 1) // lanes_each) for each in results)
    return instructions > _MOST_INSTRUCTIONS
