"""Copies arrays between the host and the GPU. The context must be current."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from cyloss._plan.dlpack import widened
from cyloss._plan.plan import OUTPUTS
from cyloss._plan.view import View, view_of_input
from cyloss.cuda._arguments import Dtype
from cyloss.cuda._driver import call, copy_to_host
from cyloss.cuda._launches import Arrays
from cyloss.cuda._operands import dense_strides


def _in_order(view: View, order: Sequence[int]) -> Any:
    return view.array.reshape(view.shape).transpose(order)


def _as_double(array: Any, name: str) -> Any:
    """Convert long doubles, which GPUs lack, without rounding an invalid value to a valid one."""
    with np.errstate(over="ignore"):
        rounded = array.astype(np.float64)
    if name == "labels":
        rounded[rounded != array] = np.nan
    rounded[(array < 0) & (rounded == 0)] = np.nextafter(0, -1)
    rounded[(array > 1) & (rounded == 1)] = np.nextafter(1, 2)
    return rounded


def _allocate_like(view: View, like: Any, order: Sequence[int], pool: Any) -> View:
    strides = dict(zip(order, dense_strides(like.shape, like.itemsize)))
    buffer = pool(max(like.nbytes, 1))
    interface = {"shape": view.shape, "typestr": like.dtype.str, "data": (buffer, False)}
    interface["strides"] = tuple(strides[axis] for axis in range(view.ndim))
    return view_of_input(view.name, SimpleNamespace(__cuda_array_interface__=interface))


def _uploaded(view: View, order: Sequence[int], pool: Any) -> View:
    """Copy a host array to dense device memory. A broadcast axis is copied only once."""
    stored = (slice(None if view.strides[axis] else 1) for axis in order)
    array = _in_order(view, order)[(..., *stored)]
    if view.code == Dtype.LONGDOUBLE:
        array = _as_double(array, view.name)
    copy = _allocate_like(view, array, order, pool)
    if array.size:
        source, size = np.ascontiguousarray(array), ctypes.c_size_t(array.nbytes)
        call("cuMemcpyHtoD_v2", ctypes.c_uint64(copy.address), source.ctypes, size)
    return copy


def on_device(arrays: Arrays, order: Sequence[int], pool: Any) -> Arrays:
    """Replace each host array by dense device memory, which holds the values of an input."""

    def moved(name: str, view: View | None) -> View | None:
        if view is None or view.on_device:
            return view
        if name in OUTPUTS:
            return _allocate_like(view, _in_order(view, order), order, pool)
        return _uploaded(view, order, pool)

    return Arrays._make(map(moved, Arrays._fields, arrays))


def download_outputs(moved: Arrays, given: Arrays, order: Sequence[int]) -> None:
    """Copy results from the memory that `on_device` gave them into the host's outputs."""
    for name in OUTPUTS:
        view = getattr(given, name)
        if view and not view.on_device and math.prod(view.shape):
            array = _in_order(view, order)
            contiguous = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
            copy_to_host(contiguous.ctypes, getattr(moved, name).address, contiguous.nbytes)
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
        copy_to_host(memory.ctypes, view.address - before, memory.nbytes)
        array = np.ndarray(view.shape, dtype, memory, before, view.strides)
    return (widened(array) if is_bfloat16 else array).reshape(view.shape)
