# The cold path for weights, or products of them, that the working precision cannot hold.
#
# The divisor is summed with an exponent of its own. The call then runs again with a normalizer
# near 1, and each weight is scaled to match before it is rounded (see _scales.pxd).

from libc.math cimport NAN, frexp, ldexp

from cyloss._scales cimport class_exponent_for, rescaled_class_weight, rescaled_weight
from cyloss._view cimport view_of_input

# fraction * 2^exponent
ctypedef struct WideSum:
    double fraction, carry
    int exponent


cdef inline void add_product(WideSum* total, double a, double b) noexcept nogil:
    """Kahan's sum. It takes the exponent of its largest term, if that term is far from 1."""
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
    if not problem.options.has_labels:
        return 0
    return label_at(
        problem, sample_of(problem, position) if is_elementwise(problem.operation) else position
    )


cdef WideSum mean_divisor(const Problem* problem) noexcept nogil:
    cdef bint by_class = problem.options.has_labels and not is_elementwise(problem.operation)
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


cdef int class_exponent_of(const Problem* problem) noexcept nogil:
    cdef double largest = 0
    cdef Py_ssize_t column
    for column in range(problem.classes):
        largest = max(largest, stored_weight(&problem.class_weight, 0, column))
    return class_exponent_for(&problem.options, largest, problem.prediction.dtype > FLOAT32)


cdef void rescale(Problem* problem) noexcept nogil:
    """Changes the options to those of the second run."""
    cdef Settings* options = &problem.options
    cdef WideSum divisor = WideSum(options.normalizer, 0, options.normalizer_exponent)
    cdef Rescaling* rescaling = &options.rescaling
    cdef bint is_whole
    cdef int exponent
    if options.normalizer < 0:
        # Whole numbers alone come here only if they add up to 0, as a mask may.
        is_whole = problem.class_weight.data == NULL and problem.weight.dtype >= BOOL
        divisor = WideSum(0, 0, 0) if is_whole else mean_divisor(problem)
    # Under 1/2, so that the unit is 2.
    options.normalizer, options.normalizer_exponent = frexp(divisor.fraction, &exponent) / 2, 0
    rescaling.active = divisor.fraction != 0
    if rescaling.active and problem.class_weight.data != NULL and not is_elementwise(
        problem.operation
    ):
        rescaling.folds = options.has_labels and options.label_smoothing == options.z_loss == 0
        if not rescaling.folds:
            rescaling.class_exponent = class_exponent_of(problem)
            options.z_loss = ldexp(options.z_loss, rescaling.class_exponent)
    rescaling.weight_exponent = -(divisor.exponent + exponent + 1) - rescaling.class_exponent


cdef Status run_rescaled(
    const Problem* given, const Resources* resources, double* loss
) noexcept nogil:
    cdef Problem problem = given[0]
    rescale(&problem)
    return kernels[works_in_double(&problem)](&problem, resources, loss)


def _mean_divisor(Plan plan not None):
    """Of a valid call, as a `normalizer` for its parts."""
    cdef Problem problem
    cdef WideSum divisor
    cdef unsigned long mode
    cdef Axis* memory = set_problem(
        &problem, plan, (plan.prediction, plan.target, plan.weight, plan.class_weight), plan.order
    )
    with nogil:
        mode = enter_kernel_mode()
        divisor = mean_divisor(&problem)
        leave_kernel_mode(mode)
    PyMem_Free(memory)
    if abs(divisor.exponent) < 900:
        return ldexp(divisor.fraction, divisor.exponent)
    return WideNormalizer(divisor.fraction, divisor.exponent)


def _rescale_weights(Plan plan not None, tuple inputs):
    """For the GPU: gives the plan the second run's options, and its weights as host arrays.

    `inputs` are its labels, weight and class weight, on the host.
    """
    cdef bint elementwise = is_elementwise(plan.operation)
    cdef View weights, class_weights = None
    cdef Problem problem
    cdef unsigned long mode
    shape = [
        length if elementwise or axis != plan.axis else 1
        for axis, length in enumerate(plan.prediction.shape)
    ]
    weights = view_of_input("sample_weight", np.empty(shape))
    if plan.class_weight is not None and not elementwise:
        class_weights = view_of_input("class_weight", np.empty(plan.class_weight.shape))
    cdef Axis* memory = set_problem_in_c_order(&problem, plan, (plan.prediction, *inputs))
    mode = enter_kernel_mode()
    rescale(&problem)
    if problem.options.rescaling.active:
        write_rescaled(&problem, weights, class_weights)
        plan.weight, plan.class_weight = weights, class_weights or plan.class_weight
    leave_kernel_mode(mode)
    PyMem_Free(memory)
    plan.options = problem.options


cdef void write_rescaled(const Problem* problem, View weights, View class_weights) noexcept:
    cdef Py_ssize_t i
    for i in range(problem.count):
        (<double*>weights.data)[i] = rescaled_weight(problem, i, label_of_position(problem, i))
        if problem.weight.data != NULL and not is_weight(
            problem, exact_value(&problem.weight, i, 0)
        ):
            (<double*>weights.data)[i] = NAN  # for the kernels to refuse
    for i in range(0 if class_weights is None else problem.classes):
        (<double*>class_weights.data)[i] = rescaled_class_weight(problem, i)
