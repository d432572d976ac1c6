"""Reuses the memory of large results.

glibc maps each allocation of over 32 MB afresh, and the system clears its pages as they are first
written, which takes as long as a loss. So the freed blocks of one call are kept. They are marked as
unused, which lets the system take their pages back whenever it is short of memory.

The blocks come from NumPy's default allocator, through an allocator of ours that is active only
while a large result is made. NumPy frees such a result like any other, after its last view is gone.
"""
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memset

from cyloss._core.platform cimport (
    IS_LINUX, has_memory_limit, is_resident, mark_unused, pthread_mutex_init, pthread_mutex_t,
    pthread_mutex_trylock, pthread_mutex_unlock,
)

import importlib
import math
import os

import numpy as np

NUMPY_CORE = importlib.import_module(
    f"numpy.{'core' if np.__version__.startswith('1.') else '_core'}._multiarray_umath"
)
LEAST_BYTES = LARGE_BYTES

# NumPy's PyDataMem_Handler, which it has had since 1.22.
ctypedef struct Allocator:
    char[127] name
    uint8_t version
    void* context
    void* (*malloc)(void* context, size_t size) noexcept nogil
    void* (*calloc)(void* context, size_t count, size_t size) noexcept nogil
    void* (*realloc)(void* context, void* data, size_t size) noexcept nogil
    void (*free)(void* context, void* data, size_t size) noexcept nogil

ctypedef object (*SetAllocator)(object capsule)
ctypedef object (*GetAllocator)()

# Lies just before an array's data.
ctypedef struct BlockHeader:
    void* allocation
    size_t capacity  # bytes of data
    size_t used  # the size of its largest result so far; the rest takes no memory
    size_t call  # the number of the call that its latest result came from

cdef enum:
    SET_ALLOCATOR = 304  # this and the next two are indices in NumPy's C API
    GET_ALLOCATOR = 305
    DEFAULT_ALLOCATOR = 306
    LARGE_BYTES = 31 << 20  # a little under glibc's limit
    KEPT_BLOCKS = 3  # the most results that a call has
    MOST_WASTE = 2  # a block may be this many times the size of its result
    BLOCK_ALIGNMENT = 64
    BLOCK_OVERHEAD = 128  # for the header and the alignment

cdef void** numpy_api
cdef Allocator* default_allocator
cdef Allocator reusing_allocator
cdef object reusing_capsule = None  # stays None if NumPy or the system cannot serve
cdef size_t most_kept_bytes
cdef size_t latest_call  # counts the calls that may have had large results
cdef char* kept_blocks[KEPT_BLOCKS]  # their data
cdef int kept_count
# Nobody waits for this lock: whoever finds it taken does without the kept blocks. So a fork at any
# moment cannot leave the child stuck.
cdef pthread_mutex_t kept_lock


cdef inline BlockHeader* header_of(void* data) noexcept nogil:
    return <BlockHeader*>data - 1


cdef void free_block(void* data) noexcept nogil:
    cdef BlockHeader header = header_of(data)[0]
    default_allocator.free(
        default_allocator.context, header.allocation, header.capacity + BLOCK_OVERHEAD
    )


cdef char* remove_kept(int index) noexcept nogil:
    global kept_count
    cdef char* data = kept_blocks[index]
    kept_count -= 1
    kept_blocks[index] = kept_blocks[kept_count]
    return data


cdef void free_kept() noexcept nogil:
    while kept_count:
        free_block(remove_kept(0))


cdef char* take_kept(size_t size) noexcept nogil:
    """Returns the smallest kept block that suits `size` bytes, or frees them all and gives NULL."""
    cdef size_t capacity, least = MOST_WASTE * size
    cdef int i, best = -1
    cdef char* data = NULL
    if pthread_mutex_trylock(&kept_lock):
        return NULL
    for i in range(kept_count):
        capacity = header_of(kept_blocks[i]).capacity
        if size <= capacity <= least:
            best, least = i, capacity
    # Huge pages that the system has taken back return as small ones, and the block would then make
    # every later call twice as slow. A new block costs no more page faults.
    if best >= 0 and is_resident(kept_blocks[best], header_of(kept_blocks[best]).used):
        data = remove_kept(best)
    else:
        free_kept()
    pthread_mutex_unlock(&kept_lock)
    return data


cdef bint keep(char* data) noexcept nogil:
    """Keeps a block in place of those of any other call. Returns False if there is no room."""
    global kept_count
    cdef size_t total = header_of(data).used
    cdef int i
    if pthread_mutex_trylock(&kept_lock):
        return False
    if kept_count and header_of(kept_blocks[0]).call != header_of(data).call:
        free_kept()
    for i in range(kept_count):
        total += header_of(kept_blocks[i]).used
    cdef bint has_room = kept_count < KEPT_BLOCKS and total <= most_kept_bytes
    if has_room:
        kept_blocks[kept_count] = data
        kept_count += 1
    pthread_mutex_unlock(&kept_lock)
    return has_room


