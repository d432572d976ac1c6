"""Makes a loss, with its gradient methods, out of the one function that spells its signature."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any, Callable, cast

from cyloss._cpu import _execute_loss

if TYPE_CHECKING:
    from typing import Protocol, TypeVar

    from typing_extensions import ParamSpec

    from cyloss._plan import Plan

    P = ParamSpec("P")
    T = TypeVar("T")

    class Loss(Protocol[P]):
        __name__: str

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
        def grad(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
        def value_and_grad(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]: ...

    class LossWithHessian(Loss[P], Protocol[P]):
        def grad_and_hess(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]: ...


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


def with_methods(
    describe: Callable[P, T], run: Callable[[T, bool, bool, bool], Any], hessian: bool = False
) -> Loss[P]:
    """`describe` checks the arguments, and `run` computes a value, a gradient or a Hessian.

    The result is a plain function, so `help`, `inspect` and `pickle` treat it as one.
    """
    name = describe.__name__

    def value(*args: P.args, **kwargs: P.kwargs) -> Any:
        if "grad_output" in kwargs:
            raise TypeError(f"{name}() takes no grad_output; {name}.grad and .value_and_grad do")
        return run(describe(*args, **kwargs), True, False, False)

    def grad(*args: P.args, **kwargs: P.kwargs) -> Any:
        return run(describe(*args, **kwargs), False, True, False)

    def value_and_grad(*args: P.args, **kwargs: P.kwargs) -> Any:
        return run(describe(*args, **kwargs), True, True, False)

    def grad_and_hess(*args: P.args, **kwargs: P.kwargs) -> Any:
        return run(describe(*args, **kwargs), False, True, True)

    signature = inspect.signature(describe).replace(return_annotation=inspect.Signature.empty)
    for method in [grad, value_and_grad] + [grad_and_hess] * hessian:
        method.__module__, method.__qualname__ = "cyloss", f"{name}.{method.__name__}"
        method.__doc__ = _METHOD_DOCS[method.__name__].format(name=name)
        vars(method)["__signature__"] = signature
        vars(value)[method.__name__] = method
    functools.update_wrapper(value, describe, assigned=("__name__", "__qualname__", "__doc__"))
    value.__module__ = "cyloss"
    vars(value)["__signature__"] = signature.replace(
        parameters=[p for p in signature.parameters.values() if p.name != "grad_output"]
    )
    return cast("Loss[P]", value)


def loss(describe: Callable[P, Plan]) -> Loss[P]:
    return with_methods(describe, _execute_loss)


def loss_with_hessian(describe: Callable[P, Plan]) -> LossWithHessian[P]:
    return cast("LossWithHessian[P]", with_methods(describe, _execute_loss, hessian=True))
