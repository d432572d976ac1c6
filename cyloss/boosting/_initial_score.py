"""The constant margins that minimise a loss, for a booster to start from."""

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
LEAST_SHARE = 1e-15
MOST_MARGIN = -math.log(LEAST_SHARE)
HALVINGS = 64


def best_margins(loss: MarginLoss, labels: Any, weights: Any, classes: Any) -> Any:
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
        return _of_class_labels(loss, labels, weights, classes)

    _agreed_classes(
        classes, labels.shape[1] if labels.ndim == 2 else 2, f"{loss!r} on these labels"
    )
    loss.mean(np.broadcast_to(0.0, labels.shape), labels, weights)  # checks them
    if loss.is_softmax:
        weights = _relative(weights, len(labels))
        totals = weights[weights > 0] @ labels[weights > 0].astype(np.float64)
        return _of_softmax(loss, totals, weights.sum())
    if labels.ndim == 1 and np.size(loss.options.get("pos_weight", 1)) == 1:
        # Equal targets cost the same, so each needs one row.
        weights = _relative(weights, len(labels))
        labels, index = np.unique(labels[weights > 0].astype(np.float64), return_inverse=True)
        weights = np.bincount(index, weights[weights > 0])
    margins = _of_sigmoids(loss.function, labels, weights, loss.options)
    return margins if margins.ndim else float(margins)


def _agreed_classes(given: Any, implied: int | None, source: str) -> int | None:
    if None not in (given, implied) and given != implied:
        raise ValueError(f"num_classes is {given}, but {source} has {implied} classes")
    return implied if given is None else int(given)


def _relative(weights: np.ndarray | None, rows: int) -> np.ndarray:
    """One for each row and at most 1, so that their sum is in range."""
    wide = np.broadcast_to(1.0 if weights is None else weights.astype(np.float64).ravel(), rows)
    return wide / (wide.max(initial=0) or 1)


def _of_class_labels(
    loss: MarginLoss, labels: np.ndarray, weights: np.ndarray | None, given: Any
) -> np.ndarray:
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
    weights = _relative(weights, len(labels))
    kept = labels[weights > 0].astype(np.intp)
    totals = np.bincount(kept, weights[weights > 0], classes + backgrounds)
    if loss.is_softmax:
        return _of_softmax(loss, totals, totals.sum())
    positives = totals[1:] if background == 0 else totals[:-1]
    targets = np.broadcast_to([[1.0], [0.0]], (2, len(positives)))
    return _of_sigmoids(loss.function, targets, [positives, totals.sum() - positives], options)


def _root(increasing: Callable[[Any], Any], low: Any, high: Any) -> np.ndarray:
    """Bisects each element; a focal loss is not convex, so Newton's steps could run away."""
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        value = increasing(middle)
        low, high = np.where(value <= 0, middle, low), np.where(value >= 0, middle, high)
    return np.asarray((low + high) / 2)


def _of_sigmoids(function: Any, targets: Any, weights: Any, options: dict[str, Any]) -> np.ndarray:
    def slopes(margins: np.ndarray) -> Any:
        logits = np.broadcast_to(margins, targets.shape)
        return function.grad(logits, targets, sample_weight=weights, **options).sum(axis=0)

    most = np.full(targets.shape[1:], MOST_MARGIN)
    return _root(slopes, -most, most)


def _of_softmax(loss: MarginLoss, totals: np.ndarray, total_weight: float) -> np.ndarray:
    """`totals` are the weighted sums of each class's targets."""
    options, classes = loss.options, len(totals)
    smoothing = float(options.get("label_smoothing", 0))
    mass = (1 - smoothing) * totals + smoothing * total_weight / classes
    if options.get("class_weight") is not None:
        mass *= _relative(host_array("class_weight", options["class_weight"]), classes)
    shares = mass / mass.sum() if mass.any() else np.full(classes, 1 / classes)
    if loss.gamma:
        shares = _focal_shares(shares, loss.gamma)
    return float(options.get("temperature", 1)) * np.log(np.maximum(shares, LEAST_SHARE))


def _focal_shares(mass: np.ndarray, gamma: float) -> np.ndarray:
    """The `p` that add up to 1 and minimise `sum(mass F(p))`: there all `mass F'(p)` are equal."""
    most, ones = np.full(len(mass), MOST_MARGIN), np.ones(len(mass))

    def log_pull(odds: np.ndarray) -> Any:
        slope = sigmoid_focal_loss.grad(odds, ones, alpha=None, gamma=gamma, reduction="sum")
        return np.log(mass) + np.log(-slope) + np.logaddexp(0, odds) + np.logaddexp(0, -odds)

    def shares_at(level: np.ndarray) -> Any:
        return 1 / (1 + np.exp(-_root(lambda odds: level - log_pull(odds), -most, most)))

    with np.errstate(divide="ignore"):
        shares = shares_at(_root(lambda level: 1 - shares_at(level).sum(), -800.0, 800.0))
    return np.asarray(np.where(mass > 0, shares, 0) / shares.sum())
