"""Checks the arguments of `linear_cross_entropy`, and finds the divisor that its chunks share."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cyloss import _cpu, _plan
from cyloss._losses import softmax_cross_entropy
from cyloss._view import checked_out, host_array, share_memory, view_of_input

if TYPE_CHECKING:
    from cyloss._view import View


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
    out: Any

    def inputs(self) -> list[View]:
        """`hidden` comes first."""
        arrays = *self.layer, self.options["class_weight"], *self.per_sample.values()
        return [view_of_input("input", array) for array in arrays if array is not None]


def result_dtype(array: np.ndarray) -> np.dtype[Any]:
    return np.dtype(np.float64) if array.dtype.kind in "biu" else array.dtype


def checked_call(
    given_layer: tuple[Any, Any, Any],
    labels: Any,
    sample_weight: Any,
    grad_output: Any,
    options: dict[str, Any],
    out: Any,
    device: Any,
) -> LinearCall:
    if not (device is None or (isinstance(device, str) and device == "cpu")):
        error = ValueError if isinstance(device, str) else TypeError
        raise error(f"device is {device!r}; expected 'cpu' or None: this loss has no GPU kernel")
    layer = _checked_layer(*given_layer)
    samples, classes = layer.hidden.shape[:-1], len(layer.weight)
    is_double = any(result_dtype(array).itemsize == 8 for array in layer if array is not None)
    working = np.dtype(np.float64 if is_double else np.float32)

    labels = _per_sample("labels", labels, layer.hidden)
    per_sample = {"labels": labels}
    if sample_weight is not None:
        per_sample["sample_weight"] = _per_sample("sample_weight", sample_weight, layer.hidden)
    if options["class_weight"] is not None:
        options["class_weight"] = _host_array("class_weight", options["class_weight"])
    # An empty batch has its options checked like any other.
    softmax_cross_entropy(np.empty((0, classes), working), np.empty(0, int), **options)
    if grad_output is not None:
        upstream = _upstream(grad_output, labels.shape, samples, options["reduction"])
        per_sample["grad_output"] = upstream
    any_logits = np.broadcast_to(working.type(0), (*samples, classes))
    options["normalizer"] = _checked_divisor(any_logits, per_sample, options)
    return LinearCall(layer, working, per_sample, options, out)


def loss_out(call: LinearCall) -> View | None:
    if call.out is None:
        return None
    if call.options["reduction"] != "none":
        raise ValueError("out was given, but a reduced loss is a float; use reduction='none'")
    hidden = view_of_input("hidden", call.layer.hidden)
    return checked_out("out", call.out, hidden, call.per_sample["labels"].shape, call.working)


def gradient_outs(call: LinearCall) -> list[View | None]:
    outs = (None, None, None) if call.out is None else call.out
    if not isinstance(outs, tuple) or len(outs) != 3:
        held = f"has {len(outs)} items" if isinstance(outs, tuple) else "is no tuple"
        raise TypeError(f"out {held}; expected (d_hidden, d_weight, d_bias), each an array or None")
    views: list[View | None] = [None] * 3
    for index, (out, name, array) in enumerate(zip(outs, Layer._fields, call.layer)):
        if out is not None:
            if array is None:
                raise ValueError(f"out[{index}] was given, but there is no bias; expected None")
            views[index] = checked_out(
                f"out[{index}]", out, view_of_input(name, array), array.shape, result_dtype(array)
            )
    if any(share_memory(*pair) for pair in itertools.combinations(filter(None, views), 2)):
        raise ValueError("the arrays in out overlap; expected separate ones")
    return views


def _checked_divisor(
    logits: np.ndarray, per_sample: dict[str, np.ndarray], options: dict[str, Any]
) -> Any:
    """The chunks' `normalizer`. A loss that reads no rows checks the labels and weights."""
    labels = per_sample["labels"]
    # With one class, a column of labels would pass for dense targets.
    labels = labels.reshape(logits.shape[:-1]) if labels.shape == logits.shape else labels
    is_mean = options["reduction"] == "mean"
    plan = _plan.class_axis_loss(
        "nll_loss",
        logits,
        labels,
        axis=-1,
        reduction="mean" if is_mean else "sum",
        sample_weight=per_sample.get("sample_weight"),
        **{name: options[name] for name in ("ignore_index", "class_weight", "normalizer")},
        **dict.fromkeys(["grad_output", "out", "device"]),
    )
    try:
        _cpu._execute_loss(plan, True, False, False)
    except ValueError as error:  # its hint about soft targets does not hold here
        raise ValueError(str(error).partition(". Soft targets")[0]) from None
    return _cpu._mean_divisor(plan) if plan.divides_by_weights else options["normalizer"]


def _host_array(name: str, source: object) -> np.ndarray:
    return host_array(name, source, ", or compute the logits there and use softmax_cross_entropy")


def _checked_layer(hidden: object, weight: object, bias: object) -> Layer:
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


def _per_sample(name: str, source: object, hidden: np.ndarray) -> np.ndarray:
    array, samples = _host_array(name, source), hidden.shape[:-1]
    if array.shape not in (samples, (*samples, 1)):
        raise ValueError(
            f"{name} has shape {array.shape}, but hidden has shape {hidden.shape}; "
            f"expected one for each row: shape {samples}"
        )
    return array


def _upstream(
    source: object, loss_shape: tuple[int, ...], samples: tuple[int, ...], reduction: str
) -> np.ndarray:
    array = _host_array("grad_output", source)
    if array.ndim and reduction != "none":
        raise ValueError(
            f"grad_output has shape {array.shape}; expected a scalar, unless reduction='none'"
        )
    for shape in (samples if array.shape == samples else loss_shape, samples, (*samples, 1)):
        pairs = zip(array.shape[::-1], shape[::-1])
        if array.ndim <= len(shape) and all(own in (1, full) for own, full in pairs):
            return np.broadcast_to(array, shape)
    raise ValueError(
        f"grad_output has shape {array.shape}; expected one that broadcasts to the loss's shape, "
        f"{loss_shape}"
    )
