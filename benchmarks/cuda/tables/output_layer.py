"""The linear functions of `cyloss.torch`, forward and backward, beside the unfused layer."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

import cyloss.torch
from benchmarks.contenders import Call
from benchmarks.cuda import with_torch
from benchmarks.cuda.cases import TiledCase
from benchmarks.cuda.table import CYLOSS, EAGER, Rig, Table, Trial, quotient

ROWS, CLASSES, WIDTH = (256, 1024, 4096), 50257, 768
UNFUSED = "unfused"
CONTENDERS = CYLOSS, UNFUSED, EAGER
PEAKS = {"MB": CYLOSS, "PyTorch's MB": EAGER}


def _policy(scores: tuple[Tensor, ...]) -> Tensor:
    return -(scores[0] + 0.01 * scores[1]).mean()


def _pytorchs_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    y = logits.float().log_softmax(-1)
    return y.gather(-1, labels[:, None])[:, 0], -(y.exp() * y).sum(-1)


# For each function: itself, the whole products around the kernels of cyloss, and PyTorch alone.
OBJECTIVES: dict[str, list[with_torch.Function]] = {
    "linear_cross_entropy": [
        cyloss.torch.linear_cross_entropy,
        lambda x, w, y: cyloss.torch.softmax_cross_entropy(x @ w.T, y),
        lambda x, w, y: functional.cross_entropy((x @ w.T).float(), y),
    ],
    "linear_label_scores": [
        lambda x, w, y: _policy(cyloss.torch.linear_label_scores(x, w, y)),
        lambda x, w, y: _policy(cyloss.torch.label_scores(x @ w.T, y)),
        lambda x, w, y: _policy(_pytorchs_scores(x @ w.T, y)),
    ],
}
CASES = [
    TiledCase(f"{name}, {dtype}, {rows} rows", name, (rows, CLASSES), dtype=dtype, width=WIDTH)
    for name, dtype, rows in product(OBJECTIVES, ("bfloat16", "float32"), ROWS)
]


def _inputs(case: TiledCase, rig: Rig) -> tuple[list[Tensor], Tensor]:
    """Return the hidden states with the weight, and the labels."""
    assert case.width
    with_torch.start(rig)
    torch.manual_seed(0)
    dtype, device = getattr(torch, case.dtype), rig.torch_device
    layer = [
        torch.randn(length, case.width, dtype=dtype, device=device).mul_(case.width**-0.25)
        for length in case.shape
    ]
    return layer, torch.randint(case.shape[1], case.shape[:1], device=device)


def _peak_megabytes(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _trial(case: TiledCase, column: str, rig: Rig) -> Trial:
    def milliseconds(call: Call) -> float:
        return 1e3 * rig.stopwatch.seconds_per_call(call)

    objectives = dict(zip(CONTENDERS, OBJECTIVES[case.loss]))
    layer, labels = _inputs(case, rig)
    expected = objectives[EAGER](*layer, labels).item()
    call = with_torch.with_backward(objectives[PEAKS.get(column, column)], layer, labels)
    return Trial(call, [expected], _peak_megabytes if column in PEAKS else milliseconds)


TABLE = Table(
    CASES,
    [[*CONTENDERS, *PEAKS]],
    _trial,
    {"over unfused": quotient(CYLOSS, UNFUSED)},
    f"Times are in ms, forward and backward, for {CLASSES} classes and a width of {WIDTH}. MB is "
    "the peak beyond the inputs.",
)
