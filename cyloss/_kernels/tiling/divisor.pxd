# Sums the weights into the mean's divisor, and sets a job's scales from it.
from libc.stdint cimport int64_t

from cyloss._kernels.io.labels cimport LABEL_TILE, copy_plain_labels, expand_labels, read_labels
from cyloss._kernels.io.weights cimport (
    is_unweighted, leave_out_ignored, read_weights, scan_class_weights, weigh_samples,
)
from cyloss._kernels.job cimport Job
from cyloss._kernels.loops.elementwise cimport ELEMENT_TILE
from cyloss._kernels.tiling.element_tiles cimport ElementBuffers, sum_of_batches
from cyloss._kernels.tiling.tasks cimport (
    PartialSum, RangeLoop, accumulate, run_ranges, task_size_for,
)
from cyloss._kernels.vector cimport (
    BATCH, LANES, divide_up, load, real, round_up, wide_add, wide_clear, wide_sum, wide_total,
)
from cyloss._core.lowering cimport set_class_weight_scale
from cyloss._core.problem cimport (
    BAD_INPUT, DONE, EXTREME_WEIGHTS, THREAD_ELEMENTS, Problem, Settings, Status, is_double,
)
from cyloss._core.scales cimport (
    ELEMENTS_OF_ROWS, ELEMENT_WEIGHTS, KEPT_ELEMENTS, Scales, WeightRange, WeightSum,
    class_weight_scale_for, divides_by_weights, needs_rescaling, scales_for, weight_sum_of,
)


cdef inline void sum_sample_weights(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, PartialSum* partial_sum
) noexcept nogil:
    """Sums the weights of the samples not ignored, each times its label's class weight."""
    cdef const Problem* problem = job.problem
    cdef real[LABEL_TILE + LANES] weights, label_weights
    cdef int64_t[LABEL_TILE] labels
    cdef Py_ssize_t i, count
    cdef wide_sum total
    cdef bint ignored_or_bad
    if is_unweighted(problem) and copy_plain_labels(problem, first, last - first, NULL):
        partial_sum.total += last - first
        return
    while first < last:
        count = min(<Py_ssize_t>LABEL_TILE, last - first)
        ignored_or_bad = problem.settings.has_labels and read_labels(problem, first, count, labels)
        if is_unweighted(problem) and not ignored_or_bad:
            partial_sum.total += count
        else:
            partial_sum.bad |= weigh_samples(
                job, first, count, labels, ignored_or_bad, weights, label_weights
            )
            wide_clear(&total)
            for i in range(divide_up(count, LANES)):
                wide_add(&total, load(weights + i * LANES) * load(label_weights + i * LANES))
            accumulate(partial_sum, wide_total(&total))
        first += count


cdef inline void sum_element_weights(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* workspace, PartialSum* partial_sum
) noexcept nogil:
    """Sums the weights of the elements that are not ignored."""
    cdef ElementBuffers* buffers = <ElementBuffers*>workspace
    cdef Py_ssize_t count
    while first < last:
        count = min(<Py_ssize_t>ELEMENT_TILE, last - first)
        partial_sum.bad |= read_weights(
            &job.problem.weight, first, count, job.weight_scale, buffers.weights
        )
        if job.problem.settings.has_labels:
            expand_labels(job.problem, first, count, buffers.t, buffers.weights)
        elif job.problem.settings.has_ignored_target:
            leave_out_ignored(job.problem, first, count, buffers.t, buffers.weights)
        accumulate(partial_sum, sum_of_batches(buffers.weights, round_up(count, BATCH)))
        first += count


cdef inline double sum_of_weights(const Job* job, WeightSum which, bint* bad) noexcept nogil:
    """Returns the sum that `which` names, with the weight scales multiplied in.

    Invalid weights, or labels of a class-axis loss, set `bad`. A sum that only counts elements
    leaves all checks to the main loop.
    """
    cdef Py_ssize_t count = job.problem.count, per_sample = 1
    cdef RangeLoop loop = sum_sample_weights
    cdef Problem unweighted
    cdef Job rows
    cdef bint checked_later = False
    if which == ELEMENT_WEIGHTS or which == KEPT_ELEMENTS:
        loop = sum_element_weights
    if which == KEPT_ELEMENTS or which == ELEMENTS_OF_ROWS:
        unweighted, rows = job.problem[0], job[0]
        unweighted.weight.data = NULL
        rows.problem, job, bad = &unweighted, &rows, &checked_later
    if which == ELEMENTS_OF_ROWS and count:
        per_sample, count = unweighted.classes, count // unweighted.classes
    # Use all the threads or one, because GNU OpenMP ends the threads that a smaller team omits.
    return per_sample * run_ranges(
        job, loop, count, task_size_for(count, 1, LABEL_TILE),
        job.threads if count >= 2 * THREAD_ELEMENTS else 1, bad,
    )


cdef inline Status set_scales(Job* job, double* divisor) noexcept nogil:
    """Sets the job's scales and the loss's divisor.

    The divisor includes the weight scales, so that they cancel in the loss. With `only_divisor`,
    the divisor is unscaled and the job's scales are not set.
    """
    cdef const Problem* problem = job.problem
    cdef const Settings* settings = &problem.settings
    cdef WeightRange classes = WeightRange(1, 0)
    cdef double weight_sum = 0
    cdef bint bad = False
    cdef Scales scales
    if problem.class_weight.data != NULL:
        if scan_class_weights(problem, &classes):
            return BAD_INPUT
        if not settings.rescaling.active:
            set_class_weight_scale(&job.constants, class_weight_scale_for(
                classes.largest, settings.numbers.z_loss, sizeof(real) == 8
            ))
    if divides_by_weights(settings):
        weight_sum = sum_of_weights(job, weight_sum_of(settings), &bad)
    if bad:
        return BAD_INPUT
    if needs_rescaling(
        settings, weight_sum, classes, job.constants.class_weight_scale,
        is_double(problem.prediction.dtype),
    ):
        return EXTREME_WEIGHTS
    if settings.only_divisor:
        divisor[0] = weight_sum / (job.constants.class_weight_scale if settings.has_labels else 1)
        return DONE if weight_sum == 0 or 1e-250 < divisor[0] < 1e250 else EXTREME_WEIGHTS
    scales = scales_for(
        settings, problem.count, not is_unweighted(problem) or problem.pos_weight.data != NULL,
        sizeof(real) == 8, weight_sum, job.constants.class_weight_scale,
    )
    job.weight_scale, divisor[0] = <real>scales.weight_scale, scales.divisor
    job.value_scale, job.gradient_scale = <real>scales.value_scale, <real>scales.gradient_scale
    return DONE
