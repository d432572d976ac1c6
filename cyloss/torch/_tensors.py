"""Makes tensors, and converts arguments to and from them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyloss._api.function import placeholder
from cyloss._api.signature import ARRAY_PARAMETERS, Arguments
from cyloss._plan.view import host_array

NUMBER_TYPES = int, float
_LABELS = "ignore_index", "background"  # these options must stay integers


def tensor_of_number(name: str, value: float) -> Tensor:
    """Makes a 0-d tensor of a number, which may change between calls of a compiled graph.

    Only a product does that: `torch.scalar_tensor` would silently keep the first value, and
    `torch.as_tensor` would compile again for each one.
    """
    dtype = torch.int64 if name in _LABELS and isinstance(value, int) else torch.float64
    return torch.ones((), dtype=dtype, device="cpu") * value


def _holds_only_numbers(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_holds_only_numbers, value))
    return isinstance(value, NUMBER_TYPES)


def tensor_of_array(name: str, value: Any) -> Tensor:
    """Copies a list or another library's array into a tensor. Python floats become float64.

    It is a copy because the original could change before the backward pass.
    """
    if torch.compiler.is_dynamo_compiling() and _holds_only_numbers(value):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    if torch.compiler.is_dynamo_compiling() and type(value) is np.ndarray:
        return torch.from_numpy(value.copy())
    array = host_array(name, value, ", or pass a tensor")
    is_known = array.dtype.kind in "biuf" and array.itemsize <= 8  # not bfloat16 or long double
    return torch.from_numpy(array.copy() if is_known else array.astype(np.float64))


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """The precision in which cyloss computes on these tensors, in a form that compilers trace."""
    for each in tensors:
        if not (each.dtype.is_floating_point and each.dtype.itemsize <= 4):
            return torch.float64
    return torch.float32


def empty_like(x: Tensor) -> Tensor:
    """A tensor for a result in the shape of `x`. The result for integers is float64."""
    return torch.empty_like(x, dtype=x.dtype if x.is_floating_point() else torch.float64)


def with_memory_from(empty: Any, tensor: Tensor) -> Tensor:
    """Gives a new tensor on the CPU the memory of `empty`, which is like `np.empty`."""
    # A Python object for the storage would keep autograd from adding to a gradient in place.
    memory: Any = torch.from_numpy(empty((tensor.nbytes,), np.uint8)).view(tensor.dtype)
    return tensor.set_(memory, 0, tensor.shape, tensor.stride())


def in_huge_pages(tensor: Tensor) -> Tensor:
    """Gives a new tensor on the CPU NumPy's memory, which fills several times as quickly."""
    return with_memory_from(np.empty, tensor) if tensor.is_cpu and tensor.numel() else tensor


@functools.cache
def torch_dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)


def empty_on(device: torch.device, shape: tuple[int, ...], dtype: Any) -> Tensor:
    return torch.empty(shape, dtype=torch_dtype(dtype), device=device)


def is_option(name: str, value: Any) -> bool:
    """Whether an argument holds a number that the host must know, and not an array."""
    return name not in ARRAY_PARAMETERS or (name == "alpha" and np.ndim(value) == 0)


def placeholder_of(tensor: Tensor) -> np.ndarray:
    """A placeholder for a tensor. A symbolic length gets its present value, but is not guarded."""
    shape = tuple(n if isinstance(n, int) else n.node.hint for n in tensor.shape)
    dtype = torch.float16 if tensor.dtype is torch.bfloat16 else tensor.dtype  # NumPy has none
    return placeholder(shape, np.dtype(str(dtype).removeprefix("torch.")))


def without_data(given: Arguments) -> Arguments:
    """The arguments as `Function.outline` takes them."""
    return given | {
        name: each.item() if each.ndim == 0 and is_option(name, each) else placeholder_of(each)
        for name, each in given.items()
        if isinstance(each, Tensor)
    }


def _uploaded(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to the GPU through pinned memory, since any other copy would wait."""
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"{name} is on the host, where a CUDA graph cannot read it; "
            f"pass a tensor on {device} instead"
        )
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def for_gpu(name: str, value: Any, device: torch.device) -> Any:
    """An argument as a call on a stream takes it: arrays on the GPU, and options as numbers."""
    is_divisor = name in ("fg_num", "normalizer")  # which may be either
    is_array = not is_option(name, value)
    if isinstance(value, Tensor):
        value = value.detach()
        if is_array and value.is_cuda:
            return value.to(device)
        if is_array and value.ndim and not is_divisor:
            return _uploaded(name, value, device)
        if value.ndim == 0 or is_divisor and value.numel() == 1:  # the planner refuses the rest
            value = value.item()
    if value is None or is_divisor or not is_array:
        return value
    dtype = torch.int64 if isinstance(value, int) else torch.float64
    return torch.full((), value, dtype=dtype, device=device)  # by a kernel, not by a copy


def require_cpu_or_cuda(name: str, x: Tensor) -> None:
    if not (x.is_cpu or x.is_cuda):
        raise NotImplementedError(f"{name} is on {x.device}; expected the CPU or a CUDA GPU")
