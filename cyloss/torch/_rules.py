"""The differentiation rules: how each kind of function gives its results and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cyloss._api.function import FUNCTIONS
from cyloss._api.plain_functions import LabelScores
from cyloss._api.public import signature_of
from cyloss._api.signature import SCORE_UPSTREAMS, Arguments
from cyloss._plan.plan import values_shape
from cyloss.torch import _chunk_sizes
from cyloss.torch._chunk_sizes import (
    class_count,
    fits_one_chunk,
    layer_dtype,
    pitch_of,
    product_dtype,
    row_count,
)
from cyloss.torch._eager import LEAST_BYTES_WITH_SUMS, mean_divisor, run
from cyloss.torch._layer import KEPT, early_dtype, layer_divisor, run_layer, scaled
from cyloss.torch._tensors import empty_like, working_dtype

Tensors = Sequence[Tensor]

# The most that a forward pass keeps of d_hidden in a wider dtype than its own.
WIDENED_BYTES = 2**24
# A forward pass keeps each sample's sums from this size of a row on. A shorter row stays in the
# CPU's first cache or a GPU's registers, so summing it again costs no more than waiting for memory.
CPU_ROW_BYTES_WITH_SUMS, GPU_ROW_BYTES_WITH_SUMS = 2**14, 2**15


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
    # If set, `forward` may return [its result, *gradients, a factor that still multiplies those].
    has_early_gradients = False
    private: Sequence[str] = ()  # the parameters that the operators have beside the function's
    remedy = "it is a gradient itself"  # ends the error for an argument that has no gradient

    def __init__(self, name: str, public_name: str) -> None:
        self.name = self.operator_name = public_name
        self.function: Any = FUNCTIONS[name]
        self.signature = signature_of(self.function, exported_name=public_name)
        self.prediction = self.function.prediction

    def forward(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        """The results. A rule may prepare for the gradients that are `likely_wanted`."""
        return [run(self.function, given, like_input=True)]

    def empty_results(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        """Empty tensors like the results, for a tracer. Here `given` holds the defaults too."""
        return [empty_like(given[self.prediction])]

    def kept(self, given: Arguments) -> list[str]:
        """The private arguments that a forward pass should leave for the backward pass."""
        x, axis = given[self.prediction], self._class_axis(given)
        if "shards" in given:  # so that the backward pass need not exchange them again
            return list(self.private)
        if not (self.private and type(axis) is int and -x.ndim <= axis < x.ndim):
            return []
        # A compiled graph serves any number of samples, and a guard on that would compile it again.
        if not is_dynamo_compiling() and x.numel() * x.element_size() < LEAST_BYTES_WITH_SUMS:
            return []
        least = CPU_ROW_BYTES_WITH_SUMS if x.is_cpu else GPU_ROW_BYTES_WITH_SUMS
        return ["sums"] if x.shape[axis] * x.element_size() >= least else []

    def _class_axis(self, given: Arguments) -> Any:
        axis = given.get("axis", -1)
        return -1 if axis is None and self.prediction == "logits" else axis

    def empty_kept(self, given: Arguments, name: str) -> Tensor:
        x = given[self.prediction]
        samples = values_shape(tuple(x.shape), self._class_axis(given))
        return x.new_empty((1, *samples, self.function.sums_width), dtype=torch.float64)

    def forward_and_keep(
        self, given: Arguments, likely_wanted: Sequence[str], kept: Sequence[str]
    ) -> Tensors:
        """Runs `forward`, and adds to `given` what the method `kept` has named."""
        given["sums_out"] = self.empty_kept(given, "sums")
        results = self.forward(given, likely_wanted)
        given["sums"] = given.pop("sums_out")
        return results

    def mean_divisor(self, given: Arguments) -> Any:
        return mean_divisor(self.function, given)

    def gradients(self, given: Arguments, wanted: Sequence[str], upstreams: Tensors) -> Tensors:
        """Checks that the wanted gradients exist, and has `backward` compute them."""
        missing = [name for name in wanted if name not in self.differentiable]
        if not missing:
            return self.backward(given, wanted, *upstreams)
        # torch.compile passes zeros for results that the loss does not use, which is no error.
        if any(each.any() for each in upstreams):
            raise NotImplementedError(
                f"{missing[0]} requires a gradient, but cyloss.torch.{self.name} has none for it; "
                + self.remedy
            )
        return [empty_like(given[name]).zero_() for name in wanted]

    def backward(self, given: Arguments, wanted: Sequence[str], *upstreams: Tensor) -> Tensors:
        """Computes the wanted gradients, from the upstream one of each differentiable result."""
        raise NotImplementedError

    def returned(self, results: Tensors) -> Any:
        """Puts the results in the form that the public function returns."""
        return results[0]


class Loss(Rule):
    """A loss, whose backward pass computes the gradient from the inputs.

    Only the inputs are saved, and the sums of a softmax over many classes. The upstream gradient,
    such as a mixed-precision loss scale, is multiplied in before the result is rounded to 16 bits.
    """

    remedy = "detach it"

    def __init__(self, name: str, public_name: str) -> None:
        super().__init__(name, public_name)
        self.differentiable = (self.prediction,)
        if self.prediction == "logits" and not self.function.is_elementwise:
            self.private = ("sums",)

    def forward(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        like_input = self.function.is_elementwise and given.get("reduction") == "none"
        return [
            run(self.function, given, like_input=like_input, expects_gradient=bool(likely_wanted))
        ]

    def empty_results(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        x = given[self.prediction]
        if given["reduction"] != "none":
            return [x.new_empty((), dtype=working_dtype(x))]
        if self.function.is_elementwise:
            return [empty_like(x)]
        return [_empty_values(x, given, -1 if given["axis"] is None else given["axis"])]

    def backward(self, given: Arguments, wanted: Sequence[str], *upstreams: Tensor) -> Tensors:
        given["grad_output"] = upstreams[0]
        return [run(self.function, given, "grad", like_input=True)]


class ModuleLoss(Loss):
    """A module's loss. Where autograd asks for more than a plain gradient, PyTorch's loss gives it.

    `pytorchs_loss` takes the same arguments as the function `name`.
    """

    def __init__(self, name: str, public_name: str, pytorchs_loss: Callable[..., Tensor]) -> None:
        super().__init__(name, public_name)
        self.pytorchs_loss = pytorchs_loss

    def pytorchs_gradients(self, given: Arguments, upstream: Tensor) -> Tensors:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = given["logits"].view_as(given["logits"])  # or its hooks would run twice
            loss = self.pytorchs_loss(**{**given, "logits": logits})
            return torch.autograd.grad(loss, logits, upstream, create_graph=create_graph)


class Softmax(Rule):
    """`softmax` and `log_softmax`, whose gradients are computed from their results."""

    differentiable, keeps_prediction, remedy = ("x",), False, "detach it"

    def backward(self, given: Arguments, wanted: Sequence[str], *upstreams: Tensor) -> Tensors:
        arguments = {**given, "y": given["x"], "grad_output": upstreams[0]}
        return [run(FUNCTIONS[f"{self.function.name}_grad"], arguments, like_input=True)]


class Sigmoid(Rule):
    """`sigmoid` and `log_sigmoid`.

    The binary cross entropy of logits against a target of 1 is `-log_sigmoid(x)`, and its Hessian
    is the derivative of the sigmoid. So that loss's kernels give both gradients.
    """

    differentiable = ("x",)

    def backward(self, given: Arguments, wanted: Sequence[str], *upstreams: Tensor) -> Tensors:
        loss = FUNCTIONS["binary_cross_entropy_with_logits"]
        arguments = {
            "logits": given["x"],
            "targets": 1,
            "reduction": "none",
            "grad_output": upstreams[0],
        }
        if self.function.name == "log_sigmoid":
            return [run(loss, arguments, "grad", like_input=True).neg_()]
        return run(loss, arguments, "grad_and_hess", like_input=True)[1:]


class LogSumExp(Rule):
    differentiable, private, remedy = ("x",), ("sums",), "detach it"

    def forward(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        results = run(self.function, given, like_input=False)
        return results if isinstance(results, list) else [results]

    def empty_results(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        count = 2 if given["return_sign"] else 1
        return [_empty_values(given["x"], given, given["axis"]) for _ in range(count)]

    def backward(self, given: Arguments, wanted: Sequence[str], *upstreams: Tensor) -> Tensors:
        return [run(self.function, {**given, "grad_output": upstreams[0]}, like_input=True)]

    def returned(self, results: Tensors) -> Any:
        return tuple(results) if len(results) == 2 else results[0]


class Scores(Rule):
    """`label_scores`, whose log-probabilities and entropies have gradients. Its ranks do not."""

    differentiable: Sequence[str] = ("logits",)
    private: Sequence[str] = ("sums",)
    differentiable_results, remedy = 2, "detach it"

    def forward(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        return run(self.function, given, like_input=False)

    def _empty_log_prob(self, given: Arguments) -> Tensor:
        return _empty_values(given["logits"], given, -1)

    def empty_results(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        values = self._empty_log_prob(given)
        return [values, torch.empty_like(values), torch.empty_like(values, dtype=torch.int64)]

    def backward(self, given: Arguments, wanted: Sequence[str], *upstreams: Tensor) -> Tensors:
        given.update(zip(SCORE_UPSTREAMS, upstreams))
        return [run(self.function, given, "grad", like_input=True)]

    def returned(self, results: Any) -> Any:
        return LabelScores(*results)  # PyTorch 2.8 cannot compile `_make`


class OnLayer(Rule):
    """What the linear functions share. On a GPU, the forward pass keeps the logits if they fit."""

    differentiable: Sequence[str] = ("hidden", "weight", "bias")
    private: Sequence[str] = ("sums", KEPT, "autocast")
    remedy = "detach it"

    def kept(self, given: Arguments) -> list[str]:
        hidden, weight = given["hidden"], given["weight"]
        is_layer = isinstance(weight, Tensor) and weight.ndim == 2 and hidden.ndim  # or it raises
        if not (is_layer and _chunk_sizes.is_on_gpu(hidden)):
            return []
        if not fits_one_chunk(given, weight.requires_grad):
            return []
        is_wide = weight.shape[0] * product_dtype(given).itemsize >= GPU_ROW_BYTES_WITH_SUMS
        return [KEPT, "sums"] if is_wide and "shards" not in given else [KEPT]

    def empty_kept(self, given: Arguments, name: str) -> Tensor:
        if name == "sums":
            return super().empty_kept(given, name)
        dtype = product_dtype(given)
        shape = row_count(given), pitch_of(given["weight"].shape[0], dtype)
        return given["hidden"].new_empty(shape, dtype=dtype)

    def forward_and_keep(
        self, given: Arguments, likely_wanted: Sequence[str], kept: Sequence[str]
    ) -> Tensors:
        given[KEPT] = self.empty_kept(given, KEPT)
        given[KEPT][:, len(given["weight"]) :].zero_()  # no kernel writes the padding
        if "sums" in kept:
            return super().forward_and_keep(given, (), kept)
        return self.forward(given, ())

    def mean_divisor(self, given: Arguments) -> Any:
        return layer_divisor(self.function, given)

    def _layer_gradients(self, given: Arguments, wanted: Sequence[str]) -> Tensors:
        _, gradients, factor = run_layer(self.function, given, "grad", wanted)
        return [scaled(each, factor, given[name].dtype) for name, each in zip(wanted, gradients)]


class LinearScores(OnLayer, Scores):
    """`linear_label_scores`."""

    def forward(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        return run_layer(self.function, given, "", ()).values

    def _empty_log_prob(self, given: Arguments) -> Tensor:
        return given["hidden"].new_empty(given["labels"].shape, dtype=layer_dtype(given))

    def backward(self, given: Arguments, wanted: Sequence[str], *upstreams: Tensor) -> Tensors:
        return self._layer_gradients(given | dict(zip(SCORE_UPSTREAMS, upstreams)), wanted)


class LinearLoss(OnLayer):
    """`linear_cross_entropy`.

    For a mean or a sum whose logits are not kept, the forward pass computes the gradients too. That
    saves a matrix product, and the backward pass only multiplies them by the upstream gradient.
    """

    has_early_gradients = True

    def _early(self, given: Arguments, likely_wanted: Sequence[str]) -> Sequence[str]:
        """The gradients that the forward pass computes: all the likely ones, or none."""
        if given.get("reduction") == "none" or not {*likely_wanted} <= {*self.differentiable}:
            return ()
        hidden, weight = given["hidden"], given["weight"]
        if "hidden" not in likely_wanted or not (isinstance(weight, Tensor) and weight.ndim):
            return likely_wanted
        # If d_hidden must wait in a wider dtype than its own, that copy must be small: at most
        # WIDENED_BYTES, and at most a byte per logit.
        dtype = early_dtype(given, "hidden")
        if dtype == hidden.dtype or not hidden.ndim:
            return likely_wanted
        is_small = dtype.itemsize * hidden.numel() <= WIDENED_BYTES
        is_narrow = dtype.itemsize * hidden.shape[-1] <= class_count(given)
        return likely_wanted if is_small and is_narrow else ()

    def forward(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        early = self._early(given, likely_wanted)
        if not early:
            return run_layer(self.function, given, "", ()).values
        (loss,), gradients, factor = run_layer(self.function, given, "value_and_grad", early)
        factor = loss.new_ones((), dtype=torch.float64) if factor is None else factor
        return [loss, *gradients, factor]

    def empty_results(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        hidden = given["hidden"]
        shape = given["labels"].shape if given["reduction"] == "none" else ()
        early = [
            torch.empty_like(given[name], dtype=early_dtype(given, name))
            for name in self._early(given, likely_wanted)
        ]
        factor = [hidden.new_empty((), dtype=torch.float64)] if early else []
        return [hidden.new_empty(shape, dtype=layer_dtype(given)), *early, *factor]

    def backward(self, given: Arguments, wanted: Sequence[str], *upstreams: Tensor) -> Tensors:
        return self._layer_gradients({**given, "grad_output": upstreams[0]}, wanted)


_RULES = {
    **dict.fromkeys(["softmax", "log_softmax"], Softmax),
    **dict.fromkeys(["sigmoid", "log_sigmoid"], Sigmoid),
    **dict.fromkeys(["softmax_grad", "log_softmax_grad"], Rule),
    "logsumexp": LogSumExp,
    "label_scores": Scores,
    "linear_cross_entropy": LinearLoss,
    "linear_label_scores": LinearScores,
}


def rule_for(name: str, public_name: str) -> Rule:
    """The rule for a function. One that is not listed above is an ordinary loss."""
    return _RULES.get(name, Loss)(name, public_name)
