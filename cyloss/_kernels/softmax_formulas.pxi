# The softmax family. Its denominator is kept as 1 + rest, for a confident sample's loss is
# log1p(rest), and a sum that includes the 1 has lost it.

cdef inline vec denominator_terms(vec z, vec e, vec* terms) noexcept nogil:
    terms[0], terms[1] = only_if_negative(z, e), e
    return e


cdef inline vec exponential_terms(vec z, vec* terms) noexcept nogil:
    return denominator_terms(z, exp_nonpositive(z), terms)


cdef inline vec rest_of(const Sample* s) noexcept nogil:
    """The first sum leaves out every class that ties for the top, so it serves only if none do."""
    return choose(less(s.sums[1], splat(1.75)), s.sums[0], s.sums[1] - splat(1))


cdef inline vec softmax_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    return exponential_terms(entry.x - top, terms)


cdef inline void softmax_finish(const Constants* k, Sample* s) noexcept nogil:
    s.factors[0] = splat(1) / (splat(1) + rest_of(s))


cdef inline vec softmax_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    return entry.x * factors[0]


cdef inline vec log_softmax_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    return denominator_terms(entry.x - top, exp_floored(entry.x - top, splat(k.floor)), terms)


cdef inline void log_softmax_finish(const Constants* k, Sample* s) noexcept nogil:
    s.factors[0] = log_one_plus(rest_of(s))


cdef inline vec log_softmax_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    return maximum(splat(k.floor), entry.x - factors[FACTORS]) - factors[0]


cdef inline vec logsumexp_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    # A finite shift spares an infinite row the NaN of inf - inf.
    top = minimum(splat(REAL_MAX), maximum(splat(-REAL_MAX), top))
    return exponential_terms(minimum(splat(0), entry.x - top), terms)


cdef inline void logsumexp_finish(const Constants* k, Sample* s) noexcept nogil:
    s.value = s.top + log_one_plus(rest_of(s))


cdef inline vec softmax_hessian(const Constants* k, vec e, const vec* curvatures) noexcept nogil:
    """a p (1 - p) + b p^2 for every loss here; `set_curvatures` says what the four are."""
    cdef vec over_e = mul_add(
        curvatures[1], splat(1) - e + curvatures[0], curvatures[2] * (e * curvatures[3])
    )
    return e * over_e * splat(k.late_coldness)


cdef inline void set_curvatures(
    Sample* s, vec a, vec b_times_miss, vec inverse_miss
) noexcept nogil:
    cdef vec rest = rest_of(s), total = splat(1) + rest
    s.curvatures[0], s.curvatures[3] = rest, inverse_miss
    s.curvatures[1], s.curvatures[2] = a / (total * total), b_times_miss / (total * total)


cdef inline void labelled_softmax_finish(const Constants* k, Sample* s) noexcept nogil:
    cdef vec rest = rest_of(s), z = s.picked - s.top, e = exp_nonpositive(z)
    s.value = term(s.label_weight, log_one_plus(rest) - z)
    s.scale = term(s.label_weight, s.scale)
    s.factors[0] = s.scale / (splat(1) + rest)
    s.label_gradient = (e - splat(1) - rest) * s.factors[0]
    set_curvatures(s, s.scale, splat(0), splat(0))
    s.label_hessian = softmax_hessian(k, e, s.curvatures)


cdef inline void softmax_focal_finish(const Constants* k, Sample* s) noexcept nogil:
    """The loss is F(entropy), so its derivatives are the cross entropy's times F' and F''."""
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
    s.factors[0], s.label_gradient = slope * inverse_total, -slope * miss
    set_curvatures(s, slope, bend, inverse_miss)
    s.label_hessian = mul_add(slope, p, bend) * miss


# Losses with a share of the target on every class. They differ in how far below the top they put
# a logit. That distance is halved, because between two finite logits it can overflow.

ctypedef vec (*HalfDistance)(const Constants* k, vec x, vec top) noexcept nogil


cdef inline vec plain_distance(const Constants* k, vec x, vec top) noexcept nogil:
    return mul_add(x, splat(-0.5), top * splat(0.5))


cdef inline vec tempered_distance(const Constants* k, vec x, vec top) noexcept nogil:
    # exp magnifies each rounding here by up to 87, so the subtraction's is carried along.
    cdef vec a = top * splat(0.5), b = x * splat(-0.5), distance = a + b, taken = distance - a
    cdef vec lost = (a - (distance - taken)) + (b - taken)
    cdef vec small = mul_add(distance, splat(k.coldness_low), lost * splat(k.coldness))
    return mul_add(
        distance, splat(k.coldness), only(at_most(magnitude(small), splat(REAL_MAX)), small)
    )


cdef inline vec capped(const Constants* k, vec x) noexcept nogil:
    """An infinite logit stays one, so that -inf still masks its class."""
    cdef vec m = expm1_nonpositive(magnitude(x) * splat(-k.cap_rate))
    cdef vec size = magnitude(splat(k.softcap) * m / (splat(2) + m))
    return choose(equal(magnitude(x), splat(INFINITY)), x, times_sign_of(size, x))


