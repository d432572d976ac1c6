"""The arithmetic floor: a bare C kernel with cyloss's vector width, on data in the cache."""

from __future__ import annotations

import ctypes
import os

import numpy as np

import cyloss
from benchmarks.case import Case
from benchmarks.contenders import Call
from benchmarks.contenders.floor import compiled
from benchmarks.inputs import LOGIT_DEVIATION, Inputs

VECTORS = {"avx2": (32, "-march=x86-64-v3"), "avx512": (64, "-march=x86-64-v4")}
FEWEST_IN_A_ROW = 64  # fewer classes are computed by column, without the cost of transposing
STEP = 32  # the kernels' lines are multiples of this
COLUMN, ELEMENT_TILE, ROW_TILE = 96, 1024, 16_000  # in elements


class Tile(ctypes.Structure):
    _fields_ = [(name, ctypes.c_ssize_t) for name in ("x", "targets", "lines", "length")]


def _tile_for(case: Case) -> tuple[str, tuple[int, int], int | None] | None:
    """Return the kernel's name, the tile's shape and its class axis, if there is a kernel."""
    classes = case.shape[case.axis]
    if case.loss in ("binary_cross_entropy_with_logits", "sigmoid_focal_loss"):
        return case.loss, (1, ELEMENT_TILE), None
    if case.loss not in ("softmax_cross_entropy", "log_softmax") or case.targets == "soft":
        return None
    if classes >= FEWEST_IN_A_ROW:
        return case.loss, (max(1, ROW_TILE // classes), classes // STEP * STEP), 1
    return None if case.in_cache else (f"{case.loss}_by_column", (classes, COLUMN), 0)


def _aligned(values: np.ndarray, dtype: str) -> np.ndarray:
    room = np.empty(values.size + 64, dtype)
    array = room[-room.ctypes.data % 64 // room.itemsize :][: values.size].reshape(values.shape)
    array[...] = values
    return array


def prepare(case: Case, inputs: Inputs) -> Call | None:
    chosen = _tile_for(case)
    if chosen is None or cyloss._cpu._instruction_set not in VECTORS:
        return None
    (name, shape, axis), rng = chosen, np.random.default_rng(0)
    x = _aligned(rng.normal(0, LOGIT_DEVIATION, shape), case.dtype)
    classes, each = (2, shape) if axis is None else (shape[axis], (shape[1 - axis],))
    targets = _aligned(rng.integers(classes, size=each), case.dtype)
    outs = _aligned(np.zeros((len(os.sched_getaffinity(0)), *shape)), case.dtype)
    size, target = VECTORS[cyloss._cpu._instruction_set]
    real = "float" if case.dtype == "float32" else "double"
    library = compiled("arithmetic.c", f"-DREAL={real}", f"-DBYTES={size}", target, "-lm")
    library.repeat.restype = ctypes.c_double
    tile = Tile(x.ctypes.data, targets.ctypes.data, *shape)
    times = ctypes.c_ssize_t(max(1, round(case.size / x.size)))
    arguments = library[name], ctypes.byref(tile), outs.ctypes, times

    # A kernel that skipped work would make a false floor.
    loss, function = library.repeat(*arguments), getattr(cyloss, case.loss)
    if case.targets == "none":
        result = function(x)
    else:
        keywords = {} if axis is None else {"axis": axis}
        value, result = function.value_and_grad(x, targets, reduction="sum", **keywords)
        np.testing.assert_allclose(loss, value, rtol=1e-4)
    np.testing.assert_allclose(outs[0], result, rtol=1e-4, atol=1e-5)

    def call(alive: object = (x, targets)) -> tuple[None, None]:
        library.repeat(*arguments)
        return None, None

    return call
