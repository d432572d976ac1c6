"""The arrays that GPU calls return: PyCUDA's `GPUArray`, extended with DLPack export."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, Callable

import numpy as np

from cyloss._plan.dlpack import CUDA_DEVICE, move_to_cuda
from cyloss.cuda._driver import make_wait

# DLPack's `stream` for the default stream, and for a consumer that wants no synchronisation.
_LEGACY_STREAM, _NO_WAIT = 1, -1


class Exports:
    """A mixin for `GPUArray` that lets other libraries import it after the right stream's work."""

    allocator: Any  # the device's pool
    base: Exports | None
    _written_on: Any = None  # a `Stream`, or None for the default one, which PyCUDA's arithmetic uses

    @property
    def _whole(self) -> Exports:
        """The array that owns the memory. It keeps `_written_on` for all its views."""
        return self if self.base is None else self.base._whole

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        interface = super().__cuda_array_interface__  # type: ignore[misc]
        stream = self._whole._written_on
        return {**interface, "stream": stream and stream.handle}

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


def _keeping_exports(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `GPUArray` that makes a view, which would be a plain `GPUArray`."""

    @functools.wraps(method)
    def wrapper(self: Exports, *args: Any, **kwargs: Any) -> Any:
        view = method(self, *args, **kwargs)
        view.__class__ = type(self)
        return view

    return wrapper


@functools.cache
def _result_type() -> Any:
    from pycuda.gpuarray import GPUArray

    names = "__getitem__", "reshape", "squeeze", "transpose", "view"  # `ravel` and `T` use these
    views = {name: _keeping_exports(getattr(GPUArray, name)) for name in names}
    return type("Result", (Exports, GPUArray), views)


@functools.lru_cache(256)
def prototype(pool: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Return a result without memory, to be copied. That is much quicker than the constructor."""
    result = _result_type()(shape, dtype, pool, gpudata=0)
    result.gpudata = None  # as in an array with no elements
    return result
