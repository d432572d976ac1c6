"""PyTorch, eager and compiled. Each loss takes the arguments of its cyloss namesake."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.case import Case
from benchmarks.contenders import Call
from benchmarks.inputs import Inputs


def softmax_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    axis: int = -1,
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    sample_weight: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    if temperature != 1:
        logits = logits / temperature
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if axis == -1 and logits.ndim > 2:
        logits, targets = logits.flatten(0, -2), targets.flatten()
    loss = partial(functional.cross_entropy, weight=class_weight, label_smoothing=label_smoothing)
    if z_loss:
        return loss(logits, targets) + z_loss * logits.logsumexp(axis).square().mean()
    if sample_weight is None:
        return loss(logits, targets)
    return (loss(logits, targets, reduction="none") * sample_weight).sum() / sample_weight.sum()


def softmax_focal_loss(logits: Tensor, labels: Tensor, gamma: float = 2.0) -> Tensor:
    entropy = functional.cross_entropy(logits, labels, reduction="none")
    return ((-torch.expm1(-entropy)) ** gamma * entropy).mean()


def softmax_kl_divergence(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    log_probabilities = functional.log_softmax(logits / temperature, -1)
    return functional.kl_div(log_probabilities, targets, reduction="batchmean")


def distillation_loss(
    logits: Tensor, teacher_logits: Tensor, beta: float = 0.0, temperature: float = 1.0
) -> Tensor:
    log_p, log_q = ((each / temperature).log_softmax(-1) for each in (logits, teacher_logits))
    divergence = partial(functional.kl_div, reduction="batchmean", log_target=True)
    if beta in (0, 1):
        return divergence(log_q, log_p) if beta else divergence(log_p, log_q)
    log_m = torch.logaddexp(log_q + math.log(beta), log_p + math.log1p(-beta))
    return beta * divergence(log_m, log_q) + (1 - beta) * divergence(log_m, log_p)


def softmax_entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1).mean()


def cross_entropy(probabilities: Tensor, targets: Tensor) -> Tensor:
    return -(targets * probabilities.log()).sum(-1).mean()


def sigmoid_focal_loss(
    logits: Tensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2.0,
    background: int | None = None,
) -> Tensor:
    if background is not None:
        classes = torch.arange(logits.shape[-1], device=logits.device) + int(background == 0)
        targets = (targets[:, None] == classes).to(logits.dtype)
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    miss = targets + logits.sigmoid() * (1 - 2 * targets)
    return (((2 * alpha - 1) * targets + (1 - alpha)) * miss**gamma * entropy).mean()


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "softmax_cross_entropy": softmax_cross_entropy,
    "softmax_focal_loss": softmax_focal_loss,
    "softmax_kl_divergence": softmax_kl_divergence,
    "distillation_loss": distillation_loss,
    "softmax_entropy": softmax_entropy,
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": functional.binary_cross_entropy,
    "binary_cross_entropy_with_logits": functional.binary_cross_entropy_with_logits,
    "sigmoid_focal_loss": sigmoid_focal_loss,
    "log_softmax": partial(functional.log_softmax, dim=-1),
}


def prepare_eager(case: Case, inputs: Inputs) -> Call | None:
    if case.hessian:
        return None
    if case.width is not None:
        return _linear(inputs, None)
    function, tensors = _function(case, inputs), [_tensor(array) for array in inputs.arrays]
    if case.targets == "none":
        return lambda: (None, function(*tensors))
    prediction = tensors[0].requires_grad_()

    def call() -> tuple[Tensor, Tensor]:
        loss = function(*tensors)
        (grad,) = torch.autograd.grad(loss, prediction)
        return loss.detach(), grad

    return call


def prepare_compiled(case: Case, inputs: Inputs) -> Call | None:
    if case.width is not None:
        return None
    function, tensors = _function(case, inputs), [_tensor(array) for array in inputs.arrays]
    # Otherwise the earlier cases count towards the limit on recompilations.
    torch.compiler.reset()
    if case.targets == "none":
        forward = torch.compile(function, dynamic=False, fullgraph=True)
        return lambda: (None, forward(*tensors))
    # One graph for both directions lets the compiler fuse them.
    both = torch.compile(torch.func.grad_and_value(function), dynamic=False, fullgraph=True)
    return lambda: both(*tensors)[::-1]


def prepare_chunked(case: Case, inputs: Inputs) -> Call | None:
    return None if case.width is None else _linear(inputs, torch.nn.LinearCrossEntropyOptions())


def _linear(inputs: Inputs, options: Any) -> Call | None:
    if inputs.keywords:
        return None
    hidden, weight, labels = map(_tensor, inputs.arrays)
    layer = hidden.requires_grad_(), weight.requires_grad_()

    def call() -> tuple[Tensor, ...]:
        loss = functional.linear_cross_entropy(*layer, labels, options=options)
        return loss.detach(), *torch.autograd.grad(loss, layer)

    return call


def _function(case: Case, inputs: Inputs) -> Callable[..., Tensor]:
    keywords: dict[str, Any] = {
        name: _tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in inputs.keywords.items()
    }
    function = partial(FUNCTIONS[case.loss], **keywords)
    if case.targets == "none":
        return lambda x: function(x)
    # A mean over this many samples overflows float16.
    working_dtype = torch.float64 if case.dtype == "float64" else torch.float32
    target_dtype = torch.int64 if case.targets == "labels" else working_dtype
    return lambda x, *targets: function(x.to(working_dtype), *(t.to(target_dtype) for t in targets))


def _tensor(array: np.ndarray) -> Tensor:
    """Copy to PyTorch's own aligned memory, keeping the strides."""
    is_bfloat16 = array.dtype.name == "bfloat16"
    view = torch.from_numpy(array.view(np.int16) if is_bfloat16 else array)
    view = view.view(torch.bfloat16) if is_bfloat16 else view
    return torch.empty_strided(view.shape, view.stride(), dtype=view.dtype).copy_(view)
