"""Weights, masks, divisors and upstream gradients."""

import numpy as np
import pytest
from support.catalog import (
    CLASS_AXIS,
    CLASS_WEIGHTED,
    ELEMENTWISE,
    GEOMETRIES,
    LABELLED,
    LOSSES,
    PRECISIONS,
    REDUCTIONS,
    SCE,
    VARIANT,
    call,
    each_dtype,
    each_variant,
    signed,
    weights,
)
from support.checks import check

each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)
GARBAGE = [np.nan, np.inf, -np.inf, 255, -7.5]


def spoiled(array, where):
    array = array.copy()
    array[where] = np.resize(GARBAGE, array[where].shape)
    return array


def spoiled_samples(array, is_masked, axis):
    return spoiled(array, np.broadcast_to(np.expand_dims(is_masked, axis), array.shape))


@each_variant(ELEMENTWISE)
@pytest.mark.parametrize(
    ("keyword", "shapes"),
    [
        ("weight", [(), (4,), (4, 1), (4, 4), (4, 1, 1), (4, 1, 4), (4, 4, 4)]),
        ("sample_weight", [(4,), (4, 4), (4, 1, 1), (1, 4, 1), (1, 1, 4), (4, 4, 4)]),
    ],
    ids=["weight", "sample_weight"],
)
@each_reduction
def test_elementwise_weight_shapes(device, variant, keyword, shapes, reduction):
    # A cube, so that only the rule can tell which axes a weight goes with.
    for shape in shapes:
        check(device, variant.make((4, 4, 4), reduction=reduction, **{keyword: weights(shape)}))


@pytest.mark.parametrize("shape", [(), (4,), (4, 1), (4, 4)], ids=str)
@pytest.mark.parametrize("keyword", ["weight", "sample_weight"])
def test_pos_weight_shapes(device, shape, keyword):
    options = {"pos_weight": weights(shape, seed=5), keyword: weights(4)}
    check(device, VARIANT["bcel_soft"].make((4, 4), **options))


@each_variant(CLASS_AXIS)
@each_dtype(PRECISIONS)
@each_reduction
def test_class_and_sample_weights(device, variant, dtype, reduction):
    for shape, axis in GEOMETRIES:
        case = variant.make(shape, dtype, axis, reduction=reduction)
        case = case.but(sample_weight=weights(variant.loss_shape(shape, axis)))
        if variant in CLASS_WEIGHTED:
            check(device, case.but(class_weight=weights(shape[axis], seed=5)))
            case = case.but(class_weight=None)
        check(device, case)


@each_variant(LOSSES)
@each_reduction
def test_normalizer_replaces_the_divisor(device, variant, reduction):
    case = variant.make((9, 5), reduction=reduction)
    check(device, case.but(normalizer=7))
    check(device, case.but(normalizer=0.3, sample_weight=weights(9), grad_output=2.5))


@each_variant(LOSSES)
@each_reduction
def test_scalar_grad_output(device, variant, reduction):
    for upstream in (-2.5, 3, 0, np.float32(0.5), np.array(1e-3)):
        check(device, variant.make((9, 5), reduction=reduction, grad_output=upstream))


@each_variant(LOSSES)
def test_grad_output_broadcasts_to_the_loss(device, variant):
    case = variant.make((3, 4, 5), axis=1, reduction="none")
    last = variant.loss_shape((3, 4, 5), 1)[1:]
    for shape in [(1,), (5,), (3, *last), (1, *last), (3, *np.ones_like(last))]:
        check(device, case.but(grad_output=signed(shape)))


