# Computes the sigmoid and softmax focal losses: a cross entropy times the `focus`, miss^gamma.
# `miss` is 1 - pt, the probability of the wrong outcome. The sigmoid loss's focus includes alpha.
from libc.math cimport INFINITY

from cyloss._kernels.formulas.binary cimport (
    LOG1P_ODDS, ODDS, HardTerms, hard_terms_of, log1p_of_odds, unlikely_odds,
)
from cyloss._kernels.formulas.exponentials cimport (
    PER_EXPONENTIAL, exponential_emit, exponential_terms, rest_of, set_curvatures, softmax_hessians,
)
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.class_formulas cimport Sample, Traits
from cyloss._kernels.loops.elementwise cimport (
    Element, ElementTile, Operands, clipped_target, run_formula, run_stage,
)
from cyloss._kernels.loops.phases cimport run_phase
from cyloss._kernels.loops.sample_state cimport Phase, Sweep
from cyloss._kernels.vector cimport (
    REAL_MAX, REAL_MIN, choose, choose_by_sign, equal, exp_nonpositive, log_one_plus, magnitude,
    maximum, minimum, mul_add, negated_if, no_lanes, power_unit, splat, term, times_sign_of, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport GENERAL, SIGMOID_FOCAL_LOSS, SOFTMAX_FOCAL_LOSS


cdef enum:  # the sigmoid focal loss's stage, after those of binary cross entropy
    POWER = LOG1P_ODDS + 1  # miss^gamma; a square needs no stage


cdef inline vec focal_power(const Constants* k, vec base) noexcept nogil:
    if k.gamma == 2:
        return base * base
    if k.gamma == 1:
        return base
    if k.gamma == 0:
        return splat(1)
    return power_unit(minimum(splat(1), base), splat(k.gamma_high), splat(k.gamma_low))


cdef inline vec miss_of(Operands v) noexcept nogil:
    cdef vec likely = splat(1) / (splat(1) + v.staged[ODDS]), negative = splat(1) - v.t
    return mul_add(
        choose_by_sign(v.x, v.t, negative), likely,
        choose_by_sign(v.x, negative, v.t) * (v.staged[ODDS] * likely),
    )


cdef inline vec focus_of(const Constants* k, Operands v) noexcept nogil:
    v.t = clipped_target(v.t)
    return focal_power(k, miss_of(v))


cdef inline Element focal_element(const Constants* k, Operands v, bint squared) noexcept nogil:
    """Computes the sigmoid focal loss for any target. `squared` promises gamma = 2 and no floor."""
    cdef vec x = v.x, t = v.t, negative = splat(1) - t
    cdef vec e = v.staged[ODDS], log_term = v.staged[LOG1P_ODDS]
    cdef vec likely = splat(1) / (splat(1) + e), unlikely = e * likely, miss = miss_of(v)
    cdef vec likely_target = choose_by_sign(x, negative, t)
    cdef vec unlikely_target = choose_by_sign(x, t, negative)
    cdef vec entropy = log_term + term(unlikely_target, magnitude(x))
    cdef vec negative_alpha = mul_add(v.w, splat(-k.per_class_alpha), splat(k.negative_alpha))
    cdef vec alpha = mul_add(splat(k.positive_alpha) * v.w, t, negative_alpha * negative)
    cdef vec residual = mul_add(unlikely_target, likely, -likely_target * unlikely)
    # The derivative of log(miss). It is at most 1, so no negative power of `miss` arises.
    cdef vec slope = (unlikely_target - likely_target) * likely * (
        unlikely / maximum(splat(REAL_MIN), miss)
    )
    cdef vec focus = alpha * (miss * miss if squared else v.staged[POWER])
    cdef Element element
    element.gradient = times_sign_of(
        focus * mul_add(splat(k.gamma), term(slope, entropy), residual), x
    )
    element.hessian = focus * (
        likely * unlikely
        + splat(k.gamma) * (
            term(slope, entropy) * (splat(k.gamma - 1) * slope + (unlikely - likely))
            + splat(2) * slope * residual
        )
    )
    if not squared and k.floor > -INFINITY:
        entropy = (
            term(t, minimum(splat(-k.floor), log_term + maximum(splat(0), -x)))
            + term(negative, log_term + maximum(splat(0), x))
        )
    # A focus that has underflowed is not a zero coefficient: an infinite entropy still shows.
    focus = choose(equal(entropy, splat(INFINITY)), alpha, focus)
    element.value, element.bad = term(focus, entropy), no_lanes()
    return element


cdef inline Element sigmoid_focal_loss(const Constants* k, Operands v) noexcept nogil:
    return focal_element(k, v, False)


cdef inline Element squared_focal_loss(const Constants* k, Operands v) noexcept nogil:
    return focal_element(k, v, True)


cdef inline Element hard_focal_element(
    const Constants* k, Operands v, HardTerms terms, vec power
) noexcept nogil:
    """Computes the sigmoid focal loss for targets of 0 or 1, given `power` = miss^gamma.

    There must be no floor, and no alpha of 0, which could meet an infinite entropy.
    """
    cdef vec gamma = splat(k.gamma), miss = terms.miss, hit = terms.hit
    cdef vec focus = power * choose_by_sign(
        negated_if(v.t, splat(0)), splat(k.positive_alpha), splat(k.negative_alpha)
    )
    cdef vec pull = hit * minimum(splat(REAL_MAX), terms.entropy)
    cdef Element element
    element.value, element.bad = focus * terms.entropy, no_lanes()
    element.gradient = negated_if(v.t, focus * mul_add(gamma, pull, miss))
    element.hessian = focus * mul_add(
        gamma * pull, gamma * hit - miss, splat(2 * k.gamma + 1) * miss * hit
    )
    return element


cdef inline Element hard_focal_loss(const Constants* k, Operands v) noexcept nogil:
    return hard_focal_element(k, v, hard_terms_of(v), v.staged[POWER])


cdef inline Element hard_squared_focal_loss(const Constants* k, Operands v) noexcept nogil:
    cdef HardTerms terms = hard_terms_of(v)
    return hard_focal_element(k, v, terms, terms.miss * terms.miss)


cdef inline bint sigmoid_focal_kernel(
    const Constants* k, const ElementTile* tile, bint hard
) noexcept nogil:
    run_stage(k, tile, ODDS, unlikely_odds)
    run_stage(k, tile, LOG1P_ODDS, log1p_of_odds)
    hard = hard and k.positive_alpha != 0 and k.negative_alpha != 0 and k.per_class_alpha == 0
    if k.gamma != 2 or k.floor > -INFINITY:
        run_stage(k, tile, POWER, focus_of)
    if k.floor > -INFINITY or (k.gamma != 2 and not hard):
        return run_formula(k, tile, sigmoid_focal_loss, False)
    if not hard:
        return run_formula(k, tile, squared_focal_loss, False)
    if k.gamma == 2:
        return run_formula(k, tile, hard_squared_focal_loss, True)
    return run_formula(k, tile, hard_focal_loss, True)


cdef inline void softmax_focal_finish(const Constants* k, Sample* s) noexcept nogil:
    """Computes a sample's softmax focal loss, and the factors of its derivatives.

    The loss is a function F of the cross entropy, so the chain rule gives its derivatives from the
    cross entropy's, F' and F''.
    """
    cdef vec rest = rest_of(s), z = s.picked - s.top, e = exp_nonpositive(z), gamma = splat(k.gamma)
    cdef vec inverse_total = splat(1) / (splat(1) + rest), entropy = log_one_plus(rest) - z
    cdef vec p = e * inverse_total, miss = (splat(1) - e + rest) * inverse_total
    cdef vec inverse_miss = splat(1) / maximum(splat(REAL_MIN), miss), focus = focal_power(k, miss)
    cdef vec pull = term(p, entropy) * inverse_miss  # at most 1, so no negative power arises
    cdef vec slope, bend  # F', and F'' times `miss`
    s.value = term(s.label_weight, focus * entropy)
    s.scale = term(s.label_weight, s.scale)
    slope = s.scale * (focus * mul_add(gamma, pull, splat(1)))
    bend = s.scale * (
        gamma * focus * (p * mul_add(gamma - splat(1), pull, splat(2)) - term(p, entropy))
    )
    s.factors[PER_EXPONENTIAL], s.label_gradient = slope * inverse_total, -slope * miss
    set_curvatures(s, slope, bend, inverse_miss)
    s.label_hessian = mul_add(slope, p, bend) * miss


cdef inline bint softmax_focal_kernel(const Sweep* sweep, Phase phase) noexcept nogil:
    return run_phase(
        sweep, phase, Traits(needs_top=True, sums=2, keeps=True, dense=False, features=0),
        exponential_terms, softmax_focal_finish, exponential_emit,
    )


cdef inline void find_focal_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == SIGMOID_FOCAL_LOSS | GENERAL:
        kernel.evaluate_tile = sigmoid_focal_kernel
    elif code == SOFTMAX_FOCAL_LOSS | GENERAL:
        kernel.run_phase, kernel.emit_hessians = softmax_focal_kernel, softmax_hessians
