"""Finds the constant margins that minimise a loss, for a booster to start from."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from cyloss._api.losses import nll_loss, sigmoid_focal_loss
from cyloss._plan.view import host_array

if TYPE_CHECKING:
    from cyloss.boosting._margin_loss import MarginLoss

# An absent class gets this probability, as in LightGBM's own objectives.
MIN_PROBABILITY = 1e-15
MAX_MARGIN = -math.log(MIN_PROBABILITY)
BISECTION_STEPS = 64


def best_margins(loss: MarginLoss, labels: Any, weights: Any, classes: Any) -> Any:
    """Checks the arguments of `initial_score`, and computes its result."""
    labels = host_array("labels", labels)
    weights = None if weights is None else host_array("sample_weight", weights)
    if labels.ndim not in (1, 2):
        raise ValueError(f"labels has shape {labels.shape}; expected (rows,) or (rows, classes)")
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if weights is not None and weights.shape[:1] not in ((), labels.shape[:1]):
        raise ValueError(
            f"sample_weight has shape {weights.shape}; expected one for each of {len(labels)} rows"
        )
    if classes is not None and not isinstance(classes, numbers.Integral):
        raise TypeError(f"num_classes is {classes!r}; expected an integer or None")
    if loss.takes_class_labels and labels.ndim == 1:
        return _margins_for_class_labels(loss, labels, weights, classes)

    _agreed_classes(
        classes, labels.shape[1] if labels.ndim == 2 else 2, f"{loss!r} on these labels"
    )
    loss.mean(np.broadcast_to(0.0, labels.shape), labels, weights)  # checks them
    if loss.is_softmax:
        weights = _relative_weights(weights, len(labels))
        totals = weights[weights > 0] @ labels[weights > 0].astype(np.float64)
        return _softmax_margins(loss, totals, weights.sum())
    if labels.ndim == 1 and np.size(loss.options.get("pos_weight", 1)) == 1:
        # Equal targets cost the same, so each needs one row.
        weights = _relative_weights(weights, len(labels))
        labels, index = np.unique(labels[weights > 0].astype(np.float64), return_inverse=True)
        weights = np.bincount(index, weights[weights > 0])
    margins = _sigmoid_margins(loss.function, labels, weights, loss.options)
    return margins if margins.ndim else float(margins)


def _agreed_classes(given: Any, implied: int | None, source: str) -> int | None:
    """Returns the number of classes, after checking `num_classes` against what `source` implies."""
    if None not in (given, implied) and given != implied:
        raise ValueError(f"num_classes is {given}, but {source} has {implied} classes")
    return implied if given is None else int(given)


def _relative_weights(weights: np.ndarray | None, rows: int) -> np.ndarray:
    """Returns a float64 weight for each row, scaled to at most 1 so that no sum overflows."""
    wide = np.broadcast_to(1.0 if weights is None else weights.astype(np.float64).ravel(), rows)
    return wide / (wide.max(initial=0) or 1)


def _margins_for_class_labels(
    loss: MarginLoss, labels: np.ndarray, weights: np.ndarray | None, given: Any
) -> np.ndarray:
    """Returns the best margin of each class, from the total weight of each label."""
    options = dict(loss.options)
    background, ignored = options.pop("background", None), options.get("ignore_index", -100)
    if not loss.is_softmax:
        ignored = -1 if options.pop("ignore_index", None) is None else ignored
    per_class: Any = options.get("class_weight", options.get("alpha"))
    implied = len(per_class) if np.ndim(per_class) else int(background or 0)
    classes = _agreed_classes(given, implied or None, repr(loss))
    least, backgrounds = (2, 0) if loss.is_softmax else (1, 1)
    if classes is None:  # even a class that has no weight needs its margin
        named = labels.astype(np.float64)
        named = named[np.isfinite(named) & (named != ignored)]
        classes = max(int(min(named.max(initial=0), 2**31)) + 1 - backgrounds, least)
    elif classes < least:
        raise ValueError(f"num_classes is {classes}; expected at least {least}")

    # This checks the labels and weights, and gives each row's weight, or 0 if it is ignored.
    any_class = np.broadcast_to(-1.0, (len(labels), classes + backgrounds))
    weights = nll_loss(
        any_class, labels, ignore_index=ignored, sample_weight=weights, reduction="none"
    )
    weights = _relative_weights(weights, len(labels))
    kept = labels[weights > 0].astype(np.intp)
    totals = np.bincount(kept, weights[weights > 0], classes + backgrounds)
    if loss.is_softmax:
        return _softmax_margins(loss, totals, totals.sum())
    positives = totals[1:] if background == 0 else totals[:-1]
    targets = np.broadcast_to([[1.0], [0.0]], (2, len(positives)))
    return _sigmoid_margins(loss.function, targets, [positives, totals.sum() - positives], options)


def _bisect(increasing: Callable[[Any], Any], low: Any, high: Any) -> np.ndarray:
    """Finds where each element of an increasing function is 0, between `low` and `high`.

    Newton's method could diverge here, because a focal loss is not convex.
    """
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        value = increasing(middle)
        low, high = np.where(value <= 0, middle, low), np.where(value >= 0, middle, high)
    return np.asarray((low + high) / 2)


def _sigmoid_margins(
    function: Any, targets: Any, weights: Any, options: dict[str, Any]
) -> np.ndarray:
    """Returns the margin of each column at which an elementwise loss's gradient sums to 0."""

    def slopes(margins: np.ndarray) -> Any:
        logits = np.broadcast_to(margins, targets.shape)
        return function.grad(logits, targets, sample_weight=weights, **options).sum(axis=0)

    limit = np.full(targets.shape[1:], MAX_MARGIN)
    return _bisect(slopes, -limit, limit)


