"""Each derivative is that of the library's own value or gradient, with no reference in between."""

import numpy as np
import pytest
from support.catalog import (
    HESSIAN_NAMES,
    LOSSES,
    REDUCTIONS,
    VARIANT,
    call,
    distributions,
    each_variant,
    probabilities,
    signed,
    weights,
)

SHAPE, AXIS, STEP = (2, 3, 2), 1, 1e-5


def assert_is_derivative(gradient, function, x):
    steps = STEP * np.eye(x.size).reshape(x.size, *x.shape)
    slopes = [(function(x + step) - function(x - step)) / (2 * STEP) for step in steps]
    # A central difference is off by about STEP**2 of the function's scale, not of each slope.
    assert abs(gradient.ravel() - slopes).max() < 1e-7 * abs(gradient).max()


@each_variant(LOSSES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_losses(device, variant, reduction):
    loss_shape = variant.loss_shape(SHAPE, AXIS)
    upstream = signed(loss_shape) if reduction == "none" else -1.5
    loss = variant.make(SHAPE, np.float64, AXIS, reduction=reduction, grad_output=upstream)
    loss = loss.but(sample_weight=weights(loss_shape))
    if variant.prediction in (probabilities, distributions):
        loss = loss.but(prediction=0.1 + 0.8 * loss.prediction)  # away from the poles
    assert_is_derivative(
        loss.run(device, "grad"),
        lambda x: np.sum(upstream * loss.but(prediction=x).run(device)),
        loss.prediction,
    )


@each_variant([each for each in LOSSES if each.name in HESSIAN_NAMES])
def test_hessians(device, variant):
    loss_shape = variant.loss_shape(SHAPE, AXIS)
    loss = variant.make(SHAPE, np.float64, AXIS, sample_weight=weights(loss_shape))
    loss = loss.but(reduction="none", grad_output=signed(loss_shape))
    if "softcap" in loss.options:
        loss = loss.but(softcap=None, z_loss=0)
    _, hessian = loss.run(device, "grad_and_hess")
    # Only the entry that was moved, so that the slopes are the diagonal.
    assert_is_derivative(
        hessian,
        lambda x: loss.but(prediction=x).run(device, "grad")[x != loss.prediction].item(),
        loss.prediction,
    )


@pytest.mark.parametrize("name", ["log_softmax", "softmax"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_plain_functions(device, name, axis):
    forward, upstream = VARIANT[name].make(SHAPE, np.float64, axis), signed(SHAPE)
    assert_is_derivative(
        call(f"{name}_grad", forward.run(device), upstream, axis=axis).run(device),
        lambda x: np.sum(upstream * forward.but(prediction=x).run(device)),
        forward.prediction,
    )
