"""Runs a rule on one rank's shards, and exchanges with the other ranks what its results need.

    ranks that differ in   exchange
    their samples          a mean's divisor, and the reduced loss
    their classes          each sample's stored sums, which every rank then joins in the same order

All this happens inside the rule's operators, so a compiler need not trace it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from cyloss._api.function import Function
from cyloss._api.signature import Arguments
from cyloss._plan.errors import in_whole_array
from cyloss._plan.plan import WideNormalizer, values_shape
from cyloss.torch._eager import run
from cyloss.torch._rules import Rule, Tensors
from cyloss.torch._tensors import without_data

Group = tuple[str, int]  # a process group's name and size
Wide = tuple[float, float]  # the number fraction * 2**exponent
_OF_SHARDS = "divisor", "whole_shape", "layout"  # the private arguments that only shards have
_collectives = torch.ops._c10d_functional  # on a GPU, these make only the stream wait


def _gathered(tensor: Tensor, groups: Sequence[Group]) -> Tensor:
    """Concatenates the tensors of all ranks."""
    for name, size in groups:
        tensor = _collectives.wait_tensor(_collectives.all_gather_into_tensor(tensor, size, name))
    return tensor


def _summed(number: Tensor, groups: Sequence[Group]) -> Tensor:
    for name, _ in groups:
        number = _collectives.wait_tensor(_collectives.all_reduce(number, "sum", name))
    return number


def _from_each_rank(step: Callable[[], Wide], groups: Sequence[Group]) -> list[Wide]:
    """Runs a step on the CPU, and returns every rank's result. If one rank raises, all do."""
    try:
        message = [*step(), 0]
    except Exception:
        _gathered(torch.ones(1, 3, dtype=torch.float64, device="cpu"), groups)
        raise
    rows = _gathered(torch.tensor([message], dtype=torch.float64, device="cpu"), groups).tolist()
    if any(failed for *_, failed in rows):
        raise ValueError("this call failed on another rank, whose error names the cause")
    return [(fraction, exponent) for fraction, exponent, _ in rows]


def _with_whole_loss(step: Callable[[], Tensors], groups: Sequence[Group], on_cpu: bool) -> Tensors:
    """Runs a step, and replaces its first result, a reduced loss, by the sum over all ranks."""
    if not on_cpu:
        loss, *others = step()
        return [_summed(loss, groups), *others]
    results: list[Tensor] = []

    def own_loss() -> Wide:
        results.extend(step())
        return results[0].item(), 0

    total = sum(loss for loss, _ in _from_each_rank(own_loss, groups))
    return [results[0].new_tensor(total), *results[1:]]


def _as_wide(divisor: float | WideNormalizer) -> Wide:
    if isinstance(divisor, WideNormalizer):
        return divisor.fraction, divisor.exponent
    return divisor, 0


def _as_normalizer(divisor: Tensor) -> Any:
    if not divisor.is_cpu:
        return divisor[0]
    fraction, exponent = divisor.tolist()
    return WideNormalizer(fraction, int(exponent)) if exponent else fraction


def _wide_sum(terms: Sequence[Wide]) -> Wide:
    top = max((exponent for fraction, exponent in terms if fraction), default=0)
    return sum(math.ldexp(fraction, int(exponent - top)) for fraction, exponent in terms), top


