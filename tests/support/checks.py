"""Hold a call to everything that is promised of any call."""

import pickle
from functools import lru_cache

import numpy as np

from support import lent_reference, reference
from support.optional import HAS_EXTENDED_PRECISION

RELATIVE_BOUND = {"float32": 1e-5, "float64": 2e-13}


def permitted(exact, working, dtype):
    """The lowest and highest results of `dtype` that are within the error bound.

    Rounding the two ends covers 16-bit results, which are rounded once, and overflow to infinity.
    """
    with np.errstate(all="ignore"):
        error = RELATIVE_BOUND[working.name] * exact.magnitude
        error = error + reference.WIDE(np.finfo(working).tiny) * exact.flushable
        error = np.where(np.isfinite(exact.value), error, 0)
        ends = np.asarray(exact.value - error), np.asarray(exact.value + error)
        first = working if dtype.itemsize == 2 else dtype  # there is no direct cast to bfloat16
        return [end.astype(first).astype(dtype) for end in ends]


def assert_between(result, ends, what):
    result = np.asarray(result)
    assert (result.shape, result.dtype) == (ends[0].shape, ends[0].dtype), what
    result, low, high = (array.astype(np.float64) for array in (result, *ends))
    is_right = np.where(np.isnan(low), np.isnan(result), (low <= result) & (result <= high))
    if not is_right.all():
        wrong = np.argwhere(~is_right)
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what}: {len(wrong)} of {result.size} wrong; "
            f"at {at}, {result[at]} is outside [{low[at]}, {high[at]}]"
        )


def assert_same_bits(first, second, what=""):
    """But for which NaN it is, which nothing promises."""
    first, second = np.asarray(first), np.asarray(second)
    assert (first.shape, first.dtype) == (second.shape, second.dtype), what
    bits = f"u{first.itemsize}"
    is_same = (first.view(bits) == second.view(bits)) | ((first != first) & (second != second))
    assert is_same.all(), f"{what}: {first[~is_same][:3]} against {second[~is_same][:3]}"


def is_reduced(call):
    return call.name not in reference.PLAIN and call.options.get("reduction") != "none"


def is_per_sample(call):
    return call.name in reference.CLASS_AXIS or call.name in ("logsumexp", "label_scores")


def expected(call):
    """The permitted ranges of the value and of the gradient (None for a plain function)."""
    return expected_of_pickled(pickle.dumps(call))[:2]


def expected_hessian(call):
    return expected_of_pickled(pickle.dumps(call))[2]


# Extended precision is most of the suite's time, so devices share it, over all the calls of a test.
@lru_cache(maxsize=128)
def expected_of_pickled(pickled):
    holds_own_format = HAS_EXTENDED_PRECISION and b"f16" in pickled  # NumPy's name for longdouble
    if lent_reference.ADDRESS and not holds_own_format:
        return lent_reference.ask(pickled)
    call = pickle.loads(pickled)
    value, *derivatives = reference.evaluate_with_hessian(call.name, *call.arrays, **call.options)
    working = reference.working_dtype(call.prediction)
    dtype = reference.result_dtype(call.prediction)
    value_dtype = np.dtype(float) if is_reduced(call) else working if is_per_sample(call) else dtype
    ranges = [each and permitted(each, working, dtype) for each in derivatives]
    return permitted(value, working, value_dtype), *ranges


def describe(call):
    def brief(item):
        if isinstance(item, np.ndarray):
            return f"{item.dtype.name}{list(item.shape)} strides {item.strides}"
        return str(item)[:60]

    options = [f"{key}={brief(item)}" for key, item in call.options.items()]
    return f"{call.name}({', '.join([*map(brief, call.arrays), *options])})"


def snapshot(call):
    inputs = [*call.arrays, *(item for key, item in call.options.items() if key != "out")]
    return [item.tobytes() for item in inputs if isinstance(item, np.ndarray)]


def assert_array_like(result, prediction, what):
    if np.ndim(result) == 0:
        assert isinstance(result, np.generic), what
        return
    assert type(result) is np.ndarray, what
    for order in ("C_CONTIGUOUS", "F_CONTIGUOUS"):
        if isinstance(prediction, np.ndarray) and prediction.flags[order]:
            assert result.flags[order], what


def check(device, call):
    """Run each method and return (value, gradient), once these hold.

    Results are within the bound and of the right type, dtype, shape and order; the fused methods
    give the bits of the separate ones; and no input has changed.
    """
    what, before = describe(call), snapshot(call)
    value_range, gradient_range = expected(call)

    value, gradient = call.run(device), None
    assert_between(value, value_range, f"value of {what}")
    if is_reduced(call):
        assert type(value) is float, what
    else:
        assert_array_like(value, None if is_per_sample(call) else call.prediction, what)

    if gradient_range:
        gradient = call.run(device, "grad")
        assert_between(gradient, gradient_range, f"gradient of {what}")
        assert_array_like(gradient, call.prediction, what)
        fused_value, fused_gradient = call.run(device, "value_and_grad")
        assert type(fused_value) is type(value), what
        assert_array_like(fused_gradient, call.prediction, what)
        assert_same_bits(fused_value, value, f"fused value of {what}")
        assert_same_bits(fused_gradient, gradient, f"fused gradient of {what}")

    if "grad_and_hess" in call.methods:
        fused_gradient, hessian = call.run(device, "grad_and_hess")
        assert_same_bits(fused_gradient, gradient, f"gradient beside the Hessian of {what}")
        assert_between(hessian, expected_hessian(call), f"Hessian of {what}")
        assert_array_like(fused_gradient, call.prediction, what)
        assert_array_like(hessian, call.prediction, what)

    is_unchanged = snapshot(call) == before
    assert is_unchanged, f"{what} wrote to an input"
    return value, gradient
