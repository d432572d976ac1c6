"""Ordinary input: every operation, dtype, reduction, axis and keyword."""

import numpy as np
import pytest
from support.catalog import (
    ALONG_AXIS,
    CLASS_AXIS,
    DENSE_ELEMENTWISE,
    FLOATS,
    GEOMETRIES,
    LOSSES,
    PRECISIONS,
    REDUCTIONS,
    VARIANT,
    VARIANTS,
    each_dtype,
    each_variant,
    signed,
    weights,
)
from support.checks import check


@each_variant(VARIANTS)
@each_dtype(FLOATS)
def test_each_reduction(device, variant, dtype):
    for shape, axis in GEOMETRIES:
        call = variant.make(shape, dtype, axis)
        check(device, call)
        for reduction in REDUCTIONS if variant.is_loss else []:
            check(device, call.but(reduction=reduction))


@each_variant(ALONG_AXIS)
@pytest.mark.parametrize("shape", [(6,), (4, 4), (3, 1, 5), (2, 3, 4, 5), (2, 3, 2, 3, 2)], ids=str)
def test_each_axis(device, variant, shape):
    options = {"reduction": "none"} if variant.is_loss else {}
    for axis in range(-len(shape), len(shape)):
        if shape[axis] > 1 or variant.has_labels or not variant.is_loss:
            check(device, variant.make(shape, axis=axis, **options))


@each_variant(ALONG_AXIS)
def test_the_default_axis_is_the_last(device, variant):
    is_dense_loss = variant.takes("targets") and not variant.has_labels
    images = [] if variant.is_loss and not variant.has_labels else [(2, 3, 4, 5)]
    for shape in [(4, 4)] if is_dense_loss else [(4,), (4, 4), (2, 3, 4), *images]:
        call = variant.make(shape)
        del call.options["axis"]
        check(device, call)


@each_variant(DENSE_ELEMENTWISE)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (2, 3, 1, 4, 2)], ids=str)
def test_elementwise_ranks(device, variant, shape):
    for reduction in REDUCTIONS:
        check(device, variant.make(shape, reduction=reduction))


@each_variant(VARIANTS)
@pytest.mark.parametrize(("shape", "axis"), [((0, 3), 1), ((2, 0, 3), 2), ((2, 3, 0), 1)], ids=str)
def test_no_samples(device, variant, shape, axis):
    if variant.is_elementwise and variant.has_labels:
        shape = np.moveaxis(np.empty(shape), axis, -1).shape
    call = variant.make(shape, axis=axis)
    check(device, call)
    if variant.is_loss:
        check(device, call.but(reduction="none"))


OWN_KEYWORDS = [
    *[("bce", {"log_floor": floor}) for floor in (None, -1.5, 0)],
    *[("ce", {"log_floor": floor}) for floor in (None, -1.5, 0)],
    *[("ce_dense", {"log_floor": floor}) for floor in (None, -1.5)],
    *[("focal_soft", {"log_floor": floor}) for floor in (-1.5, 0)],
    *[("focal_soft", {"alpha": alpha}) for alpha in (0, 1e-9, 0.5, 1 - 1e-9, 1)],
    *[("focal", {"gamma": gamma}) for gamma in (0, 1e-3, 0.5, 1, 3, 4, 5, 7.5, 40)],
    *[("focal_soft", {"gamma": gamma}) for gamma in (0, 0.5, 1, 2, 3, 12)],
    *[("focal_labels", {"fg_num": n}) for n in (0, 0.5, 7, np.int32([7]), np.float32(3))],
    *[("sce", {"label_smoothing": eps}) for eps in (1e-9, 0.5, 1)],
    *[("sce_dense", {"label_smoothing": eps}) for eps in (1e-9, 1 - 1e-9, 1)],
    *[(id, {"temperature": 0.3}) for id in ("sce", "sce_smooth", "sce_dense_smooth")],
    *[(id, {"softcap": 4.0}) for id in ("sce", "sce_dense")],
    *[(id, {"z_loss": 0.2}) for id in ("sce_smooth", "sce_dense_smooth")],
    *[("softmax_focal", {"gamma": gamma}) for gamma in (0, 1e-3, 1, 2, 3, 40)],
    ("kl", {"temperature": 1}),
    *[("log_softmax", {"shift_floor": floor}) for floor in (-64, -0.5, 0)],
    *[("distil", {"beta": beta}) for beta in (1e-60, 1e-4, 0.5, 1 - 1e-4, 1 - 1e-16, 1)],
    ("distil", {"temperature": 2}),
    ("entropy", {"temperature": 1}),
    ("scores", {"temperature": 0.3}),
    ("log_softmax_tempered", {"shift_floor": None}),
    *[(id, {"temperature": 0.3}) for id in ("softmax_grad", "log_softmax_grad")],
    ("logsumexp", {"keepdims": True}),
]


@pytest.mark.parametrize(("id", "options"), OWN_KEYWORDS, ids=str)
@each_dtype(PRECISIONS)
def test_own_keywords(device, id, options, dtype):
    for shape, axis in GEOMETRIES:
        call = VARIANT[id].make(shape, dtype, axis, **options)
        check(device, call)
        if VARIANT[id].is_loss:
            check(device, call.but(reduction="none"))


@each_variant(CLASS_AXIS)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_per_sample_arguments_may_keep_a_class_axis_of_length_one(device, variant, axis):
    call = variant.make((4, 4, 4), axis=axis, reduction="none")
    arguments = {"sample_weight": weights((4, 4)), "grad_output": signed((4, 4))}
    if variant.has_labels:
        arguments["target"] = call.target
    expanded = {key: np.expand_dims(array, axis) for key, array in arguments.items()}
    check(device, call.but(**expanded))
    for key in arguments:
        check(device, call.but(**{**arguments, key: expanded[key]}))


@each_variant(DENSE_ELEMENTWISE)
@pytest.mark.parametrize("keyword", ["weight", "sample_weight"])
@pytest.mark.parametrize("flat", [(7,), (3, 3)], ids=str)
def test_a_column_pairs_with_a_vector(device, variant, keyword, flat):
    for own, other in [(flat, (*flat, 1)), ((*flat, 1), flat)]:
        call = variant.make(own, reduction="none", **{keyword: weights(other)})
        if "pos_weight" in call.options:
            call = call.but(pos_weight=weights(other, seed=5))
        check(device, call.but(target=call.target.reshape(other)))


@each_variant([variant for variant in LOSSES if variant.is_elementwise and variant.has_labels])
@pytest.mark.parametrize("shape", [(5,), (9, 1), (9, 4), (2, 5, 3)], ids=str)
def test_focal_labels_may_be_a_column(device, variant, shape):
    call = variant.make(shape)
    check(device, call)
    check(device, call.but(target=call.target[..., None], reduction="none"))
