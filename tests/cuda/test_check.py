"""The script behind `make check-gpu`."""

import re
import subprocess
import sys

import check
import compile_all
import pytest
from support.catalog import VARIANTS

from cyloss.cuda import _compiler, _device
from cyloss.cuda._arguments import Dtype


def verdicts_in(folder):
    report = (folder / "report.md").read_text()
    return dict(re.findall(r"^\| (\w+) \| ([a-z ]+) \| \d+ \|$", report, re.M))


def test_the_chosen_stages_run_and_are_reported(tmp_path, monkeypatch):
    stages = {"good": ["echo", "a figure"], "bad": ["false"], "absent": ["no-such-program"]}
    monkeypatch.setattr(check, "STAGES", stages)
    assert not check.main(["good", f"--output={tmp_path}"])
    assert verdicts_in(tmp_path) == {"good": "passed"}
    assert check.main([f"--output={tmp_path}"])
    assert verdicts_in(tmp_path) == {"good": "passed", "bad": "failed", "absent": "not run"}
    assert all(text in (tmp_path / "report.md").read_text() for text in ("GPU: cuda:0", "a figure"))
    with pytest.raises(SystemExit):
        check.main(["misspelt"])


def test_a_stage_is_ended_when_its_time_is_up(tmp_path):
    assert check.run(["sh", "-c", "echo started; sleep 60"], 1, tmp_path / "log") == "out of time"
    assert (tmp_path / "log").read_text() == "started\n"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failure_is_written_before_the_run_ends(tmp_path, workers):
    (tmp_path / "test_it.py").write_text(
        "import os, pytest, time\n"
        "pytestmark = pytest.mark.cuda\n"
        "def test_first(): assert 6 * 7 == 43\n"
        "def test_second(): time.sleep(2), os.killpg(0, 9)\n"
    )
    options = ["-p", "tests.conftest", "-o", "pythonpath=tests", "-c", "pyproject.toml"]
    command = [*check.PYTEST, *options, f"--numprocesses={workers}", tmp_path / "test_it.py"]
    assert check.run(command, 300, tmp_path / "log") == "failed"
    assert "assert (6 * 7) == 43" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_the_stages_share_out_the_tests():
    def collected(command):
        command = [word for word in command if not word.startswith("--numprocesses")]
        done = subprocess.run([*command, "--collect-only"], cwd=check.ROOT, capture_output=True)
        return [line for line in done.stdout.splitlines() if b"::" in line]

    stages = [
        each for each in check.STAGES.values() if each[:3] == [sys.executable, "-m", "pytest"]
    ]
    in_stages = [test for command in stages for test in collected(command)]
    left_out = set(collected(check.PYTEST)) - set(in_stages)
    assert len(set(in_stages)) == len(in_stages) > 5000
    assert left_out <= set(collected([*check.PYTEST, "-m", "slow"]))


def test_every_kernel_that_calls_load_is_compiled_beforehand(device):
    for variant in VARIANTS:
        variant.make((3, 6, 19), axis=1).run(device)
    gpu = _device.device_of(0)
    listed = {
        build
        for path in _compiler.SOURCES.rglob("*.cu")
        for build in compile_all.builds_of(path, Dtype.FLOAT32, gpu.architecture)
    }
    assert {build for build in gpu._modules if build.dtype_code == Dtype.FLOAT32} <= listed
