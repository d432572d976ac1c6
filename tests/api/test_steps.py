"""The private steps of a class-axis operation: sums that are stored, joined, and given back."""

import functools
from unittest import mock

import numpy as np
import pytest
import test_extremes as extremes
from support.catalog import (
    ALONG_AXIS,
    FLOATS,
    GEOMETRIES,
    PRECISIONS,
    SCE,
    SCORES,
    SCORES_GRAD,
    VARIANT,
    call,
    each_dtype,
    each_variant,
    signed,
    weights,
)
from support.checks import assert_same_bits, check

import cyloss
from cyloss._api.function import FUNCTIONS, Function
from cyloss._plan.plan import values_shape

RUN = Function.run
SOFTMAXES = "softmax", "log_softmax", "softmax_grad", "log_softmax_grad", "logsumexp"
IN_BLOCKS = [
    each
    for each in ALONG_AXIS
    if each.name in (*SOFTMAXES, SCORES, SCORES_GRAD) or each.name == SCE and each.has_labels
]
WITH_KEPT_SUMS = [each for each in ALONG_AXIS if each.is_loss and each.takes("logits")]


def run_on(device, function, given, method=""):
    def run(x, **others):
        results = RUN(function, {**others, function.prediction: x}, method)
        return () if results is None else results

    others = {name: each for name, each in given.items() if name != function.prediction}
    return device.call(run, given[function.prediction], **others)


class InBlocks:
    """A device that cuts the class axis at these fractions of its length, if a call allows."""

    def __init__(self, device, *fractions):
        self.device, self.fractions = device, fractions

    def call(self, function, *arguments, **options):
        with mock.patch.object(Function, "run", functools.partialmethod(self.run, self)):
            return function(*arguments, **options)

    @staticmethod
    def run(function, self, given, method="", lender=None):
        outline, x = Function.outline(function, given), given[function.prediction]
        if not outline.takes_blocks:
            return run_on(self.device, function, given, method)
        (axis,), blocks = outline.class_axes, []
        edges = [0, *(round(each * x.shape[axis]) for each in self.fractions), x.shape[axis]]
        for first, last in zip(edges, edges[1:]):
            index = (slice(None),) * axis + (slice(first, last),)
            cut = {k: v[index] for k, v in given.items() if np.shape(v) == x.shape}
            blocks.append({**given, **cut, "axis": axis, "block": (first, x.shape[axis])})
        earlier = {}
        for _ in range(1 + outline.sums_twice):
            sums = np.full((len(blocks), *values_shape(x.shape, axis), function.sums_width), np.nan)
            for part, block in zip(sums, blocks):
                run_on(self.device, function, {**block, **earlier, "sums_out": part[None]})
            earlier = {"first_sums": sums}
        results = [run_on(self.device, function, {**each, "sums": sums}, method) for each in blocks]

        def whole(parts, is_by_class):
            if is_by_class:
                return np.concatenate(parts, axis, out=np.empty_like(x, parts[0].dtype))
            for part in parts:
                assert_same_bits(part, parts[0], "another block's value")
            return parts[0]

        has_values = method in ("", "value_and_grad") and (function.is_loss or function.is_summary)
        if not isinstance(results[0], tuple):
            return whole(results, not has_values)
        return tuple(
            whole(parts, not has_values or i == 1 and function.is_loss)
            for i, parts in enumerate(zip(*results))
        )


@pytest.fixture
def blocks(device):
    """Uneven blocks, of which one is empty."""
    return InBlocks(device, 0.3, 0.3, 0.9)


@each_variant(IN_BLOCKS)
@each_dtype(FLOATS)
def test_blocks_give_the_whole_result(blocks, variant, dtype):
    for shape, axis in GEOMETRIES:
        check(blocks, variant.make(shape, dtype, axis))


@each_variant([VARIANT[name] for name in ("sce_smooth", "scores", "log_softmax_floor")])
@pytest.mark.parametrize(("shape", "axis"), [((2, 21001), -1), ((2, 2500, 20), 1), ((300, 9), 1)])
def test_blocks_that_are_themselves_split_or_narrow(device, variant, shape, axis):
    check(InBlocks(device, 0.4), variant.make(shape, np.float32, axis))


@pytest.mark.parametrize("rows", extremes.ROWS)
@each_dtype(PRECISIONS)
@pytest.mark.parametrize(("classes", "order"), [(2, "C"), (10, "F"), (300, "C")])
def test_hard_rows(blocks, rows, dtype, classes, order):
    x, labels = extremes.stacked(rows, classes, dtype)
    calls = extremes.softmax_calls(rows, classes, dtype)
    calls += [call("logsumexp", x, weights=np.broadcast_to(weights(classes), x.shape))]
    for options in {}, {"temperature": 3.3}, {"softcap": 5.0}, {"softcap": 90.0}:
        calls += [
            call(SCE, x, labels, reduction="none", z_loss=0.01, **options),
            call(SCORES, x, labels, **options),
            call(SCORES_GRAD, x, labels, d_log_prob=1.0, d_entropy=-0.5, **options),
        ]
    for each in calls:
        check(blocks, each.but(prediction=each.prediction.copy(order)))


@each_dtype(PRECISIONS)
def test_ranks_among_ties_and_subnormal_logits_in_other_blocks(blocks, dtype):
    levels = np.array([2, 1, 2, -1, 2, 0, 3, 2, -1, 2], dtype)
    for x in levels, levels * np.finfo(dtype).tiny / 8:
        check(blocks, call(SCORES, np.tile(x, (10, 1)), np.arange(10)))


@pytest.mark.parametrize("scale", [1e-41, 1e-25, 1e30])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_extreme_class_weights_are_scaled_alike_in_every_block(blocks, scale, reduction):
    each = VARIANT["sce_smooth"].make((9, 20), reduction=reduction, sample_weight=weights(9))
    check(blocks, each.but(class_weight=scale * np.geomspace(1, 1e3, 20)))


def test_a_label_is_checked_against_all_the_classes(blocks):
    with pytest.raises(ValueError, match=r"labels\[1\] is 10; expected a whole number from 0 to 9"):
        blocks.call(cyloss.softmax_cross_entropy, signed((2, 10)).astype("f4"), np.array([9, 10]))


class KeepingSums:
    """A device whose gradients start from the sums that a call for the value has stored."""

    def __init__(self, device):
        self.device = device

    def call(self, function, *arguments, **options):
        name, _, method = function.__qualname__.partition(".")
        function = FUNCTIONS[name]
        given = dict(zip(function.signature.positional, arguments), **options)
        samples = values_shape(arguments[0].shape, options.get("axis", -1))
        sums = np.full((1, *samples, function.sums_width), np.nan)
        value = run_on(self.device, function, {**given, "sums_out": sums})
        return run_on(self.device, function, {**given, "sums": sums}, method) if method else value


@each_variant(WITH_KEPT_SUMS)
@each_dtype(FLOATS)
def test_kept_sums_give_the_same_bits(device, variant, dtype):
    for shape, axis in *GEOMETRIES, ((2, 9001), -1):
        each = variant.make(shape, dtype, axis)
        results = check(KeepingSums(device), each)
        for kept, plain in zip(results, each.run(device, "value_and_grad")):
            assert_same_bits(kept, plain)


@pytest.mark.parametrize("rows", extremes.ROWS)
def test_kept_sums_of_hard_rows(device, rows):
    for each in extremes.softmax_calls(rows, 300, np.float32):
        if each.name == SCE:
            check(KeepingSums(device), each)
