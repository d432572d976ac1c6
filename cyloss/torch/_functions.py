"""Makes the public functions of `cyloss.torch`, which check a call and choose its way to a rule."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cyloss._api.docstrings import EXAMPLE_INPUTS, docstring_of
from cyloss._api.signature import Arguments
from cyloss.torch import _eager
from cyloss.torch._autograd import apply_directly, call_operator, operators_of, tensors_in
from cyloss.torch._modes import (
    autocast_dtype,
    is_exported,
    is_sharded,
    is_traced,
    is_usual,
    obstacle,
    unsupported,
)
from cyloss.torch._operators import STRUCTURAL, Operators
from cyloss.torch._rules import Rule, rule_for
from cyloss.torch._tensors import NUMBER_TYPES, tensor_of_array


def call(operators: Operators, given: Arguments) -> Any:
    """Runs a rule under autograd. Each array in `given` is a tensor, and meets no `obstacle`."""
    if is_usual(given.values()) or not is_traced(tensors_in(given).values()):
        return _eager.call_directly(operators, given, apply_directly)
    if not any(map(is_sharded, tensors_in(given).values())):
        return call_operator(operators, given)
    from cyloss.torch._dtensors import call_on_shards  # which is slow to import

    rule = operators.rule
    return rule.returned(call_on_shards(rule.name, *operators.arguments(given)))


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
def differentiable(name: str) -> Callable[..., Tensor]:
    """Makes the function of `cyloss.torch` that stands for `cyloss.<name>`, once."""
    # PyTorch's `cross_entropy` takes logits, so ours must not have that name beside it.
    rule = rule_for(name, "probability_cross_entropy" if name == "cross_entropy" else name)
    operators, has_layer = operators_of(rule), "autocast" in rule.private

    def function(*args: Any, **kwargs: Any) -> Any:
        is_slow = has_layer or is_dynamo_compiling()
        given = None if is_slow else rule.signature.bind_usual(args, kwargs)
        if given and isinstance(args[0], Tensor) and _eager.is_usual(given.values()):
            return _eager.call_directly(operators, given, apply_directly)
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
        if has_layer:  # an argument, since a backward pass or a compiled graph runs without it
            given["autocast"] = autocast_dtype(given["hidden"])
        return call(operators, given)

    return rule.signature.apply_to(function, "cyloss.torch", _docstring(rule))
