# Defines the Job: a problem together with the kernel, the scales and the memory that run it.
from cyloss._kernels.loops.class_formulas cimport Rebase
from cyloss._kernels.loops.elementwise cimport EvaluateTile
from cyloss._kernels.loops.sample_state cimport EmitHessians, RunPhase
from cyloss._kernels.vector cimport real
from cyloss._core.lowering cimport Constants
from cyloss._core.problem cimport Problem, Resources, checks_values


# A variant's formulas, compiled into their loops. Members that the variant does not need are NULL.
ctypedef struct Kernel:
    EvaluateTile evaluate_tile  # elementwise
    RunPhase run_phase  # class-axis
    RunPhase for_plain_labels  # a faster `run_phase` for labels without smoothing
    RunPhase prepass
    EmitHessians emit_hessians
    Rebase rebase  # for an operation that has a top, and whose classes may come in blocks

ctypedef struct Job:
    const Problem* problem
    const Resources* resources
    const void* tiling  # a class-axis problem's Tiling
    Kernel kernel
    Constants constants
    real weight_scale  # multiplies every weight; see _core/scales.pxd
    real value_scale, gradient_scale
    int threads
    bint nontemporal  # the result is made in a buffer, then copied out bypassing the cache
    Py_ssize_t task_size  # in positions
    char* workspaces  # one for each thread
    Py_ssize_t workspace_bytes
    char* task_results  # where threads leave their partial sums, or their chunks' sums and tops


cdef inline void note_zeros(const Problem* problem, const real* x, Py_ssize_t count) noexcept nogil:
    """Sets the problem's `found_zero` if these results hold a 0."""
    cdef bint found = False
    cdef Py_ssize_t i
    for i in range(count):
        found |= x[i] == 0
    if found:
        problem.found_zero[0] = True


cdef inline bint overwrites_unchecked_input(const Problem* problem) noexcept nogil:
    """Whether a call writes over its prediction, which bad input must leave intact."""
    cdef const char* prediction = problem.prediction.data
    return checks_values(&problem.settings) and prediction in (
        problem.result.data, problem.values.data, problem.hessian.data
    )
