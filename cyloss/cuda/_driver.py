"""Initialises PyCUDA, and calls NVIDIA's driver through ctypes where speed does not matter."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

# These values are those of cuda.h.
_NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 3, 34, 100
_OUT_OF_MEMORY, _NO_TIMING, _RELAXED_CAPTURE = 2, 2, 2
_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DRIVER = f"NVIDIA's driver ({_LIBRARY}) {{}}; install it, and check that nvidia-smi works"
_FORKED = (
    "CUDA cannot be used in a process forked after it started; "
    "use multiprocessing's 'spawn' or 'forkserver' start method"
)
forks: list[None] = []  # not empty in a child that was forked after CUDA started


@functools.cache
def _start() -> tuple[Any, ctypes.CDLL]:
    """Initialise CUDA. Return `pycuda.driver` and the driver's library."""
    if importlib.util.find_spec("pycuda") is None:
        raise RuntimeError(
            "PyCUDA is not installed; cyloss's docs/gpu.md has a conda and a pip install for it"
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
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: forks.append(None))
    return pycuda.driver, library


def pycuda_driver() -> Any:
    """Return the initialised module `pycuda.driver`, or raise a RuntimeError that says why not."""
    if forks:
        raise RuntimeError(_FORKED)
    return _start()[0]


def address_of(function: str) -> int | None:
    return ctypes.cast(getattr(_start()[1], function), ctypes.c_void_p).value


def error_of(function: str, status: int) -> RuntimeError:
    text = ctypes.c_char_p()
    _start()[1].cuGetErrorString(status, ctypes.byref(text))
    return RuntimeError(f"CUDA failed in {function}: {(text.value or b'').decode()} ({status})")


def call(function: str, *arguments: object, allowed: int = 0) -> None:
    """Call a function of the driver by name. Raise unless it succeeds, or fails as `allowed`."""
    status = getattr(_start()[1], function)(*arguments)
    if status not in (0, allowed):
        raise error_of(function, status)


@contextlib.contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """Allow allocating and freeing, which would otherwise invalidate a graph's capture."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


@_relaxed_capture_mode()
def allocate(size: int) -> int:
    """Return the address of new memory in the current context, or 0 if there is no room."""
    address = ctypes.c_uint64()
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size), allowed=_OUT_OF_MEMORY)
    return address.value


@_relaxed_capture_mode()
def free(address: int) -> None:
    """Free memory. This waits for any work that still uses it."""
    call("cuMemFree_v2", ctypes.c_uint64(address))


def copy_to_host(target: object, address: int, size: int) -> None:
    """Copy device memory to a ctypes pointer, once the default stream's work has finished."""
    call("cuMemcpyDtoH_v2", target, ctypes.c_uint64(address), ctypes.c_size_t(size))


def make_wait(consumer: int, producer: int) -> None:
    """Make later work on the stream `consumer` wait for all that `producer` has queued so far."""
    event = ctypes.c_void_p()
    call("cuEventCreate", ctypes.byref(event), _NO_TIMING)
    try:
        call("cuEventRecord", event, ctypes.c_void_p(producer))
        call("cuStreamWaitEvent", ctypes.c_void_p(consumer), event, 0)
    finally:
        call("cuEventDestroy_v2", event)
