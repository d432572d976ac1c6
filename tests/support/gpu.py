"""The GPU as a device of the shared tests, and the transfers that tests make around cyloss."""

import ctypes
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
from pycuda import driver
from pycuda.gpuarray import GPUArray

from cyloss.cuda._driver import call as call_driver

VECTOR_BYTES = 16
NON_BLOCKING = 1  # The flag of a stream that the default stream does not wait for.
DLPACK_CPU, DLPACK_CUDA = 1, 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(capsule):
    """The type and the index of a DLPack capsule's device, which can be assigned to."""
    return (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)


def hardware(index):
    driver.init()
    return driver.Device(index)


@cache
def primary_context(index):
    return hardware(index).retain_primary_context()


@contextmanager
def current(index=0):
    """Only around a test's own driver calls, so that cyloss has to find the context itself."""
    primary_context(index).push()
    try:
        yield
    finally:
        driver.Context.pop()


def begin_capture(stream):
    with current():
        call_driver("cuStreamBeginCapture_v2", ctypes.c_void_p(stream.handle), 0)


def end_capture(stream):
    """Returns a function that replays the graph on a given stream."""
    graph, runnable = ctypes.c_void_p(), ctypes.c_void_p()
    with current():
        call_driver("cuStreamEndCapture", ctypes.c_void_p(stream.handle), ctypes.byref(graph))
        call_driver("cuGraphInstantiateWithFlags", ctypes.byref(runnable), graph, ctypes.c_uint64())

    def replay(on):
        with current():
            call_driver("cuGraphLaunch", runnable, ctypes.c_void_p(on.handle))

    return replay


class Memory:
    """An allocation of exactly `size` bytes, which any thread may drop."""

    def __init__(self, size, index=0):
        self.index, self.allocation = index, None
        with current(index):
            self.allocation = driver.mem_alloc(size)
        self.address = int(self.allocation)

    def __del__(self):
        if self.allocation is not None:
            with current(self.index):
                self.allocation.free()


class DeviceArray:
    """The least that cyloss takes for an array on a GPU."""

    def __init__(self, like, address, memory):
        self.dtype, self.memory = like.dtype, memory
        self.__cuda_array_interface__ = {
            "shape": like.shape,
            "strides": like.strides,
            "typestr": like.dtype.str,
            "data": (address, not like.flags.writeable),
            "version": 3,
        }


def span(address, shape, strides, itemsize):
    """The address of an array's first byte, and of the one after its last."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
    start = address + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + itemsize


class Mirror:
    """A stretch of host memory on a GPU, as far from a vector boundary as it was."""

    def __init__(self, start, end, index):
        self.host = np.ctypeslib.as_array((ctypes.c_uint8 * (end - start)).from_address(start))
        self.memory = Memory(start % VECTOR_BYTES + end - start, index)
        self.address = self.memory.address + start % VECTOR_BYTES
        with current(index):
            driver.memcpy_htod(self.address, self.host)
            # A copy from pageable memory may return early, and a non-blocking stream does not wait.
            driver.Event().record().synchronize()

    def view(self, array):
        offset = array.ctypes.data - self.host.ctypes.data
        return DeviceArray(array, self.address + offset, self.memory)

    def write_back(self):
        now = np.empty_like(self.host)
        with current(self.memory.index):
            driver.memcpy_dtoh(now, self.address)
        if not np.array_equal(now, self.host):
            self.host[:] = now


def mirror(arrays, index):
    """The mirrors of some host arrays, and a view of each by its id. Overlaps are kept."""
    views = {id(array): DeviceArray(array, 0, None) for array in arrays if array.size == 0}
    spans = [
        (*span(array.ctypes.data, array.shape, array.strides, array.itemsize), array)
        for array in arrays
        if array.size
    ]
    groups = []
    for start, end, array in sorted(spans, key=lambda item: item[0]):
        if groups and start < groups[-1][1]:
            start, previous_end, members = groups.pop()
            groups.append((start, max(end, previous_end), [*members, array]))
        else:
            groups.append((start, end, [array]))
    mirrors = []
    for start, end, members in groups:
        mirrors.append(Mirror(start, end, index))
        views.update({id(array): mirrors[-1].view(array) for array in members})
    return mirrors, views


def upload(array, index=0):
    _, views = mirror([array], index)
    return views[id(array)]


def download(array, index=0):
    """A host copy with the same strides."""
    interface = array.__cuda_array_interface__
    shape, strides, (address, _) = interface["shape"], interface["strides"], interface["data"]
    if 0 in shape:
        return np.empty(shape, array.dtype)
    start, end = span(address, shape, strides, array.dtype.itemsize)
    memory = np.empty(end - start, np.uint8)
    with current(index):
        driver.memcpy_dtoh(memory, start)
    return np.ndarray(shape, array.dtype, memory, address - start, strides)


def can_live_on_a_gpu(item):
    return (
        type(item) is np.ndarray
        and (item.dtype.kind in "biuf" or item.dtype.name == "bfloat16")
        and item.dtype != np.longdouble
        and item.dtype.isnative
        and item.flags.aligned
    )


class Gpu:
    """Arguments go in as device arrays. What no device array can hold stays on the host."""

    def __init__(self, index=0):
        self.index, self.name = index, f"cuda{index or ''}"

    @contextmanager
    def selected(self):
        # A block that is used again may hold the right result already, from an earlier call.
        # One that is rounded up would hide an overrun.
        with mock.patch.multiple("cyloss.cuda._memory", KEPT_BLOCKS=0, rounded=int):
            yield self

    def call(self, function, *arguments, **options):
        out = options.get("out")
        outs = [each for each in (out if type(out) is tuple else [out]) if each is not None]
        if not all(map(can_live_on_a_gpu, [arguments[0], *outs])):
            return self.call_with_host_arrays(function, *arguments, **options)
        arrays = list(filter(can_live_on_a_gpu, [*arguments, *options.values(), *outs]))
        mirrors, views = mirror(arrays, self.index)
        arguments = [views.get(id(item), item) for item in arguments]
        options = {key: views.get(id(item), item) for key, item in options.items()}
        if type(out) is tuple:
            options["out"] = tuple(views.get(id(each)) for each in out)
        try:
            results = function(*arguments, **options)
        finally:
            for each in mirrors:
                each.write_back()

        def to_host(result):
            if type(result) is float:
                return result
            for each in outs:
                if result is views[id(each)]:
                    return each
            assert isinstance(result, GPUArray)
            array = download(result, self.index)
            return array if array.ndim else array[()]

        return tuple(map(to_host, results)) if isinstance(results, tuple) else to_host(results)

    def call_with_host_arrays(self, function, *arguments, **options):
        return function(*arguments, **{"device": f"cuda:{self.index}", **options})


class GpuFromHost(Gpu):
    """NumPy arrays go in, with `device=`."""

    call = Gpu.call_with_host_arrays
