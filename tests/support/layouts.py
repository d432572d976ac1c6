"""The ways an array can lie in memory. Each keeps the shape; only broadcasts change the values."""

import numpy as np


def poisoned(shape, dtype):
    """Memory that spoils the result, or fails validation, if a kernel reads it."""
    return np.full(shape, np.iinfo(dtype).max if dtype.kind in "iu" else np.nan).astype(dtype)


def filled(view, array):
    view[...] = array
    return view


def c_order(array):
    return array.copy(order="C")


def fortran(array):
    return array.copy(order="F")


def permuted(array):
    return np.moveaxis(np.moveaxis(array, 0, -1).copy(), -1, 0)


def sliced(array):
    """Contiguous rows with gaps between them, as in `logits[:, :-1]`."""
    padded = poisoned([length + 1 for length in array.shape], array.dtype)
    return filled(padded[(slice(-1),) * array.ndim], array)


def stepped(array):
    return filled(poisoned((*array.shape, 3), array.dtype)[..., 1], array)


def reversed_axes(array):
    return np.flip(np.flip(array).copy())


def broadcast_first(array):
    return np.broadcast_to(array[:1], array.shape)


def broadcast_last(array):
    return np.broadcast_to(array[..., :1], array.shape)


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)[1:]
    return filled(memory.view(array.dtype).reshape(array.shape), array)


def byte_swapped(array):
    # bfloat16 has no swapped form.
    return array if array.dtype.kind == "V" else array.astype(array.dtype.newbyteorder())


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


WRITABLE = [c_order, fortran, permuted, sliced, stepped, reversed_axes]
LAYOUTS = [*WRITABLE, broadcast_first, broadcast_last, unaligned, byte_swapped, read_only]
