"""NumPy arrays sent through the GPU, beside the same call on the CPU."""

from __future__ import annotations

import numpy as np

from benchmarks.contenders import Call
from benchmarks.cuda import arrays, with_cyloss
from benchmarks.cuda.cases import SOFTMAX_CROSS_ENTROPY, TiledCase, sized
from benchmarks.cuda.table import Rig, Table, Trial, quotient
from benchmarks.timing import seconds_per_call

GPU, CPU = 'device="cuda"', "CPU"
BINARY = "binary_cross_entropy_with_logits"
SHAPES = (32, 10), (256, 1000), (4096, 1000), (1024, 50257)
CASES = [
    *(sized(SOFTMAX_CROSS_ENTROPY, SOFTMAX_CROSS_ENTROPY, *shape) for shape in SHAPES),
    *(sized(BINARY, BINARY, *shape, targets="binary") for shape in SHAPES[1:]),
]


def _trial(case: TiledCase, column: str, rig: Rig) -> Trial:
    def milliseconds(call: Call) -> float:
        # The host's clock, since such a call returns only once its results are back.
        return 1e3 * seconds_per_call(call, rig.stopwatch.duration)

    inputs = [np.concatenate([tile] * case.repeats) for tile in arrays.tiles(case)]
    call = with_cyloss.prepare(case, inputs, device="cuda" if column == GPU else None)
    return Trial(call, with_cyloss.expected(case), milliseconds)


TABLE = Table(
    CASES,
    [[CPU, GPU]],
    _trial,
    {"speed-up": quotient(CPU, GPU)},
    "Times are in ms, for value and gradient in float32, with the copies to the GPU and back.",
)
