"""Each kind of operation's results, their shapes, and its gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cyloss
from cyloss._derived import Parameters
from cyloss._plan import OPERATIONS
from cyloss._scores import LabelScores
from cyloss.torch._tensors import as_tensor, empty_like, run, working_dtype

Given = dict[str, Any]
Tensors = Sequence[Tensor]


@functools.cache
def _parameters_of(function: Any) -> Parameters:
    return Parameters(function)


def _mapped(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    parameters = _parameters_of(function)
    return run(parameters, function, parameters.bind(args, kwargs), True)


class Rule:
    """As it stands, for a function that has its input's shape and no gradient."""

    differentiable: Sequence[str] = ()
    kept = slice(0)  # of the results, for `backward`
    keeps_prediction = True  # if not, `backward` gets the first result in its place
    remedy = "it is a gradient itself"

    def __init__(self, name: str) -> None:
        self.name, self.function = name, getattr(cyloss, name)
        self.parameters = Parameters(self.function)
        self.prediction = self.parameters.required[0]

    def forward(self, given: Given, wanted: Sequence[str]) -> Tensors:
        """`wanted` names the arguments whose gradients may be asked for."""
        return [run(self.parameters, self.function, given, True)]

    def empty_results(self, given: Given, wanted: Sequence[str]) -> Tensors:
        """Every argument is given here."""
        return [empty_like(given[self.prediction])]

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        raise NotImplementedError

    def returned(self, results: Tensors) -> Any:
        return results[0]


class Loss(Rule):
    """Backward computes the gradient afresh. That keeps nothing but the inputs, and applies a
    loss scale before a 16-bit gradient is rounded."""

    remedy = "detach it"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.differentiable = (self.prediction,)
        self.is_elementwise = OPERATIONS[name]["is_elementwise"]

    def forward(self, given: Given, wanted: Sequence[str]) -> Tensors:
        like_x = self.is_elementwise and given.get("reduction") == "none"
        return [run(self.parameters, self.function, given, like_x)]

    def empty_results(self, given: Given, wanted: Sequence[str]) -> Tensors:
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
    differentiable = ("x",)

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        # The derivative of log_sigmoid is sigmoid(-x), which 1 - sigmoid(x) would round away.
        x, gradient = given["x"], cyloss.binary_cross_entropy_with_logits.grad
        if self.name == "sigmoid":
            upstream = upstream * _mapped(cyloss.sigmoid, x)
        return [_mapped(gradient, x, 1, reduction="none", grad_output=-upstream)]


class LogSumExp(Rule):
    differentiable, kept, remedy = ("x",), slice(None), "detach it"

    def forward(self, given: Given, wanted: Sequence[str]) -> Tensors:
        results = run(self.parameters, self.function, given, False)
        return results if isinstance(results, list) else [results]

    @staticmethod
    def _shape(given: Given, keepdims: bool) -> list[int]:
        shape, axis = given["x"].shape, given.get("axis", -1)
        named = range(len(shape)) if axis is None else axis if type(axis) is tuple else [axis]
        axes = [each % len(shape) for each in named]
        return [1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes]

    def empty_results(self, given: Given, wanted: Sequence[str]) -> Tensors:
        x, shape = given["x"], self._shape(given, given["keepdims"])
        return [x.new_empty(shape, dtype=working_dtype(x)) for _ in range(1 + given["return_sign"])]

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        x, weights, shape = given["x"], given.get("weights"), self._shape(given, True)
        if weights is None:
            return [_mapped(cyloss.softmax, x, given.get("axis", -1)).mul_(upstream.reshape(shape))]
        weights = (weights if isinstance(weights, Tensor) else as_tensor(weights)).to(x.device)
        weights = weights.reshape(x.shape) if weights.numel() == x.numel() else weights
        size, signed = kept[0].reshape(shape), upstream * kept[1] if kept[1:] else upstream
        shares = (x - size + weights.abs().to(size.dtype).log()).exp_() * weights.sign()
        return [empty_like(x).copy_(torch.where(weights == 0, 0, shares * signed.reshape(shape)))]

    def returned(self, results: Tensors) -> Any:
        return (results[0], results[1].detach()) if len(results) == 2 else results[0]


class Scores(Rule):
    remedy = "use softmax_cross_entropy and softmax_entropy with reduction='none', or detach it"

    def forward(self, given: Given, wanted: Sequence[str]) -> Tensors:
        return run(self.parameters, self.function, given, False)

    def empty_results(self, given: Given, wanted: Sequence[str]) -> Tensors:
        x, real = given["logits"], working_dtype(given["logits"])
        return [x.new_empty(given["labels"].shape, dtype=t) for t in (real, real, torch.int64)]

    def returned(self, results: Tensors) -> Any:
        return LabelScores._make(results)


class Linear(Rule):
    """The gradients of a mean or a sum come with its value, which saves a matrix product."""

    differentiable, kept, remedy = ("hidden", "weight", "bias"), slice(1, None), "detach it"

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
            if isinstance(each, Tensor):
                is_short = each.is_floating_point() and each.itemsize < 4
                arguments[name] = (each.float() if is_short else each).numpy(force=True)
        if not wanted:
            return self.parameters.call(self.function, arguments), []
        gradients = self._empty_gradients(given, wanted)
        outs = {name: gradient.numpy() for name, gradient in zip(wanted, gradients)}
        arguments.update(wrt=tuple(wanted), out=tuple(map(outs.get, self.differentiable)))
        return self.parameters.call(self.function.value_and_grad, arguments)[0], gradients

    def _early(self, given: Given, wanted: Sequence[str]) -> Sequence[str]:
        is_reduced = given.get("reduction") != "none"
        return [name for name in wanted if is_reduced and name in self.differentiable]

    def forward(self, given: Given, wanted: Sequence[str]) -> Tensors:
        value, gradients = self._call(given, self._early(given, wanted))
        return [torch.as_tensor(value, dtype=self._working_dtype(given), device="cpu"), *gradients]

    def empty_results(self, given: Given, wanted: Sequence[str]) -> Tensors:
        shape = given["labels"].shape if given["reduction"] == "none" else ()
        value = given["hidden"].new_empty(shape, dtype=self._working_dtype(given))
        return [value, *self._empty_gradients(given, self._early(given, wanted))]

    def backward(
        self, given: Given, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        if kept:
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


def rule_for(name: str) -> Rule:
    return _RULES[name](name)
