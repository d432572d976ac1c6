/* The arithmetic that turns a loss's divisor into scale factors. The CPU and the GPU both compile
 * this file; scales.pxd explains why weights are scaled. */
#ifndef CYLOSS_SCALES_H
#define CYLOSS_SCALES_H

#ifdef __CUDACC__
#define SCALE_RULE static __device__ inline
#else
#include <math.h>
#define SCALE_RULE static inline
#endif

typedef struct {
    double weight_scale; /* a power of two that multiplies every weight */
    double divisor;      /* scaled as the weights are; 0 makes the loss and its gradient 0 */
    double value_scale, gradient_scale; /* 1 / divisor, and grad_output / divisor */
} LossScales;

/* Clamps an exponent to those of normal numbers in the working precision. */
SCALE_RULE int normal_exponent(int exponent, int in_double) {
    const int limit = in_double ? 1022 : 126;
    return exponent < -limit ? -limit : exponent > limit ? limit : exponent;
}

/* The smallest class weight that needs no rescaling. A smaller one, times a small loss, could
 * underflow before a large sample weight brings the product back into range. */
SCALE_RULE double tiny_weight(int in_double) { return in_double ? 0x1p-511 : 0x1p-63; }

/* The largest class weight that needs no rescaling. Below it, products that underflow are too
 * small to change a mean whose divisor is at least 1 / huge_weight. */
SCALE_RULE double huge_weight(int in_double) { return in_double ? 0x1p255 : 0x1p31; }

/* The power of two by which to multiply the class weights, as an exponent. Small weights are
 * raised to about 1. Large ones are lowered only as far as overflow demands, because lowering
 * makes the smallest underflow. `z_loss` is scaled with them, and must not overflow either. */
SCALE_RULE int class_weight_exponent(double largest_weight, double z_loss, int in_double) {
    const int highest = in_double ? 511 : 63;
    int exponent = largest_weight > 0 ? ilogb(largest_weight) : 0;
    if (z_loss != 0 && exponent < 0 && ilogb(z_loss) > exponent) {
        exponent = z_loss < 1 ? ilogb(z_loss) : 0;
    }
    return exponent < 0 ? -exponent : exponent > highest ? highest - exponent : 0;
}

SCALE_RULE double class_weight_scale_for(double largest_weight, double z_loss, int in_double) {
    const int exponent = class_weight_exponent(largest_weight, z_loss, in_double);
    return ldexp(1.0, normal_exponent(exponent, in_double));
}

/* Whether no pair of scales keeps the weights' products in range, so that each weight must be
 * rescaled. `least_divisor` is the smallest that the device can sum accurately. */
SCALE_RULE int has_extreme_weights(double divisor, double least_divisor, double class_weight_scale,
                                   int has_tiny_weight, double largest_weight, int in_double) {
    return divisor < least_divisor || !(divisor * class_weight_scale < INFINITY) ||
           has_tiny_weight || largest_weight > huge_weight(in_double);
}

/* The scales of a loss over `count` positions. `divisor` includes the class weights' scale. */
SCALE_RULE LossScales loss_scales(double divisor, double count, int is_weighted, double grad_output,
                                  int in_double) {
    LossScales scales = {1, 0, 0, 0};
    if (divisor == 0) return scales;
    if (is_weighted || !(1e-18 < divisor && divisor < 1e18)) {
        int exponent = 0;
        if (divisor < 1) {
            exponent = -1 - ilogb(divisor);
        } else if (divisor > 2 * count) {
            exponent = -ilogb(divisor / (count < 1 ? 1 : count));
        }
        exponent = normal_exponent(exponent, in_double);
        scales.weight_scale = ldexp(1.0, exponent);
        divisor = ldexp(divisor, exponent);
    }
    scales.divisor = divisor;
    scales.value_scale = 1 / divisor;
    scales.gradient_scale = grad_output / divisor;
    return scales;
}

#endif
