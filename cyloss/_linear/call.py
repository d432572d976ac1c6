"""Checks the arguments of a linear function, and finds the divisor that its chunks share."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from cyloss._api.function import FUNCTIONS, Function, Outline, placeholder
from cyloss._api.signature import SCORE_UPSTREAMS, STORED_SUMS, Arguments
from cyloss._plan.view import host_array, single_number, working_dtype

NLL_LOSS = FUNCTIONS["nll_loss"]
UPSTREAMS = "grad_output", *SCORE_UPSTREAMS
_SHARED_OPTIONS = (
    "ignore_index", "class_weight", "label_smoothing", "temperature", "softcap", "z_loss",
    "reduction", "normalizer", "block", "shards",
)  # fmt: skip


class Layer(NamedTuple):
    """The three inputs of a layer, or their gradients. They are NumPy arrays or tensors."""

    hidden: Any
    weight: Any
    bias: Any


class LinearCall(NamedTuple):
    """A call whose shapes, dtypes and options have been checked."""

    on_logits: Function  # `softmax_cross_entropy` or `label_scores`
    layer: Layer
    # The labels, and any `sample_weight` and upstream gradients, each with a value for every row.
    per_sample: Arguments
    options: Arguments  # the keywords of `on_logits` that all chunks share
    wanted: Collection[str]  # the names in `wrt`
    outline: Outline  # of `on_logits`, on the whole logits
    stored_sums: Arguments  # those arguments of `Function`'s steps, as (parts, rows, width)

    @property
    def classes(self) -> int:
        """How many classes there are, of which `weight` may hold only a block."""
        return _classes_of(self.layer, self.options)

    @property
    def is_reduced(self) -> bool:
        return bool(self.options.get("reduction", "none") != "none")

    def value_dtypes(self) -> list[Any]:
        """The dtype of each result that has a value for every row, gradients aside."""
        working = self.outline.working_dtype
        if self.on_logits.is_loss:
            return [] if self.is_reduced else [working]
        return [working, working, np.dtype(np.int64)]

    def inputs(self) -> list[np.ndarray]:
        """Every array that the call reads, with `hidden` first."""
        arrays = *self.layer, self.options.get("class_weight"), *self.per_sample.values()
        return [array for array in arrays if array is not None]

    def mean_divisor(self) -> Any:
        """Sums the weights that a mean divides by. This also checks the labels and the weights."""
        samples, labels = self.layer.hidden.shape[:-1], self.per_sample["labels"]
        shape = (*samples, self.classes)
        return NLL_LOSS.mean_divisor(
            {
                "log_probabilities": placeholder(shape, self.outline.working_dtype),
                # With one class, a column of labels would pass for dense targets.
                "labels": labels.reshape(samples) if labels.shape == shape else labels,
                "axis": -1,
                "sample_weight": self.per_sample.get("sample_weight"),
                "class_weight": self.options.get("class_weight"),
                "ignore_index": self.options["ignore_index"],
            }
        )

    def with_shared_divisor(self) -> LinearCall:
        """Checks the labels and weights, and makes a mean's divisor every chunk's `normalizer`."""
        divisor = self.mean_divisor()
        if not self.outline.divisor_inputs:  # the call is not a mean, or has its own normalizer
            divisor = single_number("normalizer", self.options.get("normalizer"))
        return self._replace(options={**self.options, "normalizer": divisor})


def _classes_of(layer: Layer, arguments: Arguments) -> int:
    return int(arguments["block"][1]) if "block" in arguments else len(layer.weight)


def checked_call(on_logits: Function, arguments: Arguments) -> LinearCall:
    """Checks all that can be checked without reading an array. `arguments` has the defaults too."""
    _require_cpu(arguments["device"], arguments["stream"])
    layer = _checked_layer(arguments["hidden"], arguments["weight"], arguments["bias"])
    samples, classes = layer.hidden.shape[:-1], _classes_of(layer, arguments)
    arrays = {"labels": _host_array("labels", arguments["labels"])}
    if arguments.get("sample_weight") is not None:
        arrays["sample_weight"] = _host_array("sample_weight", arguments["sample_weight"])
    per_sample = {name: _per_sample(name, each, layer.hidden) for name, each in arrays.items()}
    options = {name: arguments[name] for name in _SHARED_OPTIONS if name in arguments}
    if options.get("class_weight") is not None:
        options["class_weight"] = _host_array("class_weight", options["class_weight"])
    upstreams = {
        name: _host_array(name, arguments[name])
        for name in UPSTREAMS
        if arguments.get(name) is not None
    }

    working = working_dtype(array.dtype for array in layer if array is not None)
    whole = {**arrays, **options, **upstreams, "axis": -1}
    # With one class, labels could pass for dense targets, so check as if there were two.
    # `mean_divisor` checks the class weights.
    if classes < 2:
        classes, whole["class_weight"] = 2, None
    whole.pop("block", None)
    outline = on_logits.outline({**whole, "logits": placeholder((*samples, classes), working)})
    for name, upstream in upstreams.items():
        lined_up = upstream.reshape(outline.lined_up.get(name, ()))
        per_sample[name] = np.broadcast_to(lined_up, (*samples, 1))
    stored_sums = {
        name: each.reshape(len(each), -1, on_logits.sums_width)
        for name in STORED_SUMS
        if (each := arguments.get(name)) is not None
    }
    wanted = _checked_wrt(arguments["wrt"])
    return LinearCall(on_logits, layer, per_sample, options, wanted, outline, stored_sums)


def _require_cpu(device: object, stream: object) -> None:
    remedy = "on a GPU, use the function of this name in cyloss.torch"
    if not (device is None or (isinstance(device, str) and device == "cpu")):
        error = ValueError if isinstance(device, str) else TypeError
        raise error(f"device is {device!r}; expected 'cpu' or None; {remedy}")
    if stream is not None:
        raise TypeError(f"stream is {stream!r}; expected None; {remedy}")


def _checked_wrt(wrt: Any) -> Collection[str]:
    expected = "expected a tuple of some of 'hidden', 'weight' and 'bias'"
    names = [wrt] if isinstance(wrt, str) else wrt
    if not isinstance(names, (tuple, list, set, frozenset)):
        raise TypeError(f"wrt is {wrt!r}; {expected}")
    if not all(isinstance(name, str) and name in Layer._fields for name in names):
        raise ValueError(f"wrt is {wrt!r}; {expected}")
    return names


def _host_array(name: str, source: object) -> np.ndarray:
    return host_array(name, source, ", or use cyloss.torch")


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


def _per_sample(name: str, array: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """An argument with a value for each row of `hidden`. Only weights may broadcast."""
    samples = hidden.shape[:-1]
    shape = samples if array.ndim == len(samples) else (*samples, 1)
    if array.shape == shape:
        return array
    fits = (own in (1, full) for own, full in zip(array.shape, shape))
    if name == "labels" or not (array.ndim == len(shape) and all(fits)):
        raise ValueError(
            f"{name} has shape {array.shape}, but hidden has shape {hidden.shape}; "
            f"expected one for each row: shape {samples}"
        )
    return np.broadcast_to(array, shape)
