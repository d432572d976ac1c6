"""Puts a rule under autograd: through its operators where a call is traced, and otherwise directly.

The operators' way through the dispatcher doubles the time of a small call, and it drops a
forward-mode tangent without a word.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from cyloss.torch._operators import Operators
from cyloss.torch._rules import Given, Loss, Rule, Tensors, rule_for
from cyloss.torch._tensors import as_tensor

_PLAIN_TYPES = Tensor, torch.nn.Parameter
_PLAIN_OPTIONS = int, float, str, type(None)
_SHORT_ELEMENTS = 2**14  # up to here, Python takes longer than the kernel


def _is_traced(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(x) not in _PLAIN_TYPES
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _save(ctx: Any, rule: Rule, options: Given, tensors: Given, results: Tensors) -> None:
    if not rule.keeps_prediction:
        tensors[rule.prediction] = results[0]
    ctx.options, ctx.names = options, list(tensors)
    ctx.save_for_backward(*tensors.values(), *results[rule.kept])
    if len(results) > 1:
        ctx.set_materialize_grads(False)


def _gradients(ctx: Any, operators: Operators, wanted: Sequence[str], upstream: Tensor) -> Given:
    rule, saved = operators.rule, ctx.saved_tensors
    for name in wanted:
        if name not in rule.differentiable:
            raise NotImplementedError(
                f"{name} requires a gradient, but cyloss.torch.{rule.name} has none for it; "
                + rule.remedy
            )
    given, kept = dict(zip(ctx.names, saved), **ctx.options), saved[len(ctx.names) :]
    if upstream is None:
        return {}
    if torch.is_grad_enabled() or _is_traced(upstream):
        values = operators.arguments(given)
        gradients = operators.backward(" ".join(wanted), list(kept), upstream, *values)
    else:
        gradients = rule.backward(given, wanted, kept, upstream)
    return dict(zip(wanted, gradients))


def _split(given: Given) -> tuple[Given, Given, list[str]]:
    """The tensors, the other arguments, and the names of the tensors that need a gradient."""
    tensors, options, wanted = {}, {}, []
    for name, value in given.items():
        if isinstance(value, Tensor):
            tensors[name] = value
            if value.requires_grad:
                wanted.append(name)
        else:
            options[name] = value
    return tensors, options, wanted


def _save_for_operator(operators: Operators, ctx: Any, inputs: Any, output: Tensors) -> None:
    tensors, options, _ = _split(operators.named(inputs[1:]))
    ctx.wanted = inputs[0].split()
    _save(ctx, operators.rule, options, tensors, output)


def _backward_of_operator(operators: Operators, ctx: Any, upstream: Tensors) -> Any:
    return None, *map(_gradients(ctx, operators, ctx.wanted, upstream[0]).get, operators.types)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Operators, Given, Any, Any], *values: Tensor) -> Any:
        ctx.operators, options, names, ctx.wanted = call
        rule, tensors = ctx.operators.rule, dict(zip(names, values))
        results = rule.forward({**tensors, **options}, ctx.wanted)
        if ctx.wanted:
            _save(ctx, rule, options, tensors, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> Any:
        return None, *map(_gradients(ctx, ctx.operators, ctx.wanted, upstream).get, ctx.names)


class _Short(torch.autograd.Function):
    """One call gives the value and the gradient, which `backward` has only to scale."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operators, Given], *tensors: Tensor) -> Any:
        value, gradient = call[0].rule.function.value_and_grad(
            *map(Tensor.numpy, tensors), **call[1]
        )
        ctx.short = call, gradient
        ctx.save_for_backward(*tensors)
        return torch.from_numpy(np.array(value, gradient.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> Any:
        (operators, options), gradient = ctx.short
        if torch.is_grad_enabled() or _is_traced(upstream):
            ctx.options, ctx.names = options, operators.rule.parameters.required
            (result,) = _gradients(ctx, operators, ctx.names[:1], upstream).values()
        else:
            result = torch.from_numpy(gradient * upstream.item())
        return None, result, None


def _is_short(rule: Rule, args: tuple[Any, ...], kwargs: Given) -> bool:
    """Whether it is a small reduced loss in training, of tensors that NumPy can read."""
    if len(args) != 2 or type(rule) is not Loss or _is_traced(args[0]):
        return False
    x, targets = args
    for name, value in kwargs.items():
        is_plain = name in rule.parameters.defaults and type(value) in _PLAIN_OPTIONS
        if not is_plain or value == "none":
            return False
    return (
        x.requires_grad
        and x.is_cpu
        and x.itemsize > 2
        and x.ndim > 0
        and x.numel() <= _SHORT_ELEMENTS
        and type(targets) is Tensor
        and targets.is_cpu
        and not targets.requires_grad
        and targets.dtype is not torch.bfloat16
        and torch.is_grad_enabled()
    )


def differentiable(name: str) -> Callable[..., Tensor]:
    operators = Operators(rule := rule_for(name))
    operators.forward.register_autograd(
        functools.partial(_backward_of_operator, operators),
        setup_context=functools.partial(_save_for_operator, operators),
    )

    def function(*args: Any, **kwargs: Any) -> Any:
        if _is_short(rule, args, kwargs):
            return _Short.apply((operators, kwargs), *args)
        given = rule.parameters.bind(args, kwargs)
        x = given[rule.prediction]
        if not isinstance(x, Tensor):
            raise TypeError(f"{rule.prediction} is a {type(x).__name__}; expected a tensor")
        for key in rule.parameters.arrays:
            if isinstance(given.get(key), (list, np.ndarray)):  # which could change unnoticed
                given[key] = as_tensor(given[key])
        tensors, options, wanted = _split(given)
        wanted = wanted if torch.is_grad_enabled() else []
        if not _is_traced(x):
            call = operators, options, list(tensors), wanted
            return rule.returned(_Direct.apply(call, *tensors.values()))
        if forward_ad._current_level >= 0:
            raise NotImplementedError(f"cyloss.torch.{name} has no forward-mode derivative")
        return rule.returned(operators.forward(" ".join(wanted), *operators.arguments(given)))

    return rule.parameters.present(function, "cyloss.torch", "of tensors and under autograd.")
