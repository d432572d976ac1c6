"""A cross entropy in PyTorch, its own or that of cyloss: alone, or in a whole training step."""

from __future__ import annotations

from functools import partial
from typing import Any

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


prepare_cyloss = partial(_alone, cyloss.torch.softmax_cross_entropy)
prepare_torch = partial(_alone, nn.functional.cross_entropy)
prepare_cyloss_step = partial(_step, cyloss.torch.softmax_cross_entropy)
prepare_torch_step = partial(_step, nn.functional.cross_entropy)
