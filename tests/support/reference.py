"""What every operation should return, in extended precision.

Written from the documented formulas and sharing no code with the library. It takes valid input
only. A new loss is one formula here, in `ELEMENTWISE` or `CLASS_AXIS`, and one row in catalog.py.
"""

import math
from typing import NamedTuple

import numpy as np

WIDE = np.longdouble


class Exact(NamedTuple):
    """A result, with what its permitted error is measured against."""

    value: object
    magnitude: object  # the relative bound applies to this: the sum of the terms' magnitudes
    flushable: object = 1  # the summed coefficients of the terms that may flush to zero

    def map(self, function):
        return Exact(*(function(part) for part in np.broadcast_arrays(*self)))

    def loosened(self, factor):
        return self._replace(magnitude=self.magnitude * factor)

    def scaled(self, factor):
        value, magnitude = times(factor, self.value), times(abs(factor), self.magnitude)
        # The product may flush too, but what is exactly zero has to come out as zero.
        flushable = np.where(magnitude == 0, 0, abs(factor) * self.flushable + 1)
        return Exact(value, magnitude, flushable)


def widen(array):
    array = np.asarray(array)
    return (array.astype(np.float32) if array.dtype.name == "bfloat16" else array).astype(WIDE)


def result_dtype(prediction):
    dtype = np.asarray(prediction).dtype
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype.newbyteorder("=")


def working_dtype(prediction):
    return np.dtype(np.float64 if result_dtype(prediction).itemsize == 8 else np.float32)


def times(coefficient, factor):
    """A product in which a zero coefficient beats an infinite or NaN factor."""
    return np.where(coefficient == 0, 0, coefficient * factor)


def floored(logarithm, floor):
    return logarithm if floor is None else np.maximum(logarithm, WIDE(floor))


def total(terms):
    return terms.sum(axis=-1, keepdims=True)


def sigmoids(x):
    """s(x), s(-x), -log s(x) and -log s(-x), none of them by subtracting from 1."""
    small = np.exp(-abs(x))
    tail = np.log1p(small)
    p, q = np.where(x > 0, 1, small) / (1 + small), np.where(x > 0, small, 1) / (1 + small)
    return p, q, np.maximum(-x, 0) + tail, np.maximum(x, 0) + tail


def softmax_parts(x, shift_floor=None, temperature=1):
    """The maximum, z, exp(z), and the sum of exp(z) without the maximum's own 1."""
    peak = x.max(axis=-1, keepdims=True)
    z = np.where(np.isfinite(peak), floored((x - peak) / temperature, shift_floor), np.nan)
    exponentials = np.exp(z)
    is_peak = np.arange(x.shape[-1]) == x.argmax(axis=-1)[..., None]
    return peak, z, exponentials, total(np.where(is_peak, 0 * z, exponentials))


def probabilities_and_costs(x, temperature=1):
    """p, 1 - p and -log p of the softmax, with the top class's 1 - p summed from the others."""
    _, z, exponentials, rest = softmax_parts(x, temperature=temperature)
    p = exponentials / (1 + rest)
    return p, np.where(z == 0, rest / (1 + rest), 1 - p), np.log1p(rest) - z


def capped(x, temperature, softcap):
    """The tempered and capped logits, of which the infinite stay so, and their slope."""
    argument = x / temperature / softcap
    p, q, _, _ = sigmoids(2 * argument)
    return np.where(np.isinf(x), x, softcap * np.tanh(argument)), 4 * p * q / temperature


# Elementwise formulas: (prediction, target, own keywords) -> value and gradient of each element,
# and its second derivative if the loss offers one.


def smoothed(t, smoothing):
    """The targets of the two outcomes."""
    return [each * (1 - WIDE(smoothing)) + WIDE(smoothing) / 2 for each in (t, 1 - t)]


def binary_cross_entropy(p, t, log_floor=-100.0, label_smoothing=0.0):
    positive, negative = smoothed(t, label_smoothing)
    value = -times(positive, floored(np.log(p), log_floor)) - times(
        negative, floored(np.log1p(-p), log_floor)
    )
    variance = np.maximum(p * (1 - p), 1e-12)
    pull = label_smoothing * (t - 0.5)
    gradient, magnitude = (p - t + pull) / variance, (abs(p - t) + abs(pull)) / variance
    return Exact(value, value), Exact(gradient, magnitude, 1 / variance)


