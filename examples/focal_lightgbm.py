"""Train LightGBM with the focal loss to find a class that is 2% of the rows."""

from __future__ import annotations

import lightgbm
import numpy as np
from sklearn.datasets import make_classification
from sklearn.metrics import average_precision_score
from sklearn.model_selection import train_test_split

import cyloss
from cyloss import boosting

FOCAL = cyloss.sigmoid_focal_loss
ALPHA, GAMMA = 0.5, 2.0
PARAMETERS = {"metric": "None", "num_threads": 1, "verbose": -1}
MOST_ROUNDS, PATIENCE = 500, 20

Data = tuple[np.ndarray, np.ndarray]


def rare_class() -> tuple[Data, Data, Data]:
    """Features and labels to train on, to stop on, and to test on."""
    features, labels = make_classification(
        30_000, 12, n_informative=6, weights=[0.98], flip_y=0, class_sep=1.5, random_state=1
    )
    x, other_x, y, other_y = train_test_split(features, labels, test_size=0.5, random_state=0)
    return (x, y), (other_x[::2], other_y[::2]), (other_x[1::2], other_y[1::2])


def train(training: Data, validation: Data) -> tuple[lightgbm.Booster, float]:
    """The model, and the initial score to add to the margins that it predicts."""
    start = boosting.initial_score(FOCAL, training[1], alpha=ALPHA, gamma=GAMMA)
    train_set, valid_set = (
        lightgbm.Dataset(x, y, init_score=np.full(len(y), start)) for x, y in (training, validation)
    )
    model = lightgbm.train(
        {**PARAMETERS, "objective": boosting.lightgbm_objective(FOCAL, alpha=ALPHA, gamma=GAMMA)},
        train_set,
        MOST_ROUNDS,
        valid_sets=[valid_set],
        feval=boosting.lightgbm_metric(FOCAL, alpha=ALPHA, gamma=GAMMA),
        callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
    )
    return model, start


def main() -> None:
    training, validation, (features, labels) = rare_class()
    model, start = train(training, validation)
    margins = start + np.asarray(model.predict(features, raw_score=True))
    loss = FOCAL(margins, labels, alpha=ALPHA, gamma=GAMMA)
    precision = average_precision_score(labels, margins)
    print(f"{model.best_iteration} rounds from a margin of {start:.3f}")
    print(f"held out: focal loss {loss:.4f}, average precision {precision:.3f}")


if __name__ == "__main__":
    main()
