"""A cross entropy in PyTorch, its own or that of cyloss: alone, or with the layers before it."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import cyloss.torch
from benchmarks.case import Case
from benchmarks.contenders import Call
from benchmarks.contenders.training_step import FEATURES, HIDDEN
from benchmarks.inputs import Inputs


def _alone(loss_of: Any, case: Case, inputs: Inputs) -> Call:
    logits, labels = map(torch.from_numpy, inputs.arrays)
    logits.requires_grad_()

    def call() -> tuple[Any, ...]:
        logits.grad = None
        loss = loss_of(logits, labels)
        loss.backward()
        return loss.item(), logits.grad

    return call


def prepare_cyloss(case: Case, inputs: Inputs) -> Call:
    if case.width is None:
        return _alone(cyloss.torch.softmax_cross_entropy, case, inputs)
    hidden, weight, labels = map(torch.tensor, inputs.arrays)
    trained = [each.requires_grad_() for each in ([hidden] if case.options else [hidden, weight])]

    def call() -> tuple[Any, ...]:
        loss = cyloss.torch.linear_cross_entropy(hidden, weight, labels)
        return loss.item(), *torch.autograd.grad(loss, trained)

    return call


def prepare_unfused(case: Case, inputs: Inputs) -> Call:
    """PyTorch's three products around the loss, with all the logits at once.

    The results lie in NumPy's memory, as those of `cyloss.torch` do, for its huge pages.
    """
    hidden, weight, labels = map(torch.tensor, inputs.arrays)

    def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        out = torch.from_numpy(np.empty((len(left), right.shape[1]), case.dtype))
        return torch.mm(left, right, out=out)

    def call() -> tuple[Any, ...]:
        logits = product(hidden, weight.T)
        loss, _ = cyloss.softmax_cross_entropy.value_and_grad(logits, labels, out=logits.numpy())
        return loss, product(logits, weight), product(logits.T, hidden)

    return call


def _step(loss_of: Any, case: Case, inputs: Inputs) -> Call:
    torch.manual_seed(0)
    batch_size, classes = case.shape
    network = nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, classes))
    features, labels = torch.randn(batch_size, FEATURES), torch.from_numpy(inputs.arrays[1])
    optimiser = torch.optim.SGD(network.parameters(), lr=0.0)  # every step sees the same numbers

    def call() -> tuple[Any, ...]:
        optimiser.zero_grad()
        loss = loss_of(network(features), labels)
        loss.backward()
        optimiser.step()
        return loss.item(), *(each.grad for each in network.parameters())

    return call


prepare_torch = partial(_alone, nn.functional.cross_entropy)
prepare_cyloss_step = partial(_step, cyloss.torch.softmax_cross_entropy)
prepare_torch_step = partial(_step, nn.functional.cross_entropy)
