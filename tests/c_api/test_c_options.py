"""No function ignores an option that could matter to it.

Each field of the options gives Python's result, is refused, or is listed in the manual as ignored.
"""

import re
from pathlib import Path

import numpy as np
import pins
import pytest
from binding import CCall, bind, default_options, raw
from support import reference
from support.catalog import LOSS_NAMES, VARIANTS, each_variant, function_named, signed, weights
from support.checks import assert_same_bits

SHAPE = 7, 5
NUMBERS = {
    **{"normalizer": 3.0, "grad_output": -2.0, "log_floor": -0.5, "shift_floor": -0.5},
    **{"alpha": 0.9, "gamma": 0.5, "label_smoothing": 0.3, "temperature": 2.0, "softcap": 1.5},
    **{"z_loss": 0.25, "beta": 0.6, "ignore_index": 1, "background": 0, "reduction": "sum"},
}
# test_c_values.py and test_c_statuses.py cover the first two, which change no result.
FIELDS = [name for _, _, name, _ in pins.OPTIONS[2:]]


def ignored_fields(name):
    """By the manual's table, whose rows name a group of functions and the fields it ignores."""
    manual = (Path(__file__).parents[2] / "docs/c-api.md").read_text("utf-8")
    table = manual.partition("### Ignored fields")[2].partition("\n## ")[0]
    rows = dict(re.findall(r"^\| (.+?) \| (`.+) \|$", table, re.M))
    groups = [key for key in rows if f"`{name}`" in key]
    groups += ["every function", *["any that is not a loss"] * (name not in LOSS_NAMES)]
    return {field for key in groups for field in re.findall(r"`(\w+)`", rows[key])}


def keyword_for(field, variant):
    """Python's keyword and a value for it that is not the default."""
    each = variant.loss_shape(SHAPE)
    arrays = {"sample_weight": each, "weight": SHAPE, "pos_weight": SHAPE, "class_weight": SHAPE[1]}
    if field in arrays:
        return field, weights(arrays[field], seed=7)
    if field == "grad_outputs":
        return "grad_output", signed(each)
    return ("ignore_index", None) if field == "has_ignore_index" else (field, NUMBERS.get(field, 2))


def python_results(call, method):
    """None if Python refuses the call."""
    function = function_named(call.name)
    function = getattr(function, method[1:] or "value_and_grad", function)
    try:
        results = function(*call.arrays, **call.options)
    except (TypeError, ValueError):
        return None
    return results if isinstance(results, tuple) else [results]


@each_variant(VARIANTS)
@pytest.mark.parametrize("field", FIELDS)
def test_each_field(variant, field):
    plain = variant.make(SHAPE, np.float64)
    if variant.has_labels:
        plain = plain.but(target=abs(plain.target) % SHAPE[1])
    if field == "grad_outputs" and variant.is_loss:
        plain = plain.but(reduction="none")
    keyword, value = keyword_for(field, variant)
    call = plain.but(**{keyword: value})
    # The rest are found from the call, as in the other tests.
    fields = {field: value} if np.ndim(value) else {}
    if field == "reduction" and not variant.is_loss:
        fields = {field: pins.CONSTANTS["REDUCTION_SUM"]}
    for method in ["", *["_grad_and_hess"] * ("grad_and_hess" in plain.methods)]:
        c_call = CCall(plain if fields else call, method, **fields)
        status, right = c_call.run(), python_results(call, method)
        if right is None and status == "BAD_OPTION":
            continue
        if right is None:
            assert field in ignored_fields(call.name)
            right = python_results(plain, method)
        assert status == "OK"
        for output, result in zip(c_call.outputs.values(), right):
            assert_same_bits(output, result)


@pytest.mark.parametrize("field", FIELDS)
def test_the_gradient_of_logsumexp_takes_what_its_value_does(field):
    (variant,) = [each for each in VARIANTS if each.id == "logsumexp"]
    call, options = variant.make(SHAPE, np.float64), default_options()
    value = {"reduction": 1, "has_ignore_index": 0}.get(field, keyword_for(field, variant)[1])
    setattr(options, field, raw(value))
    out = np.zeros(SHAPE)
    arguments = raw(call.prediction), None, None, *SHAPE, 1, raw(options), raw(out)
    if CCall(call).run(options=options) == "OK":
        assert bind("logsumexp_grad_f64")(*arguments) == 0
        np.testing.assert_allclose(out, reference.softmax(call.prediction).value, rtol=1e-13)
    else:
        assert bind("logsumexp_grad_f64")(*arguments) == pins.CONSTANTS["STATUS_BAD_OPTION"]


@pytest.mark.parametrize(
    ("id", "fields"),
    [
        *[(id, {"weight": np.ones(SHAPE)}) for id in ("softmax", "logsumexp", "sigmoid")],
        *[(id, {"softcap": 30}) for id in ("softmax", "log_softmax_grad", "logsumexp")],
        *[(id, {"temperature": 2}) for id in ("logsumexp", "sigmoid", "log_sigmoid")],
        *[(id, {"shift_floor": -1}) for id in ("softmax", "logsumexp")],
        ("softmax_focal", {"alpha": 0.5}),
        *[(id, {"reserved": 2}) for id in ("softmax", "sce")],
    ],
)
def test_what_would_have_a_meaning_is_refused(id, fields):
    (variant,) = [each for each in VARIANTS if each.id == id]
    assert CCall(variant.make(SHAPE), **fields).run() == "BAD_OPTION"


@each_variant(VARIANTS)
def test_an_ignored_number_is_not_even_checked(variant):
    bad = {"log_floor": 1, "shift_floor": 1, "alpha": 2, "gamma": -1, "beta": 2, "background": -7}
    call, ignored = variant.make(SHAPE), ignored_fields(variant.name)
    fields = {key: each for key, each in bad.items() if key in ignored and not variant.takes(key)}
    if variant.name in ("softmax", "logsumexp", "softmax_focal_loss"):
        del fields["alpha" if variant.is_loss else "shift_floor"]
    c_call = CCall(call, **fields)
    assert len(fields) > 1 and c_call.run() == "OK"
    for output, result in zip(c_call.outputs.values(), python_results(call, "")):
        assert_same_bits(output, result)
