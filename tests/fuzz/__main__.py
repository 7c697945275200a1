"""The long run: `python -m fuzz --programs 10000 --devices cpu,sim --jobs 8`.

Each program comes from one seed. In a list, `NAME/8` takes every eighth program.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from fuzz.campaign import KINDS, Campaign
from fuzz.generator.programs import THEMES
from fuzz.routes import ROUTES
from fuzz.trial import Trial


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("--programs", type=int, default=1000)
    add("--seed", type=int, default=0, help="of the first program; the others count on from it")
    add("--devices", type=partial(_strides, ("cpu", "sim", "cuda")), default="cpu,sim")
    add("--routes", type=partial(_strides, ROUTES), default="kl,klm/20,c/20")
    add("--kind", choices=KINDS, default="sound", help="of program")
    add("--themes", type=partial(_names, THEMES), default=",".join(THEMES))
    add("--steered", type=float, default=0.5, help="the share whose schedule is random too")
    add("--length", type=int, default=1000, help="of the longest source, in characters")
    add("--jobs", type=int, default=os.cpu_count())
    add("--seconds", type=float, default=float("inf"), help="start no program after this long")
    add("--patience", type=int, default=30, help="seconds after which a program has hung")
    add("--failures", type=Path, default=Path("build/fuzz"), help="where reproducers go")
    add("--shrink", action="store_true", help="afterwards make each reproducer small: slow")
    return parser.parse_args()


def _names(known, text):
    names = text.split(",")
    for name in set(names) - set(known):
        raise argparse.ArgumentTypeError(f"there is no {name!r}; choose from {', '.join(known)}")
    return names


def _strides(known, text):
    strides = {
        name: int(stride or 1) for name, _, stride in (x.partition("/") for x in text.split(","))
    }
    _names(known, ",".join(strides))
    return strides


def main():
    options, started = parse_arguments(), time.monotonic()
    campaign = Campaign(options)
    # The counts are printed however the run ends.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["KLC_CACHE_DIR"] = cache
        os.environ.setdefault("KLC_VERIFY", "1")
        os.environ.setdefault("KLC_NUM_THREADS", "3")
        # Workers then start with the compiler loaded.
        Trial.draw(random.Random(0), 200, ["anything"], steered=0).run("cpu")
        try:
            campaign.run()
        except KeyboardInterrupt:
            return 130
        finally:
            print(f"{campaign.summary()}, in {time.monotonic() - started:.0f} s", flush=True)
        if options.shrink and options.kind != "mutant":
            campaign.shrink_failures()
    return bool(campaign.failures)


if __name__ == "__main__":
    sys.exit(main())
