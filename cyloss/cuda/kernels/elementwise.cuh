// The loops and kernels of elementwise operations. A thread takes one pack (16 bytes) at a time.
#pragma once
#include "elementary.cuh"
#include "packs.cuh"
#include "reduce.cuh"

constexpr double TARGET_SLACK = 1e-5;  // a target's tolerance outside [0, 1]; see _core/problem.pxd

struct Element {
    real value, gradient, hessian;
};

// The base of elementwise losses. A loss adds `Element evaluate(k, x, t, pos_weight)`, for the
// prediction x and the target t. Its results must be NaN if t is NaN. Its file is compiled without
// automatic fusing (see _compiler.py), so it calls `fma` where that saves an instruction.
struct ElementLoss {
    static INLINE bool is_invalid(real /* prediction */) { return false; }
    // Returns whether the constants have their most common values. If so, it also assigns those
    // values as literals, so that the compiler can specialise the loop.
    static INLINE bool pin_defaults(Constants &) { return false; }
};

INLINE void store_items(Stored *items, int count, bool aligned, const real (&v)[PACK]) {
    if (count == PACK) return store_pack(items, aligned || is_aligned(items), v);
#pragma unroll
    for (int i = 0; i < PACK; i++)
        if (i < count) items[i] = Stored(v[i]);
}

// Loads an operand's values for `count` elements, padded with 0. An absent operand gives all ones.
INLINE void load_operand(const Operand &operand, index_t first, int count, real (&v)[PACK]) {
    if (!operand.data) {
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = 1;
        return;
    }
    index_t item = item_of(operand, first);
    if (count == PACK && operand.repeat == 1 && (!operand.period || item + PACK <= operand.period))
        return load_numbers(operand, item, v);
    index_t repeated = first % operand.repeat;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        v[i] = i < count ? number_at(operand.data, operand.dtype, item) : 0;
        if (++repeated == operand.repeat) {
            repeated = 0;
            if (++item == operand.period) item = 0;
        }
    }
}

// Turns focal labels into one-hot targets (NaN for a bad label), and zeroes ignored rows' weights.
INLINE void expand_labels(const Problem &p, index_t first, int count, real (&t)[PACK],
                          real (&weights)[PACK]) {
    const index_t line = p.inner == 1 ? first : first / p.inner, outer = line / p.classes;
    index_t within = first - line * p.inner, column = line - outer * p.classes;
    index_t row = outer * p.inner, label = IGNORED;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        if (i < count && (i == 0 || column == 0 || p.inner != 1)) label = label_of(p, row + within);
        t[i] = label == BAD_LABEL ? real(NAN) : label == column + p.first_label;
        if (label == IGNORED && weights[i] == weights[i]) weights[i] = 0;
        if (++within == p.inner) {
            within = 0;
            if (++column == p.classes) column = 0, row += p.inner;
        }
    }
}

