"""How the bound on a focal objective's Newton step affects the models that it trains.

Both boosters keep their default settings. Each model's held-out average precision is divided by
that of the plain loss, from the class frequencies, on the same data.
"""

from __future__ import annotations

import itertools
import math
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import lightgbm
import numpy as np
import xgboost
from sklearn.datasets import make_classification
from sklearn.metrics import average_precision_score

import cyloss
from cyloss import boosting

STEPS = [math.inf, 8, 4, 2, 1]
LOSSES: dict[str, tuple[Any, dict[str, Any]]] = {
    "binary": (cyloss.sigmoid_focal_loss, {}),
    "one against the rest": (cyloss.sigmoid_focal_loss, {"background": 3}),
    "softmax": (cyloss.softmax_focal_loss, {}),
}
SHARES_AND_ROWS = [(0.1, 2000), (0.02, 2000), (0.005, 2000), (0.005, 10_000)]
GAMMAS = [0.5, 2, 5]
ROUNDS, HELD_OUT = 100, 20_000


def rare_classes(classes: int, share: float, rows: int) -> list[np.ndarray]:
    """Features and labels to train on, then those held out. All classes but 0 are rare."""
    shares = [1 - share * (classes - 1)] + [share] * (classes - 1)
    features, labels = make_classification(
        rows + HELD_OUT, 12, n_informative=6, n_classes=classes, weights=shares, flip_y=0,
        class_sep=1.5, random_state=1,
    )  # fmt: skip
    return [features[:rows], labels[:rows], features[rows:], labels[rows:]]


def precision(
    library: str, loss: Any, options: dict[str, Any], start: Any, data: list[np.ndarray]
) -> float:
    features, labels, held_out, truth = data
    starts = np.zeros((len(labels), *np.shape(start))) + start
    settings: dict[str, Any] = {"nthread": 1, "verbosity": 0, "num_class": np.size(start)}
    if library == "lightgbm":
        settings.update(objective=boosting.lightgbm_objective(loss, **options), verbosity=-1)
        model = lightgbm.train(
            settings, lightgbm.Dataset(features, labels, init_score=starts), ROUNDS
        )
        margins = start + model.predict(held_out, raw_score=True, num_threads=1)
    else:
        train = xgboost.DMatrix(features, labels, base_margin=starts, nthread=1)
        booster = xgboost.train(
            settings, train, ROUNDS, obj=boosting.xgboost_objective(loss, **options)
        )
        starts = np.zeros((len(truth), *np.shape(start))) + start
        test = xgboost.DMatrix(held_out, base_margin=starts, nthread=1)
        margins = booster.predict(test, output_margin=True)
    if margins.ndim == 1:
        return float(average_precision_score(truth, margins))
    scores = cyloss.log_softmax(margins) if loss is cyloss.softmax_focal_loss else margins
    return float(average_precision_score(truth[:, None] == [1, 2], scores[:, 1:]))


def ratios(case: tuple[str, str, tuple[float, int]]) -> list[list[float]]:
    """A row for each gamma and start, and a column for each step."""
    cyloss.set_num_threads(1)
    library, name, (share, rows) = case
    loss, own = LOSSES[name]
    data = rare_classes(2 if name == "binary" else 3, share, rows)
    plain = {**own, "gamma": 0, **({} if name == "softmax" else {"alpha": None})}
    log_odds = boosting.initial_score(loss, data[1], **plain)
    baseline, found = precision(library, loss, plain, log_odds, data), []
    for gamma in GAMMAS:
        options = {**own, "gamma": gamma}
        for start in (0 * log_odds, log_odds, boosting.initial_score(loss, data[1], **options)):
            row = []
            for step in STEPS:
                with mock.patch("cyloss.boosting._margin_loss._LONGEST_FOCAL_STEP", step):
                    row.append(precision(library, loss, options, start, data) / baseline)
            found.append(row)
    return found


def main() -> None:
    cases = itertools.product(["lightgbm", "xgboost"], LOSSES, SHARES_AND_ROWS)
    with ProcessPoolExecutor() as pool:
        table = np.concatenate(list(pool.map(ratios, cases)))
    print(f"| longest step | of {len(table)} models, under half | worst | median |")
    print("|---|---|---|---|")
    for step, column in zip(STEPS, table.T):
        print(f"| {step} | {np.sum(column < 0.5)} | {column.min():.2f} | {np.median(column):.2f} |")


if __name__ == "__main__":
    main()
