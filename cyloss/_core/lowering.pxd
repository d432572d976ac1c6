# Lowering turns a call's options into what a kernel needs. It checks them against the table of
# operations, chooses the kernel's variant, and derives the constants that the formulas read. Python
# and C callers share it, on both devices. scales.pxd adds what depends on the weights.
from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport INFINITY, fma, ldexp
from libc.stdint cimport int64_t

from cyloss._core.caps cimport Cap, set_cap
from cyloss._core.operations cimport (
    BARELY_MIXED, CAPPED, DENSE_TARGETS, GENERAL, HESSIAN, LABELLED, MIXED, NORMALIZER,
    OPTION_COUNT, PROBABILITIES, RANKS, REVERSED, SHIFT_FLOOR, TEMPERED, WEIGHTED, Description,
    Numbers, Operation, Option, OptionSpec, Variant, bounds_of, description_of, spec_of,
)
from cyloss._core.problem cimport (
    NONE, Problem, Rescaling, Settings, is_double, is_elementwise, is_loss, whole_classes,
)


cdef extern from *:
    """
    #if CYLOSS_REAL_BYTES == 4
    typedef float cyloss_constant;
    #else
    typedef double cyloss_constant;
    #endif
    #define CYLOSS_DECAY -0x1.71547652b82fep1
    #define CYLOSS_DECAY_LOW -0x1.777d0ffda0d24p-55
    """
    const double DECAY "(CYLOSS_DECAY)"  # -2 log2(e), in two parts
    const double DECAY_LOW "(CYLOSS_DECAY_LOW)"
    # The working precision in a CPU kernel's module, and double elsewhere. The GPU backend rounds.
    ctypedef double constant "cyloss_constant"

# The options, as the formulas use them. The GPU takes those that cuda/kernels/arguments.cuh names.
# A member that ends in `_low` holds the digits that were rounded off the member before it.
ctypedef struct Constants:
    constant class_weight_scale  # multiplies every class weight
    constant floor  # log_floor or shift_floor
    constant positive_alpha, negative_alpha  # the focal loss's alpha, and 1 - alpha
    constant per_class_alpha  # 1 if alpha is an array, which makes the two above 1; otherwise 0
    constant gamma, gamma_high, gamma_low
    constant target_share, uniform_share  # label smoothing: 1 - eps, and eps / classes
    constant label_share  # target_share for labels, and 0 for dense targets
    constant inverse_temperature, inverse_temperature_low
    constant decay, decay_low  # exp((x - top) / temperature) is 2^(decay * (top - x) / 2)
    constant reach  # the value of (top - x) / 2 at which that exponential becomes 0
    constant last_hessian_factor  # 1, or 1 / temperature if the square of that could overflow
    constant z_loss
    constant second_grad_output
    constant teacher_share, student_share  # in distillation's mixture: beta, and 1 - beta
    constant lowest_sign  # logsumexp is NaN for a lower sign; -1 if signs are returned, or else 0
    double softcap, cap_rate  # cap_rate is 2 / (temperature * softcap)
    double temperature, wide_inverse_temperature, inverse_softcap
    Cap cap


cdef inline void set_defaults(Settings* settings, Operation operation) noexcept nogil:
    """Fills `settings` for a call of the operation that gives no option and has no reduction."""
    cdef Description row = description_of(operation)
    cdef OptionSpec spec
    cdef int i
    settings.operation, settings.kind = operation, row.kind
    settings.features, settings.options, settings.variants = row.features, row.options, row.variants
    settings.options |= NORMALIZER if is_loss(settings) else 0
    settings.reduction, settings.grad_output, settings.second_grad_output = NONE, 1, 1
    settings.normalizer_exponent, settings.rescaling = 0, Rescaling(False, False, 0, 0)
    settings.weight_counts = settings.has_labels = settings.has_ignore_index = False
    settings.has_ignored_target = settings.has_class_alphas = settings.only_divisor = False
    settings.has_term_weights = settings.returns_sign = False
    settings.only_sums = settings.sums_again = False
    settings.ignore_index = settings.first_label = settings.all_classes = settings.parts = 0
    settings.ignored_target = 0
    for i in range(OPTION_COUNT):
        spec = spec_of(<Option>(1 << i), operation, &settings.numbers)
        spec.field[0] = spec.neutral
    for i in range(OPTION_COUNT):
        spec = spec_of(<Option>(1 << i), operation, &settings.numbers)
        if settings.options >> i & 1:
            spec.field[0] = spec.by_default


