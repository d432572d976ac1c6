# The elementwise losses, one element in each lane. Each is a few stages, and a formula that
# combines their results with the target. As short loops over a tile they keep the core busier than
# one long chain of dependent instructions does.
#
# A `hard` form is for targets that are all 0 or 1, and takes about two thirds of the operations.

ctypedef struct Operands:
    vec x, t
    vec w  # pos_weight, or 1
    vec first, second, third  # what the stages gave

ctypedef struct Element:
    vec value, gradient, hessian
    mask bad

ctypedef vec (*Stage)(const Constants* k, Operands v) noexcept nogil
ctypedef Element (*ElementFormula)(const Constants* k, Operands v) noexcept nogil


cdef inline vec term(vec coefficient, vec v) noexcept nogil:
    """Their product, but 0 for a zero coefficient even beside an infinity."""
    return only(nonzero(coefficient), coefficient * v)


cdef inline vec log_of_one(const Constants* k, Operands v) noexcept nogil:
    return log_probability(v.x)


cdef inline vec log_of_zero(const Constants* k, Operands v) noexcept nogil:
    return log_one_plus(-v.x)


cdef inline vec log_of_target(const Constants* k, Operands v) noexcept nogil:
    return log_likelihood(v.x, v.t)


cdef inline Element probability_element(Operands v, vec value) noexcept nogil:
    cdef vec one = splat(1), p = v.x
    cdef Element element
    element.value = value
    element.gradient = (p - v.t) / maximum(splat(1e-12), p * (one - p))
    element.hessian = splat(0)  # not offered
    element.bad = less(p, splat(0)) | less(one, p)
    return element


cdef inline Element binary_cross_entropy(const Constants* k, Operands v) noexcept nogil:
    cdef vec of_one = term(v.t, maximum(splat(k.floor), v.first))
    cdef vec of_zero = term(splat(1) - v.t, maximum(splat(k.floor), v.second))
    return probability_element(v, splat(0) - of_one - of_zero)


cdef inline Element hard_binary_cross_entropy(const Constants* k, Operands v) noexcept nogil:
    return probability_element(v, splat(0) - maximum(splat(k.floor), v.first))


# The logistic losses work with |x|. Of the two outcomes, the `likely` one has probability
# 1 / (1 + e) and the `unlikely` one e / (1 + e), where e = exp(-|x|). Neither cancels.
# Their first stage gives e, and their second log1p(e).

cdef inline vec unlikely_odds(const Constants* k, Operands v) noexcept nogil:
    return exp_nonpositive(minus_magnitude(v.x))


cdef inline vec likely_surprise(const Constants* k, Operands v) noexcept nogil:
    return log1p_unit(v.first)


cdef inline vec logistic_curvature(vec mass, vec e) noexcept nogil:
    return mass * e / ((splat(1) + e) * (splat(1) + e))


cdef inline Element binary_cross_entropy_with_logits(const Constants* k, Operands v) noexcept nogil:
    cdef vec e = v.first, positive = v.w * v.t, negative = splat(1) - v.t
    cdef vec likely_target = choose_by_sign(v.x, negative, positive)
    cdef vec unlikely_target = choose_by_sign(v.x, positive, negative)
    cdef vec residual = mul_add(-likely_target, e, unlikely_target)
    cdef Element element
    element.value = mul_add(positive + negative, v.second, term(unlikely_target, magnitude(v.x)))
    element.gradient = times_sign_of(residual, v.x) / (splat(1) + e)
    element.hessian = logistic_curvature(positive + negative, e)
    element.bad = no_lanes()
    return element


# Against a hard target, a logit is the log-odds of the wrong outcome or their negative.
ctypedef struct Mistake:
    vec miss, hit  # the probabilities of the wrong outcome and of the right one
    vec entropy


