"""Decides what a call means, once for both devices: shapes, dtypes, target form and options."""
cimport cython

from cyloss._host.from_plan cimport Sizes, sizes_of
from cyloss._lowering cimport (
    allows_hessian, allows_ignore_index, constants_of, has_checked_targets, labels_decide_validity,
    only_label_counts, set_defaults, unweighted_cost, variant_of,
)
from cyloss._operations cimport (
    CAPPED, CLASS_AXIS_SUMMARY, DENSE_TARGETS, GENERAL, HESSIAN, LABELLED, LABELS, LOPSIDED, MIXED,
    NORMALIZER, OPERATION_COUNT, OPTION_COUNT, RANKS, REVERSED, TEACHER_LOGITS, TEMPERED, WEIGHTED,
    Description, Operation, Option, Rule, description_of, rule_of,
)
from cyloss._planning.class_axes cimport (
    evenly_stepped, line_up_values, set_class_axes, summary_shape,
)
from cyloss._planning.cold_paths cimport divisor_as_normalizer, located_fault, rescale_plan
from cyloss._planning.outputs cimport new_output, new_ranks, require_apart, returned, sort_axes
from cyloss._planning.scalars cimport (
    axis_of, flag, integer, no_hessian_error, normalizer_from_fg_num, set_device, set_ignore_index,
    set_ignored_element, set_number, set_reduction,
)
from cyloss._planning.shapes cimport (
    broadcast_argument, class_axis_of, element_sample_weight, line_up_class_target,
    line_up_dense_elements, line_up_focal_labels, mismatch, require_class_axis,
    require_target_form, same_shape, set_class_sample_weight, set_grad_output, teacher_of,
    unlabelled_axis_of, weights_of_classes, without_axis,
)
from cyloss._problem cimport (
    FLOAT32, LONGDOUBLE, NONE, Settings, highest_label, is_elementwise, is_loss,
)
from cyloss._scales cimport (
    ELEMENTS_OF_ROWS, ELEMENT_WEIGHTS, KEPT_ELEMENTS, NO_SUM, SAMPLE_WEIGHTS, scales_for,
    weight_sum_of,
)
from cyloss._view cimport view_of_input, view_of_output

import numpy as np

from cyloss._errors import bad_value

cdef dict VARIANT_NAMES = {
    GENERAL: "general", LABELLED: "labelled", TEMPERED: "tempered", CAPPED: "capped",
    MIXED: "mixed", LOPSIDED: "lopsided", REVERSED: "reversed", WEIGHTED: "weighted",
}
cdef dict SUM_NAMES = {
    NO_SUM: None, SAMPLE_WEIGHTS: "sample_weights", ELEMENT_WEIGHTS: "element_weights",
    ELEMENTS_OF_ROWS: "elements_of_rows", KEPT_ELEMENTS: "kept_elements",
}
cdef dict OPERATION_CODES = {}  # by name
cdef Settings[OPERATION_COUNT] default_settings
OPERATIONS = {}  # the table's rows, for Python


cdef read_table():
    cdef Description row
    cdef Settings* settings
    cdef Rule rule
    cdef int operation, i
    for operation in range(<int>OPERATION_COUNT):
        row, settings = description_of(<Operation>operation), &default_settings[operation]
        set_defaults(settings, <Operation>operation)
        name, defaults = row.name.decode("ascii"), {}
        for i in range(OPTION_COUNT):
            rule = rule_of(<Option>(1 << i), <Operation>operation, &settings.numbers)
            if settings.options >> i & 1:
                is_none = rule.takes_none and rule.by_default == rule.neutral
                defaults[rule.name.decode("ascii")] = None if is_none else rule.by_default
        OPERATION_CODES[name] = operation, row.prediction.decode("ascii")
        OPERATIONS[name] = {
            "is_loss": is_loss(settings), "is_elementwise": is_elementwise(settings),
            "is_summary": row.kind == CLASS_AXIS_SUMMARY,
            "has_checked_targets": has_checked_targets(settings),
            "takes_dense_targets": row.features & DENSE_TARGETS != 0,
            "takes_labels": row.features & LABELS != 0, "has_hessian": row.features & HESSIAN != 0,
            "defaults": defaults,
            "variants": [text for code, text in VARIANT_NAMES.items() if row.variants & code],
        }


