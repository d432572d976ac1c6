# A problem in the working precision, with the kernel and the memory that it runs on.
from cyloss._kernels.loops.elementwise cimport EvaluateTile
from cyloss._kernels.loops.sample_state cimport EmitHessians, RunPhase
from cyloss._kernels.vector cimport real
from cyloss._core.lowering cimport Constants
from cyloss._core.problem cimport Problem, Resources, is_loss


# A variant's formulas, compiled into their loops. What does not apply to it is NULL.
ctypedef struct Kernel:
    EvaluateTile evaluate_tile  # elementwise
    RunPhase run_phase  # class-axis
    RunPhase for_plain_labels  # a leaner one, if there are labels and no smoothing
    RunPhase prepass
    EmitHessians emit_hessians

ctypedef struct Job:
    const Problem* problem
    const Resources* resources
    const void* tiling  # a class-axis problem's Tiling
    Kernel kernel
    Constants constants
    real weight_scale  # multiplies every weight; see _core/scales.pxd
    real value_scale, gradient_scale
    int threads
    bint streams  # the result is made in a buffer, and then written past the caches
    Py_ssize_t task_size  # in positions
    char* workspaces  # one for each thread
    Py_ssize_t workspace_bytes
    char* task_results  # where threads leave them


cdef inline bint overwrites_unchecked_input(const Problem* problem) noexcept nogil:
    cdef const char* prediction = problem.prediction.data
    return is_loss(&problem.settings) and prediction in (
        problem.result.data, problem.values.data, problem.hessian.data
    )
