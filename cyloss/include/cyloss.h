/* cyloss from C and C++, for extension modules and programs that embed Python.
 *
 * Call cyloss_import() with the GIL held, once in each source file that uses cyloss. The functions
 * can then be called from any thread, without the GIL. docs/c-api.md describes them.
 */
#ifndef CYLOSS_H
#define CYLOSS_H

#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* libcyloss.h shares what follows. */
enum {
    CYLOSS_STATUS_OK = 0,
    CYLOSS_STATUS_NULL_ARGUMENT = 1,
    CYLOSS_STATUS_BAD_SIZE = 2,
    CYLOSS_STATUS_BAD_OPTION = 3,
    CYLOSS_STATUS_OVERLAP = 4,
    CYLOSS_STATUS_NO_MEMORY = 5,
    CYLOSS_STATUS_BAD_PREDICTION = 6,
    CYLOSS_STATUS_BAD_TARGET = 7,
    CYLOSS_STATUS_BAD_LABEL = 8,
    CYLOSS_STATUS_BAD_WEIGHT = 9,
    CYLOSS_STATUS_BAD_CLASS_WEIGHT = 10,
    CYLOSS_STATUS_NOT_IMPORTED = 11
};

enum { CYLOSS_REDUCTION_MEAN = 0, CYLOSS_REDUCTION_SUM = 1, CYLOSS_REDUCTION_NONE = 2 };

/* Its arrays have the precision of the function that it is passed to. */
typedef struct {
    size_t size; /* of this struct, as the caller was compiled */
    int threads; /* 0: the default number */
    int reduction;
    double normalizer; /* 0: none */
    double grad_output;
    const void *grad_outputs; /* one for each of `losses`; REDUCTION_NONE only */
    const void *sample_weight; /* one for each of `losses` */
    const void *weight; /* one for each element */
    const void *pos_weight; /* one for each element */
    const void *class_weight; /* one for each class */
    int64_t ignore_index;
    int64_t has_ignore_index; /* 0: ignore no label */
    int64_t background; /* for focal labels: 0, or the number of classes */
    double log_floor; /* NaN: the loss's default; -infinity: none */
    double shift_floor;
    double alpha; /* NaN: none */
    double gamma;
    double label_smoothing;
    double temperature;
    double softcap; /* 0: none */
    double z_loss;
    double beta;
    double reserved; /* must be 1 */
} cyloss_options;

static inline cyloss_options cyloss_default_options(void) {
    cyloss_options options;
    options.size = sizeof options;
    options.threads = 0;
    options.reduction = CYLOSS_REDUCTION_MEAN;
    options.normalizer = 0;
    options.grad_output = 1;
    options.grad_outputs = NULL;
    options.sample_weight = NULL;
    options.weight = NULL;
    options.pos_weight = NULL;
    options.class_weight = NULL;
    options.ignore_index = -100;
    options.has_ignore_index = 1;
    options.background = -1;
    options.log_floor = NAN;
    options.shift_floor = -INFINITY;
    options.alpha = 0.25;
    options.gamma = 2;
    options.label_smoothing = 0;
    options.temperature = 1;
    options.softcap = 0;
    options.z_loss = 0;
    options.beta = 0;
    options.reserved = 1;
    return options;
}
/* The shared part ends here. */

/* Each of these is cyloss_<name>_f32 with float for `real`, and cyloss_<name>_f64 with double.
 * The build writes this list from _host/c_functions.py. */
