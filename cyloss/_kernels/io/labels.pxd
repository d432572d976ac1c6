# Reads and checks labels, and picks or marks the classes that they name.
from libc.math cimport NAN
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from cyloss._kernels.io.conversion cimport (
    Block, Stored, block_at, fill, is_working_dtype, longdouble,
)
from cyloss._kernels.vector cimport (
    BATCH, LANES, divide_up, first_lane, load_bfloat16, real, round_up,
)
from cyloss._core.problem cimport (
    BAD_LABEL, BFLOAT16, BOOL, FLOAT32, FLOAT64, IGNORED, INT8, INT16, INT32, INT64, LONGDOUBLE,
    UINT8, UINT16, UINT32, UINT64, Operand, Problem, float_label, highest_label, integer_label,
    read_scalar,
)


cdef enum:
    LABEL_TILE = 128  # labels or weights read at a time into a buffer on the stack


cdef inline void read_label_items(
    const Stored* first, Block block, const Problem* problem, int64_t* labels
) noexcept nogil:
    """Reads a block of labels as int64. Floats are checked here, and integers only widened."""
    cdef int64_t highest = highest_label(&problem.settings, problem.classes)
    cdef int64_t ignore_index = problem.settings.ignore_index
    cdef bint ignores = problem.settings.has_ignore_index
    cdef Py_ssize_t i, row, step = block.stride // <Py_ssize_t>sizeof(Stored)
    cdef const Stored* source
    for row in range(block.rows):
        source = <const Stored*>(<const char*>first + row * block.row_stride)
        for i in range(block.length):
            if Stored is longdouble:
                labels[i] = float_label(source[i * step], highest, ignores, ignore_index)
            elif Stored is float or Stored is double:
                labels[i] = float_label(<double>source[i * step], highest, ignores, ignore_index)
            else:
                labels[i] = <int64_t>source[i * step]
        labels += block.length


cdef inline void check_integer_labels(
    const Problem* problem, Py_ssize_t count, int64_t* labels
) noexcept nogil:
    cdef int64_t highest = highest_label(&problem.settings, problem.classes)
    cdef int64_t ignore_index = problem.settings.ignore_index
    cdef bint ignores = problem.settings.has_ignore_index
    cdef Py_ssize_t i
    for i in range(count if problem.target.dtype == BOOL else 0):
        labels[i] = labels[i] != 0
    for i in range(count):
        labels[i] = integer_label(labels[i], highest, ignores, ignore_index)


ctypedef fused DefaultInteger:  # of NumPy; before 2.0, it has 32 bits on Windows
    int32_t
    int64_t


cdef inline bint copy_classes(
    const DefaultInteger* source, Py_ssize_t count, uint64_t highest, int64_t* labels
) noexcept nogil:
    """Copies labels unless `labels` is NULL, and returns whether all are in [0, highest]."""
    cdef uint64_t signs = 0
    cdef Py_ssize_t i
    for i in range(count):
        if labels != NULL:
            labels[i] = source[i]
        signs |= <uint64_t>source[i] | (highest - <uint64_t>source[i])
    return signs >> 63 == 0


cdef inline bint copy_plain_labels(
    const Problem* problem, Py_ssize_t first, Py_ssize_t count, int64_t* labels
) noexcept nogil:
    """Reads labels quickly in the usual case: contiguous int32 or int64 that all name classes.

    Returns whether that case holds. If `labels` is NULL, nothing is copied.
    """
    cdef Block block = block_at(&problem.target, first, count)
    cdef uint64_t highest = highest_label(&problem.settings, problem.classes)
    if block.length < count or (
        problem.settings.has_ignore_index and <uint64_t>problem.settings.ignore_index <= highest
    ):
        return False
    if block.dtype == INT32 and block.stride == sizeof(int32_t):
        return copy_classes(<const int32_t*>block.data, count, highest, labels)
    return block.dtype == INT64 and block.stride == sizeof(int64_t) and copy_classes(
        <const int64_t*>block.data, count, highest, labels
    )


