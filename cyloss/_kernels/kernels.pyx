"""Every CPU kernel. setup.py compiles this once for each instruction set and precision."""
from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY, NAN, fma, isfinite, isinf, isnan
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.stdlib cimport free, labs, malloc
from libc.string cimport memcpy, memset

from cyloss._kernels.vector cimport *
from cyloss._problem cimport *
from cyloss._scales cimport *

include "access.pxi"
include "job.pxi"
include "weights.pxi"
include "elementwise_formulas.pxi"
include "element_tile.pxi"
include "elementwise.pxi"
include "class_formulas.pxi"
include "softmax_formulas.pxi"
include "sweep.pxi"
include "along.pxi"
include "across.pxi"
include "class_operations.pxi"
include "panels.pxi"
include "tiling.pxi"
include "tile.pxi"
include "chunks.pxi"
include "class_axis.pxi"
include "lone_row.pxi"

cdef enum:
    THREAD_WORKSPACE = 1 << 19  # bytes, at most; about a second-level cache
    ALL_THREADS = 12 << 20  # for their workspaces and stacks
    THREAD_STACK = 24 << 10  # what a thread touches of its own


cdef double sum_of_weights(const Job* job, bint* bad) noexcept nogil:
    """The mean's divisor, times the units. It checks the labels and weights on the way."""
    cdef const Problem* problem = job.problem
    cdef Py_ssize_t count = problem.count, per_sample = 1
    cdef RangeLoop loop = sum_sample_weights
    cdef Problem unweighted
    cdef Job rows
    cdef bint checked_later = False
    if is_elementwise(problem.operation):
        if problem.options.weight_counts:
            loop = sum_element_weights
        elif count:
            # Focal labels alone: count the rows that are not ignored.
            unweighted, rows = problem[0], job[0]
            unweighted.weight.data = NULL
            rows.problem, job, bad = &unweighted, &rows, &checked_later
            per_sample, count = problem.classes, count // problem.classes
    # All the threads or one: GNU OpenMP ends those that a smaller team leaves over.
    return per_sample * run_ranges(
        job, loop, count, task_size_for(count, 1, WEIGHT_TILE),
        job.threads if count >= 2 * THREAD_ELEMENTS else 1, bad,
    )


cdef inline Status set_scales(Job* job, double* divisor) noexcept nogil:
    """The divisor has the units in it."""
    cdef const Problem* problem = job.problem
    cdef WeightRange classes = WeightRange(1, 0)
    cdef double weight_sum = 0
    cdef bint bad = False
    cdef Scales scales
    if problem.class_weight.data != NULL and not is_elementwise(problem.operation):
        if scan_class_weights(problem, &classes):
            return BAD_INPUT
        job.constants.class_unit = <real>class_unit_for(
            &problem.options, classes.largest, sizeof(real) == 8
        )
        job.constants.z_loss *= job.constants.class_unit
    if divides_by_weights(&problem.options):
        weight_sum = sum_of_weights(job, &bad)
    if bad:
        return BAD_INPUT
    if needs_rescaling(&problem.options, weight_sum, classes, problem.prediction.dtype > FLOAT32):
        return EXTREME_WEIGHTS
    scales = scales_for(
        &problem.options, problem.count,
        problem.weight.data != NULL or problem.class_weight.data != NULL, sizeof(real) == 8,
        weight_sum, job.constants.class_unit,
    )
    job.unit, divisor[0] = <real>scales.unit, scales.divisor
    job.value_scale, job.gradient_scale = <real>scales.value, <real>scales.gradient
    return DONE


cdef inline double run_loop(const Job* job, bint* bad) noexcept nogil:
    if is_elementwise(job.problem.operation):
        return run_ranges(job, element_loop, job.problem.count, job.task_size, job.threads, bad)
    return run_ranges(
        job, class_loop, job.problem.count, job.task_size,
        1 if (<const Tiling*>job.tiling).shared else job.threads, bad,
    )


