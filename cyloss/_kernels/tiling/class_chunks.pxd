# Takes a tile through one phase, a chunk of classes at a time, on one thread or on several.
from libc.math cimport INFINITY

from cyloss._kernels.io.conversion cimport fill
from cyloss._kernels.io.panels cimport Panel, Window, line_of
from cyloss._kernels.job cimport Job, note_zeros
from cyloss._kernels.loops.across cimport find_tops_across
from cyloss._kernels.loops.along cimport find_tops_along
from cyloss._kernels.loops.class_formulas cimport MAX_SUMS
from cyloss._kernels.loops.sample_state cimport (
    ADD_TERMS, EMIT, EMIT_AFRESH, FIND_TOP, FIRST_CARRY, FIRST_PARTIAL, FIRST_SUM, TOP, Phase,
    Sweep, state_row,
)
from cyloss._kernels.tiling.tile_panels cimport Tile, close_panels, open_panels
from cyloss._kernels.tiling.tile_sizes cimport Tiling
from cyloss._kernels.vector cimport (
    LANES, REAL_MAX, at_most, divide_up, load, magnitude, maximum, nontemporal_fence, only, real,
    splat, store, vec,
)
from cyloss._core.operations cimport TERM_WEIGHTS


cdef enum:
    TASKS_FOR_A_THREAD = 16

# The chunks of one tile that threads work on in one parallel step.
ctypedef struct Wave:
    const Tile* tile
    Phase phase
    Py_ssize_t first_chunk, chunks
    Py_ssize_t group  # chunks in a task


cdef inline void skip_classes(Panel* panel, Py_ssize_t classes, bint across) noexcept nogil:
    if panel.data != NULL:
        panel.data += classes * (panel.pitch if across else 1)


cdef inline void find_tops(const Tile* tile, const Sweep* sweep) noexcept nogil:
    cdef Sweep of_target
    if tile.seeks_target_top:
        of_target = sweep[0]
        of_target.x, sweep = sweep.t, &of_target
    if tile.tiling.traits.features & TERM_WEIGHTS:
        tile.run_phase(sweep, FIND_TOP)
    elif sweep.across:
        find_tops_across(
            sweep,
            tile.tiling.resident and sweep.labels != NULL and not tile.job.problem.settings.parts,
        )
    else:
        find_tops_along(sweep)


cdef inline void run_sweep(const Tile* tile, const Sweep* sweep, Phase phase) noexcept nogil:
    cdef Py_ssize_t line, length = sweep.samples if sweep.across else sweep.classes
    if phase == FIND_TOP:
        find_tops(tile, sweep)
    else:
        if phase == EMIT and sweep.with_hessian:
            tile.job.kernel.emit_hessians(sweep)
        tile.run_phase(sweep, phase)
    if (phase == EMIT or phase == EMIT_AFRESH) and tile.job.problem.found_zero != NULL:
        for line in range(sweep.classes if sweep.across else sweep.samples):
            note_zeros(tile.job.problem, line_of(sweep.out, line), length)


cdef inline void sweep_chunk(
    const Tile* tile, Phase phase, Py_ssize_t chunk, real* workspace, real* partial
) noexcept nogil:
    """Runs a phase on one chunk, and leaves the chunk's tops or sums in `partial`."""
    cdef const Tiling* tiling = tile.tiling
    cdef Window window = tile.window
    cdef Sweep sweep = tile.sweep
    cdef bint top_needs_target = tile.seeks_target_top or tiling.traits.features & TERM_WEIGHTS
    cdef int i
    window.first_class = chunk * tiling.chunk
    window.classes -= window.first_class
    if chunk + 1 < tiling.chunks:
        window.classes = tiling.chunk
    sweep.partial = partial
    if tiling.resident:
        sweep.first_class, sweep.classes = window.first_class, window.classes
        skip_classes(&sweep.x, window.first_class, sweep.across)
        skip_classes(&sweep.t, window.first_class, sweep.across)
        skip_classes(&sweep.out, window.first_class, sweep.across)
        if sweep.w != NULL:
            sweep.w += window.first_class
        for i in range(3):
            sweep.ahead[i].data += window.first_class * sweep.ahead[i].class_stride
        run_sweep(tile, &sweep, phase)
        return
    open_panels(tile, window, phase == FIND_TOP and not top_needs_target, workspace, &sweep)
    if phase == EMIT and tiling.traits.keeps and (
        sweep.across or sweep.out.data == workspace + tiling.x or tile.job.problem.settings.parts
    ):
        # What `terms` keeps was never computed, or its buffer has held other chunks since.
        if sweep.across or sweep.with_hessian:
            sweep.partial = workspace + FIRST_PARTIAL * tiling.state_pitch
            run_sweep(tile, &sweep, ADD_TERMS)
        else:
            phase = EMIT_AFRESH
    elif phase == EMIT and tiling.traits.needs_top and not (tiling.traits.keeps or sweep.across):
        phase = EMIT_AFRESH
    run_sweep(tile, &sweep, phase)
    if phase == EMIT or phase == EMIT_AFRESH:
        close_panels(tile, window, &sweep, workspace)


