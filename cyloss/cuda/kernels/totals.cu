// The kernels that run before a loss, and turn its weights into a divisor and scales. Their results
// stay on the GPU, so the host need not wait between launches.
//
// _core/scales.pxd explains why weights are scaled. A loss's kernels multiply each weight by one
// power of two. Where that might not be enough, `scale_weights` first writes them a scaled copy.
#include "../../_core/scales.h"
#include "wide_sums.cuh"

constexpr bool IN_DOUBLE = sizeof(real) == 8;

// An operand's value, without rounding it to `real`. It may also be float64, int64 or int32.
INLINE double exact_number(const Operand &operand, index_t item) {
    if (operand.dtype == FLOAT64) return reinterpret_cast<const double *>(operand.data)[item];
    if (operand.dtype == INT64) return reinterpret_cast<const index_t *>(operand.data)[item];
    if (operand.dtype == INT32) return reinterpret_cast<const int *>(operand.data)[item];
    return number_at(operand.data, operand.dtype, item);
}

// A position's weight: 1 if there are no weights, and NaN if it is invalid.
INLINE double weight_at(const Totals &t, const Operand &weights, index_t position) {
    const double weight = weights.data ? exact_number(weights, item_of(weights, position)) : 1;
    if (!(weight >= 0 && real(weight) <= REAL_MAX)) return NAN;
    return t.weights_cancel ? weight : real(weight);
}

// The next three functions return one thread's share of the mean's divisor. They leave out bad
// weights and labels, so that those spoil only their own samples.

// Counts the labels that are not ignored, for a call without weights.
INLINE Partial count_labels(const Problem &p) {
    constexpr int IN_FLIGHT = 8;  // loads, since a single block may have all the labels to read
    unsigned counted = 0;
    bool bad = false;
    const index_t step = position_step();
    for (index_t first = first_position(); first < p.count; first += IN_FLIGHT * step) {
        index_t labels[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            labels[i] = stored_label(p, smaller(first + i * step, p.count - 1));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const bool counts = (first + i * step < p.count) & !is_ignored(p, labels[i]);
            const bool in_range = is_in_range(p, labels[i]);
            counted += counts & in_range, bad |= counts & !in_range;
        }
    }
    return {double(counted), bad, 0};
}

// Sums the samples' weights, each times its label's class weight.
INLINE Partial sum_sample_weights(const Totals &t) {
    const Problem &p = t.p;
    Partial sum{};
    for (index_t sample = first_position(); sample < p.count; sample += position_step()) {
        const double weight = weight_at(t, p.weight, sample);
        const index_t label = p.has_labels ? label_of(p, sample) : 0;
        if (isnan(weight) || (label == BAD_LABEL && weight != 0))
            sum.bad = true;
        else if (label >= 0)
            add_product(sum, weight, p.has_labels ? weight_at(t, p.class_weight, label) : 1);
    }
    return sum;
}

// Sums the weights of the positions that are not ignored, for focal labels or dense targets. The
// loss's own kernel validates those labels and targets.
INLINE Partial sum_element_weights(const Totals &t) {
    const Problem &p = t.p;
    Partial sum{};
    for (index_t element = first_position(); element < p.count; element += position_step()) {
        bool counts = !p.has_labels || label_of(p, sample_of(p, element)) != IGNORED;
        if (p.has_ignored_target) counts = !is_ignored_target(p, number_or_one(p.target, element));
        if (t.scaled_weights) {
            const double weight = weight_at(t, p.weight, element);
            sum.bad |= isnan(weight);
            if (counts && !isnan(weight)) add_product(sum, weight, 1);
        } else {  // the same with less arithmetic in double, which most GPUs are slow at
            const real weight = number_or_one(p.weight, element);
            sum.bad |= outside(weight, 0, REAL_MAX);
            if (counts && !outside(weight, 0, REAL_MAX)) sum.total += weight;
        }
    }
    return sum;
}

// The block's share of what the call sums.
INLINE Partial block_weights(const Totals &t) {
    return wide_block_sum(t.summed == KEPT_LABELS       ? count_labels(t.p)
                          : t.summed == SAMPLE_WEIGHTS  ? sum_sample_weights(t)
                          : t.summed == ELEMENT_WEIGHTS ? sum_element_weights(t)
                                                        : Partial{});
}

// Leaves a partial sum for each block, where there are too many weights for `set_scales` alone.
KERNEL sum_weights(const Totals t) {
    const Partial sum = block_weights(t);
    if (threadIdx.x == 0) t.p.partials[blockIdx.x] = sum;
}

// Adds up the partial sums that `sum_weights` has left.
INLINE Partial joined_weights(const Totals &t) {
    Partial sum{};
    for (index_t i = threadIdx.x; i < t.partial_count; i += THREADS) {
        const Partial part = t.p.partials[i];
        add_wide(sum, part.total, part.exponent), sum.bad |= part.bad;
    }
    return wide_block_sum(sum);
}

// The sum of the weights, or else the normalizer or the count. A bad normalizer gives NaN.
INLINE Partial divisor_of(const Totals &t) {
    const Partial sum = t.partial_count ? joined_weights(t) : block_weights(t);
    if (t.repeats) return {sum.total * t.repeats, sum.bad, sum.exponent};
    if (!t.normalizer.data) return {t.p.divisor.fixed, sum.bad, int(t.p.divisor.fixed_exponent)};
    const double given = exact_number(t.normalizer, 0);
    const double normalizer = t.is_fg_num ? fmax(given, 1.0) : given;
    return {isfinite(given) && normalizer >= 0 ? normalizer : NAN, sum.bad, 0};
}

