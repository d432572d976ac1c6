"""`linear_cross_entropy`, forward and backward, beside its bare products and its peers."""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor

from benchmarks.contenders import Call
from benchmarks.cuda import with_torch
from benchmarks.cuda.cases import TiledCase
from benchmarks.cuda.layers import LAYERS, OBJECTIVES, ROWS
from benchmarks.cuda.table import (
    COMPILED,
    CUT,
    CYLOSS,
    EAGER,
    LIGER,
    Figures,
    Rig,
    Table,
    Trial,
    quotient,
)

PRODUCTS, UNFUSED = "products", "unfused"
PEAKS = {"MB": CYLOSS, "PyTorch's MB": EAGER}
OVER_PRODUCTS = 1.1
REFERENCE_ROWS = 512  # at a time, so that the expected loss needs little memory
LEGEND = (
    "Times are in ms, forward and backward, in bfloat16. MB is the peak beyond the inputs. A peer "
    "that runs out of memory reads inf."
)


def cases_of(name: str) -> list[TiledCase]:
    return [
        TiledCase(
            f"{width} x {classes}, {rows} rows",
            name,
            (rows, classes),
            dtype="bfloat16",
            width=width,
        )
        for (width, classes), rows in product(LAYERS, ROWS)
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


def _products(hidden: Tensor, weight: Tensor) -> Call:
    """The three products, with logits whose rows are aligned."""
    logits = hidden.new_empty(len(hidden), math.ceil(len(weight) / 8) * 8)[:, : len(weight)]
    return lambda: (torch.mm(hidden, weight.T, out=logits), logits @ weight, logits.T @ hidden)


def _objective(case: TiledCase, column: str) -> with_torch.Function:
    ours, unfused, pytorchs = OBJECTIVES[case.loss]
    if column == LIGER:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        loss = LigerFusedLinearCrossEntropyLoss()
        return lambda hidden, weight, labels: loss(weight, hidden, labels)
    if column == CUT:
        from cut_cross_entropy import linear_cross_entropy

        return linear_cross_entropy
    if column == COMPILED:
        return with_torch.compiled(pytorchs)
    return {CYLOSS: ours, UNFUSED: unfused, EAGER: pytorchs}[PEAKS.get(column, column)]


def trial(case: TiledCase, column: str, rig: Rig) -> Trial:
    def milliseconds(call: Call) -> float:
        return 1e3 * rig.stopwatch.seconds_per_call(call)

    (hidden, weight), labels = _inputs(case, rig)
    if column == PRODUCTS:
        return Trial(_products(hidden, weight), [], milliseconds)
    parts = zip(hidden.split(REFERENCE_ROWS), labels.split(REFERENCE_ROWS))
    losses = torch.stack([_objective(case, EAGER)(x, weight, y) for x, y in parts])
    call = with_torch.with_backward(_objective(case, column), [hidden, weight], labels)
    return Trial(call, [losses.mean().item()], _peak_megabytes if column in PEAKS else milliseconds)


def _missed(case: TiledCase, known: Figures) -> str:
    limits = {f"behind {each}": known.get(each) for each in (EAGER, COMPILED, LIGER, CUT)}
    limits[f"over {OVER_PRODUCTS}x the products"] = OVER_PRODUCTS * known.get(PRODUCTS, math.inf)
    return ", ".join(
        text for text, limit in limits.items() if known.get(CYLOSS, 0) > (limit or math.inf)
    )


TABLE = Table(
    cases_of("linear_cross_entropy"),
    [[CYLOSS, PRODUCTS, UNFUSED, EAGER], [*PEAKS], [LIGER, CUT], [COMPILED]],
    trial,
    {"over products": quotient(CYLOSS, PRODUCTS), "missed": _missed},
    LEGEND,
)
