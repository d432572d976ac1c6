"""The GPU benchmark, at toy size."""

import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import check
import pytest
from support import gpu

ROOT = Path(__file__).parents[2]
WITHOUT_TORCH = "bandwidth", "small_calls", "numpy_arrays"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def table_named(name):
    return import_module(f"benchmarks.cuda.tables.{name}").TABLE


def rows_in(text):
    """Each row of a Markdown table, as a dictionary by column."""
    lines = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return [dict(zip(header, row)) for row in rows]


def filled_on_cpu_tensors(table):
    """Fill in one float32 case of each kind, and return the rows."""
    from benchmarks.cuda.measure import fill
    from benchmarks.cuda.stopwatch import Stopwatch
    from benchmarks.cuda.table import Rig

    kinds = {
        (case.loss, case.targets, *case.options): replace(case.at_toy_size(), dtype="float32")
        for case in table.cases
        if case.dtype == "float32" or case.width
    }
    with gpu.current():
        *_, section = fill(table._replace(cases=[*kinds.values()]), Rig(Stopwatch(0), "cpu"))
    assert not section.faults
    return rows_in(section.text)


def test_every_case_runs_and_agrees_with_the_cpu(tmp_path, monkeypatch):
    (tmp_path / "ml_dtypes.py").write_text("raise ImportError")
    (tmp_path / "torch.py").write_text("raise OSError('a broken PyTorch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    report = tmp_path / "cuda.md"
    options = ["--toy", "--minutes=60", f"--output={report}"]
    command = [sys.executable, "-m", "benchmarks.cuda", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    head, *parts = report.read_text().split("## ")
    assert "a broken PyTorch" in head and len(parts) == len(WITHOUT_TORCH)
    for name, part in zip(WITHOUT_TORCH, parts):
        table, rows = table_named(name), rows_in(part)
        assert [row["case"] for row in rows] == [case.name for case in table.cases]
        assert all(float(row[column]) > 0 for row in rows for column in table.passes[0])
        assert part.strip() in done.stdout


@pytest.mark.torch_layer
@pytest.mark.parametrize(
    "name", ["bandwidth", "small_calls", "autograd", "output_layer", "output_scores"]
)
def test_the_peers_run_and_agree(name, monkeypatch):
    torch = pytest.importorskip("torch")

    def overwriting_loss(logits, labels):
        loss = torch.nn.functional.cross_entropy(logits.clone(), labels)
        logits.data.zero_()
        return loss

    def unfused_loss(hidden, weight, labels):
        return torch.nn.functional.cross_entropy(hidden @ weight.T, labels)

    peers = SimpleNamespace(
        __spec__=ModuleSpec("peers", None),
        LigerCrossEntropyLoss=lambda: overwriting_loss,
        LigerFusedLinearCrossEntropyLoss=lambda: lambda w, x, y: unfused_loss(x, w, y),
        linear_cross_entropy=unfused_loss,
    )
    for module in "liger_kernel", "liger_kernel.transformers", "cut_cross_entropy":
        monkeypatch.setitem(sys.modules, module, peers)
    # The default backend takes seconds for each case, and the CPU has no statistics of memory.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    for statistic in "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated":
        monkeypatch.setattr(torch.cuda, statistic, lambda: 0)
    table = table_named(name)
    rows = filled_on_cpu_tensors(table)
    columns = [column for group in table.passes for column in group]
    assert rows and all(float(row[column]) >= 0 for row in rows for column in columns)


PLANTED_TABLE = """
import os, time
from benchmarks.cuda.cases import TiledCase
from benchmarks.cuda.table import Table, Trial

CALLS = dict(wrong=lambda: [2], raising=lambda: 1 / 0, good=lambda: [1], last=lambda: {last})
TABLE = Table(
    [TiledCase(name, "", ()) for name in "ab"],
    [["wrong", "raising", "good"], ["last"]],
    lambda case, column, rig: Trial(CALLS[column], [1], lambda call: 7),
    dict(),
    "",
)
"""


@pytest.mark.parametrize(
    ("last", "seconds", "ending"),
    [("time.sleep(600)", 5, "seconds ran out"), ("os._exit(1)", 60, "ended early")],
    ids=["hang", "crash"],
)
def test_a_bad_contender_costs_only_its_own_cells(last, seconds, ending, tmp_path, monkeypatch):
    from benchmarks.cuda import worker

    (tmp_path / "planted_table.py").write_text(PLANTED_TABLE.format(last=last))
    monkeypatch.syspath_prepend(tmp_path)
    start = time.monotonic()
    section = worker.run(worker.Job("planted_table", [""], False, None), seconds)
    assert time.monotonic() - start < 60 and ending in str(section)
    cells = {"wrong": "7.00", "raising": "failed", "good": "7.00", "last": "not timed"}
    assert rows_in(section.text) == [{"case": name, **cells} for name in "ab"]
    assert "a, wrong: its result is off by a relative 1.0e+00" in section.faults
    assert "a, raising: ZeroDivisionError('division by zero')" in section.faults


def test_the_report_of_check_gpu_has_a_benchmarks_whole_output(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "STAGES", dict.fromkeys(["benchmark", "other"], ["seq", "500"]))
    check.main([f"--output={tmp_path}"])
    lines = (tmp_path / "report.md").read_text().splitlines()
    assert (lines.count("1"), lines.count("500")) == (1, 2)


@pytest.mark.parametrize(
    ("width", "rates", "missed"),
    [
        (1000, {"cyloss": 86, "PyTorch": 43, "torch.compile": 86}, []),
        (1000, {"cyloss": 84}, ["under 85% of the copy"]),
        (262144, {"cyloss": 61}, []),
        (262144, {"cyloss": 59}, ["under 60% of the copy"]),
        (1000, {"cyloss": 90, "torch.compile": 91}, ["behind torch.compile"]),
        (1000, {"cyloss": 90, "PyTorch": 46}, ["under 2x PyTorch"]),
    ],
)
def test_a_missed_target_is_marked(width, rates, missed):
    from benchmarks.case import Case
    from benchmarks.cuda import targets

    case = Case("", "softmax_cross_entropy", (8, width))
    assert targets.missed(case, {"copy": 100, **rates}, on_chip_bytes=227 << 10) == missed


def test_the_hosts_time_needs_no_gpu_and_no_nvcc():
    command = [sys.executable, "-m", "benchmarks.cuda.host_time", "--toy"]
    environment = {"PATH": "/usr/bin:/bin"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    launches = [line.split("|")[-2].strip() for line in output.splitlines() if "| `" in line]
    assert launches == ["2", "1", "1", "2", "2", "", "3", ""][: 8 if find_spec("torch") else 5]
