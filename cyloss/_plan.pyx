"""Decides what a call means, once for both devices: shapes, dtypes, target form and options."""
cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLongMask
from cpython.number cimport PyNumber_Index
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, NAN
from libc.stdint cimport UINT64_MAX, int64_t
from libc.stdlib cimport labs

from cyloss._problem cimport *
from cyloss._scales cimport (
    WeightRange, class_unit_for, divides_by_weights, needs_rescaling, scales_for,
)
from cyloss._view cimport (
    MAX_DIMS, View, checked_out, host_view, share_memory, view_of_input, view_of_output,
)

import numbers

import numpy as np

include "_planning/scalars.pxi"
include "_planning/shapes.pxi"
include "_planning/outputs.pxi"

cdef dict REDUCTIONS = {"mean": MEAN, "sum": SUM, "none": NONE}
cdef tuple WORKING_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))

# Each operation's code, and what its prediction is called.
cdef dict OPERATIONS = {
    "binary_cross_entropy": (BINARY_CROSS_ENTROPY, "probabilities"),
    "binary_cross_entropy_with_logits": (BINARY_CROSS_ENTROPY_WITH_LOGITS, "logits"),
    "sigmoid_focal_loss": (SIGMOID_FOCAL_LOSS, "logits"),
    "cross_entropy": (CROSS_ENTROPY, "probabilities"),
    "nll_loss": (NLL_LOSS, "log_probabilities"),
    "softmax_cross_entropy": (SOFTMAX_CROSS_ENTROPY, "logits"),
    "softmax_focal_loss": (SOFTMAX_FOCAL_LOSS, "logits"),
    "softmax_kl_divergence": (SOFTMAX_KL_DIVERGENCE, "logits"),
    "log_softmax": (LOG_SOFTMAX, "x"),
    "log_softmax_grad": (LOG_SOFTMAX_GRAD, "y"),
    "softmax": (SOFTMAX, "x"),
    "softmax_grad": (SOFTMAX_GRAD, "y"),
    "logsumexp": (LOGSUMEXP, "x"),
}


@cython.final
cdef class WideNormalizer:
    """`fraction * 2**exponent`, which a float cannot hold."""

    def __init__(self, double fraction, int exponent):
        self.fraction, self.exponent = fraction, exponent


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Plan:
    """A checked call. Every array in it has the prediction's rank, and broadcasts to it.

    A backend binds the outputs, runs the kernels, and returns what `deliver` gives.
    """

    @property
    def name(self):
        return [name for name, (code, _) in OPERATIONS.items() if code == self.operation][0]

    @property
    def axis_order(self):
        return [self.order[axis] for axis in range(self.prediction.ndim)]

    @property
    def divides_by_weights(self):
        return divides_by_weights(&self.options)

    def out_views(self):
        given = self.out, self.hessian_out
        return [view_of_output("out", out) for out in given if out is not None]

    def class_unit(self, double largest_weight):
        return class_unit_for(&self.options, largest_weight, self.prediction.code > FLOAT32)

    def needs_rescaling(self, double weight_sum, double smallest_weight, double largest_weight):
        return needs_rescaling(
            &self.options, weight_sum, WeightRange(smallest_weight, largest_weight),
            self.prediction.code > FLOAT32,
        )

    def scales(self, Py_ssize_t count, double weight_sum, double class_unit):
        return scales_for(
            &self.options, count, self.weight is not None or self.class_weight is not None,
            self.prediction.code > FLOAT32, weight_sum, class_unit,
        )

    cdef request(self, bint value, bint result, bint hessian):
        """Says which of a loss's value, gradient and Hessian to compute."""
        self.wants_value, self.wants_result, self.wants_hessian = value, result, hessian
        if not result and self.out is not None and self.options.reduction != NONE:
            raise ValueError("out was given, but a reduced loss is a float; use reduction='none'")
        if hessian and (self.options.softcap != 0 or self.options.z_loss != 0):
            raise ValueError("grad_and_hess supports neither softcap nor z_loss; leave them out")
        if hessian and self.out is not None:
            if not isinstance(self.out, tuple):
                raise TypeError(
                    f"out is a {type(self.out).__name__}; expected a tuple (grad, hess)"
                )
            if len(self.out) != 2:
                raise ValueError(f"out has {len(self.out)} items; expected a tuple (grad, hess)")
            self.out, self.hessian_out = self.out

    cpdef bind_outputs(self, empty):
        if self.wants_value and self.options.reduction == NONE:
            self.values = new_output(
                self, empty, not is_elementwise(self.operation),
                None if self.wants_result else self.out,
            )
        if self.wants_result:
            self.result = new_output(self, empty, False, self.out)
        if self.wants_hessian:
            self.hessian = new_output(self, empty, False, self.hessian_out)
            require_apart(self.result, self.hessian)

    cpdef deliver(self, double loss):
        if self.wants_hessian:
            return returned(self.result), returned(self.hessian)
        if not self.wants_value:
            return returned(self.result)
        value = loss if self.values is None else returned(self.values)
        return (value, returned(self.result)) if self.wants_result else value


cdef Plan new_plan(str name, prediction, out):
    cdef Plan plan = Plan.__new__(Plan)
    plan.operation, prediction_name = <tuple>OPERATIONS[name]
    plan.options, plan.axis, plan.out = default_settings(), -1, out
    plan.prediction = view_of_input(prediction_name, prediction)
    if plan.prediction.code == LONGDOUBLE:
        raise TypeError(
            f"{prediction_name} has dtype {plan.prediction.dtype} (longdouble); "
            "expected float16, bfloat16, float32 or float64"
        )
    sort_axes(plan.prediction, plan.order)
    return plan


