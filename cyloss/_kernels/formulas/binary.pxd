# Computes binary cross entropy, of probabilities and of logits, and the sigmoid and its logarithm.
#
# A `hard` form is for targets that are all 0 or 1, and takes about two thirds of the operations.
from cyloss._kernels.job cimport Kernel
from cyloss._kernels.loops.elementwise cimport (
    Element, ElementTile, Operands, largest_magnitude, run_formula, run_map, run_stage,
)
from cyloss._kernels.vector cimport (
    FLUSH_EDGE, assume, choose, choose_by_sign, exp_nonpositive, exp_subnormal, less, log1p_unit,
    log_likelihood, log_one_plus, log_probability, magnitude, maximum, minus_magnitude, mul_add,
    negated_if, no_lanes, splat, term, times_sign_of, vec,
)
from cyloss._core.lowering cimport Constants
from cyloss._core.operations cimport (
    BINARY_CROSS_ENTROPY, BINARY_CROSS_ENTROPY_WITH_LOGITS, GENERAL, LOG_SIGMOID, SIGMOID,
)


cdef enum:  # the stages for probabilities
    LOG_OF_ONE  # log(p)
    LOG_OF_ZERO  # log(1 - p)
    LOG_OF_TARGET = 0  # whichever of the two the target selects; the hard form's only stage


cdef inline vec smoothed(const Constants* k, vec target) noexcept nogil:
    """Smooths one outcome's target. 1 minus the other outcome's would lose a slight smoothing."""
    return mul_add(target, splat(k.target_share), splat(k.uniform_share))


cdef inline vec log_of_one(const Constants* k, Operands v) noexcept nogil:
    return log_probability(v.x)


cdef inline vec log_of_zero(const Constants* k, Operands v) noexcept nogil:
    return log_one_plus(-v.x)


cdef inline vec log_of_target(const Constants* k, Operands v) noexcept nogil:
    return log_likelihood(v.x, v.t)


cdef inline Element probability_element(Operands v, vec value, vec residual) noexcept nogil:
    cdef vec one = splat(1), p = v.x
    cdef Element element
    element.value = value
    element.gradient = residual / maximum(splat(1e-12), p * (one - p))
    element.hessian = splat(0)  # not offered
    element.bad = less(p, splat(0)) | less(one, p)
    return element


cdef inline Element binary_cross_entropy(const Constants* k, Operands v) noexcept nogil:
    cdef vec of_one = term(smoothed(k, v.t), maximum(splat(k.floor), v.staged[LOG_OF_ONE]))
    cdef vec of_zero = term(
        smoothed(k, splat(1) - v.t), maximum(splat(k.floor), v.staged[LOG_OF_ZERO])
    )
    cdef vec residual = mul_add(v.t - splat(0.5), splat(2 * k.uniform_share), v.x - v.t)
    return probability_element(v, splat(0) - of_one - of_zero, residual)


cdef inline Element hard_binary_cross_entropy(const Constants* k, Operands v) noexcept nogil:
    cdef vec floored = maximum(splat(k.floor), v.staged[LOG_OF_TARGET])
    return probability_element(v, splat(0) - floored, v.x - v.t)


cdef inline bint probabilities_kernel(
    const Constants* k, const ElementTile* tile, bint hard
) noexcept nogil:
    assume(tile.hessian == NULL)
    if hard and k.uniform_share == 0:
        run_stage(k, tile, LOG_OF_TARGET, log_of_target)
        return run_formula(k, tile, hard_binary_cross_entropy, True)
    run_stage(k, tile, LOG_OF_ONE, log_of_one)
    run_stage(k, tile, LOG_OF_ZERO, log_of_zero)
    return run_formula(k, tile, binary_cross_entropy, False)


# The logistic losses work with |x|. Of the two outcomes, the `likely` one has probability
# 1 / (1 + e) and the `unlikely` one e / (1 + e), where e = exp(-|x|). Neither cancels.

cdef enum:  # the stages
    ODDS  # e
    LOG1P_ODDS


cdef inline vec unlikely_odds(const Constants* k, Operands v) noexcept nogil:
    return exp_nonpositive(minus_magnitude(v.x))


cdef inline vec log1p_of_odds(const Constants* k, Operands v) noexcept nogil:
    return log1p_unit(v.staged[ODDS])


cdef inline vec logistic_curvature(vec mass, vec e) noexcept nogil:
    return mass * e / ((splat(1) + e) * (splat(1) + e))


