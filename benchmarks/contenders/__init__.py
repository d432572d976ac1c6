"""Everything that gets timed. A contender's module is imported only in its own process."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Callable

from benchmarks.case import Case
from benchmarks.inputs import Inputs

Call = Callable[[], tuple[Any, ...]]
"""Does the timed work. Returns the loss (None if there is none) and then each array result."""

CYLOSS = "cyloss"
FLOOR = "floor"
ARITHMETIC = "arithmetic"
FLOORS = FLOOR, ARITHMETIC
NEIGHBOUR = "neighbour"

_PREPARERS = {
    CYLOSS: ("with_cyloss", "prepare"),
    NEIGHBOUR: ("with_cyloss", "prepare_neighbour"),
    "one-thread": ("with_cyloss", "prepare_one_thread"),
    "unfused": ("with_cyloss", "prepare_unfused"),
    FLOOR: ("floor", "prepare"),
    ARITHMETIC: ("arithmetic", "prepare"),
    "numpy": ("with_numpy", "prepare"),
    "sklearn": ("with_sklearn", "prepare"),
    "torch": ("with_torch", "prepare_eager"),
    "torch.compile": ("with_torch", "prepare_compiled"),
    "torch-chunked": ("with_torch", "prepare_chunked"),
    "jax": ("with_jax", "prepare"),
    "onnxruntime": ("with_onnxruntime", "prepare"),
    "cyloss-step": ("training_step", "prepare_with_cyloss"),
    "numpy-step": ("training_step", "prepare_with_numpy"),
    "cyloss.special": ("special_functions", "prepare_cyloss"),
    "scipy": ("special_functions", "prepare_scipy"),
    "cyloss.torch": ("under_autograd", "prepare_cyloss"),
    "torch-unfused": ("under_autograd", "prepare_unfused"),
    "torch.nn": ("under_autograd", "prepare_torch"),
    "cyloss.torch-step": ("under_autograd", "prepare_cyloss_step"),
    "torch.nn-step": ("under_autograd", "prepare_torch_step"),
    "cyloss imported first": ("with_cyloss", "prepare_torch_step"),
}


def prepare(contender: str, case: Case, inputs: Inputs) -> Call | None:
    """Do all that is not timed. Return None if the contender does not offer this case."""
    module, function = _PREPARERS[contender]
    call: Call | None = getattr(import_module(f"{__name__}.{module}"), function)(case, inputs)
    return call
