# Lines each array up with the prediction, or raises an error that explains why it does not fit. To
# line an array up is to add or drop axes of length 1 until it has the prediction's rank, with each
# of its axes in the place of the prediction's matching axis. It then broadcasts to the prediction.
from cyloss._core.lowering cimport set_background
from cyloss._core.operations cimport DENSE_TARGETS, LABELS
from cyloss._core.problem cimport NONE, is_elementwise, is_loss, read_scalar
from cyloss._plan.plan cimport Plan
from cyloss._plan.scalars cimport as_integer, axis_of, set_ignore_index
from cyloss._plan.view cimport View, view_of_input


cdef inline tuple without_axis(tuple shape, int axis):
    return shape[:axis] + shape[axis + 1:]


cdef inline tuple shape_of_values(tuple shape, tuple axes, tuple target_shape, bint keepdims):
    """The shape of a result with one value for each sample of a prediction of this `shape`.

    That is the labels' shape, if the target holds labels. Otherwise it is the prediction's without
    the class `axes`, which `keepdims` keeps with length 1.
    """
    if target_shape is not None and (len(target_shape) != len(shape) or target_shape != shape):
        return target_shape
    if len(axes) == 1 and not keepdims:
        return without_axis(shape, axes[0])
    return tuple([
        1 if axis in axes else length for axis, length in enumerate(shape)
        if keepdims or axis not in axes
    ])


cdef inline bint spans_samples(View view, View prediction, int axis, bint may_repeat) noexcept:
    """Whether the view has the prediction's shape, with `axis` removed or of length 1.

    With `may_repeat`, any other axis may have length 1 too.
    """
    cdef bint kept = view.ndim == prediction.ndim
    cdef Py_ssize_t length
    cdef int i
    if not (view.lengths[axis] == 1 if kept else view.ndim == prediction.ndim - 1):
        return False
    for i in range(prediction.ndim):
        if i != axis:
            length = view.lengths[i - (i > axis and not kept)]
            if length != prediction.lengths[i] and not (may_repeat and length == 1):
                return False
    return True


cdef inline bint fits_samples(View view, View prediction, int axis) noexcept:
    """Whether the view has exactly one entry for each sample, if `axis` is the class axis."""
    return spans_samples(view, prediction, axis, False)


cdef inline void line_up_samples(View view, View prediction, int axis) noexcept:
    if view.ndim < prediction.ndim:
        view.insert_axis(axis)


cdef inline bint is_prefix(View view, View other) noexcept:
    """Whether `other`'s shape begins with `view`'s."""
    cdef int axis
    for axis in range(view.ndim):
        if axis >= other.ndim or view.lengths[axis] != other.lengths[axis]:
            return False
    return True


cdef inline bint same_shape(View view, View other) noexcept:
    return view.ndim == other.ndim and is_prefix(view, other)


cdef inline bint match_shape(View view, View prediction) noexcept:
    """Tries to give the view the prediction's shape, and returns whether it now has it.

    The two may differ by a last or second axis of length 1, as (N,) and (N, 1) do.
    """
    if view.ndim == prediction.ndim + 1 and view.lengths[prediction.ndim] == 1:
        if is_prefix(prediction, view):
            view.ndim -= 1
    elif view.ndim + 1 == prediction.ndim and prediction.lengths[view.ndim] == 1:
        if is_prefix(view, prediction):
            view.insert_axis(view.ndim)
    if view.ndim == prediction.ndim + 1 > 2 and fits_samples(prediction, view, 1):
        if view.lengths[1] == 1:
            view.drop_axis(1)
    elif prediction.ndim == view.ndim + 1 > 2 and fits_samples(view, prediction, 1):
        if prediction.lengths[1] == 1:
            view.insert_axis(1)
    return same_shape(view, prediction)


cdef inline str mismatch(View view, View prediction):
    """Returns the start of an error message about the shapes of two arrays."""
    return (
        f"{view.name} has shape {view.own_shape}, "
        f"but {prediction.name} has shape {prediction.own_shape}"
    )


cdef inline View broadcast_argument(str name, source, View prediction):
    if source is None:
        return None
    cdef View view = view_of_input(name, source)
    if not (match_shape(view, prediction) or view.broadcast_to(prediction)):
        raise ValueError(f"{mismatch(view, prediction)}; expected a shape that broadcasts to it")
    return view


cdef inline View element_sample_weight(source, View prediction):
    """Lines up an elementwise loss's `sample_weight`, which matches the leading axes."""
    cdef View view = view_of_input("sample_weight", source)
    if is_prefix(view, prediction):
        while view.ndim < prediction.ndim:
            view.insert_axis(view.ndim)
    elif not (
        match_shape(view, prediction) or (
            view.ndim == prediction.ndim and view.broadcast_to(prediction)
        )
    ):
        raise ValueError(
            f"{mismatch(view, prediction)}; expected its leading axes, or a shape of the same rank "
            "that broadcasts to it. To weigh columns, use weight"
        )
    return view


