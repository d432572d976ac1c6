"""Checks the arguments of `linear_cross_entropy`, and finds the divisor that its chunks share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cyloss import _cpu
from cyloss._plan import OPERATIONS, Plan, class_axis_loss
from cyloss._view import View, host_array, single_number, view_of_input


class Arguments(NamedTuple):
    """As they were given."""

    layer: tuple[Any, Any, Any]
    labels: Any
    sample_weight: Any
    grad_output: Any
    options: dict[str, Any]
    wrt: Any
    out: Any
    device: Any
    stream: Any
    on_gpu: bool = False


class Layer(NamedTuple):
    hidden: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None


class LinearCall(NamedTuple):
    layer: Layer
    working: np.dtype[Any]
    per_sample: dict[str, np.ndarray]
    """The labels, and any `sample_weight` and `grad_output`."""
    options: dict[str, Any]
    """The keywords of `softmax_cross_entropy` that all chunks share."""
    plan: Plan
    """Of the same loss on logits that are never read. It holds the array of losses, if any."""

    def inputs(self) -> list[View]:
        """`hidden` comes first."""
        arrays = *self.layer, self.options["class_weight"], *self.per_sample.values()
        return [view_of_input("input", array) for array in arrays if array is not None]


def result_dtype(array: np.ndarray) -> np.dtype[Any]:
    return np.dtype(np.float64) if array.dtype.kind in "biu" else array.dtype


def working_dtype(arrays: Iterable[np.ndarray | None]) -> np.dtype[Any]:
    is_double = any(result_dtype(array).itemsize == 8 for array in arrays if array is not None)
    return np.dtype(np.float64 if is_double else np.float32)


def checked_call(given: Arguments, value: bool, gradient: bool) -> LinearCall:
    device, options = given.device, given.options
    if not (device is None or (isinstance(device, str) and device == "cpu")):
        error = ValueError if isinstance(device, str) else TypeError
        raise error(f"device is {device!r}; expected 'cpu' or None: this loss has no GPU kernel")
    if given.stream is not None:
        raise TypeError(f"stream is {given.stream!r}; expected None: this loss has no GPU kernel")
    layer = checked_layer(*given.layer)
    samples, classes = layer.hidden.shape[:-1], len(layer.weight)
    working = working_dtype(layer)

    per_sample = {"labels": _per_sample("labels", given.labels, layer.hidden)}
    if given.sample_weight is not None:
        per_sample["sample_weight"] = _per_sample(
            "sample_weight", given.sample_weight, layer.hidden, may_repeat=True
        )
    if options["class_weight"] is not None:
        options["class_weight"] = _host_array("class_weight", options["class_weight"])
    upstream = None if given.grad_output is None else _host_array("grad_output", given.grad_output)
    plan = _plan_loss(
        "softmax_cross_entropy",
        _any_logits(samples, 2, working),  # with one class, labels could pass for dense targets
        per_sample["labels"],
        **{**options, "class_weight": None},
        grad_output=upstream,
        out=None if gradient else given.out,
    )
    plan.request(value, False, False)
    if upstream is not None:
        lined_up = upstream.reshape(plan.grad_output.shape) if plan.grad_output else upstream
        per_sample["grad_output"] = np.broadcast_to(lined_up, (*samples, 1))
    logits = _any_logits(samples, classes, working)
    options["normalizer"] = _checked_divisor(logits, per_sample, options)
    call = LinearCall(layer, working, per_sample, options, plan)
    plan.other_inputs = call.inputs()
    plan.bind_outputs(np.empty)
    return call


def _any_logits(samples: tuple[int, ...], classes: int, dtype: np.dtype[Any]) -> np.ndarray:
    shape = (*samples, classes)
    return np.ndarray(shape, dtype, bytes(8), strides=(0,) * len(shape))


def _plan_loss(
    name: str,
    logits: np.ndarray,
    labels: np.ndarray,
    *,
    ignore_index: Any,
    class_weight: Any,
    reduction: Any,
    normalizer: Any,
    sample_weight: Any = None,
    grad_output: Any = None,
    out: Any = None,
    **options: Any,
) -> Plan:
    numbers = tuple(options[key] for key in OPERATIONS[name]["defaults"] if key in options)
    return class_axis_loss(
        name, logits, labels, -1, ignore_index, class_weight,
        reduction, sample_weight, normalizer, grad_output, out, None, None, numbers,
    )  # fmt: skip


def _checked_divisor(
    logits: np.ndarray, per_sample: dict[str, np.ndarray], options: dict[str, Any]
) -> Any:
    """The chunks' `normalizer`. A loss that reads no rows checks the labels and weights."""
    labels = per_sample["labels"]
    # With one class, a column of labels would pass for dense targets.
    labels = labels.reshape(logits.shape[:-1]) if labels.shape == logits.shape else labels
    plan = _plan_loss(
        "nll_loss",
        logits,
        labels,
        reduction="mean" if options["reduction"] == "mean" else "sum",
        sample_weight=per_sample.get("sample_weight"),
        **{name: options[name] for name in ("ignore_index", "class_weight", "normalizer")},
    )
    try:
        if plan.weight_sum:
            return _cpu._mean_divisor(plan)
        _cpu._execute(plan, True)
    except ValueError as error:  # its hint about soft targets does not hold here
        raise ValueError(str(error).partition(". Soft targets")[0]) from None
    return single_number("normalizer", options["normalizer"])


def _host_array(name: str, source: object) -> np.ndarray:
    return host_array(name, source, ", or compute the logits there and use softmax_cross_entropy")


def checked_layer(hidden: object, weight: object, bias: object) -> Layer:
    layer = Layer(
        _host_array("hidden", hidden),
        _host_array("weight", weight),
        None if bias is None else _host_array("bias", bias),
    )
    for name, array in zip(Layer._fields, layer):
        if array is not None and array.itemsize > 8:
            raise TypeError(
                f"{name} has dtype {array.dtype} (longdouble); "
                "expected float16, bfloat16, float32 or float64"
            )
    if layer.hidden.ndim == 0:
        raise ValueError("hidden has shape (); expected (..., width)")
    shape, width = layer.weight.shape, layer.hidden.shape[-1]
    if shape[1:] != (width,):
        hint = ". Is it transposed?" if len(shape) == 2 and shape[0] == width else ""
        raise ValueError(
            f"weight has shape {shape}, but hidden has shape {layer.hidden.shape}; "
            f"expected (classes, {width}){hint}"
        )
    if layer.bias is not None and layer.bias.shape != shape[:1]:
        raise ValueError(
            f"bias has shape {layer.bias.shape}; expected one for each class: shape {shape[:1]}"
        )
    return layer


def _per_sample(
    name: str, source: object, hidden: np.ndarray, may_repeat: bool = False
) -> np.ndarray:
    array, samples = _host_array(name, source), hidden.shape[:-1]
    shape = samples if array.ndim == len(samples) else (*samples, 1)
    if array.shape == shape:
        return array
    fits = (own in (1, full) for own, full in zip(array.shape, shape))
    if not (may_repeat and array.ndim == len(shape) and all(fits)):
        raise ValueError(
            f"{name} has shape {array.shape}, but hidden has shape {hidden.shape}; "
            f"expected one for each row: shape {samples}"
        )
    return np.broadcast_to(array, shape)
