"""Copies arrays between the host and the GPU. The context must be active."""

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
    """A contiguous array's memory, in a form that PyCUDA takes whatever the dtype."""
    return array.reshape(-1).view(np.uint8)


def _as_double(array: Any, name: str) -> Any:
    """GPUs have no long double. A value that only rounding would make valid stays invalid."""
    with np.errstate(over="ignore"):
        rounded = array.astype(np.float64)
    if name == "labels":
        rounded[rounded != array] = np.nan
    rounded[(array < 0) & (rounded == 0)] = np.nextafter(0, -1)
    rounded[(array > 1) & (rounded == 1)] = np.nextafter(1, 2)
    return rounded


def _room(view: View, like: Any, order: Sequence[int], pool: Pool) -> View:
    strides = dict(zip(order, dense_strides(like.shape, like.itemsize)))
    buffer = pool.buffer(max(like.nbytes, 1))
    held = _OnDevice(buffer, view, like.dtype, (strides[axis] for axis in range(view.ndim)))
    return view_of_input(view.name, held)


def room_for(view: View, order: Sequence[int], pool: Pool) -> View:
    """Dense device memory for a host output."""
    return _room(view, _in_order(view, order), order, pool)


def uploaded(view: View, order: Sequence[int], pool: Pool) -> View:
    """A dense copy, without the repeats of a broadcast."""
    stored = (slice(None if view.strides[axis] else 1) for axis in order)
    array = _in_order(view, order)[(..., *stored)]
    if view.code == Dtype.LONGDOUBLE:
        array = _as_double(array, view.name)
    copy = _room(view, array, order, pool)
    if array.size:
        pycuda.memcpy_htod(copy.address, _bytes_of(np.ascontiguousarray(array)))
    return copy


def fetch(room: View, view: View, order: Sequence[int]) -> None:
    """Fills a host output from what `room_for` gave."""
    array = _in_order(view, order)
    if array.size:
        landing = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        pycuda.memcpy_dtoh(_bytes_of(landing), room.address)
        if landing is not array:
            array[...] = landing


def downloaded(view: View) -> Any:
    """A host array of the view's values. bfloat16, which NumPy may not know, is widened."""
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
