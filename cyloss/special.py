"""Replacements for five functions of `scipy.special`, with its signatures and special values.

The kernels do the work. The helpers here give the results SciPy's dtypes, and use NumPy for what
the kernels lack: long double, complex numbers, subnormal results, and SciPy's infinities.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from cyloss import _cpu
from cyloss._api import plain_functions
from cyloss._api.function import FUNCTIONS
from cyloss._api.signature import with_keyword_hints
from cyloss._host.ufuncs import new_expit_and_log_expit
from cyloss._plan.conversion import as_array
from cyloss._plan.plan import Plan, plan_call

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from cyloss._api.types import Axes, Floats

__all__ = ["expit", "log_expit", "log_softmax", "logsumexp", "softmax"]

# By item size. In a logsumexp nearer to 0, the subnormal terms that the kernels flush may matter.
_TINY_LOGARITHMS = {4: 1e-20, 8: 1e-160}


def _numeric_array(name: str, source: object) -> np.ndarray:
    array = source if type(source) is np.ndarray else as_array(name, source)
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} has dtype {array.dtype}; expected numbers or bools")
    return array


def _has_kernels(array: np.ndarray) -> bool:
    """Whether the kernels take the array's dtype. NumPy computes in long double and complex."""
    return array.itemsize <= 8 and array.dtype.kind != "c"


def _kernel_axis(x: np.ndarray, axis: Axes) -> Axes:
    """Returns `axis` as the kernels take it. Unlike them, NumPy allows 0 and -1 for a scalar."""
    return None if x.ndim == 0 and axis in (0, -1) else axis


def _plan(name: str, **given: Any) -> Plan:
    return plan_call(name, FUNCTIONS[name].signature.defaults, given)


def _scalar_if_0d(result: Any) -> Any:
    return result if result.ndim else result[()]


def _recompute(result: Any, is_special: Any, axis: Axes, formula: Any, *arrays: np.ndarray) -> None:
    """Overwrites the samples of `result` where `is_special` holds with `formula(*arrays, axes)`.

    The formula gets only those samples. All the arrays must have the same rank.
    """
    axes = range(result.ndim) if axis is None else np.atleast_1d(axis).tolist()
    last = tuple(range(-len(axes), 0))
    chosen = np.moveaxis(is_special, axes, last).any(last)
    with np.errstate(all="ignore"):
        rows = (np.moveaxis(array, axes, last)[chosen] for array in arrays)
        np.moveaxis(result, axes, last)[chosen] = formula(*rows, last)


def _softmax_input(x: ArrayLike, axis: Axes) -> tuple[np.ndarray, np.dtype[Any]]:
    """Checks the input of a softmax, and returns it with the dtype of SciPy's result."""
    array = _numeric_array("x", x)
    if array.size == 0:
        array.max(axis)  # raises if a sample is empty
    is_integer = array.dtype.kind in "biu"
    return array, np.promote_types(array.dtype, np.float16) if is_integer else array.dtype


def _direct_log_softmax(x: np.ndarray, axis: Axes) -> Any:
    top = x.max(axis, keepdims=True)
    z = x - np.where(np.isfinite(top), top, 0)
    return z - np.log(np.exp(z).sum(axis, keepdims=True))


def _restore_subnormals(result: np.ndarray, x: np.ndarray, axis: Axes) -> None:
    """Recomputes the subnormal probabilities that the kernels flushed to 0."""
    least = np.log(np.nextafter(0, 1, dtype=result.dtype)) - 1
    with np.errstate(all="ignore"):
        log_sum = plain_functions.logsumexp(x, axis=axis, keepdims=True)
        is_flushed = (result == 0) & (x >= log_sum + least)
        if is_flushed.any():
            top, peak = (each.max(axis, keepdims=True) for each in (x, result))
            x, top, peak = (np.broadcast_to(each, x.shape)[is_flushed] for each in (x, top, peak))
            result[is_flushed] = np.exp(x.astype(float) - top) * peak


