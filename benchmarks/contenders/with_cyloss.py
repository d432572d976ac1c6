"""cyloss through its public functions, with every check on and a new result array each call."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import cyloss
from benchmarks.case import Case
from benchmarks.contenders import Call
from benchmarks.inputs import Inputs, generate, lay_out


def prepare(case: Case, inputs: Inputs) -> Call:
    function = getattr(cyloss, case.loss)
    if case.targets == "none" or case.value_only:
        return lambda: (None, function(*inputs.arrays, **inputs.keywords))
    if case.loss == "label_scores":
        upstreams = tuple(np.random.default_rng(0).normal(size=(2, case.shape[0])))
        return lambda: (None, function.grad(*inputs.arrays, grad_output=upstreams))
    if case.hessian:
        return lambda: (None, *function.grad_and_hess(*inputs.arrays, **inputs.keywords))
    call = partial(function.value_and_grad, *inputs.arrays, **inputs.keywords)
    if case.out_order:
        return partial(call, out=np.empty(case.shape, case.dtype, case.out_order))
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


def prepare_torch_step(case: Case, inputs: Inputs) -> Call:
    """PyTorch's own step, in a process that imported cyloss first."""
    from benchmarks.contenders import under_autograd

    return under_autograd.prepare_torch_step(case, inputs)


def prepare_neighbour(case: Case, inputs: Inputs) -> Call | None:
    """The clean case takes turns with this one, since the machine's speed drifts."""
    clean = case.neighbour
    return None if clean is None else prepare(clean, lay_out(generate(clean), clean))


def prepare_one_thread(case: Case, inputs: Inputs) -> Call:
    cyloss.set_num_threads(1)
    return prepare(case, inputs)
