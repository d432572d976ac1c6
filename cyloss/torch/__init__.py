"""The losses and functions of cyloss for PyTorch's tensors, with autograd, and two loss modules.

They take the keywords of cyloss, and work under `torch.compile` and `torch.export`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cyloss._api.function import FUNCTIONS as _FUNCTIONS
from cyloss._host import openmp as _openmp

_openmp.load_pytorchs_runtime()  # before anything imports PyTorch

import torch as _torch  # noqa: E402

if _torch.__version__ < "2.8.0a0":  # this string compares as a version
    raise ImportError(f"cyloss.torch needs PyTorch 2.8 or later, but this is {_torch.__version__}")

from cyloss.torch._causal_lm import fuse_causal_lm_loss as fuse_causal_lm_loss  # noqa: E402
from cyloss.torch._functions import differentiable as _differentiable  # noqa: E402
from cyloss.torch._modules import BCEWithLogitsLoss as BCEWithLogitsLoss  # noqa: E402
from cyloss.torch._modules import CrossEntropyLoss as CrossEntropyLoss  # noqa: E402

if TYPE_CHECKING:
    from typing import Any, Callable

    label_scores: Callable[..., Any]
    linear_label_scores: Callable[..., Any]
    logsumexp: Callable[..., Any]

    def __getattr__(name: str) -> Callable[..., _torch.Tensor]: ...

else:
    globals().update({each.__name__: each for each in map(_differentiable, _FUNCTIONS)})
    __all__ = [k for k, each in globals().items() if getattr(each, "__module__", "") == __name__]

    def __getattr__(name: str) -> Any:
        hint = ""
        if name == "cross_entropy":
            hint = (
                ". softmax_cross_entropy takes logits, as PyTorch's cross_entropy does, and "
                "probability_cross_entropy takes probabilities"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
