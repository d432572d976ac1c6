"""Declares the linear functions, and puts their checks, outputs and loop together for NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from cyloss._api.function import FUNCTIONS, METHODS, Function, Outline, placeholder
from cyloss._api.plain_functions import LabelScores, with_named_upstreams
from cyloss._api.public import publish
from cyloss._api.signature import Arguments
from cyloss._linear.call import Layer, LinearCall, checked_call
from cyloss._linear.chunks import ChunkLoop
from cyloss._linear.library import Library
from cyloss._linear.outputs import Gradients, Output
from cyloss._linear.rows import flat, run_rows_that_count

if TYPE_CHECKING:
    from collections.abc import Collection

    from cyloss._api.types import Array, LayerGradients, Loss, P, Reduction, Scores, ScoreUpstreams


class LinearFunction(Function):
    """A function with no kernel of its own: it calls `on_logits` for each chunk."""

    def __init__(self, declaration: Callable[..., Any], on_logits: Function) -> None:
        super().__init__(declaration, on_logits.operation)
        self.on_logits, self.differentiable = on_logits, list(Layer._fields)
        self.methods = [method for method in on_logits.methods if method != "grad_and_hess"]

    def checked(self, given: Arguments) -> LinearCall:
        arguments = {**self.signature.defaults, **self.with_divisor_on_host(given)[0]}
        return checked_call(self.on_logits, arguments)

    def outline(self, given: Arguments) -> Outline:
        return self.checked(given).outline

    def mean_divisor(self, given: Arguments, lender: object = None) -> Any:
        return self.checked(given).mean_divisor()

    def run(self, given: Arguments, method: str = "", lender: object = None) -> Any:
        if method and not self.is_loss:
            given = with_named_upstreams(given)
        call, out = self.checked(given).with_shared_divisor(), given.get("out")
        wants_value, wants_gradient, _ = METHODS[method]
        if out is not None and call.is_reduced and not wants_gradient:
            raise ValueError("out was given, but a reduced loss is a float; use reduction='none'")
        values, arrays = [], []
        for dtype in call.value_dtypes() if wants_value else ():
            like = placeholder(call.outline.values_shape, dtype)
            values.append(Output("out", None if wants_gradient else out, like, dtype))
            arrays.append(flat(values[-1].allocate(dtype, call.inputs())))
        gradients = Gradients(call, out) if wants_gradient else None

        library = Library(call.outline.working_dtype)
        wanted = gradients.arrays if gradients else Layer(None, None, None)
        value = run_rows_that_count(ChunkLoop(call, method, library, arrays, wanted))
        with np.errstate(all="ignore"):  # a gradient may overflow a 16-bit dtype
            if values:
                results = [each.delivered() for each in values]
                value = results[0] if self.is_loss else LabelScores(*results)
            if gradients is None:
                return value
            return (value, gradients.delivered()) if wants_value else gradients.delivered()


def _linear_loss(declaration: Callable[P, None]) -> Loss[P, LayerGradients]:
    return publish(LinearFunction(declaration, FUNCTIONS["softmax_cross_entropy"]))


def _linear_scores(declaration: Callable[P, None]) -> Scores[P, LabelScores, LayerGradients]:
    return publish(LinearFunction(declaration, FUNCTIONS["label_scores"]))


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
    time. On the CPU, rows that are ignored or have a weight of 0 are skipped.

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


@_linear_scores
def linear_label_scores(
    hidden: Array,
    weight: Array,
    labels: Array,
    /,
    bias: Array | None = None,
    *,
    ignore_index: int | None = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    grad_output: ScoreUpstreams | None = None,
    wrt: Collection[str] = ("hidden", "weight", "bias"),
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """The `label_scores` of a linear layer's output, without holding all the logits at once.

    It is `label_scores(hidden @ weight.T + bias, labels)`, computed a chunk of rows at a time. Its
    gradient is the tuple `(d_hidden, d_weight, d_bias)`, as for `linear_cross_entropy`.

    Returns
    -------
    The named tuple `(log_prob, entropy, rank)`, each in the shape of `labels`.

    Examples
    --------
    >>> import cyloss
    >>> layer = [[2.0]], [[1.0], [3.0]], [1], [4.0, 0.0]
    >>> cyloss.linear_label_scores(*layer).log_prob.round(4).tolist()
    [-0.6931]
    >>> d_hidden, _, _ = cyloss.linear_label_scores.grad(*layer, grad_output=(1.0, 0.01))
    >>> d_hidden.tolist()
    [[1.0]]
    """
