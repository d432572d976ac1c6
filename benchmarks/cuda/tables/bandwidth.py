"""Value and gradient of large inputs, in GB/s, beside a device-to-device copy and PyTorch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pycuda import driver
from pycuda.gpuarray import GPUArray

from benchmarks.contenders import Call
from benchmarks.cuda import arrays, targets, with_cyloss
from benchmarks.cuda.cases import SOFTMAX_CROSS_ENTROPY, TILE_ELEMENTS, TiledCase, itemsize
from benchmarks.cuda.table import (
    ALLOCATING,
    COMPILED,
    COPY,
    CYLOSS,
    EAGER,
    Figures,
    Rig,
    Table,
    Trial,
    quotient,
)

INPUT_BYTES = 2**30
FEW_WIDTHS = 10, 1000, 50257, 262144
ALL_WIDTHS = 10, 100, 1000, 4096, 16384, 32768, 50257, 131072, 262144


def _filled(name: str, loss: str, tile: tuple[int, ...], **fields: Any) -> TiledCase:
    case = TiledCase(f"{loss}, {name}", loss, tile, **fields)
    return replace(case, repeats=math.ceil(INPUT_BYTES / (case.size * itemsize(case))))


def _over(widths: tuple[int, ...], loss: str, detail: str, **fields: Any) -> Iterator[TiledCase]:
    for width in widths:
        tile = math.ceil(TILE_ELEMENTS / width), width
        yield _filled(f"{detail}, width {width}", loss, tile, **fields)


CASES = [
    *_over(ALL_WIDTHS, SOFTMAX_CROSS_ENTROPY, "labels"),
    *_over(FEW_WIDTHS, SOFTMAX_CROSS_ENTROPY, "float16", dtype="float16"),
    *_over((10, 1000, 50257, 131072, 262144), SOFTMAX_CROSS_ENTROPY, "bfloat16", dtype="bfloat16"),
    *_over((1000, 50257), SOFTMAX_CROSS_ENTROPY, "soft", targets="soft"),
    *_over((262144,), SOFTMAX_CROSS_ENTROPY, "softcap 30", options={"softcap": 30.0}),
    *_over(
        (262144,),
        SOFTMAX_CROSS_ENTROPY,
        "bfloat16, softcap 30",
        dtype="bfloat16",
        options={"softcap": 30.0},
    ),
    _filled("NCHW, 21 classes", SOFTMAX_CROSS_ENTROPY, (2, 21, 256, 256), options={"axis": 1}),
    *_over((10, 50257), "softmax_focal_loss", "labels"),
    *_over((10, 50257), "softmax_kl_divergence", "soft", targets="soft"),
    *_over((50257,), "distillation_loss", "forward KL", targets="teacher"),
    *_over((50257,), "distillation_loss", "beta 0.5", targets="teacher", options={"beta": 0.5}),
    *_over(FEW_WIDTHS, "log_softmax", "forward", targets="none"),
    *_over((50257,), "log_softmax", "forward, bfloat16", targets="none", dtype="bfloat16"),
    *_over(FEW_WIDTHS, "cross_entropy", "soft", targets="soft"),
    *_over(FEW_WIDTHS, "nll_loss", "labels"),
    *_over(FEW_WIDTHS, "sigmoid_focal_loss", "labels", options={"background": 0}),
    *_over((10, 262144), "binary_cross_entropy", "binary", targets="binary"),
    *_over((10, 262144), "binary_cross_entropy_with_logits", "binary", targets="binary"),
]


def _trial(case: TiledCase, column: str, rig: Rig) -> Trial:
    def gigabytes_per_second(call: Call) -> float:
        return _bytes_moved(case, column) / rig.stopwatch.seconds_per_call(call) / 1e9

    expected = arrays.tiles(case)[:1] if column == COPY else with_cyloss.expected(case)
    return Trial(_prepare(case, column, rig), expected, gigabytes_per_second)


def _prepare(case: TiledCase, column: str, rig: Rig) -> Call:
    if column == COPY:
        return _prepare_copy(arrays.on_gpu(case)[0], rig.stopwatch.stream)
    if column in (CYLOSS, ALLOCATING):
        return with_cyloss.prepare_on_stream(case, rig, has_out=column == CYLOSS)
    from benchmarks.cuda import with_torch

    return (with_torch.prepare_eager if column == EAGER else with_torch.prepare_compiled)(case, rig)


def _prepare_copy(source: GPUArray, stream: driver.Stream) -> Call:
    out = GPUArray(source.shape, source.dtype)

    def copy() -> tuple[GPUArray]:
        driver.memcpy_dtod_async(out.ptr, source.ptr, out.nbytes, stream)
        return (out,)

    return copy


def _bytes_moved(case: TiledCase, column: str) -> int:
    prediction = case.size * itemsize(case)
    if column == COPY:
        return 2 * prediction * case.repeats
    others = sum(tile.nbytes for tile in arrays.tiles(case)[1:])
    # With labels, nll_loss reads next to nothing of its prediction.
    return ((1 if case.loss == "nll_loss" else 2) * prediction + others) * case.repeats


def _missed(case: TiledCase, rates: Figures) -> str:
    on_chip_bytes = driver.Context.get_device().max_shared_memory_per_block_optin
    missed = targets.missed(case, rates, on_chip_bytes) if CYLOSS in rates else []
    return f"**{'; '.join(missed)}**" if missed else ""


TABLE = Table(
    CASES,
    [[CYLOSS, ALLOCATING, COPY], [EAGER], [COMPILED]],
    _trial,
    {"of copy": quotient(CYLOSS, COPY, "{:.0%}".format), "missed target": _missed},
    "Rates are in GB/s, counting each input and the gradient once, for a prediction of 1 GB. "
    "The targets are set for an H100.",
)
