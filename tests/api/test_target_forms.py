"""Broadcast weights and targets, ignored and smoothed targets, and an alpha for each class."""

import re

import numpy as np
import pytest
from support.catalog import (
    BCE,
    BCEL,
    CLASS_AXIS,
    DENSE_ELEMENTWISE,
    FLOATS,
    FOCAL,
    PRECISIONS,
    REDUCTIONS,
    VARIANT,
    call,
    each_dtype,
    each_variant,
    signed,
    weights,
)
from support.checks import assert_same_bits, check
from support.layouts import fortran, sliced
from support.reference import evaluate

import cyloss

BINARY = [variant for variant in DENSE_ELEMENTWISE if variant.takes("label_smoothing")]
FOCALS = [variant for variant in VARIANT.values() if variant.name == FOCAL]


def refused(device, made, message, error=ValueError):
    with pytest.raises(error, match=re.escape(message)):
        made.run(device)


@each_variant(CLASS_AXIS)
def test_a_sample_weight_of_length_one_repeats(device, variant):
    for axis, shapes in (2, [(3, 1), (1, 4), (1, 1), (3, 1, 1)]), (1, [(3, 1), (1, 1, 5)]):
        for shape in shapes:
            check(device, variant.make((3, 4, 5), axis=axis, sample_weight=weights(shape)))


def test_a_repeated_weight_is_named_by_its_own_index(device):
    made = VARIANT["sce"].make((3, 4, 5))
    refused(device, made.but(sample_weight=np.array([[1], [1], [-1]])), "sample_weight[2, 0] is -1")
    refused(device, made.but(sample_weight=np.array([[1, 1, -1, 1]])), "sample_weight[0, 2] is -1")
    refused(device, made.but(sample_weight=np.ones(4)), "shape (3, 4), or 1 for any of those")


def test_the_linear_loss_repeats_a_sample_weight_too():
    hidden, layer, labels = signed((3, 4, 6)), signed((5, 6), 3), np.arange(12).reshape(3, 4) % 5
    each_row = np.array([[2.0], [0], [1]])
    loss, (d_hidden, *_) = cyloss.linear_cross_entropy.value_and_grad(
        hidden, layer, labels, sample_weight=each_row
    )
    unfused = call("softmax_cross_entropy", hidden @ layer.T, labels, sample_weight=each_row)
    value, gradient = evaluate(unfused.name, *unfused.arrays, **unfused.options)
    assert loss == pytest.approx(float(value.value), rel=1e-12)
    np.testing.assert_allclose(d_hidden, (gradient.value @ layer).astype(float), rtol=1e-10)


@each_variant(DENSE_ELEMENTWISE)
def test_a_scalar_target(device, variant):
    for target in 1, 0.25, np.array(False), np.float32(1):
        check(device, variant.make((7, 33)).but(target=target))
    refused(device, variant.make((7, 33)).but(target=2), "targets is 2; expected")


@each_variant(DENSE_ELEMENTWISE)
def test_one_channel_pairs_with_none(device, variant):
    made, mask = variant.make((3, 1, 3, 5), reduction="none"), weights((3, 3, 5))
    check(device, made.but(target=made.target[:, 0], sample_weight=mask))
    check(device, made.but(target=made.target[:, 0], weight=mask))
    check(device, made.but(prediction=made.prediction[:, 0]))
    made.target[2, 0, 1, 4] = 7
    refused(device, made.but(target=made.target[:, 0]), "targets[2, 1, 4] is 7")


@each_variant(DENSE_ELEMENTWISE)
@pytest.mark.parametrize(
    ("ignored", "dtype"),
    [(255, np.uint8), (-1, np.int64), (np.nan, np.float64), (np.nan, np.float16), (0.1, float)],
)
def test_an_ignored_target_is_masked_and_leaves_the_divisor(device, variant, ignored, dtype):
    shape = 9, 131
    made = variant.make(shape, ignore_index=ignored)
    is_ignored = signed(shape) > 0.5
    target = np.where(is_ignored, ignored, made.target).astype(dtype)
    made = made.but(target=target, prediction=np.where(is_ignored, -np.inf, made.prediction))
    for reduction in REDUCTIONS:
        check(device, made.but(reduction=reduction))
    check(device, made.but(weight=weights(131), target=sliced(target)))
    check(device, made.but(sample_weight=weights(9), prediction=fortran(made.prediction)))
    check(device, made.but(sample_weight=1e-200 * weights(9)))
    check(device, made.but(target=np.full(shape, ignored, dtype)))


