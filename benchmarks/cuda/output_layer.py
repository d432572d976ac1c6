"""Times the linear functions of `cyloss.torch`, forward and backward, beside the unfused layer."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional

import cyloss.torch
from benchmarks.suite import milliseconds, ratio
from benchmarks.timing import seconds_per_call

ROWS, CLASSES, WIDTH = (256, 1024, 4096), 50257, 768
TOY_ROWS, TOY_CLASSES, TOY_WIDTH = (9,), 131, 8
COLUMNS = ["output layer", "cyloss", "unfused", "PyTorch", "over unfused", "MB", "PyTorch's MB"]
AGREEMENT = 1e-2

Objective = Callable[[Tensor, Tensor, Tensor], Tensor]


def _policy(scores: tuple[Tensor, ...]) -> Tensor:
    return -(scores[0] + 0.01 * scores[1]).mean()


def _pytorchs_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    y = logits.float().log_softmax(-1)
    return y.gather(-1, labels[:, None])[:, 0], -(y.exp() * y).sum(-1)


# For each function: itself, the whole products around the kernels of cyloss, and PyTorch alone.
OBJECTIVES: dict[str, list[Objective]] = {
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


def _step(objective: Objective, hidden: Tensor, weight: Tensor, labels: Tensor) -> float:
    """Returns the objective, once the GPU has finished its gradients too."""
    value = objective(hidden, weight, labels)
    torch.autograd.grad(value, (hidden, weight))
    return value.item()


def _peak_megabytes(step: Callable[[], float]) -> str:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return f"{(torch.cuda.max_memory_allocated() - before) / 1e6:.0f}"


def lines(is_toy: bool, seconds: float, device: str = "cuda") -> Iterator[list[str]]:
    """Yields the table's rows. Times are in ms, and memory is the peak beyond the inputs."""
    sizes, classes, width = (TOY_ROWS, TOY_CLASSES, TOY_WIDTH) if is_toy else (ROWS, CLASSES, WIDTH)
    dtypes = ["float32"] if is_toy else ["bfloat16", "float32"]
    for name, dtype, rows in product(OBJECTIVES, dtypes, sizes):
        hidden, weight = (
            torch.randn(length, width, dtype=getattr(torch, dtype), device=device)
            .mul_(width**-0.25)
            .requires_grad_()
            for length in (rows, classes)
        )
        labels = torch.randint(classes, (rows,), device=device)
        steps = [partial(_step, each, hidden, weight, labels) for each in OBJECTIVES[name]]
        *ours, theirs = (step() for step in steps)  # these calls also compile and warm up
        if not all(abs(value - theirs) < AGREEMENT * abs(theirs) for value in ours):
            raise RuntimeError(f"{name} in {dtype} gives {ours}, and PyTorch {theirs}")
        times = [seconds_per_call(step, seconds) for step in steps]
        peaks = [_peak_megabytes(step) if hidden.is_cuda else "" for step in steps[::2]]
        case = f"{name}, {dtype}, {rows} rows"
        yield [case, *map(milliseconds, times), ratio(times[0] / times[1]), *peaks]
