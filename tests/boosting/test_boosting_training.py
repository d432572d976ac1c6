"""Real LightGBM and XGBoost models, beside those that their built-in objectives train."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_classification
from sklearn.metrics import (
    average_precision_score,
    balanced_accuracy_score,
    log_loss,
    roc_auc_score,
)
from sklearn.model_selection import train_test_split
from support.optional import import_or_skip

import cyloss
from cyloss import boosting

lightgbm, xgboost = import_or_skip("lightgbm"), import_or_skip("xgboost")

BINARY, SOFTMAX = cyloss.binary_cross_entropy_with_logits, cyloss.softmax_cross_entropy
ROUNDS = 20
LIGHTGBM = {"n_jobs": 1, "verbose": -1, "num_leaves": 4, "boost_from_average": False}
XGBOOST = {"n_jobs": 1, "max_depth": 2}
# Both store gradients in float32, and XGBoost its margins too.
TOLERANCE = 1e-5


class Task:
    def __init__(self, load, is_weighted):
        self.features, self.labels = load(return_X_y=True)
        classes = self.labels.max() + 1
        self.loss = BINARY if classes == 2 else SOFTMAX
        self.num_class = {} if classes == 2 else {"num_class": classes}
        self.zeros = np.zeros((len(self.labels), *self.num_class.values()))
        self.weights = None
        if is_weighted:
            self.weights = np.random.default_rng(0).uniform(0.2, 3, len(self.labels))
            self.weights[::10] = 0


@pytest.fixture(params=[False, True], ids=["plain", "weighted"])
def is_weighted(request):
    return request.param


@pytest.fixture(params=[load_breast_cancer, load_wine], ids=["binary", "multiclass"])
def task(request, is_weighted):
    return Task(request.param, is_weighted)


def assert_same_margins(actual, expected):
    assert np.ptp(expected) > 2
    assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


def train_lightgbm(task, parameters, metric=None):
    data, history = lightgbm.Dataset(task.features, task.labels, weight=task.weights), {}
    model = lightgbm.train(
        {**LIGHTGBM, **task.num_class, **parameters},
        data,
        ROUNDS,
        valid_sets=[data],
        feval=metric,
        callbacks=[lightgbm.record_evaluation(history)],
    )
    (losses,) = history["training"].values()
    return model.predict(task.features, raw_score=True), losses


def train_xgboost(task, parameters, **custom):
    data = xgboost.DMatrix(
        task.features, task.labels, weight=task.weights, base_margin=task.zeros, nthread=1
    )
    history = {}
    model = xgboost.train(
        {**XGBOOST, **task.num_class, **parameters},
        data,
        ROUNDS,
        evals=[(data, "training")],
        evals_result=history,
        verbose_eval=False,
        **custom,
    )
    (losses,) = history["training"].values()
    return model.predict(data, output_margin=True), losses


def test_lightgbm_matches_its_own_objective_and_metric(task):
    built_in = "multiclass" if task.num_class else "binary"
    expected_margins, expected_losses = train_lightgbm(task, {"objective": built_in})
    margins, losses = train_lightgbm(
        task,
        {"objective": boosting.lightgbm_objective(task.loss)},
        boosting.lightgbm_metric(task.loss),
    )
    assert_same_margins(margins, expected_margins)
    assert_allclose(losses, expected_losses, rtol=1e-6)


def test_xgboost_matches_its_own_objective_and_metric(task):
    built_in = "multi:softprob" if task.num_class else "binary:logistic"
    expected_margins, expected_losses = train_xgboost(task, {"objective": built_in})
    margins, losses = train_xgboost(
        task,
        {"disable_default_eval_metric": True},
        obj=boosting.xgboost_objective(task.loss),
        custom_metric=boosting.xgboost_metric(task.loss),
    )
    assert_same_margins(margins, expected_margins)
    assert_allclose(losses, expected_losses, rtol=0, atol=1e-6)  # it keeps six decimals of ours


def test_lightgbm_estimator_matches_its_own_objective(task):
    def margins(objective):
        model = clone(lightgbm.LGBMClassifier(objective=objective, n_estimators=ROUNDS, **LIGHTGBM))
        model.fit(task.features, task.labels, sample_weight=task.weights)
        return pickle.loads(pickle.dumps(model)).predict(task.features, raw_score=True)

    assert_same_margins(margins(boosting.sklearn_objective(task.loss)), margins(None))


def test_xgboost_estimator_matches_its_own_objective(task):
    def margins(**objective):
        model = clone(xgboost.XGBClassifier(**objective, n_estimators=ROUNDS, **XGBOOST))
        model.fit(task.features, task.labels, sample_weight=task.weights, base_margin=task.zeros)
        restored = pickle.loads(pickle.dumps(model))
        return restored.predict(task.features, output_margin=True, base_margin=task.zeros)

    assert_same_margins(margins(objective=boosting.sklearn_objective(task.loss)), margins())


def test_pos_weight_matches_scale_pos_weight(is_weighted):
    task = Task(load_breast_cancer, is_weighted)
    expected, _ = train_lightgbm(task, {"objective": "binary", "scale_pos_weight": 4})
    objective = boosting.lightgbm_objective(BINARY, pos_weight=4)
    margins, _ = train_lightgbm(task, {"objective": objective, "metric": "auc"})
    assert_same_margins(margins, expected)


def test_one_against_all_matches_lightgbm(is_weighted):
    task = Task(load_wine, is_weighted)
    expected, _ = train_lightgbm(task, {"objective": "multiclassova"})
    options = {"background": 3, "alpha": None, "gamma": 0}
    objective = boosting.lightgbm_objective(cyloss.sigmoid_focal_loss, **options)
    margins, _ = train_lightgbm(task, {"objective": objective, "metric": "multi_error"})
    assert_same_margins(margins, expected)


def test_several_targets_match_xgboost(is_weighted):
    task = Task(load_wine, is_weighted)
    task.labels, task.num_class = np.eye(3)[task.labels], {}
    expected, _ = train_xgboost(task, {"objective": "binary:logistic"})
    margins, _ = train_xgboost(task, {}, obj=boosting.xgboost_objective(BINARY))
    assert_same_margins(margins, expected)


def test_the_initial_score_of_the_built_in_objective(task):
    built_in = "multiclass" if task.num_class else "binary"
    expected, _ = train_lightgbm(task, {"objective": built_in, "boost_from_average": True})
    start = boosting.initial_score(task.loss, task.labels, task.weights)
    data = lightgbm.Dataset(
        task.features, task.labels, weight=task.weights, init_score=task.zeros + start
    )
    objective = boosting.lightgbm_objective(task.loss)
    model = lightgbm.train({**LIGHTGBM, **task.num_class, "objective": objective}, data, ROUNDS)
    assert_same_margins(start + model.predict(task.features, raw_score=True), expected)


@pytest.mark.filterwarnings("ignore:Cannot compute class probabilities")
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_what_the_estimators_predict(load):
    task = Task(load, is_weighted=False)
    objective = boosting.sklearn_objective(task.loss)
    model = xgboost.XGBClassifier(objective=objective, n_estimators=3, **XGBOOST)
    margins = model.fit(task.features, task.labels).predict(task.features, output_margin=True)
    expected = softmax(margins, axis=1) if task.num_class else expit(np.c_[-margins, margins])
    assert_allclose(model.predict_proba(task.features), expected, atol=1e-6)

    model = lightgbm.LGBMClassifier(objective=objective, n_estimators=3, **LIGHTGBM)
    margins = model.fit(task.features, task.labels).predict(task.features, raw_score=True)
    assert_array_equal(model.predict_proba(task.features), margins)


def focal_margins(library, loss, features, labels, held_out):
    objective = boosting.sklearn_objective(loss)
    if library == "lightgbm":
        model = lightgbm.LGBMClassifier(objective=objective, learning_rate=0.3, **LIGHTGBM)
        return model.fit(features, labels).predict(held_out, raw_score=True)
    model = xgboost.XGBClassifier(objective=objective, min_child_weight=0.1, **XGBOOST)
    return model.fit(features, labels).predict(held_out, output_margin=True)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_sigmoid_focal_loss_finds_a_rare_class(library):
    pixels, digits = load_digits(return_X_y=True)
    features, held_out, labels, truth = train_test_split(pixels, digits == 8, random_state=0)
    margins = focal_margins(library, cyloss.sigmoid_focal_loss, features, labels, held_out)
    assert average_precision_score(truth, margins) > 0.9  # chance gives 0.1


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_softmax_focal_loss_finds_two_rare_classes(library):
    pixels, digits = load_digits(return_X_y=True)
    classes = np.maximum(digits - 7, 0)
    features, held_out, labels, truth = train_test_split(pixels, classes, random_state=0)
    margins = focal_margins(library, cyloss.softmax_focal_loss, features, labels, held_out)
    assert balanced_accuracy_score(truth, margins.argmax(1)) > 0.85  # chance gives 1/3


FOCAL = {
    "binary": (cyloss.sigmoid_focal_loss, {}),
    "one against the rest": (cyloss.sigmoid_focal_loss, {"background": 3}),
    "softmax": (cyloss.softmax_focal_loss, {}),
}


def rare_classes(classes, share, rows):
    shares = [1 - share * (classes - 1)] + [share] * (classes - 1)
    features, labels = make_classification(
        rows + 10_000, 8, n_informative=5, n_classes=classes, weights=shares, flip_y=0,
        class_sep=2, random_state=0,
    )  # fmt: skip
    return features[:rows], labels[:rows], features[rows:], labels[rows:]


def margins_with_default_settings(library, objective, start, features, labels, held_out):
    starts, held_out_starts = (
        np.zeros((len(x), *np.shape(start))) + start for x in (labels, held_out)
    )
    if library == "lightgbm":
        model = lightgbm.LGBMClassifier(objective=objective, n_jobs=1, verbose=-1)
        model.fit(features, labels, init_score=starts)
        return start + model.predict(held_out, raw_score=True)
    model = xgboost.XGBClassifier(objective=objective, n_jobs=1)
    model.fit(features, labels, base_margin=starts)
    return model.predict(held_out, output_margin=True, base_margin=held_out_starts)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
@pytest.mark.parametrize("kind", FOCAL)
@pytest.mark.parametrize(("share", "gamma"), [(0.1, 5), (0.02, 2), (0.005, 0.5), (0.005, 5)])
@pytest.mark.slow
def test_a_focal_objective_trains_well_from_any_start(library, kind, share, gamma):
    loss, options = FOCAL[kind][0], {**FOCAL[kind][1], "gamma": gamma}
    *data, truth = rare_classes(2 if kind == "binary" else 3, share, 3000)
    shares = np.bincount(data[1]) / len(data[1])
    log_odds = np.log(shares if kind == "softmax" else shares / (1 - shares))
    log_odds = log_odds[1] if kind == "binary" else log_odds

    def margins_and_precision(objective, start):
        margins = margins_with_default_settings(library, objective, start, *data)
        if kind == "binary":
            return margins, average_precision_score(truth, margins)
        scores = softmax(margins, axis=1)[:, 1:]
        return margins, average_precision_score(truth[:, None] == [1, 2], scores)

    _, built_in = margins_and_precision(None, 0 * log_odds)
    for start in (0 * log_odds, log_odds, boosting.initial_score(loss, data[1], **options)):
        margins, precision = margins_and_precision(
            boosting.sklearn_objective(loss, **options), start
        )
        assert precision > 0.85 * built_in > 0.4
        assert abs(margins).max() < 25


def test_the_log_odds_start_does_not_run_away():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(6000, 4))
    labels = features[:, 0] + 0.7 * rng.normal(size=6000) > 2.3
    start, focal = np.log(labels[:1000].mean() / (~labels[:1000]).mean()), cyloss.sigmoid_focal_loss
    data = lightgbm.Dataset(features[:1000], labels[:1000], init_score=np.full(1000, start))
    parameters = {"objective": boosting.lightgbm_objective(focal, alpha=0.5), "verbose": -1}
    margins = start + lightgbm.train({**parameters, "n_jobs": 1}, data, 30).predict(features)
    before, after = (
        focal(x[:1000], labels[:1000], alpha=0.5) for x in (start + 0 * margins, margins)
    )
    assert after < before / 4
    assert roc_auc_score(labels[1000:], margins[1000:]) > 0.9


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_estimators_log_the_weighted_loss_and_stop_early_on_it(library, task):
    train, valid = np.s_[::2], np.s_[1::2]
    labels = np.where(np.arange(len(task.labels)) % 7, task.labels, 0)  # noise, to overfit
    weights = None if task.weights is None else task.weights[valid]
    objective, name = boosting.sklearn_objective(task.loss), task.loss.__name__
    data = {"X": task.features[train], "y": labels[train]}
    if library == "lightgbm":
        model = lightgbm.LGBMClassifier(objective=objective, metric="None", **LIGHTGBM)
        model.set_params(learning_rate=0.5).fit(
            **data,
            eval_X=task.features[valid],
            eval_y=labels[valid],
            eval_sample_weight=[weights],
            eval_metric=boosting.lightgbm_metric(task.loss),
            callbacks=[lightgbm.early_stopping(3, verbose=False)],
        )
        (history,), best = model.evals_result_.values(), model.best_iteration_ - 1
        margins = model.predict(task.features[valid], raw_score=True)
    else:
        metric = boosting.xgboost_metric(task.loss)
        model = xgboost.XGBClassifier(objective=objective, eval_metric=metric, **XGBOOST)
        model = clone(model.set_params(early_stopping_rounds=3))
        eval_set = [(task.features[valid], labels[valid])]
        model.fit(**data, eval_set=eval_set, sample_weight_eval_set=[weights], verbose=False)
        model = pickle.loads(pickle.dumps(model))
        (history,), best = model.evals_result_.values(), model.best_iteration
        margins = model.predict(task.features[valid], output_margin=True)
    probabilities = softmax(margins, axis=1) if task.num_class else expit(margins)
    assert best == np.argmin(history[name]) == len(history[name]) - 4
    expected = log_loss(labels[valid], probabilities, sample_weight=weights)
    assert history[name][best] == pytest.approx(expected, rel=1e-5)
