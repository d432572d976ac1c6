"""Chooses the dtype of a linear function's products, and how many rows a GPU takes at once.

If all the logits fit the memory limit, the forward pass keeps them, and the backward pass makes the
last two products. Otherwise each chunk of rows adds its share to a float32 sum of d_weight.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cyloss._api.signature import Arguments
from cyloss._linear.call import Layer
from cyloss._linear.chunks import SLACK_BYTES
from cyloss.torch._tensors import working_dtype

LEAST_LIMIT_BYTES = 256_000_000
# Each chunk reads and writes the sum of d_weight. With so many rows, its product hides that.
ENOUGH_ROWS = 4096
ROW_MULTIPLE = 128  # the height of cuBLAS's usual tile
ROW_SCRATCH_BYTES = 256  # for a row's sums, and other numbers
UNFUSED_COPIES = 3  # how many arrays of the logits' size PyTorch's own layer holds at its peak


def is_on_gpu(hidden: Tensor) -> bool:
    return not hidden.is_cpu


def layer_dtype(given: Arguments) -> torch.dtype:
    """The precision of the layer's values, and of the sums of its gradients."""
    layer = map(given.get, Layer._fields)
    return working_dtype(*(each for each in layer if isinstance(each, Tensor)))


def product_dtype(given: Arguments) -> torch.dtype:
    """The dtype of the matrix products. Without autocast, only a GPU multiplies in 16 bits."""
    hidden, weight, working = given["hidden"], given["weight"], layer_dtype(given)
    if working is torch.float64:  # which autocast leaves alone too
        return working
    if given["autocast"] is not None:
        return given["autocast"]
    return hidden.dtype if is_on_gpu(hidden) and hidden.dtype == weight.dtype else working


def pitch_of(classes: int, dtype: torch.dtype) -> int:
    """Pads a row of logits to a multiple of 16 bytes, without which cuBLAS takes slow kernels."""
    step = 16 // dtype.itemsize
    return (classes + step - 1) // step * step


def needs_no_sum(given: Arguments) -> bool:
    """Whether one product can write d_weight. A scaled one in float16 could overflow there."""
    return given["weight"].dtype == product_dtype(given) != torch.float16


def row_count(given: Arguments) -> int:
    return math.prod(given["hidden"].shape[:-1])


def class_count(given: Arguments) -> int:
    """Ranks that share the classes exchange each chunk's sums, so all must cut the same chunks."""
    return given["shards"].widest_block if "shards" in given else given["weight"].shape[0]


def _rows_that_fit(given: Arguments, is_trained: bool, is_one_chunk: bool) -> int:
    """How many rows fit the limit of docs/integrations.md, beside any sum of d_weight."""
    hidden, weight, dtype = given["hidden"], given["weight"], product_dtype(given)
    classes, width, sums = class_count(given), weight.shape[1], layer_dtype(given)
    weight_bytes = classes * width * weight.dtype.itemsize
    if is_trained:
        free = classes * width * 4 + max(LEAST_LIMIT_BYTES, weight_bytes)
    else:
        free = max(LEAST_LIMIT_BYTES, weight_bytes // 2)
    if is_trained and weight.dtype != sums and not (is_one_chunk and needs_no_sum(given)):
        # Chunks are freed before the sum is rounded, so they may have the gradient's memory too.
        free += (0 if is_one_chunk else weight_bytes) - classes * width * sums.itemsize
    # A tenth is left for blocks of a converted weight, and for what has a number for every row.
    free = max(free, LEAST_LIMIT_BYTES) * 9 // 10
    unfused = UNFUSED_COPIES * row_count(given) * classes * dtype.itemsize + SLACK_BYTES
    copies = width * (dtype.itemsize + (0 if hidden.dtype == dtype else hidden.dtype.itemsize))
    row_bytes = pitch_of(classes, dtype) * dtype.itemsize + copies + ROW_SCRATCH_BYTES
    if not is_one_chunk:
        free = min(free, max(ENOUGH_ROWS * row_bytes, LEAST_LIMIT_BYTES))
    return min(free, unfused) // row_bytes


def fits_one_chunk(given: Arguments, is_trained: bool) -> bool:
    return row_count(given) <= _rows_that_fit(given, is_trained, True)


def gpu_chunk_rows(given: Arguments, is_trained: bool) -> int:
    """The most rows in a chunk whose logits are not kept."""
    rows = max(_rows_that_fit(given, is_trained, False), 1)
    return rows if rows >= row_count(given) else rows - rows % ROW_MULTIPLE or rows
