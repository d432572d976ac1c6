"""Fills a table, one cell at a time. A context must be current."""

from __future__ import annotations

import math
import random
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np

from benchmarks.cuda.arrays import on_host
from benchmarks.cuda.table import COMPILED, CUT, CYLOSS, EAGER, LIGER, Rig, Section, Table, Trial

# Loose enough for bfloat16, and for a peer that sums millions of terms in float32.
AGREEMENT = 1e-2
OPTIONAL_PEERS = {LIGER: "liger_kernel", CUT: "cut_cross_entropy"}


def fill(table: Table, rig: Rig) -> Iterator[Section]:
    """Yield the table while it is empty, and again after each cell."""
    passes = [[column for column in group if _is_there(column, rig)] for group in table.passes]
    table = table._replace(passes=passes)
    figures: dict[str, dict[str, float]] = {case.name: {} for case in table.cases}
    faults: dict[tuple[str, str], str] = {}

    def section() -> Section:
        listed = [f"{name}, {column}: {fault}" for (name, column), fault in faults.items()]
        return Section(table.markdown(figures, {*faults}), listed)

    yield section()
    # If time runs out, the gaps are then spread over all kinds of case.
    shuffled = random.Random(0).sample(table.cases, len(table.cases))
    for group in passes:
        for case, column in product(shuffled, group):
            try:
                figures[case.name][column], error = _run(table.trial(case, column, rig), rig)
                if not error <= AGREEMENT:  # NaN disagrees too.
                    faults[case.name, column] = f"its result is off by a relative {error:.1e}"
            except Exception as exception:
                if column != CYLOSS and type(exception).__name__ == "OutOfMemoryError":
                    figures[case.name][column] = math.inf
                else:
                    traceback.print_exc()
                    faults[case.name, column] = repr(exception)[:200]
            yield section()


def _is_there(column: str, rig: Rig) -> bool:
    if column in OPTIONAL_PEERS:
        return find_spec(OPTIONAL_PEERS[column]) is not None
    return column not in (EAGER, COMPILED) or rig.torch_device is not None


def _run(trial: Trial, rig: Rig) -> tuple[float, float]:
    """Return the trial's figure, and the largest relative error of its results."""
    results = trial.call()  # which also compiles and warms up
    rig.stopwatch.stream.synchronize()
    error = np.max([_error(*pair) for pair in zip(results, trial.expected)], initial=0)
    del results  # so that the timed calls can reuse their memory
    return trial.measure(trial.call), float(error)


def _error(result: Any, expected: Any) -> float:
    expected = on_host(expected)
    actual = on_host(result[-len(expected) :] if expected.ndim else result)
    # Not np.linalg.norm, whose BLAS threads would go on spinning while the cell is timed.
    return float(np.sqrt(np.square(actual - expected).sum() / np.square(expected).sum()))
