"""Replacements for PyTorch's loss modules, with its constructors, buffers and shapes.

Wherever the kernels cannot serve, a module calls PyTorch's own loss.
"""

# No `from __future__ import annotations`: torch.fx cannot pickle a graph whose types are strings.
import functools
from typing import Any, Optional

import torch
from torch import Tensor, nn

from cyloss._api.signature import Arguments
from cyloss.cuda import is_available as gpu_is_available
from cyloss.torch._autograd import operators_of
from cyloss.torch._functions import call
from cyloss.torch._modes import is_exported, is_sharded, is_usual, obstacle
from cyloss.torch._rules import ModuleLoss

_gpu_is_available = functools.cache(gpu_is_available)


@torch.compiler.assume_constant_result
def _has_gpu_kernels() -> bool:
    return torch.version.hip is None and _gpu_is_available()  # AMD's GPUs are "cuda" too


def _is_ordinary(x: Tensor) -> bool:
    """Whether a tensor is a `DTensor`, or holds its own numbers, unlike other wrappers."""
    return is_sharded(x) or type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _kernels_serve(input: Tensor, *others: Optional[Tensor]) -> bool:
    """Whether cyloss can compute this loss, and every gradient that autograd will ask for."""
    tensors = [input]
    for each in others:
        if each is not None:
            if each.is_complex() or each.requires_grad and torch.is_grad_enabled():
                return False
            tensors.append(each)
    if not is_usual(tensors) and (
        is_exported() or obstacle(tensors) or not all(map(_is_ordinary, tensors))
    ):
        return False
    return not input.is_complex() and (input.is_cpu or input.is_cuda and _has_gpu_kernels())


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _reduction(name: str, input: Tensor) -> str:
    """The reduction to apply. An empty mean is a sum, so that PyTorch's own loss gives 0 too."""
    if name in ("mean", "elementwise_mean"):
        return "mean" if input.numel() else "sum"
    return name


def _pytorchs_cross_entropy(
    logits: Tensor, targets: Tensor, class_weight: Any, reduction: str, **options: Any
) -> Tensor:
    """Calls PyTorch's loss with the arguments of `softmax_cross_entropy`, in at least float32."""
    ignore_index, smoothing = int(options["ignore_index"]), float(options["label_smoothing"])
    logits, has_labels = _widened(logits), not targets.is_floating_point()
    if has_labels:
        targets = targets.long()
    if class_weight is not None:
        class_weight = class_weight.to(logits.dtype) if has_labels else _widened(class_weight)
    loss = nn.functional.cross_entropy(
        logits, targets, class_weight,
        ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing,
    )  # fmt: skip
    if has_labels and reduction == "mean":  # of a wholly ignored batch, PyTorch's is NaN
        return loss.masked_fill((targets == ignore_index).all(), 0)
    return loss


def _pytorchs_binary_cross_entropy(
    logits: Tensor, targets: Tensor, weight: Any, pos_weight: Any, reduction: str, **unused: Any
) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(
        _widened(logits), _widened(targets), weight, pos_weight=pos_weight, reduction=reduction
    )


_cross_entropy = operators_of(
    ModuleLoss("softmax_cross_entropy", "CrossEntropyLoss", _pytorchs_cross_entropy)
)
_binary_cross_entropy = operators_of(
    ModuleLoss(
        "binary_cross_entropy_with_logits", "BCEWithLogitsLoss", _pytorchs_binary_cross_entropy
    )
)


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
        if not (isinstance(input, Tensor) and isinstance(target, Tensor)):  # as under torch.fx
            return super().forward(input, target)
        axis, is_dense = min(input.ndim - 1, 1), target.shape == input.shape
        given: Arguments = {
            "logits": input,
            "targets": target.squeeze() if input.ndim == 1 and not is_dense else target,
            "axis": axis,
            "class_weight": self.weight,
            "ignore_index": self.ignore_index,
            "label_smoothing": self.label_smoothing,
            "reduction": _reduction(self.reduction, input),
        }
        # PyTorch refuses integers as probabilities, and takes a single class; cyloss does neither.
        rules_differ = is_dense and not (target.is_floating_point() and input.shape[axis] > 1)
        if rules_differ or not _kernels_serve(input, target, self.weight):
            return _pytorchs_cross_entropy(**given)
        loss = call(_cross_entropy, given)
        is_double = is_dense and any(
            each is not None and each.dtype is torch.float64 for each in (target, self.weight)
        )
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
        if not (isinstance(input, Tensor) and isinstance(target, Tensor)):
            return super().forward(input, target)
        reduction = _reduction(self.reduction, input)
        given: Arguments = {
            "logits": _widened(input) if reduction == "none" else input,
            "targets": target,
            "weight": self.weight,
            "pos_weight": self.pos_weight,
            "reduction": reduction,
        }
        if not _kernels_serve(input, target, self.weight, self.pos_weight):
            return _pytorchs_binary_cross_entropy(**given)
        loss = call(_binary_cross_entropy, given)
        # PyTorch's loss has the dtype of the target.
        is_float = target.is_floating_point()
        return loss.to(torch.promote_types(target.dtype, torch.float32)) if is_float else loss
