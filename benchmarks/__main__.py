"""Runs KL beside its peers, checks every result, and writes JSON, a table and a chart."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.peers import PEERS
from benchmarks.results import KL, Results
from benchmarks.rows import COPY
from benchmarks.sections import ONLY_ON, SECTIONS
from benchmarks.session import Session
from benchmarks.worker import ProbeError, ProbeProcess


def parse_options() -> argparse.Namespace:
    def words(text: str) -> tuple[str, ...]:
        return tuple(text.split(","))

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"all, or any of {', '.join(SECTIONS)} (default: suite)")
    add("--device", choices=PEERS, default="cpu")
    add("--rows", type=words, default=("",), help="parts of the names to run: softmax,4099")
    add(
        "--peers", type=words, help="none, or some of " + " or ".join(map(",".join, PEERS.values()))
    )
    add("--held-out", action="store_true", help="also time the corpus's held-out set")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for every side")
    add("--shrink", type=int, default=1, help="divide the sizes by this, for a smoke run")
    add("--seconds", type=float, default=0.1, help="how long to time each side of a row")
    add("--timeout", type=float, default=120, help="seconds after which a side counts as hung")
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for the results")
    add(
        "--redraw",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="only remake the table and charts beside each, and print the tables as one page",
    )
    options = parser.parse_args()

    sections = [name for name in SECTIONS if ONLY_ON.get(name, options.device) == options.device]
    options.sections = sections if options.sections == ["all"] else options.sections or ["suite"]
    peers = PEERS[options.device]
    options.peers = () if options.peers == ("none",) else options.peers or peers
    for chosen, known in ((options.sections, sections), (options.peers, peers)):
        for name in set(chosen) - set(known):
            parser.error(f"{options.device} has no {name!r}; choose from {', '.join(known)}")
    if min(options.threads, options.shrink, options.seconds, options.timeout) <= 0:
        parser.error("--threads, --shrink, --seconds and --timeout must be positive")
    return options


def level_the_field(threads: int) -> None:
    """Sets what every worker inherits: the same threads and memory policy for all sides."""
    for name in ("KLC", "OMP", "MKL", "OPENBLAS", "NUMBA"):
        os.environ[f"{name}_NUM_THREADS"] = str(threads)
    os.environ.update(
        # Freed memory stays with the process, so that no side is timed on page faults.
        MALLOC_MMAP_MAX_="0",
        MALLOC_TRIM_THRESHOLD_=str(2**40),
        # NumPy and KL ask for huge pages. This makes PyTorch ask too.
        THP_MEM_ALLOC_ENABLE="1",
        # No pool of compilers runs in the background while another side is timed.
        TORCHINDUCTOR_COMPILE_THREADS="1",
        # The Numba peers build the thread count into their code.
        NUMBA_CACHE_DIR=str(Path(f"build/numba-{threads}").resolve()),
    )


def run(session: Session, sections: list[str], path: Path) -> Results:
    start = time.perf_counter()
    machine = session.worker.call("machine:describe", session.device, session.threads)
    results = Results(f"python -m benchmarks {shlex.join(sys.argv[1:])}", session.device, machine)
    if {"suite", "neighbours", "lengths", "corpus"} & set(sections):
        copied = COPY.fitted(session.device, session.shrink)
        arguments = copied, session.device, session.seconds
        results.copy = session.worker.call("throughput:copy_bandwidth", *arguments)
        print(f"copy: {results.copy:.0f} GB/s", file=sys.stderr, flush=True)
    for section in sections:
        for line in SECTIONS[section](session):
            results.sections.setdefault(section, []).append(line)
            path.write_text(results.to_json())
            elapsed = time.perf_counter() - start
            print(
                f"[{elapsed:3.0f} s]", report.progress(results, line), file=sys.stderr, flush=True
            )
    return results


def publish(runs: dict[Path, Results]) -> None:
    print(report.markdown(*runs.values()), end="", flush=True)
    for path, results in runs.items():
        write_beside(results, path)


def write_beside(results: Results, path: Path) -> None:
    """The table and the charts of a run, beside its JSON."""
    path.with_suffix(".md").write_text(report.markdown(results))
    for section, lines in results.sections.items():
        if charted := [line for line in lines if line.moved and not line.is_ranked]:
            from benchmarks.chart import draw

            draw(results, charted, path.with_name(f"{path.stem}-{section}.svg"))


def main() -> None:
    options = parse_options()
    if options.redraw:
        publish({path: Results.from_json(path.read_text()) for path in options.redraw})
        return
    level_the_field(options.threads)
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"{options.device}.json"
    session = Session(
        device=options.device,
        threads=options.threads,
        peers=options.peers,
        patterns=options.rows,
        shrink=options.shrink,
        seconds=options.seconds,
        timeout=options.timeout,
        held_out=options.held_out,
        worker=ProbeProcess(options.timeout),
    )
    try:
        results = run(session, options.sections, path)
    except ProbeError as error:
        sys.exit(f"cannot measure on {options.device}: {error}")
    finally:
        session.worker.stop()
    if not results.sections:
        sys.exit("no row has such a name")
    publish({path: results})
    if any(line.sides[KL].failure for lines in results.sections.values() for line in lines):
        sys.exit("KL failed in some rows")


if __name__ == "__main__":
    main()