read_table()


@cython.final
cdef class WideNormalizer:
    """`fraction * 2**exponent`, which a float cannot hold."""

    def __init__(self, double fraction, int exponent):
        self.fraction, self.exponent = fraction, exponent

    def __reduce__(self):
        return WideNormalizer, (self.fraction, self.exponent)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Plan:
    """A checked call. Every array in it has the prediction's rank, and broadcasts to it.

    A backend binds the outputs, runs the kernels, and returns what `deliver` gives.
    """

    @property
    def name(self):
        return description_of(self.settings.operation).name.decode("ascii")

    @property
    def row(self):
        return OPERATIONS[self.name]

    @property
    def axis_order(self):
        return [self.order[axis] for axis in range(self.prediction.ndim)]

    @property
    def checked_inputs(self):
        """Those in which a kernel may find a bad value."""
        return self.prediction, self.target, self.weight, self.class_weight, self.pos_weight

    @property
    def returns_a_number(self):
        return self.wants_value and self.settings.reduction != NONE

    def out_views(self):
        given = self.out, self.hessian_out
        return [view_of_output("out", out) for out in given if out is not None]

    cpdef request(self, bint value, bint result, bint hessian):
        """Says which of a loss's value, gradient and Hessian to compute."""
        if not is_loss(&self.settings):
            return
        self.wants_value, self.wants_result, self.wants_hessian = value, result, hessian
        if not result and self.out is not None and self.settings.reduction != NONE:
            raise ValueError("out was given, but a reduced loss is a float; use reduction='none'")
        if hessian and not allows_hessian(&self.settings):
            raise no_hessian_error(&self.settings)
        if hessian and self.out is not None:
            if not isinstance(self.out, tuple):
                raise TypeError(
                    f"out is a {type(self.out).__name__}; expected a tuple (grad, hess)"
                )
            if len(self.out) != 2:
                raise ValueError(f"out has {len(self.out)} items; expected a tuple (grad, hess)")
            self.out, self.hessian_out = self.out

    cpdef bind_outputs(self, empty):
        if self.wants_value and self.settings.reduction == NONE:
            self.values = new_output(
                self, empty, not is_elementwise(&self.settings),
                None if self.wants_result else self.out,
            )
        if self.settings.features & RANKS or self.settings.returns_sign and self.wants_value:
            self.second = new_output(self, empty, True, None)
        if self.settings.features & RANKS:
            self.rank = new_ranks(self, empty)
        if self.wants_result:
            self.result = new_output(self, empty, False, self.out)
        if self.wants_hessian:
            self.hessian = new_output(self, empty, False, self.hessian_out)
            require_apart(self.result, self.hessian)

    cpdef deliver(self, loss):
        if self.wants_hessian:
            return returned(self.result), returned(self.hessian)
        if self.rank is not None:
            return returned(self.values), returned(self.second), returned(self.rank)
        if self.second is not None:
            return returned(self.values), returned(self.second)
        if not self.wants_value:
            return returned(self.result)
        value = loss if self.values is None else returned(self.values)
        return (value, returned(self.result)) if self.wants_result else value

    # The lowering, for callers written in Python.

    @property
    def variant(self):
        return VARIANT_NAMES[variant_of(&self.settings)]

    @property
    def only_label_counts(self):
        return only_label_counts(&self.settings)

    @property
    def labels_decide_validity(self):
        return labels_decide_validity(&self.settings)

    @property
    def weight_sum(self):
        return SUM_NAMES[weight_sum_of(&self.settings)]

    @property
    def sizes(self):
        cdef Sizes sizes = sizes_of(self, self.order)
        return sizes.count, sizes.classes, sizes.inner, highest_label(&self.settings, sizes.classes)

    @property
    def constants(self):
        return constants_of(
            &self.settings, sizes_of(self, self.order).classes, self.prediction.code > FLOAT32
        )

    @property
    def unweighted_cost(self):
        return unweighted_cost(&self.settings)

    @property
    def unweighted_scales(self):
        """They hold if there are no weights and no sum of weights."""
        return scales_for(
            &self.settings, sizes_of(self, self.order).count, False,
            self.prediction.code > FLOAT32, 0, 1,
        )

    @property
    def fingerprint(self):
        """Equal for calls that differ only in their arrays' addresses, dtypes and strides."""
        cdef Py_ssize_t ndim = self.prediction.ndim
        return (
            (<char*>&self.settings)[:sizeof(Settings)], self.axis, self.class_axes,
            (<char*>self.order)[:ndim * sizeof(int)],
            (<char*>self.prediction.lengths)[:ndim * sizeof(Py_ssize_t)],
        )

    # Cold paths, which run on the host for both devices. `inputs` are `checked_inputs` there.

    def missing_kernel_error(self, device):
        return NotImplementedError(f"{self.name} has no {self.variant} kernel for the {device}")

    def bad_input_error(self, tuple inputs):
        return bad_value(self, *located_fault(self, inputs))

    def extreme_divisor(self):
        """The mean's, of a valid call on the host."""
        return divisor_as_normalizer(self)

    def rescale_weights(self, tuple inputs):
        """Takes the second run's settings, and its weights as host arrays."""
        rescale_plan(self, inputs, np.empty)


