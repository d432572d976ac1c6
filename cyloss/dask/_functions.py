"""Builds the graph of a call: one kernel for each block, and whatever joins their results."""

from __future__ import annotations

import functools
from typing import Any

import dask
import dask.array as da
import numpy as np

from cyloss._linear_call import Layer, result_dtype, working_dtype
from cyloss._linear_gradients import checked_names
from cyloss._scores import LabelScores
from cyloss._view import host_array, refuse_masks
from cyloss.dask import _blocks, _divisors, _split_axis
from cyloss.dask._blocks import (
    Arguments,
    Operand,
    each_block,
    item_of_each,
    placeholder,
    reshaped,
    with_one_root,
)
from cyloss.dask._divisors import Totals
from cyloss.dask._plans import LINEAR, parameters_of, plan_of

_METHODS = "grad", "value_and_grad", "grad_and_hess"
_WHOLE_ARRAYS = "class_weight", "alpha"  # that every block gets
_BY_PARTS = "logsumexp", "softmax", "log_softmax"  # which need no whole sample in a block


def _flattened(results: Any) -> tuple[Any, ...]:
    if isinstance(results, tuple):
        return tuple(item for each in results for item in _flattened(each))
    return (results,)


def _run(path: str, arguments: Arguments) -> tuple[Any, ...]:
    parameters = parameters_of(path)
    return _flattened(parameters.call(parameters.function, arguments))


def _divisor(name: str, arguments: Arguments) -> Totals:
    return Totals(_divisors.divisor_of(plan_of(name, arguments)))


def _part_of_mean(name: str, arguments: Arguments) -> Totals:
    divisor = _divisor(name, arguments).divisor
    (value,) = _run(name, {**arguments, "normalizer": _divisors.as_normalizer(divisor) or 1})
    return _divisors.totals_of(value, divisor)


def _as_array(name: str, value: Any, is_array: bool) -> Any:
    refuse_masks(name, value)
    if dask.is_dask_collection(value) and hasattr(value, "to_dask_array"):
        raise TypeError(
            f"{name} is a Dask {type(value).__name__}, whose partitions have no known lengths; "
            "pass its to_dask_array(lengths=True)"
        )
    if dask.is_dask_collection(value):
        return da.asarray(value)
    return host_array(name, value) if is_array and np.ndim(value) else value


