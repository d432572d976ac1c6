"""Finds out how PyTorch is running a call: eagerly, traced, or in a way that has no kernels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cyloss.torch import _eager

PLAIN_TYPES = {Tensor, torch.nn.Parameter}


def is_usual(values: Iterable[object]) -> bool:
    """A quick test that a call passes all the checks below, and holds only tensors and options."""
    return not torch.compiler.is_dynamo_compiling() and _eager.is_usual(values)


def is_traced(tensors: Iterable[Tensor]) -> bool:
    """Whether something may be recording the call, or the tensors hold no plain data."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    ):
        return True
    return any(type(each) not in PLAIN_TYPES or each.is_meta for each in tensors)


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing that class would take a second


@torch.compiler.assume_constant_result  # or PyTorch 2.8 would say yes in every compilation
def is_exported() -> bool:
    """Whether the call is being recorded in a graph that may be saved, and run elsewhere."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a product on the device of `x`, or None if it is off."""
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def obstacle(tensors: Iterable[Tensor]) -> str:
    """Names what keeps the kernels from these tensors, for an error message, or returns ""."""
    if torch._C._are_functorch_transforms_active():
        return "the transforms of torch.func"
    for each in tensors:
        if each.is_nested:
            return "nested tensors"
        if each.layout is not torch.strided:
            return f"the layout {each.layout}"
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(each).tangent is not None:
            return "forward-mode derivatives (jvp)"
    return ""


def backward_obstacle(upstreams: Sequence[Tensor]) -> str:
    """Names what keeps the kernels from a backward pass with these gradients, or returns ""."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor  # which compiled autograd cannot trace
    if not torch.compiler.is_dynamo_compiling() and any(map(is_batched, upstreams)):
        return "batched gradients (is_grads_batched or vectorize)"
    return obstacle(upstreams)


def unsupported(name: str, cause: str) -> NotImplementedError:
    return NotImplementedError(
        f"cyloss.torch.{name} does not support {cause}; use PyTorch's own function, or the modules "
        "CrossEntropyLoss and BCEWithLogitsLoss of cyloss.torch"
    )
