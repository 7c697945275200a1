"""Results as Markdown that also reads well in a terminal: tables, means and verdicts."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.corpus.section import MOST_GAIN, summary
from benchmarks.results import KL, ResultLine, Results
from benchmarks.rows import OUTSIDE_COPY_MEAN, SUITE

GPU_SHARE_OF_COPY = 0.90
CPU_LEAD = 1.5


def markdown(first: Results, *others: Results) -> str:
    """One page, for runs on the same machine."""
    machine = ", ".join(f"{name}: {value}" for name, value in first.machine.items())
    parts = [f"# Benchmarks on {first.device}", machine]
    for results in (first, *others):
        copy = f". A large copy moves {results.copy:.0f} GB/s." if results.copy else ""
        for name, lines in results.sections.items():
            parts += [f"## {name}", f"`{results.command}`{copy}", _table(results, lines)]
            parts.append("\n".join(f"- {finding}" for finding in _findings(results, name, lines)))
    return "\n\n".join(parts) + "\n"


def progress(results: Results, line: ResultLine) -> str:
    """One line of text, for while the run goes on."""
    cells = _cells(results, line, list(line.sides))
    figures = "  ".join(f"{head} {text}" for head, text in cells.items() if text)
    return f"{line.name}:  {figures}"


def _figure(line: ResultLine, side: str) -> str:
    if side not in line.sides:
        return ""
    cost = line.sides[side].cost
    if cost is None:
        return "failed"
    if line.moved and not line.is_ranked:
        rate = line.moved / cost / 1e9
        text = f"{rate:.0f} GB/s" if rate >= 100 else f"{rate:.1f} GB/s"
    elif line.operations:
        text = f"{line.operations / cost / 1e12:.4g} TFLOP/s"
    elif line.unit == "bytes":
        text = f"{cost / 1e6:.1f} MB"
    elif cost >= 1:
        text = f"{cost:.2f} s"
    else:
        text = f"{cost * 1e3:.4g} ms" if cost >= 1e-4 else f"{cost * 1e6:.3g} us"
    return f"WRONG ({text})" if line.sides[side].failure else text


def _verdict(value: float, target: float) -> str:
    return "met" if value >= target else "MISSED"


def _cells(results: Results, line: ResultLine, sides: list[str]) -> dict[str, str]:
    share, ratio = results.share_of_copy(line), line.ratio
    return {side: _figure(line, side) for side in sides} | {
        "of copy": "" if share is None else f"{share:.2f}",
        "ratio": "" if ratio is None else f"{ratio:.2f}",
        "target": "" if ratio is None else f"{line.target:.2f} {_verdict(ratio, line.target)}",
    }


def _table(results: Results, lines: list[ResultLine]) -> str:
    sides = list(dict.fromkeys(side for line in lines for side in line.sides))
    lines = sorted(lines, key=lambda line: (line.ratio or 0) if line.is_ranked else 0)
    rows = [{"row": line.name} | _cells(results, line, sides) for line in lines]
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    widths = {head: max(len(head), *(len(row[head]) for row in rows)) for head in heads}
    rule = {head: "-" * (width - 1) + ":" for head, width in widths.items()}
    rule["row"] = "-" * widths["row"]

    def text(row: dict[str, str]) -> str:
        padded = (row[head].rjust(widths[head]) for head in heads[1:])
        return "| " + " | ".join([row["row"].ljust(widths["row"]), *padded]) + " |"

    return "\n".join(map(text, [{head: head for head in heads}, rule, *rows]))


def _findings(results: Results, section: str, lines: list[ResultLine]) -> Iterator[str]:
    def mean(what: str, values: list[float], target: float | None, whole: int) -> Iterator[str]:
        if values:
            value = geometric_mean(values)
            text = f"Geometric mean of {what}, over {len(values)} rows: {value:.3f}"
            if section == "suite" and target:
                verdict = _verdict(value, target) if len(values) == whole else "needs every row"
                text += f" (target {target}: {verdict})"
            yield text

    on_gpu = results.device == "cuda"
    ratios = [line.ratio for line in lines if line.ratio is not None]
    if section == "corpus":
        yield from summary(lines)
    elif section == "tuning" and ratios:
        gain = 1 / geometric_mean(ratios)
        yield f"Geometric mean of the gains: {gain:.3f} (target: under {MOST_GAIN})"
    elif any(line.moved for line in lines):
        bound = [line for line in lines if not line.name.startswith(OUTSIDE_COPY_MEAN)]
        whole = len(SUITE) - len(OUTSIDE_COPY_MEAN)
        ours = [share for line in bound if (share := results.share_of_copy(line, KL))]
        best = [share for line in bound if (share := results.share_of_copy(line, line.best_rival))]
        yield from mean("KL's share of copy", ours, GPU_SHARE_OF_COPY if on_gpu else None, whole)
        yield from mean("the best peer's share of copy", best, None, whole)
        yield from mean("KL over the best peer", ratios, None if on_gpu else CPU_LEAD, len(SUITE))
    if ratios:
        met = sum(line.ratio is not None and line.ratio >= line.target for line in lines)
        contested = sum(len(line.sides) > 1 for line in lines)
        yield f"{met} of {contested} rows meet their target."
    for line in lines:
        for name, side in line.sides.items():
            if side.failure:
                yield f"FAILED: {line.name}, {name}: {side.failure}"
