"""Initialises PyCUDA, and calls NVIDIA's driver through ctypes for what PyCUDA does not offer."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import sys
from typing import Any

_NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 3, 34, 100
_POINTER_CONTEXT, _POINTER_DEVICE_ORDINAL = 1, 9
_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DRIVER = f"NVIDIA's driver ({_LIBRARY}) {{}}; install it, and check that nvidia-smi works"
_FORKED = (
    "CUDA cannot be used in a process forked after it started; "
    "use multiprocessing's 'spawn' or 'forkserver' start method"
)


@functools.cache
def _start() -> tuple[Any, ctypes.CDLL, int]:
    """Initialise CUDA. Return `pycuda.driver`, the driver's library and this process's ID."""
    if importlib.util.find_spec("pycuda") is None:
        raise RuntimeError(
            "PyCUDA is not installed; install cyloss's cuda extra, or run: pip install pycuda"
        )
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise RuntimeError(_NO_DRIVER.format(f"could not be loaded: {error}")) from None
    # PyCUDA's own initialisation crashes on the toolkit's stub library, so this comes first.
    status = library.cuInit(0)
    if status == _NO_DEVICE:
        raise RuntimeError("no CUDA device was found; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if status == _NOT_INITIALIZED:
        raise RuntimeError(_FORKED)
    if status:
        fault = "is only a stub" if status == _STUB_LIBRARY else f"failed with error {status}"
        raise RuntimeError(_NO_DRIVER.format(fault))
    try:
        import pycuda.driver
    except ImportError as error:
        raise RuntimeError(f"PyCUDA could not be imported ({error}); reinstall it") from error
    pycuda.driver.init()
    return pycuda.driver, library, os.getpid()


def pycuda_driver() -> Any:
    """Return the initialised module `pycuda.driver`, or raise a RuntimeError that says why not."""
    module, _, process = _start()
    if process != os.getpid():
        raise RuntimeError(_FORKED)
    return module


def call(function: str, *arguments: object) -> None:
    """Call a function of the driver API by name, and raise a RuntimeError if it fails."""
    library = _start()[1]
    status = getattr(library, function)(*arguments)
    if status:
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA failed in {function}: {(text.value or b'').decode()} ({status})")


def current_device() -> int:
    """Return the GPU of this thread's current context, whichever library set it, or else 0."""
    index = ctypes.c_int()
    return 0 if _start()[1].cuCtxGetDevice(ctypes.byref(index)) else index.value


def locate(name: str, address: int) -> tuple[int, int | None]:
    """Return an address's GPU and context handle. Memory from a CUDA pool has no context."""
    query, pointer = _start()[1].cuPointerGetAttribute, ctypes.c_uint64(address)
    index, context = ctypes.c_int(), ctypes.c_void_p()
    if query(ctypes.byref(index), _POINTER_DEVICE_ORDINAL, pointer) or index.value < 0:
        raise ValueError(f"{name} has a __cuda_array_interface__, but its memory is on no GPU")
    query(ctypes.byref(context), _POINTER_CONTEXT, pointer)
    return index.value, context.value
