# Computes how far a logit lies below the top: as given, under a temperature, or under a soft cap.
# Every "distance" here is half of top - x, because the whole can overflow between finite logits.
from libc.math cimport INFINITY

from cyloss._kernels.vector cimport (
    REAL_MAX, at_most, choose, equal, exp2_of_product, half_gap_under_cap, magnitude, maximum,
    minimum, mul_add, only, splat, vec,
)
from cyloss._core.lowering cimport Constants


ctypedef vec (*HalfDistance)(const Constants* k, vec x, vec top) noexcept nogil


cdef inline vec plain_distance(const Constants* k, vec x, vec top) noexcept nogil:
    return mul_add(x, splat(-0.5), top * splat(0.5))


cdef inline vec z_of(vec half_distance) noexcept nogil:
    """Returns z, the logit minus the top, from the half distance. A tie gives +0."""
    return splat(0) - (half_distance + half_distance)


cdef inline vec tempered_distance(const Constants* k, vec x, vec top) noexcept nogil:
    # exp magnifies each rounding here by up to 87, so the subtraction's is carried along.
    cdef vec a = top * splat(0.5), b = x * splat(-0.5), distance = a + b, taken = distance - a
    cdef vec lost = (a - (distance - taken)) + (b - taken)
    cdef vec factor = splat(k.inverse_temperature)
    cdef vec small = mul_add(distance, splat(k.inverse_temperature_low), lost * factor)
    return mul_add(distance, factor, only(at_most(magnitude(small), splat(REAL_MAX)), small))


cdef inline vec clamped(const Constants* k, vec half_distance) noexcept nogil:
    """Limits a plain distance to the finite value at which its odds reach 0."""
    return minimum(splat(k.reach), half_distance)


cdef inline vec odds_of(const Constants* k, vec half_distance) noexcept nogil:
    """Returns a class's probability over the top's at any temperature, from a plain distance."""
    return exp2_of_product(clamped(k, half_distance), splat(k.decay), splat(k.decay_low))


cdef inline vec capped_distance_and_slope(
    const Constants* k, vec x, vec top, vec* slope
) noexcept nogil:
    """Returns the distance between capped logits, and sets `slope` to the cap's derivative at x.

    An infinite logit is not capped, so that -inf still masks its class.
    """
    cdef vec half = maximum(splat(0), half_gap_under_cap(x, top, k.softcap, k.cap_rate, slope))
    return choose(equal(x, splat(-INFINITY)), splat(INFINITY), half) + (top - top)


cdef inline vec capped_distance(const Constants* k, vec x, vec top) noexcept nogil:
    cdef vec unused = splat(0)
    return capped_distance_and_slope(k, x, top, &unused)


cdef inline vec capped(const Constants* k, vec x) noexcept nogil:
    """Returns the logit after the cap and the temperature."""
    cdef vec unused = splat(0)
    return half_gap_under_cap(splat(0), x, k.softcap, k.cap_rate, &unused) * splat(2)
