"""Finds the GPU for a call, and keeps each GPU's context, kernels, programs and memory pool."""

from __future__ import annotations

import ctypes
import threading
from typing import TYPE_CHECKING, Any

from cyloss.cuda import _driver
from cyloss.cuda._compiler import Build
from cyloss.cuda._context import Context, pycuda
from cyloss.cuda._kernel_index import part_holding
from cyloss.cuda._memory import Pool
from cyloss.cuda._modules import Kernel, Module
from cyloss.cuda._tiling import Limits

if TYPE_CHECKING:
    from cyloss._plan.view import View

_STATIC_SHARED_BYTES = 10240  # the most that `reduction_scratch` in reduce.cuh takes

_devices: dict[tuple[int, Any], Device] = {}  # by index and context; None is the primary
_lock = threading.Lock()


class Device:
    """Everything that cyloss keeps for one context on one GPU."""

    def __init__(self, index: int, context: Any = None) -> None:
        gpu, attribute = pycuda.Device(index), pycuda.device_attribute
        self.index, self.context = index, Context(index, context)
        self.limits = Limits(
            multiprocessors=gpu.get_attribute(attribute.MULTIPROCESSOR_COUNT),
            shared_bytes=gpu.get_attribute(attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            - _STATIC_SHARED_BYTES,
        )
        self.pool = Pool(self.context, gpu.total_memory())
        self.programs: dict[object, Any] = {}
        self.architecture = "sm_{}{}".format(*gpu.compute_capability())
        self._modules: dict[Build, Module] = {}
        self._kernels: dict[tuple[str, int], Kernel] = {}
        self._lock = threading.Lock()
        # Leak a reference. Otherwise PyCUDA would free this device's resources at exit, with no
        # context current, and abort or warn.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def kernel(
        self, source: str, name: str, dtype_code: int, argument_bytes: int, may_load: bool
    ) -> Kernel:
        """Return a kernel of the file `source`, compiling and loading it on first use."""
        build = Build(source, part_holding(source, name), dtype_code, self.architecture)
        with self._lock:
            if build not in self._modules:
                if not may_load:
                    raise RuntimeError(
                        "this call needs a kernel that is not loaded yet, and CUDA loads none "
                        "while a graph is being captured; make the same call once before that"
                    )
                self._modules[build] = Module(build)
            if (name, dtype_code) not in self._kernels:
                self._kernels[name, dtype_code] = Kernel(
                    self._modules[build], name, argument_bytes, self.limits.shared_bytes
                )
            return self._kernels[name, dtype_code]


def empty_pools() -> None:
    for device in list(_devices.values()):
        device.pool.empty()


def _device(index: int, context: Any = None) -> Device:
    with _lock:
        if (index, context) not in _devices:
            if index >= pycuda.Device.count():
                raise RuntimeError(
                    f"there is no device cuda:{index}; this machine has {pycuda.Device.count()}"
                )
            _devices[index, context] = Device(index, context)
        return _devices[index, context]


def _device_holding(view: View) -> Device:
    index, handle = _driver.locate(view.name, view.address)
    primary = _devices.get((index, None)) or _device(index)
    if handle in (None, primary.context.handle):
        return primary
    # The array belongs to a context of the caller's, such as pycuda.autoinit makes.
    current = pycuda.Context.get_current()
    if current is None or current.handle != handle:
        raise RuntimeError(
            f"{view.name} belongs to a CUDA context that is not this thread's current PyCUDA "
            "context; push that context, or use pycuda.autoprimaryctx"
        )
    return _device(index, current)


def device_for(views: list[View], index: int | None) -> Device:
    """Return the GPU that holds the arrays in `views`, or else GPU `index`, or the current one."""
    _driver.pycuda_driver()  # raises in a forked child
    held = [
        (view, _device_holding(view)) for view in views if view.on_device and 0 not in view.shape
    ]
    if not held:
        return _device(_driver.current_device() if index is None else index)
    first, device = held[0]
    if index not in (None, device.index):
        raise ValueError(f"device is 'cuda:{index}', but {first.name} is on cuda:{device.index}")
    for view, other in held:
        if other is not device:
            raise ValueError(
                f"{view.name} is on cuda:{other.index} and {first.name} on cuda:{device.index}; "
                "expected both on one GPU, in one context"
            )
    return device
