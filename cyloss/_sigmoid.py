"""The sigmoid and its logarithm: their signatures and documentation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cyloss._backends import BACKENDS, on_either_device
from cyloss._plan import elementwise_function

if TYPE_CHECKING:
    from cyloss._types import Array, Floats


@on_either_device
def sigmoid(x: Array, *, out: Any = None, device: str | None = None, stream: Any = None) -> Floats:
    """`1 / (1 + exp(-x))` of each element.

    >>> import cyloss
    >>> cyloss.sigmoid([-1000.0, 0.0, 1000.0]).tolist()
    [0.0, 0.5, 1.0]
    """
    plan = elementwise_function("sigmoid", x, out, device, stream)
    return BACKENDS[plan.on_gpu](plan)


@on_either_device
def log_sigmoid(
    x: Array, *, out: Any = None, device: str | None = None, stream: Any = None
) -> Floats:
    """`-log(1 + exp(-x))` of each element.

    >>> import cyloss
    >>> [f"{y:.4g}" for y in cyloss.log_sigmoid([-1000.0, 0.0, 100.0])]
    ['-1000', '-0.6931', '-3.72e-44']
    """
    plan = elementwise_function("log_sigmoid", x, out, device, stream)
    return BACKENDS[plan.on_gpu](plan)