cdef inline line_up_dense_elements(Plan plan):
    cdef View target = plan.target, prediction = plan.prediction
    if match_shape(target, prediction) or target.ndim == 0 and target.broadcast_to(prediction):
        return
    if (
        plan.settings.features & LABELS and prediction.ndim
        and fits_samples(target, prediction, prediction.ndim - 1)
    ):
        classes = prediction.lengths[prediction.ndim - 1]
        raise ValueError(
            f"{mismatch(target, prediction)}. If these are labels, say how they are numbered: "
            f"background=0 for classes 1..{classes}, "
            f"or background={classes} for classes 0..{classes - 1}"
        )
    raise ValueError(
        f"{mismatch(target, prediction)}; expected the same shape. For one class label per sample, "
        "use softmax_cross_entropy"
    )


cdef inline line_up_focal_labels(Plan plan, background):
    """`background` has no default, for a wrong guess would shift every label by one class."""
    cdef View target = plan.target, prediction = plan.prediction
    require_class_axis(prediction)
    plan.axis, target.name = prediction.ndim - 1, "labels"
    classes = prediction.lengths[plan.axis]
    if (
        target.ndim and fits_samples(prediction, target, target.ndim - 1)
        and not fits_samples(target, prediction, plan.axis)
    ):
        raise ValueError(
            f"{mismatch(target, prediction)}. Are the arguments swapped? logits comes first"
        )
    background = as_integer("background", background, "0, the number of classes, or None")
    if not (0 <= background <= classes and set_background(&plan.settings, background, classes)):
        raise ValueError(
            f"background is {background}; expected 0 (classes 1..{classes}) "
            f"or {classes} (classes 0..{classes - 1})"
        )
    if not fits_samples(target, prediction, plan.axis):
        raise ValueError(
            f"{mismatch(target, prediction)}; with background, expected one label for each row: "
            f"shape {prediction.own_shape[:-1]}. For dense targets, leave background out"
        )
    line_up_samples(target, prediction, plan.axis)
    plan.settings.has_labels = True
    set_ignore_index(plan, plan.settings.ignore_index)  # uint64 labels cannot hold that -1


cdef inline require_class_axis(View prediction):
    if prediction.ndim == 0:
        raise ValueError(f"{prediction.name} has shape (); expected an array with a class axis")


cdef inline int class_axis_of(axis, View prediction, View target) except -1:
    """Returns the class axis of a loss with a target. The default is the last, unless ambiguous."""
    cdef int last = prediction.ndim - 1
    require_class_axis(prediction)
    if axis is not None:
        return axis_of(axis, prediction)
    if same_shape(target, prediction):
        if prediction.ndim != 2 and prediction.lengths[last] != 1:
            remedy = (
                "pass axis=0 if this is one sample, or use binary_cross_entropy_with_logits or "
                "binary_cross_entropy for binary data" if last == 0
                else "pass axis=1 for (N, C, ...) or axis=-1 for (..., C)"
            )
            raise ValueError(
                f"dense targets of shape {target.own_shape} need an explicit axis: {remedy}"
            )
    elif (
        last > 1 and fits_samples(target, prediction, last) and fits_samples(target, prediction, 1)
    ):
        raise ValueError(
            f"labels of shape {target.own_shape} fit two axes of {prediction.name}, of shape "
            f"{prediction.own_shape}; pass axis=1 or axis=-1"
        )
    return last


cdef inline int unlabelled_axis_of(axis, View prediction) except -1:
    """Returns the class axis of a loss without labels.

    The default is the last axis. Four or more axes are usually images, and so need an explicit one.
    """
    require_class_axis(prediction)
    if axis is None and prediction.ndim >= 4:
        raise ValueError(
            f"{prediction.name} of shape {prediction.own_shape} needs an explicit axis: "
            "pass axis=1 for (N, C, ...) or axis=-1 for (..., C)"
        )
    return axis_of(-1 if axis is None else axis, prediction)


cdef inline require_several_classes(View target, View prediction, int axis):
    if prediction.lengths[axis] == 1:
        raise ValueError(
            f"{prediction.name} and {target.name} have shape {target.own_shape}, which is one "
            f"class on axis {axis}; for binary data, use binary_cross_entropy_with_logits or "
            "binary_cross_entropy"
        )


cdef inline line_up_class_target(Plan plan):
    """Decides from its shape whether the target holds labels or is dense, and lines it up."""
    cdef View target = plan.target, prediction = plan.prediction
    cdef bint is_dense = same_shape(target, prediction)
    if is_dense:
        require_several_classes(target, prediction, plan.axis)
    elif fits_samples(target, prediction, plan.axis):
        plan.settings.has_labels, target.name = True, "labels"
        line_up_samples(target, prediction, plan.axis)
    else:
        raise class_target_error(plan)
    plan.values_shape = shape_of_values(prediction.own_shape, (plan.axis,), target.own_shape, False)
    require_target_form(plan)


