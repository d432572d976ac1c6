"""Runs everything that needs a real GPU, offline and in under 9 minutes, and writes one report."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "--cuda", "-q", "--tb=short"]
STRATEGIES = "tests/cuda/test_strategies.py"
NO_TESTS = 5  # pytest's exit status
SHOWN_LINES = 70


def stages(toy):
    """The title, seconds and command of each. The battery also fills the kernel cache."""
    workers = f"--numprocesses={min(os.cpu_count(), 12)}"
    battery = ["--ignore=tests/cuda/test_compilation.py", "--ignore=tests/cuda/test_check.py"]
    battery += ["--ignore=tests/cuda/test_benchmark_on_gpu.py", "-k", "not too_large_for_the_ref"]
    if toy:
        battery = ["tests/api/test_values.py", "-k", "each_reduction and bce_hard"]
    yield "Battery", 200, [*PYTEST, workers, "-m", "not real_gpu", *battery]
    yield "Past 2^32 elements", 50, [*PYTEST, STRATEGIES, "-k", "too_large_for_the_ref"]
    for library in ("PyTorch", "CuPy"):
        yield library, 25, [*PYTEST, "tests/cuda/test_interop.py", "-m", "real_gpu", "-k", library]
    variants = "softmax_grad" if toy else "sce_smooth or softmax_focal or log_softmax_floor"
    for tool in ("memcheck", "racecheck"):
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        tests = [STRATEGIES, "-k", f"every_strategy and ({variants})"]
        yield f"compute-sanitizer {tool}", 40, [*sanitizer, *PYTEST, *tests]
    size = ["--toy", "--cases", "NCHW"] if toy else ["--minutes=1.3"]
    yield "Benchmark", 150, [sys.executable, "-m", "benchmarks.cuda", *size]


def run(command, seconds):
    """A verdict, and what the command printed."""
    with tempfile.TemporaryFile("w+") as log:
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
            )
            status = process.wait(seconds)
            verdict = {0: "passed", NO_TESTS: "not run"}.get(status, "failed")
        except FileNotFoundError:
            return "not run", f"{command[0]} was not found"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            verdict = "out of time"
        log.seek(0)
        return verdict, log.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a little of each, to test this script")
    parser.add_argument("--output", type=Path, default=ROOT / "build/check-gpu.md")
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    _, configuration = run([sys.executable, "-c", "import cyloss; cyloss.show_config()"], 9)
    head = f"# cyloss on a GPU\n\n```\n{configuration}```\n\n| check | result | seconds |\n"
    table, details, verdicts = "|---|---|---:|\n", "", set()
    for title, seconds, command in stages(arguments.toy):
        start = time.monotonic()
        # On the stand-in, the first use of a kernel takes far longer than on a GPU.
        verdict, printed = run(command, None if arguments.toy else seconds)
        print(f"{title}: {verdict}", flush=True)
        verdicts.add(verdict)
        table += f"| {title} | {verdict} | {time.monotonic() - start:.0f} |\n"
        shown = "\n".join(printed.splitlines()[-SHOWN_LINES:])
        details += f"\n## {title}\n\n```\n{shown}\n```\n"
        arguments.output.write_text(head + table + details)
    print(f"Written to {arguments.output}")
    return verdicts != {"passed"}


if __name__ == "__main__":
    sys.exit(main())
