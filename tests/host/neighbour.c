/* Stands for another native library in the process, which shares cyloss's OpenMP runtime. */
#include <fenv.h>
#include <omp.h>

#ifdef __x86_64__
#include <xmmintrin.h>
static unsigned long mode(void) { return _mm_getcsr() & ~_MM_EXCEPT_MASK; }
static void flush_subnormals(void) { _mm_setcsr(_mm_getcsr() | 0x8040); }
#else
static unsigned long mode(void) { return __builtin_aarch64_get_fpcr(); }
static void flush_subnormals(void) { __builtin_aarch64_set_fpcr(mode() | 1 << 24); }
#endif

int team_size(void) {
    int size = 0;
#pragma omp parallel reduction(+ : size)
    size += 1;
    return size;
}

/* The floating-point mode of one thread in a team of two. */
int mode_of(int thread) {
    unsigned long modes[2];
#pragma omp parallel num_threads(2)
    modes[omp_get_thread_num()] = mode();
    return (int)modes[thread];
}

void set_odd_modes(void) {
#pragma omp parallel num_threads(2)
    {
        fesetround(omp_get_thread_num() ? FE_DOWNWARD : FE_UPWARD);
        flush_subnormals();
    }
}