@with_keyword_hints
def softmax(x: ArrayLike, axis: Axes = None) -> Floats:
    """Probabilities from logits: `exp(x) / sum(exp(x))` over `axis`.

    Parameters
    ----------
    x
        An array of any shape.
    axis
        The axis to normalise along, or a tuple of axes. By default, the whole array.

    Returns
    -------
    An array in the shape of `x`.

    Examples
    --------
    >>> from cyloss.special import softmax
    >>> softmax([[0.0, 0.0], [0.0, 0.0]]).tolist()
    [[0.25, 0.25], [0.25, 0.25]]
    """
    array, dtype = _softmax_input(x, axis)
    if not _has_kernels(array):
        terms = np.exp(array - array.max(axis, keepdims=True))
        return terms / terms.sum(axis, keepdims=True)
    axis = _kernel_axis(array, axis)
    result, has_zeros = _cpu._softmax_and_zeros(_plan("softmax", x=array, axis=axis))
    if has_zeros and result.itemsize > 2:
        _restore_subnormals(result, array, axis)
    return result.astype(dtype.type, copy=False)


@with_keyword_hints
def log_softmax(x: ArrayLike, axis: Axes = None) -> Floats:
    """Log-probabilities from logits: `x - logsumexp(x)` over `axis`.

    Parameters
    ----------
    x
        An array of any shape.
    axis
        The axis to normalise along, or a tuple of axes. By default, the whole array.

    Returns
    -------
    An array in the shape of `x`.

    Examples
    --------
    >>> from cyloss.special import log_softmax
    >>> log_softmax([1000.0, 1000.0]).round(4).tolist()
    [-0.6931, -0.6931]
    """
    array, dtype = _softmax_input(x, axis)
    if not _has_kernels(array):
        return _direct_log_softmax(array, axis)
    axis = _kernel_axis(array, axis)
    result = np.asarray(plain_functions.log_softmax(array, axis=axis), dtype.type)
    # A sample that holds +inf is all NaN from the kernel, so its first entry reveals it. SciPy
    # gives -inf for its finite entries.
    firsts = [slice(1 if axis is None else None)] * array.ndim
    for each in () if axis is None else axis if isinstance(axis, tuple) else (axis,):
        firsts[each] = slice(1)
    is_nan = np.isnan(result[(*firsts, ...)])
    if np.count_nonzero(is_nan):
        _recompute(result, is_nan, axis, _direct_log_softmax, array)
    return _scalar_if_0d(result)


def _direct_sum(a: np.ndarray, b: np.ndarray, axis: Axes) -> Any:
    terms = np.exp(a)  # a complex infinity would get a NaN from its product with 1
    return np.where(b == 1, terms, b * terms).sum(axis, keepdims=True)


def _tiny_logsumexp(a: np.ndarray, b: np.ndarray, size: np.ndarray, axis: Axes) -> Any:
    """Refines `size`, a logsumexp near 0, as log(1 + t) = t where the other terms t are tiny."""
    top = np.where(b == 0, -np.inf, a).max(axis, keepdims=True)
    rest = _direct_sum(np.where(a < top, a, -np.inf), b, axis)
    tail = top + rest * np.sign(np.where(a == top, b, 0).sum(axis, keepdims=True))
    return np.where(abs(tail) < _TINY_LOGARITHMS[size.itemsize], tail, size)


def _sign(z: np.ndarray) -> np.ndarray:
    """`z / abs(z)`, or 0. Before NumPy 2, `np.sign` gives the sign of the real part."""
    with np.errstate(all="ignore"):
        return np.where(z.imag == 0, np.sign(z), z / abs(z))


def _numpy_logsumexp(a: np.ndarray, b: np.ndarray, axis: Axes, has_sign: bool) -> tuple[Any, Any]:
    """The logarithm of the sum, or of its size if `has_sign`, and the sum's sign."""
    a = np.where(b == 0, -np.inf, a)
    top = a.real.max(axis, keepdims=True, initial=-np.inf)
    with np.errstate(all="ignore"):
        total = _direct_sum(a - top, b, axis)
        return top + np.log(abs(total) if has_sign else total), _sign(total)


