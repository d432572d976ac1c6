"""Time the fixed costs: a call of the C-level API on one row, and the import."""

from __future__ import annotations

import argparse
import ctypes
import os
import platform
import shlex
import statistics
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import cyloss
from benchmarks import report
from benchmarks.suite import figure
from benchmarks.timing import seconds_per_call

HERE = Path(__file__).parent
ROWS, CLASSES = 2048, 10
ROW_TARGET_NS, IMPORT_TARGET_MS = 150, 20
TIME_IMPORT = """
import time, numpy
start = time.perf_counter()
import cyloss
print(time.perf_counter() - start)
"""


def load_row_loops(prefix: Path | None) -> ctypes.CDLL:
    """Builds one_row.c against the libcyloss that is installed in `prefix`, or else cyloss.h."""
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-shared", "-fPIC"]
    flags = [f"-I{cyloss.get_include()}", f"-I{sysconfig.get_path('include')}"]
    if prefix:
        flags = ["-DLIBCYLOSS", f"-I{prefix}/include", f"-L{prefix}/lib", "-lcyloss"]
        flags.append(f"-Wl,-rpath,{prefix.resolve()}/lib")
    with TemporaryDirectory() as folder:
        path = f"{folder}/one_row.so"
        subprocess.run([*compiler, HERE / "one_row.c", "-o", path, *flags], check=True)
        library = ctypes.PyDLL(path)
    library.bind_cyloss()
    return library


def row_nanoseconds(library: ctypes.CDLL, bits: int, seconds: float) -> float:
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (ROWS, CLASSES)).astype(f"float{bits}")
    labels, grad = rng.integers(CLASSES, size=ROWS), np.empty_like(logits)
    each_row = library[f"each_row_f{bits}"]
    each_row.restype = ctypes.c_double
    sizes = map(ctypes.c_ssize_t, logits.shape)
    call = partial(each_row, logits.ctypes, labels.ctypes, *sizes, grad.ctypes)

    batch = cyloss.softmax_cross_entropy.value_and_grad(logits, labels, reduction="sum")
    for result, expected in zip((call(), grad), batch):
        np.testing.assert_allclose(result, expected, rtol=2e-5)
    return 1e9 * seconds_per_call(call, seconds) / ROWS


def import_milliseconds(processes: int) -> float:
    command = [sys.executable, "-c", TIME_IMPORT]
    with TemporaryDirectory() as bytecode:
        # An installed package has its bytecode; here the first process writes it.
        variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        runs = [subprocess.check_output(command, env=variables) for _ in range(1 + processes)]
    return 1e3 * statistics.median(map(float, runs[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--toy", action="store_true", help="one sample of each, to test the benchmark itself")
    add("--publish", action="store_true", help="also write the results into docs/")
    parser.add_argument("--library", type=Path, help="the prefix of a libcyloss to time as well")
    arguments = parser.parse_args()
    seconds, processes = (0, 1) if arguments.toy else (1, 21)

    routes = {"": load_row_loops(None)}
    if arguments.library:
        routes[", libcyloss"] = load_row_loops(arguments.library)
    results = [
        (f"one row, float{bits}{route}", row_nanoseconds(loops, bits, seconds), ROW_TARGET_NS, "ns")
        for bits in (32, 64)
        for route, loops in routes.items()
    ]
    results.append(("import", import_milliseconds(processes), IMPORT_TARGET_MS, "ms"))
    lines = [[case, f"{figure(time)} {unit}"] for case, time, _, unit in results]
    misses = [f"{case}: {target} {unit}" for case, time, target, unit in results if time >= target]
    versions = f"Python {platform.python_version()}, numpy {np.__version__}"
    command = " ".join([parser.prog, *sys.argv[1:]])
    text = report.with_method(report.table(["case", "time"], lines), command, versions)
    print(text + report.missed_targets(misses))
    if arguments.publish:
        report.replace_section(HERE.parent / "docs" / "performance.md", "overhead", text)


if __name__ == "__main__":
    main()
