# Checks a call of the C-level API, and turns it into a `Problem`. `read_call` is the entry point.
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY, isnan
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from cyloss._core.bad_input cimport CLASS_WEIGHT, POS_WEIGHT, TARGET, WEIGHT, Fault, find_fault
from cyloss._core.lowering cimport (
    allows_hessian, allows_ignore_index, set_background, set_defaults, set_option,
)
from cyloss._core.operations cimport (
    ALPHA, BETA, CLASS_WEIGHTS, DENSE_TARGETS, GAMMA, LABELS, LABEL_SMOOTHING, LOGSUMEXP, LOG_FLOOR,
    NORMALIZER, POS_WEIGHTS, RANKS, SECOND_UPSTREAM, SHIFT_FLOOR, SOFTCAP, SOFTMAX,
    SOFTMAX_FOCAL_LOSS, TEACHER_LOGITS, TEMPERATURE, TERM_WEIGHTS, Z_LOSS, Operation, Option,
    OptionSpec, spec_of,
)
from cyloss._core.problem cimport (
    FLOAT32, INT64, MAX_THREADS, Axis, Dtype, Operand, Problem, Reduction, Settings, is_elementwise,
    is_loss, overlap,
)
from cyloss._cpu cimport (
    REDUCTION_MEAN, REDUCTION_NONE, STATUS_BAD_CLASS_WEIGHT, STATUS_BAD_LABEL, STATUS_BAD_OPTION,
    STATUS_BAD_PREDICTION, STATUS_BAD_SIZE, STATUS_BAD_TARGET, STATUS_BAD_WEIGHT,
    STATUS_NULL_ARGUMENT, STATUS_OK, STATUS_OVERLAP, Options, default_options,
)


cdef extern from * nogil:
    bint product_overflows "__builtin_mul_overflow"(Py_ssize_t a, Py_ssize_t b, Py_ssize_t* product)

# The arguments of an exported function, except its options. An absent pointer is NULL, a size 1.
ctypedef struct Pointers:
    const void* prediction
    const void* targets
    const int64_t* labels
    const void* grad_output
    const void* second_grad_output
    Py_ssize_t outer, classes, inner
    double* loss
    void* values  # this and the next four are the outputs of the same names in Problem
    void* result
    void* hessian
    void* second
    int64_t* rank
    Py_ssize_t* bad_index

# The storage that the operands' `axes` point to. Every array of a C call is contiguous.
ctypedef struct OperandAxes:
    Axis[2] elements  # over the samples of an array in the prediction's shape: inner, then outer
    Axis each, label, same  # for a number at each position, an int64 at each sample, and stride 0

# A checked call. It must not be copied, because `problem` points into `axes`.
ctypedef struct Call:
    Problem problem
    OperandAxes axes
    Py_ssize_t elements
    int threads  # 0 for the default


cdef inline bint set_if_taken(Settings* settings, Option option, double value) noexcept nogil:
    """Sets an option, or ignores it if the operation lacks it. Returns False if out of range."""
    return not settings.options & option or set_option(
        spec_of(option, settings.operation, &settings.numbers), value
    )


cdef inline bint set_or_refuse(Settings* settings, Option option, double value) noexcept nogil:
    """Sets an option. Returns False if it is not neutral, and is out of range or not taken."""
    cdef OptionSpec spec = spec_of(option, settings.operation, &settings.numbers)
    if value == spec.neutral:
        spec.field[0] = value
        return True
    return settings.options & option != 0 and set_option(spec, value)


cdef inline bint set_alpha(Settings* settings, double alpha) noexcept nogil:
    """Sets alpha, where NaN stands for None, and returns False if it is refused.

    The softmax focal loss has no alpha, and accepts only NaN or the default.
    """
    cdef OptionSpec spec = spec_of(ALPHA, settings.operation, &settings.numbers)
    if isnan(alpha):
        spec.field[0] = spec.neutral
        return True
    if settings.operation == SOFTMAX_FOCAL_LOSS:
        return alpha == spec.by_default
    return set_if_taken(settings, ALPHA, alpha)


# Each of the next four functions returns the first field of `options` that it refuses, or NULL.

