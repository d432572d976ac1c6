# Computes the entropy of a softmax, alone or with a label's log-probability and rank, and their
# gradients. The entropy is log(1 + rest) plus the mean distance below the top. Neither is negative,
# so they never cancel.
from cyloss._kernels.formulas.exponentials cimport (
    TOTAL, add_exponential, add_odds, rebase_exponentials, rest_of,
)
from cyloss._kernels.formulas.logits cimport (
    HalfDistance, capped_distance, capped_distance_and_slope, clamped, odds_of, plain_distance,
    tempered_distance, z_of,
)
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport (
    LABEL_LOGIT, RANK, SECOND, SHIFT, Entry, Sample, Traits, zero_emit,
)
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport (
    choose, equal, exp_nonpositive, less, log_one_plus, magnitude, mask, mul_add, nonzero, only,
    real, splat, term, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport (
    CAPPED, GENERAL, LABEL_SCORES, LABEL_SCORES_GRAD, RANKS, SECOND_UPSTREAM, SOFTMAX_ENTROPY,
)


cdef enum:  # the sums, after those of the exponentials
    HALF_SPREAD = TOTAL + 1  # each half distance times its exponential
    AHEAD  # the number of classes that a stable descending sort puts before the label

cdef enum:  # the gradients' factors
    HALF_MEAN
    PER_HALF_DISTANCE
    PER_ODDS  # the log-probability's part


cdef inline vec tempered_clamped(const Constants* k, vec half_distance) noexcept nogil:
    return clamped(k, half_distance) * splat(k.inverse_temperature)


cdef inline vec half_mean_of(const Sample* s) noexcept nogil:
    return s.sums[HALF_SPREAD] / (splat(1) + rest_of(s))


cdef inline vec entropy_of(const Sample* s) noexcept nogil:
    return log_one_plus(rest_of(s)) + splat(2) * half_mean_of(s)


cdef inline vec entropy_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    cdef vec half = plain_distance(k, entry.x, top)
    terms[HALF_SPREAD] = add_odds(k, half, terms) * tempered_clamped(k, half)
    return entry.x


cdef inline void entropy_rebase(const vec* lone, vec own_top, vec top, vec* sums) noexcept nogil:
    sums[HALF_SPREAD] = lone[TOTAL] * sums[HALF_SPREAD] + lone[HALF_SPREAD] * sums[TOTAL]
    rebase_exponentials(lone, own_top, top, sums)


cdef inline void entropy_finish(const Constants* k, Sample* s) noexcept nogil:
    s.value, s.factors[HALF_MEAN] = entropy_of(s), half_mean_of(s)
    s.factors[PER_HALF_DISTANCE] = (
        s.scale * splat(2 * k.inverse_temperature) / (splat(1) + rest_of(s))
    )


cdef inline vec entropy_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    cdef vec half = plain_distance(k, entry.x, factors[SHIFT])
    cdef vec beyond_mean = tempered_clamped(k, half) - factors[HALF_MEAN]
    return odds_of(k, half) * beyond_mean * factors[PER_HALF_DISTANCE]


cdef inline vec count_if_ahead(Entry entry) noexcept nogil:
    """Returns 1 where the class ranks ahead of the label, and 0 elsewhere.

    The logits are compared as given, since a cap or a temperature could round them together.
    """
    cdef vec picked = entry.stats[LABEL_LOGIT]
    cdef mask is_ahead = less(picked, entry.x) | entry.precedes & equal(picked, entry.x)
    return only(is_ahead, splat(1))


cdef inline void rank_label(const Constants* k, Sample* s, HalfDistance distance) noexcept nogil:
    """Sets the label's log-probability as the value, with the entropy and the label's rank."""
    cdef mask counts = nonzero(s.scale)
    s.value = z_of(distance(k, s.picked, s.top)) - log_one_plus(rest_of(s))
    s.factors[SECOND] = only(counts, entropy_of(s))
    s.factors[RANK] = choose(counts & equal(s.value, s.value), s.sums[AHEAD], splat(-1))


cdef inline vec scores_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    terms[AHEAD] = count_if_ahead(entry)
    return entropy_terms(k, entry, top, terms)


cdef inline void scores_finish(const Constants* k, Sample* s) noexcept nogil:
    rank_label(k, s, tempered_distance)


cdef inline vec capped_entropy_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    cdef vec half = capped_distance(k, entry.x, top)
    terms[HALF_SPREAD] = term(add_exponential(z_of(half), terms), half)
    return entry.x


cdef inline vec capped_scores_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    terms[AHEAD] = count_if_ahead(entry)
    return capped_entropy_terms(k, entry, top, terms)


cdef inline void capped_scores_finish(const Constants* k, Sample* s) noexcept nogil:
    rank_label(k, s, capped_distance)


# The gradient of `scale * log_prob + second_scale * entropy`.

cdef inline void set_gradient_factors(Sample* s, real slope, vec odds, vec half) noexcept nogil:
    """Sets the factors, and the gradient at the label, which has these odds and half distance."""
    cdef vec rest = rest_of(s), per_total = splat(slope) / (splat(1) + rest)
    s.factors[HALF_MEAN], s.factors[PER_ODDS] = half_mean_of(s), -s.scale * per_total
    s.factors[PER_HALF_DISTANCE] = s.second_scale * (per_total + per_total)
    s.label_gradient = s.scale * per_total * (splat(1) - odds + rest) + (
        term(odds, half - s.factors[HALF_MEAN]) * s.factors[PER_HALF_DISTANCE]
    )
    s.scale = magnitude(s.scale) + magnitude(s.second_scale)  # now only whether the sample counts


cdef inline vec gradient_over_odds(vec half, const vec* factors) noexcept nogil:
    return mul_add(half - factors[HALF_MEAN], factors[PER_HALF_DISTANCE], factors[PER_ODDS])


cdef inline void gradient_finish(const Constants* k, Sample* s) noexcept nogil:
    cdef vec half = plain_distance(k, s.picked, s.top)
    set_gradient_factors(s, k.inverse_temperature, odds_of(k, half), tempered_clamped(k, half))


cdef inline vec gradient_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    cdef vec half = plain_distance(k, entry.x, factors[SHIFT])
    return odds_of(k, half) * gradient_over_odds(tempered_clamped(k, half), factors)


cdef inline void capped_gradient_finish(const Constants* k, Sample* s) noexcept nogil:
    """The cap's slope, which includes the temperature, differs by class."""
    cdef vec slope = splat(0), half = capped_distance_and_slope(k, s.picked, s.top, &slope)
    set_gradient_factors(s, 1, exp_nonpositive(z_of(half)), half)
    s.label_gradient *= slope


cdef inline vec capped_gradient_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    cdef vec slope = splat(0), half = capped_distance_and_slope(k, entry.x, factors[SHIFT], &slope)
    cdef vec odds = exp_nonpositive(z_of(half))
    return odds * gradient_over_odds(only(nonzero(odds), half), factors) * slope


cdef inline bint entropy_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=3, keeps=False, dense=False, features=0),
        entropy_terms, entropy_finish, entropy_emit,
    )


