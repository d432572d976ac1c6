"""Completes the docstrings of the public functions, so that each parameter is described once.

A declaration's own docstring says what it computes, and ends with its examples. This module adds
the sections on parameters and results, for NumPy, PyTorch and Dask alike.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cyloss._api.function import Function
    from cyloss._api.signature import Signature

_PARAMETERS = {
    "alpha": "The weight of positives, in [0, 1]; negatives get `1 - alpha`. It may be an array\n"
    "with one for each class of the last axis. None gives both a weight of 1.",
    "axis": "The class axis. By default it is the last, unless the shapes leave room for doubt.",
    "background": "The label that means no class, which makes `targets` hold a label for each\n"
    "row. For C classes, 0 numbers them 1..C, and C numbers them 0..C-1.",
    "beta": "Which divergence to take, in [0, 1].",
    "bias": "The layer's bias, of shape `(classes,)`.",
    "class_weight": "A weight for each class. With labels, a mean divides by the sum of the\n"
    "labels' weights.",
    "device": '"cpu", "cuda" or "cuda:1". By default the call runs where its first array is.',
    "fg_num": "The number of foreground samples. It is short for `normalizer=max(fg_num, 1)`.",
    "gamma": "The focusing exponent, 0 or more.",
    "grad_output": "The upstream gradient, which multiplies the gradient: a scalar or, with\n"
    '`reduction="none"`, an array that broadcasts to the shape of the losses.',
    "hidden": "The layer's input, of shape `(..., width)`.",
    "ignore_index": "A sample with this label does not count. None keeps every sample.",
    "keepdims": "Whether the result keeps the summed axes, with length 1.",
    "label_smoothing": "The share of each target, in [0, 1], to spread evenly over the classes.",
    "labels": "A class for each sample, from 0. Its shape is the prediction's without the class\n"
    "axis, or with length 1 there.",
    "log_floor": "The least value that a logarithm may take: at most 0, or None for no floor.",
    "log_probabilities": "Logarithms of probabilities, with the classes along `axis`.",
    "logits": "Unnormalised scores, with the classes along `axis`. `-inf` masks a class.",
    "normalizer": "A number to divide by under any reduction, in place of a mean's own divisor.",
    "out": "An array to write the result into, in place of a new one.",
    "pos_weight": "A factor for the positive term only. It broadcasts to the logits.",
    "probabilities": "Probabilities, with the classes along `axis`.",
    "reduction": '"mean", "sum", or "none" for the separate losses.',
    "return_sign": "Whether to return the sign of each sum too.",
    "sample_weight": "A weight or mask for each sample. A mean divides by the sum of the weights.",
    "shift_floor": "The least value that `x - max(x)` may take: at most 0, or None for no floor.",
    "softcap": "If given, each logit `x` becomes `softcap * tanh(x / softcap)`, after the\n"
    "temperature is applied.",
    "stream": "A CUDA stream to enqueue the work on. The call then returns without waiting.",
    "targets": "Either a label for each sample, in the prediction's shape without the class axis,\n"
    "or a probability for each class, in the prediction's shape.",
    "teacher_logits": "The teacher's logits or log-probabilities, in the shape of `logits`.",
    "temperature": "A positive number that divides the logits.",
    "weights": "A factor for each term, which may be negative. It broadcasts to `x`.",
    "wrt": 'Which gradients to compute, among "hidden", "weight" and "bias".',
    "x": "An array of any shape.",
    "y": "The result of the forward function.",
    "z_loss": "Each sample that counts also costs `z_loss * logsumexp(logits) ** 2`.",
}
# Where a parameter means something else: in a kind of function, or in one function.
_OF_ELEMENTWISE = {
    "ignore_index": "An element with this target, such as 255 or NaN, does not count.",
    "label_smoothing": "The share of the way to 1/2 by which each target is moved, in [0, 1].",
    "logits": "Unnormalised scores, of any shape.",
    "probabilities": "Probabilities, of any shape.",
    "sample_weight": "A weight or mask with the prediction's first axes. A mean divides by the\n"
    "sum of the weights. It cannot be combined with `weight`.",
    "targets": "Numbers in [0, 1], in the prediction's shape.",
    "weight": "A factor that broadcasts to the prediction. It leaves a mean's divisor alone.",
}
_OF_SOFTMAX_FAMILY = {
    "axis": "The axis to work along, a tuple of axes, or None for the whole array.",
    "grad_output": "The gradient with respect to `y`, in the shape of `y`.",
    "temperature": "A positive number that divides `x`.",
}
_OF_SCORES = {
    "grad_output": "The pair `(d_log_prob, d_entropy)` of upstream gradients. Each broadcasts to\n"
    "the shape of `labels`, may be negative, and may be None for 0.",
}
_OF_LAYER = {
    "weight": "The layer's weight, of shape `(classes, width)`.",
    "labels": "A class for each row of `hidden`, from 0.",
    "device": 'None or "cpu". For a GPU, use the function of this name in `cyloss.torch`.',
    "stream": "None, since this function runs on the CPU.",
}
_OF_FUNCTION = {
    "softmax_kl_divergence": {"targets": "Probabilities, in the shape of `logits`."},
    "label_scores": _OF_SCORES,
    "linear_cross_entropy": _OF_LAYER,
    "linear_label_scores": {**_OF_SCORES, **_OF_LAYER},
}
_METHOD_SUMMARIES = {
    "grad": "The gradient of `{0}` with respect to `{1}`.",
    "value_and_grad": "`{0}` and its gradient with respect to `{1}`, computed together.",
    "grad_and_hess": "The gradient of `{0}` and the exact diagonal of its Hessian.",
}
_METHOD_RESULTS = {
    "grad": "The gradient, in the shape of `{1}`.",
    "value_and_grad": "The pair `(loss, gradient)`. `out` receives the gradient.",
    "grad_and_hess": "The pair `(gradient, hessian)`, each in the shape of `{1}`. `out` is a pair.",
}
# A valid value for each required parameter, for the examples of `torch` and `dask`.
EXAMPLE_INPUTS = {
    **dict.fromkeys(["hidden", "logits", "x"], [[2.0, 0.0, -1.0], [0.5, 1.5, 0.0]]),
    **dict.fromkeys(["probabilities", "y"], [[0.5, 0.25, 0.25], [0.1, 0.2, 0.7]]),
    **dict.fromkeys(["grad_output", "targets"], [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]),
    "labels": [0, 2],
    "log_probabilities": [[-0.7, -1.4, -1.4], [-2.3, -1.6, -0.4]],
    "teacher_logits": [[3.0, 1.0, 0.0], [0.0, 2.0, 1.0]],
    "weight": [[0.5, 0.0, 1.0], [1.0, -1.0, 0.0], [0.0, 2.0, 0.5]],
}
_RETURNS, _EXAMPLES = "Returns\n-------\n", "Examples\n--------\n"


@functools.cache
def _entries(function: Function) -> dict[str, str]:
    """The text for each parameter of a function, which its methods and wrappers share."""
    texts = {**_PARAMETERS, **_OF_FUNCTION.get(function.name, {})}
    if function.is_elementwise:
        texts.update(_OF_ELEMENTWISE)
    elif function.prediction in ("x", "y"):
        texts.update(_OF_SOFTMAX_FAMILY)
    names = function.signature.parameters
    return {name: f"{name}\n{texts[name]}".replace("\n", "\n    ") for name in names}


def _usual_result(function: Function) -> str:
    if not function.is_loss:
        return f"An array in the shape of `{function.prediction}`."
    each = "element" if function.is_elementwise else "sample"
    return f'The mean or the sum or, with `reduction="none"`, an array of each {each}\'s loss.'


def docstring_of(
    function: Function, method: str, signature: Signature, note: str = "", example: str = ""
) -> str:
    """The whole docstring of a function or method. A wrapper adds its own `note` and `example`."""
    if method:
        names = function.name, "`, `".join(function.differentiable)
        description = _METHOD_SUMMARIES[method].format(*names)
        result, own_example = _METHOD_RESULTS[method].format(*names), ""
    else:
        text = (function.declaration.__doc__ or "").replace("\n    ", "\n")
        text, _, own_example = text.partition(_EXAMPLES)
        description, _, result = text.partition(_RETURNS)
    example = example or own_example.strip()
    sections = [
        description.strip(),
        note,
        "Parameters\n----------\n"
        + "\n".join(map(_entries(function).__getitem__, signature.parameters)),
        _RETURNS + (result.strip() or _usual_result(function)),
        example and _EXAMPLES + example,
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
