"""`DeferredLogits`, which stands for a model's logits until something needs their values."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from cyloss.torch._modes import autocast_dtype

# The methods that are recorded as steps. PyTorch checks how many arguments each one gets.
_RECORDED = "mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh", "float"
_STEP_NAMES = {getattr(Tensor, name): name for name in _RECORDED} | {torch.tanh: "tanh"}
# The questions that need no values, and so make no logits.
_METADATA = {Tensor.size, Tensor.dim}
_METADATA.update(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device"))


class Recipe(NamedTuple):
    """How to compute logits from a layer's `hidden`, `weight` and any `bias`."""

    autocast_dtype: torch.dtype | None  # as it was when the model called its head
    steps: tuple[tuple[str, tuple[float, ...]], ...] = ()  # methods of the logits, with arguments

    def autocast(self, hidden: Tensor) -> torch.autocast:
        dtype = self.autocast_dtype
        return torch.autocast(hidden.device.type, dtype, enabled=dtype is not None)

    def logits(self, *layer: Tensor) -> Tensor:
        with self.autocast(layer[0]):
            logits = torch.nn.functional.linear(*layer)
        for name, numbers in self.steps:
            logits = getattr(logits, name)(*numbers)
        return logits

    def options(self) -> dict[str, float] | None:
        """The `temperature` and `softcap` that do what the steps do, or None if none would."""
        factors = [1.0]  # what multiplies the logits before the first tanh, and after each
        for name, numbers in self.steps:
            if name == "tanh":
                factors.append(1.0)
            for number in numbers:
                factors[-1] *= 1 / number if "div" in name else number
        if len(factors) == 1:
            return {"temperature": 1 / factors[0]}
        if len(factors) == 2:
            return {"temperature": 1 / (factors[0] * factors[1]), "softcap": factors[1]}
        return None


class _Placeholder(torch.autograd.Function):
    """Gives NaNs that take no memory, with the shape, the dtype and the gradient of the logits.

    The gradient is needed only if the model passes its logits to an `autograd.Function`, which
    links to them without calling `__torch_function__`.
    """

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *layer: Tensor) -> Tensor:
        ctx.recipe = recipe
        ctx.save_for_backward(*layer)
        hidden, weight, *_ = layer
        dtype = recipe.logits(*(each[:0] for each in layer)).dtype
        return hidden.new_full((), torch.nan, dtype=dtype).expand(*hidden.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return None, *torch.func.vjp(ctx.recipe.logits, *ctx.saved_tensors)[1](upstream)


class DeferredLogits(Tensor):
    """The result of `recipe.logits(*layer)`, which has not been computed.

    A multiplication or a division by a number, `tanh` and `float` only add a step to the recipe.
    Any other use makes the real logits, which this tensor stands for from then on.
    """

    layer: tuple[Tensor, ...]
    recipe: Recipe
    was_grad_enabled: bool
    made: Tensor | None

    def is_pending(self) -> bool:
        """Whether the logits are still unmade, and the grad mode is the one they were asked in."""
        return self.made is None and self.was_grad_enabled == torch.is_grad_enabled()

    def make(self) -> Tensor:
        """Returns the real logits, which it computes once."""
        if self.made is None:
            with torch.set_grad_enabled(self.was_grad_enabled):
                self.made = self.recipe.logits(*self.layer)
        return self.made

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        x, name = args[0] if args else None, _STEP_NAMES.get(function)
        if isinstance(x, cls) and x.made is None and not kwargs:
            if function in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args)
            if function is Tensor.contiguous or name == "float" and x.dtype is torch.float32:
                return x
            # Within these bounds, the options of a few steps stay in their ranges.
            has_numbers = all(type(n) in (int, float) and 1e-6 < n < 1e6 for n in args[1:])
            if name and has_numbers and x.is_pending():
                steps = *x.recipe.steps, (name, args[1:])
                return _deferred(Recipe(x.recipe.autocast_dtype, steps), x.layer)
        args, kwargs = tree_map_only(cls, cls.make, (args, kwargs or {}))
        return function(*args, **kwargs)


def _deferred(recipe: Recipe, layer: tuple[Tensor, ...]) -> DeferredLogits:
    logits = _Placeholder.apply(recipe, *layer).as_subclass(DeferredLogits)
    logits.layer, logits.recipe, logits.made = layer, recipe, None
    logits.was_grad_enabled = torch.is_grad_enabled()
    return logits


def deferred_linear(*layer: Tensor) -> DeferredLogits:
    """Stands in for `F.linear(*layer)`, and computes nothing yet."""
    return _deferred(Recipe(autocast_dtype(layer[0])), layer)
