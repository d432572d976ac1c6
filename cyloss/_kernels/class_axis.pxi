# The loop over the samples of a class-axis operation: a tile at a time, phase by phase.

ctypedef struct Tile:
    const Job* job
    const Tiling* tiling
    Window window  # with all the classes
    const int64_t* labels  # or NULL
    Sweep sweep  # if resident, with the panels of all the classes

# Chunks of one tile that threads share.
ctypedef struct Wave:
    const Tile* tile
    Phase phase
    Py_ssize_t first_chunk


cdef inline Panel output_panel(
    const Tiling* tiling, const Operand* operand, Window window, real* buffer
) noexcept nogil:
    if tiling.across:
        return columns_in_place(operand, window, Panel(buffer, tiling.column_pitch))
    return rows_in_place(operand, window, buffer)


cdef inline Panel view_rows(
    const Operand* operand, Window window, Domain domain, real* buffer
) noexcept nogil:
    cdef Panel panel = rows_in_place(operand, window, buffer)
    if panel.data == buffer:
        read_rows(operand, window, domain, buffer)
    return panel


cdef inline Panel input_panel(
    const Tiling* tiling, const Operand* operand, Window window, Domain domain, real* workspace,
    Py_ssize_t buffer,
) noexcept nogil:
    cdef Panel panel = Panel(workspace + buffer, tiling.column_pitch)
    if not tiling.across:
        return view_rows(operand, window, domain, panel.data)
    # Even plain columns are copied: a power of two apart, they would evict each other.
    read_columns(operand, window, domain, panel, workspace + tiling.staging)
    return panel


cdef inline bint is_huge(const Problem* problem) noexcept nogil:
    return problem.count * problem.classes >= STREAMED_BYTES // <Py_ssize_t>sizeof(real)


cdef inline bint streams_result(
    const Tile* tile, Window window, Panel out, const real* buffer
) noexcept nogil:
    """Only memory that is written once and never read, in long lines of whole pieces."""
    cdef const Problem* problem = tile.job.problem
    cdef const Tiling* tiling = tile.tiling
    cdef size_t line_bytes = (window.samples if tiling.across else window.classes) * sizeof(real)
    return (
        is_huge(problem) and line_bytes >= 1024
        and (tiling.across or not tiling.traits.keeps) and not tiling.shared
        and out.data != buffer and problem.result.data != problem.prediction.data
        and (<size_t>out.data | out.pitch * sizeof(real) | line_bytes) % 16 == 0
    )


cdef inline void open_panels(
    const Tile* tile, Window window, bint only_x, real* workspace, Sweep* sweep
) noexcept nogil:
    cdef const Problem* problem = tile.job.problem
    cdef const Tiling* tiling = tile.tiling
    cdef bint early, across = tiling.across
    cdef Py_ssize_t samples = window.samples, classes = 0  # how far ahead the next sweep is
    if not tiling.resident or (not across and window.classes * sizeof(real) > LONG_ROW_BYTES):
        samples, classes = 0, tiling.chunk
    sweep.classes, sweep.first_class, sweep.w = window.classes, window.first_class, NULL
    sweep.x = sweep.t = sweep.out = sweep.hessian = Panel(NULL, 0)
    if tiling.traits.sums:
        sweep.x = input_panel(tiling, &problem.prediction, window, ANY_NUMBER, workspace, tiling.x)
        sweep.ahead[0] = lookahead_for(&problem.prediction, window, across, samples, classes)
        sweep.ahead[2] = sweep.ahead[1] = sweep.ahead[0]
    if only_x:
        return
    if problem.result.data != NULL:
        sweep.out = output_panel(tiling, &problem.result, window, workspace + tiling.x)
        sweep.streams = streams_result(tile, window, sweep.out, workspace + tiling.x)
        # Unless `terms` writes to it, the result is not needed until `emit`.
        early = tiling.traits.keeps and not across
        if not sweep.streams:
            sweep.ahead[1] = lookahead_for(
                &problem.result, window, across, early * samples, early * classes
            )
    if sweep.with_hessian:
        sweep.hessian = output_panel(tiling, &problem.hessian, window, workspace + tiling.hessian)
    if tiling.traits.dense and not problem.options.has_labels:
        sweep.t = input_panel(
            tiling, &problem.target, window,
            NONNEGATIVE if is_loss(problem.operation) else ANY_NUMBER, workspace, tiling.t,
        )
        sweep.ahead[2] = lookahead_for(&problem.target, window, across, samples, classes)
    if tiling.traits.dense and problem.class_weight.data != NULL:
        window.first, window.samples = 0, 1
        sweep.w = view_rows(&problem.class_weight, window, ANY_NUMBER, workspace + tiling.w).data


