"""The speeds to reach on an H100, for inputs of 1 GB and more."""

from __future__ import annotations

from collections.abc import Mapping

from benchmarks.case import Case
from benchmarks.cuda.cases import SOFTMAX_CROSS_ENTROPY, itemsize
from benchmarks.cuda.table import COMPILED, COPY, CYLOSS, EAGER

SHARE_OF_COPY, SHARE_OF_COPY_OFF_CHIP = 0.85, 0.60
SPEEDUP_OVER_EAGER = 2


def missed(case: Case, rates: Mapping[str, float], on_chip_bytes: int) -> list[str]:
    """The targets that a case misses, among those whose peers were timed."""
    share = SHARE_OF_COPY_OFF_CHIP if _is_read_twice(case, on_chip_bytes) else SHARE_OF_COPY
    floors = {
        f"under {share:.0%} of the copy": share * rates.get(COPY, 0),
        f"behind {COMPILED}": rates.get(COMPILED, 0),
    }
    if case.loss == SOFTMAX_CROSS_ENTROPY:
        floors[f"under {SPEEDUP_OVER_EAGER}x {EAGER}"] = SPEEDUP_OVER_EAGER * rates.get(EAGER, 0)
    return [target for target, floor in floors.items() if rates[CYLOSS] < floor]


def _is_read_twice(case: Case, on_chip_bytes: int) -> bool:
    rows = 2 if case.targets == "soft" else 1
    row_bytes = rows * case.shape[case.axis] * itemsize(case)
    return "softmax" in case.loss and row_bytes > on_chip_bytes
