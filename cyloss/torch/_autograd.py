"""Makes the public functions of `cyloss.torch`, each of which puts a rule under autograd.

A call that is traced goes through the operators of `_operators.py`. Any other skips them, since the
dispatcher would double the time of a small call. Both ways take the same arguments to the same
rule, and share `_save` and `_backward`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cyloss._interface import EXAMPLE_INPUTS, Arguments, docstring_of
from cyloss.torch._layer import scaled
from cyloss.torch._operators import REVISION, STRUCTURAL, Operators
from cyloss.torch._rules import Rule, Tensors, rule_for
from cyloss.torch._tensors import NUMBER_TYPES, tensor_of_array, working_dtype

_PLAIN_TYPES = {Tensor, torch.nn.Parameter}


def _is_traced(tensors: Iterable[Tensor]) -> bool:
    """Whether something may be recording the call, or the tensors hold no plain data."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
    ):
        return True
    return any(type(each) not in _PLAIN_TYPES or each.is_meta for each in tensors)


def _refuse_transforms(name: str, tensors: Iterable[Tensor]) -> None:
    """Raises under `torch.func` and forward-mode AD, where a tangent would be silently dropped."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            f"cyloss.torch.{name} does not work under the transforms of torch.func; "
            "use PyTorch's own function there"
        )
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for each in tensors
    ):
        raise NotImplementedError(f"cyloss.torch.{name} has no forward-mode derivative (jvp)")


def _save(
    ctx: Any, operators: Operators, given: Arguments, expected: str, results: Tensors
) -> None:
    """Keeps what the backward pass needs in autograd's context."""
    rule, tensors, ctx.options = operators.rule, {}, {}
    for name, value in given.items():
        if not isinstance(value, Tensor):
            ctx.options[name] = value
        elif name == rule.prediction and not rule.keeps_prediction:
            tensors[name] = results[0]
        else:  # autograd cannot keep a tensor that was made under inference_mode
            tensors[name] = value.clone() if value.is_inference() else value
    ctx.operators, ctx.saved_names, ctx.expected = operators, list(tensors), expected
    ctx.save_for_backward(*tensors.values(), *(results[1:] if rule.has_early_gradients else ()))
    if len(results) > 1:
        ctx.mark_non_differentiable(*results[rule.differentiable_results :])
        ctx.set_materialize_grads(False)


def _from_early_gradients(kept: Tensors, upstream: Tensor, inputs: Tensors) -> Tensors:
    """Multiplies the forward pass's gradients by the upstream one, without a second copy of any."""
    *gradients, factor = kept
    factor = factor * upstream
    if _is_traced([upstream]):  # the compiler reuses the memory by itself
        return [
            torch.where(factor == 0, 0, each.to(working_dtype(each)) * factor).to(x.dtype)
            for each, x in zip(gradients, inputs)
        ]
    # Through `.data`, or autograd would refuse to unpack the saved tensors for a second pass.
    return [scaled(each.data, factor, x.dtype) for each, x in zip(gradients, inputs)]


def _backward(ctx: Any, names: Sequence[str], upstreams: Tensors) -> tuple[Tensor | None, ...]:
    """Returns a gradient or None for each input. `names` are those of all but the first input."""
    operators, saved = ctx.operators, ctx.saved_tensors
    wanted = [name for name, is_needed in zip(names, ctx.needs_input_grad[1:]) if is_needed]
    given, kept = dict(zip(ctx.saved_names, saved), **ctx.options), saved[len(ctx.saved_names) :]
    upstreams = upstreams[: operators.rule.differentiable_results]
    used = [each for each in upstreams if each is not None]
    if not used:
        return (None,) * (1 + len(names))
    upstreams = [used[0].new_zeros(()) if each is None else each for each in upstreams]
    if kept and ctx.expected.split() == wanted and not torch.is_grad_enabled():
        ctx.expected = ""  # this uses them up, so a second pass computes its own
        gradients = _from_early_gradients(kept, upstreams[0], [given[name] for name in wanted])
    elif torch.is_grad_enabled() or _is_traced(upstreams):
        gradients = operators.backward(" ".join(wanted), upstreams, *operators.arguments(given))
    else:
        gradients = operators.rule.gradients(given, wanted, upstreams)
    return None, *map(dict(zip(wanted, gradients)).get, names)


