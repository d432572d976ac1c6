# Reads a call's arguments into its plan, for each kind of operation.
#
# `given` holds the arguments that the caller passed. A missing one is read as None, except where
# `or_default` takes it from `defaults`. The plan already holds the prediction and numeric options.
#
# `plan.target` is the kernel's second array, whatever its parameter is called, and
# `plan.pos_weight` also carries a focal loss's alpha for each class.
from cyloss._core.lowering cimport allows_ignore_index
from cyloss._core.operations cimport (
    ALPHA, CLASS_AXIS_LOSS, CLASS_AXIS_SUMMARY, DENSE_TARGETS, ELEMENTWISE_LOSS, ELEMENTWISE_MAP,
    LABELS, SECOND_UPSTREAM, TEACHER_LOGITS, Option,
)
from cyloss._core.problem cimport FLOAT64, sums_width, whole_classes
from cyloss._plan.class_axes cimport line_up_values, set_class_axes
from cyloss._plan.plan cimport Plan
from cyloss._plan.scalars cimport (
    as_bool, as_integer, axis_of, normalizer_from_fg_num, set_ignore_index, set_ignored_element,
    set_number, set_reduction,
)
from cyloss._plan.shapes cimport (
    broadcast_argument, class_axis_of, element_sample_weight, line_up_class_target,
    line_up_dense_elements, line_up_focal_labels, mismatch, require_class_axis, same_shape,
    set_class_sample_weight, set_grad_output, shape_of_values, teacher_view, unlabelled_axis_of,
    upstream_view, weights_of_classes,
)
from cyloss._plan.view cimport View, view_of_input


cdef inline object or_default(dict given, dict defaults, str name):
    return given[name] if name in given else defaults.get(name)


cdef inline bint has_axes(value) except -1:
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, (list, tuple)) or hasattr(value, "__cuda_array_interface__")


cdef inline read_number(Plan plan, Option option, value):
    """Checks and sets a numeric option. An array of alphas is left to `read_element_weights`."""
    if option == ALPHA and not isinstance(value, float) and has_axes(value):
        plan.settings.has_class_alphas, value = True, None
    set_number(&plan.settings, option, value)


cdef inline read_element_weights(Plan plan, dict given):
    weight, sample_weight = given.get("weight"), given.get("sample_weight")
    if sample_weight is None:
        plan.weight = broadcast_argument("weight", weight, plan.prediction)
    elif weight is None:
        plan.weight = element_sample_weight(sample_weight, plan.prediction)
        plan.settings.weight_counts = True
    else:
        raise ValueError(
            "weight and sample_weight were both given; pass their product as sample_weight, "
            "or as weight with a normalizer"
        )
    plan.pos_weight = broadcast_argument("pos_weight", given.get("pos_weight"), plan.prediction)
    if plan.settings.has_class_alphas:
        require_class_axis(plan.prediction)
        plan.pos_weight = weights_of_classes(
            "alpha", given["alpha"], plan.prediction, plan.prediction.ndim - 1,
            plan.prediction.lengths[plan.prediction.ndim - 1],
        )


cdef inline read_elementwise_loss(Plan plan, dict given, dict defaults):
    normalizer, fg_num = given.get("normalizer"), given.get("fg_num")
    plan.target_parameter, plan.target = "targets", view_of_input("targets", given["targets"])
    if given.get("background") is None:
        line_up_dense_elements(plan)
    else:
        line_up_focal_labels(plan, given["background"])
    if given.get("ignore_index") is not None:
        set_ignored_element(plan, given["ignore_index"])
    if fg_num is not None:
        if normalizer is not None:
            raise ValueError(
                "fg_num and normalizer were both given; fg_num=n is normalizer=max(n, 1)"
            )
        normalizer = normalizer_from_fg_num(fg_num)
    set_reduction(&plan.settings, or_default(given, defaults, "reduction"), normalizer)
    read_element_weights(plan, given)
    set_grad_output(plan, given.get("grad_output"))


cdef inline read_class_target(Plan plan, dict given, dict defaults):
    """Reads the labels or dense targets of a class-axis operation, and the axis that they imply."""
    ignore_index = or_default(given, defaults, "ignore_index")
    plan.target_parameter = "labels" if "labels" in given else "targets"
    plan.target = view_of_input(plan.target_parameter, given[plan.target_parameter])
    plan.axis = class_axis_of(given.get("axis"), plan.prediction, plan.target)
    line_up_class_target(plan)
    if ignore_index is None:
        return
    ignore_index = as_integer("ignore_index", ignore_index, "an integer or None")
    if not allows_ignore_index(&plan.settings, ignore_index < 0):
        raise ValueError(
            f"ignore_index is {ignore_index}, but it applies to labels and these targets are "
            "dense; leave samples out with sample_weight"
        )
    if plan.settings.has_labels:
        set_ignore_index(plan, ignore_index)


