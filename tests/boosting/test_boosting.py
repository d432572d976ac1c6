"""What the objectives and metrics return and refuse, given what a booster would pass them."""

import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cyloss
from cyloss import boosting

BINARY, FOCAL = cyloss.binary_cross_entropy_with_logits, cyloss.sigmoid_focal_loss
SOFTMAX, SOFTMAX_FOCAL = cyloss.softmax_cross_entropy, cyloss.softmax_focal_loss
OBJECTIVES = [boosting.lightgbm_objective, boosting.xgboost_objective, boosting.sklearn_objective]
METRICS = [boosting.lightgbm_metric, boosting.xgboost_metric]

# The last two rows are so wrong that a focal loss is concave there.
SCORES, BINARY_LABELS = np.array([0.5, -1.25, 2.0, 6.0, -6.0]), np.float32([1, 0, 0, 0, 1])
LOGITS = np.array([[0.5, 0, -1], [1, 2, 0.25], [-2, 0, 1.5], [6, 0, 0.5], [0, -6, 1]])
CLASS_LABELS = np.float32([0, 2, 2, 1, 1])
WEIGHTS = np.float32([2, 0, 0.5, 1, 3])


def sigmoid_cost(score, label, positive=1, negative=1, gamma=0):
    right = 1 / (1 + mpmath.exp(-score if label else score))
    return -(positive if label else negative) * (1 - right) ** gamma * mpmath.log(right)


def softmax_cost(row, label, class_weight=(1, 1, 1), gamma=0):
    right = mpmath.exp(row[label]) / sum(map(mpmath.exp, row))
    return -class_weight[label] * (1 - right) ** gamma * mpmath.log(right)


def one_against_all_cost(row, label):
    return sum(sigmoid_cost(score, c == label, 0.25, 0.75, 2) for c, score in enumerate(row))


class Case:
    """A loss, its data, and each row's cost and derivatives from mpmath."""

    def __init__(self, loss, options, margins, cost):
        self.loss, self.options, self.margins = loss, options, margins
        self.labels = BINARY_LABELS if margins.ndim == 1 else CLASS_LABELS
        self._cost = cost

    def derivative(self, order):
        rows = self.margins.reshape(len(self.labels), -1).tolist()
        with mpmath.workdps(30):
            derivatives = [
                mpmath.diff(lambda *x, y=int(label): self._cost(x, y), row, orders)
                for row, label in zip(rows, self.labels)
                for orders in (order * np.eye(len(row), dtype=int)).tolist()
            ]
        return np.array(derivatives, float).reshape(self.margins.shape)


CASES = {
    "binary": Case(BINARY, {"pos_weight": 3}, SCORES, lambda x, y: sigmoid_cost(x[0], y, 3)),
    "focal": Case(FOCAL, {"gamma": 1.5}, SCORES, lambda x, y: sigmoid_cost(*x, y, 0.25, 0.75, 1.5)),
    "one against all": Case(FOCAL, {"background": 3}, LOGITS, one_against_all_cost),
    "softmax": Case(
        SOFTMAX, {"class_weight": [1, 2, 4]}, LOGITS, lambda x, y: softmax_cost(x, y, [1, 2, 4])
    ),
    "softmax focal": Case(SOFTMAX_FOCAL, {}, LOGITS, lambda x, y: softmax_cost(x, y, gamma=2)),
}


def read_only(array, dtype, order="C"):
    array = np.array(array, dtype, order=order)
    array.flags.writeable = False
    return array


def dataset(labels, weights=None):
    return SimpleNamespace(
        get_label=lambda: labels, get_weight=lambda: weights, num_data=lambda: len(labels)
    )


def dmatrix(labels, weights=None):
    weights = np.float32([]) if weights is None else weights
    return SimpleNamespace(
        get_label=lambda: labels, get_weight=lambda: weights, num_row=lambda: len(labels)
    )


def as_lightgbm(function, margins, labels, weights=None):
    return function(read_only(margins, np.float64, "F"), dataset(labels, weights))


def as_xgboost(function, margins, labels, weights=None):
    return function(read_only(margins, np.float32), dmatrix(labels, weights))


def as_lightgbm_estimator(function, margins, labels, weights=None):
    return function(labels, read_only(margins, np.float64, "F"), weights)


def as_xgboost_estimator(function, margins, labels, weights=None):
    keywords = {} if weights is None else {"sample_weight": weights}
    return function(labels, read_only(margins, np.float32), **keywords)


each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
each_weighting = pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
each_interface = pytest.mark.parametrize(
    ("make", "call", "softmax_factor", "tolerance"),
    [
        (boosting.lightgbm_objective, as_lightgbm, 3 / 2, 1e-12),
        (boosting.sklearn_objective, as_lightgbm_estimator, 3 / 2, 1e-12),
        (boosting.xgboost_objective, as_xgboost, 2, 1e-5),
        (boosting.sklearn_objective, as_xgboost_estimator, 2, 1e-5),
    ],
)
each_maker = pytest.mark.parametrize("make", OBJECTIVES + METRICS)


