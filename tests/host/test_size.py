"""Counts, indices and offsets that overflow 32 bits, and sums that overwhelm float32."""

import math
import sys

import numpy as np
import pytest
from outcomes import BEST, weighted, with_each_array
from pages import sink, untouched
from support import reference
from support.catalog import LOSSES, VARIANT, VARIANTS, each_variant
from support.checks import assert_between, check, expected
from support.optional import linux_only

import cyloss

LOUD = 1e9  # a logit whose loss stands out of the sum of 2**32 others


def zeros_ending_in(last, rows):
    array = untouched((rows, *last.shape), last.dtype)
    array[-1] = last
    return array


@linux_only
@pytest.mark.parametrize(("id", "row"), [("bcel", ()), ("sce", (1000,))], ids=str)
@pytest.mark.slow
def test_more_than_2_to_the_32_elements(id, row):
    """All rows but the last are alike, so the reference needs two, and weights to count them."""
    rows = 2**32 // math.prod(row) + 77
    pair = VARIANT[id].make((2, *row), normalizer=rows, grad_output=float(rows))
    pair = with_each_array(pair, np.zeros_like)
    pair.prediction[-1:].flat[-1], pair.target[-1] = -LOUD, row[0] - 1 if row else 1
    huge = with_each_array(pair, lambda array: zeros_ending_in(array[-1], rows))
    # The mean's divisor is left for cyloss to count.
    huge = huge.but(normalizer=None, out=sink((rows, *row), np.float32))
    value, gradient = huge.run(BEST, "value_and_grad")
    assert_between(value, expected(pair.but(sample_weight=[rows - 1, 1]))[0], "the mean")
    assert_between(gradient[-2:], expected(pair)[1], "the last gradients")


@linux_only
@pytest.mark.slow
def test_more_than_2_to_the_32_elements_with_the_classes_first():
    classes, samples = 64, 2**26 + 2**21  # the last class lies wholly past 2**32
    x = untouched((classes, samples), np.float32)
    x[-1, -1] = 5
    result = cyloss.logsumexp(x, axis=0, out=sink([samples], np.float32))
    assert result[-2:] == pytest.approx(np.log([classes, classes - 1 + math.exp(5)]), rel=1e-5)


@linux_only
@pytest.mark.slow
def test_a_row_of_more_than_2_to_the_31():
    classes, logit = 2**31 + 77, 21.0
    x = zeros_ending_in(np.float32(logit), classes)
    value, gradient = cyloss.softmax_cross_entropy.value_and_grad(
        x, classes - 1, out=sink(x.shape, x.dtype)
    )
    total = classes - 1 + math.exp(logit)
    assert value == pytest.approx(math.log(total) - logit, rel=1e-5)
    assert gradient[-2:] == pytest.approx([1 / total, (1 - classes) / total], rel=1e-5, abs=0)


@pytest.mark.parametrize("label", [2**31 + 5, 2**32 + 5])
def test_labels_and_indices_in_messages_past_32_bits(label):
    x = untouched((1, label + 1), np.float32, huge_pages=False)
    x[0, label] = -3
    assert cyloss.nll_loss(x, [label]) == 3
    with pytest.raises(ValueError, match=f"is {label + 1}; expected .* from 0 to {label}"):
        cyloss.nll_loss(x, [label + 1])


def far_apart(array, axis):
    """With more than 2**32 items from one index to the next on this axis."""
    if array.ndim < 2:
        return array
    rest = np.moveaxis(array, axis, 0)[0].copy()
    # Elsewhere bytes must do, since untouched memory counts against a limit.
    step = 2**32 // (1 if sys.platform == "linux" else array.itemsize) + 4096
    memory = untouched([array.shape[axis] * step], array.dtype, huge_pages=False)
    strides = np.insert(np.int64(rest.strides), axis, step * array.itemsize)
    view = np.ndarray(array.shape, array.dtype, memory, strides=tuple(strides))
    view[...] = array
    return view


@each_variant(VARIANTS)
@pytest.mark.parametrize(
    ("shape", "axis", "far"), [((3, 5), 1, 0), ((3, 40), 1, 0), ((20, 3), 1, 1), ((3, 20), 0, 0)]
)
def test_strides_past_32_bits(variant, shape, axis, far):
    for dtype in (np.float16, np.float32, np.float64):
        call = weighted(variant, shape, dtype, axis)
        call = with_each_array(call, lambda array: far_apart(array, far))
        value, gradient = check(BEST, call)
        if not variant.takes("out"):
            continue
        result, method = (value, "__call__") if gradient is None else (gradient, "grad")
        out = far_apart(np.full_like(result, np.nan), far)
        assert_between(call.but(out=out).run(BEST, method), expected(call)[method == "grad"], "out")


@each_variant(LOSSES)
def test_a_mean_over_2_to_the_25_float32_losses(variant):
    block = variant.make((2048, 2))
    repeats = 2**25 // math.prod(variant.loss_shape((2048, 2)))
    repeated = [np.broadcast_to(each, (repeats, *each.shape)) for each in block.arrays]
    exact = reference.evaluate(block.name, *block.arrays, **block.options)[0].value
    mean = block.but(**dict(zip(["prediction", "target"], repeated))).run(BEST)
    assert mean == pytest.approx(float(exact), rel=1e-6)
