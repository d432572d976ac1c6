"""Puts a rule under autograd.

A call that is traced goes through the operators of `_operators.py`. Any other skips them, since the
dispatcher would double the time of a small call. Both ways take the same arguments to the same
rule, and share `_eager.save` and `_backward`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cyloss._api.signature import Arguments
from cyloss.torch import _eager
from cyloss.torch._layer import KEPT, scaled
from cyloss.torch._modes import (
    backward_obstacle,
    is_exported,
    is_traced,
    unsupported,
)
from cyloss.torch._operators import REVISION, Operators
from cyloss.torch._rules import ModuleLoss, Rule, Tensors
from cyloss.torch._tensors import working_dtype

OPERATORS: dict[str, Operators] = {}  # by `operator_name`


def _from_early_gradients(kept: Tensors, upstream: Tensor, inputs: Tensors) -> Tensors:
    """Multiplies the forward pass's gradients by the upstream one, without a second copy of any."""
    *gradients, factor = kept
    factor = factor * upstream
    if is_traced([upstream]):  # the compiler reuses the memory by itself
        return [
            torch.where(factor == 0, 0, each.to(working_dtype(each)) * factor).to(x.dtype)
            for each, x in zip(gradients, inputs)
        ]
    # Through `.data`, or autograd would refuse to unpack the saved tensors for a second pass.
    return [scaled(each.data, factor, x.dtype) for each, x in zip(gradients, inputs)]


def _backward(ctx: Any, wanted: list[str], upstreams: Tensors) -> Sequence[Tensor | None]:
    """Returns the gradients of the `wanted` arguments, or None for each if no result was used."""
    (operators, options, names, likely_wanted), saved = ctx.call, ctx.saved_tensors
    rule, given = operators.rule, options.copy()
    given.update(zip(names, saved))
    if len(upstreams) > 1:
        upstreams = upstreams[: rule.differentiable_results]
        used = [each for each in upstreams if each is not None]
        if not used:
            return [None] * len(wanted)
        upstreams = [used[0].new_zeros(()) if each is None else each for each in upstreams]
    cause, is_recorded = backward_obstacle(upstreams), torch.is_grad_enabled()
    if (cause or is_recorded) and isinstance(rule, ModuleLoss):
        return rule.pytorchs_gradients(given, upstreams[0])
    if is_recorded and isinstance(getattr(rule, "inner", None), ModuleLoss):
        return [None]  # on shards, `_OnWholes` in _dtensors.py has given the gradient
    if cause:
        raise unsupported(rule.name, cause)
    if len(saved) > len(names) and likely_wanted == wanted and not is_recorded:
        likely_wanted.clear()  # this uses the early gradients up, so a second pass computes its own
        inputs = [given[name] for name in wanted]
        return _from_early_gradients(saved[len(names) :], upstreams[0], inputs)
    if is_recorded or is_traced([*upstreams, *saved]):
        return operators.backward(" ".join(wanted), upstreams, *operators.arguments(given))
    return rule.gradients(given, wanted, upstreams)


def _save_for_operator(operators: Operators, ctx: Any, inputs: Any, output: Tensors) -> None:
    given, (likely_wanted, kept) = operators.named(inputs[1:]), operators.split(inputs[0])
    given.update(zip(kept, output[len(output) - len(kept) :]))
    _eager.save(ctx, operators, given, likely_wanted, output, len(kept))


def _backward_of_operator(ctx: Any, upstreams: Tensors) -> Any:
    names = "to_prepare", *ctx.call[0].names, "revision"
    wanted = [name for name, is_needed in zip(names, ctx.needs_input_grad) if is_needed]
    return tuple(map(dict(zip(wanted, _backward(ctx, wanted, upstreams))).get, names))


class _Direct(torch.autograd.Function):
    """The way into a rule for a call that is not traced. Its inputs are the `wanted` tensors."""

    forward = staticmethod(_eager.forward)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        gradients = None if is_dynamo_compiling() else _eager.usual_gradients(ctx, upstreams)
        return None, *(gradients or _backward(ctx, ctx.wanted, upstreams))


# This skips the Python of `Function.apply`, which only serves torch.func. That never gets here.
apply_directly = super(torch.autograd.Function, _Direct).apply


def operators_of(rule: Rule) -> Operators:
    """Registers a rule's operators, with their derivative."""
    operators = OPERATORS[rule.operator_name] = Operators(rule)
    operators.forward.register_autograd(
        _backward_of_operator, setup_context=functools.partial(_save_for_operator, operators)
    )
    return operators


def tensors_in(given: Arguments) -> dict[str, Tensor]:
    return {name: each for name, each in given.items() if isinstance(each, Tensor)}


def call_operator(operators: Operators, given: Arguments) -> Any:
    """Runs a rule through its operators, which any tracer can record."""
    rule, tensors = operators.rule, tensors_in(given)
    wanted = [name for name in operators.names if name in tensors and tensors[name].requires_grad]
    # An exported graph is not traced again when other gradients are needed, or none.
    works_ahead = bool(wanted) and torch.is_grad_enabled() and not is_exported()
    kept = rule.kept(given) if works_ahead else []
    likely_wanted = wanted if works_ahead and rule.has_early_gradients and KEPT not in kept else []
    results = operators.forward(
        " ".join(likely_wanted + kept), *operators.arguments(given), REVISION
    )
    return rule.returned(results[: len(results) - len(kept)])
