"""A mean's divisor over all the blocks. Fractions hold it, since weights may have any scale."""

from __future__ import annotations

import functools
import math
import sys
from fractions import Fraction
from typing import Any, Callable

import dask.array as da
import numpy as np

from cyloss import _cpu
from cyloss._plan import Plan, WideNormalizer


def divisor_of(plan: Plan) -> Fraction:
    divisor = _cpu._mean_divisor(plan)
    if isinstance(divisor, WideNormalizer):
        return Fraction(divisor.fraction) * Fraction(2) ** divisor.exponent
    return Fraction(divisor)


def as_normalizer(divisor: Fraction) -> Any:
    exponent = divisor.numerator.bit_length() - divisor.denominator.bit_length()
    if abs(exponent) < 900:
        return float(divisor)
    return WideNormalizer(float(divisor / Fraction(2) ** exponent), exponent)


def _nested_items(nested: Any) -> list[Any]:
    if isinstance(nested, list):
        return [item for each in nested for item in _nested_items(each)]
    return [nested]


def _joined(join: Callable[[list[Any]], Any], dtype: Any, nested: Any) -> Any:
    result = np.array(join(_nested_items(nested)), dtype)
    return result if dtype is object else result[()]


def _gathered(parts: da.Array, join: Callable[[list[Any]], Any], dtype: Any) -> da.Array:
    task = functools.partial(_joined, join, dtype)
    return da.blockwise(task, (), parts, tuple(range(parts.ndim)), meta=np.empty((), dtype))


def _normalizer_of_sum(divisors: list[Fraction]) -> Any:
    return as_normalizer(sum(divisors, Fraction()))


def whole_normalizer(divisors: da.Array) -> da.Array:
    return _gathered(divisors, _normalizer_of_sum, object)


def _mean(parts: list[tuple[float, Fraction]]) -> float:
    whole = sum(divisor for _, divisor in parts)
    if whole == 0:
        return 0.0
    if not all(math.isfinite(value) for value, _ in parts):
        return sum(value for value, _ in parts)
    mean = sum(Fraction(value) * (divisor or 1) for value, divisor in parts) / whole
    return float(mean) if abs(mean) <= sys.float_info.max else math.inf


def mean_of_parts(parts: da.Array) -> da.Array:
    """Each is a block's loss over its own divisor, or over 1 if that is 0, and that divisor."""
    return _gathered(parts, _mean, np.float64)