def _softmax_margins(loss: MarginLoss, totals: np.ndarray, total_weight: float) -> np.ndarray:
    """Returns the best margins of a softmax loss. `totals` is each class's weighted target sum."""
    options, classes = loss.options, len(totals)
    smoothing = float(options.get("label_smoothing", 0))
    mass = (1 - smoothing) * totals + smoothing * total_weight / classes
    if options.get("class_weight") is not None:
        mass *= _relative_weights(host_array("class_weight", options["class_weight"]), classes)
    probabilities = mass / mass.sum() if mass.any() else np.full(classes, 1 / classes)
    if loss.gamma:
        probabilities = _focal_probabilities(probabilities, loss.gamma)
    return float(options.get("temperature", 1)) * np.log(np.maximum(probabilities, MIN_PROBABILITY))


def _focal_probabilities(mass: np.ndarray, gamma: float) -> np.ndarray:
    """Returns the probabilities `p` that minimise `sum(mass * F(p))`, where F is the focal loss.

    At the minimum, `mass * F'(p)` is the same for every class. The inner bisection finds each `p`
    at which `log(-mass * F'(p))` equals a level, and the outer finds the level at which they sum to
    1.
    """
    limit, ones = np.full(len(mass), MAX_MARGIN), np.ones(len(mass))

    def log_slope(logits: np.ndarray) -> Any:
        slope = sigmoid_focal_loss.grad(logits, ones, alpha=None, gamma=gamma, reduction="sum")
        return np.log(mass) + np.log(-slope) + np.logaddexp(0, logits) + np.logaddexp(0, -logits)

    def probabilities_at(level: np.ndarray) -> Any:
        return 1 / (1 + np.exp(-_bisect(lambda logits: level - log_slope(logits), -limit, limit)))

    with np.errstate(divide="ignore"):
        probabilities = probabilities_at(
            _bisect(lambda level: 1 - probabilities_at(level).sum(), -800.0, 800.0)
        )
    return np.asarray(np.where(mass > 0, probabilities, 0) / probabilities.sum())
