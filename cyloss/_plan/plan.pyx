"""Plans a call: checks its arguments, and works out their meaning once for both devices.

`plan_call` is the entry point, and its result is a `Plan`. The checks for each kind of operation
are in arguments.pxd.
"""
cimport cython

from cyloss._core.lowering cimport (
    allows_hessian, has_checked_targets, labels_decide_validity, only_label_counts, set_defaults,
    sums_twice, variant_of,
)
from cyloss._core.operations cimport (
    BLOCKS, CAPPED, CLASS_AXIS_SUMMARY, GENERAL, HESSIAN, LABELLED, BARELY_MIXED, MIXED, NORMALIZER,
    OPERATION_COUNT, OPTION_COUNT, RANKS, REVERSED, TEMPERED, WEIGHTED, Description, Operation,
    Option, OptionSpec, description_of, spec_of,
)
from cyloss._core.problem cimport (
    LONGDOUBLE, MEAN, NONE, Settings, checks_values, highest_label, is_elementwise, is_loss,
    sums_width,
)
from cyloss._core.scales cimport (
    ELEMENTS_OF_ROWS, ELEMENT_WEIGHTS, KEPT_ELEMENTS, NO_SUM, SAMPLE_WEIGHTS, weight_sum_of,
)
from cyloss._plan.arguments cimport read_arguments, read_number, read_stored_sums
from cyloss._plan.class_axes cimport evenly_stepped
from cyloss._plan.cold_paths cimport divisor_as_normalizer, located_fault
from cyloss._plan.outputs cimport (
    checked_out, new_output, new_ranks, require_apart, returned, sort_axes,
)
from cyloss._plan.scalars cimport no_hessian_error, set_device
from cyloss._plan.shapes cimport shape_of_values
from cyloss._plan.to_problem cimport Sizes, sizes_of
from cyloss._plan.view cimport view_of_input, view_of_out

import sys

import numpy as np

from cyloss._plan.errors import bad_value_error

cdef dict VARIANT_NAMES = {
    GENERAL: "general", LABELLED: "labelled", TEMPERED: "tempered", CAPPED: "capped",
    MIXED: "mixed", BARELY_MIXED: "barely_mixed", REVERSED: "reversed", WEIGHTED: "weighted",
}
cdef dict SUM_NAMES = {
    NO_SUM: None, SAMPLE_WEIGHTS: "sample_weights", ELEMENT_WEIGHTS: "element_weights",
    ELEMENTS_OF_ROWS: "elements_of_rows", KEPT_ELEMENTS: "kept_elements",
}
# By an operation's name: its code, its prediction's name, and the code and name of each option.
cdef dict PARAMETERS = {}
cdef Settings[OPERATION_COUNT] default_settings
# The names of the views that `Plan.operands` returns.
INPUTS = (
    "prediction", "target", "weight", "class_weight", "pos_weight", "grad_output",
    "second_grad_output", "sums",
)
OUTPUTS = "values", "result", "hessian", "second", "rank", "sums_out"
OPERATIONS = {}  # the rows of the table of operations, for Python


cdef read_table():
    """Fills PARAMETERS, default_settings and OPERATIONS from the table of operations."""
    cdef Description row
    cdef Settings* settings
    cdef OptionSpec spec
    cdef int operation, i
    for operation in range(<int>OPERATION_COUNT):
        row, settings = description_of(<Operation>operation), &default_settings[operation]
        set_defaults(settings, <Operation>operation)
        name, defaults, options = row.name.decode("ascii"), {}, []
        for i in range(OPTION_COUNT):
            spec = spec_of(<Option>(1 << i), <Operation>operation, &settings.numbers)
            if settings.options >> i & 1:
                keyword = sys.intern(spec.name.decode("ascii"))
                is_none = spec.takes_none and spec.by_default == spec.neutral
                defaults[keyword] = None if is_none else spec.by_default
                if 1 << i != NORMALIZER:  # which is read with the reduction
                    options.append((1 << i, keyword))
        PARAMETERS[name] = operation, sys.intern(row.prediction.decode("ascii")), options
        OPERATIONS[name] = {
            "is_loss": is_loss(settings), "is_elementwise": is_elementwise(settings),
            "is_summary": row.kind == CLASS_AXIS_SUMMARY,
            "has_checked_targets": has_checked_targets(settings),
            "has_hessian": row.features & HESSIAN != 0, "defaults": defaults,
            "sums_width": sums_width(settings),
            "variants": [text for code, text in VARIANT_NAMES.items() if row.variants & code],
        }


