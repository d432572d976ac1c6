"""Runs everything that needs a real GPU, offline and in stages, and writes a report.

A stage's log grows as it runs, so a stage that is stopped still leaves its evidence.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "--cuda", "--failures-at-once", "-q", "--tb=short"]
IN_PARALLEL = [*PYTEST, f"--numprocesses={min(os.cpu_count(), 14)}"]
STRATEGIES, HUGE = "tests/cuda/test_strategies.py", "too_large_for_the_reference"
SANITIZED = "sce_smooth or sce_capped or softmax_focal or log_softmax_floor or distil_mixed"
NO_TESTS = 5  # pytest's exit status
SHOWN_LINES = 70  # of a log, but a benchmark's is shown whole
BENCHMARKS = "benchmark", "scaling"


def sanitizer(tool):
    # cyloss asks the driver questions whose answer may be an error, such as for the current device.
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    tests = [STRATEGIES, "-k", f"every_strategy and small and ({SANITIZED})"]
    return ["compute-sanitizer", *options, *PYTEST, *tests]


def leaving_out(*paths):
    return ["-m", "not real_gpu and not slow", *(f"--ignore=tests/{path}" for path in paths)]


# Any stage can run alone: it compiles the kernels that the cache lacks.
STAGES = {
    "compile": [sys.executable, "-m", "tests.cuda.compile_all"],
    "benchmark": [sys.executable, "-m", "benchmarks.cuda", "--minutes=5"],
    "scaling": [sys.executable, "-m", "benchmarks.scaling"],
    "interop": [*IN_PARALLEL, "tests/cuda", "-m", "real_gpu"],
    "strategies": [*IN_PARALLEL, STRATEGIES, "-k", f"not {HUGE}"],
    "backend": [*IN_PARALLEL, "tests/cuda", *leaving_out("cuda/test_strategies.py")],
    "values": [*IN_PARALLEL, "tests/api"],
    "arguments": [*IN_PARALLEL, *leaving_out("api", "cuda", "integrations")],
    "torch": [*IN_PARALLEL, "tests/integrations"],
    "huge": [*PYTEST, STRATEGIES, "-k", HUGE],
    "memcheck": sanitizer("memcheck"),
    "racecheck": sanitizer("racecheck"),
}


def run(command, seconds, log):
    """Run a command with its output in the file `log`, and return a verdict."""
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            return {0: "passed", NO_TESTS: "not run"}.get(process.wait(seconds), "failed")
        except FileNotFoundError:
            print(f"{command[0]} was not found", file=output)
            return "not run"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "out of time"


def parse_arguments(words):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"default: {' '.join(STAGES)}")
    add("--minutes", type=float, default=8, help="for each stage (default: %(default)s)")
    add("--output", type=Path, default=ROOT / "build/check-gpu", help="a folder")
    add("--toy", action="store_true", help="tiny benchmarks, for the stand-in driver")
    arguments = parser.parse_args(words)
    if set(arguments.stages) - set(STAGES):
        parser.error(f"the stages are: {' '.join(STAGES)}")
    return arguments


def main(words):
    arguments = parse_arguments(words)
    folder = arguments.output
    folder.mkdir(parents=True, exist_ok=True)
    report = folder / "report.md"
    run([sys.executable, "-c", "import cyloss; cyloss.show_config()"], 60, report)
    head = f"# cyloss on a GPU\n\n```\n{report.read_text()}```\n\n| stage | result | seconds |\n"
    table, details, verdicts = "|---|---|---:|\n", "", set()
    for name in arguments.stages or STAGES:
        command = STAGES[name] + ["--toy"] * (arguments.toy and name in BENCHMARKS)
        start, log = time.monotonic(), folder / f"{name}.log"
        verdict = run(command, 60 * arguments.minutes, log)
        print(f"{name}: {verdict}", flush=True)
        verdicts.add(verdict)
        table += f"| {name} | {verdict} | {time.monotonic() - start:.0f} |\n"
        lines = log.read_text().splitlines()
        shown = "\n".join(lines if name in BENCHMARKS else lines[-SHOWN_LINES:])
        details += f"\n## {name}\n\n```\n{shown}\n```\n"
        report.write_text(head + table + details)
    print(f"Written to {report}")
    return verdicts != {"passed"}


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