def binary_cross_entropy_with_logits(x, t, pos_weight=1, label_smoothing=0.0):
    p, q, positive_cost, negative_cost = sigmoids(x)
    positive, negative = smoothed(t, label_smoothing)
    positive = pos_weight * positive
    value = times(positive, positive_cost) + times(negative, negative_cost)
    up, down = times(negative, p), times(positive, q)
    coefficients = positive + negative
    hessian = times(coefficients, p * q)
    return (
        Exact(value, value, coefficients),
        Exact(up - down, up + down, coefficients),
        Exact(hessian, hessian, coefficients),
    )


def focal_coefficients(gamma, cost):
    """What multiplies a probability that may flush. Past a cost of 800 it is 0 in any dtype."""
    return (1 + gamma) ** 2 * (1 + np.minimum(cost, 800))


def sigmoid_focal_loss(x, t, alpha=0.25, gamma=2.0, log_floor=None):
    p, q, positive_cost, negative_cost = sigmoids(x)
    balance = 1 if alpha is None else alpha * t + (1 - widen(alpha)) * (1 - t)
    up, down = (1 - t) * p, t * q
    miss = up + down  # 1 - pt
    focus = balance * miss ** WIDE(gamma)
    cost = times(t, positive_cost) + times(1 - t, negative_cost)
    floored_cost = times(t, -floored(-positive_cost, log_floor)) + times(1 - t, negative_cost)
    value = times(focus, floored_cost)
    # The focus's own derivative, over the focus; in this form it is finite for gamma < 1.
    pull = times(times(gamma * (1 - 2 * t) * p * q, 1 / miss), cost)
    rate = times((1 - 2 * t) * p * q, 1 / miss)  # the derivative of log(miss)
    hessian = p * q + 2 * gamma * rate * (up - down) + pull * ((gamma - 1) * rate + q - p)
    spread = p * q + 2 * gamma * abs(rate) * miss + abs(pull) * (abs((gamma - 1) * rate) + 1)
    growth = max(1, gamma / 5)
    return (
        Exact(value, growth * value, 1 + floored_cost),
        Exact(focus * (up - down + pull), growth * focus * (miss + abs(pull)), 1 + gamma),
        Exact(focus * hessian, growth * focus * spread, focal_coefficients(gamma, cost)),
    )


# Class-axis formulas: (prediction, dense target, class weights, own keywords), with the classes
# last -> the terms of the value, the gradient, and the Hessian's diagonal if the loss offers one.


def cross_entropy(p, t, w, log_floor=-1e20):
    terms = -times(w * t, floored(np.log(p), log_floor))
    least = np.exp(WIDE(-np.inf if log_floor is None else log_floor))
    gradient = -times(w * t, 1 / np.maximum(abs(p), least))  # -0.0 is a probability of 0 too
    return Exact(terms, abs(terms), w * t), Exact(gradient, abs(gradient), 0)


def nll_loss(x, t, w):
    terms = -times(w * t, x)
    return Exact(terms, abs(terms), w * t), Exact(-w * t, w * t, 0)


