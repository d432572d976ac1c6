"""Makes the public functions of `cyloss.torch`, each of which puts a rule under autograd.

A call that is traced goes through the operators of `_operators.py`. Any other skips them, since the
dispatcher would double the time of a small call. Both ways take the same arguments to the same
rule, and share `_save` and `_backward`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from cyloss._interface import EXAMPLE_INPUTS, Arguments, docstring_of
from cyloss.torch._layer import scaled
from cyloss.torch._modes import backward_obstacle, is_exported, is_traced, obstacle, unsupported
from cyloss.torch._operators import REVISION, STRUCTURAL, Operators
from cyloss.torch._rules import ModuleLoss, Rule, Tensors, rule_for
from cyloss.torch._tensors import NUMBER_TYPES, tensor_of_array, working_dtype


def _save(
    ctx: Any, operators: Operators, given: Arguments, expected: str, results: Tensors
) -> None:
    """Keeps what the backward pass needs in autograd's context.

    A checkpoint may run a call traced, and recompute it directly. So both ways save the same
    tensors in the same order. Neither saves a number, which an operator gets as a 0-d tensor.
    """
    rule, tensors, ctx.options = operators.rule, {}, {}
    for name in filter(given.__contains__, operators.names):
        value = given[name]
        if not isinstance(value, Tensor):
            ctx.options[name] = value
        elif name == rule.prediction and not rule.keeps_prediction:
            tensors[name] = results[0]
        elif name != rule.prediction and value.ndim == 0 and value.is_cpu:
            ctx.options[name] = value.clone()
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
    if is_traced([upstream]):  # the compiler reuses the memory by itself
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
    rule, cause = operators.rule, backward_obstacle(upstreams)
    if isinstance(rule, ModuleLoss) and (cause or torch.is_grad_enabled()):
        gradients = rule.pytorchs_gradients(given, upstreams[0])
    elif cause:
        raise unsupported(rule.name, cause)
    elif kept and ctx.expected.split() == wanted and not torch.is_grad_enabled():
        ctx.expected = ""  # this uses them up, so a second pass computes its own
        gradients = _from_early_gradients(kept, upstreams[0], [given[name] for name in wanted])
    elif torch.is_grad_enabled() or is_traced(upstreams):
        gradients = operators.backward(" ".join(wanted), upstreams, *operators.arguments(given))
    else:
        gradients = rule.gradients(given, wanted, upstreams)
    return None, *map(dict(zip(wanted, gradients)).get, names)


def _save_for_operator(operators: Operators, ctx: Any, inputs: Any, output: Tensors) -> None:
    _save(ctx, operators, operators.named(inputs[1:]), inputs[0], output)


def _backward_of_operator(ctx: Any, upstreams: Tensors) -> Any:
    return _backward(ctx, [*ctx.operators.names, "revision"], upstreams)


class _Direct(torch.autograd.Function):
    """The way into a rule for a call that is not traced."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operators, Arguments, str, Any], *tensors: Tensor) -> Any:
        operators, given, expected, ctx.names = call
        results = operators.rule.forward(given, expected.split())
        _save(ctx, operators, given, expected, results)
        ctx.options["call_state"] = given.get("call_state")
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        return _backward(ctx, ctx.names, upstreams)


def _needing_gradients(tensors: Arguments) -> str:
    """The names of the tensors that need a gradient, with spaces between."""
    if not torch.is_grad_enabled():
        return ""
    return " ".join([name for name, each in tensors.items() if each.requires_grad])


def operators_of(rule: Rule) -> Operators:
    """Registers a rule's operators, with their derivative."""
    operators = Operators(rule)
    operators.forward.register_autograd(
        _backward_of_operator, setup_context=functools.partial(_save_for_operator, operators)
    )
    return operators


def call(operators: Operators, given: Arguments) -> Any:
    """Runs a rule under autograd. Each array in `given` is a tensor, and meets no `obstacle`."""
    rule = operators.rule
    tensors = {name: given[name] for name in operators.names if isinstance(given.get(name), Tensor)}
    expected = _needing_gradients(tensors)
    if is_traced(tensors.values()):
        # An exported graph is not traced again when other gradients are needed, or none.
        expected = expected if rule.has_early_gradients and not is_exported() else ""
        return rule.returned(operators.forward(expected, *operators.arguments(given), REVISION))
    if not expected:
        return rule.returned(rule.forward(given, ()))
    return rule.returned(_Direct.apply((operators, given, expected, [*tensors]), *tensors.values()))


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
    operators = operators_of(rule)

    def function(*args: Any, **kwargs: Any) -> Any:
        given, tensors = rule.signature.bind(args, kwargs), []
        for key, value in given.items():
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, torch.fx.Proxy):
                raise unsupported(rule.name, "torch.fx.symbolic_trace")
            elif key == rule.prediction:
                raise TypeError(f"{key} is a {type(value).__name__}; expected a tensor")
            elif not (isinstance(value, NUMBER_TYPES) or value is None or key in STRUCTURAL):
                given[key] = tensor_of_array(key, value)
        if cause := obstacle(tensors):
            raise unsupported(rule.name, cause)
        if is_exported() and torch.onnx.is_in_onnx_export():
            raise unsupported(rule.name, "export to ONNX")
        return call(operators, given)

    return rule.signature.apply_to(function, "cyloss.torch", _docstring(rule))
