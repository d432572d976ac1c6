# Compiles a class-axis operation's formulas into the loops. A kernel calls these functions with
# constant traits and formulas, so inlining gives each kernel its own specialised loops.
from cyloss._kernels.loops.across cimport (
    add_terms_across, emit_across, emit_hessians_across, find_weighted_tops_across,
)
from cyloss._kernels.loops.along cimport (
    add_terms_along, emit_along, emit_hessians_along, find_weighted_tops_along, run_lone_row,
)
from cyloss._kernels.loops.class_formulas cimport Emit, Finish, Hessian, Terms, Traits
from cyloss._kernels.loops.sample_state cimport (
    EMIT, EMIT_AFRESH, FIND_TOP, FINISH, GET_TRAITS, LONE_ROW, REBASE, Phase, RunPhase, Sweep,
    finish_samples, rebase_samples,
)
from cyloss._core.operations cimport TEACHER_LOGITS, TERM_WEIGHTS


cdef inline bint run_phase(
    const Sweep* sweep, Phase phase, Traits traits, Terms terms, Finish finish, Emit emit
) noexcept nogil:
    """Runs the loop for one phase of a sweep. Returns True on bad input."""
    if phase == GET_TRAITS:
        sweep.traits[0] = traits
    elif phase == LONE_ROW and not traits.features:
        return run_lone_row(sweep.constants, sweep.lone_row, traits, terms, finish, emit)
    elif phase == FIND_TOP and traits.features & TERM_WEIGHTS and sweep.across:
        find_weighted_tops_across(sweep, terms)
    elif phase == FIND_TOP and traits.features & TERM_WEIGHTS:
        find_weighted_tops_along(sweep, terms)
    elif phase == REBASE and traits.needs_top and not traits.features & TEACHER_LOGITS:
        rebase_samples(sweep, traits, terms)
    elif phase == FINISH:
        return finish_samples(sweep[0], traits, finish)
    elif phase == EMIT and sweep.across:
        emit_across(sweep[0], traits, emit)
    elif phase == EMIT:
        emit_along(sweep, traits, NULL, emit, False)
    elif phase == EMIT_AFRESH and traits.needs_top:
        emit_along(sweep, traits, terms if traits.keeps else NULL, emit, True)
    elif traits.sums and sweep.across:
        add_terms_across(sweep[0], traits, terms)
    elif traits.sums:
        add_terms_along(sweep, traits, terms)
    return False


cdef inline void emit_hessians(const Sweep* sweep, Hessian formula) noexcept nogil:
    if sweep.across:
        emit_hessians_across(sweep, formula)
    else:
        emit_hessians_along(sweep, formula)


cdef inline Traits traits_of(RunPhase kernel) noexcept nogil:
    cdef Traits traits
    cdef Sweep query
    query.traits = &traits
    kernel(&query, GET_TRAITS)
    return traits
