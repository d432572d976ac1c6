"""`make check-gpu`, at toy size."""

import os
import re
import subprocess
import sys

import check
import pytest

# It runs the command, and as racecheck it then reports a hazard.
SANITIZER = """#!/bin/sh
tool=$1; shift 2; "$@" || exit
[ "$tool" = --tool=memcheck ] || { echo "1 hazard"; exit 1; }
"""


@pytest.mark.standin
@pytest.mark.slow
def test_each_stage_runs_and_is_reported(tmp_path):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, check.__file__, "--toy", f"--output={tmp_path}/report.md"]
    assert subprocess.run(command, env=environment).returncode == 1
    report = (tmp_path / "report.md").read_text()
    assert dict(re.findall(r"^\| (.+) \| ([a-z ]+) \| \d+ \|$", report, re.M)) == {
        "Battery": "passed",
        "Past 2^32 elements": "passed",  # the small case of that test
        "PyTorch": "not run",
        "CuPy": "not run",
        "compute-sanitizer memcheck": "passed",
        "compute-sanitizer racecheck": "failed",
        "Benchmark": "passed",
    }
    assert all(text in report for text in ("Stand-in", "1 hazard", "GB/s"))


def test_the_stages_fit_in_9_minutes():
    assert 9 + sum(seconds for _, seconds, _ in check.stages(toy=False)) < 9 * 60


def test_a_stage_is_ended_when_its_time_is_up():
    assert check.run(["sh", "-c", "echo started; sleep 60"], 0.5) == ("out of time", "started\n")
