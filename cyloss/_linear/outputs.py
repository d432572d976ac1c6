"""The arrays in which `linear_cross_entropy` collects its losses and gradients.

Each result is computed in the user's `out` where that is safe. If `out` overlaps an input that a
later chunk will read, the result is computed in a temporary and copied at the end.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from cyloss._interface import host_output, result_dtype
from cyloss._linear.call import Layer, LinearCall

# A later chunk's share of d_weight is added in blocks of this many elements, which stay in cache.
BLOCK_ELEMENTS = 2**19
_OVERLAP_WORK: Any = 10_000  # NumPy's effort to rule out an overlap: under a millisecond


class Output:
    """One result. `array` is where to compute it, and `out` is the user's array or None."""

    def __init__(self, name: str, out: Any, like: np.ndarray, dtype: np.dtype[Any]) -> None:
        self._given, self._like, self._dtype = out, like, dtype
        self.out: Any = None
        self.array: Any = None
        if out is not None:
            self.out = host_output(name, out, "hidden", like, like.shape, dtype)

    def allocate(self, dtype: np.dtype[Any], inputs: list[np.ndarray]) -> Any:
        """Sets and returns `array`: `out`, if it has this dtype and overlaps none of the inputs."""
        is_usable = self.out is not None and self.out.dtype == dtype
        if is_usable and not any(np.may_share_memory(self.out, x, _OVERLAP_WORK) for x in inputs):
            self.array = self.out
        else:
            self.array = np.empty_like(self._like, dtype)
        return self.array

    def delivered(self) -> Any:
        """What the caller gets for this result, once it is complete."""
        if self.out is None:
            return self.array.astype(self._dtype, copy=False)
        if self.array is not self.out:
            self.out[...] = self.array
        return self._given


class Gradients:
    """The three gradients. `hidden`, `weight` and `bias` hold them so far, or None if unwanted."""

    def __init__(self, call: LinearCall, outs: Any) -> None:
        self._outputs = outputs = _checked_outputs((None,) * 3 if outs is None else outs, call)
        inputs, working = call.inputs(), call.outline.working_dtype
        self.hidden: Any = None
        self.weight: Any = None
        self.bias: Any = None
        if "hidden" in outputs:
            # Each row is written once, after it was read, so `hidden` itself can be the output.
            hidden, output = call.layer.hidden, outputs["hidden"]
            in_place = output.out is not None and _are_same_elements(output.out, hidden)
            self.hidden = output.allocate(result_dtype(hidden.dtype), inputs[in_place:])
        if "weight" in outputs:
            self.weight = outputs["weight"].allocate(working, inputs)
        if "bias" in outputs:
            self.bias = outputs["bias"].allocate(working, inputs)
            self.bias[...] = 0
        self._is_weight_blank = self.weight is not None  # so far it holds garbage, not zeros

    def add_to_layer(self, d_logits: np.ndarray, hidden: np.ndarray) -> None:
        """Adds a chunk's share to the gradients of the weight and the bias."""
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
        outputs = map(self._outputs.get, Layer._fields)
        return tuple(output and output.delivered() for output in outputs)

    def _clear_weight(self) -> None:
        if self._is_weight_blank:
            self.weight[...], self._is_weight_blank = 0, False


def _are_same_elements(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays of one shape have the same dtype, and each element at the same address."""
    a, b = a.squeeze(), b.squeeze()
    return (a.dtype, a.strides, a.ctypes.data) == (b.dtype, b.strides, b.ctypes.data)


def _add_product(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """`total += left @ right`, a block at a time, so that the product needs little memory."""
    height, width = total.shape
    step = max(BLOCK_ELEMENTS // max(width, 1), 1)
    for first_row in range(0, height, step):
        rows = slice(first_row, first_row + step)
        for first_column in range(0, width, BLOCK_ELEMENTS):
            columns = slice(first_column, first_column + BLOCK_ELEMENTS)
            total[rows, columns] += left[rows] @ right[:, columns]


def _checked_outputs(outs: Any, call: LinearCall) -> dict[str, Output]:
    """An output for each gradient that is wanted, by the name of its argument."""
    if not isinstance(outs, tuple) or len(outs) != 3:
        held = f"has {len(outs)} items" if isinstance(outs, tuple) else "is no tuple"
        raise TypeError(f"out {held}; expected (d_hidden, d_weight, d_bias), each an array or None")
    outputs = {}
    for index, (out, name, array) in enumerate(zip(outs, Layer._fields, call.layer)):
        if array is not None and name in call.wanted:
            outputs[name] = Output(f"out[{index}]", out, array, result_dtype(array.dtype))
        elif out is not None:
            reason = "there is no bias" if array is None else f"wrt lacks {name!r}"
            raise ValueError(f"out[{index}] was given, but {reason}; expected None")
    given = [output.out for output in outputs.values() if output.out is not None]
    if any(np.shares_memory(*pair) for pair in itertools.combinations(given, 2)):
        raise ValueError("the arrays in out overlap; expected separate ones")
    return outputs
