"""Time the CPU kernels on 1, 2, 4, ... threads, up to the default number."""

from __future__ import annotations

import argparse
import sys
from typing import Literal

import numpy as np

import cyloss
from benchmarks import machine, report
from benchmarks.case import Case
from benchmarks.contenders import Call, with_cyloss
from benchmarks.inputs import generate
from benchmarks.suite import milliseconds, ratio
from benchmarks.timing import seconds_per_call

# In float32: 1 MB and 4 MB, which fit a cache, and 256 MB.
SIZES = 2**18, 2**20, 2**26
LOSSES: list[tuple[str, int, Literal["labels", "binary"]]] = [
    ("softmax_cross_entropy", 10, "labels"),
    ("softmax_cross_entropy", 1000, "labels"),
    ("softmax_cross_entropy", 50257, "labels"),
    ("sigmoid_focal_loss", 80, "binary"),
    ("binary_cross_entropy_with_logits", 1000, "binary"),
]
CASES = [
    Case(f"{loss}, {size // width}x{width}", loss, (size // width, width), targets, out_order="C")
    for loss, width, targets in LOSSES
    for size in SIZES
]
TURN_SECONDS, TOY_TURN_SECONDS = 0.15, 0.0


def thread_counts(most: int) -> list[int]:
    return [*(2**power for power in range((most - 1).bit_length())), most]


def time_on_each(counts: list[int], call: Call, duration: float) -> tuple[list[float], bool]:
    """Return the seconds per call on each number of threads, and whether the results are equal."""
    cyloss.set_num_threads(1)
    expected = [np.copy(result) for result in call()]
    times, are_equal = [], True
    for count in counts:
        cyloss.set_num_threads(count)
        are_equal &= all(map(np.array_equal, call(), expected))  # which also starts the threads
        times.append(seconds_per_call(call, duration))
    return times, are_equal


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny inputs, to test the benchmark")
    is_toy = parser.parse_args().toy
    counts = thread_counts(cyloss.get_num_threads())
    print(f"- Build: {machine.cyloss_configuration()}\n")
    lines, faults = [], []
    for case in (case.at_toy_size() if is_toy else case for case in CASES):
        call = with_cyloss.prepare(case, generate(case))
        times, are_equal = time_on_each(counts, call, TOY_TURN_SECONDS if is_toy else TURN_SECONDS)
        speed_ups = (ratio(times[0] / seconds) for seconds in times[1:])
        lines.append([case.name, milliseconds(times[0]), *speed_ups])
        if not are_equal:
            faults.append(f"{case.name}: the result depends on the number of threads")
    header = ["case", "1 thread", *(f"{count} threads" for count in counts[1:])]
    print(report.table(header, lines))
    print("\nValue and gradient in float32, with `out`: ms on 1 thread, then the speed-up over it.")
    print(f"\n- Hardware: {machine.hardware()}")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