cdef inline void merge_chunk(const Tile* tile, Phase phase, const real* partial) noexcept nogil:
    """Merges one chunk's tops or sums into the tile's state."""
    cdef Py_ssize_t group, at, pitch = tile.sweep.state_pitch
    cdef real* tops = state_row(&tile.sweep, TOP)
    cdef real* sums = state_row(&tile.sweep, FIRST_SUM)
    cdef real* carries = state_row(&tile.sweep, FIRST_CARRY)
    cdef vec before, added, total, taken
    cdef int _sum
    for group in range(divide_up(tile.window.samples, LANES)):
        at = group * LANES
        if phase == FIND_TOP:
            store(tops + at, maximum(load(partial + at), load(tops + at)))
        elif phase == ADD_TERMS:
            # Kahan's summation. An infinite sum has nothing to carry.
            for _sum in range(tile.sums):
                before, added = load(sums + at), load(partial + at) + load(carries + at)
                total = before + added
                taken = total - before
                store(sums + at, total)
                store(carries + at, only(at_most(magnitude(total), splat(REAL_MAX)), added - taken))
                at += pitch


cdef inline real* wave_partial(const Tile* tile, Py_ssize_t index) noexcept nogil:
    return <real*>tile.job.task_results + index * MAX_SUMS * tile.sweep.state_pitch


cdef inline void chunk_task(void* context, Py_ssize_t index, int thread) noexcept nogil:
    cdef const Wave* wave = <const Wave*>context
    cdef const Job* job = wave.tile.job
    cdef Py_ssize_t chunk
    for chunk in range(index * wave.group, min((index + 1) * wave.group, wave.chunks)):
        sweep_chunk(
            wave.tile, wave.phase, wave.first_chunk + chunk,
            <real*>(job.workspaces + thread * job.workspace_bytes), wave_partial(wave.tile, chunk),
        )
    if job.nontemporal and wave.phase == EMIT:
        nontemporal_fence()


cdef inline void sweep_chunks(const Tile* tile, Phase phase) noexcept nogil:
    """Runs a phase on each chunk, and merges the chunks in order whichever threads ran them."""
    cdef const Tiling* tiling = tile.tiling
    cdef real* partial = state_row(&tile.sweep, FIRST_PARTIAL)
    cdef Wave wave = Wave(tile, phase, 0, 0, 0)
    cdef Py_ssize_t chunk
    if phase == FIND_TOP:
        fill(state_row(&tile.sweep, TOP), tile.window.samples, -INFINITY)
    elif phase == ADD_TERMS:
        fill(state_row(&tile.sweep, FIRST_SUM), 2 * MAX_SUMS * tiling.state_pitch, 0)
    if not tiling.splits_classes:
        for chunk in range(tiling.chunks):
            sweep_chunk(tile, phase, chunk, tile.sweep.state, partial)
            merge_chunk(tile, phase, partial)
        return
    while wave.first_chunk < tiling.chunks:
        wave.chunks = min(tiling.wave, tiling.chunks - wave.first_chunk)
        wave.group = divide_up(wave.chunks, TASKS_FOR_A_THREAD * tile.job.threads)
        tile.job.resources.spread(
            chunk_task, &wave, divide_up(wave.chunks, wave.group), tile.job.threads
        )
        for chunk in range(wave.chunks):
            merge_chunk(tile, phase, wave_partial(tile, chunk))
        wave.first_chunk += wave.chunks


cdef inline void sweep_tile(Tile* tile, Phase phase) noexcept nogil:
    """Runs a phase on all the classes of a tile."""
    # A resident tile needs chunks only for its sums, whose rounding depends on their order.
    if tile.tiling.resident and (tile.tiling.chunks == 1 or phase != ADD_TERMS):
        tile.sweep.partial = state_row(&tile.sweep, TOP if phase == FIND_TOP else FIRST_SUM)
        run_sweep(tile, &tile.sweep, phase)
    else:
        sweep_chunks(tile, phase)
