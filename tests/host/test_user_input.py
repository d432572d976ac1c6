"""Input as users hold it gives the clean result, and their usual mistakes get a remedy."""

import array
import decimal
import fractions
import inspect
import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from outcomes import BEST, arrays_of, parts, weighted, with_each_array
from support.catalog import (
    BCE,
    BCEL,
    CE,
    CLASS_AXIS,
    DENSE_ELEMENTWISE,
    FOCAL,
    LABELLED,
    LOSSES,
    NLL,
    SCE,
    SOFTMAX_FOCAL,
    VARIANT,
    VARIANTS,
    WITH_TARGETS,
    call,
    each_variant,
    function_named,
    parameters_of,
)
from support.checks import assert_between, check, expected

import cyloss

LOGITS = np.array([[2.0, -1.0, 0.5], [0.0, 3.0, -2.5], [1.5, 0.25, -4.0], [-0.5, 1.0, 2.0]])
LABELS = np.array([0, 1, 2, 1])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_gives_the_result_of(held, clean):
    ranges = expected(clean)
    results = parts(held.run(BEST, "value_and_grad" if ranges[1] else "__call__"))
    for result, permitted in zip(results, ranges):
        assert type(result) in (float, np.ndarray)
        assert_between(result, permitted, held.name)


def assert_says(bad, error, *phrases):
    for method in bad.methods:
        with pytest.raises(error) as caught:
            bad.run(BEST, method)
        for phrase in phrases:
            assert re.search(phrase, str(caught.value)), str(caught.value)


def frame_or_series(values, **options):
    return (pd.DataFrame if values.ndim == 2 else pd.Series)(values, **options)


def with_shuffled_index(values):
    return frame_or_series(values, index=np.arange(len(values))[::-1])


def nullable(values):
    return frame_or_series(values).astype("Float64" if values.dtype.kind == "f" else "Int64")


def categorical(values):
    return frame_or_series(values).astype("category")


def objects(values):
    return values.astype(object)


def exact_fractions(values):
    return np.vectorize(lambda item: fractions.Fraction(float(item)), [object])(values)


def tuple_of_rows(values):
    return tuple(values)


def standard_library_buffer(values):
    return memoryview(values) if values.ndim > 1 else array.array("d", values.tolist())


