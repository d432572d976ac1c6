"""Lines a call's arrays up with the prediction's blocks, and runs a function on each block."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.core import flatten, get_deps
from dask.highlevelgraph import HighLevelGraph

from cyloss._api.function import placeholder
from cyloss._api.signature import Arguments
from cyloss._cpu import _is_task as is_task
from cyloss._plan.conversion import as_array
from cyloss._plan.errors import in_whole_array

Chunks = Sequence[tuple[int, ...]]


class Operand(NamedTuple):
    """An argument that is cut into blocks. `array` has the logits' axes, then any of its own."""

    array: da.Array
    own_shape: tuple[int, ...]  # as the user passed it, for error messages
    picks: tuple[Any, ...] = ()  # drops or adds axes of length 1 before a block's call


class SplitAxis(NamedTuple):
    """Stands for the argument "block", which each task makes from where its block begins."""

    axis: int
    classes: int


def is_array(value: Any) -> bool:
    return isinstance(value, da.Array) or (isinstance(value, np.ndarray) and value.ndim > 0)


def without_data(name: str, value: Any) -> Any:
    """Replaces an array by a placeholder, so that a call can be checked without computing it."""
    if not is_array(value):
        return value
    if any(map(math.isnan, value.shape)):
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
    return placeholder(value.shape, value.dtype)


