/* Moves vectors to and from memory in special ways: as 16-bit floats, in part, bypassing the
 * cache, and transposed. */
#ifndef CYLOSS_VECTOR_CONVERT_H
#define CYLOSS_VECTOR_CONVERT_H

#include "vector.h"

typedef float singles __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef int32_t signed_words __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(2 * LANES), aligned(2)));

#if defined(X86) && defined(__F16C__) && CYLOSS_REAL_BYTES == 4
#define HAS_F16C
#endif

PRIMITIVE words load_shorts(const uint16_t *from) {
#if defined(HAS_F16C) && LANES == 8
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
#elif defined(NEON) && LANES == 4
    return vmovl_u16(vld1_u16(from));
#else
    return __builtin_convertvector(*(const shorts *)from, words);
#endif
}

PRIMITIVE void store_shorts(uint16_t *to, words w) {
    *(shorts *)to = __builtin_convertvector(w, shorts);
}

PRIMITIVE words choose_words(signed_words where, words yes, words no) {
    return ((words)where & yes) | (~(words)where & no);
}

PRIMITIVE vec load_bfloat16(const uint16_t *from) {
    return __builtin_convertvector((singles)(load_shorts(from) << 16), vec);
}

/* store_bfloat16 and store_float16 round to nearest, ties to even. */
PRIMITIVE void store_bfloat16(uint16_t *to, vec v) {
    singles s = __builtin_convertvector(v, singles);
    words w = (words)s;
    store_shorts(to, choose_words(s != s, w | 0x400000, w + 0x7fff + (w >> 16 & 1)) >> 16);
}

PRIMITIVE vec load_float16(const uint16_t *from) {
#if defined(HAS_F16C) && LANES == 8
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#elif defined(HAS_F16C) && LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif defined(NEON) && LANES == 4
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    words half = load_shorts(from), size = half & 0x7fff;
    words normal = (size << 13) + ((127 - 15) << 23);
    words subnormal = (words)(__builtin_convertvector((signed_words)size, singles) * 0x1p-24f);
    words w = choose_words((signed_words)size < 0x400, subnormal, normal);
    w |= (words)((signed_words)size >= 0x7c00) & 0x7f800000;
    return __builtin_convertvector((singles)(w | (half & 0x8000) << 16), vec);
#endif
}

PRIMITIVE void store_float16(uint16_t *to, vec v) {
#if defined(HAS_F16C) && LANES == 8
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(HAS_F16C) && LANES == 16
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(NEON) && LANES == 4
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v)));
#else
    words w = (words) __builtin_convertvector(v, singles), size = w & 0x7fffffff;
    words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    /* At 0.5 a float's last bit is worth 2^-24, as is a subnormal float16's. */
    words subnormal = (words)((singles)size + 0.5f) - 0x3f000000;
    words special = 0x7c00 | ((words)((signed_words)size > 0x7f800000) & 0x200);
    words half = choose_words((signed_words)size < (127 - 14) << 23, subnormal, normal);
    half = choose_words((signed_words)size >= (127 + 16) << 23, special, half);
    store_shorts(to, half | (w >> 16 & 0x8000));
#endif
}

/* Interleaves the first or second halves of each 16-byte piece of two vectors. */
#define ZIPPED(lane, half)                                                                \
    (lane / PIECE_LANES * PIECE_LANES + half * PIECE_LANES / 2 + lane % PIECE_LANES / 2 + \
     lane % 2 * LANES)
#define ZIP(a, b, half) SHUFFLE(a, b, EACH_LANE(ZIPPED, half))

PRIMITIVE void transpose_pieces(vec *v) {
#if PIECE_LANES == 2
    vec first = ZIP(v[0], v[1], 0);
    v[1] = ZIP(v[0], v[1], 1), v[0] = first;
#else
    vec a = ZIP(v[0], v[2], 0), b = ZIP(v[0], v[2], 1);
    vec c = ZIP(v[1], v[3], 0), d = ZIP(v[1], v[3], 1);
    v[0] = ZIP(a, c, 0), v[1] = ZIP(a, c, 1), v[2] = ZIP(b, d, 0), v[3] = ZIP(b, d, 1);
#endif
}

