# Computes the softmax cross entropy of logits that have no temperature and no cap.
from cyloss._kernels.formulas.dense_targets cimport (
    dense_emit, dense_finish, dense_rebase, dense_terms,
)
from cyloss._kernels.formulas.exponentials cimport (
    PER_EXPONENTIAL, exponential_emit, exponential_terms, rebase_exponentials, rest_of,
    set_curvatures, softmax_hessian, softmax_hessians,
)
from cyloss._kernels.formulas.logits cimport plain_distance
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport Entry, Sample, Traits
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport exp_nonpositive, log_one_plus, splat, term, vec
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport GENERAL, LABELLED, SOFTMAX_CROSS_ENTROPY


cdef inline void labelled_finish(const Constants* k, Sample* s) noexcept nogil:
    """Computes the loss log(1 + rest) - z of the label, and the factors of its derivatives."""
    cdef vec rest = rest_of(s), z = s.picked - s.top, e = exp_nonpositive(z)
    s.value = term(s.label_weight, log_one_plus(rest) - z)
    s.scale = term(s.label_weight, s.scale)
    s.factors[PER_EXPONENTIAL] = s.scale / (splat(1) + rest)
    s.label_gradient = (e - splat(1) - rest) * s.factors[PER_EXPONENTIAL]
    set_curvatures(s, s.scale, splat(0), splat(0))
    s.label_hessian = softmax_hessian(k, e, s.curvatures)


cdef inline vec plain_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    return dense_terms(k, entry, plain_distance(k, entry.x, top), terms)


cdef inline void plain_finish(const Constants* k, Sample* s) noexcept nogil:
    dense_finish(k, s, plain_distance, s.top, 1)


cdef inline bint labelled_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=True, dense=False, features=0),
        exponential_terms, labelled_finish, exponential_emit,
    )


cdef inline bint plain_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=5, keeps=True, dense=True, features=0),
        plain_terms, plain_finish, dense_emit,
    )


cdef inline void find_softmax_loss_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == SOFTMAX_CROSS_ENTROPY | LABELLED:
        kernel.run_phase, kernel.emit_hessians = labelled_kernel, softmax_hessians
        kernel.rebase = rebase_exponentials
    elif code == SOFTMAX_CROSS_ENTROPY | GENERAL:
        kernel.run_phase, kernel.emit_hessians = plain_kernel, softmax_hessians
        kernel.rebase = dense_rebase
