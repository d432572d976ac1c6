/* Defines the SIMD vector type and its basic operations. A vector has CYLOSS_VECTOR_BYTES bytes,
 * and each of its lanes has CYLOSS_REAL_BYTES.
 *
 * Every primitive has a portable form. An intrinsic replaces it where the width is the native one.
 */
#ifndef CYLOSS_VECTOR_H
#define CYLOSS_VECTOR_H

#include <float.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* On x86, GCC interleaves independent chains of instructions only if asked to. */
#if defined(__x86_64__) && !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure", "fp-contract=off")
#endif

#define PRIMITIVE static inline __attribute__((always_inline))

#if CYLOSS_REAL_BYTES == 4
typedef float real;
typedef int32_t signed_lane;
typedef uint32_t unsigned_lane;
#define BY_PRECISION(single, twice) single
#else
typedef double real;
typedef int64_t signed_lane;
typedef uint64_t unsigned_lane;
#define BY_PRECISION(single, twice) twice
#endif

#define REAL_MAX BY_PRECISION(FLT_MAX, DBL_MAX)
#define REAL_MIN BY_PRECISION(FLT_MIN, DBL_MIN)
#define LANES (CYLOSS_VECTOR_BYTES / CYLOSS_REAL_BYTES)
#define PAGE_REALS (4096 / CYLOSS_REAL_BYTES)
#define IN_FLIGHT 4 /* vectors computed side by side, since one chain leaves the core idle */
#define BATCH (IN_FLIGHT * LANES)
#define MANTISSA_BITS BY_PRECISION(23, 52)
#define PIECE_LANES (16 / CYLOSS_REAL_BYTES) /* a piece is a 16-byte part of a vector */
#define PIECES (CYLOSS_VECTOR_BYTES / 16)

typedef real vec __attribute__((vector_size(CYLOSS_VECTOR_BYTES)));
typedef signed_lane signed_bits __attribute__((vector_size(CYLOSS_VECTOR_BYTES)));
typedef unsigned_lane bits __attribute__((vector_size(CYLOSS_VECTOR_BYTES)));
typedef real piece __attribute__((vector_size(16)));
typedef real unaligned_vec
    __attribute__((vector_size(CYLOSS_VECTOR_BYTES), aligned(CYLOSS_REAL_BYTES)));
typedef real unaligned_piece __attribute__((vector_size(16), aligned(CYLOSS_REAL_BYTES)));

#if defined(__SSE2__)
#include <immintrin.h>
#if CYLOSS_VECTOR_BYTES == 16
#define X86(name) BY_PRECISION(_mm_##name##_ps, _mm_##name##_pd)
#elif CYLOSS_VECTOR_BYTES == 32 && defined(__AVX2__)
#define X86(name) BY_PRECISION(_mm256_##name##_ps, _mm256_##name##_pd)
#elif CYLOSS_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define X86(name) BY_PRECISION(_mm512_##name##_ps, _mm512_##name##_pd)
#endif
#elif defined(__aarch64__)
#include <arm_neon.h>
#define NEON
#endif

/* AVX-512 has registers for masks, and nearly any instruction can apply one at no cost. */
#if defined(X86) && CYLOSS_VECTOR_BYTES == 64
#define MASKED(name) BY_PRECISION(_mm512_##name##_ps_mask, _mm512_##name##_pd_mask)
typedef BY_PRECISION(__mmask16, __mmask8) mask;
#else
typedef signed_bits mask;
#endif

#define assume(fact) ((fact) ? (void)0 : __builtin_unreachable())
#define prefetch(address) __builtin_prefetch(address, 0, 2)

PRIMITIVE vec splat(real x) { return x - (vec){0}; }
PRIMITIVE vec load(const real *from) { return *(const unaligned_vec *)from; }
PRIMITIVE void store(real *to, vec v) { *(unaligned_vec *)to = v; }

PRIMITIVE real first_lane(vec v) { return v[0]; }

