# The functions that _cpu.pxd exports. Included, since they must be defined in its own module.
from libc.stdint cimport int64_t

from cyloss._host.from_pointers cimport Arguments, Extras
from cyloss._operations cimport (
    BINARY_CROSS_ENTROPY, BINARY_CROSS_ENTROPY_WITH_LOGITS, CROSS_ENTROPY, DISTILLATION_LOSS,
    LABEL_SCORES, LOGSUMEXP, LOG_SIGMOID, LOG_SOFTMAX, LOG_SOFTMAX_GRAD, NLL_LOSS, SIGMOID,
    SIGMOID_FOCAL_LOSS, SOFTMAX, SOFTMAX_CROSS_ENTROPY, SOFTMAX_ENTROPY, SOFTMAX_FOCAL_LOSS,
    SOFTMAX_GRAD, SOFTMAX_KL_DIVERGENCE,
)
from cyloss._problem cimport FLOAT32, FLOAT64


cdef const char* status_message(int status) noexcept nogil:
    if status == STATUS_OK:
        return "success"
    if status == STATUS_NULL_ARGUMENT:
        return "an input is NULL, or labels and targets were both given"
    if status == STATUS_BAD_SIZE:
        return "a size is negative, or the sizes' product is too large"
    if status == STATUS_BAD_OPTION:
        return (
            "an option is out of range or not for this function, "
            "or an output does not suit the reduction"
        )
    if status == STATUS_OVERLAP:
        return "an output overlaps another array, other than by being the prediction"
    if status == STATUS_NO_MEMORY:
        return "the workspace could not be allocated"
    if status == STATUS_BAD_PREDICTION:
        return "a probability is outside [0, 1]"
    if status == STATUS_BAD_TARGET:
        return "a target is negative, not finite, or above 1 in an elementwise loss"
    if status == STATUS_BAD_LABEL:
        return "a label names no class"
    if status == STATUS_BAD_WEIGHT:
        return "a weight or sample_weight is negative or not finite"
    if status == STATUS_BAD_CLASS_WEIGHT:
        return "a class_weight or pos_weight is negative or not finite"
    if status == STATUS_NOT_IMPORTED:
        return "cyloss_import() has not been called in this source file"
    return "unknown status"