def softmax_cross_entropy(x, t, w, label_smoothing=0.0, temperature=1.0, softcap=None, z_loss=0.0):
    classes, smoothing = x.shape[-1], WIDE(label_smoothing)
    slope = 1 / WIDE(temperature)
    if softcap is not None:
        (x, slope), temperature = capped(x, temperature, softcap), 1
    own = w * ((1 - smoothing) * t + smoothing / classes)
    mass = total(own)
    p, not_p, costs = probabilities_and_costs(x, temperature)
    terms = times(own, costs)
    value = Exact(terms, terms, own * classes)
    gradient = times(mass - own, p) - times(own, not_p)
    is_mixed = (total(own != 0) > 1) | (z_loss > 0)
    magnitude = np.where(is_mixed, times(mass, p) + own, abs(gradient))
    flushable = mass + own * classes
    if z_loss:
        peak = x.max(axis=-1, keepdims=True) / temperature
        excess = costs.min(axis=-1, keepdims=True)
        size, spread = peak + excess, abs(peak) + excess
        penalty = z_loss * size**2, z_loss * spread**2, np.ones_like(size)
        value = Exact(*(np.concatenate(parts, axis=-1) for parts in zip(value, penalty)))
        gradient, magnitude = gradient + 2 * z_loss * size * p, magnitude + 2 * z_loss * spread * p
        flushable = flushable + 2 * z_loss * (spread + classes)
    # A slope of 0 hides no NaN, and a slope may flush by itself.
    is_zero = (gradient == 0) & (magnitude == 0)
    gradient, magnitude = (np.where(is_zero, 0, slope * part) for part in (gradient, magnitude))
    steepest = slope if softcap is None else np.fmax(slope, 1)
    gradient = Exact(gradient, magnitude, flushable * steepest)
    if softcap is not None or z_loss:
        return value, gradient
    hessian = times(mass, p * not_p) * slope**2
    return value, gradient, Exact(hessian, hessian, mass * classes * slope**2)


def softmax_focal_loss(x, t, w, gamma=2.0):
    p, not_p, costs = probabilities_and_costs(x)
    weight, hit, miss, cost = (total(times(t, each)) for each in (w, p, not_p, costs))
    focus = miss ** WIDE(gamma)
    slope, bend = np.where(t == 1, -not_p, p), p * not_p  # the cost's two derivatives
    rate = times(hit * slope, 1 / miss)  # the derivative of log(miss)
    pull = gamma * times(hit, np.where(miss == 0, 1, cost / miss))
    hessian_terms = [
        (1 + pull) * bend,
        2 * gamma * rate * slope,
        pull * (gamma - 1) * rate * slope,
        -pull * slope**2,
    ]
    value, gradient, hessian, spread = (
        times(weight, focus * each)
        for each in (cost, (1 + pull) * slope, sum(hessian_terms), sum(map(abs, hessian_terms)))
    )
    growth, coefficients = max(1, gamma / 5), weight * x.shape[-1]
    return (
        Exact(value, growth * value, coefficients),
        Exact(gradient, growth * abs(gradient), coefficients * (1 + gamma)),
        Exact(hessian, growth * spread, coefficients * focal_coefficients(gamma, cost)),
    )


def softmax_kl_divergence(x, t, w, temperature=1.0):
    cross, gradient, _ = softmax_cross_entropy(x, t, w, temperature=temperature)
    own = times(t, np.log(t))
    return Exact(cross.value + own, cross.magnitude + abs(own), cross.flushable), gradient


def mixture_costs(beta, p, not_p, q, not_q):
    mixture = beta * q + (1 - beta) * p
    return np.where(mixture > 0.5, -np.log1p(-beta * not_q - (1 - beta) * not_p), -np.log(mixture))


def divergence_terms(p, own_costs, other_costs):
    """Of the sum of p (log p - log other), and the logs that they hold."""
    logs, sizes = other_costs - own_costs, other_costs + own_costs
    flushable = 1 + np.where(np.isfinite(logs), abs(logs), 0)
    return Exact(times(p, logs), times(p, sizes), flushable), logs, sizes


