"""`linear_cross_entropy` on distilgpt2's head, in NumPy and in PyTorch."""

from __future__ import annotations

from dataclasses import replace

from benchmarks.case import Case
from benchmarks.contenders import CYLOSS
from benchmarks.suite import Row, Suite, Timings, figure, milliseconds, ratio

CLASSES, WIDTH = 50257, 768
PEERS = ["unfused", "cyloss.torch", "torch-unfused", "torch", "torch-chunked"]
OVER_UNFUSED, FROZEN_OVER_UNFUSED = 1.1, 0.7
SCRATCH_MB = 100

_TRAINED = [
    Case(f"{rows} rows", "linear_cross_entropy", (rows, CLASSES), width=WIDTH)
    for rows in (256, 1024, 4096)
]
CASES = [
    *_TRAINED,
    replace(_TRAINED[1], name="1024 rows, wrt hidden", options={"wrt": ("hidden",)}),
]
# Each ratio's column, and the contenders whose times it divides. Of several, the fastest counts.
_RATIOS = {
    "NumPy over unfused": (CYLOSS, ["unfused"]),
    "PyTorch over unfused": ("cyloss.torch", ["torch-unfused"]),
    "over PyTorch's own": ("cyloss.torch", ["torch", "torch-chunked"]),
}


def row(case: Case, timings: Timings) -> Row:
    seconds, missed = timings[case.name], []
    cells = {contender: milliseconds(time) for contender, time in seconds.items()}
    for column, (ours, others) in _RATIOS.items():
        times = [seconds[each] for each in others if each in seconds]
        if ours in seconds and times:
            limit = FROZEN_OVER_UNFUSED if case.options else OVER_UNFUSED if len(others) == 1 else 1
            cells[column] = ratio(seconds[ours] / min(times))
            missed += [f"{column} within {limit:g}x"] * (seconds[ours] > limit * min(times))
    return Row(cells, missed)


def memory_row(case: Case, scratch_bytes: int) -> Row:
    missed = [f"under {SCRATCH_MB} MB"] * (scratch_bytes >= SCRATCH_MB * 1e6)
    return Row({"scratch MB": figure(scratch_bytes / 1e6)}, missed)


SUITE = Suite(CASES, CYLOSS, PEERS, [CYLOSS, *PEERS, *_RATIOS, "scratch MB"], row, memory_row)
