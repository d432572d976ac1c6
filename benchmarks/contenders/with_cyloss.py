"""cyloss through its public functions, with every check on and a new result array each call."""

from __future__ import annotations

from functools import partial
from typing import Any

import cyloss
from benchmarks.case import Case
from benchmarks.contenders import Call
from benchmarks.inputs import Inputs


def prepare(case: Case, inputs: Inputs) -> Call:
    function = getattr(cyloss, case.loss)
    if case.targets == "none" or case.value_only:
        return lambda: (None, function(*inputs.arrays, **inputs.keywords))
    if case.hessian:
        return lambda: (None, *function.grad_and_hess(*inputs.arrays, **inputs.keywords))
    call = partial(function.value_and_grad, *inputs.arrays, **inputs.keywords)
    if case.width is None:
        return call

    def flattened() -> tuple[Any, ...]:
        loss, gradients = call()
        return loss, *gradients

    return flattened


def prepare_unfused(case: Case, inputs: Inputs) -> Call | None:
    """NumPy's products around the loss, with all the logits at once, and both gradients."""
    if case.width is None:
        return None
    hidden, weight, labels = inputs.arrays

    def call() -> tuple[Any, ...]:
        logits = hidden @ weight.T
        loss, d_logits = cyloss.softmax_cross_entropy.value_and_grad(logits, labels, out=logits)
        return loss, d_logits @ weight, d_logits.T @ hidden

    return call


def prepare_one_thread(case: Case, inputs: Inputs) -> Call:
    cyloss.set_num_threads(1)
    return prepare(case, inputs)
