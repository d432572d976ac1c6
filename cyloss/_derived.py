"""What the PyTorch and Dask layers take from the functions that they are derived from."""

from __future__ import annotations

import inspect
from typing import Any

from cyloss._keywords import refuse_unknown_keywords

# A layer decides where its arrays lie.
_PLACEMENT = "out", "device", "stream"


class Parameters:
    """Those of a function of cyloss, less the ones for placement."""

    def __init__(self, function: Any, name: str | None = None) -> None:
        whole = inspect.signature(function).parameters
        kept = {name: each for name, each in whole.items() if name not in _PLACEMENT}
        self.function, self.signature = function, inspect.Signature(list(kept.values()))
        self.name = name or function.__qualname__  # in the layer
        self.arrays = {name for name, each in kept.items() if each.annotation.startswith("Array")}
        self.required = [name for name, each in kept.items() if each.default is each.empty]
        self.defaults = {name: kept[name].default for name in kept if name not in self.required}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """What was given, by name, with the prediction first."""
        is_usual = len(args) == len(self.required)
        for name in kwargs:
            is_usual = is_usual and name in self.defaults
        if is_usual:  # `inspect` would take longer than a small loss
            return dict(zip(self.required, args), **kwargs)
        refuse_unknown_keywords(self.name, self.signature, kwargs)
        try:
            return dict(self.signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None

    def call(self, function: Any, given: dict[str, Any]) -> Any:
        """It empties `given` of the arguments that go by position."""
        return function(*[given.pop(name) for name in self.required], **given)

    def present(self, derived: Any, module: str, summary: str) -> Any:
        """Gives a layer's function its name, signature and documentation."""
        derived.__name__, derived.__qualname__ = self.name.rpartition(".")[2], self.name
        derived.__module__, derived.__signature__ = module, self.signature
        derived.__doc__ = f"`cyloss.{self.function.__qualname__}`, {summary}"
        return derived