def distillation_loss(x, t, w, beta=0.0, temperature=1.0):
    (p, not_p, costs), (q, not_q, teachers) = (
        probabilities_and_costs(each, temperature) for each in (x, t)
    )
    beta, slope = WIDE(beta), 1 / WIDE(temperature)
    undefined = 0 * total(p + q)  # NaN unless both have a softmax
    middle = {0: costs, 1: teachers}.get(beta, mixture_costs(beta, p, not_p, q, not_q))
    forward, _, _ = divergence_terms(q, teachers, middle)
    backward, logs, sizes = divergence_terms(p, costs, middle)
    shares = {0: (1, 0), 1: (0, 1)}.get(beta, (beta, 1 - beta))
    value = Exact(*(times(shares[0], a) + times(shares[1], b) for a, b in zip(forward, backward)))
    if beta in (0, 1):
        first, second = (t, x) if beta == 0 else (x, t)
        is_infinite = (first > -np.inf) & (second == -np.inf)  # though a probability underflows
        value = value._replace(value=np.where(is_infinite, np.inf, value.value))
    if beta == 0:
        difference = np.where(p + q > 1, not_q - not_p, p - q)
        gradient = Exact(difference, np.minimum(p + q, not_p + not_q), x.shape[-1] + 1)
    else:
        mean, spread = total(backward.value), total(backward.magnitude)
        flushable = backward.flushable + spread + times(p, total(backward.flushable))
        gradient = Exact(times(p, logs - mean), times(p, sizes + spread), flushable)
        slope = slope * shares[1]
    left_open = undefined + (0 * total(value.value) if beta == 1 else 0)
    return (
        Exact(value.value + undefined, value.magnitude + undefined, value.flushable + 1),
        Exact(
            gradient.value + left_open, gradient.magnitude + left_open, gradient.flushable
        ).scaled(slope),
    )


def softmax_entropy(x, t, w, temperature=1.0):
    p, _, costs = probabilities_and_costs(x, temperature)
    distances = -softmax_parts(x, temperature=temperature)[1]
    terms, mean = times(p, costs), total(times(p, distances))
    flushable = 1 + np.minimum(costs, 800)
    gradient = Exact(
        times(p, distances - mean), times(p, distances + mean), flushable + p * total(flushable)
    )
    return Exact(terms, terms, flushable), gradient.scaled(1 / WIDE(temperature))


# Plain functions, with the classes last.


def log_softmax(x, shift_floor=None, temperature=1.0):
    _, z, _, rest = softmax_parts(x, shift_floor, temperature)
    value = z - np.log1p(rest)
    return Exact(value, -value, x.shape[-1])


def softmax(x, temperature=1.0):
    _, _, exponentials, rest = softmax_parts(x, temperature=temperature)
    value = exponentials / (1 + rest)
    return Exact(value, value, value != 0)


def logsumexp(x):
    peak, _, _, rest = softmax_parts(x)
    excess = np.where(np.isinf(peak), 0, np.log1p(rest))
    return Exact(peak + excess, abs(peak) + excess, x.shape[-1])


def signed_logsumexp(x, weights):
    """The logarithm of the sum's size, and its sign. Cancelling terms magnify the error."""
    heights = np.where(weights == 0, -np.inf, x + np.log(abs(weights)))
    top = heights.argmax(axis=-1)[..., None]
    peak, size = (np.take_along_axis(each, top, -1) for each in (x, abs(weights)))
    is_top = np.arange(x.shape[-1]) == top
    terms = times(weights, np.where(x == peak, 1, np.exp(x - peak))) / np.where(size, size, 1)
    lead, rest = total(terms * is_top), total(np.where(is_top, 0, terms))
    spread = total(np.where(is_top, 0, abs(terms))) / abs(lead + rest)
    excess = np.where(abs(rest) < 0.5, np.log1p(rest * lead), np.log(abs(lead + rest)))
    value = np.where(size == 0, -np.inf, peak + np.log(size) + excess)
    value = np.where(peak == np.inf, np.log(abs(total(times(weights, np.exp(x))))), value)
    value = np.where(np.isfinite(weights).all(axis=-1, keepdims=True), value, np.nan)
    sign = np.where(value == -np.inf, 0, np.where(np.isnan(value), value, np.sign(lead + rest)))
    magnitude = (abs(peak) + abs(np.log(size))) * np.maximum(spread, 1) + abs(excess) + spread
    return Exact(value, magnitude, x.shape[-1]), sign


def weighted_logsumexp(x, weights):
    size, sign = signed_logsumexp(x, weights)
    return size._replace(value=np.where(sign < 0, np.nan, size.value))


def logsumexp_grad(x, weights, upstream):
    """Each term's share of the sum, whatever the sum's sign, with the classes last."""
    heights = np.where(weights == 0, -np.inf, x + np.log(abs(weights)))
    peak = np.take_along_axis(x, heights.argmax(axis=-1)[..., None], -1)
    terms = times(weights, np.exp(x - peak))
    shares = times(weights, terms / total(terms) / weights)
    exact = Exact(shares, abs(shares) * total(abs(shares)), total(abs(shares)))
    return exact.scaled(upstream[..., None])