read_table()


@cython.final
cdef class WideNormalizer:
    """A normalizer of `fraction * 2**exponent`, for a divisor beyond the range of a float."""

    def __init__(self, double fraction, int exponent):
        self.fraction, self.exponent = fraction, exponent

    def __reduce__(self):
        return WideNormalizer, (self.fraction, self.exponent)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Plan:
    """A checked call, ready to run on either device. plan.pxd explains its members.

    Every array in it is lined up: it has the prediction's rank, and broadcasts to the prediction.
    A backend calls `request` and `bind_outputs`, runs its kernels, and returns `deliver(loss)`.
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
        """The inputs in which a kernel may find a bad value."""
        return self.prediction, self.target, self.weight, self.class_weight, self.pos_weight

    cdef bint returns_a_number(self) noexcept:
        return self.wants_value and self.settings.reduction != NONE

    cdef tuple operands(self):
        """Returns the views of the inputs and the outputs, in the order of Problem's operands."""
        return (
            self.prediction, self.target, self.weight, self.class_weight, self.pos_weight,
            self.grad_output, self.second_grad_output, self.sums, self.values, self.result,
            self.hessian, self.second, self.rank, self.sums_out,
        )

    cdef tuple out_views(self):
        """Returns the views of `out`, after `request`. They replace it, so that it is read once."""
        if self.out is not None:
            self.out = view_of_out("out", self.out)
        if self.hessian_out is not None:
            self.hessian_out = view_of_out("out", self.hessian_out)
        return self.out, self.hessian_out

    cpdef request(self, bint value, bint result, bint hessian):
        """Says which of a loss's value, gradient and Hessian to compute."""
        if self.settings.only_sums or self.settings.only_divisor:
            self.wants_value = self.wants_result = False
            return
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
        """Sets the output views, to `out` or to new arrays from `empty(shape, dtype)`."""
        if self.wants_value and self.settings.reduction == NONE:
            self.values = new_output(
                self, empty, not is_elementwise(&self.settings),
                None if self.wants_result else self.out,
            )
        if self.wants_value and (self.settings.features & RANKS or self.settings.returns_sign):
            self.second = new_output(self, empty, True, None)
        if self.wants_value and self.settings.features & RANKS:
            self.rank = new_ranks(self, empty)
        if self.wants_result:
            self.result = new_output(self, empty, False, self.out)
        if self.wants_hessian:
            self.hessian = new_output(self, empty, False, self.hessian_out)
            require_apart(self.result, self.hessian)

    cpdef deliver(self, loss):
        """Returns the results as the public function does. `loss` is the reduced loss, if any."""
        if self.wants_hessian:
            return returned(self.result), returned(self.hessian)
        if self.rank is not None:
            return returned(self.values), returned(self.second), returned(self.rank)
        if self.second is not None:
            return returned(self.values), returned(self.second)
        if not self.wants_value:
            return returned(self.result) if self.wants_result else None
        value = loss if self.values is None else returned(self.values)
        return (value, returned(self.result)) if self.wants_result else value

    # For callers in Python: the results of the functions in _core/lowering.pxd and scales.pxd.

    @property
    def variant(self):
        return VARIANT_NAMES[variant_of(&self.settings)]

    @property
    def only_label_counts(self):
        return only_label_counts(&self.settings)

    @property
    def takes_blocks(self):
        return self.settings.features & BLOCKS != 0 and (
            self.settings.has_labels or not is_loss(&self.settings)
        )

    @property
    def sums_twice(self):
        return sums_twice(&self.settings)

    @property
    def checks_values(self):
        return checks_values(&self.settings)

    @property
    def labels_decide_validity(self):
        return labels_decide_validity(&self.settings)

    @property
    def weight_sum(self):
        """The name of the `WeightSum` that a mean divides by, or None if it needs no sum."""
        return SUM_NAMES[weight_sum_of(&self.settings)]

    @property
    def sizes(self):
        """The problem's `count`, `classes` and `inner`, and the highest valid label."""
        cdef Sizes sizes = sizes_of(self, self.order)
        return sizes.count, sizes.classes, sizes.inner, highest_label(&self.settings, sizes.classes)

    @property
    def mean_count(self):
        """The divisor of a mean that has no normalizer and no sum of weights. Otherwise None."""
        is_plain_mean = self.settings.reduction == MEAN and self.settings.numbers.normalizer < 0
        return self.sizes[0] if is_plain_mean and self.weight_sum is None else None

    # Errors, which the host words for both devices. `inputs` is `checked_inputs`, with any GPU
    # arrays copied to the host.

    def missing_kernel_error(self, device):
        return NotImplementedError(f"{self.name} has no {self.variant} kernel for the {device}")

    def bad_input_error(self, tuple inputs):
        return bad_value_error(self, *located_fault(self, inputs))

    def only_sum_divisor(self):
        """Has the call do nothing but sum what a mean without a normalizer would divide by."""
        self.settings.only_divisor, self.settings.reduction = True, MEAN
        self.settings.numbers.normalizer, self.settings.normalizer_exponent = -1, 0

    def extreme_divisor(self):
        """Sums a mean's extreme weights into a normalizer. They must be valid and on the host."""
        return divisor_as_normalizer(self)