cdef inline bint scores_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=4, keeps=False, dense=False, features=RANKS),
        scores_terms, scores_finish, zero_emit,
    )


cdef inline bint capped_scores_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=4, keeps=False, dense=False, features=RANKS),
        capped_scores_terms, capped_scores_finish, zero_emit,
    )


cdef inline bint gradient_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase,
        Traits(needs_top=True, sums=3, keeps=False, dense=False, features=SECOND_UPSTREAM),
        entropy_terms, gradient_finish, gradient_emit,
    )


cdef inline bint capped_gradient_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase,
        Traits(needs_top=True, sums=3, keeps=False, dense=False, features=SECOND_UPSTREAM),
        capped_entropy_terms, capped_gradient_finish, capped_gradient_emit,
    )


cdef inline void find_entropy_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == SOFTMAX_ENTROPY | GENERAL:
        kernel.run_phase = entropy_kernel
    elif code == LABEL_SCORES | GENERAL:
        kernel.run_phase, kernel.rebase = scores_kernel, entropy_rebase
    elif code == LABEL_SCORES | CAPPED:
        kernel.run_phase, kernel.rebase = capped_scores_kernel, entropy_rebase
    elif code == LABEL_SCORES_GRAD | GENERAL:
        kernel.run_phase, kernel.rebase = gradient_kernel, entropy_rebase
    elif code == LABEL_SCORES_GRAD | CAPPED:
        kernel.run_phase, kernel.rebase = capped_gradient_kernel, entropy_rebase