// Computes an elementwise loss, its sum and its derivatives.
//
// If `weighted` is false, the loop assumes the plain case: targets that are not broadcast, no other
// operand, no Hessian, arrays aligned to 16 bytes, a weight scale of 1 and a nonzero gradient
// scale.
template <class Loss, bool weighted>
INLINE void element_loop(const Problem &p, const Constants &k) {
    const Scales scales = scales_of(p);
    double total = 0;
    real nan_if_bad = 0;
    for (index_t first = first_position() * PACK; first < p.count;
         first += position_step() * PACK) {
        const int count = smaller<index_t>(p.count - first, PACK);
        real x[PACK], t[PACK], weights[PACK], pos_weights[PACK], upstream[PACK];
        if (count == PACK) {
            load_stored(p.x + first, !weighted, x);
            if (!weighted) load_numbers(p.target, first, t, true);
        } else {
#pragma unroll
            for (int i = 0; i < PACK; i++) x[i] = i < count ? real(p.x[first + i]) : 0;
            if (!weighted) load_operand(p.target, first, count, t);
        }
        if constexpr (weighted) {
            load_operand(p.weight, first, count, weights);
            load_operand(p.pos_weight, first, count, pos_weights);
            load_operand(p.grad_output, first, count, upstream);
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                if (outside(weights[i], 0, REAL_MAX) ||
                    outside(pos_weights[i], 0, k.per_class_alpha != 0 ? 1 : REAL_MAX))
                    nan_if_bad = weights[i] = NAN;
                weights[i] = i < count ? weights[i] * scales.weight_scale : 0;
            }
            if (p.has_labels)
                expand_labels(p, first, count, t, weights);
            else
                load_operand(p.target, first, count, t);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                if (is_ignored_target(p, t[i]) && !isnan(weights[i])) weights[i] = 0;
        }
        real values[PACK], gradients[PACK], hessians[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const bool is_bad =
                Loss::is_invalid(x[i]) || outside(t[i], -TARGET_SLACK, 1 + TARGET_SLACK);
            t[i] = is_bad ? real(NAN) : fmin(fmax(t[i], real(0)), real(1));
            const Element element = Loss::evaluate(k, x[i], t[i], weighted ? pos_weights[i] : 1);
            if (!weighted || weights[i] != 0) nan_if_bad += t[i];
            if constexpr (weighted) {
                const real scale = term(weights[i], scales.gradient_scale * upstream[i]);
                values[i] = term(weights[i], element.value);
                gradients[i] = term(scale, element.gradient);
                if (p.hessian) hessians[i] = term(scale, element.hessian);
            } else {
                values[i] = element.value, gradients[i] = scales.gradient_scale * element.gradient;
            }
        }
        if (p.result) store_items(p.result + first, count, !weighted, gradients);
        if (weighted && p.hessian) store_items(p.hessian + first, count, false, hessians);
        if (!weighted && count < PACK) {
#pragma unroll
            for (int i = 0; i < PACK; i++) values[i] = i < count ? values[i] : 0;
        }
        real mean = 0;  // of the pack, since its sum may overflow
#pragma unroll
        for (int i = 0; i < PACK; i++) mean = fma(values[i], real(1) / PACK, mean);
        total = fma(double(mean), double(PACK), total);
        if (p.values) {
#pragma unroll
            for (int i = 0; i < PACK; i++) values[i] = term(scales.value_scale, values[i]);
            store_items(static_cast<Stored *>(p.values) + first, count, !weighted, values);
        }
    }
    conclude(p, total, isnan(nan_if_bad));
}

template <class Loss, bool weighted> INLINE void run_elements(const Problem &p) {
    Constants pinned = p.k;
    if (is_stopped(p)) return;
    if (!weighted && Loss::pin_defaults(pinned))
        element_loop<Loss, weighted>(p, pinned);
    else
        element_loop<Loss, weighted>(p, p.k);
}

// Defines a loss's two kernels. The plain one needs fewer registers, so keeps more loads in flight.
// They are compiled together, since an array's address can decide which of them runs.
#define ELEMENTWISE_KERNELS(name, Loss)                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS, 3) name##_plain(const Problem p) {    \
        if constexpr (IS_WANTED(name)) run_elements<Loss, false>(p);                            \
    }                                                                                           \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) name##_weighted(const Problem p) { \
        if constexpr (IS_WANTED(name)) run_elements<Loss, true>(p);                             \
    }

// Applies a function, such as the sigmoid, to every element.
template <real (*formula)(real)> INLINE void map_loop(const Problem &p) {
    const Operand x{reinterpret_cast<const unsigned char *>(p.x), 1, 0, CYLOSS_DTYPE};
    for (index_t first = first_position() * PACK; first < p.count;
         first += position_step() * PACK) {
        const int count = smaller<index_t>(p.count - first, PACK);
        real v[PACK];
        load_operand(x, first, count, v);
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = formula(v[i]);
        store_items(p.result + first, count, false, v);
    }
}

#define MAP_KERNELS(name, formula)                           \
    KERNEL name##_map(const Problem p) {                     \
        if constexpr (IS_WANTED(name)) map_loop<formula>(p); \
    }
