"""One process for each contender, so that none shares a thread pool or a heap with another."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import tracemalloc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable

import numpy as np

from benchmarks import contenders, timing
from benchmarks.case import Case
from benchmarks.inputs import lay_out

# With these, glibc keeps and reuses freed memory. That spares the peers, which make more
# temporaries, page faults that can cost more than their kernels do.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
    # NumPy asks for huge pages by itself; this gives them to every contender.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
ENVIRONMENT = {
    # No pool of compiler processes is left running in the background.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "JAX_PLATFORMS": "cpu",
}


class Bench:
    """A contender and its current case, in the contender's process."""

    def __init__(self, contender: str) -> None:
        self._contender = contender
        self._call: contenders.Call | None = None

    def load(self, case: Case, inputs_file: Path) -> bool:
        """Compile and warm up; return whether the contender offers the case."""
        self._call = None  # Frees the last case's arrays first.
        inputs = lay_out(pickle.loads(inputs_file.read_bytes()), case)
        self._call = contenders.prepare(self._contender, case, inputs)
        # The comparison of results warms up a slow case well enough.
        if self._call is not None and not case.takes_seconds:
            self._call()
        return self._call is not None

    def save_result(self, result_file: Path) -> None:
        result_file.write_bytes(pickle.dumps(self._result(), pickle.HIGHEST_PROTOCOL))

    def difference_from(self, result_file: Path) -> float:
        """Return the largest relative difference, in the 1-norm, of the parts of the result."""
        pairs = zip(self._result(), pickle.loads(result_file.read_bytes()))
        return float(np.max([_norm(own - other) / _norm(other) for own, other in pairs]))

    def scratch_bytes(self) -> int:
        """Return the peak of NumPy's allocations in one call, less its results."""
        tracemalloc.start()
        results = self._result()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak - sum(result.nbytes for result in results)

    def time(self, duration: float, round_number: int) -> float:
        assert self._call is not None
        timing.move_to_core(round_number)
        return timing.seconds_per_call(self._call, duration)

    def _result(self) -> list[np.ndarray]:
        assert self._call is not None
        return [_as_array(part) for part in self._call() if part is not None]


class Worker:
    """Calls the methods of a `Bench` in another process."""

    def __init__(self, contender: str, connection: Connection) -> None:
        self.contender = contender
        self._connection = connection

    def start(self, method: Callable[..., object], *arguments: object) -> None:
        self._connection.send((method, arguments))

    def finish(self) -> Any:
        """Return the result of the started call, once the process has gone idle."""
        try:
            return self._connection.recv()
        except EOFError:
            raise SystemExit(f"The process of {self.contender} failed") from None

    def run(self, method: Callable[..., object], *arguments: object) -> Any:
        self.start(method, *arguments)
        return self.finish()


@contextmanager
def spawn(contender: str) -> Iterator[Worker]:
    os.environ.update(ENVIRONMENT)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(contender, theirs), name=contender)
    process.start()
    theirs.close()
    try:
        yield Worker(contender, ours)
    finally:
        ours.close()
        process.join()


def _serve(contender: str, connection: Connection) -> None:
    bench = Bench(contender)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            result = method(bench, *arguments)
            timing.wait_until_idle()
            connection.send(result)


def _as_array(result: Any) -> np.ndarray:
    """NumPy cannot take PyTorch's bfloat16."""
    return np.asarray(
        result.float() if str(getattr(result, "dtype", "")) == "torch.bfloat16" else result
    )


def _norm(array: np.ndarray) -> float:
    return float(np.abs(array).sum(dtype=np.float64))
