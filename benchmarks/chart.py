"""A bar chart of each row's bandwidth: KL beside its peers, against the copy."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.results import KL, ResultLine, Results

STYLES = {
    KL: ("KL", "#d1495b"),
    "eager": ("PyTorch eager", "#9db4c0"),
    "compile": ("torch.compile", "#30638e"),
    "triton": ("Triton", "#edae49"),
    "cupy": ("CuPy", "#66a182"),
    "numpy": ("NumPy", "#66a182"),
    "numba": ("Numba", "#edae49"),
}


def draw(results: Results, lines: list[ResultLine], path: Path) -> None:
    """The suffix of `path` chooses the format."""
    figure = Figure(figsize=(9, 1.4 + 0.45 * len(lines)), layout="constrained")
    axes = figure.subplots()
    thickness = 0.8 / max(len(line.sides) for line in lines)
    handles: dict[str, Any] = {}
    for place, line in enumerate(lines):
        for index, side in enumerate(line.costs):
            label, colour = STYLES[side]
            offset = (index - (len(line.costs) - 1) / 2) * thickness
            bars = axes.barh(place + offset, line.bandwidth(side) or 0, thickness, color=colour)
            handles[label] = bars
            if side == KL and line.ratio:
                axes.bar_label(bars, [f"{line.ratio:.2f}x"], padding=3, fontsize=8, color=colour)
    if results.copy:
        handles["copy"] = axes.axvline(results.copy, color="0.3", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(lines)), [line.name for line in lines])
    axes.set_ylim(len(lines) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.set_xlabel("GB/s, and KL over the best peer")
    axes.set_title(results.machine.get("GPU") or results.machine.get("CPU", ""))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        handles.values(), handles.keys(), loc="outside lower center", ncols=6, frameon=False
    )
    # Text stays text, and the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kl"}):
        figure.savefig(path, metadata={"Date": None})