cdef inline void exchange_labelled(
    const Tile* tile, Window window, Panel rows, int state, bint to_rows
) noexcept nogil:
    """Copies between a row of the state and the labelled entries that lie in the window."""
    cdef real* own = state_row(&tile.sweep, state)
    cdef Py_ssize_t i
    cdef size_t column
    for i in range(window.samples):
        column = tile.labels[i] - window.first_class
        if column >= <size_t>window.classes:
            continue
        if to_rows:
            rows.data[i * rows.pitch + column] = own[i]
        else:
            own[i] = rows.data[i * rows.pitch + column]


cdef void close_panel(
    const Tile* tile, Window window, const Operand* operand, Panel panel, int label_row,
    real* buffer, real* staging,
) noexcept nogil:
    """Puts the panel where it belongs. Rows first get their labels' own results."""
    if tile.tiling.across:
        if panel.data == buffer:
            write_columns(operand, window, panel, staging)
        return
    if tile.labels != NULL:
        exchange_labelled(tile, window, panel, label_row, True)
    if panel.data == buffer:
        write_rows(operand, window, panel.data)


cdef inline void close_panels(
    const Tile* tile, Window window, const Sweep* sweep, real* workspace
) noexcept nogil:
    cdef const Problem* problem = tile.job.problem
    cdef real* staging = workspace + tile.tiling.staging
    close_panel(
        tile, window, &problem.result, sweep.out, LABEL_GRADIENT, workspace + tile.tiling.x, staging
    )
    if sweep.with_hessian:
        close_panel(
            tile, window, &problem.hessian, sweep.hessian, LABEL_HESSIAN,
            workspace + tile.tiling.hessian, staging,
        )


cdef inline void skip(Panel* panel, Py_ssize_t classes, bint across) noexcept nogil:
    if panel.data != NULL:
        panel.data += classes * (panel.pitch if across else 1)


cdef inline void run_sweep(const Tile* tile, const Sweep* sweep, Phase phase) noexcept nogil:
    if phase == FIND_TOP and sweep.across:
        find_tops_across(sweep, tile.tiling.resident and tile.labels != NULL)
    elif phase == FIND_TOP:
        find_tops_along(sweep)
    else:
        if phase == EMIT and sweep.with_hessian and sweep.across:
            emit_hessians_across(sweep)
        elif phase == EMIT and sweep.with_hessian:
            emit_hessians_along(sweep)
        tile.tiling.phases(sweep, phase, NULL)


cdef void sweep_chunk(
    const Tile* tile, Phase phase, Py_ssize_t chunk, real* workspace, real* partial
) noexcept nogil:
    cdef const Tiling* tiling = tile.tiling
    cdef Window window = tile.window
    cdef Sweep sweep = tile.sweep
    cdef int i
    window.first_class = chunk * tiling.chunk
    window.classes -= window.first_class
    if chunk + 1 < tiling.chunks:
        window.classes = tiling.chunk
    sweep.partial = partial
    if tiling.resident:
        sweep.classes = window.classes
        skip(&sweep.x, window.first_class, sweep.across)
        skip(&sweep.t, window.first_class, sweep.across)
        skip(&sweep.out, window.first_class, sweep.across)
        if sweep.w != NULL:
            sweep.w += window.first_class
        for i in range(3):
            sweep.ahead[i].data += window.first_class * sweep.ahead[i].class_stride
        run_sweep(tile, &sweep, phase)
        return
    open_panels(tile, window, phase == FIND_TOP, workspace, &sweep)
    if phase == EMIT and tiling.traits.keeps and (
        sweep.across or sweep.out.data == workspace + tiling.x
    ):
        # The buffer has held other chunks since, so what was kept is computed again.
        sweep.partial = workspace + FIRST_PARTIAL * tiling.state_pitch
        run_sweep(tile, &sweep, ADD_TERMS)
    run_sweep(tile, &sweep, phase)
    if phase == EMIT:
        close_panels(tile, window, &sweep, workspace)


