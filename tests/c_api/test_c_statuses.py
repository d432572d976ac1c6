"""What the exported functions refuse, and how they say so."""

import ctypes
import math

import numpy as np
import pins
import pytest
from binding import STATUS_NAMES, UNWRITTEN, CCall, Options, bind
from support.catalog import (
    CLASS_AXIS,
    GEOMETRIES,
    LOSSES,
    PRECISIONS,
    VARIANT,
    VARIANTS,
    each_dtype,
    each_variant,
)

KEY_WORDS = {
    "OK": "success",
    "NULL_ARGUMENT": "NULL",
    "BAD_SIZE": "size",
    "BAD_OPTION": "option",
    "OVERLAP": "overlaps",
    "NO_MEMORY": "allocated",
    "BAD_PREDICTION": "probability",
    "BAD_TARGET": "target",
    "BAD_LABEL": "label",
    "BAD_WEIGHT": "sample_weight",
    "BAD_CLASS_WEIGHT": "class_weight",
    "NOT_IMPORTED": "cyloss_import",
}
SHAPE = (6, 5)
NAN, INF = math.nan, math.inf
OFFSETS = {name: offset for offset, _, name, _ in pins.OPTIONS}


def assert_refused(c_call, status, field=None, **changes):
    """Before anything is written, but for the offset of the field that is at fault."""
    outputs, index = c_call.outputs.values(), OFFSETS[field] if field else -1
    assert c_call.run(**changes) == status
    assert c_call.arguments.get("bad_index", index) == index
    assert all(np.all(output == UNWRITTEN) for output in outputs)


def test_each_status_has_its_own_message():
    message = bind("status_message")
    for code, name in STATUS_NAMES.items():
        assert KEY_WORDS[name] in message(code).decode()
    assert len({message(code) for code in STATUS_NAMES}) == len(STATUS_NAMES)
    assert message(-1) == message(len(STATUS_NAMES)) == b"unknown status"


@each_variant(VARIANTS)
@each_dtype(PRECISIONS)
def test_a_null_input(variant, dtype):
    call = variant.make(SHAPE, dtype)
    assert_refused(CCall(call), "NULL_ARGUMENT", prediction=None)
    if variant.target:
        role = "labels" if variant.has_labels else "targets"
        assert_refused(CCall(call), "NULL_ARGUMENT", **{role: None})
    if variant.has_labels and variant.takes("targets"):
        assert_refused(CCall(call), "NULL_ARGUMENT", targets=np.zeros(SHAPE, dtype))


@each_variant(VARIANTS)
@each_dtype(PRECISIONS)
def test_negative_and_overflowing_sizes(variant, dtype):
    call = variant.make(SHAPE, dtype)
    sizes = [role for role in CCall(call).roles if role in ("outer", "classes", "inner")]
    for role in sizes:
        for size in (-1, -(2**63), 2**61, 2**63 - 1):
            assert_refused(CCall(call), "BAD_SIZE", **{role: size})
        assert_refused(CCall(call), "BAD_SIZE", **{**dict.fromkeys(sizes, 0), role: -1})
    if len(sizes) > 1:
        for size in (-1, 2**32):  # two of them make 1, or wrap to 0
            assert_refused(CCall(call), "BAD_SIZE", outer=size, classes=size)


@each_variant([variant for variant in CLASS_AXIS if variant.has_labels])
def test_with_no_classes_every_label_is_bad(variant):
    c_call = CCall(variant.make(SHAPE))
    assert c_call.run(classes=0, prediction=None) == "BAD_LABEL"
    assert c_call.arguments["bad_index"] == 0


