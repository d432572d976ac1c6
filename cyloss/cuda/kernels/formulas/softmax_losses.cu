// Softmax cross entropy without a temperature or a cap.
#include "formulas/dense_targets.cuh"

struct LabelledSoftmaxCrossEntropy : SoftmaxLoss {
    static INLINE void finish(const Constants &k, Sample &s) {
        Factors &f = s.factors;
        const real rest = rest_of(s.sums), z = s.picked - s.sums.top, e = exponential(z);
        s.value = term(s.label_weight, log1p_nonnegative(rest) - z);
        f.scale = term(s.label_weight, f.scale);
        f.of[PER_EXPONENTIAL] = quotient(f.scale, 1 + rest);
        f.label_gradient = (e - 1 - rest) * f.of[PER_EXPONENTIAL];
        if (!s.wants_hessian) return;
        set_curvatures(s, f.scale, 0, 0);
        f.label_hessian = hessian(k, e, f);
    }
};

CLASS_AXIS_KERNELS(labelled_softmax_cross_entropy, LabelledSoftmaxCrossEntropy)
LABELS_OR_DENSE_KERNELS(softmax_cross_entropy, DenseSoftmaxLoss<PlainLogits>)
