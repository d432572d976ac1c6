"""Each kind of operation's results, their shapes, and its gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cyloss
from cyloss._derived import Parameters
from cyloss._plan import OPERATIONS
from cyloss._scores import LabelScores
from cyloss._softmax import logsumexp_grad
from cyloss.torch._tensors import empty_like, run, working_dtype

Given = dict[str, Any]
Tensors = Sequence[Tensor]


@functools.cache
def _parameters_of(function: Any) -> Parameters:
    return Parameters(function)


def _mapped(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    parameters = _parameters_of(function)
    return run(parameters, function, parameters.bind(args, kwargs), True)


class Rule:
    """How one function runs on tensors. This base suits a map that has no gradient.

    `given` holds a call's arguments by name. `wanted` names those whose gradients are asked for.
    """

    differentiable: Sequence[str] = ()
    differentiable_results = 1  # how many, from the first
    keeps_prediction = True  # if not, `backward` gets the first result in its place
    starts_early = False  # whether `forward` computes gradients, as results after the first
    remedy = "it is a gradient itself"

    def __init__(self, name: str, public_name: str) -> None:
        self.name, self.function = public_name, getattr(cyloss, name)
        self.parameters = Parameters(self.function, public_name)
        self.prediction = self.parameters.required[0]

    def forward(self, given: Given, expected: Sequence[str]) -> Tensors:
        """The results. `expected` is a guess at `wanted`, for a rule that starts early."""
        return [run(self.parameters, self.function, given, True)]

    def empty_results(self, given: Given, expected: Sequence[str]) -> Tensors:
        """Tensors of the results' shapes and dtypes, for a tracer. Every argument is given here."""
        return [empty_like(given[self.prediction])]

    def gradients(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstreams: Tensors
    ) -> Tensors:
        """The wanted gradients. `kept` are those that `forward` began, if it did."""
        missing = [name for name in wanted if name not in self.differentiable]
        if not missing:
            return self.backward(given, wanted, kept, upstreams[0])
        # A compiled graph passes zeros for a result that is only logged, and must not fail for it.
        if any(each.any() for each in upstreams):
            raise NotImplementedError(
                f"{missing[0]} requires a gradient, but cyloss.torch.{self.name} has none for it; "
                + self.remedy
            )
        return [empty_like(given[name]).zero_() for name in wanted]

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        raise NotImplementedError

    def returned(self, results: Tensors) -> Any:
        """What the caller gets."""
        return results[0]


class Loss(Rule):
    """A loss. Backward computes the gradient afresh. That keeps nothing but the inputs, and
    applies a loss scale before a 16-bit gradient is rounded."""

    remedy = "detach it"

    def __init__(self, name: str, public_name: str) -> None:
        super().__init__(name, public_name)
        self.differentiable = (self.prediction,)
        self.is_elementwise = OPERATIONS[name]["is_elementwise"]

    def forward(self, given: Given, expected: Sequence[str]) -> Tensors:
        like_x = self.is_elementwise and given.get("reduction") == "none"
        return [run(self.parameters, self.function, given, like_x)]

    def empty_results(self, given: Given, expected: Sequence[str]) -> Tensors:
        x, targets = given[self.prediction], given.get("targets", given.get("labels"))
        shape = list(x.shape)
        if given["reduction"] != "none":
            shape = []
        elif self.is_elementwise:
            return [empty_like(x)]
        elif targets is not None and list(targets.shape) != shape:
            shape = list(targets.shape)
        else:
            del shape[-1 if given["axis"] is None else given["axis"]]
        return [x.new_empty(shape, dtype=working_dtype(x))]

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        given["grad_output"] = upstream if upstream.ndim or upstream.is_cuda else upstream.item()
        return [run(self.parameters, self.function.grad, given, True)]


class Softmax(Rule):
    differentiable, keeps_prediction, remedy = ("x",), False, "detach it"

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        options = {name: given[name] for name in ("axis", "temperature") if name in given}
        return [_mapped(getattr(cyloss, f"{self.name}_grad"), given["x"], upstream, **options)]


class Sigmoid(Rule):
    """Both derivatives are those of the binary cross entropy of logits, against a target of 1."""

    differentiable = ("x",)

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        loss: Any = cyloss.binary_cross_entropy_with_logits
        arguments = {
            "logits": given["x"],
            "targets": 1,
            "reduction": "none",
            "grad_output": upstream,
        }
        if self.name == "log_sigmoid":
            return [run(_parameters_of(loss), loss.grad, arguments, True).neg_()]
        return [run(_parameters_of(loss), _hessian_of_logits, arguments, True)]


def _hessian_of_logits(*args: Any, out: Any = None, **kwargs: Any) -> Any:
    """The gradient beside it is dropped. Raw bfloat16 needs an `out` for that too."""
    unused = out if out is None else (torch if isinstance(out, Tensor) else np).empty_like(out)
    function = cyloss.binary_cross_entropy_with_logits.grad_and_hess
    return function(*args, out=(unused, out), **kwargs)[1]


