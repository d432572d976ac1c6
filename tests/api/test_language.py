"""What distillation, entropy and label scores promise beyond the shared tests' bounds."""

import pickle

import numpy as np
import pytest
from support import reference
from support.catalog import (
    DISTILLATION,
    ENTROPY,
    FLOATS,
    GEOMETRIES,
    KL,
    PRECISIONS,
    SCORES,
    VARIANT,
    call,
    each_dtype,
    signed,
)
from support.checks import check
from support.optional import needs_extended_precision

import cyloss

INF, NAN = np.inf, np.nan
each_beta = pytest.mark.parametrize("beta", [0, 0.25, 1])
WALKS = [*GEOMETRIES, ((2, 9001), -1), ((1, 2100, 33), 1)]


@pytest.mark.parametrize(
    ("beta", "value"), [(0, 1.51323445), (0.25, 0.213291683), (1, 0.955524481)]
)
def test_known_divergences(device, beta, value):
    result = call(DISTILLATION, np.array([[0.0, 1, 3]]), np.array([[2, 0, 1]]), beta=beta)
    assert result.run(device) == pytest.approx(value, rel=1e-8)


def test_a_confident_entropy(device):
    assert call(ENTROPY, np.float32([[25, 0]])).run(device) == pytest.approx(3.6108654e-10, 1e-6, 0)


@each_beta
@each_dtype(FLOATS)
def test_equal_inputs_give_exactly_zero(device, beta, dtype):
    for shape, axis in WALKS:
        case = VARIANT["distil"].make(shape, dtype, axis, beta=beta, temperature=1.3)
        case.prediction.flat[::7] = -INF
        for teacher in (case.prediction, np.asfortranarray(case.prediction, np.float64)):
            value, gradient = case.but(target=teacher).run(device, "value_and_grad")
            assert value == 0
            assert not gradient.any()


@each_beta
@pytest.mark.parametrize("classes", [3, 5000])
def test_a_student_close_to_its_teacher_keeps_its_digits(device, beta, classes):
    """The loss is about 1e-7, where the difference of two float32 entropies has none."""
    x = (3 * signed((6, classes))).astype(np.float32)
    teacher = (x + 1e-3 * signed(x.shape, seed=3)).astype(np.float32)
    case = call(DISTILLATION, x, teacher, beta=beta)
    exact = reference.evaluate(DISTILLATION, x, teacher, beta=beta)[0].value
    assert case.run(device) == pytest.approx(float(exact), rel=2e-3, abs=0)


@needs_extended_precision
@pytest.mark.parametrize("beta", [1e-12, 1e-7, 1e-3, 0.02, 0.98, 1 - 1e-3, 1 - 1e-7])
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("spread", [0.3, 3, 10])
def test_a_lopsided_mixture_keeps_its_digits(device, beta, dtype, spread):
    x, teacher = ((spread * signed((20, 40), seed)).astype(dtype) for seed in (0, 1))
    case = call(DISTILLATION, x, teacher, beta=beta, reduction="none")
    value, gradient = check(device, case)
    exact, slopes = (
        each.value for each in reference.evaluate(case.name, x, teacher, **case.options)
    )
    # Extended precision itself loses as many digits as beta has zeros.
    tolerance = max(1e3 * np.finfo(dtype).eps, 1e-16 / min(beta, 1 - beta))
    assert (abs(value - exact) < tolerance * exact).all()
    if spread < 10:  # beyond which the terms of a confident student's gradient cancel
        assert (abs(gradient - slopes).sum(1) < tolerance * abs(slopes).sum(1)).all()


@each_beta
@each_dtype(PRECISIONS)
def test_log_probabilities_serve_and_no_loss_is_negative(device, beta, dtype):
    x = (3 * signed((200, 40))).astype(dtype)
    losses, _ = check(
        device, call(DISTILLATION, x, cyloss.log_softmax(x), beta=beta, reduction="none")
    )
    assert 0 <= losses.min() <= losses.max() < 1e3 * np.finfo(dtype).eps ** 2


@each_beta
@pytest.mark.parametrize("mask", [-INF, np.finfo(np.float32).min])
def test_a_class_that_both_mask_adds_nothing(device, beta, mask):
    x, teacher = np.float32([[0, 1, mask, 3]]), np.float32([[2, 0, mask, 1]])
    value, gradient = check(device, call(DISTILLATION, x, teacher, beta=beta, temperature=0.3))
    without = [np.delete(array, 2, axis=1) for array in (x, teacher)]
    exact = reference.evaluate(DISTILLATION, *without, beta=beta, temperature=0.3)[0].value
    assert (value, gradient[0, 2]) == (pytest.approx(float(exact), rel=1e-5), 0)


def test_a_class_that_one_masks_costs_infinitely_however_unlikely(device):
    masked, open_ = np.float32([[0, 1, -INF]]), np.float32([[0, 1, -500]])
    for x, teacher, costs in [(masked, open_, [INF, 0, 0]), (open_, masked, [0, 0, INF])]:
        values = [check(device, call(DISTILLATION, x, teacher, beta=b))[0] for b in (0, 0.5, 1)]
        assert values == costs


@pytest.mark.parametrize("classes", [3, 20, 131, 9001])
@pytest.mark.parametrize("order", "CF")
@each_dtype([np.float16, np.float32])
def test_ties_rank_as_in_a_stable_sort(device, classes, order, dtype):
    rng = np.random.default_rng(0)
    x = rng.choice([-INF, -1, -0.0, 0.0, 1], (40, classes)).astype(dtype, order=order)
    x[:, 1] = 1
    labels = np.append(rng.integers(classes, size=37), [0, classes - 1, x[-1].argmax()])
    (_, _, rank), _ = check(device, call(SCORES, x, labels))
    assert np.array_equal(rank == 0, x.argmax(axis=1) == labels)


def test_ranks_are_of_the_logits_as_given(device):
    x = np.float32([[1e4, 2e4, 3e4], [1e-45, 3e-45, 0]])
    (_, _, rank), _ = check(device, call(SCORES, x, np.array([0, 0]), softcap=1.0))
    assert rank.tolist() == [2, 1]


@pytest.mark.large
def test_a_rank_that_float32_cannot_hold(device):
    x = np.broadcast_to(np.float32(1), 2**24 + 9)
    assert device.call(cyloss.label_scores, x, 2**24 + 1)[2] == 2**24 + 1


def test_the_scores_are_a_named_tuple():
    scores = cyloss.label_scores([[5.0, 5, 5], [NAN, 0, 0], [NAN, 0, 0]], [1, 1, -100])
    assert scores._fields == ("log_prob", "entropy", "rank")
    exact = [[-np.log(3), NAN, 0], [np.log(3), NAN, 0], [1, -1, -1]]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(scores)), exact, rtol=1e-13)


X = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (call(KL, X, X - 1), r"targets\[0, 0\] is -1.0.*use distillation_loss"),
        (call(DISTILLATION, X, np.zeros(2)), r"teacher_logits has shape \(2,\).*For labels"),
        (call(DISTILLATION, X, np.zeros((2, 4))), "teacher_logits.*slice it"),
        (call(DISTILLATION, X, np.zeros((1, 3))), "teacher_logits.*expected the same shape$"),
        (call(ENTROPY, np.zeros(())), "logits has shape"),
        (call(SCORES, X, np.array([0, 3])), r"labels\[1\] is 3"),
        (call(SCORES, X, X), "expected one label for each sample"),
    ],
    ids=lambda item: item if isinstance(item, str) else item.name,
)
def test_mistakes(device, bad, message):
    with pytest.raises(ValueError, match=message):
        bad.run(device)
