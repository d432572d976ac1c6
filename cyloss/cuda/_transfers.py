"""Copies arrays between the host and the GPU. The context must be current."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cyloss._plan.dlpack import widened
from cyloss._plan.view import View, view_of_input
from cyloss.cuda._arguments import Dtype
from cyloss.cuda._context import pycuda
from cyloss.cuda._memory import Buffer, Pool
from cyloss.cuda._operands import dense_strides


class _OnDevice:
    """Exposes a buffer through the CUDA array interface, so that a `View` can be made of it."""

    def __init__(self, buffer: Buffer, view: View, dtype: np.dtype[Any], strides: Any) -> None:
        self.buffer = buffer
        self.__cuda_array_interface__ = {
            "shape": view.shape,
            "strides": tuple(strides),
            "typestr": dtype.str,
            "data": (int(buffer), False),
        }


def _in_order(view: View, order: Sequence[int]) -> Any:
    return view.array.reshape(view.shape).transpose(order)


def _bytes_of(array: Any) -> Any:
    """View a contiguous array as bytes, which PyCUDA accepts whatever the dtype was."""
    return array.reshape(-1).view(np.uint8)


def _as_double(array: Any, name: str) -> Any:
    """Convert long doubles, which GPUs lack, without rounding an invalid value to a valid one."""
    with np.errstate(over="ignore"):
        rounded = array.astype(np.float64)
    if name == "labels":
        rounded[rounded != array] = np.nan
    rounded[(array < 0) & (rounded == 0)] = np.nextafter(0, -1)
    rounded[(array > 1) & (rounded == 1)] = np.nextafter(1, 2)
    return rounded


def _allocate_like(view: View, like: Any, order: Sequence[int], pool: Pool) -> View:
    strides = dict(zip(order, dense_strides(like.shape, like.itemsize)))
    buffer = pool.buffer(max(like.nbytes, 1))
    held = _OnDevice(buffer, view, like.dtype, (strides[axis] for axis in range(view.ndim)))
    return view_of_input(view.name, held)


def allocate_output(view: View, order: Sequence[int], pool: Pool) -> View:
    """Allocate dense device memory in which the kernels can write a host output."""
    return _allocate_like(view, _in_order(view, order), order, pool)


def uploaded(view: View, order: Sequence[int], pool: Pool) -> View:
    """Copy a host array to dense device memory. A broadcast axis is copied only once."""
    stored = (slice(None if view.strides[axis] else 1) for axis in order)
    array = _in_order(view, order)[(..., *stored)]
    if view.code == Dtype.LONGDOUBLE:
        array = _as_double(array, view.name)
    copy = _allocate_like(view, array, order, pool)
    if array.size:
        pycuda.memcpy_htod(copy.address, _bytes_of(np.ascontiguousarray(array)))
    return copy


def download_output(on_device: View, view: View, order: Sequence[int]) -> None:
    """Copy a result from the memory that `allocate_output` gave into the host output `view`."""
    array = _in_order(view, order)
    if array.size:
        contiguous = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        pycuda.memcpy_dtoh(_bytes_of(contiguous), on_device.address)
        if contiguous is not array:
            array[...] = contiguous


def downloaded(view: View) -> Any:
    """Return a view's values as a host array. bfloat16, which NumPy lacks, becomes float32."""
    if not view.on_device:
        return view.array.reshape(view.shape)
    is_bfloat16 = view.code == Dtype.BFLOAT16
    dtype = np.dtype(np.uint16) if is_bfloat16 else view.dtype
    array = np.empty(0, dtype)
    if math.prod(view.shape):
        reaches = [(length - 1) * stride for length, stride in zip(view.shape, view.strides)]
        before = -sum(reach for reach in reaches if reach < 0)
        memory = np.empty(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
        pycuda.memcpy_dtoh(memory, view.address - before)
        array = np.ndarray(view.shape, dtype, memory, before, view.strides)
    return (widened(array) if is_bfloat16 else array).reshape(view.shape)
