"""The losses and functions of cyloss for PyTorch's tensors, with autograd, and two loss modules.

They take the keywords of cyloss, and work under `torch.compile` and `torch.export`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cyloss import _interface

_interface.load_pytorchs_runtime()  # before anything imports PyTorch

import torch as _torch  # noqa: E402

if _torch.__version__ < "2.8.0a0":  # this string compares as a version
    raise ImportError(f"cyloss.torch needs PyTorch 2.8 or later, but this is {_torch.__version__}")

from cyloss.torch._causal_lm import fuse_causal_lm_loss as fuse_causal_lm_loss  # noqa: E402
from cyloss.torch._functions import differentiable as _differentiable  # noqa: E402
from cyloss.torch._modules import BCEWithLogitsLoss as BCEWithLogitsLoss  # noqa: E402
from cyloss.torch._modules import CrossEntropyLoss as CrossEntropyLoss  # noqa: E402

if TYPE_CHECKING:
    from typing import Any, Callable

binary_cross_entropy = _differentiable("binary_cross_entropy")
binary_cross_entropy_with_logits = _differentiable("binary_cross_entropy_with_logits")
distillation_loss = _differentiable("distillation_loss")
label_scores: Callable[..., Any] = _differentiable("label_scores")
linear_cross_entropy = _differentiable("linear_cross_entropy")
linear_label_scores: Callable[..., Any] = _differentiable("linear_label_scores")
log_sigmoid = _differentiable("log_sigmoid")
log_softmax = _differentiable("log_softmax")
log_softmax_grad = _differentiable("log_softmax_grad")
logsumexp: Callable[..., Any] = _differentiable("logsumexp")
nll_loss = _differentiable("nll_loss")
probability_cross_entropy = _differentiable("cross_entropy", "probability_cross_entropy")
sigmoid = _differentiable("sigmoid")
sigmoid_focal_loss = _differentiable("sigmoid_focal_loss")
softmax = _differentiable("softmax")
softmax_cross_entropy = _differentiable("softmax_cross_entropy")
softmax_entropy = _differentiable("softmax_entropy")
softmax_focal_loss = _differentiable("softmax_focal_loss")
softmax_grad = _differentiable("softmax_grad")
softmax_kl_divergence = _differentiable("softmax_kl_divergence")

__all__ = [name for name, each in globals().items() if getattr(each, "__module__", "") == __name__]

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        hint = ""
        if name == "cross_entropy":
            hint = (
                ". softmax_cross_entropy takes logits, as PyTorch's cross_entropy does, and "
                "probability_cross_entropy takes probabilities"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
