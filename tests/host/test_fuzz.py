"""Seeded calls that start valid and are then spoiled at random, in any argument.

Each returns the reference's answer or raises TypeError or ValueError, and changes no input. So
that refusing proves nothing, each refused call is followed by a valid one, which must be answered.
"""

import inspect
import os
import random

import numpy as np
from linear import test_linear
from outcomes import arrays_of
from support import reference
from support.catalog import (
    BCE,
    CE,
    INTEGERS,
    REDUCTIONS,
    VARIANTS,
    bfloat16,
    each_variant,
    function_named,
    methods_of,
    signed,
    weights,
)
from support.checks import assert_between, check, describe, expected, snapshot
from support.layouts import LAYOUTS

import cyloss

CALLS = int(os.environ.get("FUZZ_CALLS", 150))  # for each variant and instruction set
INF, NAN = np.inf, np.nan
FLOATS = [np.float16, np.float32, np.float64, *([bfloat16] if bfloat16 else [])]
DTYPES = [*FLOATS, *INTEGERS, np.bool_, np.longdouble, np.complex64, "U3", "m8[s]"]
LENGTHS = [0, 1, 1, 2, 2, 3, 3, 4, 5, 8, 17, 33]
SPECIAL_VALUES = [0, -0.0, 1, -1, 0.5, 2, 255, -100, 1e-7, 90, -800, 6e4, 2.0**40, INF, -INF, NAN]
OPTION_VALUES = [
    *[None, True, False, 0, 1, -1, 2, 3, -100, 255, 2**31, 2**63, -(2**63) - 1, 10**400],
    *[0.0, -0.0, 0.5, 1.0, -3.5, 7.0, INF, -INF, NAN, np.float16(0.5), np.int8(1), np.array(0.25)],
    *[*REDUCTIONS, "cpu", "", "1", b"1", 1j, [], [1], (0, 1), {}, object(), np.ones(3), ...],
]


def random_shape(rng, lowest_rank=0):
    return tuple(rng.choice(LENGTHS) for _ in range(rng.randint(lowest_rank, 3)))


def starting_call(rng, variant):
    shape = list(random_shape(rng, 1))
    axis = -1 if variant.is_elementwise else rng.randrange(-len(shape), len(shape))
    shape[axis] = max(shape[axis], 2)
    shape, options = tuple(shape), {}
    if variant.is_loss:
        loss_shape = variant.loss_shape(shape, axis)
        options["reduction"] = rng.choice(REDUCTIONS)
        if rng.random() < 0.4:
            options["sample_weight"] = weights(loss_shape)
        if rng.random() < 0.4:
            options["grad_output"] = signed(loss_shape if options["reduction"] == "none" else ())
    return variant.make(shape, rng.choice(FLOATS), axis, rng.randrange(2**32), **options)


def cast(values, dtype):
    """Without wrapping round to integers that float64, and so the call, cannot tell apart."""
    values = np.asarray(values).astype(np.float64)
    return np.array(abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype)


def other_dtype(rng, array):
    return cast(array, rng.choice(DTYPES))


def other_layout(rng, array):
    return rng.choice(LAYOUTS)(array) if array.ndim else array


def other_shape(rng, array):
    shape = list(array.shape)
    at = rng.randint(0, len(shape))
    shape[at : at + rng.randint(0, 1)] = rng.choice([[], [1], [1], [rng.choice(LENGTHS)]])
    shape = rng.choice([shape, shape, shape[::-1], random_shape(rng)])
    # Flat, since NumPy 1.19 cannot resize to no axes.
    size = int(np.prod(shape))
    return np.resize(array if array.size else np.ones(1, array.dtype), size).reshape(shape)


def special_values(rng, array):
    array = array.copy()
    for _ in range(rng.randint(1, 3) if array.size else 0):
        value = cast(rng.choice(SPECIAL_VALUES), array.dtype)
        start = rng.randrange(array.size)
        array.flat[start : start + rng.choice([1, 1, 40])] = value
    return array


def keywords_of(function):
    """But for `out`, which changes what it is given, and those that change what comes back."""
    is_loss = hasattr(function, "value_and_grad")
    parameters = inspect.signature(function.grad if is_loss else function).parameters.values()
    return [
        each.name
        for each in parameters
        if each.default is not each.empty and each.name not in ("out", "wrt", "return_sign")
    ]


def spoiled(rng, call):
    arrays = {key: array for key, array in arrays_of(call).items() if array.dtype.kind in "biufV"}
    if arrays and rng.random() < 0.7:
        key = rng.choice(sorted(arrays))
        change = rng.choice([other_dtype, other_layout, other_shape, *[special_values] * 2])
        return call.but(**{key: change(rng, arrays[key])})
    keyword = rng.choice(keywords_of(function_named(call.name)))
    if keyword.endswith("weight") and rng.random() < 0.7:
        shape = call.prediction.shape
        return call.but(**{keyword: weights(rng.choice([shape, shape[:1], shape[-1:], ()]))})
    return call.but(**{keyword: rng.choice(OPTION_VALUES)})


