"""What a table consists of, and how it reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from benchmarks import report
from benchmarks.contenders import Call
from benchmarks.cuda.cases import TiledCase
from benchmarks.suite import figure, ratio

if TYPE_CHECKING:
    from benchmarks.cuda.stopwatch import Stopwatch

CYLOSS, ALLOCATING, COPY = "cyloss", "cyloss, no out", "copy"
EAGER, COMPILED, LIGER = "PyTorch", "torch.compile", "Liger"
CUT = "Cut Cross-Entropy"
NOT_TIMED, FAILED = "not timed", "failed"

Figures = Mapping[str, float]
"""Those of one case, by column."""
Remark = Callable[[TiledCase, Figures], str]


class Rig(NamedTuple):
    stopwatch: Stopwatch
    torch_device: str | None
    """None leaves PyTorch out."""


class Trial(NamedTuple):
    """The work behind one cell."""

    call: Call
    expected: Sequence[Any]
    """What the call's first results must be. Of an array, these are its last rows."""
    measure: Callable[[Call], float]


class Section(NamedTuple):
    """A table's part of the report."""

    text: str
    faults: Sequence[str] = ()
    """Each contender that raised an error, or whose result is wrong."""


class Table(NamedTuple):
    cases: Sequence[TiledCase]
    passes: Sequence[Sequence[str]]
    """The columns to measure. A group waits until the one before is done for every case."""
    trial: Callable[[TiledCase, str, Rig], Trial]
    remarks: Mapping[str, Remark]
    """Further columns, which are derived from the figures."""
    legend: str

    def markdown(self, figures: Mapping[str, Figures], failed: set[tuple[str, str]]) -> str:
        """Return the table, given the figures by case, and each case and column that failed."""
        columns = [column for group in self.passes for column in group]

        def line(case: TiledCase) -> list[str]:
            known = figures[case.name]
            gaps = {each: FAILED if (case.name, each) in failed else NOT_TIMED for each in columns}
            cells = {**gaps, **{column: figure(value) for column, value in known.items()}}
            remarks = (remark(case, known) for remark in self.remarks.values())
            return [case.name, *cells.values(), *remarks]

        table = report.table(["case", *columns, *self.remarks], [*map(line, self.cases)])
        return f"{table}\n\n{self.legend}\n"


def quotient(above: str, below: str, style: Callable[[float], str] = ratio) -> Remark:
    """Return a remark that divides one column by another, where both have a figure."""
    return lambda _, known: style(known[above] / known[below]) if {above, below} <= {*known} else ""
