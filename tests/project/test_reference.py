"""The reference against mpmath, and proof that the comparison with it can fail."""

import mpmath
import numpy as np
import pytest
from mpmath import exp, fsum, log, mpf
from support import reference
from support.catalog import (
    BCE,
    BCEL,
    CE,
    DISTILLATION,
    ENTROPY,
    FOCAL,
    KL,
    NLL,
    SCE,
    SOFTMAX_FOCAL,
    VARIANTS,
)
from support.checks import assert_between, permitted
from support.optional import needs_extended_precision

pytestmark = needs_extended_precision

# Each formula as documented, with no care for cancellation: 800 digits absorb it.


def sigmoid(x):
    return 1 / (1 + exp(-x))


def log_softmax(x):
    return [each - log(fsum(map(exp, x))) for each in x]


def bce(x, t):
    return -t[0] * log(x[0]) - (1 - t[0]) * log(1 - x[0])


def bcel(x, t, pos_weight):
    return -pos_weight * t[0] * log(sigmoid(x[0])) - (1 - t[0]) * log(sigmoid(-x[0]))


def focal(x, t, alpha, gamma):
    p, alpha = sigmoid(x[0]), mpf(alpha)
    pt = t[0] * p + (1 - t[0]) * (1 - p)
    return (alpha * t[0] + (1 - alpha) * (1 - t[0])) * (1 - pt) ** gamma * bce([p], t)


def nll(x, t, class_weight=(1, 1, 1)):
    return -fsum(w * each * logarithm for w, each, logarithm in zip(class_weight, t, x))


def ce(x, t, **options):
    return nll(map(log, x), t, **options)


def sce(x, t, label_smoothing=0, temperature=1, softcap=None, z_loss=0, **options):
    eps, x = mpf(label_smoothing), [each / temperature for each in x]
    if softcap:
        x = [softcap * mpmath.tanh(each / softcap) for each in x]
    y = log_softmax(x)
    smoothed = [(1 - eps) * each + eps / len(x) for each in t]
    return nll(y, smoothed, **options) + z_loss * (x[0] - y[0]) ** 2


def softmax_focal(x, t, gamma, **options):
    return (1 - exp(-sce(x, t))) ** gamma * sce(x, t, **options)


def kl(x, t, temperature):
    return fsum(each * log(each) for each in t if each) + sce(x, t, temperature=temperature)


def distillation(x, t, beta, temperature):
    p, q = ([exp(y) for y in log_softmax([each / temperature for each in row])] for row in (x, t))
    m = [beta * b + (1 - mpf(beta)) * a for a, b in zip(p, q)]

    def divergence(first, second):
        return fsum(a * log(a / b) for a, b in zip(first, second))

    if beta in (0, 1):
        return divergence(p, q) if beta else divergence(q, p)
    return beta * divergence(q, m) + (1 - mpf(beta)) * divergence(p, m)


def entropy(x, t, temperature):
    return -fsum(exp(y) * y for y in log_softmax([each / temperature for each in x]))


FORMULAS = {BCE: bce, BCEL: bcel, FOCAL: focal, NLL: nll, CE: ce, SCE: sce}
FORMULAS.update(
    {SOFTMAX_FOCAL: softmax_focal, KL: kl, DISTILLATION: distillation, ENTROPY: entropy}
)
LOGITS = [-600, -30, -1e-9, 0.7, 45, 600]
ROWS = [[0.3, -1.2, 2.5], [40, 0, -3], [700.1, 0.3, 5], [1e6, 1e6, 1e6 - 1], [-600, 0, -650]]
WEIGHTED = {"class_weight": [0.5, 2, 3]}
CASES = [
    *[(BCE, [p], [t], {}) for p in (1e-11, 0.3, 1 - 1e-11) for t in (0, 0.4, 1)],
    *[(BCEL, [x], [t], {"pos_weight": 3}) for x in LOGITS for t in (0, 0.4, 1)],
    *[
        (FOCAL, [x], [t], {"alpha": 0.3, "gamma": gamma})
        for x in LOGITS
        for t, gamma in [(0, 0.1), (1, 0.1), (0.4, 2), (1, 2), (0, 0)]
    ],
    (CE, [1e-100, 0.2, 1 - 1e-15], [0.1, 0, 0.7], WEIGHTED),
    (NLL, [-1e-100, -0.2, -50], [0.1, 0, 0.7], WEIGHTED),
    *[(SCE, x, t, {}) for x in ROWS for t in ([1, 0, 0], [0, 1, 0], [0.5, 0.1, 0.7])],
    *[(SCE, x, [1, 0, 0], {"label_smoothing": 0.1, **WEIGHTED}) for x in ROWS],
    *[(SCE, x, [1, 0, 0], {"temperature": 1.3}) for x in ROWS],
    *[(SCE, x, [0, 1, 0], {"temperature": 0.7, "softcap": 9.0}) for x in ROWS[:3]],
    *[(SCE, x, [1, 0, 0], {"temperature": 1.3, "z_loss": 0.1, **WEIGHTED}) for x in ROWS],
    (SCE, ROWS[1], [0.5, 0.1, 0.7], {"softcap": 9.0, "z_loss": 0.1}),
    *[
        (SOFTMAX_FOCAL, x, t, {"gamma": gamma, **WEIGHTED})
        for x in ROWS
        for t, gamma in [([1, 0, 0], 0.1), ([0, 1, 0], 0), ([0, 0, 1], 2.5)]
    ],
    *[(KL, x, [0.5, 0, 1.7], {"temperature": 1.3}) for x in ROWS],
    *[
        (DISTILLATION, x, t, {"beta": beta, "temperature": 1.3})
        for x in ROWS
        for t in ([41, 0.5, -9], [-2, 7, 0.5])
        for beta in (0, 0.3, 1)
    ],
    *[(ENTROPY, x, [2, 2, 2], {"temperature": 1.3}) for x in ROWS],  # whose target is not read
]


