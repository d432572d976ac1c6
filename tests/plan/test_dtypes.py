"""Dtypes of predictions, targets, labels and weights, and the containers that hold them."""

import numpy as np
import pytest
from support.catalog import (
    BCEL,
    CLASS_AXIS,
    FLOATS,
    GEOMETRIES,
    INTEGERS,
    LABELLED,
    LOSSES,
    PRECISIONS,
    VARIANT,
    VARIANTS,
    Tensor,
    call,
    distributions,
    each_dtype,
    each_variant,
    probabilities,
    signed,
    weights,
)
from support.checks import check
from support.optional import HAS_EXTENDED_PRECISION

REALS = [*FLOATS, np.longdouble, *INTEGERS, np.bool_]
LABELLED_CLASS_AXIS = [variant for variant in CLASS_AXIS if variant.has_labels]


def holds_negatives(dtype):
    return np.dtype(dtype).kind not in "bu"


def cast(array, dtype):
    """To `dtype`, keeping the values valid and varied."""
    if np.dtype(dtype).kind in "biu":
        array = np.round(array if holds_negatives(dtype) else abs(array))
    return array.astype(np.float64).astype(dtype)


@each_variant(VARIANTS)
@each_dtype([np.int8, np.int32, np.int64, np.uint16, np.uint64, np.bool_])
def test_integer_predictions_become_float64(device, variant, dtype):
    for shape, axis in GEOMETRIES[::2]:
        case = variant.make(shape, np.float64, axis)
        x = case.prediction
        if variant.prediction in (probabilities, distributions):
            x = (x > np.median(x)) * 1.0
        check(device, case.but(prediction=cast(x, dtype)))


@each_variant(VARIANTS)
def test_the_widest_prediction(device, variant):
    """Where longdouble is float64 by another name, C's long double may still be wider."""
    check(device, variant.make((9, 4), np.float64 if HAS_EXTENDED_PRECISION else np.longdouble))


@each_variant([each for each in VARIANTS if each.target and not each.has_labels])
@each_dtype(REALS)
def test_dense_target_dtypes(device, variant, dtype):
    for (shape, axis), precision in zip(GEOMETRIES, [np.float32, np.float64, np.float16]):
        case = variant.make(shape, precision, axis)
        target = variant.make(shape, np.float64, axis).target
        check(device, case.but(target=cast(target, dtype)))


@each_variant(LABELLED)
@each_dtype(REALS)
def test_label_dtypes(device, variant, dtype):
    for shape, axis in [((37, 5), -1), ((9, 100), -1), ((3, 6, 19), 1)]:
        case = variant.make(shape, axis=axis)
        check(device, case.but(target=cast(np.maximum(case.target, 0), dtype)))
        if holds_negatives(dtype):
            check(device, case.but(target=cast(case.target, dtype)))


@each_variant(LABELLED_CLASS_AXIS)
@pytest.mark.parametrize(
    ("labels", "ignore_index"),
    [
        (np.uint8([156, 255, 0]), -100),  # 156 is -100 in eight bits
        (np.uint8([156, 255, 0]), -1),
        (np.uint8([156, 255, 0]), 255),
        (np.uint8([156, 255, 0]), 256),
        (np.int8([1, 127, 0]), 257),
        (np.int64([1, 299, 0]), None),
        (np.int64([1, 299, 0]), 0),
        (np.int64([1, 299, 0]), np.int16(299)),
        (np.int64([1, 2**32 + 1, 0]), 2**32 + 1),
        (np.int64([1, -(2**63), 0]), -(2**63)),
        (np.uint64([1, 2**63 - 1, 0]), 2**63 - 1),
        (np.float32([1, -1, -0.0]), -1),
        (np.array([True, False, True]), 1),
    ],
    ids=str,
)
def test_labels_are_compared_by_value(device, variant, labels, ignore_index):
    check(device, variant.make((3, 300), ignore_index=ignore_index).but(target=labels))


@each_variant([VARIANT[id] for id in ("bcel_soft", "focal_labels", "nll", "sce_dense_smooth")])
@each_dtype(REALS)
def test_weight_dtypes(device, variant, dtype):
    for precision in PRECISIONS:
        case = variant.make((11, 6), precision, sample_weight=weights(11))
        arrays = {key: item for key, item in case.options.items() if key.endswith("weight")}
        case = case.but(**{key: cast(array, dtype) for key, array in arrays.items()})
        check(device, case)
        if variant.is_elementwise:
            check(device, case.but(sample_weight=None, weight=cast(weights(6), dtype)))


@each_variant([VARIANT["bce"], VARIANT["sce"]])
@each_dtype([*FLOATS, np.int32, np.bool_])
def test_grad_output_dtypes(device, variant, dtype):
    upstream = cast(3 * signed(variant.loss_shape((11, 6))), dtype)
    for precision in PRECISIONS:
        check(device, variant.make((11, 6), precision, reduction="none", grad_output=upstream))


@each_dtype(FLOATS[:2])
def test_every_16_bit_logit(device, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    check(device, call(BCEL, x, np.ones(x.shape, bool), reduction="none"))


@each_variant(LOSSES)
@pytest.mark.parametrize("factor", [1e-6, 3e4, 1e9])
def test_16_bit_results_are_scaled_before_they_are_rounded(device, variant, factor):
    # As in loss scaling: neither the factor nor the unscaled result need fit in float16.
    case = variant.make((37, 5), np.float16)
    check(device, case.but(grad_output=factor))
    check(device, case.but(normalizer=factor, reduction="none"))


def as_list(array, _directory):
    return array.tolist()


def as_matrix(array, _directory):
    return array.view(np.matrix) if array.ndim == 2 else array


def as_pandas(array, _directory):
    pandas = pytest.importorskip("pandas")
    return (pandas.DataFrame if array.ndim == 2 else pandas.Series)(array)


def as_memory_map(array, directory):
    path = directory / f"{len(list(directory.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@each_variant(VARIANTS)
@pytest.mark.parametrize("wrap", [as_list, as_matrix, as_pandas, as_memory_map, Tensor])
def test_containers(device, variant, wrap, tmp_path):
    case = variant.make((9, 4), **({"sample_weight": weights(9)} if variant.is_loss else {}))
    arguments = {"prediction": case.prediction, "target": case.target, **case.options}
    arrays = {key: item for key, item in arguments.items() if isinstance(item, np.ndarray)}
    check(device, case.but(**{key: wrap(array, tmp_path) for key, array in arrays.items()}))
