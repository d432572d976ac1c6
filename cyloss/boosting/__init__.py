"""Turns a loss into an objective, a metric or an initial score for LightGBM or XGBoost.

Neither library is imported. Objectives and metrics can be pickled, and apply the row weights of the
booster's data set. They work on margins, the booster's raw scores: an array `(rows,)`, or
`(rows, C)` for C classes. An objective keeps the Hessian of a focal loss at or above the gradient's
absolute value, which bounds each step.

The functions share these parameters:

loss
    `cyloss.binary_cross_entropy_with_logits`, `cyloss.sigmoid_focal_loss`,
    `cyloss.softmax_cross_entropy` or `cyloss.softmax_focal_loss`.
hessian_floor
    For an objective: no Hessian is less than this number times the weight of its row.
**options
    The loss's own keywords, such as `gamma` or `class_weight`, which are checked at once. Those
    for row weights, the reduction, `axis`, `out`, `device` and `stream` are refused.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Callable

from cyloss.boosting._initial_score import best_margins
from cyloss.boosting._margin_loss import MarginLoss, Objective

if TYPE_CHECKING:
    from cyloss._api.types import Array
    from cyloss.boosting._margin_loss import Derivatives

__all__ = [
    "initial_score",
    "lightgbm_metric",
    "lightgbm_objective",
    "sklearn_objective",
    "xgboost_metric",
    "xgboost_objective",
]


def initial_score(
    loss: Callable[..., Any],
    labels: Array,
    /,
    sample_weight: Array | None = None,
    *,
    num_classes: int | None = None,
    **options: Any,
) -> Any:
    """Find the constant margin that minimises a loss, for a booster to start from.

    Parameters
    ----------
    loss, **options
        See `help(cyloss.boosting)`.
    labels
        The training labels or binary targets, `(rows,)`, or a matrix of targets, `(rows, C)`.
    sample_weight
        A weight for each row, `(rows,)`.
    num_classes
        C, for when the labels and options do not show it, as when the last class is absent.

    Returns
    -------
    A float for a loss of one margin, and an array `(C,)` for C margins. It is finite even if a
    class is absent.

    Examples
    --------
    >>> labels = [1] * 2 + [0] * 98
    >>> round(cyloss.boosting.initial_score(cyloss.sigmoid_focal_loss, labels, alpha=0.5), 4)
    -1.4478
    """
    return best_margins(Objective(loss, options, 0), labels, sample_weight, num_classes)


def lightgbm_objective(
    loss: Callable[..., Any], /, *, hessian_floor: float = 1e-16, **options: Any
) -> Callable[[Any, Any], Derivatives]:
    """Make the `"objective"` parameter of `lightgbm.train` or `lightgbm.cv` from a loss.

    The Hessian of a softmax loss of C classes is multiplied by `C / (C - 1)`, like LightGBM's own.

    Parameters
    ----------
    loss, hessian_floor, **options
        See `help(cyloss.boosting)`.

    Returns
    -------
    A function of `(margins, dataset)` that returns `(grad, hess)`, each in the shape of `margins`.

    Examples
    --------
    >>> objective = cyloss.boosting.lightgbm_objective(cyloss.sigmoid_focal_loss, gamma=1.5)
    >>> model = lightgbm.train({"objective": objective}, dataset)  # doctest: +SKIP
    """
    return partial(_lightgbm_derivatives, Objective(loss, options, hessian_floor))


def lightgbm_metric(
    loss: Callable[..., Any], /, **options: Any
) -> Callable[..., tuple[str, float, bool]]:
    """Make the `feval` of `lightgbm.train` or `lightgbm.cv` from a loss.

    The metric is also an `eval_metric` for `fit` of LightGBM's estimators. It needs raw margins,
    which LightGBM passes only if the objective is a custom one too.

    Parameters
    ----------
    loss, **options
        See `help(cyloss.boosting)`.

    Returns
    -------
    A function of `(margins, dataset)` or `(labels, margins, weights=None)`. It returns the loss's
    name, its weighted mean, and False, which says that lower is better.

    Examples
    --------
    >>> metric = cyloss.boosting.lightgbm_metric(cyloss.binary_cross_entropy_with_logits)
    >>> metric(np.array([0, 1]), np.zeros(2))
    ('binary_cross_entropy_with_logits', 0.6931..., False)
    """
    return partial(_lightgbm_score, MarginLoss(loss, options))


def xgboost_objective(
    loss: Callable[..., Any], /, *, hessian_floor: float = 1e-16, **options: Any
) -> Callable[[Any, Any], Derivatives]:
    """Make the `obj` of `xgboost.train` or `xgboost.cv` from a loss.

    The Hessian of a softmax loss is doubled, like XGBoost's own.

    Parameters
    ----------
    loss, hessian_floor, **options
        See `help(cyloss.boosting)`.

    Returns
    -------
    A function of `(margins, dmatrix)` that returns `(grad, hess)`, each in the shape of `margins`.

    Examples
    --------
    >>> objective = cyloss.boosting.xgboost_objective(cyloss.softmax_focal_loss, gamma=1.5)
    >>> model = xgboost.train({"num_class": 3}, dmatrix, obj=objective)  # doctest: +SKIP
    """
    return partial(_xgboost_derivatives, Objective(loss, options, hessian_floor))


def xgboost_metric(loss: Callable[..., Any], /, **options: Any) -> Callable[..., Any]:
    """Make the `custom_metric` of `xgboost.train` or `xgboost.cv` from a loss.

    The metric is also an `eval_metric` for XGBoost's estimators. It needs raw margins, which
    XGBoost passes only if the objective is a custom one too.

    Parameters
    ----------
    loss, **options
        See `help(cyloss.boosting)`.

    Returns
    -------
    A function of `(margins, dmatrix)` that returns the loss's name and its weighted mean. Given
    `(labels, margins, sample_weight=None)`, as by an estimator, it returns the mean alone.

    Examples
    --------
    >>> metric = cyloss.boosting.xgboost_metric(cyloss.binary_cross_entropy_with_logits)
    >>> round(metric(np.array([0, 1]), np.zeros(2)), 4)
    0.6931
    """
    metric = partial(_xgboost_score, MarginLoss(loss, options))
    vars(metric)["__name__"] = loss.__name__  # an estimator logs the metric under this name
    return metric


def sklearn_objective(
    loss: Callable[..., Any], /, *, hessian_floor: float = 1e-16, **options: Any
) -> Callable[..., Derivatives]:
    """Make the `objective` of an estimator such as `LGBMClassifier` or `XGBClassifier` from a loss.

    The objective computes what `xgboost_objective` does on float32 margins, which are XGBoost's,
    and what `lightgbm_objective` does on any others.

    Parameters
    ----------
    loss, hessian_floor, **options
        See `help(cyloss.boosting)`.

    Returns
    -------
    A function of `(labels, margins, sample_weight=None)` that returns `(grad, hess)`, each in the
    shape of `margins`.

    Examples
    --------
    >>> objective = cyloss.boosting.sklearn_objective(cyloss.binary_cross_entropy_with_logits)
    >>> grad, hess = objective(np.array([0, 1]), np.zeros(2))
    >>> grad.tolist(), hess.tolist()
    ([0.5, -0.5], [0.25, 0.25])
    """
    return partial(_estimator_derivatives, Objective(loss, options, hessian_floor))


# Users' pickles name the functions that are passed to `partial`, so those must keep their names.
def _lightgbm_derivatives(objective: Objective, margins: Any, dataset: Any) -> Derivatives:
    return objective.derivatives(margins, *_read_dataset(dataset), _lightgbm_softmax_factor)


# train() calls a metric with (margins, data), but an estimator with (labels, margins, weights).
def _lightgbm_score(
    loss: MarginLoss, first: Any, second: Any, weights: Any = None
) -> tuple[str, float, bool]:
    is_higher_better = False
    if _is_data_set(second):
        return loss.name, loss.mean(first, *_read_dataset(second)), is_higher_better
    return loss.name, loss.mean(second, first, weights), is_higher_better


def _xgboost_derivatives(objective: Objective, margins: Any, dmatrix: Any) -> Derivatives:
    return objective.derivatives(margins, *_read_dmatrix(dmatrix), _xgboost_softmax_factor)


def _xgboost_score(loss: MarginLoss, first: Any, second: Any, sample_weight: Any = None) -> Any:
    if _is_data_set(second):
        return loss.name, loss.mean(first, *_read_dmatrix(second))
    return loss.mean(second, first, sample_weight)


# LightGBM passes weights only to a function of three parameters, XGBoost only to `sample_weight`.
def _estimator_derivatives(
    objective: Objective, labels: Any, margins: Any, sample_weight: Any = None
) -> Derivatives:
    if _is_data_set(margins):
        raise TypeError(
            f"sklearn_objective was given a {type(margins).__name__}; expected an array of margins."
            " For train() and cv(), use lightgbm_objective or xgboost_objective"
        )
    is_xgboost = getattr(margins, "dtype", None) == "float32"
    factor = _xgboost_softmax_factor if is_xgboost else _lightgbm_softmax_factor
    return objective.derivatives(margins, labels, sample_weight, factor)


def _lightgbm_softmax_factor(classes: int) -> float:
    return classes / (classes - 1)


def _xgboost_softmax_factor(classes: int) -> float:
    return 2.0


def _is_data_set(data: Any) -> bool:
    return hasattr(data, "get_label")


def _read_dataset(dataset: Any) -> tuple[Any, Any]:
    if not hasattr(dataset, "num_data"):
        raise _wrong_interface(dataset, "a lightgbm.Dataset")
    return dataset.get_label(), dataset.get_weight()


def _read_dmatrix(dmatrix: Any) -> tuple[Any, Any]:
    if not hasattr(dmatrix, "num_row"):
        raise _wrong_interface(dmatrix, "an xgboost.DMatrix")
    weights = dmatrix.get_weight()
    return dmatrix.get_label(), weights if weights.size else None


def _wrong_interface(data: Any, expected: str) -> TypeError:
    return TypeError(
        f"the data is of type {type(data).__name__}; expected {expected}. The lightgbm_ and"
        " xgboost_ functions are each for their own library, and sklearn_objective is for the"
        " objective of an estimator"
    )
