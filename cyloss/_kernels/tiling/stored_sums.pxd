# Writes a tile's sums out, and joins those that earlier calls wrote. `Problem` says who needs that.
from libc.math cimport INFINITY, fabs
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from cyloss._kernels.io.conversion cimport fill
from cyloss._kernels.loops.class_formulas cimport MAX_SUMS
from cyloss._kernels.loops.sample_state cimport (
    ADD_TERMS, FIRST_PARTIAL, FIRST_STAT, FIRST_SUM, OWN_TOP, PICKED, REBASE, TOP, state_row,
)
from cyloss._kernels.tiling.class_chunks cimport merge_chunk
from cyloss._kernels.tiling.tile_panels cimport Tile
from cyloss._kernels.vector cimport REAL_MAX, REAL_MIN, real
from cyloss._core.problem cimport Operand, address_of, sums_width


cdef enum:  # the fields of a sample's stored sums
    TOP_FIELD
    PICKED_FIELD  # 0 if the label lies in another block
    FIRST_SUM_FIELD
    FIRST_STAT_FIELD = FIRST_SUM_FIELD + MAX_SUMS


cdef inline const double* fields_of(
    const Tile* tile, Py_ssize_t sample, Py_ssize_t part
) noexcept nogil:
    cdef const Operand* sums = &tile.job.problem.sums
    return <const double*>(address_of(sums, tile.window.first + sample) + part * sums.class_stride)


cdef inline void write_field(const Tile* tile, int field, int row) noexcept nogil:
    cdef const Operand* sums = &tile.job.problem.sums_out
    cdef Py_ssize_t i
    for i in range(tile.window.samples):
        (<double*>address_of(sums, tile.window.first + i))[field] = state_row(&tile.sweep, row)[i]


cdef inline real narrowed(double value) noexcept nogil:
    """Restores a `real` that was stored as a double. A cast would flush a subnormal float."""
    cdef uint32_t bits
    cdef real result
    if sizeof(real) == 8 or not 0 < fabs(value) < REAL_MIN:
        return <real>value
    bits = <uint32_t>(fabs(value) * 2.0 ** 149) | <uint32_t>(value < 0) << 31
    memcpy(&result, &bits, sizeof(bits))
    return result


cdef inline void read_field(const Tile* tile, Py_ssize_t part, int field, int row) noexcept nogil:
    """Reads a field of one part into a row of the state."""
    cdef Py_ssize_t i
    for i in range(tile.window.samples):
        state_row(&tile.sweep, row)[i] = narrowed(fields_of(tile, i, part)[field])


cdef inline void join_tops(const Tile* tile) noexcept nogil:
    """Sets each sample's top, and its prediction at the label, from the parts if it has any."""
    cdef double top, picked
    cdef Py_ssize_t i, part
    for i in range(tile.window.samples):
        top, picked = -INFINITY, 0
        for part in range(tile.job.problem.settings.parts):
            top = max(top, fields_of(tile, i, part)[<int>TOP_FIELD])
            picked = fields_of(tile, i, part)[<int>PICKED_FIELD] or picked
        state_row(&tile.sweep, TOP)[i] = narrowed(top)
        state_row(&tile.sweep, PICKED)[i] = narrowed(picked)


cdef inline void join_sums(Tile* tile) noexcept nogil:
    """Makes each part's sums relative to the state's tops, and adds them up in order."""
    cdef Py_ssize_t part
    cdef int i
    tile.sweep.partial = state_row(&tile.sweep, FIRST_PARTIAL)
    fill(state_row(&tile.sweep, FIRST_SUM), 2 * MAX_SUMS * tile.sweep.state_pitch, 0)
    for part in range(tile.job.problem.settings.parts):
        for i in range(tile.sums):
            read_field(tile, part, FIRST_SUM_FIELD + i, FIRST_PARTIAL + i)
        if tile.sweep.rebase != NULL:
            read_field(tile, part, TOP_FIELD, OWN_TOP)
            tile.run_phase(&tile.sweep, REBASE)
        merge_chunk(tile, ADD_TERMS, tile.sweep.partial)
    for i in range(sums_width(&tile.job.problem.settings) - FIRST_STAT_FIELD):
        read_field(tile, 0, FIRST_STAT_FIELD + i, FIRST_STAT + i)


cdef inline void write_tops(const Tile* tile) noexcept nogil:
    """Writes the tops. In a block, it then makes them finite.

    A sample's unmasked classes may all lie elsewhere, so a masked block must add 0 and not NaN.
    """
    cdef real* tops = state_row(&tile.sweep, TOP)
    cdef Py_ssize_t i
    write_field(tile, TOP_FIELD, TOP)
    for i in range(tile.window.samples if tile.job.problem.settings.only_sums else 0):
        tops[i] = max(tops[i], -REAL_MAX)


cdef inline void write_sums(const Tile* tile) noexcept nogil:
    """Writes every field but the top."""
    cdef int i
    write_field(tile, PICKED_FIELD, PICKED)
    for i in range(MAX_SUMS):
        if i >= tile.sums:
            fill(state_row(&tile.sweep, FIRST_SUM + i), tile.window.samples, 0)
        write_field(tile, FIRST_SUM_FIELD + i, FIRST_SUM + i)
    for i in range(sums_width(&tile.job.problem.settings) - FIRST_STAT_FIELD):
        write_field(tile, FIRST_STAT_FIELD + i, FIRST_STAT + i)
