"""Loads compiled kernels and launches them. Everything here needs the context to be current."""

from __future__ import annotations

import ctypes

from cyloss.cuda import _compiler, _streams
from cyloss.cuda._context import pycuda
from cyloss.cuda._driver import call
from cyloss.cuda._tiling import THREADS

_MAX_DYNAMIC_SHARED_SIZE = 8  # as cuda.h numbers this attribute


class Module:
    """Kernels of one .cu file, compiled for one dtype and loaded."""

    def __init__(self, build: _compiler.Build) -> None:
        self.loaded, cubin = _compiler.load_module(build)
        # A second copy serves launches on a stream, since PyCUDA hides its copy's handle. It is
        # loaded now, because the first such launch may be in a graph's capture, which forbids that.
        self.handle = ctypes.c_void_p()
        call("cuModuleLoadData", ctypes.byref(self.handle), cubin)


class Kernel:
    """A kernel that takes one struct. PyCUDA launches it, or the driver if a stream is given."""

    def __init__(self, module: Module, name: str, argument_bytes: int, shared_limit: int) -> None:
        function = module.loaded.get_function(name)
        function.set_attribute(
            pycuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_limit
        )
        self._prepared, self._handle = function.prepare(f"{argument_bytes}s"), ctypes.c_void_p()
        call("cuModuleGetFunction", ctypes.byref(self._handle), module.handle, name.encode())
        call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED_SIZE, shared_limit)

    def launch(self, argument: bytes, blocks: int, shared: int, stream: int | None) -> None:
        if stream is None:
            self._prepared.prepared_call((blocks, 1), (THREADS, 1, 1), argument, shared_size=shared)
        else:
            _streams.launch(self._handle, argument, blocks, THREADS, shared, stream)
