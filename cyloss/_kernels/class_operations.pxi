# Which formulas make up each class-axis operation.

ctypedef bint (*Phases)(const Sweep* sweep, Phase phase, Traits* report) noexcept nogil


cdef inline bint run_phase(
    const Sweep* sweep, Phase phase, Traits* report,
    Traits traits, Terms terms, Finish finish, Emit emit,
) noexcept nogil:
    """Instantiates the loops for one operation. With `report`, it only tells its traits."""
    if report != NULL:
        report[0] = traits
    elif phase == LONE_ROW:
        return run_lone_row(sweep.constants, sweep.lone_row, traits, terms, finish, emit)
    elif phase == FINISH:
        return finish_samples(sweep[0], traits, finish)
    elif phase == EMIT and sweep.across:
        emit_across(sweep[0], traits, emit)
    elif phase == EMIT and not traits.keeps and sweep.streams:
        emit_along(sweep, traits, emit, True)
    elif phase == EMIT:
        emit_along(sweep, traits, emit, False)
    elif traits.sums and sweep.across:
        add_terms_across(sweep[0], traits, terms)
    elif traits.sums:
        add_terms_along(sweep, traits, terms)
    return False


cdef bint softmax_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=True, sums=2, keeps=True, dense=False),
        softmax_terms, softmax_finish, softmax_emit,
    )


cdef bint log_softmax_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=True, sums=2, keeps=False, dense=False),
        log_softmax_terms, log_softmax_finish, log_softmax_emit,
    )


cdef bint logsumexp_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=True, sums=2, keeps=False, dense=False),
        logsumexp_terms, logsumexp_finish, zero_emit,
    )


cdef bint softmax_grad_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=False, sums=1, keeps=False, dense=True),
        softmax_grad_terms, sum_as_factor_finish, softmax_grad_emit,
    )


cdef bint log_softmax_grad_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=False, sums=1, keeps=False, dense=True),
        log_softmax_grad_terms, sum_as_factor_finish, log_softmax_grad_emit,
    )


cdef bint labelled_softmax_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=True, sums=2, keeps=True, dense=False),
        softmax_terms, labelled_softmax_finish, softmax_emit,
    )


cdef bint dense_softmax_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=True, sums=5, keeps=True, dense=True),
        dense_softmax_terms, dense_softmax_finish, dense_softmax_emit,
    )


cdef bint softmax_focal_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=True, sums=2, keeps=True, dense=False),
        softmax_terms, softmax_focal_finish, softmax_emit,
    )


cdef bint tempered_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=True, sums=5, keeps=True, dense=True),
        tempered_terms, tempered_finish, dense_softmax_emit,
    )


cdef bint kl_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=True, sums=5, keeps=True, dense=True),
        kl_terms, tempered_finish, dense_softmax_emit,
    )


cdef bint capped_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    if sizeof(real) == 4:
        return False  # see works_in_double
    return run_phase(
        s, phase, report, Traits(needs_top=True, sums=5, keeps=False, dense=True),
        capped_terms, capped_finish, capped_emit,
    )


cdef bint labelled_cross_entropy_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=False, sums=0, keeps=False, dense=False),
        NULL, labelled_cross_entropy_finish, zero_emit,
    )


cdef bint cross_entropy_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=False, sums=2, keeps=False, dense=True),
        cross_entropy_terms, weighted_sum_finish, cross_entropy_emit,
    )


cdef bint labelled_nll_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=False, sums=0, keeps=False, dense=False),
        NULL, labelled_nll_finish, zero_emit,
    )


cdef bint nll_phases(const Sweep* s, Phase phase, Traits* report) noexcept nogil:
    return run_phase(
        s, phase, report, Traits(needs_top=False, sums=2, keeps=False, dense=True),
        nll_terms, weighted_sum_finish, nll_emit,
    )


cdef inline Phases phases_of(const Problem* problem) noexcept nogil:
    cdef bint labelled = problem.options.has_labels
    if problem.operation == SOFTMAX_CROSS_ENTROPY:
        if problem.options.softcap != 0:
            return capped_phases
        if problem.options.temperature != 1:
            return tempered_phases
        if labelled and problem.options.label_smoothing == 0 and problem.options.z_loss == 0:
            return labelled_softmax_phases
        return dense_softmax_phases
    if problem.operation == SOFTMAX_FOCAL_LOSS:
        return softmax_focal_phases
    if problem.operation == SOFTMAX_KL_DIVERGENCE:
        return kl_phases
    if problem.operation == CROSS_ENTROPY:
        return &labelled_cross_entropy_phases if labelled else &cross_entropy_phases
    if problem.operation == NLL_LOSS:
        return &labelled_nll_phases if labelled else &nll_phases
    if problem.operation == LOG_SOFTMAX:
        return log_softmax_phases
    if problem.operation == LOG_SOFTMAX_GRAD:
        return log_softmax_grad_phases
    if problem.operation == SOFTMAX:
        return softmax_phases
    if problem.operation == SOFTMAX_GRAD:
        return softmax_grad_phases
    return logsumexp_phases
