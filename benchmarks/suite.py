"""What a suite consists of, and what the suites share in reading their timings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple

from benchmarks.case import Case
from benchmarks.contenders import CYLOSS, FLOORS, NEIGHBOUR

Timings = Mapping[str, Mapping[str, float]]
"""Seconds per call, by the name of the case and then of the contender."""


class Row(NamedTuple):
    cells: dict[str, str]
    """By column. A column that no row has is left out."""
    missed: list[str]
    """The targets that the case misses."""


class Suite(NamedTuple):
    cases: Sequence[Case]
    subject: str
    peers: Sequence[str]
    columns: Sequence[str]
    row: Callable[[Case, Timings], Row]
    memory_row: Callable[[Case, int], Row] | None = None
    """More of the row, for a case whose subject had its scratch memory measured, in bytes."""


def best_peer(seconds: Mapping[str, float]) -> str | None:
    peers = [contender for contender in seconds if contender not in (CYLOSS, *FLOORS, NEIGHBOUR)]
    return min(peers, key=seconds.__getitem__, default=None)


def figure(value: float) -> str:
    """Round to three significant digits."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def milliseconds(seconds: float) -> str:
    return figure(1e3 * seconds)


def ratio(value: float) -> str:
    return f"{value:.2f}x"
