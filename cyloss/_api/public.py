"""Decorators that turn a declaration into a public function.

A declaration is a Python function with a signature and a docstring, but no body. What it computes
is the operation of the same name in the table, `_core/operations.pxd`. The decorators differ only
in what they tell type checkers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from cyloss._api.docstrings import docstring_of
from cyloss._api.function import FUNCTIONS, Function
from cyloss._api.signature import Signature

if TYPE_CHECKING:
    from cyloss._api import types
    from cyloss._api.types import Floats, P

_GRADIENT_KEYWORDS = "grad_output", "wrt"
PUBLISHED: dict[str, Any] = {}  # the functions of `cyloss`, by name


def signature_of(function: Function, method: str = "", exported_name: str = "") -> Signature:
    """The signature of a function or of one of its methods.

    The PyTorch and Dask modules pass the name that they export it under. Their signatures omit
    `out`, `device` and `stream`, because those libraries allocate the results.
    """
    name, refusals = exported_name or function.name, {}
    without: tuple[str, ...] = ("out", "device", "stream") if exported_name else ()
    if "grad" in function.methods and not method:
        keywords = _GRADIENT_KEYWORDS if function.is_loss else (*_GRADIENT_KEYWORDS, "out")
        takers = f"{name}.grad and .value_and_grad do" if function.is_loss else f"{name}.grad does"
        own = [each for each in keywords if each in function.signature.defaults]
        if not exported_name:
            refusals = {each: f"{name}() takes no {each}; {takers}" for each in own}
        without += keywords
    needed = ["grad_output"] if method and not function.is_loss else []
    return Signature(
        function.declaration, f"{name}.{method}" if method else name, without, refusals, needed
    )


def with_methods(function: Function, make: Callable[[Function, str], Any]) -> Any:
    """Builds the plain function with `make`, and attaches `.grad` and its other methods to it."""
    plain = make(function, "")
    vars(plain).update({method: make(function, method) for method in function.methods[1:]})
    return plain


def _public_method(function: Function, method: str) -> Any:
    signature = signature_of(function, method)
    bind_usual = signature.bind_usual

    def call(*args: Any, **kwargs: Any) -> Any:
        return function.run(bind_usual(args, kwargs) or signature.bind(args, kwargs), method)

    return signature.apply_to(call, "cyloss", docstring_of(function, method, signature))


def publish(function: Function) -> Any:
    """Registers a function, and returns it as a plain Python function, which pickles by name."""
    FUNCTIONS[function.name] = function
    PUBLISHED[function.name] = with_methods(function, _public_method)
    return PUBLISHED[function.name]


def loss(declaration: Callable[P, None]) -> types.Loss[P, Floats]:
    return publish(Function(declaration))


def loss_with_hessian(declaration: Callable[P, None]) -> types.LossWithHessian[P]:
    return publish(Function(declaration))


def array_function(declaration: Callable[P, None]) -> types.ArrayFunction[P, Floats]:
    return publish(Function(declaration))


def function_with_sign(declaration: Callable[P, None]) -> types.LogSumExp[P]:
    """Publishes `logsumexp`, whose result is a pair under `return_sign`."""
    return publish(Function(declaration))