class LogSumExp(Rule):
    differentiable, remedy = ("x",), "detach it"

    def forward(self, given: Given, expected: Sequence[str]) -> Tensors:
        results = run(self.parameters, self.function, given, False)
        return results if isinstance(results, list) else [results]

    def empty_results(self, given: Given, expected: Sequence[str]) -> Tensors:
        x, axis = given["x"], given["axis"]
        named = range(x.ndim) if axis is None else axis if type(axis) is tuple else [axis]
        axes, keepdims = [each % x.ndim for each in named], given["keepdims"]
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
        return [x.new_empty(shape, dtype=working_dtype(x)) for _ in range(1 + given["return_sign"])]

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        return [_mapped(logsumexp_grad, given.pop("x"), upstream, **given)]

    def returned(self, results: Tensors) -> Any:
        return tuple(results) if len(results) == 2 else results[0]


class Scores(Rule):
    differentiable_results = 2
    remedy = "use softmax_cross_entropy and softmax_entropy with reduction='none', or detach it"

    def forward(self, given: Given, expected: Sequence[str]) -> Tensors:
        return run(self.parameters, self.function, given, False)

    def empty_results(self, given: Given, expected: Sequence[str]) -> Tensors:
        x, real = given["logits"], working_dtype(given["logits"])
        return [x.new_empty(given["labels"].shape, dtype=t) for t in (real, real, torch.int64)]

    def returned(self, results: Tensors) -> Any:
        return LabelScores._make(results)


class Linear(Rule):
    """The gradients of a mean or a sum come with its value, which saves a matrix product."""

    differentiable, starts_early, remedy = ("hidden", "weight", "bias"), True, "detach it"

    def _working_dtype(self, given: Given) -> torch.dtype:
        layer = map(given.get, self.differentiable)
        return working_dtype(*(each for each in layer if isinstance(each, Tensor)))

    @staticmethod
    def _empty_gradients(given: Given, wanted: Sequence[str]) -> Tensors:
        """In at least float32, where a loss scale that comes later finds their digits."""
        return [torch.empty_like(given[name], dtype=working_dtype(given[name])) for name in wanted]

    def _call(self, given: Given, wanted: Sequence[str]) -> tuple[Any, Tensors]:
        if not given["hidden"].is_cpu:
            raise ValueError(
                f"hidden is on {given['hidden'].device}, but {self.name} runs on the CPU only; "
                "compute the logits there and use softmax_cross_entropy"
            )
        arguments = dict(given)
        for name, each in given.items():
            if isinstance(each, Tensor) and each.ndim == 0 and name not in self.parameters.required:
                arguments[name] = each.item()
            elif isinstance(each, Tensor):
                is_short = each.is_floating_point() and each.itemsize < 4
                arguments[name] = (each.float() if is_short else each).numpy(force=True)
        if not wanted:
            return self.parameters.call(self.function, arguments), []
        gradients = self._empty_gradients(given, wanted)
        outs = {name: gradient.numpy() for name, gradient in zip(wanted, gradients)}
        arguments.update(wrt=tuple(wanted), out=tuple(map(outs.get, self.differentiable)))
        return self.parameters.call(self.function.value_and_grad, arguments)[0], gradients

    def _early(self, given: Given, expected: Sequence[str]) -> Sequence[str]:
        is_reduced = given.get("reduction") != "none"
        return [name for name in expected if is_reduced and name in self.differentiable]

    def forward(self, given: Given, expected: Sequence[str]) -> Tensors:
        value, gradients = self._call(given, self._early(given, expected))
        return [torch.as_tensor(value, dtype=self._working_dtype(given), device="cpu"), *gradients]

    def empty_results(self, given: Given, expected: Sequence[str]) -> Tensors:
        shape = given["labels"].shape if given["reduction"] == "none" else ()
        value = given["hidden"].new_empty(shape, dtype=self._working_dtype(given))
        return [value, *self._empty_gradients(given, self._early(given, expected))]

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        if kept and upstream != 0:  # a product with 0 would keep a NaN
            return [
                torch.mul(gradient, upstream, out=empty_like(given[name]))
                for name, gradient in zip(wanted, kept)
            ]
        _, gradients = self._call({**given, "grad_output": upstream}, wanted)
        return [gradient.to(given[name].dtype) for name, gradient in zip(wanted, gradients)]


_RULES = {
    **dict.fromkeys(["softmax", "log_softmax"], Softmax),
    **dict.fromkeys(["sigmoid", "log_sigmoid"], Sigmoid),
    **dict.fromkeys(["softmax_grad", "log_softmax_grad"], Rule),
    **{name: Loss for name, row in OPERATIONS.items() if row["is_loss"]},
    "logsumexp": LogSumExp,
    "label_scores": Scores,
    "linear_cross_entropy": Linear,
}


def rule_for(name: str, public_name: str) -> Rule:
    return _RULES[name](name, public_name)
