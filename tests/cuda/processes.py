"""Run a script in a fresh interpreter, for what happens at import, at exit or across processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import cyloss

# `step` makes one call on the GPU, and holds it to the reference.
PREAMBLE = """
import numpy as np
import cyloss
from support import reference

x = np.random.default_rng(0).normal(size=(5, 40))
exact = reference.evaluate("softmax", x)[0].value.astype(float)

def step():
    np.testing.assert_allclose(cyloss.softmax(x, device="cuda"), exact, rtol=2e-13)
"""
PACKAGE = Path(cyloss.__file__).parent
TESTS = Path(__file__).parents[1]


def start(script, package=PACKAGE, **environment):
    """A variable whose value is None is removed."""
    changes = {"PYTHONPATH": os.pathsep.join(map(str, [package.parent, TESTS])), **environment}
    environment = {**os.environ, **changes}
    return subprocess.Popen(
        [sys.executable, "-c", PREAMBLE + textwrap.dedent(script)],
        cwd=package.parent,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What it printed, once it has ended cleanly and without a word on stderr."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert errors == "", errors
    assert process.returncode == 0, f"exit status {process.returncode}"
    return output.strip()


def run(script, **options):
    return finish(start(script, **options))
