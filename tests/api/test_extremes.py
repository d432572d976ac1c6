"""Tiny results, huge logits, infinities and NaN, still at the relative bounds."""

import numpy as np
import pytest
from support.catalog import (
    BCE,
    BCEL,
    CE,
    DISTILLATION,
    ENTROPY,
    FLOATS,
    FOCAL,
    GEOMETRIES,
    KL,
    NLL,
    PRECISIONS,
    SCE,
    SCORES,
    SOFTMAX_FOCAL,
    VARIANT,
    VARIANTS,
    call,
    each_dtype,
    each_variant,
    signed,
)
from support.checks import check

INF, NAN = np.inf, np.nan
TARGETS = [0, 1, 0.5, 0.3, 1e-6, 1 - 2**-20]


def underflow_gap(dtype):
    """How far below zero exp leaves the normal numbers: 87 or 708."""
    return -float(np.log(np.finfo(dtype).tiny))


def extreme_logits(dtype):
    info, gap = np.finfo(dtype), underflow_gap(dtype)
    sizes = [0, info.tiny / 4, info.tiny, 1e-20, info.eps, 1e4, 1e30, info.max, INF]
    sizes = np.concatenate([sizes, np.geomspace(1e-3, gap, 60), np.linspace(1, 1.2 * gap, 150)])
    return np.concatenate([sizes, -sizes]).astype(dtype)


def extreme_probabilities(dtype):
    info = np.finfo(dtype)
    ends = [0, -0.0, 1, 0.5, info.tiny * info.eps, info.tiny / 4, 1e-12]
    small, gaps = np.geomspace(info.tiny, 0.5, 100), np.geomspace(info.epsneg, 0.5, 60)
    return np.concatenate([ends, small, 1 - gaps]).astype(dtype)


def check_each_target(device, name, predictions, **options):
    # One target at a time as well, since a tile of hard targets may take a path of its own.
    for targets in ([0], [1], TARGETS):
        x, t = np.meshgrid(predictions, np.array(targets, predictions.dtype))
        check(device, call(name, x, t, reduction="none", **options))


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("log_floor", [-100.0, None, -20.0])
def test_binary_probabilities(device, dtype, log_floor):
    check_each_target(device, BCE, extreme_probabilities(dtype), log_floor=log_floor)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("pos_weight", [None, 0, 1e-10, 0.5, 1000])
def test_binary_logits(device, dtype, pos_weight):
    check_each_target(device, BCEL, extreme_logits(dtype), pos_weight=pos_weight)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("gamma", [0, 0.01, 0.3, 0.5, 1, 1.7, 2, 3, 4.9, 5, 20])
@pytest.mark.parametrize("options", [{}, {"alpha": 1}, {"alpha": None, "log_floor": -87}], ids=str)
def test_focal_logits(device, dtype, gamma, options):
    check_each_target(device, FOCAL, extreme_logits(dtype), gamma=gamma, **options)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("log_floor", [-1e20, None, -20.0])
@pytest.mark.parametrize("classes", [2, 70])
def test_class_probabilities(device, dtype, log_floor, classes):
    p = np.append(extreme_probabilities(dtype), dtype(1.009))
    p = np.repeat(p[:, None], classes, axis=1)
    labels = np.arange(len(p)) % classes
    for target in (labels, np.eye(classes)[labels], np.full(p.shape, 0.25)):
        check(device, call(CE, p, target, log_floor=log_floor, reduction="none"))


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("classes", [2, 70])
def test_log_probabilities(device, dtype, classes):
    x = np.repeat(extreme_logits(dtype)[:, None], classes, axis=1)
    labels = np.arange(len(x)) % classes
    for target in (labels, 0.5 * np.eye(classes)[labels]):
        check(device, call(NLL, x, target, reduction="none"))


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", [CE, NLL])
@pytest.mark.parametrize("classes", [5, 300])
def test_only_labelled_entries_are_read(device, dtype, name, classes):
    x = np.resize([NAN, INF, -INF, -3, 7, 0], (9, classes))
    labels = np.arange(9) * 37 % classes
    x[np.arange(9), labels] = 0.25
    for order in "CF":
        check(device, call(name, x.astype(dtype, order=order), labels))


