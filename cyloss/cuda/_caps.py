"""Derives the constants with which kernels/formulas/small_caps.cuh applies a soft cap in float."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

# A minimax fit: tanh(u) = u + u^3 P(u^2) within 5e-9, for |u| up to _EDGE. P's terms, lowest first.
# Just past 1, the other formula's exponential falls below 1/8, which halves its error.
_EDGE = 1.0625
_TANH = (
    -0.33333196902, 0.13330754876, -0.05378821865, 0.02123557217, -0.00759095792, 0.00205107871,
    -0.00028889655,
)  # fmt: skip


def is_small(softcap: float, temperature: float) -> bool:
    """Whether the cap can be applied in float. A larger cap has a larger error."""
    return 1 <= softcap <= 64 and 1 / 256 <= softcap * temperature <= 256


def cap_fields(softcap: float, temperature: float) -> dict[str, Any]:
    """Return the members of the struct `Cap`."""
    reach = softcap * temperature  # the cap, in the units of the logits as given
    rate, bound, decay = (each / math.log(2) for each in (1 / temperature, softcap, -2 / reach))
    series = [rate * term / reach ** (2 * power) for power, term in enumerate(_TANH, 1)]
    return {
        "edge": _EDGE * reach,
        "rate": rate,
        "series": (_rounded_off(rate), *series),
        "bound": bound,
        "bound_low": _rounded_off(bound),
        "inverse_square_bound": bound**-2,
        "decay": decay,
        "decay_low": _rounded_off(decay),
    }


def _rounded_off(value: float) -> float:
    return value - float(np.float32(value))
