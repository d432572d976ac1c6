# Lays part of a class-axis operand out as a panel of rows or of columns, and writes results back.
from libc.stdlib cimport llabs

from cyloss._kernels.io.conversion cimport (
    Block, Domain, block_at, fill, in_place, is_working_dtype, read_block, read_positions,
    write_block, write_positions,
)
from cyloss._kernels.vector cimport (
    BATCH, IN_FLIGHT, LANES, PIECE_LANES, SIDE_BY_SIDE, load, prefetch_batch, real, round_up,
    rows_to_vectors, short_rows_to_vectors, store, vectors_to_rows, vectors_to_short_rows,
)
from cyloss._core.problem cimport Axis, Operand, address_of


cdef enum:
    SHORTEST_COLUMN = 8  # samples; reading shorter columns one by one costs more than it saves
    # The prefetch distance. The hardware prefetcher loses track when a tile moves to a new column.
    COLUMNS_AHEAD = 3

# A matrix of reals whose lines are contiguous. In an along sweep a line is a row: the classes of
# one sample. In an across sweep it is a column: one class of all the tile's samples.
ctypedef struct Panel:
    real* data  # NULL if absent
    Py_ssize_t pitch  # from one line to the next

# Memory that a later sweep will need, fetched while this one is being computed.
ctypedef struct Lookahead:
    const char* data
    Py_ssize_t sample_stride, class_stride

# A range of classes of a range of samples.
ctypedef struct Window:
    Py_ssize_t first, samples
    Py_ssize_t first_class, classes


cdef inline real* line_of(Panel panel, Py_ssize_t index) noexcept nogil:
    return panel.data + index * panel.pitch if panel.data != NULL else NULL


cdef inline bint lies_in_columns(const Operand* operand) noexcept nogil:
    """Whether a sample's neighbour in memory is another sample, as in NCHW or Fortran order."""
    cdef Axis axis = operand.axes[0]
    return axis.length >= SHORTEST_COLUMN and 0 < llabs(axis.stride) < llabs(operand.class_stride)


cdef inline bint has_plain_rows(const Operand* operand) noexcept nogil:
    """Whether each sample's classes are contiguous `real`s."""
    return is_working_dtype(operand.dtype) and operand.class_stride == sizeof(real)


cdef inline bint needs_row_buffer(const Operand* operand) noexcept nogil:
    return operand.data != NULL and (operand.ndim > 1 or not has_plain_rows(operand))


cdef inline Block rows_at(const Operand* operand, Window window, Py_ssize_t done) noexcept nogil:
    """Returns the window's rows from row `done` on, as far as they are evenly spaced."""
    cdef Block samples = block_at(operand, window.first + done, window.samples - done)
    return Block(
        samples.data + window.first_class * operand.class_stride, operand.dtype,
        samples.length, samples.stride, window.classes, operand.class_stride,
    )