PRIMITIVE mask no_lanes(void) { return (mask){0}; }
/* With C's comparison operators, GCC turns later bitwise operations on a mask into slow blends. */
#if defined(X86) && CYLOSS_VECTOR_BYTES == 32
#define COMPARE(a, operator, predicate, b) (mask) X86(cmp)(a, b, predicate)
#elif defined(MASKED)
#define COMPARE(a, operator, predicate, b) MASKED(cmp)(a, b, predicate)
#else
#define COMPARE(a, operator, predicate, b) (mask)(a operator b)
#endif
PRIMITIVE mask less(vec a, vec b) { return COMPARE(a, <, _CMP_LT_OQ, b); }
PRIMITIVE mask at_most(vec a, vec b) { return COMPARE(a, <=, _CMP_LE_OQ, b); }
PRIMITIVE mask equal(vec a, vec b) { return COMPARE(a, ==, _CMP_EQ_OQ, b); }
#ifdef MASKED
PRIMITIVE mask nonzero(vec a) { return MASKED(cmp)(a, splat(0), _CMP_NEQ_UQ); }
#else
PRIMITIVE mask nonzero(vec a) { return (mask)(a != 0); }
#endif

#if defined(X86) && CYLOSS_VECTOR_BYTES >= 32
PRIMITIVE mask equal_or_nan(vec a, vec b) { return COMPARE(a, , _CMP_EQ_UQ, b); }
PRIMITIVE mask above_or_nan(vec a, vec b) { return COMPARE(a, , _CMP_NLE_UQ, b); }
#else
PRIMITIVE mask equal_or_nan(vec a, vec b) { return ~(less(a, b) | less(b, a)); }
PRIMITIVE mask above_or_nan(vec a, vec b) { return ~at_most(a, b); }
#endif

