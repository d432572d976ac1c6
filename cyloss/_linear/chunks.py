"""The loop of the linear functions, for NumPy arrays and for tensors on any device.

For each chunk of rows, it makes the logits, runs the loss or the scores on them, and multiplies
their gradient into the layer's. Only one chunk's logits exist at a time, and their gradient
overwrites them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from cyloss._api.function import METHODS
from cyloss._api.signature import Arguments
from cyloss._linear.call import Layer, LinearCall
from cyloss._linear.library import Library

CHUNK_BYTES = 76_000_000  # for a chunk's logits and its rows of `hidden`
# More rows gain no speed, and BLAS would take tens of megabytes to pack them.
MOST_CHUNK_ROWS = 2**13
SLACK_BYTES = 2**21  # a chunk may exceed the unfused layer's logits by at most this
# The smallest block in which `weight` is converted. A smaller one's product is mostly overhead.
LEAST_BLOCK_ELEMENTS = 2**16
_SKIPPED_VALUES = 0, 0, -1  # a loss or a log-probability, an entropy, and a rank

Rows = Any  # increasing flat indices into the rows of `hidden`: a `range`, or a NumPy array


class ChunkLoop:
    """Fills one call's results. Give each row to `run` or to `skip`, and then call `finish`.

    `values` has an array for each of the call's `value_dtypes`, which takes flat indices. It is
    empty if `method` is "grad". `gradients` has None for each one that is not wanted.

    A caller may supply `logits`, as room for those of all rows. With `has_logits` it holds them.
    """

    def __init__(
        self,
        call: LinearCall,
        method: str,
        library: Library,
        values: Sequence[Any],
        gradients: Layer,
        logits: Any = None,
        has_logits: bool = False,
    ) -> None:
        self.call, self._method, self._library = call, method, library
        self._values, self._gradients = values, gradients
        bias, self._has_logits = call.layer.bias, has_logits
        self._bias = None if bias is None or has_logits else library.astype(bias, library.dtype)
        self._logits = library.empty((0, 0)) if logits is None else logits
        self._total: Any = None
        self._is_blank = True  # the gradient of the weight holds garbage until the first chunk
        if gradients.bias is not None:
            gradients.bias[...] = 0

    def run(self, rows: Rows, per_sample: Arguments) -> None:
        """Computes these rows, in chunks of equal size. `per_sample` has an item for each."""
        library, unit = self._library, self._library.row_multiple
        units = math.ceil(len(rows) / unit)
        chunks = math.ceil(len(rows) / (library.chunk_rows or self._most_rows(rows)))
        for chunk in range(chunks):
            most = min(math.ceil(units / chunks) * unit, len(rows))
            if len(self._logits) < most:
                self._logits = None  # frees the old one first
                self._logits = library.empty_logits(most, len(self.call.layer.weight))
            part = slice(units * chunk // chunks * unit, units * (chunk + 1) // chunks * unit)
            self._run_chunk(rows[part], {name: each[part] for name, each in per_sample.items()})

    def skip(self, rows: Rows) -> None:
        """Gives these rows the results of an ignored label."""
        for array, value in zip(self._values, _SKIPPED_VALUES):
            array[rows] = value
        if self._gradients.hidden is not None:
            d_hidden, index = self._locate(self._gradients.hidden, rows)
            d_hidden[index] = 0

    def finish(self) -> Any:
        """Completes the gradients, and returns the reduced loss."""
        if self._is_blank and self._gradients.weight is not None:
            self._gradients.weight[...] = 0
        self._logits = None
        return 0.0 if self._total is None else self._total

    def _most_rows(self, rows: Rows) -> int:
        """How many of these rows a chunk may have on the CPU."""
        library, (hidden, weight, _) = self._library, self.call.layer
        (classes, width), itemsize = weight.shape, library.dtype.itemsize
        shards = self.call.options.get("shards")
        if shards:  # whose ranks exchange each chunk's sums, and so must all cut the same chunks
            classes = shards.widest_block
        unconverted = 0 if hidden.dtype == library.dtype else width * hidden.itemsize
        row_bytes = max((classes + width) * itemsize + unconverted, 1)
        least = min(library.least_chunk_rows, classes * width * itemsize // row_bytes)
        most = min(max(CHUNK_BYTES // row_bytes, least), MOST_CHUNK_ROWS)
        # The logits alone never exceed the unfused layer's. With a copy of `hidden`, they could.
        is_in_place = isinstance(rows, range) and library.is_contiguous(hidden) and not unconverted
        if shards or not is_in_place:
            unfused_bytes = math.prod(hidden.shape[:-1]) * classes * itemsize
            most = min(most, (unfused_bytes + SLACK_BYTES) // row_bytes)
        return int(max(most, 1))

    def _locate(self, array: Any, rows: Rows) -> tuple[Any, Any]:
        """A view of a `(..., width)` array, and the index that picks these rows from that view."""
        leading = [length for length in array.shape[:-1] if length != 1]
        if len(leading) < 2 or self._library.is_contiguous(array):
            return array.reshape(math.prod(leading), array.shape[-1]), _as_index(rows)
        if isinstance(rows, range):
            rows = self._library.arange(rows.start, rows.stop)
        index = (rows // math.prod(leading[i + 1 :]) % length for i, length in enumerate(leading))
        return array.reshape(*leading, array.shape[-1]), tuple(index)

    def _weight_blocks(self, rows: int) -> Iterator[tuple[slice, Any]]:
        """Yields ranges of classes with their weights: all at once, or converted in blocks."""
        library, weight = self._library, self.call.layer.weight
        if library.is_ready(weight):
            yield slice(0, None), weight
            return
        classes, width = weight.shape
        elements = min(library.block_elements, max(rows * classes // 4, LEAST_BLOCK_ELEMENTS))
        step = max(elements // max(width, 1), 1)
        buffer = library.empty((min(step, classes), width))
        for first in range(0, max(classes, 1), step):
            block = buffer[: classes - first]
            block[...] = weight[first : first + step]
            yield slice(first, first + step), block

    def _rows_of_hidden(self, rows: Rows) -> tuple[Any, bool]:
        """These rows as a product can read them, and whether they are a copy."""
        library, (all_hidden, index) = self._library, self._locate(self.call.layer.hidden, rows)
        hidden = all_hidden[index]  # indexing with arrays makes a copy
        if isinstance(index, slice) and library.is_ready(hidden):
            return hidden, False
        return library.astype(hidden, library.dtype, copy=isinstance(index, slice)), True

    def _d_hidden_in_place(self, rows: Rows) -> Any:
        """These rows of d_hidden, if it is wanted and a product can write them there."""
        if self._gradients.hidden is None:
            return None
        d_hidden, index = self._locate(self._gradients.hidden, rows)
        is_view = isinstance(index, slice) and self._library.can_write(d_hidden[index])
        return d_hidden[index] if is_view else None

    def _run_chunk(self, rows: Rows, per_sample: Arguments) -> None:
        library, logits, gradients = self._library, self._logits[: len(rows)], self._gradients
        (hidden, is_copy), d_hidden = self._rows_of_hidden(rows), self._d_hidden_in_place(rows)
        # Given the sums, the values need no logits.
        if not self._has_logits and (self._method or "sums" not in self.call.stored_sums):
            self._write_logits(logits, hidden)
        spare = hidden if is_copy else d_hidden  # memory of their shape, which may be overwritten
        # A row that holds NaN or infinity may have a gradient of 0, as when it is ignored. Zero
        # those entries, or 0 * NaN would spoil d_weight. Such a row has no finite logit.
        if gradients.weight is not None and not (
            library.is_on_host and math.isfinite(logits[:, :1].sum())
        ):
            if spare is None or not library.is_ready(spare):
                spare = library.empty(hidden.shape)
            library.copy_finite(spare, hidden)
            hidden = spare

        self._evaluate(rows, logits, per_sample)
        if gradients.weight is not None:
            self._add_to_d_weight(logits, hidden)
        if gradients.bias is not None:
            library.add_rows(gradients.bias, logits)
        if d_hidden is not None:
            self._write_d_hidden(d_hidden, logits)
        elif gradients.hidden is not None:
            spare = library.empty(hidden.shape) if spare is None else spare
            self._write_d_hidden(spare, logits)
            whole, index = self._locate(gradients.hidden, rows)
            whole[index] = spare if isinstance(index, slice) else library.astype(spare, whole.dtype)

    def _write_logits(self, logits: Any, hidden: Any) -> None:
        for classes, weight in self._weight_blocks(len(hidden)):
            bias = None if self._bias is None else self._bias[classes]
            self._library.multiply(logits[:, classes], hidden, weight.T, bias)

    def _evaluate(self, rows: Rows, logits: Any, per_sample: Arguments) -> None:
        """Stores the values of a chunk, and replaces its logits by their gradient."""
        call, (wants_value, wants_gradient, _) = self.call, METHODS[self._method]
        arguments = {**call.options, **per_sample}
        if call.is_reduced and "grad_output" in arguments:
            arguments["grad_output"] = arguments["grad_output"][0]
        arguments |= {name: each[:, _as_index(rows)] for name, each in call.stored_sums.items()}
        results = self._library.run(call.on_logits, logits, arguments, self._method)
        if "sums_out" in arguments and not isinstance(rows, range):  # so it is a copy
            call.stored_sums["sums_out"][:, _as_index(rows)] = arguments["sums_out"]
        if results is None or not wants_value:
            return
        value = results[0] if wants_gradient else results
        if call.is_reduced:
            self._total = value if self._total is None else self._total + value
        for array, part in zip(self._values, [value] if call.on_logits.is_loss else value):
            array[_as_index(rows)] = part

    def _add_to_d_weight(self, d_logits: Any, hidden: Any) -> None:
        library, d_weight = self._library, self._gradients.weight
        is_first, self._is_blank = self._is_blank, False
        if is_first and library.can_write(d_weight):
            return library.multiply(d_weight, d_logits.T, hidden)
        if is_first:
            d_weight[...] = 0
        library.add_product(d_weight, d_logits.T, hidden)

    def _write_d_hidden(self, out: Any, d_logits: Any) -> None:
        for classes, weight in self._weight_blocks(len(out)):
            write = self._library.add_product if classes.start else self._library.multiply
            write(out, d_logits[:, classes], weight)


def _as_index(rows: Rows) -> Any:
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows
