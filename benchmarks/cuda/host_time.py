"""Time what a warm GPU call costs the host, over a driver whose calls do nothing.

It needs PyCUDA and a C compiler, but no GPU and no nvcc. Each call has other addresses and another
temperature than the one before.
"""

from __future__ import annotations

import argparse
import ctypes
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, NamedTuple
from unittest import mock

import numpy as np

import cyloss
from benchmarks import report
from benchmarks.suite import figure, ratio
from benchmarks.timing import seconds_per_call

HERE = Path(__file__).parent
SHAPE, TORCH_SHAPE = (256, 1000), (32, 10)
VARIATIONS = 301  # of the arguments; more than any cache of cyloss holds
ROUNDS, TURN_SECONDS = 25, 0.04
CALL_TARGET, TORCH_TARGET = 4, 1.3

Call = Callable[[], object]


class Row(NamedTuple):
    call: Call
    baseline: Call
    target: float | None
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext


def load_idle_driver() -> ctypes.CDLL:
    """Builds and loads the driver. PyCUDA and cyloss then find it by its name."""
    spec = find_spec("pycuda._driver")
    assert spec and spec.origin
    users = [Path(spec.origin), *Path(cyloss.cuda.__file__).parent.glob("*.py")]
    source = (HERE / "idle_driver.c").read_text()
    names = {*re.findall(r"\bcu[A-Z]\w+", "".join(path.read_text("latin-1") for path in users))}
    source += "".join(
        f"int {name}() {{ return 0; }}\n" for name in names if f" {name}(" not in source
    )
    with TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-"]
        subprocess.run([*command, "-o", f"{folder}/driver.so"], input=source.encode(), check=True)
        return ctypes.CDLL(f"{folder}/driver.so")


def varying(call: Callable[..., object], make_arrays: Callable[[], list[Any]]) -> Call:
    """Returns a function that passes `call` the next of many sets of arrays, and a number."""
    arguments = cycle([(*make_arrays(), 2 + i / VARIATIONS) for i in range(VARIATIONS)])
    return lambda: call(*next(arguments))


def array_rows() -> dict[str, Row]:
    from pycuda import driver, gpuarray

    def arrays(empty: Any = gpuarray.empty, shape: tuple[int, int] = SHAPE) -> list[Any]:
        return [empty(shape, "f4"), empty(shape[:1], "i8"), empty(shape, "f4")]

    loss, stream = cyloss.softmax_cross_entropy, driver.Stream()
    tiny = varying(
        lambda x, y, out, t: loss.value_and_grad(x, y, out=out),
        lambda: arrays(np.zeros, (1, 10)),
    )
    calls: dict[str, Callable[..., object]] = {
        "`value_and_grad`": lambda x, y, out, t: loss.value_and_grad(
            x, y, temperature=t, out=out, stream=stream
        ),
        "`grad` with a `normalizer`": lambda x, y, out, t: loss.grad(
            x, y, temperature=t, normalizer=t, out=out, stream=stream
        ),
        "`log_softmax`": lambda x, y, out, t: cyloss.log_softmax(
            x, temperature=t, out=out, stream=stream
        ),
    }
    rows = {name: Row(varying(call, arrays), tiny, CALL_TARGET) for name, call in calls.items()}
    others: dict[str, Callable[..., object]] = {
        "`value_and_grad` without `out`": lambda x, y, out, t: loss.value_and_grad(
            x, y, temperature=t, stream=stream
        ),
        "`value_and_grad` without `stream`": lambda x, y, out, t: loss.value_and_grad(
            x, y, temperature=t, out=out
        ),
    }
    return {
        **rows,
        **{name: Row(varying(call, arrays), tiny, None) for name, call in others.items()},
    }