@each_case
@each_weighting
@each_interface
@pytest.mark.parametrize("floor", [{}, {"hessian_floor": 0.05}], ids=["default", "raised"])
def test_derivatives(case, weights, make, call, softmax_factor, tolerance, floor):
    objective = make(case.loss, **case.options, **floor)
    gradient, hessian = call(objective, case.margins, case.labels, weights)

    factor = softmax_factor if case.loss in (SOFTMAX, SOFTMAX_FOCAL) else 1
    floored = np.maximum(factor * case.derivative(2), floor.get("hessian_floor", 1e-16))
    if case.loss in (FOCAL, SOFTMAX_FOCAL):
        floored = np.maximum(floored, abs(case.derivative(1)))
    by_row = 1 if weights is None else weights
    assert_allclose(gradient.T, by_row * case.derivative(1).T, rtol=tolerance)
    assert_allclose(hessian.T, by_row * floored.T, rtol=tolerance)


@pytest.mark.parametrize("name", ["focal", "one against all", "softmax focal"])
def test_the_cases_need_the_floor(name):
    assert CASES[name].derivative(2).min() < 0


@each_weighting
@pytest.mark.parametrize("name", ["binary", "focal", "softmax focal"])
def test_metrics_are_weighted_means(name, weights):
    case = CASES[name]
    costs = case.derivative(0).reshape(len(case.labels), -1)[:, 0]
    mean = np.average(costs, weights=weights)
    data = case.margins, case.labels, weights
    lightgbm_result = as_lightgbm(boosting.lightgbm_metric(case.loss, **case.options), *data)
    xgboost_result = as_xgboost(boosting.xgboost_metric(case.loss, **case.options), *data)
    assert lightgbm_result == (case.loss.__name__, pytest.approx(mean, rel=1e-12), False)
    assert xgboost_result == (case.loss.__name__, pytest.approx(mean, rel=1e-5))

    metric = boosting.lightgbm_metric(case.loss, **case.options)
    assert as_lightgbm_estimator(metric, *data) == lightgbm_result
    metric = boosting.xgboost_metric(case.loss, **case.options)
    assert (metric.__name__, as_xgboost_estimator(metric, *data)) == xgboost_result


def test_the_flat_margins_of_lightgbm_3():
    case, flat = CASES["softmax"], LOGITS.T.ravel()
    objective = boosting.lightgbm_objective(SOFTMAX, **case.options)
    gradient, hessian = as_lightgbm(objective, flat, CLASS_LABELS, WEIGHTS)
    assert_allclose(gradient, (WEIGHTS * case.derivative(1).T).ravel(), rtol=1e-12)
    assert_allclose(hessian, (1.5 * WEIGHTS * case.derivative(2).T).ravel(), rtol=1e-12)

    _, mean, _ = as_lightgbm(boosting.lightgbm_metric(SOFTMAX_FOCAL), flat, CLASS_LABELS)
    assert mean == pytest.approx(CASES["softmax focal"].derivative(0)[:, 0].mean(), rel=1e-12)


@pytest.mark.parametrize("shape", [(5, 3), (15,)])
def test_a_matrix_of_targets_from_xgboost(shape):
    targets = np.eye(3, dtype=np.float32)[CLASS_LABELS.astype(int)].reshape(shape)
    gradient, _ = as_xgboost(boosting.xgboost_objective(FOCAL), LOGITS, targets, WEIGHTS)
    assert_allclose(gradient.T, WEIGHTS * CASES["one against all"].derivative(1).T, rtol=1e-5)


def test_the_booster_keeps_its_buffer_and_earlier_results():
    objective, margins = boosting.lightgbm_objective(SOFTMAX), np.asfortranarray(LOGITS)
    first, second = (objective(margins, dataset(CLASS_LABELS)) for _ in range(2))
    assert_array_equal(margins, LOGITS)
    assert not any(np.shares_memory(a, b) for a in first for b in (margins, *second))
    assert all(array.flags.f_contiguous for array in first)  # or LightGBM would reorder them


def as_the_first_release_pickled_them(_):
    return pickle.loads(
        (Path(__file__).parents[1] / "release/frozen/objectives.pickle").read_bytes()
    )


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f)), as_the_first_release_pickled_them],
)
def test_copies_keep_their_options(clone):
    objectives = [make(FOCAL, gamma=1.5, hessian_floor=0.1) for make in OBJECTIVES]
    copies = clone([*objectives, *(make(FOCAL, gamma=1.5) for make in METRICS)])
    for objective, call in zip(copies, [as_lightgbm, as_xgboost, as_lightgbm_estimator]):
        gradient, hessian = call(objective, SCORES, BINARY_LABELS)
        assert_allclose(gradient, CASES["focal"].derivative(1), rtol=1e-5)
        assert hessian.min() == pytest.approx(0.1)
    for metric, call in zip(copies[3:], [as_lightgbm, as_xgboost]):
        mean = call(metric, SCORES, BINARY_LABELS)[1]
        assert mean == pytest.approx(CASES["focal"].derivative(0).mean(), rel=1e-5)