@pytest.fixture(autouse=True)
def many_digits():
    with mpmath.workdps(800):
        yield


def to_mpf(number):
    numerator, denominator = np.longdouble(number).as_integer_ratio()
    return mpf(numerator) / denominator


def assert_agrees(exact, truths):
    values, magnitudes = np.ravel(exact.value), np.ravel(exact.magnitude)
    assert len(values) == len(truths)
    for value, magnitude, truth in zip(values, magnitudes, truths):
        # A thousandth of the float64 bound.
        assert abs(to_mpf(value) - truth) <= 2e-16 * to_mpf(magnitude), mpmath.nstr(truth, 20)


def derivatives(function, x, step="1e-190"):
    def at(index, shift):
        return function([each + shift * (i == index) for i, each in enumerate(x)])

    return [(at(i, mpf(step)) - at(i, -mpf(step))) / (2 * mpf(step)) for i in range(len(x))]


def second_derivatives(function, x, step="1e-60"):
    def at(index, shift):
        return function([each + shift * (i == index) for i, each in enumerate(x)])

    step, middle = mpf(step), function(x)
    return [(at(i, step) - 2 * middle + at(i, -step)) / step**2 for i in range(len(x))]


@pytest.mark.parametrize(("name", "prediction", "target", "options"), CASES, ids=str)
@pytest.mark.slow
def test_losses(name, prediction, target, options):
    def formula(x):
        return FORMULAS[name](x, list(map(mpf, target)), **options)

    x = list(map(mpf, prediction))
    # The softmax focal loss takes a label alone.
    given = target.index(1) if name == SOFTMAX_FOCAL else target
    value, gradient, hessian = reference.evaluate_with_hessian(
        name, prediction, given, reduction="sum", **options
    )
    assert_agrees(value, [formula(x)])
    assert_agrees(gradient, derivatives(formula, x))
    if hessian:
        assert_agrees(hessian, second_derivatives(formula, x))
        if name in (BCEL, SCE):
            assert np.all(hessian.magnitude == hessian.value)
    if set(target) <= {0, 1} and not {"label_smoothing", "z_loss"} & set(options):
        # With nothing to cancel, the bound is relative to the result itself.
        for exact in (value, gradient):
            assert np.all(exact.magnitude <= abs(exact.value) * (1 + 1e-15))


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_plain_functions(row):
    x, dy = list(map(mpf, row)), [0.5, -2.0, 1.25]
    y = log_softmax(x)
    assert_agrees(reference.evaluate("log_softmax", row)[0], y)
    assert_agrees(reference.evaluate("softmax", row)[0], list(map(exp, y)))
    assert_agrees(reference.evaluate("logsumexp", row)[0], [x[0] - y[0]])
    assert_agrees(
        reference.log_softmax_grad(reference.log_softmax(reference.widen(row)).value, np.array(dy)),
        derivatives(lambda x: mpmath.fdot(log_softmax(x), dy), x),
    )
    assert_agrees(
        reference.softmax_grad(reference.softmax(reference.widen(row)).value, np.array(dy)),
        derivatives(lambda x: mpmath.fdot(map(exp, log_softmax(x)), dy), x),
    )


def test_every_formula_is_in_the_catalog():
    formulas = {*reference.ELEMENTWISE, *reference.CLASS_AXIS, *reference.PLAIN}
    assert {variant.name for variant in VARIANTS} == formulas


@pytest.mark.parametrize(
    ("truth", "dtype", "right", "wrong"),
    [
        (1e-30, "float32", 1.000009e-30, [0, 1.000011e-30, -1e-30, np.nan]),
        (1e-280, "float64", 1.00000000000019e-280, [0, 1.00000000000021e-280]),
        (1e-40, "float32", 0, [1e-37]),
        (0, "float32", 0, [1e-45]),
        (1.0004, "float16", 1, [1.001]),
        (7e4, "float16", np.inf, [65504]),
        (np.inf, "float32", np.inf, [3e38, -np.inf, np.nan]),
        (np.nan, "float32", np.nan, [0, np.inf]),
    ],
)
def test_the_comparison_is_as_strict_as_the_bound(truth, dtype, right, wrong):
    dtype, truth = np.dtype(dtype), reference.widen(truth)
    with np.errstate(invalid="ignore"):
        exact = reference.Exact(truth, truth).scaled(1)
    ends = permitted(exact, np.promote_types(dtype, np.float32), dtype)
    assert_between(dtype.type(right), ends, "right")
    for result in wrong:
        with pytest.raises(AssertionError, match="outside"):
            assert_between(dtype.type(result), ends, "wrong")
