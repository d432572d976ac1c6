"""Print the time of calls that return new arrays, over that of the same calls with `out`.

The target is at most 1.15. As in a training loop, each result is held until the next one exists.
"""

from __future__ import annotations

import statistics
import time
from typing import Any, Callable

import numpy as np

import cyloss

ROWS, CLASSES, CALLS, ROUNDS = 16384, 1000, 30, 11
Call = Callable[[int, Any], object]  # takes a number of rows, and `out`


def seconds_of(call: Call, batches: list[int], outs: list[np.ndarray]) -> float:
    """The time of a pass over the batches, after one that allocates the blocks."""
    held = None
    for _ in range(2):
        start = time.perf_counter()
        for rows in batches:
            parts = tuple(each[:rows] for each in outs)
            held = call(rows, parts[0] if len(parts) == 1 else parts or None)
    seconds = time.perf_counter() - start
    del held
    return seconds


def main() -> None:
    rng, loss = np.random.default_rng(0), cyloss.softmax_cross_entropy
    x = rng.normal(0, 3, (ROWS * 6 // 5, CLASSES)).astype(np.float32)
    y = rng.integers(CLASSES, size=len(x))
    calls: dict[str, tuple[Call, int]] = {
        "value_and_grad": (lambda n, out: loss.value_and_grad(x[:n], y[:n], out=out), 1),
        "grad_and_hess": (lambda n, out: loss.grad_and_hess(x[:n], y[:n], out=out), 2),
    }
    varying = rng.integers(ROWS * 4 // 5, len(x), CALLS).tolist()
    for name, (call, results) in calls.items():
        outs = [np.ones_like(x) for _ in range(results)]
        for kind, batches in ("one size", [ROWS] * CALLS), ("sizes within a fifth", varying):
            ratios = [
                seconds_of(call, batches, []) / seconds_of(call, batches, outs)
                for _ in range(ROUNDS)
            ]
            print(f"{name}, {kind}: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