def test_what_an_estimator_sees():
    objective = boosting.sklearn_objective(FOCAL, gamma=1.5)
    assert list(inspect.signature(objective).parameters) == ["labels", "margins", "sample_weight"]
    assert "sigmoid_focal_loss(gamma=1.5)" in repr(objective)


def test_no_booster_is_imported():
    code = """
import sys, cyloss
for name in cyloss.boosting.__all__:
    labels = [[0, 1]] if name == "initial_score" else []
    getattr(cyloss.boosting, name)(cyloss.sigmoid_focal_loss, *labels)
print(sorted({"lightgbm", "xgboost", "sklearn", "scipy"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@each_maker
@pytest.mark.parametrize(
    "loss", [cyloss.binary_cross_entropy, cyloss.nll_loss, FOCAL.grad, "sigmoid_focal_loss", None]
)
def test_other_losses_are_refused(make, loss):
    with pytest.raises(TypeError, match="loss is .*; expected .*softmax_focal_loss"):
        make(loss)


@each_maker
@pytest.mark.parametrize(
    ("loss", "options", "error", "message"),
    [
        (FOCAL, {"gama": 2}, TypeError, "gama is not an option of sigmoid_focal_loss; .*gamma"),
        (
            BINARY,
            {"gamma": 2},
            TypeError,
            "gamma is not an option .*expected pos_weight, label_smoothing, ignore_index$",
        ),
        (FOCAL, {"reduction": "mean"}, TypeError, "reduction cannot be set"),
        (FOCAL, {"normalizer": 5}, TypeError, "normalizer cannot be set"),
        (FOCAL, {"fg_num": 5}, TypeError, "fg_num cannot be set"),
        (FOCAL, {"weight": WEIGHTS}, TypeError, "weight cannot be set .*data set"),
        (SOFTMAX, {"sample_weight": WEIGHTS}, TypeError, "sample_weight cannot be set .*data set"),
        (SOFTMAX, {"axis": 0}, TypeError, "axis cannot be set"),
        (SOFTMAX, {"out": LOGITS}, TypeError, "out cannot be set"),
        (FOCAL, {"gamma": -1}, ValueError, "gamma"),
        (FOCAL, {"alpha": 2}, ValueError, "alpha"),
        (FOCAL, {"background": -2}, ValueError, "background"),
        (BINARY, {"pos_weight": -1}, ValueError, "pos_weight"),
        (SOFTMAX, {"label_smoothing": 2}, ValueError, "label_smoothing"),
        (SOFTMAX, {"class_weight": [1, 1, 1, -1]}, ValueError, r"class_weight\[3\]"),
    ],
)
def test_bad_options_are_refused_at_once(make, loss, options, error, message):
    with pytest.raises(error, match=message):
        make(loss, **options)


@pytest.mark.parametrize("make", OBJECTIVES)
@pytest.mark.parametrize("option", ["softcap", "z_loss"])
def test_options_without_a_hessian_are_refused_at_once(make, option):
    with pytest.raises(ValueError, match=option):
        make(SOFTMAX, **{option: 1.0})


@pytest.mark.parametrize("make", OBJECTIVES)
@pytest.mark.parametrize(
    ("floor", "error"),
    [(-1, ValueError), (np.nan, ValueError), (np.inf, ValueError), (None, TypeError)],
)
def test_bad_floors_are_refused(make, floor, error):
    with pytest.raises(error, match=f"hessian_floor is {floor}"):
        make(FOCAL, hessian_floor=floor)


@pytest.mark.parametrize(
    ("loss", "margins", "labels", "message"),
    [
        (SOFTMAX, SCORES, BINARY_LABELS, "num_class"),
        (FOCAL, LOGITS, CLASS_LABELS, "softmax loss, or sigmoid_focal_loss with background=3"),
        (SOFTMAX, LOGITS, CLASS_LABELS + 1, r"labels\[1\] is 3"),
        (BINARY, SCORES, 2 * BINARY_LABELS - 1, r"targets\[1\] is -1"),
    ],
)
def test_data_that_does_not_suit_the_loss(loss, margins, labels, message):
    with pytest.raises(ValueError, match=message):
        as_lightgbm(boosting.lightgbm_objective(loss), margins, labels)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (boosting.lightgbm_objective, (SCORES, dmatrix(BINARY_LABELS)), "lightgbm.Dataset"),
        (boosting.xgboost_objective, (SCORES, dataset(BINARY_LABELS)), "xgboost.DMatrix"),
        (boosting.xgboost_objective, (BINARY_LABELS, SCORES), "sklearn_objective is for"),
        (boosting.xgboost_metric, (SCORES, dataset(BINARY_LABELS)), "xgboost.DMatrix"),
        (boosting.sklearn_objective, (SCORES, dataset(BINARY_LABELS)), "use lightgbm_objective"),
    ],
)
def test_the_wrong_interface_is_named(make, arguments, message):
    with pytest.raises(TypeError, match=message):
        make(BINARY)(*arguments)
