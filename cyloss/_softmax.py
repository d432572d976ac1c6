"""The softmax functions: their signatures and documentation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cyloss._backends import BACKENDS
from cyloss._plan import plain_function

if TYPE_CHECKING:
    from cyloss._types import Array


def log_softmax(
    x: Array,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    shift_floor: float | None = None,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
    """`z - log(sum(exp(z)))` along `axis`, where `z = max(x - max(x), shift_floor)`.

    `x` is first divided by `temperature`.

    >>> import cyloss
    >>> cyloss.log_softmax([0.0, -1000.0]).tolist()
    [0.0, -1000.0]
    """
    plan = plain_function("log_softmax", x, axis, out, device, stream, (shift_floor, temperature))
    return BACKENDS[plan.on_gpu](plan)


def log_softmax_grad(
    y: Array,
    grad_output: Array,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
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


def softmax(
    x: Array,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, where `x` is first divided by `temperature`.

    >>> import cyloss
    >>> cyloss.softmax([1000.0, 1000.0, float("-inf")]).tolist()
    [0.5, 0.5, 0.0]
    """
    plan = plain_function("softmax", x, axis, out, device, stream, (temperature,))
    return BACKENDS[plan.on_gpu](plan)


def softmax_grad(
    y: Array,
    grad_output: Array,
    axis: int = -1,
    *,
    temperature: float = 1.0,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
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


def logsumexp(
    x: Array,
    axis: int = -1,
    *,
    keepdims: bool = False,
    out: Any = None,
    device: str | None = None,
    stream: Any = None,
) -> Any:
    """`log(sum(exp(x)))` along `axis`, which `keepdims` keeps with length 1.

    >>> import cyloss
    >>> cyloss.logsumexp([[1000.0, 1000.0]]).round(6).tolist()
    [1000.693147]
    """
    plan = plain_function("logsumexp", x, axis, out, device, stream, (), keepdims=keepdims)
    return BACKENDS[plan.on_gpu](plan)
