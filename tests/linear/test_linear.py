"""The linear functions: the reference's results for the exact logits, and the chain rule."""

import inspect
import itertools
import pickle
import re
import tracemalloc

import numpy as np
import pytest
from support import checks, reference
from support.catalog import (
    FLOATS,
    METHODS,
    PRECISIONS,
    REDUCTIONS,
    SCE,
    SCORES,
    SCORES_GRAD,
    call,
    draw_labels,
    each_dtype,
    signed,
    stacked,
    weights,
)
from support.checks import assert_between, assert_same_bits, permitted
from support.layouts import LAYOUTS, WRITABLE, poisoned, read_only
from support.optional import needs_extended_precision

import cyloss
from cyloss import linear_cross_entropy, linear_label_scores
from cyloss._linear import chunks, library, rows

CLASSES, WIDTH, SAMPLES = 13, 6, 23
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


@pytest.fixture(autouse=True)
def small_chunks(request, monkeypatch):
    """Several spans, chunks and blocks, the last of each short."""
    if "large" not in request.keywords:
        monkeypatch.setattr(chunks, "CHUNK_BYTES", 4 * 7 * (CLASSES + WIDTH))
        monkeypatch.setattr(rows, "SPAN_ROWS", 17)
        monkeypatch.setattr(library.Library, "block_elements", 5 * WIDTH)


def make(samples=(SAMPLES,), dtype=np.float32, classes=CLASSES, width=WIDTH):
    """Eighths, whose logits are exact in float32: the bounds are then the loss's own."""
    rng = np.random.default_rng(0)
    hidden, weight, bias = (
        (rng.integers(-12, 13, shape) / 8).astype(dtype)
        for shape in [(*samples, width), (classes, width), (classes,)]
    )
    return [hidden, weight, draw_labels(rng, samples, classes, ignored=-100), bias]


def product(d_logits, other):
    """`d_logits @ other`, in which a zero beats NaN."""
    factors = other, abs(other), abs(other) + 1
    return reference.Exact(
        *(
            reference.times(part[..., None], factor).sum(axis=-2)
            for part, factor in zip(d_logits, factors)
        )
    )


def expected(hidden, weight, labels, bias=None, name=SCE, **options):
    layer = [array for array in (hidden, weight, bias) if array is not None]
    working = np.result_type(*map(reference.working_dtype, layer))
    x, w = reference.widen(hidden), reference.widen(weight)
    with np.errstate(invalid="ignore"):
        logits = (x @ w.T + (0 if bias is None else reference.widen(bias))).astype(working)
        value, d_logits = reference.evaluate(name, logits, labels, **options)
        d_logits = d_logits or value  # the scores' gradient is a plain function there
        by_class = d_logits.map(lambda part: part.reshape(-1, len(w)).T)
        x = x.reshape(by_class.value.shape[1], w.shape[1])
        exact = product(d_logits, w), product(by_class, x), by_class.map(lambda part: part.sum(1))
    value_dtype = working if options.get("reduction") == "none" else np.dtype(float)
    dtypes = map(reference.result_dtype, layer)
    return permitted(value, working, value_dtype), [
        permitted(each, working, dtype) for each, dtype in zip(exact, dtypes)
    ]


def assert_gradients(gradients, ranges):
    assert type(gradients) is tuple
    assert [each is None for each in gradients] == [False, False, len(ranges) == 2]
    for name, gradient, ends in zip(["d_hidden", "d_weight", "d_bias"], gradients, ranges):
        assert_between(gradient, ends, name)


def contents(arrays, options):
    return [item.tobytes() for item in [*arrays, *options.values()] if isinstance(item, np.ndarray)]


def check(*arrays, **options):
    before = contents(arrays, options)
    value_range, gradient_ranges = expected(*arrays, **options)
    value, gradients = linear_cross_entropy.value_and_grad(*arrays, **options)
    assert_between(value, value_range, "value")
    assert (type(value) is float) == (options.get("reduction") != "none")
    assert_gradients(gradients, gradient_ranges)

    for alone, fused in zip(linear_cross_entropy.grad(*arrays, **options), gradients):
        if fused is not None:
            assert_same_bits(alone, fused)
    forward = {key: item for key, item in options.items() if key != "grad_output"}
    assert_same_bits(linear_cross_entropy(*arrays, **forward), value)
    assert contents(arrays, options) == before
    return value, gradients


