# Computes the softmax cross entropy under a temperature or a soft cap, and the KL divergence.
from cyloss._kernels.formulas.dense_targets cimport (
    HALF_DISTANCE, dense_emit, dense_finish, dense_gradient, dense_rebase, dense_terms,
    leave_only_label, targetless_emit, weighted_target,
)
from cyloss._kernels.formulas.exponentials cimport (
    add_exponential, softmax_hessians, tempered_exponential_terms,
)
from cyloss._kernels.formulas.logits cimport (
    capped, capped_distance, capped_distance_and_slope, tempered_distance, z_of,
)
from cyloss._kernels.formulas.small_caps cimport has_small_cap, small_cap_terms
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport SHIFT, Entry, Sample, Terms, Traits
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport (
    REAL_MAX, exp_nonpositive, log_nonnegative, magnitude, minimum, real, splat, term, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport (
    CAPPED, GENERAL, SOFTMAX_CROSS_ENTROPY, SOFTMAX_KL_DIVERGENCE, TEMPERED,
)


cdef inline vec tempered_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    return dense_terms(k, entry, tempered_distance(k, entry.x, top), terms)


cdef inline void tempered_finish(const Constants* k, Sample* s) noexcept nogil:
    cdef real slope = k.inverse_temperature
    dense_finish(k, s, tempered_distance, s.top * splat(slope), slope)


cdef inline vec kl_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    """Computes the cross entropy's terms plus t log(t), which makes the loss a KL divergence."""
    cdef vec log_target = log_nonnegative(minimum(splat(REAL_MAX / 8), magnitude(entry.t)))
    cdef vec e = tempered_terms(k, entry, top, terms)
    terms[HALF_DISTANCE] += term(entry.t, log_target * splat(0.5))
    return e


cdef inline vec capped_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    return dense_terms(k, entry, capped_distance(k, entry.x, top), terms)


cdef inline void capped_finish(const Constants* k, Sample* s) noexcept nogil:
    """Finishes a capped sample. The slope, which includes the temperature, differs by class."""
    cdef vec slope = splat(0)
    dense_finish(k, s, capped_distance, capped(k, s.top), 1)
    capped_distance_and_slope(k, s.picked, s.top, &slope)
    s.label_gradient *= slope


cdef inline vec capped_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    cdef vec slope = splat(0), half = capped_distance_and_slope(k, entry.x, factors[SHIFT], &slope)
    return dense_gradient(exp_nonpositive(z_of(half)), weighted_target(k, entry), factors) * slope


cdef inline void tempered_label_finish(const Constants* k, Sample* s) noexcept nogil:
    leave_only_label(s)
    tempered_finish(k, s)


cdef inline vec capped_label_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    """Sums the exponentials, and keeps each times its slope, as no target is subtracted later."""
    cdef vec slope = splat(0), half = capped_distance_and_slope(k, entry.x, top, &slope)
    return add_exponential(z_of(half), terms) * slope


cdef inline void capped_label_finish(const Constants* k, Sample* s) noexcept nogil:
    leave_only_label(s)
    capped_finish(k, s)


cdef inline bint tempered_label_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=True, dense=False, features=0),
        tempered_exponential_terms, tempered_label_finish, targetless_emit,
    )


cdef inline bint run_capped_labels(const Sweep* sweep, Phase phase, Terms terms) noexcept nogil:
    # `dense` makes a float32 along sweep take half a batch at a time, all that the registers hold.
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=True, dense=True, features=0),
        terms, capped_label_finish, targetless_emit,
    )


cdef inline bint capped_label_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_capped_labels(sweep, phase, capped_label_terms)


cdef inline bint small_cap_label_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_capped_labels(sweep, phase, small_cap_terms)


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


cdef inline void find_tempered_kernel(int code, const Constants* k, Kernel* kernel) noexcept nogil:
    if code == SOFTMAX_CROSS_ENTROPY | TEMPERED:
        kernel.run_phase, kernel.emit_hessians = tempered_kernel, softmax_hessians
        kernel.for_plain_labels, kernel.rebase = tempered_label_kernel, dense_rebase
    elif code == SOFTMAX_KL_DIVERGENCE | GENERAL:
        kernel.run_phase = kl_kernel
    elif code == SOFTMAX_CROSS_ENTROPY | CAPPED:
        kernel.run_phase, kernel.rebase = capped_kernel, dense_rebase
        kernel.for_plain_labels = capped_label_kernel
        if has_small_cap(k):
            kernel.for_plain_labels = small_cap_label_kernel
