"""The documented call for each ported operator, against that operator's own formula.

The formulas are kept as naive as their originals. They run in extended precision, on input mild
enough for that to make up for it, with the entries that reach each operator's clamp added.
"""

import numpy as np
import pytest
from support.catalog import BCE, CE, FOCAL, PRECISIONS, call, each_dtype, signed, weights
from support.checks import assert_between, permitted
from support.reference import Exact, widen, working_dtype

FLT_MIN = float(np.finfo(np.float32).tiny)


def assert_ported(result, formula, dtype, magnitude=None):
    exact = Exact(formula, abs(formula) if magnitude is None else magnitude, 0)
    ends = permitted(exact, working_dtype(np.empty(0, dtype)), np.dtype(dtype))
    assert_between(result, ends, "port")


def uniform(shape, dtype, seed=0):
    return np.random.default_rng(seed).uniform(0.01, 0.99, shape).astype(dtype)


def one_hot(labels, classes, axis):
    return np.concatenate([labels == each for each in range(classes)], axis)


def logarithm(x):
    with np.errstate(divide="ignore"):
        return np.log(x)


@each_dtype([np.float16, *PRECISIONS])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_oneflow_binary_cross_entropy(device, dtype, is_weighted):
    p, t = uniform((6, 7), dtype), uniform((6, 7), dtype, seed=1)
    p[0, :5], t[0, :5] = [0, 0, 1, 1, 0], [0, 1, 0, 1, 0.5]
    weight, dy = weights(p.shape).astype(dtype), signed(p.shape).astype(dtype)
    port = call(BCE, p, t, reduction="none", weight=weight if is_weighted else None, grad_output=dy)
    value, gradient = port.run(device), port.run(device, "grad")

    p, t, weight, dy = map(widen, (p, t, weight if is_weighted else 1, dy))
    loss = (t - 1) * np.maximum(logarithm(1 - p), -100) - t * np.maximum(logarithm(p), -100)
    assert_ported(value, weight * loss, dtype)
    assert_ported(gradient, weight * dy * (p - t) / np.maximum((1 - p) * p, 1e-12), dtype)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_paddle_log_softmax(device, dtype, axis):
    x, dy = signed((4, 5, 6)).astype(dtype), signed((4, 5, 6), seed=3).astype(dtype)
    x[0, 0, 0], x[1, 1, 1], x[2, 2, 2] = -200, -np.inf, -60
    y = call("log_softmax", x, axis=axis, shift_floor=-64).run(device)
    dx = call("log_softmax_grad", y, dy, axis=axis).run(device)

    x, dy, p = widen(x), widen(dy), np.exp(widen(y))
    shifted = np.maximum(x - x.max(axis, keepdims=True), -64)
    assert_ported(y, shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)), dtype)
    magnitude = abs(dy) + p * abs(dy).sum(axis, keepdims=True)
    assert_ported(dx, dy - p * dy.sum(axis, keepdims=True), dtype, magnitude)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("is_soft", [False, True])
def test_paddle_cross_entropy(device, dtype, is_soft):
    p, dy = uniform((4, 5, 3), dtype), signed((4, 3)).astype(dtype)
    labels = np.arange(12).reshape(4, 3) % 5
    labels[1, 1], p[0, 0, 0] = -100, 0
    t = uniform(p.shape, dtype, seed=1) if is_soft else one_hot(labels[:, None], 5, axis=1)
    port = call(CE, p, t if is_soft else labels, axis=1, reduction="none", grad_output=dy)
    value, gradient = port.run(device, "value_and_grad")

    p, t, dy = map(widen, (p, t, dy))
    tolerable = np.where(p == 0, -1e20, logarithm(p))
    assert_ported(value, -(t * tolerable).sum(axis=1), dtype)
    with np.errstate(divide="ignore"):
        assert_ported(gradient, -dy[:, None] * t / p, dtype)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("is_soft", [False, True])
def test_ngraph_cross_entropy(device, dtype, is_soft):
    p, dy = uniform((2, 4, 5), dtype), signed((2, 4, 1)).astype(dtype)
    labels = np.arange(8).reshape(2, 4, 1) % 5
    labels[1, 1], p[0, 0, 0] = -100, 0
    t = uniform(p.shape, dtype, seed=1) if is_soft else one_hot(labels, 5, axis=-1)
    port = call(CE, p, t if is_soft else labels, axis=-1, log_floor=None, reduction="none")
    value, gradient = port.but(grad_output=dy).run(device, "value_and_grad")

    p, t, dy = map(widen, (p, t, dy))
    loss = -(t * logarithm(p)).sum(axis=-1, keepdims=True)
    assert_ported(value[..., None] if is_soft else value, loss, dtype)
    with np.errstate(divide="ignore"):
        assert_ported(gradient, -dy * t / p, dtype)


def test_ngraphs_nan_from_zero_times_infinity_is_zero(device):
    port = call(CE, [[0.0, 1.0]], [[0, 1]], axis=-1, log_floor=None, reduction="none")
    value, gradient = port.run(device, "value_and_grad")
    assert (value.tolist(), gradient.tolist()) == ([0], [[0, -1]])


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("foreground", [0, 5])
@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2.0), (0.6, 1.5)])
def test_paddle_sigmoid_focal_loss(device, dtype, foreground, alpha, gamma):
    x, dy = (2 * signed((7, 4))).astype(dtype), signed((7, 4), seed=3).astype(dtype)
    labels = np.int32([[1], [0], [4], [-1], [2], [3], [0]])
    x[0, 0] = -200
    port = call(FOCAL, x, labels, alpha=alpha, gamma=gamma, reduction="none", grad_output=dy)
    port = port.but(background=0, fg_num=np.int32([foreground]), log_floor=np.log(FLT_MIN))
    value, gradient = port.run(device, "value_and_grad")

    x, dy = widen(x), widen(dy)
    is_own = labels == np.arange(4) + 1
    positive = is_own * alpha / max(foreground, 1)
    negative = (~is_own & (labels != -1)) * (1 - alpha) / max(foreground, 1)
    p = 1 / (1 + np.exp(-x))
    log_p = np.log(np.maximum(p, FLT_MIN))
    log_q = -x * (x >= 0) - np.log(1 + np.exp(x - 2 * x * (x >= 0)))
    positive, negative = positive * (1 - p) ** gamma, negative * p**gamma
    assert_ported(value, -positive * log_p - negative * log_q, dtype)
    slope = -positive * (1 - p - p * gamma * log_p) - negative * (log_q * (1 - p) * gamma - p)
    assert_ported(gradient, dy * slope, dtype)
