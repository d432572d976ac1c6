"""Declares `linear_cross_entropy`, and puts its checks, outputs and loop together."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from cyloss._interface import (
    METHODS,
    Arguments,
    Function,
    Outline,
    placeholder,
    publish,
    single_number,
)
from cyloss._linear.call import Layer, LinearCall, checked_call
from cyloss._linear.chunks import run_chunks
from cyloss._linear.outputs import Gradients, Output

if TYPE_CHECKING:
    from collections.abc import Collection

    from cyloss._interface import Array, LayerGradients, Loss, P, Reduction


class _LinearLoss(Function):
    """A loss with no kernel of its own: it calls `softmax_cross_entropy` on each chunk."""

    def __init__(self, declaration: Callable[..., Any]) -> None:
        super().__init__(declaration, "softmax_cross_entropy")
        self.differentiable = list(Layer._fields)
        self.methods.remove("grad_and_hess")

    def _checked(self, given: Arguments) -> LinearCall:
        return checked_call({**self.signature.defaults, **self.with_divisor_on_host(given)[0]})

    def outline(self, given: Arguments) -> Outline:
        return self._checked(given).outline

    def mean_divisor(self, given: Arguments) -> Any:
        return self._checked(given).mean_divisor()

    def run(self, given: Arguments, method: str = "") -> Any:
        call, (wants_value, wants_gradient, _) = self._checked(given), METHODS[method]
        out, options, working = given.get("out"), call.options, call.outline.working_dtype
        divisor = call.mean_divisor()  # under every reduction, because it checks the labels
        if call.outline.divisor_inputs:  # with labels, any mean that has no normalizer
            options["normalizer"] = divisor
        else:
            options["normalizer"] = single_number("normalizer", options["normalizer"])
        losses = None
        if wants_value and options["reduction"] == "none":
            like = placeholder(call.outline.values_shape, working)
            losses = Output("out", None if wants_gradient else out, like, working)
        elif out is not None and not wants_gradient:
            raise ValueError("out was given, but a reduced loss is a float; use reduction='none'")
        gradients = Gradients(call, out) if wants_gradient else None

        with np.errstate(all="ignore"):  # NaN and overflow are results, as in every other loss
            values = losses.allocate(working, call.inputs()) if losses else None
            value: Any = run_chunks(call, values, gradients)
            if losses:
                value = losses.delivered()
                value = value[()] if losses.out is None and not value.ndim else value
            if gradients is None:
                return value
            return (value, gradients.delivered()) if wants_value else gradients.delivered()


def _linear_loss(declaration: Callable[P, None]) -> Loss[P, LayerGradients]:
    return publish(_LinearLoss(declaration))


@_linear_loss
def linear_cross_entropy(
    hidden: Array,
    weight: Array,
    labels: Array,
    /,
    bias: Array | None = None,
    *,
    ignore_index: int | None = -100,
    class_weight: Array | None = None,
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
    sample_weight: Array | None = None,
    normalizer: Array | None = None,
    grad_output: Array | None = None,
    wrt: Collection[str] = ("hidden", "weight", "bias"),
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Softmax cross entropy of a linear layer's output, without holding all the logits at once.

    It is `softmax_cross_entropy(hidden @ weight.T + bias, labels)`, computed a chunk of rows at a
    time on the CPU. Rows that are ignored or have a weight of 0 are skipped.

    Its gradient is the tuple `(d_hidden, d_weight, d_bias)`. An item is None if `wrt` does not name
    it, and so is `d_bias` if there is no bias.

    Examples
    --------
    >>> import cyloss
    >>> loss, (d_hidden, d_weight, d_bias) = cyloss.linear_cross_entropy.value_and_grad(
    ...     [[2.0]], [[1.0], [3.0]], [1], [4.0, 0.0]
    ... )
    >>> round(loss, 6), d_hidden.tolist(), d_weight.tolist(), d_bias.tolist()
    (0.693147, [[-1.0]], [[1.0], [-1.0]], [0.5, -0.5])
    """
