"""Runs a linear function on tensors, through the chunk loop of `_linear`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cyloss._interface import Arguments
from cyloss._linear.call import NLL_LOSS, UPSTREAMS, Layer, LinearCall
from cyloss._linear.chunks import ChunkLoop
from cyloss._linear.functions import LinearFunction
from cyloss._linear.rows import flat, run_rows_that_count
from cyloss.torch._eager import host_arguments, mean_divisor
from cyloss.torch._libraries import CpuTensors, GpuTensors
from cyloss.torch._tensors import (
    empty_on,
    empty_on_cpu,
    for_gpu,
    require_cpu_or_cuda,
    without_data,
    working_dtype,
)

# In float16, the logits' gradient is scaled to about this size. Much less, and small probabilities
# would underflow; much more, and its product with `weight` could overflow.
FLOAT16_GRADIENT_SIZE = 64


class LayerResults(NamedTuple):
    values: Sequence[Tensor]  # the loss, or the three scores
    gradients: Sequence[Tensor]  # those that were wanted; `scaled` completes them
    factor: Tensor  # the gradients must still be multiplied by this 0-d float64


def layer_dtype(given: Arguments) -> torch.dtype:
    """The precision of the layer's values, and of the sums of its gradients."""
    layer = map(given.get, Layer._fields)
    return working_dtype(*(each for each in layer if isinstance(each, Tensor)))


def product_dtype(given: Arguments) -> torch.dtype:
    """The dtype of the matrix products. Only a GPU multiplies in 16 bits."""
    hidden, weight, working = given["hidden"], given["weight"], layer_dtype(given)
    is_own = hidden.is_cuda and working is torch.float32 and hidden.dtype == weight.dtype
    return hidden.dtype if is_own else working


def scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies a gradient in place, and converts it. A factor of 0 gives 0, even beside NaN."""
    if gradient.is_cuda:
        # With an axis, the factor is not first rounded to a 16-bit gradient's dtype.
        gradient.mul_(factor.to(working_dtype(gradient)).reshape(1)).masked_fill_(factor == 0, 0)
    elif factor == 0:
        gradient.zero_()
    elif factor != 1:
        gradient.mul_(factor.item())
    return gradient.to(dtype)


def _layer_of(given: Arguments) -> Layer:
    hidden = given["hidden"]
    require_cpu_or_cuda("hidden", hidden)
    layer = Layer._make(map(given.get, Layer._fields))
    for name, each in zip(Layer._fields, layer):
        if isinstance(each, Tensor) and each.device != hidden.device:
            raise ValueError(
                f"{name} is on {each.device}, but hidden is on {hidden.device}; "
                "expected the whole layer on one device"
            )
    return Layer._make(each.detach() if isinstance(each, Tensor) else each for each in layer)


def _empty_gradient(like: Tensor, dtype: torch.dtype) -> Tensor:
    if like.is_cpu and like.is_contiguous() and dtype is not torch.bfloat16:
        return empty_on_cpu(tuple(like.shape), dtype)
    return torch.empty_like(like, dtype=dtype)


def _run_on_cpu(
    call: LinearCall, method: str, dtype: torch.dtype, gradients: Layer
) -> Sequence[Tensor]:
    dtypes = [] if method == "grad" else call.value_dtypes()
    values = [np.empty(call.outline.values_shape, each) for each in dtypes]
    library = CpuTensors(dtype, call.layer.hidden.device)
    loop = ChunkLoop(call.with_shared_divisor(), method, library, [*map(flat, values)], gradients)
    total = np.array(run_rows_that_count(loop), call.outline.working_dtype)
    return [torch.from_numpy(each) for each in values or [total]]


def _with_gpu_arguments(call: LinearCall, on_gpu: Arguments) -> LinearCall:
    """Replaces the placeholders of a checked call by tensors, with flat ones for `per_sample`."""
    shape, per_sample = (*call.layer.hidden.shape[:-1], 1), {}
    for name in call.per_sample:
        each = on_gpu[name]
        if name in UPSTREAMS:
            each = each.reshape(call.outline.lined_up.get(name, ()))
        elif each.ndim < len(shape):
            each = each[..., None]
        per_sample[name] = each.expand(shape).reshape(-1)
    options = {name: on_gpu.get(name, default) for name, default in call.options.items()}
    return call._replace(per_sample=per_sample, options=options)


def _row_weights(call: LinearCall) -> Tensor:
    """Each row's `sample_weight` in float64, or 0 if its label is ignored."""
    labels, ignore_index = call.per_sample["labels"], call.options["ignore_index"]
    weights = torch.ones_like(labels, dtype=torch.float64) * call.per_sample.get("sample_weight", 1)
    return weights if ignore_index is None else weights * (labels.long() != ignore_index)


