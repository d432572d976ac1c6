"""The C-level API as compiled consumers know it. Append to these tables; never change a row."""

CONSTANTS = {
    "STATUS_OK": 0,
    "STATUS_NULL_ARGUMENT": 1,
    "STATUS_BAD_SIZE": 2,
    "STATUS_BAD_OPTION": 3,
    "STATUS_OVERLAP": 4,
    "STATUS_NO_MEMORY": 5,
    "STATUS_BAD_PREDICTION": 6,
    "STATUS_BAD_TARGET": 7,
    "STATUS_BAD_LABEL": 8,
    "STATUS_BAD_WEIGHT": 9,
    "STATUS_BAD_CLASS_WEIGHT": 10,
    "STATUS_NOT_IMPORTED": 11,
    "REDUCTION_MEAN": 0,
    "REDUCTION_SUM": 1,
    "REDUCTION_NONE": 2,
}

# Offset, type, name, and the default as the .pxd spells it.
OPTIONS = [
    (0, "size_t", "size", "sizeof(Options)"),
    (8, "int", "threads", "0"),
    (12, "int", "reduction", "REDUCTION_MEAN"),
    (16, "double", "normalizer", "0"),
    (24, "double", "grad_output", "1"),
    (32, "const void*", "grad_outputs", "NULL"),
    (40, "const void*", "sample_weight", "NULL"),
    (48, "const void*", "weight", "NULL"),
    (56, "const void*", "pos_weight", "NULL"),
    (64, "const void*", "class_weight", "NULL"),
    (72, "int64_t", "ignore_index", "-100"),
    (80, "int64_t", "has_ignore_index", "1"),
    (88, "int64_t", "background", "-1"),
    (96, "double", "log_floor", "NAN"),
    (104, "double", "shift_floor", "-INFINITY"),
    (112, "double", "alpha", "0.25"),
    (120, "double", "gamma", "2"),
    (128, "double", "label_smoothing", "0"),
    (136, "double", "temperature", "1"),
    (144, "double", "softcap", "0"),
    (152, "double", "z_loss", "0"),
    (160, "double", "beta", "0"),
    (168, "double", "reserved", "1"),
]

DENSE = "const real* targets"
LABELS_OR_DENSE = "const int64_t* labels, const real* targets"
LABELS = "const int64_t* labels"
UPSTREAM = "const real* grad_output"
FLAT = "Py_ssize_t size"
ROWS = "Py_ssize_t rows, Py_ssize_t classes"
ALONG_AXIS = "Py_ssize_t outer, Py_ssize_t classes, Py_ssize_t inner"
LOSS = "const Options* options, double* loss, real* losses, real* grad, Py_ssize_t* bad_index"
HESSIAN = "const Options* options, real* grad, real* hess, Py_ssize_t* bad_index"
SCORES = (
    "const Options* options, real* log_prob, real* entropy, int64_t* rank, Py_ssize_t* bad_index"
)
PLAIN = "const Options* options, real* out"

# Each returns an int, and is <name>_f32 with float for `real` and <name>_f64 with double.
OPERATIONS = {
    "binary_cross_entropy": f"const real* probabilities, {DENSE}, {FLAT}, {LOSS}",
    "binary_cross_entropy_with_logits": f"const real* logits, {DENSE}, {FLAT}, {LOSS}",
    "sigmoid_focal_loss": f"const real* logits, {LABELS_OR_DENSE}, {ROWS}, {LOSS}",
    "cross_entropy": f"const real* probabilities, {LABELS_OR_DENSE}, {ALONG_AXIS}, {LOSS}",
    "nll_loss": f"const real* log_probabilities, {LABELS_OR_DENSE}, {ALONG_AXIS}, {LOSS}",
    "softmax_cross_entropy": f"const real* logits, {LABELS_OR_DENSE}, {ALONG_AXIS}, {LOSS}",
    "log_softmax": f"const real* x, {ALONG_AXIS}, {PLAIN}",
    "log_softmax_grad": f"const real* y, {UPSTREAM}, {ALONG_AXIS}, {PLAIN}",
    "softmax": f"const real* x, {ALONG_AXIS}, {PLAIN}",
    "softmax_grad": f"const real* y, {UPSTREAM}, {ALONG_AXIS}, {PLAIN}",
    "logsumexp": f"const real* x, {ALONG_AXIS}, {PLAIN}",
    "softmax_focal_loss": f"const real* logits, {LABELS}, {ALONG_AXIS}, {LOSS}",
    "softmax_kl_divergence": f"const real* logits, {DENSE}, {ALONG_AXIS}, {LOSS}",
    "distillation_loss": f"const real* logits, const real* teacher_logits, {ALONG_AXIS}, {LOSS}",
    "softmax_entropy": f"const real* logits, {ALONG_AXIS}, {LOSS}",
    "label_scores": f"const real* logits, {LABELS}, {ALONG_AXIS}, {SCORES}",
    "weighted_logsumexp": f"const real* x, const real* weights, {ALONG_AXIS}, {PLAIN}, real* sign",
    "sigmoid": f"const real* x, {FLAT}, {PLAIN}",
    "log_sigmoid": f"const real* x, {FLAT}, {PLAIN}",
    "logsumexp_grad": f"const real* x, const real* weights, {UPSTREAM}, {ALONG_AXIS}, {PLAIN}",
    "label_scores_grad": (
        f"const real* logits, {LABELS}, const real* d_log_prob, const real* d_entropy, "
        f"{ALONG_AXIS}, const Options* options, real* grad, Py_ssize_t* bad_index"
    ),
}
for name in [
    "binary_cross_entropy_with_logits",
    "sigmoid_focal_loss",
    "softmax_cross_entropy",
    "softmax_focal_loss",
]:
    OPERATIONS[f"{name}_grad_and_hess"] = OPERATIONS[name].replace(LOSS, HESSIAN)

# Name: result, parameters.
FUNCTIONS = {
    "status_message": ("const char*", "int status"),
    **{
        name + suffix: ("int", parameters.replace("real*", f"{real}*"))
        for name, parameters in OPERATIONS.items()
        for suffix, real in [("_f32", "float"), ("_f64", "double")]
    },
}