cdef inline const void* set_numbers(Settings* settings, const Options* options) noexcept nogil:
    """Sets the numeric options.

    An option that the operation lacks is refused if the caller could expect it to change the
    result, and is otherwise ignored.
    """
    if options.reserved != 1:
        return &options.reserved
    if not set_alpha(settings, options.alpha):
        return &options.alpha
    if options.normalizer != 0 and not set_if_taken(settings, NORMALIZER, options.normalizer):
        return &options.normalizer
    if not isnan(options.log_floor) and not set_if_taken(settings, LOG_FLOOR, options.log_floor):
        return &options.log_floor
    if settings.operation in (SOFTMAX, LOGSUMEXP) and options.shift_floor != -INFINITY:
        return &options.shift_floor
    if not set_if_taken(settings, SHIFT_FLOOR, options.shift_floor):
        return &options.shift_floor
    if not set_if_taken(settings, GAMMA, options.gamma):
        return &options.gamma
    if not set_if_taken(settings, BETA, options.beta):
        return &options.beta
    if not set_or_refuse(settings, TEMPERATURE, options.temperature):
        return &options.temperature
    if not set_or_refuse(settings, SOFTCAP, options.softcap):
        return &options.softcap
    if is_loss(settings) and not set_or_refuse(settings, LABEL_SMOOTHING, options.label_smoothing):
        return &options.label_smoothing
    if is_loss(settings) and not set_or_refuse(settings, Z_LOSS, options.z_loss):
        return &options.z_loss
    return NULL


cdef inline const void* set_labels(
    Settings* settings, const Options* options, const Pointers* pointers
) noexcept nogil:
    """Sets how labels and `ignore_index` are read."""
    settings.has_labels = pointers.labels != NULL
    if is_elementwise(settings):
        if settings.has_labels and not set_background(
            settings, options.background, pointers.classes
        ):
            return &options.background
        # The struct's default index is meant for class-axis losses. Here it means Python's None.
        if options.has_ignore_index and options.ignore_index != default_options().ignore_index:
            settings.ignore_index = options.ignore_index
            settings.ignored_target = options.ignore_index
            settings.has_ignored_target = is_loss(settings) and not settings.has_labels
    elif settings.features & LABELS and options.has_ignore_index:
        settings.has_ignore_index, settings.ignore_index = True, options.ignore_index
        if not allows_ignore_index(settings, options.ignore_index < 0):
            return &options.ignore_index
    return NULL


cdef inline const void* set_loss_options(
    Settings* settings, const Options* options, const Pointers* pointers
) noexcept nogil:
    """Sets a loss's reduction, and checks that its optional arrays and its Hessian apply."""
    settings.reduction, settings.grad_output = <Reduction>options.reduction, options.grad_output
    settings.weight_counts = options.sample_weight != NULL
    if not REDUCTION_MEAN <= options.reduction <= REDUCTION_NONE:
        return &options.reduction
    if options.grad_outputs != NULL and options.reduction != REDUCTION_NONE:
        return &options.grad_outputs
    if options.pos_weight != NULL and not settings.features & POS_WEIGHTS:
        return &options.pos_weight
    if options.class_weight != NULL and not settings.features & CLASS_WEIGHTS:
        return &options.class_weight
    if options.weight != NULL and (options.sample_weight != NULL or not is_elementwise(settings)):
        return &options.weight
    if pointers.hessian != NULL and not allows_hessian(settings):
        return &options.softcap if options.softcap != 0 else &options.z_loss
    return NULL


cdef inline const void* set_settings(
    Settings* settings, const Options* options, const Pointers* pointers
) noexcept nogil:
    """Copies the options into `settings`."""
    if not 0 <= options.threads <= MAX_THREADS:
        return &options.threads
    cdef const void* refused = set_numbers(settings, options)
    if refused == NULL:
        refused = set_labels(settings, options, pointers)
    if refused != NULL:
        return refused
    if is_loss(settings):
        return set_loss_options(settings, options, pointers)
    if settings.features & SECOND_UPSTREAM:  # where NULL stands for zeros
        settings.grad_output = pointers.grad_output != NULL
        settings.second_grad_output = pointers.second_grad_output != NULL
    if options.weight != NULL:
        return &options.weight
    return NULL


cdef inline bint outputs_suit_reduction(
    const Options* options, const Pointers* pointers
) noexcept nogil:
    if options.reduction == REDUCTION_NONE:
        return pointers.loss == NULL
    return pointers.values == NULL


