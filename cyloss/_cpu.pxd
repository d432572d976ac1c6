# The C-level API: `cimport cyloss`. docs/c-api.md describes it, and include/cyloss.h mirrors it.
# Signatures and constants never change, and Options only grows at its end.
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int64_t


cdef enum:
    STATUS_OK = 0
    STATUS_NULL_ARGUMENT = 1
    STATUS_BAD_SIZE = 2
    STATUS_BAD_OPTION = 3
    STATUS_OVERLAP = 4
    STATUS_NO_MEMORY = 5
    STATUS_BAD_PREDICTION = 6
    STATUS_BAD_TARGET = 7
    STATUS_BAD_LABEL = 8
    STATUS_BAD_WEIGHT = 9
    STATUS_BAD_CLASS_WEIGHT = 10
    STATUS_NOT_IMPORTED = 11  # only from cyloss.h

cdef enum:
    REDUCTION_MEAN = 0
    REDUCTION_SUM = 1
    REDUCTION_NONE = 2

# Its arrays have the precision of the function that it is passed to.
ctypedef struct Options:
    size_t size  # of this struct, as the caller was compiled
    int threads  # 0: the default number
    int reduction
    double normalizer  # 0: none
    double grad_output
    const void* grad_outputs  # one for each of `losses`; REDUCTION_NONE only
    const void* sample_weight  # one for each of `losses`
    const void* weight  # one for each element
    const void* pos_weight  # one for each element
    const void* class_weight  # one for each class
    int64_t ignore_index
    int64_t has_ignore_index  # 0: ignore no label
    int64_t background  # for focal labels: 0, or the number of classes
    double log_floor  # NaN: the loss's default; -infinity: none
    double shift_floor
    double alpha  # NaN: none
    double gamma
    double label_smoothing
    double temperature
    double softcap  # 0: none
    double z_loss
    double beta
    double reserved  # must be 1


cdef inline Options default_options() noexcept nogil:
    return Options(
        size=sizeof(Options), threads=0, reduction=REDUCTION_MEAN, normalizer=0, grad_output=1,
        grad_outputs=NULL, sample_weight=NULL, weight=NULL, pos_weight=NULL, class_weight=NULL,
        ignore_index=-100, has_ignore_index=1, background=-1, log_floor=NAN, shift_floor=-INFINITY,
        alpha=0.25, gamma=2, label_smoothing=0, temperature=1, softcap=0, z_loss=0, beta=0,
        reserved=1,
    )


cdef const char* status_message(int status) noexcept nogil

# The build writes this list from _host/c_functions.py.