cdef inline Panel rows_in_place(
    const Operand* operand, Window window, real* otherwise
) noexcept nogil:
    """Returns the window's rows in the operand if the loops can use them there, or `otherwise`."""
    cdef Block rows
    if has_plain_rows(operand):
        rows = rows_at(operand, window, 0)
        if rows.rows == window.samples:
            return Panel(<real*>rows.data, rows.row_stride // <Py_ssize_t>sizeof(real))
    return Panel(otherwise, window.classes)


cdef inline void read_rows(
    const Operand* operand, Window window, Domain domain, real* target
) noexcept nogil:
    cdef Py_ssize_t done = 0
    cdef Block rows
    while done < window.samples:
        rows = rows_at(operand, window, done)
        read_block(rows, domain, target + done * window.classes)
        done += rows.rows


cdef inline void write_rows(
    const Operand* operand, Window window, const real* source, bint nontemporal
) noexcept nogil:
    cdef Py_ssize_t done = 0
    cdef Block rows
    while done < window.samples:
        rows = rows_at(operand, window, done)
        write_block(rows, source + done * window.classes, nontemporal)
        done += rows.rows


cdef inline Panel rows_to_transpose(
    const Operand* operand, Window window, real* staging
) noexcept nogil:
    """Returns the rows that a transpose should use: the operand's, or else `staging`.

    A transpose moves whole batches of samples, and only `staging` has room for the overrun.
    """
    cdef Panel rows = rows_in_place(operand, window, staging)
    if window.samples % BATCH or (window.classes < PIECE_LANES and rows.pitch != window.classes):
        return Panel(staging, window.classes)
    return rows


cdef inline void transpose_piece(
    Panel rows, Panel columns, Py_ssize_t samples, int width, bint to_columns
) noexcept nogil:
    """Transposes `width` classes: a 16-byte piece, or whole narrower, packed rows."""
    cdef real* end = columns.data + round_up(samples, BATCH)
    cdef int _vector
    while columns.data < end:
        for _vector in range(2):
            if width < PIECE_LANES and to_columns:
                short_rows_to_vectors(columns.data, columns.pitch, rows.data, width)
            elif width < PIECE_LANES:
                vectors_to_short_rows(columns.data, columns.pitch, rows.data, width)
            elif to_columns:
                rows_to_vectors(columns.data, columns.pitch, rows.data, rows.pitch)
            else:
                vectors_to_rows(columns.data, columns.pitch, rows.data, rows.pitch)
            columns.data += LANES
            rows.data += LANES * rows.pitch


cdef inline void transpose(
    Panel rows, Panel columns, Window window, bint to_columns
) noexcept nogil:
    """Copies the window from `rows` to `columns`, or back unless `to_columns`."""
    cdef Py_ssize_t column = 0
    # Each call passes a constant width, so that the compiler can specialise the loop.
    if window.classes >= PIECE_LANES:
        while column < window.classes:
            column = min(column, window.classes - PIECE_LANES)
            transpose_piece(
                Panel(rows.data + column, rows.pitch),
                Panel(columns.data + column * columns.pitch, columns.pitch),
                window.samples, PIECE_LANES, to_columns,
            )
            column += PIECE_LANES
    elif window.classes == 3:
        transpose_piece(rows, columns, window.samples, 3, to_columns)
    elif window.classes == 2:
        transpose_piece(rows, columns, window.samples, 2, to_columns)
    elif window.classes == 1:
        transpose_piece(rows, columns, window.samples, 1, to_columns)


cdef inline Operand column_of(const Operand* operand, Py_ssize_t column) noexcept nogil:
    cdef Operand line = operand[0]
    line.data += column * operand.class_stride
    return line


cdef inline Panel columns_in_place(
    const Operand* operand, Window window, Panel otherwise
) noexcept nogil:
    """Returns the window's columns in the operand if they are whole batches, or `otherwise`."""
    cdef Operand line = column_of(operand, window.first_class)
    cdef real* data = in_place(&line, window.first, window.samples, NULL)
    if data == NULL:
        return otherwise
    return Panel(data, operand.class_stride // <Py_ssize_t>sizeof(real))


cdef inline bint has_plain_columns(const Operand* operand) noexcept nogil:
    return is_working_dtype(operand.dtype) and operand.axes[0].stride == sizeof(real)


cdef inline void copy_lines(
    Panel source, Panel target, Py_ssize_t lines, Py_ssize_t length
) noexcept nogil:
    cdef Py_ssize_t _line, at
    cdef int i
    for _line in range(lines):
        at = 0
        while at + BATCH <= length:
            prefetch_batch(<char*>(source.data + COLUMNS_AHEAD * source.pitch + at))
            for i in range(IN_FLIGHT):
                store(target.data + at + i * LANES, load(source.data + at + i * LANES))
            at += BATCH
        while at < length and length >= LANES:
            at = min(at, length - LANES)
            store(target.data + at, load(source.data + at))
            at += LANES
        while at < length:
            target.data[at] = source.data[at]
            at += 1
        source.data += source.pitch
        target.data += target.pitch


cdef inline void copy_plain_columns(
    const Operand* operand, Window window, Panel columns, bint to_columns
) noexcept nogil:
    cdef Py_ssize_t done = 0
    cdef Block rows
    cdef Panel stored
    while done < window.samples:
        rows = rows_at(operand, window, done)
        stored = Panel(<real*>rows.data, rows.stride // <Py_ssize_t>sizeof(real))
        copy_lines(
            stored if to_columns else columns, columns if to_columns else stored,
            rows.length, rows.rows
        )
        columns.data += rows.rows
        done += rows.rows


cdef inline void read_columns(
    const Operand* operand, Window window, Domain domain, Panel columns, real* staging
) noexcept nogil:
    """Copies the window into `columns` from any dtype and layout, padded to whole batches."""
    cdef Py_ssize_t column, size = window.samples * window.classes
    cdef Operand line
    cdef Panel source
    if lies_in_columns(operand) and has_plain_columns(operand):
        for column in range(window.classes if window.samples % BATCH else 0):
            fill(line_of(columns, column) + window.samples // BATCH * BATCH, BATCH, 0)
        copy_plain_columns(operand, window, columns, True)
    elif lies_in_columns(operand):
        for column in range(window.classes):
            line = column_of(operand, window.first_class + column)
            read_positions(&line, window.first, window.samples, domain, line_of(columns, column))
    else:
        source = rows_to_transpose(operand, window, staging)
        if source.data == staging:
            read_rows(operand, window, domain, staging)
            fill(staging + size, round_up(window.samples, BATCH) * window.classes - size, 0)
        transpose(source, columns, window, True)


cdef inline void write_columns(
    const Operand* operand, Window window, Panel columns, real* staging, bint nontemporal
) noexcept nogil:
    cdef Py_ssize_t column
    cdef Operand line
    cdef Panel rows
    if lies_in_columns(operand) and has_plain_columns(operand):
        copy_plain_columns(operand, window, columns, False)
    elif lies_in_columns(operand):
        for column in range(window.classes):
            line = column_of(operand, window.first_class + column)
            write_positions(&line, window.first, window.samples, line_of(columns, column))
    else:
        rows = Panel(staging, window.classes)
        if not nontemporal:
            rows = rows_to_transpose(operand, window, staging)
        transpose(rows, columns, window, False)
        if rows.data == staging:
            write_rows(operand, window, staging, nontemporal)


cdef inline Lookahead lookahead_for(
    const Operand* operand, Window window, bint across, Py_ssize_t samples, Py_ssize_t classes
) noexcept nogil:
    """Returns what to prefetch while sweeping the window: that many samples and classes later."""
    cdef Py_ssize_t sample_stride = operand.axes[0].stride, class_stride = operand.class_stride
    cdef const char* data = address_of(operand, window.first)
    data += samples * sample_stride + (window.first_class + classes) * class_stride
    if across and not lies_in_columns(operand):
        class_stride *= SIDE_BY_SIDE * LANES  # these rows are one run of memory, fetched in order
    return Lookahead(data, sample_stride, class_stride)