cdef inline int refuse_field(
    const Options* options, const void* field, Py_ssize_t* bad_index
) noexcept nogil:
    """Stores the byte offset of a field that is at fault, and returns the status for it."""
    if bad_index != NULL:
        bad_index[0] = <const char*>field - <const char*>options
    return STATUS_BAD_OPTION


cdef inline Operand contiguous(const void* data, Dtype dtype, const Axis* axis) noexcept nogil:
    return Operand(<char*>data, dtype, 1, axis, 0)


cdef inline void set_operands(
    Problem* problem, Dtype dtype, const Options* options, const Pointers* pointers,
    OperandAxes* axes,
) noexcept nogil:
    cdef Py_ssize_t itemsize = 4 if dtype == FLOAT32 else 8, inner = pointers.inner
    cdef Axis rows = Axis(pointers.outer, pointers.classes * inner * itemsize)
    cdef Operand whole = contiguous(pointers.prediction, dtype, &axes.each)
    problem.classes, problem.inner, problem.found_zero = pointers.classes, inner, NULL
    problem.sums.data = problem.sums_out.data = NULL
    problem.count = pointers.outer * (
        pointers.classes if is_elementwise(&problem.settings) else inner
    )
    axes.each, axes.same = Axis(problem.count, itemsize), Axis(problem.count, 0)
    axes.label = Axis(pointers.outer * inner, sizeof(int64_t))
    problem.values = contiguous(pointers.values, dtype, &axes.each)
    problem.grad_output = contiguous(options.grad_outputs, dtype, &axes.each)
    problem.second_grad_output = contiguous(pointers.second_grad_output, dtype, &axes.each)
    problem.weight = contiguous(options.sample_weight, dtype, &axes.each)
    if options.weight != NULL:
        problem.weight.data = <char*>options.weight
    problem.pos_weight = contiguous(options.pos_weight, dtype, &axes.each)
    problem.class_weight = Operand(<char*>options.class_weight, dtype, 1, &axes.same, itemsize)
    if not is_elementwise(&problem.settings):
        axes.elements[0], axes.elements[1] = Axis(inner, itemsize), rows
        whole.axes, whole.class_stride = &axes.elements[inner <= 1], inner * itemsize
        whole.ndim = 2 if inner > 1 else 1
    problem.prediction = problem.target = problem.result = problem.hessian = whole
    problem.hessian.data = <char*>pointers.hessian
    problem.target.data, problem.result.data = <char*>pointers.targets, <char*>pointers.result
    if pointers.labels != NULL:
        problem.target = contiguous(pointers.labels, INT64, &axes.label)


cdef inline bint clobbers_input(
    const Problem* problem, const char* output, Py_ssize_t size, Py_ssize_t whole,
    const OperandAxes* axes,
) noexcept nogil:
    """Whether an output of `size` bytes overlaps an input, other than by being the prediction.

    `whole` is the prediction's size in bytes.
    """
    cdef Py_ssize_t each = axes.each.length * axes.each.stride
    cdef Py_ssize_t target = axes.label.length * 8 if problem.settings.has_labels else whole
    if output == NULL:
        return False
    return (
        (overlap(output, size, problem.prediction.data, whole)
         and (output != problem.prediction.data or size != whole))
        or overlap(output, size, problem.target.data, target)
        or overlap(output, size, problem.weight.data, each)
        or overlap(output, size, problem.grad_output.data, each)
        or overlap(output, size, problem.second_grad_output.data, each)
        or overlap(output, size, problem.pos_weight.data, each)
        or overlap(output, size, problem.class_weight.data, problem.classes * axes.each.stride)
    )


cdef inline bint summaries_overlap(
    const Problem* problem, Py_ssize_t whole, Py_ssize_t each
) noexcept nogil:
    """Whether an output of label_scores, or logsumexp's signs, overlaps another array.

    `whole` and `each` are the sizes in bytes of the prediction and of `values`.
    """
    cdef char** starts = [
        problem.prediction.data, problem.target.data, problem.values.data, problem.second.data,
        problem.rank.data,
    ]
    cdef Py_ssize_t target = 8 * problem.count if problem.settings.has_labels else whole
    cdef Py_ssize_t[5] sizes = [whole, target, each, each, 8 * problem.count]
    cdef int output, other
    for output in range(2 if problem.settings.features & RANKS else 3, 5):
        for other in range(output):
            if overlap(starts[output], sizes[output], starts[other], sizes[other]):
                return True
    return False


