/* Computes exp, log and pow on vectors. Polynomials are minimax fits, lowest power first.
 *
 * Every function passes NaN through. A result below the smallest normal number may be 0, except in
 * exp_subnormal. tests/kernels/test_vector_math.py checks the error bounds stated here.
 */
#ifndef CYLOSS_VECTOR_MATH_H
#define CYLOSS_VECTOR_MATH_H

#include "vector.h"

#define EXPONENT_BIAS BY_PRECISION(127, 1023)
#define LOG2_E 0x1.71547652b82fep0
#define LN_2 0x1.62e42fefa39efp-1
#define EXP_FLOOR (-EXPONENT_BIAS * LN_2) /* whose exp is exactly 0 */
#define FLUSH_EDGE ((real)BY_PRECISION(-87, -708)) /* a little above log(REAL_MIN) */
/* ln 2 in two parts; an exponent times the first is exact. */
#define LN_2_HIGH BY_PRECISION(0x1.62e4p-1, 0x1.62e42fefa38p-1)
#define LN_2_LOW BY_PRECISION(0x1.7f7d1cp-20, 0x1.ef35793c7673p-45)
/* Adding this rounds to an integer, and leaves it, biased, in the low bits. */
#define ROUNDER (BY_PRECISION(0x1.8p23, 0x1.8p52) + EXPONENT_BIAS)
/* 2^MANTISSA_BITS, which makes a subnormal normal. */
#define NORMALISER BY_PRECISION(0x1p23, 0x1p52)

/* (exp(r) - 1) / r for |r| <= ln(2) / 2 */
static const double DOUBLE_EXP_TERMS[] = {
    0x1.0000000000000p+0,  0x1.000000000000bp-1,  0x1.55555555554b3p-3,  0x1.555555555017ap-5,
    0x1.111111112f8afp-7,  0x1.6c16c185607b2p-10, 0x1.a01a0111b20d1p-13, 0x1.a019974c6c744p-16,
    0x1.71df48eada529p-19, 0x1.28afa6078ae6fp-22, 0x1.ad5966cd1aa68p-26};
#if CYLOSS_REAL_BYTES == 4
static const real EXP_TERMS[] = {0x1.fffff6p-1f, 0x1.fffdc6p-2f, 0x1.555a6cp-3f, 0x1.573a6cp-5f,
                                 0x1.0fa820p-7f};
/* (2 atanh(s / 2) - s) / s^3 in powers of s^2, for |s| <= 0.344 and for s <= 2/3 */
static const real NARROW_LOG_TERMS[] = {0x1.55557ap-4f, 0x1.995eb6p-7f, 0x1.31e34cp-9f};
static const real WIDE_LOG_TERMS[] = {0x1.555500p-4f, 0x1.99d27cp-7f, 0x1.1eb612p-9f,
                                      0x1.1ef872p-11f};
#else
#define EXP_TERMS DOUBLE_EXP_TERMS
static const real NARROW_LOG_TERMS[] = {
    0x1.5555555555592p-4,  0x1.999999997fd77p-7,  0x1.24924941f4f98p-9, 0x1.c71c52060891fp-12,
    0x1.74663fa22522fp-14, 0x1.39a1a6f536fb2p-16, 0x1.2f0634a998dd3p-18};
static const real WIDE_LOG_TERMS[] = {
    0x1.5555555555947p-4,  0x1.99999998e9941p-7,  0x1.249249790d81ap-9,
    0x1.c71c4a17f52b0p-12, 0x1.746258dc1b9a0p-14, 0x1.3aa89dbaf3c40p-16,
    0x1.16444ba825581p-18, 0x1.956f510bb81efp-21, 0x1.6b7f0f042c433p-22};
#endif

#define POLYNOMIAL(terms, x) polynomial(terms, sizeof terms / sizeof(real), x)

