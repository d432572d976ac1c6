# How far below the top a logit lies, as it is or under a temperature or a cap. That distance is
# halved, because between two finite logits it can overflow.
from libc.math cimport INFINITY

from cyloss._kernels.vector cimport (
    REAL_MAX, at_most, choose, equal, exp2_of_product, expm1_nonpositive, magnitude, maximum,
    minimum, mul_add, only, splat, times_sign_of, vec,
)
from cyloss._lowering cimport Constants


ctypedef vec (*HalfDistance)(const Constants* k, vec x, vec top) noexcept nogil


cdef inline vec plain_distance(const Constants* k, vec x, vec top) noexcept nogil:
    return mul_add(x, splat(-0.5), top * splat(0.5))


cdef inline vec z_of(vec half_distance) noexcept nogil:
    return splat(0) - (half_distance + half_distance)


cdef inline vec tempered_distance(const Constants* k, vec x, vec top) noexcept nogil:
    # exp magnifies each rounding here by up to 87, so the subtraction's is carried along.
    cdef vec a = top * splat(0.5), b = x * splat(-0.5), distance = a + b, taken = distance - a
    cdef vec lost = (a - (distance - taken)) + (b - taken)
    cdef vec factor = splat(k.inverse_temperature)
    cdef vec small = mul_add(distance, splat(k.inverse_temperature_low), lost * factor)
    return mul_add(distance, factor, only(at_most(magnitude(small), splat(REAL_MAX)), small))


cdef inline vec within_reach(const Constants* k, vec half_distance) noexcept nogil:
    """Of a plain distance: no longer than makes its odds 0, and so finite."""
    return minimum(splat(k.reach), half_distance)


cdef inline vec odds_of(const Constants* k, vec half_distance) noexcept nogil:
    """From a plain distance, the class's probability over the top's, at any temperature."""
    return exp2_of_product(within_reach(k, half_distance), splat(k.decay), splat(k.decay_low))


cdef inline vec capped(const Constants* k, vec x) noexcept nogil:
    """An infinite logit stays one, so that -inf still masks its class."""
    cdef vec m = expm1_nonpositive(magnitude(x) * splat(-k.cap_rate))
    cdef vec size = magnitude(splat(k.softcap) * m / (splat(2) + m))
    return choose(equal(magnitude(x), splat(INFINITY)), x, times_sign_of(size, x))


cdef inline vec distance_below_cap(const Constants* k, vec x, vec capped_top) noexcept nogil:
    return maximum(splat(0), plain_distance(k, capped(k, x), capped_top))


cdef inline vec capped_distance(const Constants* k, vec x, vec top) noexcept nogil:
    return distance_below_cap(k, x, capped(k, top))
