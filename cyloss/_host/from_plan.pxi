# Runs a plan: turns its views into a problem, and a refusal into an exception.

cdef enum:
    OPERANDS = 8
    GIL_ELEMENTS = 2048  # a smaller call ends sooner than the GIL could change hands

cdef object host_empty = np.empty
cdef char empty_array  # an address for one, since NULL means absent


cdef Axis* set_operand(
    Operand* operand, View view, View prediction, const int* order, int class_axis, Axis* axes
) noexcept:
    """Merges the axes that the view steps through evenly. Returns the next free `Axis`."""
    cdef int i, axis, count = 0
    if view is None:
        operand.data = NULL
        return axes
    for i in reversed(range(prediction.ndim)):
        axis = order[i]
        if axis == class_axis or prediction.lengths[axis] <= 1:
            continue
        if count and view.steps[axis] == axes[count - 1].length * axes[count - 1].stride:
            axes[count - 1].length *= prediction.lengths[axis]
        else:
            axes[count] = Axis(prediction.lengths[axis], view.steps[axis])
            count += 1
    if count == 0:
        axes[0], count = Axis(1, 0), 1
    operand[0] = Operand(
        view.data, view.code, count, axes, view.steps[class_axis] if class_axis >= 0 else 0
    )
    if operand.data == NULL:
        operand.data = &empty_array
    return axes + count


cdef Axis* set_problem(Problem* problem, Plan plan, tuple inputs, const int* order) except NULL:
    """Returns the memory that the operands point into, to be freed."""
    cdef View prediction = plan.prediction
    cdef Axis* memory = <Axis*>PyMem_Malloc(OPERANDS * (prediction.ndim + 1) * sizeof(Axis))
    cdef Axis* axes = memory
    cdef int i, class_axis = -1 if is_elementwise(plan.operation) else plan.axis
    cdef Operand** operands = [
        &problem.prediction, &problem.target, &problem.weight, &problem.class_weight,
        &problem.grad_output, &problem.values, &problem.result, &problem.hessian,
    ]
    if memory == NULL:
        raise MemoryError
    problem.operation, problem.options = plan.operation, plan.options
    problem.count = problem.classes = problem.inner = 1
    for i in reversed(range(prediction.ndim)):
        if order[i] == plan.axis:
            problem.classes, problem.inner = prediction.lengths[plan.axis], problem.count
        if order[i] != class_axis:
            problem.count *= prediction.lengths[order[i]]
    for i in range(OPERANDS):
        axes = set_operand(
            operands[i], <View>inputs[i] if i < len(inputs) else None, prediction, order,
            plan.axis if i == 1 else class_axis, axes,  # focal labels are walked by sample
        )
    return memory


cdef Axis* set_problem_in_c_order(Problem* problem, Plan plan, tuple inputs) except NULL:
    cdef int[MAX_DIMS] c_order
    cdef int axis
    for axis in range(MAX_DIMS):
        c_order[axis] = axis
    return set_problem(problem, plan, inputs, c_order)


def _execute(Plan plan not None):
    return execute(plan)


def _execute_loss(Plan plan not None, bint value, bint gradient, bint hessian):
    plan.request(value, gradient, hessian)
    return execute(plan)


cdef execute(Plan plan):
    """The device is chosen here, since a layer of Python would slow the shortest calls."""
    if plan.on_gpu:
        from cyloss.cuda import _execute as gpu
        return gpu.execute(plan)
    return execute_on_host(plan)


cdef execute_on_host(Plan plan):
    cdef Resources resources = Resources(1, spread, NULL, 0)
    cdef Py_ssize_t elements = plan.prediction.size()
    cdef Problem problem
    cdef Status status
    cdef double loss
    plan.bind_outputs(host_empty)
    views = (
        plan.prediction, plan.target, plan.weight, plan.class_weight, plan.grad_output,
        plan.values, plan.result, plan.hessian,
    )
    cdef Axis* memory = set_problem(&problem, plan, views, plan.order)
    if elements < GIL_ELEMENTS:
        status = run(&problem, &resources, &loss)
    else:
        with nogil:
            resources.threads = threads_for(elements, 0)
            status = run(&problem, &resources, &loss)
    PyMem_Free(memory)
    if status == NO_MEMORY:
        raise MemoryError("cyloss could not allocate its workspace")
    if status == BAD_INPUT:
        raise _bad_input_error(plan, views[:4])
    return plan.deliver(loss)


def _bad_input_error(Plan plan not None, tuple inputs):
    """`inputs` are the prediction, target, weight and class weight, on the host."""
    cdef Problem problem
    cdef Fault fault
    cdef Axis* memory = set_problem_in_c_order(&problem, plan, inputs)
    with nogil:
        fault = find_fault(&problem)
    PyMem_Free(memory)
    if fault.culprit == NO_CULPRIT:
        return ValueError("an input held an invalid value, but changed while it was being read")
    view = inputs[fault.culprit - PREDICTION]
    walked = plan.prediction.shape
    if view.name == "labels" or not is_elementwise(plan.operation):
        walked = view.shape
    from cyloss._errors import bad_value
    return bad_value(plan, view, np.unravel_index(fault.index, walked) if walked else ())
