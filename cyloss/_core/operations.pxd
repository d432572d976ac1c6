# The table of operations: the inputs, options and kernels of each loss and function, and the range
# and default of each option. The planner, the C-level API and the kernels all read it.
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY


cdef enum Operation:
    BINARY_CROSS_ENTROPY
    BINARY_CROSS_ENTROPY_WITH_LOGITS
    SIGMOID_FOCAL_LOSS
    CROSS_ENTROPY
    NLL_LOSS
    SOFTMAX_CROSS_ENTROPY
    SOFTMAX_FOCAL_LOSS
    SOFTMAX_KL_DIVERGENCE
    DISTILLATION_LOSS
    SOFTMAX_ENTROPY
    LABEL_SCORES
    LABEL_SCORES_GRAD
    LOG_SOFTMAX
    LOG_SOFTMAX_GRAD
    SOFTMAX
    SOFTMAX_GRAD
    LOGSUMEXP
    SIGMOID
    LOG_SIGMOID
    OPERATION_COUNT

cdef enum Kind:
    ELEMENTWISE_LOSS  # a value for each element
    CLASS_AXIS_LOSS  # a value for each sample
    CLASS_AXIS_MAP  # not a loss; its result has its input's shape
    CLASS_AXIS_SUMMARY  # not a loss; it has a result for each sample
    ELEMENTWISE_MAP  # not a loss; a function of each element by itself

# What an operation takes and gives.
cdef enum Feature:
    DENSE_TARGETS = 1 << 0  # or the grad_output of softmax_grad and log_softmax_grad
    LABELS = 1 << 1
    CLASS_WEIGHTS = 1 << 2
    POS_WEIGHTS = 1 << 3
    HESSIAN = 1 << 4
    PROBABILITIES = 1 << 5  # the kernels refuse a prediction that is not a probability
    TEACHER_LOGITS = 1 << 6  # in place of targets
    RANKS = 1 << 7  # also gives each sample's entropy, and the rank of its label
    TERM_WEIGHTS = 1 << 8  # logsumexp's optional weights, in place of targets, and its signs
    SECOND_UPSTREAM = 1 << 9  # has two gradients to pass back: a log-probability's and an entropy's
    BLOCKS = 1 << 10  # its classes may come in blocks, unless it is a loss with dense targets

# The keywords that are numbers.
cdef enum Option:
    NORMALIZER = 1 << 0  # every loss takes it, so the table's rows leave it out
    LOG_FLOOR = 1 << 1
    SHIFT_FLOOR = 1 << 2
    ALPHA = 1 << 3
    GAMMA = 1 << 4
    LABEL_SMOOTHING = 1 << 5
    TEMPERATURE = 1 << 6
    SOFTCAP = 1 << 7
    Z_LOSS = 1 << 8
    BETA = 1 << 9

cdef enum:
    OPTION_COUNT = 10

# An operation has a kernel for each of its variants, whose code is `operation | variant`.
cdef enum Variant:
    GENERAL = 1 << 8  # for any call that no other variant of the operation takes
    LABELLED = 1 << 9  # class-axis labels, where only the label's class has a target
    TEMPERED = 1 << 10
    CAPPED = 1 << 11
    MIXED = 1 << 12  # a beta between 0 and 1
    BARELY_MIXED = 1 << 13  # a beta between 0 and 1 that is within 0.05 of either
    REVERSED = 1 << 14  # a beta of 1
    WEIGHTED = 1 << 15  # with TERM_WEIGHTS given

# One row of the table.
ctypedef struct Description:
    const char* name
    const char* prediction  # the name of the first parameter
    Kind kind
    int features, options, variants  # bit sets of Feature, Option and Variant