cdef inline read_class_axis_loss(Plan plan, dict given, dict defaults):
    class_weight = given.get("class_weight")
    if plan.settings.features & (DENSE_TARGETS | LABELS):
        read_class_target(plan, given, defaults)
    else:
        plan.axis = unlabelled_axis_of(given.get("axis"), plan.prediction)
        plan.values_shape = shape_of_values(plan.prediction.own_shape, (plan.axis,), None, False)
    if plan.settings.features & TEACHER_LOGITS:
        plan.target = teacher_view(given["teacher_logits"], plan.prediction, plan.axis)
    set_reduction(&plan.settings, or_default(given, defaults, "reduction"), given.get("normalizer"))
    set_class_sample_weight(plan, given.get("sample_weight"))
    if class_weight is not None:
        plan.class_weight = weights_of_classes(
            "class_weight", class_weight, plan.prediction, plan.axis,
            whole_classes(&plan.settings, plan.prediction.lengths[plan.axis]),
        )
    set_grad_output(plan, given.get("grad_output"))


cdef inline read_score_upstreams(Plan plan, dict given):
    """Reads the two items of the `grad_output` of label_scores.grad, which come by name."""
    plan.grad_output = upstream_view(
        plan, "d_log_prob", given["d_log_prob"], &plan.settings.grad_output
    )
    plan.second_grad_output = upstream_view(
        plan, "d_entropy", given["d_entropy"], &plan.settings.second_grad_output
    )


cdef inline read_logsumexp(Plan plan, dict given):
    """Reads logsumexp's arguments. `cyloss.torch` adds a `grad_output` to get the gradient."""
    grad_output = given.get("grad_output")
    plan.target = broadcast_argument("weights", given.get("weights"), plan.prediction)
    plan.settings.has_term_weights = plan.target is not None
    plan.settings.returns_sign = as_bool("return_sign", given.get("return_sign"))
    plan.values_shape = shape_of_values(
        plan.prediction.own_shape, (plan.axis,) if plan.class_axes is None else plan.class_axes,
        None, as_bool("keepdims", given.get("keepdims")),
    )
    plan.wants_value, plan.wants_result = grad_output is None, grad_output is not None
    if grad_output is not None:
        plan.grad_output = view_of_input("grad_output", grad_output)
        assert plan.grad_output.own_shape == plan.values_shape
        line_up_values(plan, plan.grad_output)


cdef inline read_softmax_family(Plan plan, dict given, dict defaults):
    """Reads the arguments of softmax, log_softmax, their gradients, or logsumexp."""
    axis = or_default(given, defaults, "axis")
    if axis is None or isinstance(axis, tuple):
        set_class_axes(plan, None if axis is None else tuple(axis))
    else:
        require_class_axis(plan.prediction)
        plan.axis = axis_of(axis, plan.prediction)
    if plan.settings.features & DENSE_TARGETS:
        plan.target = view_of_input("grad_output", given.get("grad_output"))
        if not same_shape(plan.target, plan.prediction):
            raise ValueError(f"{mismatch(plan.target, plan.prediction)}; expected the same shape")
    if plan.settings.kind == CLASS_AXIS_SUMMARY:
        read_logsumexp(plan, given)
    else:
        plan.wants_result = True


cdef inline View sums_view(Plan plan, source):
    """Lines up stored sums of shape (parts, *samples, width), with the parts as their classes."""
    cdef View view = view_of_input("sums", source)
    cdef Py_ssize_t parts = view.lengths[0], step = view.steps[0]
    view.drop_axis(0)
    view.ndim -= 1
    assert view.code == FLOAT64 and view.steps[view.ndim] in (0, 8)
    assert view.lengths[view.ndim] == sums_width(&plan.settings)
    line_up_values(plan, view)
    view.lengths[plan.axis], view.steps[plan.axis] = parts, step
    return view


cdef inline read_stored_sums(Plan plan, dict given):
    """Reads the private arguments that `Function` in _api/function.py describes."""
    sums, first_sums, sums_out = given.get("sums"), given.get("first_sums"), given.get("sums_out")
    if sums is not None or first_sums is not None:
        plan.sums = sums_view(plan, first_sums if sums is None else sums)
        plan.settings.parts, plan.settings.sums_again = plan.sums.lengths[plan.axis], sums is None
    if sums_out is not None:
        plan.sums_out = sums_view(plan, sums_out)
        plan.settings.only_sums = plan.settings.all_classes != 0


cdef inline read_arguments(Plan plan, dict given, dict defaults):
    """Fills the plan from `given`, according to the kind of its operation."""
    if plan.settings.kind == ELEMENTWISE_LOSS:
        read_elementwise_loss(plan, given, defaults)
    elif plan.settings.kind == CLASS_AXIS_LOSS:
        read_class_axis_loss(plan, given, defaults)
    elif plan.settings.kind == ELEMENTWISE_MAP:
        plan.wants_result = True
    elif plan.settings.features & SECOND_UPSTREAM:
        read_class_target(plan, given, defaults)
        read_score_upstreams(plan, given)
        plan.wants_result = True
    elif plan.settings.features & LABELS:  # label_scores
        read_class_target(plan, given, defaults)
        plan.wants_value = True
    else:
        read_softmax_family(plan, given, defaults)