cdef bint may_keep(size_t size) noexcept nogil:
    # Under `ulimit`, kept blocks would count against the program's other allocations.
    return LARGE_BYTES <= size <= most_kept_bytes and not has_memory_limit()


cdef void* allocate_block(void* context, size_t size) noexcept nogil:
    """Returns a kept block that suits `size` bytes, or else a new one."""
    cdef char* data = take_kept(size)
    cdef size_t capacity = size
    cdef void* allocation
    if data != NULL:
        header_of(data).used, header_of(data).call = max(header_of(data).used, size), latest_call
        return data
    if may_keep(size):  # room for a larger batch costs nothing until it is written
        capacity += size // 4
    allocation = default_allocator.malloc(default_allocator.context, capacity + BLOCK_OVERHEAD)
    if allocation == NULL:
        return NULL
    data = <char*>allocation + BLOCK_OVERHEAD - <size_t>allocation % BLOCK_ALIGNMENT
    header_of(data)[0] = BlockHeader(allocation, capacity, size, latest_call)
    return data


cdef void release_block(void* context, void* data, size_t size) noexcept nogil:
    """Keeps a block that NumPy has finished with, or frees it if it may not be kept."""
    if data == NULL:
        return
    cdef BlockHeader* header = header_of(data)
    if not (may_keep(header.used) and mark_unused(data, header.capacity) and keep(<char*>data)):
        free_block(data)


cdef void* allocate_zeros(void* context, size_t count, size_t size) noexcept nogil:
    cdef void* data = allocate_block(context, count * size)
    return data if data == NULL else memset(data, 0, count * size)


cdef void* resize_block(void* context, void* data, size_t size) noexcept nogil:
    cdef void* resized = allocate_block(context, size)
    if resized != NULL and data != NULL:
        memcpy(resized, data, min(size, header_of(data).capacity))
        release_block(context, data, 0)
    return resized


def free_kept_blocks():
    """Gives the kept blocks back to the system, and returns how many there were."""
    if reusing_capsule is None or pthread_mutex_trylock(&kept_lock):
        return 0
    count = kept_count
    free_kept()
    pthread_mutex_unlock(&kept_lock)
    return count


cdef object default_capsule():
    return <object>(<PyObject**>numpy_api[<int>DEFAULT_ALLOCATOR])[0]


def empty_result(tuple shape, dtype):
    """Like `np.empty`, but a large array may get a kept block.

    A program that has installed an allocator of its own gets its results from that.
    """
    if (
        reusing_capsule is None or math.prod(shape) * np.dtype(dtype).itemsize < LARGE_BYTES
        or (<GetAllocator>numpy_api[<int>GET_ALLOCATOR])() is not default_capsule()
    ):
        return np.empty(shape, dtype)
    cdef SetAllocator set_allocator = <SetAllocator>numpy_api[<int>SET_ALLOCATOR]
    set_allocator(reusing_capsule)
    try:
        return np.empty(shape, dtype)
    finally:
        set_allocator(default_capsule())


def begin_large_call():
    """Returns the function that allocates the results of a call whose arrays may be large."""
    global latest_call
    latest_call += 1
    return empty_result


setting = os.environ.get("CYLOSS_KEPT_MB") or "1024"
if not setting.isdecimal():
    raise ValueError(f"CYLOSS_KEPT_MB is {setting!r}; expected a whole number of megabytes")
most_kept_bytes = min(int(setting), 1 << 40) << 20
if IS_LINUX and most_kept_bytes and hasattr(NUMPY_CORE, "get_handler_name"):
    pthread_mutex_init(&kept_lock, NULL)
    numpy_api = <void**>PyCapsule_GetPointer(NUMPY_CORE._ARRAY_API, NULL)
    default_allocator = <Allocator*>PyCapsule_GetPointer(default_capsule(), "mem_handler")
    memcpy(reusing_allocator.name, b"cyloss", 7)
    reusing_allocator.version = 1
    reusing_allocator.malloc, reusing_allocator.calloc = allocate_block, allocate_zeros
    reusing_allocator.realloc, reusing_allocator.free = resize_block, release_block
    reusing_capsule = PyCapsule_New(&reusing_allocator, "mem_handler", NULL)
    # After a fork, the first write to each page of a kept block would copy it.
    os.register_at_fork(before=free_kept_blocks)
