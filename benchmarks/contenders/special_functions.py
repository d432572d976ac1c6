"""A function of `scipy.special`, or its namesake in `cyloss.special`."""

from __future__ import annotations

from functools import partial
from importlib import import_module

from benchmarks.case import Case
from benchmarks.contenders import Call
from benchmarks.inputs import Inputs


def _prepare(module: str, case: Case, inputs: Inputs) -> Call:
    function = partial(getattr(import_module(module), case.loss), *inputs.arrays, **inputs.keywords)
    return lambda: (None, function())


prepare_cyloss = partial(_prepare, "cyloss.special")
prepare_scipy = partial(_prepare, "scipy.special")