#define CYLOSS_FUNCTIONS(X, real, suffix) \
    X(binary_cross_entropy##suffix, ( \
        const real *probabilities, const real *targets, Py_ssize_t size, \
        const cyloss_options *options, double *loss, real *losses, real *grad, \
        Py_ssize_t *bad_index)) \
    X(binary_cross_entropy_with_logits##suffix, ( \
        const real *logits, const real *targets, Py_ssize_t size, const cyloss_options *options, \
        double *loss, real *losses, real *grad, Py_ssize_t *bad_index)) \
    X(sigmoid_focal_loss##suffix, ( \
        const real *logits, const int64_t *labels, const real *targets, Py_ssize_t rows, \
        Py_ssize_t classes, const cyloss_options *options, double *loss, real *losses, \
        real *grad, Py_ssize_t *bad_index)) \
    X(cross_entropy##suffix, ( \
        const real *probabilities, const int64_t *labels, const real *targets, Py_ssize_t outer, \
        Py_ssize_t classes, Py_ssize_t inner, const cyloss_options *options, double *loss, \
        real *losses, real *grad, Py_ssize_t *bad_index)) \
    X(nll_loss##suffix, ( \
        const real *log_probabilities, const int64_t *labels, const real *targets, \
        Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, const cyloss_options *options, \
        double *loss, real *losses, real *grad, Py_ssize_t *bad_index)) \
    X(softmax_cross_entropy##suffix, ( \
        const real *logits, const int64_t *labels, const real *targets, Py_ssize_t outer, \
        Py_ssize_t classes, Py_ssize_t inner, const cyloss_options *options, double *loss, \
        real *losses, real *grad, Py_ssize_t *bad_index)) \
    X(log_softmax##suffix, ( \
        const real *x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, \
        const cyloss_options *options, real *out)) \
    X(log_softmax_grad##suffix, ( \
        const real *y, const real *grad_output, Py_ssize_t outer, Py_ssize_t classes, \
        Py_ssize_t inner, const cyloss_options *options, real *out)) \
    X(softmax##suffix, ( \
        const real *x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, \
        const cyloss_options *options, real *out)) \
    X(softmax_grad##suffix, ( \
        const real *y, const real *grad_output, Py_ssize_t outer, Py_ssize_t classes, \
        Py_ssize_t inner, const cyloss_options *options, real *out)) \
    X(logsumexp##suffix, ( \
        const real *x, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, \
        const cyloss_options *options, real *out)) \
    X(softmax_focal_loss##suffix, ( \
        const real *logits, const int64_t *labels, Py_ssize_t outer, Py_ssize_t classes, \
        Py_ssize_t inner, const cyloss_options *options, double *loss, real *losses, real *grad, \
        Py_ssize_t *bad_index)) \
    X(softmax_kl_divergence##suffix, ( \
        const real *logits, const real *targets, Py_ssize_t outer, Py_ssize_t classes, \
        Py_ssize_t inner, const cyloss_options *options, double *loss, real *losses, real *grad, \
        Py_ssize_t *bad_index)) \
    X(binary_cross_entropy_with_logits_grad_and_hess##suffix, ( \
        const real *logits, const real *targets, Py_ssize_t size, const cyloss_options *options, \
        real *grad, real *hess, Py_ssize_t *bad_index)) \
    X(sigmoid_focal_loss_grad_and_hess##suffix, ( \
        const real *logits, const int64_t *labels, const real *targets, Py_ssize_t rows, \
        Py_ssize_t classes, const cyloss_options *options, real *grad, real *hess, \
        Py_ssize_t *bad_index)) \
    X(softmax_cross_entropy_grad_and_hess##suffix, ( \
        const real *logits, const int64_t *labels, const real *targets, Py_ssize_t outer, \
        Py_ssize_t classes, Py_ssize_t inner, const cyloss_options *options, real *grad, \
        real *hess, Py_ssize_t *bad_index)) \
    X(softmax_focal_loss_grad_and_hess##suffix, ( \
        const real *logits, const int64_t *labels, Py_ssize_t outer, Py_ssize_t classes, \
        Py_ssize_t inner, const cyloss_options *options, real *grad, real *hess, \
        Py_ssize_t *bad_index)) \
    X(distillation_loss##suffix, ( \
        const real *logits, const real *teacher_logits, Py_ssize_t outer, Py_ssize_t classes, \
        Py_ssize_t inner, const cyloss_options *options, double *loss, real *losses, real *grad, \
        Py_ssize_t *bad_index)) \
    X(softmax_entropy##suffix, ( \
        const real *logits, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, \
        const cyloss_options *options, double *loss, real *losses, real *grad, \
        Py_ssize_t *bad_index)) \
    X(label_scores##suffix, ( \
        const real *logits, const int64_t *labels, Py_ssize_t outer, Py_ssize_t classes, \
        Py_ssize_t inner, const cyloss_options *options, real *log_prob, real *entropy, \
        int64_t *rank, Py_ssize_t *bad_index)) \
    X(weighted_logsumexp##suffix, ( \
        const real *x, const real *weights, Py_ssize_t outer, Py_ssize_t classes, \
        Py_ssize_t inner, const cyloss_options *options, real *out, real *sign)) \
    X(sigmoid##suffix, ( \
        const real *x, Py_ssize_t size, const cyloss_options *options, real *out)) \
    X(log_sigmoid##suffix, ( \
        const real *x, Py_ssize_t size, const cyloss_options *options, real *out)) \
    X(logsumexp_grad##suffix, ( \
        const real *x, const real *weights, const real *grad_output, Py_ssize_t outer, \
        Py_ssize_t classes, Py_ssize_t inner, const cyloss_options *options, real *out)) \
    X(label_scores_grad##suffix, ( \
        const real *logits, const int64_t *labels, const real *d_log_prob, \
        const real *d_entropy, Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner, \
        const cyloss_options *options, real *grad, Py_ssize_t *bad_index))

/* Until cyloss_import() succeeds, each function only says that it has not. */
#define CYLOSS_DECLARE(name, parameters) \
    static int cyloss_unbound_##name parameters { return CYLOSS_STATUS_NOT_IMPORTED; } \
    static int(*cyloss_##name) parameters = cyloss_unbound_##name;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
CYLOSS_FUNCTIONS(CYLOSS_DECLARE, float, _f32)
CYLOSS_FUNCTIONS(CYLOSS_DECLARE, double, _f64)

static const char *cyloss_unbound_status_message(int status) {
    return "cyloss_import() has not been called in this source file";
}
static const char *(*cyloss_status_message)(int status) = cyloss_unbound_status_message;
#pragma GCC diagnostic pop

static inline int cyloss_bind_(PyObject *exports, const char *name, void *function_pointer) {
    PyObject *capsule = PyMapping_GetItemString(exports, name);
    void *address = capsule ? PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)) : NULL;
    Py_XDECREF(capsule);
    if (address) memcpy(function_pointer, &address, sizeof address);
    return address != NULL;
}

#define CYLOSS_BIND(name, parameters) &&cyloss_bind_(exports, #name, &cyloss_##name)

/* Returns 0, or -1 with a Python exception set. */
static inline int cyloss_import(void) {
    PyObject *module = PyImport_ImportModule("cyloss._cpu");
    PyObject *exports = module ? PyObject_GetAttrString(module, "__pyx_capi__") : NULL;
    int bound = exports CYLOSS_BIND(status_message, ())
        CYLOSS_FUNCTIONS(CYLOSS_BIND, float, _f32) CYLOSS_FUNCTIONS(CYLOSS_BIND, double, _f64);
    Py_XDECREF(exports);
    Py_XDECREF(module);
    return bound ? 0 : -1;
}

#undef CYLOSS_BIND
#undef CYLOSS_DECLARE
#undef CYLOSS_FUNCTIONS

#endif