def usual_arguments(tuple positional, int required, dict defaults, tuple args, dict kwargs):
    """Names the arguments of a call that passes the `required` ones by position, as most do.

    Returns None for any other call, valid or not. This is several times as quick as Python.
    """
    cdef dict given = kwargs.copy()
    cdef int i
    if not required <= len(args) <= len(positional):
        return None
    for keyword in kwargs:
        if keyword not in defaults:
            return None
    for i in range(len(args)):
        given[positional[i]] = args[i]
    return given if len(given) == len(args) + len(kwargs) else None


def plan_call(str name, dict defaults, dict given):
    """Plans a call of the operation `name`. Its arguments are `given`, or else in `defaults`."""
    cdef Plan plan = Plan.__new__(Plan)
    cdef int operation, option
    operation, prediction, options = <tuple>PARAMETERS[name]
    plan.settings, plan.axis, plan.out = default_settings[operation], -1, given.get("out")
    plan.prediction = view_of_input(prediction, given[prediction])
    if plan.prediction.code == LONGDOUBLE:
        raise TypeError(
            f"{prediction} has dtype {plan.prediction.dtype} (longdouble); "
            "expected float16, bfloat16, float32 or float64"
        )
    for option, keyword in <list>options:
        if keyword in given:  # the others have their defaults from the table
            read_number(plan, <Option>option, given[keyword])
    sort_axes(plan.prediction, plan.order)
    if "block" in given:
        plan.settings.first_label, plan.settings.all_classes = given["block"]
    read_arguments(plan, given, defaults)
    if plan.axis >= 0:
        read_stored_sums(plan, given)
    set_device(plan, given.get("device"), given.get("stream"))
    if plan.class_axes:
        plan.prediction = evenly_stepped(plan, plan.prediction, np.empty)
        plan.target = evenly_stepped(plan, plan.target, np.empty)
    return plan


def host_output(str name, out, str source_name, source, tuple shape, dtype):
    """Returns `out` as a NumPy array, after checking that it suits this shape and dtype."""
    return checked_out(name, out, view_of_input(source_name, source), shape, dtype).array


def values_shape(tuple shape, axes, tuple target_shape=None, bint keepdims=False):
    """Returns the shape of a result that has one value for each sample, from shapes alone.

    `axes` is the class axis, a tuple of them, or None for all. The lengths may be symbolic.
    """
    named = range(len(shape)) if axes is None else axes if isinstance(axes, tuple) else [axes]
    return shape_of_values(shape, tuple([i % len(shape) for i in named]), target_shape, keepdims)
