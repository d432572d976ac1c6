"""Sums a class axis that is split between blocks, by the steps that `Function` describes.

Each block stores its samples' sums, and a tree joins them. A call that is given the joined sums can
then take any one block by itself.
"""

from __future__ import annotations

import functools
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten

from cyloss._api.function import FUNCTIONS, Outline, placeholder
from cyloss._api.signature import Arguments
from cyloss.dask._blocks import Chunks, Operand, as_task, each_block, item_of_each

Axes = tuple[int, ...]
# Some blocks' sums, and the call's numbers. Those may be lazy, so the tree gets them this way.
Part = tuple[np.ndarray, Arguments]
BRANCHES = 16  # of the tree, for each class axis


def _part_of_block(name: str, axes: Axes, arguments: Arguments) -> Part:
    function = FUNCTIONS[name]
    shape = [1 if i in axes else n for i, n in enumerate(arguments[function.prediction].shape)]
    sums = np.zeros((1, *shape, function.sums_width))
    function.run({**arguments, "sums_out": sums})
    return sums[0], {k: v for k, v in arguments.items() if not getattr(v, "ndim", 0)}


def _joined(name: str, indices: Arguments, nested: Any, axis: Axes, keepdims: bool) -> Part:
    """Joins some parts, in float64. `indices` has those of the arrays, which go unread."""
    sums, numbers = zip(*flatten([nested]))
    unread = placeholder(sums[0].shape[:-1], np.float64, 0)
    arguments = {key: unread[(*index, ...)] for key, index in indices.items()}
    with as_task():
        return _part_of_block(
            name, axis, {"axis": -1, **numbers[0], **arguments, "sums": np.stack(sums)}
        )


def _unchanged(part: Part, axis: Axes, keepdims: bool) -> Part:
    return part


def whole_sums(name: str, arguments: Arguments, chunks: Chunks, outline: Outline) -> Operand:
    """The argument "sums" for a call of the function `name`, whose `arguments` have a "block"."""
    function, axes, arguments = FUNCTIONS[name], outline.class_axes, dict(arguments)
    on_logits = getattr(function, "on_logits", function)
    indices = {key: arguments[key].picks for key in outline.lined_up} | {on_logits.prediction: ()}
    task = functools.partial(_part_of_block, name, axes)
    join = functools.partial(_joined, on_logits.name, indices)
    for _ in range(1 + outline.sums_twice):
        parts = each_block(f"{name}-sums", task, arguments, chunks)
        whole = da.reduction(
            parts, _unchanged, join, axes, True, object, dict.fromkeys(axes, BRANCHES),
            name="join-sums", concatenate=False, meta=parts._meta,
        )  # fmt: skip
        sums = item_of_each(whole, 0, np.float64, axes, (function.sums_width,))
        arguments["first_sums"] = operand = Operand(sums, sums.shape, (np.newaxis,))
    return operand
