"""Hands a plan to the CPU or to a GPU. The GPU backend loads when it is first needed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, cast

from cyloss import _cpu
from cyloss._keywords import with_keyword_hints
from cyloss._view import cuda_interface, view_of_input

if TYPE_CHECKING:
    from cyloss._plan import Plan
    from cyloss._types import Function, P, Result


def _execute_on_gpu(plan: Plan, *wanted: bool) -> Any:
    from cyloss.cuda._execute import execute

    return execute(plan, *wanted)


# By `plan.on_gpu`. Each takes the plan, and whether to give a loss's value, gradient and Hessian.
BACKENDS = _cpu._execute, _execute_on_gpu


def on_either_device(function: Callable[P, Result]) -> Function[P, Result]:
    """Makes a public function. Type checkers take its result's annotation for host arrays only."""
    return cast("Function[P, Result]", with_keyword_hints(function))


def number_on_host(name: str, source: object, stream: object) -> object:
    """Fetches an array of one element from a GPU. Anything else is left for the planner."""
    if cuda_interface(name, source) is None:
        return source
    view = view_of_input(name, source)
    if set(view.shape) - {1}:
        return source
    if stream is not None:
        raise ValueError(
            f"stream was given, but {name} is on a GPU, and reading it would wait; pass a number"
        )
    from cyloss.cuda._execute import download

    return download(view)
