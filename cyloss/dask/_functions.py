"""Builds the graph of a call: one task for each block, and whatever joins their results."""

from __future__ import annotations

import functools
import math
from typing import Any

import dask
import dask.array as da
import numpy as np

from cyloss._api.docstrings import EXAMPLE_INPUTS, docstring_of
from cyloss._api.function import FUNCTIONS, Function
from cyloss._api.plain_functions import LabelScores, with_named_upstreams
from cyloss._api.public import signature_of, with_methods
from cyloss._api.signature import ARRAY_PARAMETERS, Arguments
from cyloss._plan.conversion import refuse_masks
from cyloss._plan.view import host_array, result_dtype
from cyloss.dask import _blocks, _divisors, _split_axis
from cyloss.dask._blocks import Operand, each_block, item_of_each, reshaped, with_one_root
from cyloss.dask._divisors import Totals


def _flattened(results: Any) -> tuple[Any, ...]:
    if isinstance(results, tuple):
        return tuple(item for each in results for item in _flattened(each))
    return (results,)


# The tasks that run on each block. They take the function's name, which keeps their pickles small.


def _run(name: str, arguments: Arguments, method: str = "") -> tuple[Any, ...]:
    return _flattened(FUNCTIONS[name].run(arguments, method))


def _divisor(name: str, arguments: Arguments) -> Totals:
    return Totals(_divisors.as_fraction(FUNCTIONS[name].mean_divisor(arguments)))


def _part_of_mean(name: str, arguments: Arguments) -> Totals:
    """One block's loss and divisor, for `whole_mean` to combine."""
    divisor = _divisor(name, arguments).divisor
    (value,) = _run(name, {**arguments, "normalizer": _divisors.as_normalizer(divisor) or 1})
    return _divisors.totals_of(value, divisor)


def _as_array(name: str, value: Any) -> Any:
    """Makes a Dask or NumPy array of an argument that holds one. Any other stays as it is."""
    refuse_masks(name, value)
    if dask.is_dask_collection(value) and hasattr(value, "to_dask_array"):
        raise TypeError(
            f"{name} is a Dask {type(value).__name__}, whose partitions have no known lengths; "
            "pass its to_dask_array(lengths=True)"
        )
    if dask.is_dask_collection(value):
        array = da.asarray(value)
        # Dask does not rechunk an empty array, whose blocks then need not match the others'.
        return np.empty(array.shape, array.dtype) if array.size == 0 else array
    return host_array(name, value) if name in ARRAY_PARAMETERS and np.ndim(value) else value


