"""The contenders that work on PyTorch's tensors. Their calls give what cyloss's do."""

from __future__ import annotations

from functools import partial
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders import Call
from benchmarks.contenders.with_torch import FUNCTIONS as CPU_FUNCTIONS
from benchmarks.cuda import arrays
from benchmarks.cuda.cases import TiledCase
from benchmarks.cuda.table import Rig

Function = Callable[..., Tensor]

FUNCTIONS: dict[str, Function] = {**CPU_FUNCTIONS, "nll_loss": functional.nll_loss}


def start(rig: Rig) -> None:
    """Put PyTorch on the stopwatch's stream, and free the memory that earlier cells left."""
    if rig.torch_device == "cuda":
        torch.cuda.init()
        torch.cuda.set_stream(torch.cuda.ExternalStream(rig.stopwatch.stream.handle))
        torch.cuda.empty_cache()


def tensors(case: TiledCase, rig: Rig) -> list[Tensor]:
    start(rig)
    prediction, *others = (torch.tensor(x, device=rig.torch_device) for x in arrays.tiles(case))
    tiles = prediction.to(getattr(torch, case.dtype)), *others
    return [torch.cat([tile] * case.repeats) for tile in tiles]


def function_of(case: TiledCase) -> Function:
    """Return PyTorch's own formula. A loss is computed in float32, as under autocast."""
    function = partial(FUNCTIONS[case.loss], **case.options)
    if "normalizer" in case.options:
        function = partial(_normalized_cross_entropy, **case.options)
    if case.targets == "none":
        return lambda x: function(x)
    return lambda prediction, targets: function(prediction.float(), targets)


def compiled(function: Callable) -> Callable:
    torch.compiler.reset()  # Otherwise earlier cases count towards the limit on recompilations.
    return torch.compile(function, dynamic=False, fullgraph=True)


def with_backward(function: Function, leaves: list[Tensor], targets: Tensor) -> Call:
    """Return a call that gives the function's value, and from autograd each leaf's gradient."""
    leaves = [leaf.requires_grad_() for leaf in leaves]

    def call() -> tuple[Tensor, ...]:
        value = function(*leaves, targets)
        return value, *torch.autograd.grad(value, leaves)

    return call


def prepare_eager(case: TiledCase, rig: Rig) -> Call:
    function, (prediction, *targets) = function_of(case), tensors(case, rig)
    if case.targets == "none":
        return lambda: (function(prediction),)
    both = with_backward(function, [prediction], *targets)
    return (lambda: both()[1:]) if case.grad_only else both


def prepare_compiled(case: TiledCase, rig: Rig) -> Call:
    function, inputs = function_of(case), tensors(case, rig)
    if case.targets == "none":
        forward = compiled(function)
        return lambda: (forward(*inputs),)
    # One graph for both directions lets the compiler fuse them.
    both = compiled(torch.func.grad_and_value(function))
    return lambda: both(*inputs)[::-1]


def _normalized_cross_entropy(logits: Tensor, labels: Tensor, normalizer: float) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="sum") / normalizer
