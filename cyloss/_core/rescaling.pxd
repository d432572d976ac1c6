# Handles weights, or products of weights, that the working precision cannot hold. This is rare.
#
# The divisor is summed with a separate exponent. The call then runs again with a normalizer near 1,
# and each weight is scaled to match before it is rounded (see `rescaled_weight` in scales.pxd).
from libc.math cimport frexp, ldexp
from libc.stdint cimport int64_t

from cyloss._core.bad_input cimport is_ignored_target, label_at, sample_of
from cyloss._core.lowering cimport only_label_counts, set_class_exponent
from cyloss._core.problem cimport (
    BOOL, IGNORED, Problem, Rescaling, Settings, is_double, is_elementwise, stored_weight,
    whole_classes,
)
from cyloss._core.scales cimport class_weight_exponent


# A sum of any size: fraction * 2^exponent. `carry` is the rounding error of Kahan's summation.
ctypedef struct WideSum:
    double fraction, carry
    int exponent


cdef inline void add_product(WideSum* total, double a, double b) noexcept nogil:
    """Adds `a * b` to the sum, which takes the exponent of its largest term if that is extreme."""
    cdef int a_exponent, b_exponent, exponent = 0
    cdef double before, term = a * b
    if not 1e-200 < term < 1e200:
        term = frexp(a, &a_exponent) * frexp(b, &b_exponent)
        exponent = a_exponent + b_exponent
    if term == 0:
        return
    if exponent > total.exponent or total.fraction == 0:
        total.fraction = ldexp(total.fraction, total.exponent - exponent)
        total.carry = ldexp(total.carry, total.exponent - exponent)
        total.exponent = exponent
    elif exponent < total.exponent:
        term = ldexp(term, exponent - total.exponent)
    before, term = total.fraction, term + total.carry
    total.fraction += term
    total.carry = term - (total.fraction - before)


cdef inline int64_t label_of_position(const Problem* problem, Py_ssize_t position) noexcept nogil:
    """Returns a position's label, or a negative number to leave it out. A dense target gives 0."""
    if not problem.settings.has_labels:
        return IGNORED if is_ignored_target(problem, position) else 0
    return label_at(
        problem, sample_of(problem, position) if is_elementwise(&problem.settings) else position
    )


cdef inline WideSum mean_divisor(const Problem* problem) noexcept nogil:
    """Sums the weights that a mean divides by, on one thread, without overflow or underflow."""
    cdef bint by_class = problem.settings.has_labels and problem.class_weight.data != NULL
    cdef WideSum total = WideSum(0, 0, 0)
    cdef Py_ssize_t position
    cdef int64_t label
    cdef double weight
    for position in range(problem.count):
        weight = stored_weight(&problem.weight, position, 0)
        label = label_of_position(problem, position) if weight != 0 else IGNORED
        if label >= 0:
            add_product(
                &total, weight, stored_weight(&problem.class_weight, 0, label) if by_class else 1
            )
    return total


cdef inline int class_exponent_of(const Problem* problem) noexcept nogil:
    cdef double largest = 0
    cdef Py_ssize_t column
    for column in range(whole_classes(&problem.settings, problem.classes)):
        largest = max(largest, stored_weight(&problem.class_weight, 0, column))
    return class_weight_exponent(
        largest, problem.settings.numbers.z_loss, is_double(problem.prediction.dtype)
    )


cdef inline void rescale(Problem* problem) noexcept nogil:
    """Changes the problem's settings to those of the second run, which rescales each weight."""
    cdef Settings* settings = &problem.settings
    cdef WideSum divisor = WideSum(settings.numbers.normalizer, 0, settings.normalizer_exponent)
    cdef Rescaling* rescaling = &settings.rescaling
    cdef bint are_integers
    cdef int exponent
    if settings.numbers.normalizer < 0:
        # Integer or bool weights are extreme only if they add up to 0, as a mask may.
        are_integers = problem.class_weight.data == NULL and problem.weight.dtype >= BOOL
        divisor = WideSum(0, 0, 0) if are_integers else mean_divisor(problem)
    # A normalizer in [1/4, 1/2) makes `weight_scale` 2, which `rescaled_weight` relies on.
    settings.numbers.normalizer = frexp(divisor.fraction, &exponent) / 2
    settings.normalizer_exponent = 0
    rescaling.active = divisor.fraction != 0
    if rescaling.active and problem.class_weight.data != NULL:
        rescaling.moves_class_exponent = only_label_counts(settings)
        if not rescaling.moves_class_exponent:
            set_class_exponent(settings, class_exponent_of(problem))
    rescaling.weight_exponent = -(divisor.exponent + exponent + 1) - rescaling.class_exponent