class Shards:
    """Where this rank's shard lies in the whole logits, and which ranks hold the rest."""

    def __init__(self, given: Arguments) -> None:
        layout, self.shape = json.loads(given["layout"]), given["whole_shape"]
        self.class_axes, self._shapes = tuple(layout["class_axes"]), layout["shapes"]
        self._cuts = layout["cuts"]
        self.of_classes = [(n, size) for axis, n, size, _ in self._cuts if axis in self.class_axes]
        self.of_samples = [
            (n, size) for axis, n, size, _ in self._cuts if axis not in self.class_axes
        ]

    def origin(self) -> list[int]:
        """The index of the shard's first element. Each cut is that of `torch.chunk`."""
        starts, stops = [0] * len(self.shape), list(self.shape)
        for axis, _, size, rank in self._cuts:
            step = -((starts[axis] - stops[axis]) // size)
            starts[axis] = min(starts[axis] + rank * step, stops[axis])
            stops[axis] = min(starts[axis] + step, stops[axis])
        return starts

    @property
    def classes(self) -> int:
        return math.prod(self.shape[axis] for axis in self.class_axes)

    @property
    def widest_block(self) -> int:
        return -(-self.classes // math.prod(size for _, size in self.of_classes))

    def added_to(self, given: Arguments) -> Arguments:
        """The arguments with "shards", if the classes are cut."""
        return given | {"shards": self} if self.of_classes else given

    def exchange_sums(self, function: Function, given: Arguments) -> None:
        """Adds the "sums" of all blocks of the classes to `given`, unless it has them."""
        if given.get("sums") is not None:
            return
        step = {name: each for name, each in given.items() if name != "shards"}
        x, outline = given[function.prediction], function.outline(without_data(step))
        shape = 1, *values_shape(tuple(x.shape), outline.class_axes), function.sums_width
        for _ in range(1 + outline.sums_twice):
            step["sums_out"] = x.new_empty(shape, dtype=torch.float64)
            run(function, step, like_input=False)
            step["first_sums"] = _gathered(step["sums_out"], self.of_classes)
        given["sums"] = step["first_sums"]

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """A context whose errors give a bad value's index in the whole tensor."""
        try:
            yield
        except ValueError as error:
            raise in_whole_array(error, self.origin(), self._shapes) from None


class ShardedRule(Rule):
    """The rule `inner` on shards. Its private arguments are those of `Shards`, and what it keeps.

    The "divisor" that it keeps is a `Wide` in a tensor. On a GPU its exponent is 0.
    """

    def __init__(self, inner: Rule) -> None:
        super().__init__(inner.function.name, inner.name)
        self.private = [*dict.fromkeys(["sums", *inner.private]), *_OF_SHARDS]
        self.inner, self.operator_name = inner, f"sharded_{inner.name}"
        self.differentiable, self.remedy = inner.differentiable, inner.remedy
        self.differentiable_results = inner.differentiable_results
        self.keeps_prediction = inner.keeps_prediction
        self.has_early_gradients = inner.has_early_gradients

    def kept(self, given: Arguments) -> list[str]:
        kept = self.inner.kept(Shards(given).added_to(given))
        return [*kept, "divisor"] if given.get("reduction") == "mean" else kept

    def empty_kept(self, given: Arguments, name: str) -> Tensor:
        x, shards = given[self.prediction], Shards(given)
        if name == "divisor":
            return x.new_zeros(2, dtype=torch.float64)
        if name != "sums" or not shards.of_classes:
            return self.inner.empty_kept(given, name)
        parts = math.prod(size for _, size in shards.of_classes)
        samples = values_shape(tuple(x.shape), shards.class_axes)
        return x.new_empty((parts, *samples, self.function.sums_width), dtype=torch.float64)

    def _divisor(self, local: Arguments, shards: Shards) -> Tensor:
        """Sums the divisor of all ranks. On the CPU, that also checks their labels and weights."""
        divisor = local[self.prediction].new_zeros(2, dtype=torch.float64)
        if not divisor.is_cpu:
            divisor[0] = _summed(self.inner.mean_divisor(local), shards.of_samples)
            return divisor

        def of_own_block() -> Wide:
            return _as_wide(self.inner.mean_divisor(local))

        def of_own_samples() -> Wide:  # all blocks of the classes have the same divisor
            return _from_each_rank(of_own_block, shards.of_classes)[0]

        return divisor.new_tensor(_wide_sum(_from_each_rank(of_own_samples, shards.of_samples)))

    def _local_call(self, given: Arguments, shards: Shards, is_forward: bool) -> Arguments:
        """The arguments with which `inner` gives this rank's share of the whole results."""
        local = {name: each for name, each in given.items() if name not in _OF_SHARDS}
        if shards.of_classes:
            local["block"] = shards.origin()[shards.class_axes[0]], shards.classes
        outline = self.function.outline(without_data(local))
        shares_divisor = bool(outline.divisor_inputs and shards.of_samples)
        # Summing the divisor also checks the labels on all ranks. One that raised later, while it
        # sums its block, would leave the others waiting.
        may_raise = is_forward and outline.labels and local[self.prediction].is_cpu
        if given["divisor"] is None and (shares_divisor or may_raise and shards.of_classes):
            given["divisor"] = self._divisor(local, shards)
        if shares_divisor:
            local["normalizer"] = _as_normalizer(given["divisor"])
        elif outline.mean_count is not None:
            dropped = () if self.function.is_elementwise else outline.class_axes
            local["normalizer"] = math.prod(values_shape(tuple(shards.shape), dropped))
        return shards.added_to(local)

    def forward(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        return self.forward_and_keep(given, likely_wanted, ())

    def forward_and_keep(
        self, given: Arguments, likely_wanted: Sequence[str], kept: Sequence[str]
    ) -> Tensors:
        shards, forward = Shards(given), self.inner.forward
        of_inner = [name for name in kept if name != "divisor"]
        is_exchanged = shards.of_classes and "sums" in kept  # `exchange_sums` then keeps them
        if of_inner and not is_exchanged:
            forward = functools.partial(self.inner.forward_and_keep, kept=of_inner)
        with shards.locating_errors():
            local = self._local_call(given, shards, is_forward=True)
            step = functools.partial(forward, local, likely_wanted)
            if given.get("reduction", "none") == "none" or not shards.of_samples:
                results = step()
            else:
                results = _with_whole_loss(step, shards.of_samples, local[self.prediction].is_cpu)
        given.update({name: local[name] for name in of_inner})
        if "divisor" in kept and given["divisor"] is None:
            given["divisor"] = self.empty_kept(given, "divisor")
        return results

    def empty_results(self, given: Arguments, likely_wanted: Sequence[str]) -> Tensors:
        return self.inner.empty_results(Shards(given).added_to(given), likely_wanted)

    def backward(self, given: Arguments, wanted: Sequence[str], *upstreams: Tensor) -> Tensors:
        local = self._local_call(given, Shards(given), is_forward=False)
        return self.inner.backward(local, wanted, *upstreams)

    def returned(self, results: Tensors) -> Any:
        return self.inner.returned(results)
