# Moves operands of any dtype and strides to and from contiguous `real`s.
# Every buffer must hold whole batches and a spare vector, which these functions may overwrite.
from libc.float cimport DBL_EPSILON, FLT_EPSILON
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from cyloss._kernels.vector cimport (
    BATCH, IN_FLIGHT, LANES, REAL_MIN, copy_nontemporal, load, load_bfloat16, load_float16, real,
    splat, store, store_bfloat16, store_float16, vec,
)
from cyloss._core.problem cimport (
    BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, LONGDOUBLE, UINT16,
    UINT32, UINT64, Axis, Dtype, Operand, address_of,
)


ctypedef long double longdouble

ctypedef fused Stored:
    float
    double
    longdouble
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t

# Rows of items in an operand's memory, with strides in bytes.
ctypedef struct Block:
    char* data
    Dtype dtype
    Py_ssize_t rows, row_stride
    Py_ssize_t length, stride

# The range of valid values. Conversion never rounds an invalid value into the range.
cdef enum Domain:
    ANY_NUMBER
    NONNEGATIVE
    UNIT_INTERVAL


cdef inline bint is_working_dtype(Dtype dtype) noexcept nogil:
    return dtype == (FLOAT32 if sizeof(real) == 4 else FLOAT64)


cdef inline void fill(real* target, Py_ssize_t count, real value) noexcept nogil:
    """Sets `count` reals to `value`, and may overrun to the end of a vector."""
    cdef real* end = target + count
    cdef int i
    while target + BATCH <= end:
        for i in range(IN_FLIGHT):
            store(target + i * LANES, splat(value))
        target += BATCH
    while target < end:
        store(target, splat(value))
        target += LANES


cdef inline void pad_batch(real* target, Py_ssize_t count) noexcept nogil:
    fill(target + count, <size_t>-count % BATCH, 0)


