"""Operations on other libraries' CUDA streams, through the driver since PyCUDA cannot use them."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

from cyloss.cuda._driver import call

# These values are those of cuda.h.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
_NO_TIMING, _RELAXED_CAPTURE = 2, 2
_END, _BUFFER, _BUFFER_SIZE = range(3)


class Stream(NamedTuple):
    handle: int
    is_capturing: bool  # whether a CUDA graph, which can be replayed at any time, is recording it
    owner: object  # the caller's stream object, kept alive because it may own the handle


class LendingStream(NamedTuple):
    """A `stream` argument that also allocates the call's results and scratch, through `empty`."""

    cuda_stream: int
    empty: Callable[[tuple[int, ...], Any], Any]


def stream_of(handle: int, owner: object) -> Stream:
    """Describe the stream with this handle. The context must be current."""
    handle, status = handle or LEGACY_STREAM, ctypes.c_int()
    call("cuStreamIsCapturing", ctypes.c_void_p(handle), ctypes.byref(status))
    return Stream(handle, status.value != 0, owner)


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Allow allocating and freeing, which would otherwise invalidate a graph's capture."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def launch(
    function: ctypes.c_void_p, argument: bytes, blocks: int, threads: int, shared: int, stream: int
) -> None:
    size = ctypes.c_size_t(len(argument))
    buffer = ctypes.cast(ctypes.c_char_p(argument), ctypes.c_void_p)
    extra = (ctypes.c_void_p * 5)(_BUFFER, buffer, _BUFFER_SIZE, ctypes.addressof(size), _END)
    handle = ctypes.c_void_p(stream)
    call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared, handle, None, extra)


def make_wait(consumer: int, producer: int) -> None:
    """Make later work on the stream `consumer` wait for all that `producer` has queued so far."""
    event = ctypes.c_void_p()
    call("cuEventCreate", ctypes.byref(event), _NO_TIMING)
    try:
        call("cuEventRecord", event, ctypes.c_void_p(producer))
        call("cuStreamWaitEvent", ctypes.c_void_p(consumer), event, 0)
    finally:
        call("cuEventDestroy_v2", event)
