# Takes a task's samples through a class-axis kernel: a tile at a time, phase by phase.
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from cyloss._kernels.io.conversion cimport fill, write_positions
from cyloss._kernels.io.labels cimport gather_labelled, read_labels
from cyloss._kernels.io.panels cimport Lookahead, Window, lookahead_for
from cyloss._kernels.io.weights cimport gradient_scales, is_unweighted, weigh_samples, write_values
from cyloss._kernels.job cimport Job
from cyloss._kernels.loops.along cimport BLOCK_VECTORS
from cyloss._kernels.loops.backlog cimport Backlog, flush_backlog
from cyloss._kernels.loops.class_formulas cimport RANK, SECOND, TARGET_TOP
from cyloss._kernels.loops.phases cimport traits_of
from cyloss._kernels.loops.sample_state cimport (
    ADD_TERMS, EMIT, FIND_TOP, FINISH, FIRST_FACTOR, FIRST_STAT, LABEL, LABEL_WEIGHT, PICKED, SCALE,
    SECOND_SCALE, TOP, VALUE, WEIGHT, Sweep, state_row,
)
from cyloss._kernels.tiling.class_chunks cimport sweep_tile
from cyloss._kernels.tiling.stored_sums cimport join_sums, join_tops, write_sums, write_tops
from cyloss._kernels.tiling.tasks cimport PartialSum, accumulate
from cyloss._kernels.tiling.tile_panels cimport Tile, close_panels, copy_labelled, open_panels
from cyloss._kernels.tiling.tile_sizes cimport Tiling
from cyloss._kernels.vector cimport (
    LANES, divide_up, load, real, wide_add, wide_clear, wide_sum, wide_total,
)
from cyloss._core.lowering cimport only_picks, takes_top
from cyloss._core.operations cimport SECOND_UPSTREAM
from cyloss._core.problem cimport Problem, Settings, address_of, takes_sums


# A task's latest values, which join its PartialSum every BLOCK_VECTORS vectors. The count carries
# over from tile to tile, because the order of the sum must not depend on the size of the tiles.
ctypedef struct ValueSum:
    wide_sum recent
    size_t vectors


cdef inline void add_values(
    const real* values, Py_ssize_t count, ValueSum* given, PartialSum* partial_sum
) noexcept nogil:
    cdef ValueSum value_sum = given[0]  # a copy stays in registers
    cdef Py_ssize_t i
    for i in range(divide_up(count, LANES)):
        wide_add(&value_sum.recent, load(values + i * LANES))
        value_sum.vectors += 1
        if value_sum.vectors % BLOCK_VECTORS == 0:
            accumulate(partial_sum, wide_total(&value_sum.recent))
            wide_clear(&value_sum.recent)
    given[0] = value_sum


cdef inline void pick_labelled(const Tile* tile) noexcept nogil:
    """Copies each sample's prediction at its label into the state's PICKED row."""
    cdef Window window = tile.window
    if not tile.tiling.resident:
        gather_labelled(
            &tile.job.problem.prediction, window.first, window.samples, tile.sweep.labels,
            window.classes, state_row(&tile.sweep, PICKED),
        )
    elif not tile.tiling.across:  # an across sweep has picked them during FIND_TOP
        copy_labelled(tile, window, tile.sweep.x, PICKED, False)


cdef inline bint start_samples(const Tile* tile, int64_t* labels, bint* plain) noexcept nogil:
    """Reads a tile's labels, weights and gradient scales. Returns True on bad input.

    `plain` records that the state holds the weights and scales of samples that all count alike. The
    next such tile then reuses them.
    """
    cdef const Problem* problem = tile.job.problem
    cdef const Sweep* sweep = &tile.sweep
    cdef Py_ssize_t i, first = tile.window.first, count = tile.window.samples
    cdef real* lanes = state_row(sweep, LABEL)
    cdef real* weights = state_row(sweep, WEIGHT)
    cdef bint bad = False
    cdef bint ignored_or_bad = (
        tile.sweep.labels != NULL and read_labels(problem, first, count, labels)
    )
    if ignored_or_bad or not plain[0] or count < tile.tiling.samples:
        bad = weigh_samples(
            tile.job, first, count, labels, ignored_or_bad, weights, state_row(sweep, LABEL_WEIGHT)
        )
        gradient_scales(
            &problem.grad_output, tile.job.gradient_scale, first, count, weights,
            state_row(sweep, SCALE),
        )
        plain[0] = (
            not ignored_or_bad and is_unweighted(problem) and problem.grad_output.data == NULL
        )
    if tile.sweep.labels != NULL and problem.settings.all_classes:
        for i in range(count):  # a label in another block becomes one just outside this block
            labels[i] = max(-1, min(labels[i] - problem.settings.first_label, problem.classes))
    if tile.sweep.labels != NULL and sweep.across:
        for i in range(count):
            lanes[i] = <int32_t>labels[i]
    if problem.settings.features & SECOND_UPSTREAM:
        gradient_scales(
            &problem.second_grad_output, tile.job.constants.second_grad_output, first, count,
            weights, state_row(sweep, SECOND_SCALE),
        )
    return bad