struct ClassWeights {
    double largest;
    bool has_tiny, has_bad;
};

INLINE ClassWeights survey_class_weights(const Totals &t) {
    if (!t.p.class_weight.data) return {};
    double largest = 0;
    bool has_tiny = false, has_bad = false;
    for (index_t i = threadIdx.x; i <= t.p.highest_label; i += THREADS) {
        const double weight = weight_at(t, t.p.class_weight, i);
        largest = fmax(largest, weight);
        has_tiny |= 0 < weight && weight < tiny_weight(IN_DOUBLE), has_bad |= isnan(weight);
    }
    largest = reduce(whole_block(), largest, [](double a, double b) { return fmax(a, b); });
    has_tiny = __syncthreads_or(has_tiny);
    return {largest, has_tiny, __syncthreads_or(has_bad) != 0};
}

// Chooses the powers of two for `scale_weights`, and returns the scales that go with them.
INLINE LossScales choose_exponents(const Totals &t, const Partial &divisor,
                                   const ClassWeights &classes, CallState &state) {
    const Divisor &given = t.p.divisor;
    const double class_scale = class_weight_scale_for(classes.largest, given.z_loss, IN_DOUBLE);
    // The GPU keeps subnormals, so it can work with a smaller divisor than the CPU.
    state.moves_class_exponent =
        t.p.class_weight.data && t.weights_cancel && t.only_label_counts &&
        has_extreme_weights(ldexp(divisor.total, divisor.exponent), tiny_weight(IN_DOUBLE),
                            class_scale, classes.has_tiny, classes.largest, IN_DOUBLE);
    if (!state.moves_class_exponent)
        state.class_exponent = class_weight_exponent(classes.largest, given.z_loss, IN_DOUBLE);
    // `loss_scales` gets at most 2^500 of the divisor. The rest of its exponent scales the weights.
    int exponent;
    const double fraction = frexp(divisor.total, &exponent);
    exponent += divisor.exponent + state.class_exponent;
    const int taken = max(-500, min(exponent, 500));
    LossScales scales =
        loss_scales(ldexp(fraction, taken), t.positions, true, given.grad_output, true);
    // Store the weights at half their scale, so that a valid one stays finite and passes the loss's
    // check. The loss's kernels then double it.
    state.weight_exponent = ilogb(scales.weight_scale) - (exponent - taken) - 1;
    scales.weight_scale = 2;
    return scales;
}

// Starts the `CallState`: validates the weights, and turns the divisor into scales. Runs as one
// block. It also stores the outcome of a loss over no positions, for which nothing else runs.
KERNEL set_scales(const Totals t) {
    const Partial divisor = divisor_of(t);
    const ClassWeights classes = survey_class_weights(t);
    if (threadIdx.x != 0) return;
    if (t.divisor_out) {  // which is NaN, and so a bad normalizer, if a double cannot hold it
        const double whole = ldexp(divisor.total, divisor.exponent);
        *t.divisor_out = whole >= 0x1p-1022 || divisor.total == 0 ? whole : NAN;
    }
    CallState state{Scales{1, NAN, NAN, NAN, NAN}, 0, BAD_INPUT};
    if (!classes.has_bad && !isnan(divisor.total)) {
        const LossScales s =
            t.scaled_weights ? choose_exponents(t, divisor, classes, state)
                             : loss_scales(divisor.total, t.positions, t.is_weighted,
                                           t.p.divisor.grad_output, IN_DOUBLE);
        state.scales = {real(s.weight_scale), real(s.value_scale), real(s.gradient_scale),
                        real(ldexp(t.p.divisor.z_loss, state.class_exponent)), s.divisor};
        state.status = divisor.bad ? BAD_INPUT : DONE;
    }
    *t.p.state = state;
    store_outcome(t.p, 0, has_failed(&state));
}

// Scales the weights and the class weights, and only then rounds them to `real`.
KERNEL scale_weights(const Totals t) {
    const Problem &p = t.p;
    const CallState state = *p.state;
    for (index_t i = first_position(); i < t.weight_count; i += position_step()) {
        const index_t label = p.has_labels ? label_of(p, i) : 0;
        int moved = 1;
        if (state.moves_class_exponent && label >= 0)
            frexp(weight_at(t, p.class_weight, label), &moved);
        const double weight = weight_at(t, p.weight, i);
        const real scaled = ldexp(weight, state.weight_exponent + moved - 1);
        // A bad label is an error if its weight is not 0, however small it is.
        const bool hides_error = label == BAD_LABEL && weight > 0;
        t.scaled_weights[i] = hides_error ? 1 : scaled > REAL_MAX ? REAL_MAX : scaled;
    }
    if (!t.scaled_class_weights) return;
    for (index_t i = first_position(); i <= p.highest_label; i += position_step()) {
        const double weight = weight_at(t, p.class_weight, i);
        int moved;
        t.scaled_class_weights[i] = state.moves_class_exponent
                                        ? 2 * frexp(weight, &moved)
                                        : ldexp(weight, state.class_exponent);
    }
}
