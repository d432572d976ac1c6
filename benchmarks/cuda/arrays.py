"""The arrays of a case, on their way to the GPU and back."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from pycuda import driver
from pycuda.gpuarray import GPUArray

from benchmarks.cuda.cases import TiledCase
from benchmarks.inputs import generate

# cyloss reads two raw bytes on a GPU as bfloat16, so ml_dtypes is not needed.
RAW_BFLOAT16 = np.dtype("V2")


@lru_cache(maxsize=1)  # for the cells of one row
def tiles(case: TiledCase) -> tuple[np.ndarray, ...]:
    """Return the tile of each input. Values of bfloat16 are held in float32."""
    if case.dtype != "bfloat16":
        return generate(case).arrays
    prediction, *others = generate(replace(case, dtype="float32")).arrays
    return _widened(_narrowed(prediction)), *others


def on_gpu(case: TiledCase) -> list[GPUArray]:
    prediction, *others = tiles(case)
    if case.dtype == "bfloat16":
        prediction = _narrowed(prediction)
    return [_repeated(tile, case.repeats) for tile in (prediction, *others)]


def on_host(result: Any) -> np.ndarray:
    """Return a number, an array or a tensor from any device as a float64 array."""
    if isinstance(result, GPUArray):
        result = result.get()
        result = _widened(result) if result.dtype.kind == "V" else result
    elif hasattr(result, "detach"):
        result = result.detach().cpu().double().numpy()
    return np.asarray(result, np.float64)


def _narrowed(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype(np.uint16).view(RAW_BFLOAT16)


def _widened(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _repeated(tile: np.ndarray, times: int) -> GPUArray:
    array = GPUArray((times * len(tile), *tile.shape[1:]), tile.dtype)
    driver.memcpy_htod(array.ptr, tile)
    for index in range(1, times):
        driver.memcpy_dtod(array.ptr + index * tile.nbytes, array.ptr, tile.nbytes)
    driver.Context.synchronize()
    return array
