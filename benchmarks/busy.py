"""Time the default number of threads against one, while other processes want the cores."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import time
from contextlib import ExitStack

import numpy as np

import cyloss
from benchmarks import machine, report
from benchmarks.suite import ratio

SHAPES = (64, 1000), (1024, 1000), (16384, 1000)
ROUNDS, TURN_SECONDS, TARGET = 5, 0.3, 1.5


def mean_seconds(shape: tuple[int, int], threads: int | None) -> float:
    """The mean, since the stalls are in a few of the calls."""
    cyloss.set_num_threads(threads)
    logits, labels = np.zeros(shape, np.float32), np.zeros(shape[0], int)
    logits[:, 0], out = 1, np.ones_like(logits)
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < TURN_SECONDS:
        cyloss.softmax_cross_entropy.value_and_grad(logits, labels, out=out)
        calls += 1
    return (time.perf_counter() - start) / calls


def spin() -> None:
    while True:
        pass


def over_one_thread(workers: int, spinners: int) -> list[float]:
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        for _ in range(spinners):
            spinner = context.Process(target=spin, daemon=True)
            spinner.start()
            stack.callback(spinner.terminate)
        pool = stack.enter_context(context.Pool(workers))

        def turn(shape: tuple[int, int], threads: int | None) -> float:
            return statistics.mean(pool.starmap(mean_seconds, [(shape, threads)] * workers, 1))

        return [
            statistics.median(turn(shape, None) / turn(shape, 1) for _ in range(ROUNDS))
            for shape in SHAPES
        ]


def main() -> None:
    cores, lines = len(os.sched_getaffinity(0)), []
    for name, workers, spinners in [
        ("idle", 1, 0),
        ("beside one busy process", 1, 1),
        ("a spawned worker for each core", cores, 0),
    ]:
        ratios = over_one_thread(workers, spinners)
        lines.append([name, *map(ratio, ratios), f"**{TARGET}x**" if max(ratios) > TARGET else ""])
    print(report.table(["machine", *(f"{n}x{c}" for n, c in SHAPES), "missed target"], lines))
    print(f"\n- Hardware: {machine.hardware()}\n- Build: {machine.cyloss_configuration()}")


if __name__ == "__main__":
    main()
