# Reuses the memory of large results. _cpu.pyx includes this file.
#
# glibc maps each allocation of over 32 MB afresh, and the system clears its pages as they are first
# written, which takes as long as a loss. So a few freed blocks are kept. They are marked as unused,
# which lets the system take their pages back whenever it is short of memory.
#
# The blocks come from NumPy's default allocator, through an allocator of ours that is active only
# while a large result, or a ufunc's result for a large array, is made. NumPy frees such a result
# like any other, after its last view has gone.
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memmove, memset

from cyloss._core.platform cimport has_memory_limit, is_resident, mark_unused, physical_memory


cdef extern from "<pthread.h>" nogil:
    int pthread_mutex_trylock(pthread_mutex_t* mutex)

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
    size_t used  # the size of its largest result so far

cdef enum:
    SET_ALLOCATOR = 304  # this and the next two are indices in NumPy's C API
    GET_ALLOCATOR = 305
    DEFAULT_ALLOCATOR = 306
    LARGE_BYTES = 31 << 20  # a little under glibc's limit
    KEPT_BLOCKS = 4
    KEPT_SHARE = 8  # kept blocks total at most the machine's memory divided by this
    MOST_WASTE = 4  # a block may be this many times the size of its result
    BLOCK_ALIGNMENT = 64
    BLOCK_OVERHEAD = 128  # for the header and the alignment

cdef void** numpy_api
cdef Allocator* default_allocator
cdef Allocator reusing_allocator
cdef object reusing_capsule = None  # stays None if NumPy or the system cannot serve
cdef size_t most_kept_bytes
cdef char* kept_blocks[KEPT_BLOCKS]  # their data, oldest first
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
    memmove(&kept_blocks[index], &kept_blocks[index] + 1, (kept_count - index) * sizeof(char*))
    return data


cdef void trim_kept(int blocks, size_t size) noexcept nogil:
    """Frees the oldest kept blocks until at most `blocks` blocks and `size` bytes remain."""
    cdef size_t total = 0
    cdef int i
    for i in range(kept_count):
        total += header_of(kept_blocks[i]).capacity
    while kept_count > blocks or total > size:
        total -= header_of(kept_blocks[0]).capacity
        free_block(remove_kept(0))


cdef char* take_kept(size_t size) noexcept nogil:
    """Returns the smallest kept block that suits `size` bytes, or NULL."""
    cdef size_t capacity, least = MOST_WASTE * size
    cdef int i, best = -1
    if pthread_mutex_trylock(&kept_lock):
        return NULL
    for i in range(kept_count):
        capacity = header_of(kept_blocks[i]).capacity
        if size <= capacity <= least:
            best, least = i, capacity
    cdef char* data = remove_kept(best) if best >= 0 else NULL
    pthread_mutex_unlock(&kept_lock)
    return data


cdef bint may_keep(size_t size) noexcept nogil:
    # Under `ulimit`, kept blocks would count against the program's other allocations.
    return LARGE_BYTES <= size <= most_kept_bytes and not has_memory_limit()


cdef void* allocate_block(void* context, size_t size) noexcept nogil:
    """Returns a kept block that suits `size` bytes, or else a new one."""
    cdef char* data = take_kept(size)
    cdef size_t capacity = size
    cdef void* allocation
    # Huge pages that the system has taken back return as small ones, and the block would then make
    # every later call twice as slow. A new block costs no more page faults.
    if data != NULL and is_resident(data, header_of(data).used):
        header_of(data).used = max(header_of(data).used, size)
        return data
    if data != NULL:
        free_block(data)
    if may_keep(size + size // 4):  # room for a larger batch costs nothing until it is written
        capacity += size // 4
    allocation = default_allocator.malloc(default_allocator.context, capacity + BLOCK_OVERHEAD)
    if allocation == NULL:
        return NULL
    data = <char*>allocation + BLOCK_OVERHEAD - <size_t>allocation % BLOCK_ALIGNMENT
    header_of(data)[0] = BlockHeader(allocation, capacity, size)
    return data


cdef void release_block(void* context, void* data, size_t size) noexcept nogil:
    """Keeps a block that NumPy has finished with, or frees it if it may not be kept."""
    global kept_count
    if data == NULL:
        return
    cdef size_t capacity = header_of(data).capacity
    if may_keep(capacity) and mark_unused(data, capacity) and not pthread_mutex_trylock(&kept_lock):
        trim_kept(KEPT_BLOCKS - 1, most_kept_bytes - capacity)
        kept_blocks[kept_count] = <char*>data
        kept_count += 1
        pthread_mutex_unlock(&kept_lock)
    else:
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


def _free_kept_blocks():
    """Gives the kept blocks back to the system, and returns how many there were."""
    if reusing_capsule is None or pthread_mutex_trylock(&kept_lock):
        return 0
    count = kept_count
    trim_kept(0, 0)
    pthread_mutex_unlock(&kept_lock)
    return count


cdef object start_reusing():
    """Makes NumPy use our allocator, and returns the one to restore, or None if it did nothing.

    A program that has installed an allocator of its own keeps it.
    """
    if reusing_capsule is None:
        return None
    if (<GetAllocator>numpy_api[<int>GET_ALLOCATOR])() is not default_capsule():
        return None
    return (<SetAllocator>numpy_api[<int>SET_ALLOCATOR])(reusing_capsule)


cdef stop_reusing(before):
    if before is not None:
        (<SetAllocator>numpy_api[<int>SET_ALLOCATOR])(before)


cdef object default_capsule():
    return <object>(<PyObject**>numpy_api[<int>DEFAULT_ALLOCATOR])[0]


def _empty_result(tuple shape, dtype):
    """Like `np.empty`, but a large array may get a kept block."""
    if math.prod(shape) * np.dtype(dtype).itemsize < LARGE_BYTES:
        return np.empty(shape, dtype)
    before = start_reusing()
    try:
        return np.empty(shape, dtype)
    finally:
        stop_reusing(before)


cdef set_up_large_results(multiarray):
    """Builds the reusing allocator, if NumPy and the system support it."""
    global default_allocator, most_kept_bytes, numpy_api, reusing_allocator, reusing_capsule
    most_kept_bytes = physical_memory() // KEPT_SHARE
    if most_kept_bytes == 0 or not hasattr(multiarray, "get_handler_name"):
        return
    pthread_mutex_init(&kept_lock, NULL)
    numpy_api = <void**>PyCapsule_GetPointer(multiarray._ARRAY_API, NULL)
    default_allocator = <Allocator*>PyCapsule_GetPointer(default_capsule(), "mem_handler")
    memcpy(reusing_allocator.name, b"cyloss", 7)
    reusing_allocator.version = 1
    reusing_allocator.malloc, reusing_allocator.calloc = allocate_block, allocate_zeros
    reusing_allocator.realloc, reusing_allocator.free = resize_block, release_block
    reusing_capsule = PyCapsule_New(&reusing_allocator, "mem_handler", NULL)
    # After a fork, the first write to each page of a kept block would copy it.
    os.register_at_fork(before=_free_kept_blocks)
