# What the innermost class-axis loops work on. A sweep takes some classes of a tile of samples
# through one phase, in one of two ways:
#
#   along   a vector holds classes of one sample (along.pxi)
#   across  a vector holds one class of several samples (across.pxi)
#
# Either way a sample's sums end up in the tile's state, where each lane finishes one sample.

cdef enum:
    SIDE_BY_SIDE = 2  # vectors whose sums and tops all fit in registers

# A tile's state is a row of one real for each sample, for each of these.
cdef enum:
    WEIGHT
    LABEL  # for an across sweep; negative if there is none
    LABEL_WEIGHT
    SCALE
    EXCEPTION  # the label, whose class has its own result; NaN if every result is 0
    PICKED
    VALUE
    LABEL_GRADIENT
    FIRST_FACTOR
    TOP = FIRST_FACTOR + FACTORS
    FIRST_SUM
    FIRST_CARRY = FIRST_SUM + MAX_SUMS
    FIRST_PARTIAL = FIRST_CARRY + MAX_SUMS
    LABEL_HESSIAN = FIRST_PARTIAL + MAX_SUMS
    FIRST_CURVATURE
    STATE_ROWS = FIRST_CURVATURE + CURVATURES

cdef enum Phase:
    FIND_TOP
    ADD_TERMS
    FINISH
    EMIT
    LONE_ROW  # all of them at once

# Contiguous lines of reals: samples in an along sweep, and classes in an across one.
ctypedef struct Panel:
    real* data  # NULL if absent
    Py_ssize_t pitch  # from one line to the next

# Memory that a later sweep will need, fetched while this one is being computed.
ctypedef struct Lookahead:
    const char* data
    Py_ssize_t sample_stride, class_stride

ctypedef struct Row:
    const real* x
    const real* t  # the last three are NULL if absent
    const real* w
    real* out
    Py_ssize_t length

ctypedef struct LoneRow:
    Row row
    int64_t label  # negative if there is none
    real scale, value

ctypedef struct Sweep:
    LoneRow* lone_row  # for that phase, which needs only this and the constants
    const Constants* constants
    bint across, with_hessian
    bint streams  # `out` is written past the caches
    Py_ssize_t samples, classes
    Panel x, t, out, hessian
    const real* w  # one line of classes, or NULL
    Py_ssize_t first_class
    Lookahead[3] ahead  # of x, out and t
    Lookahead labels_ahead
    real* state
    Py_ssize_t state_pitch
    real* partial  # where FIND_TOP and ADD_TERMS leave their rows

# What an operation needs of the loops.
ctypedef struct Traits:
    bint needs_top
    int sums  # if 0, only the labelled entries are read
    bint keeps  # what `terms` returns waits for `emit`: in `out` along, and in `x` across
    bint dense  # reads `t` and `w`


cdef inline real* state_row(const Sweep* sweep, int row) noexcept nogil:
    return sweep.state + row * sweep.state_pitch


cdef inline real* line_of(Panel panel, Py_ssize_t index) noexcept nogil:
    return panel.data + index * panel.pitch if panel.data != NULL else NULL


cdef inline void finish_sample(
    const Constants* k, vec weight, Finish formula, Sample* s
) noexcept nogil:
    s.value = s.label_gradient = s.factors[0] = s.factors[1] = s.factors[2] = splat(0)
    s.label_hessian = s.curvatures[0] = s.curvatures[1] = splat(0)
    s.curvatures[2] = s.curvatures[3] = splat(0)
    s.bad, s.factors[FACTORS] = no_lanes(), s.top
    formula(k, s)
    s.bad &= nonzero(weight)
    # With its unit, a weight can overflow where its class has none.
    s.value = only(nonzero(s.value), term(weight, s.value))
    s.label_gradient = only(nonzero(s.scale), s.label_gradient)


cdef inline void load_sample(
    const real* state, Py_ssize_t pitch, Traits traits, Sample* s
) noexcept nogil:
    cdef int i
    s.top, s.picked = load(state + TOP * pitch), load(state + PICKED * pitch)
    s.label_weight, s.scale = load(state + LABEL_WEIGHT * pitch), load(state + SCALE * pitch)
    for i in range(traits.sums):
        s.sums[i] = load(state + (FIRST_SUM + i) * pitch)


cdef inline void store_sample(
    real* state, Py_ssize_t pitch, bint with_hessian, const Sample* s
) noexcept nogil:
    cdef int i
    store(state + VALUE * pitch, s.value)
    store(state + EXCEPTION * pitch, nan_if(equal(s.scale, splat(0)), load(state + LABEL * pitch)))
    store(state + LABEL_GRADIENT * pitch, s.label_gradient)
    for i in range(FACTORS + 1):
        store(state + (FIRST_FACTOR + i) * pitch, s.factors[i])
    if with_hessian:
        store(state + LABEL_HESSIAN * pitch, only(nonzero(s.scale), s.label_hessian))
        for i in range(CURVATURES):
            store(state + (FIRST_CURVATURE + i) * pitch, s.curvatures[i])


cdef inline bint finish_samples(Sweep sweep, Traits traits, Finish formula) noexcept nogil:
    """True if a sample that counts holds bad input."""
    cdef Constants k = sweep.constants[0]
    cdef Py_ssize_t pitch = sweep.state_pitch
    cdef real* state = sweep.state
    cdef mask bad = no_lanes()
    cdef Sample[SIDE_BY_SIDE] samples
    cdef int i
    while state < sweep.state + sweep.samples:
        for i in range(SIDE_BY_SIDE):
            prefetch(sweep.labels_ahead.data)
            sweep.labels_ahead.data += LANES * sweep.labels_ahead.sample_stride
            load_sample(state + i * LANES, pitch, traits, &samples[i])
            finish_sample(&k, load(state + WEIGHT * pitch + i * LANES), formula, &samples[i])
            bad |= samples[i].bad
        for i in range(SIDE_BY_SIDE):
            store_sample(state + i * LANES, pitch, traits.keeps and sweep.with_hessian, &samples[i])
        state += SIDE_BY_SIDE * LANES
    return any_lane(bad)
