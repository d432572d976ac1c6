"""Seeded random combinations of shape, strides, dtype and options."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support.catalog import (
    DISTILLATION,
    FOCAL,
    REDUCTIONS,
    SCE,
    SOFTMAX_FOCAL,
    VARIANTS,
    bfloat16,
    each_variant,
    logits,
    signed,
    weights,
)
from support.checks import check
from support.layouts import LAYOUTS, filled, poisoned

DTYPES = [np.float32, np.float64, np.float16, *([bfloat16] if bfloat16 else [])]
FRACTIONS = st.integers(0, 1000).map(lambda thousandths: thousandths / 1000)
GAMMAS = FRACTIONS.map(lambda part: 8 * part)
TEMPERATURES = FRACTIONS.map(lambda part: 20 ** (2 * part - 1))
OWN_KEYWORDS = {
    FOCAL: {"alpha": st.none() | FRACTIONS, "gamma": GAMMAS},
    SCE: {"label_smoothing": FRACTIONS},
    SOFTMAX_FOCAL: {"gamma": GAMMAS},
    DISTILLATION: {"beta": FRACTIONS},
    "logsumexp": {"keepdims": st.booleans()},
}


@st.composite
def shapes(draw):
    """Up to four axes, one of which may be long."""
    lengths = draw(st.lists(st.integers(1, 5), max_size=3))
    lengths.insert(draw(st.integers(0, len(lengths))), draw(st.integers(1, 70)))
    return tuple(lengths)


def laid_out(draw, array):
    """In a named layout, or with its axes in any order, direction and spacing."""
    if array.ndim == 0:
        return array
    if draw(st.booleans()):
        return draw(st.sampled_from(LAYOUTS))(array)
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, -1, 2, -2])) for _ in order]
    memory = poisoned([array.shape[i] * abs(step) for i, step in zip(order, steps)], array.dtype)
    view = memory[tuple(slice(None, None, step) for step in steps)]
    return filled(view.transpose(np.argsort(order)), array)


def broadcastable(draw, shape):
    return tuple(draw(st.sampled_from([length, 1])) for length in shape)


def loss_options(draw, variant, shape, axis):
    loss_shape = variant.loss_shape(shape, axis)
    options = {"reduction": draw(st.sampled_from(REDUCTIONS))}
    options["normalizer"] = draw(st.sampled_from([None, None, 0.25, 1000]))
    if variant.is_elementwise:
        keyword = draw(st.sampled_from(["weight", "sample_weight"]))
        options[keyword] = weights(broadcastable(draw, shape)) if draw(st.booleans()) else None
    else:
        options["sample_weight"] = weights(loss_shape) if draw(st.booleans()) else None
        if variant.takes("class_weight"):
            options["class_weight"] = weights(shape[axis]) if draw(st.booleans()) else None
    if draw(st.booleans()):
        is_reduced = options["reduction"] != "none"
        options["grad_output"] = signed(() if is_reduced else broadcastable(draw, loss_shape))
    return options


@st.composite
def calls(draw, variant):
    shape = draw(shapes())
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    if variant.is_loss and not variant.is_elementwise and shape[axis] == 1:
        shape = tuple(max(length, 2) for length in shape)  # one class takes no dense target
    keywords = {"temperature": TEMPERATURES} if variant.takes("temperature") else {}
    keywords.update(OWN_KEYWORDS.get(variant.name, {}))
    options = draw(st.fixed_dictionaries({}, optional=keywords))
    if variant.is_loss:
        options.update(loss_options(draw, variant, shape, axis))
    dtype, seed = draw(st.sampled_from(DTYPES)), draw(st.integers(0, 2**16))
    call = variant.make(shape, np.float64, axis, seed, **options)
    spread = draw(st.sampled_from([1, 1e-3, 10, 100])) if variant.prediction is logits else 1
    call = call.but(prediction=(spread * call.prediction).astype(dtype))
    arguments = {"prediction": call.prediction, "target": call.target, **call.options}
    arrays = {key: item for key, item in arguments.items() if isinstance(item, np.ndarray)}
    return call.but(**{key: laid_out(draw, array) for key, array in arrays.items()})


@each_variant(VARIANTS)
@given(data=st.data())
def test_any_valid_call_matches_the_reference(device, variant, data):
    check(device, data.draw(calls(variant)))
