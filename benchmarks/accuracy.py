"""Measure the softmax family's worst error in float32, in units in the last place."""

from __future__ import annotations

from typing import Any

import numpy as np

import cyloss
from benchmarks import machine, report

ELEMENTS, CLASS_COUNTS, DEVIATIONS = 4_000_000, (2, 10, 1000, 50_000), (3, 20)
SMALLEST = 1e-30  # further down, terms that flush to zero begin to show


def results_and_truths(logits: np.ndarray, labels: np.ndarray) -> dict[str, tuple[Any, Any]]:
    """The truths are computed in float64."""
    x, rows = logits.astype(np.float64), np.arange(len(logits))
    top = x.max(axis=1, keepdims=True)
    is_first_top = np.arange(x.shape[1]) == x.argmax(axis=1)[:, None]
    log_total = np.log1p(np.where(is_first_top, 0, np.exp(x - top)).sum(axis=1, keepdims=True))
    log_p = x - top - log_total
    gradient = np.exp(log_p)
    gradient[rows, labels] = np.expm1(log_p[rows, labels])
    loss, grad = cyloss.softmax_cross_entropy.value_and_grad(logits, labels, reduction="none")
    # Where the top is negative, its sum with the logarithm can cancel.
    is_sum = top[:, 0] > 0
    return {
        "`softmax`": (cyloss.softmax(logits), np.exp(log_p)),
        "`log_softmax`": (cyloss.log_softmax(logits), log_p),
        "`logsumexp`": (cyloss.logsumexp(logits)[is_sum], (top + log_total)[is_sum, 0]),
        "`softmax_cross_entropy`": (loss, -log_p[rows, labels]),
        "its gradient": (grad, gradient),
        "`sigmoid`": (cyloss.sigmoid(logits), 1 / (1 + np.exp(-x))),
        "`log_sigmoid`": (cyloss.log_sigmoid(logits), -np.logaddexp(0, -x)),
    }


def worst_errors(deviation: float) -> dict[str, float]:
    rng = np.random.default_rng(0)
    worst: dict[str, float] = {}
    for classes in CLASS_COUNTS:
        logits = rng.normal(0, deviation, (ELEMENTS // classes, classes)).astype(np.float32)
        labels = rng.integers(classes, size=len(logits))
        for name, (result, truth) in results_and_truths(logits, labels).items():
            errors = abs(result - truth) / np.spacing(abs(truth).astype(np.float32))
            worst[name] = max(worst.get(name, 0), errors[abs(truth) > SMALLEST].max())
    return worst


def main() -> None:
    columns = [worst_errors(deviation) for deviation in DEVIATIONS]
    lines = [[name, *(f"{column[name]:.1f}" for column in columns)] for name in columns[0]]
    print(report.table(["function", *(f"N(0, {each}^2)" for each in DEVIATIONS)], lines))
    print(f"\n- Build: {machine.cyloss_configuration()}")


if __name__ == "__main__":
    main()
