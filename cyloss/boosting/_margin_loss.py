"""Applies a loss with fixed options to a booster's margins, labels and weights."""

from __future__ import annotations

import inspect
import math
import numbers
from typing import Any, Callable

import numpy as np

from cyloss._api import losses
from cyloss._plan.plan import OPERATIONS
from cyloss._plan.view import host_array

Derivatives = tuple[np.ndarray, np.ndarray]

_REFUSED_OPTIONS = {
    **dict.fromkeys(["weight", "sample_weight"], "weights come from the booster's data set"),
    **dict.fromkeys(
        ["reduction", "normalizer", "fg_num", "grad_output"],
        "an objective is always a sum over the rows, and a metric their mean",
    ),
    **dict.fromkeys(
        ["axis", "out", "device", "stream"], "the booster decides where its arrays lie"
    ),
}
# The largest Newton step, |g| / h, that one row of a focal loss may ask for. docs/boosting.md has
# the measurements behind it.
_LONGEST_FOCAL_STEP = 1


class MarginLoss:
    """A loss and its options. Users' models hold pickles of it, so attributes keep their names."""

    def __init__(self, loss: Any, options: dict[str, Any]) -> None:
        self.name = _checked_name(loss)
        _check_option_names(loss, options)
        self._loss, self._options = loss, options
        self._is_softmax = not OPERATIONS[self.name]["is_elementwise"]
        self._takes_class_labels = self._is_softmax or options.get("background") is not None
        self._check_option_values()

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"{self.name}({options})"

    @property
    def function(self) -> Any:
        return self._loss

    @property
    def options(self) -> dict[str, Any]:
        return self._options

    @property
    def is_softmax(self) -> bool:
        return self._is_softmax

    @property
    def takes_class_labels(self) -> bool:
        return self._takes_class_labels

    @property
    def gamma(self) -> float:
        """The focal exponent, which is 0 for a loss that is not focal."""
        return float({**OPERATIONS[self.name]["defaults"], **self._options}.get("gamma") or 0)

    def mean(self, margins: Any, labels: Any, weights: Any) -> float:
        return self._loss(*self._by_row(margins, labels), sample_weight=weights, **self._options)

    def _check_option_values(self) -> None:
        """Calls the loss once, so that a bad option raises now rather than during training."""
        self._loss(*self._trial_row(), **self._options)

    def _trial_row(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns margins and labels for one row, with as many classes as the options imply."""
        background = self._options.get("background")
        names = {"class_weight", "pos_weight", "alpha"} & self._options.keys()
        arrays = [name for name in names if np.ndim(self._options[name])]
        if isinstance(background, numbers.Integral) and int(background) > 0:
            classes = int(background)
        else:
            shape = host_array(arrays[0], self._options[arrays[0]]).shape if arrays else ()
            classes = max(shape[-1:] + (2,))
        margins = np.zeros((1, classes))
        return margins, np.zeros(1) if self._takes_class_labels else margins

    def _by_row(self, margins: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
        """Checks a booster's margins and labels, and reshapes them to one row for each sample."""
        margins, labels = host_array("margins", margins), host_array("labels", labels)
        rows = len(labels)
        if margins.ndim == 1 and 0 < rows < margins.size and margins.size % rows == 0:
            margins = margins.reshape(rows, -1, order="F")  # LightGBM 3: one class after another
        elif margins.ndim == 2 and labels.size == margins.size:
            labels = labels.reshape(margins.shape)  # XGBoost flattens a matrix of targets

        has_classes = margins.ndim == 2 and margins.shape[1] > 1
        if self._takes_class_labels and not has_classes:
            raise ValueError(
                f"margins has shape {margins.shape}; {self!r} expects a column for each class."
                " Set the booster's num_class or, for two classes, use a loss of one margin,"
                " such as binary_cross_entropy_with_logits"
            )
        if has_classes and not self._takes_class_labels and labels.shape != margins.shape:
            raise ValueError(
                f"margins has shape {margins.shape} and labels {labels.shape}; {self!r} expects a"
                " target for each margin. For class labels, use a softmax loss, or"
                f" sigmoid_focal_loss with background={margins.shape[1]}"
            )
        return margins, labels


class Objective(MarginLoss):
    """A `MarginLoss` that also gives the gradient and Hessian that a booster trains on."""

    def __init__(self, loss: Any, options: dict[str, Any], hessian_floor: float) -> None:
        super().__init__(loss, options)
        self._hessian_floor = _checked_floor(hessian_floor)

    def derivatives(
        self, margins: Any, labels: Any, weights: Any, softmax_factor: Callable[[int], float]
    ) -> Derivatives:
        """Returns the gradient and the adjusted Hessian, as new arrays laid out like `margins`.

        `softmax_factor(classes)` multiplies the Hessian of a softmax loss.
        """
        logits, targets = self._by_row(margins, labels)
        gradient, hessian = self._loss.grad_and_hess(
            logits, targets, reduction="sum", sample_weight=weights, **self._options
        )
        if self._is_softmax:
            hessian *= softmax_factor(logits.shape[1])
        if self.gamma:  # the loss is concave or nearly flat where a margin is badly wrong
            np.maximum(hessian, np.abs(gradient) / _LONGEST_FOCAL_STEP, out=hessian)
        # Weighted, so that a row of weight 2 counts as two rows, and one of weight 0 as none.
        floor = self._hessian_floor * np.asarray(1 if weights is None else weights, hessian.dtype)
        np.maximum(hessian.T, floor, out=hessian.T)
        if np.ndim(margins) == 1:
            return gradient.ravel(order="F"), hessian.ravel(order="F")
        return gradient, hessian

    def _check_option_values(self) -> None:
        self._loss.grad_and_hess(*self._trial_row(), **self._options)


def _checked_name(loss: Any) -> str:
    names = [name for name, row in OPERATIONS.items() if row["has_hessian"]]
    for name in names:
        if loss is getattr(losses, name):
            return name
    given = getattr(loss, "__qualname__", repr(loss))
    raise TypeError(f"loss is {given}; expected one of the functions cyloss.{', '.join(names)}")


def _check_option_names(loss: Any, options: dict[str, Any]) -> None:
    accepted = [
        name
        for name, parameter in inspect.signature(loss).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in _REFUSED_OPTIONS
    ]
    for name in options:
        if name in _REFUSED_OPTIONS:
            raise TypeError(f"{name} cannot be set here: {_REFUSED_OPTIONS[name]}")
        if name not in accepted:
            raise TypeError(
                f"{name} is not an option of {loss.__name__}; expected {', '.join(accepted)}"
            )


def _checked_floor(floor: float) -> float:
    if not isinstance(floor, numbers.Real):
        raise TypeError(f"hessian_floor is {floor!r}; expected a number")
    if not 0 <= floor < math.inf:
        raise ValueError(f"hessian_floor is {floor!r}; expected a finite number >= 0")
    return float(floor)
