# Runs the phases across samples, with a vector holding one class of consecutive samples. Each line
# of a panel is one class, and is padded to whole batches, so the loops have no remainder.
from libc.math cimport INFINITY

from cyloss._kernels.io.panels cimport COLUMNS_AHEAD, Lookahead, line_of
from cyloss._kernels.loops.backlog cimport Backlog, send_vectors
from cyloss._kernels.loops.class_formulas cimport (
    CURVATURES, FACTORS, MAX_SUMS, STATS, Emit, Entry, Hessian, Terms, Traits, entry_of,
)
from cyloss._kernels.loops.sample_state cimport (
    FIRST_CURVATURE, FIRST_FACTOR, LABEL, LABEL_GRADIENT, LABEL_HESSIAN, OVERRIDDEN, PICKED, TOP,
    Sweep, load_backlog, load_stats, save_backlog, state_row,
)
from cyloss._kernels.vector cimport (
    BATCH, IN_FLIGHT, LANES, SIDE_BY_SIDE, choose, copy_nontemporal, divide_up, equal, equal_or_nan,
    less, load, maximum, prefetch_batch, prefetch_bytes, real, splat, store, vec,
)
from cyloss._core.lowering cimport Constants


cdef inline Entry entry_across(
    const Sweep* sweep, Traits traits, const real* x, const real* t, vec w, Py_ssize_t column,
    Py_ssize_t at, vec* stats,
) noexcept nogil:
    cdef Entry entry = entry_of(load(x + at), load(t + at) if t != NULL else splat(0), w)
    load_stats(sweep, traits, at, True, stats)
    entry.stats = stats
    entry.precedes = less(splat(sweep.first_class + column), load(state_row(sweep, LABEL) + at))
    return entry


cdef inline vec weight_of_class(
    const Constants* k, const Sweep* sweep, Traits traits, Py_ssize_t column
) noexcept nogil:
    return splat(sweep.w[column] * k.class_weight_scale if traits.dense and sweep.w != NULL else 1)


cdef inline void scan_across(Sweep sweep, bint picks) noexcept nogil:
    """Finds each sample's top and, if `picks`, also its entry at the label."""
    cdef vec[IN_FLIGHT] tops, picked
    cdef Py_ssize_t column, first = 0
    cdef const real* labels = state_row(&sweep, LABEL)
    cdef vec x, index
    cdef int i
    while first < sweep.samples:
        for i in range(IN_FLIGHT):
            tops[i], picked[i] = splat(-INFINITY), splat(0)
        index = splat(0)
        for column in range(sweep.classes):
            for i in range(IN_FLIGHT):
                x = load(sweep.x.data + column * sweep.x.pitch + first + i * LANES)
                tops[i] = maximum(x, tops[i])
                if picks:
                    picked[i] = choose(equal(load(labels + first + i * LANES), index), x, picked[i])
            index += splat(1)
        for i in range(IN_FLIGHT):
            store(sweep.partial + first + i * LANES, tops[i])
            if picks:
                store(state_row(&sweep, PICKED) + first + i * LANES, picked[i])
        first += BATCH


cdef inline void find_tops_across(const Sweep* sweep, bint picks) noexcept nogil:
    """Calls `scan_across` with a constant `picks`, which needs a sweep of all the classes."""
    if picks:
        scan_across(sweep[0], True)
    else:
        scan_across(sweep[0], False)


cdef inline void find_weighted_tops_across(const Sweep* sweep, Terms formula) noexcept nogil:
    """Finds each sample's top for TERM_WEIGHTS: the largest value that `formula` returns."""
    cdef Py_ssize_t vector, column, at
    cdef vec[MAX_SUMS] unused
    cdef Entry entry
    cdef vec top
    for vector in range(divide_up(sweep.samples, BATCH) * IN_FLIGHT):
        at, top = vector * LANES, splat(-INFINITY)
        for column in range(sweep.classes):
            entry = entry_of(
                load(line_of(sweep.x, column) + at), load(line_of(sweep.t, column) + at), splat(1)
            )
            top = maximum(formula(sweep.constants, entry, top, unused), top)
        store(sweep.partial + at, top)


