"""The command line of a generator that checks one program for each seed."""

import sys
import traceback


def check_seeds(check):
    first, count, devices = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split(",")
    failures = 0
    for seed in range(first, first + count):
        for device in devices:
            try:
                check(seed, device)
            except Exception:
                failures += 1
                print(f"seed {seed} fails on {device}:", traceback.format_exc(-3), flush=True)
    print(f"{failures} failures in {count} programs")
    sys.exit(failures > 0)
