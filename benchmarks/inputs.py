"""The arrays of a case, from a fixed seed."""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import Case
from examples.numpy_losses import log_softmax

LOGIT_DEVIATION = 3
# Across these margins, first the scaled gradients and then the exponentials turn subnormal.
CONFIDENT_MARGINS = 70, 105
# A few mistakes keep the loss large enough for peers with only absolute accuracy to agree on it.
CONFIDENTLY_WRONG_SHARE = 0.05


class Inputs(NamedTuple):
    arrays: tuple[np.ndarray, ...]
    """The prediction, or a linear layer's input and weight; and for a loss, the targets."""
    keywords: dict[str, Any]
    """Named as in cyloss."""


def generate(case: Case) -> Inputs:
    """Return the values of the case, in C order."""
    if case.dtype == "bfloat16":
        import_module("ml_dtypes")  # which teaches NumPy that name
    rng = np.random.default_rng(0)
    keywords = {**case.options, **{name: _weights(case, name, rng) for name in case.weights}}
    if case.width is not None:
        return Inputs((*_linear_layer(case, case.width, rng), _targets(case, rng)), keywords)
    logits = _normal(case, rng)
    if case.targets in ("absent", "none"):
        return Inputs((logits.astype(case.dtype, copy=False),), keywords)

    targets = _targets(case, rng)
    if case.logits == "confident":
        _make_confident(logits, targets, case, rng)
    elif case.logits == "half-masked":
        _mask_half(logits, targets, case, rng)
    prediction = _prediction(logits, case).astype(case.dtype, copy=False)
    target_dtype = case.target_dtype or ("int64" if case.targets == "labels" else case.dtype)
    return Inputs((prediction, targets.astype(target_dtype, copy=False)), keywords)


def lay_out(inputs: Inputs, case: Case) -> Inputs:
    """Copy the arrays, giving those of the prediction's shape the layout of the case."""
    arrays = tuple(
        _copy(array, case.layout if array.shape == case.shape else "C") for array in inputs.arrays
    )
    return Inputs(arrays, inputs.keywords)


def _copy(array: np.ndarray, layout: str) -> np.ndarray:
    if layout == "sliced":
        return np.concatenate([array, array[:, :1]], axis=1)[:, :-1]
    return array.copy("F" if layout == "Fortran" else "C")


def _normal(case: Case, rng: np.random.Generator) -> np.ndarray:
    values: np.ndarray = rng.standard_normal(case.shape, np.promote_types(case.dtype, np.float32))
    values *= LOGIT_DEVIATION
    return values


def _linear_layer(case: Case, width: int, rng: np.random.Generator) -> list[np.ndarray]:
    hidden, weight = (rng.standard_normal((length, width)) for length in case.shape)
    weight *= LOGIT_DEVIATION / width**0.5
    return [hidden.astype(case.dtype), weight.astype(case.dtype)]


def _softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    return np.asarray(np.exp(log_softmax(logits, axis)))


def _sample_shape(case: Case) -> tuple[int, ...]:
    return tuple(np.delete(case.shape, case.axis))


def _prediction(logits: np.ndarray, case: Case) -> np.ndarray:
    if case.loss == "binary_cross_entropy":
        # Not every peer can take a probability that has rounded to 0 or 1.
        return np.asarray(1 / (1 + np.exp(-logits))).clip(1e-6, 1 - 1e-6)
    if case.loss == "cross_entropy":
        return _softmax(logits, case.axis)
    return logits


def _targets(case: Case, rng: np.random.Generator) -> np.ndarray:
    if case.targets == "binary":
        return rng.integers(2, size=case.shape, dtype=np.uint8)
    if case.targets == "teacher":
        return _normal(case, rng)
    if case.targets == "soft":
        return _softmax(_normal(case, rng), case.axis)
    labels = case.shape[case.axis] + ("background" in case.options)
    return rng.integers(labels, size=_sample_shape(case))


def _weights(case: Case, name: str, rng: np.random.Generator) -> np.ndarray:
    per_class = (case.shape[case.axis],)
    shapes = {
        "weight": case.shape,
        "pos_weight": per_class,
        "class_weight": per_class,
        "sample_weight": _sample_shape(case),
    }
    return rng.uniform(0.5, 2, shapes[name]).astype(case.dtype)


def _make_confident(
    logits: np.ndarray, targets: np.ndarray, case: Case, rng: np.random.Generator
) -> None:
    margins = rng.uniform(*CONFIDENT_MARGINS, targets.shape)
    wrong = rng.random(targets.shape) < CONFIDENTLY_WRONG_SHARE
    wrong.flat[0] = True
    if case.targets == "binary":
        logits += np.where(targets != wrong, margins, -margins)
    else:
        favourites = (targets + wrong) % case.shape[case.axis]
        _put_per_sample(logits, favourites, margins, case.axis)


def _mask_half(
    logits: np.ndarray, labels: np.ndarray, case: Case, rng: np.random.Generator
) -> None:
    logits[rng.integers(2, size=case.shape, dtype=bool)] = -np.inf
    _put_per_sample(logits, labels, np.zeros(labels.shape), case.axis)


def _put_per_sample(logits: np.ndarray, classes: np.ndarray, values: np.ndarray, axis: int) -> None:
    np.put_along_axis(logits, np.expand_dims(classes, axis), np.expand_dims(values, axis), axis)
