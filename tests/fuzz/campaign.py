"""Shares programs out among workers, counts the outcomes, and saves the failures."""

import math
import random
import time
from collections import Counter, defaultdict
from multiprocessing.connection import wait
from typing import NamedTuple

from fuzz.gradients import GradientTrial
from fuzz.mutants import Mutant
from fuzz.outcome import Outcome
from fuzz.shrink import shrink
from fuzz.steering import names_chosen
from fuzz.trial import RecklessTrial, Trial
from fuzz.worker import Worker

KINDS = {"sound": Trial, "reckless": RecklessTrial, "mutant": Mutant, "gradient": GradientTrial}

_BUILD_PATIENCE = 4
"""How many times longer a module or an export may take, with its several variants."""
_SPOILS_A_WORKER = ("crash", "hang", "DeviceError", "StatusError")
"""A fault on a GPU spoils its context for the rest of the process."""


class Run(NamedTuple):
    seed: int
    device: str
    route: str


class Campaign:
    def __init__(self, options):
        self.options = options
        self.programs = 0
        self.counts = defaultdict(Counter)
        self.seconds = Counter()
        self.failures = {}
        self._latest = None, None

    def run(self):
        options, busy = self.options, {}
        seeds = iter(range(options.seed, options.seed + options.programs))
        deadline = time.monotonic() + options.seconds

        def advance(worker, runs):
            if run := next(runs, None):
                worker = worker or Worker(self._answer)
                worker.ask(self._patience(run), run)
                busy[worker.connection] = worker, runs, run, time.monotonic()
            elif worker:
                worker.stop()

        for _ in range(options.jobs):
            advance(None, self._runs(seeds, deadline))
        while busy:
            for connection in wait(list(busy)):
                worker, runs, run, started = busy.pop(connection)
                if outcome := worker.outcome():
                    self._record(run, outcome, time.monotonic() - started)
                    if outcome.kind in _SPOILS_A_WORKER:
                        worker = worker.stop()
                advance(worker, runs)

    def summary(self):
        lines = [
            f"{device}, {route}: {', '.join(f'{n} {kind}' for kind, n in counts.most_common())}"
            f" ({self.seconds[device, route] / counts.total():.1f} s each)"
            for (device, route), counts in sorted(self.counts.items())
        ]
        return "\n".join([*lines, f"{len(self.failures)} of {self.programs} programs failed"])

    def shrink_failures(self):
        for run, outcome in self.failures.values():
            self._shrink(run, outcome)

    def _runs(self, seeds, deadline):
        """One worker's share: it takes a program through all its devices and routes."""
        options = self.options
        for seed in seeds:
            if time.monotonic() > deadline:
                return
            for device in (name for name, stride in options.devices.items() if seed % stride == 0):
                routes = [each for each in options.routes if each == "kl" or device != "sim"]
                yield from (Run(seed, device, route) for route in routes)
            self.programs += 1

    def _answer(self, run):
        """None for a route that this program does not take."""
        trial = self._trial(run.seed)
        if run.seed % self.options.routes[run.route] < trial.turns(run.route):
            return trial.run(run.device, run.route)
        return None

    def _trial(self, seed):
        """A worker keeps the latest, which it may be asked to run in another way."""
        if self._latest[0] != seed:
            options = self.options
            how = options.length, options.themes, options.steered
            self._latest = seed, KINDS[options.kind].draw(random.Random(seed), *how)
        return self._latest[1]

    def _patience(self, run):
        if run.device == "sim":
            # To give up there costs little, and to wait costs much.
            return math.ceil(self.options.patience / 3)
        return self.options.patience * (1 if run.route == "kl" else _BUILD_PATIENCE)

    def _record(self, run, outcome, seconds):
        # Of a worker that has died there is only its log.
        is_steered = outcome.is_steered or bool(names_chosen(outcome.detail))
        way = run.device, run.route + ", steered" * is_steered
        # The simulator may take minutes over a long serial loop.
        if run.device == "sim" and outcome.kind == "hang":
            outcome = Outcome("timed out")
        self.counts[way][outcome.kind] += 1
        self.seconds[way] += seconds
        if outcome.is_failure:
            self.failures.setdefault(run.seed, (run, outcome))
            self._save(run, outcome, self._trial(run.seed))

    def _save(self, run, outcome, trial):
        """As KL, with the command that repeats the failure, and what it was, in comments."""
        options = self.options
        path = options.failures / f"{run.seed}-{run.device}-{run.route}.kl"
        path.parent.mkdir(parents=True, exist_ok=True)
        command = (
            f"python -m fuzz --kind {options.kind} --length {options.length}"
            f" --themes {','.join(options.themes)} --steered {options.steered} --programs 1"
            f" --seed {run.seed} --devices {run.device} --routes {run.route}"
        )
        notes = f"{command}\n{outcome.kind}: {outcome.detail}".splitlines()
        path.write_text("".join(f"# {line}\n" for line in notes) + str(trial))
        print(f"{path}: {notes[1][:200]}", flush=True)

    def _shrink(self, run, outcome):
        kind = KINDS[self.options.kind]

        def run_apart(case, steering):
            worker = Worker(lambda: kind(case, steering).run(run.device, run.route))
            worker.ask(self._patience(run))
            result = worker.outcome()
            worker.stop()
            return result

        def still_fails(case, steering):
            return run_apart(case, steering).kind == outcome.kind

        trial = self._trial(run.seed)
        steering = trial.steering
        for name in names_chosen(outcome.detail):
            if still_fails(trial.case, steering.holding(name)):
                steering = steering.holding(name)
        small = shrink(trial.case, lambda case: still_fails(case, steering))
        self._save(run, run_apart(small, steering), kind(small, steering))
