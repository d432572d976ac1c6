"""Classification losses and their gradients for NumPy arrays."""

from cyloss import _openmp, boosting, cuda  # noqa: F401  # _openmp must come first
from cyloss._config import __version__, get_include, show_config
from cyloss._cpu import get_num_threads, set_num_threads
from cyloss._linear import linear_cross_entropy
from cyloss._losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    distillation_loss,
    nll_loss,
    sigmoid_focal_loss,
    softmax_cross_entropy,
    softmax_entropy,
    softmax_focal_loss,
    softmax_kl_divergence,
)
from cyloss._scores import label_scores
from cyloss._sigmoid import log_sigmoid, sigmoid
from cyloss._softmax import log_softmax, log_softmax_grad, logsumexp, softmax, softmax_grad

__all__ = [
    "__version__",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "boosting",
    "cross_entropy",
    "cuda",
    "distillation_loss",
    "get_include",
    "get_num_threads",
    "label_scores",
    "linear_cross_entropy",
    "log_sigmoid",
    "log_softmax",
    "log_softmax_grad",
    "logsumexp",
    "nll_loss",
    "set_num_threads",
    "show_config",
    "sigmoid",
    "sigmoid_focal_loss",
    "softmax",
    "softmax_cross_entropy",
    "softmax_entropy",
    "softmax_focal_loss",
    "softmax_grad",
    "softmax_kl_divergence",
]
