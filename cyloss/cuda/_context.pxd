# Declares what _execute.pyx and _memory.pyx call in _context.pyx.

cdef enum:  # as cuda.h numbers them
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2


cdef class Context:
    cdef readonly int index
    cdef readonly size_t handle
    cdef object own, primary  # PyCUDA's objects; one of the two is None


cdef size_t current_context() noexcept
cdef int current_device() noexcept
cdef (int, size_t) locate(str name, char* address) except *
cdef bint is_capturing(size_t stream) except -1
cdef launch(size_t kernel, int blocks, int shared_bytes, size_t stream, char* argument, size_t size)
