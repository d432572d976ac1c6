# Splits a call's options into choices, which shape its program, and numbers, which do not. So a
# normalizer or a temperature that changes at every step still finds the same program.
from libc.math cimport INFINITY
from libc.string cimport memset

from cyloss._core.caps cimport Cap
from cyloss._core.lowering cimport (
    Constants, constants_of, has_plain_labels, only_label_counts, only_picks, takes_top, variant_of,
)
from cyloss._core.operations cimport Numbers
from cyloss._core.problem cimport Settings, checks_values, is_double
from cyloss._core.scales cimport Scales, fixed_divisor, may_rescale, scales_for, weight_sum_of
from cyloss._plan.plan cimport Plan
from cyloss._plan.to_problem cimport Sizes, sizes_of


# What is filled in at each launch. Each double goes to the kernels' members of the same name.
ctypedef struct CallNumbers:
    Scales scales  # the loss's, unless `set_scales` runs
    Constants k
    double fixed, fixed_exponent, grad_output
    double[15] cap  # the members of `k.cap`, in order

# All that a program may know of a call, besides its arrays' layouts.
ctypedef struct Choices:
    Settings settings  # without its numbers
    int variant, weight_sum
    bint has_small_cap, has_plain_labels, only_label_counts, has_floor
    bint only_picks, takes_top
    bint weights_cancel  # the weights cancel in the divisor
    bint needs_weight_scales  # the weights' scale is not 1, or the gradient's is 0
    bint stops_on_error  # the call has no stream, so it raises for bad input
    bint needs_outcome  # the reduced loss, or whether the input was bad
    # These depend on the arrays.
    bint in_place  # an output is the prediction
    bint is_aligned  # every array begins a pack
    bint is_fg_num  # the divisor on the GPU is that, and not a `normalizer`


cdef inline void split_options(Plan plan, CallNumbers* numbers, Choices* choices) noexcept:
    """Fills both structs, except for the choices that depend on the arrays."""
    cdef Settings* given = &plan.settings
    cdef Sizes sizes = sizes_of(plan, plan.order)
    cdef bint in_double = is_double(plan.prediction.code)
    cdef size_t i
    numbers.scales = scales_for(given, sizes.count, False, in_double, 0, 1)
    numbers.k = constants_of(given, sizes.classes, in_double)
    numbers.fixed, numbers.grad_output = fixed_divisor(given, sizes.count), given.grad_output
    numbers.fixed_exponent = given.normalizer_exponent
    for i in range(sizeof(Cap) // sizeof(float)):
        numbers.cap[i] = (<float*>&numbers.k.cap)[i]

    memset(choices, 0, sizeof(Choices))  # its padding is part of a program's key too
    choices.settings = given[0]
    memset(&choices.settings.numbers, 0, sizeof(Numbers))
    choices.settings.grad_output = choices.settings.second_grad_output = 0
    choices.settings.normalizer_exponent = 0
    choices.variant, choices.weight_sum = variant_of(given), weight_sum_of(given)
    choices.has_small_cap, choices.has_floor = numbers.k.cap.edge != 0, numbers.k.floor > -INFINITY
    choices.has_plain_labels = has_plain_labels(given)
    choices.only_label_counts = only_label_counts(given)
    choices.only_picks, choices.takes_top = only_picks(given), takes_top(given)
    choices.weights_cancel = may_rescale(given, plan.class_weight is not None)
    scale = numbers.scales.gradient_scale if in_double else <float>numbers.scales.gradient_scale
    choices.needs_weight_scales = numbers.scales.weight_scale != 1 or scale == 0
    choices.stops_on_error = plan.stream is None
    choices.needs_outcome = checks_values(given) if plan.stream is None else plan.returns_a_number()


cdef inline dict number_slots():
    """The index of each double of `CallNumbers`, by name. "cap" has a list of them."""
    cdef CallNumbers numbers
    cdef size_t i
    for i in range(sizeof(CallNumbers) // sizeof(double)):
        (<double*>&numbers)[i] = i
    cdef dict slots = <object>numbers
    return {**slots["scales"], **slots["k"], **slots}
