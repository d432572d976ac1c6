"""What cyloss keeps for each GPU: its context, kernels, programs and memory pool."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from cyloss.cuda import _compiler
from cyloss.cuda._context import Context, pycuda
from cyloss.cuda._driver import call
from cyloss.cuda._kernel_index import part_holding
from cyloss.cuda._memory import Pool
from cyloss.cuda._tiling import Limits

_STATIC_SHARED_BYTES = 10240  # the most that `reduction_scratch` in reduce.cuh takes
_MAX_DYNAMIC_SHARED_SIZE = 8  # as cuda.h numbers this attribute

_devices: dict[tuple[int, Any], Device] = {}  # by index and context; None is the primary


class Device:
    """One context on one GPU."""

    def __init__(self, index: int, context: Any = None) -> None:
        gpu, attribute = pycuda.Device(index), pycuda.device_attribute
        self.index, self.context = index, Context(index, context)
        self.limits = Limits(
            multiprocessors=gpu.get_attribute(attribute.MULTIPROCESSOR_COUNT),
            shared_bytes=gpu.get_attribute(attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            - _STATIC_SHARED_BYTES,
        )
        self.pool = Pool(self.context, gpu.total_memory())
        self.programs: dict[bytes, Any] = {}
        self.architecture = "sm_{}{}".format(*gpu.compute_capability())
        self._modules: dict[_compiler.Build, ctypes.c_void_p] = {}
        self._lock = threading.Lock()
        # Leak a reference. Otherwise PyCUDA would release the context at exit, and abort or warn.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def kernel(self, source: str, name: str, dtype_code: int, may_load: bool) -> int:
        """Return the handle of a kernel of the file `source`, compiled and loaded on first use."""
        build = _compiler.Build(source, part_holding(source, name), dtype_code, self.architecture)
        module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
        with self._lock:
            if build not in self._modules:
                if not may_load:
                    raise RuntimeError(
                        "this call needs a kernel that is not loaded yet, and CUDA loads none "
                        "while a graph is being captured; make the same call once before that"
                    )
                cubin = _compiler.cubin_of(build, self.context)
                call("cuModuleLoadData", ctypes.byref(module), cubin)
                self._modules[build] = module
        call("cuModuleGetFunction", ctypes.byref(kernel), self._modules[build], name.encode())
        call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_SIZE, self.limits.shared_bytes)
        return kernel.value or 0


def _device(index: int, context: Any = None) -> Device:
    if index >= (count := pycuda.Device.count()):
        raise RuntimeError(f"there is no device cuda:{index}; this machine has {count}")
    return _devices.setdefault((index, context), Device(index, context))  # threads may race


def device_of(index: int, handle: int = 0, name: str = "") -> Device:
    """Return GPU `index`, in its primary context or in the one that holds the array `name`."""
    primary = _devices.get((index, None)) or _device(index)
    if not handle or handle == primary.context.handle:
        return primary
    # The array belongs to a context of the caller's, such as pycuda.autoinit makes.
    current = pycuda.Context.get_current()
    if current is None or current.handle != handle:
        raise RuntimeError(
            f"{name} belongs to a CUDA context that is not this thread's current PyCUDA "
            "context; push that context, or use pycuda.autoprimaryctx"
        )
    return _devices.get((index, current)) or _device(index, current)


def empty_pools() -> None:
    for device in list(_devices.values()):
        device.pool.empty()
