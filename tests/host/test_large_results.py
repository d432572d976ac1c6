"""Results that are large enough to bypass the cache, and for kept blocks where NumPy has them."""

import numpy as np

import cyloss

CLASSES = 1024


def zeros():
    return np.zeros((9000, CLASSES), np.float32)  # 37 MB


def test_new_results():
    results = [cyloss.softmax(zeros()), cyloss.sigmoid(zeros())]
    assert (results[0] == 1 / CLASSES).all() and (results[1] == 0.5).all()


def test_a_hessian_in_place_beside_a_gradient_that_bypasses_the_cache(cpu):
    """The input is then checked in a dry run, which has no result."""
    x = zeros()
    out = np.ones_like(x), x
    gradient, hessian = cyloss.binary_cross_entropy_with_logits.grad_and_hess(
        x, np.ones_like(x), reduction="sum", out=out
    )
    assert (gradient == -0.5).all() and (hessian == 0.25).all()


def test_a_class_axis_hessian_in_place_beside_such_a_gradient(cpu):
    x = zeros()
    out, targets = (np.ones_like(x), x), np.full_like(x, 1 / CLASSES)
    gradient, hessian = cyloss.softmax_cross_entropy.grad_and_hess(
        x, targets, reduction="sum", out=out
    )
    assert not gradient.any()
    np.testing.assert_allclose(hessian[::7], (CLASSES - 1) / CLASSES**2, rtol=1e-5)
