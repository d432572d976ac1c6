"""No load or store strays from an array that begins or ends at an unreadable page."""

import os
import signal
from collections import defaultdict

import numpy as np
import pytest
from isolation import run_script
from outcomes import arrays_of, checksum, fused_methods, parts, threads, weighted, written_to_out
from pages import Fenced
from support.catalog import (
    FLOATS,
    INTEGERS,
    LOSSES,
    PRECISIONS,
    SCORES,
    VARIANT,
    VARIANTS,
    each_dtype,
    each_variant,
    signed,
)

LANES = 16  # of the widest vector
FENCED = defaultdict(Fenced)  # one for each argument
# (shape, class axis) with every tail length, for each way to walk an array.
TAILS = [
    geometry
    for tail in range(1, LANES + 1)
    for geometry in [
        ((2, 2 * LANES + tail), 1),  # along rows
        ((1, LANES + tail), 1),  # a lone row
        ((1, tail + 1), 1),  # less than a vector
        ((LANES, 2 * tail), 1),  # whole blocks of narrow rows, transposed
        ((LANES, 2 * tail + 1), 1),
        ((LANES + tail, 3), 1),  # a last block in part
        ((3, LANES + tail), 0),  # across samples
    ]
]


def assert_stays_inside(device, call, methods=None):
    """Every array, `out` too, lies against a fence. A stray access is a segmentation fault."""
    arrays = arrays_of(call)
    for method in methods or fused_methods(call):
        ordinary = call.run(device, method)
        like, bits = written_to_out(ordinary, method), checksum(ordinary)
        for at_end in (True, False):
            fenced = {key: FENCED[key].holding(array, at_end) for key, array in arrays.items()}
            if not isinstance(like, float) and call.name != SCORES:
                outs = [FENCED[i].holding(-part, at_end) for i, part in enumerate(parts(like))]
                fenced["out"] = tuple(outs) if isinstance(like, tuple) else outs[0]
            assert checksum(call.but(**fenced).run(device, method)) == bits


def with_every_operand(variant, shape, dtype, axis):
    """Of the prediction's dtype, since those are the ones that kernels read where they lie."""
    call = weighted(variant, shape, dtype, axis)
    if variant.is_loss:
        call = call.but(reduction="none", grad_output=signed(variant.loss_shape(shape, axis)))
    floats = {key: array for key, array in arrays_of(call).items() if array.dtype.kind == "f"}
    return call.but(**{key: array.astype(dtype) for key, array in floats.items()})


@each_variant(VARIANTS)
@each_dtype([np.float16, np.float32, np.float64])
def test_every_tail(cpu, variant, dtype):
    for shape, axis in TAILS:
        assert_stays_inside(cpu, variant.make(shape, dtype, axis))


@each_variant(LOSSES)
@each_dtype(PRECISIONS)
def test_weights_upstream_gradients_and_unreduced_values(cpu, variant, dtype):
    for tail in range(1, LANES + 1):
        for shape in [(LANES + tail, 3), (1, 2 * LANES + tail)]:
            call = with_every_operand(variant, shape, dtype, 1)
            assert_stays_inside(cpu, call, ["__call__", *fused_methods(call)])


@each_variant([VARIANT["bcel"], VARIANT["sce"], VARIANT["focal_labels"]])
@each_dtype([*FLOATS, *INTEGERS, np.bool_, np.longdouble])
def test_each_dtype_of_target_and_weight(cpu, variant, dtype):
    for samples in range(LANES, 2 * LANES + 1):
        call = variant.make((samples, 3), sample_weight=np.ones(samples, dtype))
        assert_stays_inside(cpu, call.but(target=(call.target > 0).astype(dtype)))


@each_variant(VARIANTS)
def test_the_last_chunk_tile_and_task(cpu, variant):
    with threads(3):
        for shape, axis in [((1, 2049), 1), ((2, 4096 + 15), 1), ((10_001, 5), 1), ((33, 257), 0)]:
            assert_stays_inside(cpu, variant.make(shape, np.float32, axis))


@pytest.mark.parametrize(("at_end", "offset"), [(True, 3), (False, -1)])
def test_the_fences_are_real(at_end, offset):
    script = f"""
        import ctypes, os, resource, warnings, numpy as np, pages
        warnings.simplefilter("ignore", DeprecationWarning)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        array = pages.Fenced().holding(np.zeros(3, np.uint8), {at_end})
        if os.fork() == 0:
            ctypes.string_at(array.ctypes.data + {offset}, 1)
            os._exit(0)
        print(os.wait()[1])
    """
    status = run_script(script, ASAN_OPTIONS="handle_segv=0:detect_leaks=0")
    assert os.WTERMSIG(status) == signal.SIGSEGV