PRIMITIVE vec lane_numbers(void) {
    static const real index[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(index);
}

PRIMITIVE mask last_lanes(ptrdiff_t count) {
    return at_most(splat((real)(LANES - count)), lane_numbers());
}

/* `only` zeroes the lanes outside the mask, and `unless` those inside it. Unlike a multiplication
 * by 0, they clear a NaN or an infinity too. */
#if defined(X86) && CYLOSS_VECTOR_BYTES < 64
PRIMITIVE vec only(mask where, vec v) { return X86 (and)((vec)where, v); }
PRIMITIVE vec unless(mask where, vec v) { return X86(andnot)((vec)where, v); }
#elif defined(MASKED)
PRIMITIVE vec only(mask where, vec v) { return X86(maskz_mov)(where, v); }
PRIMITIVE vec unless(mask where, vec v) { return X86(mask_mov)(v, where, splat(0)); }
#else
PRIMITIVE vec only(mask where, vec v) { return (vec)(where & (mask)v); }
PRIMITIVE vec unless(mask where, vec v) { return (vec)(~where & (mask)v); }
#endif

PRIMITIVE vec choose(mask where, vec yes, vec no) {
#if defined(X86) && CYLOSS_VECTOR_BYTES == 32
    return X86(blendv)(no, yes, (vec)where);
#elif defined(MASKED)
    return X86(mask_blend)(where, no, yes);
#else
    return (vec)((where & (mask)yes) | (~where & (mask)no));
#endif
}

PRIMITIVE vec choose_by_sign(vec of, vec negative, vec positive) {
#if defined(X86) && CYLOSS_VECTOR_BYTES == 32
    return X86(blendv)(positive, negative, of);
#elif defined(MASKED)
    mask signs = BY_PRECISION(_mm512_movepi32_mask, _mm512_movepi64_mask)((__m512i)of);
    return choose(signs, negative, positive);
#else
    return choose((mask)of < 0, negative, positive);
#endif
}

/* Returns `v` where `of` has its sign bit, and 0 where `of` is +0. Needs v >= 0 and of <= 0. */
PRIMITIVE vec only_if_negative(vec of, vec v) {
#if defined(X86) && CYLOSS_VECTOR_BYTES == 32 && CYLOSS_REAL_BYTES == 4
    /* An integer minimum leaves the multipliers' ports to the multiplications. */
    return (vec)_mm256_min_epu32((__m256i)of, (__m256i)v);
#elif defined(MASKED)
    return (vec)BY_PRECISION(_mm512_min_epu32, _mm512_min_epu64)((__m512i)of, (__m512i)v);
#else
    return choose_by_sign(of, v, splat(0));
#endif
}

#ifdef MASKED
PRIMITIVE vec nan_if(mask where, vec v) { return choose(where, (vec) ~(bits){0}, v); }
#else
PRIMITIVE vec nan_if(mask where, vec v) { return (vec)(where | (mask)v); }
#endif

PRIMITIVE int any_lane(mask m) {
#if defined(X86) && CYLOSS_VECTOR_BYTES < 64
    return X86(movemask)((vec)m) != 0;
#elif defined(MASKED)
    return m != 0;
#elif defined(NEON)
    return vmaxvq_u32((uint32x4_t)m) != 0;
#else
    signed_lane found = 0;
    for (int lane = 0; lane < LANES; lane++) found |= m[lane];
    return found != 0;
#endif
}

/* `maximum` and `minimum` return `v` where either argument is NaN, so a bound never hides a NaN. */
#ifdef X86
PRIMITIVE vec maximum(vec bound, vec v) { return X86(max)(bound, v); }
PRIMITIVE vec minimum(vec bound, vec v) { return X86(min)(bound, v); }
#else
PRIMITIVE vec maximum(vec bound, vec v) { return choose(less(v, bound), bound, v); }
PRIMITIVE vec minimum(vec bound, vec v) { return choose(less(bound, v), bound, v); }
#endif

PRIMITIVE vec magnitude(vec v) { return (vec)(~(bits)splat(-0.0) & (bits)v); }
PRIMITIVE vec minus_magnitude(vec v) { return (vec)((bits)splat(-0.0) | (bits)v); }
PRIMITIVE vec times_sign_of(vec v, vec of) {
    return (vec)((bits)v ^ ((bits)of & (bits)splat(-0.0)));
}

/* Negates `v` where `flag` is 1 rather than 0. Of the two, only 1 has an odd exponent field. */
PRIMITIVE vec negated_if(vec flag, vec v) {
    return (vec)((bits)v ^ (bits)flag << (8 * CYLOSS_REAL_BYTES - 1 - MANTISSA_BITS));
}

/* Returns a b + c, fused where the processor can. No other operation is fused: the build forbids
 * contraction, so that a formula rounds the same way wherever it is inlined. */
PRIMITIVE vec mul_add(vec a, vec b, vec c) {
#if defined(X86) && defined(__FMA__)
    return X86(fmadd)(a, b, c);
#elif defined(NEON)
    return BY_PRECISION(vfmaq_f32, vfmaq_f64)(c, a, b);
#else
    return a * b + c;
#endif
}

#if defined(X86) && defined(__FMA__) || defined(NEON)
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif

typedef union {
    vec whole;
    piece pieces[PIECES];
} split_vec;

PRIMITIVE real sum_of_lanes(vec v) {
#if PIECES == 4
    typedef real half __attribute__((vector_size(32)));
    const union { vec whole; half halves[2]; } outer = {v};
    const union { half whole; piece pieces[2]; } split = {outer.halves[0] + outer.halves[1]};
#else
    const split_vec split = {v};
#endif
    piece p = split.pieces[0];
    if (PIECES > 1) p += split.pieces[PIECES > 1];
    return BY_PRECISION((p[0] + p[2]) + (p[1] + p[3]), p[0] + p[1]);
}

PRIMITIVE real sum_in_order(vec v) {
    real sum = 0;
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) sum += v[lane];
    return sum;
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (signed_bits){__VA_ARGS__})
#endif