class _Call:
    def __init__(self, name: str, method: str, args: tuple[Any, ...], kwargs: Arguments) -> None:
        self.name, self.method, self.path = name, method, f"{name}.{method}".rstrip(".")
        parameters = parameters_of(self.path)
        self.prediction = parameters.required[0]
        self.given = {
            key: _as_array(key, value, key in parameters.arrays)
            for key, value in parameters.bind(args, kwargs).items()
        }
        placeholders = {key: placeholder(key, value) for key, value in self.given.items()}
        self.plan = plan = plan_of(name, placeholders)
        self.class_axes = plan.class_axes or (plan.axis,) * (plan.axis >= 0)
        x = da.asarray(self.given[self.prediction])
        whole_axes = [x.ndim - 1] if plan.settings["has_class_alphas"] else self.class_axes
        is_by_parts = name in _BY_PARTS and x.size > 0
        self.chunks = _blocks.chunks_with_whole_axes(x, () if is_by_parts else whole_axes)
        self.arguments = {**self.given, **self._operands(x)}
        if "axis" in parameters.defaults and plan.class_axes is None:
            self.arguments["axis"] = plan.axis
        self.dtype, self.real = result_dtype(x), working_dtype([plan.prediction.array])

    def _operands(self, x: da.Array) -> dict[str, Operand]:
        operands = {self.prediction: Operand(_blocks.lined_up(x, x.shape, self.chunks), x.shape)}
        for view in (*self.plan.checked_inputs[1:], self.plan.grad_output):
            if view and view.own_shape and view.name not in _WHOLE_ARRAYS:
                key = view.name if view.name in self.given else "targets"
                array = _blocks.lined_up(self.given[key], view.shape, self.chunks)
                is_labels = view.name == "labels"
                operands[key] = Operand(array, view.own_shape, self.class_axes * is_labels)
        return operands

    def _each_block(self, task: Any, name: str, **changes: Any) -> da.Array:
        arguments = {**self.arguments, **changes}
        return each_block(name, functools.partial(task, name), arguments, self.chunks)

    def _per_sample(self, results: da.Array, index: int, dtype: Any) -> da.Array:
        values = item_of_each(results, index, dtype, self.class_axes)
        return reshaped(values, self.plan.values_shape)

    def _split_logsumexp(self) -> Any:
        axes, returns_sign = self.class_axes, self.plan.settings["returns_sign"]
        task = functools.partial(_split_axis.part_of_logsumexp, axes, self.real)
        results = each_block(self.name, task, self.arguments, self.chunks)
        sums = _split_axis.whole_sums(item_of_each(results, 0, _split_axis.PART, axes), axes)
        sums = reshaped(sums, self.plan.values_shape)
        size = sums.map_blocks(_split_axis.logsumexp_of, returns_sign, self.real, dtype=self.real)
        return (size, sums["sign"].astype(self.real)) if returns_sign else size

    def _split_softmax(self) -> da.Array:
        x, axes, real = self.arguments["x"].array, self.class_axes, self.real
        temperature, floor = map(self.plan.settings["numbers"].get, ("temperature", "floor"))
        if floor > -np.inf:
            x = _split_axis.floored(x, axes, temperature, floor)
            real, temperature = x.dtype, 1.0
        operands = {"x": Operand(x, x.shape)}
        task = functools.partial(_split_axis.part_of_softmax, axes, real, temperature)
        results = each_block(self.name, task, operands, self.chunks)
        parts = item_of_each(results, 0, _split_axis.PART, axes)
        sums = _split_axis.whole_sums(parts, axes, temperature)
        operands.update(parts=Operand(parts, parts.shape), sums=Operand(sums, sums.shape))
        task = functools.partial(
            _split_axis.softmax_of_block, self.name, axes, real, self.dtype, temperature
        )
        return item_of_each(each_block(self.name, task, operands, self.chunks), 0, self.dtype)

    def function(self) -> Any:
        if any(len(self.chunks[axis]) > 1 for axis in self.class_axes):
            return self._split_logsumexp() if self.name == "logsumexp" else self._split_softmax()
        results = self._each_block(_run, self.name)
        if not self.plan.row["is_summary"]:
            return item_of_each(results, 0, self.dtype)
        if self.plan.row["takes_labels"]:
            dtypes = enumerate((self.real, self.real, np.int64))
            return LabelScores._make(self._per_sample(results, *each) for each in dtypes)
        size, sign = (self._per_sample(results, index, self.real) for index in range(2))
        return (size, sign) if self.plan.settings["returns_sign"] else size

    def _divided_by_whole(self) -> Arguments:
        """The arguments that change when every block is to use the whole array's divisor.

        That waits for no block of the prediction, which would then all be held at once.
        """
        settings, changes, unread = self.plan.settings, {}, {}
        reads_target = settings["has_labels"] or settings["has_ignored_target"]
        read = ("sample_weight", *("targets", "labels") * reads_target)
        operands = {key: each for key, each in self.arguments.items() if isinstance(each, Operand)}
        for key, each in operands.items():
            array, others = each.array, (operands[other] for other in operands if other != key)
            if key not in read:
                zeros = da.broadcast_to(np.zeros((), array.dtype), array.shape, array.chunks)
                unread[key] = each._replace(array=with_one_root(zeros))
            # A copy would compute again, apart, whatever the array has in common with another.
            elif not any(array.dask.layers.keys() & other.array.dask.layers for other in others):
                changes[key] = each._replace(array=with_one_root(array))
        totals = self._each_block(_divisor, self.name, **changes, **unread)
        return {**changes, "normalizer": _divisors.whole_normalizer(totals)}

    def _value(self, results: da.Array) -> da.Array:
        if self.given.get("reduction") != "none":
            return item_of_each(results, 0, np.float64, range(results.ndim)).sum()
        if self.plan.row["is_elementwise"]:
            return item_of_each(results, 0, self.dtype)
        return self._per_sample(results, 0, self.real)

    def _layer_gradients(self, results: da.Array, first: int) -> tuple[Any, ...]:
        wanted, axes = checked_names(self.given.get("wrt", Layer._fields)), range(results.ndim)
        gradients = [item_of_each(results, first, self.dtype) if "hidden" in wanted else None]
        for index, key in enumerate(Layer._fields[1:], first + 1):
            array = self.given.get(key) if key in wanted else None
            if array is not None:
                parts = item_of_each(results, index, self.real, axes, array.shape)
                array = parts.sum(tuple(axes)).astype(result_dtype(array))
            gradients.append(array)
        return tuple(gradients)

    def loss(self) -> Any:
        plan, is_mean = self.plan, self.given.get("reduction", "mean") == "mean"
        changes: Arguments = {}
        if plan.weight_sum and not self.method:
            return _divisors.whole_mean(self._each_block(_part_of_mean, self.name))
        if plan.weight_sum:
            changes = self._divided_by_whole()
        elif is_mean and plan.settings["numbers"]["normalizer"] < 0:
            changes["normalizer"] = plan.sizes[0]
        for key in Layer._fields[1:] if self.name == LINEAR else ():
            if self.given.get(key) is not None:  # so that the blocks' shares add up unrounded
                changes[key] = self.given[key].astype(self.real, copy=False)
        results = self._each_block(_run, self.path, **changes)
        if not self.method:
            return self._value(results)
        first = int(self.method == "value_and_grad")
        if self.name == LINEAR:
            gradient: Any = self._layer_gradients(results, first)
        else:
            gradient = item_of_each(results, first, self.dtype)
        if self.method == "grad_and_hess":
            return gradient, item_of_each(results, 1, self.dtype)
        return (self._value(results), gradient) if first else gradient


def _lazy_method(name: str, method: str, is_loss: bool) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        call = _Call(name, method, args, kwargs)
        return call.loss() if is_loss else call.function()

    parameters = parameters_of(f"{name}.{method}".rstrip("."))
    return parameters.present(function, "cyloss.dask", "of Dask arrays and lazily.")


def lazy(name: str) -> Any:
    methods = [method for method in _METHODS if hasattr(parameters_of(name).function, method)]
    function = _lazy_method(name, "", bool(methods))
    vars(function).update({method: _lazy_method(name, method, True) for method in methods})
    return function