/* Evaluates a polynomial by Horner's rule. A long polynomial is evaluated in x^2 over pairs of
 * terms, which halves the latency for one more multiplication. */
PRIMITIVE vec polynomial(const real *terms, int count, vec x) {
    vec square = x * x, sum = splat(terms[count - 1]);
    if (count <= 5) {
#pragma GCC unroll 8
        for (int i = count - 2; i >= 0; i--) sum = mul_add(sum, x, splat(terms[i]));
        return sum;
    }
    if (count % 2 == 0) sum = mul_add(sum, x, splat(terms[count - 2]));
#pragma GCC unroll 8
    for (int i = (count - 1) / 2 * 2 - 2; i >= 0; i -= 2)
        sum = mul_add(sum, square, mul_add(splat(terms[i + 1]), x, splat(terms[i])));
    return sum;
}

/* exp(r) 2^n, where `rounded` is n + ROUNDER. n = -EXPONENT_BIAS gives exactly 0. */
PRIMITIVE vec scaled_exp(vec r, vec rounded) {
    return mul_add(POLYNOMIAL(EXP_TERMS, r), r, splat(1)) * (vec)((bits)rounded << MANTISSA_BITS);
}

PRIMITIVE vec minus_n_ln2(vec x, vec n) {
    return mul_add(n, splat(-LN_2_LOW), mul_add(n, splat(-LN_2_HIGH), x));
}

/* Splits max(x, EXP_FLOOR) into r + n ln 2. Returns r, and sets `rounded` to n + ROUNDER. */
PRIMITIVE vec reduce_exponent(vec x, vec *rounded) {
    x = maximum(splat(EXP_FLOOR), x);
    *rounded = mul_add(x, splat(LOG2_E), splat(ROUNDER));
    return minus_n_ln2(x, *rounded - splat(ROUNDER));
}

/* exp(x) for x <= 1, -inf included. exp(0) is exactly 1. Within 3 ULP. */
PRIMITIVE vec exp_nonpositive(vec x) {
    vec rounded, r = reduce_exponent(x, &rounded);
    return scaled_exp(r, rounded);
}

/* exp(x) for x <= FLUSH_EDGE. Arithmetic would flush a subnormal result, so its bits are taken from
 * the mantissa of 1 + exp(x) / REAL_MIN. Within 3 ULP. */
PRIMITIVE vec exp_subnormal(vec x) {
    vec scaled = exp_nonpositive(minus_n_ln2(x, splat(1 - EXPONENT_BIAS)));
    vec subnormal = (vec)((bits)(splat(1) + scaled) - (bits)splat(1));
    return choose(less(scaled, splat(1)), subnormal, scaled * splat(REAL_MIN));
}

/* exp(x - top) for x <= top. `z` is set to a number with the sign of x - top. Where x ties with the
 * top, `z` is +0 and the result is exactly 1. */
PRIMITIVE vec exp_below(vec x, vec top, vec *z) {
#ifdef MASKED
    /* exp would magnify the difference's rounding up to 87 times, so x and the top are each reduced
     * by a multiple of ln 2, which is within 7 ULP. Most of these values are constant in a loop
     * over x, but with only 16 registers they would cost 10%. Where |top| exceeds `far`, every
     * difference that matters is exact. */
    vec far = splat(-2 * EXP_FLOOR), shift = only(less(far, magnitude(top)), top);
    vec near = top - shift;
    vec n_of_top = mul_add(near, splat(LOG2_E), splat(ROUNDER)) - splat(ROUNDER);
    x = maximum(near + splat(EXP_FLOOR), x - shift), *z = x - near;
    vec rounded = mul_add(*z, splat(LOG2_E), splat(ROUNDER));
    vec n = rounded - (splat(ROUNDER) - n_of_top);
    /* In float, ln 2 need not be split: its error cancels as x approaches the top. */
    vec r = BY_PRECISION(mul_add(n, splat(-LN_2), x) - mul_add(n_of_top, splat(-LN_2), near),
                         minus_n_ln2(x, n) - minus_n_ln2(near, n_of_top));
    return scaled_exp(r, rounded);
#elif HAS_FMA && CYLOSS_REAL_BYTES == 4
    /* ln 2 need not be split: its error adds at most 4 ULP to the difference's own rounding. */
    x = maximum(splat(EXP_FLOOR), *z = x - top);
    vec rounded = mul_add(x, splat(LOG2_E), splat(ROUNDER));
    return scaled_exp(mul_add(rounded - splat(ROUNDER), splat(-LN_2), x), rounded);
#else
    return exp_nonpositive(*z = x - top);
#endif
}