def sigmoid(x):
    return Exact(*[sigmoids(x)[0]] * 2)


def log_sigmoid(x):
    cost = sigmoids(x)[2]
    return Exact(-cost, cost)


def cooled(exact, temperature):
    return exact if temperature == 1 else exact.scaled(1 / WIDE(temperature))


def where_used(dy, exact):
    """A sample with no upstream gradient has none of its own."""
    return exact.map(lambda part: np.where(total(abs(dy)) == 0, 0, part))


def log_softmax_grad(y, dy, temperature=1.0):
    p, spread = np.exp(y), total(abs(dy))
    value, magnitude = dy - p * total(dy), abs(dy) + p * spread
    return where_used(dy, cooled(Exact(value, magnitude, spread + 1), temperature))


def softmax_grad(y, dy, temperature=1.0):
    magnitude = abs(y) * (abs(dy) + total(abs(dy * y)))
    exact = Exact(y * (dy - total(dy * y)), magnitude, abs(y) * y.shape[-1] + 1)
    return where_used(dy, cooled(exact, temperature))


def label_scores(logits, labels, *, axis=None, ignore_index=-100, temperature=1.0, softcap=None):
    """The three results, stacked."""
    axis = -1 if axis is None else axis
    options = {"axis": axis, "reduction": "none", "temperature": temperature, "softcap": softcap}
    cost = class_axis_loss(
        softmax_cross_entropy, logits, labels, ignore_index=ignore_index, **options
    )[0]
    is_kept = np.full(np.shape(labels), ignore_index is None) | (
        widen(labels) != widen(ignore_index or 0)
    )
    entropy = class_axis_loss(capped_entropy, logits, sample_weight=is_kept, **options)[0]
    order = np.argsort(-np.moveaxis(widen(logits), axis, -1), kind="stable")
    rank = (order == widen(labels).reshape(*order.shape[:-1], 1)).argmax(axis=-1)
    rank = np.where(is_kept & ~np.isnan(cost.value), rank.reshape(is_kept.shape), -1)
    parts = cost._replace(value=-cost.value), entropy, Exact(widen(rank), 0 * rank, 0 * rank)
    return Exact(*(np.stack([np.reshape(a, is_kept.shape) for a in each]) for each in zip(*parts)))


def capped_entropy(x, t, w, temperature, softcap):
    if softcap is None:
        return softmax_entropy(x, t, w, temperature)
    x, slope = capped(x, temperature, softcap)
    value, gradient = softmax_entropy(x, t, w)
    return value, sloped(gradient, slope, temperature)


def sloped(exact, slope, temperature):
    """Times the slope of a cap, which may itself flush. NaN stays NaN where the slope is 0."""
    flushable = exact.flushable * slope + exact.magnitude * (1 + 1 / WIDE(temperature)) + 1
    return Exact(exact.value * slope, exact.magnitude * slope, flushable)


def label_scores_grad(
    logits, labels, *, d_log_prob=None, d_entropy=None, axis=None, ignore_index=-100, **own
):
    """The cross entropy's gradient, negated, plus the entropy's."""
    options = {"axis": -1 if axis is None else axis, "reduction": "none"}
    options.update({"temperature": 1.0, "softcap": None, **own})
    is_kept = np.full(np.shape(labels), ignore_index is None) | (
        widen(labels) != widen(ignore_index or 0)
    )
    first, second = (widen(0 if each is None else each) for each in (d_log_prob, d_entropy))
    kept = {"sample_weight": is_kept}
    of_cost = class_axis_loss(
        softmax_cross_entropy, logits, labels, ignore_index=None, grad_output=-first, **kept,
        **options,
    )[1]  # fmt: skip
    of_entropy = class_axis_loss(capped_entropy, logits, grad_output=second, **kept, **options)[1]
    return Exact(*map(np.add, of_cost, of_entropy))


def by_name(*formulas):
    return {formula.__name__: formula for formula in formulas}


