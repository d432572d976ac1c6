"""Registers a rule with `torch.library`, as `torch.ops.cyloss.<name>` and `<name>_backward`."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cyloss._api.signature import Arguments
from cyloss.torch._rules import Rule, Tensors
from cyloss.torch._tensors import empty_like, tensor_of_number

# The arguments that decide the results' shapes, with their types. Every other one reaches an
# operator as a tensor, for a number would be baked into a graph.
STRUCTURAL = {"axis": "int[]?", "reduction": "str", "keepdims": "bool", "return_sign": "bool"}
STRUCTURAL |= {"whole_shape": "SymInt[]", "layout": "str"}  # of a sharded call
STRUCTURAL |= {"autocast": "ScalarType?"}  # of a linear function
# An operator reads those numbers on the host. A CUDA graph of the compiler's would keep the first.
_TAGS = (torch.Tag.cudagraph_unsafe,)
# torch.compile keeps backward graphs on disk, and finds them by the forward graph alone. So that
# graph holds a checksum of this package, or an upgrade would run an older release's backward pass.
_FILES = sorted(filter(Path.is_file, Path(__file__).parent.iterdir()))
REVISION = str(zlib.crc32(b"".join(map(Path.read_bytes, _FILES))))


class Operators:
    """The forward and the backward operator of a rule.

    Each takes a string of names, then the function's arguments and the rule's private ones.

    forward   `to_prepare` names the gradients that the backward pass is likely to want, and the
              private arguments to keep for it, which follow the results. REVISION comes last.
    backward  `wanted` names the gradients to compute.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule, self.names = rule, [*rule.signature.parameters, *rule.private]
        schema = ", ".join(f"{STRUCTURAL.get(name, 'Tensor?')} {name}" for name in self.names)
        self.forward = torch.library.custom_op(
            f"cyloss::{rule.operator_name}",
            self._forward,
            mutates_args=(),
            schema=f"(str to_prepare, {schema}, str revision) -> Tensor[]",
            tags=_TAGS,
        )
        self.backward = torch.library.custom_op(
            f"cyloss::{rule.operator_name}_backward",
            self._backward,
            mutates_args=(),
            schema=f"(str wanted, Tensor[] upstreams, {schema}) -> Tensor[]",
            tags=_TAGS,
        )
        self.forward.register_fake(self._empty_results)
        self.backward.register_fake(self._empty_gradients)
        self.backward.register_autograd(self._refuse_second_derivative)

    def arguments(self, given: Arguments) -> list[Any]:
        """Lists every argument of the function, in the order and the types that operators take."""
        values = []
        for name in self.names:
            value = given[name] if name in given else self.rule.signature.defaults.get(name)
            if name == "axis" and value is not None:
                value = list(value) if isinstance(value, tuple) else [value]
            elif not (name in STRUCTURAL or value is None or isinstance(value, Tensor)):
                value = tensor_of_number(name, value)
            values.append(value)
        return values

    def named(self, values: Sequence[Any]) -> Arguments:
        """Turns that list back into arguments by name. The numbers stay tensors."""
        given = dict(zip(self.names, values))
        if given.get("axis") is not None:
            given["axis"] = given["axis"][0] if len(given["axis"]) == 1 else tuple(given["axis"])
        return given

    def split(self, to_prepare: str) -> tuple[list[str], list[str]]:
        """Splits `to_prepare` into the gradients and the private arguments."""
        names, private = to_prepare.split(), self.rule.private
        return [n for n in names if n not in private], [n for n in names if n in private]

    def _forward(self, to_prepare: str, *values: Any) -> Tensors:
        given, (gradients, kept) = self.named(values), self.split(to_prepare)
        if not kept:
            return self.rule.forward(given, gradients)
        results = self.rule.forward_and_keep(given, gradients, kept)
        return [*results, *(given[name] for name in kept)]

    def _empty_results(self, to_prepare: str, *values: Any) -> Tensors:
        given, (gradients, kept) = self.named(values), self.split(to_prepare)
        results = self.rule.empty_results(given, gradients)
        return [*results, *(self.rule.empty_kept(given, name) for name in kept)]

    def _backward(self, wanted: str, upstreams: Tensors, *values: Any) -> Tensors:
        return self.rule.gradients(self.named(values), wanted.split(), upstreams)

    def _empty_gradients(self, wanted: str, upstreams: Tensors, *values: Any) -> Any:
        return [empty_like(self.named(values)[name]) for name in wanted.split()]

    def _refuse_second_derivative(self, ctx: Any, upstreams: Tensors) -> None:
        raise NotImplementedError(
            f"cyloss.torch.{self.rule.name} has no second derivative; use PyTorch's own function "
            "for a gradient penalty or a Hessian"
        )
