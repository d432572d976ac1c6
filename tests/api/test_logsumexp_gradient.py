"""The kernel behind the gradient of `cyloss.torch.logsumexp`, and weights of any size."""

import numpy as np
import pytest
from support import reference
from support.catalog import FLOATS, GEOMETRIES, PRECISIONS, call, each_dtype, signed, without
from support.checks import assert_between, check, permitted

import cyloss
from cyloss._api.function import FUNCTIONS

LONG = [((2, 9000), -1), ((1, 70_001), -1), ((700, 40), 0), ((1, 7), -1)]


def logsumexp_grad(x, upstream, **options):
    return FUNCTIONS["logsumexp"].run({"x": x, "grad_output": upstream, **options})


def check_gradient(device, x, weights, upstream, axis=-1):
    options = {} if weights is None else {"weights": weights}
    gradient = device.call(logsumexp_grad, x, upstream, axis=axis, return_sign=True, **options)
    factors = np.broadcast_to(reference.rounded(1 if weights is None else weights, x), x.shape)
    rows = (np.moveaxis(each, axis, -1) for each in (reference.widen(x), factors))
    with np.errstate(all="ignore"):
        exact = reference.logsumexp_grad(*rows, reference.rounded(upstream, x))
    exact = exact.map(lambda part: np.moveaxis(part, -1, axis))
    assert_between(gradient, permitted(exact, reference.working_dtype(x), x.dtype), "gradient")


@each_dtype(FLOATS)
@pytest.mark.parametrize(("shape", "axis"), [*GEOMETRIES, *LONG], ids=str)
def test_ordinary_input(device, dtype, shape, axis):
    x, upstream = (9 * signed(shape)).astype(dtype), signed(without(shape, axis), 3)
    for weights in None, signed(shape, 4).round(1), signed(shape[-1:], 5) > -1:
        check_gradient(device, x, weights, upstream, axis)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("level", [0, 100, -3e5, 4e8, 2e9, -1e18, 3e30])
@pytest.mark.parametrize("shape", [(60, 3), (9, 70)], ids=str)
def test_extreme_weights_beside_large_logits(device, dtype, level, shape):
    rng, reach = np.random.default_rng(0), 100 if dtype is np.float32 else 980
    x = (level + 40 * signed(shape)).astype(dtype)
    weights = np.exp2(rng.uniform(-reach, reach, shape) * rng.uniform(size=(shape[0], 1)))
    check(device, call("logsumexp", x, weights=weights))
    check_gradient(device, x, weights * np.sign(signed(shape, 4)), np.ones(shape[0]))


@each_dtype(PRECISIONS)
def test_the_larger_weight_decides_the_sign_at_any_level(device, dtype):
    tiny, huge = np.finfo(dtype).tiny / 8, np.finfo(dtype).max
    weights = np.array([[-1e-13, 1e-3], [-1e12, 1e13], [-1e3, huge], [huge, huge], [tiny, tiny]])
    weights = weights.astype(dtype)
    for level in 2e9, 1e30:
        x = np.full(weights.shape, level, dtype)
        size, sign = device.call(cyloss.logsumexp, x, weights=weights, return_sign=True)
        np.testing.assert_allclose(size, level, rtol=1e-6)
        assert sign.tolist() == [1] * len(weights)


@pytest.mark.parametrize("weights", [None, np.array([1.0, 3.0])])
def test_a_value_that_is_not_finite_has_a_gradient_only_if_it_is_unused(device, weights):
    x = np.array([[-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    options = {} if weights is None else {"weights": weights}
    assert not device.call(logsumexp_grad, x, np.zeros(3), **options).any()
    assert np.isnan(device.call(logsumexp_grad, x, np.ones(3), **options)).all()