# Rows of logits, each with its label: (classes, dtype) -> [(row, label)].


def changed(row, *changes):
    row = row.copy()
    for where, value in changes:
        row[where] = value
    return row


def confident_rows(classes, dtype):
    noise, gap, middle = signed(classes), underflow_gap(dtype), classes // 2
    return [
        (changed(noise, (0, 30)), 0),
        (changed(noise, (middle, 0.7 * gap)), middle),
        (changed(noise, (-1, 0.95 * gap)), classes - 1),
        (changed(noise, (0, 3 * gap)), 0),
        (changed(noise, (-1, 0.9 * gap)), 0),
        (changed(noise - 40, (middle, 0)), middle),  # its logsumexp is tiny too
    ]


def distant_rows(classes, dtype):
    noise, ramp = signed(classes), np.linspace(-underflow_gap(dtype), 0, classes)
    return [
        (noise + 1e4, 0),
        (noise - 1e6, 1),
        (noise * 1e30, 1),
        (np.full(classes, np.finfo(dtype).min), 1),
        (ramp, classes - 1),  # a running maximum changes at every step
        (ramp[::-1] + 0.1, 0),
    ]


def level_rows(classes, dtype):
    # Equal terms all round the same way, which a plain running sum cannot bear.
    level = np.full(classes, 0.1)
    return [
        (level, 0),
        (changed(level, (0, 0.47)), 0),
        (changed(level, (-1, 17.3)), classes - 1),
        (changed(level, (0, 40), (-1, 40)), classes - 1),
    ]


def masked_rows(classes, dtype):
    noise, middle = signed(classes), classes // 2
    return [
        (changed(noise, (slice(middle), -INF)), classes - 1),
        (changed(noise, (slice(middle, None), -INF)), 0),
        (changed(noise, (slice(-1), -INF)), classes - 1),
        (changed(noise, (0, -INF)), 0),
    ]