cdef inline vec distance_below_cap(const Constants* k, vec x, vec capped_top) noexcept nogil:
    return maximum(splat(0), plain_distance(k, capped(k, x), capped_top))


cdef inline vec capped_distance(const Constants* k, vec x, vec top) noexcept nogil:
    return distance_below_cap(k, x, capped(k, top))


cdef inline vec z_of(vec half_distance) noexcept nogil:
    return splat(0) - (half_distance + half_distance)


cdef inline vec share_of(const Constants* k, Entry entry) noexcept nogil:
    return entry.w * mul_add(splat(k.target_share), entry.t, splat(k.uniform_share))


cdef inline vec shared_terms(
    const Constants* k, Entry entry, vec half_distance, vec* terms
) noexcept nogil:
    terms[2] = share_of(k, entry)
    terms[3] = term(terms[2], half_distance)
    terms[4] = nan_if(outside(entry.t, 0, REAL_MAX), splat(0))
    return exponential_terms(z_of(half_distance), terms)


cdef inline vec shared_gradient(vec e, vec share, const vec* factors) noexcept nogil:
    # mass p - share, arranged to stay accurate at the top class of a one-hot row.
    return mul_add(mul_add(factors[0], e, -share), factors[1], share * factors[2])


cdef inline void shared_finish(
    const Constants* k, Sample* s, HalfDistance distance, vec level
) noexcept nogil:
    """`level` is the top logit, after the temperature and the cap."""
    cdef vec rest = rest_of(s), z = z_of(distance(k, s.picked, s.top)), e = exp_nonpositive(z)
    cdef vec at_label = s.label_weight * splat(k.label_share), mass = s.sums[2] + at_label
    cdef vec log_total = log_one_plus(rest), scale = s.scale * splat(k.coldness)
    s.value = term(mass, log_total) + (s.sums[3] + s.sums[3]) - term(at_label, z)
    s.bad = nonzero(s.sums[4])
    set_curvatures(s, scale * splat(k.coldness / k.late_coldness) * mass, splat(0), splat(0))
    s.label_hessian = softmax_hessian(k, e, s.curvatures)
    if k.z_loss != 0:
        level += log_total
        s.value += splat(k.z_loss) * level * level
        mass += splat(2 * k.z_loss) * level
    else:
        s.scale = only(nonzero(mass), s.scale)
    s.factors[0] = mass
    s.factors[1] = scale / (splat(1) + rest)
    s.factors[2] = -rest * s.factors[1]
    s.label_gradient = shared_gradient(
        e, mul_add(s.label_weight, splat(k.uniform_share), at_label), s.factors
    )


cdef inline vec dense_softmax_terms(
    const Constants* k, Entry entry, vec top, vec* terms
) noexcept nogil:
    return shared_terms(k, entry, plain_distance(k, entry.x, top), terms)


cdef inline void dense_softmax_finish(const Constants* k, Sample* s) noexcept nogil:
    shared_finish(k, s, plain_distance, s.top)


cdef inline vec dense_softmax_emit(
    const Constants* k, Entry entry, const vec* factors
) noexcept nogil:
    return shared_gradient(entry.x, share_of(k, entry), factors)


cdef inline vec tempered_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    return shared_terms(k, entry, tempered_distance(k, entry.x, top), terms)


cdef inline void tempered_finish(const Constants* k, Sample* s) noexcept nogil:
    shared_finish(k, s, tempered_distance, s.top * splat(k.coldness))


cdef inline vec kl_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    cdef vec log_target = log_nonnegative(minimum(splat(REAL_MAX / 8), magnitude(entry.t)))
    cdef vec e = tempered_terms(k, entry, top, terms)
    terms[3] += term(entry.t, log_target * splat(0.5))
    return e


cdef inline vec capped_terms(const Constants* k, Entry entry, vec top, vec* terms) noexcept nogil:
    return shared_terms(k, entry, capped_distance(k, entry.x, top), terms)


cdef inline vec times_cap_slope(const Constants* k, vec gradient, vec x) noexcept nogil:
    """The slope, 1 - tanh^2, is sech^2. Applied a factor at a time, it never flushes too soon."""
    cdef vec e = exp_nonpositive(magnitude(x) * splat(-k.cap_rate / 2))
    cdef vec sech = (e + e) / mul_add(e, e, splat(1))
    return gradient * sech * sech


cdef inline void capped_finish(const Constants* k, Sample* s) noexcept nogil:
    s.factors[FACTORS] = capped(k, s.top)
    shared_finish(k, s, capped_distance, s.factors[FACTORS])
    s.label_gradient = times_cap_slope(k, s.label_gradient, s.picked)


cdef inline vec capped_emit(const Constants* k, Entry entry, const vec* factors) noexcept nogil:
    cdef vec e = exp_nonpositive(z_of(distance_below_cap(k, entry.x, factors[FACTORS])))
    return times_cap_slope(k, shared_gradient(e, share_of(k, entry), factors), entry.x)