cdef void check_without_writing(const Job* job, bint* bad) noexcept nogil:
    cdef Problem problem = job.problem[0]
    cdef Job dry_run = job[0]
    if problem.options.has_labels and problem.operation not in (CROSS_ENTROPY, SIGMOID_FOCAL_LOSS):
        sum_of_weights(job, bad)  # any prediction is valid
    else:
        problem.values.data = problem.result.data = problem.hessian.data = NULL
        dry_run.problem = &problem
        run_loop(&dry_run, bad)


cdef inline Status run_job(Job* job, double* loss) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef double divisor, total
    cdef bint bad = False
    cdef Status status = set_scales(job, &divisor)
    if status != DONE:
        return status
    if overwrites_unchecked_input(problem):
        check_without_writing(job, &bad)
    if bad:
        return BAD_INPUT
    total = run_loop(job, &bad)
    loss[0] = total / divisor if divisor != 0 else 0
    return BAD_INPUT if bad else DONE


cdef Status run_tiled(
    const Problem* problem, const Resources* resources, double* loss
) noexcept nogil:
    cdef Py_ssize_t budget = resources.workspace_bytes - CACHE_LINE, shared_bytes = 0
    cdef char* memory = resources.workspace
    cdef bint elementwise = is_elementwise(problem.operation)
    cdef Status status
    cdef Tiling tiling
    cdef Job job
    job.problem, job.resources, job.tiling = problem, resources, &tiling
    job.constants, job.unit = constants_of(problem), 1
    job.threads = threads_for(
        problem.count * (1 if elementwise else problem.classes), resources.threads
    )
    if memory == NULL:
        budget = min(<int>THREAD_WORKSPACE, ALL_THREADS // job.threads - THREAD_STACK)
    if elementwise:
        job.task_size = task_size_for(problem.count, 1, ELEMENT_TILE)
        job.workspace_bytes = round_up(sizeof(ElementBuffers), CACHE_LINE)
    else:
        choose_tiling(&job, budget, &tiling)
        if tiling.shared:
            shared_bytes = tiling.wave * MAX_SUMS * tiling.state_pitch * sizeof(real)
    if job.threads > 1:
        # Even the least workspace is too much for many hundreds of threads.
        job.threads = min(job.threads, ALL_THREADS // (job.workspace_bytes + THREAD_STACK))
        shared_bytes = max(shared_bytes, <Py_ssize_t>(MAX_TASKS * sizeof(Outcome)))
    if memory == NULL or job.threads > 1 or job.workspace_bytes > budget:
        memory = <char*>malloc(job.threads * job.workspace_bytes + shared_bytes + CACHE_LINE)
        if memory == NULL:
            return NO_MEMORY
    job.workspaces = memory + -<size_t>memory % CACHE_LINE
    job.shared = job.workspaces + job.threads * job.workspace_bytes
    status = run_job(&job, loss)
    if memory != resources.workspace:
        free(memory)
    return status


cdef inline void round_to_single(Operand* operand) noexcept nogil:
    if operand.data != NULL and operand.dtype == FLOAT64:
        operand.dtype = FLOAT64_AS_FLOAT32


cdef Status run(const Problem* problem, const Resources* resources, double* loss) noexcept nogil:
    cdef Problem rounding
    cdef bint bad
    if sizeof(real) == 8 and problem.prediction.dtype <= FLOAT32:
        # Computed in double for a softcap, yet targets and weights are rounded as for any other.
        rounding = problem[0]
        round_to_single(&rounding.weight)
        round_to_single(&rounding.class_weight)
        if not problem.options.has_labels:
            round_to_single(&rounding.target)
        problem = &rounding
    if run_as_lone_row(problem, loss, &bad):
        return BAD_INPUT if bad else DONE
    return run_tiled(problem, resources, loss)


entry_point = PyCapsule_New(<void*>run, NULL, NULL)