cdef int binary_cross_entropy_f32(
    const float* probabilities, const float* targets, Py_ssize_t size, const Options* options,
    double* loss, float* losses, float* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(BINARY_CROSS_ENTROPY, FLOAT32, options, Arguments(
        probabilities, targets, NULL, size, 1, 1, loss, losses, grad, NULL, bad_index,
    ))


cdef int binary_cross_entropy_f64(
    const double* probabilities, const double* targets, Py_ssize_t size, const Options* options,
    double* loss, double* losses, double* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(BINARY_CROSS_ENTROPY, FLOAT64, options, Arguments(
        probabilities, targets, NULL, size, 1, 1, loss, losses, grad, NULL, bad_index,
    ))


cdef int binary_cross_entropy_with_logits_f32(
    const float* logits, const float* targets, Py_ssize_t size, const Options* options,
    double* loss, float* losses, float* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(BINARY_CROSS_ENTROPY_WITH_LOGITS, FLOAT32, options, Arguments(
        logits, targets, NULL, size, 1, 1, loss, losses, grad, NULL, bad_index,
    ))


cdef int binary_cross_entropy_with_logits_f64(
    const double* logits, const double* targets, Py_ssize_t size, const Options* options,
    double* loss, double* losses, double* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(BINARY_CROSS_ENTROPY_WITH_LOGITS, FLOAT64, options, Arguments(
        logits, targets, NULL, size, 1, 1, loss, losses, grad, NULL, bad_index,
    ))


cdef int sigmoid_focal_loss_f32(
    const float* logits, const int64_t* labels, const float* targets, Py_ssize_t rows,
    Py_ssize_t classes, const Options* options, double* loss, float* losses, float* grad,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SIGMOID_FOCAL_LOSS, FLOAT32, options, Arguments(
        logits, targets, labels, rows, classes, 1, loss, losses, grad, NULL, bad_index,
    ))


cdef int sigmoid_focal_loss_f64(
    const double* logits, const int64_t* labels, const double* targets, Py_ssize_t rows,
    Py_ssize_t classes, const Options* options, double* loss, double* losses, double* grad,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SIGMOID_FOCAL_LOSS, FLOAT64, options, Arguments(
        logits, targets, labels, rows, classes, 1, loss, losses, grad, NULL, bad_index,
    ))


cdef int cross_entropy_f32(
    const float* probabilities, const int64_t* labels, const float* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, float* losses,
    float* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(CROSS_ENTROPY, FLOAT32, options, Arguments(
        probabilities, targets, labels, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int cross_entropy_f64(
    const double* probabilities, const int64_t* labels, const double* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, double* losses,
    double* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(CROSS_ENTROPY, FLOAT64, options, Arguments(
        probabilities, targets, labels, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int nll_loss_f32(
    const float* log_probabilities, const int64_t* labels, const float* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, float* losses,
    float* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(NLL_LOSS, FLOAT32, options, Arguments(
        log_probabilities, targets, labels, outer, classes, inner, loss, losses, grad, NULL,
        bad_index,
    ))


cdef int nll_loss_f64(
    const double* log_probabilities, const int64_t* labels, const double* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, double* losses,
    double* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(NLL_LOSS, FLOAT64, options, Arguments(
        log_probabilities, targets, labels, outer, classes, inner, loss, losses, grad, NULL,
        bad_index,
    ))


cdef int softmax_cross_entropy_f32(
    const float* logits, const int64_t* labels, const float* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, float* losses,
    float* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_CROSS_ENTROPY, FLOAT32, options, Arguments(
        logits, targets, labels, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int softmax_cross_entropy_f64(
    const double* logits, const int64_t* labels, const double* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, double* losses,
    double* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_CROSS_ENTROPY, FLOAT64, options, Arguments(
        logits, targets, labels, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int log_softmax_f32(
    const float* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    float* out,
) noexcept nogil:
    return call(LOG_SOFTMAX, FLOAT32, options, Arguments(
        x, NULL, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ))


cdef int log_softmax_f64(
    const double* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    double* out,
) noexcept nogil:
    return call(LOG_SOFTMAX, FLOAT64, options, Arguments(
        x, NULL, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ))


cdef int log_softmax_grad_f32(
    const float* y, const float* grad_output, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, float* out,
) noexcept nogil:
    return call(LOG_SOFTMAX_GRAD, FLOAT32, options, Arguments(
        y, grad_output, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ))


cdef int log_softmax_grad_f64(
    const double* y, const double* grad_output, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* out,
) noexcept nogil:
    return call(LOG_SOFTMAX_GRAD, FLOAT64, options, Arguments(
        y, grad_output, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ))


cdef int softmax_f32(
    const float* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    float* out,
) noexcept nogil:
    return call(SOFTMAX, FLOAT32, options, Arguments(
        x, NULL, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ))


cdef int softmax_f64(
    const double* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    double* out,
) noexcept nogil:
    return call(SOFTMAX, FLOAT64, options, Arguments(
        x, NULL, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ))


cdef int softmax_grad_f32(
    const float* y, const float* grad_output, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, float* out,
) noexcept nogil:
    return call(SOFTMAX_GRAD, FLOAT32, options, Arguments(
        y, grad_output, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ))


cdef int softmax_grad_f64(
    const double* y, const double* grad_output, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* out,
) noexcept nogil:
    return call(SOFTMAX_GRAD, FLOAT64, options, Arguments(
        y, grad_output, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ))


cdef int logsumexp_f32(
    const float* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    float* out,
) noexcept nogil:
    return call(LOGSUMEXP, FLOAT32, options, Arguments(
        x, NULL, NULL, outer, classes, inner, NULL, out, NULL, NULL, NULL,
    ))


cdef int logsumexp_f64(
    const double* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    double* out,
) noexcept nogil:
    return call(LOGSUMEXP, FLOAT64, options, Arguments(
        x, NULL, NULL, outer, classes, inner, NULL, out, NULL, NULL, NULL,
    ))


cdef int softmax_focal_loss_f32(
    const float* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, float* losses, float* grad,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_FOCAL_LOSS, FLOAT32, options, Arguments(
        logits, NULL, labels, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int softmax_focal_loss_f64(
    const double* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, double* losses, double* grad,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_FOCAL_LOSS, FLOAT64, options, Arguments(
        logits, NULL, labels, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int softmax_kl_divergence_f32(
    const float* logits, const float* targets, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, float* losses, float* grad,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_KL_DIVERGENCE, FLOAT32, options, Arguments(
        logits, targets, NULL, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int softmax_kl_divergence_f64(
    const double* logits, const double* targets, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, double* losses, double* grad,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_KL_DIVERGENCE, FLOAT64, options, Arguments(
        logits, targets, NULL, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int binary_cross_entropy_with_logits_grad_and_hess_f32(
    const float* logits, const float* targets, Py_ssize_t size, const Options* options, float* grad,
    float* hess, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(BINARY_CROSS_ENTROPY_WITH_LOGITS, FLOAT32, options, Arguments(
        logits, targets, NULL, size, 1, 1, NULL, NULL, grad, hess, bad_index,
    ))


cdef int binary_cross_entropy_with_logits_grad_and_hess_f64(
    const double* logits, const double* targets, Py_ssize_t size, const Options* options,
    double* grad, double* hess, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(BINARY_CROSS_ENTROPY_WITH_LOGITS, FLOAT64, options, Arguments(
        logits, targets, NULL, size, 1, 1, NULL, NULL, grad, hess, bad_index,
    ))


cdef int sigmoid_focal_loss_grad_and_hess_f32(
    const float* logits, const int64_t* labels, const float* targets, Py_ssize_t rows,
    Py_ssize_t classes, const Options* options, float* grad, float* hess, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SIGMOID_FOCAL_LOSS, FLOAT32, options, Arguments(
        logits, targets, labels, rows, classes, 1, NULL, NULL, grad, hess, bad_index,
    ))


cdef int sigmoid_focal_loss_grad_and_hess_f64(
    const double* logits, const int64_t* labels, const double* targets, Py_ssize_t rows,
    Py_ssize_t classes, const Options* options, double* grad, double* hess, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SIGMOID_FOCAL_LOSS, FLOAT64, options, Arguments(
        logits, targets, labels, rows, classes, 1, NULL, NULL, grad, hess, bad_index,
    ))


cdef int softmax_cross_entropy_grad_and_hess_f32(
    const float* logits, const int64_t* labels, const float* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, float* grad, float* hess,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_CROSS_ENTROPY, FLOAT32, options, Arguments(
        logits, targets, labels, outer, classes, inner, NULL, NULL, grad, hess, bad_index,
    ))


cdef int softmax_cross_entropy_grad_and_hess_f64(
    const double* logits, const int64_t* labels, const double* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* grad, double* hess,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_CROSS_ENTROPY, FLOAT64, options, Arguments(
        logits, targets, labels, outer, classes, inner, NULL, NULL, grad, hess, bad_index,
    ))


cdef int softmax_focal_loss_grad_and_hess_f32(
    const float* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, float* grad, float* hess, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_FOCAL_LOSS, FLOAT32, options, Arguments(
        logits, NULL, labels, outer, classes, inner, NULL, NULL, grad, hess, bad_index,
    ))


cdef int softmax_focal_loss_grad_and_hess_f64(
    const double* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* grad, double* hess, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_FOCAL_LOSS, FLOAT64, options, Arguments(
        logits, NULL, labels, outer, classes, inner, NULL, NULL, grad, hess, bad_index,
    ))


cdef int distillation_loss_f32(
    const float* logits, const float* teacher_logits, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, float* losses, float* grad,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(DISTILLATION_LOSS, FLOAT32, options, Arguments(
        logits, teacher_logits, NULL, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int distillation_loss_f64(
    const double* logits, const double* teacher_logits, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, double* losses, double* grad,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call(DISTILLATION_LOSS, FLOAT64, options, Arguments(
        logits, teacher_logits, NULL, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int softmax_entropy_f32(
    const float* logits, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner,
    const Options* options, double* loss, float* losses, float* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_ENTROPY, FLOAT32, options, Arguments(
        logits, NULL, NULL, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int softmax_entropy_f64(
    const double* logits, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner,
    const Options* options, double* loss, double* losses, double* grad, Py_ssize_t* bad_index,
) noexcept nogil:
    return call(SOFTMAX_ENTROPY, FLOAT64, options, Arguments(
        logits, NULL, NULL, outer, classes, inner, loss, losses, grad, NULL, bad_index,
    ))


cdef int label_scores_f32(
    const float* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, float* log_prob, float* entropy, int64_t* rank,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call_with_extras(LABEL_SCORES, FLOAT32, options, Arguments(
        logits, NULL, labels, outer, classes, inner, NULL, log_prob, NULL, NULL, bad_index,
    ), Extras(entropy, rank, NULL))


cdef int label_scores_f64(
    const double* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* log_prob, double* entropy, int64_t* rank,
    Py_ssize_t* bad_index,
) noexcept nogil:
    return call_with_extras(LABEL_SCORES, FLOAT64, options, Arguments(
        logits, NULL, labels, outer, classes, inner, NULL, log_prob, NULL, NULL, bad_index,
    ), Extras(entropy, rank, NULL))


cdef int weighted_logsumexp_f32(
    const float* x, const float* weights, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner,
    const Options* options, float* out, float* sign,
) noexcept nogil:
    return call_with_extras(LOGSUMEXP, FLOAT32, options, Arguments(
        x, weights, NULL, outer, classes, inner, NULL, out, NULL, NULL, NULL,
    ), Extras(sign, NULL, NULL))


cdef int weighted_logsumexp_f64(
    const double* x, const double* weights, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner,
    const Options* options, double* out, double* sign,
) noexcept nogil:
    return call_with_extras(LOGSUMEXP, FLOAT64, options, Arguments(
        x, weights, NULL, outer, classes, inner, NULL, out, NULL, NULL, NULL,
    ), Extras(sign, NULL, NULL))


cdef int sigmoid_f32(
    const float* x, Py_ssize_t size, const Options* options, float* out
) noexcept nogil:
    return call(SIGMOID, FLOAT32, options, Arguments(
        x, NULL, NULL, size, 1, 1, NULL, NULL, out, NULL, NULL,
    ))


cdef int sigmoid_f64(
    const double* x, Py_ssize_t size, const Options* options, double* out
) noexcept nogil:
    return call(SIGMOID, FLOAT64, options, Arguments(
        x, NULL, NULL, size, 1, 1, NULL, NULL, out, NULL, NULL,
    ))


cdef int log_sigmoid_f32(
    const float* x, Py_ssize_t size, const Options* options, float* out
) noexcept nogil:
    return call(LOG_SIGMOID, FLOAT32, options, Arguments(
        x, NULL, NULL, size, 1, 1, NULL, NULL, out, NULL, NULL,
    ))


cdef int log_sigmoid_f64(
    const double* x, Py_ssize_t size, const Options* options, double* out
) noexcept nogil:
    return call(LOG_SIGMOID, FLOAT64, options, Arguments(
        x, NULL, NULL, size, 1, 1, NULL, NULL, out, NULL, NULL,
    ))


cdef int logsumexp_grad_f32(
    const float* x, const float* weights, const float* grad_output, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, float* out,
) noexcept nogil:
    return call_with_extras(LOGSUMEXP, FLOAT32, options, Arguments(
        x, weights, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ), Extras(NULL, NULL, grad_output))


cdef int logsumexp_grad_f64(
    const double* x, const double* weights, const double* grad_output, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* out,
) noexcept nogil:
    return call_with_extras(LOGSUMEXP, FLOAT64, options, Arguments(
        x, weights, NULL, outer, classes, inner, NULL, NULL, out, NULL, NULL,
    ), Extras(NULL, NULL, grad_output))