def field_of_packed_records(values):
    records = np.zeros(values.shape, [("flag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


@each_variant(VARIANTS)
@pytest.mark.parametrize(
    "hold",
    [
        with_shuffled_index,
        nullable,
        categorical,
        objects,
        exact_fractions,
        tuple_of_rows,
        standard_library_buffer,
        field_of_packed_records,
    ],
)
def test_containers(variant, hold):
    clean = weighted(variant, (9, 4), np.float64)
    assert_gives_the_result_of(with_each_array(clean, hold), clean)


@each_variant(VARIANTS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_cpu_tensors(torch, variant, dtype):
    clean = weighted(variant, (9, 4), dtype)
    assert_gives_the_result_of(with_each_array(clean, torch.from_numpy), clean)
    transposed = torch.from_numpy(clean.prediction.T.copy()).T
    assert_gives_the_result_of(clean.but(prediction=transposed), clean)


def test_tensors_as_scalars(torch):
    clean = call(SCE, LOGITS, LABELS, normalizer=2.0, grad_output=0.5, ignore_index=1)
    held = clean.but(**{key: torch.tensor(value) for key, value in clean.options.items()})
    assert_gives_the_result_of(held, clean)


def test_tensors_that_numpy_cannot_read(torch):
    logits = torch.from_numpy(LOGITS)
    for tensor, remedy in [
        (logits.clone().requires_grad_(), "detach"),
        (logits.to_sparse(), "to_dense"),
    ]:
        assert_says(call(SCE, tensor, LABELS), TypeError, "^logits", remedy)


def test_a_learned_temperature(torch):
    bad = call(SCE, LOGITS, LABELS, temperature=torch.nn.Parameter(torch.tensor(2.0)))
    assert_says(bad, TypeError, "^temperature", "detach")


class ForeignError(Exception):
    pass


class Unreadable:
    shape = ()

    def refuse(self, *arguments, **options):
        raise ForeignError("not now")

    __array__ = __float__ = __index__ = __bool__ = __eq__ = refuse


class UnreadableOnGpu(Unreadable):
    """As a CUDA tensor that requires grad is."""

    __cuda_array_interface__ = property(Unreadable.refuse)


class BadlyDescribed(Unreadable):
    __cuda_array_interface__ = {"version": 3}


def calls_of_every_function():
    for variant in {variant.name: variant for variant in VARIANTS}.values():
        function = function_named(variant.name)
        yield function.grad if variant.is_loss else function, variant.make((4, 4), axis=1)
    layer = call("linear_cross_entropy", LOGITS, LOGITS)
    yield cyloss.linear_cross_entropy.grad, layer


@pytest.mark.parametrize("kind", [Unreadable, UnreadableOnGpu, BadlyDescribed])
def test_no_other_librarys_exception_escapes(kind):
    for function, good in calls_of_every_function():
        arrays = [*good.arrays, *[LABELS] * (good.name == "linear_cross_entropy")]
        for index, name in enumerate(inspect.signature(function).parameters):
            arguments, options = list(arrays), dict(good.options)
            if index < len(arrays):
                arguments[index], name = kind(), name.replace("labels", "(labels|targets)")
            else:
                options[name] = kind()
            with pytest.raises(TypeError, match=f"^{name} "):
                function(*arguments, **options)
    with pytest.raises(TypeError, match="^n is"):
        cyloss.set_num_threads(kind())


def test_a_tensor_as_out(torch):
    tensor = torch.zeros(LOGITS.shape, dtype=torch.float64)
    assert cyloss.softmax(LOGITS, out=tensor) is tensor
    assert_between(tensor.numpy(), expected(call("softmax", LOGITS))[0], "the tensor")


@each_variant([each for each in CLASS_AXIS if each.has_labels and each.name != SOFTMAX_FOCAL])
@pytest.mark.parametrize("encode", [lambda labels: np.eye(3, dtype=int)[labels], pd.get_dummies])
def test_one_hot_rows_cost_what_their_labels_do(variant, encode):
    labelled = variant.make((4, 3), reduction="sum").but(target=LABELS)
    assert_gives_the_result_of(labelled.but(target=encode(LABELS)), labelled)


@each_variant(LOSSES)
@pytest.mark.parametrize("column", [pd.DataFrame, lambda values: values[:, None].view(np.matrix)])
def test_columns(variant, column):
    shape = (9,) if variant in DENSE_ELEMENTWISE else (9, 4)
    clean = variant.make(shape, sample_weight=np.arange(9.0))
    flat = {key: each for key, each in arrays_of(clean).items() if each.shape == (9,)}
    held = {key: column(flat[key]) for key in flat.keys() & {"target", "sample_weight"}}
    assert_gives_the_result_of(clean.but(**held), clean)


@each_variant(DENSE_ELEMENTWISE)
@pytest.mark.parametrize("hold", [float, np.float32, np.array])
def test_scalars(variant, hold):
    check(BEST, call(variant.name, hold(0.25), hold(1), reduction="none"))


@each_variant(DENSE_ELEMENTWISE)
@pytest.mark.parametrize("empty", [[], (), pd.Series([], dtype=object)], ids=type)
def test_empty_containers(variant, empty):
    value, gradient = call(variant.name, empty, empty).run(BEST, "value_and_grad")
    assert (value, gradient.shape, gradient.dtype) == (0, (0,), np.float64)


@each_variant(VARIANTS)
def test_as_many_axes_as_numpy_allows(variant):
    most = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32
    clean = variant.make((4, 3), reduction="sum") if variant.is_loss else variant.make((4, 3))
    deep = [each[(None,) * (most - 2)] for each in clean.arrays]
    held = clean.but(**dict(zip(["prediction", "target"], deep)))
    for result, shallow in zip(*(parts(c.run(BEST, c.methods[-1])) for c in (held, clean))):
        assert np.array_equal(np.reshape(result, np.shape(shallow)), shallow)
    if variant in WITH_TARGETS:
        assert_says(held.but(target=held.target - 7), ValueError, r"^(labels|targets)\[0, 0, ")


# Mistakes.

WORDS = ["cat", "dog", "cat", "eel"]
TEXT = [WORDS, np.array(WORDS, "S"), np.array(WORDS, object), pd.Series(WORDS)]
TEXT += [pd.Series(WORDS, dtype="category"), pd.Series(WORDS, dtype="string"), ["0", "1", "0", "2"]]
if hasattr(getattr(np, "dtypes", None), "StringDType"):
    TEXT.append(np.array(WORDS, np.dtypes.StringDType()))


@each_variant(WITH_TARGETS)
def test_string_labels(variant):
    good = variant.make((4, 3) if variant.has_labels else (4,))
    for words in TEXT:
        name = parameters_of(variant.name)[1]
        assert_says(good.but(target=words), TypeError, f"^{name}", r"np\.unique")


MASK_REMEDY = r"^x is .*x\.filled|^(?!x ).*sample_weight=~mask"


@each_variant(VARIANTS)
@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [
        (scipy.sparse.csr_matrix, r"\.toarray\(\)"),
        (scipy.sparse.coo_matrix, r"\.toarray\(\)"),
        (np.ma.masked_invalid, MASK_REMEDY),
        (lambda values: list(np.ma.masked_greater(np.atleast_2d(values), 0)), MASK_REMEDY),
        (lambda values: values + 0j, r"\.real"),
        (lambda values: (values + 0j).astype(object), r"\.real"),
        (lambda values: np.full(values.shape, None), "None"),
        (lambda values: np.full(values.shape, pd.NA), "NA"),
        (lambda values: np.full(values.shape, decimal.Decimal(1)), "Decimal"),
        (iter, "iterator"),
    ],
)
def test_arrays_of_the_wrong_kind(variant, spoil, remedy):
    good = weighted(variant, (4, 3), np.float64)
    for key, values in arrays_of(good).items():
        name = key if key in good.options else ""
        assert_says(good.but(**{key: spoil(values)}), TypeError, f"^{name}", remedy)


@pytest.mark.filterwarnings("ignore:Creating an ndarray from ragged")
@pytest.mark.parametrize("logits", [[[1, 2], [3]], [[1, 10**400], [3, 4]]], ids=["ragged", "vast"])
def test_lists_that_make_no_array_of_numbers(logits):
    assert_says(call(SCE, logits, [0, 0]), (TypeError, ValueError), "^logits")


@each_variant(DENSE_ELEMENTWISE)
@pytest.mark.parametrize("dtype", [np.int16, np.float32])
@pytest.mark.parametrize(("no", "yes"), [(-1, 1), (0, 255)])
def test_other_codings_of_binary_targets(variant, dtype, no, yes):
    targets = np.array([yes, no, no, yes], dtype)
    bad = variant.make((4,)).but(target=targets)
    assert_says(bad, ValueError, f"{no or yes}\\b.*; expected", f"{no}/\\+?{yes}", "targets > 0")
    check(BEST, bad.but(target=targets > 0))


@each_variant(DENSE_ELEMENTWISE)
@pytest.mark.parametrize("missing", [-1, -100, np.nan])
def test_missing_binary_labels(variant, missing):
    targets = np.array([1, missing, 0, 1])
    bad = variant.make((4,)).but(target=targets)
    with pytest.raises(ValueError, match="missing label") as caught:
        bad.run(BEST)
    assert "targets > 0" not in str(caught.value)
    ignored = eval(re.search(r"ignore_index=(-\d+|np.nan)", str(caught.value))[1])
    np.testing.assert_equal(ignored, missing)
    check(BEST, bad.but(ignore_index=ignored))


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 5, 2: 1}], ids=type)
def test_class_weights_as_scikit_learn_takes_them(class_weight):
    with pytest.raises(TypeError, match="^class_weight .* one for each") as caught:
        cyloss.softmax_cross_entropy(LOGITS, LABELS, class_weight=class_weight)
    recipe = str(caught.value).rpartition(" pass ")[2]
    assert eval(recipe, {"np": np, "labels": LABELS, "C": 3}) == pytest.approx(
        [4 / 3, 2 / 3, 4 / 3]
    )


