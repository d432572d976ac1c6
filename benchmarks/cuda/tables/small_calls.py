"""Calls so small that their fixed cost counts, beside eager PyTorch."""

from __future__ import annotations

from typing import Any

from benchmarks.cuda import with_cyloss
from benchmarks.cuda.cases import SOFTMAX_CROSS_ENTROPY, TiledCase, sized
from benchmarks.cuda.table import ALLOCATING, CYLOSS, EAGER, Rig, Table, Trial, quotient

SHAPES = (32, 10), (256, 1000), (4096, 1000)
CALLS: list[tuple[str, str, dict[str, Any]]] = [
    ("value_and_grad", SOFTMAX_CROSS_ENTROPY, {}),
    (
        "grad, normalizer",
        SOFTMAX_CROSS_ENTROPY,
        {"grad_only": True, "options": {"normalizer": 100.0}},
    ),
    ("forward", "log_softmax", {"targets": "none"}),
]
CASES = [
    sized(f"{loss}, {call}", loss, *shape, **fields)
    for call, loss, fields in CALLS
    for shape in SHAPES
]


def _trial(case: TiledCase, column: str, rig: Rig) -> Trial:
    if column == EAGER:
        from benchmarks.cuda import with_torch

        call = with_torch.prepare_eager(case, rig)
    else:
        call = with_cyloss.prepare_on_stream(case, rig, has_out=column == CYLOSS)
    return Trial(call, with_cyloss.expected(case), rig.stopwatch.microseconds_per_call)


TABLE = Table(
    CASES,
    [[CYLOSS, ALLOCATING], [EAGER]],
    _trial,
    {"speed-up": quotient(EAGER, CYLOSS)},
    "Times are in microseconds a call, in float32. Calls are made back to back on a stream, so a "
    "time is the host's or the GPU's, whichever is longer.",
)
