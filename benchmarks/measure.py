"""Times one case: the contenders take turns, round after round."""

from __future__ import annotations

import pickle
import statistics
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.case import Case
from benchmarks.contenders import FLOOR, FLOORS, NEIGHBOUR
from benchmarks.inputs import generate
from benchmarks.worker import Bench, Worker

TOLERANCES = {"bfloat16": 1e-2, "float16": 1e-2, "float32": 1e-3, "float64": 1e-10}
# PyTorch sums a row in float32, and is off by 0.4% at 16 million classes.
HUGE_ROW, HUGE_ROW_TOLERANCE = 10**6, 2e-2
MOST_SLOW_ROUNDS = 3


class Measurement(NamedTuple):
    seconds: dict[str, float]
    """The median over the rounds, for each contender that offers the case."""
    disagreements: dict[str, float]
    """The relative difference, for each contender whose result is not the first contender's."""
    scratch_bytes: int | None
    """What the first contender allocates beyond its results, for a loss with a linear layer."""


def measure(case: Case, workers: Sequence[Worker], rounds: int, turn_seconds: float) -> Measurement:
    with TemporaryDirectory() as directory:
        workers = _load(case, workers, Path(directory, "inputs"))
        disagreements = _compare(case, workers, Path(directory, "result"))
    scratch_bytes = None if case.width is None else workers[0].run(Bench.scratch_bytes)

    turns: dict[str, list[float]] = {worker.contender: [] for worker in workers}
    for round_number in range(min(rounds, MOST_SLOW_ROUNDS) if case.takes_seconds else rounds):
        first = round_number % len(workers)
        for worker in [*workers[first:], *workers[:first]]:
            turns[worker.contender].append(worker.run(Bench.time, turn_seconds, round_number))
    medians = {contender: statistics.median(times) for contender, times in turns.items()}
    return Measurement(medians, disagreements, scratch_bytes)


def _load(case: Case, workers: Sequence[Worker], inputs_file: Path) -> list[Worker]:
    """Return the workers that offer the case."""
    inputs_file.write_bytes(pickle.dumps(generate(case), pickle.HIGHEST_PROTOCOL))
    # The memory floor times its two kinds of store as it loads, so it needs the cores to itself.
    together = [worker for worker in workers if worker.contender != FLOOR]
    for worker in together:
        worker.start(Bench.load, case, inputs_file)
    offers = {worker: worker.finish() for worker in together}
    return [
        worker
        for worker in workers
        if (offers[worker] if worker in offers else worker.run(Bench.load, case, inputs_file))
    ]


def _compare(case: Case, workers: Sequence[Worker], result_file: Path) -> dict[str, float]:
    subject, *peers = (each for each in workers if each.contender not in (*FLOORS, NEIGHBOUR))
    if peers:
        subject.run(Bench.save_result, result_file)
    differences = {peer.contender: peer.run(Bench.difference_from, result_file) for peer in peers}
    return {
        contender: difference
        for contender, difference in differences.items()
        if not difference <= _tolerance(case)  # NaN disagrees too.
    }


def _tolerance(case: Case) -> float:
    huge_rows = case.targets != "binary" and case.shape[case.axis] >= HUGE_ROW
    return HUGE_ROW_TOLERANCE if huge_rows else TOLERANCES[case.dtype]
