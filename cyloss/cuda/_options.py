"""Splits a call's options into choices, which shape its program, and numbers, which do not.

So a normalizer or a temperature that changes at every step still finds the same program.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cyloss.cuda._arguments import Dtype, fill, structs
from cyloss.cuda._kernel_index import Kernels, kernels_for

if TYPE_CHECKING:
    from cyloss._plan.plan import Plan

KEPT_OPTIONS = 256
# The members of the plan's settings that hold numbers.
_NUMBERS = "numbers", "grad_output", "second_grad_output", "normalizer_exponent"


class Choices(NamedTuple):
    """All that a program may know of the numeric options."""

    kernels: Kernels
    weight_sum: str | None  # as in the plan
    only_label_counts: bool  # as in the plan
    weights_cancel: bool  # the plan's `may_rescale`
    has_floor: bool
    is_oddly_scaled: bool  # the weights' scale is not 1, or the gradient's is 0


class Options(NamedTuple):
    choices: Choices
    key: object  # equal for calls that can share a program, if their arrays are alike
    numbers: list[int]  # the last members of `Problem`, from `scales` on, as 8-byte words


_kept: dict[object, Options] = {}


def options_of(plan: Plan) -> Options:
    in_double = plan.prediction.code >= Dtype.FLOAT64
    key = plan.fingerprint, in_double, plan.class_weight is None  # all that `_split` depends on
    options = _kept.get(key)
    if options is None:
        if len(_kept) >= KEPT_OPTIONS:
            _kept.clear()
        options = _kept[key] = _split(plan, in_double)
    return options


def _split(plan: Plan, in_double: bool) -> Options:
    settings = plan.settings
    p = _with_numbers(plan, settings, in_double)
    choices = Choices(
        kernels=kernels_for(plan, has_small_cap=p.k.cap.edge != 0),
        weight_sum=plan.weight_sum,
        only_label_counts=plan.only_label_counts,
        weights_cancel=plan.may_rescale,
        has_floor=p.k.floor > -math.inf,
        is_oddly_scaled=p.scales.weight_scale != 1 or p.scales.gradient_scale == 0,
    )
    # As text, because an ignored target may be NaN, which equals nothing.
    others = repr([value for name, value in settings.items() if name not in _NUMBERS])
    numbers = np.frombuffer(p, np.int64, offset=type(p).scales.offset).tolist()
    return Options(choices, (choices, others, plan.fingerprint[1:]), numbers)


def _with_numbers(plan: Plan, settings: dict[str, Any], in_double: bool) -> Any:
    """Return a `Problem` in which only the numbers are set."""
    p, z_loss = structs(in_double).Problem(), settings["numbers"]["z_loss"]
    fill(p.scales, {**plan.unweighted_scales, "z_loss": z_loss})
    constants = plan.constants
    fill(p.k.cap, {**constants["cap"], "series": tuple(constants["cap"]["series"])})
    fill(p.k, {**constants, "cap": p.k.cap})
    p.divisor.fixed, p.divisor.grad_output = plan.fixed_divisor, settings["grad_output"]
    p.divisor.z_loss, p.divisor.fixed_exponent = z_loss, settings["normalizer_exponent"]
    return p