def _save_for_operator(operators: Operators, ctx: Any, inputs: Any, output: Tensors) -> None:
    _save(ctx, operators, operators.named(inputs[1:]), inputs[0], output)


def _backward_of_operator(ctx: Any, upstreams: Tensors) -> Any:
    return _backward(ctx, [*ctx.operators.names, "revision"], upstreams)


class _Direct(torch.autograd.Function):
    """The way into a rule for a call that is not traced."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operators, Arguments, str], *tensors: Tensor) -> Any:
        operators, given, expected = call
        results = operators.rule.forward(given, expected.split())
        _save(ctx, operators, given, expected, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        return _backward(ctx, ctx.saved_names, upstreams)


def _needing_gradients(tensors: Arguments) -> str:
    """The names of the tensors that need a gradient, with spaces between."""
    if not torch.is_grad_enabled():
        return ""
    return " ".join([name for name, each in tensors.items() if each.requires_grad])


def _example(rule: Rule) -> str:
    """An example for the function's docstring."""
    names = rule.signature.required
    lines = ["import torch", "import cyloss.torch"]
    for name in names:
        flag = ", requires_grad=True" if name in rule.differentiable else ""
        lines.append(f"{name} = torch.tensor({EXAMPLE_INPUTS[name]}{flag})")
    lines.append(f"result = cyloss.torch.{rule.name}({', '.join(names)})")
    if rule.differentiable:
        field = ".log_prob" if rule.differentiable_results > 1 else ""
        lines.append(f"result{field}{'' if rule.function.is_loss else '.sum()'}.backward()")
        lines.append(f"{names[0]}.grad.shape\ntorch.Size([2, 3])")
    return "\n".join(f">>> {line}" for line in lines)


def _docstring(rule: Rule) -> str:
    names = ", ".join(f"`{name}`" for name in rule.differentiable)
    note = f"This is `cyloss.{rule.function.name}` for tensors. Every result is a tensor.\n" + (
        f"Autograd differentiates it once, with respect to {names}."
        if names
        else "It has no gradient."
    )
    return docstring_of(rule.function, "", rule.signature, note, _example(rule))


@functools.cache
def differentiable(name: str, public_name: str | None = None) -> Callable[..., Tensor]:
    """Makes the function of `cyloss.torch` that stands for `cyloss.<name>`, once."""
    rule = rule_for(name, public_name or name)
    operators = Operators(rule)
    operators.forward.register_autograd(
        _backward_of_operator, setup_context=functools.partial(_save_for_operator, operators)
    )

    def function(*args: Any, **kwargs: Any) -> Any:
        given, tensors = rule.signature.bind(args, kwargs), {}
        x = given[rule.prediction]
        if not isinstance(x, Tensor):
            raise TypeError(f"{rule.prediction} is a {type(x).__name__}; expected a tensor")
        for key, value in given.items():
            if isinstance(value, Tensor):
                tensors[key] = value
            elif not (isinstance(value, NUMBER_TYPES) or value is None or key in STRUCTURAL):
                tensors[key] = given[key] = tensor_of_array(key, value)
        _refuse_transforms(rule.name, tensors.values())
        if _is_traced(tensors.values()):
            # Only torch.compile traces again when other gradients are needed.
            is_guarded = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
            expected = (
                _needing_gradients(tensors) if is_guarded and rule.has_early_gradients else ""
            )
            return rule.returned(operators.forward(expected, *operators.arguments(given), REVISION))
        expected = _needing_gradients(tensors)
        if not expected:
            return rule.returned(rule.forward(given, ()))
        return rule.returned(_Direct.apply((operators, given, expected), *tensors.values()))

    return rule.signature.apply_to(function, "cyloss.torch", _docstring(rule))
