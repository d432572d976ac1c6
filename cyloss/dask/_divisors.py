"""Adds up a mean's divisor, and its loss, over all the blocks.

The sums are exact fractions, because weights may have any scale, even beyond a float's range.
"""

from __future__ import annotations

import functools
import math
import sys
from fractions import Fraction
from typing import Any, Callable, NamedTuple

import dask.array as da
import numpy as np
from dask.core import flatten

from cyloss._plan.plan import WideNormalizer


class Totals(NamedTuple):
    """What some blocks add to a mean."""

    divisor: Fraction
    loss: Fraction = Fraction()
    unbounded_loss: float = 0.0  # inf or NaN, which no fraction holds


def as_fraction(divisor: float | WideNormalizer) -> Fraction:
    if isinstance(divisor, WideNormalizer):
        return Fraction(divisor.fraction) * Fraction(2) ** divisor.exponent
    return Fraction(divisor)


def as_normalizer(divisor: Fraction) -> Any:
    exponent = divisor.numerator.bit_length() - divisor.denominator.bit_length()
    if abs(exponent) < 900:
        return float(divisor)
    return WideNormalizer(float(divisor / Fraction(2) ** exponent), exponent)


def totals_of(mean: float, divisor: Fraction) -> Totals:
    """A block's totals, from its loss over its own divisor (or over 1, if that divisor is 0)."""
    if math.isfinite(mean):
        return Totals(divisor, Fraction(mean) * (divisor or 1))
    return Totals(divisor, unbounded_loss=mean)


def _added(nested: Any, **unused: Any) -> Totals:
    return Totals._make(map(sum, zip(*flatten([nested]))))


def _concluded(conclude: Callable[[Totals], Any], kind: Any, nested: Any, **unused: Any) -> Any:
    result = np.array(conclude(_added(nested)), kind)
    return result if kind is object else result[()]


def _of_all_blocks(totals: da.Array, conclude: Callable[[Totals], Any], dtype: Any) -> da.Array:
    """Adds the blocks' totals up in a tree, and applies `conclude` to the sum.

    A single blockwise task would not do: Dask would copy it into each task that reads its result.
    """
    last = functools.partial(_concluded, conclude, dtype)
    return da.reduction(
        totals, _added, last, combine=_added, dtype=dtype, concatenate=False,
        name=conclude.__name__.strip("_"), meta=np.empty((), dtype),
    )  # fmt: skip


def _normalizer(totals: Totals) -> Any:
    return as_normalizer(totals.divisor)


def _mean(totals: Totals) -> float:
    if totals.divisor == 0:
        return 0.0
    mean = totals.loss / totals.divisor
    bounded = (
        float(mean) if abs(mean) <= sys.float_info.max else math.inf if mean > 0 else -math.inf
    )
    return totals.unbounded_loss or bounded


def whole_normalizer(totals: da.Array) -> da.Array:
    return _of_all_blocks(totals, _normalizer, object)


def whole_mean(totals: da.Array) -> da.Array:
    return _of_all_blocks(totals, _mean, np.float64)
