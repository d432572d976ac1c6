"""Bad input raises the documented type, and the message says what was wrong and where."""

import re

import numpy as np
import pytest
from support.catalog import (
    BCE,
    BCEL,
    CE,
    CLASS_AXIS,
    CLASS_WEIGHTED,
    DENSE_ELEMENTWISE,
    ELEMENTWISE,
    FOCAL,
    GEOMETRIES,
    KL,
    LABELLED,
    LOSSES,
    NLL,
    PRECISIONS,
    SCE,
    SOFTMAX_FOCAL,
    VARIANT,
    VARIANTS,
    WITH_OUT,
    WITH_TARGETS,
    call,
    each_dtype,
    each_variant,
    parameters_of,
    weights,
)
from support.checks import check, snapshot
from support.devices import HAS_GPU
from support.layouts import c_order, fortran, read_only, reversed_axes
from support.optional import needs_extended_precision

import cyloss

INF, NAN = np.inf, np.nan
PLAIN = [variant for variant in WITH_OUT if not variant.is_loss]


def refuses(device, bad, error, *fragments, methods=None):
    """Each method raises `error`, with every fragment in the message, and writes to no input."""
    before = snapshot(bad)
    for method in methods or bad.methods:
        with pytest.raises(error) as caught:
            bad.run(device, method)
        for fragment in fragments:
            # Whole words, so that "x" is not found in "axis" nor "7" in "17".
            assert re.search(rf"(?<!\w){re.escape(fragment)}(?!\w)", str(caught.value)), fragment
    is_unchanged = snapshot(bad) == before
    assert is_unchanged


