// The softmax, its logarithm, and their gradients.
#include "formulas/exponentials.cuh"

template <class Base> struct Softmax : Base {
    static INLINE void finish(const Constants &, Sample &s) {
        s.factors.of[PER_EXPONENTIAL] = 1 / (1 + rest_of(s.sums));
    }
};

struct LogSoftmax : Exponentials {
    static constexpr bool transforms_x = false;
    enum { LOG_TOTAL };
    static INLINE bool needs_top_first(const Constants &k) { return k.floor > -INFINITE; }
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        return add_exponential(at_least(k.floor, e.x - s.top), s);
    }
    static INLINE void finish(const Constants &, Sample &s) {
        s.factors.of[LOG_TOTAL] = log1p_nonnegative(rest_of(s.sums));
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        return at_least(k.floor, e.x - f.top) - f.of[LOG_TOTAL];
    }
};

struct TemperedLogSoftmax : LogSoftmax {
    static INLINE real terms(const Constants &k, Entry e, Sums &s, bool &) {
        const real y = TemperedLogits::exponent(k, e.x, s.top);
        return add_power(at_least(k.floor * real(EXPONENT_SCALE), y), s);
    }
    template <class T> static INLINE void rebase(const Constants &k, T *s, real own_top, real top) {
        ExponentialsOf<TemperedLogits>::rebase(k, s, own_top, top);
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        const real z = -2 * TemperedLogits::half_distance(k, e.x, f.top);
        return at_least(k.floor, z) - f.of[LOG_TOTAL];
    }
};

// The base of the gradients. Here x is the forward output, and t is the upstream gradient.
struct Backward : Operation {
    static constexpr bool dense = true;
    static constexpr int sums = 2;
    enum { UPSTREAM, UPSTREAM_SIZE };  // the sums of t (or t x), also a factor, and of |t|
    // A sample that has no upstream gradient gets 0, even if its softmax is NaN.
    static INLINE void finish(const Constants &, Sample &s) {
        s.factors.of[UPSTREAM] = s.sums.of[UPSTREAM];
        if (s.sums.of[UPSTREAM_SIZE] == 0) s.factors.scale = 0;
    }
};

struct LogSoftmaxGrad : Backward {
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        s.of[UPSTREAM_SIZE] += fabs(e.t);
        return s.of[UPSTREAM] += e.t;
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        return (e.t - exponential(e.x) * f.of[UPSTREAM]) * k.inverse_temperature;
    }
};

struct SoftmaxGrad : Backward {
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        s.of[UPSTREAM_SIZE] += fabs(e.t);
        return s.of[UPSTREAM] += e.t * e.x;
    }
    static INLINE real emit(const Constants &k, Entry e, const Factors &f) {
        return e.x * (e.t - f.of[UPSTREAM]) * k.inverse_temperature;
    }
};

CLASS_AXIS_KERNELS(softmax, Softmax<Exponentials>)
CLASS_AXIS_KERNELS(tempered_softmax, Softmax<ExponentialsOf<TemperedLogits>>)
CLASS_AXIS_KERNELS(log_softmax, LogSoftmax)
CLASS_AXIS_KERNELS(tempered_log_softmax, TemperedLogSoftmax)
CLASS_AXIS_KERNELS(softmax_grad, SoftmaxGrad)
CLASS_AXIS_KERNELS(log_softmax_grad, LogSoftmaxGrad)
