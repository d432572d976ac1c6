"""Hands a plan to the CPU or to a GPU. The GPU backend loads when it is first needed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, cast

from cyloss import _cpu
from cyloss._view import view_of_input

if TYPE_CHECKING:
    from cyloss._plan import Plan
    from cyloss._types import Function, P, Result


def _execute_on_gpu(plan: Plan, *wanted: bool) -> Any:
    from cyloss.cuda._execute import execute

    return execute(plan, *wanted)


# By `plan.on_gpu`. Each takes the plan, and whether to give a loss's value, gradient and Hessian.
BACKENDS = _cpu._execute, _execute_on_gpu


def on_either_device(function: Callable[P, Result]) -> Function[P, Result]:
    """Tells type checkers that the result's annotation holds for arrays on the host."""
    return cast("Function[P, Result]", function)


def number_on_host(name: str, source: object, stream: object) -> object:
    """Fetches an array of one element from a GPU. Anything else is left for the planner."""
    view = view_of_input(name, source)
    if not view.on_device or set(view.shape) - {1}:
        return view.array
    if stream is not None:
        raise ValueError(
            f"stream was given, but {name} is on a GPU, and reading it would wait; pass a number"
        )
    from cyloss.cuda._execute import download

    return download(view)
