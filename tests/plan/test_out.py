"""`out`: separate, strided, the prediction itself, or overlapping an input."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.catalog import (
    GEOMETRIES,
    PRECISIONS,
    VARIANT,
    WITH_OUT,
    each_dtype,
    each_variant,
    weights,
)
from support.checks import assert_between, expected, expected_hessian, is_per_sample, snapshot
from support.layouts import WRITABLE, c_order, fortran, poisoned, sliced


def unreduced(variant, shape, dtype, axis):
    if not variant.is_loss:
        return variant.make(shape, dtype, axis)
    sample_weight = weights(variant.loss_shape(shape, axis))  # masked results must be written too
    return variant.make(shape, dtype, axis, reduction="none", sample_weight=sample_weight)


def check_out(device, call, method, out, ranges):
    hessian_range = expected_hessian(call) if method == "grad_and_hess" else None
    result = call.but(out=out).run(device, method)
    if method == "value_and_grad":
        value, result = result
        assert_between(value, ranges[0], "the value beside out")
    elif method == "grad_and_hess":
        result, hessian = result
        assert_between(hessian, hessian_range, "the Hessian beside out")
    assert result is out
    assert_between(out, ranges[method != "__call__"], f"out of {method}")


def methods_of_the_predictions_shape(call):
    return call.methods[1:] if is_per_sample(call) else call.methods


@each_variant(WITH_OUT)
@pytest.mark.parametrize("layout", WRITABLE)
def test_separate(device, variant, layout):
    for (shape, axis), dtype in zip(GEOMETRIES, [np.float32, np.float16, np.float64]):
        call = unreduced(variant, shape, dtype, axis)
        ranges, before = expected(call), snapshot(call)
        for method in call.methods:
            like = ranges[method != "__call__"][0]
            out = layout(poisoned(like.shape, like.dtype))
            check_out(device, call, method, out, ranges)
            if out.base is not None:
                out[...] = np.nan
                assert np.isnan(out.base).all(), "the gaps in out were written"
        assert snapshot(call) == before


@each_variant(WITH_OUT)
@each_dtype([np.float16, *PRECISIONS])
@pytest.mark.parametrize("layout", [c_order, fortran, sliced])
def test_in_place(device, variant, dtype, layout):
    for shape, axis in [*GEOMETRIES, ((3, 1100), -1)]:
        call = unreduced(variant, shape, dtype, axis)
        ranges = expected(call)
        for method in methods_of_the_predictions_shape(call):
            x = layout(call.prediction)
            check_out(device, call.but(prediction=x), method, x, ranges)


@each_variant([variant for variant in WITH_OUT if variant.name != "logsumexp"])
def test_in_place_on_chunked_and_threaded_rows(device, variant):
    call = variant.make((2, 35000))
    check_out(device, call, call.methods[-1], call.prediction, expected(call))


WITH_HESSIANS = [VARIANT[id] for id in ("bcel", "focal_labels", "sce_dense", "softmax_focal")]


def check_pair_of_outs(device, call, out, ranges):
    results = call.but(out=out).run(device, "grad_and_hess")
    for result, given, ends, what in zip(results, out, ranges, ["gradient", "Hessian"]):
        assert given is None or result is given
        assert_between(result, ends, what)


@each_variant(WITH_HESSIANS)
@pytest.mark.parametrize("layout", WRITABLE)
def test_a_pair_of_outs(device, variant, layout):
    geometries = [*GEOMETRIES, ((3, 4500), -1)]
    for (shape, axis), dtype in zip(geometries, [np.float32, np.float16, np.float64, np.float32]):
        call = unreduced(variant, shape, dtype, axis)
        ranges = expected(call)[1], expected_hessian(call)
        for pair in [(1, 2), (2, 1), (3, 2), (0, 2), (1, 0), (3, 0)]:
            x, blank = layout(call.prediction), poisoned(shape, np.dtype(dtype))
            choices = x, blank, layout(blank), None
            out = tuple(choices[index] for index in pair)
            check_pair_of_outs(device, call.but(prediction=x), out, ranges)


@pytest.mark.parametrize("id", ["bcel", "sce_dense"])
def test_the_hessian_may_overlap_an_input(device, id):
    clean = unreduced(VARIANT[id], (70, 70), np.float32, -1)
    ranges = expected(clean)[1], expected_hessian(clean)
    for key in ("prediction", "target"):
        for overlap in (shifted, flipped, transposed, identical):
            argument, out = overlap(getattr(clean, key).copy())
            check_pair_of_outs(device, clean.but(**{key: argument}), (None, out), ranges)


def shifted(array):
    memory = np.append(array, array.flat[:3])
    return memory[:-3].reshape(array.shape), memory[3:].reshape(array.shape)


def flipped(array):
    return array, array[::-1]


def transposed(array):
    return array, array.T


def identical(array):
    return array, array


@each_variant([variant for variant in WITH_OUT if variant.name != "logsumexp"])
@pytest.mark.parametrize("overlap", [shifted, flipped, transposed, identical])
def test_any_other_overlap_is_right_or_refused(device, variant, overlap):
    clean = unreduced(variant, (70, 70), np.float32, -1)
    ranges = expected(clean)
    for key, array in {"prediction": clean.prediction, "target": clean.target}.items():
        if np.shape(array) == (70, 70):
            argument, out = overlap(array.copy())
            assert_right_or_refused(device, clean.but(**{key: argument}), out, ranges)


@pytest.mark.parametrize(
    ("id", "key"),
    [
        ("sce", "target"),
        ("sce", "sample_weight"),
        ("sce", "grad_output"),
        ("sce_smooth", "class_weight"),
        ("bcel_soft", "pos_weight"),
        ("bce", "weight"),
    ],
)
def test_overlap_with_a_small_argument_is_right_or_refused(device, id, key):
    out = np.ones((300, 300), np.float32)
    out[0] = np.arange(300) % 7
    call = VARIANT[id].make(out.shape, reduction="none").but(**{key: out[0]})
    assert_right_or_refused(device, call, out, expected(call))


def halves(array):
    both = np.concatenate([array, array], axis=-1)
    return np.split(both, 2, axis=-1)


def alternate_rows(array):
    both = np.repeat(array, 2, axis=0)
    return both[::2], both[1::2]


def alternate_items(array):
    both = np.repeat(array, 2, axis=-1)
    return both[..., ::2], both[..., 1::2]


@each_variant([variant for variant in WITH_OUT if variant.name != "logsumexp"])
@pytest.mark.parametrize("interleave", [halves, alternate_rows, alternate_items])
def test_an_out_between_the_predictions_elements(device, variant, interleave):
    for (shape, axis), dtype in zip(GEOMETRIES, [np.float16, np.float32, np.float64]):
        clean = unreduced(variant, shape, dtype, axis)
        x, out = interleave(clean.prediction)
        check_out(device, clean.but(prediction=x), clean.methods[-1], out, expected(clean))
        assert np.array_equal(x, clean.prediction)


@each_variant(WITH_HESSIANS)
def test_a_pair_of_interleaved_outs(device, variant):
    call = unreduced(variant, (9, 131), np.float32, -1)
    out = tuple(alternate_items(call.prediction))
    check_pair_of_outs(device, call, out, (expected(call)[1], expected_hessian(call)))


def test_an_out_is_refused_exactly_if_it_overlaps_itself(device):
    call, refusals = VARIANT["softmax"].make((2, 3, 2)), []
    for steps in itertools.product([0, 1, -2, 3, 4, 7], repeat=3):
        out = as_strided(np.zeros(40, np.float32)[10:], (2, 3, 2), [4 * step for step in steps])
        refusals.append(len({np.dot(index, steps) for index in np.ndindex(out.shape)}) < out.size)
        if refusals[-1]:
            with pytest.raises(ValueError, match="^out .*overlaps itself"):
                call.but(out=out).run(device)
        else:
            check_out(device, call, "__call__", out, expected(call))
    assert set(refusals) == {False, True}


def test_an_out_whose_items_overlap_in_part_is_refused(cpu):
    out = as_strided(np.zeros(9, np.float32), (5,), (3,))
    with pytest.raises(ValueError, match="^out .*overlaps itself"):
        VARIANT["softmax"].make((5,), out=out).run(cpu)


def assert_right_or_refused(device, call, out, ranges):
    before, refusal = snapshot(call), None
    try:
        check_out(device, call, call.methods[-1], out, ranges)
    except ValueError as error:
        refusal = str(error)
    if refusal is not None:
        assert "out" in refusal
        assert snapshot(call) == before


@pytest.mark.parametrize(("id", "shape"), [("bcel", ()), ("sce", (5,)), ("logsumexp", (5,))])
def test_a_0_d_out_is_returned_as_an_array(device, id, shape):
    call = unreduced(VARIANT[id], shape, np.float32, -1)
    check_out(device, call, "__call__", np.empty((), np.float32), expected(call))
