"""libcyloss: the C-level API and the CPU's kernels, for programs without Python.

This is Cython only so that it can include the same files as cyloss/_cpu.pyx. It is never imported.
The linker drops the module's set-up code, so no module-level statement runs, and any other use of
Python fails the link. `cyloss_start` does the set-up when the library loads.
"""
from libc.stdlib cimport getenv
from libc.string cimport memcpy

from cyloss._cpu cimport Options, default_options
from cyloss._core.problem cimport Kernels

include "library_functions.pxi"  # the exported functions, which cyloss/_host/c_functions.py writes

cdef extern from "no_python.h":
    const char* CYLOSS_VERSION

cdef extern nogil:
    void* cyloss_kernels_baseline_f32() noexcept
    void* cyloss_kernels_baseline_f64() noexcept
    void* cyloss_kernels_avx2_f32() noexcept
    void* cyloss_kernels_avx2_f64() noexcept
    void* cyloss_kernels_avx512_f32() noexcept
    void* cyloss_kernels_avx512_f64() noexcept


cdef public const char* cyloss_status_message(int status) noexcept nogil:
    return status_message(status)


cdef public const char* cyloss_version() noexcept nogil:
    return CYLOSS_VERSION


cdef public void cyloss_init_options(Options* options, size_t size) noexcept nogil:
    """Writes the defaults into a struct of `size` bytes, which an earlier release may have set."""
    cdef Options defaults = default_options()
    defaults.size = size
    if options != NULL:
        memcpy(options, &defaults, min(size, sizeof(Options)))


cdef public void cyloss_start() noexcept nogil:
    """Does what importing the package does. Where that would raise, it sets `start_status`."""
    global start_status
    cdef int level = widest_level(getenv("CYLOSS_SIMD"))
    if level == AVX512:
        kernels[0] = <Kernels>cyloss_kernels_avx512_f32()
        kernels[1] = <Kernels>cyloss_kernels_avx512_f64()
    elif level == AVX2:
        kernels[0] = <Kernels>cyloss_kernels_avx2_f32()
        kernels[1] = <Kernels>cyloss_kernels_avx2_f64()
    elif level == BASELINE:
        kernels[0] = <Kernels>cyloss_kernels_baseline_f32()
        kernels[1] = <Kernels>cyloss_kernels_baseline_f64()
    else:
        start_status = STATUS_BAD_OPTION
    if not start_threads():
        start_status = STATUS_NO_MEMORY
