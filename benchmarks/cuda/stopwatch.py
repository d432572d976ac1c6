"""Times GPU work with CUDA events."""

from __future__ import annotations

from functools import partial
from typing import Callable

from pycuda import driver

from benchmarks.timing import median_of_batches


class Stopwatch:
    """Owns the stream that every contender works on. A context must be current."""

    def __init__(self, duration: float) -> None:
        self.duration, self.stream = duration, driver.Stream()

    def seconds_per_call(self, call: Callable[[], object]) -> float:
        """Return the median time of calls made back to back: the GPU's, or the host's if longer."""
        return median_of_batches(partial(self._time_calls, call), self.duration)

    def microseconds_per_call(self, call: Callable[[], object]) -> float:
        return 1e6 * self.seconds_per_call(call)

    def _time_calls(self, call: Callable[[], object], count: int) -> float:
        start, end = driver.Event(), driver.Event()
        call()  # Otherwise the GPU would idle, on the clock, until the first launch.
        start.record(self.stream)
        for _ in range(count):
            call()
        end.record(self.stream)
        end.synchronize()
        return float(end.time_since(start)) / 1e3
