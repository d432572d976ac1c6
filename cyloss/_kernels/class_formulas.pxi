# The class-axis operations. Each is up to three formulas:
#
#   terms   what one class adds to each of its sample's sums
#   finish  from a sample's sums, its value and the factors that `emit` needs
#   emit    one class's result
#
# They see only vectors, and never learn whether the lanes hold classes or samples.

cdef enum:
    MAX_SUMS = 5
    FACTORS = 3
    CURVATURES = 4

ctypedef struct Entry:
    vec x  # in `emit`, what `terms` returned, if the formula keeps it
    vec t  # 0 for labels
    vec w  # the class weight, or 1

ctypedef struct Sample:
    vec top  # the largest x, NaN aside
    vec picked, label_weight  # x and w at the label
    vec[MAX_SUMS] sums
    vec scale  # multiplies the gradient; where it is 0, the result is 0
    # Set by `finish`:
    vec value, label_gradient
    vec[FACTORS + 1] factors  # the last is `top`, unless a formula that keeps nothing sets it
    vec label_hessian  # this and the next only if the loss has a Hessian
    vec[CURVATURES] curvatures
    mask bad

ctypedef vec (*Terms)(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil
ctypedef void (*Finish)(const Constants* k, Sample* s) noexcept nogil
ctypedef vec (*Emit)(const Constants* k, Entry entry, const vec* factors) noexcept nogil


# Cross entropy of probabilities, and of log-probabilities (nll).

cdef inline vec floored_log(const Constants* k, vec p) noexcept nogil:
    return maximum(splat(k.floor), log_probability(p))


cdef inline mask not_probability(vec p) noexcept nogil:
    return less(p, splat(0)) | less(splat(1.01), p)


cdef inline vec cross_entropy_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    terms[0] = term(entry.w * entry.t, floored_log(k, entry.x))
    terms[1] = nan_if(outside(entry.t, 0, REAL_MAX) | not_probability(entry.x), splat(0))
    return entry.x


cdef inline void weighted_sum_finish(const Constants* k, Sample* s) noexcept nogil:
    s.value = splat(0) - s.sums[0]
    s.bad = nonzero(s.sums[1])
    s.factors[0] = -s.scale


cdef inline vec cross_entropy_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    cdef vec share = entry.w * entry.t
    return only(nonzero(share), share * factors[0] / magnitude(entry.x))


cdef inline void labelled_cross_entropy_finish(const Constants* k, Sample* s) noexcept nogil:
    cdef vec negated_scale = -s.scale
    s.value = term(s.label_weight, splat(0) - floored_log(k, s.picked))
    s.bad = not_probability(s.picked)
    s.label_gradient = cross_entropy_emit(
        k, Entry(s.picked, splat(1), s.label_weight), &negated_scale
    )


cdef inline vec nll_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    terms[0] = term(entry.w * entry.t, entry.x)
    terms[1] = nan_if(outside(entry.t, 0, REAL_MAX), splat(0))
    return entry.x


cdef inline vec nll_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return term(entry.w * entry.t, factors[0])


cdef inline void labelled_nll_finish(const Constants* k, Sample* s) noexcept nogil:
    s.value = term(s.label_weight, splat(0) - s.picked)
    s.label_gradient = term(s.label_weight, -s.scale)


cdef inline vec zero_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return splat(0)


# The gradients of the plain functions: `x` is the forward output, and `t` the upstream gradient.

cdef inline void sum_as_factor_finish(const Constants* k, Sample* s) noexcept nogil:
    s.factors[0] = s.sums[0]


cdef inline vec log_softmax_grad_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    terms[0] = entry.t
    return entry.x


cdef inline vec log_softmax_grad_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    return mul_add(exp_any(entry.x), -factors[0], entry.t)


cdef inline vec softmax_grad_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    terms[0] = entry.t * entry.x
    return entry.x


cdef inline vec softmax_grad_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    return entry.x * (entry.t - factors[0])
