"""The names of the scheduler's choices, as `@schedule` takes them and `klc inspect` prints them.

Which choices a statement has, and which options each has there, only scheduling it can tell. This
is what can be said beforehand, to an editor and to `klc check`.
"""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Literal, NamedTuple

from klc.compiler.abi.targets import TARGETS
from klc.lang.advice import Advice, Option, Setting, ignored, spelled
from klc.lang.diagnostics import Diagnostic
from klc.lang.phrases import listed


class ChoiceKind(NamedTuple):
    meaning: str
    numbers: Literal["a power of two", "a whole number", "`true` or `false`", ""]
    words: tuple[str, ...] = ()

    def allows(self, value: Option) -> bool:
        if isinstance(value, str):
            return value in self.words
        if isinstance(value, bool):
            return self.numbers == "`true` or `false`"
        is_power = self.numbers == "a power of two" and value.bit_count() == 1
        return value >= 0 and (is_power or self.numbers == "a whole number")

    @property
    def values(self) -> str:
        words = listed(map(spelled, self.words), "or") if self.words else ""
        return " or ".join(filter(None, [self.numbers, words]))


def _switch(meaning: str) -> ChoiceKind:
    return ChoiceKind(meaning, "`true` or `false`")


def _power(meaning: str, *words: str) -> ChoiceKind:
    return ChoiceKind(meaning, "a power of two", words)


def _count(meaning: str) -> ChoiceKind:
    return ChoiceKind(meaning, "a whole number")


def _word(meaning: str, *words: str) -> ChoiceKind:
    return ChoiceKind(meaning, "", words)


TARGET = _word("where the line applies", "cpu", "cuda", *TARGETS)

