# Declares what _execute.pyx and _memory.pyx call in _context.pyx.
cimport cython


cdef enum:  # as cuda.h numbers them
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2


@cython.final
cdef class Context:
    cdef readonly int index
    cdef readonly size_t handle
    cdef object own, primary  # PyCUDA's objects; one of the two is None

    cpdef bint is_known_alive(self) except -1


@cython.final
cdef class Stream:
    cdef readonly size_t handle
    cdef bint is_capturing  # whether a CUDA graph, which can be replayed at any time, records it
    cdef object owner  # the caller's stream object, kept alive because it may own the handle


cdef size_t current_context() noexcept
cdef int current_device() noexcept
cdef (int, size_t) locate(str name, char* address) except *
cdef Stream stream_of(size_t handle, owner)
cdef launch(size_t kernel, int blocks, int shared_bytes, size_t stream, char* argument, size_t size)
