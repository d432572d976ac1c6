"""Each way to cut an array into tiles, on both sides of where the choice changes."""

import math
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest
import standin
from pycuda import driver
from support import gpu
from support.catalog import (
    ALONG_AXIS,
    DENSE_ELEMENTWISE,
    VARIANT,
    each_dtype,
    each_variant,
    weights,
)
from support.checks import assert_between, assert_same_bits, check, expected
from support.devices import CPU_DEVICES
from support.layouts import filled, poisoned

import cyloss
from cyloss.cuda import _device, _tiling
from cyloss.cuda._program import Program

FEW_MULTIPROCESSORS = 4  # which few rows fill, so that small arrays reach every strategy
INDICES = [0, 1] if standin.is_active() else [0]  # the stand-in's second has less shared memory
DTYPES = [np.float16, np.float32, np.float64]
KERNELS = [VARIANT[id] for id in ("sce", "sce_dense_smooth", "log_softmax_floor")]
MANY_ROWS = 2**20
WIDEST = 2**19 + 1


@contextmanager
def selected(index, is_small):
    """Selects a GPU. If `is_small`, cyloss takes it to have only a few multiprocessors."""
    hardware = _device.device_of(index)
    own = hardware.limits
    if is_small:
        hardware.limits = own._replace(multiprocessors=FEW_MULTIPROCESSORS)
    hardware.programs.clear()
    try:
        with gpu.Gpu(index).selected() as device:
            yield device
    finally:
        hardware.limits = own
        hardware.programs.clear()


@pytest.fixture(params=INDICES, ids="cuda{}".format)
def small_device(request):
    """Each GPU, made small."""
    with selected(request.param, is_small=True) as device:
        yield device


@pytest.fixture(params=["small", "whole"])
def sized_device(request):
    """A small GPU, on which SHAPES reach their strategies, and then the first GPU as it is."""
    is_small = request.param == "small"
    with selected(INDICES[-1] if is_small else 0, is_small) as device:
        yield device


@pytest.fixture
def chosen(monkeypatch):
    """The tilings that calls have used."""
    tilings, choose = [], _tiling.choose

    def record(*arguments, **options):
        tilings.append(choose(*arguments, **options))
        return tilings[-1]

    monkeypatch.setattr(_tiling, "choose", record)
    for index in INDICES:
        _device.device_of(index).programs.clear()
    return tilings


def limits_of(device):
    return _device.device_of(device.index).limits


def is_small(device):
    return limits_of(device).multiprocessors == FEW_MULTIPROCESSORS


def layout_of(variant, dtype):
    """The item size, and whether the kernel reads dense targets or a row of class weights."""
    is_smoothed = "label_smoothing" in variant.options and "class_weight" in variant.options
    return np.dtype(dtype).itemsize, bool(variant.target and not variant.has_labels) or is_smoothed


def tiling_of(classes, layout, inner, limits):
    itemsize, reads_operands = layout
    shape = MANY_ROWS, classes, inner
    return _tiling.choose(shape, itemsize, limits, reads_operands=reads_operands)


def kind(tiling):
    return tiling.strategy, tiling.kernel, tiling.team


@cache
def boundaries(layout, inner, limits):
    """The last width of each kind of tiling, and the first of the next."""

    def between(low, high):
        if len({kind(tiling_of(n, layout, inner, limits)) for n in (low, high)}) == 1:
            return []
        middle = (low + high) // 2
        return [low, high] if middle == low else between(low, middle) + between(middle, high)

    return between(2, WIDEST)