#define PIECE_AT(first, step, i) (*(unaligned_piece *)(first + (i) * step))

PRIMITIVE vec load_pieces(const real *first, ptrdiff_t step) {
#if defined(X86) && PIECES == 2
    vec low =
        BY_PRECISION(_mm256_castps128_ps256, _mm256_castpd128_pd256)(PIECE_AT(first, step, 0));
    return X86(insertf128)(low, PIECE_AT(first, step, 1), 1);
#elif defined(X86) && PIECES == 4
    __m512 v = _mm512_castps128_ps512((__m128)PIECE_AT(first, step, 0));
    v = _mm512_insertf32x4(v, (__m128)PIECE_AT(first, step, 1), 1);
    v = _mm512_insertf32x4(v, (__m128)PIECE_AT(first, step, 2), 2);
    return (vec)_mm512_insertf32x4(v, (__m128)PIECE_AT(first, step, 3), 3);
#else
    split_vec split;
    for (int i = 0; i < PIECES; i++) split.pieces[i] = PIECE_AT(first, step, i);
    return split.whole;
#endif
}

/* These move 1 to LANES items in the last lanes. A load fills other lanes with the first item. */
#ifdef MASKED
PRIMITIVE vec load_last(const real *from, ptrdiff_t count) {
    return X86(mask_expandloadu)(splat(from[0]), last_lanes(count), from);
}

PRIMITIVE void store_last(real *to, ptrdiff_t count, vec v) {
    X86(mask_storeu)(to, (mask)((1u << count) - 1), X86(maskz_compress)(last_lanes(count), v));
}
#else
PRIMITIVE vec load_last(const real *from, ptrdiff_t count) {
    vec v;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) v[i] = from[i + count > LANES ? i + count - LANES : 0];
    return v;
}

PRIMITIVE void store_last(real *to, ptrdiff_t count, vec v) {
    for (ptrdiff_t i = 0; i < count; i++) to[i] = v[LANES - count + i];
}
#endif

/* Non-temporal copies bypass the cache, which spares reading each target line first. Another thread
 * may not see the items until `nontemporal_fence`. A copy's unaligned ends bypass the cache too,
 * since a line that gets both kinds of store is slow. */
#define NONTEMPORAL_PAYS (CYLOSS_VECTOR_BYTES == 64) /* half-line stores are slower on Zen 3 */
#ifdef __SSE2__
PRIMITIVE void copy_words_nontemporal(real *to, const real *from, ptrdiff_t count) {
    for (ptrdiff_t word = 0, bits; word < count * CYLOSS_REAL_BYTES / 4;) {
        float *target = (float *)to + word;
        if ((size_t)target % 16 == 0 && word + 4 <= count * CYLOSS_REAL_BYTES / 4) {
            _mm_stream_ps(target, _mm_loadu_ps((const float *)from + word)), word += 4;
        } else {
            bits = 0, memcpy(&bits, (const float *)from + word, 4);
            _mm_stream_si32((int *)target, (int)bits), word += 1;
        }
    }
}

/* Copies one vector to an aligned address. */
PRIMITIVE void copy_vector_nontemporal(real *to, const real *from) {
#ifdef X86
    X86(stream)(to, load(from));
#else
    copy_words_nontemporal(to, from, LANES);
#endif
}

static inline void copy_nontemporal(real *to, const real *from, ptrdiff_t count) {
    ptrdiff_t at = -(size_t)to % sizeof(vec) / sizeof(real);
    copy_words_nontemporal(to, from, at < count ? at : count);
    for (; at + LANES <= count; at += LANES) copy_vector_nontemporal(to + at, from + at);
    copy_words_nontemporal(to + at, from + at, count - at);
}
#define nontemporal_fence _mm_sfence
#else
#define copy_vector_nontemporal(to, from) store(to, load(from))
#define copy_nontemporal(to, from, count) memcpy(to, from, (count) * sizeof(real))
#define nontemporal_fence()
#endif

