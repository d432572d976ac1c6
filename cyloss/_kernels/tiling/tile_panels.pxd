# Sets up the panels through which a sweep reads and writes a tile, and copies buffered results out.
from cyloss._kernels.io.conversion cimport ANY_NUMBER, NONNEGATIVE, Domain
from cyloss._kernels.io.panels cimport (
    Panel, Window, columns_in_place, lookahead_for, read_columns, read_rows, rows_in_place,
    transpose, write_columns, write_rows,
)
from cyloss._kernels.job cimport Job
from cyloss._kernels.loops.backlog cimport start_backlog
from cyloss._kernels.loops.sample_state cimport (
    LABEL_GRADIENT, LABEL_HESSIAN, RunPhase, Sweep, state_row,
)
from cyloss._kernels.tiling.tile_sizes cimport LONG_ROW_BYTES, Tiling, rescales_classes
from cyloss._kernels.vector cimport real
from cyloss._core.lowering cimport has_checked_targets
from cyloss._core.problem cimport Operand, Problem, address_of
from cyloss._core.scales cimport rescaled_class_weight


ctypedef struct Tile:
    const Job* job
    const Tiling* tiling
    Window window  # with all the classes
    RunPhase run_phase  # the main kernel, or its prepass while that runs
    int sums  # how many sums `run_phase` has
    bint seeks_target_top  # FIND_TOP scans t instead of x
    real* backlog_buffer  # holds the tile's result, if the tiling uses a backlog
    Sweep sweep  # if resident, with the panels of all the classes


cdef inline Panel output_panel(
    const Tiling* tiling, const Operand* operand, Window window, real* buffer
) noexcept nogil:
    """Returns the output's memory as a panel if its layout allows, and otherwise `buffer`."""
    if tiling.across:
        return columns_in_place(operand, window, Panel(buffer, tiling.column_pitch))
    return rows_in_place(operand, window, buffer)


cdef inline Panel view_rows(
    const Operand* operand, Window window, Domain domain, real* buffer
) noexcept nogil:
    """Returns the window's rows where they lie if possible, and otherwise copied to `buffer`."""
    cdef Panel panel = rows_in_place(operand, window, buffer)
    if panel.data == buffer:
        read_rows(operand, window, domain, buffer)
    return panel


cdef inline const real* view_class_weights(
    const Problem* problem, Window window, real* buffer
) noexcept nogil:
    cdef Py_ssize_t i
    window.first_class += problem.settings.first_label
    if rescales_classes(problem):
        for i in range(window.classes):
            buffer[i] = <real>rescaled_class_weight(problem, window.first_class + i)
        return buffer
    window.first, window.samples = 0, 1
    return view_rows(&problem.class_weight, window, ANY_NUMBER, buffer).data


cdef inline Panel input_panel(
    const Tiling* tiling, const Operand* operand, Window window, Domain domain, real* workspace,
    Py_ssize_t buffer,
) noexcept nogil:
    cdef Panel panel = Panel(workspace + buffer, tiling.column_pitch)
    if not tiling.across:
        return view_rows(operand, window, domain, panel.data)
    # Even contiguous columns are copied, since columns a power of two apart evict each other.
    read_columns(operand, window, domain, panel, workspace + tiling.staging)
    return panel


