"""The softmax family over the whole array or a tuple of axes, and logsumexp's weights and sign."""

import itertools
import tracemalloc

import numpy as np
import pytest
from support import reference
from support.catalog import FLOATS, PRECISIONS, VARIANT, call, each_dtype, each_variant, signed
from support.checks import assert_between, assert_same_bits, check, permitted
from support.layouts import LAYOUTS, fortran, sliced

import cyloss

NAMES = "softmax log_softmax_floor softmax_grad log_softmax_grad logsumexp logsumexp_weighted"
FAMILY = [VARIANT[name] for name in NAMES.split()]
INF, NAN = np.inf, np.nan


def over(variant, shape, axis, dtype=np.float32):
    return variant.make(shape, dtype).but(axis=axis)


@each_variant(FAMILY)
def test_every_set_of_axes(device, variant):
    subsets = [each for size in range(5) for each in itertools.combinations(range(4), size)]
    for axis, dtype in zip([None, (-1, 0), *subsets], itertools.cycle(PRECISIONS)):
        made = over(variant, (3, 1, 9, 5), axis, dtype)
        check(device, made)
        if variant.name == "logsumexp":
            check(device, made.but(keepdims=True))


@each_variant(FAMILY)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(device, variant, layout):
    for axis in None, (0, 2), (1, 2), (0, 1):
        made = over(variant, (4, 7, 19), axis)
        check(device, made.but(prediction=layout(made.prediction)))
        if variant.target:
            check(device, made.but(target=layout(made.target)))


@each_variant(FAMILY)
def test_out(device, variant):
    for axis, layout in itertools.product([None, (0, 2), (1, 2)], [np.copy, fortran, sliced]):
        made = over(variant, (4, 7, 19), axis)
        expected = made.run(device)
        if np.ndim(expected):
            out = layout(np.zeros_like(expected))
            assert made.but(out=out).run(device) is out
            assert_same_bits(out, expected)
        if variant.name != "logsumexp":
            assert_same_bits(made.but(out=made.prediction).run(device), expected)


@each_variant(FAMILY)
def test_no_axes_and_no_elements(device, variant):
    made = over(variant, (1,), None)
    scalars = {key: item[0] for key, item in made.options.items() if np.ndim(item)}
    target = None if made.target is None else made.target[0]
    check(device, made.but(prediction=made.prediction.reshape(()), target=target, **scalars))
    empty = over(variant, (0, 3, 2), (1, 2)).run(device)
    assert empty.shape == ((0,) if variant.name == "logsumexp" else (0, 3, 2))


def test_an_empty_sum_is_zero(device):
    for weights in None, np.ones(2):
        options = {"axis": (1, 2), "weights": weights, "return_sign": True}
        size, sign = device.call(cyloss.logsumexp, np.zeros((2, 0, 2)), **options)
        assert (size.tolist(), sign.tolist()) == ([-INF] * 2, [0] * 2)


@pytest.mark.parametrize(
    ("axis", "error", "message"),
    [
        ((0, -2), ValueError, r"axis is \(0, -2\); expected no axis twice"),
        ((0, 2), ValueError, "axis is 2, but x has shape"),
        ((0, None), TypeError, "axis is None; expected an integer"),
    ],
)
def test_bad_axes(axis, error, message):
    with pytest.raises(error, match=message):
        cyloss.softmax(np.zeros((2, 3)), axis)


