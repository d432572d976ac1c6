"""The benchmark of whole programs runs, and compares their results. No time is judged here."""

import re
import subprocess
import sys
from pathlib import Path

from support.optional import linux_only


@linux_only
def test_each_program_is_timed():
    command = [sys.executable, "-m", "benchmarks.end_to_end", "--toy"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert len(re.findall(r"[\d.]+x \|$", table, re.M)) == 7
