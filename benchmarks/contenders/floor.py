"""The memory floor: a threaded C pass that reads each input once and writes one output."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.case import Case
from benchmarks.contenders import Call
from benchmarks.inputs import Inputs
from benchmarks.timing import seconds_per_call

FLAGS = "-O3", "-fopenmp", "-shared", "-fPIC"
TRIALS, TRIAL_SECONDS = 5, 0.02


def prepare(case: Case, inputs: Inputs) -> Call:
    """With ordinary or non-temporal stores, whichever are faster here."""
    one_pass = compiled("floor.c", "-march=native")["pass"]
    prediction = inputs.arrays[0]
    targets = np.empty(0) if case.targets == "none" else inputs.arrays[1]
    is_dense = targets.nbytes == prediction.nbytes
    dense, labels = (targets.ctypes, np.empty(0)) if is_dense else (None, targets)
    out = np.empty_like(prediction)  # a floor pays for no fresh pages

    def call(bypasses_caches: bool) -> tuple[None, None]:
        arrays = prediction.ctypes, dense, out.ctypes, _words(prediction)
        one_pass(*arrays, labels.ctypes, _words(labels), bypasses_caches)
        return None, None

    calls = [partial(call, False), partial(call, True)]
    trials = [[seconds_per_call(each, TRIAL_SECONDS) for each in calls] for _ in range(TRIALS)]
    return calls[np.min(trials, axis=0).argmin()]


def _words(array: np.ndarray) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t(array.nbytes // 4)


@cache
def compiled(name: str, *flags: str) -> ctypes.CDLL:
    """Build and load a C file of this folder."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    with TemporaryDirectory() as directory:
        library = f"{directory}/floor.so"
        source = Path(__file__).with_name(name)
        subprocess.run([*compiler, *FLAGS, source, "-o", library, *flags], check=True)
        return ctypes.CDLL(library)