/* Transposes PIECE_LANES columns of LANES rows, `pitch` apart, into vectors `step` apart. */
PRIMITIVE void rows_to_vectors(real *vectors, ptrdiff_t step, const real *rows, ptrdiff_t pitch) {
    vec v[PIECE_LANES];
#pragma GCC unroll 4
    for (int i = 0; i < PIECE_LANES; i++) v[i] = load_pieces(rows + i * pitch, PIECE_LANES * pitch);
    transpose_pieces(v);
#pragma GCC unroll 4
    for (int i = 0; i < PIECE_LANES; i++) store(vectors + i * step, v[i]);
}

PRIMITIVE void vectors_to_rows(const real *vectors, ptrdiff_t step, real *rows, ptrdiff_t pitch) {
    vec v[PIECE_LANES];
#pragma GCC unroll 4
    for (int i = 0; i < PIECE_LANES; i++) v[i] = load(vectors + i * step);
    transpose_pieces(v);
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++)
        PIECE_AT(rows, pitch, row) = (split_vec){v[row % PIECE_LANES]}.pieces[row / PIECE_LANES];
}

/* In each piece, PICK takes lanes a and b from `low`, and lanes c and d from `high`. */
#define PICKED(lane, from) \
    ((lane / 4 * 4 + (from >> 2 * (lane % 4) & 3) + (lane % 4 > 1) * LANES) % (2 * LANES))
#define PICK(low, high, a, b, c, d) \
    SHUFFLE(low, high, EACH_LANE(PICKED, (a | b << 2 | c << 4 | d << 6)))

/* Transposes LANES packed rows, narrower than a piece, into `width` vectors `step` apart. */
PRIMITIVE void short_rows_to_vectors(real *vectors, ptrdiff_t step, const real *rows, int width) {
    vec v[3] = {{0}};
#pragma GCC unroll 3
    for (int i = 0; i < width; i++) v[i] = load_pieces(rows + i * PIECE_LANES, width * PIECE_LANES);
    if (width == 1 || PIECE_LANES == 2) {
        store(vectors, v[0]);
    } else if (width == 2) {
        store(vectors, PICK(v[0], v[1], 0, 2, 0, 2));
        store(vectors + step, PICK(v[0], v[1], 1, 3, 1, 3));
    } else { /* xyzx yzxy zxyz */
        vec yzyz = PICK(v[0], v[1], 1, 2, 0, 1), xyxy = PICK(v[1], v[2], 2, 3, 1, 2);
        store(vectors, PICK(v[0], xyxy, 0, 3, 0, 2));
        store(vectors + step, PICK(yzyz, xyxy, 0, 2, 1, 3));
        store(vectors + 2 * step, PICK(yzyz, v[2], 1, 3, 0, 3));
    }
}

PRIMITIVE void vectors_to_short_rows(const real *vectors, ptrdiff_t step, real *rows, int width) {
    vec x = load(vectors), v[3] = {x};
    if (width == 2) {
        vec y = load(vectors + step);
        v[0] = ZIP(x, y, 0), v[1] = ZIP(x, y, 1);
    } else if (width == 3 && PIECE_LANES == 4) {
        vec y = load(vectors + step), z = load(vectors + 2 * step), xxyy = PICK(x, y, 0, 2, 0, 2);
        vec yyzz = PICK(y, z, 1, 3, 1, 3), zzxx = PICK(z, x, 0, 2, 1, 3);
        v[0] = PICK(xxyy, zzxx, 0, 2, 0, 2);
        v[1] = PICK(yyzz, xxyy, 0, 2, 1, 3);
        v[2] = PICK(zzxx, yyzz, 1, 3, 1, 3);
    }
#pragma GCC unroll 12
    for (int i = 0; i < width * PIECES; i++)
        PIECE_AT(rows, PIECE_LANES, i) = (split_vec){v[i % width]}.pieces[i / width];
}

#endif
