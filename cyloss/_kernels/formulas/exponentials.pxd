# Sums the exponentials of a softmax, and computes the Hessian that its losses share.
#
# With z = x - top, the denominator sum(exp(z)) is kept as 1 + rest, where 1 is the top's own term.
# A confident sample's loss is log1p(rest), whose digits a sum that includes the 1 would lose.
from cyloss._kernels.formulas.logits cimport odds_of, plain_distance
from cyloss._kernels.loops.class_formulas cimport Entry, Sample
from cyloss._kernels.loops.phases cimport emit_hessians
from cyloss._kernels.loops.sample_state cimport Sweep
from cyloss._kernels.vector cimport (
    choose, exp_below, exp_nonpositive, less, mul_add, only, only_if_negative, splat, vec,
)
from cyloss._core.lowering cimport Constants


cdef enum:  # the sums, of e = exp(x - top)
    BELOW_TOP  # without the classes that tie for the top
    TOTAL

cdef enum:  # the factor
    PER_EXPONENTIAL  # multiplies e to give the result


cdef inline vec denominator_terms(vec z, vec e, vec* terms) noexcept nogil:
    terms[BELOW_TOP], terms[TOTAL] = only_if_negative(z, e), e
    return e


cdef inline vec add_exponential(vec z, vec* terms) noexcept nogil:
    return denominator_terms(z, exp_nonpositive(z), terms)


cdef inline vec add_odds(const Constants* k, vec half_distance, vec* terms) noexcept nogil:
    cdef vec e = odds_of(k, half_distance)
    terms[BELOW_TOP], terms[TOTAL] = only(less(splat(0), half_distance), e), e
    return e


cdef inline vec rest_in(const vec* sums) noexcept nogil:
    """Returns the rest: BELOW_TOP, or TOTAL - 1 where that is large, as when classes tie."""
    return choose(less(sums[TOTAL], splat(1.75)), sums[BELOW_TOP], sums[TOTAL] - splat(1))


cdef inline vec rest_of(const Sample* s) noexcept nogil:
    return rest_in(s.sums)


cdef inline void rebase_exponentials(
    const vec* lone, vec own_top, vec top, vec* sums
) noexcept nogil:
    """The classes at a block's own top join BELOW_TOP, unless they tie for the whole top."""
    cdef vec tie = lone[TOTAL] - lone[BELOW_TOP]
    sums[BELOW_TOP] = lone[BELOW_TOP] * sums[TOTAL] + tie * sums[BELOW_TOP]
    sums[TOTAL] *= lone[TOTAL]


cdef inline vec exponential_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    cdef vec z = splat(0), e = exp_below(entry.x, top, &z)
    return denominator_terms(z, e, terms)


cdef inline vec tempered_exponential_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    return add_odds(k, plain_distance(k, entry.x, top), terms)


cdef inline vec exponential_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    return entry.x * factors[PER_EXPONENTIAL]


# Every loss of a softmax p has the Hessian a p (1 - p) + b p^2.

cdef enum:  # the curvatures
    REST
    SCALED_A  # a / total^2
    SCALED_B  # b miss / total^2, where the factor `miss` (see focal.pxd) keeps b in range
    INVERSE_MISS


cdef inline void set_curvatures(
    Sample* s, vec a, vec b_times_miss, vec inverse_miss
) noexcept nogil:
    """Stores the coefficients a and b of the sample's Hessian for `softmax_hessian`."""
    cdef vec rest = rest_of(s), total = splat(1) + rest
    s.curvatures[REST], s.curvatures[INVERSE_MISS] = rest, inverse_miss
    s.curvatures[SCALED_A] = a / (total * total)
    s.curvatures[SCALED_B] = b_times_miss / (total * total)


cdef inline vec softmax_hessian(const Constants* k, vec e, const vec* curvatures) noexcept nogil:
    cdef vec over_e = mul_add(
        curvatures[SCALED_A], splat(1) - e + curvatures[REST],
        curvatures[SCALED_B] * (e * curvatures[INVERSE_MISS]),
    )
    return e * over_e * splat(k.last_hessian_factor)


cdef inline void softmax_hessians(const Sweep* sweep) noexcept nogil:
    emit_hessians(sweep, softmax_hessian)