cdef inline Description description_of(Operation operation) noexcept nogil:
    if operation == BINARY_CROSS_ENTROPY:
        return Description(
            "binary_cross_entropy", "probabilities", ELEMENTWISE_LOSS,
            features=DENSE_TARGETS | PROBABILITIES, options=LOG_FLOOR | LABEL_SMOOTHING,
            variants=GENERAL,
        )
    if operation == BINARY_CROSS_ENTROPY_WITH_LOGITS:
        return Description(
            "binary_cross_entropy_with_logits", "logits", ELEMENTWISE_LOSS,
            features=DENSE_TARGETS | POS_WEIGHTS | HESSIAN, options=LABEL_SMOOTHING,
            variants=GENERAL,
        )
    if operation == SIGMOID_FOCAL_LOSS:
        return Description(
            "sigmoid_focal_loss", "logits", ELEMENTWISE_LOSS,
            features=DENSE_TARGETS | LABELS | HESSIAN, options=ALPHA | GAMMA | LOG_FLOOR,
            variants=GENERAL,
        )
    if operation == CROSS_ENTROPY:
        return Description(
            "cross_entropy", "probabilities", CLASS_AXIS_LOSS,
            features=DENSE_TARGETS | LABELS | CLASS_WEIGHTS | PROBABILITIES, options=LOG_FLOOR,
            variants=GENERAL | LABELLED,
        )
    if operation == NLL_LOSS:
        return Description(
            "nll_loss", "log_probabilities", CLASS_AXIS_LOSS,
            features=DENSE_TARGETS | LABELS | CLASS_WEIGHTS, options=0, variants=GENERAL | LABELLED,
        )
    if operation == SOFTMAX_CROSS_ENTROPY:
        return Description(
            "softmax_cross_entropy", "logits", CLASS_AXIS_LOSS,
            features=DENSE_TARGETS | LABELS | CLASS_WEIGHTS | HESSIAN | BLOCKS,
            options=LABEL_SMOOTHING | TEMPERATURE | SOFTCAP | Z_LOSS,
            variants=GENERAL | LABELLED | TEMPERED | CAPPED,
        )
    if operation == SOFTMAX_FOCAL_LOSS:
        return Description(
            "softmax_focal_loss", "logits", CLASS_AXIS_LOSS,
            features=LABELS | CLASS_WEIGHTS | HESSIAN, options=GAMMA, variants=GENERAL,
        )
    if operation == SOFTMAX_KL_DIVERGENCE:
        return Description(
            "softmax_kl_divergence", "logits", CLASS_AXIS_LOSS,
            features=DENSE_TARGETS, options=TEMPERATURE, variants=GENERAL,
        )
    if operation == DISTILLATION_LOSS:
        return Description(
            "distillation_loss", "logits", CLASS_AXIS_LOSS,
            features=TEACHER_LOGITS, options=TEMPERATURE | BETA,
            variants=GENERAL | MIXED | BARELY_MIXED | REVERSED,
        )
    if operation == SOFTMAX_ENTROPY:
        return Description(
            "softmax_entropy", "logits", CLASS_AXIS_LOSS,
            features=0, options=TEMPERATURE, variants=GENERAL,
        )
    if operation == LABEL_SCORES:
        return Description(
            "label_scores", "logits", CLASS_AXIS_SUMMARY,
            features=LABELS | RANKS | BLOCKS, options=TEMPERATURE | SOFTCAP,
            variants=GENERAL | CAPPED,
        )
    if operation == LABEL_SCORES_GRAD:
        return Description(
            "label_scores_grad", "logits", CLASS_AXIS_MAP,
            features=LABELS | SECOND_UPSTREAM | BLOCKS, options=TEMPERATURE | SOFTCAP,
            variants=GENERAL | CAPPED,
        )
    if operation == LOG_SOFTMAX:
        return Description(
            "log_softmax", "x", CLASS_AXIS_MAP,
            features=BLOCKS, options=SHIFT_FLOOR | TEMPERATURE, variants=GENERAL | TEMPERED,
        )
    if operation == LOG_SOFTMAX_GRAD:
        return Description(
            "log_softmax_grad", "y", CLASS_AXIS_MAP,
            features=DENSE_TARGETS | BLOCKS, options=TEMPERATURE, variants=GENERAL,
        )
    if operation == SOFTMAX:
        return Description(
            "softmax", "x", CLASS_AXIS_MAP,
            features=BLOCKS, options=TEMPERATURE, variants=GENERAL | TEMPERED,
        )
    if operation == SOFTMAX_GRAD:
        return Description(
            "softmax_grad", "y", CLASS_AXIS_MAP,
            features=DENSE_TARGETS | BLOCKS, options=TEMPERATURE, variants=GENERAL,
        )
    if operation == LOGSUMEXP:
        return Description(
            "logsumexp", "x", CLASS_AXIS_SUMMARY,
            features=TERM_WEIGHTS | BLOCKS, options=0, variants=GENERAL | WEIGHTED,
        )
    if operation == SIGMOID:
        return Description("sigmoid", "x", ELEMENTWISE_MAP, features=0, options=0, variants=GENERAL)
    if operation == LOG_SIGMOID:
        return Description(
            "log_sigmoid", "x", ELEMENTWISE_MAP, features=0, options=0, variants=GENERAL
        )
    return Description("", "", CLASS_AXIS_MAP, features=0, options=0, variants=0)