@each_dtype(FLOATS)
@each_reduction
@pytest.mark.parametrize("samples", [(), (1,), (SAMPLES,), (3, 2, 5), (0,), (2, 0)], ids=str)
def test_leading_axes(dtype, reduction, samples):
    hidden, weight, labels, bias = make(samples, dtype)
    check(hidden, weight, labels, bias, reduction=reduction)
    check(hidden, weight, labels[..., None], reduction=reduction)


@pytest.mark.parametrize(("classes", "width"), [(1, 4), (2, 1), (5, 0), (300, 40)])
def test_sizes(classes, width):
    hidden, weight, labels, bias = make(classes=classes, width=width)
    losses, _ = check(hidden, weight, labels, bias, reduction="none", z_loss=0.1)
    # Even with one class, where a column has the logits' shape, it holds labels.
    column = linear_cross_entropy(
        hidden, weight, labels[:, None], bias, reduction="none", z_loss=0.1
    )
    assert_same_bits(column, losses[:, None])


KEYWORDS = {
    "class_weight": weights(CLASSES),
    "sample_weight": weights((4, 6)),
    "label_smoothing": 0.1,
    "temperature": 0.7,
    "softcap": 3.0,
    "z_loss": 0.01,
    "normalizer": 7.5,
    "grad_output": -2.5,
}


@each_dtype(PRECISIONS)
@each_reduction
@pytest.mark.parametrize(
    "names",
    [
        *([name] for name in KEYWORDS),
        *(["class_weight", name] for name in ("sample_weight", "label_smoothing", "z_loss")),
        list(KEYWORDS),
    ],
    ids="+".join,
)
def test_keywords(dtype, reduction, names):
    check(*make((4, 6), dtype), reduction=reduction, **{name: KEYWORDS[name] for name in names})


@pytest.mark.parametrize("ignore_index", [None, 0, 255])
@each_dtype([np.uint8, np.float32])
def test_labels_and_ignore_index(ignore_index, dtype):
    hidden, weight, labels, _ = make()
    labels = np.where(labels < 0, ignore_index or 0, labels).astype(dtype)
    check(hidden, weight, labels, ignore_index=ignore_index, class_weight=weights(CLASSES))


@pytest.mark.parametrize("shape", [(4, 6), (6,), (4, 1), (4, 6, 1)], ids=str)
def test_grad_output_for_each_row(shape):
    check(*make((4, 6)), reduction="none", grad_output=signed(shape))


def test_each_gradient_has_its_own_arguments_dtype():
    hidden, weight, labels, bias = make()
    check(hidden.astype(np.float16), weight, labels, bias.astype(np.float16), reduction="none")
    check(hidden, weight.astype(np.float16), labels, bias.tolist(), reduction="none")
    check(hidden.astype(np.int8), weight > 0, labels.tolist())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    _, gradients = check(*map(layout, make((4, 6))), sample_weight=layout(weights((4, 6))))
    for array, gradient in zip(map(layout, make((4, 6))[:2]), gradients):
        assert gradient.flags.f_contiguous or not array.flags.f_contiguous


@each_reduction
@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_rows_that_do_not_count_may_hold_garbage(reduction, garbage):
    hidden, weight, labels, bias = make()
    options = {"sample_weight": weights(SAMPLES), "class_weight": weights(CLASSES)}
    labels[0], labels[options["sample_weight"] == 0] = 2, 999  # class 2 has no weight
    is_skipped = np.isin(labels, [-100, 2, 999])
    hidden[is_skipped] = garbage
    if reduction == "none":
        options["grad_output"] = np.where(np.isin(labels, [-100, 999]), garbage, 2)
    value, gradients = check(hidden, weight, labels, bias, reduction=reduction, **options)
    assert all(np.isfinite(result).all() for result in (value, *gradients))
    assert not gradients[0][is_skipped].any()


