"""Runs a linear function on tensors, through the chunk loop of `_linear`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cyloss._api.function import gpu_backend
from cyloss._api.signature import Arguments
from cyloss._linear.call import NLL_LOSS, UPSTREAMS, Layer, LinearCall
from cyloss._linear.chunks import ChunkLoop
from cyloss._linear.functions import LinearFunction
from cyloss._linear.rows import flat, run_rows_that_count
from cyloss._plan.plan import WideNormalizer
from cyloss._plan.view import read_tensor
from cyloss.torch._chunk_sizes import (
    gpu_chunk_rows,
    layer_dtype,
    needs_no_sum,
    product_dtype,
    row_count,
)
from cyloss.torch._eager import current_stream, host_arguments, mean_divisor
from cyloss.torch._libraries import CpuTensors, GpuTensors
from cyloss.torch._tensors import (
    empty_on,
    for_gpu,
    in_huge_pages,
    require_cpu_or_cuda,
    torch_dtype,
    without_data,
    working_dtype,
)

KEPT = "kept_logits"  # a private argument: those of all rows, padded, from the forward pass
# In float16, the logits' gradient is scaled to about this size. Much less, and small probabilities
# would underflow; much more, and its product with `weight` could overflow.
FLOAT16_GRADIENT_SIZE = 64
CACHED_ELEMENTS = 2**17  # so many stay in the CPU's cache between two operations


class LayerResults(NamedTuple):
    values: Sequence[Tensor]  # the loss, or the three scores
    gradients: Sequence[Tensor]  # those that were wanted; `scaled` completes them
    factor: Tensor | None  # the gradients must still be multiplied by this 0-d float64


def scaled(gradient: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiplies a dense gradient and converts it, in one pass. It may overwrite the gradient.

    A factor of 0 gives 0, even beside NaN.
    """
    if factor is None or not gradient.numel():
        return gradient.to(dtype)
    out = gradient if gradient.dtype == dtype else empty_gradient(gradient, dtype)
    if not gradient.is_cpu:
        return _scaled_on_gpu(gradient, factor, out)
    number, step = factor.item(), CACHED_ELEMENTS * len(gradient) // gradient.numel() + 1
    if number == 0:
        return out.zero_()
    if out is gradient:
        return gradient if number == 1 else gradient.mul_(number)
    for block, target in zip(gradient.split(step), out.split(step)):
        target.copy_(block.mul_(number))
    return out


