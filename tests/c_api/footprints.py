"""Prints what calls take from the heap and the stack, as JSON. It needs footprint.c preloaded."""

import ctypes
import json

from binding import CCall, bind
from support.catalog import PRECISIONS, VARIANT, VARIANTS, weights
from support.devices import CPU_DEVICES

PROCESS = ctypes.CDLL(None)
Words = ctypes.c_ssize_t * 12
SHAPES = [
    *[((1, classes), -1) for classes in (2, 10, 31, 32, 1000, 5000, 70_000)],
    *[((70_000 // classes, classes), -1) for classes in (3, 31, 100, 2000)],
    *[((2, classes, inner), 1) for classes, inner in [(3, 2), (21, 1700), (300, 70), (9000, 3)]],
]


def measure(function, arguments, refuse=False):
    results = (ctypes.c_long * 3)()
    PROCESS.measure(function, Words(*(each or 0 for each in arguments)), refuse, results)
    return dict(zip(["status", "allocations", "stack"], results))


def measure_call(c_call, refuse=False):
    options = c_call.options()
    return measure(bind(c_call.name), c_call.raw_arguments(options), refuse)


def one_thread_calls():
    for variant in VARIANTS:
        for dtype in PRECISIONS:
            for shape, axis in SHAPES:
                call, name = variant.make(shape, dtype, axis), f"{variant.id} {dtype} {shape}"
                yield name, CCall(call, threads=1)
                if variant.is_loss:
                    each = weights(variant.loss_shape(shape, axis))
                    call = call.but(reduction="none", sample_weight=each, grad_output=each)
                    yield f"{name} weighted", CCall(call, threads=1)


def on_each_device(calls):
    for name, c_call in calls:
        for device in CPU_DEVICES:
            with device.selected():
                yield f"{name} {device.name}", measure_call(c_call)


if __name__ == "__main__":
    text = ctypes.create_string_buffer(b"copy me")
    threaded = CCall(VARIANT["sce"].make((1000, 1000)), threads=2)
    report = {
        "strdup": measure(PROCESS.strdup, [ctypes.addressof(text)]),
        "refused": measure_call(threaded, refuse=True),
        "after the refusal": measure_call(threaded),
        "one thread": dict(on_each_device(one_thread_calls())),
    }
    print(json.dumps(report))
