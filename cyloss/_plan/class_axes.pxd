# Supports an `axis` that is a tuple or None. The kernels know only one class axis, so the class
# axes are made adjacent in the plan's order, and are walked as if they were one.
from cyloss._plan.plan cimport Plan
from cyloss._plan.scalars cimport axis_of
from cyloss._plan.view cimport View, host_view


cdef inline set_class_axes(Plan plan, tuple given):
    """Sets the plan's class axes to `given`, or to all if it is None, and makes them adjacent."""
    cdef View prediction = plan.prediction
    cdef int i
    in_memory = [plan.order[i] for i in range(prediction.ndim)]
    named = in_memory if given is None else [axis_of(axis, prediction) for axis in given]
    if len(set(named)) < len(named):
        raise ValueError(f"axis is {given}; expected no axis twice")
    chosen = [axis for axis in in_memory if axis in named and prediction.lengths[axis] <= 1]
    chosen += [axis for axis in in_memory if axis in named and prediction.lengths[axis] > 1]
    plan.class_axes, plan.axis = tuple(chosen), chosen[len(chosen) - 1] if chosen else -1
    order = []
    for axis in in_memory:
        order += chosen if axis == plan.axis else [] if axis in named else [axis]
    for i in range(prediction.ndim):
        plan.order[i] = order[i]
    plan.result_order = None if order == in_memory else in_memory


cdef inline bint steps_evenly(Plan plan, View view) except -1:
    """Whether a single stride steps through all the view's classes, as the CPU's kernels need."""
    if not plan.class_axes or plan.on_gpu:
        return True
    cdef Py_ssize_t step = view.steps[plan.axis]
    for axis in reversed(plan.class_axes):
        if plan.prediction.lengths[axis] > 1 and view.steps[axis] != step:
            return False
        step *= plan.prediction.lengths[axis]
    return True


cdef inline View evenly_stepped(Plan plan, View view, empty):
    """Returns the view if it `steps_evenly`, and otherwise a copy that does."""
    if view is None or steps_evenly(plan, view):
        return view
    shape = list(view.shape)
    for axis in plan.class_axes:
        shape[axis] = plan.prediction.lengths[axis]
    copy = empty_in_order(empty, tuple(shape), view.dtype, plan.axis_order)
    copy[...] = view.array.reshape(view.shape)
    return host_view(view.name, copy, view.dtype, view.code)


cdef inline object empty_in_order(empty, tuple shape, dtype, list order):
    """Allocates an array whose axes lie in memory in `order`, slowest first."""
    packed = empty(tuple([shape[axis] for axis in order]), dtype)
    return packed.transpose([order.index(axis) for axis in range(len(shape))])


cdef inline line_up_values(Plan plan, View view):
    """Lines up a view that has one value for each sample, by inserting the class axes."""
    if view.ndim == plan.prediction.ndim:
        return
    if plan.class_axes is None:
        view.insert_axis(plan.axis)
    else:
        for axis in sorted(plan.class_axes):
            view.insert_axis(axis)
