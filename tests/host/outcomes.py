"""Run a call of the catalog whatever its methods are, and compare what comes back."""

import zlib
from contextlib import contextmanager

import numpy as np
from support.catalog import VARIANTS, weights
from support.devices import CPU_DEVICES

import cyloss

BEST = CPU_DEVICES[-1]  # never `selected`, so its calls run on the default instruction set


@contextmanager
def threads(count):
    cyloss.set_num_threads(count)
    try:
        yield
    finally:
        cyloss.set_num_threads(None)


def fused_methods(call):
    """The fewest methods that between them give every result."""
    return [method for method in call.methods if "_and_" in method] or call.methods


def parts(result):
    return result if isinstance(result, tuple) else (result,)


def written_to_out(result, method):
    return result[1] if method == "value_and_grad" else result


def checksum(result):
    return [zlib.crc32(np.asarray(part).tobytes("A")) for part in parts(result)]


def checksums(call):
    return [checksum(call.run(BEST, method)) for method in fused_methods(call)]


def arrays_of(call):
    """By the names that `Call.but` takes."""
    arguments = {"prediction": call.prediction, "target": call.target, **call.options}
    return {key: item for key, item in arguments.items() if isinstance(item, np.ndarray)}


def with_each_array(call, change):
    return call.but(**{key: change(array) for key, array in arrays_of(call).items()})


def weighted(variant, shape, dtype=np.float32, axis=-1, **options):
    if variant.is_loss:
        options["sample_weight"] = weights(variant.loss_shape(shape, axis))
    return variant.make(shape, dtype, axis, **options)


def threaded_calls():
    """One of each variant, large enough for four threads."""
    return [variant.make((700, 100)) for variant in VARIANTS]
