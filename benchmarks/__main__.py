"""Time cyloss beside its peers. docs/performance.md has the method, and suites/ the cases."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import chart, report, worker
from benchmarks.case import Case
from benchmarks.contenders import NEIGHBOUR
from benchmarks.measure import Measurement, measure
from benchmarks.suite import milliseconds
from benchmarks.suites import SUITES

ROOT = Path(__file__).parent.parent
OUTPUT = ROOT / "build" / "bench"
DOCS = ROOT / "docs"
CHARTED_SUITE = "losses"
TURN_SECONDS, TOY_TURN_SECONDS = 0.05, 0.002


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", choices=SUITES, default="losses", help="default: %(default)s")
    add("--cases", nargs="+", metavar="TEXT", help="those whose name holds a TEXT; * is a wildcard")
    add("--peers", nargs="*", metavar="PEER", help="only these; with no PEER, cyloss alone")
    add("--rounds", type=int, default=15, help="turns for each contender (default: %(default)s)")
    add("--tuned-allocator", action="store_true", help="make glibc keep and reuse freed memory")
    add("--toy", action="store_true", help="tiny inputs, to test the benchmark itself")
    add("--publish", action="store_true", help="also write the results into docs/")
    arguments = parser.parse_args()

    suite = SUITES[arguments.suite]
    is_narrowed = arguments.toy or arguments.cases or arguments.peers is not None
    if arguments.publish and (is_narrowed or arguments.suite != CHARTED_SUITE):
        parser.error(f"--publish needs the whole suite {CHARTED_SUITE}, at its full size")
    if arguments.publish and arguments.tuned_allocator:
        parser.error("--publish needs the default allocator")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.peers is None:
        arguments.peers = suite.peers
    if not set(arguments.peers) <= set(suite.peers):
        parser.error(f"the peers of this suite are {', '.join(suite.peers)}")
    arguments.cases = select(suite.cases, arguments.cases or ["*"])
    if not arguments.cases:
        parser.error("the cases of this suite are:\n" + "\n".join(c.name for c in suite.cases))
    return arguments


def select(cases: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    """Return the cases that match, and the neighbours that they are judged against."""
    globs = [f"*{pattern.replace('[', '[[]')}*" for pattern in patterns]
    matches = [case for case in cases if any(fnmatchcase(case.name, glob) for glob in globs)]
    return [case for case in cases if any(case in (match, match.neighbour) for match in matches)]


def run(
    cases: Sequence[Case], contenders: Sequence[str], rounds: int, toy: bool
) -> dict[str, Measurement]:
    measurements = {}
    with ExitStack() as stack:
        workers = [stack.enter_context(worker.spawn(contender)) for contender in contenders]
        own = [each for each in workers if each.contender in (contenders[0], NEIGHBOUR)]
        for number, case in enumerate(cases, 1):
            print(f"[{number}/{len(cases)}] {case.name}:", end=" ", file=sys.stderr, flush=True)
            measurement = measurements[case.name] = measure(
                case.at_toy_size() if toy else case,
                workers if case.with_peers else own,
                rounds,
                TOY_TURN_SECONDS if toy else TURN_SECONDS,
            )
            times = (f"{name} {milliseconds(time)}" for name, time in measurement.seconds.items())
            print(", ".join(times), "ms", file=sys.stderr)
    return measurements


def main() -> None:
    arguments = parse_arguments()
    name, cases, suite = arguments.suite, arguments.cases, SUITES[arguments.suite]
    if arguments.tuned_allocator:
        os.environ.update(worker.ALLOCATOR)
    measurements = run(cases, [suite.subject, *arguments.peers], arguments.rounds, arguments.toy)
    timings = {case: measurement.seconds for case, measurement in measurements.items()}
    scratch_bytes = {case: measurement.scratch_bytes for case, measurement in measurements.items()}

    command = shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]])
    text, misses = report.markdown(suite, cases, timings, scratch_bytes, command)
    print(f"\n{text}{misses}")
    OUTPUT.mkdir(parents=True, exist_ok=True)
    (OUTPUT / f"{name}.md").write_text(text + misses)
    if name == CHARTED_SUITE:
        chart.draw(cases, timings, OUTPUT / "benchmark.svg")
    print(f"Written to {OUTPUT}", file=sys.stderr)

    disagreements = [
        f"{case}: {contender} differs from {suite.subject} by a relative {difference:.1e}"
        for case, measurement in measurements.items()
        for contender, difference in measurement.disagreements.items()
    ]
    if disagreements:
        sys.exit("\n".join(disagreements))
    if arguments.publish:
        report.replace_section(DOCS / "performance.md", name, text)
        shutil.copy(OUTPUT / "benchmark.svg", DOCS)


if __name__ == "__main__":
    main()
