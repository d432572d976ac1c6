"""Timings as Markdown."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import machine
from benchmarks.case import Case
from benchmarks.suite import Row, Suite, Timings


def markdown(
    suite: Suite,
    cases: Sequence[Case],
    timings: Timings,
    scratch_bytes: Mapping[str, int | None],
    command: str,
) -> tuple[str, str]:
    """The table with its method, and the list of the targets that its cases miss."""
    rows = [_row(suite, case, timings, scratch_bytes[case.name]) for case in cases]
    columns = [column for column in suite.columns if any(column in row.cells for row in rows)]
    lines = [
        [case.name, *(row.cells.get(column, "") for column in columns)]
        for case, row in zip(cases, rows)
    ]
    misses = [
        f"{case.name}: {'; '.join(row.missed)}" for case, row in zip(cases, rows) if row.missed
    ]
    figures = f"{table(['case', *columns], lines)}\n\nTimes are in ms."
    return with_method(figures, command, machine.versions()), missed_targets(misses)


def with_method(figures: str, command: str, versions: str) -> str:
    """The figures, followed by how and where they were measured."""
    return (
        f"{figures}\n\n"
        f"- Command: `{command}`\n"
        f"- Hardware: {machine.hardware()}\n"
        f"- Build: {machine.cyloss_configuration()}\n"
        f"- Versions: {versions}\n"
    )


def missed_targets(misses: Sequence[str]) -> str:
    """A list to go under a table, for developers. It is not published."""
    return "".join(f"- Missed target: {miss}\n" for miss in misses)


def _row(suite: Suite, case: Case, timings: Timings, scratch_bytes: int | None) -> Row:
    row = suite.row(case, timings)
    if suite.memory_row is None or scratch_bytes is None:
        return row
    memory = suite.memory_row(case, scratch_bytes)
    return Row({**row.cells, **memory.cells}, row.missed + memory.missed)


def replace_section(page: Path, name: str, text: str) -> None:
    """Put `text` between the page's `<!-- name -->` and `<!-- /name -->`."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, after = re.split(f"{start}.*{end}", page.read_text(), flags=re.DOTALL)
    page.write_text(f"{before}{start}\n\n{text}\n{end}{after}")


def table(header: list[str], lines: list[list[str]]) -> str:
    """Pad the cells, so that the table reads in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *lines)]
    first, *figures = ("-" * width for width in widths)
    rule = [first, *(f"{dashes[1:]}:" for dashes in figures)]
    alignments = "<" + ">" * len(figures)
    template = " | ".join(f"{{:{align}{width}}}" for align, width in zip(alignments, widths))
    return "\n".join(f"| {template.format(*line)} |" for line in [header, rule, *lines])
