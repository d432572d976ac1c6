"""Input that could quietly give a wrong number gets the right one, or a clear error."""

import inspect

import numpy as np
import pytest
from support.catalog import (
    DENSE_ELEMENTWISE,
    GEOMETRIES,
    LOSSES,
    PRECISIONS,
    SCORES,
    SCORES_GRAD,
    VARIANT,
    VARIANTS,
    bfloat16,
    call,
    each_dtype,
    each_variant,
    methods_of,
)
from support.checks import assert_same_bits, check

import cyloss


@each_variant([VARIANT["entropy"], VARIANT["distil"]])
def test_images_need_an_axis(device, variant):
    check(device, variant.make((1, 2, 4, 8), axis=1))
    check(device, variant.make((2, 4, 8)).but(axis=None))
    with pytest.raises(ValueError, match=r"\(1, 2, 4, 8\) needs an explicit axis: pass axis=1"):
        variant.make((1, 2, 4, 8)).but(axis=None).run(device)


def test_distillation_refuses_one_class(device):
    with pytest.raises(ValueError, match="teacher_logits have shape .* one class on axis 1"):
        call("distillation_loss", np.array([[3.0]]), np.array([[-3.0]])).run(device)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("target", [[0, 1], [[1, 0], [0.5, 0.5]]], ids=["labels", "dense"])
def test_a_floor_bounds_the_gradient_of_cross_entropy(device, dtype, target):
    p = np.array([[0, 1], [1, 1e-30]], dtype)
    for floor in -36, -0.5, 0, np.log(np.finfo(dtype).tiny).item() - 0.5:
        options = {"log_floor": floor, "reduction": "sum", "grad_output": 1 / 8}
        _, gradient = check(device, call("cross_entropy", p, np.array(target), **options))
        assert gradient[0].tolist() == [pytest.approx(-np.exp(-floor) / 8, rel=1e-5), 0]


@each_variant(DENSE_ELEMENTWISE)
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("target_dtype", PRECISIONS)
def test_a_target_just_outside_its_range_counts_as_the_nearer_end(
    device, variant, dtype, target_dtype
):
    clean = variant.make((40, 33), dtype, reduction="none")
    if variant.takes("logits"):
        clean.prediction[:2] = [[np.inf], [-np.inf]]
    ends = clean.target.astype(target_dtype)
    excess = np.resize([2e-7, 9e-6, 0], ends.shape) * ((ends == 1) * 1.0 - (ends == 0))
    resized = clean.but(target=(ends + excess).astype(target_dtype))
    assert resized.target.min() < 0 and resized.target.max() > 1
    check(device, resized)
    for bad in 1.00002, -2e-5:
        resized.target[39, 2] = bad
        with pytest.raises(ValueError, match=r"targets\[39, 2\] is"):
            resized.run(device)


@pytest.mark.parametrize("id", ["softmax_grad", "log_softmax_grad"])
@pytest.mark.parametrize(("shape", "axis"), [*GEOMETRIES, ((1, 9), -1)], ids=str)
def test_a_softmax_of_nan_that_is_not_used_has_no_gradient(device, id, shape, axis):
    case = VARIANT[id].make(shape, axis=axis)
    case.prediction[0], case.target[0] = np.nan, 0
    assert not check(device, case)[0][0].any()


@each_dtype(PRECISIONS)
def test_the_subnormal_tail_of_the_sigmoid(cpu, dtype):
    limits = np.finfo(dtype)
    least = np.log(limits.tiny).item()
    x = np.linspace(least + 2, least - 40, 3000).astype(dtype)
    right, unit = np.exp(np.longdouble(x)).astype(dtype), np.longdouble(limits.tiny) * limits.eps
    for result in cyloss.sigmoid(x), -cyloss.log_sigmoid(-x):
        np.testing.assert_allclose(np.longdouble(result), right, rtol=4 * limits.eps, atol=unit)


@each_variant(LOSSES)
def test_a_normalizer_may_be_any_array_of_one_element(device, variant):
    case = variant.make((4, 3))
    keywords = ["normalizer", *["fg_num"] * variant.takes("fg_num")]
    fives = [np.array([5]), np.full((1, 1), 5, np.float16), np.array(5, np.uint8), [5], (5.0,)]
    for five in fives + ([np.array([5], bfloat16)] if bfloat16 else []):
        for keyword in keywords:
            assert_same_bits(*(case.but(**{keyword: n}).run(device) for n in (five, 5)))
    with pytest.raises(ValueError, match=r"normalizer has shape \(2,\); expected a number"):
        case.but(normalizer=np.array([5, 5])).run(device)


def test_the_normalizer_of_the_linear_loss():
    def loss(normalizer):
        return cyloss.linear_cross_entropy(np.zeros((1, 2)), np.eye(2), [0], normalizer=normalizer)

    assert (loss([4]), loss(np.array([0]))) == (pytest.approx(np.log(2) / 4), 0)


class Variable:
    """As one of a netCDF file, which converts itself to a masked array."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.array([0.0, 9.0], mask=[0, 1])


@pytest.mark.parametrize("source", [Variable(), [[Variable().__array__()]], [[0.0, np.ma.masked]]])
def test_a_mask_is_found_wherever_it_is(source):
    with pytest.raises(TypeError, match=r"x is a masked array.*x.filled\(-np.inf\)"):
        cyloss.logsumexp(source)


@each_variant({variant.name: variant for variant in VARIANTS}.values())
def test_an_unknown_keyword_names_the_function_and_our_keyword(variant):
    case, hints = variant.make((4, 3)), {"mystery": ""}
    if variant.takes("axis"):
        hints["dim"] = "; use axis"
    if variant.takes("keepdims"):
        hints["keepdim"] = "; use keepdims"
    if variant.is_loss and not variant.takes("weight"):
        hints["weight"] = (
            "; use " + "class_weight or " * variant.takes("class_weight") + "sample_weight"
        )
    name, methods = variant.name, methods_of(variant.name)
    if name == SCORES_GRAD:
        name, methods = SCORES, ["grad"]
    for method in methods:
        function = getattr(getattr(cyloss, name), method)
        for keyword, hint in hints.items():
            message = rf"^{name}\(\) got an unexpected keyword argument '{keyword}'{hint}$"
            with pytest.raises(TypeError, match=message):
                function(*case.arrays, **{keyword: 1})


def test_the_class_weights_of_pytorchs_linear_loss():
    assert "weight" in inspect.signature(cyloss.linear_cross_entropy).parameters
    with pytest.raises(TypeError, match="linear_cross_entropy.*'weight'; use class_weight or"):
        cyloss.linear_cross_entropy(np.zeros((1, 2)), np.eye(2), [0], weight=[1, 2])