def _logsumexp_dtype(given: list[Any], arrays: list[Any]) -> np.dtype[Any]:
    """Returns the dtype of SciPy's result. A Python number takes the precision of a float array."""
    numbers = bool, int, float, complex
    dtypes = [array.dtype for each, array in zip(given, arrays) if type(each) not in numbers]
    dtype = np.result_type(*dtypes) if dtypes else np.dtype(float)
    dtype = np.dtype(float if dtype.kind in "biu" else dtype.type)  # in native byte order
    return np.promote_types(dtype, np.complex64) if complex in map(type, given) else dtype


@overload
def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: Literal[False] = False,
) -> Floats: ...
@overload
def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    *,
    return_sign: Literal[True],
) -> tuple[Floats, Floats]: ...
@overload
def logsumexp(a: ArrayLike, axis: Axes = None, *args: Any, **kwargs: Any) -> Any: ...


@with_keyword_hints  # type: ignore[misc]
def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """`log(sum(b * exp(a)))` over `axis`, computed without overflow.

    Parameters
    ----------
    a
        An array of any shape.
    axis
        The axis to sum over, or a tuple of axes. By default, the whole array.
    b
        Factors for the terms, which broadcast with `a` and may be negative. By default, 1.
    keepdims
        Whether to keep the summed axes, with length 1.
    return_sign
        Whether to return the sum's sign too. Without it, a negative sum gives NaN.

    Returns
    -------
    An array in the shape of `a` and `b` broadcast together, without the summed axes, or a NumPy
    scalar if no axis is left. With `return_sign`, a pair of these: `log(abs(sum))` and the sign.

    Examples
    --------
    >>> from cyloss.special import logsumexp
    >>> round(float(logsumexp([0.0, 0.0], b=[1, 3])), 6)
    1.386294
    """
    x, weights = _numeric_array("a", a), None if b is None else _numeric_array("b", b)
    if b is None and not return_sign and x.dtype.char in "fd" and x.ndim and x.size:
        plan = _plan("logsumexp", x=x, axis=axis, keepdims=bool(keepdims))
        result = _cpu._ordinary_logsumexp(plan, _TINY_LOGARITHMS[x.itemsize])
        if result is not None:
            return result
    dtype = _logsumexp_dtype([x] if b is None else [a, b], [x, weights])
    if weights is not None:
        x, weights = np.broadcast_arrays(x.astype(dtype, copy=False), weights)
    if x.ndim == 0:
        x, weights = x[None], None if weights is None else weights[None]
    factors = np.broadcast_to(dtype.type(1), x.shape) if weights is None else weights
    if _has_kernels(x):
        size, sign = plain_functions.logsumexp(
            x, axis=axis, weights=weights, keepdims=True, return_sign=True
        )
    else:
        size, sign = _numpy_logsumexp(x, factors, axis, return_sign)
    if _has_kernels(x) and x.size:
        is_tiny = abs(size) < _TINY_LOGARITHMS[size.itemsize]
        if np.count_nonzero(is_tiny):
            exponents = x.astype(size.dtype, copy=False)
            _recompute(size, is_tiny, axis, _tiny_logsumexp, exponents, factors, size)
    # Where the result is not finite, SciPy gives that of the naive formula.
    is_special = ~np.isfinite(size)
    if weights is not None and not return_sign and _has_kernels(x):
        is_special |= sign < 0
    if x.size == 0:
        size[...], sign[...] = -np.inf, -1
    elif np.count_nonzero(is_special):
        total = np.zeros(size.shape, dtype)
        _recompute(total, is_special, axis, _direct_sum, x.astype(dtype, copy=False), factors)
        total = total[is_special]
        with np.errstate(all="ignore"):
            size[is_special] = np.log(abs(total) if return_sign else total)
        sign[is_special] = _sign(total)
    if not keepdims:
        size, sign = size.squeeze(axis), sign.squeeze(axis)
    size, sign = (each.astype(dtype, copy=False) for each in (size, sign))
    return (_scalar_if_0d(size.real), _scalar_if_0d(sign)) if return_sign else _scalar_if_0d(size)


expit, log_expit = new_expit_and_log_expit(_cpu._ufunc_runner)