def _mean_divisor(call: LinearCall) -> Any:
    """Sums a mean's divisor, on the layer's device. On the CPU, that checks labels and weights."""
    if call.layer.hidden.is_cpu:
        return call.mean_divisor()
    unread = empty_on(call.layer.hidden.device, (), call.outline.working_dtype)
    given = {name: call.per_sample.get(name) for name in ("labels", "sample_weight")}
    given["log_probabilities"] = unread.expand(len(call.per_sample["labels"]), call.classes)
    given |= {name: call.options[name] for name in ("class_weight", "ignore_index")}
    return mean_divisor(NLL_LOSS, given)


def _gradient_size(call: LinearCall) -> Tensor:
    """Roughly the largest size that the gradient of a logit can have."""
    options, sizes = call.options, _row_weights(call)
    sizes *= sum(call.per_sample[name].abs() for name in UPSTREAMS if name in call.per_sample)
    size = sizes.nan_to_num(0, 0, 0).amax() / options["temperature"]
    if options.get("class_weight") is not None:
        size *= options["class_weight"].amax().double() + options["z_loss"]
    if options.get("normalizer") is not None:
        size = (size / options["normalizer"]).reshape(())
    return size


def _run_on_gpu(
    call: LinearCall, method: str, dtype: torch.dtype, gradients: Layer, factor: Tensor
) -> Sequence[Tensor]:
    """Enqueues the call. In float16, it writes the gradients' scale into `factor`.

    Ignored rows are computed too, since finding them would wait for the GPU.
    """
    device, rows = factor.device, range(len(call.per_sample["labels"]))
    if call.outline.divisor_inputs:
        call.options["normalizer"] = _mean_divisor(call)
    if dtype is torch.float16 and method and rows:
        if call.on_logits.is_loss:
            call.per_sample.setdefault("grad_output", torch.ones_like(factor).expand(len(rows)))
        factor.copy_(
            (_gradient_size(call) / FLOAT16_GRADIENT_SIZE).nan_to_num(1).clamp(1e-30, 1e30)
        )
        for name in call.per_sample.keys() & UPSTREAMS:
            call.per_sample[name] = call.per_sample[name].double() / factor
    dtypes = [] if method == "grad" else call.value_dtypes()
    values = [empty_on(device, call.outline.values_shape, each) for each in dtypes]
    library = GpuTensors(dtype, device)
    loop = ChunkLoop(call, method, library, [each.view(-1) for each in values], gradients)
    loop.run(rows, call.per_sample)
    total = loop.finish()
    return values or [empty_on(device, (), call.outline.working_dtype).zero_().add_(total)]


def _checked(function: LinearFunction, given: Arguments) -> LinearCall:
    """Checks a call. Beside the layer, its arrays are NumPy's on the CPU and tensors on a GPU."""
    layer = _layer_of(given)
    others = {name: each for name, each in given.items() if name not in Layer._fields}
    if layer.hidden.is_cpu:
        for name, each in others.items():
            if isinstance(each, Tensor) and each.dtype is torch.bfloat16:
                others[name] = each.float()
        arguments = host_arguments(function, others, as_arrays=True)
    else:
        arguments = {k: for_gpu(k, each, layer.hidden.device) for k, each in others.items()}
    call = function.checked(without_data(arguments | layer._asdict()))._replace(layer=layer)
    return call if layer.hidden.is_cpu else _with_gpu_arguments(call, arguments)


def layer_divisor(function: LinearFunction, given: Arguments) -> Any:
    return _mean_divisor(_checked(function, given))


def run_layer(
    function: LinearFunction, given: Arguments, method: str, wanted: Sequence[str]
) -> LayerResults:
    """Runs a method of a linear function, on the device that holds the layer.

    Under "value_and_grad", d_hidden has the `product_dtype`, since the backward pass multiplies it
    by the upstream gradient before rounding it.
    """
    call = _checked(function, given)
    layer, device = call.layer, call.layer.hidden.device
    dtype, sums = product_dtype(given), layer_dtype(given)
    dtypes = Layer(layer.hidden.dtype if method == "grad" else dtype, sums, sums)
    gradients = Layer._make(
        _empty_gradient(like, own) if name in wanted else None
        for name, like, own in zip(Layer._fields, layer, dtypes)
    )
    factor = torch.full((), 1, dtype=torch.float64, device=device)
    if layer.hidden.is_cpu:
        values = _run_on_cpu(call, method, dtype, gradients)
    else:
        values = _run_on_gpu(call, method, dtype, gradients, factor)
    return LayerResults(values, [getattr(gradients, name) for name in wanted], factor)
