/* Computes the soft cap of logits, cap tanh(x / cap), on vectors.
 *
 * The work is in double: in plain float, a capped logit near 50 would be off by 1e-5, and so would
 * its probability. The distance between two capped logits can then be rounded to `real`.
 * formulas/small_caps.pxd has a faster way for the usual caps. */
#ifndef CYLOSS_VECTOR_CAP_H
#define CYLOSS_VECTOR_CAP_H

#include "vector_math.h"

typedef uint64_t double_bits __attribute__((vector_size(CYLOSS_VECTOR_BYTES)));

#if defined(X86) && defined(__FMA__) && CYLOSS_VECTOR_BYTES >= 32
#if CYLOSS_VECTOR_BYTES == 32
#define X86_DOUBLE(name) _mm256_##name##_pd
#else
#define X86_DOUBLE(name) _mm512_##name##_pd
#endif
#define wide_mul_add X86_DOUBLE(fmadd)
#define wide_minimum X86_DOUBLE(min)
#else
#ifdef NEON
#define wide_mul_add(a, b, c) vfmaq_f64(c, a, b)
#else
#define wide_mul_add(a, b, c) ((a) * (b) + (c))
#endif
PRIMITIVE double_vec wide_minimum(double_vec bound, double_vec v) {
    double_bits is_above = (double_bits)(bound < v);
    return (double_vec)((is_above & (double_bits)bound) | (~is_above & (double_bits)v));
}
#endif

PRIMITIVE double_vec wide_splat(double x) { return x - (double_vec){0}; }

/* Returns tanh(rate x / 2), and sets `slope` to 2^LIFT (1 - tanh^2) / 4. Without 2^LIFT, a tiny
 * slope would be flushed to 0 before a low temperature could scale it into the normal range. */
#define LIFT BY_PRECISION(0, 128)
PRIMITIVE double_vec wide_tanh(double_vec x, double rate, double_vec *slope) {
    double_bits sign = (double_bits)x & (double_bits)wide_splat(-0.0);
    double_vec size = (double_vec)((double_bits)x ^ sign) * rate;
    size = wide_minimum(wide_splat((1023 + LIFT) * LN_2), size);
    double_vec rounder = wide_splat(0x1.8p52 + 1023 + LIFT);
    double_vec rounded = wide_mul_add(size, wide_splat(-LOG2_E), rounder), n = rounded - rounder;
    double_vec r = wide_mul_add(n, wide_splat(-0x1.62e42fefa38p-1), -size);
    r = wide_mul_add(n, wide_splat(-0x1.ef35793c7673p-45), r);
    double_vec series = wide_splat(DOUBLE_EXP_TERMS[10]);
#pragma GCC unroll 10
    for (int i = 9; i >= 0; i--) series = wide_mul_add(series, r, wide_splat(DOUBLE_EXP_TERMS[i]));
    double_vec lifted = (double_vec)((double_bits)rounded << 52), excess = series * r;
    double_vec power = lifted * BY_PRECISION(1, 0x1p-128);
    double_vec less_one = wide_mul_add(excess, power, power - 1), inverse = 1 / (2 + less_one);
    *slope = wide_mul_add(excess, lifted, lifted) * (inverse * inverse);
    return (double_vec)((double_bits)(less_one * -inverse) ^ sign);
}

/* Returns half of cap (tanh(rate top / 2) - tanh(rate x / 2)), and sets `slope` to the derivative
 * of cap tanh(rate x / 2) in x. */
PRIMITIVE vec half_gap_under_cap(vec x, vec top, double cap, double rate, vec *slope) {
    double_vec gaps[HALVES], slopes[HALVES], unused;
#pragma GCC unroll 2
    for (int half = 0; half < HALVES; half++) {
        double_vec of_x = wide_tanh(widened(x, half), rate, &slopes[half]);
        gaps[half] = (wide_tanh(widened(top, half), rate, &unused) - of_x) * (cap / 2);
        slopes[half] *= 2 * cap * rate * BY_PRECISION(1, 0x1p-128);
    }
    *slope = narrowed(slopes);
    return narrowed(gaps);
}

#endif
