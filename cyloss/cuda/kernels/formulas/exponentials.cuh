// The sums of exponentials that the softmax family shares. The denominator is kept as 1 + rest,
// because a confident sample's loss is log1p(rest), which a sum that includes the 1 rounds away.
#pragma once
#include "class_axis.cuh"
#include "formulas/logits.cuh"

enum { BELOW_TOP, TIES };  // the sum of exp(x - top) below the top, and the count at the top
enum { PER_EXPONENTIAL };  // the factor by which `emit` multiplies each exponential

INLINE real add_to_denominator(bool is_top, real e, real *sums) {
    if (is_top)
        sums[TIES] += 1;
    else
        sums[BELOW_TOP] += e;
    return e;
}

// Adds power_of(y) to the denominator, and returns it. y is 0 at the top and negative below.
INLINE real add_power(real y, Sums &sums) {
    return add_to_denominator(y >= 0, power_of(y), sums.of);
}

INLINE real add_exponential(real z, Sums &s) { return add_power(z * real(EXPONENT_SCALE), s); }

INLINE real rest_in(const real *sums) { return sums[BELOW_TOP] + at_least(0, sums[TIES] - 1); }
INLINE real rest_of(const Sums &sums) { return rest_in(sums.of); }

// Makes the sums relative to a higher top. `shrinkage` is exp(the old top - the new).
template <class T> INLINE void rebase_exponentials(T *sums, T shrinkage) {
    sums[BELOW_TOP] = (sums[BELOW_TOP] + sums[TIES]) * shrinkage;
    sums[TIES] = 0;
}

struct Exponentials : Operation {
    static constexpr bool needs_top = true, transforms_x = true;
    static constexpr int sums = 2;
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        return add_exponential(e.x - s.top, s);
    }
    static INLINE real emit(const Constants &, Entry e, const Factors &f) {
        return e.x * f.of[PER_EXPONENTIAL];
    }
    template <class T> static INLINE void rebase(const Constants &, T *s, real own_top, real top) {
        if (own_top != top) rebase_exponentials(s, exp(T(own_top) - top));
    }
    static INLINE void all_masked(Sums &s) { s.of[BELOW_TOP] = NAN; }  // no softmax exists
};

// The same sums, of logits that are first transformed (see logits.cuh).
template <class Logits> struct ExponentialsOf : Exponentials {
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        return add_power(Logits::exponent(k, e.x, s.top), s);
    }
    template <class T> static INLINE void rebase(const Constants &k, T *s, real own_top, real top) {
        if (own_top == top) return;
        const T half = Logits::half_distance(k, T(finite_top(own_top)), T(top));
        rebase_exponentials(s, exp(-2 * half));
    }
};

// The base of losses of a softmax p, whose Hessians all have the diagonal a p (1 - p) + b p^2.
struct SoftmaxLoss : Exponentials {
    static constexpr bool has_hessian = true;
    // The curvatures. SCALED_A is a / (1 + rest)^2, and SCALED_B is b miss / (1 + rest)^2. The
    // focal loss's b can overflow alone, so it is stored times `miss`, which is 1 - p at the label.
    enum { REST, SCALED_A, SCALED_B, INVERSE_MISS };

    // One factor of 1 / temperature comes last, since its square can overflow.
    static INLINE real hessian(const Constants &k, real e, const Factors &f) {
        const real *c = f.curvatures;
        return e * (c[SCALED_A] * (1 - e + c[REST]) + c[SCALED_B] * (e * c[INVERSE_MISS])) *
               k.inverse_temperature;
    }
    static INLINE void set_curvatures(Sample &s, real a, real b_times_miss, real inverse_miss) {
        const real rest = rest_of(s.sums);
        const real inverse_square = quotient(real(1), (1 + rest) * (1 + rest));
        real *c = s.factors.curvatures;
        c[REST] = rest, c[INVERSE_MISS] = inverse_miss;
        c[SCALED_A] = a * inverse_square, c[SCALED_B] = b_times_miss * inverse_square;
    }
};
