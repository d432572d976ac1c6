"""The GPU benchmark, at toy size."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_every_case_runs_and_agrees_with_the_cpu(tmp_path):
    from benchmarks.cuda.cases import CASES

    report = tmp_path / "cuda.md"
    command = [sys.executable, "-m", "benchmarks.cuda", "--toy", f"--output={report}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first_table = report.read_text().partition("\n\n")[0]
    rows = [line.split("|")[1:-1] for line in first_table.splitlines()]
    assert [row[0].strip() for row in rows[2:]] == [case.name for case in CASES]
    assert all(cell.strip().isdecimal() for row in rows[2:] for cell in row[1:4])


@pytest.mark.torch_layer
def test_the_output_layer_runs_and_agrees_with_pytorch():
    output_layer = pytest.importorskip("benchmarks.cuda.output_layer")
    lines = list(output_layer.lines(is_toy=True, seconds=0, device="cpu"))
    assert [line[0].partition(",")[0] for line in lines] == [*output_layer.OBJECTIVES]
    assert {len(line) for line in lines} == {len(output_layer.COLUMNS)}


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