def chunks_with_whole_axes(x: da.Array, axes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Chunks for `x` that split none of these axes: its own, or else blocks of about that size."""
    chunks = [tuple(n for n in sizes if n) or (0,) for sizes in x.chunks]
    if x.size == 0 or all(len(chunks[axis]) == 1 for axis in axes):
        return tuple((x.shape[i],) if i in axes else sizes for i, sizes in enumerate(chunks))
    wanted = tuple(-1 if axis in axes else "auto" for axis in range(x.ndim))
    limit = math.prod(x.chunksize) * x.itemsize
    return normalize_chunks(wanted, x.shape, limit, x.dtype, tuple(chunks))


def collapsed(chunks: Chunks, axes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """The chunks, with a length of 1 for each of these axes that is split."""
    return tuple((1,) if i in axes and len(sizes) > 1 else sizes for i, sizes in enumerate(chunks))


def lined_up(array: Any, shape: Sequence[int], chunks: Chunks) -> da.Array:
    """Cuts an array into the prediction's chunks, in a `shape` that differs by axes of length 1."""
    chunks = [sizes if length == sum(sizes) else (length,) for length, sizes in zip(shape, chunks)]
    if not isinstance(array, da.Array):
        return da.from_array(np.reshape(array, shape), tuple(chunks))
    return reshaped(array, shape).rechunk(tuple(chunks))


def reshaped(array: da.Array, shape: Sequence[int]) -> da.Array:
    """Adds or drops axes of length 1, which moves no data between blocks."""
    if array.shape == tuple(shape):
        return array
    bare = array[tuple(0 if length == 1 else slice(None) for length in array.shape)]
    return bare[tuple(None if length == 1 else slice(None) for length in shape)]


@contextlib.contextmanager
def as_task() -> Iterator[None]:
    """A context in which calls use one thread, and keep no memory for later ones."""
    token = is_task.set(True)
    try:
        yield
    finally:
        is_task.reset(token)


class _Task:
    """Runs a function on one block.

    Every task of the graph carries this object, so it holds nothing that grows with the blocks.
    """

    def __init__(self, function: Any, arguments: Arguments) -> None:
        self.function, self.options, self.layouts, self.whole = function, {}, {}, []
        for name, each in arguments.items():
            if isinstance(each, Operand):
                self.layouts[name] = each.array.shape, each.own_shape, each.picks
            elif is_array(each):
                self.whole.append(name)
            else:
                self.options[name] = each

    def __call__(self, *inputs: Any) -> Any:
        """Takes the operands' blocks, then the whole arrays, then the block's first index."""
        arguments, rest, origin = dict(self.options), iter(inputs), inputs[-1]
        if split := arguments.get("block"):
            arguments["block"] = origin[split.axis], split.classes
        for name, (_, _, index) in self.layouts.items():
            arguments[name] = as_array(name, next(rest))[(*index, ...)]
        for name in self.whole:
            arguments[name] = as_array(name, next(rest))[()]
        try:
            with as_task():
                return self.function(arguments)
        except ValueError as error:
            shapes = {name: layout[:2] for name, layout in self.layouts.items()}
            raise in_whole_array(error, origin, shapes) from None


def _last(*inputs: Any) -> Any:
    return inputs[-1]


def groups_that_share_tasks(arrays: dict[str, da.Array]) -> list[set[str]]:
    """Groups the arrays' names, so that no task is in the graphs of two groups."""
    groups: list[set[str]] = []
    for name, array in arrays.items():
        layers = array.dask.layers.keys()
        joined = [each for each in groups if any(layers & arrays[key].dask.layers for key in each)]
        groups = [each for each in groups if each not in joined] + [{name}.union(*joined)]
    return groups


def with_one_root(*arrays: da.Array) -> Sequence[da.Array]:
    """Copies of the arrays, whose one graph begins at one task, and not at one for each block.

    To order a graph, Dask keeps each task's set of roots. If every block's task reads a sum over
    all the blocks, and also has a root of its own, those sets grow with the square of the blocks.
    """
    if any(hasattr(task, "client") for each in arrays for task in each.dask.values()):
        return arrays  # a copy would let go of a cluster's futures
    copies = [each.map_blocks(_last, meta=each._meta, token="with-one-root") for each in arrays]
    # `dask.optimize` would take the arrays one by one, and so repeat the tasks that they share.
    graph = HighLevelGraph.merge(*(each.dask for each in copies))
    tasks = dict(da.optimize(graph, [each.__dask_keys__() for each in copies]))
    root = f"root-{copies[0].name}"
    for key, needed in get_deps(tasks)[0].items():
        if not needed:
            tasks[key] = (_last, root, tasks[key])
    tasks[root] = (int,)
    return [da.Array(tasks, each.name, each.chunks, meta=each._meta) for each in copies]


def _origins(name: str, chunks: Chunks, awaited: list[Any]) -> da.Array:
    """An array whose blocks hold the first index of each block of `chunks`.

    Its tasks wait for the `awaited` arrays alone, so a cluster queues them and starts a few at a
    time. Otherwise a mean's divisor would make every block's task ready at once, and all would run
    before any result was freed.
    """
    key, grid = f"origin-{tokenize(name, chunks, awaited)}", tuple(map(len, chunks))
    origins = itertools.product(*(itertools.accumulate(sizes[:-1], initial=0) for sizes in chunks))
    first = [*flatten([each.__dask_keys__() for each in awaited])]
    tasks: dict[Any, Any] = {f"start-{key}": (len, first)}
    for at, origin in zip(np.ndindex(*grid), origins):
        tasks[(key, *at)] = _last, f"start-{key}", list(origin)
    graph = HighLevelGraph.from_collections(key, tasks, awaited)
    return da.Array(graph, key, tuple((1,) * length for length in grid), np.intp)


def each_block(
    name: str,
    function: Callable[[Arguments], Any],
    arguments: Arguments,
    chunks: Chunks,
) -> da.Array:
    """Applies `function` to each block's arguments. Each result is a block of an object array."""
    axes, task = tuple(range(len(chunks))), _Task(function, arguments)
    further_axes, pairs = itertools.count(len(axes)), []
    for array in (arguments[key].array for key in task.layouts):
        pairs.append((array, (*axes, *itertools.islice(further_axes, array.ndim - len(axes)))))
    whole = [da.asarray(arguments[key], chunks=-1).rechunk(-1) for key in task.whole]
    for array in whole:
        pairs.append((array, tuple(itertools.islice(further_axes, array.ndim))))
    pairs.append((_origins(name, chunks, whole), axes))
    return da.blockwise(
        task,
        axes,
        *(item for pair in pairs for item in pair),
        token=name,
        align_arrays=False,
        concatenate=True,
        adjust_chunks=dict(enumerate(chunks)),
        meta=np.empty((0,) * len(axes), object),
    )


def _item_as_block(results: Sequence[Any], index: int, unit_axes: Any, rank: int) -> np.ndarray:
    block = np.asarray(results[index])
    return block if block.ndim == rank else np.expand_dims(block, unit_axes)


def item_of_each(
    results: da.Array,
    index: int,
    dtype: Any,
    unit_axes: Sequence[int] = (),
    further_shape: Sequence[int] = (),
) -> da.Array:
    """Assembles item `index` of each block's results into an array.

    An item has length 1 on the `unit_axes`, which it may lack, and ends with `further_shape`.
    """
    axes, rank = tuple(range(results.ndim)), results.ndim + len(further_shape)
    item = functools.partial(_item_as_block, index=index, unit_axes=tuple(unit_axes), rank=rank)
    return da.blockwise(
        item, tuple(range(rank)), results, axes,
        adjust_chunks=dict.fromkeys(unit_axes, 1),
        new_axes=dict(enumerate(further_shape, results.ndim)),
        meta=np.empty((0,) * rank, dtype),
    )  # fmt: skip