def varied(rng, call):
    """Changed in a way that leaves it valid."""
    key, array = rng.choice(sorted(arrays_of(call).items()))
    changes = [other_layout, lambda rng, array: cast(array, rng.choice(FLOATS))]
    if key == "prediction" and call.name not in (BCE, CE):
        changes.append(special_values)
    return call.but(**{key: rng.choice(changes)(rng, array)})


def is_refused(device, call, method):
    try:
        call.run(device, method)
    except (TypeError, ValueError):
        return True
    return False


def check_without_classes(device, call):
    """The reference takes a maximum, which needs a class. These sums have no terms."""
    result = call.run(device, call.methods[-1])
    if call.name == "logsumexp":
        assert np.all(result == -INF)
    elif call.name == "label_scores":  # whose labels can only have been ignored
        assert np.all(result.T == [0, 0, -1])
    elif call.name in reference.PLAIN:
        assert result.shape == call.prediction.shape
    else:
        assert not np.any(result[0])
        assert result[1].shape == call.prediction.shape


def check_answer(device, call):
    options = {key: item for key, item in call.options.items() if key not in ("device", "stream")}
    call = call._replace(options=options)
    axis, shape = options.get("axis", -1), np.array(call.prediction.shape)
    if axis is None:
        axis = -1 if "scores" in call.name or call.name in reference.CLASS_AXIS else slice(None)
    elif not isinstance(axis, tuple):
        axis = int(axis)
    has_classes = call.name not in (*reference.ELEMENTWISE, *reference.MAPS)
    if has_classes and not shape[list(axis) if isinstance(axis, tuple) else axis].all():
        check_without_classes(device, call)
        return
    keys = "grad_output", "d_log_prob", "d_entropy"
    upstreams = {key: reference.widen(options[key]) for key in keys if options.get(key) is not None}
    if all(np.isfinite(each).all() for each in upstreams.values()):
        check(device, call)
        return
    # An upstream gradient that is not finite leaves its own samples' gradients open, and no others.
    check(device, call.but(**dict.fromkeys(upstreams)))
    as_nan = {key: np.where(np.isfinite(each), each, NAN) for key, each in upstreams.items()}
    is_loss = "grad" in call.methods
    ends = expected(call.but(**as_nan))[is_loss]
    gradient = call.run(device, "grad" if is_loss else "__call__")
    is_open = np.isnan(ends[0])
    assert_between(np.where(is_open, ends[0], gradient), ends, "the other samples' gradients")


@each_variant(VARIANTS)
def test_any_call_is_right_or_refused(cpu, variant):
    answered = 0
    for index in range(CALLS):
        rng = random.Random(f"{variant.id} {index}")
        call = valid = starting_call(rng, variant)
        with np.errstate(all="ignore"):
            for _ in range(rng.randint(1, 3)):
                call = spoiled(rng, call)
            for _ in range(rng.randint(1, 3)):
                valid = varied(rng, valid)
        before = snapshot(call)
        try:
            methods = methods_of(call.name) if is_refused(cpu, call, "__call__") else call.methods
            refusals = [is_refused(cpu, call, method) for method in methods]
            assert snapshot(call) == before
            # The value alone takes no grad_output, so it may pass where the gradients do not.
            assert len(set(refusals[1:] if "grad_output" in call.options else refusals)) <= 1
            call = valid if any(refusals) else call
            check_answer(cpu, call)
            answered += not any(refusals)
        except Exception as error:
            raise AssertionError(f"call {index}: {describe(call)}") from error
    assert CALLS / 5 < answered < CALLS  # of the spoiled ones


def linear_call(rng):
    arrays = test_linear.make(random_shape(rng)[:2], rng.choice(FLOATS), rng.choice(LENGTHS[1:]), 3)
    return arrays, {"reduction": rng.choice(REDUCTIONS)}


def spoiled_linear_call(rng):
    """The layer keeps values whose products are exact, which its reference relies on."""
    arrays, options = linear_call(rng)
    for _ in range(rng.randint(1, 2)):
        index = rng.randrange(len(arrays))
        if rng.random() < 0.3:
            keyword = rng.choice(keywords_of(cyloss.linear_cross_entropy)[1:])  # past `bias`
            options[keyword] = rng.choice(OPTION_VALUES)
        elif arrays[index].dtype.kind in "biufV":
            changes = [other_dtype, other_layout, other_shape] + [special_values] * (index == 2)
            arrays[index] = rng.choice(changes)(rng, arrays[index])
    return arrays, options


def test_any_call_of_the_linear_loss_is_right_or_refused():
    answered = 0
    for index in range(4 * CALLS):
        rng = random.Random(index)
        with np.errstate(all="ignore"):
            arrays, options = spoiled_linear_call(rng)
        before = test_linear.contents(arrays, options)
        try:
            cyloss.linear_cross_entropy.value_and_grad(*arrays, **options)
        except (TypeError, ValueError):
            assert test_linear.contents(arrays, options) == before
            arrays, options = linear_call(rng)
            test_linear.check(*(other_layout(rng, array) for array in arrays), **options)
            continue
        options.pop("device", None), options.pop("stream", None)
        if (
            options.get("grad_output") is None
            or np.isfinite(np.float64(options["grad_output"])).all()
        ):
            test_linear.check(*arrays, **options)
            answered += 1
    assert 4 * CALLS / 3 < answered < 4 * CALLS  # of the spoiled ones
