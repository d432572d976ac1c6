# The logarithm of a sum of exponentials, with or without weights, and that sum's sign.
from libc.math cimport INFINITY, M_LN2

from cyloss._kernels.formulas.exponentials cimport add_exponential, rest_of
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport SECOND, Entry, Sample, Traits, zero_emit
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport (
    REAL_MAX, above_or_nan, choose, equal, exp_nonpositive, less, log_nonnegative, log_one_plus,
    magnitude, mask, maximum, minimum, nan_if, nonzero, only, real, splat, times_sign_of, unless,
    vec,
)
from cyloss._lowering cimport Constants
from cyloss._operations cimport GENERAL, LOGSUMEXP, TERM_WEIGHTS, WEIGHTED


cdef enum:  # the weighted sums
    BELOW_TOP
    AT_TOP
    SIZE_AT_TOP  # without their signs


cdef inline void set_signed_value(
    const Constants* k, Sample* s, vec value, vec total
) noexcept nogil:
    cdef vec sign = unless(equal(value, splat(-INFINITY)), times_sign_of(splat(1), total))
    s.value = nan_if(less(sign, splat(k.lowest_sign)), value)
    s.factors[SECOND] = nan_if(~equal(value, value), sign)


cdef inline vec logsumexp_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    # A finite shift spares an infinite row the NaN of inf - inf.
    top = minimum(splat(REAL_MAX), maximum(splat(-REAL_MAX), top))
    return add_exponential(minimum(splat(0), entry.x - top), terms)


cdef inline void logsumexp_finish(const Constants* k, Sample* s) noexcept nogil:
    set_signed_value(k, s, s.top + log_one_plus(rest_of(s)), splat(1))


cdef inline vec weighted_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    """An extreme weight hands some of its exponent to x, so that no term that counts is lost."""
    cdef real limit = 2.0 ** 42 if sizeof(real) == 4 else 2.0 ** 340
    cdef vec log_step = splat((84 if sizeof(real) == 4 else 680) * M_LN2), size = magnitude(entry.t)
    cdef mask is_tiny = less(size, splat(1 / limit)), is_huge = less(splat(limit), size)
    cdef vec weight = entry.t * choose(
        is_tiny, splat(limit * limit), choose(is_huge, splat(1 / (limit * limit)), splat(1))
    )
    cdef vec x = entry.x + (only(is_huge, log_step) - only(is_tiny, log_step))
    x = nan_if(above_or_nan(size, splat(REAL_MAX)), choose(nonzero(size), x, splat(-INFINITY)))
    terms[BELOW_TOP] = unless(equal(x, top), weight * exp_nonpositive(x - top))
    terms[AT_TOP] = only(equal(x, top), weight)
    terms[SIZE_AT_TOP] = magnitude(terms[AT_TOP])
    return x


cdef inline void weighted_finish(const Constants* k, Sample* s) noexcept nogil:
    cdef vec rest = s.sums[BELOW_TOP], ties = s.sums[AT_TOP], total = ties + rest
    cdef mask is_slight = less(magnitude(rest + rest), magnitude(ties))
    cdef vec value = s.top + log_nonnegative(magnitude(choose(is_slight, ties, total)))
    cdef mask has_both_infinities = (
        equal(s.top, splat(INFINITY)) & less(magnitude(ties), s.sums[SIZE_AT_TOP])
    )
    value += log_one_plus(only(is_slight, rest / ties))
    set_signed_value(k, s, nan_if(has_both_infinities, value), total)


cdef inline bint logsumexp_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=False, dense=False, features=0),
        logsumexp_terms, logsumexp_finish, zero_emit,
    )


cdef inline bint weighted_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase,
        Traits(needs_top=True, sums=3, keeps=False, dense=True, features=TERM_WEIGHTS),
        weighted_terms, weighted_finish, zero_emit,
    )


cdef inline void find_logsumexp_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == LOGSUMEXP | GENERAL:
        kernel.run_phase = logsumexp_kernel
    elif code == LOGSUMEXP | WEIGHTED:
        kernel.run_phase = weighted_kernel
