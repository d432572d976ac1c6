"""The stopwatch, run inside a contender's process."""

from __future__ import annotations

import os
import statistics
import time
from timeit import Timer
from typing import Callable

# Fast calls are timed in batches this long, so that reading the clock does not count.
BATCH_SECONDS = 1e-3
# Longer than a scheduler tick, at which the CPU time of the other threads is updated.
IDLE_SECONDS = 0.015
IDLE_ATTEMPTS = 200


def seconds_per_call(call: Callable[[], object], duration: float) -> float:
    """Return the median time of the calls made in `duration` seconds; at least one is made."""
    return median_of_batches(Timer(call).timeit, duration)


def median_of_batches(time_calls: Callable[[int], float], duration: float) -> float:
    """Return the median seconds per call, given a function that times a number of calls."""
    deadline = time.perf_counter() + duration
    samples = [time_calls(1)]
    while time.perf_counter() < deadline:
        calls = max(1, int(BATCH_SECONDS / samples[-1]))
        samples.append(time_calls(calls) / calls)
    return statistics.median(samples)


def move_to_core(number: int) -> None:
    """Move this thread without pinning it. Virtual cores differ in speed, so all share each one."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[number % len(cores)]])
    os.sched_setaffinity(0, cores)


def wait_until_idle() -> None:
    """Wait for this process's thread pools to stop spinning and leave the cores to others."""
    for _ in range(IDLE_ATTEMPTS):
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - before < 0.1 * IDLE_SECONDS:
            return
    raise RuntimeError("a thread pool keeps spinning; unset OMP_WAIT_POLICY and GOMP_SPINCOUNT")
