# Applies a soft cap of up to 64 in float32, which is much faster than vector_cap.h's double.
#
# The capped logit, times log2(e), is kept as `high + low`. `high` is a whole number, so the
# difference of two is exact, and only the smaller part has an error.
# - For |x| < edge, a little over the cap, it is x * rate + x * series(x^2).
# - Otherwise it is bound * (1 - 2 e / (1 + e)) with the sign of x, where
#   e = exp(-2 |x| / (softcap * temperature)).
from libc.math cimport INFINITY

from cyloss._kernels.formulas.exponentials cimport BELOW_TOP, TOTAL
from cyloss._kernels.loops.class_formulas cimport Entry
from cyloss._kernels.vector cimport (
    HAS_FMA, any_lane, at_most, choose, equal, exp2_of_sum, less, lifted_exp2_of_product,
    magnitude, mask, minimum, mul_add, only, real, splat, times_sign_of, vec,
)
from cyloss._core.caps cimport CAP_TERMS
from cyloss._core.lowering cimport Constants


cdef enum:
    # e is computed times 2^this, so that it is not flushed before 1 / temperature scales it up.
    LIFT_OF_DECAY = 20

ctypedef struct Capped:
    vec high, low
    vec slope  # the derivative of the capped logit, after the temperature


cdef inline bint has_small_cap(const Constants* k) noexcept nogil:
    """Whether the cap can be applied in float32. The formulas need fused multiply-adds."""
    return HAS_FMA and sizeof(real) == 4 and k.cap.edge != 0


cdef inline vec nearest_whole(vec a, vec b) noexcept nogil:
    """Rounds a * b to a whole number."""
    cdef vec rounder = splat(1.5 * 2 ** 23)
    return mul_add(a, b, rounder) - rounder


cdef inline Capped within_edge(const Constants* k, vec x) noexcept nogil:
    """Caps a logit that lies within the edge, by the series."""
    cdef vec rate = splat(k.cap.rate), series = splat(k.cap.series[CAP_TERMS - 1]), whole
    cdef Capped y
    cdef int i
    for i in range(2, CAP_TERMS + 1):
        series = mul_add(series, x * x, splat(k.cap.series[CAP_TERMS - i]))
    y.high = nearest_whole(x, rate)
    y.low = mul_add(x, series, mul_add(x, rate, -y.high))
    whole = y.high + y.low
    y.slope = mul_add(
        whole * whole, splat(-k.cap.inverse_square_bound * k.inverse_temperature),
        splat(k.inverse_temperature),
    )
    return y


cdef inline Capped beyond_edge(const Constants* k, vec x) noexcept nogil:
    """Caps a logit that lies beyond the edge. An infinite one stays so, and -inf still masks."""
    cdef vec size = minimum(splat(-(127 + LIFT_OF_DECAY) / k.cap.decay), magnitude(x))
    cdef vec lifted = lifted_exp2_of_product(
        size, splat(k.cap.decay), splat(k.cap.decay_low), LIFT_OF_DECAY
    )
    cdef real unlift = 1.0 / (1 << LIFT_OF_DECAY)
    cdef vec e = lifted * splat(unlift), inverse = splat(1) / (splat(1) + e)
    cdef vec bound = splat(k.cap.bound), high = nearest_whole(bound, splat(1))
    cdef vec low = mul_add(
        splat(-2) * bound, mul_add(-e, e * inverse, e), (bound - high) + splat(k.cap.bound_low)
    )
    cdef Capped y
    y.high = choose(equal(magnitude(x), splat(INFINITY)), x, times_sign_of(high, x))
    y.low = times_sign_of(low, x)
    y.slope = lifted * splat(4 * unlift * k.inverse_temperature) * (inverse * inverse)
    return y


cdef inline Capped capped_in_float(const Constants* k, vec x, bint may_branch) noexcept nogil:
    """Caps any logit. If `may_branch`, it skips the outer formula when no lane needs that."""
    cdef mask is_beyond = at_most(splat(k.cap.edge), magnitude(x))
    cdef Capped outer, y = within_edge(k, x)
    if not may_branch or any_lane(is_beyond):
        outer = beyond_edge(k, x)
        y.high, y.low = choose(is_beyond, outer.high, y.high), choose(is_beyond, outer.low, y.low)
        y.slope = choose(is_beyond, outer.slope, y.slope)
    return y


cdef inline vec small_cap_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    """Sums the exponentials, and keeps each times its slope, as `capped_label_terms` does."""
    # The top is capped without a branch, so that the compiler can hoist it out of the row's loop.
    cdef Capped peak = capped_in_float(k, top, False), own = capped_in_float(k, entry.x, True)
    cdef vec e = exp2_of_sum(own.high - peak.high, own.low - peak.low)
    terms[BELOW_TOP], terms[TOTAL] = only(less(entry.x, top), e), e
    return e * own.slope