cdef inline int report_fault(const Problem* problem, Py_ssize_t* bad_index) noexcept nogil:
    """Finds the bad value that a kernel met, stores its index, and returns the status for it."""
    cdef Fault fault = find_fault(problem)
    if bad_index != NULL:
        bad_index[0] = fault.index
    if fault.culprit == TARGET:
        return STATUS_BAD_LABEL if problem.settings.has_labels else STATUS_BAD_TARGET
    if fault.culprit == WEIGHT:
        return STATUS_BAD_WEIGHT
    if fault.culprit in (CLASS_WEIGHT, POS_WEIGHT):
        return STATUS_BAD_CLASS_WEIGHT
    return STATUS_BAD_PREDICTION


cdef inline int read_call(
    Call* call, Operation operation, Dtype dtype, const Options* given, const Pointers* pointers
) noexcept nogil:
    """Checks a call and fills in `call`. Returns STATUS_OK, or the status that refuses it."""
    cdef Problem* problem = &call.problem
    cdef Options options = default_options()
    cdef Py_ssize_t samples, elements, whole, each
    cdef const void* refused
    cdef bint takes_target
    set_defaults(&problem.settings, operation)
    takes_target = problem.settings.features & (DENSE_TARGETS | LABELS | TEACHER_LOGITS)
    if problem.settings.features & TERM_WEIGHTS:
        problem.settings.has_term_weights = pointers.targets != NULL
        # The gradient is that of log|sum|, so a negative sum must not give NaN.
        problem.settings.returns_sign = pointers.second != NULL or pointers.result != NULL
    if pointers.bad_index != NULL:
        pointers.bad_index[0] = -1
    if given != NULL:
        # A caller built against an earlier release gets the defaults of the later fields.
        if given.size == sizeof(Options):
            options = given[0]
        elif sizeof(size_t) <= given.size < sizeof(Options):
            memcpy(&options, given, given.size)
        else:
            return refuse_field(given, &given.size, pointers.bad_index)
    if (
        min(pointers.outer, pointers.classes, pointers.inner) < 0
        or product_overflows(pointers.outer, pointers.inner, &samples)
        or product_overflows(samples, pointers.classes, &elements)
        or max(samples, elements) > PY_SSIZE_T_MAX // 8
    ):
        return STATUS_BAD_SIZE
    if (pointers.labels != NULL and pointers.targets != NULL) or elements and (
        pointers.prediction == NULL
        or (pointers.hessian != NULL and pointers.result == NULL)
        or (takes_target and pointers.labels == NULL and pointers.targets == NULL)
    ):
        return STATUS_NULL_ARGUMENT
    refused = set_settings(&problem.settings, &options, pointers)
    if refused != NULL:
        return refuse_field(&options, refused, pointers.bad_index)
    if not is_loss(&problem.settings):
        options.sample_weight = options.class_weight = options.pos_weight = NULL
        options.grad_outputs = pointers.grad_output
    elif not outputs_suit_reduction(&options, pointers):
        return STATUS_BAD_OPTION
    set_operands(problem, dtype, &options, pointers, &call.axes)
    whole, each = elements * call.axes.each.stride, problem.count * call.axes.each.stride
    problem.second = contiguous(pointers.second, dtype, &call.axes.each)
    problem.rank = contiguous(pointers.rank, INT64, &call.axes.label)
    if (
        (problem.settings.features & (RANKS | TERM_WEIGHTS)
         and summaries_overlap(problem, whole, each))
        or clobbers_input(problem, problem.result.data, whole, whole, &call.axes)
        or clobbers_input(problem, problem.values.data, each, whole, &call.axes)
        or overlap(problem.result.data, whole, problem.values.data, each)
        or clobbers_input(problem, problem.hessian.data, whole, whole, &call.axes)
        or overlap(problem.result.data, whole, problem.hessian.data, whole)
    ):
        return STATUS_OVERLAP
    call.elements, call.threads = elements, options.threads
    return STATUS_OK
