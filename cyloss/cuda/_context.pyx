"""The driver's functions that a warm call needs: for contexts, pointers, streams and launches.

Their addresses are looked up at import, so the build needs no CUDA.
"""
from cyloss.cuda._arguments import CONSTANTS
from cyloss.cuda._driver import address_of, error_of, pycuda_driver

ctypedef int (*OneArgument)(void* argument) noexcept nogil
ctypedef int (*PointerQuery)(void* answer, int attribute, char* address) noexcept nogil
ctypedef int (*StreamQuery)(size_t stream, int* answer) noexcept nogil
ctypedef int (*Launcher)(
    size_t kernel, int grid_x, int grid_y, int grid_z, int block_x, int block_y, int block_z,
    int shared_bytes, size_t stream, void** parameters, size_t* extra,
) noexcept nogil

cdef enum:  # as cuda.h numbers them
    POINTER_CONTEXT = 1
    POINTER_DEVICE = 9
    END = 0
    BUFFER = 1
    BUFFER_SIZE = 2

cdef OneArgument get_current = <OneArgument><size_t>address_of("cuCtxGetCurrent")
cdef OneArgument get_device = <OneArgument><size_t>address_of("cuCtxGetDevice")
cdef OneArgument push = <OneArgument><size_t>address_of("cuCtxPushCurrent_v2")
cdef OneArgument pop = <OneArgument><size_t>address_of("cuCtxPopCurrent_v2")
cdef PointerQuery query = <PointerQuery><size_t>address_of("cuPointerGetAttribute")
cdef StreamQuery query_capture = <StreamQuery><size_t>address_of("cuStreamIsCapturing")
cdef Launcher launch_kernel = <Launcher><size_t>address_of("cuLaunchKernel")
cdef int threads = CONSTANTS["THREADS"]
pycuda = pycuda_driver()


cdef inline check(str function, int status):
    if status:
        raise error_of(function, status)


cdef class Context:
    """The caller's context `own`, or else the GPU's primary one, which PyTorch and CuPy use.

    Entering it uses the driver's stack. PyCUDA's `pop` would restore the context that PyCUDA last
    pushed, even if another library has since chosen another GPU.
    """

    def __init__(self, int index, own=None):
        self.index, self.own = index, own
        self.primary = None if own else pycuda.Device(index).retain_primary_context()
        self.handle = (own or self.primary).handle

    def is_known_alive(self):
        """Whether the context surely exists. A caller's may be destroyed unless it is current."""
        current = self.own and pycuda.Context.get_current()
        return self.own is None or current is not None and current == self.own

    def __enter__(self):
        check("cuCtxPushCurrent", push(<void*>self.handle))
        return self.own or self.primary

    def __exit__(self, error_type, error, traceback):
        cdef size_t popped
        pop(&popped)


cdef size_t current_context() noexcept:
    """The handle of this thread's context, whichever library made it current, or else 0."""
    cdef size_t handle
    return 0 if get_current(&handle) else handle


cdef int current_device() noexcept:
    """The GPU of this thread's context, or -1 if there is none."""
    cdef int index
    return -1 if get_device(&index) else index


cdef (int, size_t) locate(str name, char* address) except *:
    """Returns an address's GPU and context. Memory from one of CUDA's pools has the context 0."""
    cdef size_t context = 0
    cdef int index
    if query(&index, POINTER_DEVICE, address) or index < 0:
        raise ValueError(f"{name} has a __cuda_array_interface__, but its memory is on no GPU")
    query(&context, POINTER_CONTEXT, address)
    return index, context


cdef bint is_capturing(size_t stream) except -1:
    """Whether a CUDA graph, which can be replayed at any time, is recording the stream."""
    cdef int status
    check("cuStreamIsCapturing", query_capture(stream, &status))
    return status != 0


cdef launch(
    size_t kernel, int blocks, int shared_bytes, size_t stream, char* argument, size_t size
):
    """Launches a kernel that takes one struct, of `size` bytes."""
    cdef size_t[5] extra = [BUFFER, <size_t>argument, BUFFER_SIZE, <size_t>&size, END]
    cdef int status
    with nogil:  # the driver blocks while the stream's queue is full
        status = launch_kernel(
            kernel, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, NULL, extra
        )
    check("cuLaunchKernel", status)