cdef int binary_cross_entropy_f32(
    const float* probabilities, const float* targets, Py_ssize_t size, const Options* options,
    double* loss, float* losses, float* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int binary_cross_entropy_f64(
    const double* probabilities, const double* targets, Py_ssize_t size, const Options* options,
    double* loss, double* losses, double* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int binary_cross_entropy_with_logits_f32(
    const float* logits, const float* targets, Py_ssize_t size, const Options* options,
    double* loss, float* losses, float* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int binary_cross_entropy_with_logits_f64(
    const double* logits, const double* targets, Py_ssize_t size, const Options* options,
    double* loss, double* losses, double* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int sigmoid_focal_loss_f32(
    const float* logits, const int64_t* labels, const float* targets, Py_ssize_t rows,
    Py_ssize_t classes, const Options* options, double* loss, float* losses, float* grad,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int sigmoid_focal_loss_f64(
    const double* logits, const int64_t* labels, const double* targets, Py_ssize_t rows,
    Py_ssize_t classes, const Options* options, double* loss, double* losses, double* grad,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int cross_entropy_f32(
    const float* probabilities, const int64_t* labels, const float* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, float* losses,
    float* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int cross_entropy_f64(
    const double* probabilities, const int64_t* labels, const double* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, double* losses,
    double* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int nll_loss_f32(
    const float* log_probabilities, const int64_t* labels, const float* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, float* losses,
    float* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int nll_loss_f64(
    const double* log_probabilities, const int64_t* labels, const double* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, double* losses,
    double* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_cross_entropy_f32(
    const float* logits, const int64_t* labels, const float* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, float* losses,
    float* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_cross_entropy_f64(
    const double* logits, const int64_t* labels, const double* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* loss, double* losses,
    double* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int log_softmax_f32(
    const float* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    float* out
) noexcept nogil

cdef int log_softmax_f64(
    const double* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    double* out
) noexcept nogil

cdef int log_softmax_grad_f32(
    const float* y, const float* grad_output, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, float* out
) noexcept nogil

cdef int log_softmax_grad_f64(
    const double* y, const double* grad_output, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* out
) noexcept nogil

cdef int softmax_f32(
    const float* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    float* out
) noexcept nogil

cdef int softmax_f64(
    const double* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    double* out
) noexcept nogil

cdef int softmax_grad_f32(
    const float* y, const float* grad_output, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, float* out
) noexcept nogil

cdef int softmax_grad_f64(
    const double* y, const double* grad_output, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* out
) noexcept nogil

cdef int logsumexp_f32(
    const float* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    float* out
) noexcept nogil

cdef int logsumexp_f64(
    const double* x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options,
    double* out
) noexcept nogil

cdef int softmax_focal_loss_f32(
    const float* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, float* losses, float* grad,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_focal_loss_f64(
    const double* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, double* losses, double* grad,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_kl_divergence_f32(
    const float* logits, const float* targets, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, float* losses, float* grad,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_kl_divergence_f64(
    const double* logits, const double* targets, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, double* losses, double* grad,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int binary_cross_entropy_with_logits_grad_and_hess_f32(
    const float* logits, const float* targets, Py_ssize_t size, const Options* options, float* grad,
    float* hess, Py_ssize_t* bad_index
) noexcept nogil

cdef int binary_cross_entropy_with_logits_grad_and_hess_f64(
    const double* logits, const double* targets, Py_ssize_t size, const Options* options,
    double* grad, double* hess, Py_ssize_t* bad_index
) noexcept nogil

cdef int sigmoid_focal_loss_grad_and_hess_f32(
    const float* logits, const int64_t* labels, const float* targets, Py_ssize_t rows,
    Py_ssize_t classes, const Options* options, float* grad, float* hess, Py_ssize_t* bad_index
) noexcept nogil

cdef int sigmoid_focal_loss_grad_and_hess_f64(
    const double* logits, const int64_t* labels, const double* targets, Py_ssize_t rows,
    Py_ssize_t classes, const Options* options, double* grad, double* hess, Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_cross_entropy_grad_and_hess_f32(
    const float* logits, const int64_t* labels, const float* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, float* grad, float* hess,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_cross_entropy_grad_and_hess_f64(
    const double* logits, const int64_t* labels, const double* targets, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* grad, double* hess,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_focal_loss_grad_and_hess_f32(
    const float* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, float* grad, float* hess, Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_focal_loss_grad_and_hess_f64(
    const double* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* grad, double* hess, Py_ssize_t* bad_index
) noexcept nogil

cdef int distillation_loss_f32(
    const float* logits, const float* teacher_logits, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, float* losses, float* grad,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int distillation_loss_f64(
    const double* logits, const double* teacher_logits, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* loss, double* losses, double* grad,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_entropy_f32(
    const float* logits, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner,
    const Options* options, double* loss, float* losses, float* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int softmax_entropy_f64(
    const double* logits, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner,
    const Options* options, double* loss, double* losses, double* grad, Py_ssize_t* bad_index
) noexcept nogil

cdef int label_scores_f32(
    const float* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, float* log_prob, float* entropy, int64_t* rank,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int label_scores_f64(
    const double* logits, const int64_t* labels, Py_ssize_t outer, Py_ssize_t classes,
    Py_ssize_t inner, const Options* options, double* log_prob, double* entropy, int64_t* rank,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int weighted_logsumexp_f32(
    const float* x, const float* weights, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner,
    const Options* options, float* out, float* sign
) noexcept nogil

cdef int weighted_logsumexp_f64(
    const double* x, const double* weights, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner,
    const Options* options, double* out, double* sign
) noexcept nogil

cdef int sigmoid_f32(
    const float* x, Py_ssize_t size, const Options* options, float* out
) noexcept nogil

cdef int sigmoid_f64(
    const double* x, Py_ssize_t size, const Options* options, double* out
) noexcept nogil

cdef int log_sigmoid_f32(
    const float* x, Py_ssize_t size, const Options* options, float* out
) noexcept nogil

cdef int log_sigmoid_f64(
    const double* x, Py_ssize_t size, const Options* options, double* out
) noexcept nogil

cdef int logsumexp_grad_f32(
    const float* x, const float* weights, const float* grad_output, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, float* out
) noexcept nogil

cdef int logsumexp_grad_f64(
    const double* x, const double* weights, const double* grad_output, Py_ssize_t outer,
    Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* out
) noexcept nogil

cdef int label_scores_grad_f32(
    const float* logits, const int64_t* labels, const float* d_log_prob, const float* d_entropy,
    Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options, float* grad,
    Py_ssize_t* bad_index
) noexcept nogil

cdef int label_scores_grad_f64(
    const double* logits, const int64_t* labels, const double* d_log_prob, const double* d_entropy,
    Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const Options* options, double* grad,
    Py_ssize_t* bad_index
) noexcept nogil