def undefined_rows(classes, dtype):
    noise, masked = signed(classes), np.full(classes, -INF)
    return [
        (masked, 0),
        (changed(noise, (0, INF)), 0),
        (changed(noise, (-1, INF)), 0),
        (noise, 1),  # its neighbours must not reach it
        (changed(noise, (-1, NAN)), 0),
        (changed(masked, (classes // 2, NAN)), 0),
        (changed(noise, (0, NAN), (-1, INF)), 1),
    ]


ROWS = [confident_rows, distant_rows, level_rows, masked_rows, undefined_rows]


def stacked(rows, classes, dtype):
    x, labels = map(np.array, zip(*rows(classes, dtype)))
    return x.astype(dtype), labels


def softmax_calls(rows, classes, dtype):
    x, labels = stacked(rows, classes, dtype)
    one_hot = labels[:, None] == np.arange(classes)
    return [
        call(SCE, x, labels, reduction="none"),
        call("log_softmax", x),
        call("logsumexp", x),
        call(SCE, x, one_hot, reduction="none"),
        call("softmax", x),
        call("log_softmax", x, shift_floor=-64),
        call(SCE, x, labels),
        call(SCE, x, labels, reduction="none", label_smoothing=1e-4),
        call(SCE, x, np.where(x == -INF, 0, 0.3), reduction="none"),
        # A masked class costs nothing, even with smoothing, once its weight is 0.
        call(SCE, x, labels, reduction="none", label_smoothing=0.1, class_weight=x[0] != -INF),
    ]


@pytest.mark.parametrize("rows", ROWS)
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("classes", [2, 3, 10, 33, 300, 1100])
@pytest.mark.parametrize("order", "CF")
def test_softmax_rows(device, rows, dtype, classes, order):
    for each in softmax_calls(rows, classes, dtype):
        check(device, each.but(prediction=each.prediction.copy(order)))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("classes", "order"),
    [pytest.param(33001, "C", marks=pytest.mark.large), (9001, "F")],
)
def test_chunked_softmax_rows(device, rows, classes, order):
    x, labels = stacked(rows, classes, np.float32)
    teacher = np.roll(x, 1, axis=0)
    others = [call(SCORES, x, labels), call(DISTILLATION, x, teacher, beta=0.5, reduction="none")]
    for each in softmax_calls(rows, classes, np.float32)[:4] + others:
        check(device, each.but(prediction=each.prediction.copy(order)))


def check_each_walk(device, rows, dtype, calls):
    for classes, order in [(2, "C"), (10, "F"), (33, "C"), (1100, "C")]:
        x, labels = stacked(rows, classes, dtype)
        for each in calls(x.copy(order), labels, labels[:, None] == np.arange(classes)):
            check(device, each.but(reduction="none") if "grad" in each.methods else each)


def gap_rows(classes, dtype):
    """The label ahead and behind, by every gap up to underflow."""
    gaps = np.linspace(0.1, 1.1 * underflow_gap(dtype), 24 if classes < 100 else 4)
    return [(changed(signed(classes), (0, gap)), label) for gap in gaps for label in (0, 1)]


@pytest.mark.parametrize("rows", [*ROWS, gap_rows])
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("gamma", [0, 0.5, 2, 4.9, 30])
def test_softmax_focal_rows(device, rows, dtype, gamma):
    def calls(x, labels, _):
        return [call(SOFTMAX_FOCAL, x, labels, gamma=gamma)]

    check_each_walk(device, rows, dtype, calls)


@pytest.mark.parametrize("rows", [*ROWS, gap_rows])
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("temperature", [0.07, 0.9, 3.3])
def test_tempered_rows(device, rows, dtype, temperature):
    def calls(x, labels, one_hot):
        if rows in (confident_rows, gap_rows):
            x = x * dtype(temperature)  # so that it is the tempered gaps that near underflow
        return [
            call(SCE, x, labels, temperature=temperature),
            call(KL, x, one_hot, temperature=temperature),
            call(KL, x, np.where(x == -INF, 0, 1 / x.shape[1]), temperature=temperature),
            call("softmax", x, temperature=temperature),
            call("log_softmax", x, temperature=temperature),
        ]

    check_each_walk(device, rows, dtype, calls)


@pytest.mark.parametrize("rows", [*ROWS, gap_rows])
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("temperature", [0.07, 1, 3.3])
def test_entropies_and_scores(device, rows, dtype, temperature):
    def calls(x, labels, _):
        if rows in (confident_rows, gap_rows):
            x = x * dtype(temperature)
        return [
            call(ENTROPY, x, temperature=temperature),
            call(SCORES, x, labels, temperature=temperature),
            call(SCORES, x, labels, temperature=temperature, softcap=50.0),
        ]

    check_each_walk(device, rows, dtype, calls)


@pytest.mark.parametrize("rows", [*ROWS, gap_rows])
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("temperature", [1, 0.7])
@pytest.mark.parametrize("beta", [0, 0.01, 0.9, 1])
def test_distilled_rows(device, rows, dtype, temperature, beta):
    def calls(x, *_):
        if rows in (confident_rows, gap_rows):
            x = x * dtype(temperature)
        noise = signed(x.shape, seed=7).astype(dtype)
        pairs = [(x, x), (x, x + noise), (x, np.roll(x, 1, axis=0)), (x, noise), (noise, x)]
        return [call(DISTILLATION, *pair, beta=beta, temperature=temperature) for pair in pairs]

    check_each_walk(device, rows, dtype, calls)


@each_dtype(PRECISIONS)
@pytest.mark.parametrize("temperature", [1e-30, 1e-12, 1e12, 1e30])
def test_extreme_temperatures(device, dtype, temperature):
    for shape, axis in GEOMETRIES:
        for id in ("sce", "kl"):
            case = VARIANT[id].make(shape, dtype, axis, temperature=temperature, reduction="none")
            check(device, case)
            check(device, case.but(prediction=case.prediction * dtype(temperature)))


@each_variant([VARIANT[id] for id in ("distil", "distil_mixed", "distil_reverse", "entropy")])
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("temperature", [1e-30, 1e-12, 1e12, 1e30])
def test_extreme_temperatures_without_targets(device, variant, dtype, temperature):
    for shape, axis in GEOMETRIES:
        case = variant.make(shape, dtype, axis, temperature=temperature, reduction="none")
        check(device, case)
        scaled = [array * dtype(temperature) for array in case.arrays]
        check(device, case.but(**dict(zip(("prediction", "target"), scaled))))


@each_dtype(PRECISIONS)
def test_a_low_temperature_lifts_results_from_under_the_smallest_normal(device, dtype):
    gaps = -np.log(np.finfo(dtype).tiny) + np.linspace(-6, 6, 97)
    logits, labels = np.stack([0 * gaps, gaps], axis=1) / 20, np.zeros(97, int)
    check(device, call(SCE, logits.astype(dtype), labels, temperature=0.05))
    check(device, call(SCE, (3 * logits).astype(dtype), labels, temperature=0.05, softcap=6.0))


@pytest.mark.parametrize("rows", [*ROWS, gap_rows])
@each_dtype(PRECISIONS)
@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 1e-30},
        {"softcap": 1.7},
        {"softcap": 50.0, "temperature": 0.9},
        {"softcap": 1e30},
        {"z_loss": 1e-4},
        {"z_loss": 0.3, "softcap": 30.0},
    ],
    ids=str,
)
def test_capped_and_penalised_rows(device, rows, dtype, options):
    def calls(x, labels, _):
        return [call(SCE, x, target, **options) for target in (labels, 0.3 * (x != -INF))]

    check_each_walk(device, rows, dtype, calls)


