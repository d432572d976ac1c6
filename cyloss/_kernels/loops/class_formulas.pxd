# Defines the interface between the class-axis loops and an operation's formulas, up to five:
#
#   terms    what one class adds to each of its sample's sums
#   finish   from a sample's sums, its value and the factors that `emit` needs
#   emit     one class's result
#   hessian  one class's second derivative, from what `terms` returned and the curvatures
#   rebase   makes a block's sums relative to a higher top; `lone` has the terms of its own top
#
# Formulas see only vectors, and never learn whether the lanes hold classes or samples. Sums,
# factors and curvatures are small arrays for each sample, whose slots each file of formulas names.
#
# An operation that compares `x` with other logits in `t` has a prepass: a `terms` and a `finish`
# that run first, and leave each sample's stats for the main formulas. With TERM_WEIGHTS, the top is
# the largest value that `terms` returns, so that value must not depend on the `top` argument.
from cyloss._kernels.vector cimport mask, no_lanes, splat, vec
from cyloss._core.lowering cimport Constants


cdef enum:
    MAX_SUMS = 5
    SHIFT = 3  # the last factor, which holds the top for `emit`
    FACTORS = 4
    CURVATURES = 4
    STATS = 4
    TARGET_TOP = 0  # the stat that the loops give a prepass: the largest t
    LABEL_LOGIT = 0  # the stat that the loops give an operation with RANKS: x at the label

cdef enum:  # the factors that are written to the problem's `second` and `rank` outputs
    SECOND
    RANK

# What an operation needs from the loops. Being constants, traits remove the unneeded code.
ctypedef struct Traits:
    bint needs_top
    int sums  # how many; if 0, only the entries at the labels are read
    bint keeps  # `emit` gets what `terms` returned as its `x`
    bint dense  # the formulas read `t` and `w`
    # 0, RANKS, TERM_WEIGHTS, SECOND_UPSTREAM, or TEACHER_LOGITS for a prepass and its main kernel.
    int features

# One class of one sample, in each lane.
ctypedef struct Entry:
    vec x  # the prediction
    vec t  # the dense target, or 0 if there are labels
    vec w  # the class weight, or 1
    const vec* stats  # of its sample
    mask precedes  # its class comes before the label's; only for RANKS

ctypedef struct Sample:
    vec top  # the largest x, NaN aside
    vec picked, label_weight  # x and w at the label
    vec[MAX_SUMS] sums
    vec scale  # multiplies the gradient; where it is 0, the result is 0
    vec second_scale  # only for SECOND_UPSTREAM, whose `finish` merges it into `scale`
    vec[STATS] stats  # only for TEACHER_LOGITS
    # Set by `finish`:
    vec value
    vec label_gradient  # replaces what `emit` gives at the label
    vec[FACTORS] factors
    vec label_hessian  # this and `curvatures` only if the loss has a Hessian
    vec[CURVATURES] curvatures
    mask bad

ctypedef vec (*Terms)(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil
ctypedef void (*Finish)(const Constants* k, Sample* s) noexcept nogil
ctypedef vec (*Emit)(const Constants* k, Entry entry, const vec* factors) noexcept nogil
ctypedef void (*Rebase)(const vec* lone, vec own_top, vec top, vec* sums) noexcept nogil
ctypedef vec (*Hessian)(const Constants* k, vec kept, const vec* curvatures) noexcept nogil


cdef inline Entry entry_of(vec x, vec t, vec w) noexcept nogil:
    cdef Entry entry  # for a constructor, Cython would try to convert the mask to Python
    entry.x, entry.t, entry.w, entry.stats, entry.precedes = x, t, w, NULL, no_lanes()
    return entry


cdef inline vec zero_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return splat(0)