/* 2^(x (high + low) + lift), for a whole `lift` and an exponent from -EXPONENT_BIAS to `lift`.
 * Within 4 ULP with a fused multiply-add, which does not round the product; without one, that
 * rounding adds to the error. */
PRIMITIVE vec lifted_exp2_of_product(vec x, vec high, vec low, int lift) {
    vec rounded = mul_add(x, high, splat(ROUNDER + lift));
    vec fraction = mul_add(x, low, mul_add(x, high, splat(ROUNDER + lift) - rounded));
    return scaled_exp(fraction * splat(LN_2), rounded);
}

PRIMITIVE vec exp2_of_product(vec x, vec high, vec low) {
    return lifted_exp2_of_product(x, high, low, 0);
}

/* 2^(exact + rest), for a sum up to 1, -inf included. The sum is never rounded. */
PRIMITIVE vec exp2_of_sum(vec exact, vec rest) {
    vec rounded = maximum(splat(-EXPONENT_BIAS), exact + rest) + splat(ROUNDER);
    vec fraction = maximum(splat(-1), (exact - (rounded - splat(ROUNDER))) + rest);
    return scaled_exp(fraction * splat(LN_2), rounded);
}

/* exp(x) - 1 for x <= 0. Within 3 ULP in double, and 10 in float. */
PRIMITIVE vec expm1_nonpositive(vec x) {
    vec rounded, r = reduce_exponent(x, &rounded);
    vec power = (vec)((bits)rounded << MANTISSA_BITS);
    return mul_add(POLYNOMIAL(EXP_TERMS, r) * r, power, power - splat(1));
}

/* exp(x) for any x. Within 3 ULP for x <= 1; above, as the square of exp(x / 2), within 7. */
PRIMITIVE vec exp_any(vec x) {
    mask large = less(splat(1), x);
    vec half = minimum(splat(EXPONENT_BIAS * LN_2), x * splat(0.5));
    vec e = exp_nonpositive(choose(large, half, x));
    return e * choose(large, e, splat(1));
}

/* log(1 + f) = 2 atanh(s / 2), where s = f / (1 + f / 2). */
#define LOG1P_SERIES(terms, f) ATANH_SERIES(terms, (f) / mul_add(f, splat(0.5), splat(1)))
#define ATANH_SERIES(terms, s) atanh_series(terms, sizeof terms / sizeof(real), s)

PRIMITIVE vec atanh_series(const real *terms, int count, vec s) {
    vec square = s * s;
    return mul_add(polynomial(terms, count, square), square * s, s);
}

/* log(1 + x) for 0 <= x <= 1. Within 3 ULP. */
PRIMITIVE vec log1p_unit(vec x) { return LOG1P_SERIES(WIDE_LOG_TERMS, x); }

/* Finds the k that puts a normal x > 0, divided by 2^k, in [sqrt(1/2), sqrt(2)). Returns k - shift,
 * and sets `inverse_power` to 2^-k. */
PRIMITIVE vec binary_exponent(vec x, int shift, vec *inverse_power) {
    bits one = (bits)splat(1);
    bits biased = ((bits)x + (one - (bits)splat(0x1.6a09e667f3bcdp-1))) >> MANTISSA_BITS;
    *inverse_power = (vec)(one + one - (biased << MANTISSA_BITS));
    return (vec)(biased | (bits)splat(ROUNDER - EXPONENT_BIAS)) - splat(ROUNDER + shift);
}

