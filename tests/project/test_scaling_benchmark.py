"""The benchmark of threads runs, at toy size. No time is judged here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.optional import linux_only


@linux_only
@pytest.mark.parametrize("counts", [[1], [1, 2, 4], [1, 2, 4, 6]], ids=str)
def test_each_case_is_timed_on_each_number_of_threads(counts):
    command = [sys.executable, "-m", "benchmarks.scaling", "--toy"]
    environment = {**os.environ, "OMP_NUM_THREADS": str(counts[-1])}
    root = Path(__file__).parents[2]
    table = subprocess.check_output(command, cwd=root, env=environment, text=True)
    assert [*map(int, re.findall(r"(\d+) threads? \|", table))] == counts
    row = r"\dx\d+ +\| +[\d.]+ \|" + r" +[\d.]+x \|" * (len(counts) - 1) + "$"
    assert len(re.findall(row, table, re.M)) == 15
