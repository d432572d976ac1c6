"""Arrays over memory that is mapped by hand: huge at no cost, or fenced by unreadable pages."""

import ctypes
import math
import mmap
import os
import sys

import numpy as np

PROT_NONE, MAP_FIXED, MAP_NORESERVE, MAP_POPULATE = 0, 0x10, 0x4000, 0x8000
ALIASED_BYTES = 4 << 20

if sys.platform == "linux":
    libc = ctypes.CDLL(None)
    libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p


def untouched(shape, dtype, huge_pages=True):
    """Zeros that take memory only where they are written. Huge pages are far quicker to read."""
    if sys.platform != "linux":
        return np.zeros(shape, dtype)
    size = math.prod(shape)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    memory = mmap.mmap(-1, size * np.dtype(dtype).itemsize, flags)
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8).view(dtype).reshape(shape)


def sink(shape, dtype):
    """An array to write to. Its last megabytes are its own; the rest is one block over and over."""
    array = untouched(shape, dtype)
    block = os.memfd_create("sink")
    os.ftruncate(block, ALIASED_BYTES)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED | MAP_POPULATE
    start = array.ctypes.data
    for address in range(start, start + array.nbytes - 2 * ALIASED_BYTES, ALIASED_BYTES):
        assert libc.mmap(address, ALIASED_BYTES, access, flags, block, 0) == address
    os.close(block)
    array.reshape(-1).view(np.uint8)[-2 * ALIASED_BYTES :] = 0  # so that all of it is resident
    return array


class Fenced:
    """Memory between two pages that end the process if they are touched."""

    def __init__(self, size=1 << 19):
        whole = untouched([size + 2 * mmap.PAGESIZE], np.uint8, huge_pages=False)
        self.memory = whole[mmap.PAGESIZE : -mmap.PAGESIZE]
        for fence in (whole, whole[-mmap.PAGESIZE :]):
            assert libc.mprotect(fence.ctypes.data, mmap.PAGESIZE, PROT_NONE) == 0

    def holding(self, array, at_end):
        offset = self.memory.size - array.nbytes if at_end else 0
        copy = np.ndarray(array.shape, array.dtype, self.memory, offset)
        copy[...] = array
        return copy
