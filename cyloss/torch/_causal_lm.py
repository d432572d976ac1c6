"""`fuse_causal_lm_loss`, which lets a language model of `transformers` train without its logits.

For the length of a training call, the model's head returns `DeferredLogits`, and the model's
`loss_function` is `_causal_lm_loss`. The model's own `forward` runs as it is, so nothing here
depends on the architecture.

A pickle of a fused model names `_defer` and `_fused_replica`, so those names must stay.
"""

from __future__ import annotations

import functools
import inspect
import sys
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_map

from cyloss.torch._deferred_logits import DeferredLogits, deferred_linear
from cyloss.torch._functions import differentiable
from cyloss.torch._modes import PLAIN_TYPES, obstacle

Model = TypeVar("Model", bound=nn.Module)

_linear_cross_entropy = differentiable("linear_cross_entropy")
_softmax_cross_entropy = differentiable("softmax_cross_entropy")


def _causal_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """Replaces `ForCausalLMLoss` of `transformers`, whose parameters these are."""
    if shift_labels is None:  # shifting the logits instead would make autograd copy their gradient
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    shift_labels = shift_labels.reshape(logits.shape[:-1]).to(logits.device)
    options = {"ignore_index": ignore_index, "normalizer": num_items_in_batch}
    is_pending = isinstance(logits, DeferredLogits) and logits.is_pending()
    steps = logits.recipe.options() if is_pending else None
    if steps is None:
        made = logits.make() if isinstance(logits, DeferredLogits) else logits
        return _softmax_cross_entropy(made, shift_labels, axis=-1, **options).float()
    hidden, weight, *bias = logits.layer
    with logits.recipe.autocast(hidden):
        loss = _linear_cross_entropy(hidden, weight, shift_labels, *bias, **options, **steps)
    return loss.float()


def _is_plain_linear(head: Any) -> bool:
    """Whether calling the head is `F.linear` and nothing else. Offloading replaces `forward`."""
    return (
        type(head) is nn.Linear
        and "forward" not in head.__dict__
        and not (head._forward_pre_hooks or head._forward_hooks)
        and not (head._backward_pre_hooks or head._backward_hooks)
        and not nn.modules.module._has_any_global_hook()
    )


def _defer(model: Any, input: Tensor) -> Any:
    """Runs the model's head, but defers the product unless a tensor is of a subclass.

    A quantised or a sharded weight is one, and has its own way to multiply.
    """
    head = model.get_output_embeddings()
    layer = [each for each in (input, head.weight, head.bias) if each is not None]
    is_plain = all(type(each) in PLAIN_TYPES for each in layer)
    return deferred_linear(*layer) if is_plain else nn.functional.linear(*layer)


def _as_returned(value: Any) -> Any:
    """Replaces deferred logits by the real ones, or by None if nothing needed them."""
    return value.made if isinstance(value, DeferredLogits) else value


def _has_stock_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss


def _fused_forward(model: Any, forward: Any, labels: Any, args: Any, kwargs: Any) -> Any:
    """Calls the model's own `forward`, with the head and the loss fused if it is training."""
    is_transformed = bool(obstacle(()))  # by torch.func, which needs PyTorch's own loss
    if labels is None or is_transformed or not (model.training and _has_stock_loss(model)):
        return forward(*args, **kwargs)
    head, stock_loss = model.get_output_embeddings(), model.loss_function
    defers = _is_plain_linear(head)
    model.loss_function = _causal_lm_loss
    if defers:  # through `__dict__`, since torch.compile cannot trace `del head.forward`
        head.__dict__["forward"] = model._deferring_forward
    try:
        output = forward(*args, **kwargs)
    finally:
        model.loss_function = stock_loss
        if defers:
            del head.__dict__["forward"]
    return tree_map(_as_returned, output, is_leaf=lambda each: each is not output)  # top level only


def _fused_replica(model: nn.Module) -> nn.Module:
    """Copies the model for `nn.DataParallel`. A plain copy's `forward` would run the original."""
    replica = type(model)._replicate_for_data_parallel(model)
    del replica.forward
    return _fused(replica)


def _fused(model: Any) -> Any:
    """Wraps the model's `forward`. PEFT calls that directly, so a hook would not run."""
    signature = inspect.signature(type(model).forward)
    names = [*signature.parameters][1:]
    labels_index = names.index("labels") if "labels" in names else sys.maxsize
    # `deepcopy` shares a closure, but binds the methods that a model holds to the copy. They are a
    # list, since another library's wrapper may hide that the model is fused already.
    model._wrapped_forwards = [*getattr(model, "_wrapped_forwards", ()), model.forward]
    depth = len(model._wrapped_forwards) - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[labels_index] if labels_index < len(args) else kwargs.get("labels")
        return _fused_forward(self, self._wrapped_forwards[depth], labels, args, kwargs)

    vars(forward).update(is_fused=True, __signature__=signature)  # which Trainer and generate read
    if hasattr(vars(model).get("forward"), "__func__"):  # Accelerate removes its autocast this way
        vars(forward).update(__wrapped__=model.forward.__func__)
    model.forward = MethodType(forward, model)
    model._replicate_for_data_parallel = functools.partial(_fused_replica, model)
    # If a call created these two attributes, torch.compile would compile again for the next call.
    model._deferring_forward = functools.partial(_defer, model)
    model.loss_function = model.loss_function
    return model


def _calls_loss_function(kind: type) -> bool:
    """Whether a class's `forward` names `loss_function`, or calls a parent's that does."""
    for forward in (vars(each)["forward"] for each in kind.__mro__ if "forward" in vars(each)):
        names = inspect.unwrap(forward).__code__.co_names
        if "loss_function" in names or "forward" not in names:
            return "loss_function" in names
    return False


def fuse_causal_lm_loss(model: Model) -> Model:
    """Make a causal language model of `transformers` compute its training loss with cyloss.

    In training mode, a call with `labels` then computes the head and the loss together, by
    `linear_cross_entropy`, and its `logits` are None. The loss and the gradients stay the model's
    own. If the head is not a plain `nn.Linear`, or the model does more to the logits than scale and
    cap them, they are made as usual and passed to `softmax_cross_entropy`.

    Parameters
    ----------
    model
        The model, which is changed in place. It may be inside a wrapper, such as PEFT's or DDP.

    Returns
    -------
    `model` itself.

    Examples
    --------
    >>> import torch
    >>> import transformers
    >>> import cyloss.torch
    >>> config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    >>> model = cyloss.torch.fuse_causal_lm_loss(transformers.GPT2LMHeadModel(config))
    >>> tokens = torch.tensor([[5, 6, 7]])
    >>> output = model(tokens, labels=tokens)
    >>> output.loss.backward()
    >>> output.logits is None
    True
    """
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model is a {type(model).__name__}; expected a model of transformers")
    name = type(inner).__name__
    if not _calls_loss_function(type(inner)):
        raise TypeError(f"{name} computes no loss through `loss_function`, so it cannot be fused")
    if not _has_stock_loss(inner):
        raise TypeError(
            f"the `loss_function` of this {name} is not that of a causal language model"
        )
    if not getattr(inner.forward, "is_fused", False):
        _fused(inner)
    return model


fuse_causal_lm_loss.__module__ = "cyloss.torch"