@each_variant(DENSE_ELEMENTWISE)
def test_a_0_255_mask_beside_integer_predictions(variant):
    bad = call(variant.name, [0, 1, 1], [0.0, 255.0, 0.0])
    assert_says(bad, ValueError, "targets > 0")


@pytest.mark.parametrize(
    ("bad", "remedy"),
    [
        (call(BCE, LOGITS, LOGITS > 0), BCEL),
        (call(CE, LOGITS, LABELS), SCE),
        (call(CE, LOGITS, np.eye(3)[LABELS]), SCE),
    ],
)
def test_logits_passed_as_probabilities(bad, remedy):
    assert_says(bad, ValueError, "^probabilities", f"For logits, use {remedy}")


@each_variant(LABELLED)
def test_labels_passed_first(variant):
    good = variant.make((4, 3))
    for labels in (LABELS, LABELS * 1.0, LABELS[:, None]):
        assert_says(good.but(prediction=labels, target=good.prediction), ValueError, "swapped")


@pytest.mark.parametrize("name", [BCEL, FOCAL, NLL, SCE])
@pytest.mark.parametrize("dtype", [bool, int, float])
def test_dense_targets_passed_first(name, dtype):
    one_hot = np.eye(3, dtype=dtype)[LABELS]
    assert_says(call(name, one_hot, LOGITS), ValueError, "swapped|order of the arguments")


@pytest.mark.parametrize(
    ("labels", "remedy"),
    [
        ([1, 2, 3, 1], "subtract 1"),
        ([0, 1, -1, 1], "ignore_index=-1"),
        (np.uint8([0, 1, 255, 1]), "ignore_index=255"),
        ([0.9, 0.1, 0.2, 0.8], "Soft targets"),
    ],
)
def test_labels_in_another_convention(labels, remedy):
    assert_says(VARIANT["sce"].make((4, 3)).but(target=labels), ValueError, remedy)
