"""The arrays that calls return on a GPU: PyCUDA's, with DLPack."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple

import numpy as np

from cyloss._plan.dlpack import BFLOAT, CUDA_DEVICE, Tensor, capsule_pointer
from cyloss.cuda._memory import Buffer, Pool
from cyloss.cuda._streams import LEGACY_STREAM, Stream, make_wait

_NO_WAIT = -1


class _Allocator(NamedTuple):
    pool: Pool
    stream: Stream | None

    def __call__(self, size: int) -> Buffer:
        return self.pool.buffer(size, self.stream)


class _Exports:
    allocator: _Allocator
    _written_on: Stream | None = None  # or else on the default stream, as PyCUDA's arithmetic is

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        interface = super().__cuda_array_interface__  # type: ignore[misc]
        return {**interface, "stream": self._written_on and self._written_on.handle}

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA_DEVICE, self.allocator.pool.context.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a result is exported only where it lies, without a copy")
        producer = self._written_on.handle if self._written_on else LEGACY_STREAM
        consumer = stream or LEGACY_STREAM
        if consumer not in (producer, _NO_WAIT):
            with self.allocator.pool.context:
                make_wait(consumer, producer)
        # NumPy makes the capsule, whose deleter then keeps this array alive. It reads nothing.
        interface = self.__cuda_array_interface__
        is_bfloat16 = interface["typestr"].endswith("V2")
        described = {key: interface[key] for key in ("shape", "strides", "version")}
        described["typestr"] = "<u2" if is_bfloat16 else interface["typestr"]
        address, _ = interface["data"]
        described["data"] = address or id(self), False  # NumPy wants one even for no elements
        capsule = np.asarray(SimpleNamespace(__array_interface__=described, of=self)).__dlpack__()
        tensor = Tensor.from_address(capsule_pointer(capsule, b"dltensor"))
        tensor.data = address
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if is_bfloat16:
            tensor.dtype_code = BFLOAT
        return capsule

    def transpose(self, axes: Any = None) -> Any:
        """A result that is not in C order is made this way."""
        view = super().transpose(axes)  # type: ignore[misc]
        view.__class__, view._written_on = type(self), self._written_on
        return view


@functools.cache
def _result_type() -> Any:
    from pycuda.gpuarray import GPUArray

    return type("Result", (_Exports, GPUArray), {})


def maker_of_results(pool: Pool, stream: Stream | None) -> Callable[[tuple[int, ...], Any], Any]:
    def empty(shape: tuple[int, ...], dtype: Any) -> Any:
        result = _result_type()(shape, dtype, _Allocator(pool, stream))
        if stream:
            result.allocator = _Allocator(pool, None)  # for its arithmetic, which uses no stream
        return result

    return empty


def note_stream(results: Any, stream: Stream) -> Any:
    """So that whoever imports one waits for it. An earlier result may be this call's `out`."""
    for result in results if isinstance(results, tuple) else [results]:
        if isinstance(result, _Exports):
            result._written_on = stream
    return results
