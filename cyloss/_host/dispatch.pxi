# Chooses an instruction set, and runs problems on its kernels. The module or library that includes
# this file fills in `kernels`.
from libc.string cimport strcmp

from cyloss._core.lowering cimport works_in_double
from cyloss._core.platform cimport (
    FloatMode, enter_kernel_mode, leave_kernel_mode, runs_avx2, runs_avx512,
)
from cyloss._core.problem cimport EXTREME_WEIGHTS, Kernels, Problem, Resources, Status
from cyloss._core.rescaling cimport rescale


# The instruction sets, narrowest first.
cdef enum:
    BASELINE
    AVX2
    AVX512

cdef Kernels[2] kernels  # for float32 and float64


cdef const char* name_of_level(int level) noexcept nogil:
    if level == AVX512:
        return "avx512"
    if level == AVX2:
        return "avx2"
    return "baseline"


cdef int widest_level(const char* limit) noexcept nogil:
    """Returns the widest instruction set that this processor runs, up to the one named `limit`.

    NULL or an empty name sets no limit. An unknown name gives -1.
    """
    cdef int level, widest = AVX512 if runs_avx512() else AVX2 if runs_avx2() else BASELINE
    if limit == NULL or limit[0] == 0:
        return widest
    for level in range(AVX512 + 1):
        if strcmp(limit, name_of_level(level)) == 0:
            return min(level, widest)
    return -1


cdef Status run_rescaled(
    const Problem* given, const Resources* resources, double* loss
) noexcept nogil:
    cdef Problem problem = given[0]
    rescale(&problem)
    return kernels[works_in_double(&problem)](&problem, resources, loss)


cdef inline Status run(
    const Problem* problem, const Resources* resources, double* loss
) noexcept nogil:
    """Runs a problem on the kernels of its precision, and again if its weights prove extreme."""
    cdef FloatMode mode = enter_kernel_mode()
    cdef Status status = kernels[works_in_double(problem)](problem, resources, loss)
    if status == EXTREME_WEIGHTS:
        status = run_rescaled(problem, resources, loss)
    leave_kernel_mode(mode)
    return status