cdef inline Mistake mistake_of(Operands v) noexcept nogil:
    cdef vec wrong = negated_if(v.t, v.x), e = v.first, one = splat(1)
    return Mistake(
        choose_by_sign(wrong, e, one) / (one + e), choose_by_sign(wrong, one, e) / (one + e),
        v.second + maximum(splat(0), wrong),
    )


cdef inline Element hard_binary_cross_entropy_with_logits(
    const Constants* k, Operands v
) noexcept nogil:
    cdef Mistake mistake = mistake_of(v)
    cdef Element element
    element.value, element.gradient = mistake.entropy, negated_if(v.t, mistake.miss)
    element.hessian, element.bad = logistic_curvature(splat(1), v.first), no_lanes()
    return element


# The focal loss. Its third stage gives miss^gamma, where `miss` is 1 - pt; a square needs none.

cdef inline vec focal_power(const Constants* k, vec base) noexcept nogil:
    if k.gamma == 2:
        return base * base
    if k.gamma == 1:
        return base
    if k.gamma == 0:
        return splat(1)
    return power_unit(minimum(splat(1), base), splat(k.gamma_high), splat(k.gamma_low))


cdef inline vec miss_of(Operands v) noexcept nogil:
    cdef vec likely = splat(1) / (splat(1) + v.first), negative = splat(1) - v.t
    return mul_add(
        choose_by_sign(v.x, v.t, negative), likely,
        choose_by_sign(v.x, negative, v.t) * (v.first * likely),
    )


cdef inline vec focus_of(const Constants* k, Operands v) noexcept nogil:
    return focal_power(k, miss_of(v))


cdef inline Element focal_element(const Constants* k, Operands v, bint squared) noexcept nogil:
    """`squared` promises gamma = 2 and no floor."""
    cdef vec x = v.x, t = v.t, e = v.first, log_term = v.second, negative = splat(1) - t
    cdef vec likely = splat(1) / (splat(1) + e), unlikely = e * likely, miss = miss_of(v)
    cdef vec likely_target = choose_by_sign(x, negative, t)
    cdef vec unlikely_target = choose_by_sign(x, t, negative)
    cdef vec entropy = log_term + term(unlikely_target, magnitude(x))
    cdef vec alpha = mul_add(splat(k.positive_alpha), t, splat(k.negative_alpha) * negative)
    cdef vec residual = mul_add(unlikely_target, likely, -likely_target * unlikely)
    # The derivative of log(miss). It is at most 1, so no negative power of `miss` arises.
    cdef vec slope = (unlikely_target - likely_target) * likely * (
        unlikely / maximum(splat(REAL_MIN), miss)
    )
    cdef vec focus = alpha * (miss * miss if squared else v.third)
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
    const Constants* k, Operands v, Mistake mistake, vec power
) noexcept nogil:
    """For no floor, and no alpha of 0 that could meet an infinite entropy."""
    cdef vec gamma = splat(k.gamma), miss = mistake.miss, hit = mistake.hit
    cdef vec focus = power * choose_by_sign(
        negated_if(v.t, splat(0)), splat(k.positive_alpha), splat(k.negative_alpha)
    )
    cdef vec pull = hit * minimum(splat(REAL_MAX), mistake.entropy)
    cdef Element element
    element.value, element.bad = focus * mistake.entropy, no_lanes()
    element.gradient = negated_if(v.t, focus * mul_add(gamma, pull, miss))
    element.hessian = focus * mul_add(
        gamma * pull, gamma * hit - miss, splat(2 * k.gamma + 1) * miss * hit
    )
    return element


cdef inline Element hard_focal_loss(const Constants* k, Operands v) noexcept nogil:
    return hard_focal_element(k, v, mistake_of(v), v.third)


cdef inline Element hard_squared_focal_loss(const Constants* k, Operands v) noexcept nogil:
    cdef Mistake mistake = mistake_of(v)
    return hard_focal_element(k, v, mistake, mistake.miss * mistake.miss)