cdef Plan new_plan(str name, prediction, out, tuple options):
    """`options` are those of the operation's row, in the order of `Option`."""
    cdef Plan plan = Plan.__new__(Plan)
    cdef int operation, i, taken = 0
    cdef Option option
    operation, prediction_name = <tuple>OPERATION_CODES[name]
    plan.settings, plan.axis, plan.out = default_settings[operation], -1, out
    plan.prediction = view_of_input(prediction_name, prediction)
    if plan.prediction.code == LONGDOUBLE:
        raise TypeError(
            f"{prediction_name} has dtype {plan.prediction.dtype} (longdouble); "
            "expected float16, bfloat16, float32 or float64"
        )
    for i in range(OPTION_COUNT):
        option = <Option>(1 << i)
        if plan.settings.options & option and option != NORMALIZER:
            set_number(&plan.settings, option, options[taken])
            taken += 1
    assert taken == len(options), f"{name}'s row of the table lacks an option"
    sort_axes(plan.prediction, plan.order)
    return plan


def elementwise_loss(
    str name, prediction, targets, weight, reduction, sample_weight, normalizer, grad_output, out,
    device, stream, ignore_index, tuple options, /, *,
    pos_weight=None, alphas=None, background=None, fg_num=None,
):
    cdef Plan plan = new_plan(name, prediction, out, options)
    plan.target = view_of_input("targets", targets)
    if background is None:
        line_up_dense_elements(plan)
    else:
        line_up_focal_labels(plan, background)
    if ignore_index is not None:
        set_ignored_element(plan, ignore_index)
    if fg_num is not None:
        if normalizer is not None:
            raise ValueError(
                "fg_num and normalizer were both given; fg_num=n is normalizer=max(n, 1)"
            )
        normalizer = normalizer_from_fg_num(fg_num)
    set_reduction(&plan.settings, reduction, normalizer)
    if sample_weight is None:
        plan.weight = broadcast_argument("weight", weight, plan.prediction)
    elif weight is None:
        plan.weight, plan.settings.weight_counts = element_sample_weight(
            sample_weight, plan.prediction
        ), True
    else:
        raise ValueError(
            "weight and sample_weight were both given; pass their product as sample_weight, "
            "or as weight with a normalizer"
        )
    plan.pos_weight = broadcast_argument("pos_weight", pos_weight, plan.prediction)
    if alphas is not None:
        require_class_axis(plan.prediction)
        plan.settings.has_class_alphas = True
        plan.pos_weight = weights_of_classes(
            "alpha", alphas, plan.prediction, plan.prediction.ndim - 1
        )
    set_grad_output(plan, grad_output)
    set_device(plan, device, stream)
    return plan


