"""What `label_scores.grad` promises beyond the shared tests' bounds."""

import numpy as np
import pytest
from support import reference
from support.catalog import GEOMETRIES, PRECISIONS, SCORES_GRAD, VARIANT, call, each_dtype, signed
from support.checks import check

import cyloss

INF, NAN = np.inf, np.nan
each_cap = pytest.mark.parametrize("softcap", [None, 5.0, 500.0])


@each_cap
def test_the_reference_is_the_derivative_of_the_scores(softcap):
    x, labels = reference.widen(3 * signed((4, 6))), np.array([0, 5, -100, 2])
    upstreams, options = signed((2, 4), 3), {"temperature": 0.7, "softcap": softcap}
    step = 1e-5 * signed(x.shape, 4)
    up, down = (reference.label_scores(x + s, labels, **options).value[:2] for s in (step, -step))
    gradient = reference.label_scores_grad(
        x, labels, d_log_prob=upstreams[0], d_entropy=upstreams[1], **options
    )
    change = (upstreams * (up - down)).sum()
    assert float(2 * (gradient.value * step).sum()) == pytest.approx(float(change), rel=1e-7)


@pytest.mark.parametrize("first", [None, -2, (6,), (4, 1), (4, 6)], ids=str)
@pytest.mark.parametrize("second", [None, 0.5, (4, 1), (4, 6)], ids=str)
def test_each_upstream_broadcasts_or_is_absent(device, first, second):
    first, second = (signed(each) if type(each) is tuple else each for each in (first, second))
    check(device, VARIANT["scores_grad"].make((4, 6, 5), d_log_prob=first, d_entropy=second))


@each_cap
@each_dtype(PRECISIONS)
@pytest.mark.parametrize(("shape", "axis"), GEOMETRIES, ids=str)
def test_a_sample_that_is_ignored_or_unused_may_hold_garbage(device, softcap, dtype, shape, axis):
    case = VARIANT["scores_grad"].make(shape, dtype, axis, softcap=softcap)
    first, second = case.options["d_log_prob"], case.options["d_entropy"]
    first.flat[1] = second.flat[1] = 0
    is_silent = (case.target < 0) | ((first == 0) & (second == 0))
    np.moveaxis(case.prediction, axis, -1)[is_silent] = NAN
    first[case.target < 0], second[case.target < 0] = INF, NAN
    gradient, _ = check(device, case)
    assert np.isfinite(gradient).all()
    assert not np.moveaxis(gradient, axis, -1)[is_silent].any()


@each_cap
def test_masked_classes_and_a_masked_label(device, softcap):
    x = np.float32([[0, -INF, 1, -3e38], [0, -INF, 1, 2]])
    case = call(SCORES_GRAD, x, np.array([0, 1]), d_log_prob=1, d_entropy=-2, softcap=softcap)
    gradient, _ = check(device, case)
    assert np.isfinite(gradient).all() and gradient[0, 1] == 0


def test_a_confident_sample_keeps_its_digits(device):
    case = call(SCORES_GRAD, np.float32([[30, 0]]), np.array([0]), d_log_prob=1, d_entropy=1)
    np.testing.assert_allclose(case.run(device), [[-29 * np.exp(-30), 29 * np.exp(-30)]], 1e-5)


def test_a_bad_label_leaves_the_logits_intact_in_place(device):
    case = VARIANT["scores_grad"].make((300, 40))
    case.target[-1], before = 40, case.prediction.copy()
    with pytest.raises(ValueError, match=r"labels\[299\] is 40"):
        case.but(out=case.prediction).run(device)
    assert np.array_equal(case.prediction, before)


@pytest.mark.parametrize(
    "arguments", [([[0.0, 1]] * 2, [0, 1]), ([[0.0]] * 2, [[1.0], [2.0]], [0, 1])], ids=len
)
def test_a_bad_grad_output(arguments):
    function = cyloss.label_scores if len(arguments) == 2 else cyloss.linear_label_scores
    for keywords, error, fragment in [
        ({}, TypeError, "grad_output is missing"),
        ({"grad_output": [1.0, 2.0]}, TypeError, "grad_output is no tuple"),
        ({"grad_output": (1, 2, 3)}, TypeError, "grad_output has 3 items"),
        ({"grad_output": (None, [1, 2, 3])}, ValueError, r"d_entropy has shape \(3,\).*labels"),
        ({"grad_output": ("a", None)}, TypeError, "d_log_prob has dtype"),
    ]:
        with pytest.raises(error, match=fragment):
            function.grad(*arguments, **keywords)
    for keyword in "grad_output", "out":
        with pytest.raises(TypeError, match=rf"takes no {keyword}; \w+.grad does"):
            function(*arguments, **{keyword: None})
