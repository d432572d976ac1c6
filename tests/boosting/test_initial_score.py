"""`boosting.initial_score`, against closed forms and SciPy's minimum of the reference's loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import root
from support import reference
from support.catalog import BCEL, FOCAL, SCE, SOFTMAX_FOCAL, weights

import cyloss
from cyloss.boosting import initial_score

ROWS = 200
RNG = np.random.default_rng(0)
RARE = np.arange(ROWS) % 50 == 0
CLASSES = RNG.permutation(np.repeat([0, 1, 2, 3], [170, 20, 7, 3]))
PADDED = np.where(np.arange(ROWS) % 9, CLASSES, -1)
SOFT = RNG.uniform(size=(ROWS, 4)) ** [1, 3, 9, 27]
# The loss, its labels and options, and the shape of a row's margins.
CASES = [
    (BCEL, RARE, {}, ()),
    (BCEL, RARE, {"pos_weight": 7}, ()),
    (BCEL, SOFT[:, 2], {}, ()),
    (BCEL, SOFT, {"pos_weight": [1, 2, 3, 4]}, (4,)),
    *[(FOCAL, RARE, {"gamma": gamma}, ()) for gamma in (0, 0.5, 2, 5)],
    (FOCAL, RARE[:, None], {"alpha": None}, ()),
    (FOCAL, SOFT > 0.7, {}, (4,)),
    (FOCAL, PADDED, {"background": 4}, (4,)),
    (FOCAL, PADDED, {"background": 3, "gamma": 0.5}, (3,)),
    (FOCAL, PADDED, {"background": 0, "alpha": 0.6}, (3,)),
    (SCE, CLASSES, {}, (4,)),
    (SCE, CLASSES[:, None] * 1.0, {"temperature": 3}, (4,)),
    (SCE, PADDED, {"ignore_index": -1, "label_smoothing": 0.2, "class_weight": [1, 2, 3, 9]}, (4,)),
    (SCE, SOFT, {"label_smoothing": 0.1, "class_weight": [4, 3, 2, 1]}, (4,)),
    *[(SOFTMAX_FOCAL, CLASSES, {"gamma": gamma}, (4,)) for gamma in (0, 0.01, 0.5, 5)],
    (SOFTMAX_FOCAL, CLASSES, {"class_weight": [1, 2, 3, 99]}, (4,)),
    (SOFTMAX_FOCAL, RARE, {}, (2,)),
]


@pytest.mark.parametrize(("name", "labels", "options", "shape"), CASES)
@pytest.mark.parametrize("sample_weight", [None, weights(ROWS)], ids=["plain", "weighted"])
def test_it_is_the_minimum(name, labels, options, shape, sample_weight):
    def value_and_slopes(margins):
        logits = np.broadcast_to(np.reshape(margins, shape), (ROWS, *shape))
        loss, gradient = reference.evaluate(
            name, logits, labels, sample_weight=sample_weight, **options
        )
        return loss.value, np.ravel(gradient.value.sum(axis=0)).astype(float)

    found = initial_score(getattr(cyloss, name), labels, sample_weight, **options)
    assert (type(found), np.shape(found)) == (np.ndarray if shape else float, shape)
    free = np.ravel(found)
    if name in (SCE, SOFTMAX_FOCAL):  # up to a constant
        free = (found - found[0])[1:]
        solution = root(lambda x: value_and_slopes(np.r_[0, x])[1][1:], 0 * free, tol=1e-13)
    else:
        solution = root(lambda x: value_and_slopes(x)[1], 0 * free, tol=1e-13)
    assert_allclose(free, solution.x, rtol=1e-7)
    for step in RNG.normal(size=(4, *shape)):
        assert value_and_slopes(found)[0] < value_and_slopes(found + step)[0]


def test_known_values():
    labels = np.arange(100) < 2
    found = initial_score(cyloss.sigmoid_focal_loss, labels, alpha=0.5)
    assert found == pytest.approx(-1.447838, rel=1e-6)
    found = initial_score(cyloss.binary_cross_entropy_with_logits, labels.tolist())
    assert found == pytest.approx(np.log(2 / 98), rel=1e-12)
    found = initial_score(cyloss.softmax_cross_entropy, [0, 1, 1, 2], sample_weight=[1, 1, 2, 4])
    assert_allclose(found, np.log([1 / 8, 3 / 8, 4 / 8]), rtol=1e-12)


@pytest.mark.parametrize("name", [BCEL, FOCAL])
def test_one_class_alone(name):
    no, yes, neither = (initial_score(getattr(cyloss, name), x) for x in ([0, 0], [1, 1], []))
    assert (no, yes, neither) == pytest.approx((np.log(1e-15), np.log(1e15), 0), rel=1e-9)


@pytest.mark.parametrize(
    ("name", "options"), [(SCE, {}), (SOFTMAX_FOCAL, {}), (FOCAL, {"background": 4})]
)
def test_absent_classes(name, options):
    loss = getattr(cyloss, name)
    found = initial_score(loss, [0, 0, 0, 2], num_classes=4, **options)
    assert_allclose(found[[1, 3]], np.log(1e-15), rtol=1e-9)
    assert 1 > found[0] > found[2] > -2
    assert_allclose(initial_score(loss, [0, 0, 0, 2, 3], [1, 1, 1, 1, 0], **options), found)
    for labels in ([], [3, 3]):
        assert np.isfinite(initial_score(loss, labels, num_classes=4, **options)).all()


@pytest.mark.parametrize("name", [BCEL, FOCAL, SCE, SOFTMAX_FOCAL])
@pytest.mark.parametrize("scale", [1e-300, 1e307])
def test_weights_of_any_scale_and_masks(name, scale):
    loss = getattr(cyloss, name)
    found = initial_score(loss, [0, np.nan, 1, -5, 1], scale * np.array([9, 0, 9, 0, 9]))
    assert_allclose(found, initial_score(loss, [0, 1, 1]), rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "labels", "options", "error", "message"),
    [
        (BCEL, [0, 1, 2], {}, ValueError, r"targets\[2\] is 2"),
        (BCEL, [0, 1], {"num_classes": 3}, ValueError, "num_classes is 3"),
        (BCEL, [0, 1], {"sample_weight": [1, -1]}, ValueError, r"sample_weight\[1\] is -1"),
        (BCEL, ["a", "b"], {}, TypeError, "np.unique"),
        (BCEL, 1, {}, ValueError, r"labels has shape \(\)"),
        (FOCAL, [0, 1], {"gama": 1}, TypeError, "gama is not an option"),
        (FOCAL, [0, 5], {"background": 3}, ValueError, r"labels\[1\] is 5; .* 0 to 3"),
        (FOCAL, [0, 1], {"background": 3, "num_classes": 2}, ValueError, "num_classes is 2"),
        (SCE, [0, 3], {"num_classes": 3}, ValueError, r"labels\[1\] is 3"),
        (SCE, [0, -1], {}, ValueError, r"labels\[1\] is -1"),
        (SCE, [0, 1.5], {}, ValueError, r"labels\[1\] is 1.5"),
        (SCE, [0, 1], {"sample_weight": [1, 1, 1]}, ValueError, "each of 2 rows"),
        (SCE, [0, 1], {"num_classes": 2.0}, TypeError, "num_classes is 2.0"),
        (SCE, [0, 0], {"num_classes": 1}, ValueError, "num_classes is 1"),
        (SCE, [0, 1], {"num_classes": 3, "class_weight": [1, 1]}, ValueError, "num_classes is 3"),
        (SOFTMAX_FOCAL, np.eye(3), {}, ValueError, "argmax"),
        ("nll_loss", [0, 1], {}, TypeError, "loss is nll_loss"),
    ],
)
def test_bad_arguments(name, labels, options, error, message):
    with pytest.raises(error, match=message):
        initial_score(getattr(cyloss, name), labels, **options)
