# Turns a plan into a `Problem`, the form without Python objects that the CPU's kernels take.
from cpython.mem cimport PyMem_Malloc

from cyloss._core.problem cimport OPERANDS, Axis, Operand, Problem, is_elementwise, operands_of
from cyloss._plan.plan cimport Plan
from cyloss._plan.view cimport MAX_DIMS, View


ctypedef struct Sizes:
    Py_ssize_t count, classes, inner  # as in Problem


cdef inline bint holds_classes(Plan plan, int axis) noexcept:
    return axis == plan.axis or (plan.class_axes is not None and axis in plan.class_axes)


cdef inline Sizes sizes_of(Plan plan, const int* order) noexcept:
    cdef Sizes sizes = Sizes(1, 1, 1)
    cdef int i
    for i in reversed(range(plan.prediction.ndim)):
        if holds_classes(plan, order[i]):
            sizes.classes *= plan.prediction.lengths[order[i]]
            sizes.inner = sizes.count
        if not holds_classes(plan, order[i]) or is_elementwise(&plan.settings):
            sizes.count *= plan.prediction.lengths[order[i]]
    return sizes


cdef inline Axis* set_operand(
    Operand* operand, View view, Plan plan, const int* order, bint by_sample, Axis* axes
) noexcept:
    """Describes a view as an operand, whose axes are stored from `axes` on.

    Adjacent axes that one stride steps through are merged. Returns the next free `Axis`.
    """
    cdef View prediction = plan.prediction
    cdef int i, axis, count = 0, class_axis = plan.axis if by_sample else -1
    if view is None:
        operand.data = NULL
        return axes
    for i in reversed(range(prediction.ndim)):
        axis = order[i]
        if prediction.lengths[axis] <= 1 or by_sample and holds_classes(plan, axis):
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
        operand.data = ""  # an empty array needs an address, since NULL means absent
    return axes + count


cdef inline Axis* set_problem(
    Problem* problem, Plan plan, tuple views, const int* order
) except NULL:
    """Fills `problem` from the plan, and from `views` in the order of Problem's operands.

    Returns the memory that holds the operands' axes, which the caller frees with `PyMem_Free`.
    """
    cdef View prediction = plan.prediction
    cdef Axis* memory = <Axis*>PyMem_Malloc(OPERANDS * (prediction.ndim + 1) * sizeof(Axis))
    cdef Axis* axes = memory
    cdef Sizes sizes = sizes_of(plan, order)
    cdef int i
    if memory == NULL:
        raise MemoryError
    problem.settings, problem.found_zero = plan.settings, NULL
    problem.count, problem.classes, problem.inner = sizes.count, sizes.classes, sizes.inner
    for i in range(OPERANDS):
        axes = set_operand(
            &operands_of(problem)[i], <View>views[i] if i < len(views) else None, plan, order,
            i == 1 or not is_elementwise(&plan.settings), axes,  # focal labels are walked by sample
        )
    return memory


cdef inline Axis* set_problem_in_c_order(Problem* problem, Plan plan, tuple views) except NULL:
    cdef int[MAX_DIMS] c_order
    cdef int axis
    for axis in range(MAX_DIMS):
        c_order[axis] = axis
    return set_problem(problem, plan, views, c_order)
