"""The arrays that GPU calls return: PyCUDA's `GPUArray`, extended with DLPack export."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, Callable

import numpy as np
from pycuda.gpuarray import GPUArray

from cyloss._plan.dlpack import CUDA_DEVICE, move_to_cuda
from cyloss.cuda._driver import make_wait

# DLPack's `stream` for the default stream, and for a consumer that wants no synchronisation.
_LEGACY_STREAM, _NO_WAIT = 1, -1


def _keeping_class(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `GPUArray` that makes a view, which would be a plain `GPUArray`."""

    @functools.wraps(method)
    def wrapper(self: Result, *args: Any, **kwargs: Any) -> Any:
        view = method(self, *args, **kwargs)
        view.__class__ = Result
        return view

    return wrapper


class Result(GPUArray):
    """An array that other libraries import after its stream's work. Its allocator is a pool."""

    # The handle of the stream that writes it, and the caller's object, which may own that handle.
    _written_on: tuple[int | None, object] = None, None  # the default, as in PyCUDA's arithmetic

    @property
    def _whole(self) -> Result:
        """The array that owns the memory. It keeps `_written_on` for all its views."""
        return self if self.base is None else self.base._whole

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {**super().__cuda_array_interface__, "stream": self._whole._written_on[0]}

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA_DEVICE, self.allocator.context.index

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
        interface = self.__cuda_array_interface__
        producer, consumer = interface["stream"] or _LEGACY_STREAM, stream or _LEGACY_STREAM
        if consumer not in (producer, _NO_WAIT):
            with self.allocator.context:
                make_wait(consumer, producer)
        # Let NumPy build the capsule as if this were a host array, then correct its fields. NumPy
        # never reads the memory, and the capsule's deleter keeps this array alive.
        is_bfloat16 = interface["typestr"].endswith("V2")
        described = {key: interface[key] for key in ("shape", "strides", "version")}
        described["typestr"] = "<u2" if is_bfloat16 else interface["typestr"]
        address, _ = interface["data"]
        described["data"] = address or id(self), False  # NumPy rejects null, even with no elements
        capsule = np.asarray(SimpleNamespace(__array_interface__=described, of=self)).__dlpack__()
        move_to_cuda(capsule, address, self.__dlpack_device__()[1], is_bfloat16)
        return capsule


for _name in "__getitem__", "reshape", "squeeze", "transpose", "view":  # `ravel` and `T` use these
    setattr(Result, _name, _keeping_class(getattr(GPUArray, _name)))


@functools.lru_cache(256)
def prototype(pool: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Return a result without memory, to be copied. That is much quicker than the constructor."""
    result = Result(shape, dtype, pool, gpudata=0)
    result.gpudata = None  # as in an array with no elements
    return result
