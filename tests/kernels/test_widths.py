"""Sizes on both sides of each vector, tile, chunk and threading boundary."""

import numpy as np
import pytest
from support.catalog import (
    ALONG_AXIS,
    DENSE_ELEMENTWISE,
    ELEMENTWISE,
    PRECISIONS,
    VARIANT,
    VARIANTS,
    each_dtype,
    each_shape,
    each_variant,
    signed,
    weights,
)
from support.checks import assert_between, assert_same_bits, check, expected

import cyloss


def around(*boundaries):
    return [boundary + offset for boundary in boundaries for offset in (-1, 0, 1)]


def check_with_weights(device, variant, shape, dtype, axis=-1):
    """Once reduced and plain, and once with everything that is indexed by sample."""
    call = variant.make(shape, dtype, axis)
    check(device, call)
    if variant.is_loss:
        loss_shape = variant.loss_shape(shape, axis)
        per_sample = {"sample_weight": weights(loss_shape), "grad_output": signed(loss_shape)}
        check(device, call.but(reduction="none", **per_sample))


# At great sizes, one variant of each kernel keeps the reference affordable.
REPEATS = {"ce", "nll_dense", "sce_dense_smooth", "log_softmax_floor"}
KERNELS = [variant for variant in ALONG_AXIS if variant.id not in REPEATS]
DTYPES = [np.float16, *PRECISIONS]


@each_variant(DENSE_ELEMENTWISE)
@each_dtype(DTYPES)
def test_elementwise_lengths(device, variant, dtype):
    for length in [*range(1, 19), *around(32, 64, 256, 512, 1024, 2048)]:
        check_with_weights(device, variant, (length,), dtype)


@each_variant(ELEMENTWISE)
@each_shape([(700, 3), (129, 8), (27, 80), (3, 1023), (3, 1024), (3, 1025), (2, 2500)])
def test_elementwise_rows_that_straddle_tiles(device, variant, shape):
    check(device, variant.make(shape, sample_weight=weights(shape[0])))
    check(device, variant.make(shape, np.float64, weight=weights(shape[1]), reduction="none"))


@each_variant([VARIANT[id] for id in ("bce_hard", "bcel", "focal")])
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("at", [0, 31, 32, 511, 512, 1099])
def test_one_soft_target_among_hard_ones(device, variant, dtype, at):
    call = variant.make((1100,), dtype, reduction="none")
    for target in (0.5, 1e-3, 1 - 2**-24, -1e-45, 1 + 2**-23):
        call.target[at] = target
        check(device, call)
    for target in (-1.1e-5, -1, 1 + 1.1e-5, 2, np.inf, np.nan):
        call.target[at] = target
        with pytest.raises(ValueError, match="targets"):
            call.run(device)


@each_variant(ALONG_AXIS)
@each_dtype(DTYPES)
def test_narrow_rows(device, variant, dtype):
    for classes in [*range(2, 19), *around(32, 64, 128, 256)]:
        check(device, variant.make((19 if classes < 100 else 5, classes), dtype))


@each_variant([VARIANT[id] for id in ("sce", "log_softmax", "softmax_grad")])
@each_dtype(PRECISIONS)
def test_the_widest_rows_that_are_transposed(device, variant, dtype):
    """It takes half a batch of samples, and the limit depends on the vector's length."""
    for classes in around(32, 40, 48, 64):
        check(device, variant.make((67, classes), dtype))


@each_variant(KERNELS)
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("boundary", [2**power for power in range(9, 16)])
def test_wide_rows(device, variant, dtype, boundary):
    for classes in around(boundary):
        # A second row starts off the vector grid; a last chunk of one element needs it most.
        check(device, variant.make((1 if classes <= boundary > 4096 else 2, classes), dtype))


@each_variant(KERNELS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 50257), np.float16),
        ((1, 50257), np.float64),
        ((1, 20000, 3), np.float32),
        pytest.param((1, 300_000), np.float32, marks=pytest.mark.large),
    ],
    ids=str,
)
def test_huge_rows(device, variant, shape, dtype):
    check(device, variant.make(shape, dtype, axis=1))


@each_variant([VARIANT["sce"], VARIANT["logsumexp"]])
@each_shape([(3, 300_000)])
def test_a_few_huge_rows(device, variant, shape):
    check(device, variant.make(shape, np.float64))


@pytest.mark.large
def test_a_row_that_threads_share_in_more_than_one_round(device):
    check(device, VARIANT["logsumexp"].make((1, 1_100_000), np.float64))


@each_variant(ALONG_AXIS)
@each_dtype(PRECISIONS)
def test_sample_counts(device, variant, dtype):
    for samples in [1, 2, *around(4, 8, 16, 32, 64, 128, 512)]:
        check_with_weights(device, variant, (samples, 3), dtype)


