# The divisor of a loss, and the factors that follow from it, for both devices.
#
# Huge or tiny weights cancel in a mean. So that their products stay in range until they do,
# kernels multiply them by powers of two, the units, which the divisor then contains as well.
# Where no pair of units is enough, the weights are rescaled one by one: _host/rescaling.pxd.
from libc.math cimport INFINITY, frexp, ilogb, ldexp

from cyloss._lowering cimport unweighted_cost
from cyloss._problem cimport FLOAT32, MEAN, Problem, Settings, is_elementwise, stored_weight


ctypedef struct Scales:
    double unit
    double divisor  # 0 makes the loss and its gradient 0
    double value_scale, gradient_scale

# What a mean's divisor is the sum of.
cdef enum WeightSum:
    NO_SUM  # it follows from the options and the shape
    SAMPLE_WEIGHTS  # each times its label's class weight, if there are labels
    ELEMENT_WEIGHTS  # of the elements that are not ignored
    KEPT_ELEMENTS  # the count of dense targets that are not
    ELEMENTS_OF_ROWS  # that are not ignored. The loss's own kernel knows which labels matter

# Of the class weights above 0. The smallest need be right only if it is below `tiny_weight`.
ctypedef struct WeightRange:
    double smallest, largest


cdef inline int largest_exponent(bint in_double) noexcept nogil:
    return 1022 if in_double else 126


cdef inline double tiny_weight(bint in_double) noexcept nogil:
    """Below it, a class weight times a small loss may flush before a sample weight lifts it."""
    return 2.0 ** -511 if in_double else 2.0 ** -63


cdef inline double huge_weight(bint in_double) noexcept nogil:
    """Up to it, what flushes is too little to show in a divisor of at least its inverse."""
    return 2.0 ** 255 if in_double else 2.0 ** 31


cdef inline int class_exponent_for(
    const Settings* settings, double largest_weight, bint in_double
) noexcept nogil:
    cdef int exponent = ilogb(largest_weight) if largest_weight > 0 else 0
    if unweighted_cost(settings) != 0:  # which is scaled with them, and must not overflow
        exponent = max(exponent, min(ilogb(unweighted_cost(settings)), 0))
    # Scaling down would flush small weights, so it is kept to what overflow demands.
    return -exponent if exponent < 0 else min(largest_exponent(in_double) // 2 - exponent, 0)


cdef inline double class_unit_for(
    const Settings* settings, double largest_weight, bint in_double
) noexcept nogil:
    cdef int exponent = class_exponent_for(settings, largest_weight, in_double)
    return 1 if settings.rescaling.active else ldexp(1, min(exponent, largest_exponent(in_double)))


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


cdef inline bint needs_rescaling(
    const Settings* settings, double weight_sum, WeightRange classes, bint in_double
) noexcept nogil:
    """`weight_sum` is that sum. If it is 0, the weights may all have flushed."""
    cdef bint is_tiny = classes.smallest < tiny_weight(in_double)
    cdef double normalizer = settings.numbers.normalizer
    cdef double divisor = weight_sum if divides_by_weights(settings) else normalizer
    if settings.rescaling.active or not (divides_by_weights(settings) or normalizer > 0):
        return False
    return (settings.weight_counts or classes.largest > 0 or is_tiny) and (
        settings.normalizer_exponent != 0 or divisor < 1 / huge_weight(in_double)
        or not divisor * class_unit_for(settings, classes.largest, in_double) < INFINITY
        or is_tiny or classes.largest > huge_weight(in_double)
    )


cdef inline Scales scales_for(
    const Settings* settings, Py_ssize_t count, bint weighted, bint in_double,
    double weight_sum, double class_unit,
) noexcept nogil:
    cdef int exponent = 0, limit = largest_exponent(in_double)
    cdef double unit = 1, divisor = settings.numbers.normalizer
    if divides_by_weights(settings):
        divisor = weight_sum
    elif divisor < 0:
        divisor = count if settings.reduction == MEAN else 1
    # A sum over labels has the unit in it. Even multiplying by 1 would flush a subnormal.
    if class_unit != 1 and not (divides_by_weights(settings) and settings.has_labels):
        divisor *= class_unit
    if divisor == 0:
        return Scales(1, 0, 0, 0)
    if weighted or not 1e-18 < divisor < 1e18:
        if divisor < 1:
            exponent = -1 - ilogb(divisor)
        elif divisor > 2 * count:
            exponent = -ilogb(divisor / max(count, 1))
        exponent = max(-limit, min(exponent, limit))
        unit, divisor = ldexp(1, exponent), ldexp(divisor, exponent)
    return Scales(unit, divisor, 1 / divisor, settings.grad_output / divisor)


cdef inline double rescaled_class_weight(const Problem* problem, Py_ssize_t column) noexcept nogil:
    cdef double weight = stored_weight(&problem.class_weight, 0, column)
    cdef int exponent
    if problem.settings.rescaling.folds:
        return 2 * frexp(weight, &exponent)
    return ldexp(weight, problem.settings.rescaling.class_exponent)


cdef inline double rescaled_weight(
    const Problem* problem, Py_ssize_t position, Py_ssize_t label
) noexcept nogil:
    """`label` is negative if it names no class. One that saturates overflows with its unit."""
    cdef double weight = stored_weight(&problem.weight, position, 0)
    cdef int exponent = 1
    if problem.settings.has_labels and label < 0:
        return weight != 0  # all that the check of a label asks
    if problem.settings.rescaling.folds:
        frexp(stored_weight(&problem.class_weight, 0, label), &exponent)
    return min(
        ldexp(weight, problem.settings.rescaling.weight_exponent + exponent - 1),
        2.0 ** 1023 if problem.prediction.dtype > FLOAT32 else 2.0 ** 127,
    )