ELEMENTWISE = by_name(binary_cross_entropy, binary_cross_entropy_with_logits, sigmoid_focal_loss)
CLASS_AXIS = by_name(
    cross_entropy,
    nll_loss,
    softmax_cross_entropy,
    softmax_focal_loss,
    softmax_kl_divergence,
    distillation_loss,
    softmax_entropy,
)
MAPS = by_name(sigmoid, log_sigmoid)
PLAIN = by_name(log_softmax, softmax, logsumexp, log_softmax_grad, softmax_grad, label_scores)
PLAIN.update(MAPS, label_scores_grad=label_scores_grad)


# Targets, weights and reductions, which all the losses of a family share.


def rounded(array, prediction):
    """A target or weight as the kernels see it: in the prediction's working precision."""
    return widen(array).astype(working_dtype(prediction)).astype(WIDE)


def rounded_weight(array, prediction):
    """A sample or class weight. Its scale may cancel, so only its digits are rounded."""
    fraction, exponent = np.frexp(widen(array))
    return np.ldexp(rounded(fraction, prediction), exponent)


def widened_options(options):
    """NumPy 1.19 recurses without end on a longdouble times an int beyond int64."""
    return {key: WIDE(item) if type(item) is int else item for key, item in options.items()}


def paired(array, shape):
    """Let (N, 1) stand for (N,), (N, 1, L) for (N, L), and the reverse; broadcast the rest."""
    shorter, longer = sorted([array.shape, shape], key=len)
    if longer in ((*shorter, 1), (*shorter[:1], 1, *shorter[1:])):
        return array.reshape(shape)
    return np.broadcast_to(array, shape)


def reciprocal_divisor(reduction, normalizer, mean_divisor):
    if normalizer is None:
        normalizer = mean_divisor if reduction == "mean" else 1
    divisor = WIDE(normalizer)
    return 1 / divisor if divisor else divisor


def elementwise_loss(
    formula,
    prediction,
    target,
    *,
    reduction="mean",
    weight=None,
    pos_weight=None,
    sample_weight=None,
    normalizer=None,
    grad_output=None,
    background=None,
    fg_num=None,
    ignore_index=None,
    **own,
):
    x = widen(prediction)
    counted = np.ones(x.shape, WIDE)
    if background is None:
        t = paired(rounded(target, prediction), x.shape)
        if ignore_index is not None:
            ignored = rounded(ignore_index, prediction)
            counted = counted * ~(np.isnan(t) if np.isnan(ignored) else t == ignored)
    else:
        labels = widen(target).reshape(*x.shape[:-1], 1)
        t = widen(labels == np.arange(x.shape[-1]) + (background == 0))
        counted = counted * (labels != (-1 if ignore_index is None else ignore_index))
    if np.ndim(own.get("alpha")):
        own["alpha"] = rounded(own["alpha"], prediction)
    if sample_weight is not None:
        leading = rounded_weight(sample_weight, prediction)
        if x.shape[1:2] == (1,) and leading.shape == x.shape[:1] + x.shape[2:]:
            leading = leading.reshape(x.shape)
        padding = (1,) * (x.ndim - leading.ndim)
        counted = counted * paired(leading.reshape(leading.shape + padding), x.shape)
    if pos_weight is not None:
        own["pos_weight"] = paired(rounded(pos_weight, prediction), x.shape)
    if fg_num is not None:
        normalizer = max(np.asarray(fg_num).item(), 1)
    scale = counted * reciprocal_divisor(reduction, normalizer, counted.sum())
    if weight is not None:
        scale = scale * paired(rounded(weight, prediction), x.shape)
    upstream = 1 if grad_output is None else paired(widen(grad_output), x.shape)

    value, *derivatives = formula(x, t.clip(0, 1), **widened_options(own))
    value = value.scaled(scale)
    if reduction != "none":
        value = value.map(np.sum)
    return value, *(each.scaled(times(scale, upstream)) for each in derivatives)


