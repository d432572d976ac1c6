# What the class-axis loops ask of an operation. It is up to four formulas:
#
#   terms    what one class adds to each of its sample's sums
#   finish   from a sample's sums, its value and the factors that `emit` needs
#   emit     one class's result
#   hessian  one class's second derivative, from what `terms` kept
#
# They see only vectors, and never learn whether the lanes hold classes or samples. Each file of
# formulas names its own sums, factors and curvatures.
#
# An operation that compares `x` with other logits in `t` has a prepass: a `terms` and a `finish`
# that come first, and leave stats for all its own formulas. With TERM_WEIGHTS, the top is the
# largest of what `terms` returns, which must not depend on it.
from cyloss._kernels.vector cimport mask, no_lanes, splat, vec
from cyloss._core.lowering cimport Constants


cdef enum:
    MAX_SUMS = 5
    SHIFT = 3  # the last factor: `top`, unless a formula that keeps nothing sets it
    FACTORS = 4
    CURVATURES = 4
    STATS = 4
    TARGET_TOP = 0  # the level that the loops give a prepass: the largest t
    LABEL_LOGIT = 0  # and the one that they give an operation that ranks

cdef enum:  # the factors that are a summary's further results
    SECOND
    RANK

ctypedef struct Traits:
    bint needs_top
    int sums  # if 0, only the labelled entries are read
    bint keeps  # `emit` gets what `terms` returned as its `x`
    bint dense  # reads `t` and `w`
    int features  # TEACHER_LOGITS if it has or is a prepass, RANKS, TERM_WEIGHTS, or 0

ctypedef struct Entry:
    vec x
    vec t  # 0 for labels
    vec w  # the class weight, or 1
    const vec* stats  # of its sample
    mask precedes  # its class comes before the label's; only for RANKS

ctypedef struct Sample:
    vec top  # the largest x, NaN aside
    vec picked, label_weight  # x and w at the label
    vec[MAX_SUMS] sums
    vec scale  # multiplies the gradient; where it is 0, the result is 0
    vec[STATS] stats  # only for TEACHER_LOGITS
    # Set by `finish`:
    vec value
    vec label_gradient  # replaces what `emit` gives at the label
    vec[FACTORS] factors
    vec label_hessian  # this and the next only if the loss has a Hessian
    vec[CURVATURES] curvatures
    mask bad

ctypedef vec (*Terms)(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil
ctypedef void (*Finish)(const Constants* k, Sample* s) noexcept nogil
ctypedef vec (*Emit)(const Constants* k, Entry entry, const vec* factors) noexcept nogil
ctypedef vec (*Hessian)(const Constants* k, vec kept, const vec* curvatures) noexcept nogil


cdef inline Entry entry_of(vec x, vec t, vec w) noexcept nogil:
    cdef Entry entry  # for a constructor, Cython would try to convert the mask to Python
    entry.x, entry.t, entry.w, entry.stats, entry.precedes = x, t, w, NULL, no_lanes()
    return entry


cdef inline vec zero_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return splat(0)
