"""Matches a call's arguments to a function's parameters, with a helpful error if they differ."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Callable

from cyloss._plan.plan import usual_arguments

if TYPE_CHECKING:
    from cyloss._api.types import P, Result

Arguments = dict[str, Any]  # a call's arguments, by the names of their parameters

# Within cyloss, the two items of the scores' `grad_output` are arguments with these names.
SCORE_UPSTREAMS = "d_log_prob", "d_entropy"
STORED_SUMS = "first_sums", "sums", "sums_out"  # the private arguments that `Function` describes
# The parameters that take arrays. `alpha`, `fg_num` and `normalizer` usually hold one number.
ARRAY_PARAMETERS = frozenset([
    "alpha", "bias", "class_weight", "fg_num", "grad_output", "hidden", "labels",
    "log_probabilities", "logits", "normalizer", "pos_weight", "probabilities", "sample_weight",
    "targets", "teacher_logits", "weight", "weights", "x", "y", *SCORE_UPSTREAMS, *STORED_SUMS,
])  # fmt: skip

# PyTorch's keywords, and what each may stand for here.
_OUR_KEYWORDS = {
    "dim": ["axis"],
    "keepdim": ["keepdims"],
    "weight": ["class_weight", "sample_weight", "weights"],
}


class Signature:
    """The parameters of a declared function, less those named in `without`.

    `refusals` gives the error message for a keyword that needs more than "unexpected". The keywords
    in `needed` lose their defaults; the function itself raises if one is missing.
    """

    def __init__(
        self,
        declaration: Callable[..., Any],
        name: str,
        without: Collection[str] = (),
        refusals: Mapping[str, str] | None = None,
        needed: Collection[str] = (),
    ) -> None:
        kept = [each for each in parameters_of(declaration) if each.name not in without]
        self.name, self.parameters = name, {each.name: each for each in kept}
        for keyword in needed:
            self.parameters[keyword] = self.parameters[keyword].replace(default=kept[0].empty)
        self.positional = tuple(each.name for each in kept if each.kind is not each.KEYWORD_ONLY)
        self.required = [each.name for each in kept if each.default is each.empty]
        self.defaults = {each.name: each.default for each in kept if each.default is not each.empty}
        # A quicker `bind`, which returns None for a call that is unusual or wrong.
        self.bind_usual = functools.partial(
            usual_arguments, self.positional, len(self.required), self.defaults
        )
        self._declaration, self._refusals = declaration, refusals or {}

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """Names the arguments that a call gave, or raises a TypeError. Defaults are left out."""
        self.refuse_unknown_keywords(kwargs)
        self._declaration(*args, **kwargs)  # it does nothing, but Python checks the call
        return dict(zip(self.positional, args), **kwargs)

    def refuse_unknown_keywords(self, keywords: Iterable[str]) -> None:
        """Raises a TypeError that names the keyword which the caller probably meant."""
        for keyword in keywords:
            if keyword in self.defaults:
                continue
            ours = [each for each in _OUR_KEYWORDS.get(keyword, ()) if each in self.parameters]
            if ours or keyword not in self.required:
                hint = f"; use {' or '.join(ours)}" if ours else ""
                function = self.name.partition(".")[0]
                message = f"{function}() got an unexpected keyword argument {keyword!r}{hint}"
                raise TypeError(self._refusals.get(keyword, message)) from None

    def apply_to(self, function: Any, module: str, docstring: str) -> Any:
        """Gives a function of `*args, **kwargs` this name and signature, for help() and pickle."""
        function.__name__, function.__qualname__ = self.name.rpartition(".")[2], self.name
        function.__module__, function.__doc__ = module, docstring
        function.__signature__ = inspect.Signature(list(self.parameters.values()))
        return function


@functools.cache
def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def with_keyword_hints(function: Callable[P, Result]) -> Callable[P, Result]:
    """Gives an ordinary function `Signature`'s error for an unknown keyword, with its hint."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except TypeError:
            Signature(function, function.__name__).refuse_unknown_keywords(kwargs)
            raise

    return call