cdef inline bint read_labels(
    const Problem* problem, Py_ssize_t first, Py_ssize_t count, int64_t* labels
) noexcept nogil:
    """Reads each label as a class, IGNORED or BAD_LABEL. Returns True if any is ignored or bad."""
    cdef Block block
    cdef Py_ssize_t i, left = count
    cdef int64_t signs = 0
    cdef double label
    if copy_plain_labels(problem, first, count, labels):
        return False
    while left > 0:
        block = block_at(&problem.target, first, left)
        if block.dtype == INT64 or block.dtype == UINT64:
            read_label_items(<const int64_t*>block.data, block, problem, labels)
        elif block.dtype == INT32:
            read_label_items(<const int32_t*>block.data, block, problem, labels)
        elif block.dtype == UINT8 or block.dtype == BOOL:
            read_label_items(<const uint8_t*>block.data, block, problem, labels)
        elif block.dtype == FLOAT32:
            read_label_items(<const float*>block.data, block, problem, labels)
        elif block.dtype == FLOAT64:
            read_label_items(<const double*>block.data, block, problem, labels)
        elif block.dtype == LONGDOUBLE:
            read_label_items(<const longdouble*>block.data, block, problem, labels)
        elif block.dtype == INT8:
            read_label_items(<const int8_t*>block.data, block, problem, labels)
        elif block.dtype == INT16:
            read_label_items(<const int16_t*>block.data, block, problem, labels)
        elif block.dtype == UINT16:
            read_label_items(<const uint16_t*>block.data, block, problem, labels)
        elif block.dtype == UINT32:
            read_label_items(<const uint32_t*>block.data, block, problem, labels)
        else:
            label = read_scalar(block.data, block.dtype)
            block.rows = block.length = 1
            read_label_items(&label, block, problem, labels)
        first += block.rows * block.length
        labels += block.rows * block.length
        left -= block.rows * block.length
    labels -= count
    if BOOL <= problem.target.dtype <= UINT64:
        check_integer_labels(problem, count, labels)
    for i in range(count):
        signs |= labels[i]
    return signs < 0


cdef inline void gather_labelled(
    const Operand* operand, Py_ssize_t first, Py_ssize_t count, const int64_t* labels,
    uint64_t classes, real* target,
) noexcept nogil:
    """Copies each sample's entry at its label to `target`, or 0 if that is not among `classes`."""
    cdef Py_ssize_t i, done = 0
    cdef uint16_t[LANES] bits
    cdef const char* address
    cdef Block block
    memset(bits, 0, sizeof(bits))
    while done < count:
        block = block_at(operand, first + done, count - done)
        for i in range(block.length):
            if <uint64_t>labels[done + i] >= classes:
                target[done + i] = 0
                continue
            address = block.data + i * block.stride + labels[done + i] * operand.class_stride
            if is_working_dtype(block.dtype):
                target[done + i] = (<const real*>address)[0]
            elif block.dtype == BFLOAT16:
                # Not by way of a double, since narrowing that would flush a subnormal.
                bits[0] = (<const uint16_t*>address)[0]
                target[done + i] = first_lane(load_bfloat16(bits))
            else:
                target[done + i] = <real>read_scalar(address, block.dtype)
        done += block.length


cdef inline void expand_label(
    int64_t label, int64_t first_label, Py_ssize_t count, real* targets, real* weights
) noexcept nogil:
    """Marks a sample's label among `count` zeroed targets, which begin at `first_label`."""
    cdef Py_ssize_t i
    if label == IGNORED:
        memset(weights, 0, count * sizeof(real))
    elif label == BAD_LABEL:
        # The elementwise loop reports a NaN target as bad input, unless its weight is 0.
        for i in range(count):
            targets[i] = NAN
    elif 0 <= label - first_label < count:
        targets[label - first_label] = 1


cdef inline bint expand_labels(
    const Problem* problem, Py_ssize_t first, Py_ssize_t count, real* targets, real* weights
) noexcept nogil:
    """Turns focal labels into this tile's one-hot targets, and zeroes ignored rows' weights.

    Returns True if a label is ignored or bad.
    """
    cdef bint ignored_or_bad = False
    cdef Py_ssize_t classes = problem.classes, inner = problem.inner
    cdef Py_ssize_t i, samples, length, line, done = 0
    cdef int64_t[LABEL_TILE] labels
    cdef int64_t label
    fill(targets, round_up(count, BATCH), 0)
    while done < count:
        line = (first + done) // inner
        label = problem.settings.first_label + line % classes
        if inner == 1:
            samples = min(
                <Py_ssize_t>LABEL_TILE, divide_up(line % classes + count - done, classes)
            )
            ignored_or_bad |= read_labels(problem, line // classes, samples, labels)
            for i in range(samples):
                length = min(count - done, classes - (label - problem.settings.first_label))
                expand_label(labels[i], label, length, targets + done, weights + done)
                label = problem.settings.first_label
                done += length
        else:
            i = (first + done) % inner
            samples = min(<Py_ssize_t>LABEL_TILE, count - done, inner - i)
            ignored_or_bad |= read_labels(problem, line // classes * inner + i, samples, labels)
            for i in range(samples):
                expand_label(labels[i], label, 1, targets + done + i, weights + done + i)
            done += samples
    return ignored_or_bad
