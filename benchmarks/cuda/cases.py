"""The problems that the tables time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks.case import TOY_EXTENT, Case

SOFTMAX_CROSS_ENTROPY = "softmax_cross_entropy"
TILE_ELEMENTS, TOY_REPEATS = 2**21, 2


@dataclass(frozen=True)
class TiledCase(Case):
    """A case whose `shape` is a tile of rows, which is repeated to fill the input.

    A tile is quick to generate, and its results on the CPU give those of the whole input.
    """

    repeats: int = 1
    grad_only: bool = False

    def __hash__(self) -> int:
        return hash(self.name)  # since `options` has no hash

    def at_toy_size(self) -> TiledCase:
        return replace(
            self,
            shape=super().at_toy_size().shape,
            repeats=min(self.repeats, TOY_REPEATS),
            width=self.width and TOY_EXTENT,
        )


def sized(title: str, loss: str, rows: int, classes: int, **fields: Any) -> TiledCase:
    """Return the case of `rows` x `classes` elements."""
    repeats = 1
    while rows // repeats * classes > TILE_ELEMENTS and rows % (2 * repeats) == 0:
        repeats *= 2
    name = f"{title}, {rows}x{classes}"
    return TiledCase(name, loss, (rows // repeats, classes), repeats=repeats, **fields)


def itemsize(case: Case) -> int:
    # NumPy knows bfloat16 only through ml_dtypes.
    return 2 if case.dtype == "bfloat16" else np.dtype(case.dtype).itemsize