cdef inline bint set_option(OptionSpec spec, double value) noexcept nogil:
    """Stores an option's value, and returns whether it is in range."""
    spec.field[0] = value
    return bounds_of(spec.accepts).lowest <= value <= bounds_of(spec.accepts).highest


cdef inline bint set_background(
    Settings* settings, int64_t background, Py_ssize_t classes
) noexcept nogil:
    """Sets how the labels of an elementwise loss are numbered, and has the label -1 ignored.

    Returns whether `background` is valid: it must be the first label, 0, or the last, `classes`.
    """
    settings.first_label = background == 0
    settings.has_ignore_index, settings.ignore_index = True, -1
    return background == 0 or background == classes


cdef inline bint allows_ignore_index(const Settings* settings, bint is_negative) noexcept nogil:
    """Whether the call may have this `ignore_index`.

    With dense targets, an index that could name a class is a mistake. A negative index, such as the
    default, is harmless.
    """
    return settings.has_labels or is_negative


cdef inline bint allows_hessian(Settings* settings) noexcept nogil:
    cdef OptionSpec spec
    cdef int i
    for i in range(OPTION_COUNT):
        spec = spec_of(<Option>(1 << i), settings.operation, &settings.numbers)
        if not spec.has_hessian and spec.field[0] != spec.neutral:
            return False
    return settings.features & HESSIAN != 0


cdef inline bint has_plain_labels(const Settings* settings) noexcept nogil:
    """Whether only the label's class has a target."""
    return settings.has_labels and settings.numbers.label_smoothing == 0


cdef inline bint only_label_counts(const Settings* settings) noexcept nogil:
    """Whether a sample's loss is proportional to the class weight of its label."""
    return has_plain_labels(settings) and settings.numbers.z_loss == 0


cdef inline bint labels_decide_validity(const Settings* settings) noexcept nogil:
    """Whether a call is valid once its labels and weights are, whatever its prediction holds."""
    return (settings.has_labels or not settings.features & DENSE_TARGETS) and not (
        is_elementwise(settings) or settings.features & PROBABILITIES
    )


cdef inline bint sums_twice(const Settings* settings) noexcept nogil:
    """Whether a block's terms depend on the other blocks: on the label's logit, or on the top."""
    return settings.features & RANKS != 0 or (
        settings.options & SHIFT_FLOOR != 0 and settings.numbers.floor > -INFINITY
    )


cdef inline bint only_picks(const Settings* settings) noexcept nogil:
    """Whether the call is the first of those two rounds, and needs only the label's logit."""
    return settings.only_sums and settings.parts == 0 and settings.features & RANKS != 0


cdef inline bint takes_top(const Settings* settings) noexcept nogil:
    """Whether the call is the second round, and its terms are relative to the first's top."""
    return settings.sums_again and not settings.features & RANKS


cdef inline bint has_checked_targets(const Settings* settings) noexcept nogil:
    """Whether the kernels must check that dense targets are in range."""
    return is_loss(settings) and settings.features & DENSE_TARGETS != 0


