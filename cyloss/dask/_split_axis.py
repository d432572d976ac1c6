"""`logsumexp`, `softmax` and `log_softmax` over axes that are split between blocks.

Each block gives its part of every sample's sum of exponentials, and a tree joins the parts. A
softmax then takes a second pass, which scales each block's own softmax by its share of that sum.
"""

from __future__ import annotations

import functools
from typing import Any

import dask.array as da
import numpy as np

from cyloss._interface import FUNCTIONS
from cyloss.dask._blocks import as_task

Axes = tuple[int, ...]

# The sum `sign * exp(top / temperature + log_total)`. A large top would round away the digits of
# `log_total`, so the two are kept apart. A sum of nothing has a sign of 0.
PART = np.dtype([("top", float), ("log_total", float), ("sign", float)])


def _logsumexp(x: np.ndarray, axes: Axes, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    arguments = {"x": x, "axis": axes, "weights": weights, "keepdims": True, "return_sign": True}
    return FUNCTIONS["logsumexp"].run(arguments)


def _parts(top: Any, log_total: Any, sign: Any) -> np.ndarray:
    parts = np.empty(np.shape(log_total), PART)
    parts["top"], parts["log_total"], parts["sign"] = top, log_total, sign
    return parts


def _distance(x: Any, top: Any, temperature: float) -> Any:
    """`(x - top) / temperature` in float64. Both are halved first, so that nothing overflows."""
    with np.errstate(all="ignore"):
        return (x.astype(float) / 2 - top.astype(float) / 2) / temperature * 2


def _log_sizes(parts: np.ndarray, top: np.ndarray, temperature: float) -> np.ndarray:
    """The logarithm of each part's size, relative to a higher top."""
    with np.errstate(all="ignore"):
        sizes = _distance(parts["top"], top, temperature) + parts["log_total"]
    return np.where(parts["sign"] == 0, -np.inf, sizes)


def _joined(temperature: float, parts: np.ndarray, axis: Axes, keepdims: bool) -> np.ndarray:
    top = np.where(parts["sign"] == 0, -np.inf, parts["top"]).max(axis, keepdims=True)
    sizes = _log_sizes(parts, top, temperature)
    with as_task():
        return _parts(top, *_logsumexp(sizes, axis, parts["sign"]))


def whole_sums(parts: da.Array, axes: Axes, temperature: float = 1.0) -> da.Array:
    """Joins the blocks' parts into one for each sample."""
    join, meta = functools.partial(_joined, temperature), np.empty((0,) * parts.ndim, PART)
    return da.reduction(parts, join, join, axes, True, PART, name="join-sums", meta=meta)


def part_of_logsumexp(axes: Axes, real: Any, arguments: dict[str, Any]) -> tuple[np.ndarray]:
    """A block's part of each sample's weighted sum of exponentials."""
    x, weights, top = arguments["x"], arguments.get("weights"), np.zeros(())
    if weights is not None:  # parts of opposite signs may cancel, down to the digits below the top
        with np.errstate(all="ignore"):
            x, weights = x.astype(float), np.asarray(weights).astype(real)
            top = np.where(np.isfinite(x) & (weights != 0), x, -np.inf).max(axes, keepdims=True)
            top[np.isinf(top)] = 0
            x -= top
    return (_parts(top, *_logsumexp(x, axes, weights)),)


def logsumexp_of(sums: np.ndarray, returns_sign: bool, real: Any) -> np.ndarray:
    size = np.where(sums["sign"] == 0, -np.inf, sums["top"] + sums["log_total"])
    return (size if returns_sign else np.where(sums["sign"] < 0, np.nan, size)).astype(real)


def floored(x: da.Array, axes: Axes, temperature: float, shift_floor: float) -> da.Array:
    """Applies the temperature and the floor to the logits, so that the blocks need neither."""
    distances = da.map_blocks(_distance, x, x.max(axes, keepdims=True), temperature, dtype=float)
    return da.maximum(distances, shift_floor)


def part_of_softmax(
    axes: Axes, real: Any, temperature: float, arguments: dict[str, Any]
) -> tuple[np.ndarray]:
    """A block's part of each sample's softmax denominator."""
    x = arguments["x"].astype(real, copy=False)
    top = x.max(axes, keepdims=True)
    logs = FUNCTIONS["log_softmax"].run({"x": x, "axis": axes, "temperature": temperature})
    log_total = -logs.max(axes, keepdims=True)
    return (_parts(top, log_total, top != -np.inf),)


def softmax_of_block(
    name: str, axes: Axes, real: Any, dtype: Any, temperature: float, arguments: dict[str, Any]
) -> tuple[np.ndarray]:
    """A block of the result. Beside `x`, it takes the block's `parts` and the samples' `sums`."""
    x, parts, sums = arguments["x"].astype(real, copy=False), arguments["parts"], arguments["sums"]
    result = FUNCTIONS[name].run({"x": x, "axis": axes, "temperature": temperature})
    with np.errstate(all="ignore"):
        log_share = _log_sizes(parts, sums["top"], temperature) - sums["log_total"]
        np.copyto(result, 0, where=parts["sign"] == 0)  # a masked block has no softmax of its own
        if name == "softmax":
            result *= np.exp(log_share).astype(real)
        else:
            result += log_share.astype(real)
        return (result.astype(dtype, copy=False),)
