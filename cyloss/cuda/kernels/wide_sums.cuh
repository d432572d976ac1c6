// Sums of weights with a separate exponent, since their products may lie beyond a double's range.
#pragma once
#include "reduce.cuh"

// Adds fraction * 2^exponent to a sum, which takes the exponent of its largest term.
INLINE void add_wide(Partial &sum, double fraction, int exponent) {
    if (fraction == 0) return;
    if (exponent != sum.exponent) {
        const int larger = sum.total == 0 ? exponent : max(exponent, sum.exponent);
        sum.total = ldexp(sum.total, sum.exponent - larger), sum.exponent = larger;
        fraction = ldexp(fraction, exponent - larger);
    }
    sum.total += fraction;
}

// Adds a * b to a sum. An ordinary product has the exponent 0.
INLINE void add_product(Partial &sum, double a, double b) {
    double product = a * b;
    int a_exponent = 0, b_exponent = 0;
    if (!(1e-200 < product && product < 1e200))
        product = frexp(a, &a_exponent) * frexp(b, &b_exponent);
    add_wide(sum, product, a_exponent + b_exponent);
}

// Adds up the sums of a block's threads.
INLINE Partial wide_block_sum(const Partial &own) {
    constexpr real BELOW_ALL = -4096;
    const int exponent = reduce(whole_block(), own.total != 0 ? own.exponent : BELOW_ALL, Larger());
    Partial sum = block_sum(ldexp(own.total, own.exponent - exponent), own.bad);
    sum.exponent = sum.total != 0 ? exponent : 0;
    return sum;
}