@each_variant(LOSSES)
@each_dtype([np.float16, *PRECISIONS])
@pytest.mark.parametrize(("shape", "axis"), [*GEOMETRIES, ((4, 5000), -1)], ids=str)
def test_what_has_no_weight_may_hold_garbage(device, variant, dtype, shape, axis):
    axis = -1 if variant.is_elementwise else axis
    case = variant.make(shape, dtype, axis)
    mask = weights(np.delete(shape, axis)) != 0
    if not variant.target:
        targets = [None]
    elif variant.has_labels:
        targets = [np.where(mask, case.target, 2**40), spoiled(case.target * 1.0, ~mask)]
    else:
        targets = [spoiled_samples(case.target, ~mask, axis)]
    upstream = spoiled(signed(variant.loss_shape(shape, axis)), ~mask)
    case = case.but(prediction=spoiled_samples(case.prediction, ~mask, axis), sample_weight=mask)
    check(device, case.but(target=targets[0]))
    check(device, case.but(target=targets[-1], reduction="none", grad_output=upstream))


@each_variant(ELEMENTWISE)
@pytest.mark.parametrize("keyword", ["weight", "sample_weight"])
def test_single_elements_of_no_weight_may_hold_garbage(device, variant, keyword):
    weight = weights((37, 5))
    case = variant.make(weight.shape, **{keyword: weight})
    case = case.but(prediction=spoiled(case.prediction, weight == 0))
    if not variant.has_labels:
        case = case.but(target=spoiled(case.target, weight == 0))
    check(device, case)
    check(device, case.but(reduction="none", grad_output=spoiled(weight, weight == 0)))


@each_variant(LABELLED)
@each_dtype(PRECISIONS)
@pytest.mark.parametrize(("shape", "axis"), [*GEOMETRIES, ((4, 5000), -1)], ids=str)
def test_ignored_samples_may_hold_garbage(device, variant, dtype, shape, axis):
    axis = -1 if variant.is_elementwise else axis
    case = variant.make(shape, dtype, axis)
    is_ignored = case.target < 0
    assert is_ignored.any()
    case = case.but(prediction=spoiled_samples(case.prediction, is_ignored, axis))
    upstream = spoiled(signed(variant.loss_shape(shape, axis)), is_ignored)
    check(device, case)
    check(device, case.but(reduction="none", grad_output=upstream))


@each_variant(LOSSES)
def test_a_zero_grad_output_gives_a_zero_gradient_even_at_nan(device, variant):
    for shape, axis in GEOMETRIES:
        case = variant.make(shape, axis=axis, reduction="none")
        upstream = np.zeros(variant.loss_shape(shape, axis))
        case = case.but(prediction=np.full_like(case.prediction, np.nan))
        assert not case.but(grad_output=upstream).run(device, "grad").any()
        assert not case.but(grad_output=0.0, reduction="sum").run(device, "grad").any()
        if "grad_and_hess" in case.methods:
            assert not np.any(case.but(grad_output=upstream).run(device, "grad_and_hess"))


@each_variant(LOSSES)
def test_a_zero_divisor_gives_zero(device, variant):
    case = variant.make((9, 5))
    cases = [case.but(sample_weight=np.zeros(9))]
    with_nan = case.but(prediction=np.full_like(case.prediction, np.nan), normalizer=0)
    cases += [
        each.but(reduction=name)
        for each in (case.but(normalizer=0), with_nan)
        for name in REDUCTIONS
    ]
    if variant.has_labels:
        cases.append(case.but(target=np.full(9, -1 if variant.is_elementwise else -100)))
    if variant.has_labels and variant in CLASS_WEIGHTED:
        # With smoothing the sum above the divisor is not zero.
        cases.append(case.but(target=np.full(9, 1), class_weight=[1, 0, 1, 1, 1]))
    for each in cases:
        value, gradient = check(device, each)
        assert not np.any(value)
        assert not gradient.any()


@pytest.mark.parametrize("classes", [3, 200])
@pytest.mark.parametrize("fill", [np.nan, np.inf, -np.inf])
def test_a_sample_whose_weighted_targets_are_zero_costs_nothing(device, classes, fill):
    x, class_weight = np.full((2, classes), fill, np.float32), np.arange(classes)
    for target in ([0, 0], np.zeros(x.shape), np.eye(classes)[[0, 0]]):
        check(device, call(SCE, x, target, class_weight=class_weight, reduction="none"))