CHOICES = {
    # Who runs a loop
    "mapping": _word("who takes an iteration", "groups", "lanes"),
    "flatten": _switch("nested loops run as one"),
    "merge_axes": _switch("packed axes run as one"),
    "divide_axes": _switch("an axis is split where subscripts divide its index"),
    "interchange": _switch("a serial loop moves inside the parallel one that it repeats"),
    "lane_axis": _count("the axis that lanes lie along"),
    "serial_last_axis": _switch("each lane loops over the last axis"),
    "serial_unroll": _power("copies of the body of a lane's own loop", "whole"),
    "rows_in_turn": _switch("the whole device takes one row after another"),
    "one_group": _switch("one group does all the work"),
    "thread_each": _switch("a thread takes just one iteration"),
    "chunk": _power("iterations for each group"),
    "chunk_columns": _power("the width of a group's chunk"),
    "task_cost": _power("the work of one CPU task, in instructions"),
    "ascending": _switch(
        "a CPU's tasks start in order, where each thread would have a run of them"
    ),
    # Small tensors
    "fix_extents": _switch("small dimensions are compiled as constants"),
    "hold_rows": _switch("a lane moves its own short rows whole"),
    "row_unroll": _power("neighbours that a lane takes at once from a long row of its own"),
    "walk_in_bands": _switch("a CPU's lanes go down their columns a few rows at a time"),
    "stage_terms": _switch("a whole group works out the terms of a serial loop"),
    "lane_registers": _switch("a lane's small tiles become registers"),
    # Reuse
    "jam": _count("iterations that run side by side, and share what they load"),
    "jam_channels": _switch("the reductions of a tiny last axis run side by side"),
    "batch_columns": _switch("a sum of products takes its columns from the last axis alone"),
    "transpose": _switch("an operand that is read many times is stored transposed first"),
    # Reductions, scans and atomics
    "split": _word("how a reduced axis is cut", "none", "pieces", "bands", "bands_per_row"),
    "nest_columns": _switch("a column is reduced and used in one loop"),
    "pieces": _power("the most pieces of a reduced or scanned axis"),
    "interleave_pieces": _switch("pieces take alternate rows"),
    "copies": _power("private copies of a tensor that is reduced into"),
    "radix": _power("chunks in a band of a scan"),
    "private_atomics": _switch("each group updates its own copy"),
    "own_rows": _switch("each row that is updated atomically goes to one CPU thread"),
    "local_copies": _switch("a private copy is a tile until it is finished"),
    "ways": _power("copies of an atomic tensor in each group"),
    # Vectors
    "width": _power("elements in a vector"),
    "unroll": _power("vectors in each trip of a loop"),
    "order": _word("how threads share a row", "blocked", "interleaved", "peeled"),
    "windows": _switch("a thread picks its taps from aligned vectors"),
    "straight_steps": _switch("a short row runs with no loop"),
    "straight_rows": _switch("a few rows run with no loop"),
    "seams": _switch("a test or a quotient is one scalar wherever a vector's lanes agree on it"),
    "sliding": _switch("a window that lies in its row is tested once, and not at each tap"),
    "always_mask": _switch("no second body for whole vectors"),
    # Memory
    "store_always": _switch("a store under a condition writes back the old value if that fails"),
    "keep_rows": _switch("a row is kept between passes over it"),
    "hold_tiles": _switch("tiles stay in registers"),
    "space": _word("where a tile lives", "shared", "private", "scratch"),
    "measure_tiles": _switch("tiles whose shape follows data are measured before they get room"),
    "stage": _switch("crosswise loads go through a tile"),
    "stage_side": _power("the side of that tile"),
    "prefetch": _switch("the next row is fetched early"),
    "look_ahead": _switch("a CPU fetches the next strip of an operand while it multiplies"),
    "stream": _switch("stores bypass the caches"),
    "peel": _switch("a CPU's stores start at an aligned address"),
    "early_bytes": _count("how much a thread reads ahead"),
    # A GPU's launch
    "threads": _power("threads in a group"),
    "columns": _power("threads along a row"),
    "groups": _power("groups in a block"),
    "cluster": _power("blocks in a group"),
    "resident": _count("blocks that should fit a multiprocessor"),
    "fragments": _switch("lanes lie as a tensor core holds them"),
    # Matrix products
    "block": _switch("a product is cut into blocks"),
    "unit": _word("what multiplies", "fma", "mma", "wgmma"),
    "product_apart": _switch("a product runs after the loop over its rows, and not in it"),
    "boxes": _switch("a block of a convolution takes a box of pixels as its rows"),
    "hold_operand": _switch("an operand is computed straight into registers"),
    "block_rows": _count("rows of a block"),
    "block_columns": _power("columns of a block"),
    "block_depth": _power("depth of a block"),
    "strip": _count("rows of its left operand that a CPU packs at once"),
    "taper": _switch("a CPU's last blocks are cut smaller"),
    "swap_sides": _switch("the transposed product is made"),
    "split_depth": _switch("several groups share the depth"),
    "pack": _switch("an operand is stored first"),
    "copy": _switch("an operand is copied in whole units"),
    "squares": _switch("a CPU transposes a tile by shuffles"),
    "engine": _switch("the copy engine fetches operands"),
    "stages": _count("copies of each operand in flight"),
    "persist": _switch("resident blocks take all groups in turn"),
    "block_keys": _switch("rows that share their keys go in blocks"),
    "step_keys": _power("keys that a block of rows takes at once"),
    "split_keys": _switch("several groups share a block's keys"),
    "overlap": _switch("a product runs behind the next trip's other work"),
    "alternate": _switch("warpgroups start their products in turn"),
    "pair_blocks": _switch("a group takes an early block of rows and a late one"),
    "tiles": _switch("a group's products are products of tiles"),
    "speculate": _switch("a row's loop runs without its rare branches first"),
    "warps": _power("warps that share a group's products"),
    "stage_output": _switch("results leave by the copy engine"),
}


def review(advice: Advice) -> Iterator[Diagnostic]:
    """The warnings that hold for every call."""
    yield from advice.faults
    for setting in filter(None, [advice.target, *advice.settings]):
        if warning := fault_of(setting):
            yield warning


def fault_of(setting: Setting) -> Diagnostic | None:
    name, value, span = setting
    kind = TARGET if name == "target" else CHOICES.get(name)
    if kind is None:
        near = get_close_matches(name, [*CHOICES, "target", "when"], 1)
        hint = (
            f"did you mean `{near[0]}`?" if near else "`klc inspect` prints a statement's choices"
        )
        return ignored(span, f"the scheduler has no choice `{name}`", hint)
    if not kind.allows(value):
        return ignored(span, f"`{name}` cannot be `{spelled(value)}`", f"it is {kind.values}")
    return None