def _scaled_on_gpu(gradient: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    target = out if working_dtype(out) is working_dtype(gradient) else gradient
    views = (read_tensor("gradient", each) for each in (gradient, target, factor))
    gpu_backend().scale(*views, current_stream(out))
    return out if target is out else out.copy_(gradient)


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


def empty_gradient(like: Tensor, dtype: torch.dtype) -> Tensor:
    return in_huge_pages(torch.empty_like(like, dtype=dtype))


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
    stored_sums = {name: on_gpu[name].view(each.shape) for name, each in call.stored_sums.items()}
    return call._replace(per_sample=per_sample, options=options, stored_sums=stored_sums)


def _mean_divisor(call: LinearCall) -> Any:
    """Sums a mean's divisor, on the layer's device. On the CPU, that checks labels and weights."""
    if call.layer.hidden.is_cpu:
        return call.mean_divisor()
    unread = empty_on(call.layer.hidden.device, (), call.outline.working_dtype)
    given = {name: call.per_sample.get(name) for name in ("labels", "sample_weight")}
    given["log_probabilities"] = unread.expand(len(call.per_sample["labels"]), call.classes)
    given |= {name: call.options[name] for name in ("class_weight", "ignore_index")}
    return mean_divisor(NLL_LOSS, given)


def _flat_doubles(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.double().reshape(-1)
    return torch.from_numpy(np.array(array, np.float64).reshape(-1))


def _gradient_size(call: LinearCall) -> Tensor:
    """Roughly the largest size that the gradient of a logit can have."""
    options, rows = call.options, {k: _flat_doubles(each) for k, each in call.per_sample.items()}
    sizes: Any = sum(rows[name].abs() for name in UPSTREAMS if name in rows)
    if options["ignore_index"] is not None:
        sizes = sizes * (rows["labels"] != options["ignore_index"])
    normalizer = options.get("normalizer")
    if not isinstance(normalizer, WideNormalizer):  # which a mean's extreme weights cancel
        sizes = sizes * rows.get("sample_weight", 1) / (1 if normalizer is None else normalizer)
        if options.get("class_weight") is not None:
            weights = _flat_doubles(options["class_weight"])
            of_labels = weights[rows["labels"].nan_to_num().clamp(0, len(weights) - 1).long()]
            sizes *= of_labels + options["label_smoothing"] * weights.mean() + options["z_loss"]
    return sizes.nan_to_num(0, 0, 0).amax() / options["temperature"]


def _scale_for_float16(call: LinearCall) -> Tensor:
    """Scales the upstream gradients of a call, and returns the factor that undoes that."""
    per_sample, is_on_host = call.per_sample, call.layer.hidden.is_cpu
    if call.on_logits.is_loss and "grad_output" not in per_sample:
        one = 1.0 if is_on_host else call.layer.hidden.new_ones((), dtype=torch.float64)
        broadcast: Any = np.broadcast_to if is_on_host else torch.broadcast_to
        per_sample["grad_output"] = broadcast(one, per_sample["labels"].shape)
    factor = (_gradient_size(call) / FLOAT16_GRADIENT_SIZE).nan_to_num(1).clamp(1e-30, 1e30)
    for name in per_sample.keys() & UPSTREAMS:
        upstream = _flat_doubles(per_sample[name]) / factor
        per_sample[name] = upstream.numpy() if is_on_host else upstream
    return factor


def _run_on_cpu(
    call: LinearCall, method: str, dtype: torch.dtype, gradients: Layer
) -> Sequence[Tensor]:
    dtypes = [] if method == "grad" else call.value_dtypes()
    values = [np.empty(call.outline.values_shape, each) for each in dtypes]
    library = CpuTensors(dtype, call.layer.hidden.device)
    loop = ChunkLoop(call, method, library, [*map(flat, values)], gradients)
    total = np.array(run_rows_that_count(loop), call.outline.working_dtype)
    return [torch.from_numpy(each) for each in values or [total]]


def _run_on_gpu(
    call: LinearCall, method: str, library: GpuTensors, gradients: Layer, kept: Tensor | None
) -> Sequence[Tensor]:
    """Enqueues the call. Ignored rows are computed too, since finding them would wait."""
    dtypes = [] if method == "grad" else call.value_dtypes()
    values = [empty_on(library.device, call.outline.values_shape, each) for each in dtypes]
    logits, has_logits = None, False
    if kept is not None:
        # A backward pass overwrites the logits, so a second one must make them again. The mark is
        # on the memory, for a compiled graph or a hook may hand over another tensor, or a copy.
        marks = vars(kept.untyped_storage())
        logits = kept.data[:, : len(call.layer.weight)]  # so that autograd allows that second pass
        has_logits = bool(method) and not marks.get("holds_gradient")
        marks["holds_gradient"] = bool(method)
    flat_values = [each.view(-1) for each in values]
    loop = ChunkLoop(call, method, library, flat_values, gradients, logits, has_logits)
    loop.run(range(len(call.per_sample["labels"])), call.per_sample)
    total, working = loop.finish(), torch_dtype(call.outline.working_dtype)
    if values or method == "grad":
        return values
    if isinstance(total, Tensor):
        return [total.to(working)]
    return [torch.full((), total, dtype=working, device=library.device)]


def _checked(function: LinearFunction, given: Arguments) -> LinearCall:
    """Checks a call. Beside the layer, its arrays are NumPy's on the CPU and tensors on a GPU."""
    layer = _layer_of(given)
    others = {name: each for name, each in given.items() if name not in (*Layer._fields, KEPT)}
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


def early_dtype(given: Arguments, name: str) -> torch.dtype:
    """The dtype of a gradient that must wait for its factor."""
    if name == "hidden":
        return torch.promote_types(given[name].dtype, product_dtype(given))
    return layer_dtype(given)


def run_layer(
    function: LinearFunction, given: Arguments, method: str, wanted: Sequence[str]
) -> LayerResults:
    """Runs a method of a linear function, on the device that holds the layer."""
    call, dtype, kept = _checked(function, given), product_dtype(given), given.get(KEPT)
    layer, rows, is_one_chunk = call.layer, row_count(given), False
    if layer.hidden.is_cpu:
        call = call.with_shared_divisor()
    else:
        chunk_rows = gpu_chunk_rows(given, "weight" in wanted) if kept is None else max(rows, 1)
        is_one_chunk = rows <= chunk_rows
        # A lone chunk sums its own divisor, unless the scale for float16 needs that first.
        if call.outline.divisor_inputs and (dtype is torch.float16 or not is_one_chunk):
            call.options["normalizer"] = _mean_divisor(call)
    factor = _scale_for_float16(call) if dtype is torch.float16 and method and rows else None

    dtypes = {name: early_dtype(given, name) for name in wanted}
    if method == "grad" and "hidden" in wanted and (factor is None or dtype == layer.hidden.dtype):
        dtypes["hidden"] = layer.hidden.dtype
    if method == "grad" and "weight" in wanted and is_one_chunk and needs_no_sum(given):
        dtypes["weight"] = dtype
    gradients = {name: empty_gradient(given[name], dtypes[name]) for name in wanted}
    if given["autocast"] is dtype:  # one copy, as autocast makes, and not a block for each product
        call = call._replace(layer=layer._replace(weight=layer.weight.to(dtype)))

    targets = Layer._make(map(gradients.get, Layer._fields))
    if layer.hidden.is_cpu:
        values = _run_on_cpu(call, method, dtype, targets)
    else:
        library = GpuTensors(dtype, layer.hidden.device, chunk_rows)
        values = _run_on_gpu(call, method, library, targets, kept)
    return LayerResults(values, [*gradients.values()], factor)