@pytest.mark.filterwarnings("error")
def test_nan_reaches_the_weights_unless_its_grad_output_is_zero():
    hidden, weight, labels, bias = make()
    hidden[1, 2] = np.nan
    losses, (d_hidden, d_weight, _) = check(hidden, weight, labels, bias, reduction="none")
    assert np.flatnonzero(np.isnan(losses)).tolist() == [1]
    assert np.flatnonzero(np.isnan(d_hidden).any(axis=1)).tolist() == [1]
    assert np.isnan(d_weight).all()
    upstream = np.arange(SAMPLES) != 1
    _, gradients = check(hidden, weight, labels, bias, reduction="none", grad_output=upstream)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_a_bias_of_minus_infinity_masks_its_class():
    hidden, weight, labels, bias = make()
    bias[4], labels[labels == 4] = -np.inf, 5
    value, (_, d_weight, _) = check(hidden, weight, labels, bias, softcap=5.0)
    assert np.isfinite(value)
    assert not d_weight[4].any()


def test_a_zero_divisor_gives_zero():
    hidden, weight, _, bias = make()
    for label in (-100, 2):
        options = {"class_weight": weights(CLASSES), "label_smoothing": 0.1}
        value, gradients = check(hidden, weight, np.full(SAMPLES, label), bias, **options)
        assert value == 0
        assert not any(gradient.any() for gradient in gradients)


@each_reduction
def test_a_zero_normalizer_gives_zero(reduction):
    hidden, *others = make()
    value, gradients = check(hidden * np.nan, *others, reduction=reduction, normalizer=0)
    assert not any(np.any(result) for result in (value, *gradients))


@needs_extended_precision
@pytest.mark.parametrize(
    ("dtype", "scales"),
    [(np.float32, [1e-300, 1e-42, 1, 1e38]), (np.float64, [1e-320, 1e-40, 1, 5e307])],
)
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"temperature": 2}], ids=str)
def test_the_scale_of_the_weights_cancels_in_a_mean(dtype, scales, options):
    for by_sample, by_class in itertools.product([None, *scales], repeat=2):
        check(
            *make(dtype=dtype),
            sample_weight=by_sample and by_sample * weights(SAMPLES),
            class_weight=by_class and by_class * weights(CLASSES),
            **options,
        )


@each_reduction
@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray])
def test_as_many_axes_as_numpy_allows(reduction, layout):
    most = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32
    hidden, weight, labels, _ = make((4, 6))
    value_range, (hidden_range, _) = expected(hidden, weight, labels, reduction=reduction)
    deep_hidden, deep_labels = (layout(x)[(None,) * (most - 3)] for x in (hidden, labels))
    value, (d_hidden, _, _) = linear_cross_entropy.value_and_grad(
        deep_hidden, weight, deep_labels, reduction=reduction
    )
    assert np.shape(value) == (deep_labels.shape if reduction == "none" else ())
    assert_between(np.squeeze(value), value_range, "value")
    assert_between(d_hidden.squeeze(), hidden_range, "d_hidden")


def test_out_may_overlap_what_later_chunks_read():
    hidden, weight, labels, bias = make(width=1)
    labels = labels.astype(np.float32)
    value_range, ranges = expected(hidden, weight, labels, bias, reduction="none")
    own = labels.copy()
    linear_cross_entropy(hidden, weight, own, bias, reduction="none", out=own[::-1])
    assert_between(own[::-1], value_range, "value")
    for out in (labels[::-1, None], hidden[::-1]):
        before = out.copy()
        gradients = linear_cross_entropy.grad(
            hidden, weight, labels, bias, reduction="none", out=(out, None, None)
        )
        assert_gradients(gradients, ranges)
        out[...] = before


@each_dtype([np.float16, np.float32])
@pytest.mark.parametrize("layout", WRITABLE)
def test_out(dtype, layout):
    hidden, weight, labels, bias = arrays = make((4, 6), dtype)
    value_range, ranges = expected(*arrays, reduction="none")
    losses = layout(poisoned(labels.shape, np.dtype(np.float32)))
    assert linear_cross_entropy(*arrays, reduction="none", out=losses) is losses
    assert_between(losses, value_range, "value")

    separate = tuple(layout(poisoned(x.shape, x.dtype)) for x in (hidden, weight, bias))
    for out in (separate, (None, separate[1], None), (hidden, weight, bias)):
        gradients = linear_cross_entropy.grad(*arrays, reduction="none", out=out)
        assert all(given is None or given is result for given, result in zip(out, gradients))
        assert_gradients(gradients, ranges)


