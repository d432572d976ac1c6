"""Other libraries' streams. PyCUDA cannot use them, so this calls the driver."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

from cyloss.cuda._driver import call

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
_NO_TIMING, _RELAXED_CAPTURE = 2, 2
_END, _BUFFER, _BUFFER_SIZE = range(3)


class Stream(NamedTuple):
    handle: int
    is_capturing: bool  # a graph, which may run its work again at any time
    owner: object  # whose end would destroy the stream


class LendingStream(NamedTuple):
    """A `stream` argument whose owner also makes the call's results and its scratch memory."""

    cuda_stream: int
    empty: Callable[[tuple[int, ...], Any], Any]


def stream_of(handle: int, owner: object) -> Stream:
    """The context must be active."""
    handle, status = handle or LEGACY_STREAM, ctypes.c_int()
    call("cuStreamIsCapturing", ctypes.c_void_p(handle), ctypes.byref(status))
    return Stream(handle, status.value != 0, owner)


@contextlib.contextmanager
def apart_from_capture() -> Iterator[None]:
    """Otherwise, allocating or freeing memory spoils any graph that is being captured."""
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
    """What is next enqueued on one stream follows all that the other has now."""
    event = ctypes.c_void_p()
    call("cuEventCreate", ctypes.byref(event), _NO_TIMING)
    try:
        call("cuEventRecord", event, ctypes.c_void_p(producer))
        call("cuStreamWaitEvent", ctypes.c_void_p(consumer), event, 0)
    finally:
        call("cuEventDestroy_v2", event)
