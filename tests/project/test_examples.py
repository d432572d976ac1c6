"""The short programs in examples/, each against the same computation without cyloss."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import expit, log_softmax, softmax
from sklearn.metrics import average_precision_score
from support.optional import import_or_skip
from threadpoolctl import threadpool_limits

from examples import calibration, segmentation


@pytest.fixture(autouse=True)
def one_blas_thread():
    """On arrays this small, its threads only compete with the other test processes."""
    with threadpool_limits(1, "blas"):
        yield


def mean_loss(logits, labels):
    return -log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(labels)), labels].mean()


def test_calibration(capsys):
    logits, labels = calibration.held_out_logits()

    # At the best temperature, the logit that the model expects is on average the label's.
    def excess(temperature):
        expected = (softmax(logits / temperature, axis=1) * logits).sum(1)
        return np.mean(expected - logits[np.arange(len(labels)), labels])

    best = brentq(excess, 1, 100)
    assert calibration.fit_temperature(logits, labels) == pytest.approx(best, rel=1e-6)
    calibration.main()
    printed = f"temperature {best:.3f}: loss {mean_loss(logits / best, labels):.3f}"
    assert printed in capsys.readouterr().out


def test_segmentation(capsys):
    images, masks = segmentation.striped_images()
    assert (masks.dtype, masks.max()) == (np.uint8, 255)
    pixels, labels = np.moveaxis(images, 1, -1)[masks != 255], masks[masks != 255]
    kernel = np.zeros((3, 3))
    for _ in range(segmentation.STEPS):
        errors = softmax(pixels @ kernel.T, axis=1) - np.eye(3)[labels]
        kernel -= segmentation.LEARNING_RATE * errors.T @ pixels / len(labels)

    assert_allclose(segmentation.train(images, masks), kernel, rtol=1e-5)
    logits = pixels @ kernel.T
    accuracy = np.mean(logits.argmax(1) == labels)
    assert accuracy > 0.95
    segmentation.main()
    printed = f"loss {mean_loss(logits, labels):.3f}, accuracy {accuracy:.3f}"
    assert printed in capsys.readouterr().out


def test_focal_lightgbm(capsys):
    lightgbm, example = import_or_skip("lightgbm"), import_or_skip("examples.focal_lightgbm")
    training, validation, (held_out, truth) = example.rare_class()
    is_rare = training[1] == 1
    assert 0.015 < is_rare.mean() < 0.025

    def by_hand(margins, _):
        sign, gamma = np.where(is_rare, 1, -1), example.GAMMA
        right, wrong = expit(sign * margins), expit(-sign * margins)
        scale = np.where(is_rare, example.ALPHA, 1 - example.ALPHA) * wrong**gamma
        slope = gamma * right * np.log(right) - wrong
        curvature = right * (wrong * (gamma * np.log(right) + gamma + 1) - gamma * slope)
        return sign * scale * slope, scale * np.maximum(curvature, abs(slope))

    model, initial_score = example.train(training, validation)
    assert model.best_iteration < example.MOST_ROUNDS - example.PATIENCE
    start = brentq(lambda margin: by_hand(margin, None)[0].sum(), -9, 9, xtol=1e-15)
    data = lightgbm.Dataset(*training, init_score=np.full(len(is_rare), start))
    twin = lightgbm.train({**example.PARAMETERS, "objective": by_hand}, data, model.best_iteration)
    expected = start + twin.predict(held_out)

    assert_allclose(initial_score + model.predict(held_out), expected, rtol=0, atol=1e-5)
    precision = average_precision_score(truth, expected)
    assert precision > 0.9
    example.main()
    assert f"average precision {precision:.3f}" in capsys.readouterr().out


@pytest.mark.slow
def test_sharded_vocabulary():
    torch, example = import_or_skip("torch"), import_or_skip("examples.sharded_vocabulary")
    head, hidden, labels = example.head_and_batch()
    optimizer = torch.optim.SGD(head.parameters(), example.LEARNING_RATE)
    for _ in range(example.STEPS):
        loss = torch.nn.functional.cross_entropy(head(hidden), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=localhost",
    ]
    command = [*torchrun, "--nproc-per-node=2", "-m", example.__name__]
    printed = subprocess.check_output(command, cwd=Path(example.__file__).parents[1], text=True)
    assert float(printed.split()[-1]) == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.slow
def test_dask_perplexity(capsys):
    example = import_or_skip("examples.dask_perplexity")
    chunked_logits, chunked_labels = example.random_predictions()
    logits, labels = (x.compute(scheduler="synchronous") for x in (chunked_logits, chunked_labels))
    is_token = labels != example.PADDING
    assert not is_token.all()
    expected = np.exp(mean_loss(logits[is_token], labels[is_token]))

    assert example.perplexity(chunked_logits, chunked_labels) == pytest.approx(expected, rel=1e-6)
    example.main()
    assert f"perplexity {expected:.2f}" in capsys.readouterr().out