@pytest.mark.parametrize(
    ("axis", "order"), [(None, "C"), (None, "F"), ((1, 2), "C"), ((0, 1), "F")]
)
def test_axes_that_follow_each_other_in_memory_are_not_copied(axis, order):
    x = np.zeros((64, 64, 64), np.float32, order)
    tracemalloc.start()
    try:
        cyloss.softmax(x, axis, out=x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.size


def check_signed(device, x, weights, axis=-1):
    size, sign = device.call(cyloss.logsumexp, x, axis, weights=weights, return_sign=True)
    factors = np.broadcast_to(reference.rounded(weights, x), x.shape)
    with np.errstate(all="ignore"):
        rows = (np.moveaxis(each, axis, -1) for each in (reference.widen(x), factors))
        exact, signs = reference.signed_logsumexp(*rows)
    working = reference.working_dtype(x)
    assert_between(size, permitted(exact.map(lambda part: part[..., 0]), working, working), "size")
    assert_same_bits(sign + 0, signs[..., 0].astype(working) + 0)
    check(device, call("logsumexp", x, axis=axis, weights=weights))


@each_dtype(FLOATS)
def test_signed_weights_that_broadcast(device, dtype):
    for shape, axis in [((70, 5), 1), ((5, 131), 1), ((3, 6, 19), 1), ((2, 9000), 1)]:
        x = (3 * signed(shape)).astype(dtype)
        for weights in signed(shape, 3), signed(shape[-1:], 4), np.array(-2), np.int8([3]):
            check_signed(device, x, weights, axis)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("width", [2, 40, 9000])
def test_hard_weights(device, dtype, width):
    info = np.finfo(dtype)
    tiny, huge, gap = float(info.tiny), float(info.max), -1.3 * np.log(float(info.tiny))
    cases = [
        # x, weights, the logarithm of the sum's size, and its sign
        ([NAN, 1], [0, 2], 1 + np.log(2), 1),
        ([INF, 1], [0, -1], 1, -1),
        ([1e4, 1], [0, 1], 1, 1),
        ([NAN, INF], [0, 0], -INF, 0),
        ([-INF, -INF], [1, -2], -INF, 0),
        ([5, 5], [3, -3], -INF, 0),
        ([INF, 1], [-1, 5], INF, -1),
        ([INF, INF], [2, 1], INF, 1),
        ([INF, INF], [2, -1], NAN, NAN),
        ([NAN, 1], [1, 1], NAN, NAN),
        ([0, 1], [NAN, 1], NAN, NAN),
        ([0, 1], [INF, 1], NAN, NAN),
        ([0, -40], [1, 1], np.exp(-40), 1),
        ([0, -40], [1, -1], -np.exp(-40), 1),
        ([0, 0], [huge, huge], np.log(huge) + np.log(2), 1),
        ([0, 0], [-tiny / 4, 0], np.log(tiny / 4), -1),
        ([gap, 0], [tiny, huge], np.log(huge), 1),
    ]
    x, weights = np.full((2, len(cases), width), NAN, dtype)
    weights[...] = 0
    x[:, [0, -1]], weights[:, [0, -1]], sizes, signs = zip(*cases)
    for axis, turn in (1, np.asarray), (0, lambda array: array.T.copy()):
        size, sign = device.call(
            cyloss.logsumexp, turn(x), axis, weights=turn(weights), return_sign=True
        )
        np.testing.assert_allclose(size, sizes, rtol=1e-5 if dtype is np.float32 else 2e-13)
        np.testing.assert_array_equal(sign, signs)
        alone = device.call(cyloss.logsumexp, turn(x), axis, weights=turn(weights))
        assert_same_bits(alone, np.where(sign < 0, NAN, size).astype(dtype))


def test_the_sign_without_weights(device):
    x = np.array([[0, 1], [-INF, -INF], [INF, 0], [NAN, 0]])
    size, sign = device.call(cyloss.logsumexp, x, return_sign=True)
    assert_same_bits(size, device.call(cyloss.logsumexp, x))
    np.testing.assert_array_equal(sign, [1, 0, 1, NAN])


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", reference.MAPS)
def test_the_sigmoid_over_its_whole_range(device, name, dtype):
    sizes = [*np.geomspace(1e-7, 800, 500), 0, 6e4, INF, NAN]
    check(device, call(name, np.array([sizes, np.negative(sizes)]).astype(dtype)))
    check(device, call(name, np.array(-3, dtype)))
