# Runs a call from the C-level API: checks it as the planner would, and makes it a problem.

cdef extern from * nogil:
    """
    /* Inlined into each export, most of the checks fold away. They are much of a short call. */
    #undef CYTHON_INLINE
    #define CYTHON_INLINE inline __attribute__((always_inline))
    """
    bint product_overflows "__builtin_mul_overflow"(Py_ssize_t a, Py_ssize_t b, Py_ssize_t* product)

cdef enum:
    STACK_WORKSPACE = 48 << 10  # bytes; enough that a call on one thread never allocates

ctypedef struct Arguments:
    const void* prediction
    const void* targets
    const int64_t* labels
    Py_ssize_t outer, classes, inner
    double* loss
    void* losses
    void* grad
    void* hess
    Py_ssize_t* bad_index

# How contiguous operands are walked, by element, by sample, or not at all.
ctypedef struct Walks:
    Axis[2] elements
    Axis each, label, same


cdef inline bint options_apply(
    Operation operation, const Options* options, const Arguments* arguments
) noexcept nogil:
    """An option that only another loss reads is refused, unless it changes nothing."""
    if options.reduction == REDUCTION_NONE:
        if arguments.loss != NULL:
            return False
    elif arguments.losses != NULL or options.grad_outputs != NULL:
        return False
    if options.pos_weight != NULL and operation != BINARY_CROSS_ENTROPY_WITH_LOGITS:
        return False
    if options.label_smoothing != 0 and operation != SOFTMAX_CROSS_ENTROPY:
        return False
    if options.softcap != 0 or options.z_loss != 0:
        if operation != SOFTMAX_CROSS_ENTROPY or arguments.hess != NULL:
            return False
    if operation == SOFTMAX_KL_DIVERGENCE:
        return options.weight == NULL and options.class_weight == NULL
    if options.temperature != 1 and operation != SOFTMAX_CROSS_ENTROPY:
        return False
    if not is_elementwise(operation):
        return options.weight == NULL and (
            arguments.labels != NULL or not options.has_ignore_index or options.ignore_index < 0
        )
    return (
        options.class_weight == NULL
        and (options.weight == NULL or options.sample_weight == NULL)
        and (arguments.labels == NULL or options.background in (0, arguments.classes))
    )


cdef inline bint set_settings(
    Settings* settings, Operation operation, const Options* options, const Arguments* arguments
) noexcept nogil:
    """False if an option is refused."""
    settings[0] = default_settings()
    if not is_loss(operation):
        if operation == LOG_SOFTMAX:
            settings.floor = options.shift_floor
        return settings.floor <= 0
    settings.reduction = <Reduction>options.reduction
    settings.normalizer, settings.grad_output = options.normalizer or -1, options.grad_output
    settings.weight_counts = options.sample_weight != NULL
    settings.has_labels = arguments.labels != NULL
    settings.has_ignore_index = options.has_ignore_index != 0
    settings.ignore_index, settings.label_smoothing = options.ignore_index, options.label_smoothing
    if not isnan(options.log_floor) and operation in (
        BINARY_CROSS_ENTROPY, SIGMOID_FOCAL_LOSS, CROSS_ENTROPY
    ):
        settings.floor = options.log_floor
    elif operation == BINARY_CROSS_ENTROPY:
        settings.floor = -100
    elif operation == CROSS_ENTROPY:
        settings.floor = -1e20
    if operation == SIGMOID_FOCAL_LOSS:
        settings.has_ignore_index, settings.ignore_index = True, -1
        settings.first_label = options.background == 0
        settings.alpha = -1 if isnan(options.alpha) else options.alpha
        if options.alpha < 0 or options.alpha > 1:
            return False
    if operation in (SIGMOID_FOCAL_LOSS, SOFTMAX_FOCAL_LOSS):
        settings.gamma = options.gamma
    settings.temperature, settings.softcap = options.temperature, options.softcap
    settings.z_loss = options.z_loss
    return (
        0 <= settings.gamma < INFINITY and 0 <= settings.z_loss < INFINITY
        and SMALLEST_FACTOR <= settings.temperature <= LARGEST_FACTOR
        and (settings.softcap == 0 or SMALLEST_FACTOR <= settings.softcap <= LARGEST_FACTOR)
        and REDUCTION_MEAN <= options.reduction <= REDUCTION_NONE
        and 0 <= options.normalizer < INFINITY and settings.floor <= 0
        and 0 <= settings.label_smoothing <= 1 and options_apply(operation, options, arguments)
    )


cdef inline Operand contiguous(const void* data, Dtype dtype, const Axis* axis) noexcept nogil:
    return Operand(<char*>data, dtype, 1, axis, 0)


