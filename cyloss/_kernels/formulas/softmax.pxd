# Computes the softmax, its logarithm, and their gradients.
from cyloss._kernels.formulas.exponentials cimport (
    PER_EXPONENTIAL, denominator_terms, exponential_emit, exponential_terms, rebase_exponentials,
    rest_of, tempered_exponential_terms,
)
from cyloss._kernels.formulas.logits cimport tempered_distance, z_of
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport SHIFT, Entry, Sample, Traits
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport (
    exp_any, exp_below, exp_nonpositive, log_one_plus, magnitude, maximum, mul_add, nonzero, only,
    splat, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport (
    GENERAL, LOG_SOFTMAX, LOG_SOFTMAX_GRAD, SOFTMAX, SOFTMAX_GRAD, TEMPERED,
)


cdef enum:  # log_softmax's factor
    LOG_TOTAL


cdef inline void softmax_finish(const Constants* k, Sample* s) noexcept nogil:
    s.factors[PER_EXPONENTIAL] = splat(1) / (splat(1) + rest_of(s))


cdef inline vec log_softmax_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    cdef vec z = splat(0), e = exp_below(entry.x, top, &z)
    return denominator_terms(z, maximum(exp_nonpositive(splat(k.floor)), e), terms)


cdef inline void log_softmax_finish(const Constants* k, Sample* s) noexcept nogil:
    s.factors[LOG_TOTAL] = log_one_plus(rest_of(s))


cdef inline vec log_softmax_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    return maximum(splat(k.floor), entry.x - factors[SHIFT]) - factors[LOG_TOTAL]


cdef inline vec tempered_log_softmax_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    entry.x = z_of(tempered_distance(k, entry.x, top))
    return log_softmax_terms(k, entry, splat(0), terms)


cdef inline vec tempered_log_softmax_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    cdef vec z = z_of(tempered_distance(k, entry.x, factors[SHIFT]))
    return maximum(splat(k.floor), z) - factors[LOG_TOTAL]


# In the gradients, `x` is the forward output and `t` the upstream gradient.

cdef enum:  # the gradients' sums; UPSTREAM is also their one factor
    UPSTREAM  # the sum of t for log_softmax, and of t x for softmax
    UPSTREAM_SIZE  # the sum of |t|


cdef inline void gradient_finish(const Constants* k, Sample* s) noexcept nogil:
    """Passes the sum to `emit`. A sample with no upstream gradient gets 0, even if x is NaN."""
    s.factors[UPSTREAM], s.scale = s.sums[UPSTREAM], only(nonzero(s.sums[UPSTREAM_SIZE]), s.scale)


cdef inline vec log_softmax_grad_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    terms[UPSTREAM], terms[UPSTREAM_SIZE] = entry.t, magnitude(entry.t)
    return entry.x


cdef inline vec log_softmax_grad_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    return mul_add(exp_any(entry.x), -factors[UPSTREAM], entry.t) * splat(k.inverse_temperature)


cdef inline vec softmax_grad_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    terms[UPSTREAM], terms[UPSTREAM_SIZE] = entry.t * entry.x, magnitude(entry.t)
    return entry.x


cdef inline vec softmax_grad_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    return entry.x * (entry.t - factors[UPSTREAM]) * splat(k.inverse_temperature)


cdef inline bint softmax_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=True, dense=False, features=0),
        exponential_terms, softmax_finish, exponential_emit,
    )


cdef inline bint log_softmax_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=False, dense=False, features=0),
        log_softmax_terms, log_softmax_finish, log_softmax_emit,
    )


cdef inline bint tempered_softmax_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=True, dense=False, features=0),
        tempered_exponential_terms, softmax_finish, exponential_emit,
    )


cdef inline bint tempered_log_softmax_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=False, dense=False, features=0),
        tempered_log_softmax_terms, log_softmax_finish, tempered_log_softmax_emit,
    )


cdef inline bint softmax_grad_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=False, sums=2, keeps=False, dense=True, features=0),
        softmax_grad_terms, gradient_finish, softmax_grad_emit,
    )


cdef inline bint log_softmax_grad_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=False, sums=2, keeps=False, dense=True, features=0),
        log_softmax_grad_terms, gradient_finish, log_softmax_grad_emit,
    )


cdef inline void find_softmax_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == SOFTMAX | GENERAL:
        kernel.run_phase, kernel.rebase = softmax_kernel, rebase_exponentials
    elif code == LOG_SOFTMAX | GENERAL:
        kernel.run_phase, kernel.rebase = log_softmax_kernel, rebase_exponentials
    elif code == SOFTMAX | TEMPERED:
        kernel.run_phase, kernel.rebase = tempered_softmax_kernel, rebase_exponentials
    elif code == LOG_SOFTMAX | TEMPERED:
        kernel.run_phase, kernel.rebase = tempered_log_softmax_kernel, rebase_exponentials
    elif code == SOFTMAX_GRAD | GENERAL:
        kernel.run_phase = softmax_grad_kernel
    elif code == LOG_SOFTMAX_GRAD | GENERAL:
        kernel.run_phase = log_softmax_grad_kernel
