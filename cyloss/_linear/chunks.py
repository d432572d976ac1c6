"""The loop of `linear_cross_entropy`: it makes the logits of a chunk of rows, and their loss.

Only one chunk's logits exist at a time, and their gradient overwrites them. Rows that cannot cost
anything are left out of the matrix products.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cyloss._interface import Arguments, placeholder
from cyloss._linear.call import CROSS_ENTROPY, NLL_LOSS, Layer, LinearCall
from cyloss._linear.outputs import Gradients

CHUNK_BYTES = 76_000_000  # for a chunk's logits and its rows of `hidden`
# Every chunk reads all of `weight`, so BLAS needs some hundreds of rows in each to run at speed.
LEAST_CHUNK_ROWS = 256
# More rows gain no speed, and BLAS would take tens of megabytes to pack them.
MOST_CHUNK_ROWS = 2**13
# The rows that count are found among this many at a time, so that no mask grows with the input.
SPAN_ROWS = 2**16


def _flat(array: np.ndarray) -> Any:
    """The array in a form that takes flat indices. Unsqueezed, `.flat` fails beyond 32 axes."""
    return array.reshape(-1) if array.flags.c_contiguous else array.squeeze().flat


def _rows_at(array: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, Any]:
    """A view of a `(..., width)` array, and the index that picks these rows from that view.

    `rows` are flat and increasing. The index is a slice if it can be, which spares a copy.
    """
    leading = [length for length in array.shape[:-1] if length != 1]
    if len(leading) < 2 or array.flags.c_contiguous:
        is_run = rows[-1] - rows[0] == len(rows) - 1
        index = slice(rows[0], rows[-1] + 1) if is_run else rows
        return array.reshape(math.prod(leading), array.shape[-1]), index
    return array.reshape(*leading, array.shape[-1]), np.unravel_index(rows, leading)


def _rows_per_chunk(call: LinearCall) -> int:
    """As many as fit in CHUNK_BYTES, or up to LEAST_CHUNK_ROWS in no more bytes than `weight`."""
    working = call.outline.working_dtype
    hidden, (classes, width) = call.layer.hidden, call.layer.weight.shape
    unconverted = 0 if hidden.dtype == working else width * hidden.itemsize
    row_bytes = max((classes + width) * working.itemsize + unconverted, 1)
    weight_bytes = classes * width * working.itemsize
    least = min(LEAST_CHUNK_ROWS, weight_bytes // row_bytes)
    return min(max(CHUNK_BYTES // row_bytes, least, 1), MOST_CHUNK_ROWS)


def _which_rows_count(call: LinearCall, span: dict[str, np.ndarray]) -> np.ndarray:
    """A mask of the rows that can cost anything, given their labels and weights.

    This runs `nll_loss` on log-probabilities that are all -1, so a row's loss is 0 only if the row
    is left out. Each weight is first made 0 or 1, so that no product of two underflows.
    """
    options, labels = call.options, span["labels"]
    weights = {"sample_weight": span.get("sample_weight")}
    if call.outline.only_label_counts:
        weights["class_weight"] = options["class_weight"]
    arguments = {
        "log_probabilities": placeholder((len(labels), len(call.layer.weight)), np.float32, -1),
        "labels": labels,
        "ignore_index": options["ignore_index"],
        "reduction": "none",
        "normalizer": float(options["normalizer"] != 0),
        **{name: each != 0 for name, each in weights.items() if each is not None},
    }
    return NLL_LOSS.run(arguments) != 0


def _run_chunk(
    call: LinearCall,
    rows: np.ndarray,
    per_sample: Arguments,
    logits: np.ndarray,
    gradients: Gradients | None,
) -> Any:
    """Returns the loss of some rows, and adds their gradients. `logits` is scratch memory."""
    (_, weight, bias), working = call.layer, call.outline.working_dtype
    all_hidden, index = _rows_at(call.layer.hidden, rows)
    # `hidden` is overwritten below, so it must be a copy. Indexing with an array has made one.
    hidden = all_hidden[index].astype(working, copy=isinstance(index, slice))
    np.matmul(hidden, weight.T, out=logits)
    if bias is not None:
        logits += bias

    arguments = {**call.options, **per_sample, "logits": logits}
    upstream = arguments.pop("grad_output", None)
    if gradients is None:
        return CROSS_ENTROPY.run(arguments)
    if upstream is not None:
        hidden[upstream == 0] = 0  # 0 * NaN would put NaN in d_weight
        arguments["grad_output"] = upstream if call.options["reduction"] == "none" else upstream[0]
    value, d_logits = CROSS_ENTROPY.run({**arguments, "out": logits}, "value_and_grad")
    gradients.add_to_layer(d_logits, hidden)
    if gradients.hidden is not None:
        d_hidden, index = _rows_at(gradients.hidden, rows)
        d_hidden[index] = np.matmul(d_logits, weight, out=hidden)
    return value


def _equal_parts(rows: np.ndarray, most: int) -> list[np.ndarray]:
    """Splits the rows evenly into as few parts as have at most `most` each."""
    parts = math.ceil(len(rows) / most)
    return [rows[len(rows) * i // parts : len(rows) * (i + 1) // parts] for i in range(parts)]


def _zero_rows(rows: np.ndarray, losses: np.ndarray | None, gradients: Gradients | None) -> None:
    if losses is not None:
        _flat(losses)[rows] = 0
    if gradients is not None and gradients.hidden is not None:
        d_hidden, index = _rows_at(gradients.hidden, rows)
        d_hidden[index] = 0


def run_chunks(call: LinearCall, losses: np.ndarray | None, gradients: Gradients | None) -> float:
    """Fills whichever of `losses` and `gradients` is given, and returns the reduced loss."""
    (hidden, weight, bias), working = call.layer, call.outline.working_dtype
    # BLAS takes either order, but no other strides.
    weight = np.asarray(weight, working, "F" if weight.flags.f_contiguous else "C")
    bias = None if bias is None else np.asarray(bias, working)
    call = call._replace(layer=Layer(hidden, weight, bias))
    row_count, most = call.per_sample["labels"].size, _rows_per_chunk(call)
    logits, total = np.empty((min(most, row_count), len(weight)), working), 0.0
    for start in range(0, row_count, SPAN_ROWS):
        span = {name: _flat(x)[start : start + SPAN_ROWS] for name, x in call.per_sample.items()}
        is_active = _which_rows_count(call, span)
        (active_rows,) = is_active.nonzero()
        if len(active_rows) < len(is_active):
            _zero_rows(start + np.flatnonzero(~is_active), losses, gradients)
        for part in _equal_parts(active_rows, most):
            per_sample = {name: array[part] for name, array in span.items()}
            value = _run_chunk(call, start + part, per_sample, logits[: len(part)], gradients)
            if call.options["reduction"] != "none":
                total += value
            elif losses is not None:
                _flat(losses)[start + part] = value
    return total
