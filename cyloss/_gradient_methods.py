"""Makes a loss, with its gradient methods, out of the one function that spells its signature."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Callable, cast

from cyloss._backends import BACKENDS, number_on_host
from cyloss._keywords import refuse_unknown_keywords
from cyloss._plan import OPERATIONS

if TYPE_CHECKING:
    from cyloss._plan import Plan
    from cyloss._types import Floats, Loss, LossWithHessian, P

_METHOD_DOCS = {
    "grad": """The gradient of `{name}` with respect to its prediction.

It takes the loss's arguments, and `grad_output`: the upstream gradient, which is a scalar or,
with `reduction="none"`, an array that broadcasts to the loss's shape.
""",
    "value_and_grad": """`{name}` and its gradient, as a pair, from one pass over the data.

It takes the arguments of `{name}.grad`. `out` receives the gradient.
""",
    "grad_and_hess": """The gradient of `{name}` and its exact diagonal Hessian, as a pair.

It takes the arguments of `{name}.grad`, and scales both alike. `out` is a pair of arrays.
""",
}
_GRADIENT_KEYWORDS = "grad_output", "wrt"
_SHARED_KEYWORDS = {
    "axis": "the class axis; by default the last, where the shapes leave no doubt",
    "ignore_index": "whatever has this label or target does not count",
    "class_weight": "a weight for each class; with labels, a mean divides by those picked",
    "reduction": '"mean" or "sum" for a float, "none" for an array of losses',
    "sample_weight": "a weight or mask for each sample; a mean divides by its sum",
    "normalizer": "a number to divide by, in place of the mean's own divisor",
    "out": "an array to write the result into, in place of a new one",
    "device": '"cpu", "cuda" or "cuda:1"; by default, where the prediction is',
    "stream": "a CUDA stream to enqueue the work on; the call then returns without waiting",
}


def _keyword_help(signature: inspect.Signature) -> str:
    shared = [name for name in signature.parameters if name in _SHARED_KEYWORDS]
    return "\nShared keywords:\n\n" + "".join(
        f"    {name:15}{_SHARED_KEYWORDS[name]}\n" for name in shared
    )


def _refuse_gradient_keywords(name: str, signature: inspect.Signature, given: Any) -> None:
    for keyword in _GRADIENT_KEYWORDS:
        if keyword in given and keyword in signature.parameters:
            raise TypeError(f"{name}() takes no {keyword}; {name}.grad and .value_and_grad do")


def with_methods(
    describe: Callable[P, Any], backends: Sequence[Callable[..., Any]], hessian: bool = False
) -> Loss[P, Any]:
    """`describe` turns the arguments into a call, whose `on_gpu` picks one of the backends.

    The result is a plain function, so `help`, `inspect` and `pickle` treat it as one.
    """
    name = describe.__name__
    signature = inspect.signature(describe).replace(return_annotation=inspect.Signature.empty)

    def computing(wants_value: bool, wants_gradient: bool, wants_hessian: bool) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            if not wants_gradient and ("grad_output" in kwargs or "wrt" in kwargs):
                _refuse_gradient_keywords(name, signature, kwargs)
            if "normalizer" in kwargs and kwargs.get("stream") is None:
                kwargs["normalizer"] = number_on_host("normalizer", kwargs["normalizer"], None)
            try:
                call = describe(*args, **kwargs)
            except TypeError:
                refuse_unknown_keywords(name, signature, kwargs)
                raise
            return backends[call.on_gpu](call, wants_value, wants_gradient, wants_hessian)

        return method

    value = computing(True, False, False)
    methods = {
        "grad": computing(False, True, False),
        "value_and_grad": computing(True, True, False),
    }
    if hessian:
        methods["grad_and_hess"] = computing(False, True, True)
    for key, method in methods.items():
        method.__module__, method.__name__, method.__qualname__ = "cyloss", key, f"{name}.{key}"
        method.__doc__, method.__signature__ = _METHOD_DOCS[key].format(name=name), signature
    vars(value).update(methods)
    functools.update_wrapper(value, describe, assigned=("__name__", "__qualname__"))
    value.__doc__ = f"{inspect.getdoc(describe)}\n{_keyword_help(signature)}"
    value.__module__ = "cyloss"
    vars(value)["__signature__"] = signature.replace(
        parameters=[p for p in signature.parameters.values() if p.name not in _GRADIENT_KEYWORDS]
    )
    return cast("Loss[P, Any]", value)


def loss(describe: Callable[P, Plan]) -> Loss[P, Floats]:
    return with_methods(describe, BACKENDS, OPERATIONS[describe.__name__]["has_hessian"])


def loss_with_hessian(describe: Callable[P, Plan]) -> LossWithHessian[P]:
    """The table decides whether there is one. This only tells type checkers."""
    return cast("LossWithHessian[P]", loss(describe))
