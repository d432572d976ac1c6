# Finds the value that made a kernel refuse its input, since kernels only raise a flag. The
# problem's positions must be in C order, so that the search reports the first bad value.
from libc.math cimport isfinite, isnan
from libc.stdint cimport int64_t

from cyloss._core.operations cimport DENSE_TARGETS, PROBABILITIES
from cyloss._core.problem cimport (
    BAD_LABEL, INT64, LONGDOUBLE, TARGET_SLACK, UINT64, Operand, Problem, Settings, address_of,
    float_label, highest_label, integer_label, is_double, is_elementwise, read_scalar,
    stored_weight, whole_classes,
)


# The input that holds a bad value, in the order of `Plan.checked_inputs`.
cdef enum Culprit:
    NO_CULPRIT
    PREDICTION
    TARGET
    WEIGHT
    CLASS_WEIGHT
    POS_WEIGHT

ctypedef struct Fault:
    Culprit culprit
    Py_ssize_t index  # a flat index of a class, a sample or an element, as suits the culprit


cdef inline long double exact_value(
    const Operand* operand, Py_ssize_t position, Py_ssize_t column
) noexcept nogil:
    """Reads one element of an operand, without rounding a long double."""
    cdef const char* address = address_of(operand, position) + column * operand.class_stride
    if operand.dtype == LONGDOUBLE:
        return (<const long double*>address)[0]
    return read_scalar(address, operand.dtype)


cdef inline double rounded(const Problem* problem, long double value) noexcept nogil:
    """Rounds a value to the working precision."""
    return <double>value if is_double(problem.prediction.dtype) else <float>value


cdef inline bint is_weight(const Problem* problem, long double value) noexcept nogil:
    """Whether a value is a valid weight: not negative, and finite in the working precision."""
    return value >= 0 and isfinite(rounded(problem, value))


cdef inline int64_t label_at(const Problem* problem, Py_ssize_t sample) noexcept nogil:
    """Returns a sample's label, or IGNORED or BAD_LABEL."""
    cdef const Settings* settings = &problem.settings
    cdef int64_t highest = highest_label(settings, problem.classes)
    if problem.target.dtype == INT64 or problem.target.dtype == UINT64:
        return integer_label(
            (<const int64_t*>address_of(&problem.target, sample))[0], highest,
            settings.has_ignore_index, settings.ignore_index,
        )
    return float_label(
        exact_value(&problem.target, sample, 0), highest,
        settings.has_ignore_index, settings.ignore_index,
    )


cdef inline bint is_ignored_target(const Problem* problem, Py_ssize_t element) noexcept nogil:
    """Whether the target equals `ignore_index`, in the working precision."""
    if not problem.settings.has_ignored_target:
        return False
    cdef long double target = exact_value(&problem.target, element, 0)
    cdef double ignored = rounded(problem, problem.settings.ignored_target)
    if isnan(ignored):
        return target != target
    return rounded(problem, target) == ignored


cdef inline bint has_weight(const Problem* problem, Py_ssize_t position) noexcept nogil:
    return stored_weight(&problem.weight, position, 0) != 0


cdef inline Py_ssize_t sample_of(const Problem* problem, Py_ssize_t element) noexcept nogil:
    """Returns the index of the sample that an element of the prediction belongs to."""
    return element // problem.inner // problem.classes * problem.inner + element % problem.inner


cdef inline bint is_bad_elementwise(
    const Problem* problem, Culprit culprit, Py_ssize_t element
) noexcept nogil:
    cdef long double value
    if not has_weight(problem, element) or is_ignored_target(problem, element):
        return False
    if culprit == PREDICTION:
        value = exact_value(&problem.prediction, element, 0)
        return value < 0 or value > 1
    if problem.settings.has_labels:
        return label_at(problem, sample_of(problem, element)) == BAD_LABEL
    value = rounded(problem, exact_value(&problem.target, element, 0))
    return not rounded(problem, -TARGET_SLACK) <= value <= rounded(problem, 1 + TARGET_SLACK)


cdef inline bint is_bad_in_sample(
    const Problem* problem, Culprit culprit, Py_ssize_t element
) noexcept nogil:
    cdef Py_ssize_t sample = sample_of(problem, element)
    cdef Py_ssize_t column = element // problem.inner % problem.classes
    cdef long double value
    if not has_weight(problem, sample):
        return False
    if culprit == TARGET:
        return not is_weight(problem, exact_value(&problem.target, sample, column))
    value = exact_value(&problem.prediction, sample, column)
    return (value < 0 or value > 1.01) and (
        not problem.settings.has_labels or label_at(problem, sample) == column
    )


cdef inline bint is_bad(const Problem* problem, Culprit culprit, Py_ssize_t element) noexcept nogil:
    """Whether an element of the prediction or the target is invalid, and is not left out."""
    if is_elementwise(&problem.settings):
        return is_bad_elementwise(problem, culprit, element)
    return is_bad_in_sample(problem, culprit, element)


cdef inline Fault find_fault(const Problem* problem) noexcept nogil:
    """Finds the first bad value: among the weights, then the target, then the prediction."""
    cdef bint elementwise = is_elementwise(&problem.settings)
    cdef bint labelled = problem.settings.has_labels
    cdef Py_ssize_t i, elements = problem.count * (1 if elementwise else problem.classes)
    cdef long double value
    if problem.class_weight.data != NULL:
        for i in range(whole_classes(&problem.settings, problem.classes)):
            if not is_weight(problem, exact_value(&problem.class_weight, 0, i)):
                return Fault(CLASS_WEIGHT, i)
    if problem.pos_weight.data != NULL:
        for i in range(problem.count):
            value = exact_value(&problem.pos_weight, i, 0)
            if not is_weight(problem, value) or problem.settings.has_class_alphas and value > 1:
                return Fault(POS_WEIGHT, i)
    if problem.weight.data != NULL:
        for i in range(problem.count):
            if not is_weight(problem, exact_value(&problem.weight, i, 0)):
                return Fault(WEIGHT, i)
    if labelled and not elementwise:
        for i in range(problem.count):
            if label_at(problem, i) == BAD_LABEL and has_weight(problem, i):
                return Fault(TARGET, i)
    elif problem.settings.features & DENSE_TARGETS:
        for i in range(elements):
            if is_bad(problem, TARGET, i):
                return Fault(TARGET, sample_of(problem, i) if labelled else i)
    if problem.settings.features & PROBABILITIES:
        for i in range(elements):
            if is_bad(problem, PREDICTION, i):
                return Fault(PREDICTION, i)
    return Fault(NO_CULPRIT, -1)
