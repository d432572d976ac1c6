# What differs between processors, compilers and systems.
cdef extern from "_host/platform.h" nogil:
    const bint HAS_OPENMP
    bint runs_avx2()
    bint runs_avx512()
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_thread_limit()
    double omp_get_wtime()
    Py_ssize_t stack_left()
    bint is_resident(const char* address)
    unsigned long enter_kernel_mode()
    void leave_kernel_mode(unsigned long before)