cdef inline void merge_chunk(const Tile* tile, Phase phase, const real* partial) noexcept nogil:
    cdef Py_ssize_t group, at, pitch = tile.sweep.state_pitch
    cdef real* tops = state_row(&tile.sweep, TOP)
    cdef real* sums = state_row(&tile.sweep, FIRST_SUM)
    cdef real* carries = state_row(&tile.sweep, FIRST_CARRY)
    cdef vec before, added, total, taken
    cdef int row
    for group in range(divide_up(tile.window.samples, LANES)):
        at = group * LANES
        if phase == FIND_TOP:
            store(tops + at, maximum(load(partial + at), load(tops + at)))
        elif phase == ADD_TERMS:
            # Kahan's summation. An infinite sum has nothing to carry.
            for row in range(tile.tiling.traits.sums):
                before, added = load(sums + at), load(partial + at) + load(carries + at)
                total = before + added
                taken = total - before
                store(sums + at, total)
                store(carries + at, only(at_most(magnitude(total), splat(REAL_MAX)), added - taken))
                at += pitch


cdef inline real* wave_partial(const Tile* tile, Py_ssize_t index) noexcept nogil:
    return <real*>tile.job.shared + index * MAX_SUMS * tile.sweep.state_pitch


cdef void chunk_task(void* context, Py_ssize_t index, int thread) noexcept nogil:
    cdef const Wave* wave = <const Wave*>context
    cdef const Job* job = wave.tile.job
    sweep_chunk(
        wave.tile, wave.phase, wave.first_chunk + index,
        <real*>(job.workspaces + thread * job.workspace_bytes), wave_partial(wave.tile, index),
    )


cdef void sweep_chunks(const Tile* tile, Phase phase) noexcept nogil:
    cdef const Tiling* tiling = tile.tiling
    cdef real* partial = state_row(&tile.sweep, FIRST_PARTIAL)
    cdef Wave wave = Wave(tile, phase, 0)
    cdef Py_ssize_t chunk, chunks
    if phase == FIND_TOP:
        fill(state_row(&tile.sweep, TOP), tile.window.samples, -INFINITY)
    elif phase == ADD_TERMS:
        fill(state_row(&tile.sweep, FIRST_SUM), 2 * MAX_SUMS * tiling.state_pitch, 0)
    if not tiling.shared:
        for chunk in range(tiling.chunks):
            sweep_chunk(tile, phase, chunk, tile.sweep.state, partial)
            merge_chunk(tile, phase, partial)
        return
    while wave.first_chunk < tiling.chunks:
        chunks = min(<Py_ssize_t>WAVE_CHUNKS, tiling.chunks - wave.first_chunk)
        tile.job.resources.spread(chunk_task, &wave, chunks, tile.job.threads)
        for chunk in range(chunks):
            merge_chunk(tile, phase, wave_partial(tile, chunk))
        wave.first_chunk += chunks


cdef inline void sweep_tile(Tile* tile, Phase phase) noexcept nogil:
    # Only sums depend on their order, so only they need chunks once all classes are at hand.
    if tile.tiling.resident and (tile.tiling.chunks == 1 or phase != ADD_TERMS):
        tile.sweep.partial = state_row(&tile.sweep, TOP if phase == FIND_TOP else FIRST_SUM)
        run_sweep(tile, &tile.sweep, phase)
    else:
        sweep_chunks(tile, phase)


cdef inline void pick_labelled(const Tile* tile) noexcept nogil:
    cdef Window window = tile.window
    if not tile.tiling.resident:
        gather_labelled(
            &tile.job.problem.prediction, window.first, window.samples, tile.labels,
            state_row(&tile.sweep, PICKED),
        )
    elif not tile.tiling.across:  # where FIND_TOP has not done it
        exchange_labelled(tile, window, tile.sweep.x, PICKED, False)