def class_axis_loss(
    formula,
    prediction,
    target=None,
    *,
    axis=None,
    ignore_index=-100,
    class_weight=None,
    reduction="mean",
    sample_weight=None,
    normalizer=None,
    grad_output=None,
    **own,
):
    axis = -1 if axis is None else axis
    x = np.moveaxis(widen(prediction), axis, -1)
    samples, classes = x.shape[:-1], x.shape[-1]
    target = np.zeros(np.shape(prediction)) if target is None else target
    is_dense = np.shape(target) == np.shape(prediction)
    loss_shape = samples if is_dense else np.shape(target)
    with_unit_axis = np.expand_dims(np.empty(samples), axis).shape

    def per_sample(array):
        if array.shape not in (samples, with_unit_axis):
            array = np.broadcast_to(array, loss_shape)
        return array.reshape(*samples, 1)

    w = rounded_weight(np.ones(classes) if class_weight is None else class_weight, prediction)
    kept = rounded_weight(1 if sample_weight is None else sample_weight, prediction)
    kept = per_sample(np.broadcast_to(kept, with_unit_axis if kept.ndim == x.ndim else samples))
    if is_dense:
        t = np.moveaxis(rounded(target, prediction), axis, -1)
        mean_divisor = kept.sum()
    else:
        labels = per_sample(widen(target))
        t = widen(labels == np.arange(classes))
        if ignore_index is not None:
            kept = kept * (labels != widen(ignore_index))
        mean_divisor = (kept * total(w * t)).sum()
    scale = kept * reciprocal_divisor(reduction, normalizer, mean_divisor)
    upstream = 1 if grad_output is None else per_sample(widen(grad_output))

    own = widened_options(own)
    results = formula(x, t, w, **own)
    if own.get("softcap") is not None and working_dtype(prediction) == np.float64:
        sizes = abs(capped(x, own.get("temperature", 1), own["softcap"])[0])
        largest = np.where(np.isfinite(sizes), sizes, 0).max(axis=-1, keepdims=True)
        results = [each.loosened(np.maximum(largest / 100, 1)) for each in results]
    terms, *derivatives = results
    value = terms.scaled(scale).map(total)
    value = value.map(lambda part: part.reshape(loss_shape) if reduction == "none" else part.sum())
    derivatives = [each.scaled(times(scale, upstream)) for each in derivatives]
    return value, *(each.map(lambda part: np.moveaxis(part, -1, axis)) for each in derivatives)


def plain_function(formula, x, grad_output=None, *, axis=-1, keepdims=False, weights=None, **own):
    if formula in MAPS.values():
        return formula(widen(x))
    shape, is_summary = np.shape(x), formula is logsumexp
    if weights is not None:
        formula, grad_output = weighted_logsumexp, paired(np.asarray(weights), shape)
    operands = [widen(x)] if grad_output is None else [widen(x), rounded(grad_output, x)]
    axes = range(len(shape)) if axis is None else axis if isinstance(axis, tuple) else [axis]
    last = range(-len(axes), 0)
    operands = [np.moveaxis(operand, axes, last) for operand in operands]
    moved = operands[0].shape
    samples, classes = moved[: len(shape) - len(axes)], moved[len(shape) - len(axes) :]
    rows = (operand.reshape(*samples, math.prod(classes)) for operand in operands)
    result = formula(*rows, **widened_options(own))
    if is_summary and not keepdims:
        return result.map(lambda part: part[..., 0])
    moved = samples + (1,) * len(axes) if is_summary else moved
    return result.map(lambda part: np.moveaxis(part.reshape(moved), last, axes))


def evaluate(name, *arrays, **options):
    """The exact (value, gradient) of a loss, or (result, None) of a plain function."""
    return evaluate_with_hessian(name, *arrays, **options)[:2]


def evaluate_with_hessian(name, *arrays, **options):
    """The same and the Hessian's diagonal, which is None where the call offers none."""
    with np.errstate(all="ignore"):
        if name in ELEMENTWISE:
            results = elementwise_loss(ELEMENTWISE[name], *arrays, **options)
        elif name in CLASS_AXIS:
            results = class_axis_loss(CLASS_AXIS[name], *arrays, **options)
        elif name.startswith("label_scores"):
            results = [PLAIN[name](*arrays, **options)]
        else:
            results = [plain_function(PLAIN[name], *arrays, **options)]
    return (*results, None, None)[:3]