def planted(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def entry(name, index, value):
    return f"{name}[{', '.join(map(str, index))}] is {value}"


def last(array):
    return tuple(length - 1 for length in array.shape)


# Bad values in arrays.


@each_variant(LABELLED)
@pytest.mark.parametrize(
    "label",
    [*np.int64([200, -2, 2**32, -(2**63)]), *np.int32([200, -(2**31)]), 1.5, -0.5, 1e30, INF, NAN],
)
def test_bad_label(device, variant, label):
    for shape, axis in GEOMETRIES:
        good = variant.make(shape, axis=axis)
        at = last(good.target)
        bad = good.but(target=planted(good.target.astype(type(label)), at, label))
        for reduction in ("mean", "none"):
            refuses(device, bad.but(reduction=reduction), ValueError, entry("labels", at, label))
        check(device, good)


@each_variant(LABELLED)
def test_the_first_label_past_the_classes(device, variant):
    label = 6 if variant.is_elementwise else 5
    bad = variant.make((2, 5)).but(target=[0, label])
    refuses(device, bad, ValueError, entry("labels", [1], label))


@each_variant([variant for variant in CLASS_AXIS if variant.has_labels])
@pytest.mark.parametrize(
    ("labels", "ignore_index"),
    [
        (np.uint8([0, 156]), -100),
        (np.uint8([0, 255]), -1),
        (np.int8([0, -1]), 255),
        (np.uint32([0, 2**32 - 100]), -100),
        (np.int64([0, 2**32 - 100]), -100),
        (np.uint64([0, 2**64 - 100]), -100),
        (np.int64([0, 2**53 + 1]), 2**53),
        (np.int64([0, -100]), None),
        (np.int64([0, -100]), 255),
        (np.float64([0, 1 + 2**-40]), -100),
    ],
    ids=str,
)
def test_no_label_wraps_or_rounds_onto_another(device, variant, labels, ignore_index):
    bad = variant.make((2, 5), ignore_index=ignore_index).but(target=labels)
    refuses(device, bad, ValueError, entry("labels", [1], labels[1].item()))


@each_variant([variant for variant in WITH_TARGETS if not variant.has_labels])
@each_dtype([np.float16, *PRECISIONS])
def test_bad_dense_target(device, variant, dtype):
    for shape, axis in GEOMETRIES:
        good = variant.make(shape, dtype, axis)
        at = last(good.target)
        for value in [-1.0, INF, NAN, *([1.5, 255.0] if variant.is_elementwise else [])]:
            bad = good.but(target=planted(good.target, at, value))
            refuses(device, bad, ValueError, entry("targets", at, value))
        check(device, good)


@pytest.mark.parametrize(
    ("id", "value"),
    [
        *[(each.id, value) for each in DENSE_ELEMENTWISE for value in (1.00002, -2e-5, 1e60, 2)],
        *[(id, value) for id in ("nll_dense", "sce_dense") for value in (-1e-60, 1e60, -1)],
    ],
)
def test_targets_are_validated_before_they_are_rounded(device, id, value):
    target = planted(np.zeros((3, 4), type(value)), (1, 2), value)
    bad = VARIANT[id].make((3, 4), np.float32).but(target=target)
    refuses(device, bad, ValueError, entry("targets", (1, 2), value))


@pytest.mark.parametrize("id", ["bce", "ce", "ce_dense"])
@each_dtype([np.float16, *PRECISIONS])
def test_bad_probability(device, id, dtype):
    for shape, axis in GEOMETRIES:
        good = VARIANT[id].make(shape, dtype, axis)
        at = [0] * len(shape)
        at[axis] = shape[axis] - 1  # where the first label points
        for value in (-0.5, 1.5, INF, -INF):
            bad = good.but(prediction=planted(good.prediction, tuple(at), value))
            remedy = BCEL if id == "bce" else SCE
            refuses(device, bad, ValueError, entry("probabilities", at, value), remedy)
        check(device, good)


@pytest.mark.parametrize(
    ("name", "p", "target"),
    [
        (BCE, [[0.5, 1 + 2**-52]], [[0, 1]]),
        (BCE, [[0.5, -5e-324]], [[0, 0]]),
        (CE, [[0.5, 1.0101]], [1]),
        (CE, [[0.5, -5e-324]], [1]),
        (CE, [[0.5, -2.0]], [[1, 0]]),  # a dense row is read whole
    ],
    ids=str,
)
def test_probability_just_out_of_range(device, name, p, target):
    refuses(device, call(name, p, target), ValueError, entry("probabilities", (0, 1), p[0][1]))


@pytest.mark.parametrize(
    ("id", "keyword"),
    [
        *[(variant.id, "sample_weight") for variant in LOSSES],
        *[(variant.id, "weight") for variant in ELEMENTWISE],
        *[(variant.id, "class_weight") for variant in CLASS_WEIGHTED],
        ("bcel", "pos_weight"),
    ],
)
def test_bad_weight(device, id, keyword):
    # Sample 3 is ignored where there are labels, and its weight is checked all the same.
    for value in (-1.0, -1e-60, 1e60, INF, NAN):
        bad = VARIANT[id].make((5, 5), **{keyword: planted(weights(5), 3, value)})
        for reduction in ("mean", "none"):
            refuses(device, bad.but(reduction=reduction), ValueError, entry(keyword, [3], value))


@pytest.mark.parametrize("id", ["bce", "sce_dense"])
@pytest.mark.parametrize("layout", [c_order, fortran, reversed_axes])
def test_the_first_of_many_bad_values_is_named(device, id, layout):
    good = VARIANT[id].make((400, 300))
    target = planted(planted(good.target, np.s_[123:], -2), np.s_[123, :45], 0)
    bad = good.but(prediction=layout(good.prediction), target=layout(target))
    refuses(device, bad, ValueError, entry("targets", (123, 45), -2.0))


@each_variant(WITH_TARGETS)
def test_a_masked_bad_value_is_not_the_one_named(device, variant):
    good = variant.make((5, 4), sample_weight=[1, 0, 1, 1, 1])
    bad = good.but(target=planted(planted(good.target, 1, -5), 4, -7))
    fragment = "labels[4] is -7" if variant.has_labels else "targets[4, 0] is -7.0"
    refuses(device, bad, ValueError, fragment)


@pytest.mark.parametrize(
    ("bad", "fragment"),
    [
        (call(SCE, np.zeros((2, 3)), [[0], [7]]), "labels[1, 0] is 7"),
        (call(SCE, np.zeros((1, 3, 2)), [[[0, 7]]], axis=1), "labels[0, 0, 1] is 7"),
        (call(BCEL, np.zeros((2, 1)), [0, 7]), "targets[1] is 7"),
        (call(BCEL, np.zeros(2), [[0], [7]]), "targets[1, 0] is 7"),
        (call(BCEL, np.zeros((2, 3)), np.ones((2, 3)), weight=[[1], [-1]]), "weight[1, 0] is -1"),
    ],
    ids=lambda item: item if isinstance(item, str) else item.name,
)
def test_the_index_is_in_the_arguments_own_shape(device, bad, fragment):
    refuses(device, bad, ValueError, fragment)


@each_variant(LOSSES)
@pytest.mark.parametrize("shape", [(9, 5), (700, 100), (2, 35000)], ids=str)
def test_an_error_in_place_leaves_the_prediction_whole(device, variant, shape):
    good = variant.make(shape, reduction="sum")
    cases = [good.but(sample_weight=planted(np.ones(shape[0]), -1, -7))]
    if variant in WITH_TARGETS:
        cases.append(good.but(target=planted(good.target, last(good.target), -7)))
    if variant.name in (BCE, CE):
        cases.append(good.but(prediction=planted(good.prediction, -1, -7)))
    for bad in cases:
        refuses(device, bad.but(out=bad.prediction), ValueError, "-7", methods=bad.methods[1:])


# Bad shapes.


def zeros_call(name, prediction, target, **options):
    return call(name, np.zeros(prediction), np.zeros(target), **options)


@each_variant(DENSE_ELEMENTWISE)
@pytest.mark.parametrize("shape", [(1,), (3,), (1, 3), (3, 4), (12,), (4, 3, 1, 1)], ids=str)
def test_elementwise_targets_do_not_broadcast(device, variant, shape):
    refuses(device, zeros_call(variant.name, (4, 3), shape), ValueError, str(shape), "(4, 3)")


@pytest.mark.parametrize("name", [CE, NLL, SCE])
@pytest.mark.parametrize(
    ("prediction", "target", "options", "fragments"),
    [
        ((4, 3), (5,), {}, ["(5,)", "(4, 3)"]),
        ((4, 3), (), {}, ["(4, 3)"]),
        ((4, 3), (4, 2), {}, ["(4, 2)", "(4, 3)"]),
        ((4, 3), (3,), {}, ["(3,)", "axis=0"]),
        ((2, 3, 4, 5), (2, 4, 5), {}, ["(2, 4, 5)", "axis=1"]),
        ((2, 3, 4), (2, 3), {"axis": 0}, ["(2, 3)", "axis"]),
        ((2, 3, 3), (2, 3), {}, ["axis"]),  # both axis 1 and the last fit
        ((2, 3, 4), (2, 3, 4), {}, ["axis"]),
        ((3,), (3,), {}, ["axis"]),
        ((4, 1), (4, 1), {}, ["binary_cross_entropy"]),
        ((4, 1, 2), (4, 1, 2), {"axis": 1}, ["binary_cross_entropy"]),
        ((), (), {}, []),
        ((4, 3), (4,), {"axis": 2}, ["axis", "2"]),
        ((4, 3), (4,), {"axis": -3}, ["axis", "-3"]),
        ((4, 3), (4, 3), {"ignore_index": 0}, ["ignore_index", "0"]),
    ],
    ids=str,
)
def test_class_axis_shapes(device, name, prediction, target, options, fragments):
    refuses(device, zeros_call(name, prediction, target, **options), ValueError, *fragments)


def test_softmax_focal_loss_takes_no_dense_targets(device):
    refuses(device, zeros_call(SOFTMAX_FOCAL, (4, 3), (4, 3)), ValueError, "labels", "(4, 3)")
    with pytest.raises(ValueError, match=r"\(-100\)$"):  # with no hint to use them
        call(SOFTMAX_FOCAL, np.zeros((1, 3)), [0.5]).run(device)


@pytest.mark.parametrize("shape", [(4,), (4, 1)], ids=str)
def test_kl_divergence_takes_no_labels(device, shape):
    refuses(device, zeros_call(KL, (4, 3), shape), ValueError, "targets", SCE)


@pytest.mark.parametrize("shape", [(4,), (4, 1)], ids=str)
def test_focal_labels_need_a_background(device, shape):
    refuses(device, zeros_call(FOCAL, (4, 3), shape), ValueError, "background=0", "background=3")


@pytest.mark.parametrize("shape", [(3,), (4, 3)], ids=str)
def test_a_background_needs_labels(device, shape):
    refuses(device, zeros_call(FOCAL, (4, 3), shape, background=0), ValueError, str(shape))


@pytest.mark.parametrize(
    ("id", "keyword", "shapes"),
    [
        ("bce", "weight", [(4,), (2, 4, 3), (4, 2)]),
        ("bcel", "pos_weight", [(4,), (2, 4, 3)]),
        ("focal", "sample_weight", [(3,), (2, 4, 3), (4, 2)]),
        ("sce", "sample_weight", [(3,), (4, 3), (1, 4)]),
        ("nll_dense", "sample_weight", [(3,), (4, 3)]),
        ("sce", "class_weight", [(), (1,), (4,), (4, 3)]),
    ],
)
def test_weight_shapes(device, id, keyword, shapes):
    for shape in shapes:
        bad = VARIANT[id].make((4, 3), **{keyword: np.ones(shape)})
        refuses(device, bad, ValueError, keyword, str(shape))


@each_variant(LOSSES)
def test_bad_grad_output(device, variant):
    good = variant.make((4, 3))
    for reduction, upstream, error in [
        ("mean", np.ones(variant.loss_shape((4, 3))), ValueError),
        ("none", np.ones(5), ValueError),
        ("none", np.ones((2, 4, 3)), ValueError),
        ("mean", "one", TypeError),
        ("mean", 1j, TypeError),
    ]:
        bad = good.but(reduction=reduction, grad_output=upstream)
        refuses(device, bad, error, "grad_output", methods=bad.methods[1:])
    with pytest.raises(TypeError, match="grad_output"):
        device.call(getattr(cyloss, good.name), *good.arrays, **good.options, grad_output=1.0)


@each_variant([variant for variant in PLAIN if variant.takes("axis")])
def test_plain_function_axes(device, variant):
    good = variant.make((4, 3))
    refuses(device, good.but(axis=1.0), TypeError, "axis", "1.0")
    refuses(device, good.but(axis=[0, 1]), TypeError, "axis")
    refuses(device, good.but(axis=2), ValueError, "axis", "2")
    refuses(device, good.but(axis=-3), ValueError, "axis", "-3")


@each_variant([variant for variant in PLAIN if variant.takes("grad_output")])
@pytest.mark.parametrize("shape", [(), (3,), (4, 1), (4, 3, 1)], ids=str)
def test_plain_gradients_do_not_broadcast(device, variant, shape):
    refuses(device, zeros_call(variant.name, (4, 3), shape), ValueError, "grad_output", str(shape))


@each_variant(WITH_OUT)
def test_bad_out(device, variant):
    good = variant.make((4, 3), **({"reduction": "none"} if variant.is_loss else {}))
    for method in good.methods:
        like = good.run(device) if method == "__call__" else good.prediction
        for out, error, fragments in [
            (np.empty((2, *like.shape), like.dtype), ValueError, [str(like.shape)]),
            (np.empty(like.shape, np.float64), (TypeError, ValueError), ["float64", "float32"]),
            (like.tolist(), TypeError, ["list"]),
            (read_only(like), ValueError, []),
        ]:
            refuses(device, good.but(out=out), error, "out", *fragments, methods=[method])


@pytest.mark.parametrize("id", ["bcel", "sce"])
def test_bad_pair_of_outs(device, id):
    good = VARIANT[id].make((4, 3))
    x, memory = good.prediction, np.zeros((5, 3), np.float32)
    for out, error in [
        ((memory[:4], memory[1:]), ValueError),
        ((x, x), ValueError),
        ((x, memory), ValueError),
        ((None, read_only(x)), ValueError),
        ((x, np.empty((4, 3))), TypeError),
        ((None, x.tolist()), TypeError),
        ((x,), (TypeError, ValueError)),
        ((x, None, None), (TypeError, ValueError)),
    ]:
        refuses(device, good.but(out=out), error, "out", methods=["grad_and_hess"])
    with pytest.raises(TypeError, match="out"):
        device.call(getattr(cyloss, good.name).grad_and_hess, *good.arrays, out=memory[:2])
    bad = good.but(target=planted(good.target, -1, -7), out=(None, x))
    refuses(device, bad, ValueError, "-7", methods=["grad_and_hess"])


@each_variant(LOSSES)
def test_out_for_a_reduced_value(device, variant):
    bad = variant.make((4, 3), out=np.empty((), np.float32))
    refuses(device, bad, ValueError, "out", methods=["__call__"])


# Bad kinds of argument, and bad options.


@each_variant(VARIANTS)
@each_dtype([np.complex64, np.str_, "datetime64[s]"])
def test_arrays_that_are_not_real(device, variant, dtype):
    good = variant.make((4, 3))
    bad = good.but(prediction=np.zeros((4, 3), dtype))
    refuses(device, bad, TypeError, parameters_of(variant.name)[0])
    if variant.target:
        bad = good.but(target=np.zeros(good.target.shape, dtype))
        refuses(device, bad, TypeError, str(bad.target.dtype))
    if variant.is_loss:
        refuses(device, good.but(sample_weight=np.zeros(4, dtype)), TypeError, "sample_weight")


@needs_extended_precision
@each_variant(VARIANTS)
def test_predictions_wider_than_float64(device, variant):
    refuses(device, variant.make((4, 3), np.longdouble), TypeError, parameters_of(variant.name)[0])


@each_variant(LOSSES)
def test_masked_arrays(device, variant):
    good = variant.make((4, 3))
    arrays = {"prediction": good.prediction, "target": good.target, "sample_weight": np.ones(4)}
    for key, array in arrays.items():
        if array is not None:
            refuses(device, good.but(**{key: np.ma.array(array)}), TypeError, "sample_weight")


@each_variant(PLAIN)
def test_masked_arrays_in_plain_functions(device, variant):
    good = variant.make((4, 3))
    refuses(device, good.but(prediction=np.ma.array(good.prediction)), TypeError, "masked")


TEMPERED = ["sce", "kl", "distil", "entropy", "scores", "softmax", "log_softmax", "softmax_grad"]
BAD_OPTIONS = [
    # variants, keyword, wrong values, wrong kinds
    (["bce", "sce"], "reduction", ["avg", "Mean"], []),
    (["bce", "sce"], "normalizer", [-5e-324, -1.0, NAN, INF], ["2", 1j]),
    (["bce", "focal", "ce"], "log_floor", [0.5, NAN], ["low"]),
    (["log_softmax"], "shift_floor", [0.5, NAN], ["low"]),
    (["focal"], "alpha", [-0.1, 1.5, NAN], ["half"]),
    (["focal", "softmax_focal"], "gamma", [-1.0, NAN, INF], ["two", None]),
    (["focal_labels"], "background", [1, -1, 4], ["last", 0.5]),
    (["focal_labels"], "fg_num", [NAN], ["many"]),
    (["sce"], "label_smoothing", [-0.1, 1.5, NAN], ["some"]),
    (TEMPERED, "temperature", [0, -1.0, 1e-31, 1e31, INF, NAN], ["warm", None]),
    (["distil"], "beta", [-0.1, 1.5, NAN], ["half", None]),
    (["sce", "scores"], "softcap", [0, -1.0, 1e-31, 1e31, INF, NAN], ["high"]),
    (["sce"], "z_loss", [-1e-9, INF, NAN], ["some", None]),
    (["ce", "nll", "sce", "scores"], "ignore_index", [], ["pad", 1.5]),
    (["ce", "nll", "sce", "distil", "entropy", "scores"], "axis", [], ["last", 1.0, (1,)]),
    (["bce", "sce", "softmax"], "device", ["tpu"], [1.5]),
]


@pytest.mark.parametrize(
    ("id", "keyword", "value", "error"),
    [
        (id, keyword, value, error)
        for ids, keyword, wrong_values, wrong_kinds in BAD_OPTIONS
        for id in ids
        for values, error in [(wrong_values, ValueError), (wrong_kinds, TypeError)]
        for value in values
    ],
)
def test_bad_option(device, id, keyword, value, error):
    held = [str(value)] if error is ValueError else []
    refuses(device, VARIANT[id].make((4, 3)).but(**{keyword: value}), error, keyword, *held)


@pytest.mark.parametrize(
    ("id", "options"),
    [
        *[(each.id, {"weight": np.ones(3), "sample_weight": np.ones(4)}) for each in ELEMENTWISE],
        ("focal_labels", {"fg_num": 2, "normalizer": 2}),
        ("focal_labels", {"fg_num": np.array([1, 2])}),
    ],
)
def test_options_that_do_not_go_together(device, id, options):
    refuses(device, VARIANT[id].make((4, 3), **options), ValueError, *options)


@pytest.mark.parametrize("keyword", ["softcap", "z_loss"])
def test_options_that_have_no_hessian(device, keyword):
    bad = VARIANT["sce"].make((4, 3), **{keyword: 0.5})
    refuses(device, bad, ValueError, keyword, methods=["grad_and_hess"])


@each_variant(VARIANTS)
def test_unknown_keyword(device, variant):
    refuses(device, variant.make((4, 3), dim=1), TypeError, "dim")


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
@each_variant(VARIANTS)
def test_a_missing_gpu_is_an_error_not_a_fallback(cpu, variant):
    for name in ("cuda", "cuda:1"):
        refuses(cpu, variant.make((4, 3), device=name), RuntimeError)