def class_axis_loss(
    str name, prediction, targets, axis, ignore_index, class_weight, reduction, sample_weight,
    normalizer, grad_output, out, device, stream, tuple options, /,
):
    cdef Plan plan = new_plan(name, prediction, out, options)
    plan.target = view_of_input(
        "targets" if plan.settings.features & DENSE_TARGETS else "labels", targets
    )
    plan.axis = class_axis_of(axis, plan.prediction, plan.target)
    line_up_class_target(plan)
    require_target_form(plan)
    if ignore_index is not None:
        ignore_index = integer("ignore_index", ignore_index, "an integer or None")
        if not allows_ignore_index(&plan.settings, ignore_index < 0):
            raise ValueError(
                f"ignore_index is {ignore_index}, but it applies to labels and these targets are "
                "dense; leave samples out with sample_weight"
            )
        if plan.settings.has_labels:
            set_ignore_index(plan, ignore_index)
    set_reduction(&plan.settings, reduction, normalizer)
    set_class_sample_weight(plan, sample_weight)
    if class_weight is not None:
        plan.class_weight = weights_of_classes(
            "class_weight", class_weight, plan.prediction, plan.axis
        )
    set_grad_output(plan, grad_output)
    set_device(plan, device, stream)
    return plan


def unlabelled_loss(
    str name, prediction, teacher_logits, axis, reduction, sample_weight, normalizer, grad_output,
    out, device, stream, tuple options, /,
):
    """Of logits alone, or beside a teacher's."""
    cdef Plan plan = new_plan(name, prediction, out, options)
    plan.axis = unlabelled_axis_of(axis, plan.prediction)
    plan.values_shape = without_axis(plan.prediction.own_shape, plan.axis)
    if plan.settings.features & TEACHER_LOGITS:
        plan.target = teacher_of(teacher_logits, plan.prediction, plan.axis)
    set_reduction(&plan.settings, reduction, normalizer)
    set_class_sample_weight(plan, sample_weight)
    set_grad_output(plan, grad_output)
    set_device(plan, device, stream)
    return plan


def label_summary(str name, logits, labels, axis, ignore_index, device, stream, tuple options, /):
    cdef Plan plan = class_axis_loss(
        name, logits, labels, axis, ignore_index, None, "none", None, None, None, None, device,
        stream, options,
    )
    plan.wants_value = True
    return plan


def plain_function(
    str name, x, axis, out, device, stream, tuple options, /, *,
    grad_output=None, keepdims=False, weights=None, return_sign=False,
):
    cdef Plan plan = new_plan(name, x, out, options)
    if axis is None or isinstance(axis, tuple):
        set_class_axes(plan, None if axis is None else tuple(axis))
    else:
        require_class_axis(plan.prediction)
        plan.axis = axis_of(axis, plan.prediction)
    if plan.settings.features & DENSE_TARGETS:
        plan.target = view_of_input("grad_output", grad_output)
        if not same_shape(plan.target, plan.prediction):
            raise ValueError(f"{mismatch(plan.target, plan.prediction)}; expected the same shape")
    if plan.settings.kind == CLASS_AXIS_SUMMARY:
        plan.target = broadcast_argument("weights", weights, plan.prediction)
        plan.settings.has_term_weights = plan.target is not None
        plan.settings.returns_sign = flag("return_sign", return_sign)
        plan.values_shape = summary_shape(plan, flag("keepdims", keepdims))
        plan.wants_value, plan.wants_result = grad_output is None, grad_output is not None
        if grad_output is not None:
            plan.grad_output = view_of_input("grad_output", grad_output)
            assert plan.grad_output.own_shape == plan.values_shape
            line_up_values(plan, plan.grad_output)
    else:
        plan.wants_result = True
    set_device(plan, device, stream)
    if plan.class_axes:
        plan.prediction = evenly_stepped(plan, plan.prediction, np.empty)
        plan.target = evenly_stepped(plan, plan.target, np.empty)
    return plan


def elementwise_function(str name, x, out, device, stream, /):
    cdef Plan plan = new_plan(name, x, out, ())
    plan.wants_result = True
    set_device(plan, device, stream)
    return plan
