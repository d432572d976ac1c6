"""Replacements for PyTorch's loss modules, with its constructors, buffers and shapes."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from cyloss.torch._autograd import differentiable

_cross_entropy = differentiable("softmax_cross_entropy")
_binary_cross_entropy = differentiable("binary_cross_entropy_with_logits")


def _is_learned(*tensors: Tensor | None) -> bool:
    """Whether a target or a weight needs a gradient, which only PyTorch's own loss can give."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _reduction(name: str, input: Tensor) -> str:
    """The reduction to apply. An empty mean is a sum, so that PyTorch's own loss gives 0 too."""
    if name in ("mean", "elementwise_mean"):
        return "mean" if input.numel() else "sum"
    return name


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, computed by `softmax_cross_entropy`.

    The loss of 16-bit logits is float32, and the mean over a batch in which no sample counts is 0.

    Examples
    --------
    >>> import torch
    >>> import cyloss.torch
    >>> criterion = cyloss.torch.CrossEntropyLoss(label_smoothing=0.1)
    >>> round(criterion(torch.zeros(4, 2), torch.tensor([0, 1, 1, -100])).item(), 4)
    0.6931
    """

    __module__ = "cyloss.torch"  # the name that pickles keep

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        axis, is_dense = min(input.ndim - 1, 1), target.shape == input.shape
        reduction = _reduction(self.reduction, input)
        # cyloss refuses probabilities of a single class, since they are usually a mistake.
        if is_dense and input.shape[axis] == 1 or _is_learned(target, self.weight):
            weight = None if self.weight is None else _widened(self.weight)
            return nn.functional.cross_entropy(
                _widened(input), target, weight, ignore_index=self.ignore_index,
                reduction=reduction, label_smoothing=self.label_smoothing,
            )  # fmt: skip
        loss = _cross_entropy(
            input,
            target,
            axis=axis,
            class_weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=reduction,
        )
        others = (target, self.weight) if is_dense else ()
        is_double = any(each is not None and each.dtype is torch.float64 for each in others)
        return loss.double() if is_double else loss


class BCEWithLogitsLoss(nn.BCEWithLogitsLoss):
    """`torch.nn.BCEWithLogitsLoss`, computed by `binary_cross_entropy_with_logits`.

    The loss of 16-bit logits is float32, and the mean over an empty batch is 0.

    Examples
    --------
    >>> import torch
    >>> import cyloss.torch
    >>> criterion = cyloss.torch.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))
    >>> round(criterion(torch.zeros(2), torch.tensor([0.0, 1.0])).item(), 4)
    1.3863
    """

    __module__ = "cyloss.torch"

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        reduction = _reduction(self.reduction, input)
        if _is_learned(target, self.weight, self.pos_weight):
            return nn.functional.binary_cross_entropy_with_logits(
                _widened(input), _widened(target), self.weight,
                pos_weight=self.pos_weight, reduction=reduction,
            )  # fmt: skip
        loss = _binary_cross_entropy(
            _widened(input) if reduction == "none" else input,
            target,
            weight=self.weight,
            pos_weight=self.pos_weight,
            reduction=reduction,
        )
        # PyTorch's loss has the dtype of the target.
        is_float = target.is_floating_point()
        return loss.to(torch.promote_types(target.dtype, torch.float32)) if is_float else loss
