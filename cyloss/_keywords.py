"""The error for a keyword that a function lacks, with the name that the caller probably meant."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from cyloss._types import P, Result

# PyTorch's keywords, and what each may stand for here.
_OUR_NAMES = {
    "dim": ["axis"],
    "keepdim": ["keepdims"],
    "weight": ["class_weight", "sample_weight", "weights"],
}


def refuse_unknown_keywords(name: str, signature: inspect.Signature, given: Iterable[str]) -> None:
    parameters = signature.parameters
    for keyword in given:
        ours = [each for each in _OUR_NAMES.get(keyword, ()) if each in parameters]
        if keyword not in parameters or (
            ours and parameters[keyword].kind is inspect.Parameter.POSITIONAL_ONLY
        ):
            hint = f"; use {' or '.join(ours)}" if ours else ""
            message = f"{name}() got an unexpected keyword argument {keyword!r}{hint}"
            raise TypeError(message) from None


def with_keyword_hints(function: Callable[P, Result]) -> Callable[P, Result]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except TypeError:
            refuse_unknown_keywords(function.__name__, inspect.signature(function), kwargs)
            raise

    return call
