# Defines `Problem`, which describes one call without Python objects, and helpers to read its
# arrays. The planner and the C-level API each build a problem, and hand it to the CPU's kernels.
cimport cython
from libc.math cimport INFINITY, NAN, ldexp
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from cyloss._core.operations cimport (
    CLASS_AXIS_LOSS, ELEMENTWISE_LOSS, ELEMENTWISE_MAP, TEACHER_LOGITS, Kind, Numbers, Operation,
)


# The order matters to `is_double`.
cdef enum Dtype:
    FLOAT16
    BFLOAT16
    FLOAT32
    FLOAT64
    LONGDOUBLE
    BOOL
    INT8
    INT16
    INT32
    INT64
    UINT8
    UINT16
    UINT32
    UINT64

cdef extern from *:
    # An elementwise target may lie this far outside [0, 1], as in a resized mask. It is clamped.
    const double TARGET_SLACK "(1e-5)"

# The C-level API has the same values.
cdef enum Reduction:
    MEAN
    SUM
    NONE

cdef enum Status:
    DONE
    BAD_INPUT
    NO_MEMORY
    NO_KERNEL
    EXTREME_WEIGHTS  # nothing was written, and the call must run again; see rescaling.pxd

# What a label becomes when it names no class.
cdef enum:
    IGNORED = -1
    BAD_LABEL = -2

cdef enum:
    OPERANDS = 14  # in a Problem
    MAX_THREADS = 1024
    THREAD_ELEMENTS = 16384  # the fewest elements that make it worth waking a thread

ctypedef struct Axis:
    Py_ssize_t length
    Py_ssize_t stride  # in bytes

# An array, indexed by position and by class. A position is an element in an elementwise operation,
# and a sample in any other. `address_of` finds where a position lies.
ctypedef struct Operand:
    char* data  # NULL if the call has no such array
    Dtype dtype
    int ndim  # the number of `axes`, at least 1
    const Axis* axes  # those that positions run over, fastest first
    Py_ssize_t class_stride  # in bytes, from one class of a sample to the next

# Powers of two that multiply extreme weights as they are read, before rounding. See rescaling.pxd.
ctypedef struct Rescaling:
    bint active
    bint moves_class_exponent  # the exponent of a label's class weight goes to the sample's weight
    int weight_exponent, class_exponent

# Everything about a call but its arrays. `set_defaults` in lowering.pxd initialises it.
ctypedef struct Settings:
    # The operation, and a copy of its row of the table in operations.pxd.
    Operation operation
    Kind kind
    int features, options, variants
    # The options, and how the loss is reduced and scaled.
    Numbers numbers
    Reduction reduction
    int normalizer_exponent  # the divisor is normalizer * 2^this, so it can exceed a double's range
    Rescaling rescaling
    double grad_output  # multiplies the gradient; an array of them is `Problem.grad_output`
    double second_grad_output  # the same for the entropy, in label_scores_grad
    bint weight_counts  # `Problem.weight` is a sample_weight, and so enters a mean's divisor
    # How to read `Problem.target`.
    bint has_labels  # it holds a label for each sample, rather than a value for each element
    bint has_ignore_index
    int64_t ignore_index  # the label to leave out; for uint64 labels, its bits
    int64_t first_label  # of class 0: 1 if the background's label is 0, or a block's first class
    bint has_ignored_target
    double ignored_target  # the dense target to leave out of an elementwise loss
    # Stored sums; see `Problem`.
    Py_ssize_t all_classes  # if the prediction is a block of the classes; otherwise 0
    Py_ssize_t parts  # how many stored sums `Problem.sums` has for each sample
    bint only_sums  # stop after writing `Problem.sums_out`
    bint sums_again  # the parts are a first round's; see `sums_twice` in lowering.pxd
    # Special cases.
    bint has_class_alphas  # `Problem.pos_weight` holds a focal loss's alpha for each class
    bint has_term_weights, returns_sign  # logsumexp: `Problem.target` holds weights; return_sign
    bint only_divisor  # return the mean's divisor in place of the loss, and write no array

# One call, as the CPU's kernels take it. It owns none of the memory that it points to.
ctypedef struct Problem:
    Settings settings
    # Sizes. In the order that the kernels walk it, the prediction is (outer, classes, inner).
    Py_ssize_t count  # the number of positions
    Py_ssize_t classes  # 1 if there is no class axis
    Py_ssize_t inner
    # Inputs. These and the outputs follow each other, in the order of `Plan.operands`.
    Operand prediction
    Operand target  # or labels, a teacher's logits, logsumexp's weights, or a softmax's grad_output
    Operand weight  # `weight` or `sample_weight`
    Operand class_weight
    Operand pos_weight
    Operand grad_output  # one for each position
    Operand second_grad_output  # one for each sample: the entropy's, in label_scores_grad
    # What earlier calls wrote to `sums_out`, in parts that are `class_stride` apart. It spares the
    # call its own sums, so it can emit a block of the classes, or read each row only once.
    Operand sums
    # Outputs.
    Operand values  # one for each position: unreduced losses, logsumexps or log-probabilities
    Operand result  # in the prediction's shape: a gradient, or a result such as the softmax
    Operand hessian  # in the prediction's shape, and only together with `result`
    Operand second  # one for each sample: the entropy of label_scores, or the sign of logsumexp
    Operand rank  # one for each sample, from label_scores
    Operand sums_out  # `sums_width` contiguous doubles for each sample, which only kernels read
    bint* found_zero  # unless NULL, a class-axis operation sets it if its result holds a 0

# Does one piece of a job. `thread` numbers the thread that runs it, from 0.
ctypedef void (*Task)(void* job, Py_ssize_t index, int thread) noexcept nogil

