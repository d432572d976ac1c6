/* Gives the CPU backend one interface to the processor, the operating system and OpenMP. */
#ifndef CYLOSS_PLATFORM_H
#define CYLOSS_PLATFORM_H

#include <pthread.h>
#include <time.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__)
#error "cyloss needs exact IEEE arithmetic: remove -ffast-math and the like from CFLAGS"
#endif

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#else
#define HAS_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#define omp_get_thread_limit() 1
#endif

/* The type of omp_pause_resource_all, which ends the threads that OpenMP keeps for the caller. It
 * returns 0 if it did so, which it cannot inside a parallel region. */
typedef int (*PauseOpenmp)(int kind);
#define SOFT_PAUSE 1

#if HAS_OPENMP && !defined(_WIN32)
#include <dlfcn.h>

/* Finds that function in the runtime that runs our loops, or returns NULL. Linking to it would stop
 * cyloss from loading beside a runtime that has only OpenMP 4.5, as PyTorch 2.6's does. */
static inline PauseOpenmp find_openmp_pause(void) {
    Dl_info runtime;
    if (!dladdr((void *)omp_get_max_threads, &runtime)) return NULL;
    void *library = dlopen(runtime.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    return library ? (PauseOpenmp)dlsym(library, "omp_pause_resource_all") : NULL;
}
#else
#define find_openmp_pause() NULL
#endif

/* Reads a monotonic clock. OpenMP's own clock ticks only every 16 ms on Windows. */
static inline double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

#ifdef _WIN32
#define call_around_fork(before, in_child) 0

/* At exit, OpenMP calls pthread_key_delete after Windows has killed the other threads. That would
 * hang if one of them held a lock, so setup.py replaces it with this, which does nothing. */
int __wrap_pthread_key_delete(pthread_key_t key) { return 0; }
#else
#define call_around_fork(before, in_child) pthread_atfork(before, NULL, in_child)
#endif

#ifdef __linux__
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define IS_LINUX 1

extern const char __ehdr_start[] __attribute__((visibility("hidden"))); /* where this library is */

static inline int find_gnu_openmp(struct dl_phdr_info *library, size_t size, void *unused) {
    if (library->dlpi_addr == (size_t)__ehdr_start) return -1;
    return strstr(library->dlpi_name, "/libgomp") != NULL;
}

/* Whether GNU OpenMP was loaded before this library. Libraries are listed in the order loaded. */
#define openmp_came_first() (dl_iterate_phdr(find_gnu_openmp, NULL) == 1)

/* Returns the bytes of stack that this thread has left. Each thread looks up its bounds only once,
 * because the main thread's are read from /proc, which is slow. */
static inline Py_ssize_t stack_left(void) {
    static __thread void *lowest;
    static __thread size_t size;
    pthread_attr_t attributes;
    if (!size && pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &lowest, &size);
        pthread_attr_destroy(&attributes);
    }
    size_t left = (size_t)__builtin_frame_address(0) - (size_t)lowest;
    return left < size ? (Py_ssize_t)left : 0; /* 0 on a coroutine's stack, of unknown size */
}

/* Whether every page of a range is in memory. A page that has never been touched is not. */
static inline int is_resident(const char *address, size_t size) {
    unsigned char states[2048], all = 1;
    const size_t page = sysconf(_SC_PAGESIZE), end = (size_t)address + size;
    for (size_t at = (size_t)address / page * page; at < end && all; at += sizeof states * page) {
        const size_t left = (end - at - 1) / page + 1;
        const size_t pages = left < sizeof states ? left : sizeof states;
        if (mincore((void *)at, pages * page, states)) return 0;
        for (size_t i = 0; i < pages; i++) all &= states[i];
    }
    return all;
}

static inline int has_memory_limit(void) {
    struct rlimit addresses, data;
    return getrlimit(RLIMIT_AS, &addresses) || getrlimit(RLIMIT_DATA, &data) ||
           addresses.rlim_cur != RLIM_INFINITY || data.rlim_cur != RLIM_INFINITY;
}

/* Lets the system take back the pages of a block of several megabytes, until they are next written.
 * The ends are left out, since marking part of a huge page would split it. Returns 0 on failure. */
static inline int mark_unused(void *block, size_t size) {
    const size_t huge_page = 2 << 20, skipped = -(size_t)block % huge_page;
    return !madvise((char *)block + skipped, (size - skipped) / huge_page * huge_page, MADV_FREE);
}
#else
#define has_memory_limit() 0
#define mark_unused(block, size) 0
#define IS_LINUX 0
#define openmp_came_first() 0
#define stack_left() PY_SSIZE_T_MAX
#define is_resident(address, size) 0
#endif

#ifdef __x86_64__
#include <xmmintrin.h>

/* Every processor with AVX2 and FMA has F16C too. */
#define runs_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define runs_avx512()                                                           \
    (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && \
     __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))

/* Kernels round to nearest, trap nothing, read subnormals exactly and flush subnormal results,
 * which are slow to make. Each thread sets this itself, so that all of them give the same bits. */
typedef unsigned FloatMode;

static inline FloatMode enter_kernel_mode(void) {
    FloatMode before = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | (before & _MM_EXCEPT_MASK));
    return before;
}

static inline void leave_kernel_mode(FloatMode before) { _mm_setcsr(before); }

#else

#define runs_avx2() 0
#define runs_avx512() 0

/* Elsewhere flushing would lose subnormal inputs too, so kernels use the default mode. */
#ifdef __aarch64__
typedef struct {
    unsigned long long control, flags;
} FloatMode;

static inline FloatMode enter_kernel_mode(void) {
    FloatMode before;
    __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(before.control), "=r"(before.flags));
    if (before.control) __asm__ volatile("msr fpcr, xzr" ::: "memory");
    return before;
}

static inline void leave_kernel_mode(FloatMode before) {
    if (before.control) __asm__ volatile("msr fpcr, %0" ::"r"(before.control) : "memory");
    __asm__ volatile("msr fpsr, %0" ::"r"(before.flags) : "memory");
}
#else
#include <fenv.h>

typedef fenv_t FloatMode;

static inline FloatMode enter_kernel_mode(void) {
    FloatMode before;
    fegetenv(&before);
    fesetenv(FE_DFL_ENV);
    return before;
}

static inline void leave_kernel_mode(FloatMode before) { fesetenv(&before); }
#endif

#endif

#endif
