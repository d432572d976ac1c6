"""The softmax cross entropy of a linear layer, computed a chunk of rows at a time."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from cyloss._gradient_methods import with_methods
from cyloss._linear_call import Arguments, Layer, LinearCall, checked_call
from cyloss._linear_gradients import Gradients
from cyloss._losses import softmax_cross_entropy

if TYPE_CHECKING:
    from collections.abc import Collection

    from cyloss._types import Array, LayerGradients, Loss, P, Reduction

# A chunk's logits and rows of `hidden` together take the memory of this many float32 logits.
CHUNK_LOGITS = 19_000_000
# Every chunk reads all of `weight`, so BLAS needs some hundreds of rows in each to run at speed.
LEAST_CHUNK_ROWS = 256
# More gain nothing, and BLAS would take tens of megabytes to pack them.
MOST_CHUNK_ROWS = 2**13
# Labels and weights are looked through this many at a time.
SPAN_ROWS = 2**16


def _flat(array: np.ndarray) -> Any:
    """Takes flat indices, without a copy. `flat` alone fails beyond 32 axes."""
    return array.reshape(-1) if array.flags.c_contiguous else array.squeeze().flat


def _rows_at(array: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, Any]:
    """A view of a `(..., width)` array, and the index in it of some rising rows."""
    leading = [length for length in array.shape[:-1] if length != 1]
    if len(leading) < 2 or array.flags.c_contiguous:
        is_run = rows[-1] - rows[0] == len(rows) - 1
        index = slice(rows[0], rows[-1] + 1) if is_run else rows
        return array.reshape(math.prod(leading), array.shape[-1]), index
    return array.reshape(*leading, array.shape[-1]), np.unravel_index(rows, leading)


def _most_rows(call: LinearCall) -> int:
    hidden, (classes, width) = call.layer.hidden, call.layer.weight.shape
    unconverted = 0 if hidden.dtype == call.working else width * hidden.itemsize
    row_bytes = max((classes + width) * call.working.itemsize + unconverted, 1)
    weight_bytes = classes * width * call.working.itemsize
    least = min(LEAST_CHUNK_ROWS, weight_bytes // row_bytes)
    return min(max(4 * CHUNK_LOGITS // row_bytes, least, 1), MOST_CHUNK_ROWS)


def _counts(call: LinearCall, span: dict[str, np.ndarray]) -> np.ndarray:
    """Which of these samples can cost anything. Any label that is no class has proved harmless."""
    options, classes = call.options, len(call.layer.weight)
    labels = span["labels"].astype(np.intp)
    counts = (labels == span["labels"]) & (labels >= 0) & (labels < classes)
    counts &= bool(options["normalizer"] != 0)
    if options["ignore_index"] is not None and 0 <= options["ignore_index"] < classes:
        counts &= labels != int(options["ignore_index"])
    if "sample_weight" in span:
        counts &= span["sample_weight"] != 0
    if options["class_weight"] is not None and call.plan.only_label_counts:
        counts[counts] = options["class_weight"][labels[counts]] != 0
    return counts


def _run_chunk(
    call: LinearCall,
    rows: np.ndarray,
    keywords: dict[str, Any],
    logits: np.ndarray,
    gradients: Gradients | None,
) -> Any:
    """The loss of some rows, whose labels and weights are in `keywords`."""
    _, weight, bias = call.layer
    all_hidden, index = _rows_at(call.layer.hidden, rows)
    hidden = all_hidden[index].astype(call.working, copy=isinstance(index, slice))  # it is written
    np.matmul(hidden, weight.T, out=logits)
    if bias is not None:
        logits += bias

    labels, upstream = keywords.pop("labels"), keywords.pop("grad_output", None)
    if gradients is None:
        return softmax_cross_entropy(logits, labels, **keywords, **call.options)
    if upstream is not None:
        hidden[upstream == 0] = 0  # or a NaN there would reach d_weight
        keywords["grad_output"] = upstream if call.options["reduction"] == "none" else upstream[0]
    value, d_logits = softmax_cross_entropy.value_and_grad(
        logits, labels, out=logits, **keywords, **call.options
    )
    gradients.add_to_layer(d_logits, hidden)
    if gradients.hidden is not None:
        d_hidden, index = _rows_at(gradients.hidden, rows)
        d_hidden[index] = np.matmul(d_logits, weight, out=hidden)
    return value


def _equal_parts(rows: np.ndarray, most: int) -> list[np.ndarray]:
    parts = math.ceil(len(rows) / most)
    return [rows[len(rows) * i // parts : len(rows) * (i + 1) // parts] for i in range(parts)]


def _zero_rows(rows: np.ndarray, losses: np.ndarray | None, gradients: Gradients | None) -> None:
    if losses is not None:
        _flat(losses)[rows] = 0
    if gradients is not None and gradients.hidden is not None:
        d_hidden, index = _rows_at(gradients.hidden, rows)
        d_hidden[index] = 0


def _accumulate(call: LinearCall, losses: np.ndarray | None, gradients: Gradients | None) -> float:
    """Fills whichever of `losses` and `gradients` is given, and returns the reduced loss."""
    hidden, weight, bias = call.layer
    # BLAS takes either order, but no other strides.
    weight = np.asarray(weight, call.working, "F" if weight.flags.f_contiguous else "C")
    bias = None if bias is None else np.asarray(bias, call.working)
    call = call._replace(layer=Layer(hidden, weight, bias))
    count, most = call.per_sample["labels"].size, _most_rows(call)
    logits, total = np.empty((min(most, count), len(weight)), call.working), 0.0
    for start in range(0, count, SPAN_ROWS):
        span = {name: _flat(x)[start : start + SPAN_ROWS] for name, x in call.per_sample.items()}
        counts = _counts(call, span)
        (counted,) = counts.nonzero()
        if len(counted) < len(counts):
            _zero_rows(start + np.flatnonzero(~counts), losses, gradients)
        for part in _equal_parts(counted, most):
            keywords = {name: array[part] for name, array in span.items()}
            value = _run_chunk(call, start + part, keywords, logits[: len(part)], gradients)
            if call.options["reduction"] != "none":
                total += value
            elif losses is not None:
                _flat(losses)[start + part] = value
    return total


def _run(arguments: Arguments, value: bool, gradient: bool, hessian: bool) -> Any:
    call = checked_call(arguments, value, gradient)
    losses = call.plan.values.array if call.plan.values else None
    gradients = Gradients(call, arguments.wrt, arguments.out) if gradient else None
    with np.errstate(all="ignore"):  # NaN and overflow are results, as in every other loss
        total = _accumulate(call, losses, gradients)
        if gradients is None:
            return call.plan.deliver(total)
        return (call.plan.deliver(total), gradients.delivered()) if value else gradients.delivered()


def _linear_loss(describe: Callable[P, Arguments]) -> Loss[P, LayerGradients]:
    return with_methods(describe, [_run])


@_linear_loss
def linear_cross_entropy(
    hidden: Array,
    weight: Array,
    labels: Array,
    /,
    bias: Array | None = None,
    *,
    ignore_index: int | None = -100,
    class_weight: Array | None = None,
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    wrt: Collection[str] = ("hidden", "weight", "bias"),
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Arguments:
    """`softmax_cross_entropy(hidden @ weight.T + bias, labels)`, without holding all the logits.

    `hidden` is `(..., width)`, `weight` is `(classes, width)`, `bias` is `(classes,)`, and
    `labels` has one class for each row of `hidden`. Rows that do not count are skipped. The
    gradient, and its `out`, is the tuple `(d_hidden, d_weight, d_bias or None)`. The gradient
    methods compute only those that `wrt` names, and give None for the others. CPU only.
    `label_smoothing`, `temperature`, `softcap` and `z_loss` are those of `softmax_cross_entropy`.

    >>> import cyloss
    >>> loss, (d_hidden, d_weight, d_bias) = cyloss.linear_cross_entropy.value_and_grad(
    ...     [[2.0]], [[1.0], [3.0]], [1], [4.0, 0.0]
    ... )
    >>> round(loss, 6), d_hidden.tolist(), d_weight.tolist(), d_bias.tolist()
    (0.693147, [[-1.0]], [[1.0], [-1.0]], [0.5, -0.5])
    """
    options = {
        "class_weight": class_weight,
        "label_smoothing": label_smoothing,
        "temperature": temperature,
        "softcap": softcap,
        "z_loss": z_loss,
        "reduction": reduction,
        "normalizer": normalizer,
        "ignore_index": ignore_index,
    }
    layer = hidden, weight, bias
    return Arguments(layer, labels, sample_weight, grad_output, options, wrt, out, device, stream)
