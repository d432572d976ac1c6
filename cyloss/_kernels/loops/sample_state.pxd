# Defines what the class-axis loops work on, and runs the phases that read no classes. A sweep takes
# some classes of a tile of samples through one phase, in one of two ways:
#
#   along   a vector holds classes of one sample (along.pxd)
#   across  a vector holds one class of several samples (across.pxd)
#
# Either way a sample's sums end up in the tile's state, where each lane finishes one sample.
# What `terms` keeps for `emit` is stored in `out` by an along sweep, and in `x` by an across sweep.
from libc.stdint cimport int64_t

from cyloss._kernels.io.panels cimport Lookahead, Panel
from cyloss._kernels.loops.backlog cimport Backlog
from cyloss._kernels.loops.class_formulas cimport (
    CURVATURES, FACTORS, LABEL_LOGIT, MAX_SUMS, SHIFT, STATS, Entry, Finish, Rebase, Sample, Terms,
    Traits, entry_of,
)
from cyloss._kernels.vector cimport (
    LANES, SIDE_BY_SIDE, any_lane, divide_up, equal, load, mask, nan_if, no_lanes, nonzero, only,
    prefetch_bytes, real, splat, store, term, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport RANKS, SECOND_UPSTREAM, TEACHER_LOGITS


# The rows of a tile's state. Each row holds one real for each sample.
cdef enum:
    WEIGHT
    LABEL  # for an across sweep; negative if there is none
    LABEL_WEIGHT
    SCALE
    OVERRIDDEN  # the class that gets LABEL_GRADIENT: the label, or all (NaN) if SCALE is 0
    PICKED  # x at the label
    VALUE
    LABEL_GRADIENT
    FIRST_FACTOR
    TOP = FIRST_FACTOR + SHIFT
    FIRST_SUM
    FIRST_CARRY = FIRST_SUM + MAX_SUMS  # the sums' rounding errors
    FIRST_PARTIAL = FIRST_CARRY + MAX_SUMS  # one chunk's sums or tops
    LABEL_HESSIAN = FIRST_PARTIAL + MAX_SUMS
    FIRST_CURVATURE
    STATE_ROWS = FIRST_CURVATURE + CURVATURES
    FIRST_STAT = FIRST_CURVATURE  # no operation has both
    SECOND_SCALE = LABEL_HESSIAN  # nor both of these
    OWN_TOP = VALUE  # a part's top, for REBASE, which comes before there is a value

cdef enum Phase:
    FIND_TOP
    ADD_TERMS
    FINISH
    EMIT
    EMIT_AFRESH  # along only: EMIT with no ADD_TERMS just before it, to prefetch or keep for it
    REBASE  # makes the partial sums relative to TOP instead of OWN_TOP
    LONE_ROW  # all four phases at once, for a single row
    GET_TRAITS  # computes nothing, and only reports the kernel's traits

ctypedef struct Row:
    const real* x
    const real* t  # t, w and out are NULL if absent
    const real* w
    real* out
    Py_ssize_t length
    const vec* stats
    Py_ssize_t label  # as an index of `x`, which may lie beyond its ends; only for RANKS

ctypedef struct LoneRow:
    Row row
    int64_t label  # negative if there is none
    real scale, value

ctypedef struct Sweep:
    LoneRow* lone_row  # for LONE_ROW, which needs only this and the constants
    Traits* traits  # for GET_TRAITS, which needs nothing else
    const Constants* constants
    bint across, with_hessian
    Py_ssize_t samples, classes
    Panel x, t, out, hessian
    const real* w  # one line of classes, or NULL
    Py_ssize_t first_class
    const int64_t* labels  # or NULL
    Lookahead[3] ahead  # what to prefetch of x, out and t
    Lookahead labels_ahead
    Backlog* backlog  # or NULL
    Panel nontemporal_out  # across: where EMIT copies each finished column of `out`, or NULL
    real* state
    Py_ssize_t state_pitch
    real* partial  # where FIND_TOP and ADD_TERMS leave their rows
    Rebase rebase

# Runs one phase of a kernel. Returns True on bad input.
ctypedef bint (*RunPhase)(const Sweep* sweep, Phase phase) noexcept nogil
ctypedef void (*EmitHessians)(const Sweep* sweep) noexcept nogil


cdef inline real* state_row(const Sweep* sweep, int row) noexcept nogil:
    return sweep.state + row * sweep.state_pitch


cdef inline Backlog load_backlog(const Sweep* sweep) noexcept nogil:
    """Returns a copy of the sweep's backlog, which a loop can keep in registers."""
    return Backlog(NULL, NULL, 0) if sweep.backlog == NULL else sweep.backlog[0]


cdef inline void save_backlog(const Sweep* sweep, Backlog backlog) noexcept nogil:
    if sweep.backlog != NULL:
        sweep.backlog[0] = backlog


cdef inline void load_stats(
    const Sweep* sweep, Traits traits, Py_ssize_t sample, bint across, vec* stats
) noexcept nogil:
    cdef const real* stat
    cdef int i
    for i in range(STATS if traits.features & TEACHER_LOGITS else 0):
        stat = state_row(sweep, FIRST_STAT + i) + sample
        stats[i] = load(stat) if across else splat(stat[0])
    if traits.features & RANKS:
        stat = state_row(sweep, PICKED) + sample
        stats[LABEL_LOGIT] = load(stat) if across else splat(stat[0])


cdef inline void finish_sample(
    const Constants* k, vec weight, Finish formula, Sample* s
) noexcept nogil:
    """Clears a sample's outputs, runs the `finish` formula, and applies the sample's weight."""
    cdef int i
    s.value = s.label_gradient = s.label_hessian = splat(0)
    for i in range(SHIFT):
        s.factors[i] = splat(0)
    for i in range(CURVATURES):
        s.curvatures[i] = splat(0)
    s.bad, s.factors[SHIFT] = no_lanes(), s.top
    formula(k, s)
    s.bad &= nonzero(weight)
    # A scaled weight can overflow where a class weight of 0 has made the value 0.
    s.value = only(nonzero(s.value), term(weight, s.value))
    s.label_gradient = only(nonzero(s.scale), s.label_gradient)


cdef inline void load_sample(
    const real* state, Py_ssize_t pitch, Traits traits, Sample* s
) noexcept nogil:
    cdef int i
    s.top, s.picked = load(state + TOP * pitch), load(state + PICKED * pitch)
    s.label_weight, s.scale = load(state + LABEL_WEIGHT * pitch), load(state + SCALE * pitch)
    if traits.features & SECOND_UPSTREAM:
        s.second_scale = load(state + SECOND_SCALE * pitch)
    for i in range(traits.sums):
        s.sums[i] = load(state + (FIRST_SUM + i) * pitch)
    for i in range(STATS if traits.features & TEACHER_LOGITS else 0):
        s.stats[i] = load(state + (FIRST_STAT + i) * pitch)


cdef inline void store_sample(
    real* state, Py_ssize_t pitch, Traits traits, bint with_hessian, const Sample* s
) noexcept nogil:
    cdef int i
    store(state + VALUE * pitch, s.value)
    store(state + OVERRIDDEN * pitch, nan_if(equal(s.scale, splat(0)), load(state + LABEL * pitch)))
    store(state + LABEL_GRADIENT * pitch, s.label_gradient)
    for i in range(FACTORS):
        store(state + (FIRST_FACTOR + i) * pitch, s.factors[i])
    if traits.features & TEACHER_LOGITS:
        for i in range(STATS):
            store(state + (FIRST_STAT + i) * pitch, s.stats[i])
    elif traits.keeps and with_hessian:
        store(state + LABEL_HESSIAN * pitch, only(nonzero(s.scale), s.label_hessian))
        for i in range(CURVATURES):
            store(state + (FIRST_CURVATURE + i) * pitch, s.curvatures[i])


cdef inline bint finish_samples(Sweep sweep, Traits traits, Finish formula) noexcept nogil:
    """Runs FINISH on a tile. Returns True if a sample of nonzero weight holds bad input."""
    cdef Constants k = sweep.constants[0]
    cdef Py_ssize_t pitch = sweep.state_pitch
    cdef real* state = sweep.state
    cdef mask bad = no_lanes()
    cdef Sample[SIDE_BY_SIDE] samples
    cdef int i
    while state < sweep.state + sweep.samples:
        for i in range(SIDE_BY_SIDE):
            prefetch_bytes(sweep.labels_ahead.data, LANES * sizeof(int64_t))
            sweep.labels_ahead.data += LANES * sweep.labels_ahead.sample_stride
            load_sample(state + i * LANES, pitch, traits, &samples[i])
            finish_sample(&k, load(state + WEIGHT * pitch + i * LANES), formula, &samples[i])
            bad |= samples[i].bad
        for i in range(SIDE_BY_SIDE):
            store_sample(state + i * LANES, pitch, traits, sweep.with_hessian, &samples[i])
        state += SIDE_BY_SIDE * LANES
    return any_lane(bad)


cdef inline void rebase_samples(const Sweep* sweep, Traits traits, Terms formula) noexcept nogil:
    cdef vec[MAX_SUMS] lone, sums
    cdef vec[STATS] stats
    cdef vec top
    cdef Py_ssize_t group
    cdef real* partial
    cdef Entry entry
    cdef int i
    for group in range(divide_up(sweep.samples, LANES)):
        partial, top = sweep.partial + group * LANES, load(state_row(sweep, TOP) + group * LANES)
        entry = entry_of(load(state_row(sweep, OWN_TOP) + group * LANES), splat(1), splat(1))
        load_stats(sweep, traits, group * LANES, True, stats)
        entry.stats = stats
        for i in range(MAX_SUMS):
            lone[i], sums[i] = splat(0), load(partial + i * sweep.state_pitch)
        formula(sweep.constants, entry, top, lone)
        sweep.rebase(lone, entry.x, top, sums)
        for i in range(traits.sums):
            store(partial + i * sweep.state_pitch, sums[i])