cdef inline void open_panels(
    const Tile* tile, Window window, bint only_x, real* workspace, Sweep* sweep
) noexcept nogil:
    """Points the sweep at the window's inputs and outputs, and at the memory to prefetch."""
    cdef const Problem* problem = tile.job.problem
    cdef const Tiling* tiling = tile.tiling
    cdef bint early, across = tiling.across
    cdef bint has_targets = has_checked_targets(&problem.settings)
    cdef Py_ssize_t samples = window.samples, classes = 0  # how far ahead the next sweep is
    if not tiling.resident or (not across and window.classes * sizeof(real) > LONG_ROW_BYTES):
        samples, classes = 0, tiling.chunk
    sweep.classes, sweep.first_class, sweep.w = window.classes, window.first_class, NULL
    sweep.x = sweep.t = sweep.out = sweep.hessian = sweep.nontemporal_out = Panel(NULL, 0)
    if tiling.traits.sums:
        sweep.x = input_panel(tiling, &problem.prediction, window, ANY_NUMBER, workspace, tiling.x)
        sweep.ahead[0] = lookahead_for(&problem.prediction, window, across, samples, classes)
        sweep.ahead[2] = sweep.ahead[1] = sweep.ahead[0]
    if only_x:
        return
    if tiling.uses_backlog and not across:
        sweep.out = Panel(tile.backlog_buffer, window.classes)
    elif tile.job.nontemporal:
        sweep.out = Panel(workspace + tiling.x, tiling.column_pitch if across else window.classes)
        if across:
            sweep.nontemporal_out = columns_in_place(&problem.result, window, sweep.nontemporal_out)
    elif problem.result.data != NULL:
        sweep.out = output_panel(tiling, &problem.result, window, workspace + tiling.x)
        # Unless `terms` writes to it, or does not run, the result is not needed until later.
        early = (tiling.traits.keeps or problem.settings.parts) and not across
        sweep.ahead[1] = lookahead_for(
            &problem.result, window, across, early * samples, early * classes
        )
    if sweep.with_hessian:
        sweep.hessian = output_panel(tiling, &problem.hessian, window, workspace + tiling.hessian)
    if tiling.traits.dense and not problem.settings.has_labels:
        sweep.t = input_panel(
            tiling, &problem.target, window, NONNEGATIVE if has_targets else ANY_NUMBER, workspace,
            tiling.t,
        )
        sweep.ahead[2] = lookahead_for(&problem.target, window, across, samples, classes)
    if tiling.traits.dense and problem.class_weight.data != NULL:
        sweep.w = view_class_weights(problem, window, workspace + tiling.w)


cdef inline void copy_labelled(
    const Tile* tile, Window window, Panel rows, int state, bint to_rows
) noexcept nogil:
    """Copies between a row of the state and the window's entries at the labels."""
    cdef real* in_state = state_row(&tile.sweep, state)
    cdef Py_ssize_t i
    cdef size_t column
    for i in range(window.samples):
        column = tile.sweep.labels[i] - window.first_class
        if column >= <size_t>window.classes:
            continue
        if to_rows:
            rows.data[i * rows.pitch + column] = in_state[i]
        else:
            in_state[i] = rows.data[i * rows.pitch + column]


cdef inline void close_panel(
    const Tile* tile, Window window, const Operand* operand, Panel panel, int label_row,
    real* buffer, real* staging,
) noexcept nogil:
    """Copies a buffered panel to its output. Rows first get the results at their labels."""
    cdef bint nontemporal = tile.job.nontemporal and operand == &tile.job.problem.result
    if tile.tiling.across:
        if panel.data == buffer:
            write_columns(operand, window, panel, staging, nontemporal)
        return
    if tile.sweep.labels != NULL:
        copy_labelled(tile, window, panel, label_row, True)
    if panel.data == buffer:
        write_rows(operand, window, panel.data, nontemporal)


cdef inline void queue_result(const Tile* tile, Window window, Panel out) noexcept nogil:
    """Completes the tile's result as rows in the backlog buffer, and makes it the backlog."""
    if tile.tiling.across:
        transpose(Panel(tile.backlog_buffer, window.classes), out, window, False)
    elif tile.sweep.labels != NULL:
        copy_labelled(tile, window, out, LABEL_GRADIENT, True)
    start_backlog(
        tile.sweep.backlog, <real*>address_of(&tile.job.problem.result, window.first),
        tile.backlog_buffer, window.samples * window.classes,
    )


cdef inline void close_panels(
    const Tile* tile, Window window, const Sweep* sweep, real* workspace
) noexcept nogil:
    """Delivers the window's result and Hessian after EMIT."""
    cdef const Problem* problem = tile.job.problem
    cdef real* staging = workspace + tile.tiling.staging
    if tile.tiling.uses_backlog:
        queue_result(tile, window, sweep.out)
    elif sweep.nontemporal_out.data == NULL:
        close_panel(
            tile, window, &problem.result, sweep.out, LABEL_GRADIENT, workspace + tile.tiling.x,
            staging,
        )
    if sweep.with_hessian:
        close_panel(
            tile, window, &problem.hessian, sweep.hessian, LABEL_HESSIAN,
            workspace + tile.tiling.hessian, staging,
        )
