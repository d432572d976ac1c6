# Runs the phases along rows, with a vector holding consecutive classes of one sample. If a row is
# not a whole number of vectors, its last vector overlaps the one before.
from libc.math cimport INFINITY, isnan
from libc.string cimport memset

from cyloss._kernels.io.panels cimport line_of
from cyloss._kernels.loops.backlog cimport Backlog, send_vectors
from cyloss._kernels.loops.class_formulas cimport (
    CURVATURES, FACTORS, MAX_SUMS, SHIFT, STATS, Emit, Entry, Finish, Hessian, Sample, Terms,
    Traits, entry_of,
)
from cyloss._kernels.loops.sample_state cimport (
    FIRST_CURVATURE, FIRST_FACTOR, OVERRIDDEN, TOP, LoneRow, Row, Sweep, finish_sample,
    load_backlog, load_stats, save_backlog, state_row,
)
from cyloss._kernels.vector cimport (
    BATCH, CACHE_LINE, IN_FLIGHT, LANES, any_lane, assume, divide_up, first_lane, lane_numbers,
    last_lanes, less, load, max_of_lanes, maximum, only, prefetch, real, splat, store, sum_in_order,
    sum_of_lanes, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport RANKS, TEACHER_LOGITS


cdef enum:
    BLOCK_VECTORS = 32  # vectors summed as one block; adding up the blocks' sums limits rounding


cdef inline vec splat_state(const Sweep* sweep, int row, Py_ssize_t sample) noexcept nogil:
    return splat(state_row(sweep, row)[sample])


cdef inline bint is_active(const Sweep* sweep, Py_ssize_t sample) noexcept nogil:
    """Whether the sample's gradient scale is nonzero. If not, its results are all 0."""
    return not isnan(state_row(sweep, OVERRIDDEN)[sample])


cdef inline Row row_at(
    const Sweep* sweep, Traits traits, Py_ssize_t sample, vec* stats
) noexcept nogil:
    cdef const real* x = sweep.x.data + sample * sweep.x.pitch
    cdef Row row = Row(x, NULL, NULL, line_of(sweep.out, sample), sweep.classes, stats, 0)
    load_stats(sweep, traits, sample, False, stats)
    if traits.features & RANKS:
        row.label = sweep.labels[sample] - sweep.first_class
    if traits.features & TEACHER_LOGITS:
        row.t = sweep.t.data + sample * sweep.t.pitch
        assume(row.t != NULL)
    elif traits.dense:
        row.t, row.w = line_of(sweep.t, sample), sweep.w
    return row


cdef inline void load_entries(
    const Constants* k, const Row* row, const real* x, Py_ssize_t at, int vectors,
    Entry* entries,
) noexcept nogil:
    cdef int i
    for i in range(vectors):
        entries[i] = entry_of(load(x + at + i * LANES), splat(0), splat(1))
        entries[i].stats = row.stats
        entries[i].precedes = less(lane_numbers() + splat(i * LANES), splat(row.label - at))
    if row.t != NULL:
        for i in range(vectors):
            entries[i].t = load(row.t + at + i * LANES)
    if row.w != NULL:
        for i in range(vectors):
            entries[i].w = load(row.w + at + i * LANES) * splat(k.class_weight_scale)


cdef inline vec top_of(const real* x, Py_ssize_t length) noexcept nogil:
    """Returns a vector whose largest lane is the row's top. NaNs are skipped."""
    cdef vec top = maximum(load(x + length - LANES), splat(-INFINITY))
    cdef Py_ssize_t at = 0
    cdef vec[4] tops
    cdef int i
    if length >= 4 * LANES:
        for i in range(4):
            tops[i] = top
        while at + 4 * LANES <= length:
            for i in range(4):
                tops[i] = maximum(load(x + at + i * LANES), tops[i])
            at += 4 * LANES
        top = maximum(maximum(tops[0], tops[1]), maximum(tops[2], tops[3]))
    while at + LANES < length:
        top = maximum(load(x + at), top)
        at += LANES
    return top


cdef inline void find_tops_along(const Sweep* sweep) noexcept nogil:
    cdef Py_ssize_t sample
    for sample in range(sweep.samples):
        sweep.partial[sample] = max_of_lanes(top_of(line_of(sweep.x, sample), sweep.classes))


cdef inline void find_weighted_tops_along(const Sweep* sweep, Terms formula) noexcept nogil:
    """Finds each sample's top for TERM_WEIGHTS: the largest value that `formula` returns."""
    cdef Py_ssize_t sample, vector, at
    cdef vec[MAX_SUMS] unused
    cdef Entry entry
    cdef vec top
    for sample in range(sweep.samples):
        top = splat(-INFINITY)
        for vector in range(divide_up(sweep.classes, LANES)):
            at = min(vector * LANES, sweep.classes - LANES)
            entry = entry_of(
                load(line_of(sweep.x, sample) + at), load(line_of(sweep.t, sample) + at), splat(1)
            )
            top = maximum(formula(sweep.constants, entry, top, unused), top)
        sweep.partial[sample] = max_of_lanes(top)


cdef inline void look_ahead(
    const Sweep* sweep, Py_ssize_t sample, const char** ahead
) noexcept nogil:
    cdef int i
    for i in range(3):
        ahead[i] = sweep.ahead[i].data + sample * sweep.ahead[i].sample_stride


cdef inline void move_memory(
    const char** ahead, Backlog* backlog, Traits traits, Py_ssize_t at, int vectors
) noexcept nogil:
    """Prefetches that many vectors of a later row, and sends as many of the backlog."""
    cdef int i, operand
    if ahead == NULL:  # a lone row has neither
        return
    send_vectors(backlog, vectors)
    for operand in range(3 if traits.dense else 2):
        for i in range(vectors):
            if i * sizeof(vec) % CACHE_LINE == 0:
                prefetch(ahead[operand] + (at + i * LANES) * sizeof(real))


cdef inline void add_vectors(
    const Constants* k, const Row* row, Py_ssize_t at, int vectors, vec top,
    Traits traits, Terms formula, const char** ahead, Backlog* backlog, vec* sums,
) noexcept nogil:
    """Adds the terms of `vectors` vectors to `sums`, while prefetching and sending the backlog.

    All loads and formulas come before the stores of their results, with no branch among the
    formulas, so the compiler interleaves them.
    """
    cdef Entry[IN_FLIGHT] entries
    cdef vec[MAX_SUMS] terms, batch
    cdef int i, j
    move_memory(ahead, backlog, traits, at, vectors)
    load_entries(k, row, row.x, at, vectors, entries)
    for i in range(vectors):
        entries[i].x = formula(k, entries[i], top, terms)
        for j in range(traits.sums):
            batch[j] = (batch[j] if i else sums[j] if traits.sums > 2 else splat(-0.0)) + terms[j]
    # Where the registers allow, a batch is added up by itself, which rounds less.
    for j in range(traits.sums):
        sums[j] = batch[j] if traits.sums > 2 else sums[j] + batch[j]
    if traits.keeps and row.out != NULL:
        for i in range(vectors):
            store(row.out + at + i * LANES, entries[i].x)


cdef inline void sum_row(
    const Constants* k, Row row, vec top, Traits traits, Terms formula, const char** ahead,
    Backlog* backlog, vec* total,
) noexcept nogil:
    """Sums a row's terms into `total`, whose lanes the caller must still add together."""
    cdef Py_ssize_t at = 0, stop, tail = <size_t>row.length % LANES, whole = row.length - tail
    cdef vec[MAX_SUMS] block
    cdef vec tail_kept = splat(0)
    cdef Entry entry
    cdef int i
    for i in range(traits.sums):
        total[i] = splat(0)
    # The overlapping vector is read first and written last, since `out` may be `x`.
    if tail:
        move_memory(ahead, backlog, traits, whole, 1)
        load_entries(k, &row, row.x, row.length - LANES, 1, &entry)
        tail_kept = formula(k, entry, top, block)
        for i in range(traits.sums):
            total[i] = only(last_lanes(tail), block[i])
    while at < whole:
        stop = min(at + BLOCK_VECTORS * LANES, whole)
        for i in range(traits.sums):
            block[i] = splat(0)
        # A batch of dense entries spills registers, which pays only for longer formulas.
        while (not traits.dense or sizeof(real) == 8 or traits.features) and at + BATCH <= stop:
            add_vectors(k, &row, at, IN_FLIGHT, top, traits, formula, ahead, backlog, block)
            at += BATCH
        while at + 2 * LANES <= stop:
            add_vectors(k, &row, at, 2, top, traits, formula, ahead, backlog, block)
            at += 2 * LANES
        if at < stop:
            add_vectors(k, &row, at, 1, top, traits, formula, ahead, backlog, block)
            at += LANES
        for i in range(traits.sums):
            total[i] += block[i]
    if tail and traits.keeps and row.out != NULL:
        store(row.out + row.length - LANES, tail_kept)


cdef inline void add_terms_along(const Sweep* sweep, Traits traits, Terms formula) noexcept nogil:
    cdef Constants k = sweep.constants[0]
    cdef Backlog backlog = load_backlog(sweep)
    cdef const char* ahead[3]
    cdef vec[MAX_SUMS] total
    cdef vec[STATS] stats
    cdef Py_ssize_t sample
    cdef int i
    for sample in range(sweep.samples):
        look_ahead(sweep, sample, ahead)
        sum_row(
            &k, row_at(sweep, traits, sample, stats),
            splat_state(sweep, TOP, sample) if traits.needs_top else splat(0),
            traits, formula, ahead, &backlog, total,
        )
        for i in range(traits.sums):
            sweep.partial[i * sweep.state_pitch + sample] = sum_of_lanes(total[i])
    save_backlog(sweep, backlog)


cdef inline void emit_hessians_along(const Sweep* sweep, Hessian formula) noexcept nogil:
    """Writes the Hessians from what `terms` kept in `out`, before the gradient replaces that."""
    cdef Constants k = sweep.constants[0]
    cdef Py_ssize_t sample, vector, at
    cdef vec[CURVATURES] curvatures
    cdef const real* kept
    cdef real* hessian
    cdef int i
    for sample in range(sweep.samples):
        kept, hessian = line_of(sweep.out, sample), line_of(sweep.hessian, sample)
        if not is_active(sweep, sample):
            memset(hessian, 0, sweep.classes * sizeof(real))
            continue
        for i in range(CURVATURES):
            curvatures[i] = splat_state(sweep, FIRST_CURVATURE + i, sample)
        for vector in range(divide_up(sweep.classes, LANES)):
            at = min(vector * LANES, sweep.classes - LANES)
            store(hessian + at, formula(&k, load(kept + at), curvatures))


cdef inline vec emitted(
    const Constants* k, Entry entry, const vec* factors, Terms terms, Emit formula
) noexcept nogil:
    """Returns an entry's result. Unless `terms` is NULL, it first computes what that keeps."""
    cdef vec[MAX_SUMS] unused
    if terms != NULL:
        entry.x = terms(k, entry, factors[SHIFT], unused)
    return formula(k, entry, factors)


cdef inline void emit_vectors(
    const Constants* k, const Row* row, const real* x, Py_ssize_t at, int vectors,
    const vec* factors, Terms terms, Emit formula,
) noexcept nogil:
    cdef Entry[IN_FLIGHT] entries
    cdef int i
    load_entries(k, row, x, at, vectors, entries)
    for i in range(vectors):
        store(row.out + at + i * LANES, emitted(k, entries[i], factors, terms, formula))


cdef inline void emit_row(
    const Constants* k, Row row, bint active, const vec* factors, Traits traits, Terms terms,
    Emit formula, const char** ahead,
) noexcept nogil:
    """Writes a row's results. The overlapping last vector is read first, as `out` may be `x`."""
    cdef bint reads_kept = traits.keeps and terms == NULL
    cdef const real* x = <const real*>row.out if reads_kept or not traits.sums else row.x
    cdef Py_ssize_t at = 0, last = row.length - LANES
    cdef Backlog no_backlog = Backlog(NULL, NULL, 0)
    cdef Entry entry
    # A batch of dense entries overflows the 16 registers of SSE2 and AVX2. Where `terms` has kept
    # the exponentials, the formula is too short for batching to repay those spills.
    cdef bint spills = sizeof(vec) < 64 and traits.dense and reads_kept and not traits.features
    cdef vec tail
    if not active:
        memset(row.out, 0, row.length * sizeof(real))
        return
    load_entries(k, &row, x, last, 1, &entry)
    tail = emitted(k, entry, factors, terms, formula)
    while not spills and at + BATCH - LANES < last:
        move_memory(ahead, &no_backlog, traits, at, IN_FLIGHT)
        emit_vectors(k, &row, x, at, IN_FLIGHT, factors, terms, formula)
        at += BATCH
    while at < last:
        emit_vectors(k, &row, x, at, 1, factors, terms, formula)
        at += LANES
    store(row.out + last, tail)


cdef inline void emit_along(
    const Sweep* sweep, Traits traits, Terms terms, Emit formula, bint prefetches
) noexcept nogil:
    """Writes the results. Unless `terms` is NULL, it first computes what that keeps."""
    cdef Constants k = sweep.constants[0]
    cdef const char* ahead[3]
    cdef vec[FACTORS] factors
    cdef vec[STATS] stats
    cdef Py_ssize_t sample
    cdef int i
    for sample in range(sweep.samples):
        for i in range(FACTORS):
            factors[i] = splat_state(sweep, FIRST_FACTOR + i, sample)
        if prefetches:
            look_ahead(sweep, sample, ahead)
        emit_row(
            &k, row_at(sweep, traits, sample, stats), is_active(sweep, sample), factors, traits,
            terms, formula, &ahead[0] if prefetches else NULL,
        )


cdef inline bint run_lone_row(
    const Constants* k, LoneRow* lone, Traits traits, Terms terms, Finish finish, Emit emit
) noexcept nogil:
    """Runs all phases on one short row, with its state in registers. Returns True on bad input."""
    cdef Row row = Row(lone.row.x, NULL, NULL, lone.row.out, lone.row.length, NULL, 0)
    cdef Sample s
    cdef int i
    if traits.dense:
        row.t = lone.row.t
    s.picked, s.label_weight = splat(row.x[max(lone.label, 0)]), splat(1)
    s.scale, s.top = splat(lone.scale), splat(0)
    if traits.needs_top:
        s.top = splat(max_of_lanes(top_of(row.x, row.length)))
    if traits.sums:
        sum_row(k, row, s.top, traits, terms, NULL, NULL, s.sums)
    for i in range(traits.sums):
        # A tiled call sweeps a row of under LANES classes across, so add in the same order.
        s.sums[i] = splat(
            sum_in_order(s.sums[i]) if row.length < LANES else sum_of_lanes(s.sums[i])
        )
    finish_sample(k, splat(1), finish, &s)
    lone.value = first_lane(s.value)
    if row.out != NULL:
        emit_row(k, row, first_lane(s.scale) != 0, s.factors, traits, NULL, emit, NULL)
        if lone.label >= 0:
            row.out[lone.label] = first_lane(s.label_gradient)
    return any_lane(s.bad)
