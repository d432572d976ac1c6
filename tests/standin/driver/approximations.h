// The GPU's approximate float32 instructions, with the errors that the PTX manual allows them.
//
// Each takes the exact result, and moves it by an amount up to that bound which follows from the
// input's bits. So a kernel is deterministic, but cannot rely on the host's better accuracy. Beyond
// the manual, these assume that a power of two is exact, and that 2^x stays on its side of 1.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

inline bool is_power_of_two(float x) { return (std::bit_cast<uint32_t>(x) & 0x7fffff) == 0; }

// A number in [-1, 1) that looks random.
inline double noise_of(float x) {
    uint32_t hash = std::bit_cast<uint32_t>(x) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    return int32_t(hash ^ hash >> 13) * 0x1p-31;
}

// Rounds `exact` to a float that is within `ulps` units in the last place of it.
inline float within_ulps(double exact, double ulps, float input) {
    if (!std::isnormal(float(exact))) return exact;
    const double ulp = std::ldexp(1.0, std::ilogb(exact) - 23);
    return exact + noise_of(input) * (ulps - 0.5) * ulp;  // rounding adds the other half
}

inline float approximate_exp2(float x) {
    const double exact = std::exp2(double(x));
    if (x == std::rint(x) || float(exact) == 1) return exact;
    const float result = within_ulps(exact, 2, x);
    return (result > 1) == (exact > 1) ? result : 1;
}

inline float approximate_reciprocal(float x) {
    return is_power_of_two(x) ? 1 / x : within_ulps(1 / double(x), 1, x);
}

// The error is 2^-22: absolute between 1/2 and 2, and relative elsewhere.
inline float approximate_log2(float x) {
    const double exact = std::log2(double(x));
    if (!std::isfinite(exact) || is_power_of_two(x)) return exact;
    return exact + noise_of(x) * (0x1p-22 - 0x1p-24) * std::fmax(std::fabs(exact), 1);
}

// a * (1 / b), which is 0 for a divisor above 2^126.
inline float approximate_quotient(float a, float b) {
    if (std::fabs(b) < 0x1p-126f) a *= 0x1p24f, b *= 0x1p24f;
    return a * flushed(approximate_reciprocal(b));
}

// This uses and gives only the upper 32 bits. CUDA's own functions then refine it.
inline double coarse_reciprocal(double x) {
    constexpr uint64_t UPPER = 0xffffffff00000000;
    const double reciprocal = 1 / std::bit_cast<double>(std::bit_cast<uint64_t>(x) & UPPER);
    return std::bit_cast<double>(std::bit_cast<uint64_t>(reciprocal) & UPPER);
}
