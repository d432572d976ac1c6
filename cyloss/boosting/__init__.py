"""Objectives and metrics for LightGBM and XGBoost. Neither library is imported.

Each function takes a loss that has `grad_and_hess`, and that loss's own keywords. Objectives and
metrics can be pickled, and apply the weights of the booster's data set. An objective keeps the
Hessian of a focal loss at or above the gradient's size, which bounds each step.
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
    """The constant margin that minimises `loss(..., **options)` on these labels.

    It is a float for a loss of one margin, and an array `(C,)` for C of them, and is finite even
    if a class is absent. `num_classes` gives C where the labels and options do not.

    >>> import cyloss
    >>> labels = [1] * 2 + [0] * 98
    >>> round(cyloss.boosting.initial_score(cyloss.sigmoid_focal_loss, labels, alpha=0.5), 4)
    -1.4478
    """
    return best_margins(Objective(loss, options, 0), labels, sample_weight, num_classes)


def lightgbm_objective(
    loss: Callable[..., Any], /, *, hessian_floor: float = 1e-16, **options: Any
) -> Callable[[Any, Any], Derivatives]:
    """`loss(..., **options)` as the `"objective"` parameter of `lightgbm.train` or `lightgbm.cv`.

    The Hessian of a softmax loss of C classes is multiplied by `C / (C - 1)`, like LightGBM's own.
    No Hessian is less than `hessian_floor` times the weight of its row.
    """
    return partial(_lightgbm_derivatives, Objective(loss, options, hessian_floor))


def lightgbm_metric(
    loss: Callable[..., Any], /, **options: Any
) -> Callable[..., tuple[str, float, bool]]:
    """The mean of `loss(..., **options)` as the `feval` of `lightgbm.train` or `lightgbm.cv`.

    It is also an `eval_metric` for `fit` of LightGBM's estimators. It needs raw margins, which
    LightGBM passes only if the objective is a custom one too.
    """
    return partial(_lightgbm_score, MarginLoss(loss, options))


def xgboost_objective(
    loss: Callable[..., Any], /, *, hessian_floor: float = 1e-16, **options: Any
) -> Callable[[Any, Any], Derivatives]:
    """`loss(..., **options)` as the `obj` of `xgboost.train` or `xgboost.cv`.

    The Hessian of a softmax loss is doubled, like XGBoost's own. No Hessian is less than
    `hessian_floor` times the weight of its row.
    """
    return partial(_xgboost_derivatives, Objective(loss, options, hessian_floor))


def xgboost_metric(loss: Callable[..., Any], /, **options: Any) -> Callable[..., Any]:
    """The mean of `loss(..., **options)` as the `custom_metric` of `xgboost.train` or `xgboost.cv`.

    It is also an `eval_metric` for XGBoost's estimators. It needs raw margins, which XGBoost passes
    only if the objective is a custom one too.
    """
    metric = partial(_xgboost_score, MarginLoss(loss, options))
    vars(metric)["__name__"] = loss.__name__  # what an estimator logs it as
    return metric


def sklearn_objective(
    loss: Callable[..., Any], /, *, hessian_floor: float = 1e-16, **options: Any
) -> Callable[..., Derivatives]:
    """`loss(..., **options)` as the `objective` of an estimator such as `LGBMClassifier`.

    It computes what `xgboost_objective` does on float32 margins, which are XGBoost's, and what
    `lightgbm_objective` does on any others.
    """
    return partial(_estimator_derivatives, Objective(loss, options, hessian_floor))


def _lightgbm_derivatives(objective: Objective, margins: Any, dataset: Any) -> Derivatives:
    return objective.derivatives(margins, *_read_dataset(dataset), _lightgbm_softmax_factor)


# train() passes a metric (margins, data), and an estimator (labels, margins, weights).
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


# To pass weights, LightGBM wants exactly three parameters, and XGBoost one of this name.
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
