"""The softmax functions: their signatures and documentation.

`axis` is one axis, a tuple of them, or None for the whole array.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, cast

from cyloss._backends import BACKENDS, on_either_device
from cyloss._plan import plain_function

if TYPE_CHECKING:
    from cyloss._types import Array, Axes, Floats, LogSumExp, P


@on_either_device
def log_softmax(
    x: Array,
    axis: Axes = -1,
    *,
    temperature: float = 1.0,
    shift_floor: float | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Floats:
    """`z - log(sum(exp(z)))` along `axis`, where `z = max(x - max(x), shift_floor)`.

    `x` is first divided by `temperature`.

    >>> import cyloss
    >>> cyloss.log_softmax([0.0, -1000.0]).tolist()
    [0.0, -1000.0]
    """
    plan = plain_function("log_softmax", x, axis, out, device, stream, (shift_floor, temperature))
    return BACKENDS[plan.on_gpu](plan)


@on_either_device
def log_softmax_grad(
    y: Array,
    grad_output: Array,
    axis: Axes = -1,
    *,
    temperature: float = 1.0,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Floats:
    """The gradient through `y = log_softmax(x)`: `grad_output - exp(y) * sum(grad_output)`.

    Give it the same `temperature`, which divides the result.

    >>> import cyloss
    >>> cyloss.log_softmax_grad(cyloss.log_softmax([0.0, 0.0]), [1, 0]).round(6).tolist()
    [0.5, -0.5]
    """
    plan = plain_function(
        "log_softmax_grad", y, axis, out, device, stream, (temperature,), grad_output=grad_output
    )
    return BACKENDS[plan.on_gpu](plan)


@on_either_device
def softmax(
    x: Array,
    axis: Axes = -1,
    *,
    temperature: float = 1.0,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Floats:
    """`exp(x) / sum(exp(x))` along `axis`, where `x` is first divided by `temperature`.

    >>> import cyloss
    >>> cyloss.softmax([1000.0, 1000.0, float("-inf")]).tolist()
    [0.5, 0.5, 0.0]
    """
    plan = plain_function("softmax", x, axis, out, device, stream, (temperature,))
    return BACKENDS[plan.on_gpu](plan)


@on_either_device
def softmax_grad(
    y: Array,
    grad_output: Array,
    axis: Axes = -1,
    *,
    temperature: float = 1.0,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Floats:
    """The gradient through `y = softmax(x)`: `y * (grad_output - sum(grad_output * y))`.

    Give it the same `temperature`, which divides the result.

    >>> import cyloss
    >>> cyloss.softmax_grad([0.5, 0.5], [1, 0]).tolist()
    [0.25, -0.25]
    """
    plan = plain_function(
        "softmax_grad", y, axis, out, device, stream, (temperature,), grad_output=grad_output
    )
    return BACKENDS[plan.on_gpu](plan)


def _with_optional_sign(function: Callable[P, Any]) -> LogSumExp[P]:
    """As `on_either_device`, with the pair that `return_sign` gives for type checkers."""
    return cast("LogSumExp[P]", on_either_device(function))


@_with_optional_sign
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
) -> Any:
    """`log(sum(weights * exp(x)))` along `axis`, which `keepdims` keeps with length 1.

    `weights` broadcasts to `x`, and a weight of 0 drops its term. A negative sum gives NaN, unless
    `return_sign` asks for a pair: the logarithm of the sum's size, and its sign.

    >>> import cyloss
    >>> cyloss.logsumexp([[1000.0, 1000.0]]).round(6).tolist()
    [1000.693147]
    >>> [float(each) for each in cyloss.logsumexp([0.0, 0.0], weights=[1, -2], return_sign=True)]
    [0.0, -1.0]
    """
    plan = plain_function(
        "logsumexp", x, axis, out, device, stream, (),
        weights=weights, keepdims=keepdims, return_sign=return_sign,
    )  # fmt: skip
    return BACKENDS[plan.on_gpu](plan)


def logsumexp_grad(
    x: Array,
    grad_output: Array,
    axis: Axes = -1,
    *,
    weights: Array | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
    """The gradient through `logsumexp`, for `cyloss.torch`. `grad_output` has its value's shape."""
    plan = plain_function(
        "logsumexp", x, axis, out, device, stream, (),
        grad_output=grad_output, weights=weights, keepdims=keepdims, return_sign=return_sign,
    )  # fmt: skip
    return BACKENDS[plan.on_gpu](plan)