#if LANES == 2
#define EACH_LANE(f, k) f(0, k), f(1, k)
#elif LANES == 4
#define EACH_LANE(f, k) f(0, k), f(1, k), f(2, k), f(3, k)
#elif LANES == 8
#define EACH_LANE(f, k) f(0, k), f(1, k), f(2, k), f(3, k), f(4, k), f(5, k), f(6, k), f(7, k)
#else
#define EACH_LANE(f, k)                                                                       \
    f(0, k), f(1, k), f(2, k), f(3, k), f(4, k), f(5, k), f(6, k), f(7, k), f(8, k), f(9, k), \
        f(10, k), f(11, k), f(12, k), f(13, k), f(14, k), f(15, k)
#endif

#define PARTNER(lane, distance) ((lane ^ distance) % LANES)

/* Returns the largest lane. The result is undefined if a lane is NaN. */
PRIMITIVE real max_of_lanes(vec v) {
    if (LANES > 8) v = maximum(v, SHUFFLE(v, v, EACH_LANE(PARTNER, 8)));
    if (LANES > 4) v = maximum(v, SHUFFLE(v, v, EACH_LANE(PARTNER, 4)));
    if (LANES > 2) v = maximum(v, SHUFFLE(v, v, EACH_LANE(PARTNER, 2)));
    return maximum(v, SHUFFLE(v, v, EACH_LANE(PARTNER, 1)))[0];
}

/* "Wide" means double, whatever `real` is. A widened `vec` takes HALVES vectors of doubles. */
#define HALVES (8 / CYLOSS_REAL_BYTES)
typedef double double_vec __attribute__((vector_size(CYLOSS_VECTOR_BYTES)));
typedef double wide_vec __attribute__((vector_size(8 * LANES)));
typedef union {
    wide_vec whole;
    double_vec halves[HALVES];
} split_wide_vec;

PRIMITIVE double_vec widened(vec v, int half) {
#if CYLOSS_REAL_BYTES == 8
    return v;
#elif defined(X86) && CYLOSS_VECTOR_BYTES == 16
    return _mm_cvtps_pd(half ? (vec)_mm_movehl_ps(v, v) : v);
#elif defined(X86) && CYLOSS_VECTOR_BYTES == 32
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
#elif defined(X86)
    return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(v, 1) : _mm512_castps512_ps256(v));
#elif defined(NEON)
    return half ? vcvt_high_f64_f32(v) : vcvt_f64_f32(vget_low_f32(v));
#else
    return (split_wide_vec){__builtin_convertvector(v, wide_vec)}.halves[half];
#endif
}

PRIMITIVE vec narrowed(const double_vec *halves) {
#if CYLOSS_REAL_BYTES == 8
    return halves[0];
#elif defined(X86) && CYLOSS_VECTOR_BYTES == 32
    return _mm256_set_m128(_mm256_cvtpd_ps(halves[1]), _mm256_cvtpd_ps(halves[0]));
#elif defined(X86) && CYLOSS_VECTOR_BYTES == 64
    __m512 low = _mm512_castps256_ps512(_mm512_cvtpd_ps(halves[0]));
    return _mm512_insertf32x8(low, _mm512_cvtpd_ps(halves[1]), 1);
#elif defined(NEON)
    return vcvt_high_f32_f64(vcvt_f32_f64(halves[0]), halves[1]);
#else
    return __builtin_convertvector(((split_wide_vec){.halves = {halves[0], halves[1]}}).whole, vec);
#endif
}

/* A running sum of vectors, kept in double. */
typedef struct {
    double_vec halves[HALVES];
} wide_sum;

PRIMITIVE void wide_clear(wide_sum *sum) { *sum = (wide_sum){{{0}}}; }

PRIMITIVE void wide_add(wide_sum *sum, vec v) {
#pragma GCC unroll 2
    for (int half = 0; half < HALVES; half++) sum->halves[half] += widened(v, half);
}

PRIMITIVE double wide_total(const wide_sum *sum) {
    double_vec lanes = BY_PRECISION(sum->halves[0] + sum->halves[1], sum->halves[0]);
    double total = lanes[0];
    for (int lane = 1; lane < CYLOSS_VECTOR_BYTES / 8; lane++) total += lanes[lane];
    return total;
}

#endif