cdef inline class_target_error(Plan plan):
    """The error for a target whose shape suits neither labels nor dense targets."""
    cdef View target = plan.target, prediction = plan.prediction
    fitting = [f"axis={i}" for i in range(prediction.ndim) if fits_samples(target, prediction, i)]
    hint = ""
    if fitting:
        hint = f". As labels they would fit {' or '.join(fitting)}"
    elif any([fits_samples(prediction, target, axis) for axis in range(target.ndim)]):
        hint = f". Are the arguments swapped? {prediction.name} comes first"
    return ValueError(
        f"{mismatch(target, prediction)}; with classes on axis {plan.axis}, expected labels of "
        f"shape {without_axis(prediction.own_shape, plan.axis)} or dense targets of the same "
        f"shape{hint}"
    )


cdef inline require_target_form(Plan plan):
    """Refuses labels if the operation takes only dense targets, and the reverse."""
    cdef View target = plan.target, prediction = plan.prediction
    if not (plan.settings.has_labels or plan.settings.features & DENSE_TARGETS):
        raise ValueError(
            f"labels has the shape of {prediction.name}, {target.own_shape}; expected one label "
            f"for each sample: shape {plan.values_shape}. For one-hot rows, pass their argmax"
        )
    if plan.settings.has_labels and not plan.settings.features & LABELS:
        raise ValueError(
            f"targets has shape {target.own_shape}; expected probabilities of shape "
            f"{prediction.own_shape}. For labels, use softmax_cross_entropy"
        )


cdef inline View teacher_view(source, View prediction, int axis):
    cdef View view = view_of_input("teacher_logits", source)
    if same_shape(view, prediction):
        require_several_classes(view, prediction, axis)
        return view
    hint = ""
    if fits_samples(view, prediction, axis):
        hint = ". For labels, use softmax_cross_entropy"
    elif view.ndim == prediction.ndim and (
        without_axis(view.own_shape, axis) == without_axis(prediction.own_shape, axis)
    ):
        hint = ". If one vocabulary is padded, slice it to the other's length"
    raise ValueError(f"{mismatch(view, prediction)}; expected the same shape{hint}")


cdef inline set_class_sample_weight(Plan plan, source):
    if source is None:
        return
    cdef View view = view_of_input("sample_weight", source), prediction = plan.prediction
    if not spans_samples(view, prediction, plan.axis, True):
        raise ValueError(
            f"{mismatch(view, prediction)}; expected one weight for each sample: "
            f"shape {without_axis(prediction.own_shape, plan.axis)}, or 1 for any of those lengths"
        )
    line_up_samples(view, prediction, plan.axis)
    plan.weight, plan.settings.weight_counts = view, True


cdef inline View weights_of_classes(
    str name, source, View prediction, int axis, Py_ssize_t classes
):
    """Checks that an argument has one weight for each class, and lines it up along `axis`."""
    cdef View view = view_of_input(name, source)
    if view.ndim != 1 or view.lengths[0] != classes:
        raise ValueError(
            f"{name} has shape {view.own_shape}; expected one weight for each class: "
            f"shape ({classes},)"
        )
    while view.ndim < prediction.ndim:
        view.insert_axis(0 if view.ndim <= axis else view.ndim)
    return view


cdef inline bint broadcasts(tuple shape, tuple to):
    return len(shape) <= len(to) and all(
        [own in (1, full) for own, full in zip(shape[::-1], to[::-1])]
    )


cdef inline line_up_sample_grad_output(Plan plan, View view):
    """Lines up an upstream gradient, which broadcasts to the values with or without their axis."""
    cdef View prediction = plan.prediction
    cdef tuple absent = without_axis(prediction.own_shape, plan.axis)
    cdef tuple kept = absent[:plan.axis] + (1,) + absent[plan.axis:]
    for shape in (absent if view.own_shape == absent else plan.values_shape, absent, kept):
        if broadcasts(view.own_shape, shape):
            while view.ndim < len(shape):
                view.insert_axis(0)
            line_up_samples(view, prediction, plan.axis)
            return
    raise ValueError(
        f"{view.name} has shape {view.own_shape}; expected one that broadcasts to the shape of the "
        f"{'loss' if is_loss(&plan.settings) else 'labels'}, {plan.values_shape}"
    )


cdef inline View upstream_view(Plan plan, str name, source, double* number):
    """Lines up an upstream gradient. One number on the host is stored in `number` instead."""
    if isinstance(source, float):
        number[0] = source
        return None
    cdef View view = view_of_input(name, source)
    if view.ndim == 0 and not view.on_device:
        number[0] = read_scalar(view.data, view.code)
        return None
    if view.ndim and plan.settings.reduction != NONE:
        raise ValueError(
            f"{name} has shape {view.own_shape}; expected a scalar, unless reduction='none'"
        )
    if is_elementwise(&plan.settings):
        return broadcast_argument(name, view, plan.prediction)
    line_up_sample_grad_output(plan, view)
    return view


cdef inline set_grad_output(Plan plan, source):
    if source is not None:
        plan.grad_output = upstream_view(plan, "grad_output", source, &plan.settings.grad_output)