# The threads and memory that a call may use. `spread` runs tasks in parallel.
ctypedef struct Resources:
    int threads
    void (*spread)(Task task, void* job, Py_ssize_t tasks, int threads) noexcept nogil
    char* workspace  # if NULL, the kernels allocate one
    Py_ssize_t workspace_bytes

# The entry point of a module of kernels. It stores a reduced loss in `loss`.
ctypedef Status (*Kernels)(
    const Problem* problem, const Resources* resources, double* loss
) noexcept nogil


cdef inline Operand* operands_of(Problem* problem) noexcept nogil:
    return &problem.prediction


cdef inline bint is_double(Dtype prediction) noexcept nogil:
    """Whether the working precision is float64, and not float32."""
    return prediction > FLOAT32


cdef inline bint is_elementwise(const Settings* settings) noexcept nogil:
    return settings.kind == ELEMENTWISE_LOSS or settings.kind == ELEMENTWISE_MAP


cdef inline bint is_loss(const Settings* settings) noexcept nogil:
    return settings.kind == ELEMENTWISE_LOSS or settings.kind == CLASS_AXIS_LOSS


cdef inline bint checks_values(const Settings* settings) noexcept nogil:
    """Whether the kernels may refuse a call for what its arrays hold."""
    return is_loss(settings) or settings.has_labels


cdef inline Py_ssize_t whole_classes(const Settings* settings, Py_ssize_t classes) noexcept nogil:
    """Returns the length of the class axis, of which the prediction holds `classes`."""
    return settings.all_classes or classes


cdef inline bint takes_sums(const Settings* settings) noexcept nogil:
    """Whether the samples' sums are given, so that the call adds up no terms."""
    return settings.parts != 0 and not settings.sums_again


cdef inline int sums_width(const Settings* settings) noexcept nogil:
    """Returns the length of a sample's stored sums, which a prepass's stats add to."""
    return 11 if settings.features & TEACHER_LOGITS else 7


cdef inline int64_t highest_label(const Settings* settings, Py_ssize_t classes) noexcept nogil:
    """Returns the largest valid label. An elementwise loss has one more, for the background."""
    return classes if is_elementwise(settings) else whole_classes(settings, classes) - 1


cdef inline int64_t integer_label(
    int64_t label, int64_t highest, bint has_ignore_index, int64_t ignore_index
) noexcept nogil:
    """Returns the label if it is valid, and otherwise IGNORED or BAD_LABEL."""
    if has_ignore_index & (label == ignore_index):
        return IGNORED
    return label if (0 <= label) & (label <= highest) else BAD_LABEL


ctypedef fused Floating:
    double
    long double


cdef inline int64_t float_label(
    Floating label, int64_t highest, bint has_ignore_index, int64_t ignore_index
) noexcept nogil:
    if not -2.0 ** 63 <= label < 2.0 ** 63 or <int64_t>label != label:
        return BAD_LABEL
    return integer_label(<int64_t>label, highest, has_ignore_index, ignore_index)


@cython.cdivision(True)
cdef inline char* address_of(const Operand* operand, Py_ssize_t position) noexcept nogil:
    cdef char* address = operand.data
    cdef int axis
    for axis in range(operand.ndim - 1):
        address += position % operand.axes[axis].length * operand.axes[axis].stride
        position //= operand.axes[axis].length
    return address + position * operand.axes[operand.ndim - 1].stride


cdef inline bint overlap(
    const char* a, Py_ssize_t a_bytes, const char* b, Py_ssize_t b_bytes
) noexcept nogil:
    return a != NULL and b != NULL and a < b + b_bytes and b < a + a_bytes


cdef inline double float16_value(uint16_t half) noexcept nogil:
    cdef int exponent = half >> 10 & 31, mantissa = half & 1023
    cdef double size
    if exponent == 31:
        size = NAN if mantissa else INFINITY
    else:
        size = ldexp(mantissa + 1024, exponent - 25) if exponent else ldexp(mantissa, -24)
    return -size if half >> 15 else size


cdef inline double read_scalar(const char* address, Dtype dtype) noexcept nogil:
    cdef uint32_t word
    cdef float single
    if dtype == FLOAT32:
        return (<const float*>address)[0]
    if dtype == FLOAT64:
        return (<const double*>address)[0]
    if dtype == FLOAT16:
        return float16_value((<const uint16_t*>address)[0])
    if dtype == BFLOAT16:
        word = <uint32_t>(<const uint16_t*>address)[0] << 16
        memcpy(&single, &word, 4)
        return single
    if dtype == LONGDOUBLE:
        return <double>(<const long double*>address)[0]
    if dtype == BOOL:
        return address[0] != 0
    if dtype == INT8:
        return (<const int8_t*>address)[0]
    if dtype == INT16:
        return (<const int16_t*>address)[0]
    if dtype == INT32:
        return (<const int32_t*>address)[0]
    if dtype == INT64:
        return (<const int64_t*>address)[0]
    if dtype == UINT8:
        return (<const uint8_t*>address)[0]
    if dtype == UINT16:
        return (<const uint16_t*>address)[0]
    if dtype == UINT32:
        return (<const uint32_t*>address)[0]
    return (<const uint64_t*>address)[0]


cdef inline double stored_weight(
    const Operand* operand, Py_ssize_t position, Py_ssize_t column
) noexcept nogil:
    """Reads a weight without rounding it to the working precision. An absent weight is 1."""
    if operand.data == NULL:
        return 1
    return read_scalar(address_of(operand, position) + column * operand.class_stride, operand.dtype)
