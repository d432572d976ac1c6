"""Loads compiled kernels and launches them. Everything here needs the context to be current."""

from __future__ import annotations

import ctypes
import functools

from cyloss.cuda import _compiler, _streams
from cyloss.cuda._context import pycuda
from cyloss.cuda._driver import call
from cyloss.cuda._tiling import THREADS

_MAX_DYNAMIC_SHARED_SIZE = 8  # as cuda.h numbers this attribute


class Module:
    """One .cu file, compiled for one dtype and loaded."""

    def __init__(self, source: str, dtype_code: int, architecture: str) -> None:
        self.loaded, self._cubin = _compiler.load_module(source, dtype_code, architecture)

    @functools.cached_property
    def handle(self) -> ctypes.c_void_p:
        """Load a second copy for launches on a stream, since PyCUDA hides its copy's handle."""
        handle = ctypes.c_void_p()
        call("cuModuleLoadData", ctypes.byref(handle), self._cubin())
        return handle


class Kernel:
    """A kernel that takes one struct. PyCUDA launches it, or the driver if a stream is given."""

    def __init__(self, module: Module, name: str, argument_bytes: int, shared_limit: int) -> None:
        self._module, self._name, self._shared_limit = module, name, shared_limit
        function = module.loaded.get_function(name)
        function.set_attribute(
            pycuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_limit
        )
        self._prepared = function.prepare(f"{argument_bytes}s")

    @functools.cached_property
    def _handle(self) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        call("cuModuleGetFunction", ctypes.byref(handle), self._module.handle, self._name.encode())
        call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED_SIZE, self._shared_limit)
        return handle

    def launch(self, argument: bytes, blocks: int, shared: int, stream: int | None) -> None:
        if stream is None:
            self._prepared.prepared_call((blocks, 1), (THREADS, 1, 1), argument, shared_size=shared)
        else:
            _streams.launch(self._handle, argument, blocks, THREADS, shared, stream)