@contextmanager
def gpu_branch() -> Iterator[None]:
    """Sends CPU tensors down the GPU branch of `cyloss.torch`, as if they were on the GPU."""
    from torch.utils.dlpack import to_dlpack

    from cyloss._plan.dlpack import move_to_cuda
    from cyloss.torch._eager import run_on_gpu

    def export(tensor: Any) -> object:
        move_to_cuda(capsule := to_dlpack(tensor), tensor.data_ptr(), 0, False)
        return capsule

    branch = mock.patch("cyloss.torch._eager.run_on_cpu", run_on_gpu)
    stream = mock.patch("torch._C._cuda_getCurrentRawStream", abs, create=True)
    with branch, stream, mock.patch("torch.utils.dlpack.to_dlpack", export):
        yield


def torch_rows() -> dict[str, Row]:
    import torch

    import cyloss.torch

    class Trivial(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, logits: Any, labels: Any) -> Any:
            ctx.save_for_backward(logits, labels)
            return logits.sum()

        @staticmethod
        def backward(ctx: Any, upstream: Any) -> Any:
            return -ctx.saved_tensors[0], None

    def steps(loss: Callable[..., Any]) -> Call:
        def step(logits: Any, labels: Any, number: float) -> None:
            logits.grad = None
            loss(logits, labels, number).backward()

        rows, classes = TORCH_SHAPE
        return varying(
            step,
            lambda: [torch.randn(TORCH_SHAPE, requires_grad=True), torch.randint(classes, [rows])],
        )

    trivial = steps(lambda x, y, t: Trivial.apply(x, y))
    ours = steps(lambda x, y, t: cyloss.torch.softmax_cross_entropy(x, y, temperature=t))
    module = cyloss.torch.CrossEntropyLoss()
    return {
        "`cyloss.torch`, on the CPU": Row(ours, trivial, TORCH_TARGET),
        "`cyloss.torch`, on the GPU branch": Row(ours, trivial, TORCH_TARGET, gpu_branch),
        "`CrossEntropyLoss`, on the CPU": Row(steps(lambda x, y, t: module(x, y)), trivial, None),
    }


def measure(row: Row, driver: ctypes.CDLL, rounds: int, seconds: float) -> tuple[float, float, int]:
    """Returns the seconds of a call, its ratio to the baseline, and its launches."""
    launches, times, ratios = ctypes.c_long.in_dll(driver, "launches"), [], []
    with row.setting():
        launches.value = 0
        row.call()
        launched = launches.value
        for _ in range(rounds):  # in turns, so that both meet the same noise
            times.append(seconds_per_call(row.call, seconds))
            ratios.append(times[-1] / seconds_per_call(row.baseline, seconds))
    return statistics.median(times), statistics.median(ratios), launched


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--toy", action="store_true", help="one sample of each, to test the benchmark itself")
    add("--publish", action="store_true", help="also write the results into docs/")
    arguments = parser.parse_args()
    effort = (1, 0.0) if arguments.toy else (ROUNDS, TURN_SECONDS)
    driver, versions = load_idle_driver(), f"Python {platform.python_version()}"
    import_module("pycuda.autoprimaryctx")
    rows, lines, misses = array_rows(), [], []
    if find_spec("torch"):
        rows.update(torch_rows())
        versions += f", torch {import_module('torch').__version__}"
    with mock.patch("cyloss.cuda._compiler.cubin_of", return_value=b""):
        for name, row in rows.items():
            seconds, quotient, launches = measure(row, driver, *effort)
            lines.append([name, figure(1e6 * seconds), ratio(quotient), str(launches or "")])
            misses += [f"{name}: {row.target}x"] if row.target and quotient > row.target else []
    figures = report.table(["call", "µs", "over the baseline", "launches"], lines)
    versions += f", PyCUDA {import_module('pycuda').VERSION_TEXT}"
    text = report.with_method(figures, " ".join([parser.prog, *sys.argv[1:]]), versions)
    print(text + report.missed_targets(misses))
    if arguments.publish:
        report.replace_section(HERE.parents[1] / "docs" / "performance.md", "host time", text)


if __name__ == "__main__":
    main()
