# Reads and checks weights, and applies them and the divisor to values and gradients.
from libc.stdint cimport INT64_MAX, int64_t

from cyloss._kernels.io.conversion cimport (
    ANY_NUMBER, NONNEGATIVE, UNIT_INTERVAL, Domain, fill, in_place, pad_batch, view_positions,
    write_positions,
)
from cyloss._kernels.io.labels cimport LABEL_TILE, gather_labelled
from cyloss._kernels.job cimport Job
from cyloss._kernels.vector cimport (
    BATCH, LANES, REAL_MAX, any_lane, divide_up, equal, less, load, mask, max_of_lanes, maximum,
    no_lanes, nonzero, only, outside, real, round_up, splat, store, term, unless, vec,
)
from cyloss._core.problem cimport (
    BAD_LABEL, IGNORED, Axis, Operand, Problem, is_double, stored_weight, whole_classes,
)
from cyloss._core.scales cimport WeightRange, rescaled_class_weight, rescaled_weight, tiny_weight


cdef inline bint read_factors(
    const Operand* operand, Py_ssize_t first, Py_ssize_t count, Domain domain, real weight_scale,
    real* weights,
) noexcept nogil:
    """Reads weights (1 if absent) times `weight_scale`. Returns True if any is outside `domain`.

    The last batch is padded with zeros.
    """
    cdef real highest = 1 if domain == UNIT_INTERVAL else REAL_MAX
    cdef const real* source
    cdef mask bad = no_lanes()
    cdef Py_ssize_t i
    if operand.data == NULL:
        fill(weights, count, weight_scale)
        pad_batch(weights, count)
        return False
    source = view_positions(operand, first, count, domain, weights)
    for i in range(divide_up(count, LANES)):
        bad |= outside(load(source + i * LANES), 0, highest)
        store(weights + i * LANES, load(source + i * LANES) * splat(weight_scale))
    return any_lane(bad)


cdef inline bint read_weights(
    const Operand* operand, Py_ssize_t first, Py_ssize_t count, real weight_scale, real* weights
) noexcept nogil:
    return read_factors(operand, first, count, NONNEGATIVE, weight_scale, weights)


cdef inline void leave_out_ignored(
    const Problem* problem, Py_ssize_t first, Py_ssize_t count, real* targets, real* weights
) noexcept nogil:
    """Reads dense targets, and zeroes each ignored target and its weight."""
    cdef const real* source = view_positions(&problem.target, first, count, ANY_NUMBER, targets)
    cdef vec t, ignored = splat(<real>problem.settings.ignored_target)
    cdef mask is_ignored
    cdef Py_ssize_t i
    for i in range(round_up(count, BATCH) // LANES):
        t = load(source + i * LANES)
        is_ignored = equal(t, ignored) | ~(equal(t, t) | equal(ignored, ignored))
        store(targets + i * LANES, unless(is_ignored, t))
        store(weights + i * LANES, unless(is_ignored, load(weights + i * LANES)))


cdef inline bint scan_class_weights(const Problem* problem, WeightRange* found) noexcept nogil:
    """Finds the range of the positive class weights. Returns True if any weight is invalid."""
    cdef real[LABEL_TILE + LANES] weights
    cdef Axis axis = Axis(
        whole_classes(&problem.settings, problem.classes), problem.class_weight.class_stride
    )
    cdef Operand operand = Operand(
        problem.class_weight.data, problem.class_weight.dtype, 1, &axis, 0
    )
    cdef vec largest = splat(0)
    cdef vec tiny = splat(<real>tiny_weight(is_double(problem.prediction.dtype)))
    cdef Py_ssize_t i, at, count, first = 0
    cdef double stored
    while first < axis.length:
        count = min(<Py_ssize_t>LABEL_TILE, axis.length - first)
        if read_weights(&operand, first, count, 1, weights):
            return True
        for i in range(divide_up(count, LANES)):
            largest = maximum(largest, load(weights + i * LANES))
            if any_lane(less(load(weights + i * LANES), tiny)):  # a 0 may be a flushed weight
                for at in range(first + i * LANES, first + min((i + 1) * LANES, count)):
                    stored = stored_weight(&operand, at, 0)
                    found.smallest = stored if 0 < stored < found.smallest else found.smallest
        first += LABEL_TILE
    found.largest = max_of_lanes(largest)
    return False


cdef inline void rescale_weights(
    const Job* job, Py_ssize_t first, Py_ssize_t count, const int64_t* labels, real* weights,
    real* label_weights,
) noexcept nogil:
    """Reads the weights again, rescaling each. `labels` is NULL except for a class-axis loss."""
    cdef Py_ssize_t i
    cdef int64_t label
    for i in range(count):
        label = 0 if labels == NULL else labels[i]
        weights[i] = <real>rescaled_weight(job.problem, first + i, label) * job.weight_scale
        if labels != NULL and label >= 0:
            label_weights[i] = <real>rescaled_class_weight(job.problem, label)


cdef inline bint is_unweighted(const Problem* problem) noexcept nogil:
    return problem.weight.data == NULL and problem.class_weight.data == NULL


cdef inline bint weigh_samples(
    const Job* job, Py_ssize_t first, Py_ssize_t count, const int64_t* labels, bint ignored_or_bad,
    real* weights, real* label_weights,
) noexcept nogil:
    """Reads each sample's weight and its label's class weight. Returns True on bad input.

    An ignored sample gets weight 0. `ignored_or_bad` is what `read_labels` returned.
    """
    cdef const Problem* problem = job.problem
    cdef bint bad = read_weights(&problem.weight, first, count, job.weight_scale, weights)
    cdef Py_ssize_t i
    fill(label_weights, count, 1)
    if problem.settings.rescaling.active:
        rescale_weights(
            job, first, count, labels if problem.settings.has_labels else NULL, weights,
            label_weights,
        )
    elif problem.settings.has_labels and problem.class_weight.data != NULL:
        gather_labelled(&problem.class_weight, first, count, labels, INT64_MAX, label_weights)
        for i in range(count):
            label_weights[i] *= job.constants.class_weight_scale
    if ignored_or_bad:
        for i in range(count):
            bad |= (labels[i] == BAD_LABEL) & (weights[i] != 0)
            weights[i] = 0 if labels[i] == IGNORED else weights[i]
    return bad


cdef inline void gradient_scales(
    const Operand* grad_output, real factor, Py_ssize_t first, Py_ssize_t count,
    const real* weights, real* scales,
) noexcept nogil:
    """Computes each gradient's multiplier. A weight of 0 gives 0, whatever grad_output holds."""
    cdef const real* upstream = NULL
    cdef Py_ssize_t i
    cdef vec weight, scale
    if grad_output.data != NULL:
        upstream = view_positions(grad_output, first, count, ANY_NUMBER, scales)
    for i in range(divide_up(count, LANES)):
        weight = load(weights + i * LANES)
        scale = weight * splat(factor)
        if upstream != NULL:
            scale *= load(upstream + i * LANES)
        store(scales + i * LANES, only(nonzero(weight), scale))


cdef inline void write_values(
    const Job* job, Py_ssize_t first, Py_ssize_t count, real* values
) noexcept nogil:
    """Writes unreduced values, times the job's value scale. It may overwrite `values`."""
    cdef real* scaled = in_place(&job.problem.values, first, count, values)
    cdef vec scale = splat(job.value_scale)
    cdef Py_ssize_t i
    for i in range(divide_up(count, LANES)):
        store(scaled + i * LANES, term(scale, load(values + i * LANES)))
    if scaled == values:
        write_positions(&job.problem.values, first, count, values)
