"""Calls a function of cyloss on tensors, where they lie."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyloss._derived import Parameters
from cyloss._dlpack import RAW_BFLOAT16
from cyloss._view import host_array
from cyloss.cuda._streams import LendingStream

NUMBER_TYPES = int, float
_LABELS = "ignore_index", "background"  # numbers whose being whole matters


def tensor_of_number(name: str, value: float) -> Tensor:
    """Under `torch.compile`, a product follows a number that changes from call to call.

    `torch.scalar_tensor` would go stale, and `torch.as_tensor` compile again for each value.
    """
    dtype = torch.int64 if name in _LABELS and isinstance(value, int) else torch.float64
    return torch.ones((), dtype=dtype, device="cpu") * value


def _holds_only_numbers(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_holds_only_numbers, value))
    return isinstance(value, NUMBER_TYPES)


def tensor_of_array(name: str, value: Any) -> Tensor:
    """Copies a list or another library's array, which could change before the backward pass."""
    if torch.compiler.is_dynamo_compiling() and _holds_only_numbers(value):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    if torch.compiler.is_dynamo_compiling() and type(value) is np.ndarray:
        return torch.from_numpy(value.copy())
    array = host_array(name, value, ", or pass a tensor")
    is_known = array.dtype.kind in "biuf" and array.itemsize <= 8  # not bfloat16 or long double
    return torch.from_numpy(array.copy() if is_known else array.astype(np.float64))


def working_dtype(*tensors: Tensor) -> torch.dtype:
    is_single = all(each.is_floating_point() and each.itemsize <= 4 for each in tensors)
    return torch.float32 if is_single else torch.float64


def empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=x.dtype if x.is_floating_point() else torch.float64)


def _on_host(tensor: Tensor) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view(RAW_BFLOAT16)
    return tensor.numpy(force=True)


def _from_host(result: Any, x: Tensor) -> Tensor:
    if type(result) is float:
        return torch.scalar_tensor(result, dtype=working_dtype(x), device=x.device)
    return torch.from_numpy(np.asarray(result))


def _run_on_cpu(
    parameters: Parameters, function: Any, given: dict[str, Any], x: Tensor, like_x: bool
) -> Any:
    arguments = dict(given)
    for name, value in given.items():
        if isinstance(value, Tensor):
            is_number = value.ndim == 0 and name not in parameters.required
            arguments[name] = value.item() if is_number else _on_host(value)
    # Where it can, NumPy allocates: it asks for huge pages, which are several times as quick.
    if like_x and (x.dtype is torch.bfloat16 or not x.is_contiguous()):
        out = empty_like(x)
        arguments["out"] = _on_host(out)
        parameters.call(function, arguments)
        return out
    result = parameters.call(function, arguments)
    if isinstance(result, tuple):
        return [_from_host(each, x) for each in result]
    return _from_host(result, x)


def _empty_on(device: torch.device, shape: tuple[int, ...], dtype: Any) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device=device)


def _for_gpu(parameters: Parameters, name: str, value: Any, device: torch.device) -> Any:
    is_array = name in parameters.arrays or name == "grad_output"
    if (
        name in ("fg_num", "normalizer")
        or (name == "alpha" and np.ndim(value) == 0)
        or not is_array
    ):
        return value.item() if isinstance(value, Tensor) else value
    if value is None:
        return None
    tensor = value.detach() if isinstance(value, Tensor) else tensor_of_number(name, value)
    return tensor.to(device)


def _run_on_gpu(
    parameters: Parameters, function: Any, given: dict[str, Any], x: Tensor, like_x: bool
) -> Any:
    arguments = {name: _for_gpu(parameters, name, each, x.device) for name, each in given.items()}
    handle = torch.cuda.current_stream(x.device).cuda_stream
    arguments["stream"] = LendingStream(handle, functools.partial(_empty_on, x.device))
    arguments["device"] = str(x.device)
    if like_x:
        arguments["out"] = empty_like(x)
    result = parameters.call(function, arguments)
    if isinstance(result, tuple):
        return list(result)
    return result if like_x else result.to(working_dtype(x))


def run(parameters: Parameters, function: Any, given: dict[str, Any], like_x: bool) -> Any:
    """A tensor, or a list of them. `like_x` says that it is one, in the prediction's shape."""
    x = given[parameters.required[0]]
    if x.is_cpu:
        return _run_on_cpu(parameters, function, given, x, like_x)
    if x.is_cuda:
        return _run_on_gpu(parameters, function, given, x, like_x)
    raise ValueError(f"{parameters.required[0]} is on {x.device}; expected the CPU or a CUDA GPU")
