/* The arithmetic of a loss without its memory traffic, and without checks or care for extremes.
 *
 * Each thread computes one small tile again and again. REAL and BYTES, the vector's size, come from
 * the command line. Gradients are those of the sum. */
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stddef.h>
#include <stdint.h>

#define LANES (ptrdiff_t)(BYTES / sizeof(REAL))
#define IS_FLOAT (sizeof(REAL) == 4)
#define MANTISSA (IS_FLOAT ? 23 : 52)
#define INLINE static inline __attribute__((always_inline))

typedef REAL vec __attribute__((vector_size(BYTES), aligned(4)));
typedef __typeof__((vec){0} < 0) bits;

#define AT(pointer) (*(vec *)(pointer))
#define SPLAT(x) ((REAL)(x) - (vec){0})

INLINE vec larger(vec a, vec b) {
#if BYTES == 64
    return IS_FLOAT ? (vec)_mm512_max_ps((__m512)a, (__m512)b)
                    : (vec)_mm512_max_pd((__m512d)a, (__m512d)b);
#else
    return IS_FLOAT ? (vec)_mm256_max_ps((__m256)a, (__m256)b)
                    : (vec)_mm256_max_pd((__m256d)a, (__m256d)b);
#endif
}

INLINE vec choose(bits where, vec yes, vec no) {
    return (vec)((where & (bits)yes) | (~where & (bits)no));
}

INLINE REAL sum_of(vec v) {
    REAL sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += v[lane];
    return sum;
}

/* exp(x) for x <= 0, by a Taylor series of the least degree that cyloss's error bound allows. */
INLINE vec exp_of(vec x) {
    const vec rounder = SPLAT(IS_FLOAT ? 0x1.8p23 + 127 : 0x1.8p52 + 1023);
    x = larger(x, SPLAT(IS_FLOAT ? -87 : -708));
    const vec rounded = x * SPLAT(M_LOG2E) + rounder, r = x - (rounded - rounder) * SPLAT(M_LN2);
    const int degree = IS_FLOAT ? 5 : 11;
    vec sum = SPLAT(1 / tgamma(degree + 1));
#pragma GCC unroll 11
    for (int power = degree - 1; power >= 0; power--) sum = sum * r + SPLAT(1 / tgamma(power + 1));
    return sum * (vec)((bits)rounded << MANTISSA);
}

/* log(1 + x) for 0 <= x <= 1, with as many terms as a minimax fit needs. */
INLINE vec log1p_of(vec x) {
    const int terms = IS_FLOAT ? 5 : 10;
    const vec s = x / (x + 2);
    vec sum = SPLAT(2.0 / (2 * terms - 1));
#pragma GCC unroll 10
    for (int term = terms - 2; term >= 0; term--) sum = sum * (s * s) + SPLAT(2.0 / (2 * term + 1));
    return sum * s;
}

/* log(x) for x >= 1. */
INLINE vec log_of(vec x) {
    const bits exponent = ((bits)x - (bits)SPLAT(1)) >> MANTISSA;
    const vec shifter = SPLAT(1LL << MANTISSA), k = (vec)(exponent | (bits)shifter) - shifter;
    return k * SPLAT(M_LN2) + log1p_of((vec)((bits)x - (exponent << MANTISSA)) - 1);
}

/* A tile of `lines` by `length`. `length` is a multiple of two vectors. */
typedef struct {
    const REAL *x, *targets;
    ptrdiff_t lines, length;
} Tile;

/* Three passes over each row: its top, its exponentials, and its results. Targets are labels. */
INLINE double rows(Tile tile, REAL *out, int is_loss) {
    double loss = 0;
    for (ptrdiff_t row = 0; row < tile.lines; row++, out += tile.length) {
        const REAL *x = tile.x + row * tile.length;
        vec a = AT(x), b = AT(x + LANES);
        for (ptrdiff_t i = 0; i < tile.length; i += 2 * LANES)
            a = larger(a, AT(x + i)), b = larger(b, AT(x + i + LANES));
        a = larger(a, b);
        REAL top = a[0];
        for (int lane = 1; lane < LANES; lane++) top = a[lane] > top ? a[lane] : top;
        a = b = SPLAT(0);
        for (ptrdiff_t i = 0; i < tile.length; i += 2 * LANES) {
            const vec first = exp_of(AT(x + i) - top), second = exp_of(AT(x + i + LANES) - top);
            a += first, b += second;
            if (is_loss) AT(out + i) = first, AT(out + i + LANES) = second;
        }
        const REAL total = sum_of(a + b), inverse = 1 / total, log_sum = top + log(total);
        for (ptrdiff_t i = 0; i < tile.length; i += LANES)
            AT(out + i) = is_loss ? AT(out + i) * inverse : AT(x + i) - log_sum;
        if (is_loss) {
            const ptrdiff_t label = tile.targets[row];
            loss += log_sum - x[label], out[label] -= 1;
        }
    }
    return loss;
}

