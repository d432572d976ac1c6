"""Each exported function gives Python's bits, which lie within the bounds of the reference."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pins
import pytest
from binding import UNWRITTEN, CCall, Options, bind, raw
from support.catalog import (
    CLASS_AXIS,
    ELEMENTWISE,
    GEOMETRIES,
    HESSIAN_NAMES,
    LOSSES,
    PRECISIONS,
    REDUCTIONS,
    SCORES,
    VARIANT,
    VARIANTS,
    each_dtype,
    each_variant,
    signed,
    stacked,
    weights,
)
from support.checks import assert_between, assert_same_bits, describe, expected

import cyloss


def python_results(cpu, call):
    if call.name == SCORES:
        return cyloss.label_scores(*call.arrays, **call.options)
    return call.run(cpu, "value_and_grad") if "grad" in call.methods else [call.run(cpu)]


def assert_as_in_python(cpu, call, c_call):
    results = python_results(cpu, call)
    assert len(c_call.outputs) == len(results)
    for (role, output), result in zip(c_call.outputs.items(), results):
        assert_same_bits(output, result, f"{role} of {describe(call)}")


def check(cpu, call, **changes):
    c_call = CCall(call)
    before = c_call.input_bytes()
    assert c_call.run(**changes) == "OK", describe(call)
    assert c_call.arguments.get("bad_index", -1) == -1
    assert c_call.input_bytes() == before
    outputs = c_call.outputs.values()
    for output, ends in zip(
        [stacked(*outputs)] if call.name == SCORES else outputs, expected(call)
    ):
        assert_between(output, ends, describe(call))
    assert_as_in_python(cpu, call, c_call)


def calls_of(variant, dtype, geometries=GEOMETRIES):
    for shape, axis in geometries:
        call = variant.make(shape, dtype, axis)
        yield from [call.but(reduction=each) for each in REDUCTIONS] if variant.is_loss else [call]


def test_the_catalog_reaches_every_exported_operation():
    hessians = {f"{name}_grad_and_hess" for name in HESSIAN_NAMES}
    names = {"weighted_" * ("weights" in each.options) + each.name for each in VARIANTS}
    assert names | hessians | {"logsumexp_grad"} == set(pins.OPERATIONS)


@each_variant(VARIANTS)
@each_dtype(PRECISIONS)
def test_each_reduction(cpu, variant, dtype):
    for call in calls_of(variant, dtype, [*GEOMETRIES, ((1, 10), -1)]):
        check(cpu, call)


@each_variant(LOSSES)
@each_dtype(PRECISIONS)
def test_weights_and_scales(cpu, variant, dtype):
    for shape, axis in GEOMETRIES:
        call, each = variant.make(shape, dtype, axis), variant.loss_shape(shape, axis)
        check(cpu, call.but(sample_weight=weights(each), grad_output=-2.5))
        check(cpu, call.but(reduction="sum", normalizer=7.5))
        check(cpu, call.but(reduction="none", grad_output=signed(each).astype(dtype)))
        if variant in ELEMENTWISE:
            check(cpu, call.but(weight=weights(each)))


OWN_OPTIONS = [
    *[(id, {"log_floor": -1.5}) for id in ("bce", "ce", "ce_dense", "focal")],
    *[("focal", {"alpha": alpha, "gamma": gamma}) for alpha, gamma in [(0, 0), (1, 3.5)]],
    *[(id, {"ignore_index": index}) for id in ("ce", "nll", "sce") for index in (1, None)],
    ("sce", {"label_smoothing": 1}),
    ("scores", {"ignore_index": 1}),
    ("softmax_grad", {"temperature": 0.3}),
    ("log_softmax", {"shift_floor": 0}),
]


@pytest.mark.parametrize(("id", "options"), OWN_OPTIONS, ids=str)
@each_dtype(PRECISIONS)
def test_own_options(cpu, id, options, dtype):
    for shape, axis in GEOMETRIES:
        call = VARIANT[id].make(shape, dtype, axis, **options)
        check(cpu, call.but(target=call.target.clip(0)) if "ignore_index" in options else call)


@pytest.mark.parametrize("id", ["bce", "ce", "focal"])
@each_dtype(PRECISIONS)
def test_the_floor_is_by_default_that_of_each_loss(cpu, id, dtype):
    call = VARIANT[id].make((4, 3), dtype, reduction="none")
    call.prediction[0], call.target[0] = -200 if id == "focal" else 0, 1
    check(cpu, call)
    check(cpu, call.but(log_floor=None))


@each_variant([each for each in VARIANTS if not {"background", "alpha"} & set(each.options)])
@each_dtype(PRECISIONS)
def test_null_options_are_the_defaults(cpu, variant, dtype):
    check(cpu, variant._replace(options={}).make((5, 7), dtype), options=None)


@each_dtype(PRECISIONS)
def test_the_sign_of_a_weighted_sum(cpu, dtype):
    x, factors = np.zeros((3, 2), dtype), np.array([[1, 1], [1, -3], [2, -2]], dtype)
    c_call = CCall(VARIANT["logsumexp"].make((3, 2)).but(prediction=x, weights=factors))
    assert c_call.run(sign=np.empty(3, dtype)) == "OK"
    np.testing.assert_allclose(c_call.outputs["out"], [np.log(2), np.log(2), -np.inf], rtol=1e-6)
    assert c_call.outputs["sign"].tolist() == [1, -1, 0]
    assert c_call.run(targets=None) == "OK"
    assert c_call.outputs["sign"].tolist() == [1, 1, 1]
    assert c_call.run(sign=c_call.outputs["out"]) == "OVERLAP"


@each_dtype(PRECISIONS)
def test_the_gradient_of_logsumexp(cpu, dtype):
    def gradient_of(*arrays):
        inputs = [each if each is None else np.array(each, dtype) for each in arrays]
        out, function = np.empty((2, 2), dtype), bind(f"logsumexp_grad_f{8 * dtype().itemsize}")
        assert function(*map(raw, inputs), 2, 2, 1, None, raw(out)) == 0
        return out.tolist()

    x = [[1e8, 1e8], [np.nan, 0]]
    assert gradient_of(x, [[1, 3], [0, -2]], [4, 5]) == [[1, 3], [0, 5]]
    assert gradient_of(x, [[1, -3], [0, 1]], None) == [[-0.5, 1.5], [0, 1]]
    assert gradient_of(x, None, [4, 0]) == [[2, 2], [0, 0]]


def test_an_ignored_focal_row(cpu):
    call = VARIANT["focal_labels"].make((2, 2), np.float64, ignore_index=2)
    c_call = CCall(call.but(prediction=np.array([[1, -1], [3, 0.5]]), target=np.array([1, 2])))
    assert c_call.run() == "OK"
    assert c_call.outputs["loss"] == pytest.approx(0.011329, rel=1e-4)


@each_variant([VARIANT["bce"], VARIANT["bcel"]])
def test_binary_smoothing(cpu, variant):
    check(cpu, variant.make((9, 5), label_smoothing=0.1))


@each_variant(VARIANTS)
@each_dtype(PRECISIONS)
def test_null_outputs_are_skipped(cpu, variant, dtype):
    for call in calls_of(variant, dtype):
        whole = CCall(call)
        assert whole.run() == "OK"
        for skipped in [*([role] for role in whole.outputs), list(whole.outputs)]:
            partial = CCall(call)
            nulls = dict.fromkeys([*skipped, "bad_index"] if variant.is_loss else skipped)
            assert partial.run(**nulls) == "OK"
            for role, output in partial.outputs.items():
                assert_same_bits(output, whole.outputs[role], f"{role} without {skipped}")


@each_variant(VARIANTS)
@each_dtype(PRECISIONS)
def test_an_output_may_be_the_prediction(cpu, variant, dtype):
    for call in calls_of(variant, dtype):
        for role, output in CCall(call).outputs.items():
            c_call = CCall(call)
            if output.shape == call.prediction.shape:
                assert c_call.run(**{role: c_call.arguments["prediction"]}) == "OK"
            else:
                assert c_call.run() == "OK"
            assert_as_in_python(cpu, call, c_call)


# Enough for several threads, and too much for the workspace that one thread has on its stack.
LARGE = [((7001, 10), -1), ((70, 1003), -1), ((1, 70_001), -1), ((2, 21, 1700), 1), ((2100, 33), 0)]


@each_variant(VARIANTS)
@each_dtype(PRECISIONS)
def test_threads_change_no_bit(cpu, variant, dtype):
    for shape, axis in LARGE:
        call = variant.make(shape, dtype, axis)
        for threads in (1, 3, 0):
            c_call = CCall(call, threads=threads)
            assert c_call.run() == "OK"
            assert_as_in_python(cpu, call, c_call)


@each_variant([each for each in LOSSES if "grad_and_hess" in each.make((2, 2)).methods])
@each_dtype(PRECISIONS)
def test_hessians(cpu, variant, dtype):
    for call in [*calls_of(variant, dtype), *(variant.make(s, dtype, axis) for s, axis in LARGE)]:
        wanted = call.run(cpu, "grad_and_hess")
        for in_place in ("grad", "hess"):
            c_call = CCall(call, "_grad_and_hess", threads=1)
            assert c_call.run(**{in_place: c_call.arguments["prediction"]}) == "OK"
            for role, result in zip(("grad", "hess"), wanted):
                assert_same_bits(c_call.outputs[role], result, f"{role} of {describe(call)}")


def test_callers_on_several_threads_at_once(cpu):
    calls = [VARIANT["sce"].make((300, 300), seed=seed) for seed in range(16)]
    c_calls = [CCall(call, threads=1 + number % 2) for number, call in enumerate(calls)]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(CCall.run, c_calls)) == {"OK"}
    for call, c_call in zip(calls, c_calls):
        assert_as_in_python(cpu, call, c_call)


@each_variant(VARIANTS)
def test_no_samples_need_no_arrays(cpu, variant):
    for size in ("outer", "inner") if variant in CLASS_AXIS else ("outer",):
        c_call = CCall(variant.make((4, 3)))
        inputs = {"prediction", "labels", "targets"} & set(c_call.arguments)
        assert c_call.run(**{size: 0}, **dict.fromkeys(inputs)) == "OK"
        for role, output in c_call.outputs.items():
            assert np.all(output == (0 if role == "loss" else UNWRITTEN))


@pytest.mark.parametrize(("id", "value"), [("sce_dense", 0), ("logsumexp", -np.inf)])
def test_samples_with_no_classes(cpu, id, value):
    call = VARIANT[id].make((4, 0))
    c_call = CCall(call)
    assert c_call.run(prediction=None) == "OK"
    assert np.all(next(iter(c_call.outputs.values())) == value)
    assert_as_in_python(cpu, call, c_call)


@pytest.mark.parametrize("id", ["bce", "focal_soft", "sce_smooth", "log_softmax_floor"])
@pytest.mark.parametrize("size", [offset for offset, *_ in pins.OPTIONS[1:]])
def test_a_shorter_struct_gets_the_later_defaults(cpu, id, size):
    """As from a consumer compiled before those fields were added."""
    call = VARIANT[id].make((9, 5))
    if VARIANT[id].is_loss:
        call = call.but(reduction="sum", normalizer=3, grad_output=2)
    c_call = CCall(call, size=size)
    options = c_call.options()
    ctypes.memset(ctypes.addressof(options) + size, 0x7F, ctypes.sizeof(Options) - size)
    assert c_call.run(options=options) == "OK"

    offsets = {name: offset for offset, _, name, _ in pins.OPTIONS}
    known = {key: item for key, item in call.options.items() if offsets.get(key, 0) < size}
    assert_as_in_python(cpu, call._replace(options=known), c_call)
