"""Runs a problem on the CPU. setup.py compiles this once for each instruction set and precision.

`run` picks a kernel from formulas/, which holds the mathematics. tiling/ cuts the problem into
tasks and tiles, io/ presents each tile as contiguous `real`s, and loops/ applies the formulas.
"""
from cpython.pycapsule cimport PyCapsule_New
from libc.stdlib cimport free, malloc

from cyloss._kernels.formulas.binary cimport find_binary_kernel
from cyloss._kernels.formulas.distillation cimport find_distillation_kernel
from cyloss._kernels.formulas.entropy cimport find_entropy_kernel
from cyloss._kernels.formulas.focal cimport find_focal_kernel
from cyloss._kernels.formulas.logsumexp cimport find_logsumexp_kernel
from cyloss._kernels.formulas.probability_losses cimport find_probability_kernel
from cyloss._kernels.formulas.softmax cimport find_softmax_kernel
from cyloss._kernels.formulas.softmax_losses cimport find_softmax_loss_kernel
from cyloss._kernels.formulas.tempered_losses cimport find_tempered_kernel
from cyloss._kernels.job cimport Job, Kernel, overwrites_unchecked_input
from cyloss._kernels.loops.class_formulas cimport MAX_SUMS
from cyloss._kernels.loops.elementwise cimport ELEMENT_TILE
from cyloss._kernels.tiling.divisor cimport set_scales, sum_of_weights
from cyloss._kernels.tiling.element_tiles cimport (
    ElementBuffers, element_loop, map_lone_batch, map_loop,
)
from cyloss._kernels.tiling.lone_row cimport run_as_lone_row
from cyloss._kernels.tiling.sample_tiles cimport sample_loop
from cyloss._kernels.tiling.tasks cimport MAX_TASKS, PartialSum, run_ranges, task_size_for
from cyloss._kernels.tiling.tile_sizes cimport Tiling, choose_tiling, should_bypass_cache
from cyloss._kernels.vector cimport BATCH, CACHE_LINE, real, round_up
from cyloss._core.lowering cimport (
    Constants, constants_of, has_plain_labels, labels_decide_validity, variant_of,
)
from cyloss._core.operations cimport ELEMENTWISE_MAP
from cyloss._core.problem cimport (
    BAD_INPUT, DONE, NO_KERNEL, NO_MEMORY, Problem, Resources, Status, is_elementwise, is_loss,
)
from cyloss._core.scales cimport SAMPLE_WEIGHTS


cdef enum:
    THREAD_WORKSPACE = 1 << 19  # bytes, at most; about a second-level cache
    ALL_THREADS = 12 << 20  # bytes for the workspaces and stacks of all threads together
    THREAD_STACK = 24 << 10  # bytes of stack that a thread touches


cdef inline bint find_kernel(
    const Problem* problem, const Constants* k, Kernel* kernel
) noexcept nogil:
    """Asks each file of formulas for the problem's kernel. Returns False if none has it."""
    cdef int code = problem.settings.operation | variant_of(&problem.settings)
    kernel[0] = Kernel(NULL, NULL, NULL, NULL, NULL, NULL)
    find_binary_kernel(code, kernel)
    find_distillation_kernel(code, kernel)
    find_entropy_kernel(code, kernel)
    find_focal_kernel(code, kernel)
    find_logsumexp_kernel(code, kernel)
    find_probability_kernel(code, kernel)
    find_softmax_kernel(code, kernel)
    find_softmax_loss_kernel(code, kernel)
    find_tempered_kernel(code, k, kernel)
    if kernel.for_plain_labels != NULL and has_plain_labels(&problem.settings):
        kernel.run_phase = kernel.for_plain_labels
    if is_elementwise(&problem.settings):
        return kernel.evaluate_tile != NULL
    return kernel.run_phase != NULL and (
        kernel.emit_hessians != NULL or problem.hessian.data == NULL
    )


cdef inline double run_loop(const Job* job, bint* bad) noexcept nogil:
    """Runs the kernel over all positions, and returns the sum of their values."""
    if is_elementwise(&job.problem.settings):
        return run_ranges(
            job, element_loop if is_loss(&job.problem.settings) else map_loop, job.problem.count,
            job.task_size, job.threads, bad,
        )
    return run_ranges(
        job, sample_loop, job.problem.count, job.task_size,
        1 if (<const Tiling*>job.tiling).splits_classes else job.threads, bad,
    )


