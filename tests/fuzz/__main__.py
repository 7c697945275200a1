"""The long run: `python -m fuzz --programs 10000 --devices cpu,sim --jobs 8`.

Each program comes from one seed. Workers are processes, so a crash or a hang is one more failure.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

from fuzz.mutants import Mutant
from fuzz.shrink import shrink
from fuzz.trial import Outcome, RecklessTrial, Trial

FORK = multiprocessing.get_context("fork")
KINDS = {"sound": Trial, "reckless": RecklessTrial, "mutant": Mutant}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("--programs", type=int, default=1000)
    add("--devices", default="cpu,sim", help="`cpu,cuda/8` runs every eighth program on cuda too")
    add("--jobs", type=int, default=os.cpu_count())
    add("--seed", type=int, default=0, help="of the first program; the others count on from it")
    add("--length", type=int, default=1000, help="of the longest source, in characters")
    add("--seconds", type=float, default=float("inf"), help="start no program after this long")
    add("--patience", type=int, default=30, help="seconds after which a program has hung")
    add("--failures", type=Path, default=Path("build/fuzz"), help="where reproducers go")
    add("--kind", choices=KINDS, default="sound", help="of program")
    add("--shrink", action="store_true", help="afterwards make each reproducer small: slow")
    return parser.parse_args()


class Worker:
    """A process that answers each request with an `Outcome`, or dies trying."""

    def __init__(self, answer, patience):
        self.connection, theirs = FORK.Pipe()
        self._process = FORK.Process(
            target=self._serve, args=(theirs, answer, patience), daemon=True
        )
        self._process.start()
        theirs.close()

    @staticmethod
    def _serve(connection, answer, patience):
        while True:
            request = connection.recv()
            signal.alarm(patience)
            try:
                outcome = answer(*request)
            except Exception:
                outcome = Outcome("exception", traceback.format_exc())
            signal.alarm(0)
            connection.send(outcome)

    def outcome(self):
        try:
            return self.connection.recv()
        except EOFError:
            self._process.join()
            code = self._process.exitcode
            return Outcome("hang" if code == -signal.SIGALRM else "crash", f"exit status {code}")

    def stop(self):
        self._process.kill()
        self._process.join()


class Campaign:
    def __init__(self, options):
        self.options = options
        named = (each.partition("/") for each in options.devices.split(","))
        self.strides = {device: int(stride or 1) for device, _, stride in named}
        self.counts = {device: Counter() for device in self.strides}
        self.failures = {}
        self._latest = None, None

    def _trial(self, seed):
        """A worker keeps the latest, which it may be asked to run on another device."""
        if self._latest[0] != seed:
            kind = KINDS[self.options.kind]
            self._latest = seed, kind.draw(random.Random(seed), self.options.length)
        return self._latest[1]

    def _answer(self, seed, device):
        return self._trial(seed).run(device)

    def _requests(self, seeds, deadline):
        """One worker's share: it takes a program through all its devices."""
        for seed in seeds:
            if time.monotonic() > deadline:
                return
            yield from ((seed, d) for d, stride in self.strides.items() if seed % stride == 0)

    def run(self):
        options, busy = self.options, {}
        seeds = iter(range(options.seed, options.seed + options.programs))
        deadline = time.monotonic() + options.seconds

        def advance(worker, requests):
            if request := next(requests, None):
                worker = worker or Worker(self._answer, options.patience)
                worker.connection.send(request)
                busy[worker.connection] = worker, requests, request
            elif worker:
                worker.stop()

        for _ in range(options.jobs):
            advance(None, self._requests(seeds, deadline))
        while busy:
            for connection in wait(list(busy)):
                worker, requests, (seed, device) = busy.pop(connection)
                outcome = worker.outcome()
                # The simulator may take minutes over a long serial loop.
                if device == "sim" and outcome.kind == "hang":
                    outcome = Outcome("timed out")
                self.counts[device][outcome.kind] += 1
                if outcome.is_failure:
                    self.failures.setdefault(seed, (device, outcome))
                    self.save(seed, device, outcome, self._trial(seed))
                # A fault on a GPU spoils its context for the rest of the process.
                if outcome.kind in ("crash", "hang", "timed out", "DeviceError"):
                    worker = worker.stop()
                advance(worker, requests)

    def save(self, seed, device, outcome, trial):
        options = self.options
        path = options.failures / f"{seed}-{device}.kl"
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = f"--kind {options.kind} --length {options.length} --seed {seed} --devices {device}"
        notes = (
            f"python -m fuzz {flags} --programs 1\n{outcome.kind}: {outcome.detail}".splitlines()
        )
        path.write_text("".join(f"# {line}\n" for line in notes) + str(trial))
        print(f"{path}: {notes[1][:200]}", flush=True)

    def shrink_failure(self, seed, device, outcome):
        kind = KINDS[self.options.kind]

        def run_apart(case):
            worker = Worker(lambda: kind(case).run(device), self.options.patience)
            worker.connection.send(())
            result = worker.outcome()
            worker.stop()
            return result

        small = shrink(self._trial(seed).case, lambda case: run_apart(case).kind == outcome.kind)
        self.save(seed, device, run_apart(small), kind(small))


def main():
    options, started = parse_arguments(), time.monotonic()
    campaign = Campaign(options)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KLC_CACHE_DIR"] = cache
        os.environ.setdefault("KLC_NUM_THREADS", "3")
        # Workers then start with the compiler loaded.
        Trial.draw(random.Random(0), 200).run("cpu")
        campaign.run()
        for device, counts in campaign.counts.items():
            print(f"{device}: " + ", ".join(f"{n} {kind}" for kind, n in counts.most_common()))
        print(f"{len(campaign.failures)} programs failed, in {time.monotonic() - started:.0f} s")
        if options.shrink and options.kind != "mutant":
            for seed, (device, outcome) in campaign.failures.items():
                campaign.shrink_failure(seed, device, outcome)
    return bool(campaign.failures)


if __name__ == "__main__":
    sys.exit(main())
