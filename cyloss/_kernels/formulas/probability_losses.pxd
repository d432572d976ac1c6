# Computes the cross entropy of probabilities, and of log-probabilities (`nll_loss`).
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport Entry, Sample, Traits, entry_of, zero_emit
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport (
    FLUSH_EDGE, REAL_MAX, exp_nonpositive, exp_subnormal, less, log_probability, magnitude, mask,
    maximum, nan_if, nonzero, only, outside, splat, term, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport CROSS_ENTROPY, GENERAL, LABELLED, NLL_LOSS


cdef enum:  # the sums
    LOG_LIKELIHOOD
    BAD_ENTRIES  # NaN if any target or probability is invalid, or else 0

cdef enum:  # the factors
    NEGATED_SCALE
    LEAST_PROBABILITY


cdef inline vec floored_log(const Constants* k, vec p) noexcept nogil:
    return maximum(splat(k.floor), log_probability(p))


cdef inline vec least_probability(const Constants* k) noexcept nogil:
    """Returns exp(floor), the lower bound of the probability that the gradient divides by."""
    if k.floor < 2 * FLUSH_EDGE:  # as by default
        return splat(0)
    if k.floor < FLUSH_EDGE:
        return exp_subnormal(splat(k.floor))
    return exp_nonpositive(splat(k.floor))


cdef inline mask not_probability(vec p) noexcept nogil:
    """Allows for rounding above 1. A value further out is usually a logit."""
    return less(p, splat(0)) | less(splat(1.01), p)


cdef inline vec cross_entropy_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    terms[LOG_LIKELIHOOD] = term(entry.w * entry.t, floored_log(k, entry.x))
    terms[BAD_ENTRIES] = nan_if(outside(entry.t, 0, REAL_MAX) | not_probability(entry.x), splat(0))
    return entry.x


cdef inline void weighted_sum_finish(const Constants* k, Sample* s) noexcept nogil:
    s.value = splat(0) - s.sums[LOG_LIKELIHOOD]
    s.bad = nonzero(s.sums[BAD_ENTRIES])
    s.factors[NEGATED_SCALE] = -s.scale


cdef inline void cross_entropy_finish(const Constants* k, Sample* s) noexcept nogil:
    weighted_sum_finish(k, s)
    s.factors[LEAST_PROBABILITY] = least_probability(k)


cdef inline vec cross_entropy_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    cdef vec target = entry.w * entry.t, p = maximum(factors[LEAST_PROBABILITY], magnitude(entry.x))
    return only(nonzero(target), target * factors[NEGATED_SCALE] / p)


cdef inline void labelled_cross_entropy_finish(const Constants* k, Sample* s) noexcept nogil:
    s.factors[NEGATED_SCALE], s.factors[LEAST_PROBABILITY] = -s.scale, least_probability(k)
    s.value = term(s.label_weight, splat(0) - floored_log(k, s.picked))
    s.bad = not_probability(s.picked)
    s.label_gradient = cross_entropy_emit(
        k, entry_of(s.picked, splat(1), s.label_weight), s.factors
    )


cdef inline vec nll_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    terms[LOG_LIKELIHOOD] = term(entry.w * entry.t, entry.x)
    terms[BAD_ENTRIES] = nan_if(outside(entry.t, 0, REAL_MAX), splat(0))
    return entry.x


cdef inline vec nll_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return term(entry.w * entry.t, factors[NEGATED_SCALE])


cdef inline void labelled_nll_finish(const Constants* k, Sample* s) noexcept nogil:
    s.value = term(s.label_weight, splat(0) - s.picked)
    s.label_gradient = term(s.label_weight, -s.scale)


cdef inline bint cross_entropy_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=False, sums=2, keeps=False, dense=True, features=0),
        cross_entropy_terms, cross_entropy_finish, cross_entropy_emit,
    )


cdef inline bint labelled_cross_entropy_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=False, sums=0, keeps=False, dense=False, features=0),
        NULL, labelled_cross_entropy_finish, zero_emit,
    )


cdef inline bint nll_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=False, sums=2, keeps=False, dense=True, features=0),
        nll_terms, weighted_sum_finish, nll_emit,
    )


cdef inline bint labelled_nll_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=False, sums=0, keeps=False, dense=False, features=0),
        NULL, labelled_nll_finish, zero_emit,
    )


cdef inline void find_probability_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == CROSS_ENTROPY | GENERAL:
        kernel.run_phase = cross_entropy_kernel
    elif code == CROSS_ENTROPY | LABELLED:
        kernel.run_phase = labelled_cross_entropy_kernel
    elif code == NLL_LOSS | GENERAL:
        kernel.run_phase = nll_kernel
    elif code == NLL_LOSS | LABELLED:
        kernel.run_phase = labelled_nll_kernel