class _Call:
    """A checked call, cut into matching blocks. `function()` or `loss()` builds its graph."""

    def __init__(self, function: Function, method: str, given: Arguments) -> None:
        self.eager, self.name, self.method = function, function.name, method
        if method and not function.is_loss:
            given = with_named_upstreams(given)
        self.given = {key: _as_array(key, value) for key, value in given.items()}
        self.outline = outline = function.outline(
            {key: _blocks.without_data(key, value) for key, value in self.given.items()}
        )
        x = da.asarray(self.given[function.prediction])
        self.class_axes, self.layer_parameters = outline.class_axes, function.differentiable[1:]
        may_split = outline.takes_blocks and x.size > 0 and not self.layer_parameters
        self.chunks = _blocks.chunks_with_whole_axes(x, () if may_split else outline.whole_axes)
        self.dtype, self.working = result_dtype(x.dtype), outline.working_dtype
        self.arguments = dict(self.given)
        for key, shape in {function.prediction: x.shape, **outline.lined_up}.items():
            own = x if key == function.prediction else self.given[key]
            dropped = self.class_axes if key == outline.labels else ()
            index = tuple(0 if axis in dropped else slice(None) for axis in range(x.ndim))
            self.arguments[key] = Operand(
                _blocks.lined_up(own, shape, self.chunks), own.shape, index
            )
        if self.layer_parameters:
            self._cut_layer()
        if "axis" in function.signature.defaults and len(self.class_axes) == 1:
            # The planner might infer another axis from one block's shapes.
            (self.arguments["axis"],) = self.class_axes
        self.is_split = any(len(self.chunks[axis]) > 1 for axis in self.class_axes)
        if self.is_split:
            classes = math.prod(sum(self.chunks[axis]) for axis in self.class_axes)
            self.arguments["block"] = _blocks.SplitAxis(self.class_axes[0], classes)

    def _cut_layer(self) -> None:
        """Makes operands of a linear function's weight and bias. Their rows cut the class axis."""
        samples, weight = self.chunks[:-1], self.given["weight"]
        classes: tuple[int, ...] = (len(weight),)
        if isinstance(weight, da.Array):
            classes = _blocks.chunks_with_whole_axes(weight, ())[0]
        self.chunks, before = (*samples, classes), (1,) * len(samples)
        for key in self.layer_parameters:
            if (own := self.given.get(key)) is not None:
                chunks = (*((1,) for _ in samples), classes, *((n,) for n in own.shape[1:]))
                array = _blocks.lined_up(own, (*before, *own.shape), chunks)
                self.arguments[key] = Operand(array, own.shape, (0,) * len(samples))

    def _each_block(self, task: Any, **changes: Any) -> da.Array:
        name, arguments = f"{self.name}.{self.method}".rstrip("."), {**self.arguments, **changes}
        return each_block(name, functools.partial(task, self.name), arguments, self.chunks)

    def _each_block_of_samples(self, task: Any, read: Any, **changes: Any) -> da.Array:
        """Runs a task once for each block of samples, with zeros for the arrays not in `read`."""
        arguments = {**self.arguments, **changes}
        for key, each in arguments.items():
            if isinstance(each, Operand) and key not in read:
                chunks = _blocks.collapsed(each.array.chunks, self.class_axes)
                zeros = da.broadcast_to(np.zeros((), each.array.dtype), [*map(sum, chunks)], chunks)
                arguments[key] = each._replace(array=with_one_root(zeros)[0])
        chunks = _blocks.collapsed(self.chunks, self.class_axes)
        return each_block(self.name, functools.partial(task, self.name), arguments, chunks)

    def _with_sums(self, changes: Arguments) -> Arguments:
        """Adds the sums of a split class axis to these changes to the arguments."""
        if not self.is_split:
            return changes
        arguments = {**self.arguments, **changes}
        if self.outline.divisor_inputs:  # class weights are scaled alike under any normalizer
            arguments.setdefault("normalizer", 1)
        sums = _split_axis.whole_sums(self.name, arguments, self.chunks, self.outline)
        return {**changes, "sums": sums}

    def _values(self, task: Any, changes: Arguments) -> da.Array:
        """Runs a task that gives no gradient. Given the sums, it need not read the classes."""
        if not self.is_split:
            return self._each_block(task, **changes)
        read = {"sums", *self.outline.lined_up} - {"weights"}
        return self._each_block_of_samples(task, read, **changes)

    def _per_sample(self, results: da.Array, index: int, dtype: Any) -> da.Array:
        values = item_of_each(results, index, dtype, self.class_axes)
        return reshaped(values, self.outline.values_shape)

    def function(self) -> Any:
        """The lazy results of a function that is not a loss."""
        changes = self._with_sums({})
        if not self.eager.is_summary:
            return item_of_each(self._each_block(_run, **changes), 0, self.dtype)
        results = self._values(_run, changes)
        if self.outline.labels:
            dtypes = enumerate((self.working, self.working, np.int64))
            return LabelScores._make(self._per_sample(results, *each) for each in dtypes)
        size, sign = (self._per_sample(results, index, self.working) for index in range(2))
        return (size, sign) if self.given.get("return_sign") else size

    def _divisor_overrides(self) -> Arguments:
        """The changes to the arguments that make every block divide by the whole array's divisor.

        The divisor's tasks get zeros for the arrays that they do not read. If they waited for the
        prediction, all its blocks would be in memory at once.
        """
        changes, read = {}, self.outline.divisor_inputs
        arrays = {k: each.array for k, each in self.arguments.items() if isinstance(each, Operand)}
        # A task that two operands share would run twice if only one of them were copied.
        for group in map(sorted, _blocks.groups_that_share_tasks(arrays)):
            if self.eager.prediction not in group and any(key in read for key in group):
                for key, array in zip(group, with_one_root(*(arrays[key] for key in group))):
                    changes[key] = self.arguments[key]._replace(array=array)
        totals = self._each_block_of_samples(_divisor, read, **changes)
        return {**changes, "normalizer": _divisors.whole_normalizer(totals)}

    def _value(self, results: da.Array) -> da.Array:
        if self.given.get("reduction") != "none":
            return item_of_each(results, 0, np.float64, range(results.ndim)).sum()
        if self.eager.is_elementwise:
            return item_of_each(results, 0, self.dtype)
        return self._per_sample(results, 0, self.working)

    def _wanted(self) -> Any:
        """The names of the arguments whose gradients the call gives."""
        wrt = self.given.get("wrt", self.eager.differentiable) if self.method else ()
        return [wrt] if isinstance(wrt, str) else wrt

    def _layer_gradients(self, results: da.Array, first: int) -> tuple[Any, ...]:
        """A linear function's gradients, each summed over the blocks that share its argument."""
        gradients: list[Any] = []
        for index, key in enumerate(self.eager.differentiable, first):
            own = self.given.get(key) if key in self._wanted() else None
            if own is None:
                gradients.append(None)
                continue
            shared = self.class_axes if key == "hidden" else tuple(range(results.ndim - 1))
            dtype = self.working if key != "hidden" or self.is_split else self.dtype
            parts = item_of_each(
                results, index, dtype, shared, () if key == "bias" else own.shape[-1:]
            )
            total = parts.sum(shared) if key != "hidden" or self.is_split else parts.squeeze(shared)
            gradients.append(total.astype(result_dtype(own.dtype)))
        return tuple(gradients)

    def loss(self) -> Any:
        """The lazy results of a loss, or of any function's gradient method."""
        changes: Arguments = {}
        if self.outline.divisor_inputs and not self.method:
            return _divisors.whole_mean(self._values(_part_of_mean, self._with_sums({})))
        if self.outline.divisor_inputs:
            changes = self._divisor_overrides()
        elif self.outline.mean_count is not None:
            changes["normalizer"] = self.outline.mean_count
        changes = self._with_sums(changes)
        if not self.method:
            return self._value(self._values(_run, changes))
        unrounded = {}  # the arguments whose gradients are sums of the blocks' shares
        for key in self.eager.differentiable[not self.is_split :] if self.layer_parameters else ():
            if self.given.get(key) is not None and key in self._wanted():
                operand = changes.get(key, self.arguments[key])
                unrounded[key] = operand._replace(array=operand.array.astype(self.working))
        method = "grad" if self.is_split and self.method == "value_and_grad" else self.method
        results = self._each_block(functools.partial(_run, method=method), **changes | unrounded)
        first = int(method == "value_and_grad")
        if self.layer_parameters:
            gradient: Any = self._layer_gradients(results, first)
        else:
            gradient = item_of_each(results, first, self.dtype)
        if self.method == "grad_and_hess":
            return gradient, item_of_each(results, 1, self.dtype)
        if self.method == "grad":
            return gradient
        return self._value(results if first else self._values(_run, changes)), gradient


