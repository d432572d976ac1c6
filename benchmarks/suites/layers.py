"""`cyloss.special` beside SciPy, and `cyloss.torch` beside PyTorch's own loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

from benchmarks.case import Case
from benchmarks.suite import Row, Suite, Timings, milliseconds, ratio

SHAPES = {"10": ((10,), None), "2^24": ((2**24,), None), "16384x1024": ((16384, 1024), 1)}
SPECIAL_CASES = [
    Case(
        f"{name} {size}, {dtype}",
        name,
        shape,
        "none",
        dtype,
        options={"axis": axis} if axis else {},
    )
    for name in ("softmax", "log_softmax", "logsumexp", "expit", "log_expit")
    for size, (shape, axis) in SHAPES.items()
    for dtype in ("float32", "float64")
    if not (axis and name.endswith("expit"))
]


def cross_entropies(*shapes: tuple[int, int]) -> list[Case]:
    return [Case(f"{n}x{c}", "softmax_cross_entropy", (n, c)) for n, c in shapes]


def beside(
    cases: Sequence[Case], subject: str, peer: str, required: Callable[[Case], float], *more: str
) -> Suite:
    def row(case: Case, timings: Timings) -> Row:
        seconds = timings[case.name]
        cells = {contender: milliseconds(time) for contender, time in seconds.items()}
        if peer not in seconds:
            return Row(cells, [])
        speed_up = seconds[peer] / seconds[subject]
        missed = [f"{required(case)}x {peer}"] if speed_up < required(case) else []
        return Row({**cells, "speed-up": ratio(speed_up)}, missed)

    return Suite(cases, subject, [peer, *more], [subject, peer, "speed-up", *more], row)


SPECIAL = beside(SPECIAL_CASES, "cyloss.special", "scipy", lambda case: 1 if case.in_cache else 5)
AUTOGRAD = beside(
    cross_entropies((32, 10), (256, 1000), (1024, 32000)),
    "cyloss.torch",
    "torch.nn",
    lambda case: 1 if case.in_cache else 2,
)
TORCH_STEP = beside(
    cross_entropies((32, 10), (512, 1000), (512, 32000)),
    "cyloss.torch-step",
    "torch.nn-step",
    lambda case: 0,
    "cyloss imported first",
)
