# The divisor of a loss, and the factors that follow from it, for both devices.
#
# Huge or tiny weights cancel in a mean. So that their products stay in range until they do,
# kernels multiply them by powers of two, the units, which the divisor then contains as well.
# Where no pair of units is enough, the weights are rescaled one by one: _host/rescaling.pxi.
from libc.math cimport INFINITY, frexp, ilogb, ldexp

from cyloss._problem cimport FLOAT32, MEAN, Problem, Settings, stored_weight

ctypedef struct Scales:
    double unit
    double divisor  # 0 makes the loss and its gradient 0
    double value, gradient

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
    const Settings* options, double largest_weight, bint in_double
) noexcept nogil:
    cdef int exponent = ilogb(largest_weight) if largest_weight > 0 else 0
    if options.z_loss != 0:  # which is scaled with them, and must not overflow
        exponent = max(exponent, min(ilogb(options.z_loss), 0))
    # Scaling down would flush small weights, so it is kept to what overflow demands.
    return -exponent if exponent < 0 else min(largest_exponent(in_double) // 2 - exponent, 0)


cdef inline double class_unit_for(
    const Settings* options, double largest_weight, bint in_double
) noexcept nogil:
    cdef int exponent = class_exponent_for(options, largest_weight, in_double)
    return 1 if options.rescaling.active else ldexp(1, min(exponent, largest_exponent(in_double)))


cdef inline bint divides_by_weights(const Settings* options) noexcept nogil:
    """Whether the divisor takes a pass over the labels and weights."""
    return (
        options.reduction == MEAN
        and options.normalizer < 0
        and (options.weight_counts or options.has_labels)
    )


cdef inline bint needs_rescaling(
    const Settings* options, double weight_sum, WeightRange classes, bint in_double
) noexcept nogil:
    """`weight_sum` is what that pass found. If it is 0, the weights may all have flushed."""
    cdef bint is_tiny = classes.smallest < tiny_weight(in_double)
    cdef double divisor = weight_sum if divides_by_weights(options) else options.normalizer
    if options.rescaling.active or not (divides_by_weights(options) or options.normalizer > 0):
        return False
    return (options.weight_counts or classes.largest > 0 or is_tiny) and (
        options.normalizer_exponent != 0 or divisor < 1 / huge_weight(in_double)
        or not divisor * class_unit_for(options, classes.largest, in_double) < INFINITY
        or is_tiny or classes.largest > huge_weight(in_double)
    )


cdef inline Scales scales_for(
    const Settings* options, Py_ssize_t count, bint weighted, bint in_double,
    double weight_sum, double class_unit,
) noexcept nogil:
    cdef int exponent = 0, limit = largest_exponent(in_double)
    cdef double unit = 1, divisor = options.normalizer
    if divides_by_weights(options):
        divisor = weight_sum
    elif divisor < 0:
        divisor = count if options.reduction == MEAN else 1
    # A sum over labels has the unit in it. Even multiplying by 1 would flush a subnormal.
    if class_unit != 1 and not (divides_by_weights(options) and options.has_labels):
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
    return Scales(unit, divisor, 1 / divisor, options.grad_output / divisor)


cdef inline double rescaled_class_weight(const Problem* problem, Py_ssize_t column) noexcept nogil:
    cdef double weight = stored_weight(&problem.class_weight, 0, column)
    cdef int exponent
    if problem.options.rescaling.folds:
        return 2 * frexp(weight, &exponent)
    return ldexp(weight, problem.options.rescaling.class_exponent)


cdef inline double rescaled_weight(
    const Problem* problem, Py_ssize_t position, Py_ssize_t label
) noexcept nogil:
    """`label` is negative if it names no class. One that saturates overflows with its unit."""
    cdef double weight = stored_weight(&problem.weight, position, 0)
    cdef int exponent = 1
    if problem.options.has_labels and label < 0:
        return weight != 0  # all that the check of a label asks
    if problem.options.rescaling.folds:
        frexp(stored_weight(&problem.class_weight, 0, label), &exponent)
    return min(
        ldexp(weight, problem.options.rescaling.weight_exponent + exponent - 1),
        2.0 ** 1023 if problem.prediction.dtype > FLOAT32 else 2.0 ** 127,
    )
