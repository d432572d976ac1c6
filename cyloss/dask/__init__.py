"""The losses and functions of cyloss for Dask's arrays. Their results are lazy."""

from cyloss.dask._functions import lazy as _lazy

binary_cross_entropy = _lazy("binary_cross_entropy")
binary_cross_entropy_with_logits = _lazy("binary_cross_entropy_with_logits")
cross_entropy = _lazy("cross_entropy")
distillation_loss = _lazy("distillation_loss")
label_scores = _lazy("label_scores")
linear_cross_entropy = _lazy("linear_cross_entropy")
linear_label_scores = _lazy("linear_label_scores")
log_sigmoid = _lazy("log_sigmoid")
log_softmax = _lazy("log_softmax")
log_softmax_grad = _lazy("log_softmax_grad")
logsumexp = _lazy("logsumexp")
nll_loss = _lazy("nll_loss")
sigmoid = _lazy("sigmoid")
sigmoid_focal_loss = _lazy("sigmoid_focal_loss")
softmax = _lazy("softmax")
softmax_cross_entropy = _lazy("softmax_cross_entropy")
softmax_entropy = _lazy("softmax_entropy")
softmax_focal_loss = _lazy("softmax_focal_loss")
softmax_grad = _lazy("softmax_grad")
softmax_kl_divergence = _lazy("softmax_kl_divergence")

__all__ = [name for name in dir() if not name.startswith("_")]
