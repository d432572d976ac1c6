# Computes the logarithm of a sum of exponentials, with or without weights. It also gives the sum's
# sign, and the logarithm's gradient, which is each term's share of the sum.
from libc.math cimport INFINITY, M_LN2

from cyloss._kernels.formulas.exponentials cimport add_exponential, rebase_exponentials, rest_of
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport SECOND, SHIFT, Entry, Sample, Traits
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport (
    REAL_MAX, above_or_nan, any_lane, at_most, choose, equal, exp_any, exp_below, exp_nonpositive,
    less, log_nonnegative, log_one_plus, magnitude, mask, maximum, minimum, nan_if, nonzero, only,
    real, splat, times_sign_of, unless, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport GENERAL, LOGSUMEXP, TERM_WEIGHTS, WEIGHTED


cdef enum:  # the weighted sums
    BELOW_TOP
    AT_TOP
    SIZE_AT_TOP  # AT_TOP with the weights' signs dropped

cdef enum:  # the gradient's factors
    INVERSE_TOTAL = SECOND + 1
    UPSTREAM

# A term of the weighted sum, as weight * exp(x).
ctypedef struct Summand:
    vec x, weight


cdef inline void set_results(const Constants* k, Sample* s, vec value, vec total) noexcept nogil:
    """Sets the value, the sign and the gradient's factors.

    `total` is the sum divided by exp(top). A value that is not finite has a gradient of NaN.
    """
    cdef vec sign = unless(equal(value, splat(-INFINITY)), times_sign_of(splat(1), total))
    s.value = nan_if(less(sign, splat(k.lowest_sign)), value)
    s.factors[SECOND] = nan_if(~equal(value, value), sign)
    s.factors[INVERSE_TOTAL], s.factors[UPSTREAM] = splat(1) / total + (s.value - s.value), s.scale


cdef inline vec logsumexp_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    # A finite shift spares an infinite row the NaN of inf - inf.
    top = minimum(splat(REAL_MAX), maximum(splat(-REAL_MAX), top))
    return add_exponential(minimum(splat(0), entry.x - top), terms)


cdef inline void logsumexp_finish(const Constants* k, Sample* s) noexcept nogil:
    set_results(k, s, s.top + log_one_plus(rest_of(s)), splat(1) + rest_of(s))


cdef inline vec logsumexp_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    cdef vec unused = splat(0)
    return exp_below(entry.x, factors[SHIFT], &unused) * factors[INVERSE_TOTAL] * factors[UPSTREAM]


cdef inline Summand balanced(Entry entry) noexcept nogil:
    """Returns the entry's term, with part of an extreme weight's exponent moved into x.

    The largest x then belongs to a term that counts, and the sum stays in range.
    """
    cdef real limit = 2.0 ** 42 if sizeof(real) == 4 else 2.0 ** 340
    cdef real bound = 2.0 ** 110 if sizeof(real) == 4 else 2.0 ** 990
    cdef vec log_step = splat((84 if sizeof(real) == 4 else 680) * M_LN2), size = magnitude(entry.t)
    cdef mask is_tiny = less(size, splat(1 / limit)) & nonzero(size)
    cdef mask is_huge = less(splat(limit), size)
    cdef vec step = only(is_huge, log_step) - only(is_tiny, log_step), x = entry.x + step
    cdef vec weight = entry.t, taken, lost
    if any_lane(is_tiny | is_huge):
        # A large x absorbs some or all of the step, and the weight takes back what was lost.
        taken = x - entry.x
        lost = (entry.x - (x - taken)) + (step - taken)
        weight = size * choose(
            is_tiny, splat(limit * limit), choose(is_huge, splat(1 / (limit * limit)), splat(1))
        ) * exp_any(only(at_most(magnitude(x), splat(REAL_MAX)), lost))
        weight = minimum(splat(bound), maximum(splat(1 / bound), weight))
        weight = only(nonzero(size), times_sign_of(weight, entry.t))
    x = nan_if(above_or_nan(size, splat(REAL_MAX)), choose(nonzero(size), x, splat(-INFINITY)))
    return Summand(x, weight)


cdef inline vec root_of_odds(Summand summand, vec top) noexcept nogil:
    """Returns exp((x - top) / 2), as its square may underflow where weight * square does not."""
    return exp_nonpositive((summand.x - top) * splat(0.5))


cdef inline vec weighted_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    cdef Summand summand = balanced(entry)
    cdef vec root = root_of_odds(summand, top)
    terms[BELOW_TOP] = unless(equal(summand.x, top), summand.weight * root * root)
    terms[AT_TOP] = only(equal(summand.x, top), summand.weight)
    terms[SIZE_AT_TOP] = magnitude(terms[AT_TOP])
    return summand.x


cdef inline void weighted_rebase(const vec* lone, vec own_top, vec top, vec* sums) noexcept nogil:
    cdef vec root = root_of_odds(Summand(own_top, splat(1)), top)
    cdef mask ties = equal(own_top, top)
    sums[BELOW_TOP] = choose(ties, sums[BELOW_TOP], (sums[BELOW_TOP] + sums[AT_TOP]) * root * root)
    sums[AT_TOP], sums[SIZE_AT_TOP] = only(ties, sums[AT_TOP]), only(ties, sums[SIZE_AT_TOP])


cdef inline void weighted_finish(const Constants* k, Sample* s) noexcept nogil:
    cdef vec rest = s.sums[BELOW_TOP], ties = s.sums[AT_TOP], total = ties + rest
    cdef mask is_slight = less(magnitude(rest + rest), magnitude(ties))
    cdef vec value = s.top + log_nonnegative(magnitude(choose(is_slight, ties, total)))
    cdef mask has_both_infinities = (
        equal(s.top, splat(INFINITY)) & less(magnitude(ties), s.sums[SIZE_AT_TOP])
    )
    value += log_one_plus(only(is_slight, rest / ties))
    set_results(k, s, nan_if(has_both_infinities, value), total)


cdef inline vec weighted_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    cdef Summand summand = balanced(entry)
    cdef vec root = root_of_odds(summand, factors[SHIFT])
    cdef vec share = (summand.weight * root) * (root * factors[INVERSE_TOTAL])
    return only(nonzero(entry.t), share * factors[UPSTREAM])


cdef inline bint logsumexp_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=False, dense=False, features=0),
        logsumexp_terms, logsumexp_finish, logsumexp_emit,
    )


cdef inline bint weighted_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase,
        Traits(needs_top=True, sums=3, keeps=False, dense=True, features=TERM_WEIGHTS),
        weighted_terms, weighted_finish, weighted_emit,
    )


cdef inline void find_logsumexp_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == LOGSUMEXP | GENERAL:
        kernel.run_phase, kernel.rebase = logsumexp_kernel, rebase_exponentials
    elif code == LOGSUMEXP | WEIGHTED:
        kernel.run_phase, kernel.rebase = weighted_kernel, weighted_rebase