cdef inline void add_terms_across(Sweep sweep, Traits traits, Terms formula) noexcept nogil:
    cdef Constants k = sweep.constants[0]
    cdef vec[SIDE_BY_SIDE] tops, kept
    cdef vec[MAX_SUMS][SIDE_BY_SIDE] sums
    cdef vec[MAX_SUMS] terms
    cdef vec[STATS] stats
    cdef Entry entry
    cdef Py_ssize_t column, first = 0
    cdef Backlog backlog = load_backlog(&sweep)
    cdef Lookahead ahead
    cdef real* x
    cdef const real* t
    cdef vec w
    cdef int i, j
    while first < sweep.samples:
        for i in range(SIDE_BY_SIDE):
            tops[i] = splat(0)
            if traits.needs_top:
                tops[i] = load(state_row(&sweep, TOP) + first + i * LANES)
            for j in range(traits.sums):
                sums[j][i] = splat(0)
        for column in range(sweep.classes):
            for j in range(3 if traits.dense else 2):
                ahead = sweep.ahead[j]
                prefetch_bytes(
                    ahead.data + first * ahead.sample_stride + column * ahead.class_stride,
                    SIDE_BY_SIDE * sizeof(vec),
                )
            send_vectors(&backlog, SIDE_BY_SIDE)
            x = sweep.x.data + column * sweep.x.pitch
            t = line_of(sweep.t, column) if traits.dense else NULL
            w = weight_of_class(&k, &sweep, traits, column)
            for i in range(SIDE_BY_SIDE):
                entry = entry_across(&sweep, traits, x, t, w, column, first + i * LANES, stats)
                kept[i] = formula(&k, entry, tops[i], terms)
                for j in range(traits.sums):
                    sums[j][i] += terms[j]
            if traits.keeps:
                for i in range(SIDE_BY_SIDE):
                    store(x + first + i * LANES, kept[i])
        for j in range(traits.sums):
            for i in range(SIDE_BY_SIDE):
                store(sweep.partial + j * sweep.state_pitch + first + i * LANES, sums[j][i])
        first += SIDE_BY_SIDE * LANES
    save_backlog(&sweep, backlog)


cdef inline vec with_override(
    const Sweep* sweep, vec index, Py_ssize_t at, int label_row, vec result
) noexcept nogil:
    """Replaces `result` by the state's `label_row` where class `index` is OVERRIDDEN."""
    return choose(
        equal_or_nan(load(state_row(sweep, OVERRIDDEN) + at), index),
        load(state_row(sweep, label_row) + at), result,
    )


cdef inline void emit_hessians_across(const Sweep* given, Hessian formula) noexcept nogil:
    cdef Sweep sweep = given[0]
    cdef Constants k = sweep.constants[0]
    cdef vec[CURVATURES] curvatures
    cdef Py_ssize_t column, at, vector
    cdef vec index, hessian
    cdef int i
    for column in range(sweep.classes):
        index = splat(sweep.first_class + column)
        for vector in range(divide_up(sweep.samples, LANES)):
            at = vector * LANES
            for i in range(CURVATURES):
                curvatures[i] = load(state_row(&sweep, FIRST_CURVATURE + i) + at)
            hessian = formula(&k, load(line_of(sweep.x, column) + at), curvatures)
            store(
                line_of(sweep.hessian, column) + at,
                with_override(&sweep, index, at, LABEL_HESSIAN, hessian),
            )


cdef inline void emit_across(Sweep sweep, Traits traits, Emit formula) noexcept nogil:
    """Writes the results a class at a time, so that an output in columns gets long runs."""
    cdef Constants k = sweep.constants[0]
    cdef const real* x = sweep.x.data if traits.sums else sweep.out.data
    cdef real* out = sweep.out.data
    cdef vec[FACTORS] factors
    cdef vec[STATS] stats
    cdef Py_ssize_t column, first, at
    cdef const real* t
    cdef vec[IN_FLIGHT] results
    cdef vec index, w
    cdef int i, j
    for column in range(sweep.classes):
        t = line_of(sweep.t, column) if traits.dense else NULL
        w, index = weight_of_class(&k, &sweep, traits, column), splat(sweep.first_class + column)
        first = 0
        while first < sweep.samples:
            if out != x or not traits.sums:  # otherwise `out` is a buffer, already in the cache
                prefetch_batch(<char*>(out + COLUMNS_AHEAD * sweep.out.pitch + first))
            for i in range(IN_FLIGHT):
                at = first + i * LANES
                for j in range(FACTORS):
                    factors[j] = load(state_row(&sweep, FIRST_FACTOR + j) + at)
                results[i] = with_override(
                    &sweep, index, at, LABEL_GRADIENT,
                    formula(&k, entry_across(&sweep, traits, x, t, w, column, at, stats), factors),
                )
            for i in range(IN_FLIGHT):
                store(out + first + i * LANES, results[i])
            first += BATCH
        if sweep.nontemporal_out.data != NULL:
            copy_nontemporal(line_of(sweep.nontemporal_out, column), out, sweep.samples)
        x += sweep.x.pitch
        out += sweep.out.pitch
