// The plain functions.
#include "formulas/exponentials.cuh"

struct Softmax : Exponentials {
    static INLINE void finish(const Constants &, Sample &s) {
        s.factors.of[PER_EXPONENTIAL] = 1 / (1 + rest_of(s.sums));
    }
};

struct LogSoftmax : Exponentials {
    static constexpr bool keeps = false;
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

struct LogSumExp : Exponentials {
    static constexpr bool keeps = false;
    // A finite shift spares an infinite row the NaN of inf - inf.
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        return add_exponential(e.x - at_most(REAL_MAX, s.top), s);
    }
    static INLINE void finish(const Constants &, Sample &s) {
        s.value = s.sums.top + log1p_nonnegative(rest_of(s.sums));
    }
    static INLINE void all_masked(Sums &) {}
};

// In the gradients, x is the forward output and t the upstream gradient.
struct Backward : Operation {
    static constexpr bool dense = true;
    static constexpr int sums = 1;
    enum { UPSTREAM };  // their sum, which is their factor too
    static INLINE void finish(const Constants &, Sample &s) {
        s.factors.of[UPSTREAM] = s.sums.of[UPSTREAM];
    }
};

struct LogSoftmaxGrad : Backward {
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        return s.of[UPSTREAM] += e.t;
    }
    static INLINE real emit(const Constants &, Entry e, const Factors &f) {
        return e.t - exponential(e.x) * f.of[UPSTREAM];
    }
};

struct SoftmaxGrad : Backward {
    static INLINE real terms(const Constants &, Entry e, Sums &s, bool &) {
        return s.of[UPSTREAM] += e.t * e.x;
    }
    static INLINE real emit(const Constants &, Entry e, const Factors &f) {
        return e.x * (e.t - f.of[UPSTREAM]);
    }
};

CLASS_AXIS_KERNELS(softmax, Softmax)
CLASS_AXIS_KERNELS(log_softmax, LogSoftmax)
CLASS_AXIS_KERNELS(logsumexp, LogSumExp)
CLASS_AXIS_KERNELS(softmax_grad, SoftmaxGrad)
CLASS_AXIS_KERNELS(log_softmax_grad, LogSoftmaxGrad)
