# Works out what a loss is divided by, and the scale factors that follow from that divisor.
#
# Huge or tiny weights cancel in a mean, but their products could overflow or underflow first. So
# the kernels multiply all weights by one power of two, and all class weights by another, and the
# divisor is multiplied by both. Where no such pair is enough, rescaling.pxd scales the weights one
# by one. The arithmetic is in scales.h, which the GPU's kernels include too.
from libc.math cimport frexp, ldexp

from cyloss._core.problem cimport MEAN, Problem, Settings, is_double, is_elementwise, stored_weight


cdef extern from "_core/scales.h" nogil:
    ctypedef struct Scales "LossScales":
        double weight_scale, divisor, value_scale, gradient_scale
    double tiny_weight(bint in_double)
    double huge_weight(bint in_double)
    int class_weight_exponent(double largest_weight, double z_loss, bint in_double)
    double class_weight_scale_for(double largest_weight, double z_loss, bint in_double)
    bint has_extreme_weights(
        double divisor, double least_divisor, double class_weight_scale, bint has_tiny_weight,
        double largest_weight, bint in_double,
    )
    Scales loss_scales(
        double divisor, double count, bint is_weighted, double grad_output, bint in_double
    )

# What a mean's divisor is the sum of.
cdef enum WeightSum:
    NO_SUM  # nothing: the divisor follows from the options and the shape
    SAMPLE_WEIGHTS  # the samples' weights, each times its label's class weight if there are labels
    ELEMENT_WEIGHTS  # the weights of the elements that are not ignored
    KEPT_ELEMENTS  # 1 for each dense target that is not ignored
    ELEMENTS_OF_ROWS  # 1 for each element of a row whose label is not ignored

# The range of the positive class weights. `smallest` need be exact only below `tiny_weight`.
ctypedef struct WeightRange:
    double smallest, largest


cdef inline WeightSum weight_sum_of(const Settings* settings) noexcept nogil:
    if settings.reduction != MEAN or settings.numbers.normalizer >= 0:
        return NO_SUM
    if not (settings.weight_counts or settings.has_labels):
        return KEPT_ELEMENTS if settings.has_ignored_target else NO_SUM
    if not is_elementwise(settings):
        return SAMPLE_WEIGHTS
    return ELEMENT_WEIGHTS if settings.weight_counts else ELEMENTS_OF_ROWS


cdef inline bint divides_by_weights(const Settings* settings) noexcept nogil:
    return weight_sum_of(settings) != NO_SUM


cdef inline double fixed_divisor(const Settings* settings, Py_ssize_t count) noexcept nogil:
    """Returns the divisor of a loss over `count` positions, where it is not a sum of weights."""
    if settings.numbers.normalizer >= 0:
        return settings.numbers.normalizer
    return count if settings.reduction == MEAN else 1


cdef inline bint may_rescale(const Settings* settings, bint has_class_weights) noexcept nogil:
    """Whether the call has weights that can cancel in its divisor, and has not rescaled them."""
    return (
        (divides_by_weights(settings) or settings.numbers.normalizer > 0)
        and (settings.weight_counts or has_class_weights) and not settings.rescaling.active
    )


cdef inline bint needs_rescaling(
    const Settings* settings, double weight_sum, WeightRange classes, double class_weight_scale,
    bint in_double,
) noexcept nogil:
    """Whether the CPU must rescale each weight.

    The CPU flushes subnormal results, so a `weight_sum` of 0 may stand for tiny weights.
    """
    cdef bint has_tiny_weight = classes.smallest < tiny_weight(in_double)
    return may_rescale(settings, classes.largest > 0 or has_tiny_weight) and (
        settings.normalizer_exponent != 0 or has_extreme_weights(
            weight_sum if divides_by_weights(settings) else settings.numbers.normalizer,
            1 / huge_weight(in_double), class_weight_scale, has_tiny_weight, classes.largest,
            in_double,
        )
    )


cdef inline Scales scales_for(
    const Settings* settings, Py_ssize_t count, bint is_weighted, bint in_double,
    double weight_sum, double class_weight_scale,
) noexcept nogil:
    """Returns the scales of a call. `weight_sum` is read only if the call divides by it."""
    cdef double divisor = (
        weight_sum if divides_by_weights(settings) else fixed_divisor(settings, count)
    )
    # A sum over labels includes the scale already. Even a factor of 1 would flush a subnormal.
    if class_weight_scale != 1 and not (divides_by_weights(settings) and settings.has_labels):
        divisor *= class_weight_scale
    return loss_scales(divisor, count, is_weighted, settings.grad_output, in_double)


cdef inline double rescaled_class_weight(const Problem* problem, Py_ssize_t column) noexcept nogil:
    """Reads a class weight in the second run of a call with extreme weights."""
    cdef double weight = stored_weight(&problem.class_weight, 0, column)
    cdef int exponent
    if problem.settings.rescaling.moves_class_exponent:
        return 2 * frexp(weight, &exponent)
    return ldexp(weight, problem.settings.rescaling.class_exponent)


cdef inline double rescaled_weight(
    const Problem* problem, Py_ssize_t position, Py_ssize_t label
) noexcept nogil:
    """Reads a position's weight in the second run of a call with extreme weights.

    `label` is negative if it names no class. The result is capped at the working precision's
    largest power of two, which overflows once the kernel multiplies it by `weight_scale`.
    """
    cdef double weight = stored_weight(&problem.weight, position, 0)
    cdef int exponent = 1
    if problem.settings.has_labels and label < 0:
        return weight != 0  # a bad label is an error only if its weight is not 0
    if problem.settings.rescaling.moves_class_exponent:
        frexp(stored_weight(&problem.class_weight, 0, label), &exponent)
    return min(
        ldexp(weight, problem.settings.rescaling.weight_exponent + exponent - 1),
        2.0 ** 1023 if is_double(problem.prediction.dtype) else 2.0 ** 127,
    )