def filling_shape(classes, layout, inner, limits):
    """The fewest rows that are tiled as many rows are, and one more for a partial block."""
    tiling, multiprocessors = tiling_of(classes, layout, inner, limits), limits.multiprocessors
    if tiling.kernel == "rows":
        rows = max(_tiling.THREADS // tiling.team, multiprocessors // 2) + 1
    else:
        tiles = math.ceil(multiprocessors / tiling.inner_tiles / tiling.segments)
        rows = tiles * tiling.tile_outer + (inner == 1)
    return (rows, classes, inner), tiling


# The strategy that each is for, and its shape for an item size. Widths are odd, so that successive
# rows start at every offset from a pack's boundary.
SHAPES = {
    "narrow": ("narrow", lambda itemsize: (700, 13, 1)),
    "held": ("held", lambda itemsize: (37, 1444 // itemsize | 1, 1)),
    "chunked": ("chunked", lambda itemsize: (3, 70_000 // itemsize | 1, 1)),
    "split_rows": ("split", lambda itemsize: (2, 50_000 // itemsize | 1, 1)),
    "lines": ("columns", lambda itemsize: (2, 7, 520)),
    "columns": ("columns", lambda itemsize: (3, 75, 33)),
    "split_columns": ("split", lambda itemsize: (1, 2100, 33)),
}
each_strategy = pytest.mark.parametrize("strategy", SHAPES)


def shape_for(strategy, dtype=np.float32):
    return SHAPES[strategy][1](np.dtype(dtype).itemsize)


def check_fused(device, call):
    results = call.run(device, call.methods[-1])
    for result, ends in zip(results if type(results) is tuple else [results], expected(call)):
        assert_between(result, ends, f"{call.name} of {call.prediction.shape}")
    return results


@each_variant(KERNELS)
@each_dtype(DTYPES)
@pytest.mark.parametrize(
    ("inner", "strategies"),
    [
        (1, {"narrow", "held", "chunked", "split"}),
        (3, {"columns", "split"}),
        (33, {"columns", "split"}),
        (264, {"columns", "split"}),
    ],
    ids=["rows", "inner3", "inner33", "inner264"],
)
def test_boundaries(small_device, chosen, variant, dtype, inner, strategies):
    layout, limits = layout_of(variant, dtype), limits_of(small_device)
    reached = set()
    for classes in boundaries(layout, inner, limits):
        shape, tiling = filling_shape(classes, layout, inner, limits)
        call = variant.make(shape, dtype, axis=1)
        chosen.clear()
        check_fused(small_device, call)
        assert list(map(kind, chosen)) == [kind(tiling)]
        reached.add(tiling.strategy)
    assert reached == strategies


@each_variant(ALONG_AXIS)
@each_strategy
def test_every_operation_with_every_strategy(sized_device, chosen, variant, strategy):
    shape = shape_for(strategy)
    call = variant.make(shape, axis=1)
    if variant.is_loss:
        call = call.but(reduction="none", sample_weight=weights(variant.loss_shape(shape, 1)))
    chosen.clear()
    check(sized_device, call)
    if is_small(sized_device):  # on a larger GPU, so few rows may be split
        assert {tiling.strategy for tiling in chosen} == {SHAPES[strategy][0]}


REBASED = ["sce", "sce_dense", "log_softmax_floor", "logsumexp", "softmax_tempered", "scores"]


@each_variant([VARIANT[id] for id in (*REBASED, "entropy", "distil", "distil_mixed")])
@pytest.mark.parametrize("row", ["rising", "falling", "masked_start", "masked_end", "confident"])
def test_a_chunked_row_whose_top_moves(sized_device, chosen, variant, row):
    call = variant.make((3, 40_001), reduction="none") if variant.is_loss else None
    call = call or variant.make((3, 40_001))
    x, ramp = call.prediction, np.linspace(-40, 40, 40_001, dtype=np.float32)
    if row in ("rising", "falling"):
        x += ramp if row == "rising" else -ramp
    elif row == "confident":
        x[:, -1] = 75
    else:
        x[:, slice(30_000) if row == "masked_start" else slice(5, -1)] = -np.inf
    check(sized_device, call)
    if variant.takes("teacher_logits"):
        check(sized_device, call.but(prediction=call.target, target=x))
    assert chosen[0].strategy == "chunked" or not is_small(sized_device)


@pytest.mark.parametrize("classes", [5, 361, 17_501])
@each_dtype(DTYPES[:2])
def test_rows_with_a_pitch_are_read_and_written_where_they_lie(sized_device, dtype, classes):
    call, dtype = VARIANT["sce"].make((2, 3, classes), dtype), np.dtype(dtype)
    padded, out = poisoned((2, 4, classes + 2), dtype), poisoned((2, 5, classes), dtype)
    pitched = call.but(prediction=filled(padded[:, :-1, 1:-1], call.prediction), out=out[:, 2:])
    with mock.patch.object(Program, "scratch", autospec=True, side_effect=Program.scratch) as spy:
        value, gradient = pitched.run(sized_device, "value_and_grad")
    for result, ends in zip((value, gradient), expected(call)):
        assert_between(result, ends, "rows with a pitch")
    assert_same_bits(out[:, :2], poisoned((2, 2, classes), dtype))
    sizes = [size for (_, size), _ in spy.call_args_list]
    # No scratch memory holds a copy. A GPU that splits so few rows keeps sums for their segments.
    assert max(sizes) < (100 if is_small(sized_device) else max(100, classes / 4))


@pytest.mark.parametrize("shape", [(1, 300_000), (3, 100_000), (1, 9000, 32)], ids=str)
def test_few_rows_still_fill_the_gpu(device, chosen, shape):
    check_fused(device, VARIANT["sce"].make(shape, axis=1))
    assert chosen[0].blocks >= min(limits_of(device).multiprocessors, 128)


@each_variant([VARIANT[id] for id in ("bcel", "focal_labels", "sce", "nll")])
def test_more_work_than_the_grid_has_blocks(small_device, variant):
    blocks = 17 * limits_of(small_device).multiprocessors
    check_fused(small_device, variant.make((blocks * 256 + 1, 5)))


def offset_by(array, items):
    """A copy that begins `items` past a 16-byte boundary, with poison around it."""
    memory = poisoned(array.size + 32, array.dtype)
    start = -memory.ctypes.data % 16 // array.itemsize + items
    return filled(memory[start : start + array.size].reshape(array.shape), array)


def check_offsets(device, call, offsets):
    for own, targets, outs in offsets:
        out = offset_by(np.zeros_like(call.prediction), outs)
        moved = call.but(
            prediction=offset_by(call.prediction, own), target=offset_by(call.target, targets)
        )
        value, gradient = moved.but(out=out).run(device, "value_and_grad")
        for result, ends in zip((value, gradient), expected(call)):
            assert_between(result, ends, f"offsets {own, targets, outs}")


@each_dtype(DTYPES)
@each_strategy
def test_unaligned_pointers(sized_device, dtype, strategy):
    variant, last = VARIANT["sce_dense"], 16 // np.dtype(dtype).itemsize - 1
    call = variant.make(shape_for(strategy, dtype), dtype, axis=1)
    check_offsets(sized_device, call, [(1, 1, 1), (last, 0, last), (0, last, 1)])


@each_variant(DENSE_ELEMENTWISE)
@each_dtype(DTYPES)
def test_unaligned_elements(device, variant, dtype):
    offsets = [(own, own // 2, (3 * own + 1) % 8) for own in range(8)] + [(1, 1, 1)]
    call = variant.make((3, 47), dtype)
    check_offsets(device, call, offsets)
    check_offsets(device, call.but(target=call.target > 0.5), offsets)


@each_variant([VARIANT[id] for id in ("sce", "sce_dense", "ce", "log_softmax_floor", "distil")])
@each_strategy
def test_in_place(sized_device, variant, strategy):
    call = variant.make(shape_for(strategy), axis=1)
    ends = expected(call)[variant.is_loss]
    call.but(out=call.prediction).run(sized_device, call.methods[-1])
    assert_between(call.prediction, ends, "the result in place")


@each_variant([VARIANT[id] for id in ("sce_dense", "bcel")])
@each_strategy
def test_the_order_of_blocks_and_threads_changes_no_bit(sized_device, variant, strategy):
    call = variant.make(shape_for(strategy), axis=1)
    first = call.run(sized_device, "value_and_grad")
    if standin.is_active():
        with standin.running_backwards():
            repeats = [call.run(sized_device, "value_and_grad")]
    else:
        repeats = [call.run(sized_device, "value_and_grad") for _ in range(20)]
    for repeat in repeats:
        for one, other in zip(first, repeat):
            assert_same_bits(one, other)


@pytest.mark.parametrize(
    ("id", "key", "value"),
    [
        ("sce", "target", -3),
        ("sce_dense", "target", np.nan),
        ("ce_dense", "prediction", 2),
        ("ce", "prediction", -1),
    ],
)
@each_strategy
def test_an_error_is_the_cpus_and_the_next_call_works(sized_device, id, key, value, strategy):
    variant = VARIANT[id]
    good = variant.make(shape_for(strategy), axis=1)
    spoilt = getattr(good, key).copy()
    spoilt[-1 if id == "ce" else np.unravel_index(spoilt.size - 1, spoilt.shape)] = value
    bad = good.but(**{key: spoilt})
    if variant.has_labels:
        bad = bad.but(target=np.where(bad.target == -100, 0, bad.target))
    with pytest.raises(ValueError, match="expected") as on_cpu:
        bad.run(CPU_DEVICES[0], "value_and_grad")
    with pytest.raises(ValueError, match="expected") as on_gpu:
        bad.run(sized_device, "value_and_grad")
    assert str(on_gpu.value) == str(on_cpu.value)
    check_fused(sized_device, good)


def repeated(tile, times):
    memory = gpu.Memory(times * tile.nbytes)
    with gpu.current():
        for index in range(times):
            driver.memcpy_htod(memory.address + index * tile.nbytes, tile)
    array = gpu.DeviceArray(tile, memory.address, memory)
    array.__cuda_array_interface__["shape"] = (times * len(tile), *tile.shape[1:])
    return array


@pytest.mark.parametrize("id", ["focal_labels", "sce"])
@pytest.mark.parametrize("size", [2**17, pytest.param(2**32, marks=pytest.mark.large)])
def test_an_array_too_large_for_the_reference(id, size):
    tile = VARIANT[id].make((64, 1027), np.float16, reduction="sum")
    repeats = size // tile.prediction.size + 2
    prediction, target = (repeated(array, repeats) for array in tile.arrays)
    function = getattr(cyloss, tile.name)
    value, _ = function.value_and_grad(prediction, target, **tile.options, out=prediction)
    value_range, gradient_range = expected(tile)
    assert_between(value / repeats, value_range, "the value")
    last = prediction.memory.address + (repeats - 1) * tile.prediction.nbytes
    last_tile = gpu.DeviceArray(tile.prediction, last, prediction.memory)
    assert_between(gpu.download(last_tile), gradient_range, "the last rows' gradient")