@each_dtype([np.float16, *PRECISIONS])
@pytest.mark.parametrize("classes", [2, 300])
def test_a_result_past_the_range_is_infinite(device, dtype, classes):
    x = changed(np.zeros(classes, dtype), (0, np.finfo(dtype).max), (-1, np.finfo(dtype).min))
    y, _ = check(device, call("log_softmax", x))
    assert y[-1] == -INF
    for label in (0, classes - 1):
        check(device, call(SCE, x, label, reduction="none"))


@pytest.mark.parametrize("name", ["log_softmax", "softmax"])
@pytest.mark.parametrize("rows", ROWS)
@each_dtype(PRECISIONS)
def test_gradients_from_extreme_outputs(device, name, rows, dtype):
    for classes in (3, 300):
        y = call(name, softmax_calls(rows, classes, dtype)[0].prediction).run(device)
        check(device, call(f"{name}_grad", y, signed(y.shape).astype(dtype)))


@each_variant(VARIANTS)
@each_dtype(FLOATS)
def test_nan_reaches_its_own_sample_and_no_other(device, variant, dtype):
    for shape, axis in GEOMETRIES:
        case = variant.make(shape, dtype, axis)
        # A zero coefficient may swallow a NaN or not, so there is none here.
        case = case.but(**{key: None for key in case.options if key.endswith("weight")})
        if variant.takes("targets") and not variant.has_labels:
            case = case.but(target=np.clip(case.target.astype(np.float32), 0.1, 0.9))
        first_sample = [0] * len(shape)
        first_sample[axis] = -1  # where its label points
        case.prediction[tuple(first_sample)] = NAN
        value, _ = check(device, case)
        assert np.isnan(value).any()
        if variant.is_loss:
            check(device, case.but(reduction="none"))


@pytest.mark.parametrize("id", ["bce", "focal", "ce", "ce_dense"])
def test_no_floor_swallows_nan(device, id):
    case = VARIANT[id].make((9, 5), log_floor=-1.0)
    assert np.isnan(case.but(prediction=case.prediction * NAN).run(device))


@pytest.mark.parametrize(("id", "shape"), [("bcel", (150_000,)), ("sce", (75_000, 2))], ids=str)
def test_a_long_sum_of_equal_losses(device, id, shape):
    case = VARIANT[id].make(shape)
    ones = np.ones_like(case.target)
    check(device, case.but(prediction=np.full(shape, 0.3, np.float32), target=ones))
