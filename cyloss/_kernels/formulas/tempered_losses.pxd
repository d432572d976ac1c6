# The losses of logits under a temperature or a cap.
from cyloss._kernels.formulas.dense_targets cimport (
    HALF_DISTANCE, dense_emit, dense_finish, dense_gradient, dense_terms, weighted_target,
)
from cyloss._kernels.formulas.exponentials cimport softmax_hessians
from cyloss._kernels.formulas.logits cimport (
    capped, capped_distance, distance_below_cap, tempered_distance, z_of,
)
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport SHIFT, Entry, Sample, Traits
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport (
    REAL_MAX, exp_nonpositive, log_nonnegative, magnitude, minimum, mul_add, real, splat, term, vec,
)
from cyloss._lowering cimport Constants
from cyloss._operations cimport (
    CAPPED, GENERAL, SOFTMAX_CROSS_ENTROPY, SOFTMAX_KL_DIVERGENCE, TEMPERED,
)


cdef inline vec tempered_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    return dense_terms(k, entry, tempered_distance(k, entry.x, top), terms)


cdef inline void tempered_finish(const Constants* k, Sample* s) noexcept nogil:
    dense_finish(k, s, tempered_distance, s.top * splat(k.inverse_temperature))


cdef inline vec kl_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    cdef vec log_target = log_nonnegative(minimum(splat(REAL_MAX / 8), magnitude(entry.t)))
    cdef vec e = tempered_terms(k, entry, top, terms)
    terms[HALF_DISTANCE] += term(entry.t, log_target * splat(0.5))
    return e


cdef inline vec capped_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    return dense_terms(k, entry, capped_distance(k, entry.x, top), terms)


cdef inline vec times_cap_slope(const Constants* k, vec gradient, vec x) noexcept nogil:
    """The slope, 1 - tanh^2, is sech^2. Applied a factor at a time, it never flushes too soon."""
    cdef vec e = exp_nonpositive(magnitude(x) * splat(-k.cap_rate / 2))
    cdef vec sech = (e + e) / mul_add(e, e, splat(1))
    return gradient * sech * sech


cdef inline void capped_finish(const Constants* k, Sample* s) noexcept nogil:
    s.factors[SHIFT] = capped(k, s.top)
    dense_finish(k, s, capped_distance, s.factors[SHIFT])
    s.label_gradient = times_cap_slope(k, s.label_gradient, s.picked)


cdef inline vec capped_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    cdef vec e = exp_nonpositive(z_of(distance_below_cap(k, entry.x, factors[SHIFT])))
    return times_cap_slope(k, dense_gradient(e, weighted_target(k, entry), factors), entry.x)


cdef inline bint tempered_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=5, keeps=True, dense=True, features=0),
        tempered_terms, tempered_finish, dense_emit,
    )


cdef inline bint kl_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=5, keeps=True, dense=True, features=0),
        kl_terms, tempered_finish, dense_emit,
    )


cdef inline bint capped_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=5, keeps=False, dense=True, features=0),
        capped_terms, capped_finish, capped_emit,
    )


cdef inline void find_tempered_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == SOFTMAX_CROSS_ENTROPY | TEMPERED:
        kernel.run_phase, kernel.emit_hessians = tempered_kernel, softmax_hessians
    elif code == SOFTMAX_KL_DIVERGENCE | GENERAL:
        kernel.run_phase = kl_kernel
    elif code == SOFTMAX_CROSS_ENTROPY | CAPPED and sizeof(real) == 8:
        kernel.run_phase = capped_kernel  # see works_in_double
