"""What the chunk loop needs from an array library, and NumPy's version of it.

The loop itself only slices, indexes, reshapes and transposes, which NumPy and PyTorch spell alike.
`cyloss/torch/_libraries.py` has PyTorch's versions.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cyloss._api.function import Function
from cyloss._api.signature import Arguments


class Library:
    """Matrix products in one dtype, and the few other operations that they need."""

    is_on_host = True  # so that a value can be read without waiting for a device
    # A matrix is converted or added in blocks of this many elements, which stay in the cache.
    block_elements = 2**19
    # Every chunk reads all of `weight`, so BLAS needs some hundreds of rows in each to run at
    # speed. With very many classes, a chunk may exceed its usual size to have this many.
    least_chunk_rows = 256
    chunk_rows: int | None = None  # the most in a chunk, if the library chooses that itself
    row_multiple = 1  # of each chunk but the last

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def empty(self, shape: tuple[int, ...]) -> Any:
        return np.empty(shape, self.dtype)

    def empty_logits(self, rows: int, classes: int) -> Any:
        return self.empty((rows, classes))

    def arange(self, start: int, stop: int) -> Any:
        return np.arange(start, stop)

    def astype(self, array: Any, dtype: Any, copy: bool = False) -> Any:
        return array.astype(dtype, copy=copy)

    def is_contiguous(self, array: Any) -> bool:
        """Whether the array is aligned and in C order."""
        return bool(array.flags.c_contiguous and array.flags.aligned)

    def is_dense(self, matrix: Any) -> bool:
        return self.is_contiguous(matrix) or self.is_contiguous(matrix.T)

    def is_ready(self, matrix: Any) -> bool:
        """Whether a product can read the matrix where it lies."""
        return self.is_dense(matrix) and matrix.dtype == self.dtype

    def can_write(self, matrix: Any) -> bool:
        """Whether a product can write the matrix where it lies."""
        return self.is_ready(matrix)

    def copy_finite(self, out: Any, matrix: Any) -> None:
        """Copies a matrix, which may be `out`, with 0 for each NaN and infinity."""
        for target, row in zip(out, matrix):  # so that the mask is small
            target[...] = np.where(np.isfinite(row), row, 0)

    def product(self, left: Any, right: Any) -> Any:
        """`left @ right`, in at least float32."""
        return left @ right

    def multiply(self, out: Any, left: Any, right: Any, bias: Any = None) -> None:
        """`out[...] = left @ right + bias`."""
        np.matmul(left, right, out=out)
        if bias is not None:
            out += bias

    def add_product(self, total: Any, left: Any, right: Any) -> None:
        """`total += left @ right`, a block at a time, so that the product needs little memory."""
        (height, width), size = total.shape, self.block_elements
        step = max(size // max(width, 1), 1)
        for row in range(0, height, step):
            for column in range(0, width, size):
                block = total[row : row + step, column : column + size]
                block += self.product(left[row : row + step], right[:, column : column + size])

    def add_rows(self, total: Any, matrix: Any) -> None:
        """`total += matrix.sum(0)`, as a product, which is quicker and rounds less."""
        ones = self.empty((len(matrix), 1))
        ones[...] = 1
        self.add_product(total[:, None], matrix.T, ones)

    def run(self, function: Function, logits: Any, arguments: Arguments, method: str) -> Any:
        """Runs a function of cyloss on a chunk's logits. A gradient overwrites them."""
        out = logits if method else None
        return function.run({**arguments, "logits": logits, "out": out}, method)