@each_variant([VARIANT[id] for id in ("sce", "softmax", "softmax_grad")])
@each_dtype(PRECISIONS)
@pytest.mark.parametrize("classes", [1, 2, 3, 4, 5])
def test_whole_batches_of_short_rows(device, variant, dtype, classes):
    """Packed rows are transposed where they lie, and others by way of a copy."""
    call = variant.make((576, classes), dtype)
    check(device, call)
    check(device, call.but(prediction=np.tile(call.prediction, 2)[:, :classes]))


@each_variant([VARIANT[id] for id in ("sce", "ce", "nll")])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("classes", [3, 40])
def test_one_ignored_label_among_many_tiles(device, variant, order, classes):
    """Tiles in which every sample counts share their weights, which no other may inherit."""
    call = variant.make((3300, classes), class_weight=None)
    labels = np.abs(call.target) % classes
    labels[1100] = -100
    check(device, call.but(prediction=np.asarray(call.prediction, order=order), target=labels))


@pytest.mark.parametrize(
    ("id", "shape"),
    [(id, (8, 1004)) for id in ("log_softmax", "softmax_grad", "ce_dense", "nll")]
    + [(id, (1, 5, 2304)) for id in ("log_softmax", "sce")]
    + [("sce", shape) for shape in [(67, 3), (67, 10), (67, 37), (9, 1001), (2, 20_001)]]
    + [("softmax", (1, 140_001)), ("sce_capped", (9, 1001)), ("sce_dense", (67, 10))]
    + [(id, (9, 1001)) for id in ("distil", "distil_mixed")]
    + [(id, (67, 10)) for id in ("bcel", "sigmoid")],
    ids=str,
)
@each_dtype(PRECISIONS)
def test_results_too_large_for_the_caches(cpu, id, shape, dtype):
    """From 32 MB on, tiles are smaller. At AVX-512's width, stores also bypass the cache if the
    output's pages have been touched; without AVX-512, `make test-wide` reaches that code."""
    variant = VARIANT[id]
    few = variant.make(shape, dtype, axis=1, **{"reduction": "sum"} if variant.is_loss else {})
    right = check(cpu, few)[variant.is_loss]
    repeats = 2**25 // few.prediction.nbytes + 1
    repeated = [np.concatenate([array] * repeats) for array in few.arrays]
    many = few.but(**dict(zip(("prediction", "target"), repeated)))
    memory = np.empty(many.prediction.size + 1, dtype)
    for out in (memory[:-1], memory[1:]):
        out.fill(np.nan)
        method = "grad" if variant.is_loss else "__call__"
        many.but(out=out.reshape(many.prediction.shape)).run(cpu, method)
        assert (out.reshape(-1, *shape) == right).all()
    if "grad_and_hess" in few.methods and shape[1] in (10, 1001):
        out.fill(np.nan)
        gradient, hessian = many.but(out=out.reshape(-1, *shape[1:])).run(cpu, "grad_and_hess")
        assert (gradient.reshape(-1, *shape) == right).all()
        assert (hessian.reshape(-1, *shape) == few.run(cpu, "grad_and_hess")[1]).all()


@each_variant([VARIANT[id] for id in ("sce", "sce_dense_smooth", "log_softmax", "distil")])
def test_rows_into_an_out_in_columns(device, variant):
    for shape in (70, 131), (130, 1100):
        call = variant.make(shape)
        out = np.empty(shape, np.float32, "F")
        call.but(out=out).run(device, call.methods[-1])
        assert_between(out, expected(call)[variant.is_loss], "result")


@each_variant(ALONG_AXIS)
@pytest.mark.parametrize("inner", [2, 3, 7, 8, 9, 17, 64, 300])
def test_inner_lengths(device, variant, inner):
    check_with_weights(device, variant, (5, 3, inner), np.float32, axis=1)
    check_with_weights(device, variant, (2, 21, inner), np.float64, axis=1)
    check(device, variant.make((1, 4500 // inner, inner), np.float32, axis=1))


@each_variant([VARIANT[id] for id in ("bcel", "sce", "log_softmax")])
@each_shape([(2047, 16), (2048, 16), (2049, 16)])  # test_threads.py holds the 32,768 elements
def test_where_threads_start(device, variant, shape):
    check(device, variant.make(shape))


@each_variant(VARIANTS)
def test_threaded_weights(device, variant):
    options = {"sample_weight": weights(7001)} if variant.is_loss else {}
    check(device, variant.make((7001, 10), **options))


@each_variant(VARIANTS)
@each_shape([(15001, 10), (151, 1000), (2, 75001), (3, 50, 1001)])
def test_the_thread_count_changes_no_bit(cpu, variant, shape):
    call, results = variant.make(shape, axis=1), []
    try:
        for threads in (1, 2, 3):
            cyloss.set_num_threads(threads)
            result = call.run(cpu, call.methods[-1])
            results.append(result if variant.is_loss else (result,))
    finally:
        cyloss.set_num_threads(None)
    for alone, *shared in zip(*results):
        for result in shared:
            assert_same_bits(alone, result)