cdef inline void set_operands(
    Problem* problem, Dtype dtype, const Options* options, const Arguments* arguments, Walks* walks
) noexcept nogil:
    cdef Py_ssize_t itemsize = 4 if dtype == FLOAT32 else 8, inner = arguments.inner
    cdef Axis rows = Axis(arguments.outer, arguments.classes * inner * itemsize)
    cdef Operand whole = contiguous(arguments.prediction, dtype, &walks.each)
    problem.classes, problem.inner = arguments.classes, inner
    problem.count = arguments.outer * (
        arguments.classes if is_elementwise(problem.operation) else inner
    )
    walks.each, walks.same = Axis(problem.count, itemsize), Axis(problem.count, 0)
    walks.label = Axis(arguments.outer * inner, sizeof(int64_t))
    problem.values = contiguous(arguments.losses, dtype, &walks.each)
    problem.grad_output = contiguous(options.grad_outputs, dtype, &walks.each)
    problem.weight = contiguous(options.sample_weight, dtype, &walks.each)
    if options.weight != NULL:
        problem.weight.data = <char*>options.weight
    if is_elementwise(problem.operation):
        problem.class_weight = contiguous(options.pos_weight, dtype, &walks.each)
    else:
        problem.class_weight = Operand(<char*>options.class_weight, dtype, 1, &walks.same, itemsize)
        walks.elements[0], walks.elements[1] = Axis(inner, itemsize), rows
        whole.axes, whole.class_stride = &walks.elements[inner <= 1], inner * itemsize
        whole.ndim = 2 if inner > 1 else 1
    problem.prediction = problem.target = problem.result = problem.hessian = whole
    problem.hessian.data = <char*>arguments.hess
    problem.target.data, problem.result.data = <char*>arguments.targets, <char*>arguments.grad
    if arguments.labels != NULL:
        problem.target = contiguous(arguments.labels, INT64, &walks.label)


cdef inline bint meet(
    const char* a, Py_ssize_t a_bytes, const char* b, Py_ssize_t b_bytes
) noexcept nogil:
    return a != NULL and b != NULL and a < b + b_bytes and b < a + a_bytes


cdef inline bint clobbers_input(
    const Problem* problem, const char* output, Py_ssize_t size, Py_ssize_t whole,
    const Walks* walks,
) noexcept nogil:
    """Sizes are in bytes; `whole` is the prediction's."""
    cdef Py_ssize_t each = walks.each.length * walks.each.stride
    cdef Py_ssize_t target = walks.label.length * 8 if problem.options.has_labels else whole
    cdef Py_ssize_t class_weight = (
        each if is_elementwise(problem.operation) else problem.classes * walks.each.stride
    )
    if output == NULL:
        return False
    return (
        (meet(output, size, problem.prediction.data, whole)
         and (output != problem.prediction.data or size != whole))
        or meet(output, size, problem.target.data, target)
        or meet(output, size, problem.weight.data, each)
        or meet(output, size, problem.grad_output.data, each)
        or meet(output, size, problem.class_weight.data, class_weight)
    )


cdef int report_fault(const Problem* problem, Py_ssize_t* bad_index) noexcept nogil:
    cdef Fault fault = find_fault(problem)
    if bad_index != NULL:
        bad_index[0] = fault.index
    if fault.culprit == TARGET:
        return STATUS_BAD_LABEL if problem.options.has_labels else STATUS_BAD_TARGET
    if fault.culprit == WEIGHT:
        return STATUS_BAD_WEIGHT
    return STATUS_BAD_CLASS_WEIGHT if fault.culprit == CLASS_WEIGHT else STATUS_BAD_PREDICTION


cdef inline int call(
    Operation operation, Dtype dtype, const Options* given, Arguments arguments
) noexcept nogil:
    cdef char[STACK_WORKSPACE] workspace
    cdef Resources resources = Resources(1, spread, &workspace[0], STACK_WORKSPACE)
    cdef bint takes_target = operation not in (LOG_SOFTMAX, SOFTMAX, LOGSUMEXP)
    cdef Options options = default_options()
    cdef Py_ssize_t samples, elements, whole, each
    cdef Problem problem
    cdef Status status
    cdef Walks walks
    cdef double loss
    if arguments.bad_index != NULL:
        arguments.bad_index[0] = -1
    if given != NULL:
        # A caller built against an earlier release gets the defaults of the later fields.
        if given.size == sizeof(Options):
            options = given[0]
        elif sizeof(size_t) <= given.size < sizeof(Options):
            memcpy(&options, given, given.size)
        else:
            return STATUS_BAD_OPTION
    if (
        min(arguments.outer, arguments.classes, arguments.inner) < 0
        or product_overflows(arguments.outer, arguments.inner, &samples)
        or product_overflows(samples, arguments.classes, &elements)
        or max(samples, elements) > PY_SSIZE_T_MAX // 8
    ):
        return STATUS_BAD_SIZE
    if (arguments.labels != NULL and arguments.targets != NULL) or elements and (
        arguments.prediction == NULL
        or (arguments.hess != NULL and arguments.grad == NULL)
        or (takes_target and arguments.labels == NULL and arguments.targets == NULL)
    ):
        return STATUS_NULL_ARGUMENT
    if not 0 <= options.threads <= MAX_THREADS or not set_settings(
        &problem.options, operation, &options, &arguments
    ):
        return STATUS_BAD_OPTION
    if not is_loss(operation):
        options.sample_weight = options.weight = options.class_weight = options.grad_outputs = NULL
    problem.operation = operation
    set_operands(&problem, dtype, &options, &arguments, &walks)
    whole, each = elements * walks.each.stride, problem.count * walks.each.stride
    if (
        clobbers_input(&problem, problem.result.data, whole, whole, &walks)
        or clobbers_input(&problem, problem.values.data, each, whole, &walks)
        or meet(problem.result.data, whole, problem.values.data, each)
        or clobbers_input(&problem, problem.hessian.data, whole, whole, &walks)
        or meet(problem.result.data, whole, problem.hessian.data, whole)
    ):
        return STATUS_OVERLAP
    resources.threads = threads_for(elements, options.threads)
    status = run(&problem, &resources, &loss)
    if status == BAD_INPUT:
        return report_fault(&problem, arguments.bad_index)
    if status == NO_MEMORY:
        return STATUS_NO_MEMORY
    if arguments.loss != NULL:
        arguments.loss[0] = loss
    return STATUS_OK