cdef inline void run_prepass(Tile* tile) noexcept nogil:
    """Finds the tops of t and of x, and then runs the prepass, which leaves the stats."""
    cdef const Sweep* sweep = &tile.sweep
    tile.seeks_target_top = True
    sweep_tile(tile, FIND_TOP)
    tile.seeks_target_top = False
    memcpy(
        state_row(sweep, FIRST_STAT + TARGET_TOP), state_row(sweep, TOP),
        sweep.state_pitch * sizeof(real),
    )
    sweep_tile(tile, FIND_TOP)
    tile.run_phase, tile.sums = tile.job.kernel.prepass, traits_of(tile.job.kernel.prepass).sums
    sweep_tile(tile, ADD_TERMS)
    tile.run_phase(sweep, FINISH)
    tile.run_phase, tile.sums = tile.job.kernel.run_phase, tile.tiling.traits.sums


cdef inline void find_sums(Tile* tile) noexcept nogil:
    """Leaves each sample's top, its prediction at the label and its sums in the state."""
    cdef const Settings* settings = &tile.job.problem.settings
    cdef bint stores = tile.job.problem.sums_out.data != NULL
    cdef bint adds_terms = not (takes_sums(settings) or only_picks(settings))
    if settings.parts or stores:
        join_tops(tile)
    if adds_terms and tile.job.kernel.prepass != NULL:
        run_prepass(tile)
    elif adds_terms and tile.tiling.traits.needs_top and not takes_top(settings):
        sweep_tile(tile, FIND_TOP)
    if tile.sweep.labels != NULL and not settings.parts:
        pick_labelled(tile)
    if stores:
        write_tops(tile)
    if not adds_terms:
        join_sums(tile)
    elif tile.tiling.traits.sums:
        sweep_tile(tile, ADD_TERMS)
    if stores:
        write_sums(tile)


cdef inline void write_scores(const Tile* tile) noexcept nogil:
    """Writes the `second` and `rank` outputs, if the problem has them."""
    cdef const Problem* problem = tile.job.problem
    cdef const real* ranks = state_row(&tile.sweep, FIRST_FACTOR + RANK)
    cdef Py_ssize_t i, first = tile.window.first, count = tile.window.samples
    if problem.second.data != NULL:
        write_positions(
            &problem.second, first, count, state_row(&tile.sweep, FIRST_FACTOR + SECOND)
        )
    for i in range(count if problem.rank.data != NULL else 0):
        (<int64_t*>address_of(&problem.rank, first + i))[0] = <int64_t>ranks[i]


cdef inline void sample_loop(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* memory, PartialSum* partial_sum
) noexcept nogil:
    """Runs a class-axis operation on the samples in [first, last)."""
    cdef const Problem* problem = job.problem
    cdef const Tiling* tiling = <const Tiling*>job.tiling
    cdef real* workspace = <real*>memory
    cdef int64_t* labels = <int64_t*>(workspace + tiling.labels)
    cdef Sweep* sweep
    cdef Py_ssize_t count
    cdef bint plain = False
    cdef Backlog backlog = Backlog(NULL, NULL, 0)
    cdef int turn = 0
    cdef ValueSum value_sum
    cdef Tile tile
    tile.job, tile.tiling = job, tiling
    tile.run_phase, tile.sums = job.kernel.run_phase, tiling.traits.sums
    tile.seeks_target_top = False
    tile.sweep.labels = labels if problem.settings.has_labels else NULL
    sweep = &tile.sweep
    sweep.constants, sweep.across, sweep.rebase = &job.constants, tiling.across, job.kernel.rebase
    sweep.backlog = &backlog if tiling.uses_backlog else NULL
    sweep.with_hessian = problem.hessian.data != NULL
    sweep.state, sweep.state_pitch = workspace, tiling.state_pitch
    fill(state_row(sweep, LABEL), tiling.samples, -1)
    sweep.labels_ahead = Lookahead(memory, 0, 0)
    value_sum.vectors = 0
    wide_clear(&value_sum.recent)
    while first < last:
        count = sweep.samples = min(tiling.samples, last - first)
        tile.window = Window(first, count, 0, problem.classes)
        turn ^= 1
        tile.backlog_buffer = workspace + tiling.backlog_buffers[turn]
        partial_sum.bad |= start_samples(&tile, labels, &plain)
        if tile.sweep.labels != NULL:
            sweep.labels_ahead = lookahead_for(&problem.target, tile.window, False, 2 * count, 0)
        if tiling.resident:
            open_panels(&tile, tile.window, False, workspace, sweep)
        find_sums(&tile)
        if problem.settings.only_sums:
            first += count
            continue
        partial_sum.bad |= job.kernel.run_phase(sweep, FINISH)
        if problem.values.data != NULL:
            write_values(job, first, count, state_row(sweep, VALUE))
        else:
            add_values(state_row(sweep, VALUE), count, &value_sum, partial_sum)
        write_scores(&tile)
        if problem.result.data != NULL:
            flush_backlog(&backlog)
            sweep_tile(&tile, EMIT)
            if tiling.resident:
                close_panels(&tile, tile.window, sweep, workspace)
        first += count
    flush_backlog(&backlog)
    accumulate(partial_sum, wide_total(&value_sum.recent))
