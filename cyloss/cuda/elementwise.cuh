// The loop over the elements of an elementwise loss. A thread takes 16 bytes of them at a time.
#pragma once
#include "reduce.cuh"

constexpr int PACK = 16 / sizeof(Stored);

struct Element {
    real value, gradient, hessian;
    bool bad_prediction;
};

template <class T> struct alignas(sizeof(T) * PACK < 16 ? sizeof(T) * PACK : 16) Pack {
    T items[PACK];
};

template <class T> INLINE bool holds_pack(const T *items, int count) {
    return count == PACK && reinterpret_cast<size_t>(items) % alignof(Pack<T>) == 0;
}

// Elements past `count` become 0.
template <class T> INLINE void load_items(const T *items, int count, real (&v)[PACK]) {
    if (holds_pack(items, count)) {
        const Pack<T> pack = *reinterpret_cast<const Pack<T> *>(items);
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = real(pack.items[i]);
    } else {
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = i < count ? real(items[i]) : 0;
    }
}

INLINE void store_items(Stored *items, int count, const real (&v)[PACK]) {
    Pack<Stored> pack;
#pragma unroll
    for (int i = 0; i < PACK; i++) pack.items[i] = Stored(v[i]);
    if (holds_pack(items, count)) {
        *reinterpret_cast<Pack<Stored> *>(items) = pack;
    } else {
#pragma unroll
        for (int i = 0; i < PACK; i++)
            if (i < count) items[i] = pack.items[i];
    }
}

INLINE void load_run(const Operand &operand, index_t item, int count, real (&v)[PACK]) {
    if (operand.dtype == CYLOSS_DTYPE) {
        load_items(reinterpret_cast<const Stored *>(operand.data) + item, count, v);
    } else if (operand.dtype == REAL_DTYPE) {
        load_items(reinterpret_cast<const real *>(operand.data) + item, count, v);
    } else {
        load_items(operand.data + item, count, v);
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = operand.dtype == BOOL ? v[i] != 0 : v[i];
    }
}

// An absent operand is all ones.
INLINE void load_operand(const Operand &operand, index_t first, int count, real (&v)[PACK]) {
    if (!operand.data) {
#pragma unroll
        for (int i = 0; i < PACK; i++) v[i] = 1;
        return;
    }
    index_t item = item_of(operand, first);
    if (operand.repeat == 1 && (!operand.period || item + count <= operand.period))
        return load_run(operand, item, count, v);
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

// Turns focal labels into targets, NaN for a bad one, and zeroes ignored rows' weights.
INLINE void expand_labels(const Problem &p, index_t first, int count, real (&t)[PACK],
                          real (&weights)[PACK]) {
    const index_t line = p.inner == 1 ? first : first / p.inner, outer = line / p.classes;
    index_t within = first - line * p.inner, column = line - outer * p.classes;
    index_t row = outer * p.inner, label = IGNORED;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        if (i < count && (i == 0 || column == 0 || p.inner != 1)) label = label_of(p, row + within);
        t[i] = label == BAD_LABEL ? real(NAN) : label == column + p.first_label;
        if (label == IGNORED) weights[i] = 0;
        if (++within == p.inner) {
            within = 0;
            if (++column == p.classes) column = 0, row += p.inner;
        }
    }
}

// Without `weighted`, the targets are a full array and there is no other operand and no Hessian.
// That kernel needs fewer registers, and so keeps more loads in flight.
template <Element formula(const Constants &, real, real, real), bool weighted>
INLINE void element_loop(const Problem &p) {
    double total = 0;
    bool bad = false;
    for (index_t first = first_position() * PACK; first < p.count;
         first += position_step() * PACK) {
        const int count = p.count - first < PACK ? p.count - first : PACK;
        real x[PACK], t[PACK], weights[PACK], pos_weights[PACK], upstream[PACK];
        load_items(p.x + first, count, x);
        if constexpr (weighted) {
            load_operand(p.weight, first, count, weights);
            load_operand(p.pos_weight, first, count, pos_weights);
            load_operand(p.grad_output, first, count, upstream);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                bad |= outside(weights[i], 0, REAL_MAX) || outside(pos_weights[i], 0, REAL_MAX);
            if (p.has_labels)
                expand_labels(p, first, count, t, weights);
            else
                load_operand(p.target, first, count, t);
        } else {
            load_run(p.target, first, count, t);
        }
        real values[PACK], gradients[PACK], hessians[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const Element element = formula(p.k, x[i], t[i], weighted ? pos_weights[i] : 1);
            const real weight = i >= count ? 0 : weighted ? weights[i] * p.k.unit : p.k.unit;
            const real scale = term(weight, p.k.gradient_scale * (weighted ? upstream[i] : 1));
            const real value = term(weight, element.value);
            bad |= weight != 0 && (element.bad_prediction || outside(t[i], 0, 1));
            total += value;
            values[i] = term(p.k.value_scale, value);
            gradients[i] = term(scale, element.gradient);
            if (weighted && p.hessian) hessians[i] = term(scale, element.hessian);
        }
        if (p.values) store_items(static_cast<Stored *>(p.values) + first, count, values);
        if (p.result) store_items(p.result + first, count, gradients);
        if (weighted && p.hessian) store_items(p.hessian + first, count, hessians);
    }
    leave_partial(p.partials, total, bad);
}

#define ELEMENTWISE_KERNELS(formula)                                                           \
    extern "C" __global__ void __launch_bounds__(256, 4) formula##_plain(const Problem p) {    \
        element_loop<formula, false>(p);                                                       \
    }                                                                                          \
    extern "C" __global__ void __launch_bounds__(256, 2) formula##_weighted(const Problem p) { \
        element_loop<formula, true>(p);                                                        \
    }
