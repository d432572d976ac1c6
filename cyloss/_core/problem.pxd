# One call, described without Python objects: what the planner and the C API hand to the kernels.
cimport cython
from libc.math cimport INFINITY, NAN, ldexp
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from cyloss._core.operations cimport (
    CLASS_AXIS_LOSS, ELEMENTWISE_LOSS, ELEMENTWISE_MAP, Kind, Numbers, Operation,
)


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
    # An elementwise target this far outside [0, 1] counts as the nearer end, as after resizing.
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
    EXTREME_WEIGHTS  # nothing was written; see _core/rescaling.pxd

# What a label becomes when it names no class.
cdef enum:
    IGNORED = -1
    BAD_LABEL = -2

cdef enum:
    MAX_THREADS = 1024
    THREAD_ELEMENTS = 16384  # at least; enough to pay for waking a thread

ctypedef struct Axis:
    Py_ssize_t length
    Py_ssize_t stride  # in bytes

# An array, walked by position: an element of an elementwise loss, or else a sample.
ctypedef struct Operand:
    char* data  # NULL if absent
    Dtype dtype
    int ndim  # at least 1
    const Axis* axes  # fastest first, without the class axis
    Py_ssize_t class_stride

# Powers of two that multiply the weights as they are read, before they are rounded.
ctypedef struct Rescaling:
    bint active
    bint moves_class_exponent  # only the label's class weight counts, so its exponent moves to the sample's
    int weight_exponent, class_exponent

# A call, less its arrays.
ctypedef struct Settings:
    Operation operation
    Kind kind  # this and the next three are from its row of the table
    int features, options, variants
    Numbers numbers
    Reduction reduction
    int normalizer_exponent  # a further power of two, for a divisor beyond double's range
    Rescaling rescaling
    double grad_output  # the scalar form
    bint weight_counts  # `weight` is a sample_weight, and enters the mean's divisor
    bint has_labels
    bint has_ignore_index
    int64_t ignore_index  # for uint64 labels, its bits
    int64_t first_label  # the label of class 0; 1 if a background label comes before it
    bint has_ignored_target  # an elementwise loss's `ignore_index`, if its targets are dense
    double ignored_target
    bint has_class_alphas  # in `pos_weight`
    bint has_term_weights, returns_sign
    bint only_divisor  # the call gives its mean's divisor for its loss, and writes nothing

ctypedef struct Problem:
    Settings settings
    Py_ssize_t count  # positions
    Py_ssize_t classes
    Py_ssize_t inner  # elements from one class to the next, in the order of the walk
    Operand prediction
    Operand target  # dense, labels, a teacher's logits, or a plain function's second array
    Operand weight
    Operand class_weight
    Operand pos_weight
    Operand grad_output
    Operand values  # output: one for each position
    Operand result  # output of the prediction's shape
    Operand hessian  # another; only beside `result`
    Operand second  # output beside `values`: the entropy, or a sum's sign
    Operand rank  # another, for an operation with RANKS

ctypedef void (*Task)(void* job, Py_ssize_t index, int thread) noexcept nogil

# What a call may use.
ctypedef struct Resources:
    int threads
    void (*spread)(Task task, void* job, Py_ssize_t tasks, int threads) noexcept nogil
    char* workspace  # if NULL, the kernels allocate one
    Py_ssize_t workspace_bytes

ctypedef Status (*Kernels)(
    const Problem* problem, const Resources* resources, double* loss
) noexcept nogil


cdef inline bint is_elementwise(const Settings* settings) noexcept nogil:
    return settings.kind == ELEMENTWISE_LOSS or settings.kind == ELEMENTWISE_MAP


cdef inline bint is_loss(const Settings* settings) noexcept nogil:
    return settings.kind == ELEMENTWISE_LOSS or settings.kind == CLASS_AXIS_LOSS


cdef inline int64_t highest_label(const Settings* settings, Py_ssize_t classes) noexcept nogil:
    """An elementwise loss has one more label: the background."""
    return classes if is_elementwise(settings) else classes - 1


cdef inline int64_t integer_label(
    int64_t label, int64_t highest, bint has_ignore_index, int64_t ignore_index
) noexcept nogil:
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
    """Not yet rounded to the working precision, and 1 if absent."""
    if operand.data == NULL:
        return 1
    return read_scalar(address_of(operand, position) + column * operand.class_stride, operand.dtype)
