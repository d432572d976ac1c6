"""Registers a rule with `torch.library`, as `torch.ops.cyloss.<name>` and `<name>_backward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cyloss.torch._rules import Given, Rule, Tensors
from cyloss.torch._tensors import as_tensor, empty_like

_SCHEMA_TYPES = {
    "Array": "Tensor",
    "Array | None": "Tensor?",
    "Axes": "int[]?",
    "Reduction": "str",
    "bool": "bool",
    "float": "float",
    "float | None": "float?",
    "int | None": "int?",
}


class Operators:
    """Both take the names of the wanted gradients, with spaces between, and then every argument."""

    def __init__(self, rule: Rule) -> None:
        self.rule, annotations = rule, rule.parameters.annotations
        self.types = {name: _SCHEMA_TYPES[text] for name, text in annotations.items()}
        if "normalizer" in self.types:  # often a count of tokens, which the graph computes
            self.types["normalizer"] = "Tensor?"
        schema = ", ".join(f"{kind} {name}" for name, kind in self.types.items())
        self.forward = torch.library.custom_op(
            f"cyloss::{rule.name}",
            self._forward,
            mutates_args=(),
            schema=f"(str wanted, {schema}) -> Tensor[]",
        )
        self.backward = torch.library.custom_op(
            f"cyloss::{rule.name}_backward",
            self._backward,
            mutates_args=(),
            schema=f"(str wanted, Tensor[] kept, Tensor upstream, {schema}) -> Tensor[]",
        )
        self.forward.register_fake(self._empty_results)
        self.backward.register_fake(self._empty_gradients)
        self.backward.register_autograd(self._refuse_second_derivative)

    def arguments(self, given: Given) -> list[Any]:
        values = []
        for name, kind in self.types.items():
            value = given[name] if name in given else self.rule.parameters.defaults[name]
            if kind.startswith("Tensor") and not (value is None or isinstance(value, Tensor)):
                value = as_tensor(value)
            elif kind == "int[]?" and value is not None:
                value = list(value) if isinstance(value, tuple) else [value]
            values.append(value)
        return values

    def named(self, values: Sequence[Any]) -> Given:
        pairs = zip(self.types, values)
        return {name: tuple(each) if isinstance(each, list) else each for name, each in pairs}

    def _forward(self, wanted: str, *values: Any) -> Tensors:
        return self.rule.forward(self.named(values), wanted.split())

    def _empty_results(self, wanted: str, *values: Any) -> Tensors:
        return self.rule.empty_results(self.named(values), wanted.split())

    def _backward(self, wanted: str, kept: Tensors, upstream: Tensor, *values: Any) -> Tensors:
        return self.rule.backward(self.named(values), wanted.split(), kept, upstream)

    def _empty_gradients(self, wanted: str, kept: Tensors, upstream: Tensor, *values: Any) -> Any:
        return [empty_like(self.named(values)[name]) for name in wanted.split()]

    def _refuse_second_derivative(self, ctx: Any, upstream: Tensors) -> None:
        raise NotImplementedError(
            f"cyloss.torch.{self.rule.name} has no second derivative; use PyTorch's own function "
            "for a gradient penalty or a Hessian"
        )