/* log(x), where x = 2^k (1 + f) unless it is 0. */
PRIMITIVE vec log_from_parts(vec x, vec k, vec f) {
    k = choose(nonzero(x), k, splat(-__builtin_inf()));
    return mul_add(k, splat(LN_2), LOG1P_SERIES(NARROW_LOG_TERMS, f));
}

/* log(x) for 0 <= x < REAL_MAX / 4, subnormals included. Within 3 ULP. */
PRIMITIVE vec log_nonnegative(vec x) {
    mask tiny = less(x, splat(REAL_MIN));
    vec inverse_power, normal = x * choose(tiny, splat(NORMALISER), splat(1));
    vec k = binary_exponent(normal, 0, &inverse_power) - only(tiny, splat(MANTISSA_BITS));
    vec f = mul_add(normal, inverse_power, splat(-1));
    return log_from_parts(x, k, f);
}

/* log(x) for 0 <= x <= 2. No such x overflows when scaled, so subnormals need no test. */
PRIMITIVE vec log_probability(vec x) {
    vec inverse_power, normal = x * splat(NORMALISER);
    vec k = binary_exponent(normal, MANTISSA_BITS, &inverse_power);
    return log_from_parts(x, k, mul_add(normal, inverse_power, splat(-1)));
}

/* log(p) where `outcome` is 1, and log(1 - p) where it is 0, for 0 <= p <= 1. Within 3 ULP. */
PRIMITIVE vec log_likelihood(vec p, vec outcome) {
    vec whole = splat(1) - outcome, part = p * mul_add(outcome, splat(NORMALISER + 1), splat(-1));
    vec inverse_power, sum = whole + part, k = binary_exponent(sum, 0, &inverse_power);
    vec f = mul_add(part, inverse_power, mul_add(whole, inverse_power, splat(-1)));
    return log_from_parts(sum, mul_add(outcome, splat(-MANTISSA_BITS), k), f);
}

/* log(1 + x) for -1 <= x < REAL_MAX / 4. Within 3 ULP. */
PRIMITIVE vec log_one_plus(vec x) {
    vec inverse_power, sum = x + splat(1), k = binary_exponent(sum, 0, &inverse_power);
    /* From x and not from the rounded sum, which has lost the low bits of a small x. */
    vec f = mul_add(x, inverse_power, inverse_power - splat(1));
    return log_from_parts(sum, k, f);
}

/* log(1 + excess / base), with the two passed separately to keep the digits of a small excess.
 * Either the quotient is from 0 to 0.4 and `sum` is 1, or else `base` is 1 and `sum` is 1 + excess,
 * which must then be normal and at most 1. */
PRIMITIVE vec log_over(vec sum, vec base, vec excess) {
    vec inverse_power, k = binary_exponent(sum, 0, &inverse_power);
    vec f = choose(nonzero(k), mul_add(sum, inverse_power, splat(-1)), excess);
    vec s = f / mul_add(f, splat(0.5), base);
    return mul_add(k, splat(LN_2), ATANH_SERIES(NARROW_LOG_TERMS, s));
}

/* x^(high + low) for normal x <= 1 and a power >= 0. Within 4 + 2 power ULP, however small
 * the result, if `high` has at most 12 bits: its product with x's exponent is then exact. */
PRIMITIVE vec power_unit(vec x, vec high, vec low) {
    vec inverse_power, k = binary_exponent(x, 0, &inverse_power);
    vec log_mantissa = LOG1P_SERIES(NARROW_LOG_TERMS, mul_add(x, inverse_power, splat(-1)));
    return exp2_of_sum(high * k, mul_add(log_mantissa, (high + low) * splat(LOG2_E), low * k));
}

#endif
