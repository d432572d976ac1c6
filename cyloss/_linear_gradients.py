"""The arrays that `linear_cross_entropy` adds its gradients up in, and returns."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from cyloss._linear_call import Layer, LinearCall, result_dtype
from cyloss._view import View, checked_out, share_memory, view_of_input


class Gradients:
    """`sums` lie in `out`, unless writing there would change what a later chunk reads."""

    def __init__(self, call: LinearCall, out: Any) -> None:
        self._call, self._given = call, (None, None, None) if out is None else out
        self._outs = _checked_outs(self._given, call.layer)
        _, weight, bias = call.layer
        self.sums = Layer(
            self._room_for_d_hidden(self._outs[0]),
            self._zeroed_sum(weight, self._outs[1]),
            None if bias is None else self._zeroed_sum(bias, self._outs[2]),
        )

    def delivered(self) -> tuple[Any, ...]:
        return tuple(map(_delivered, self.sums, self._outs, self._given, self._call.layer))

    def _room_for_d_hidden(self, out: View | None) -> Any:
        """Each row is written once, after its own was read, so `hidden` itself will do."""
        if out:
            inputs = self._call.inputs()
            if not any(map(out.overlaps, inputs[1:] if out.coincides_with(inputs[0]) else inputs)):
                return out.array
        hidden = self._call.layer.hidden
        return np.empty_like(hidden, result_dtype(hidden))

    def _zeroed_sum(self, like: np.ndarray, out: View | None) -> Any:
        working = self._call.working
        if out and out.dtype == working and not any(map(out.overlaps, self._call.inputs())):
            out.array[...] = 0
            return out.array
        return np.zeros_like(like, working)


def _checked_outs(outs: Any, layer: Layer) -> list[View | None]:
    if not isinstance(outs, tuple) or len(outs) != 3:
        held = f"has {len(outs)} items" if isinstance(outs, tuple) else "is no tuple"
        raise TypeError(f"out {held}; expected (d_hidden, d_weight, d_bias), each an array or None")
    views: list[View | None] = [None] * 3
    for index, (out, name, array) in enumerate(zip(outs, Layer._fields, layer)):
        if out is not None:
            if array is None:
                raise ValueError(f"out[{index}] was given, but there is no bias; expected None")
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
