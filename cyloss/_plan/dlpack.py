"""Reads host arrays that other libraries export through DLPack. NumPy's reader lacks bfloat16."""

from __future__ import annotations

import ctypes
import functools
from types import SimpleNamespace
from typing import Any

import numpy as np

CPU_DEVICE, CUDA_DEVICE, PINNED_DEVICE, BFLOAT = 1, 2, 3, 4  # as dlpack.h numbers them
_KINDS = {0: "i", 1: "u", 2: "f", BFLOAT: "u", 5: "c", 6: "b"}
_READ_ONLY = 1
# Stands for bfloat16 where ml_dtypes is not installed.
RAW_BFLOAT16 = np.dtype([("bfloat16", "u2")])

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):  # DLTensor in dlpack.h
    _fields_ = [
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _Versioned(ctypes.Structure):  # DLManagedTensorVersioned
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    ]


@functools.cache
def _bfloat16() -> np.dtype[Any]:
    try:
        from ml_dtypes import bfloat16
    except ImportError:
        return RAW_BFLOAT16
    return np.dtype(bfloat16)


def widened(bfloat16s: np.ndarray) -> np.ndarray:
    """Converts an array of bfloat16 to float32, without needing ml_dtypes."""
    return np.asarray(bfloat16s.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def _from_dlpack(source: Any) -> np.ndarray:
    """Wraps the source's memory in an array. The array holds the capsule that owns the memory."""
    try:
        capsule = source.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:  # an older exporter lacks those keywords
        capsule = source.__dlpack__()
    name = capsule_name(capsule)
    if name == b"dltensor":
        tensor, is_read_only = Tensor.from_address(capsule_pointer(capsule, name)), False
    else:
        versioned = _Versioned.from_address(capsule_pointer(capsule, b"dltensor_versioned"))
        tensor, is_read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    if tensor.device_type not in (CPU_DEVICE, PINNED_DEVICE):
        raise TypeError(f"it is on a DLPack device of type {tensor.device_type}, not on the CPU")
    if tensor.dtype_code not in _KINDS or tensor.lanes != 1 or tensor.bits % 8:
        raise TypeError(f"its DLPack dtype has code {tensor.dtype_code} and {tensor.bits} bits")
    size, axes = tensor.bits // 8, range(tensor.ndim)
    interface = {
        "version": 3,
        "typestr": np.dtype(f"{_KINDS[tensor.dtype_code]}{size}").str,
        # NumPy wants an address even for no elements.
        "data": (tensor.data + tensor.byte_offset or id(capsule), is_read_only),
        "shape": tuple(tensor.shape[axis] for axis in axes),
        "strides": tuple(size * tensor.strides[axis] for axis in axes) if tensor.strides else None,
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule))
    return array.view(_bfloat16()) if tensor.dtype_code == BFLOAT else array


def input_array(source: Any) -> np.ndarray:
    """Converts an input to NumPy, preferring its `__array__`, which can say more than DLPack."""
    dtype = getattr(source, "dtype", None)
    is_foreign_bfloat16 = not isinstance(dtype, np.dtype) and str(dtype).endswith("bfloat16")
    if is_foreign_bfloat16 or not hasattr(source, "__array__"):
        return _from_dlpack(source)
    return np.asanyarray(source)


def output_array(source: Any) -> np.ndarray:
    """Wraps an `out` argument in a NumPy array, which is read-only if the source is immutable.

    An immutable array may export itself as writeable, and say otherwise only through `__array__`.
    """
    array = _from_dlpack(source)
    if not input_array(source).flags.writeable:
        array.flags.writeable = False
    return array
