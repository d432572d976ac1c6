"""A mean does not depend on the scale of its weights, alone or multiplied together."""

import itertools

import numpy as np
import pytest
from support.catalog import (
    CLASS_WEIGHTED,
    GEOMETRIES,
    LOSSES,
    SCE,
    VARIANT,
    each_variant,
    labels,
    logits,
    row,
    weights,
)
from support.checks import check

import cyloss

# Every term of these has a class weight in it, as that of `z_loss` has not.
PROPORTIONAL = [
    *(each for each in CLASS_WEIGHTED if each.has_labels and "z_loss" not in each.options),
    row("sce_tempered", SCE, logits, labels, temperature=0.7),
    row("sce_only_capped", SCE, logits, labels, softcap=6.0),
]
ONE_CLASS_EACH = [each for each in PROPORTIONAL if "label_smoothing" not in each.options]
SCALES = [
    (np.float16, 1e-30),
    (np.float16, 1e30),
    (np.float32, 1e-37),
    (np.float32, 1e38),
    (np.float64, 1e-300),
    (np.float64, 1e300),
]
# Subnormal, too small for the dtype, or with a sum too large for it.
EXTREME_SCALES = [
    (np.float16, 1e-42),
    (np.float32, 1e-44),
    (np.float32, 1e-300),
    (np.float64, 1e-322),
    (np.float64, 5e307),
]
each_precision_and_its_limit = pytest.mark.parametrize(
    ("dtype", "huge"), [(np.float32, 1e38), (np.float64, 1e307)]
)


@each_variant(LOSSES)
@pytest.mark.parametrize(("dtype", "scale"), SCALES + EXTREME_SCALES)
def test_sample_weights(device, variant, dtype, scale):
    for shape, axis in GEOMETRIES:
        sample_weight = scale * weights(variant.loss_shape(shape, axis))
        check(device, variant.make(shape, dtype, axis, sample_weight=sample_weight))


@pytest.mark.parametrize(
    ("variant", "dtype", "scale"),
    [
        pytest.param(variant, dtype, scale, id=f"{variant.id}-{dtype.__name__}-{scale}")
        for variant in [*PROPORTIONAL, VARIANT["sce_capped"]]
        for dtype, scale in SCALES + EXTREME_SCALES * (variant in PROPORTIONAL)
    ],
)
def test_class_weights(device, variant, dtype, scale):
    for shape, axis in GEOMETRIES:
        check(device, variant.make(shape, dtype, axis, class_weight=scale * weights(shape[axis])))


@each_variant(PROPORTIONAL)
@each_precision_and_its_limit
def test_both_in_the_working_dtype(device, variant, dtype, huge):
    scales = [1e-5 / huge, huge**-0.6, huge**0.2, huge**0.6, huge]
    pairs = itertools.product(scales, repeat=2)
    for (by_sample, by_class), (shape, axis) in zip(pairs, itertools.cycle(GEOMETRIES)):
        sample_weight = (by_sample * weights(variant.loss_shape(shape, axis))).astype(dtype)
        class_weight = (by_class * weights(shape[axis])).astype(dtype)
        case = variant.make(shape, dtype, axis, sample_weight=sample_weight)
        check(device, case.but(class_weight=class_weight))


@each_variant(ONE_CLASS_EACH)
@each_precision_and_its_limit
def test_weights_that_span_the_whole_range(device, variant, dtype, huge):
    case, tiny = variant.make((4, 3), dtype), 1e-3 / huge
    for target, sample_weight, class_weight in [
        ([0, 1, 0, 1], [huge, 1 / huge, huge / 3, 2 / huge], [1 / huge, huge, 1]),
        ([0, 1, 0, 1], [huge, 1e-3, huge / 3, 2e-3], [tiny, 1, 1]),
        ([0, 1, 0, 1], None, [tiny, 3 * tiny, huge]),  # the heavy class is absent
        ([0, 1, 2, 1], [1e-3, 2e-3, huge, 1e-3], [1, 2, 0]),  # the heavy sample's has no weight
        ([0, 1, 2, 1], [tiny, 2 * tiny, huge, tiny], [1, 2, 0]),
        ([0, 1, 0, 1], [1, 1e-10, 1, 2e-10], [0, 1e8 / huge, 0]),
        ([0, 1, -100, 1], [tiny, 2 * tiny, huge, tiny], None),
    ]:
        check(
            device, case.but(target=target, sample_weight=sample_weight, class_weight=class_weight)
        )


@each_precision_and_its_limit
def test_sample_weights_beside_class_weights_that_do_not_cancel(device, dtype, huge):
    case = VARIANT["sce_dense"].make((9, 5), dtype, class_weight=1e-9 * weights(5))
    for scale in (huge, 1 / huge):
        check(device, case.but(sample_weight=scale * weights(9)))
    check(device, case.but(sample_weight=1e10 * weights(9), normalizer=1e8 / huge))


@each_variant(LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_normalizer_on_the_scale_of_the_weights(device, variant, reduction):
    for dtype, scale in EXTREME_SCALES:
        options = {"sample_weight": scale * weights(9), "normalizer": 2 * scale}
        check(device, variant.make((9, 5), dtype, reduction=reduction, **options))


@each_variant([VARIANT[id] for id in ("focal_labels", "sce_smooth", "softmax_focal")])
@pytest.mark.parametrize("shape", [(7001, 10), (2, 75001)], ids=str)
def test_on_threads_and_in_chunks(device, variant, shape):
    case = variant.make(shape, sample_weight=1e-60 * weights(shape[0]))
    check(
        device, case if variant.is_elementwise else case.but(class_weight=1e-60 * weights(shape[1]))
    )


@pytest.mark.parametrize("normalizer", [None, 1e-60])
def test_tiny_weights_hide_no_bad_input(device, normalizer):
    case = VARIANT["sce"].make((3, 4), sample_weight=[1e-60] * 3, normalizer=normalizer)
    before = case.prediction.copy()
    for change, message in [
        ({"target": [0, 4, 1]}, r"labels\[1\] is 4"),
        ({"sample_weight": [1e-60, 1e-60, -1e-60]}, r"sample_weight\[2\] is -1e-60"),
        ({"sample_weight": [1e-60, 1e60, 1e-60]}, r"sample_weight\[1\] is 1e\+60"),
    ]:
        with pytest.raises(ValueError, match=message):
            case.but(**change, out=case.prediction).run(device, "grad")
    assert np.array_equal(case.prediction, before)


def test_values_worked_by_hand(device):
    x, mean = np.array([[1.0, 0], [0, 2]]), 0.22009485
    single = x.astype(np.float32)
    for prediction, target, sample_weight, class_weight, expected in [
        (x, [0, 1], [1e200] * 2, [1e200] * 2, mean),
        (single, [0, 0], [1e-20] * 2, [1e-20, 1], 1 + mean),
        (single, [0, 1], [1e-40] * 2, None, mean),
    ]:
        options = {"sample_weight": sample_weight, "class_weight": class_weight}
        value = device.call(cyloss.softmax_cross_entropy, prediction, target, **options)
        assert value == pytest.approx(expected, rel=1e-6)
