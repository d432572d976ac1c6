"""Print the time of a forward and a backward pass in `cyloss.torch`, beside `value_and_grad`."""

from __future__ import annotations

import statistics
from functools import partial

import torch
from torch import Tensor

import cyloss.torch
from benchmarks.timing import seconds_per_call

SHAPE, ROUNDS, SECONDS = (512, 50257), 9, 0.2


def _two_passes(logits: Tensor, labels: Tensor) -> None:
    torch.autograd.grad(cyloss.torch.softmax_cross_entropy(logits, labels), logits)


def main() -> None:
    whole, labels = 3 * torch.randn(SHAPE), torch.randint(SHAPE[1], SHAPE[:1])
    for dtype in torch.float32, torch.bfloat16:
        logits = whole.to(dtype)
        calls = (
            partial(_two_passes, logits.detach().requires_grad_(), labels),
            partial(cyloss.softmax_cross_entropy.value_and_grad, logits, labels),
        )
        rounds = [[seconds_per_call(call, SECONDS) for call in calls] for _ in range(ROUNDS)]
        two, one = map(statistics.median, zip(*rounds))
        print(f"{dtype}: {1e3 * two:.1f} ms, {two / one:.2f} times value_and_grad")


if __name__ == "__main__":
    main()
