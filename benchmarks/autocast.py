"""Print the time of an output layer under the CPU's bfloat16 autocast, fused and in PyTorch."""

from __future__ import annotations

import statistics
import time

import torch
from torch import Tensor

from benchmarks.output_memory import LOSSES, Loss

CLASSES, WIDTH, ROWS, ROUNDS = 50257, 768, (256, 1024, 4096), 5


def _seconds(loss_of: Loss, hidden: Tensor, weight: Tensor, labels: Tensor) -> float:
    start = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(hidden, weight, labels)
    torch.autograd.grad(loss, (hidden, weight))
    return time.perf_counter() - start


def main() -> None:
    weight = torch.randn(CLASSES, WIDTH).mul_(WIDTH**-0.5).requires_grad_()
    for rows in ROWS:
        inputs = torch.randn(rows, WIDTH).requires_grad_(), weight, torch.randint(CLASSES, (rows,))
        losses = LOSSES["loss"], LOSSES["unfused"]
        rounds = [[_seconds(each, *inputs) for each in losses] for _ in range(ROUNDS)]
        ours, unfused = map(statistics.median, zip(*rounds))
        print(f"{rows} rows: {1e3 * ours:.0f} ms, {ours / unfused:.2f} times PyTorch's")


if __name__ == "__main__":
    main()
