"""The arrays that `linear_cross_entropy` adds its gradients up in, and returns."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from cyloss._linear_call import Layer, LinearCall, result_dtype
from cyloss._view import View, checked_out, share_memory, view_of_input

# A later chunk's share of d_weight is added in blocks of this many elements, which stay in cache.
BLOCK_ELEMENTS = 2**19


class Gradients:
    """Each sum is None unless wanted. It lies in `out`, unless a later chunk reads there."""

    def __init__(self, call: LinearCall, wrt: Any, out: Any) -> None:
        self._call, self._given = call, (None, None, None) if out is None else out
        wanted = checked_names(wrt)
        self._outs = _checked_outs(self._given, call.layer, wanted)
        _, weight, bias = call.layer
        self.hidden = self._room_for_d_hidden(self._outs[0]) if "hidden" in wanted else None
        self.weight: Any = self._room_for_sum(weight, self._outs[1]) if "weight" in wanted else None
        self.bias = self._room_for_sum(bias, self._outs[2]) if "bias" in wanted else None
        self._is_weight_blank = self.weight is not None
        if self.bias is not None:
            self.bias[...] = 0

    def add_to_layer(self, d_logits: np.ndarray, hidden: np.ndarray) -> None:
        if self._is_weight_blank and self.weight.flags.forc and self.weight.flags.aligned:
            np.matmul(d_logits.T, hidden, out=self.weight)
            self._is_weight_blank = False
        elif self.weight is not None:
            self._clear_weight()
            _add_product(self.weight, d_logits.T, hidden)
        if self.bias is not None:
            _add_product(self.bias[:, None], d_logits.T, np.ones((len(hidden), 1), hidden.dtype))

    def delivered(self) -> tuple[Any, ...]:
        self._clear_weight()
        sums = self.hidden, self.weight, self.bias
        return tuple(map(_delivered, sums, self._outs, self._given, self._call.layer))

    def _clear_weight(self) -> None:
        if self._is_weight_blank:
            self.weight[...], self._is_weight_blank = 0, False

    def _room_for_d_hidden(self, out: View | None) -> Any:
        """Each row is written once, after its own was read, so `hidden` itself will do."""
        if out:
            inputs = self._call.inputs()
            if not any(map(out.overlaps, inputs[1:] if out.coincides_with(inputs[0]) else inputs)):
                return out.array
        hidden = self._call.layer.hidden
        return np.empty_like(hidden, result_dtype(hidden))

    def _room_for_sum(self, like: np.ndarray | None, out: View | None) -> Any:
        working = self._call.working
        if out and out.dtype == working and not any(map(out.overlaps, self._call.inputs())):
            return out.array
        return None if like is None else np.empty_like(like, working)


def _add_product(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    height, width = total.shape
    step = max(BLOCK_ELEMENTS // max(width, 1), 1)
    for first_row in range(0, height, step):
        rows = slice(first_row, first_row + step)
        for first_column in range(0, width, BLOCK_ELEMENTS):
            columns = slice(first_column, first_column + BLOCK_ELEMENTS)
            total[rows, columns] += left[rows] @ right[:, columns]


def checked_names(wrt: Any) -> Collection[str]:
    expected = "expected a tuple of some of 'hidden', 'weight' and 'bias'"
    names = [wrt] if isinstance(wrt, str) else wrt
    if not isinstance(names, (tuple, list, set, frozenset)):
        raise TypeError(f"wrt is {wrt!r}; {expected}")
    if not all(isinstance(name, str) and name in Layer._fields for name in names):
        raise ValueError(f"wrt is {wrt!r}; {expected}")
    return names


def _checked_outs(outs: Any, layer: Layer, wanted: Collection[str]) -> list[View | None]:
    if not isinstance(outs, tuple) or len(outs) != 3:
        held = f"has {len(outs)} items" if isinstance(outs, tuple) else "is no tuple"
        raise TypeError(f"out {held}; expected (d_hidden, d_weight, d_bias), each an array or None")
    views: list[View | None] = [None] * 3
    for index, (out, name, array) in enumerate(zip(outs, Layer._fields, layer)):
        if out is not None:
            if array is None:
                raise ValueError(f"out[{index}] was given, but there is no bias; expected None")
            if name not in wanted:
                raise ValueError(f"out[{index}] was given, but wrt lacks {name!r}; expected None")
            views[index] = checked_out(
                f"out[{index}]", out, view_of_input(name, array), array.shape, result_dtype(array)
            )
    if any(share_memory(*pair) for pair in itertools.combinations(filter(None, views), 2)):
        raise ValueError("the arrays in out overlap; expected separate ones")
    return views


def _delivered(result: Any, out: View | None, given: Any, argument: Any) -> Any:
    if out is None:
        return None if result is None else result.astype(result_dtype(argument), copy=False)
    if result is not out.array:
        out.array[...] = result
    return given