def check_scores(hidden, weight, labels, bias=None, upstreams=(1.5, -0.25), **options):
    arrays = hidden, weight, labels, bias
    working = np.result_type(*(reference.working_dtype(x) for x in (hidden, weight)))
    with np.errstate(invalid="ignore"):
        logits = reference.widen(hidden) @ reference.widen(weight).T
    logits = (logits + (0 if bias is None else reference.widen(bias))).astype(working)
    scores = linear_label_scores(*arrays, **options)
    assert type(scores) is type(cyloss.label_scores([[0.0]], [0]))
    ends = checks.expected(call(SCORES, logits, labels, **options))[0]
    assert_between(stacked(*scores), ends, "scores")
    named = dict(zip(["d_log_prob", "d_entropy"], upstreams))
    gradients = linear_label_scores.grad(*arrays, grad_output=upstreams, **options)
    assert_gradients(gradients, expected(*arrays, SCORES_GRAD, **named, **options)[1])
    return gradients


@each_dtype(FLOATS)
@pytest.mark.parametrize("samples", [(), (SAMPLES,), (3, 2, 5), (2, 0)], ids=str)
def test_scores(dtype, samples):
    hidden, weight, labels, bias = make(samples, dtype)
    check_scores(hidden, weight, labels, bias, (signed(samples), signed(samples[-1:], 3)))
    check_scores(hidden, weight, labels[..., None], None, (None, 2), temperature=0.7, softcap=3.0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layouts_of_scores(layout):
    check_scores(*map(layout, make((4, 6))), (layout(signed((4, 6))), None))


@pytest.mark.parametrize(("classes", "width"), [(1, 4), (5, 0), (300, 40)])
def test_the_sizes_of_scores(classes, width):
    check_scores(*make(classes=classes, width=width))


def test_rows_whose_scores_are_unused_may_hold_garbage():
    hidden, weight, labels, bias = make()
    upstreams = np.where(np.arange(SAMPLES) % 4 == 1, 0, signed((2, SAMPLES)))
    hidden[1::4] = hidden[labels < 0] = np.nan
    gradients = check_scores(hidden, weight, labels, bias, tuple(upstreams))
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_the_gradient_of_scores_takes_wrt_and_out_and_checks_labels_first():
    hidden, weight, labels, bias = make()
    ranges = expected(hidden, weight, labels, bias, SCORES_GRAD, d_entropy=1)[1]
    options, before = {"grad_output": (None, 1), "out": (hidden, None, None)}, hidden.copy()
    with pytest.raises(ValueError, match=r"labels\[22\] is 13"):
        linear_label_scores.grad(hidden, weight, [*labels[:-1], CLASSES], bias, **options)
    assert np.array_equal(hidden, before)
    results = linear_label_scores.grad(hidden, weight, labels, bias, wrt="hidden", **options)
    assert results[0] is hidden and results[1:] == (None, None)
    assert_between(hidden, ranges[0], "d_hidden")


class OnGpu:
    __cuda_array_interface__ = {
        "shape": (2, 3),
        "typestr": "<f4",
        "data": (256, False),
        "version": 3,
    }


def refuses(changes, error, fragment, methods=METHODS):
    arguments = dict(zip(["hidden", "weight", "labels", "bias"], make((2,), classes=4, width=3)))
    arguments.update(changes)
    arrays = [arguments.pop(name) for name in ("hidden", "weight", "labels")]
    for method in methods:
        with pytest.raises(error, match=re.escape(fragment)):
            getattr(linear_cross_entropy, method)(*arrays, **arguments)


ARRAYS = ["hidden", "weight", "labels", "bias", "class_weight", "sample_weight"]


@pytest.mark.parametrize(
    ("changes", "error", "fragment"),
    [
        *[({name: OnGpu()}, TypeError, f"{name} is on a GPU") for name in ARRAYS],
        *[({name: np.ma.ones(2)}, TypeError, f"{name} is a masked array") for name in ARRAYS],
        *[({name: np.ones(2, complex)}, TypeError, f"{name} has dtype") for name in ARRAYS],
        pytest.param(
            {"weight": np.ones((4, 3), np.longdouble)},
            TypeError,
            "weight has dtype",
            marks=needs_extended_precision,
        ),
        ({"device": "cuda"}, ValueError, "device is 'cuda'"),
        ({"device": 0}, TypeError, "device is 0"),
        ({"hidden": 1.0}, ValueError, "hidden has shape ()"),
        ({"weight": np.ones((3, 4))}, ValueError, "(classes, 3). Is it transposed?"),
        ({"weight": np.ones(3)}, ValueError, "weight has shape (3,)"),
        ({"bias": np.ones(1)}, ValueError, "bias has shape (1,)"),
        ({"labels": np.ones((2, 4))}, ValueError, "labels has shape (2, 4)"),
        ({"labels": [-100, 4]}, ValueError, "labels[1] is 4"),
        ({"labels": [[0], [1.5]]}, ValueError, "labels[1, 0] is 1.5"),
        ({"sample_weight": [1, 1, 1]}, ValueError, "sample_weight has shape (3,)"),
        ({"sample_weight": [0, -1]}, ValueError, "sample_weight[1] is -1"),
        ({"class_weight": [1, 1]}, ValueError, "class_weight has shape (2,)"),
        ({"class_weight": [1, 1, -1, 1]}, ValueError, "class_weight[2] is -1"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"normalizer": -1}, ValueError, "normalizer is -1"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index is 1.5"),
        ({"labels": [-100, -100], "temperature": 0}, ValueError, "temperature is 0"),
        ({"axis": 1}, TypeError, "axis"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_argument(changes, error, fragment):
    refuses(changes, error, fragment)


def test_a_fractional_label_gets_no_hint_about_soft_targets():
    with pytest.raises(ValueError, match=r"labels\[0\] is 0.5; .*\(-100\)$"):
        linear_cross_entropy([[1.0]], [[1.0], [2.0]], [0.5])


def test_bad_grad_output():
    refuses({"grad_output": 1.0}, TypeError, "grad_output", METHODS[:1])
    for reduction, shape in [("mean", (2,)), ("none", (3,)), ("none", (2, 4))]:
        changes = {"reduction": reduction, "grad_output": np.ones(shape)}
        refuses(changes, ValueError, f"grad_output has shape {shape}", METHODS[1:])


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("wanted", [*itertools.product([False, True], repeat=3)], ids=str)
def test_wrt_gives_those_gradients_and_no_others(wanted, with_out):
    arrays, wrt = make(), tuple(itertools.compress(["hidden", "weight", "bias"], wanted))
    value_range, ranges = expected(*arrays)
    out = [
        poisoned(r[0].shape, r[0].dtype) if w and with_out else None for r, w in zip(ranges, wanted)
    ]
    value, gradients = linear_cross_entropy.value_and_grad(*arrays, wrt=wrt, out=tuple(out))
    assert_between(value, value_range, "value")
    assert tuple(each is not None for each in gradients) == wanted
    for gradient, ends in itertools.compress(zip(gradients, ranges), wanted):
        assert_between(gradient, ends, str(wrt))


@pytest.mark.large
@each_dtype(FLOATS)
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_a_frozen_layer_takes_no_memory(dtype, step):
    arrays = make((4,), dtype, classes=8000 * step, width=1000)
    arrays[1::2] = (each[::step] for each in arrays[1::2])
    arrays[2] = arrays[2].clip(max=7999)
    tracemalloc.start()
    try:
        d_hidden, *others = linear_cross_entropy.grad(*arrays, wrt="hidden")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (d_hidden.shape, others) == ((4, 1000), [None, None])
    assert peak < arrays[1].nbytes / 20


def test_bad_wrt():
    refuses({"wrt": ("hidden", "weights")}, ValueError, "'weights'", METHODS[1:])
    refuses({"wrt": None}, TypeError, "wrt is None", METHODS[1:])
    refuses({"wrt": ("hidden",)}, TypeError, "takes no wrt", METHODS[:1])
    out = None, np.empty((CLASSES, WIDTH), np.float32), None
    refuses({"wrt": "hidden", "out": out}, ValueError, "wrt lacks 'weight'", METHODS[1:])


def test_bad_out():
    memory = np.ones((4, 3), np.float32)
    refuses({"out": memory}, ValueError, "a reduced loss is a float", METHODS[:1])
    refuses({"out": memory, "reduction": "none"}, ValueError, "out has shape", METHODS[:1])
    broadcast = np.lib.stride_tricks.as_strided(memory, strides=(0, 4))
    sliding = np.lib.stride_tricks.as_strided(memory, strides=(4, 4))
    for changes, error, fragment in [
        ({"out": memory}, TypeError, "out is no tuple"),
        ({"out": (None, memory)}, TypeError, "out has 2 items"),
        ({"out": (memory, None, None)}, ValueError, "out[0] has shape (4, 3)"),
        ({"out": (None, np.ones((4, 3)), None)}, TypeError, "out[1] has dtype float64"),
        ({"out": (None, read_only(memory), None)}, ValueError, "out[1] is read-only"),
        ({"out": (None, broadcast, None)}, ValueError, "out[1] is a broadcast view"),
        ({"out": (None, sliding, None)}, ValueError, "overlaps itself"),
        ({"out": (None, memory, [0] * 4)}, TypeError, "out[2] is a list"),
        ({"out": (memory[:2], memory, None)}, ValueError, "overlap"),
        ({"out": (None, None, memory[:, 0]), "bias": None}, ValueError, "there is no bias"),
    ]:
        refuses(changes, error, fragment, METHODS[1:])
    assert (memory == 1).all()


@pytest.mark.parametrize("method", METHODS)
def test_it_has_the_keywords_of_softmax_cross_entropy(method):
    own, other = (
        loss if method == "__call__" else getattr(loss, method)
        for loss in (linear_cross_entropy, cyloss.softmax_cross_entropy)
    )
    parameters = list(inspect.signature(own).parameters.values())
    assert [each.name for each in parameters[:4]] == ["hidden", "weight", "labels", "bias"]
    if method != "__call__":
        assert parameters.pop(-4).default == ("hidden", "weight", "bias")  # wrt
    assert parameters[4:] == list(inspect.signature(other).parameters.values())[3:]
    assert pickle.loads(pickle.dumps(own)) is own


@pytest.mark.large
def test_it_needs_under_an_eighth_of_the_logits_memory():
    # Narrow, which saves time and changes only the size of the results.
    tokens, classes = 8192, 32_000
    hidden, weight, labels, bias = make((tokens,), classes=classes, width=4)
    labels = np.maximum(labels, 0)
    tracemalloc.start()  # NumPy reports its buffers here
    try:
        losses, gradients = linear_cross_entropy.value_and_grad(
            hidden, weight, labels, bias, reduction="none"
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - sum(each.nbytes for each in gradients) < tokens * classes * hidden.itemsize / 8
    some = np.s_[::1170]
    value_range, ranges = expected(hidden[some], weight, labels[some], bias, reduction="none")
    assert_between(losses[some], value_range, "value")
    assert_between(gradients[0][some], ranges[0], "d_hidden")


@pytest.mark.large
@pytest.mark.parametrize(
    ("rows", "width", "classes", "dtype", "in_place"),
    [
        (40_000, 1024, 2, np.float32, False),
        (40_000, 1024, 2, np.float32, True),
        (60_000, 1024, 2, np.float16, False),
        (6_000_000, 4, 10, np.float32, False),
        (700, 2, 30_000, np.float64, False),
        (5, 12_000_000, 1, np.float32, False),
    ],
)
def test_it_holds_under_100_mb_at_any_ratio(rows, width, classes, dtype, in_place):
    hidden, weight = np.zeros((rows, width), dtype), np.zeros((classes, width), dtype)
    labels, ones = np.zeros(rows, int), np.ones(rows)
    options = {"sample_weight": ones, "class_weight": np.ones(classes)}
    tracemalloc.start()
    try:
        value, gradients = linear_cross_entropy.value_and_grad(
            hidden, weight, labels, out=(hidden if in_place else None, None, None), **options
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - sum(each.nbytes for each in gradients[in_place:2]) < 80e6  # BLAS has the rest
    assert value == pytest.approx(np.log(classes), rel=1e-6)
