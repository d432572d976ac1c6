"""Feeds the chunk loop on the host, where rows that cannot change a result are left out."""

from __future__ import annotations

from typing import Any

import numpy as np

from cyloss._api.function import placeholder
from cyloss._api.signature import SCORE_UPSTREAMS
from cyloss._linear.call import NLL_LOSS, LinearCall
from cyloss._linear.chunks import ChunkLoop

# The rows that count are found among this many at a time, so that no mask grows with the input.
SPAN_ROWS = 2**16


def flat(array: np.ndarray) -> Any:
    """The array in a form that takes flat indices. Unsqueezed, `.flat` fails beyond 32 axes."""
    return array.reshape(-1) if array.flags.c_contiguous else array.squeeze().flat


def _which_rows_count(call: LinearCall, span: dict[str, np.ndarray]) -> np.ndarray:
    """A mask of the rows that can change a result, given their labels, weights and upstreams.

    This runs `nll_loss` on log-probabilities that are all -1, so a row's loss is 0 only if the row
    is left out. Each weight is first made 0 or 1, so that no product of two underflows.
    """
    options, labels = call.options, span["labels"]
    weights = {"sample_weight": span.get("sample_weight")}
    if call.outline.only_label_counts:
        weights["class_weight"] = options.get("class_weight")
    if SCORE_UPSTREAMS[0] in span:  # `.grad` gives no values, so a row of zero upstreams is idle
        weights["sample_weight"] = np.logical_or(*(span[name] for name in SCORE_UPSTREAMS))
    arguments = {
        "log_probabilities": placeholder((len(labels), call.classes), np.float32, -1),
        "labels": labels,
        "ignore_index": options["ignore_index"],
        "reduction": "none",
        "normalizer": float(options["normalizer"] != 0),
        **{name: each != 0 for name, each in weights.items() if each is not None},
    }
    return NLL_LOSS.run(arguments) != 0


def run_rows_that_count(loop: ChunkLoop) -> Any:
    """Runs a whole call, whose `per_sample` holds NumPy arrays, and returns its reduced loss."""
    call = loop.call
    with np.errstate(all="ignore"):  # NaN and overflow are results, as in every other loss
        for start in range(0, call.per_sample["labels"].size, SPAN_ROWS):
            span = {name: flat(x)[start : start + SPAN_ROWS] for name, x in call.per_sample.items()}
            counts = _which_rows_count(call, span)
            if counts.all():
                loop.run(range(start, start + len(counts)), span)
            else:
                loop.skip(start + np.flatnonzero(~counts))
                kept = {name: array[counts] for name, array in span.items()}
                loop.run(start + np.flatnonzero(counts), kept)
    return loop.finish()
