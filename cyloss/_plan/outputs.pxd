# Allocates or checks the arrays that a call writes, and chooses their order in memory.
from libc.stdlib cimport llabs

from cyloss._core.problem cimport FLOAT32, FLOAT64, Dtype
from cyloss._plan.class_axes cimport empty_in_order, line_up_values, steps_evenly
from cyloss._plan.conversion cimport code_of
from cyloss._plan.overlap cimport coincide, overlaps, overlaps_itself, share_memory
from cyloss._plan.plan cimport Plan
from cyloss._plan.view cimport (
    MAX_DIMS, View, dtype_of_output, host_view, require_known_dtype, view_of_out, view_of_output,
)


cdef inline void sort_axes(View prediction, int* order) noexcept:
    """Fills `order` with the prediction's axes, slowest in memory first.

    Axes of length 1 keep their places. A broadcast prediction has no such order, and gets C order.
    """
    cdef int axis, place, moving = 0
    cdef int[MAX_DIMS] long_axes
    cdef Py_ssize_t step
    for axis in range(prediction.ndim):
        order[axis] = axis
    for axis in range(prediction.ndim):
        if prediction.lengths[axis] > 1:
            if prediction.steps[axis] == 0:
                return
            place, step = moving, llabs(prediction.steps[axis])
            while place and llabs(prediction.steps[long_axes[place - 1]]) < step:
                long_axes[place] = long_axes[place - 1]
                place -= 1
            long_axes[place] = axis
            moving += 1
    moving = 0
    for axis in range(prediction.ndim):
        if prediction.lengths[axis] > 1:
            order[axis] = long_axes[moving]
            moving += 1


cdef inline object empty_like_prediction(Plan plan, empty, dtype):
    cdef View prediction = plan.prediction
    cdef int axis
    for axis in range(prediction.ndim):
        if plan.order[axis] != axis:
            return empty_in_order(empty, prediction.own_shape, dtype, plan.axis_order)
    return empty(prediction.own_shape, dtype)


cdef inline View checked_out(str name, out, View prediction, tuple shape, dtype):
    """Returns a view of `out`, after checking that it can take a result of this shape and dtype."""
    cdef View view = view_of_out(name, out)
    if view.on_device != prediction.on_device:
        raise ValueError(
            f"{name} must be where {prediction.name} is: both on the host, or both on a GPU"
        )
    if view.code != (prediction.code if dtype is prediction.dtype else code_of(dtype)):
        raise TypeError(f"{name} has dtype {view.dtype}; expected the result's dtype, {dtype}")
    if view.own_shape != shape:
        raise ValueError(f"{name} has shape {view.own_shape}; expected the result's shape, {shape}")
    if view.read_only:
        raise ValueError(f"{name} is read-only; expected a writeable array")
    if overlaps_itself(view):
        raise ValueError(
            f"{name} is a broadcast view, or otherwise overlaps itself; expected an array whose "
            "elements are distinct"
        )
    return view


cdef inline View new_output(Plan plan, empty, bint per_sample, out):
    """Returns the view that the kernels write one output to: of `out`, or else of a new array.

    If the kernels cannot write to `out` directly, they write to other memory that is copied later.
    """
    cdef View view, given = None, prediction = plan.prediction
    cdef Dtype code = prediction.code if prediction.code <= FLOAT64 else FLOAT64
    if per_sample and code < FLOAT32:
        code = FLOAT32
    dtype = dtype_of_output(prediction, code)
    if out is None and not per_sample:
        require_known_dtype(prediction, "pass out")
        if plan.result_order is not None:
            out = empty_in_order(empty, prediction.own_shape, dtype, plan.result_order)
    if out is not None:
        given = checked_out(
            "out", out, prediction, plan.values_shape if per_sample else prediction.own_shape, dtype
        )
        if per_sample:
            line_up_values(plan, given)
        given.is_indirect = not can_write_directly(plan, given)
        if given.on_device or not given.is_indirect:
            return given
    if per_sample:
        array = empty(plan.values_shape, dtype)
    else:
        array = empty_like_prediction(plan, empty, dtype)
    if prediction.on_device:
        view = view_of_output("result", array)
    else:
        view = host_view("result", array, dtype, code)
    view.code, view.out, view.displaced = code, given and given.out, given
    if per_sample:
        line_up_values(plan, view)
    return view


cdef inline View new_ranks(Plan plan, empty):
    cdef View view = view_of_output("result", empty(plan.values_shape, "int64"))
    line_up_values(plan, view)
    return view


cdef inline bint can_write_directly(Plan plan, View out) except -1:
    """Whether the kernels can write to `out`. It may be the prediction, but overlap no input."""
    return (
        out.is_aligned() and out.dtype.isnative and steps_evenly(plan, out)
        and (coincide(out, plan.prediction) or not overlaps(out, plan.prediction))
        and not overlaps(out, plan.target) and not overlaps(out, plan.weight)
        and not overlaps(out, plan.class_weight) and not overlaps(out, plan.pos_weight)
        and not overlaps(out, plan.grad_output) and not overlaps(out, plan.second_grad_output)
    )


cdef inline require_apart(View gradient, View hessian):
    if share_memory(gradient.displaced or gradient, hessian.displaced or hessian):
        raise ValueError("the two arrays in out overlap; expected one for each result")


cdef inline object returned(View view):
    """Returns an output as the user receives it, after any copy into an `out` on the host."""
    if view.out is not None:
        if view.displaced is not None:
            view.displaced.array[...] = view.array
        return view.out
    # As a ufunc does, give a NumPy scalar for an array with no axes.
    return view.owner if view.own_shape or view.on_device else view.owner[()]