cdef inline Variant variant_of(const Settings* settings) noexcept nogil:
    if settings.has_term_weights:
        return WEIGHTED
    if settings.variants & CAPPED and settings.numbers.softcap != 0:
        return CAPPED
    if settings.variants & TEMPERED and settings.numbers.temperature != 1:
        return TEMPERED
    if settings.variants & LABELLED and only_label_counts(settings):
        return LABELLED
    if settings.numbers.beta == 1:
        return REVERSED
    if settings.numbers.beta != 0:
        return MIXED if 0.05 < settings.numbers.beta < 0.95 else BARELY_MIXED
    return GENERAL


cdef inline bint works_in_double(const Problem* problem) noexcept nogil:
    """Whether the CPU computes this problem in float64 rather than float32."""
    return is_double(problem.prediction.dtype) or (  # or a rank would round:
        problem.settings.features & RANKS
        and whole_classes(&problem.settings, problem.classes) > 1 << 24
    )


cdef inline Constants constants_of(
    const Settings* settings, Py_ssize_t classes, bint in_double
) noexcept nogil:
    cdef const Numbers* given = &settings.numbers
    # At this limit, any base below 1 has a power of 0, and gamma squared does not overflow.
    cdef double gamma = min(given.gamma, 1e30 if in_double else 1e15)
    cdef double split = gamma * (2.0 ** 41 + 1)
    cdef Constants k
    k.class_weight_scale, k.floor, k.z_loss = 1, given.floor, given.z_loss
    k.second_grad_output = settings.second_grad_output
    k.positive_alpha = 1 if given.alpha < 0 else given.alpha
    k.negative_alpha = 1 if given.alpha < 0 else 1 - given.alpha
    k.per_class_alpha, k.lowest_sign = settings.has_class_alphas, -settings.returns_sign
    k.gamma, k.gamma_high = gamma, split - (split - gamma)  # gamma's leading 12 bits
    k.gamma_low = gamma - k.gamma_high
    k.target_share, k.uniform_share = 1 - given.label_smoothing, 0
    if given.label_smoothing != 0:
        k.uniform_share = given.label_smoothing / (
            2 if is_elementwise(settings) else max(whole_classes(settings, classes), 1)
        )
    k.label_share = k.target_share if settings.has_labels else 0
    k.teacher_share = max(given.beta, DBL_MIN if in_double else FLT_MIN)  # keeps its log finite
    k.student_share = 1 - given.beta
    k.temperature, k.wide_inverse_temperature = given.temperature, 1
    k.inverse_temperature, k.inverse_temperature_low = 1, 0
    k.decay = DECAY
    k.decay_low, k.reach = (DECAY - k.decay) + DECAY_LOW, (1023 if in_double else 127) / -DECAY
    if given.temperature != 1:
        k.decay, k.reach = DECAY / given.temperature, k.reach * given.temperature
        k.decay_low = (fma(-k.decay, k.temperature, DECAY) + DECAY_LOW) / k.temperature
        k.wide_inverse_temperature = 1 / given.temperature
        k.inverse_temperature = k.wide_inverse_temperature
        k.inverse_temperature_low = fma(-k.inverse_temperature, k.temperature, 1) / k.temperature
    k.last_hessian_factor = k.inverse_temperature if k.inverse_temperature > 1e9 else 1
    k.softcap, k.cap_rate, k.inverse_softcap = given.softcap, 0, 0
    if given.softcap != 0:
        k.cap_rate, k.inverse_softcap = 2 / (given.temperature * given.softcap), 1 / given.softcap
    set_cap(&k.cap, 0 if in_double else given.softcap, given.temperature)
    return k


# No class weight multiplies the z-loss, so it must be scaled whenever the class weights are.

cdef inline void set_class_weight_scale(Constants* k, double scale) noexcept nogil:
    k.class_weight_scale = scale
    k.z_loss *= k.class_weight_scale


cdef inline void set_class_exponent(Settings* settings, int exponent) noexcept nogil:
    settings.rescaling.class_exponent = exponent
    settings.numbers.z_loss = ldexp(settings.numbers.z_loss, exponent)
