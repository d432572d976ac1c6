"""Classification losses and their gradients for NumPy arrays."""

# isort: off
from cyloss._host import openmp as _openmp  # noqa: F401  # it must load the CPU backend first

# isort: on
import sys as _sys

from cyloss import boosting, cuda
from cyloss._api import plain_functions as _plain_functions
from cyloss._api.config import __version__, get_include, show_config
from cyloss._api.losses import (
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
from cyloss._api.plain_functions import (
    label_scores,
    log_sigmoid,
    log_softmax,
    log_softmax_grad,
    logsumexp,
    sigmoid,
    softmax,
    softmax_grad,
)
from cyloss._cpu import get_num_threads, set_num_threads
from cyloss._linear.functions import linear_cross_entropy, linear_label_scores

# Stored pickles name these modules, so the names must go on leading to what they held.
_sys.modules["cyloss._margin_loss"] = boosting._margin_loss
for _name in "cyloss._scores", "cyloss._sigmoid", "cyloss._softmax":
    _sys.modules[_name] = _plain_functions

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
    "linear_label_scores",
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