cdef void check_without_writing(const Job* job, bint* bad) noexcept nogil:
    """Sets `bad` if the input is invalid, and leaves every output untouched."""
    cdef Problem problem = job.problem[0]
    cdef Job dry_run = job[0]
    if not labels_decide_validity(&problem.settings):
        problem.values.data = problem.result.data = problem.hessian.data = NULL
        dry_run.problem = &problem
        run_loop(&dry_run, bad)
    elif problem.settings.has_labels or problem.weight.data != NULL:
        sum_of_weights(job, SAMPLE_WEIGHTS, bad)


cdef inline Status run_job(Job* job, double* loss) noexcept nogil:
    """Finds the divisor, runs the kernel, and sets `loss` to the reduced loss."""
    cdef const Problem* problem = job.problem
    cdef double divisor, total
    cdef bint bad = False
    cdef Status status = set_scales(job, &divisor)
    if status != DONE:
        return status
    if problem.settings.only_divisor:
        loss[0] = divisor
        return DONE
    if overwrites_unchecked_input(problem):
        check_without_writing(job, &bad)
    if bad:
        return BAD_INPUT
    total = run_loop(job, &bad)
    loss[0] = total / divisor if divisor != 0 else 0
    return BAD_INPUT if bad else DONE


cdef Status run_tiled(Job* job, const Resources* resources, double* loss) noexcept nogil:
    """Chooses the tiling and the thread count, provides the workspaces, and runs the job."""
    cdef const Problem* problem = job.problem
    cdef Py_ssize_t budget = resources.workspace_bytes - CACHE_LINE, result_bytes = 0
    cdef char* memory = resources.workspace
    cdef bint elementwise = is_elementwise(&problem.settings)
    cdef Status status
    cdef Tiling tiling
    job.resources, job.tiling, job.weight_scale = resources, &tiling, 1
    job.threads = resources.threads
    if memory == NULL:
        budget = min(<int>THREAD_WORKSPACE, ALL_THREADS // job.threads - THREAD_STACK)
    job.nontemporal = should_bypass_cache(problem)
    if elementwise:
        job.task_size = task_size_for(problem.count, 1, ELEMENT_TILE)
        job.workspace_bytes = round_up(sizeof(ElementBuffers), CACHE_LINE)
    else:
        choose_tiling(job, budget, &tiling)
        if tiling.splits_classes:
            result_bytes = tiling.wave * MAX_SUMS * tiling.state_pitch * sizeof(real)
    if job.threads > 1:
        # With many hundreds of threads, even the smallest workspaces would exceed ALL_THREADS.
        job.threads = min(job.threads, ALL_THREADS // (job.workspace_bytes + THREAD_STACK))
        result_bytes = max(result_bytes, <Py_ssize_t>(MAX_TASKS * sizeof(PartialSum)))
    if memory == NULL or job.threads > 1 or job.workspace_bytes > budget:
        memory = <char*>malloc(job.threads * job.workspace_bytes + result_bytes + CACHE_LINE)
        if memory == NULL:
            return NO_MEMORY
    job.workspaces = memory + -<size_t>memory % CACHE_LINE
    job.task_results = job.workspaces + job.threads * job.workspace_bytes
    status = run_job(job, loss)
    if memory != resources.workspace:
        free(memory)
    return status


cdef Status run(const Problem* problem, const Resources* resources, double* loss) noexcept nogil:
    cdef bint bad
    cdef Job job
    job.problem = problem
    job.constants = constants_of(&problem.settings, problem.classes, sizeof(real) == 8)
    if not find_kernel(problem, &job.constants, &job.kernel):
        return NO_KERNEL
    if run_as_lone_row(&job, loss, &bad):
        return BAD_INPUT if bad else DONE
    if problem.settings.kind == ELEMENTWISE_MAP and problem.result.data == NULL:
        return DONE  # a C caller may leave out any output
    if problem.settings.kind == ELEMENTWISE_MAP and 0 < problem.count <= BATCH:
        map_lone_batch(&job)
        return DONE
    return run_tiled(&job, resources, loss)


cdef public void* cyloss_kernels() noexcept nogil:
    """Returns `run`. setup.py adds each build's name to this one, so that libcyloss links all."""
    return <void*>run


entry_point = PyCapsule_New(cyloss_kernels(), NULL, NULL)
