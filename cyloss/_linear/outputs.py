"""The arrays in which a linear function collects its values and gradients, for NumPy.

Each result is computed in the user's `out` where that is safe. If `out` overlaps an input that a
later chunk will read, the result is computed in a temporary and copied at the end.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from cyloss._linear.call import Layer, LinearCall
from cyloss._plan.plan import host_output
from cyloss._plan.view import result_dtype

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
            array = self.array.astype(self._dtype, copy=False)
            return array if array.ndim else array[()]
        if self.array is not self.out:
            self.out[...] = self.array
        return self._given


class Gradients:
    """The three gradients. `arrays` holds where to compute each, or None if it is not wanted."""

    def __init__(self, call: LinearCall, outs: Any) -> None:
        self._outputs = outputs = _checked_outputs((None,) * 3 if outs is None else outs, call)
        inputs, arrays = call.inputs(), dict.fromkeys(Layer._fields)
        for name, output in outputs.items():
            if name == "hidden":
                # Each row is written once, after it was read, so `hidden` itself can be the output.
                hidden = call.layer.hidden
                in_place = output.out is not None and _are_same_elements(output.out, hidden)
                arrays[name] = output.allocate(result_dtype(hidden.dtype), inputs[in_place:])
            else:
                arrays[name] = output.allocate(call.outline.working_dtype, inputs)
        self.arrays = Layer(**arrays)

    def delivered(self) -> tuple[Any, ...]:
        outputs = map(self._outputs.get, Layer._fields)
        return tuple(output and output.delivered() for output in outputs)


def _are_same_elements(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays of one shape have the same dtype, and each element at the same address."""
    a, b = a.squeeze(), b.squeeze()
    return (a.dtype, a.strides, a.ctypes.data) == (b.dtype, b.strides, b.ctypes.data)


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
