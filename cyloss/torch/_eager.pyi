"""The types of what _eager.pyx offers to Python."""

from collections.abc import Iterable, Sequence
from typing import Any, Callable

from cyloss._api.function import Function
from cyloss._api.signature import Arguments

LEAST_BYTES_WITH_SUMS: int

def is_usual(values: Iterable[object]) -> bool: ...
def save(
    ctx: Any,
    operators: Any,
    given: Arguments,
    likely_wanted: list[str],
    results: Any,
    kept: int = 0,
) -> None: ...
def forward(ctx: Any, call: tuple[Any, Arguments, list[str]], *inputs: Any) -> Any: ...
def usual_gradients(ctx: Any, upstreams: tuple[Any, ...], /) -> Sequence[Any] | None: ...
def call_directly(operators: Any, given: Arguments, apply: Callable[..., Any], /) -> Any: ...
def run(
    function: Function,
    given: Arguments,
    method: str = "",
    *,
    like_input: bool,
    expects_gradient: bool = False,
) -> Any: ...
def host_arguments(function: Function, given: Arguments, as_arrays: bool = False) -> Arguments: ...
def mean_divisor(function: Function, given: Arguments, /) -> Any: ...
def run_on_gpu(*arguments: Any) -> Any: ...
def enqueue(
    function: Function, given: Arguments, method: str, out: Any, loss_dtype: Any
) -> Any: ...
def current_stream(x: Any) -> int: ...