def _example(name: str, required: list[str], keywords: str) -> str:
    """An example for the docstring of the function or method `name`."""
    lines = [
        "import dask.array",
        "import cyloss.dask",
        *(f"{key} = dask.array.from_array({EXAMPLE_INPUTS[key]}, {{0: 1}})" for key in required),
        f"(result,) = dask.compute(cyloss.dask.{name}({', '.join(required)}{keywords}))",
    ]
    return "\n".join(f">>> {line}" for line in lines)


def _lazy_method(eager: Function, method: str) -> Any:
    signature = signature_of(eager, method, eager.name)

    def function(*args: Any, **kwargs: Any) -> Any:
        call = _Call(eager, method, signature.bind(args, kwargs))
        return call.loss() if eager.is_loss or method else call.function()

    note = (
        f"This is `cyloss.{signature.name}` for Dask's arrays, with any chunks.\n"
        "Every result is a lazy Dask array, and a bad value raises when it is computed."
    )
    keywords = ", grad_output=(1.0, None)" if method and not eager.is_loss else ""
    example = _example(signature.name, signature.required, keywords)
    return signature.apply_to(
        function, "cyloss.dask", docstring_of(eager, method, signature, note, example)
    )


def lazy(name: str) -> Any:
    """Makes the function of `cyloss.dask` that stands for `cyloss.<name>`, with its methods."""
    return with_methods(FUNCTIONS[name], _lazy_method)
