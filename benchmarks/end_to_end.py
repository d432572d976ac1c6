"""Time whole NumPy programs with cyloss and with hand-written losses, to show when it pays.

Both versions run as a plain script does: in one process, with the default allocator and no `out`.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import numpy as np

import cyloss
from benchmarks import machine, report
from benchmarks.suite import milliseconds, ratio
from benchmarks.timing import seconds_per_call, wait_until_idle
from examples import numpy_losses
from examples.network import Network

Program = Callable[[], Any]  # returns an array or a number, on which the two versions must agree
TURN_SECONDS = 0.1
rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def both_ways(loss: str, program: Callable[[Any], Any]) -> tuple[Program, Program]:
    """A program that takes its loss as an argument: with NumPy's, and with that of cyloss."""
    theirs, ours = getattr(numpy_losses, loss), getattr(cyloss, loss).value_and_grad
    return partial(program, theirs), partial(program, ours)


def network_step(batch_size: int, classes: int) -> tuple[Program, Program]:
    features, labels = normal(batch_size, 256), rng.integers(classes, size=batch_size)
    network = Network(256, 256, classes, rng)
    # A learning rate of 0 costs as much as any other, and gives every step the same numbers.
    return both_ways(
        "softmax_cross_entropy", lambda loss: network.train_step(features, labels, loss, 0.0)[1]
    )


def logistic_regression_step(rows: int, classes: int) -> tuple[Program, Program]:
    features, weights = normal(rows, 50), normal(50, classes) / 7
    labels = rng.integers(classes, size=rows)
    return both_ways(
        "softmax_cross_entropy", lambda loss: features.T @ loss(features @ weights, labels)[1]
    )


def segmentation_head(images: int) -> tuple[Program, Program]:
    """A 1x1 convolution from 32 channels to 21 classes, its loss, and the gradient of its input."""
    features, weights = normal(images, 32, 128 * 128), normal(21, 32) / 6
    labels = rng.integers(21, size=(images, 128 * 128))
    return both_ways(
        "softmax_cross_entropy",
        lambda loss: weights.T @ loss(weights @ features, labels, axis=1)[1],
    )


def policy_gradient(tokens: int, classes: int) -> tuple[Program, Program]:
    """The gradient of `-mean(advantage * log_prob) - 0.01 * mean(entropy)` at the logits."""
    logits, advantages = normal(tokens, classes), normal(tokens)
    actions = rng.integers(classes, size=tokens)

    def with_numpy() -> np.ndarray:
        log_probs = numpy_losses.log_softmax(logits)
        probabilities = np.exp(log_probs)
        entropy = -np.einsum("ij,ij->i", probabilities, log_probs)
        log_probs *= 0.01 / tokens
        log_probs += ((advantages + 0.01 * entropy) / tokens)[:, None]
        grad = np.multiply(probabilities, log_probs, out=probabilities)
        grad[np.arange(tokens), actions] -= advantages / tokens
        return grad

    def with_cyloss() -> np.ndarray:
        grad = cyloss.softmax_cross_entropy.grad(
            logits, actions, reduction="none", grad_output=advantages / tokens
        )
        grad += cyloss.softmax_entropy.grad(logits, grad_output=-0.01)
        return grad

    return with_numpy, with_cyloss


def sigmoid_of_a_few() -> tuple[Program, Program]:
    x = normal(10).astype(np.float64)
    return lambda: 1 / (1 + np.exp(-x)), lambda: cyloss.sigmoid(x)


def logsumexp_of_two() -> tuple[Program, Program]:
    x = np.array([0.5, -1.0])
    return lambda: np.logaddexp(x[0], x[1]), lambda: cyloss.logsumexp(x)


def programs(scale: int) -> Iterator[tuple[str, tuple[Program, Program]]]:
    """`scale` divides the sizes, for a toy run."""
    yield "a network's step: batch 128, 10 classes", network_step(128 // scale, 10)
    yield "a network's step: batch 512, 1,000 classes", network_step(512 // scale, 1000)
    yield (
        "a step of logistic regression: 100,000 x 50, 10 classes",
        logistic_regression_step(100_000 // scale, 10),
    )
    yield "a segmentation head: 8 x 21 x 128 x 128", segmentation_head(max(8 // scale, 1))
    yield "a policy gradient: 512 x 32,000 logits", policy_gradient(512 // scale, 32_000)
    yield "the sigmoid of 10 numbers", sigmoid_of_a_few()
    yield "the logsumexp of 2 numbers", logsumexp_of_two()


def turn(program: Program, seconds: float) -> float:
    wait_until_idle()
    return seconds_per_call(program, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.end_to_end", description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny inputs, to test the benchmark")
    scale, rounds, seconds = (64, 1, 0.0) if parser.parse_args().toy else (1, 15, TURN_SECONDS)
    lines = []
    for name, versions in programs(scale):
        expected, result = (version() for version in versions)
        assert np.linalg.norm(result - expected) <= 1e-4 * np.linalg.norm(expected), name
        times = [[turn(version, seconds) for version in versions] for _ in range(rounds)]
        theirs, ours = map(statistics.median, zip(*times))
        lines.append([name, milliseconds(theirs), milliseconds(ours), ratio(theirs / ours)])
    print(report.table(["program", "NumPy, ms", "with cyloss, ms", "speed-up"], lines))
    print(f"\n- Hardware: {machine.hardware()}\n- Build: {machine.cyloss_configuration()}")


if __name__ == "__main__":
    main()