# The sum of a task's values. Its order must not depend on the size of the tiles.
ctypedef struct Tally:
    wide_sum recent
    size_t vectors


cdef inline void add_values(
    const real* values, Py_ssize_t count, Tally* given, Outcome* outcome
) noexcept nogil:
    cdef Tally tally = given[0]  # a copy stays in registers
    cdef Py_ssize_t i
    for i in range(divide_up(count, LANES)):
        wide_add(&tally.recent, load(values + i * LANES))
        tally.vectors += 1
        if tally.vectors % BLOCK_VECTORS == 0:
            accumulate(outcome, wide_total(&tally.recent))
            wide_clear(&tally.recent)
    given[0] = tally


cdef inline bint start_samples(const Tile* tile, int64_t* labels, bint* plain) noexcept nogil:
    """Reads the labels, weights and scales. True on bad input.

    While `plain`, the state still holds those of a whole tile of samples that all count alike.
    """
    cdef const Problem* problem = tile.job.problem
    cdef const Sweep* sweep = &tile.sweep
    cdef Py_ssize_t i, first = tile.window.first, count = tile.window.samples
    cdef real* lanes = state_row(sweep, LABEL)
    cdef bint bad = False, odd = tile.labels != NULL and read_labels(problem, first, count, labels)
    if tile.labels != NULL and sweep.across:
        for i in range(count):
            lanes[i] = <int32_t>labels[i]
    if odd or not plain[0] or count < tile.tiling.samples:
        bad = weigh_samples(
            tile.job, first, count, labels, odd, state_row(sweep, WEIGHT),
            state_row(sweep, LABEL_WEIGHT),
        )
        gradient_scales(tile.job, first, count, state_row(sweep, WEIGHT), state_row(sweep, SCALE))
        plain[0] = not odd and is_unweighted(problem) and problem.grad_output.data == NULL
    return bad


cdef void class_loop(
    const Job* job, Py_ssize_t first, Py_ssize_t last, char* memory, Outcome* outcome
) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef const Tiling* tiling = <const Tiling*>job.tiling
    cdef real* workspace = <real*>memory
    cdef int64_t* labels = <int64_t*>(workspace + tiling.labels)
    cdef Sweep* sweep
    cdef Py_ssize_t count
    cdef bint plain = False
    cdef Tally tally
    cdef Tile tile
    tile.job, tile.tiling = job, tiling
    tile.labels = labels if problem.options.has_labels else NULL
    sweep = &tile.sweep
    sweep.constants, sweep.across = &job.constants, tiling.across
    sweep.with_hessian = problem.hessian.data != NULL
    sweep.state, sweep.state_pitch = workspace, tiling.state_pitch
    fill(state_row(sweep, LABEL), tiling.samples, -1)
    sweep.labels_ahead = Lookahead(memory, 0, 0)
    tally.vectors = 0
    wide_clear(&tally.recent)
    while first < last:
        count = sweep.samples = min(tiling.samples, last - first)
        tile.window = Window(first, count, 0, problem.classes)
        outcome.bad |= start_samples(&tile, labels, &plain)
        if tile.labels != NULL:
            sweep.labels_ahead = lookahead_for(&problem.target, tile.window, False, count, 0)
        if tiling.resident:
            open_panels(&tile, tile.window, False, workspace, sweep)
        if tiling.traits.needs_top:
            sweep_tile(&tile, FIND_TOP)
        if tile.labels != NULL:
            pick_labelled(&tile)
        if tiling.traits.sums:
            sweep_tile(&tile, ADD_TERMS)
        outcome.bad |= tiling.phases(sweep, FINISH, NULL)
        if problem.values.data != NULL:
            write_values(job, first, count, state_row(sweep, VALUE))
        else:
            add_values(state_row(sweep, VALUE), count, &tally, outcome)
        if problem.result.data != NULL:
            sweep_tile(&tile, EMIT)
            if tiling.resident:
                close_panels(&tile, tile.window, sweep, workspace)
        first += count
    accumulate(outcome, wide_total(&tally.recent))
    if is_huge(problem):
        end_streaming()