@each_dtype(PRECISIONS)
def test_only_the_ignored_value_is_let_through(device, dtype):
    for ignored, bad in [(255, 254), (255, np.nan), (np.nan, -1), (1, 1.00002), (0, -2e-5)]:
        made = call(BCEL, np.zeros(3, dtype), np.array([ignored, 0.5, bad]), ignore_index=ignored)
        refused(device, made, f"[0, 1], or ignore_index ({ignored})")
        refused(device, made, "targets[2] is")
    made = call(BCEL, np.zeros(2, dtype), np.array([255, 1]), ignore_index=255)
    refused(device, made.but(sample_weight=np.array([-1, 1])), "sample_weight[0] is -1")
    refused(device, made.but(ignore_index="255"), "ignore_index is '255'; expected", TypeError)


def test_focal_labels_take_another_ignore_index(device):
    made = VARIANT["focal_labels"].make((37, 5), ignore_index=255)
    refused(device, made, "labels[3] is -1; expected a whole number from 0 to 5, or 255 to ignore")
    check(device, made.but(target=made.target.astype(np.uint8)))


@each_variant(BINARY)
@each_dtype(FLOATS)
def test_smoothing(device, variant, dtype):
    for smoothing in 0.1, 1e-7, 1:
        check(device, variant.make((9, 131), dtype, label_smoothing=smoothing, reduction="none"))


@each_dtype(PRECISIONS)
def test_a_slight_smoothing_keeps_its_digits(device, dtype):
    for name, prediction in (BCEL, [80, -80]), (BCE, [1, 0]):
        options = {"label_smoothing": 1e-9, "reduction": "none"}
        value, _ = check(device, call(name, np.array(prediction, dtype), [1, 0], **options))
        np.testing.assert_allclose(value, 5e-10 * (80 if name == BCEL else 100), rtol=1e-5)


@each_variant(FOCALS)
def test_an_alpha_for_each_class(device, variant):
    for shape, dtype in [((37, 5), np.float32), ((3, 4, 131), np.float64), ((9, 1), np.float16)]:
        alpha = np.linspace(1, 0, shape[-1])
        made = variant.make(shape, dtype, alpha=alpha)
        check(device, made)
        check(device, made.but(prediction=fortran(made.prediction), alpha=alpha.tolist()))


def test_equal_alphas_are_that_number(device):
    made = VARIANT["focal_soft"].make((37, 5), reduction="none")
    assert_same_bits(made.but(alpha=np.full(5, 0.25)).run(device), made.but(alpha=0.25).run(device))


def test_bad_alphas(device):
    made = VARIANT["focal"].make((4, 3))
    for bad in 1.5, 1 + 1e-12, -1e-60, np.nan:
        message = f"alpha[1] is {bad}; expected a number in [0, 1]"
        refused(device, made.but(alpha=np.array([0, bad, 1])), message)
    refused(
        device, made.but(alpha=np.ones(4)), "alpha has shape (4,); expected one weight for each"
    )


@pytest.mark.parametrize(
    ("name", "labels", "options", "expected"),
    [
        (BCEL, [1, 0, 0, 0, 255], {"ignore_index": 255}, np.log(1 / 3)),
        (BCEL, [1, 0, 0, np.nan], {"ignore_index": np.nan}, np.log(1 / 2)),
        (BCEL, [0, 0], {"label_smoothing": 0.2}, np.log(1 / 9)),
        (FOCAL, [[1, 1], [0, 0]], {"alpha": [0.5, 0.8], "gamma": 0}, np.log([1, 4])),
        (
            FOCAL,
            [1, 2, 9],
            {"alpha": [0.5, 0.8], "gamma": 0, "background": 0, "ignore_index": 9},
            np.log([1, 4]),
        ),
    ],
)
def test_a_boosters_initial_score_follows_them(name, labels, options, expected):
    score = cyloss.boosting.initial_score(getattr(cyloss, name), labels, **options)
    np.testing.assert_allclose(score, expected, atol=1e-12)
