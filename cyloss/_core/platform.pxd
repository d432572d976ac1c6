# Declares platform.h, which hides what differs between processors, compilers and systems.
cdef extern from "_core/platform.h" nogil:
    const bint HAS_OPENMP, IS_LINUX
    ctypedef struct FloatMode:
        pass
    bint runs_avx2()
    bint runs_avx512()
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_thread_limit()
    double seconds_now()
    ctypedef int (*PauseOpenmp)(int kind) noexcept nogil
    const int SOFT_PAUSE
    PauseOpenmp find_openmp_pause()
    bint openmp_came_first()
    int call_around_fork(void (*before)() noexcept nogil, void (*in_child)() noexcept nogil)
    Py_ssize_t stack_left()
    bint is_resident(const char* address, size_t size)
    bint has_memory_limit()
    bint mark_unused(void* block, size_t size)
    FloatMode enter_kernel_mode()
    void leave_kernel_mode(FloatMode before)
