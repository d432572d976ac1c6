"""Runs a function of cyloss on tensors, on the device that holds them and without copying."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cyloss._interface import ARRAY_PARAMETERS, Arguments, Function, host_array, read_tensor

NUMBER_TYPES = int, float
_ONLY_ARRAYS = ARRAY_PARAMETERS - {"alpha"}  # an `alpha` without axes is an option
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
    """The precision in which cyloss computes on these tensors."""
    is_single = all(each.is_floating_point() and each.itemsize <= 4 for each in tensors)
    return torch.float32 if is_single else torch.float64


def empty_like(x: Tensor) -> Tensor:
    """A tensor for a result in the shape of `x`. The result for integers is float64."""
    return torch.empty_like(x, dtype=x.dtype if x.is_floating_point() else torch.float64)


def empty_on_cpu(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor in NumPy's memory, whose huge pages fill several times as quickly as PyTorch's."""
    if 0 in shape:  # for which NumPy's strides are not PyTorch's
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(shape, str(dtype).removeprefix("torch.")))


def _on_host(tensor: Tensor) -> np.ndarray:
    return read_tensor("", tensor if tensor.is_cpu else tensor.cpu())


def _from_host(result: Any, x: Tensor) -> Tensor:
    if type(result) is float:
        return torch.scalar_tensor(result, dtype=working_dtype(x), device=x.device)
    return torch.from_numpy(np.asarray(result))


def _empty_out(x: Tensor, method: str) -> Any:
    """The `out` of a method whose results have the shape of `x`."""
    return (empty_like(x), empty_like(x)) if method == "grad_and_hess" else empty_like(x)


def host_arguments(function: Function, given: Arguments) -> Arguments:
    """Replaces each tensor by a NumPy view of it, or by its number if it is a 0-d option."""
    arguments = dict(given)
    for name, value in given.items():
        if isinstance(value, Tensor):
            is_number = value.ndim == 0 and name not in function.signature.required
            arguments[name] = value.item() if is_number else _on_host(value)
    return arguments


def _run_on_cpu(
    function: Function, given: Arguments, method: str, x: Tensor, like_input: bool
) -> Any:
    arguments = host_arguments(function, given)
    # NumPy allocates where it can: it asks for huge pages, which fill several times as quickly.
    if like_input and (x.dtype is torch.bfloat16 or not x.is_contiguous()):
        out = _empty_out(x, method)
        is_pair = isinstance(out, tuple)
        arguments["out"] = tuple(map(_on_host, out)) if is_pair else _on_host(out)
        function.run(arguments, method)
        return list(out) if is_pair else out
    results = function.run(arguments, method)
    if isinstance(results, tuple):
        return [_from_host(each, x) for each in results]
    return _from_host(results, x)


@functools.cache
def _torch_dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)


def empty_on(device: torch.device, shape: tuple[int, ...], dtype: Any) -> Tensor:
    return torch.empty(shape, dtype=_torch_dtype(dtype), device=device)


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
    is_array = name in ARRAY_PARAMETERS and not (name == "alpha" and np.ndim(value) == 0)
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


class _Lender:
    """Gives a call its memory from PyTorch, on the device of `x`. See `Lender` in `_api`."""

    def __init__(self, x: Tensor, loss_dtype: Any, call_state: Any) -> None:
        self.x, self.loss_dtype, self.call_state = x, loss_dtype, call_state

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return read_tensor("result", self.x.new_empty(shape, dtype=_torch_dtype(dtype)))


def enqueue(
    function: Function, given: Arguments, method: str, out: Any, loss_dtype: torch.dtype
) -> Any:
    """Enqueues a call on the current stream of its prediction.

    A loss leaves its scales in `given["call_state"]`, where its backward pass will look for them.
    """
    x = given[function.prediction]
    device, arguments = x.device, dict(given)
    for name, value in given.items():
        is_tensor = isinstance(value, Tensor)
        if is_tensor and name in _ONLY_ARRAYS and value.device == device:
            arguments[name] = read_tensor(name, value)
        elif is_tensor or value is not None and name in ARRAY_PARAMETERS:
            value = for_gpu(name, value, device)
            arguments[name] = read_tensor(name, value) if isinstance(value, Tensor) else value
    if isinstance(out, tuple):
        arguments["out"] = tuple([read_tensor("out", each) for each in out])
    elif out is not None:
        arguments["out"] = read_tensor("out", out)
    # `torch.cuda.current_stream` would take as long as the rest of the call.
    arguments["stream"] = torch._C._cuda_getCurrentRawStream(x.get_device())
    lender = _Lender(x, loss_dtype, given.get("call_state"))
    results = function.run(arguments, method, lender)
    given["call_state"] = lender.call_state
    return results


def _run_on_gpu(
    function: Function, given: Arguments, method: str, x: Tensor, like_input: bool
) -> Any:
    out = _empty_out(x, method) if like_input else None
    results = enqueue(function, given, method, out, working_dtype(x))
    return list(results) if isinstance(results, tuple) else results


def require_cpu_or_cuda(name: str, x: Tensor) -> None:
    if not (x.is_cpu or x.is_cuda):
        raise NotImplementedError(f"{name} is on {x.device}; expected the CPU or a CUDA GPU")


def run(function: Function, given: Arguments, method: str = "", *, like_input: bool) -> Any:
    """Returns the result as a tensor, or several in a list.

    `like_input` says whether the results have the shape and dtype of the prediction.
    """
    x = given[function.prediction]
    if x.is_cpu:
        return _run_on_cpu(function, given, method, x, like_input)
    require_cpu_or_cuda(function.prediction, x)
    return _run_on_gpu(function, given, method, x, like_input)
