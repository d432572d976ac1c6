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

ctypedef void (*Destructor)(void* value) noexcept nogil
ctypedef void* (*ThreadBody)(void* argument) noexcept nogil

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef unsigned pthread_key_t
    int pthread_create(pthread_t* thread, void* attributes, ThreadBody body, void* argument)
    int pthread_join(pthread_t thread, void** result)
    int pthread_key_create(pthread_key_t* key, Destructor destructor)
    void* pthread_getspecific(pthread_key_t key)
    int pthread_setspecific(pthread_key_t key, const void* value)
    int pthread_mutex_init(pthread_mutex_t* mutex, void* attributes)
    int pthread_mutex_destroy(pthread_mutex_t* mutex)
    int pthread_mutex_lock(pthread_mutex_t* mutex)
    int pthread_mutex_unlock(pthread_mutex_t* mutex)
    int pthread_mutex_trylock(pthread_mutex_t* mutex)
