"""The differentiation rules: how each kind of function gives its results and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cyloss._interface import FUNCTIONS, Arguments, LabelScores, signature_of, values_shape
from cyloss.torch._tensors import empty_like, run, working_dtype

Tensors = Sequence[Tensor]


def _empty_values(x: Tensor, given: Arguments, axes: Any) -> Tensor:
    """A tensor with room for a value for each sample of `x`. With labels, it has their shape."""
    target = given.get("targets", given.get("labels"))
    target_shape = None if target is None else tuple(target.shape)
    shape = values_shape(tuple(x.shape), axes, target_shape, given.get("keepdims", False))
    return x.new_empty(shape, dtype=working_dtype(x))


class Rule:
    """How one function runs on tensors.

    This base class suits a function whose result has its input's shape, and no gradient. In the
    methods, `given` holds the arguments, and `wanted` names those whose gradients are asked for.
    """

    differentiable: Sequence[str] = ()  # the arguments that have a gradient
    differentiable_results = 1  # how many of the results autograd tracks, from the first
    keeps_prediction = True  # if not, `backward` gets the first result in the prediction's place
    has_early_gradients = (
        False  # whether `forward` computes gradients too, as results after the first
    )
    remedy = "it is a gradient itself"  # ends the error for an argument that has no gradient

    def __init__(self, name: str, public_name: str) -> None:
        self.name, self.function = public_name, FUNCTIONS[name]
        self.signature = signature_of(self.function, exported_name=public_name)
        self.prediction = self.function.prediction

    def forward(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        """The results. `expected` is a guess at `wanted`, for a rule with early gradients."""
        return [run(self.function, given, like_input=True)]

    def empty_results(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        """Empty tensors like the results, for a tracer. Here `given` holds the defaults too."""
        return [empty_like(given[self.prediction])]

    def gradients(
        self, given: Arguments, wanted: Sequence[str], kept: Tensors, upstreams: Tensors
    ) -> Tensors:
        """Checks that the wanted gradients exist, and has `backward` compute them.

        `kept` is empty, or holds what `forward` computed for each name in `wanted`.
        """
        missing = [name for name in wanted if name not in self.differentiable]
        if not missing:
            return self.backward(given, wanted, kept, upstreams[0])
        # torch.compile passes zeros for results that the loss does not use, which is no error.
        if any(each.any() for each in upstreams):
            raise NotImplementedError(
                f"{missing[0]} requires a gradient, but cyloss.torch.{self.name} has none for it; "
                + self.remedy
            )
        return [empty_like(given[name]).zero_() for name in wanted]

    def backward(
        self, given: Arguments, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        """Computes the wanted gradients."""
        raise NotImplementedError

    def returned(self, results: Tensors) -> Any:
        """Puts the results in the form that the public function returns."""
        return results[0]


class Loss(Rule):
    """A loss, whose backward pass computes the gradient from the inputs.

    Only the inputs are saved. The upstream gradient, such as a mixed-precision loss scale, is
    multiplied in before the result is rounded to 16 bits.
    """

    remedy = "detach it"

    def __init__(self, name: str, public_name: str) -> None:
        super().__init__(name, public_name)
        self.differentiable = (self.prediction,)

    def forward(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        like_input = self.function.is_elementwise and given.get("reduction") == "none"
        return [run(self.function, given, like_input=like_input)]

    def empty_results(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        x = given[self.prediction]
        if given["reduction"] != "none":
            return [x.new_empty((), dtype=working_dtype(x))]
        if self.function.is_elementwise:
            return [empty_like(x)]
        return [_empty_values(x, given, -1 if given["axis"] is None else given["axis"])]

    def backward(
        self, given: Arguments, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        given["grad_output"] = upstream
        return [run(self.function, given, "grad", like_input=True)]


class Softmax(Rule):
    """`softmax` and `log_softmax`, whose gradients are computed from their results."""

    differentiable, keeps_prediction, remedy = ("x",), False, "detach it"

    def backward(
        self, given: Arguments, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        arguments = {**given, "y": given["x"], "grad_output": upstream}
        return [run(FUNCTIONS[f"{self.function.name}_grad"], arguments, like_input=True)]


class Sigmoid(Rule):
    """`sigmoid` and `log_sigmoid`.

    The binary cross entropy of logits against a target of 1 is `-log_sigmoid(x)`, and its Hessian
    is the derivative of the sigmoid. So that loss's kernels give both gradients.
    """

    differentiable = ("x",)

    def backward(
        self, given: Arguments, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        loss = FUNCTIONS["binary_cross_entropy_with_logits"]
        arguments = {
            "logits": given["x"],
            "targets": 1,
            "reduction": "none",
            "grad_output": upstream,
        }
        if self.function.name == "log_sigmoid":
            return [run(loss, arguments, "grad", like_input=True).neg_()]
        return run(loss, arguments, "grad_and_hess", like_input=True)[1:]


class LogSumExp(Rule):
    differentiable, remedy = ("x",), "detach it"

    def forward(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        results = run(self.function, given, like_input=False)
        return results if isinstance(results, list) else [results]

    def empty_results(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        count = 2 if given["return_sign"] else 1
        return [_empty_values(given["x"], given, given["axis"]) for _ in range(count)]

    def backward(
        self, given: Arguments, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        return [run(self.function, {**given, "grad_output": upstream}, like_input=True)]

    def returned(self, results: Tensors) -> Any:
        return tuple(results) if len(results) == 2 else results[0]


class Scores(Rule):
    """`label_scores`, which has no gradient. Autograd tracks it so that backward can raise."""

    differentiable_results = 2
    remedy = "use softmax_cross_entropy and softmax_entropy with reduction='none', or detach it"

    def forward(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        return run(self.function, given, like_input=False)

    def empty_results(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        values = _empty_values(given["logits"], given, -1)
        return [values, torch.empty_like(values), torch.empty_like(values, dtype=torch.int64)]

    def returned(self, results: Tensors) -> Any:
        return LabelScores._make(results)


class Linear(Rule):
    """`linear_cross_entropy`.

    For a mean or a sum, the forward pass computes the gradients too, which saves a matrix product.
    The backward pass then only multiplies them by the upstream gradient.
    """

    differentiable, has_early_gradients, remedy = ("hidden", "weight", "bias"), True, "detach it"

    def _working_dtype(self, given: Arguments) -> torch.dtype:
        layer = map(given.get, self.differentiable)
        return working_dtype(*(each for each in layer if isinstance(each, Tensor)))

    @staticmethod
    def _empty_gradients(given: Arguments, wanted: Sequence[str]) -> Tensors:
        """Tensors for the gradients, in at least float32: a loss scale may multiply them later."""
        return [torch.empty_like(given[name], dtype=working_dtype(given[name])) for name in wanted]

    def _call(self, given: Arguments, wanted: Sequence[str]) -> tuple[Any, Tensors]:
        """Returns the loss, and the wanted gradients."""
        if not given["hidden"].is_cpu:
            raise ValueError(
                f"hidden is on {given['hidden'].device}, but {self.name} runs on the CPU only; "
                "compute the logits on that device and use softmax_cross_entropy"
            )
        arguments = dict(given)
        for name, each in given.items():
            if isinstance(each, Tensor) and each.ndim == 0 and name not in self.signature.required:
                arguments[name] = each.item()
            elif isinstance(each, Tensor):
                is_short = each.is_floating_point() and each.itemsize < 4
                arguments[name] = (each.float() if is_short else each).numpy(force=True)
        if not wanted:
            return self.function.run(arguments), []
        gradients = self._empty_gradients(given, wanted)
        outs = {name: gradient.numpy() for name, gradient in zip(wanted, gradients)}
        arguments.update(wrt=tuple(wanted), out=tuple(map(outs.get, self.differentiable)))
        return self.function.run(arguments, "value_and_grad")[0], gradients

    def _early(self, given: Arguments, expected: Sequence[str]) -> Sequence[str]:
        """The gradients that the forward pass computes."""
        is_reduced = given.get("reduction") != "none"
        return [name for name in expected if is_reduced and name in self.differentiable]

    def forward(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        value, gradients = self._call(given, self._early(given, expected))
        return [torch.as_tensor(value, dtype=self._working_dtype(given), device="cpu"), *gradients]

    def empty_results(self, given: Arguments, expected: Sequence[str]) -> Tensors:
        shape = given["labels"].shape if given["reduction"] == "none" else ()
        value = given["hidden"].new_empty(shape, dtype=self._working_dtype(given))
        return [value, *self._empty_gradients(given, self._early(given, expected))]

    def backward(
        self, given: Arguments, wanted: Sequence[str], kept: Tensors, upstream: Tensor
    ) -> Tensors:
        if kept and upstream != 0:  # otherwise compute afresh, since 0 * NaN is NaN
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
    "logsumexp": LogSumExp,
    "label_scores": Scores,
    "linear_cross_entropy": Linear,
}


def rule_for(name: str, public_name: str) -> Rule:
    """The rule for a function. One that is not listed above is an ordinary loss."""
    return _RULES.get(name, Loss)(name, public_name)