cdef inline Block block_at(
    const Operand* operand, Py_ssize_t position, Py_ssize_t limit
) noexcept nogil:
    """Returns the largest evenly strided block of at most `limit` positions from `position`."""
    cdef const Axis* axes = operand.axes
    cdef Block block = Block(
        address_of(operand, position), operand.dtype, 1, 0, limit, axes[0].stride
    )
    cdef Py_ssize_t run = axes[0].length
    if operand.ndim > 1:
        block.length = min(limit, run - position % run)
        if block.length == run:
            block.rows = min(limit // run, axes[1].length - position // run % axes[1].length)
            block.row_stride = axes[1].stride
    return block


cdef inline real to_real(Stored value, Domain domain, bint is_bool) noexcept nogil:
    """Converts a value to `real`, keeping it outside `domain` if it was outside before."""
    cdef real above_one = 1 + (FLT_EPSILON if sizeof(real) == 4 else DBL_EPSILON)
    if Stored is uint8_t:
        if is_bool:
            return value != 0
    elif Stored is double or Stored is longdouble:
        if sizeof(Stored) > sizeof(real):
            value = min(value, -REAL_MIN) if (domain != ANY_NUMBER) & (value < 0) else value
            value = max(value, above_one) if (domain == UNIT_INTERVAL) & (value > 1) else value
    return <real>value


cdef inline void read_items(
    const Stored* first, Block block, Domain domain, real* target
) noexcept nogil:
    cdef Py_ssize_t row, i, step = block.stride // <Py_ssize_t>sizeof(Stored)
    cdef bint is_bool = block.dtype == BOOL
    cdef const Stored* source
    for row in range(block.rows):
        source = <const Stored*>(<const char*>first + row * block.row_stride)
        if step == 0:
            fill(target, block.length, to_real(source[0], domain, is_bool))
        elif step == 1:
            for i in range(block.length):
                target[i] = to_real(source[i], domain, is_bool)
        else:
            for i in range(block.length):
                target[i] = to_real(source[i * step], domain, is_bool)
        target += block.length


cdef inline vec load_16_bit(const uint16_t* source, Dtype dtype) noexcept nogil:
    if dtype == FLOAT16:
        return load_float16(source)
    return load_bfloat16(source)


cdef inline void store_16_bit(uint16_t* target, Dtype dtype, vec v) noexcept nogil:
    if dtype == FLOAT16:
        store_float16(target, v)
    else:
        store_bfloat16(target, v)


cdef inline void read_16_bit(Block block, real* target) noexcept nogil:
    cdef uint16_t[LANES] gathered
    cdef Py_ssize_t row, i, at, step = block.stride // 2
    cdef const uint16_t* source
    memset(gathered, 0, sizeof(gathered))
    for row in range(block.rows):
        source = <const uint16_t*>(block.data + row * block.row_stride)
        at = 0
        while step == 1 and at + LANES <= block.length:
            store(target + at, load_16_bit(source + at, block.dtype))
            at += LANES
        while at < block.length:
            for i in range(min(<Py_ssize_t>LANES, block.length - at)):
                gathered[i] = source[(at + i) * step]
            store(target + at, load_16_bit(gathered, block.dtype))
            at += LANES
        target += block.length


cdef inline void write_16_bit(Block block, const real* source) noexcept nogil:
    cdef uint16_t[LANES] rounded
    cdef Py_ssize_t row, i, at, step = block.stride // 2
    cdef uint16_t* target
    for row in range(block.rows):
        target = <uint16_t*>(block.data + row * block.row_stride)
        at = 0
        while step == 1 and at + LANES <= block.length:
            store_16_bit(target + at, block.dtype, load(source + at))
            at += LANES
        while at < block.length:
            store_16_bit(rounded, block.dtype, load(source + at))
            for i in range(min(<Py_ssize_t>LANES, block.length - at)):
                target[(at + i) * step] = rounded[i]
            at += LANES
        source += block.length


cdef inline Block joined(Block block) noexcept nogil:
    """Returns the block as one row if its rows follow on from each other, or else unchanged."""
    if block.row_stride == block.length * block.stride:
        block.length *= block.rows
        block.rows = 1
    return block


cdef inline void read_block(Block block, Domain domain, real* target) noexcept nogil:
    cdef Py_ssize_t done, size = block.rows * block.length
    block = joined(block)
    if block.row_stride == 0:
        block.rows = 1
    if block.dtype == FLOAT16 or block.dtype == BFLOAT16:
        read_16_bit(block, target)
    elif block.dtype == FLOAT32:
        read_items(<const float*>block.data, block, domain, target)
    elif block.dtype == FLOAT64:
        read_items(<const double*>block.data, block, domain, target)
    elif block.dtype == LONGDOUBLE:
        read_items(<const longdouble*>block.data, block, domain, target)
    elif block.dtype == INT8:
        read_items(<const int8_t*>block.data, block, domain, target)
    elif block.dtype == INT16:
        read_items(<const int16_t*>block.data, block, domain, target)
    elif block.dtype == INT32:
        read_items(<const int32_t*>block.data, block, domain, target)
    elif block.dtype == INT64:
        read_items(<const int64_t*>block.data, block, domain, target)
    elif block.dtype == UINT16:
        read_items(<const uint16_t*>block.data, block, domain, target)
    elif block.dtype == UINT32:
        read_items(<const uint32_t*>block.data, block, domain, target)
    elif block.dtype == UINT64:
        read_items(<const uint64_t*>block.data, block, domain, target)
    else:
        read_items(<const uint8_t*>block.data, block, domain, target)
    # A broadcast row was read once; doubling repeats it.
    done = block.rows * block.length
    while done < size:
        memcpy(target + done, target, min(done, size - done) * sizeof(real))
        done *= 2


cdef inline void write_block(Block block, const real* source, bint nontemporal) noexcept nogil:
    cdef Py_ssize_t row, i
    cdef char* target
    block = joined(block)
    if block.dtype < FLOAT32:
        write_16_bit(block, source)
        return
    for row in range(block.rows):
        target = block.data + row * block.row_stride
        if not is_working_dtype(block.dtype):
            for i in range(block.length):
                (<float*>(target + i * block.stride))[0] = <float>source[i]
        elif block.stride == sizeof(real) and nontemporal:
            copy_nontemporal(<real*>target, source, block.length)
        elif block.stride == sizeof(real):
            memcpy(target, source, block.length * sizeof(real))
        else:
            for i in range(block.length):
                (<real*>(target + i * block.stride))[0] = source[i]
        source += block.length


cdef inline void read_positions(
    const Operand* operand, Py_ssize_t first, Py_ssize_t count, Domain domain, real* target
) noexcept nogil:
    """Converts `count` positions into `target`, and pads the last batch with zeros."""
    cdef Py_ssize_t done = 0
    cdef Block block
    while done < count:
        block = block_at(operand, first + done, count - done)
        read_block(block, domain, target + done)
        done += block.rows * block.length
    pad_batch(target, count)


cdef inline void write_positions(
    const Operand* operand, Py_ssize_t first, Py_ssize_t count, const real* source
) noexcept nogil:
    cdef Py_ssize_t done = 0
    cdef Block block
    while done < count:
        block = block_at(operand, first + done, count - done)
        write_block(block, source + done, False)
        done += block.rows * block.length


cdef inline real* in_place(
    const Operand* operand, Py_ssize_t first, Py_ssize_t count, real* otherwise
) noexcept nogil:
    """Returns the positions' address if they are whole, contiguous batches, or else `otherwise`."""
    cdef Block block
    if is_working_dtype(operand.dtype) and count % BATCH == 0:
        block = block_at(operand, first, count)
        if block.length == count and block.stride == sizeof(real):
            return <real*>block.data
    return otherwise


cdef inline const real* view_positions(
    const Operand* operand, Py_ssize_t first, Py_ssize_t count, Domain domain, real* buffer
) noexcept nogil:
    """Returns the positions as contiguous reals: where they lie, or else copied to `buffer`."""
    cdef const real* view = in_place(operand, first, count, buffer)
    if view == buffer:
        read_positions(operand, first, count, domain, buffer)
    return view