double log_softmax(Tile tile, REAL *out) { return rows(tile, out, 0); }
double softmax_cross_entropy(Tile tile, REAL *out) { return rows(tile, out, 1); }

/* The same for a few classes, each of which is a line. */
double softmax_cross_entropy_by_column(Tile tile, REAL *out) {
    const ptrdiff_t size = tile.lines * tile.length;
    vec losses = SPLAT(0);
    for (ptrdiff_t first = 0; first < tile.length; first += 2 * LANES) {
        vec top[2] = {SPLAT(-INFINITY), SPLAT(-INFINITY)}, picked[2] = {0}, total[2] = {0}, index;
        const vec labels[2] = {AT(tile.targets + first), AT(tile.targets + first + LANES)};
        index = SPLAT(0);
        for (ptrdiff_t at = first; at < size; at += tile.length, index += 1)
            for (int i = 0; i < 2; i++) {
                const vec x = AT(tile.x + at + i * LANES);
                top[i] = larger(top[i], x), picked[i] = choose(labels[i] == index, x, picked[i]);
            }
        for (ptrdiff_t at = first; at < size; at += tile.length)
            for (int i = 0; i < 2; i++)
                total[i] += AT(out + at + i * LANES) = exp_of(AT(tile.x + at + i * LANES) - top[i]);
        for (int i = 0; i < 2; i++)
            losses += log_of(total[i]) + top[i] - picked[i], total[i] = 1 / total[i];
        index = SPLAT(0);
        for (ptrdiff_t at = first; at < size; at += tile.length, index += 1)
            for (int i = 0; i < 2; i++)
                AT(out + at + i * LANES) = AT(out + at + i * LANES) * total[i] -
                                           choose(labels[i] == index, SPLAT(1), SPLAT(0));
    }
    return sum_of(losses);
}

/* Two passes over 0/1 targets, as one long chain of instructions would leave the core idle. */
INLINE double logistic(Tile tile, REAL *out, int is_focal) {
    const bits sign = (bits)SPLAT(-0.0);
    const ptrdiff_t size = tile.lines * tile.length;
    vec losses = SPLAT(0);
#pragma GCC unroll 2
    for (ptrdiff_t i = 0; i < size; i += LANES)
        AT(out + i) = exp_of((vec)((bits)AT(tile.x + i) | sign));
#pragma GCC unroll 2
    for (ptrdiff_t i = 0; i < size; i += LANES) {
        const bits is_one = AT(tile.targets + i) != 0, flip = is_one & sign;
        const vec wrong = (vec)((bits)AT(tile.x + i) ^ flip), e = AT(out + i);
        const vec miss = choose(wrong < 0, e, SPLAT(1)) / (1 + e);
        const vec entropy = log1p_of(e) + larger(wrong, SPLAT(0));
        const vec focus = choose(is_one, SPLAT(0.25), SPLAT(0.75)) * miss * miss;
        losses += is_focal ? focus * entropy : entropy;
        const vec slope = is_focal ? focus * (2 * (1 - miss) * entropy + miss) : miss;
        AT(out + i) = (vec)((bits)slope ^ flip);
    }
    return sum_of(losses);
}

double binary_cross_entropy_with_logits(Tile tile, REAL *out) { return logistic(tile, out, 0); }
double sigmoid_focal_loss(Tile tile, REAL *out) { return logistic(tile, out, 1); }

/* Computes a tile `times` times, into one `out` for each thread, and returns its loss. */
double repeat(double (*kernel)(Tile, REAL *), const Tile *tile, REAL *outs, ptrdiff_t times) {
    double loss = 0;
#pragma omp parallel for reduction(+ : loss)
    for (ptrdiff_t i = 0; i < times; i++)
        loss += kernel(*tile, outs + omp_get_thread_num() * tile->lines * tile->length);
    return loss / times;
}