cdef inline Element binary_cross_entropy_with_logits(const Constants* k, Operands v) noexcept nogil:
    cdef vec e = v.staged[ODDS]
    cdef vec positive = v.w * smoothed(k, v.t), negative = smoothed(k, splat(1) - v.t)
    cdef vec likely_target = choose_by_sign(v.x, negative, positive)
    cdef vec unlikely_target = choose_by_sign(v.x, positive, negative)
    cdef vec residual = mul_add(-likely_target, e, unlikely_target)
    cdef Element element
    element.value = mul_add(
        positive + negative, v.staged[LOG1P_ODDS], term(unlikely_target, magnitude(v.x))
    )
    element.gradient = times_sign_of(residual, v.x) / (splat(1) + e)
    element.hessian = logistic_curvature(positive + negative, e)
    element.bad = no_lanes()
    return element


# What the losses of a logit need when its target is 0 or 1.
ctypedef struct HardTerms:
    vec miss, hit  # the probabilities of the wrong outcome and of the right one
    vec entropy  # the cross entropy, -log(hit)


cdef inline HardTerms hard_terms_of(Operands v) noexcept nogil:
    cdef vec wrong = negated_if(v.t, v.x), e = v.staged[ODDS], likely = splat(1) / (splat(1) + e)
    return HardTerms(
        choose_by_sign(wrong, e * likely, likely), choose_by_sign(wrong, likely, e * likely),
        v.staged[LOG1P_ODDS] + maximum(splat(0), wrong),
    )


cdef inline Element hard_binary_cross_entropy_with_logits(
    const Constants* k, Operands v
) noexcept nogil:
    cdef HardTerms terms = hard_terms_of(v)
    cdef Element element
    element.value, element.gradient = terms.entropy, negated_if(v.t, terms.miss)
    element.hessian, element.bad = logistic_curvature(splat(1), v.staged[ODDS]), no_lanes()
    return element


cdef inline bint logits_kernel(
    const Constants* k, const ElementTile* tile, bint hard
) noexcept nogil:
    run_stage(k, tile, ODDS, unlikely_odds)
    if tile.hessian == NULL:  # only the value needs the log, and no call wants it with the Hessian
        run_stage(k, tile, LOG1P_ODDS, log1p_of_odds)
    if hard and tile.pos_weight_mask == 0 and k.uniform_share == 0:
        return run_formula(k, tile, hard_binary_cross_entropy_with_logits, True)
    return run_formula(k, tile, binary_cross_entropy_with_logits, False)


cdef inline vec sigmoid(const Constants* k, Operands v) noexcept nogil:
    return choose_by_sign(v.x, v.staged[ODDS], splat(1)) / (splat(1) + v.staged[ODDS])


cdef inline vec log_sigmoid(const Constants* k, Operands v) noexcept nogil:
    return -(log1p_of_odds(k, v) + maximum(splat(0), -v.x))


# Far enough from 0, the sigmoid and its logarithm each have a tail of subnormal results. Only a
# tile that holds such a logit pays for computing the tail.

cdef inline vec sigmoid_with_tail(const Constants* k, Operands v) noexcept nogil:
    return choose(less(v.x, splat(FLUSH_EDGE)), exp_subnormal(v.x), sigmoid(k, v))


cdef inline vec log_sigmoid_with_tail(const Constants* k, Operands v) noexcept nogil:
    return choose(less(-v.x, splat(FLUSH_EDGE)), -exp_subnormal(-v.x), log_sigmoid(k, v))


cdef inline bint sigmoid_kernel(
    const Constants* k, const ElementTile* tile, bint hard
) noexcept nogil:
    run_stage(k, tile, ODDS, unlikely_odds)
    if largest_magnitude(tile) > -FLUSH_EDGE:
        return run_map(k, tile, sigmoid_with_tail)
    return run_map(k, tile, sigmoid)


cdef inline bint log_sigmoid_kernel(
    const Constants* k, const ElementTile* tile, bint hard
) noexcept nogil:
    run_stage(k, tile, ODDS, unlikely_odds)
    if largest_magnitude(tile) > -FLUSH_EDGE:
        return run_map(k, tile, log_sigmoid_with_tail)
    return run_map(k, tile, log_sigmoid)


cdef inline void find_binary_kernel(int code, Kernel* kernel) noexcept nogil:
    if code == BINARY_CROSS_ENTROPY | GENERAL:
        kernel.evaluate_tile = probabilities_kernel
    elif code == BINARY_CROSS_ENTROPY_WITH_LOGITS | GENERAL:
        kernel.evaluate_tile = logits_kernel
    elif code == SIGMOID | GENERAL:
        kernel.evaluate_tile = sigmoid_kernel
    elif code == LOG_SIGMOID | GENERAL:
        kernel.evaluate_tile = log_sigmoid_kernel