cdef set_grad_output(Plan plan, grad_output):
    cdef View view
    if grad_output is None:
        return
    if isinstance(grad_output, float):
        plan.options.grad_output = grad_output
        return
    view = view_of_input("grad_output", grad_output)
    if view.ndim == 0 and not view.on_device:
        plan.options.grad_output = read_scalar(view.data, view.code)
    elif view.ndim and plan.options.reduction != NONE:
        raise ValueError(
            f"grad_output has shape {view.own_shape}; expected a scalar, unless reduction='none'"
        )
    elif is_elementwise(plan.operation):
        plan.grad_output = broadcast_argument("grad_output", view.array, plan.prediction)
    else:
        line_up_sample_grad_output(plan, view)
        plan.grad_output = view


def elementwise_loss(
    str name, prediction, targets, weight, reduction, sample_weight, normalizer, grad_output, out,
    device, *, log_floor=None, pos_weight=None, alpha=None, gamma=0.0, background=None, fg_num=None,
):
    cdef Plan plan = new_plan(name, prediction, out)
    plan.target = view_of_input("targets", targets)
    if background is None:
        line_up_dense_elements(plan)
    else:
        line_up_focal_labels(plan, background)
    if fg_num is not None:
        if normalizer is not None:
            raise ValueError(
                "fg_num and normalizer were both given; fg_num=n is normalizer=max(n, 1)"
            )
        normalizer = normalizer_from_fg_num(fg_num)
    set_reduction(&plan.options, reduction, normalizer)
    if sample_weight is None:
        plan.weight = broadcast_argument("weight", weight, plan.prediction)
    elif weight is None:
        plan.weight, plan.options.weight_counts = element_sample_weight(
            sample_weight, plan.prediction
        ), True
    else:
        raise ValueError(
            "weight and sample_weight were both given; pass their product as sample_weight, "
            "or as weight with a normalizer"
        )
    plan.class_weight = broadcast_argument("pos_weight", pos_weight, plan.prediction)
    plan.options.floor = floor_of("log_floor", log_floor)
    plan.options.gamma = nonnegative("gamma", gamma)
    if alpha is not None:
        plan.options.alpha = number("alpha", alpha, 0, 1, "a number in [0, 1], or None")
    set_grad_output(plan, grad_output)
    set_device(plan, device)
    return plan


def class_axis_loss(
    str name, prediction, targets, axis, ignore_index, class_weight, reduction, sample_weight,
    normalizer, grad_output, out, device, *, log_floor=None, label_smoothing=0.0, gamma=0.0,
    temperature=1.0, softcap=None, z_loss=0.0,
):
    cdef Plan plan = new_plan(name, prediction, out)
    plan.target = view_of_input("targets", targets)
    plan.axis = class_axis_of(axis, plan.prediction, plan.target)
    line_up_class_target(plan)
    require_target_form(plan)
    if ignore_index is not None:
        ignore_index = integer("ignore_index", ignore_index, "an integer or None")
        if plan.options.has_labels:
            set_ignore_index(plan, ignore_index)
        elif ignore_index >= 0:
            raise ValueError(
                f"ignore_index is {ignore_index}, but it applies to labels and these targets are "
                "dense; leave samples out with sample_weight"
            )
    set_reduction(&plan.options, reduction, normalizer)
    if sample_weight is not None:
        plan.weight = class_sample_weight(sample_weight, plan.prediction, plan.axis)
        plan.options.weight_counts = True
    if class_weight is not None:
        plan.class_weight = class_weight_of(class_weight, plan.prediction, plan.axis)
    plan.options.floor = floor_of("log_floor", log_floor)
    plan.options.gamma = nonnegative("gamma", gamma)
    plan.options.z_loss = nonnegative("z_loss", z_loss)
    plan.options.temperature = factor("temperature", temperature)
    plan.options.softcap = 0 if softcap is None else factor("softcap", softcap)
    plan.options.label_smoothing = number(
        "label_smoothing", label_smoothing, 0, 1, "a number in [0, 1]"
    )
    set_grad_output(plan, grad_output)
    set_device(plan, device)
    return plan


def plain_function(
    str name, x, axis, out, device, *, grad_output=None, shift_floor=None, keepdims=False
):
    cdef Plan plan = new_plan(name, x, out)
    cdef tuple shape = plan.prediction.own_shape
    if axis is None:
        raise TypeError("axis is None; expected an integer. For the whole array, ravel it first")
    require_class_axis(plan.prediction)
    plan.axis = axis_of(axis, plan.prediction)
    plan.options.floor = floor_of("shift_floor", shift_floor)
    if plan.operation in (LOG_SOFTMAX_GRAD, SOFTMAX_GRAD):
        plan.target = view_of_input("grad_output", grad_output)
        if not same_shape(plan.target, plan.prediction):
            raise ValueError(f"{mismatch(plan.target, plan.prediction)}; expected the same shape")
    if plan.operation == LOGSUMEXP:
        plan.wants_value = True
        kept = (1,) if flag("keepdims", keepdims) else ()
        plan.values_shape = shape[:plan.axis] + kept + shape[plan.axis + 1:]
    else:
        plan.wants_result = True
    set_device(plan, device)
    return plan
