"""Softmax cross entropy through `cyloss.torch`, forward and backward, beside its peers."""

from __future__ import annotations

import cyloss.torch
from benchmarks.cuda import with_cyloss, with_torch
from benchmarks.cuda.cases import SOFTMAX_CROSS_ENTROPY, TiledCase, sized
from benchmarks.cuda.table import COMPILED, CYLOSS, EAGER, LIGER, Rig, Table, Trial, quotient

SHAPES = (32, 10), (256, 1000), (4096, 1000), (4096, 50257), (4096, 128256)
CASES = [
    sized(dtype, SOFTMAX_CROSS_ENTROPY, *shape, dtype=dtype)
    for dtype in ("float32", "bfloat16")
    for shape in SHAPES
]


def _loss(case: TiledCase, column: str) -> with_torch.Function:
    if column == CYLOSS:
        return cyloss.torch.softmax_cross_entropy
    if column == LIGER:
        from liger_kernel.transformers import LigerCrossEntropyLoss

        # It overwrites the logits, so only its first results, which are those checked, are right.
        return LigerCrossEntropyLoss()
    function = with_torch.function_of(case)
    return with_torch.compiled(function) if column == COMPILED else function


def _trial(case: TiledCase, column: str, rig: Rig) -> Trial:
    logits, labels = with_torch.tensors(case, rig)
    call = with_torch.with_backward(_loss(case, column), [logits], labels)
    return Trial(call, with_cyloss.expected(case), rig.stopwatch.microseconds_per_call)


TABLE = Table(
    CASES,
    [[CYLOSS, EAGER], [LIGER], [COMPILED]],
    _trial,
    {"speed-up": quotient(EAGER, CYLOSS)},
    "Times are in microseconds, for softmax cross entropy, forward and backward. The speed-up is "
    "over eager PyTorch. Liger-Kernel, if installed, writes the gradient over the logits, and is "
    "not charged for a copy of them; the others leave them intact.",
)