# The values of a call's options. An option that the operation lacks holds its neutral value.
ctypedef struct Numbers:
    double normalizer
    double floor  # log_floor or shift_floor
    double alpha, gamma, label_smoothing, temperature, softcap, z_loss, beta

cdef enum Range:
    FROM_ZERO
    UP_TO_ZERO
    FRACTION
    FACTOR  # a positive number that is normal in float32, as is its inverse

ctypedef struct Bounds:
    double lowest, highest
    const char* in_words  # for error messages

ctypedef struct OptionSpec:
    const char* name
    double* field  # where the value is stored, in a `Numbers`
    Range accepts
    double neutral  # the value that turns the option off; it may lie outside the range
    double by_default
    bint takes_none  # whether Python's None stands for the neutral value
    bint has_hessian  # whether the loss still has a Hessian when the option is on


cdef inline Bounds bounds_of(Range accepted) noexcept nogil:
    if accepted == FROM_ZERO:
        return Bounds(0, DBL_MAX, "a finite number >= 0")
    if accepted == UP_TO_ZERO:
        return Bounds(-INFINITY, 0, "a number <= 0")
    if accepted == FRACTION:
        return Bounds(0, 1, "a number in [0, 1]")
    return Bounds(1e-30, 1e30, "a number > 0, from 1e-30 to 1e30")


cdef inline OptionSpec spec_of(Option option, Operation operation, Numbers* numbers) noexcept nogil:
    """Describes an option of an operation. The result's `field` points into `numbers`."""
    if option == LOG_FLOOR:
        return OptionSpec(
            name="log_floor", field=&numbers.floor, accepts=UP_TO_ZERO, neutral=-INFINITY,
            by_default=(
                -100 if operation == BINARY_CROSS_ENTROPY
                else -1e20 if operation == CROSS_ENTROPY else -INFINITY
            ),
            takes_none=True, has_hessian=True,
        )
    if option == SHIFT_FLOOR:
        return OptionSpec(
            name="shift_floor", field=&numbers.floor, accepts=UP_TO_ZERO,
            neutral=-INFINITY, by_default=-INFINITY, takes_none=True, has_hessian=True,
        )
    if option == ALPHA:
        return OptionSpec(
            name="alpha", field=&numbers.alpha, accepts=FRACTION,
            neutral=-1, by_default=0.25, takes_none=True, has_hessian=True,
        )
    if option == GAMMA:
        return OptionSpec(
            name="gamma", field=&numbers.gamma, accepts=FROM_ZERO,
            neutral=0, by_default=2, takes_none=False, has_hessian=True,
        )
    if option == LABEL_SMOOTHING:
        return OptionSpec(
            name="label_smoothing", field=&numbers.label_smoothing, accepts=FRACTION,
            neutral=0, by_default=0, takes_none=False, has_hessian=True,
        )
    if option == TEMPERATURE:
        return OptionSpec(
            name="temperature", field=&numbers.temperature, accepts=FACTOR,
            neutral=1, by_default=1, takes_none=False, has_hessian=True,
        )
    if option == SOFTCAP:
        return OptionSpec(
            name="softcap", field=&numbers.softcap, accepts=FACTOR,
            neutral=0, by_default=0, takes_none=True, has_hessian=False,
        )
    if option == Z_LOSS:
        return OptionSpec(
            name="z_loss", field=&numbers.z_loss, accepts=FROM_ZERO,
            neutral=0, by_default=0, takes_none=False, has_hessian=False,
        )
    if option == BETA:
        return OptionSpec(
            name="beta", field=&numbers.beta, accepts=FRACTION,
            neutral=0, by_default=0, takes_none=False, has_hessian=True,
        )
    return OptionSpec(
        name="normalizer", field=&numbers.normalizer, accepts=FROM_ZERO,
        neutral=-1, by_default=-1, takes_none=True, has_hessian=True,
    )
