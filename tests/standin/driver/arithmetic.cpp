// The table of the PTX instructions that only compute. Each is written for one lane.
#include <limits>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "approximations.h"
#include "kernel.h"

namespace {

std::unordered_map<std::string, Arithmetic> table;

template <class T> T from_bits(uint64_t bits) {
    if constexpr (std::is_same_v<T, bool>) return bits & 1;
    if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(uint32_t(bits));
    if constexpr (std::is_same_v<T, double>) return std::bit_cast<double>(bits);
    return T(bits);
}

// A signed integer is extended, as PTX requires when the register is wider than its type.
template <class T> uint64_t to_bits(T value) { return value; }
uint64_t to_bits(double value) { return std::bit_cast<uint64_t>(value); }
// A GPU has one NaN for all float32 results, and keeps neither its sign nor its payload.
uint64_t to_bits(float value) {
    return value == value ? std::bit_cast<uint32_t>(value) : 0x7fffffff;
}

template <class Formula, class... Inputs>
void for_each_lane(Register *registers, const int *operands, LaneSet active) {
    [&]<size_t... index>(std::index_sequence<index...>) {
        uint64_t *results = registers[operands[0]].lanes;
        const uint64_t *inputs[] = {registers[operands[1 + index]].lanes...};
        auto compute = [&](int lane) {
            results[lane] = to_bits(Formula()(from_bits<Inputs>(inputs[index][lane])...));
        };
        if (active == ~0u) {
#pragma GCC ivdep
            for (int lane = 0; lane < WARP_SIZE; lane++) compute(lane);
        } else {
            for (; active; active &= active - 1) compute(std::countr_zero(active));
        }
    }(std::index_sequence_for<Inputs...>());
}

template <class Formula, class Result, class... Inputs>
Arithmetic over_lanes(Result (Formula::*)(Inputs...) const) {
    return for_each_lane<Formula, Inputs...>;
}

// Adds an opcode. The formula's own parameters say how its registers are read.
template <class Formula> void define(const std::string &opcode, Formula) {
    table[opcode] = over_lanes(&Formula::operator());
}

template <class T> void define_comparisons(const std::string &type) {
    define("setp.eq." + type, [](T a, T b) { return a == b; });
    define("setp.ne." + type, [](T a, T b) { return a < b || a > b; });
    define("setp.lt." + type, [](T a, T b) { return a < b; });
    define("setp.le." + type, [](T a, T b) { return a <= b; });
    define("setp.gt." + type, [](T a, T b) { return a > b; });
    define("setp.ge." + type, [](T a, T b) { return a >= b; });
}

void define_moves() {
    define("mov.b64", [](uint64_t a) { return a; });
    define("selp.b64", [](uint64_t a, uint64_t b, bool first) { return first ? a : b; });
    for (std::string type :
         {"pred", "b16", "b32", "u16", "u32", "u64", "s16", "s32", "s64", "f32", "f64"})
        table["mov." + type] = table["mov.b64"], table["selp." + type] = table["selp.b64"];
    table["cvta.to.global.u64"] = table["mov.b64"];
    // The decoder turns a `mov` that joins or splits halves into these.
    define("join.b32", [](uint16_t low, uint16_t high) { return low | uint32_t(high) << 16; });
    define("join.b64", [](uint32_t low, uint32_t high) { return low | uint64_t(high) << 32; });
    define("high.b32", [](uint32_t a) { return a >> 16; });
    define("high.b64", [](uint64_t a) { return a >> 32; });
    define("and.pred", [](bool a, bool b) { return a & b; });
    define("or.pred", [](bool a, bool b) { return a | b; });
    define("xor.pred", [](bool a, bool b) { return a ^ b; });
    define("not.pred", [](bool a) { return !a; });
}

template <class T> void define_bitwise(const std::string &type) {
    constexpr uint32_t BITS = 8 * sizeof(T);
    define("and." + type, [](T a, T b) { return a & b; });
    define("or." + type, [](T a, T b) { return a | b; });
    define("xor." + type, [](T a, T b) { return a ^ b; });
    define("not." + type, [](T a) { return T(~a); });
    define("shl." + type, [](T a, uint32_t count) { return count < BITS ? T(a << count) : T(0); });
    define("clz." + type, [](T a) { return std::countl_zero(a); });
    define("bfi." + type, [](T field, T base, uint8_t start, uint8_t length) {
        if (start >= BITS) return base;
        const T mask = (length < BITS ? (T(1) << length) - 1 : ~T(0)) << start;
        return T((base & ~mask) | (field << start & mask));
    });
    define("setp.eq." + type, [](T a, T b) { return a == b; });
    define("setp.ne." + type, [](T a, T b) { return a != b; });
}

// `Wide` has twice the bits. Sums and products wrap around, so they are computed unsigned.
template <class T, class Wide> void define_integer(const std::string &type) {
    constexpr uint32_t BITS = 8 * sizeof(T);
    define_comparisons<T>(type);
    define("add." + type, [](uint64_t a, uint64_t b) { return T(a + b); });
    define("sub." + type, [](uint64_t a, uint64_t b) { return T(a - b); });
    define("neg." + type, [](uint64_t a) { return T(-a); });
    define("mul.lo." + type, [](uint64_t a, uint64_t b) { return T(a * b); });
    define("mad.lo." + type, [](uint64_t a, uint64_t b, uint64_t c) { return T(a * b + c); });
    define("mul.hi." + type, [](T a, T b) { return T(Wide(a) * b >> BITS); });
    if constexpr (BITS < 64) define("mul.wide." + type, [](T a, T b) { return Wide(a) * b; });
    // Dividing by 0 does not trap, and its result is unspecified.
    define("div." + type, [](T a, T b) { return b ? T(a / b) : T(-1); });
    define("rem." + type, [](T a, T b) { return b ? T(a % b) : T(-1); });
    define("min." + type, [](T a, T b) { return a < b ? a : b; });
    define("max." + type, [](T a, T b) { return a > b ? a : b; });
    define("abs." + type, [](T a) { return a < 0 ? T(-uint64_t(a)) : a; });
    define("shr." + type,
           [](T a, uint32_t count) { return T(count < BITS ? a >> count : -(a < 0)); });
}

// Of a number and NaN, these give the number. They order -0 below +0.
template <class T> T smaller(T a, T b) {
    return a == b && std::signbit(a) ? a : a < b || b != b ? a : b;
}
template <class T> T larger(T a, T b) { return -smaller(-a, -b); }

template <class T> void define_float(const std::string &type) {
    define_comparisons<T>(type);
    define("setp.equ." + type, [](T a, T b) { return !(a < b || a > b); });
    define("setp.neu." + type, [](T a, T b) { return !(a == b); });
    define("setp.ltu." + type, [](T a, T b) { return !(a >= b); });
    define("setp.leu." + type, [](T a, T b) { return !(a > b); });
    define("setp.gtu." + type, [](T a, T b) { return !(a <= b); });
    define("setp.geu." + type, [](T a, T b) { return !(a < b); });
    define("setp.num." + type, [](T a, T b) { return !std::isunordered(a, b); });
    define("setp.nan." + type, [](T a, T b) { return std::isunordered(a, b); });
    define("add.rn." + type, [](T a, T b) { return a + b; });
    define("sub.rn." + type, [](T a, T b) { return a - b; });
    define("mul.rn." + type, [](T a, T b) { return a * b; });
    for (std::string name : {"add.", "sub.", "mul."})
        table[name + type] = table[name + "rn." + type];
    define("div.rn." + type, [](T a, T b) { return a / b; });
    define("rcp.rn." + type, [](T a) { return 1 / a; });
    define("fma.rn." + type, [](T a, T b, T c) { return std::fma(a, b, c); });
    // The decoder fuses a product and a difference into these.
    define("product_minus." + type, [](T a, T b, T c) { return std::fma(a, b, -c); });
    define("minus_product." + type, [](T a, T b, T c) { return std::fma(-a, b, c); });
    define("neg." + type, [](T a) { return -a; });
    define("abs." + type, [](T a) { return std::fabs(a); });
    define("copysign." + type, [](T sign, T size) { return std::copysign(size, sign); });
    define("min." + type, [](T a, T b) { return smaller(a, b); });
    define("max." + type, [](T a, T b) { return larger(a, b); });
    const std::string twice = type + "." + type;
    define("cvt.rni." + twice, [](T a) { return std::rint(a); });
    define("cvt.rzi." + twice, [](T a) { return std::trunc(a); });
    define("cvt.rmi." + twice, [](T a) { return std::floor(a); });
    define("cvt.rpi." + twice, [](T a) { return std::ceil(a); });
    define("cvt.sat." + twice, [](T a) { return smaller(larger(a, T(0)), T(1)); });
}

// a * b + c in float32, rounded toward minus infinity.
float fma_down(float a, float b, float c) {
    const double product = double(a) * b, sum = product + c, added = sum - product;
    const double error = (product - (sum - added)) + (c - added);
    const float rounded = sum;
    const bool is_above = rounded > sum || (rounded == sum && error < 0);
    return is_above ? std::nextafter(rounded, -INFINITY) : rounded;
}

void define_float32_only() {
    define("fma.rm.f32", [](float a, float b, float c) { return fma_down(a, b, c); });
    define("add.rz.f32",
           [](float a, float b) { return a + b < 0 ? -fma_down(-1, a, -b) : fma_down(1, a, b); });
    define("ex2.approx.f32", [](float a) { return approximate_exp2(a); });
    define("ex2.approx.ftz.f32", [](float a) { return flushed(approximate_exp2(flushed(a))); });
    define("lg2.approx.f32", [](float a) { return approximate_log2(a); });
    define("lg2.approx.ftz.f32", [](float a) { return approximate_log2(flushed(a)); });
    define("rcp.approx.ftz.f32",
           [](float a) { return flushed(approximate_reciprocal(flushed(a))); });
    define("div.approx.f32", [](float a, float b) { return approximate_quotient(a, b); });
}

// Converts a whole number, and saturates. NaN gives 0, or only the highest bit in 64 bits.
template <class T> T saturated(double whole) {
    using Limits = std::numeric_limits<T>;
    if (whole != whole) return T(uint64_t(1) << 63);
    return whole <= Limits::min()   ? Limits::min()
           : whole >= Limits::max() ? Limits::max()
                                    : T(whole);
}

template <class T> void define_conversions(const std::string &type) {
    define("cvt.rn.f32." + type, [](T a) { return float(a); });
    define("cvt.rn.f64." + type, [](T a) { return double(a); });
    define("cvt.rzi." + type + ".f32", [](float a) { return saturated<T>(std::trunc(a)); });
    define("cvt.rzi." + type + ".f64", [](double a) { return saturated<T>(std::trunc(a)); });
    // Registers are read through their types, so between integers it is enough to extend the
    // source.
    define("cvt.s64." + type, [](T a) { return a; });
    for (std::string result : {"s16", "s32", "u16", "u32", "u64"})
        table["cvt." + result + "." + type] = table["cvt.s64." + type];
}

struct Float16 {
    static float widened(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
    static uint16_t rounded(float a) {
        return a == a ? std::bit_cast<uint16_t>(_Float16(a)) : 0x7fff;
    }
};

struct BFloat16 {
    static float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }
    static uint16_t rounded(float a) {
        const uint32_t bits = std::bit_cast<uint32_t>(a);
        return a == a ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
    }
};

template <class Half> void define_half(const std::string &type) {
    define("cvt.f32." + type, [](uint16_t a) { return Half::widened(a); });
    define("cvt.rn." + type + ".f32", [](float a) { return Half::rounded(a); });
    define("cvt.rn." + type + "x2.f32", [](float high, float low) {
        return uint32_t(Half::rounded(high)) << 16 | Half::rounded(low);
    });
    define("max." + type + "x2", [](uint32_t a, uint32_t b) {
        auto at = [=](int shift) -> uint32_t {
            return Half::rounded(larger(Half::widened(a >> shift), Half::widened(b >> shift)));
        };
        return at(16) << 16 | at(0);
    });
}

void fill_table() {
    define_moves();
    define_bitwise<uint16_t>("b16");
    define_bitwise<uint32_t>("b32");
    define_bitwise<uint64_t>("b64");
    define_integer<int16_t, int32_t>("s16");
    define_integer<int32_t, int64_t>("s32");
    define_integer<int64_t, __int128>("s64");
    define_integer<uint16_t, uint32_t>("u16");
    define_integer<uint32_t, uint64_t>("u32");
    define_integer<uint64_t, unsigned __int128>("u64");
    define_float<float>("f32");
    define_float<double>("f64");
    define_float32_only();
    define("rcp.approx.ftz.f64", [](double a) { return coarse_reciprocal(a); });
    define("cvt.f64.f32", [](float a) { return double(a); });
    define("cvt.rn.f32.f64", [](double a) { return float(a); });
    define_conversions<int8_t>("s8");
    define_conversions<int16_t>("s16");
    define_conversions<int32_t>("s32");
    define_conversions<int64_t>("s64");
    define_conversions<uint8_t>("u8");
    define_conversions<uint16_t>("u16");
    define_conversions<uint32_t>("u32");
    define_conversions<uint64_t>("u64");
    define_half<Float16>("f16");
    define_half<BFloat16>("bf16");
}

}  // namespace

Arithmetic find_arithmetic(const std::string &opcode) {
    if (table.empty()) fill_table();
    const auto entry = table.find(opcode);
    return entry == table.end() ? nullptr : entry->second;
}