ONES = np.ones(SHAPE, np.float32)
BAD_OPTIONS = [
    *[(id, {"size": size}) for id in ("sce", "softmax") for size in (0, 7)],
    *[(id, {"size": ctypes.sizeof(Options) + 8}) for id in ("sce", "softmax")],
    *[(id, {"threads": threads}) for id in ("sce", "softmax") for threads in (-1, 1025)],
    *[("sce", {"reduction": reduction}) for reduction in (-1, 3)],
    *[("bce", {"normalizer": normalizer}) for normalizer in (-1, INF, NAN)],
    *[(id, {"log_floor": floor}) for id in ("bce", "ce", "focal") for floor in (0.5, INF)],
    *[("log_softmax", {"shift_floor": floor}) for floor in (0.5, NAN)],
    *[("focal", {"alpha": alpha}) for alpha in (-1, 1.5)],
    *[("focal", {"gamma": gamma}) for gamma in (-1, INF, NAN)],
    *[("focal_labels", {"background": background}) for background in (-1, 1, SHAPE[1] + 1)],
    *[(id, {"label_smoothing": bad}) for id in ("sce", "bce") for bad in (-0.1, 1.1, NAN)],
    *[("sce", {key: value}) for key in ("temperature", "softcap") for value in (-1, INF, NAN)],
    *[("sce", {"z_loss": z_loss}) for z_loss in (-1, INF, NAN)],
    ("softmax_focal", {"gamma": -1}),
    *[("distil", {"beta": beta}) for beta in (-0.1, 1.1, NAN)],
    *[(id, {"temperature": 0}) for id in ("softmax", "sce")],
    ("softmax_focal", {"alpha": 0.5}),
    ("sce", {"reserved": 2}),
    ("scores", {"weight": ONES}),
    ("scores", {"softcap": -1}),
    ("sce_dense", {"ignore_index": 0}),
    # Options that the loss does not have.
    *[(id, {"label_smoothing": 0.1}) for id in ("focal", "ce", "nll")],
    *[(id, {key: 2}) for id in ("bce", "nll") for key in ("temperature", "softcap", "z_loss")],
    *[("kl", fields) for fields in ({"softcap": 2}, {"class_weight": ONES})],
    *[(id, {"pos_weight": ONES}) for id in ("bce", "focal", "sce")],
    *[(id, {"class_weight": ONES}) for id in ("bce", "bcel", "focal_labels")],
    *[(id, {"weight": ONES}) for id in ("ce", "nll", "sce")],
    ("bce", {"weight": ONES, "sample_weight": ONES}),
    ("bce", {"grad_outputs": ONES}),
]


def brief(item):
    if isinstance(item, dict):
        return ",".join(f"{key}={'array' if np.ndim(each) else each}" for key, each in item.items())
    return None


@pytest.mark.parametrize(("id", "fields"), BAD_OPTIONS, ids=brief)
def test_a_bad_option(id, fields):
    assert_refused(CCall(VARIANT[id].make(SHAPE), **fields), "BAD_OPTION", next(iter(fields)))


def test_what_a_hessian_refuses():
    call = VARIANT["sce"].make(SHAPE)
    for fields in ({"softcap": 30}, {"z_loss": 0.1}):
        assert_refused(CCall(call, "_grad_and_hess", **fields), "BAD_OPTION", *fields)
    assert CCall(call, "_grad_and_hess").run(grad=None) == "NULL_ARGUMENT"
    c_call = CCall(call, "_grad_and_hess")
    assert c_call.run(hess=c_call.arguments["grad"]) == "OVERLAP"


@each_variant(LOSSES)
def test_an_output_that_does_not_suit_the_reduction(variant):
    call = variant.make(SHAPE)
    assert_refused(CCall(call), "BAD_OPTION", losses=ONES.copy())
    assert_refused(CCall(call, reduction=pins.CONSTANTS["REDUCTION_NONE"]), "BAD_OPTION")


def with_every_array(variant, shape=SHAPE, dtype=np.float32, axis=-1):
    call = variant.make(shape, dtype, axis)
    if variant.is_loss:
        each = np.ones(variant.loss_shape(shape, axis))
        call = call.but(reduction="none", sample_weight=each, grad_output=each)
    return call


def status_when_placed(call, output, other, offset):
    """Run with the array `output` starting `offset` bytes after the start of the array `other`."""
    c_call, memory = CCall(call), np.zeros(4096, np.uint8)
    for role, start in [(output, 2048 + offset), (other, 2048)]:
        holder = c_call.arguments if role in c_call.arguments else c_call.fields
        memory[start : start + holder[role].nbytes] = holder[role].ravel().view(np.uint8)
        holder[role] = memory[start:]
    before = memory.copy()
    status = c_call.run()
    assert status == "OK" or np.array_equal(memory, before)
    return status


