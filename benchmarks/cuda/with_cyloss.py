"""cyloss's call for a case, and the results that every contender must give."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from pycuda.gpuarray import GPUArray

import cyloss
from benchmarks.contenders import Call
from benchmarks.cuda import arrays
from benchmarks.cuda.cases import TiledCase
from benchmarks.cuda.table import Rig


def prepare(case: TiledCase, inputs: Sequence[Any], **keywords: Any) -> Call:
    """Return a call that gives the loss, if the case has one, and then the array."""
    function = getattr(cyloss, case.loss)
    keywords.update(case.options)
    if case.targets == "none":
        return lambda: (function(*inputs, **keywords),)
    if case.grad_only:
        return lambda: (function.grad(*inputs, **keywords),)
    return partial(function.value_and_grad, *inputs, **keywords)


def prepare_on_stream(case: TiledCase, rig: Rig, has_out: bool) -> Call:
    inputs = arrays.on_gpu(case)
    out = GPUArray(inputs[0].shape, inputs[0].dtype) if has_out else None
    return prepare(case, inputs, out=out, stream=rig.stopwatch.stream)


def expected(case: TiledCase) -> tuple[Any, ...]:
    """Return the results for one tile of the input, computed on the CPU."""
    results = prepare(case, arrays.tiles(case))()
    if len(results) == 1:
        return results
    # Repeating the rows leaves their mean as it is, and divides its gradient, which in float16
    # then underflows.
    loss, grad = results
    return (loss,) if case.dtype == "float16" else (loss, grad / case.repeats)
