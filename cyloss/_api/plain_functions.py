"""Declares the functions that are not losses. public.py makes them callable."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from cyloss._api.function import Function
from cyloss._api.public import array_function, function_with_sign, publish

if TYPE_CHECKING:
    from cyloss._api.signature import Arguments
    from cyloss._api.types import Array, ArrayFunction, Axes, Floats, P, Ranks


@array_function
def log_softmax(
    x: Array,
    axis: Axes = -1,
    *,
    temperature: float = 1.0,
    shift_floor: float | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """The logarithm of the softmax: `x - log(sum(exp(x)))` along `axis`.

    Examples
    --------
    >>> import cyloss
    >>> cyloss.log_softmax([0.0, -1000.0]).tolist()
    [0.0, -1000.0]
    """


@array_function
def log_softmax_grad(
    y: Array,
    grad_output: Array,
    axis: Axes = -1,
    *,
    temperature: float = 1.0,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """The gradient with respect to `x` of `y = log_softmax(x)`, computed from `y`.

    It is `(grad_output - exp(y) * sum(grad_output)) / temperature`. Pass the `axis` and the
    `temperature` that gave `y`.

    Examples
    --------
    >>> import cyloss
    >>> cyloss.log_softmax_grad(cyloss.log_softmax([0.0, 0.0]), [1, 0]).round(6).tolist()
    [0.5, -0.5]
    """


@array_function
def softmax(
    x: Array,
    axis: Axes = -1,
    *,
    temperature: float = 1.0,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Probabilities from logits: `exp(x) / sum(exp(x))` along `axis`.

    Examples
    --------
    >>> import cyloss
    >>> cyloss.softmax([1000.0, 1000.0, float("-inf")]).tolist()
    [0.5, 0.5, 0.0]
    """


@array_function
def softmax_grad(
    y: Array,
    grad_output: Array,
    axis: Axes = -1,
    *,
    temperature: float = 1.0,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """The gradient with respect to `x` of `y = softmax(x)`, computed from `y`.

    It is `y * (grad_output - sum(grad_output * y)) / temperature`. Pass the `axis` and the
    `temperature` that gave `y`.

    Examples
    --------
    >>> import cyloss
    >>> cyloss.softmax_grad([0.5, 0.5], [1, 0]).tolist()
    [0.25, -0.25]
    """


@function_with_sign
def logsumexp(
    x: Array,
    axis: Axes = -1,
    *,
    weights: Array | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """`log(sum(weights * exp(x)))` along `axis`, without overflow.

    A weight of 0 drops its term.

    Returns
    -------
    An array in the shape of `x` without the summed axes, with NaN for a negative sum. With
    `return_sign`, a pair of such arrays: the logarithm of each sum's magnitude, and its sign.

    Examples
    --------
    >>> import cyloss
    >>> cyloss.logsumexp([[1000.0, 1000.0]]).round(6).tolist()
    [1000.693147]
    >>> [float(each) for each in cyloss.logsumexp([0.0, 0.0], weights=[1, -2], return_sign=True)]
    [0.0, -1.0]
    """


@array_function
def sigmoid(x: Array, *, out: Any = None, device: str | None = None, stream: Any = None) -> None:
    """The logistic function of each element: `1 / (1 + exp(-x))`.

    Examples
    --------
    >>> import cyloss
    >>> cyloss.sigmoid([-1000.0, 0.0, 1000.0]).tolist()
    [0.0, 0.5, 1.0]
    """


@array_function
def log_sigmoid(
    x: Array, *, out: Any = None, device: str | None = None, stream: Any = None
) -> None:
    """The logarithm of the sigmoid of each element: `-log(1 + exp(-x))`.

    Examples
    --------
    >>> import cyloss
    >>> [f"{y:.4g}" for y in cyloss.log_sigmoid([-1000.0, 0.0, 100.0])]
    ['-1000', '-0.6931', '-3.72e-44']
    """


class LabelScores(NamedTuple):
    """What `label_scores` returns. Each array has the shape of the labels."""

    log_prob: Floats
    entropy: Floats
    rank: Ranks


class _ScoresFunction(Function):
    def run(self, given: Arguments, method: str = "") -> LabelScores:
        return LabelScores(*super().run(given))


def _scores_function(declaration: Callable[P, None]) -> ArrayFunction[P, LabelScores]:
    return publish(_ScoresFunction(declaration))


@_scores_function
def label_scores(
    logits: Array,
    labels: Array,
    /,
    *,
    axis: int | None = None,
    ignore_index: int | None = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    device: str | None = None,
    stream: Any = None,
) -> None:
    """Each sample's log-probability of its label, its entropy, and its label's rank.

    The rank is the label's place in a stable descending sort of the logits, from 0, so
    `0 <= rank < k` is a top-k hit.

    Returns
    -------
    The named tuple `(log_prob, entropy, rank)`, each in the shape of `labels`. An ignored sample
    gives `(0, 0, -1)`, and one whose softmax is undefined gives `(nan, nan, -1)`.

    Examples
    --------
    >>> import cyloss
    >>> scores = cyloss.label_scores([[5.0, 5.0], [0.0, 9.0]], [1, -100])
    >>> scores.log_prob.round(4).tolist(), scores.rank.tolist()
    ([-0.6931, 0.0], [1, -1])
    """
