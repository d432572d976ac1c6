"""Each loss on typical shapes, beside every peer and the floors of memory and arithmetic."""

from __future__ import annotations

from benchmarks.case import Case
from benchmarks.contenders import ARITHMETIC, CYLOSS, FLOOR
from benchmarks.suite import Row, Suite, Timings, best_peer, milliseconds, ratio

SOFTMAX_CE = "softmax_cross_entropy"
BCE_LOGITS = "binary_cross_entropy_with_logits"
FOCAL = "sigmoid_focal_loss"

TINY = Case("softmax CE 32x10, float64", SOFTMAX_CE, (32, 10), dtype="float64")
CASES = [
    Case("softmax CE 16384x1000", SOFTMAX_CE, (16384, 1000)),
    Case("softmax CE 512x50257", SOFTMAX_CE, (512, 50257)),
    Case("softmax CE 2^20x10", SOFTMAX_CE, (2**20, 10)),
    Case("softmax CE 2^23x2", SOFTMAX_CE, (2**23, 2)),
    Case("softmax CE 8x21x256x256, axis 1", SOFTMAX_CE, (8, 21, 256, 256), options={"axis": 1}),
    Case("softmax CE 8192x1000, float64", SOFTMAX_CE, (8192, 1000), dtype="float64"),
    Case("softmax CE 16384x1000, soft labels", SOFTMAX_CE, (16384, 1000), "soft"),
    Case("softmax CE 256x1000, in cache", SOFTMAX_CE, (256, 1000)),
    TINY,
    Case("cross_entropy 16384x1000, soft labels", "cross_entropy", (16384, 1000), "soft"),
    Case("log_softmax 16384x1000, forward", "log_softmax", (16384, 1000), "none"),
    Case("log_softmax 256x1000, in cache", "log_softmax", (256, 1000), "none"),
    Case("BCE 2^24", "binary_cross_entropy", (2**24,), "binary"),
    Case("BCE logits 2^24", BCE_LOGITS, (2**24,), "binary"),
    Case("BCE logits 2^23, float64", BCE_LOGITS, (2**23,), "binary", dtype="float64"),
    Case("focal 2^24", FOCAL, (2**24,), "binary"),
    Case("focal 200000x80, labels", FOCAL, (200_000, 80), options={"background": 0}),
]
PEERS = [FLOOR, ARITHMETIC, "numpy", "sklearn", "torch", "torch.compile", "jax", "onnxruntime"]

SPEED_UP = 2
TINY_SPEED_UP = 3
NEAR_FLOOR = 1.25
FLOAT32_FLOOR = 2
IN_CACHE_ARITHMETIC = 1.2
WIDE_FLOOR = 1.5  # for wide rows and dense elementwise cases


def row(case: Case, timings: Timings) -> Row:
    # The floor is a bound on memory traffic, and says nothing of a case in cache.
    seconds = {
        contender: time
        for contender, time in timings[case.name].items()
        if not (contender == FLOOR and case.in_cache)
    }
    cells = {contender: milliseconds(time) for contender, time in seconds.items()}
    missed = []

    near_floor = False
    if FLOOR in seconds:
        over_floor = seconds[CYLOSS] / seconds[FLOOR]
        near_floor = over_floor <= NEAR_FLOOR
        cells["over floor"] = ratio(over_floor)
        is_wide = case.shape[case.axis] >= 1000
        allowed = WIDE_FLOOR if is_wide else FLOAT32_FLOOR
        if (is_wide or case.dtype == "float32") and over_floor > allowed:
            missed.append(f"within {allowed}x floor")
    if ARITHMETIC in seconds:
        over_arithmetic = seconds[CYLOSS] / seconds[ARITHMETIC]
        cells["over arithmetic"] = ratio(over_arithmetic)
        if case.in_cache and over_arithmetic > IN_CACHE_ARITHMETIC:
            missed.append(f"within {IN_CACHE_ARITHMETIC}x arithmetic")
    if peer := best_peer(seconds):
        speed_up = seconds[peer] / seconds[CYLOSS]
        cells["speed-up"] = ratio(speed_up)
        required = TINY_SPEED_UP if case is TINY else SPEED_UP
        if speed_up < required and not near_floor:
            missed.append(f"{required}x best peer")
    return Row(cells, missed)


COLUMNS = [CYLOSS, *PEERS, "speed-up", "over floor", "over arithmetic"]
SUITE = Suite(CASES, CYLOSS, PEERS, COLUMNS, row)
