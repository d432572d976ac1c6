"""The description of one problem to time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

TOY_EXTENT = 12


@dataclass(frozen=True)
class Case:
    name: str
    loss: str
    """The name of a cyloss function."""
    shape: tuple[int, ...]
    targets: Literal["labels", "soft", "binary", "teacher", "absent", "none"] = "labels"
    """They are absent from a loss of the logits alone. A plain function has none."""
    dtype: str = "float32"
    target_dtype: str | None = None
    """By default int64 for labels, and otherwise `dtype`."""
    layout: Literal["C", "Fortran", "sliced"] = "C"
    out_order: Literal["C", "F"] | None = None
    """That of an `out` for the gradient, if there is one."""
    logits: Literal["normal", "confident", "half-masked"] = "normal"
    options: Mapping[str, Any] = field(default_factory=dict)
    """Scalar keywords of the cyloss function."""
    weights: tuple[str, ...] = ()
    """Keywords of the cyloss function that get an array of random weights."""
    neighbour: Case | None = None
    """The clean case that this one is judged against."""
    with_peers: bool = True
    hessian: bool = False
    """Whether to time the gradient and Hessian, in place of the value and gradient."""
    value_only: bool = False
    width: int | None = None
    """That of the hidden states, if the loss includes the linear layer. `shape` is the logits'."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axis(self) -> int:
        return int(self.options.get("axis", -1))

    @property
    def in_cache(self) -> bool:
        """Whether the arrays, 12 MB at most in float32, fit a typical last-level cache."""
        return self.size <= 2**20

    @property
    def takes_seconds(self) -> bool:
        return self.width is not None

    def variant(self, change: str, **fields: Any) -> Case:
        """Return this case with `fields` changed, and with this case as its neighbour."""
        return replace(self, name=f"{self.name}, {change}", neighbour=self, **fields)

    def at_toy_size(self) -> Case:
        shape = tuple(min(extent, TOY_EXTENT) for extent in self.shape)
        return replace(self, shape=shape, neighbour=self.neighbour and self.neighbour.at_toy_size())
