"""Declares the functions that are not losses. public.py makes them callable."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from cyloss._api.function import Function, Lender, Outline
from cyloss._api.public import array_function, function_with_sign, publish
from cyloss._api.signature import SCORE_UPSTREAMS

if TYPE_CHECKING:
    from cyloss._api.signature import Arguments
    from cyloss._api.types import Array, Axes, Floats, P, Ranks, Scores, ScoreUpstreams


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


def with_named_upstreams(given: Arguments) -> Arguments:
    """Replaces the pair in `grad_output` by the arguments `d_log_prob` and `d_entropy`."""
    if SCORE_UPSTREAMS[0] in given:
        return given
    given = dict(given)
    pair = given.pop("grad_output", None)
    if not isinstance(pair, tuple) or len(pair) != 2:
        held = f"has {len(pair)} items" if isinstance(pair, tuple) else "is no tuple"
        raise TypeError(
            f"grad_output {'is missing' if pair is None else held}; "
            "expected (d_log_prob, d_entropy), each a number, an array or None"
        )
    return given | {name: 0.0 if x is None else x for name, x in zip(SCORE_UPSTREAMS, pair)}


class _ScoresFunction(Function):
    """`label_scores`, whose gradient is an operation of its own."""

    def __init__(self, declaration: Callable[..., Any]) -> None:
        super().__init__(declaration)
        self.methods.append("grad")
        self._gradient = Function(declaration, "label_scores_grad")

    def run(self, given: Arguments, method: str = "", lender: Lender | None = None) -> Any:
        if method or SCORE_UPSTREAMS[0] in given:
            return self._gradient.run(with_named_upstreams(given), "", lender)
        scores = super().run(given, "", lender)
        return scores and LabelScores(*scores)  # a call that only stores its sums gives None

    def outline(self, given: Arguments) -> Outline:
        is_gradient = SCORE_UPSTREAMS[0] in given
        return self._gradient.outline(given) if is_gradient else super().outline(given)


def _scores_function(declaration: Callable[P, None]) -> Scores[P, LabelScores, Floats]:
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
    grad_output: ScoreUpstreams | None = None,
    out: Any = None,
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
    >>> cyloss.label_scores.grad([[5.0, 5.0]], [1], grad_output=(2.0, None)).tolist()
    [[-1.0, 1.0]]
    """