@each_variant(VARIANTS)
@each_dtype(PRECISIONS)
def test_an_output_may_touch_another_array_but_not_overlap_it(variant, dtype):
    call = with_every_array(variant, (8, 6), dtype)
    c_call, item = CCall(call), call.prediction.itemsize
    arrays = {**c_call.arguments, **c_call.fields}
    sizes = {role: array.nbytes for role, array in arrays.items() if np.ndim(array)}
    for output in c_call.outputs:
        for other in set(sizes) - {output}:
            is_in_place = other == "prediction" and sizes[output] == sizes[other]
            is_in_place &= variant.takes("out")
            statuses = {
                -sizes[output]: "OK",
                -sizes[output] + item: "OVERLAP",
                0: "OK" if is_in_place else "OVERLAP",
                sizes[other] - item: "OVERLAP",
                sizes[other]: "OK",
            }
            for offset, status in statuses.items():
                assert status_when_placed(call, output, other, offset) == status, (output, other)


BAD_VALUES = [
    *[("bce", "prediction", value, "BAD_PREDICTION") for value in (-0.1, 1.001)],
    *[("ce_dense", "prediction", value, "BAD_PREDICTION") for value in (-0.1, 1.02)],
    *[(id, "targets", 1.5, "BAD_TARGET") for id in ("bce", "bcel", "focal")],
    *[(id, "targets", NAN, "BAD_TARGET") for id in ("bcel", "ce_dense", "nll_dense", "sce_dense")],
    *[("sce_dense", "targets", value, "BAD_TARGET") for value in (-1, INF)],
    *[(id, "labels", -2, "BAD_LABEL") for id in ("ce", "nll", "sce", "focal_labels", "scores")],
    *[("sce", "labels", label, "BAD_LABEL") for label in (131, 2**32, -(2**63))],
    *[(id, "sample_weight", -1, "BAD_WEIGHT") for id in ("bce", "focal_labels", "nll", "sce")],
    *[("sce_dense", "sample_weight", value, "BAD_WEIGHT") for value in (INF, NAN)],
    *[(id, "class_weight", -1, "BAD_CLASS_WEIGHT") for id in ("ce_dense", "nll", "sce_smooth")],
    ("bcel_soft", "pos_weight", INF, "BAD_CLASS_WEIGHT"),
]


@pytest.mark.parametrize(("id", "role", "value", "status"), BAD_VALUES)
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("in_place", [False, True], ids=["", "in-place"])
def test_the_first_bad_value_is_reported(cpu, id, role, value, status, dtype, in_place):
    for shape, axis in [*GEOMETRIES, ((7000, 10), -1)]:
        c_call = CCall(with_every_array(VARIANT[id], shape, dtype, axis), threads=2)
        array = {**c_call.arguments, **c_call.fields}[role]
        first = array.size // 2
        array.flat[[first, -1]] = value
        if in_place and "grad" in c_call.arguments:
            c_call.arguments["grad"] = c_call.arguments["prediction"]
        before = c_call.input_bytes()
        assert (c_call.run(), c_call.arguments["bad_index"]) == (status, first)
        assert c_call.run(bad_index=None) == status
        assert c_call.input_bytes() == before


def test_a_bad_weight_and_a_bad_labelled_probability(cpu):
    weighted = CCall(VARIANT["bcel"].make(SHAPE, weight=ONES))
    weighted.fields["weight"].flat[7] = -1
    assert (weighted.run(), weighted.arguments["bad_index"]) == ("BAD_WEIGHT", 7)

    labelled = CCall(VARIANT["ce"].make((2, 3, 4), axis=1).but(target=np.ones((2, 4), int)))
    labelled.arguments["prediction"][1, :, 2] = 2
    index = np.ravel_multi_index((1, 1, 2), (2, 3, 4))
    assert (labelled.run(), labelled.arguments["bad_index"]) == ("BAD_PREDICTION", index)


def test_without_an_ignore_index_its_value_is_a_bad_label(cpu):
    c_call = CCall(VARIANT["sce"].make(SHAPE), has_ignore_index=0)
    assert c_call.arguments["labels"][3] == -100
    assert (c_call.run(), c_call.arguments["bad_index"]) == ("BAD_LABEL", 3)
