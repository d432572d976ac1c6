"""Writes the error message for a bad value in an array, for both devices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cyloss._plan.dlpack import RAW_BFLOAT16, widened

if TYPE_CHECKING:
    from cyloss._plan.plan import Plan
    from cyloss._plan.view import View


class BadValue(NamedTuple):
    """What is wrong and where. An error carries this as `_bad_value`, for `in_whole_array`."""

    parameter: str
    name: str  # in the message: "labels" where the parameter `targets` holds labels
    position: tuple[int, ...]  # in the array as it is lined up with the prediction
    complaint: str

    def error(self, lined_up_shape: Sequence[int], own_shape: Sequence[int]) -> ValueError:
        """Builds the error, with the position given on the axes of the array as it was passed."""
        on_long_axes = (at for at, length in zip(self.position, lined_up_shape) if length > 1)
        index = [str(next(on_long_axes) if length > 1 else 0) for length in own_shape]
        where = f"{self.name}[{', '.join(index)}]" if index else self.name
        error = ValueError(f"{where} {self.complaint}")
        vars(error)["_bad_value"] = self
        return error


def bad_value_error(plan: Plan, view: View | None, flat_index: int) -> ValueError:
    """Builds the error for the value that `find_fault` found. `view` is None if it found none."""
    if view is None:
        return ValueError("an input held an invalid value, but changed while it was being read")
    walked = list(view.shape if view.name == "class_weight" else plan.prediction.shape)
    if view.name == "labels" or (view.name == "sample_weight" and not plan.row["is_elementwise"]):
        walked[plan.axis] = 1
    index = np.unravel_index(flat_index, walked) if walked else ()
    position = tuple(int(at) if length > 1 else 0 for at, length in zip(index, view.shape))
    stored = view.array.reshape(view.shape)[(*position, ...)]
    value = (widened(stored) if stored.dtype == RAW_BFLOAT16 else stored)[()]
    complaint = f"is {value!s}; expected {_expected(plan, view, float(value))}"
    parameter = str(plan.target_parameter) if view.name == "labels" else view.name
    return BadValue(parameter, view.name, position, complaint).error(view.shape, view.own_shape)


def in_whole_array(
    error: ValueError, origin: Sequence[int], shapes: Mapping[str, Sequence[Sequence[int]]]
) -> ValueError:
    """Restates an error about a block of the arrays, whose first element is at `origin`.

    `shapes` gives the lined-up shape and the own shape of each argument that was cut into blocks.
    """
    bad: BadValue | None = getattr(error, "_bad_value", None)
    if bad is None or bad.parameter not in shapes:
        return error
    position = tuple(at + first for at, first in zip(bad.position, origin))
    return bad._replace(position=position).error(*shapes[bad.parameter])


def _expected(plan: Plan, view: View, value: float) -> str:
    """Describes what the bad value should have been, with a hint at the likely mistake."""
    argument = view.name
    if argument == "labels":
        return _expected_label(plan, value)
    if argument == "probabilities":
        if not plan.row["is_elementwise"]:
            hint = _swap_hint(plan)
            return f"a probability in [0, 1]. For logits, use softmax_cross_entropy{hint}"
        return "a probability in [0, 1]. For logits, use binary_cross_entropy_with_logits"
    if argument == "alpha":
        return "a number in [0, 1]"
    if argument == "targets" and plan.axis < 0:
        if plan.ignore_index is not None:
            return f"a number in [0, 1], or ignore_index ({plan.ignore_index})"
        return "a number in [0, 1]" + _coding_hint(view.array, value) + _order_hint(plan, value)
    if 0 < value < math.inf:
        return "a finite number >= 0 that fits float32, the precision of this call"
    if argument == "targets" and plan.name == "softmax_kl_divergence" and value < 0:
        return "a finite number >= 0. For logits or log-probabilities, use distillation_loss"
    return "a finite number >= 0" + (_order_hint(plan, value) if argument == "targets" else "")


def _expected_label(plan: Plan, value: float) -> str:
    classes = plan.settings["all_classes"] or plan.prediction.shape[plan.axis]
    if plan.row["is_elementwise"]:
        return f"a whole number from 0 to {classes}, or {plan.ignore_index} to ignore the row"
    accepted = f"a whole number from 0 to {classes - 1}"
    if plan.ignore_index is not None:
        accepted += f", or ignore_index ({plan.ignore_index})"
    if classes == 1:
        return accepted + ". For one score per sample, use binary_cross_entropy_with_logits"
    if value == classes:
        return accepted + ". If the classes are numbered from 1, subtract 1"
    if value in (-1, -100, 255):
        return accepted + f". If it marks padding, pass ignore_index={value:.0f}"
    if 0 < value < 1 and plan.target_parameter == "targets":
        return accepted + f". Soft targets have the shape of {plan.prediction.name}"
    return accepted


def _swap_hint(plan: Plan) -> str:
    """Suggests swapping the arguments if the prediction holds integers and the target floats."""
    assert plan.target is not None
    if not np.issubdtype(plan.target.dtype, np.floating) or plan.prediction.dtype.kind not in "biu":
        return ""
    return f". Are the arguments swapped? {plan.prediction.name} comes first"


def _order_hint(plan: Plan, target: float) -> str:
    """Suggests checking the arguments' order, since a target out of range may be a logit."""
    if _swap_hint(plan) or not math.isfinite(target):
        return _swap_hint(plan)
    return ". Check the order of the arguments too: targets come second"


def _coding_hint(targets: np.ndarray, value: float) -> str:
    """Suggests a remedy if a bad binary target is a common code, such as -1, 255 or NaN."""
    if math.isnan(value):
        return ". If NaN marks a missing label, pass ignore_index=np.nan"
    # Beside a 0, -1 is not the negative class.
    if value == -1 and (widened(targets) if targets.dtype == RAW_BFLOAT16 else targets).all():
        return ". For -1/+1 targets, pass targets > 0"
    if value in (-1, -100):
        return f". If it marks a missing label, pass ignore_index={value:.0f}"
    if value == 255:
        return ". For a 0/255 mask, pass targets > 0; for padding, ignore_index=255"
    return ""
